"""`segment_cumsum`, `segment_log_softmax`, `segment_argsort` and `segment_topk`."""

# mypy: no-warn-return-any
from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from stook.core import intake
from stook.core.annotations import ArrayLike, Kind
from stook.core.arguments import as_count
from stook.core.autograd import autocast
from stook.core.dispatch import invoke
from stook.core.operation import Array, Shaped, Spelling
from stook.core.public import Symbolic, public
from stook.core.rules import each_of
from stook.elementwise.api import where
from stook.elementwise.reductions import summed
from stook.formula.promotion import rules_for
from stook.indexing.api import check_reducible, take
from stook.indexing.ids import Segments, check_rows, index_operands, unpack
from stook.indexing.segments import members_of
from stook.indexing.statistics import Members, add, less, multiply, picked, positions, subtract
from stook.indexing.within import top
from stook.indexing.within.scan import CUMSUM, Scan
from stook.sorting.api import argsort

_FLOAT32 = np.dtype(np.float32)


def segment_cumsum(
    values: ArrayLike[Kind],
    ids: Array | Segments,
    num_segments: int | None = None,
    *,
    reverse: bool = False,
) -> Kind:
    """Each row's running total within its segment, in the rows' own order.

    >>> stook.segment_cumsum([1, 10, 2, 20], [0, 1, 0, 1]).tolist()
    [1, 10, 3, 30]

    Args:
        values: An array with one row for each id. Integers are summed in 64 bits.
        ids: The segment of each row, from 0 and in any order; or a `Segments`.
        num_segments: The number of segments; by default, one more than the largest id.
        reverse: Whether the totals run from the last row to the first.
    """
    return _cumsum(values, *_unpack("segment_cumsum", ids, num_segments, values), bool(reverse))


def segment_log_softmax(
    values: ArrayLike[Kind], ids: Array | Segments, num_segments: int | None = None
) -> Kind:
    """The logarithm of `segment_softmax`, accurate even where the softmax would round to 0.

    >>> stook.segment_log_softmax([0.0, 7.0, -1000.0], [0, 1, 0]).tolist()
    [0.0, 0.0, -1000.0]

    Args:
        values: Floating-point scores, with one row for each id.
        ids: The segment of each row, from 0 and in any order; or a `Segments`.
        num_segments: The number of segments; by default, one more than the largest id.
    """
    return _log_softmax(values, *_unpack("segment_log_softmax", ids, num_segments, values))


def segment_argsort(
    values: ArrayLike[Kind],
    ids: Array | Segments,
    num_segments: int | None = None,
    *,
    descending: bool = False,
) -> Kind:
    """The row numbers sorted by id, and within each segment by value.

    >>> stook.segment_argsort([5, 9, 2, 7], [1, 0, 1, 0]).tolist()
    [3, 1, 2, 0]

    Equal values keep their order, and NaN comes last in both directions.

    Args:
        values: An array with one number for each id.
        ids: The segment of each row, from 0 and in any order; or a `Segments`.
        num_segments: The number of segments; by default, one more than the largest id.
        descending: Whether the values fall within each segment. The ids still rise.
    """
    return _argsort(
        values, *_unpack("segment_argsort", ids, num_segments, values), bool(descending)
    )


def segment_topk(
    values: ArrayLike[Kind],
    ids: Array | Segments,
    k: int,
    num_segments: int | None = None,
    *,
    largest: bool = True,
) -> tuple[Kind, Kind]:
    """The `k` best values of each segment, best first, and their rows: (num_segments, k) each.

    >>> top, rows = stook.segment_topk([5, 9, 2, 7], [0, 0, 1, 0], 2)
    >>> top.tolist(), rows.tolist()
    ([[9, 7], [2, 0]], [[1, 3], [2, -1]])

    Ties give the first row, and NaN is the worst. A segment with fewer than `k` rows is filled with
    the value 0 and the row -1.

    Args:
        values: An array with one number for each id.
        ids: The segment of each row, from 0 and in any order; or a `Segments`.
        k: How many to keep of each segment.
        num_segments: The number of segments; by default, one more than the largest id.
        largest: Whether the best values are the largest or the smallest.
    """
    best, rows = _topk(
        values, *_unpack("segment_topk", ids, num_segments, values), k, bool(largest)
    )
    return best, rows


