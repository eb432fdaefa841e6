"""The public names that `stook` loads at first use, so that indexing alone starts quickly."""

from stook.array.array import Array
from stook.array.creation import arange, asarray, empty, full, zeros
from stook.array.devices import devices, synchronize
from stook.dense.convolution import conv2d
from stook.dense.matmul import matmul
from stook.dense.prepacking import pack
from stook.dense.schedule import Schedule, vector_width
from stook.dense.tuning import tune
from stook.elementwise.functions import abs, exp, log, maximum, minimum, sqrt, tanh, where
from stook.elementwise.fusing import fuse
from stook.elementwise.joining import concatenate
from stook.elementwise.reducing import argmax, max, mean, min, sum
from stook.elementwise.softmax import log_softmax, softmax

__all__ = [
    "Array",
    "Schedule",
    "abs",
    "arange",
    "argmax",
    "asarray",
    "concatenate",
    "conv2d",
    "devices",
    "empty",
    "exp",
    "full",
    "fuse",
    "log",
    "log_softmax",
    "matmul",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "pack",
    "softmax",
    "sqrt",
    "sum",
    "synchronize",
    "tanh",
    "tune",
    "vector_width",
    "where",
    "zeros",
]
