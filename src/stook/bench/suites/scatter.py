"""The suite `scatter`: segment reductions, updates by index, and gradients."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import stook
from stook.bench import datasets
from stook.bench.datasets import NDArray, uniform_ids, values
from stook.bench.peers import TRUSTED, Peers
from stook.bench.suite import SUM_TOLERANCE, Case, Contest, Group, Rivals, Settings, Suite, trained
from stook.bench.suites import gather

ROWS, WIDTHS = (10_000, 200_000, 2_000_000), (1, 16, 64, 256)
SKEWED = [*itertools.product(("sum", "mean"), (30_000, 150_000, 1_000_000), WIDTHS[1:])]
ROWS_PER_SEGMENT = 16
HUGE_ELEMENTS = 5 * 10**8
_UFUNC_AT_ELEMENTS = 10**6  # for wide rows np.ufunc.at is never near the fastest, and takes minutes
ALONG = [
    ((1000, 1000), 1000, 1, "sum"),
    ((100_000, 16), 4, 1, "sum"),
    ((1000, 1000), 1000, 0, "sum"),
    ((1000, 1000), 1000, 1, "max"),
    ((4096, 256), 64, 1, "set"),
]
# The array's rows and width, and the number of indices.
ASSIGNMENTS = [(100_000, 64, 50_000), (1_000_000, 1, 500_000), (20_000, 768, 4096)]
GRADIENTS = [(1000, 64, 200_000), (100, 16, 10**6), (1000, 1, 10**6), (5000, 256, 100_000)]

Ids = Callable[[], NDArray]  # makes them, when the case is built


def suite(settings: Settings) -> Suite:
    peers = settings.peers
    skewed = settings.cases("{} of {} x {}, Zipf, Segments", _skewed, SKEWED)
    updates = [
        *settings.cases("scatter_along_axis {3} {0}, {1} on axis {2}", _along, ALONG),
        *settings.cases("set {2} rows of {0} x {1}", _set_rows, ASSIGNMENTS),
        *settings.cases("pad ({}, {}, {})", _pad, datasets.PADDED_BATCHES),
    ]
    gradients = settings.cases("{2} Zipf rows of {0} x {1}, with the gradient", _taken, GRADIENTS)
    groups = [
        Group("Sum, mean and max by ids", _reductions(settings, False)),
        Group("The same with Segments", _reductions(settings, True)),
        Group("Zipf bags: sum and mean by Segments", skewed),
        Group("Along an axis, set, pad", updates),
        Group("x[idx], forward and backward", gradients if peers.has_tensors else ()),
        Group("segment_softmax", _softmaxes(settings) if peers.has_geometric else ()),
    ]
    if peers.has_tensors and peers.has_geometric:
        groups.append(Group("Segment sum and softmax, forward and backward", _trained(settings)))
    return Suite(groups)


def _id_sources(settings: Settings) -> Iterator[tuple[str, int, int, Ids]]:
    """A name, the numbers of rows and segments, and a maker of the ids."""
    for rows in ROWS[1:2] if settings.quick else ROWS:
        segments = rows // ROWS_PER_SEGMENT
        uniform = partial(uniform_ids, segments, rows)
        yield "uniform", rows, segments, uniform
        if not settings.quick:
            yield "Zipf", rows, segments, partial(datasets.zipf_ids, segments, rows)
            yield "sorted", rows, segments, lambda uniform=uniform: np.sort(uniform())  # type: ignore[misc]
    for graph in settings.graphs:
        yield graph.name, graph.columns.size, graph.shape[1], graph.columns.copy


def _reductions(settings: Settings, grouped: bool) -> Iterator[Case]:
    peers, spelling = settings.peers, ", Segments" * grouped

    def build(rows: int, width: int, ids: Ids, segments: int, reduce: str) -> Contest:
        return reduction(peers, _rows(rows, width), ids(), segments, reduce, grouped)

    jobs = list(itertools.product(WIDTHS, ("sum", "mean", "max")))
    for name, rows, segments, ids in _id_sources(settings):
        for width, reduce in jobs[:8:4] if settings.quick else jobs:
            if settings.large or rows * width < HUGE_ELEMENTS:
                title = f"{reduce} of {rows} x {width} into {segments}, {name}{spelling}"
                yield Case(title, build, rows, width, ids, segments, reduce)
    if peers.load("sklearn"):
        title = f"digits: the mean image of each class{spelling}"
        yield Case(title, reduction, peers, *datasets.digits(), 10, "mean", grouped)


def _skewed(peers: Peers, reduce: str, rows: int, width: int) -> Contest:
    segments = rows // ROWS_PER_SEGMENT
    ids = datasets.zipf_ids(segments, rows)
    return reduction(peers, values(rows, width), ids, segments, reduce, True)


def _rows(count: int, width: int) -> NDArray:
    return values(count) if width == 1 else values(count, width)


def reduction(
    peers: Peers, x: NDArray, ids: NDArray, segments: int, reduce: str, grouped: bool
) -> Contest:
    """With `grouped`, peers too get what can be known of the ids beforehand: counts and order."""
    shape, column = (segments, *x.shape[1:]), (-1, *[1] * (x.ndim - 1))
    is_sorted = bool((ids[1:] >= ids[:-1]).all())

    def count() -> NDArray:
        return np.bincount(ids, minlength=segments).astype(np.float32).reshape(column)

    known = count()

    def finish(total: NDArray) -> NDArray:
        if reduce == "mean":
            return total / np.maximum(known if grouped else count(), 1)
        return total if reduce == "sum" else np.where(total == -np.inf, 0, total)

    def with_ufunc() -> NDArray:
        total = np.full(shape, -np.inf, x.dtype) if reduce == "max" else np.zeros(shape, x.dtype)
        (np.maximum if reduce == "max" else np.add).at(total, ids, x)
        return finish(total)

    rivals = Rivals(peers, x, ids, known)
    if x.ndim == 1 or x.size <= _UFUNC_AT_ELEMENTS or not (peers.torch or peers.jax):
        rivals["np.ufunc.at"] = with_ufunc
    if x.ndim == 1 and reduce != "max":
        rivals["np.bincount"] = lambda: finish(np.bincount(ids, x, segments))
    if reduce != "max" and (scipy := peers.load("scipy")):

        def matrix() -> Any:
            arrays = np.ones(len(ids), x.dtype), ids, np.arange(len(ids) + 1)
            return scipy.sparse.csc_array(arrays, (segments, len(ids)))

        built = matrix().tocsr() if grouped else None
        rivals["SciPy product"] = lambda: finish((matrix() if built is None else built) @ x)
    if peers.torch:
        rivals |= _torch_reductions(peers.torch, rivals.tensors, reduce, grouped, is_sorted)

    def with_jax(jnp: Any, x: Any, ids: Any, known: Any) -> Any:
        hints = {"mode": TRUSTED, "indices_are_sorted": is_sorted}
        if reduce == "max":
            top = jnp.full(shape, -jnp.inf).at[ids].max(x, **hints)
            return jnp.where(top == -jnp.inf, 0, top)
        total = jnp.zeros(shape).at[ids].add(x, **hints)
        if reduce == "sum":
            return total
        counts = known if grouped else jnp.zeros(segments).at[ids].add(1, **hints)
        return total / jnp.maximum(counts, 1).reshape(column)

    rivals.jax(with_jax)
    sx, si = peers.ours(x, ids)
    spelled = stook.Segments(si, segments) if grouped else si
    ours = partial(stook.segment_reduce, sx, spelled, segments, reduce=reduce)
    return Contest(next(iter(rivals.values()))(), ours, rivals, SUM_TOLERANCE)


def _torch_reductions(
    torch: Any, tensors: list[Any], reduce: str, grouped: bool, is_sorted: bool
) -> dict[str, Any]:
    x, ids, counts = tensors
    segments, known, column = len(counts), counts.clamp(min=1), (-1, *[1] * (x.ndim - 1))
    spread, zeros = ids.reshape(column).expand_as(x), partial(x.new_zeros, (segments, *x.shape[1:]))

    def finish(total: Any) -> Any:
        if reduce == "sum":
            return total
        if grouped:
            return total.div_(known)
        return total.div_(torch.bincount(ids, minlength=segments).clamp_(min=1).reshape(column))

    def bags() -> tuple[Any, Any]:
        ends = torch.bincount(ids, minlength=segments).cumsum(0)
        order = torch.arange(len(ids), device=ids.device) if is_sorted else ids.argsort(stable=True)
        return order, torch.nn.functional.pad(ends, (1, 0))

    def with_bags() -> Any:
        order, offsets = known_bags or bags()
        return bag(order, table, offsets).view(segments, *x.shape[1:])

    def with_scatter() -> Any:
        return zeros().scatter_reduce_(0, spread, x, op, include_self=op == "sum")

    bag = partial(torch.nn.functional.embedding_bag, mode=reduce, include_last_offset=True)
    table, known_bags = x if x.ndim == 2 else x[:, None], bags() if grouped else None
    op = "amax" if reduce == "max" else reduce
    rivals = {"scatter_reduce_": with_scatter, "F.embedding_bag": with_bags}
    if reduce != "max":
        rivals["index_add_"] = lambda: finish(zeros().index_add_(0, ids, x))
        rivals["scatter_add_"] = lambda: finish(zeros().scatter_add_(0, spread, x))
        rivals["index_put_"] = lambda: finish(zeros().index_put_((ids,), x, accumulate=True))
    return rivals


def _along(peers: Peers, shape: tuple[int, int], m: int, axis: int, reduce: str) -> Contest:
    x, slices = values(*shape), shape[1 - axis]
    indices = uniform_ids(shape[axis], slices, m)
    if reduce == "set":  # without repeats, for which the peers promise no order
        indices = np.argsort(uniform_ids(2**40, slices, shape[axis]))[:, :m]
    indices = np.ascontiguousarray(indices if axis == 1 else indices.T)
    updates, across = values(*indices.shape)[::-1].copy(), np.indices(shape, sparse=True)[1 - axis]

    def key(indices: Any) -> tuple[Any, Any]:
        return (across, indices) if axis == 1 else (indices, across)

    def with_numpy(x: NDArray, indices: NDArray, updates: NDArray) -> NDArray:
        result = x.copy()
        if reduce == "set":
            np.put_along_axis(result, indices, updates, axis)
        else:
            (np.add if reduce == "sum" else np.maximum).at(result, key(indices), updates)
        return result

    method = {"set": "scatter", "sum": "scatter_add", "max": "scatter_reduce"}[reduce]
    verb, more = "add" if reduce == "sum" else reduce, ["amax"] * (reduce == "max")
    rivals = Rivals(peers, x, indices, updates)
    rivals.numpy("NumPy", with_numpy)
    rivals.torch(method, lambda x, i, u: getattr(x, method)(axis, i, u, *more))
    rivals.jax(lambda _, x, i, u: getattr(x.at[key(i)], verb)(u, mode=TRUSTED))
    ours = partial(stook.scatter_along_axis, axis=axis, reduce=reduce)
    return rivals.against(ours, SUM_TOLERANCE)


def _assigned(x: NDArray, indices: NDArray, updates: NDArray) -> NDArray:
    x[indices] = updates
    return x


def _set_rows(peers: Peers, rows: int, width: int, m: int) -> Contest:
    indices = np.random.default_rng(m).permutation(rows)[:m]
    rivals = Rivals(peers, _rows(rows, width), indices, _rows(m, width))
    rivals.numpy("NumPy", lambda x, i, u: _assigned(x.copy(), i, u))
    rivals.torch("index_put_", lambda x, i, u: x.clone().index_put_((i,), u))
    rivals.torch("index_copy_", lambda x, i, u: x.clone().index_copy_(0, i, u))
    rivals.jax(lambda _, x, i, u: x.at[i].set(u, mode=TRUSTED, unique_indices=True))
    return rivals.against(lambda x, i, u: stook.at(x)[i].set(u))


def _pad(peers: Peers, batch: int, length: int, width: int) -> Contest:
    shape, flat = (batch, length, width), (batch * length, width)
    indices = np.flatnonzero(datasets.padding_mask(batch, length))
    rivals = Rivals(peers, values(len(indices), width), indices)
    rivals.numpy("NumPy", lambda u, i: _assigned(np.zeros(flat, u.dtype), i, u).reshape(shape))
    rivals.torch("index_put_", lambda u, i: u.new_zeros(flat).index_put_((i,), u).view(shape))
    rivals.torch("index_copy_", lambda u, i: u.new_zeros(flat).index_copy_(0, i, u).view(shape))
    # A reshape outside JAX's compiled function would copy.
    rivals.jax(lambda jnp, u, i: jnp.zeros(shape).at[divmod(i, length)].set(u, mode=TRUSTED))
    return rivals.against(lambda u, i: stook.pad(u, i, (batch, length)))


def _taken(peers: Peers, rows: int, width: int, m: int) -> Contest:
    # Whole numbers, since a peer's float32 sum of so many equal terms would drift.
    x, indices = np.round(4 * _rows(rows, width)), datasets.zipf_ids(rows, m)
    contest, rivals = trained(gather.take, peers, x, indices, 0), Rivals(peers, x, indices)

    def with_jax(_: Any, x: Any, indices: Any) -> tuple[Any, Any]:
        result, backward = peers.jax.vjp(lambda x: x.at[indices].get(mode=TRUSTED), x)
        return result, backward(result)[0]

    rivals.jax(with_jax)
    return contest._replace(peers={**contest.peers, **rivals})


def _softmaxes(settings: Settings) -> Iterator[Case]:
    peers = settings.peers.without_jax({}) if settings.peers.device == "cpu" else settings.peers

    def build(rows: int, heads: int, ids: Ids, segments: int) -> Contest:
        return softmax(peers, _rows(rows, heads), ids(), segments)

    for name, rows, segments, ids in _id_sources(settings):
        for heads in (8,) if settings.quick else (1, 8):
            title = f"softmax of {rows} x {heads} in {segments}, {name}"
            yield Case(title, build, rows, heads, ids, segments)


def softmax(peers: Peers, scores: NDArray, ids: NDArray, segments: int) -> Contest:
    from torch_geometric import utils

    rivals = Rivals(peers, scores, ids)
    rivals.torch("PyG softmax", partial(utils.softmax, num_nodes=segments))
    if (ids[1:] >= ids[:-1]).all():
        (offsets,) = peers.tensors(np.searchsorted(ids, np.arange(segments + 1)))
        rivals.torch("PyG softmax, ptr", lambda x, _: utils.softmax(x, ptr=offsets))
    return rivals.against(lambda x, ids: stook.segment_softmax(x, ids, segments), SUM_TOLERANCE)


def _trained(settings: Settings) -> Iterator[Case]:
    def build(job: str, rows: int, width: int, ids: Ids, segments: int) -> Contest:
        contest = partial(reduction, reduce="sum", grouped=False) if job == "sum" else softmax
        return trained(contest, settings.peers, values(rows, width), ids(), segments)

    for name, rows, segments, ids in _id_sources(settings):
        for job, width in (("sum", 64), ("softmax", 8)):
            title = f"{job} of {rows} x {width} in {segments}, {name}, with the gradient"
            yield Case(title, build, job, rows, width, ids, segments)