def _unpack(name: str, ids: Any, num_segments: Any, values: Array) -> tuple[Array, Any, int | None]:
    if isinstance(values, Symbolic):
        raise TypeError(f"fuse: {name} cannot be fused; call it before or after")
    return unpack(name, ids, num_segments, values)


@public
def _cumsum(values: Array, ids: Array, segments: Any, count: int | None, reverse: bool) -> Array:
    indices, segments = index_operands(_CUMSUM.name, ids, segments, count)
    return invoke(_CUMSUM, (segments, rules_for(values), reverse), (values, *indices))


@public
def _log_softmax(values: Array, ids: Array, segments: Any, count: int | None) -> Array:
    name, convert = "segment_log_softmax", intake.way_back(values)
    (values,) = autocast.cast(name, "float32", (values,))
    values, members = members_of(name, values, ids, segments, count)
    check_reducible(name, "softmax", dtype := intake.dtype_of(name, values))
    values = intake.astype(values, _FLOAT32) if dtype.itemsize < 4 else values
    # First the maximum is taken away, which loses nothing of large values.
    largest = members.reduce(intake.detached(values), "max")
    largest = where(subtract(largest, largest), 0, largest)  # 0 unless it is finite
    near = subtract(values, members.spread(largest))
    result = subtract(near, members.spread(members.reduce(near, "logsumexp")))
    result = intake.astype(result, dtype) if dtype.itemsize < 4 else result
    return convert(result) if convert else result


@public
def _argsort(
    values: Array, ids: Array, segments: Any, count: int | None, descending: bool
) -> Array:
    convert = intake.way_back(values)
    values, members = _ranked("segment_argsort", values, ids, segments, count)
    members.reduce(intake.detached(values)[:, None][:, :0], "sum")  # only checks the ids
    order = _order(values, members, descending)
    return convert(order) if convert else order


@public
def _topk(
    values: Array, ids: Array, segments: Any, count: int | None, k: Any, largest: bool
) -> Any:
    name, convert = _TOP_ROWS.name, intake.way_back(values)
    values, members = _ranked(name, values, ids, segments, count)
    k, keys = as_count(name, "k", k), intake.detached(values)
    if (
        intake.is_on_device(keys)
        or intake.needs_rules(keys, members.ids)
        or not 0 < k <= top.MOST_KEPT
    ):
        rows = _top_by_sorting(keys, members, k, largest)
    else:
        rows = invoke(_TOP_ROWS, (members.segments, k, largest), (keys, members.ids))
    results = picked(values, rows, np.zeros((), intake.dtype_of(name, values))), rows
    return each_of(results, convert) if convert else results


def _ranked(name: str, values: Array, *ids: Any) -> tuple[Array, Members]:
    values, members = members_of(name, values, *ids)
    check_reducible(name, "an order", intake.dtype_of(name, values))
    if values.ndim != 1:
        raise ValueError(f"{name}: values must have one axis, but has shape {tuple(values.shape)}")
    return values, members


def _order(values: Array, members: Members, descending: bool) -> Array:
    order = argsort(values, descending=descending)
    return take(order, argsort(take(members.ids, order)))


def _top_by_sorting(values: Array, members: Members, k: int, largest: bool) -> Array:
    counts, order = members.counts(values, None), _order(values, members, largest)
    ends = _cumsum(counts, multiply(counts, 0), 1, None, False)
    ranks = positions(order, k)
    places = add(subtract(ends, counts)[:, None], ranks)
    return picked(order, where(less(ranks, counts[:, None]), places, -1), np.array(-1))


def _lower_cumsum(
    name: str, operands: Sequence[Shaped], segments: int, rules: str, reverse: bool
) -> Scan:
    values, ids, *packed = operands
    check_rows(name, values, ids)
    check_reducible(name, "sum", values.dtype)
    dtype = summed(values.dtype, rules) if values.dtype.kind in "biu" else values.dtype
    return Scan(segments, dtype.name, reverse, bool(packed))


_CUMSUM = Spelling("segment_cumsum", CUMSUM, _lower_cumsum, widens=True)
_TOP_ROWS = Spelling("segment_topk", top.TOP_ROWS, lambda name, operands, *how: top.Top(*how))
