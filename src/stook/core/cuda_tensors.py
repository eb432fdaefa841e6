"""Tensors on a GPU: used in place, on PyTorch's current stream, with results from its allocator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from ctypes import string_at
from functools import partial
from typing import Any

import torch
from numpy import ndarray

from stook.core import device_calls, dlpack, tensor_calls, tensors
from stook.core.operation import Array, Spelling, Tensor, View
from stook.core.prepared import Prepared, forget, is_planning, look_up, prepare, remember
from stook.core.resident import Resident
from stook.core.tensor_dtypes import to_torch
from stook.ir import Immediate
from stook.runtime.gpu import registry
from stook.runtime.gpu.device import Device, lock

# Private to PyTorch, and much the faster.
_raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None) or (
    lambda index: torch.cuda.current_stream(index).cuda_stream
)


def place_of(tensor: Tensor) -> tuple[int, int]:
    """The GPU's index and its current stream."""
    index = tensor.get_device()
    return index, _raw_stream(index)


def _new_tensor(device: Device, layout: View) -> Callable[[], Tensor]:
    shape, dtype = layout.shape, to_torch(layout.dtype)
    strides = [stride // layout.dtype.itemsize for stride in layout.strides]
    where = torch_device(device)

    def allocate() -> Tensor:
        try:
            return torch.empty_strided(shape, strides, dtype=dtype, device=where)
        except torch.OutOfMemoryError as error:
            raise MemoryError(str(error)) from None

    return allocate


def torch_device(device: Device) -> torch.device:
    """To PyTorch, "cuda" is the current one."""
    return torch.device(device.name if ":" in device.name else "cuda:0")


def as_resident(name: str, array: Array, writable: bool = False) -> Array:
    """A tensor on a GPU as a device array, and one on the host as an ndarray."""
    if not isinstance(array, torch.Tensor):
        return array
    if not tensors.is_on_gpu(array):
        return tensors.as_ndarray(name, array, writable)
    index, stream = place_of(array)
    device = registry.open_device(name, f"cuda:{index}")
    assert device is not None
    tensor = tensors.resolved(array)
    address, layout = tensors.address_of(name, tensor), tensors.view_of(name, 0, tensor)
    return dlpack.borrow(name, registry.on_stream(device, stream), address, layout, tensor)


def _allocator(device: Device, layout: View) -> Callable[[], Resident]:
    new = _new_tensor(device, layout)

    def allocate() -> Any:
        tensor = new()
        return dlpack.borrow("", device, tensor.data_ptr(), layout, tensor)

    return allocate


def run(
    spelling: Spelling, options: tuple[Any, ...], operands: Sequence[Array], outs: Sequence[Tensor]
) -> Tensor | None:
    name, data = spelling.name, spelling.operation.data_operands
    arrays, targets = ([as_resident(name, array) for array in each] for each in (operands, outs))
    device = device_calls.device_of(name, arrays[:data], arrays[data:], targets)
    assert device is not None
    if not outs and all(map(_is_plain, operands, arrays)):
        key = [spelling, options, *tensor_calls.layouts_of(operands)]
        if (call := look_up(key)) is None:
            with lock:
                call = _repeatable(device, spelling, options, arrays)
            remember(tuple(key), call)
        result = call.allocate()
        addresses = [a if type(a) is ndarray else a._storage.address + a._offset for a in arrays]
        if not call.run(*addresses, result.data_ptr()):
            return result
        forget(key)  # its stream may have been retired
    try:
        result = device_calls.run(device, spelling, options, arrays, targets, _allocator)
    except MemoryError:  # for working memory, which PyTorch's allocator may be holding idle
        torch.cuda.empty_cache()
        result = device_calls.run(device, spelling, options, arrays, targets, _allocator)
    if outs and not is_planning():
        torch.autograd.graph.increment_version(outs)
    return None if outs else result._storage.owner


def _is_plain(operand: Array, array: Array) -> bool:
    """Whether a kernel needs only the operand's address, or a scalar's bytes."""
    if type(array) is ndarray:
        return device_calls.is_immediate(array)
    return isinstance(operand, torch.Tensor) and array._storage.owner is operand


def _repeatable(
    device: Device, spelling: Spelling, options: tuple[Any, ...], arrays: Sequence[Array]
) -> Prepared:
    """A call that takes addresses, as the CPU's do. It fails where it needs more care than that."""
    views, allocator = device_calls.views_of(spelling.name, arrays), partial(_new_tensor, device)
    call = prepare(spelling, options, views, allocator, device=device)
    kinds = [(type(array) is ndarray, array.dtype.itemsize) for array in arrays] + [(False, 1)]

    def run(*addresses: Any) -> int:
        arguments: list[Any] = []
        for address, (is_scalar, size) in zip(addresses, kinds, strict=True):
            if is_scalar:
                value = string_at(address, size) if type(address) is int else address.tobytes()
                arguments.append(value.ljust(Immediate.BYTES, b"\0"))
            elif address % size:
                return 1
            else:
                arguments.append((address, 0))
        with lock:
            try:
                return call.run(arguments) if device.is_calm else 1
            except MemoryError:
                return 1

    return Prepared(call.allocate, run, call.parameters)
