"""Arithmetic, reductions and `fuse`, on every back end."""
