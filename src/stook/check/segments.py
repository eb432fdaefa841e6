"""Reductions within segments, by ids and by `Segments`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import stook
from stook.check.case import LARGE, Inputs, Pairs, case
from stook.core.operation import NDArray

SEGMENTS = 60


def each_segment(
    values: NDArray, ids: NDArray, reduce: Callable[..., Any], empty: float = 0
) -> NDArray:
    found = [reduce(values[ids == id], axis=0) for id in np.unique(ids)]
    results = np.full((SEGMENTS, *values.shape[1:]), empty, found[0].dtype)
    results[np.unique(ids)] = found
    return results


def logsumexp(values: NDArray, axis: int) -> Any:
    return np.logaddexp.reduce(values.astype(np.float64), axis)


@case(
    *[("sum", "float32", width) for width in (1, 64)],
    *[(reduce, "float32", 5) for reduce in ("mean", "min", "max")],
    *[("sum", dtype, 5) for dtype in ("int32", "bfloat16", "float64", "complex64")],
    ("max", "int64", 5),
    ("min", "int8", 5),
)
def reduce(on: Inputs, reduce: Any, dtype: str, width: int) -> Pairs:
    values, ids = on.whole(200, width, dtype=dtype), on.skewed_ids(SEGMENTS, 200)
    wide = values.astype(np.float32) if dtype == "bfloat16" else values
    wanted = each_segment(wide, ids, getattr(np, reduce))
    yield stook.segment_reduce(on(values), on(ids), SEGMENTS, reduce=reduce), wanted
    grouped = stook.Segments(on(ids), SEGMENTS)
    yield stook.segment_reduce(on(values), grouped, reduce=reduce), wanted


@case()
def long_segments(on: Inputs) -> Pairs:
    """They hold blocks of two sizes."""
    lengths = np.array([70, 8300, 0, 1, 130])
    values, ids = on.whole(lengths.sum(), 1), np.repeat(np.arange(5), lengths)
    segments = stook.Segments.from_offsets(on(np.array([0, *lengths.cumsum()])))
    yield stook.segment_reduce(on(values), segments), each_segment(values, ids, np.sum)[:5]
    totals = each_segment(values, ids, logsumexp)
    yield np.log(stook.segment_softmax(on(values), segments)), values - totals[ids]


@case()
def sum_after_a_sort_by_digits(on: Inputs) -> Pairs:
    values, ids = on.whole(2500, 5), on.skewed_ids(300, 2500)
    np.add.at(sums := np.zeros((300, 5)), ids, values)
    yield stook.segment_reduce(on(values), on(ids), 300), sums


@case(LARGE)
def many_rows(on: Inputs, _: str) -> Pairs:
    values, ids = on.whole(600_000), on.skewed_ids(70_000, 600_000)
    yield stook.segment_reduce(on(values), on(ids), 70_000), np.bincount(ids, values, 70_000)


@case()
def softmax_by_far_apart_ids(on: Inputs) -> Pairs:
    values, ids = on.normal(200), on.ids(SEGMENTS, 200)
    wanted = np.exp(values - each_segment(values, ids, logsumexp)[ids])
    yield stook.segment_softmax(on(values), on(ids << 30), 1 << 40), wanted


@case()
def offsets(on: Inputs) -> Pairs:
    lengths = on.ids(9, 50)
    values, ids = on.whole(lengths.sum(), 5), np.repeat(np.arange(50), lengths)
    segments = stook.Segments.from_offsets(on(np.array([0, *lengths.cumsum()])))
    yield segments.ids, ids
    yield stook.segment_reduce(on(values), segments), each_segment(values, ids, np.sum)[:50]
    yield stook.Segments(on(ids)).offsets, [0, *np.bincount(ids).cumsum()]


@case()
def extremes_with_their_rows(on: Inputs) -> Pairs:
    values, ids = on.whole(200, 5), on.skewed_ids(SEGMENTS, 200)
    top, rows = stook.segment_reduce(on(values), on(ids), SEGMENTS, reduce="max", return_arg=True)
    maxima = each_segment(values, ids, np.max)
    yield top, maxima
    candidates = np.where(values == maxima[ids], np.arange(200)[:, None], 200)
    yield rows, each_segment(candidates, ids, np.min, empty=-1)


@case()
def special_values(on: Inputs) -> Pairs:
    values, ids = on.normal(200, 5), on.ids(SEGMENTS, 200)
    values.flat[on.ids(values.size, 3, 50)] = np.array([[np.nan], [np.inf], [-np.inf]])
    for name, reduce in (("min", np.min), ("max", np.max)):
        found = stook.segment_reduce(on(values), on(ids), SEGMENTS, reduce=name)
        yield found, each_segment(values, ids, reduce)
    with np.errstate(invalid="ignore"):
        powers = np.exp(values - each_segment(values, ids, np.max)[ids])
    shares = powers / each_segment(powers, ids, np.sum)[ids]
    yield stook.segment_softmax(on(values), on(ids), SEGMENTS), shares


@case(1, 4)
def softmax(on: Inputs, width: int) -> Pairs:
    values, ids = on.normal(200, width), on.skewed_ids(SEGMENTS, 200)
    totals = each_segment(values, ids, logsumexp, empty=-np.inf)
    yield stook.segment_reduce(on(values), on(ids), SEGMENTS, reduce="logsumexp"), totals
    for spelled in (on(ids), stook.Segments(on(ids), SEGMENTS)):
        yield stook.segment_softmax(on(values), spelled, SEGMENTS), np.exp(values - totals[ids])
