"""Sparse gradients: the rows that a batch uses become a small table, with a dense one."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from sys import modules
from typing import Any

from stook.core import intake
from stook.core.dispatch import invoke
from stook.core.operation import Array, Saved, Spelling, Tensor
from stook.core.public import Symbolic, never_compiled
from stook.indexing.access import Access
from stook.indexing.labels.api import lower_rows, numbered, rows_of
from stook.indexing.operation import GATHER, Gather


class DistinctRows(Gather):
    """Rows by indices that rise, so the result's gradient is already coalesced."""

    name = "distinct_rows"

    def vjp(self, access: Access, saved: Saved, gradient: Tensor) -> Sequence[Tensor | None]:
        # Given contiguous indices, autograd would take them over, and forget they are coalesced.
        rows = saved.operands[1].repeat_interleave(2)[None, ::2]
        options = {"is_coalesced": True, "check_invariants": False}
        return [modules["torch"].sparse_coo_tensor(rows, gradient, access.x_shape, **options)]


@functools.partial(never_compiled, export_error="torch.export cannot keep a sparse gradient")
def used_rows(name: str, table: Any, indices: Any) -> tuple[Array, Array]:
    """A table and indices that select the same rows, and give `table` a sparse gradient."""
    if isinstance(table, Symbolic):
        raise TypeError(
            f"{name}: there is no sparse_grad inside a fused function; pass the rows in"
        )
    tensors = intake.is_tensor(table) and intake.tensor_support()
    if not tensors or not tensors.wants_gradient([table]) or tensors.is_watched():
        return table, indices
    indices = intake.like(name, table, intake.as_indices(name, indices))
    check_indices(name, table, indices)
    flat = indices.flatten().long()
    flat = flat.where(flat >= 0, flat + len(table))
    ids, firsts = numbered([flat], sort=True)
    return invoke(_ROWS, (), (table, rows_of(flat, firsts))), ids.view(indices.shape)


def check_indices(name: str, table: Array, indices: Array) -> None:
    """By taking rows that have no elements."""
    invoke(_checking(name), (), (intake.detached(table)[..., None][..., :0], indices))


@functools.cache
def _checking(name: str) -> Spelling:
    return Spelling(name, GATHER, lower_rows)


_ROWS = Spelling("take", DistinctRows(), lower_rows)
