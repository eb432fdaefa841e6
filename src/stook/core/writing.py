"""Writing into a caller's `out`, which may overlap the operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from stook.core.operation import Shaped, Spelling, View


class Hazard(NamedTuple):
    """An array overlaps an `out` if the distance between their addresses lies within its bounds."""

    slot: int
    out: int
    may_coincide: bool  # the same elements in the same order, which the operation allows


def check_outs(name: str, outs: Sequence[Shaped], results: Sequence[Shaped]) -> None:
    if len(outs) != len(results):
        raise ValueError(
            f"{name}: out has {len(outs)} arrays, but there are {len(results)} results"
        )
    for out, result in zip(outs, results, strict=True):
        if out.shape != result.shape:
            raise ValueError(
                f"{name}: out has shape {out.shape}, but the result has {result.shape}"
            )
        if out.dtype != result.dtype:
            raise TypeError(f"{name}: out has dtype {out.dtype}, but the result has {result.dtype}")


def hazards_of(
    spelling: Spelling, views: Sequence[View], first_out: int
) -> dict[Hazard, tuple[int, int]]:
    """With the bounds of each."""
    hazards, spans = {}, [view.span for view in views]
    for place, out in enumerate(views[first_out:], first_out):
        if out.size and _overlaps_itself(out):
            raise ValueError(
                f"{spelling.name}: out has elements that may share memory "
                f"(shape {out.shape}, strides {out.strides} in bytes)"
            )
        for slot, other in enumerate(views[:place]):
            if out.size and other.size:
                may_coincide = slot < min(spelling.operation.in_place_operands, first_out) and (
                    other.shaped == out.shaped
                    and other.broadcast(out.shape).strides == out.broadcast(out.shape).strides
                )
                bounds = spans[place][0] - spans[slot][1], spans[place][1] - spans[slot][0]
                hazards[Hazard(slot, place, may_coincide)] = bounds
    return hazards


def _overlaps_itself(view: View) -> bool:
    """Slicing and transposing leave each axis stepping over all the shorter ones."""
    reach = view.dtype.itemsize
    for stride, size in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False
