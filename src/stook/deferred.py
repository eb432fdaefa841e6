"""The public names that `stook` loads at first use, so that indexing alone starts quickly."""

from stook.array.array import Array
from stook.array.creation import arange, asarray, empty, full, zeros
from stook.array.devices import devices, synchronize
from stook.elementwise.functions import abs, exp, log, maximum, minimum, sqrt, tanh, where
from stook.elementwise.fusing import fuse
from stook.elementwise.joining import concatenate
from stook.elementwise.reducing import argmax, max, mean, min, sum
from stook.elementwise.softmax import log_softmax, softmax

__all__ = [
    "Array",
    "abs",
    "arange",
    "argmax",
    "asarray",
    "concatenate",
    "devices",
    "empty",
    "exp",
    "full",
    "fuse",
    "log",
    "log_softmax",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "softmax",
    "sqrt",
    "sum",
    "synchronize",
    "tanh",
    "where",
    "zeros",
]
