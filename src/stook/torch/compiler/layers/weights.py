"""Keeps packed weights for as long as the tensors that they were made from hold the same bytes.

A write through `.data` or NumPy leaves no trace but in the bytes themselves. So every call hashes
them, in one launch for all the layers of a block. That reads each weight once, at memory's speed.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakTensorKeyDictionary

from stook.core.operation import Tensor
from stook.ir import I64, POINTER, U32, U64, Address, Buffer, Builder, Pointer, Step
from stook.primitives.hashes import GOLDEN
from stook.runtime.cpu.key_code import MAX_ARRAYS
from stook.runtime.cpu.native import native
from stook.runtime.cpu.script import launcher

_PIECE_BYTES = 1 << 18  # for one task


class Watch:
    """Called on its tensors, it gives a dictionary that is emptied whenever one has changed."""

    def __init__(self, sizes: Sequence[int]) -> None:
        """The tensors lie without gaps in so many bytes, which are multiples of 4."""
        self.__name__ = "packed_weights"
        pieces = [
            (tensor, start, min(size - start, _PIECE_BYTES) // U32.bytes)
            for tensor, size in enumerate(sizes)
            for start in range(0, size, _PIECE_BYTES)
        ]
        self._pieces = np.array(pieces, np.int64)
        buffers = Buffer(0), Buffer(1), Buffer(2)
        self._step = Step.of(hash_pieces, *buffers, groups=len(pieces), work=sum(sizes))
        # By the first tensor, since Dynamo gives modules of the same class the same graph.
        self._kept = WeakTensorKeyDictionary()

    def __call__(self, *tensors: Tensor) -> dict[Any, Any] | None:
        """None if one of them cannot be read. Dynamo does not notice a storage that was freed."""
        for start in range(0, len(tensors), MAX_ARRAYS):
            if native().describe(None, (), tensors[start : start + MAX_ARRAYS]) is None:
                return None
        kept: tuple[bytes, dict[Any, Any]] | None = self._kept.get(tensors[0])
        addresses = np.fromiter(map(torch.Tensor.data_ptr, tensors), np.int64, len(tensors))
        hashes = np.empty(len(self._pieces), np.uint64)
        launcher([self._step])(addresses, self._pieces, hashes)
        if kept is None or kept[0] != hashes.tobytes():
            kept = self._kept[tensors[0]] = hashes.tobytes(), {}
        return kept[1]


def hash_pieces(k: Builder, addresses: Address, pieces: Address, hashes: Address) -> None:
    """The sum of the NH hash: each word gets a key for its position, and its halves multiply.

    A plain sum would miss two weights that swap places, or an even number of changed signs.
    """
    tensor, start, count = (pieces.of(I64)[3 * k.group + field] for field in range(3))
    halves = Pointer((addresses.of(I64)[tensor] + start).to(POINTER), U32)
    most = k.target.lanes(U32)
    sums = {most: k.var(k.constant(0, U64.vector(most // 2))), 1: k.var(k.constant(0, U64))}
    for i, lanes in k.strips(0, count, most):
        loaded = halves.at(i).load(lanes)
        words = loaded.view(U64) if lanes > 1 else loaded.to(U64)
        keyed = words + (k.iota(words.type.lanes, U64) + (i + 1).view(U64)) * GOLDEN
        sums[lanes] += (keyed & 0xFFFFFFFF) * (keyed >> 32)
    hashes.of(U64)[k.group] = k.fold(lambda a, b: a + b, sums[most].get()) + sums[1]
