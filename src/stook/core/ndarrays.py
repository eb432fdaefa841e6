"""NumPy arrays as operands and results."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable

import numpy as np

from stook.core.operation import CACHE_LINE, NDArray, Shaped, View
from stook.ir import Buffer
from stook.runtime import memory_pool


class _Block(memory_pool.Block):
    """NumPy points every view at the array that owns the memory, so its count sees them all."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self.owner = np.empty(capacity + CACHE_LINE, np.uint8)
        self.start = -self.owner.ctypes.data % CACHE_LINE
        self._references = sys.getrefcount(self.owner)

    def is_idle(self) -> bool:
        return sys.getrefcount(self.owner) == self._references

    def is_intact(self) -> bool:
        return self.owner.flags.writeable


def allocator(result: Shaped) -> Callable[[], NDArray]:
    shape, dtype = result
    if result.nbytes < memory_pool.POOLED_BYTES:
        return functools.partial(np.empty, shape, dtype)

    def wrap(block: _Block) -> NDArray:
        return np.ndarray(shape, dtype, block.owner, block.start)

    return functools.partial(memory_pool.lease, _Block, result.nbytes, wrap)


def scratch_allocator(size: int) -> Callable[[], NDArray]:
    return allocator(Shaped((size,), np.dtype(np.uint8)))


def view(name: str, slot: int, array: NDArray) -> View:
    if array.dtype.hasobject:
        raise TypeError(
            f"{name}: dtype {array.dtype} holds references, not values; "
            "only fixed-size dtypes are supported"
        )
    return View(Buffer(slot), array.shape, array.strides, array.dtype)
