"""One call on a device: which device that is, its operands' states, and the launch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from numpy import ndarray

from stook.core import ndarrays, resident
from stook.core.operation import Array, NDArray, Spelling, View
from stook.core.prepared import Prepared, is_planning, look_up, prepare, recorders, remember
from stook.core.resident import Resident
from stook.core.writing import with_copy, write_to
from stook.ir import Immediate
from stook.runtime.gpu.device import Device, lock

Allocator = Callable[[Device, View], Callable[[], Resident]]


def is_immediate(array: Array) -> bool:
    """Whether it is a host scalar, which belongs to no device and is never uploaded."""
    return type(array) is ndarray and array.ndim == 0 and array.itemsize <= Immediate.BYTES


def device_of(
    name: str, data: Sequence[Array], indices: Sequence[Array], outs: Sequence[Array]
) -> Device | None:
    """Where a call on device arrays and ndarrays runs. Host indices and scalars follow it there."""
    found = None
    for array in (*data, *indices, *outs):
        device = None if type(array) is ndarray else array._storage.device
        if device is None or device is found:
            continue
        if found is not None and found.home is not device.home:
            raise _mismatch(name, found.name, device.name)
        found = device if found is None or found.home is found else found
    if found is not None:
        for place, array in enumerate((*outs, *data)):
            is_scalar = place >= len(outs) and type(array) is ndarray and array.ndim == 0
            if not is_scalar and (type(array) is ndarray or array._storage.device is None):
                raise _mismatch(name, "cpu", found.name)
    return found


def _mismatch(name: str, one: str, other: str) -> ValueError:
    return ValueError(
        f"{name}: one array is on {one} and another on {other}; move one with `.to(device)`, "
        "or `stook.asarray(x, device=...)`"
    )


def run(
    device: Device,
    spelling: Spelling,
    options: tuple[Any, ...],
    operands: Sequence[Resident | NDArray],
    outs: Sequence[Resident] = (),
    allocator: Allocator = resident.allocator,
) -> Any:
    """The result, or None if there are `outs`. Host operands are uploaded."""
    name, key = spelling.name, [spelling, options, device, allocator, len(outs)]
    arrays: list[Any] = []
    for array in (*operands, *outs):
        if is_immediate(array):
            key.append(array.dtype)
        else:
            if type(array) is ndarray:
                array = resident.bound_for(name, device, array)
            elif array._storage.device is None:  # type: ignore[union-attr]
                array = resident.bound_for(name, device, resident.on_host(array))  # type: ignore[arg-type]
            key += array._shape, array._strides, array._dtype  # type: ignore[union-attr]
        arrays.append(array)

    with lock:
        device.check()
        if not outs:
            call: Prepared | None = look_up(key)
            if call is None:
                new = functools.partial(allocator, device)
                call = prepare(spelling, options, views_of(name, arrays), new, device=device)
                remember(tuple(key), call)
            result = call.allocate()
            arrays.append(result)
            _launch(device, spelling, arrays, 1, call)
            return result
        addresses = [0 if type(a) is ndarray else a._storage.address + a._offset for a in arrays]
        views = functools.partial(views_of, name, arrays)
        launch = functools.partial(_launch, device, spelling, arrays, len(outs))
        slot = write_to(spelling, options, key, addresses, views, launch, len(outs), device)
    if slot is not None:
        run(device, spelling, options, with_copy(operands, slot, arrays[slot].copy()), outs)
    return None


def views_of(name: str, arrays: Sequence[Any]) -> list[View]:
    return [
        ndarrays.view(name, slot, array)._replace(buffer=Immediate(slot))
        if type(array) is ndarray
        else resident.view_of(slot, array)
        for slot, array in enumerate(arrays)
    ]


def _launch(
    device: Device, spelling: Spelling, arrays: Sequence[Any], results: int, call: Prepared
) -> None:
    if recorders and is_planning() and not spelling.operation.measures:
        return
    arguments: list[Any] = []
    first_result, is_foreign, crosses_streams = len(arrays) - results, False, False
    for slot, array in enumerate(arrays):
        if type(array) is ndarray:
            arguments.append(array.tobytes().ljust(Immediate.BYTES, b"\0"))
            continue
        storage = array._storage
        if storage.holders:
            storage.check_not_held(spelling.name)
        if storage.state == "host" and (
            slot < first_result or call.can_fail or not resident.covers_storage(array)
        ):
            storage.to_device()
        is_foreign |= storage.is_shared
        crosses_streams |= storage.device is not device
        arguments.append((storage.memory, array._offset))
    if is_foreign:
        device.raise_noticed_failure()
    if crosses_streams:
        device.wait(everything=True)
    call.run(arguments)
    for array in arrays[first_result:]:
        array._storage.written_on_device()
    if crosses_streams:
        device.wait(everything=True)
