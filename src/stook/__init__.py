"""Fast array kernels for NumPy and PyTorch. Each job has one operation, which picks its kernel."""

import importlib
from typing import TYPE_CHECKING, Any

from stook.core.inspection import empty_cache, plan, stats
from stook.indexing.at import at
from stook.indexing.gathering import gather, roll, take, take_along_axis
from stook.indexing.lowering import IndexDims
from stook.indexing.padding import pad, unpad
from stook.indexing.scattering import scatter, scatter_along_axis
from stook.indexing.segments import Segments, segment_reduce, segment_softmax
from stook.runtime.cpu.threads import get_num_threads, set_num_threads

if TYPE_CHECKING:
    from stook import random as random
    from stook import sparse as sparse
    from stook import torch as torch
    from stook.deferred import *  # noqa: F403

__version__ = "0.1.0"

__all__ = [
    "Array",
    "IndexDims",
    "Schedule",
    "Segments",
    "abs",
    "arange",
    "argmax",
    "asarray",
    "at",
    "concatenate",
    "conv2d",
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
    "matmul",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "pack",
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
    "tune",
    "unpad",
    "vector_width",
    "where",
    "zeros",
]

_SUBPACKAGES = ("random", "shapley", "sparse", "torch")


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.deferred"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_SUBPACKAGES})
