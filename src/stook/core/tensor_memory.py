"""Result tensors. They own ordinary PyTorch storage, so they can be resized, shared and saved."""

from __future__ import annotations

import ctypes
import functools
import mmap
import sys
from collections.abc import Callable

import torch

from stook.core.operation import Tensor, View
from stook.core.tensor_dtypes import to_torch
from stook.runtime import memory_pool

_HUGE_PAGES_FROM = 4 << 20  # as NumPy does

# Both are private to PyTorch, and we do without either: the first takes a third of the time
# of `torch.empty`, and the second tells when a pooled storage is free.
_empty_strided = getattr(torch._C._dynamo.guards, "_empty_strided_cpu", None)
_use_count = getattr(torch._C, "_storage_Use_Count", None)


class _Block(memory_pool.Block):
    slack = 2  # saving or sharing a tensor copies its whole storage

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        try:
            self.storage = torch.UntypedStorage(capacity, device="cpu")
        except RuntimeError as error:
            raise MemoryError(f"cannot allocate {capacity:,} bytes for a tensor") from error
        self.address = self.storage.data_ptr()
        self.written = capacity  # the bytes past this are zero
        self._users = self._count_users()
        if capacity >= _HUGE_PAGES_FROM and hasattr(mmap, "MADV_HUGEPAGE"):
            skipped = -self.address % mmap.PAGESIZE
            start, size = ctypes.c_void_p(self.address + skipped), capacity - skipped
            ctypes.CDLL(None).madvise(start, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)

    def _count_users(self) -> tuple[int, int]:
        """Tensors count on the C++ side; callers of `untyped_storage()`, on Python's."""
        assert _use_count is not None
        return _use_count(self.storage._cdata), sys.getrefcount(self.storage)

    def is_idle(self) -> bool:
        return self._count_users() == self._users

    def is_intact(self) -> bool:
        storage = self.storage
        unmoved = (storage.data_ptr(), storage.nbytes()) == (self.address, self.capacity)
        return unmoved and storage.resizable() and not storage.is_shared()


def allocator(result: View) -> Callable[[], Tensor]:
    shape, dtype, size = result.shape, to_torch(result.dtype), result.nbytes
    strides = tuple(stride // result.dtype.itemsize for stride in result.strides)
    if size < memory_pool.POOLED_BYTES and _empty_strided is not None:
        return functools.partial(_empty_strided, shape, strides, dtype)
    if size < memory_pool.POOLED_BYTES or _use_count is None:
        return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device="cpu")

    def wrap(block: _Block) -> Tensor:
        # `torch.save` writes the whole storage, and must not find an earlier result in it.
        if (stale := min(block.written, block.resident) - size) > 0:
            ctypes.memset(block.address + size, 0, stale)
        block.written = size
        return torch.empty(0, dtype=dtype, device="cpu").set_(block.storage, 0, shape, strides)

    return functools.partial(memory_pool.lease, _Block, size, wrap)
