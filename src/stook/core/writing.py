"""Writing into a caller's `out`, which may overlap the operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from stook.core import ndarrays
from stook.core.operation import Array, NDArray, Shaped, Spelling, View
from stook.core.prepared import (
    Prepared,
    check_out,
    is_planning,
    look_up,
    lower,
    prepare,
    remember,
)


class _Target(NamedTuple):
    """What is known of a call with `out` before its addresses are."""

    views: Sequence[View]  # the operands, then `out`
    spans: Sequence[tuple[int, int]]
    could_be_in_place: bool
    calls: dict[bool, Prepared]  # by whether the call is in place


def write_to(
    spelling: Spelling,
    options: tuple[Any, ...],
    key: list[Any],
    addresses: Sequence[int],
    views: Callable[[], Sequence[View]],
    operands: Callable[[], Sequence[NDArray]],
) -> int | None:
    """Run with the last of `addresses` as the result, or return an operand that overlaps it.

    The caller then copies that operand, or the result, whichever is smaller.
    """
    target: _Target | None = look_up(key)
    if target is None:
        target = _examine(spelling, options, views())
        remember(tuple(key), target)

    start = addresses[-1]
    low, high = start + target.spans[-1][0], start + target.spans[-1][1]
    in_place = target.could_be_in_place and addresses[0] == start
    for slot in range(in_place, len(addresses) - 1):
        before, after = target.spans[slot]
        overlaps = addresses[slot] + before < high and low < addresses[slot] + after
        if overlaps and not is_planning():
            return slot

    call = target.calls.get(in_place)
    if call is None:
        *inputs, out = target.views
        call = prepare(spelling, options, inputs, ndarrays.allocator, out, in_place)
        target.calls[in_place] = call
    if call.run(*addresses):
        raise spelling.operation.failure(spelling.name, call.parameters, operands())
    return None


def with_copy(operands: Sequence[Array], slot: int, copy: Array) -> tuple[Array, ...]:
    return (*operands[:slot], copy, *operands[slot + 1 :])


def _examine(spelling: Spelling, options: tuple[Any, ...], views: Sequence[View]) -> _Target:
    *inputs, out = views
    _, result = lower(spelling, options, [Shaped(view.shape, view.dtype) for view in inputs])
    check_out(spelling.name, Shaped(out.shape, out.dtype), result)
    if out.size and _overlaps_itself(out):
        raise ValueError(
            f"{spelling.name}: out has elements that may share memory "
            f"(shape {out.shape}, strides {out.strides} in bytes)"
        )
    first = inputs[0]
    same_layout = (first.shape, first.dtype) == (out.shape, out.dtype) and (
        first.broadcast(first.shape).strides == out.broadcast(out.shape).strides
    )
    spans = [view.span for view in views]
    return _Target(views, spans, spelling.operation.works_in_place and same_layout, {})


def _overlaps_itself(view: View) -> bool:
    """Slicing and transposing leave each axis stepping over all the shorter ones."""
    reach = view.dtype.itemsize
    for stride, size in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False
