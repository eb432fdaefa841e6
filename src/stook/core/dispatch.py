"""One call, from the caller's arguments to the caller's kind of result."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from numpy import ndarray

from stook.core import front, intake, placement
from stook.core.arrays import resident
from stook.core.arrays.device_arrays import arrays_on, is_immediate
from stook.core.arrays.ndarrays import NDARRAYS
from stook.core.arrays.resident import Resident
from stook.core.autograd.gradients import StandIn
from stook.core.call import run
from stook.core.operation import Array, Spelling
from stook.core.public import outside_graph
from stook.core.rules import each_of
from stook.runtime.cpu.native import native


def invoke(
    spelling: Spelling, options: tuple[Any, ...], operands: tuple[Any, ...], out: Any = None
) -> Array:
    """Run `spelling`. Its plans serve any sizes, of the operands and among the `options`.

    An operation with several results gives a tuple, and takes one as `out`.
    """
    if out is None:
        outs, key = (), _front(spelling, options, operands)
        if type(key) is not tuple and key is not None:
            return key  # it is the result
    else:
        outs = out if type(out) is tuple and out else (out,)
        key = native().describe(spelling, options, operands + outs)
    if key and not key[0]:
        result = run(NDARRAYS, key, spelling, options, operands, outs)
    elif key and spelling.operation.data_operands >= key[0] <= len(operands):
        result = _bridge().on_plain_tensors(key, spelling, options, operands, outs)
    else:
        result = _on_any_arrays(spelling, options, operands, outs)
    return result if out is None else out


# A function may call it outside `public`, which costs a fifth of a small call, if its data is an
# ndarray: such a call never enters a graph.
invoke._torchdynamo_inline = lambda *call: outside_graph(invoke, *call)  # type: ignore[attr-defined]


def _front(*call: Any) -> Any:
    """The native `describe` takes this function's place, and later `front` may take that one's."""
    globals()["_front"] = native().describe
    return native().describe(*call)


def recorded_as(
    spelling: Spelling,
    options: tuple[Any, ...],
    operands: tuple[Array, ...],
    compute: Callable[[], Array],
) -> Array:
    """What `compute` gives, with the gradients of that call. For plain reverse mode only."""
    return _bridge().reverse.recorded(spelling, options, operands, compute)


def kept_operands(
    spelling: Spelling, options: tuple[Any, ...], operands: tuple[Array, ...]
) -> Sequence[bool]:
    """Which of them that call would keep for its backward pass."""
    kept: Sequence[bool] = _bridge().reverse.keeping_of(spelling, options, operands).kept
    return kept[: len(operands)]


@functools.cache
def _bridge() -> ModuleType:
    from stook.core.autograd import bridge

    return bridge


def _on_any_arrays(
    spelling: Spelling, options: tuple[Any, ...], given: tuple[Any, ...], outs: tuple[Any, ...]
) -> Any:
    name, data = spelling.name, spelling.operation.data_operands
    if StandIn in map(type, given):
        joined = next(each.joined for each in given if type(each) is StandIn)
        return joined.add(spelling, options, given)
    if hosts := _as_ndarrays(given, outs, data):
        globals()["_front"] = front.loaded()
        if outs:
            return invoke(spelling, options, hosts[: len(given)], hosts[len(given) :])
        return _as_residents(invoke(spelling, options, hosts), given)
    model = _one_of_a_place(given, outs, data)
    if model is not None and (device := model._storage.device) is not None:
        key = (kind := arrays_on(device)).describe(spelling, options, given + outs)
        return run(kind, key, spelling, options, given, outs)
    operands = intake.as_operands(spelling, given)
    if any(map(intake.is_tensor, operands[:data])):
        return _bridge().on_tensors(spelling, options, operands, outs)
    result = placement.compute(spelling, options, operands, [intake.as_out(name, o) for o in outs])
    if outs:
        return None
    # The first array decides. A 0-d ndarray before it is only a number.
    first = next((each for each in given[:data] if type(each) is not ndarray or each.ndim), None)
    if (convert := intake.way_back(first)) is not None:
        return each_of(result, convert)
    if any(isinstance(operand, Resident) for operand in given[:data]):
        return _as_residents(result, given)
    return result


def _as_ndarrays(operands: tuple[Any, ...], outs: tuple[Any, ...], data: int) -> Any:
    """The usual call on the CPU's `stook.Array`s, as one on ndarrays; else None."""
    hosts: list[Any] = []
    has_data = False
    for array in operands + outs:
        if type(array) is not ndarray:
            if not isinstance(array, Resident) or array._storage.device or array._storage.holders:
                return None
            has_data = has_data or bool(outs) or len(hosts) < data
            array = resident.on_host(array) if array._ndarray is None else array._ndarray
        hosts.append(array)
    return tuple(hosts) if has_data else None


def _as_residents(result: Any, operands: tuple[Any, ...]) -> Any:
    if type(result) is tuple:
        return tuple([_as_residents(each, operands) for each in result])
    if type(result) is not ndarray:
        return result
    for operand in operands:
        if isinstance(operand, Resident) and not operand._storage.follows:
            return resident.on_cpu(result)
    return resident.on_cpu(result, follows=True)


def _one_of_a_place(operands: Sequence[Any], outs: Sequence[Any], data: int) -> Resident | None:
    """The usual call on a device: all are together, and the other operands are numbers."""
    found = None
    for slot, array in enumerate((*operands, *outs)):
        if isinstance(array, Resident):
            if found is None and slot < min(data, len(operands)):
                found = array
            elif found is None or array._storage.device is not found._storage.device:
                return None
        elif slot >= len(operands) or not is_immediate(array):
            return None
    return found
