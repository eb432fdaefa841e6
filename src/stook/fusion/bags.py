"""`embedding_bag`: a gather and a segment reduction as one loop."""

# mypy: no-warn-return-any
from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from stook.core import intake
from stook.core.annotations import ArrayLike, Kind
from stook.core.arguments import check_choice, holds
from stook.core.dispatch import invoke
from stook.core.operation import Array, spelled
from stook.core.public import public
from stook.fusion.api import fuse
from stook.indexing.api import check_castable, take
from stook.indexing.grouping import GROUP_OFFSETS
from stook.indexing.ids import Segments, bound
from stook.indexing.labels.tables import check_indices, used_rows
from stook.indexing.segments import segment_reduce

NAME = "embedding_bag"


def embedding_bag(
    table: ArrayLike[Kind],
    indices: Array,
    offsets: Array,
    *,
    weights: ArrayLike[Kind] | None = None,
    reduce: str = "sum",
    sparse_grad: bool = False,
) -> Kind:
    """Look up rows of `table` and reduce them by bag, in one loop, as `F.embedding_bag` does.

    >>> table = np.array([[1.0, 2.0], [10.0, 20.0]])
    >>> stook.embedding_bag(table, [0, 1, 1], [0, 2, 2, 3]).tolist()
    [[11.0, 22.0], [0.0, 0.0], [10.0, 20.0]]

    Args:
        table: The embeddings, one in each row.
        indices: The row numbers of all the bags, end to end.
        offsets: Bag b is indices[offsets[b]:offsets[b + 1]], so these run from 0 to len(indices).
        weights: A factor for each index.
        reduce: "sum", "mean", "min" or "max". An empty bag gives 0.
        sparse_grad: Whether a tensor `table` gets a sparse gradient, as in `take`.
    """
    if isinstance(offsets, Segments):  # whose ids would be taken for offsets
        raise TypeError(f"{NAME}: offsets must be an array; pass the .offsets of a Segments")
    if sparse_grad:
        table, indices = used_rows(NAME, table, indices)
    return _embedding_bag(table, indices, offsets, weights, reduce)


@public
def _embedding_bag(
    table: Array, indices: Array, offsets: Array, weights: Array | None, reduce: str
) -> Array:
    check_choice(NAME, "reduce", reduce, ("sum", "mean", "min", "max"))
    model = intake.as_array(NAME, table)
    if intake.is_tensor(weights) and not intake.is_tensor(model):  # they may want a gradient
        table = model = intake.like(NAME, weights, model)
    indices, offsets = (
        intake.like(NAME, model, intake.as_indices(NAME, a)) for a in (indices, offsets)
    )
    if model.ndim < 1 or indices.ndim != 1:
        raise ValueError(
            f"{NAME}: table must have rows and indices one axis, but their shapes are "
            f"{tuple(model.shape)} and {tuple(indices.shape)}"
        )
    bags = _as_bags(offsets, count := indices.shape[0])
    factors = [] if weights is None else [_factors(model, weights, count)]
    try:
        return _pooling(reduce)(table, indices, bags, *factors)
    except IndexError as error:
        failure = error
    check_indices(NAME, model, indices)  # for a message that does not speak of `fuse`
    raise failure


def _as_bags(offsets: Array, count: int) -> Segments:
    """As `Segments.from_offsets`, with a number of rows that `torch.compile` can see."""
    if offsets.ndim != 1 or offsets.shape[0] == 0:
        raise ValueError(
            f"{NAME}: offsets has shape {tuple(offsets.shape)}, but must be (bags + 1,)"
        )
    first, last = (bound(NAME, "offsets", end) - 1 for end in (offsets[:1], offsets[-1:]))
    if not (holds(first == 0) and holds(last == count)):
        raise ValueError(
            f"{NAME}: offsets must run from 0 to len(indices) = {count}, not from "
            f"{int(offsets[0])} to {int(offsets[-1])}; PyTorch by default leaves the last out"
        )
    packed = invoke(spelled(NAME, GROUP_OFFSETS), (count,), (offsets,))
    return Segments._of(packed, count, offsets.shape[0] - 1)


def _factors(table: Array, weights: Array, count: int) -> Array:
    weights = intake.like(NAME, table, intake.as_array(NAME, weights))
    if weights.ndim != 1 or not holds(weights.shape[0] == count):
        raise ValueError(
            f"{NAME}: weights has shape {tuple(weights.shape)}, but must be ({count},)"
        )
    if (dtype := intake.dtype_of(NAME, table)).kind not in "biu":
        check_castable(NAME, intake.dtype_of(NAME, weights), dtype, "weights", "a table")
        weights = intake.astype(weights, dtype)
    return weights.reshape(count, *[1] * (table.ndim - 1))


@functools.cache
def _pooling(reduce: str) -> Callable[..., Array]:
    def embedding_bag(table: Any, indices: Any, bags: Any, *weights: Any) -> Any:
        rows = take(table, indices, axis=0)
        return segment_reduce(rows * weights[0] if weights else rows, bags, reduce=reduce)

    return fuse(embedding_bag)
