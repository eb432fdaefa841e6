"""Steps that the families' gradient and batching rules share."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from stook.core.arguments import is_one
from stook.core.operation import Array, Shape, Tensor


def unbroadcast(gradient: Tensor, shape: Shape) -> Tensor:
    """`sum_to_size`, which cannot take a size that depends on the data."""
    added = gradient.ndim - len(shape)
    axes = [*range(added), *itertools.compress(itertools.count(added), map(is_one, shape))]
    return gradient.sum(axes, keepdim=True).reshape(shape) if axes else gradient


def with_rank(batch: Tensor, rank: int) -> Tensor:
    """Broadcasting aligns the last axes, so the batch axis needs ones after it."""
    return batch[(slice(None), *[None] * (rank - batch.ndim))]


def each_of(result: Any, change: Callable[[Array], Array]) -> Any:
    """Changes an operation's one result, or each of its several."""
    return tuple(map(change, result)) if type(result) is tuple else change(result)
