"""Fast array kernels for NumPy and PyTorch. Each job has one operation, which picks its kernel."""

from stook.core.inspection import empty_cache, plan, stats
from stook.indexing.at import at
from stook.indexing.gathering import gather, roll, take, take_along_axis
from stook.indexing.lowering import IndexDims
from stook.indexing.padding import pad, unpad
from stook.indexing.scattering import scatter, scatter_along_axis
from stook.indexing.segments import Segments, segment_reduce, segment_softmax
from stook.runtime.cpu.threads import get_num_threads, set_num_threads

__version__ = "0.1.0"

__all__ = [
    "IndexDims",
    "Segments",
    "at",
    "empty_cache",
    "gather",
    "get_num_threads",
    "pad",
    "plan",
    "roll",
    "scatter",
    "scatter_along_axis",
    "segment_reduce",
    "segment_softmax",
    "set_num_threads",
    "stats",
    "take",
    "take_along_axis",
    "unpad",
]
