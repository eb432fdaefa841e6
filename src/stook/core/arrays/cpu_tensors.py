"""Tensors on the CPU. Results own ordinary storage, so they can be resized, shared and saved."""

from __future__ import annotations

import ctypes
import mmap
import sys
from functools import partial

import numpy as np
import torch

from stook.core.arrays import tensors
from stook.core.arrays.kind import Allocate, Form, Launch
from stook.core.arrays.ndarrays import NDArrays
from stook.core.arrays.tensors import to_torch
from stook.core.operation import Array, NDArray, Shape, Tensor, View
from stook.runtime import memory_pool

_HUGE_PAGES_FROM = 4 << 20  # as NumPy does

# Both are private to PyTorch. The first takes a third of the time of `torch.empty`, and the second
# tells when a pooled storage is free.
_empty_strided = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
_use_count = torch._C._storage_Use_Count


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
            memory_pool.madvise(self.address + skipped, capacity - skipped, mmap.MADV_HUGEPAGE)

    def _count_users(self) -> tuple[int, int]:
        """Tensors count on the C++ side; callers of `untyped_storage()`, on Python's."""
        return _use_count(self.storage._cdata), sys.getrefcount(self.storage)

    def is_idle(self) -> bool:
        return self._count_users() == self._users

    def cost(self, size: int) -> int:
        return max(super().cost(size), min(self.written, self.resident) - size)

    def is_intact(self) -> bool:
        storage = self.storage
        unmoved = (storage.data_ptr(), storage.nbytes()) == (self.address, self.capacity)
        return unmoved and storage.resizable() and not storage.is_shared()


class Tensors(NDArrays):
    """Operands may be ndarrays too."""

    def view(self, name: str, slot: int, array: Array) -> View:
        return tensors.view_of(name, slot, array)

    def check_out(self, name: str, out: Array) -> None:
        tensors.check_out(name, out)

    def on_host(self, name: str, array: Array) -> NDArray:
        return array if type(array) is np.ndarray else tensors.as_ndarray(name, array.detach())

    def allocator(
        self, form: Form, size: int, shape: Shape, strides: Shape, is_transient: bool
    ) -> Allocate:
        own = to_torch(form.dtype)
        if size < (memory_pool.TRANSIENT_BYTES if is_transient else memory_pool.POOLED_BYTES):
            return partial(_empty_strided, shape, strides, own)

        def wrap(block: _Block) -> Tensor:
            # `torch.save` writes the whole storage, and must not find an earlier result in it.
            if (stale := min(block.written, block.resident) - size) > 0:
                ctypes.memset(block.address + size, 0, stale)
            block.written = size
            return _empty_strided((0,), (1,), own).set_(block.storage, 0, shape, strides)

        return partial(memory_pool.lease, _Block, size, wrap)

    def writing(self, launch: Launch) -> Launch:
        return tensors.counting_writes(launch)


TENSORS = Tensors()
