"""Fast array kernels for NumPy and PyTorch. Each job has one operation, which picks its kernel."""

from stook import torch as torch
from stook.array.array import Array
from stook.array.creation import arange, asarray, empty, full, zeros
from stook.array.devices import devices, synchronize
from stook.core.inspection import empty_cache, plan, stats
from stook.elementwise.functions import abs, exp, log, maximum, minimum, sqrt, tanh, where
from stook.elementwise.fusing import fuse
from stook.elementwise.joining import concatenate
from stook.elementwise.reducing import argmax, max, mean, min, sum
from stook.elementwise.softmax import log_softmax, softmax
from stook.indexing.at import at
from stook.indexing.gathering import gather, roll, take, take_along_axis
from stook.indexing.lowering import IndexDims
from stook.indexing.padding import pad, unpad
from stook.indexing.scattering import scatter, scatter_along_axis
from stook.indexing.segments import Segments, segment_reduce, segment_softmax
from stook.runtime.cpu.threads import get_num_threads, set_num_threads

__version__ = "0.1.0"

__all__ = [
    "Array",
    "IndexDims",
    "Segments",
    "abs",
    "arange",
    "argmax",
    "asarray",
    "at",
    "concatenate",
    "devices",
    "empty",
    "empty_cache",
    "exp",
    "full",
    "fuse",
    "gather",
    "get_num_threads",
    "log",
    "log_softmax",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "pad",
    "plan",
    "roll",
    "scatter",
    "scatter_along_axis",
    "segment_reduce",
    "segment_softmax",
    "set_num_threads",
    "softmax",
    "sqrt",
    "stats",
    "sum",
    "synchronize",
    "take",
    "take_along_axis",
    "tanh",
    "unpad",
    "where",
    "zeros",
]
