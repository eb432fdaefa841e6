"""Matrices made of other matrices, of a diagonal, or of a graph's edges."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from stook.core import intake
from stook.core.arguments import as_int, as_shape, check_axis
from stook.core.operation import DType, NDArray
from stook.sparse.convert.assembly import from_coordinates, reformatted
from stook.sparse.convert.compressed import as_integers
from stook.sparse.convert.stacks import cut_into_members, member_shapes, stacked
from stook.sparse.pattern import kinds
from stook.sparse.pattern.layout import Layout
from stook.sparse.pattern.matrices import CSR, Format, Matrices, untraced
from stook.sparse.pattern.pattern import Frame, Pattern, Sizes
from stook.sparse.select.members import members_at
from stook.sparse.select.submatrices import rows_at


@untraced
def concatenated(name: str, parts: Sequence[Matrices], axis: Any) -> Matrices:
    """In the format of the first.

    The parts' members are laid end to end, and put in order. Along the compressed axis, those that
    belong together are then one matrix already. Along the other, their rows take turns.
    """
    if not parts:
        raise ValueError(f"{name}: there must be at least one matrix")
    first, rank = parts[0], len(parts[0].batch)
    axis = check_axis(name, as_int(name, "axis", axis), len(first.shape))
    _check_fit(name, parts, axis)
    # Blocks need only divide the result, so they stay only if all the parts have them.
    block = first.format.block if len({part.format.block for part in parts}) == 1 else ()
    format = Format(first.by_columns, block)
    whole = stacked(name, [reformatted(name, part, format) for part in parts], is_packed=True)
    starts = np.cumsum([0, *(math.prod(part.batch) for part in parts)])
    ids = [np.arange(*starts[n : n + 2]).reshape(part.batch) for n, part in enumerate(parts)]
    order = np.concatenate(ids, axis) if axis < rank else np.stack(ids, -1)
    batch = order.shape[:rank]
    sizes = _joined_sizes(parts, axis - rank) if axis or not first.is_packed else whole.sizes
    frame = Frame.of(name, math.prod(batch), sizes, format.block, format.by_columns)
    if axis == rank + 1 - format.by_columns:
        whole = _side_by_side(name, whole, order.reshape(-1, len(parts)), frame)
    elif (order.reshape(-1) != np.arange(order.size)).any():
        whole = members_at(whole, order.reshape(-1), (order.size,))
    pattern = Pattern.of(frame, *whole.pattern.arrays[:2])
    joined = Matrices(pattern, whole.values, batch, format.by_columns)
    return reformatted(name, joined, first.format)


def _side_by_side(name: str, a: Matrices, ids: NDArray, frame: Frame) -> Matrices:
    """Each row of `ids` has the members of a packed stack that make one of the `frame`."""
    pattern, layout = a.pattern, frame.layout
    heights, widths, counts = np.diff(pattern.table)
    lefts = np.empty(ids.size, layout.index_dtype(pattern.count))
    lefts[ids] = widths[ids].cumsum(1) - widths[ids]
    tall = Frame(Layout.uniform(1, pattern.layout.all_rows, layout.columns, layout.block))
    shifted = Pattern.of(tall, pattern.offsets, pattern.indices + lefts.repeat(counts))
    heights = heights[ids[:, 0]]
    rows = pattern.table[0][ids].repeat(heights, 0) + kinds.expanded(heights)[1][:, None]
    return rows_at(name, a.on(shifted, a.values), rows.reshape(-1), frame, ids.shape[1])


def _check_fit(name: str, parts: Sequence[Matrices], axis: int) -> None:
    first = parts[0]
    if axis >= len(first.batch) + 2:
        raise ValueError(f"{name}: axis {axis} is dense; join the values, and use with_values")
    for number, part in enumerate(parts):
        kinds.need_cpu(name, part.values)
        one, other = (each.shape[:axis] + each.shape[axis + 1 :] for each in (first, part))
        if one != other or (len(part.batch), part.is_packed) != (len(first.batch), first.is_packed):
            raise ValueError(
                f"{name}: array {number} has shape {part.shape} and the first has {first.shape}, "
                f"but they may differ only on axis {axis}"
            )
        if first.is_packed and axis:
            sizes = [member_shapes(each)[:, 2 - axis] for each in (first, part)]
            if (unfit := np.flatnonzero(sizes[0] != sizes[1])).size:
                raise ValueError(
                    f"{name}: in member {unfit[0]}, array {number} has {sizes[1][unfit[0]]} on "
                    f"axis {3 - axis}, but the first has {sizes[0][unfit[0]]}"
                )


def _joined_sizes(parts: Sequence[Matrices], side: int) -> Sizes:
    """`side` is 0 for the rows, 1 for the columns, and negative for a batch axis."""
    sizes = np.array(parts[0].sizes, object)
    if side >= 0:
        sizes[..., side] = sum(np.array(part.sizes, object)[..., side] for part in parts)
    return sizes.astype(np.int64) if parts[0].is_packed else (int(sizes[0]), int(sizes[1]))


@untraced
def identity(name: str, shape: tuple[int, int], k: int, dtype: DType) -> Matrices:
    frame, top = Frame.of(name, 1, shape, (), False), max(-k, 0)
    count = min(shape[0] - top, shape[1] - max(k, 0))
    offsets = np.clip(np.arange(-top, shape[0] + 1 - top), 0, count)
    pattern = Pattern.of(frame, offsets, np.arange(count) + max(k, 0))
    return Matrices(pattern, np.ones(count, dtype), (), False)


@untraced
def adjacency(name: str, edge_index: Any, weights: Any, shape: Any, batch: Any) -> Matrices:
    """A row for each target, and a column for each source."""
    edges = kinds.host_integers(name, "edge_index", edge_index)
    if edges.ndim != 2 or len(edges) != 2:
        raise ValueError(f"{name}: edge_index has shape {edges.shape}, but must be (2, edges)")
    sizes = None if batch is None else _graph_sizes(name, batch)
    nodes = None if sizes is None else int(sizes.sum())
    if shape is None:
        shape = int(edges.max(initial=0)) + (edges.size > 0) if nodes is None else nodes
    shape = as_shape(name, shape if np.ndim(shape) else (shape, shape))
    if len(shape) != 2 or (nodes is not None and shape != (nodes, nodes)):
        wanted = "(targets, sources)" if nodes is None else f"square, with batch's {nodes} nodes"
        raise ValueError(f"{name}: shape is {shape}, but must be {wanted}")
    if weights is None:
        weights = np.ones(edges.shape[1], np.float32)
        weights = kinds.as_kind_of(intake.as_array(name, edge_index), weights)
    if tuple((weights := kinds.as_data(name, weights)).shape[:1]) != edges.shape[1:]:
        raise ValueError(
            f"{name}: weights has shape {tuple(weights.shape)}, for {edges.shape[1]} edges"
        )
    try:
        whole = (*shape, *weights.shape[1:])
        a = from_coordinates(name, edges[::-1], weights, whole, CSR)
        return a if sizes is None else cut_into_members(name, a, sizes)
    except ValueError:
        _check_edges(name, edges, shape, sizes)  # which says it in the caller's terms
        raise


def _graph_sizes(name: str, batch: Any) -> NDArray:
    graphs = as_integers(name, "batch", batch).astype(np.int64)
    if graphs.ndim != 1:
        raise ValueError(f"{name}: batch has shape {graphs.shape}, but must be (nodes,)")
    if (falls := np.flatnonzero(np.diff(graphs, prepend=0) < 0)).size:
        raise ValueError(
            f"{name}: batch[{falls[0]}] is {graphs[falls[0]]}, but the graphs' numbers must rise "
            "from 0, with each graph's nodes together"
        )
    return np.bincount(graphs)


def _check_edges(name: str, edges: NDArray, shape: Sequence[int], sizes: NDArray | None) -> None:
    for side, limit in enumerate(shape[::-1]):
        if (wrong := np.flatnonzero((edges[side] < 0) | (edges[side] >= limit))).size:
            raise IndexError(
                f"{name}: index {edges[side, wrong[0]]} is out of range for {limit} nodes "
                f"(edge_index[{side}, {wrong[0]}])"
            ) from None
    if sizes is not None:
        graphs = np.searchsorted(np.cumsum(sizes), edges, "right")
        if (wrong := np.flatnonzero(graphs[0] != graphs[1])).size:
            source, target = graphs[:, wrong[0]]
            raise ValueError(
                f"{name}: edge {wrong[0]} goes from graph {source} to graph {target}"
            ) from None
