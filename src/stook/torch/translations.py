"""Each of PyTorch's indexing operators as a gather or a scatter.

A translation accepts only what it is sure that PyTorch would, with the same answer and strides.
For anything else it gives None, and PyTorch's kernel computes the answer or raises its own error.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from stook.core.arguments import broadcast
from stook.core.operation import Shape, Shaped, Tensor, View
from stook.indexing import keys, lowering
from stook.indexing.access import Access, Lookup, Walk
from stook.indexing.keys import Entry
from stook.indexing.masks import operation as masks
from stook.indexing.operation import Scattering
from stook.torch import gains

LONG_MASK = 1 << 14  # a shorter one is faster in PyTorch's one pass
_REDUCTIONS = {"sum": "sum", "prod": "prod", "mean": "mean", "amax": "max", "amin": "min"}
# PyTorch rounds a half-precision sum at every step, so ours would be a different answer.
_REDUCED = frozenset(map(np.dtype, ("u1", "i1", "i2", "i4", "i8", "f4", "f8")))
_MOVED = {"bool", "float16", "bfloat16", "complex64", "complex128", *(d.name for d in _REDUCED)}

Arguments = tuple[tuple[Any, ...], tuple[Tensor, ...]]  # hashable options, and tensors


class Translation(NamedTuple):
    parameters: Access | Scattering
    operands: Sequence[View]  # each names its tensor by its buffer's slot


class Operator(NamedTuple):
    parameters: str  # their names; if PyTorch's differ, the operator is left alone
    gain: Callable[..., int]  # runs on every call
    arguments: Callable[..., Arguments | None]
    translate: Callable[..., Translation | None]  # takes the options, then a view of each tensor
    in_place: bool = False
    finish: Callable[..., None] | None = None  # takes the result, then the options


def _is_index(index: View, may_be_int32: bool = True) -> bool:
    return index.dtype == np.int64 or (may_be_int32 and index.dtype == np.int32)


def _can(reduce: str, x: View, updates: View | None = None) -> bool:
    if updates is not None and updates.dtype != x.dtype:
        return False
    return x.dtype.name in _MOVED if reduce == "set" else x.dtype in _REDUCED


def _along_one_axis(x: Shape, dim: int, index: View) -> Access | None:
    if not (-len(x) <= dim < len(x) and len(index.shape) == 1):
        return None
    shaped = Shaped(index.shape, index.dtype)
    return lowering.along_one_axis("", x, shaped, dim, "raise")._replace(from_end=False)


def _element_by_element(x: Shape, dim: int, index: View) -> tuple[Access, View] | None:
    """The index may be smaller than `x`. Axes along which it was only expanded are dropped."""
    rank = len(x)
    if not (-rank <= dim < rank == len(index.shape) and _is_index(index, may_be_int32=False)):
        return None
    dim %= rank
    if any(index.shape[axis] > x[axis] for axis in range(rank) if axis != dim):
        return None
    own = tuple(a for a in range(rank) if a == dim or (index.strides[a] and index.shape[a] > 1))
    walks = tuple(Walk() if axis == dim else Walk(axis) for axis in range(rank))
    access = Access(x, index.shape, walks, (Lookup(0, (dim,), own),), "raise", from_end=False)
    shape, strides = (tuple(each[axis] for axis in own) for each in (index.shape, index.strides))
    return access, index._replace(shape=shape, strides=strides)


def _by_key(x: Shape, pattern: Sequence[Entry], indices: Sequence[View]) -> Access | None:
    if not all(map(_is_index, indices)):
        return None
    try:
        return keys.lower("", x, [Shaped(i.shape, i.dtype) for i in indices], pattern, "raise")
    except IndexError:
        return None


def index_select(dim: int, x: View, index: View) -> Translation | None:
    access = _along_one_axis(x.shape, dim, index) if _is_index(index) and _can("set", x) else None
    return access and Translation(access, (x, index))


def gather(dim: int, x: View, index: View) -> Translation | None:
    found = _element_by_element(x.shape, dim, index) if _can("set", x) else None
    return found and Translation(found[0], (x, found[1]))


def take(x: View, index: View) -> Translation | None:
    if not (x.shape and _is_index(index, may_be_int32=False) and _can("set", x)):
        return None
    shaped = Shaped(index.shape, index.dtype)
    return Translation(lowering.along_one_axis("", x.shape, shaped, None, "raise"), (x, index))


def index(pattern: Sequence[Entry], x: View, *indices: View) -> Translation | None:
    """PyTorch's result takes its strides from the operands'. Only here is it surely row-major."""
    access = _by_key(x.shape, pattern, indices) if _can("set", x) else None
    if access is None or (len(access.shape) > 1 and 1 in access.shape):
        return None
    return Translation(access, (x, *indices))


def index_put(
    pattern: Sequence[Entry], accumulate: bool, x: View, values: View, *indices: View
) -> Translation | None:
    reduce = "sum" if accumulate else "set"
    access = _by_key(x.shape, pattern, indices) if _can(reduce, x, values) else None
    if access is None or broadcast(values.shape, access.shape) != access.shape:
        return None
    return Translation(Scattering(access, reduce), (x, values, *indices))


def rows(reduce: str, dim: int, x: View, source: View, index: View) -> Translation | None:
    """index_add and index_copy."""
    is_known = _is_index(index, may_be_int32=reduce == "sum") and _can(reduce, x, source)
    access = _along_one_axis(x.shape, dim, index) if is_known else None
    if access is None or access.shape != source.shape:
        return None
    return Translation(Scattering(access, reduce), (x, source, index))


def scatter(
    reduce: str, include_self: bool, dim: int, x: View, source: View, index: View
) -> Translation | None:
    found = _element_by_element(x.shape, dim, index) if _can(reduce, x, source) else None
    if found is None or len(source.shape) != len(index.shape):
        return None
    if any(own < wanted for own, wanted in zip(source.shape, index.shape, strict=True)):
        return None
    # PyTorch's integer means wrap, and a product in another order could be 0 times infinity.
    if reduce == ("prod" if x.dtype.kind == "f" else "mean"):
        return None
    how = Scattering(found[0], reduce, include_self)
    return Translation(how, (x, source._replace(shape=index.shape), found[1]))


def embedding_backward(
    words: int, padding: int, zero: View, gradient: View, ids: View
) -> Translation | None:
    if not (gradient.shape[:-1] == ids.shape and gradient.shape and gradient.dtype.kind == "f"):
        return None
    if not (_is_index(ids) and _can("sum", gradient) and words > 0):
        return None
    shaped, table = Shaped(ids.shape, ids.dtype), (words, gradient.shape[-1])
    access = lowering.along_one_axis("", table, shaped, 0, "raise")._replace(from_end=False)
    return Translation(Scattering(access, "sum"), (zero, gradient, ids))


def _clear_padding(result: Tensor, words: int, padding: int) -> None:
    if 0 <= padding < words:
        result[padding].zero_()


_ALL, _ARRAY = Entry("slice", (None, None, None)), Entry("array")


def _key(
    x: Tensor, indices: Sequence[Tensor | None]
) -> tuple[tuple[Entry, ...], list[Tensor]] | None:
    pattern, arrays = [], []
    for array in indices:
        if array is None:
            pattern.append(_ALL)
        elif array.dtype is not torch.bool:
            pattern.append(_ARRAY)
            arrays.append(array)
        elif not array.ndim:
            return None
        elif array.numel() >= LONG_MASK and array.untyped_storage() is not x.untyped_storage():
            pattern.append(Entry("mask", tuple(array.shape)))
            arrays.append(masks.positions_of(array))
        else:
            return None
    return (tuple(pattern), arrays) if arrays else None


def _index_arguments(x: Tensor, indices: Sequence[Tensor | None]) -> Arguments | None:
    key = _key(x, indices)
    return key and ((key[0],), (x, *key[1]))


def _index_put_arguments(
    x: Tensor, indices: Any, values: Tensor, accumulate: bool = False, unsafe: bool = False
) -> Arguments | None:
    key = _key(x, indices)
    return key and ((key[0], accumulate), (x, values, *key[1]))


def _value_arguments(x: Tensor, dim: int, index: Tensor, value: Any) -> Arguments | None:
    """Only for a value that PyTorch's checks for overflow pass in any dtype."""
    is_small = type(value) is not complex and -127 * x.is_signed() <= value <= 127
    if not (is_small and (type(value) is int or x.is_floating_point())):
        return None
    source = torch.full((), value, dtype=x.dtype, device="cpu").expand(index.shape)
    return ("set", True, dim), (x, source, index)


