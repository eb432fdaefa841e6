"""Fast array kernels for NumPy and PyTorch. Each job has one operation, which picks its kernel."""

import importlib
from typing import TYPE_CHECKING, Any

# First, so that a fork waits for every import below.
from stook.runtime import locks as _locks  # noqa: F401

if TYPE_CHECKING:
    from stook import array_api as array_api
    from stook import random as random, shapley as shapley, sparse as sparse, torch as torch
    from stook.array.array import Array as Array
    from stook.array.api import (
        arange as arange,
        asarray as asarray,
        devices as devices,
        empty as empty,
        full as full,
        synchronize as synchronize,
        zeros as zeros,
    )
    from stook.core.inspection import empty_cache as empty_cache, plan as plan, stats as stats
    from stook.dense.conv.api import conv2d as conv2d
    from stook.dense.matmul import matmul as matmul
    from stook.dense.api import pack as pack, tune as tune
    from stook.dense.ragged.api import (
        segment_attention as segment_attention,
        segment_matmul as segment_matmul,
    )
    from stook.dense.schedule.api import Schedule as Schedule, vector_width as vector_width
    from stook.elementwise.api import (
        abs as abs,
        clip as clip,
        cos as cos,
        elu as elu,
        erf as erf,
        exp as exp,
        expm1 as expm1,
        gelu as gelu,
        leaky_relu as leaky_relu,
        log as log,
        log1p as log1p,
        maximum as maximum,
        minimum as minimum,
        relu as relu,
        rsqrt as rsqrt,
        sigmoid as sigmoid,
        silu as silu,
        sin as sin,
        softplus as softplus,
        sqrt as sqrt,
        tanh as tanh,
        where as where,
    )
    from stook.fusion.api import fuse as fuse
    from stook.elementwise.concatenation import concatenate as concatenate
    from stook.elementwise.reductions import (
        argmax as argmax,
        max as max,
        mean as mean,
        min as min,
        sum as sum,
    )
    from stook.elementwise.softmax import log_softmax as log_softmax, softmax as softmax
    from stook.fusion.bags import embedding_bag as embedding_bag
    from stook.indexing.at import at as at
    from stook.indexing.api import (
        gather as gather,
        roll as roll,
        scatter as scatter,
        scatter_along_axis as scatter_along_axis,
        take as take,
        take_along_axis as take_along_axis,
    )
    from stook.indexing.lowering import IndexDims as IndexDims
    from stook.indexing.padding import pad as pad, unpad as unpad
    from stook.indexing.segments import (
        segment_reduce as segment_reduce,
        segment_softmax as segment_softmax,
    )
    from stook.indexing.ids import Segments as Segments
    from stook.indexing.within.api import (
        segment_argsort as segment_argsort,
        segment_cumsum as segment_cumsum,
        segment_log_softmax as segment_log_softmax,
        segment_topk as segment_topk,
    )
    from stook.runtime.cpu.threads import (
        get_num_threads as get_num_threads,
        set_num_threads as set_num_threads,
    )

__version__ = "0.1.0"

# Each module is loaded when one of its names is first used, so that a short script starts quickly.
_NAMES = {
    "array.array": "Array",
    "array.api": "arange asarray devices empty full synchronize zeros",
    "core.inspection": "empty_cache plan stats",
    "dense.conv.api": "conv2d",
    "dense.matmul": "matmul",
    "dense.api": "pack tune",
    "dense.ragged.api": "segment_attention segment_matmul",
    "dense.schedule.api": "Schedule vector_width",
    "elementwise.api": (
        "abs clip cos elu erf exp expm1 gelu leaky_relu log log1p maximum "
        "minimum relu rsqrt sigmoid silu sin softplus sqrt tanh where"
    ),
    "fusion.api": "fuse",
    "elementwise.concatenation": "concatenate",
    "elementwise.reductions": "argmax max mean min sum",
    "elementwise.softmax": "log_softmax softmax",
    "fusion.bags": "embedding_bag",
    "indexing.at": "at",
    "indexing.api": "gather roll scatter scatter_along_axis take take_along_axis",
    "indexing.lowering": "IndexDims",
    "indexing.padding": "pad unpad",
    "indexing.segments": "segment_reduce segment_softmax",
    "indexing.ids": "Segments",
    "indexing.within.api": "segment_argsort segment_cumsum segment_log_softmax segment_topk",
    "runtime.cpu.threads": "get_num_threads set_num_threads",
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names.split()}
_SUBPACKAGES = ("array_api", "random", "shapley", "sparse", "torch")

__all__ = sorted(_MODULES)


def _load(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_MODULES[name]}")
    value = globals()[name] = getattr(module, name)
    return value


if not TYPE_CHECKING:  # or they would accept any name
    __getattr__ = _load


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_SUBPACKAGES})
