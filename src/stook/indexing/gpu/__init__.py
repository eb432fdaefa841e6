"""Indexing with kernels shaped for a GPU: neighbouring work-items touch neighbouring addresses."""
