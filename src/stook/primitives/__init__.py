"""Kernel parts that the families share."""
