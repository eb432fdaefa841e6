"""Optimisers for the sparse gradients of embedding tables."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from stook.core.operation import Tensor
from stook.core.public import never_compiled
from stook.elementwise.api import sqrt
from stook.fusion.api import fuse
from stook.indexing.api import take
from stook.indexing.at import at
from stook.indexing.labels.api import numbered
from stook.indexing.segments import segment_reduce


class SparseAdam(torch.optim.SparseAdam):
    """Adam on only the rows that a sparse gradient names, as `torch.optim.SparseAdam`.

    >>> import torch
    >>> table = torch.zeros(3, 2, requires_grad=True)
    >>> optimizer = stook.torch.SparseAdam([table], lr=0.5)
    >>> stook.take(table, [2, 2], axis=0, sparse_grad=True).sum().backward()
    >>> optimizer.step()
    >>> table.detach().round(decimals=3).tolist()
    [[0.0, 0.0], [0.0, 0.0], [-0.5, -0.5]]

    It has PyTorch's arguments and state, so each loads the other's `state_dict`.

    Args:
        params: The parameters to optimise, or groups of them.
        lr: The learning rate.
        betas: The decay rates of the two moments.
        eps: What is added to the divisor.
        maximize: Whether to maximise the objective.
    """

    __module__ = "stook.torch"  # which pickles name

    @never_compiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the rows that have gradients.

        >>> import torch
        >>> stook.torch.SparseAdam([torch.zeros(3, 2, requires_grad=True)]).step(lambda: 1.5)
        1.5

        Args:
            closure: A function that first computes the loss, which is then returned.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        pairs = [(p, g) for g in self.param_groups for p in g["params"] if p.grad is not None]
        if not all(parameter.grad.is_sparse for parameter, _ in pairs):
            raise RuntimeError(
                "SparseAdam does not support dense gradients; pass sparse_grad=True, or use Adam"
            )
        with torch.no_grad():
            for parameter, group in pairs:
                _update(parameter, self.state[parameter], group)
        return loss


def _update(parameter: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
    if not state:
        state.update(
            step=0, exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter)
        )
    indices, gradient = _coalesced(parameter.grad)
    tables, key = (parameter, state["exp_avg"], state["exp_avg_sq"]), tuple(indices)
    step, (first, second) = state["step"] + 1, map(float, group["betas"])
    rate = float(group["lr"]) * math.sqrt(1 - second**step) / (1 - first**step)
    numbers = -1.0 if group.get("maximize") else 1.0, 1 - first, 1 - second, group["eps"], rate
    if len(key) == 1:
        rows = _adam_on_rows(*tables, *key, gradient, *numbers)
    else:
        rows = _adam(*(at(table)[key].get() for table in tables), gradient, *numbers)
    for table, new in zip(tables, rows, strict=True):
        at(table)[key].set(new, out=table)
    state["step"] = step


def _coalesced(gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Distinct indices, in any order, and the sum of the values of each."""
    indices, values = gradient._indices(), gradient._values()
    if gradient.is_coalesced():
        return indices, values
    ids, firsts = numbered([indices.T], sort=False)
    if len(firsts) == len(ids):
        return indices, values
    return take(indices, firsts, 1), segment_reduce(values, ids, len(firsts))


@fuse
def _adam(value: Any, mean: Any, square: Any, gradient: Any, *numbers: Any) -> tuple[Any, Any, Any]:
    sign, mean_share, square_share, eps, rate = numbers
    mean = mean + (sign * gradient - mean) * mean_share
    square = square + (gradient * gradient - square) * square_share
    return value - rate * (mean / (sqrt(square) + eps)), mean, square


@fuse
def _adam_on_rows(value: Any, mean: Any, square: Any, rows: Any, *others: Any) -> Any:
    """In one loop, the three tables' cache misses overlap."""
    return _adam(value[rows], mean[rows], square[rows], *others)