def _embedding_arguments(
    gradient: Tensor, ids: Tensor, words: int, padding: int, scales: bool
) -> Arguments | None:
    return None if scales else ((words, padding), (gradient.new_zeros(()), gradient, ids))


def _scatter_reduce_arguments(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Arguments | None:
    known = _REDUCTIONS.get(reduce)
    return None if known is None else ((known, include_self, dim), (x, source, index))


def _updating(name: str, *definition: Any) -> dict[str, Operator]:
    """An operator, and its form that works in place."""
    base, dot, overload = name.partition(".")
    return {
        name: Operator(*definition),
        f"{base}_{dot}{overload}": Operator(*definition)._replace(in_place=True),
    }


# `embedding`, `take_along_dim` and `index_put` reach these through PyTorch's own definitions.
OPERATORS = {
    "index_select": Operator(
        "self dim index", gains.of_selecting, lambda x, dim, i: ((dim,), (x, i)), index_select
    ),
    "gather": Operator(
        "self dim index sparse_grad",
        gains.of_gathering,
        lambda x, dim, i, **_: ((dim,), (x, i)),
        gather,
    ),
    "take": Operator("self index", gains.of_taking, lambda x, i: ((), (x, i)), take),
    "index.Tensor": Operator("self indices", gains.of_key, _index_arguments, index),
    "_index_put_impl_": Operator(
        "self indices values accumulate unsafe",
        gains.of_key,
        _index_put_arguments,
        index_put,
        in_place=True,
    ),
    "embedding_dense_backward": Operator(
        "grad_output indices num_weights padding_idx scale_grad_by_freq",
        gains.of_embedding,
        _embedding_arguments,
        embedding_backward,
        finish=_clear_padding,
    ),
    **_updating(
        "index_add",
        "self dim index source alpha",
        gains.of_adding_slices,
        lambda x, dim, i, source, alpha=1: ((dim,), (x, source, i)) if alpha == 1 else None,
        partial(rows, "sum"),
    ),
    **_updating(
        "index_copy",
        "self dim index source",
        gains.of_copying,
        lambda x, dim, i, source: ((dim,), (x, source, i)),
        partial(rows, "set"),
    ),
    **_updating(
        "scatter.src",
        "self dim index src",
        gains.of_setting,
        lambda x, dim, i, source: (("set", True, dim), (x, source, i)),
        scatter,
    ),
    **_updating(
        "scatter.value", "self dim index value", gains.of_setting, _value_arguments, scatter
    ),
    **_updating(
        "scatter_add",
        "self dim index src",
        gains.of_adding_elements,
        lambda x, dim, i, source: (("sum", True, dim), (x, source, i)),
        scatter,
    ),
    **_updating(
        "scatter_reduce.two",
        "self dim index src reduce include_self",
        gains.of_elements,
        _scatter_reduce_arguments,
        scatter,
    ),
}
