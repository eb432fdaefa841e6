"""Reducing the rows that share an id: `segment_reduce` and `segment_softmax`.

Pickles of the first release look for `Segments` here.
"""

# mypy: no-warn-return-any
from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal, overload

import numpy as np

from stook.core import intake
from stook.core.annotations import ArrayLike, Kind
from stook.core.arguments import as_count, as_dtype, check_choice
from stook.core.autograd import autocast
from stook.core.dispatch import invoke
from stook.core.operation import Array, DType, NDArray, Shaped, Spelling
from stook.core.public import Symbolic, public
from stook.core.rules import each_of
from stook.elementwise.reductions import summed
from stook.formula.promotion import floating, rules_for
from stook.indexing.api import check_castable, check_reducible, kernel_converts
from stook.indexing.grouping import by_ids
from stook.indexing.ids import Segments, check_rows, index_operands, unpack
from stook.indexing.lowering import as_mode
from stook.indexing.operation import SCATTER, Scattering
from stook.indexing.softmax import SOFTMAX, Normalising
from stook.indexing.statistics import STATISTICS, Members, reduce_in_steps
from stook.primitives.reductions import OPERATORS


@overload
def segment_reduce(
    values: ArrayLike[Kind],
    ids: Array | Segments,
    num_segments: int | None = None,
    *,
    reduce: str,
    mode: str = "raise",
    return_arg: Literal[True],
    dtype: Any = None,
    skip_nan: bool = False,
    fill_value: Any = None,
) -> tuple[Kind, Kind]: ...
@overload
def segment_reduce(
    values: ArrayLike[Kind],
    ids: Array | Segments,
    num_segments: int | None = None,
    *,
    reduce: str = "sum",
    mode: str = "raise",
    return_arg: bool = False,
    dtype: Any = None,
    skip_nan: bool = False,
    fill_value: Any = None,
    ddof: int = 0,
) -> Kind: ...
def segment_reduce(
    values: Array,
    ids: Array | Segments,
    num_segments: int | None = None,
    *,
    reduce: str = "sum",
    mode: str = "raise",
    return_arg: bool = False,
    dtype: Any = None,
    skip_nan: bool = False,
    fill_value: Any = None,
    ddof: int = 0,
) -> Any:
    """Reduce the rows of `values` that share an id, to one row for each segment.

    >>> top, arg = stook.segment_reduce([2, 5, 3], [0, 0, 1], 3, reduce="max", return_arg=True)
    >>> top.tolist(), arg.tolist()
    ([5, 3, 0], [1, 2, -1])

    Args:
        values: An array with one row for each id.
        ids: The segment of each row, from 0 and in any order; or a `Segments`.
        num_segments: The number of segments; by default, one more than the largest id.
        reduce: "sum", "prod", "mean", "min", "max", "logsumexp", "var", "std", "first" or "last".
        mode: What an id that is negative or too large does: "raise", "clip" or "drop".
        return_arg: Whether to also return the row that holds each min, max, first or last. Ties
            give the first row, and an empty segment gives -1.
        dtype: The result's dtype. By default it is that of `values`, except that integers are
            summed and multiplied in 64 bits, booleans are counted, and their mean or variance is a
            float.
        skip_nan: Whether to leave out each NaN.
        fill_value: What an empty segment gives; by default 0 (1 for prod, -inf for logsumexp).
        ddof: A variance divides by the count minus this, and is NaN unless that is positive.
    """
    has_steps = skip_nan or ddof or fill_value is not None
    if isinstance(values, Symbolic):
        if has_steps:
            raise TypeError(
                "fuse: segment_reduce with skip_nan, fill_value or ddof cannot be fused"
            )
        given = {"mode": mode, "return_arg": return_arg, "dtype": dtype}
        return values.stand_in("segment_reduce", values, ids, num_segments, reduce, **given)
    ids, segments, count = unpack("segment_reduce", ids, num_segments, values)
    if has_steps or reduce in STATISTICS:
        options = reduce, return_arg, dtype, skip_nan, fill_value, ddof
        return _reduce_in_steps(values, ids, segments, count, mode, *options)
    return _reduce(values, ids, segments, count, reduce, mode, return_arg, dtype)


def segment_softmax(
    values: ArrayLike[Kind], ids: Array | Segments, num_segments: int | None = None
) -> Kind:
    """The softmax over the rows that share an id, for each column on its own.

    >>> stook.segment_softmax([1.0, 7.0, 1.0], [0, 1, 0]).tolist()
    [0.5, 1.0, 0.5]

    Args:
        values: Floating-point scores, with one row for each id.
        ids: The segment of each row, from 0 and in any order; or a `Segments`.
        num_segments: The number of segments; by default, one more than the largest id.
    """
    if isinstance(values, Symbolic):
        return values.stand_in("segment_softmax", values, ids, num_segments)
    return _softmax(values, *unpack("segment_softmax", ids, num_segments, values))


