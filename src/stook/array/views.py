"""The layouts of views: basic keys and reshaping, without touching any memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

from stook.core.arguments import as_ints
from stook.core.operation import MAX_RANK, Shape, View, dense_strides
from stook.indexing import keys
from stook.indexing.access import NOWHERE
from stook.indexing.nest import first_element
from stook.primitives.loops import Loop, merge


def indexed(name: str, x: View, pattern: Sequence[keys.Entry]) -> View:
    """For a key with no arrays. The buffer's offset is relative to `x`."""
    access = keys.lower(name, x.shape, (), pattern, "raise")
    strides = [0] * len(access.shape)
    for walk, stride in zip(access.walks, x.strides, strict=True):
        if walk.follows != NOWHERE:
            strides[walk.follows] = walk.step * stride
    return View(first_element(access, x), access.shape, tuple(strides), x.dtype)


def field(name: str, x: View, key: str | list[str]) -> View:
    """One field of a structured array. A field that is an array adds its axes."""
    if not isinstance(key, str):  # a write to such a view would overwrite the other fields
        raise keys.KeyTypeError(f"{name}: take one field at a time, not {key}")
    if (fields := x.dtype.fields) is None or key not in fields:
        raise ValueError(f"{name}: there is no field {key!r}, only {x.dtype.names}")
    dtype, offset = fields[key][:2]
    _check_rank(name, shape := x.shape + dtype.shape)
    strides = x.strides + dense_strides(dtype.shape, dtype.base.itemsize)
    return View(x.buffer._replace(offset=offset), shape, strides, dtype.base)


def resolved_shape(x: Shape, wanted: Sequence[int]) -> Shape:
    """With the size that is -1, if any, worked out."""
    shape, size = as_ints("reshape", "shape", wanted), math.prod(x)
    _check_rank("reshape", shape)
    found = shape
    if shape.count(-1) == 1 and (known := -math.prod(shape)) > 0:
        found = tuple(size // known if n == -1 else n for n in shape)
    if min(found, default=0) < 0 or math.prod(found) != size:
        raise ValueError(f"reshape: an array of shape {x} cannot have the shape {shape}")
    return found


def reshaped(x: View, shape: Shape) -> View | None:
    """None if the elements, in row-major order, cannot be reached with strides."""
    if x.size == 0:
        return x._replace(shape=shape, strides=dense_strides(shape, x.dtype.itemsize))
    runs = merge(Loop(size, (stride,)) for size, stride in zip(x.shape, x.strides, strict=True))
    strides, left, stride = [], 1, x.dtype.itemsize
    for size in reversed(shape):
        if left == 1 and size > 1:
            left, (stride,) = runs.pop()
        if left % size:
            return None
        strides.append(stride)
        left, stride = left // size, stride * size
    return x._replace(shape=shape, strides=tuple(reversed(strides)))


def axes_in(order: str, rank: int) -> Shape | None:
    """From the outermost in memory, for the order "F". None stands for "C"."""
    return tuple(range(rank))[::-1] if order == "F" else None


def _check_rank(name: str, shape: Shape) -> None:
    if len(shape) > MAX_RANK:
        raise ValueError(
            f"{name}: the result would have {len(shape)} axes; the limit is {MAX_RANK}"
        )
