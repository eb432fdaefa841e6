"""The steps of a call, for every kind of array: find the plan, allocate, launch."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from stook.core import cache
from stook.core.arrays.kind import Call, Key, Kind
from stook.core.cache import plans
from stook.core.operation import Array, Declined, Spelling
from stook.core.templates import Draft, Plan

T = TypeVar("T")


class _Thread(threading.local):
    drafts: list[Draft] | None = None  # during a dry run


_thread = _Thread()
dry_runs: list[None] = []  # one for each, on any thread: it is quicker to look at


def run(
    kind: Kind,
    key: Key,
    spelling: Spelling,
    options: tuple[Any, ...],
    operands: tuple[Array, ...],
    outs: tuple[Array, ...] = (),
) -> Any:
    """The new result, a tuple of them, or `outs`. `key` describes the operands and the outs."""
    in_place = False
    if outs:
        for out in outs:
            kind.check_out(spelling.name, out)
        addresses, count = list(map(kind.address, operands + outs)), len(operands)
        replaceable = addresses[: min(spelling.operation.in_place_operands, count)]
        in_place = not set(replaceable).isdisjoint(addresses[count:])
        key = len(outs), in_place, *key
    try:
        plan: Plan | None = plans.get(key)
    except TypeError:  # an unhashable option
        plan = None
    if plan is None or dry_runs:
        call = Call(kind, spelling, options, operands + outs, len(outs), in_place)
        plan = (dry_runs and _dry_plan(call)) or plan or cache.find(key, call)
    allocate, launch, hazards, remark = plan
    for above, (slot, place, may_coincide), below in hazards:
        distance = addresses[slot] - addresses[place]
        if above < distance < below and (distance or not may_coincide):
            return _run_apart(kind, spelling, options, operands, outs, slot)
    result = outs or allocate()
    if launch(operands, result):
        raise _failure(Call(kind, spelling, options, operands))
    return result if remark is None else (result, remark)


def _failure(call: Call) -> Exception:
    name = call.spelling.name
    parameters, _ = call.spelling.lowered(call.options, [view.shaped for view in call.views()])
    operands = [call.kind.on_host(name, array) for array in call.arrays]
    return call.spelling.operation.failure(name, parameters, operands)


def _run_apart(
    kind: Kind,
    spelling: Spelling,
    options: tuple[Any, ...],
    operands: tuple[Array, ...],
    outs: tuple[Array, ...],
    slot: int,
) -> tuple[Array, ...]:
    """The operand at `slot` overlaps an `out`, so the smaller of the two is copied.

    On a device that is always the operand: a new result might be that of a failed call.
    """
    if slot >= len(operands):
        raise ValueError(f"{spelling.name}: two of the arrays in out may share memory")
    shared, given = operands[slot], outs
    if len(outs) > 1 or kind.place != "cpu" or math.prod(shared.shape) <= math.prod(outs[0].shape):
        copy = shared.clone() if hasattr(shared, "clone") else shared.copy()
        operands = (*operands[:slot], copy, *operands[slot + 1 :])
    else:
        given = ()
    key = kind.describe(spelling, options, operands + given)
    result = run(kind, key, spelling, options, operands, given)
    if not given:
        outs[0][...] = result
    return outs


@contextlib.contextmanager
def dry_run() -> Iterator[list[Draft]]:
    """Lists this thread's calls, and runs only those whose results decide a shape."""
    if _thread.drafts is not None:
        raise RuntimeError("plan: one plan cannot be made inside another")
    dry_runs.append(None)
    try:
        _thread.drafts = []
        yield _thread.drafts
    finally:
        _thread.drafts = None
        dry_runs.pop()


def _dry_plan(call: Call) -> Plan | None:
    if _thread.drafts is None:
        return None
    if call.kind.has_fallback:  # it is not stook's call, so it must run, in its owner's way
        raise Declined
    _thread.drafts.append(draft := Draft(call, call.options, call.views()))
    if call.spelling.operation.measures:
        return None
    return draft.new_results, lambda operands, result: 0, (), draft.remark


def effect(action: Callable[[], T], stand_in: Callable[[], Any] = lambda: None) -> T:
    """A step that belongs with a launch: it changes some state, or reads what the launch wrote.

    Where the launches are left out, so is this, and `stand_in` gives the value.
    """
    return stand_in() if dry_runs and _thread.drafts is not None else action()