def members_of(
    name: str, values: Array, ids: Array, segments: Any, count: int | None, mode: str = "raise"
) -> tuple[Array, Members]:
    """For a function of several steps: the values as an array, and `unpack`'s ids beside them."""
    values = intake.as_array(name, values)
    ids = intake.like(name, values, intake.as_indices(name, ids))
    (own, *_), segments = index_operands(name, ids, segments, count)
    check_rows(name, *(Shaped(tuple(a.shape), intake.dtype_of(name, a)) for a in (values, own)))

    def reduce(x: Array, reduce: str, return_arg: bool = False, dtype: Any = None) -> Any:
        return _reduce(x, ids, segments, count, reduce, mode, return_arg, dtype, name)

    return values, Members(reduce, own, segments, mode)


@public
def _reduce_in_steps(
    values: Array,
    ids: Array,
    segments: Any,
    count: int | None,
    mode: str,
    reduce: str,
    return_arg: bool,
    dtype: Any,
    skip_nan: bool,
    fill_value: Any,
    ddof: Any,
) -> Any:
    name, convert = "segment_reduce", intake.way_back(values)
    _check_reduction(name, reduce, return_arg)
    values, members = members_of(name, values, ids, segments, count, mode)
    own, ddof = intake.dtype_of(name, values), as_count(name, "ddof", ddof)
    if dtype is not None:
        check_castable(name, own, dtype := as_dtype(name, dtype), "values", "a result")
    if reduce in ("var", "std"):
        check_reducible(name, reduce, own)
        if dtype is not None and dtype.kind in "biu":
            raise TypeError(f"{name}: {reduce} needs a floating-point dtype, not {dtype}")
    elif ddof:
        raise ValueError(f"{name}: ddof needs reduce='var' or 'std', not {reduce!r}")
    results = reduce_in_steps(
        members, values, reduce, return_arg, dtype, skip_nan, fill_value, ddof
    )
    result = results if return_arg else results[0]
    return each_of(result, convert) if convert else result


def _check_reduction(name: str, reduce: str, return_arg: bool) -> None:
    if return_arg and reduce not in ("min", "max", "first", "last"):
        raise ValueError(
            f"{name}: return_arg needs reduce='min' or 'max', or 'first' or 'last', not {reduce!r}"
        )
    check_choice(name, "reduce", reduce, (*OPERATORS, "mean", "logsumexp", *STATISTICS))


@public
def _reduce(
    values: Array,
    ids: Array,
    segments: Any,
    count: int | None,
    reduce: str,
    mode: str,
    return_arg: bool,
    dtype: Any = None,
    name: str = "segment_reduce",
) -> Any:
    _check_reduction(name, reduce, return_arg)
    if reduce == "logsumexp":
        (values,) = autocast.cast(name, "float32", (values,))
    own = intake.dtype_of(name, values)
    if dtype is None:
        dtype = _widened(reduce, own, rules_for(values)) if own.kind in "biu" else own
    elif (dtype := as_dtype(name, dtype)) != own:
        check_castable(name, own, dtype, "values", "a result")
        if reduce not in ("sum", "prod", "mean") or not kernel_converts(own, dtype, reduce):
            values = intake.astype(intake.as_array(name, values), dtype)
    empty = _empty_segment(reduce, dtype)
    indices, segments = index_operands(name, ids, segments, count)
    try:
        result = invoke(_reducing(name), (segments, reduce, mode), (empty, values, *indices))
    except MemoryError as error:
        raise MemoryError(f"{error}{intake.RENUMBER}") from None
    if not return_arg:
        return result
    extremes, values = (intake.detached(array) for array in (result, values))
    return result, invoke(_reducing(name), (segments, "arg", mode), (extremes, values, indices[0]))


@public
def _softmax(values: Array, ids: Array, segments: Any, count: int | None) -> Array:
    indices, segments = index_operands("segment_softmax", ids, segments, count)
    return invoke(_SOFTMAX, (segments,), (values, *indices))


def _widened(reduce: str, dtype: DType, rules: str) -> DType:
    if reduce == "mean":
        return floating(dtype, rules)
    may_overflow = reduce == "sum" or (reduce == "prod" and dtype.kind != "b")
    return summed(dtype, rules) if may_overflow else dtype


@functools.cache
def _empty_segment(reduce: str, dtype: DType) -> NDArray:
    check_reducible("segment_reduce", reduce, dtype)
    empty = OPERATORS[reduce].empty if reduce in OPERATORS else 0
    return np.array(-math.inf if reduce == "logsumexp" else empty, dtype)


def _lower_reduce(
    name: str, operands: Sequence[Shaped], segments: int, reduce: str, mode: str
) -> Scattering:
    _, values, ids, *packed = operands
    check_rows(name, values, ids)
    access = by_ids(segments, values.shape, as_mode(name, mode, ("raise", "clip", "drop")))
    # Where an empty segment's value is the identity, there is no need to count updates.
    has_identity = reduce == "sum" or (reduce == "prod" and values.dtype.kind != "c")
    return Scattering(access, reduce, has_identity, bool(packed))


def _lower_softmax(name: str, operands: Sequence[Shaped], segments: int) -> Normalising:
    values, ids, *packed = operands
    check_rows(name, values, ids)
    check_reducible(name, "softmax", values.dtype)
    return Normalising(segments, bool(packed))


@functools.cache
def _reducing(name: str) -> Spelling:
    return Spelling(name, SCATTER, _lower_reduce)


_SOFTMAX = Spelling("segment_softmax", SOFTMAX, _lower_softmax, widens=True)
