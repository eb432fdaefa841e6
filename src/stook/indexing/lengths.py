"""Small selections of ever new numbers of rows, where planning would take longer than copying."""

from __future__ import annotations

import numpy as np

from stook.core.operation import Array, NDArray
from stook.core.prepared import MAX_PLANS, look_up, remember
from stook.runtime.sizes import rounded_up

_MAX_BYTES = 4 << 20  # an eighth of a larger result takes longer to write than to plan


def lengthened(x: Array, indices: Array) -> NDArray | None:
    """`indices` with some repeated at the end, up to a length that many calls share.

    None for the first call on such rows, and for a length that comes again: those get a plan of
    their own.
    """
    if type(x) is not np.ndarray or type(indices) is not np.ndarray:
        return None
    if indices.ndim != 1 or not x.ndim or len(indices) * x[:1].nbytes > _MAX_BYTES:
        return None
    key, length = ["lengths", x.shape[1:], x.dtype], len(indices)
    lengths: set[int] | None = look_up(key)
    if lengths is None or len(lengths) >= MAX_PLANS:
        remember(tuple(key), {length})
    elif length not in lengths:
        lengths.add(length)
        return np.concatenate([indices, indices[: rounded_up(length) - length]])
    return None


def shortened(result: NDArray, length: int) -> NDArray:
    """The first rows of a new result, which go on owning their memory if it did."""
    if result.base is not None:
        return result[:length]
    result.resize((length, *result.shape[1:]), refcheck=False)
    return result
