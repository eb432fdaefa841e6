"""Tensors on a GPU: used in place, on PyTorch's current stream, with results from its allocator."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from stook.core.arrays import dlpack, tensors
from stook.core.arrays.device_arrays import DeviceArrays
from stook.core.arrays.kind import Allocate, Call, Form, Launch
from stook.core.arrays.tensors import to_torch
from stook.core.operation import Array, DType, Shape, Tensor
from stook.runtime.gpu import registry
from stook.runtime.gpu.device import Device


def place_of(tensor: Tensor) -> tuple[int, int]:
    """The GPU's index and its current stream. PyTorch's public way to ask is much slower."""
    index = tensor.get_device()
    return index, torch._C._cuda_getCurrentRawStream(index)


def device_of(name: str, tensor: Tensor) -> Device:
    dlpack.check_aligned(name, tensor.data_ptr(), tensor.itemsize)
    index, stream = place_of(tensor)
    return registry.on_stream(registry.open_cuda(name, index), stream)


def torch_device(device: Device) -> torch.device:
    """To PyTorch, "cuda" is the current one."""
    return torch.device(device.name if ":" in device.name else "cuda:0")


def as_resident(name: str, array: Array, writable: bool = False) -> Array:
    """A tensor on a GPU as a device array, and one on the host as an ndarray."""
    if not tensors.is_on_gpu(array):
        return tensors.as_ndarray(name, array, writable)
    tensor = tensors.plain(name, array)
    layout = tensors.view_of(name, 0, tensor)
    return dlpack.borrow(name, device_of(name, tensor), tensor.data_ptr(), layout, tensor)


class OutOfMemoryError(torch.OutOfMemoryError, MemoryError):
    """Finders of batch sizes look for PyTorch's class, and for the words that it begins with."""


def _retrying(action: Callable[..., Any]) -> Callable[..., Any]:
    """Each of the two allocators may be holding idle what the other lacks."""

    def attempt(*arguments: Any) -> Any:
        with contextlib.suppress(MemoryError, torch.OutOfMemoryError):
            return action(*arguments)
        registry.clear_pools()
        torch.cuda.empty_cache()
        try:
            return action(*arguments)
        except (MemoryError, torch.OutOfMemoryError) as error:
            cause = str(error).removeprefix("CUDA out of memory. ")
            raise OutOfMemoryError(f"CUDA out of memory. {cause}") from None

    return attempt


class CudaTensors(DeviceArrays):
    """Operands may be device arrays too."""

    def layout(self, array: Array) -> tuple[Shape, Shape, DType]:
        return tensors.layout(array) if isinstance(array, torch.Tensor) else super().layout(array)

    def address(self, array: Array) -> int:
        return array.data_ptr() if isinstance(array, torch.Tensor) else super().address(array)

    def allocator(
        self, form: Form, size: int, shape: Shape, strides: Shape, is_transient: bool
    ) -> Allocate:
        own, where = to_torch(form.dtype), torch_device(self.device)
        new = functools.partial(torch.empty_strided, shape, strides, dtype=own, device=where)
        return _retrying(new)

    def check_room(self, name: str, what: Callable[[], str], size: int, dtype: DType) -> None:
        try:
            super().check_room(name, what, size, dtype)
        except MemoryError as error:
            raise OutOfMemoryError(f"CUDA out of memory. {error}") from None

    def launcher(self, call: Call, outline: Any, words: bytes, scratch: int) -> Launch:
        return _retrying(super().launcher(call, outline, words, scratch))

    def writing(self, launch: Launch) -> Launch:
        return tensors.counting_writes(launch)

    def mark_written(self, results: Sequence[Array]) -> None:
        """A tensor has no copy on the host."""


@functools.lru_cache(256)
def tensors_on(device: Device) -> CudaTensors:
    return CudaTensors(device)
