"""Tensors on a GPU: used in place, on PyTorch's current stream, with results from its allocator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from stook.core import device_calls, dlpack, tensors
from stook.core.operation import Array, Spelling, Tensor, View
from stook.core.prepared import is_planning
from stook.core.resident import Resident
from stook.core.tensor_dtypes import to_torch
from stook.runtime.gpu import registry
from stook.runtime.gpu.device import Device


def place_of(tensor: Tensor) -> tuple[int, int]:
    """The GPU's index and its current stream."""
    return tensor.device.index, torch.cuda.current_stream(tensor.device).cuda_stream


def new_tensor(device: Device, shape: Sequence[int], strides: Sequence[int], dtype: Any) -> Tensor:
    name = device.name if ":" in device.name else "cuda:0"  # to PyTorch, "cuda" is the current one
    try:
        return torch.empty_strided(shape, strides, dtype=dtype, device=name)
    except torch.OutOfMemoryError as error:
        raise MemoryError(str(error)) from None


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
    strides = [stride // layout.dtype.itemsize for stride in layout.strides]

    def allocate() -> Any:
        tensor = new_tensor(device, layout.shape, strides, to_torch(layout.dtype))
        return dlpack.borrow("", device, tensor.data_ptr(), layout, tensor)

    return allocate


def run(
    spelling: Spelling, options: tuple[Any, ...], operands: Sequence[Array], outs: Sequence[Tensor]
) -> Tensor | None:
    name, data = spelling.name, spelling.operation.data_operands
    arrays, targets = ([as_resident(name, array) for array in each] for each in (operands, outs))
    device = device_calls.device_of(name, arrays[:data], arrays[data:], targets)
    assert device is not None
    try:
        result = device_calls.run(device, spelling, options, arrays, targets, _allocator)
    except MemoryError:  # for working memory, which PyTorch's allocator may be holding idle
        torch.cuda.empty_cache()
        result = device_calls.run(device, spelling, options, arrays, targets, _allocator)
    if outs and not is_planning():
        torch.autograd.graph.increment_version(outs)
    return None if outs else result._storage.owner
