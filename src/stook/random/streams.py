"""A generator's state: its seed, and the key of its next call."""

from __future__ import annotations

import hashlib
import os
import struct
import sys
import weakref
from typing import Any

import numpy as np
from numpy import array

from stook.core.arguments import as_int, as_ints
from stook.core.operation import NDArray

Seed = int | tuple[int, ...]

_ENTROPY_BYTES = 16

_unseeded: weakref.WeakSet[Stream] = weakref.WeakSet()
process_token = os.urandom(_ENTROPY_BYTES)  # tells a pickle whether it has left its process


def as_seed(name: str, seed: Any) -> Seed:
    """None draws a new one."""
    if seed is None:
        return entropy()
    is_many = isinstance(seed, tuple | list) or getattr(seed, "ndim", 0) > 0
    return (as_ints if is_many else as_int)(name, "seed", seed)


def numbers_of(seed: Seed) -> tuple[int, ...]:
    """The same seed as a tuple, to which each use can add a number of its own."""
    return seed if isinstance(seed, tuple) else (seed,)


def entropy() -> int:
    return int.from_bytes(os.urandom(_ENTROPY_BYTES), "little")


def _digest(seed: Seed, purpose: bytes, *more: int) -> bytes:
    text = ",".join(map(hex, (*numbers_of(seed), *more))).encode()
    return hashlib.blake2b(text, digest_size=_ENTROPY_BYTES, person=purpose).digest()


class Stream:
    """The seed's hash gives the key of call 0 and the counter of row 0. Both count up from there.

    `key` and `origin` are 0-d arrays, as kernels take them. `tensors` shares their memory, so that
    a compiled graph can count its own calls.
    """

    __slots__ = (
        "__weakref__",
        "_counter",
        "_first_key",
        "children",
        "is_seeded",
        "key",
        "origin",
        "seed",
        "tensors",
    )

    def __init__(self, seed: Seed, is_seeded: bool, calls: int = 0, children: int = 0) -> None:
        self.key, self.origin = np.empty((), np.int64), np.empty((), np.int64)
        self._counter = memoryview(self.key.reshape(1))  # type: ignore[arg-type]
        self.is_seeded, self.tensors = is_seeded, as_tensors(self.key, self.origin)
        self.restart(seed, calls, children)
        if not is_seeded:
            _unseeded.add(self)

    def restart(self, seed: Seed, calls: int = 0, children: int = 0) -> None:
        key, origin = struct.unpack("<qq", _digest(seed, b"stook stream"))
        # Both leave room to count up in int64. Pairs of rows, and blocks, begin at the origin.
        self._first_key, self.origin[()] = key >> 1, (origin | -(2**63)) & -4
        self.seed, self.children, self._counter[0] = seed, children, self._first_key + calls

    @property
    def calls(self) -> int:
        calls: int = self._counter[0] - self._first_key
        return calls

    # Each count changes in one line with no call in it, where Python never switches threads. A
    # lock would add a tenth to a small draw.

    def take_key(self) -> NDArray:
        following = self._counter[0] = self._counter[0] + 1
        return array(following - 1)

    def give_back(self, key: NDArray) -> None:
        """Leave no trace of a call that drew nothing, unless another has been made since."""
        following = int(key) + 1
        self._counter[0] -= self._counter[0] == following

    def spawn(self, count: int) -> list[Stream]:
        last = self.children = self.children + count
        digests = (_digest(self.seed, b"stook child", i) for i in range(last - count, last))
        return [Stream(int.from_bytes(digest, "little"), self.is_seeded) for digest in digests]


def as_tensors(*arrays: NDArray) -> tuple[Any, ...] | None:
    """On the same memory; None unless PyTorch is loaded."""
    torch = sys.modules.get("torch")
    if torch is None:
        return None
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):  # or they could be changed only in that mode
            return as_tensors(*arrays)
    return tuple(map(torch.from_numpy, arrays))


def _after_fork() -> None:
    global process_token
    process_token = os.urandom(_ENTROPY_BYTES)
    for stream in _unseeded:
        stream.restart(entropy())


os.register_at_fork(after_in_child=_after_fork)
