"""The suite `segments`: group-bys and functions within groups, beside data frames."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import stook
from stook.bench.datasets import NDArray, uniform_ids
from stook.bench.peers import Peers
from stook.bench.suite import TOLERANCE, Contest, Group, Run, Settings, Suite, Unread

KEYED_ROWS, KEYED_GROUPS = 5_000_000, (1000, 30_000, 1_000_000)
POINTS, VOXELS = 2_000_000, (0.2, 0.05)  # a voxel's side; the points have a deviation of 1
ROWS, GROUPS, KEPT = 1_000_000, (100, 3000, 100_000), 5
QUICK_SHARE = 100  # a quick run has one in so many of the rows
_ROUNDING = 1e-9


def suite(settings: Settings) -> Suite:
    if settings.peers.device != "cpu":
        return Suite([])
    share, cases = QUICK_SHARE if settings.quick else 1, settings.cases
    voxels = [(POINTS // share, side) for side in VOXELS]
    groups = [Group("Voxel pooling", cases("{:,} points in voxels of {}", _voxels, voxels))]
    if settings.peers.load("pandas"):
        keyed = [(KEYED_ROWS // share, count) for count in KEYED_GROUPS]
        sizes = [(ROWS // share, count) for count in GROUPS]
        within = [
            *cases("var of {:,} rows in {:,} groups", partial(_reduction, "var", 1), sizes),
            *cases("last of {:,} rows in {:,} groups", partial(_reduction, "last", 0), sizes),
            *cases("cumsum of {:,} rows in {:,} groups", _cumsum, sizes),
            *cases("argsort of {:,} rows in {:,} groups", _argsort, sizes),
            *cases("top 5 of {:,} rows in {:,} groups", _top, sizes),
        ]
        whole = cases("mean of {:,} rows by {:,} keys", _mean, keyed)
        groups += Group("A whole group-by", whole), Group("Within groups", within)
    return Suite(groups)


class _Frames:
    """One table of keys `k` and numbers `v`, in each library. Nobody has grouped it beforehand."""

    def __init__(self, peers: Peers, keys: NDArray) -> None:
        self.keys, self.values = keys, np.random.default_rng(0).standard_normal(len(keys))
        self.polars, columns = peers.load("polars"), {"k": keys, "v": self.values}
        self.frame = peers.load("pandas").DataFrame(columns)
        self.lazy = self.polars and self.polars.LazyFrame(columns)

    def grouped(self) -> Any:
        return self.frame.groupby("k", sort=False)["v"]

    def aggregate(self, name: str, ours: Run) -> Contest:
        """Each lists the groups in its own order; they are sorted only to be checked."""

        def with_pandas() -> Unread:
            result = self.grouped().agg(name)
            return Unread(lambda: _by_key(result.index, result))

        def with_polars(pl: Any) -> Unread:
            result = self.lazy.group_by("k").agg(getattr(pl.col("v"), name)()).collect()
            return Unread(lambda: _by_key(*result))

        return self.contest(ours, with_pandas, with_polars)

    def contest(self, ours: Run, with_pandas: Run, with_polars: Callable[[Any], Any]) -> Contest:
        rivals = {"pandas": with_pandas}
        if self.polars:
            rivals["polars"] = partial(with_polars, self.polars)
        return Contest(np.asarray(with_pandas()), ours, rivals, _ROUNDING)


def _by_key(keys: Any, values: Any) -> Any:
    return np.nan_to_num(np.asarray(values)[np.argsort(np.asarray(keys))])


def _mean(peers: Peers, rows: int, count: int) -> Contest:
    table = _Frames(peers, uniform_ids(2**63, count)[uniform_ids(count, rows)])

    def ours() -> Unread:
        segments, first = stook.Segments.from_keys(table.keys)
        keys = stook.take(table.keys, first)
        means = stook.segment_reduce(table.values, segments, reduce="mean")
        return Unread(lambda: _by_key(keys, means))

    return table.aggregate("mean", ours)


def _reduction(name: str, ddof: int, peers: Peers, rows: int, count: int) -> Contest:
    table = _Frames(peers, uniform_ids(count, rows))

    def ours() -> Unread:
        result = stook.segment_reduce(table.values, table.keys, reduce=name, ddof=ddof)
        return Unread(lambda: np.nan_to_num(result[np.unique(table.keys)]))

    return table.aggregate(name, ours)


def _cumsum(peers: Peers, rows: int, count: int) -> Contest:
    table = _Frames(peers, uniform_ids(count, rows))
    return table.contest(
        lambda: stook.segment_cumsum(table.values, table.keys),
        lambda: table.grouped().cumsum().to_numpy(),
        lambda pl: table.lazy.select(pl.col("v").cum_sum().over("k")).collect()["v"].to_numpy(),
    )


def _argsort(peers: Peers, rows: int, count: int) -> Contest:
    table = _Frames(peers, uniform_ids(count, rows))
    return table.contest(
        lambda: stook.segment_argsort(table.values, table.keys),
        lambda: table.frame.sort_values(["k", "v"]).index.to_numpy(),
        lambda pl: table.lazy.select(pl.arg_sort_by("k", "v")).collect()["k"].to_numpy(),
    )


def _top(peers: Peers, rows: int, count: int) -> Contest:
    """The check is of all the values that were kept, in order."""
    table = _Frames(peers, uniform_ids(count, rows))

    def ours() -> Unread:
        top, places = stook.segment_topk(table.values, table.keys, KEPT)
        return Unread(lambda: np.sort(top[places >= 0]))

    def with_pandas() -> Unread:
        result = table.frame.sort_values("v", ascending=False).groupby("k", sort=False).head(KEPT)
        return Unread(lambda: np.sort(result["v"]))

    def with_polars(pl: Any) -> Unread:
        result = table.lazy.group_by("k").agg(pl.col("v").top_k(KEPT)).collect()
        return Unread(lambda: np.sort(np.concatenate(result["v"].to_list())))

    return table.contest(ours, with_pandas, with_polars)


def _voxels(peers: Peers, count: int, side: float) -> Contest:
    """The mean of the points in each cube of a grid."""
    points = np.random.default_rng(0).standard_normal((count, 3), np.float32)

    def cubes() -> Any:
        return np.floor(points / side).astype(np.int32)

    def with_numpy() -> NDArray:
        cells = cubes()
        cells -= cells.min()
        keys = np.ravel_multi_index(tuple(cells.T), (int(cells.max()) + 1,) * 3)
        _, ids, counts = np.unique(keys, return_inverse=True, return_counts=True)
        return np.stack([np.bincount(ids, column) / counts for column in points.T], 1)

    def ours() -> Any:
        segments, first = stook.Segments.from_keys(cells := cubes())
        means = stook.segment_reduce(points, segments, reduce="mean")
        return Unread(lambda: means[np.lexsort(cells[first].T[::-1])])

    return Contest(with_numpy(), ours, {"NumPy": with_numpy}, TOLERANCE)
