"""Writing into a caller's `out`, which may overlap the operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from stook.core.operation import Array, Shaped, Spelling, View
from stook.core.prepared import (
    Prepared,
    check_out,
    is_planning,
    look_up,
    lower,
    prepare,
    remember,
)
from stook.runtime.gpu.device import Device


class _Hazard(NamedTuple):
    """An array overlaps an `out` if the distance between their addresses lies within bounds."""

    slot: int
    out: int
    above: int
    below: int
    may_coincide: bool  # the same elements in the same order, which the operation allows


class _Target(NamedTuple):
    """What is known of a call with `out` before its addresses are."""

    views: Sequence[View]  # the operands, then each `out`
    hazards: Sequence[_Hazard]
    calls: dict[bool, Prepared]  # by whether the call is in place


def write_to(
    spelling: Spelling,
    options: tuple[Any, ...],
    key: list[Any],
    addresses: Sequence[int],
    views: Callable[[], Sequence[View]],
    run: Callable[[Prepared], None],
    outs: int,
    device: Device | None = None,
) -> int | None:
    """Run with the last `outs` arrays as the results, or return an operand that overlaps one.

    The caller then copies that operand, or the result.
    """
    target: _Target | None = look_up(key)
    if target is None:
        target = _examine(spelling, options, views(), outs)
        remember(tuple(key), target)

    in_place = False
    for slot, out, above, below, may_coincide in target.hazards:
        distance = addresses[slot] - addresses[out]
        if above < distance < below:
            if may_coincide and distance == 0:
                in_place = True
            elif slot >= len(addresses) - outs:
                raise ValueError(f"{spelling.name}: two of the arrays in out may share memory")
            elif not is_planning():
                return slot

    call = target.calls.get(in_place)
    if call is None:
        operands, results = target.views[:-outs], target.views[-outs:]
        call = prepare(spelling, options, operands, outs=results, in_place=in_place, device=device)
        target.calls[in_place] = call
    run(call)
    return None


def as_outs(out: Any) -> tuple[Array, ...]:
    return out if type(out) is tuple and out else (out,)


def with_copy(operands: Sequence[Array], slot: int, copy: Array) -> tuple[Array, ...]:
    return (*operands[:slot], copy, *operands[slot + 1 :])


def _examine(
    spelling: Spelling, options: tuple[Any, ...], views: Sequence[View], outs: int
) -> _Target:
    name, first_out, hazards = spelling.name, len(views) - outs, []
    _, results = lower(spelling, options, [Shaped(v.shape, v.dtype) for v in views[:first_out]])
    if len(results) != outs:
        raise ValueError(f"{name}: out has {outs} arrays, but there are {len(results)} results")
    for place, result in enumerate(results, first_out):
        out = views[place]
        check_out(name, Shaped(out.shape, out.dtype), result)
        if out.size and overlaps_itself(out):
            raise ValueError(
                f"{name}: out has elements that may share memory "
                f"(shape {out.shape}, strides {out.strides} in bytes)"
            )
        for slot, other in enumerate(views[:place]):
            if out.size and other.size:
                may_coincide = slot < min(spelling.operation.in_place_operands, first_out) and (
                    (other.shape, other.dtype) == (out.shape, out.dtype)
                    and other.broadcast(out.shape).strides == out.broadcast(out.shape).strides
                )
                bounds = out.span[0] - other.span[1], out.span[1] - other.span[0]
                hazards.append(_Hazard(slot, place, *bounds, may_coincide))
    return _Target(views, hazards, {})


def overlaps_itself(view: View) -> bool:
    """Slicing and transposing leave each axis stepping over all the shorter ones."""
    reach = view.dtype.itemsize
    for stride, size in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False
