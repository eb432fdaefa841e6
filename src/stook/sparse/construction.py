"""Matrices made of a diagonal, or of a graph's edges."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from stook.core import intake
from stook.core.arguments import as_shape
from stook.core.operation import DType, NDArray
from stook.sparse.convert.assembly import from_coordinates
from stook.sparse.convert.compressed import as_integers
from stook.sparse.convert.stacks import cut_into_members
from stook.sparse.pattern import kinds
from stook.sparse.pattern.matrices import CSR, Matrices, untraced
from stook.sparse.pattern.pattern import Frame, Pattern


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
