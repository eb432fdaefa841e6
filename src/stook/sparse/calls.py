"""Calls that plan less than `invoke` would: mini-batches are small, and each has a new size."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from numpy import ndarray

from stook.core import ndarrays
from stook.core.dispatch import invoke
from stook.core.operation import Array, Operation, Shaped, Spelling, View
from stook.core.prepared import check_fits, look_up, lower, prepare, remember
from stook.core.results import new_results
from stook.ir import Buffer

_KEPT_BITS = 4  # so a size grows by an eighth at most


def rounded_up(size: int) -> int:
    """One plan, made for this bound, serves all sizes that share it."""
    step = 1 << max(size.bit_length() - _KEPT_BITS, 0)
    return -(-size // step) * step


@functools.cache
def spelled(name: str, operation: Operation[Any]) -> Spelling:
    """An internal operation, whose errors bear a public function's name."""
    return Spelling(name, operation)


def all_results(
    spelling: Spelling, options: tuple[Any, ...], operands: tuple[Array, ...]
) -> Sequence[Array]:
    """New results of an operation that has several. Being new, they overlap nothing."""
    key = ["all results", spelling, options]
    for array in operands:
        if type(array) is not ndarray:
            room = new_results(spelling, options, operands)
            return invoke(spelling, options, operands, room)  # type: ignore[no-any-return]
        key += array.shape, array.strides, array.dtype
    if (prepared := look_up(key)) is None:
        views = [ndarrays.view(spelling.name, slot, array) for slot, array in enumerate(operands)]
        _, shapes = lower(spelling, options, [Shaped(view.shape, view.dtype) for view in views])
        outs = [View.dense(Buffer(slot), *each) for slot, each in enumerate(shapes, len(views))]
        for out in outs:
            check_fits(spelling.name, out, None)
        prepared = prepare(spelling, options, views, outs=outs), [*map(ndarrays.allocator, outs)]
        remember(tuple(key), prepared)
    call, allocators = prepared
    results = [allocate() for allocate in allocators]
    if call.run(*operands, *results):
        raise spelling.operation.failure(spelling.name, call.parameters, operands)
    return results
