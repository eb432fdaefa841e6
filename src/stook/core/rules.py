"""Steps that the families' gradient and batching rules share."""

from __future__ import annotations

from stook.core.arguments import is_one
from stook.core.operation import Shape, Tensor


def unbroadcast(gradient: Tensor, shape: Shape) -> Tensor:
    """`sum_to_size`, which cannot take a size that depends on the data."""
    added = gradient.ndim - len(shape)
    axes = [*range(added), *(added + axis for axis, size in enumerate(shape) if is_one(size))]
    return gradient.sum(axes, keepdim=True).reshape(shape) if axes else gradient


def with_rank(batch: Tensor, rank: int) -> Tensor:
    """Broadcasting aligns the last axes, so the batch axis needs ones after it."""
    return batch[(slice(None), *[None] * (rank - batch.ndim))]
