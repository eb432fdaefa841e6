"""NumPy arrays as operands and results."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable

import numpy as np

from stook.core.operation import CACHE_LINE, DType, NDArray, View
from stook.ir import Buffer
from stook.runtime import memory_pool


class _Block(memory_pool.Block):
    """NumPy points every view at the array that owns the memory, so its count sees them all."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self.owner = np.empty(capacity + CACHE_LINE, np.uint8)
        self.start = -self.owner.ctypes.data % CACHE_LINE
        self.address = self.owner.ctypes.data + self.start
        self._references = sys.getrefcount(self.owner)

    def is_idle(self) -> bool:
        return sys.getrefcount(self.owner) == self._references

    def is_intact(self) -> bool:
        return self.owner.flags.writeable


def allocator(result: View) -> Callable[[], NDArray]:
    _, shape, strides, dtype = result
    if result.nbytes < memory_pool.POOLED_BYTES:
        if result.is_dense:
            return functools.partial(np.empty, shape, dtype)
        return lambda: np.ndarray(shape, dtype, strides=strides)

    def wrap(block: _Block) -> NDArray:
        return np.ndarray(shape, dtype, block.owner, block.start, strides)

    return functools.partial(memory_pool.lease, _Block, result.nbytes, wrap)


def aligned_empty(size: int, dtype: DType | type) -> NDArray:
    """It begins on a cache line. NumPy aligns only to 16 bytes."""
    memory = np.empty(size * np.dtype(dtype).itemsize + CACHE_LINE, np.uint8)
    aligned: NDArray = memory[-memory.ctypes.data % CACHE_LINE :][: memory.size - CACHE_LINE]
    return aligned.view(dtype)


def scratch_allocator(size: int) -> Callable[[], NDArray]:
    return allocator(View(Buffer(0), (size,), (1,), np.dtype(np.uint8)))


class _Memory:
    def __init__(self, owner: object, interface: dict[str, object]) -> None:
        self.owner, self.__array_interface__ = owner, interface


def at_address(owner: object, address: int, layout: View, read_only: bool) -> NDArray:
    """An ndarray on memory that `owner` keeps alive."""
    if layout.nbytes == 0:
        return np.empty(layout.shape, layout.dtype)
    interface = {
        "version": 3,
        "data": (address, read_only),
        "shape": layout.shape,
        "strides": layout.strides,
        "typestr": f"|V{layout.dtype.itemsize}",
    }
    return np.asarray(_Memory(owner, interface)).view(layout.dtype)


def reinterpret(array: NDArray, offset: int, layout: View) -> NDArray:
    """The memory of `array`, from `offset` bytes after its first element, in another layout."""
    return at_address(array, array.ctypes.data + offset, layout, not array.flags.writeable)


def view(name: str, slot: int, array: NDArray) -> View:
    if array.dtype.hasobject:
        raise TypeError(
            f"{name}: dtype {array.dtype} holds references, not values; "
            "only fixed-size dtypes are supported"
        )
    return View(Buffer(slot), array.shape, array.strides, array.dtype)
