"""One call, from the caller's arguments to the caller's kind of result."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any

from numpy import copyto, ndarray

from stook.core import device_calls, intake, ndarrays, resident
from stook.core.operation import Array, NDArray, Spelling, View
from stook.core.prepared import Prepared, look_up, prepare, remember
from stook.core.resident import Resident
from stook.core.storage import Storage
from stook.core.writing import as_outs, with_copy, write_to
from stook.runtime.cpu.native import native


def invoke(
    spelling: Spelling, options: tuple[Any, ...], operands: tuple[Any, ...], out: Any = None
) -> Array:
    """Run `spelling`. Plans are cached by `options` and by the operands' layouts.

    `out` is an array, or a tuple of them for an operation with several results.
    """
    layouts = layouts_of(operands)
    if layouts is None:
        return _invoke_other(spelling, options, operands, out)
    key = [spelling, options, layouts]
    if out is not None:
        return _invoke_with_out(spelling, options, operands, out, key)
    call: Prepared | None = look_up(key)
    if call is None:
        call = prepare(spelling, options, _views(spelling, operands))
        remember(tuple(key), call)
    result = call.allocate()
    if call.run(*operands, result):
        raise spelling.operation.failure(spelling.name, call.parameters, operands)
    return result


def layouts_of(arrays: Sequence[Any]) -> Hashable | None:
    """A key for ndarrays; None if there is another kind of array among them."""
    if arrays and type(arrays[0]) is ndarray and (compact := native().layouts(*arrays)):
        return compact
    layouts: list[Any] = []
    for array in arrays:
        if type(array) is not ndarray:
            return None
        layouts += array.shape, array.strides, array.dtype
    return tuple(layouts)


def _invoke_other(
    spelling: Spelling, options: tuple[Any, ...], operands: tuple[Any, ...], out: Any
) -> Array:
    data = spelling.operation.data_operands
    if (storage := _shared_place(operands, data, out)) is not None:
        if storage.device is not None:
            outs = () if out is None else (out,)
            result = device_calls.run(storage.device, spelling, options, operands, outs)
        else:
            hosts = tuple([intake.as_host(spelling.name, array) for array in operands])
            target = None if out is None else intake.as_host(spelling.name, out)
            result = invoke(spelling, options, hosts, target)
            result = resident.on_cpu(result) if out is None else None
        return result if out is None else out
    if intake.is_tensor(operands[0]):
        return intake.tensor_calls().invoke(spelling, options, operands, out)
    arrays = intake.as_operands(spelling, operands)
    if any(map(intake.is_tensor, arrays[:data])):
        return intake.tensor_calls().invoke(spelling, options, tuple(arrays), out)
    result = _invoke_placed(spelling, options, arrays, out)
    if out is not None:
        return out
    # The first array decides. A 0-d ndarray before it is only a number.
    for operand in operands[:data]:
        if type(operand) is not ndarray or operand.ndim:
            if (convert := intake.way_back(operand)) is not None:
                return convert(result)
            break
    is_resident = any(isinstance(operand, Resident) for operand in operands[:data])
    return resident.on_cpu(result) if is_resident and type(result) is ndarray else result


def _shared_place(operands: tuple[Any, ...], data: int, out: Any) -> Storage | None:
    """The usual call on `stook.Array`s: one's storage, if all are together and the rest numbers."""
    found = None
    for slot, array in enumerate(operands if out is None else (*operands, out)):
        if isinstance(array, Resident):
            if found is None and slot < min(data, len(operands)):
                found = array._storage
            elif found is None or array._storage.device is not found.device:
                return None
        elif type(array) is not ndarray or array.ndim or slot == len(operands):
            return None
    return found


def _invoke_placed(
    spelling: Spelling, options: tuple[Any, ...], operands: Sequence[Array], out: Any
) -> Array:
    """On the device where the arrays are."""
    name, data = spelling.name, spelling.operation.data_operands
    arrays: list[Array] = [intake.as_placed(name, array) for array in operands]
    outs: list[Array] = [] if out is None else [intake.as_out(name, each) for each in as_outs(out)]
    device = device_calls.device_of(name, arrays[:data], arrays[data:], outs)
    if device is not None:
        return device_calls.run(device, spelling, options, arrays, outs)
    arrays, outs = ([intake.as_host(name, array) for array in each] for each in (arrays, outs))
    return invoke(spelling, options, tuple(arrays), tuple(outs) or None)


def _invoke_with_out(
    spelling: Spelling,
    options: tuple[Any, ...],
    operands: tuple[NDArray, ...],
    out: Any,
    key: list[Any],
) -> Array:
    name, outs = spelling.name, as_outs(out)
    for target in outs:
        if type(target) is not ndarray:
            _invoke_placed(spelling, options, operands, out)
            return out
        if not target.flags.writeable:
            raise ValueError(f"{name}: out is read-only")
    arrays = (*operands, *outs)
    key.append(layouts_of(outs))
    addresses = list(map(native().address, arrays))

    def run(call: Prepared) -> None:
        if call.run(*addresses):
            raise spelling.operation.failure(name, call.parameters, operands)

    views = functools.partial(_views, spelling, arrays)
    slot = write_to(spelling, options, key, addresses, views, run, len(outs))
    if slot is None:
        return out
    if operands[slot].size <= outs[0].size or len(outs) > 1:
        return invoke(spelling, options, with_copy(operands, slot, operands[slot].copy()), out)
    copyto(outs[0], invoke(spelling, options, operands))
    return out


def _views(spelling: Spelling, arrays: Sequence[NDArray]) -> list[View]:
    return [ndarrays.view(spelling.name, slot, array) for slot, array in enumerate(arrays)]
