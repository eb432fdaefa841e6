"""The memory that an array and its views share, and which copy of it is the newest."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, Literal

from stook.core.arrays import ndarrays
from stook.core.operation import NDArray
from stook.runtime.gpu.device import Device

State = Literal["host", "device", "synced"]

_SPACING = 1 << 48  # between the made-up addresses of buffers that have none
_numbers = itertools.count(1)


class Storage:
    """On a device, `mirror` is the host's copy. On the CPU it is all that there is.

    Methods that move data must be called under the devices' lock.
    """

    __slots__ = (
        "_address",
        "device",
        "holders",
        "is_shared",
        "loans",
        "memory",
        "mirror",
        "nbytes",
        "owner",
        "state",
    )

    def __init__(self, device: Device | None, nbytes: int, owner: Any, memory: Any) -> None:
        self.device, self.nbytes, self.owner, self.memory = device, nbytes, owner, memory
        self.mirror: NDArray | None = None
        self.state: State = "device"
        self.holders = 0  # open `host()` blocks
        # Each tells whether a writable view of the mirror, kept from such a block, still lives.
        # Meanwhile the mirror may change unseen, so it stays the newest copy.
        self.loans: tuple[Callable[[], bool], ...] = ()
        self.is_shared = False  # another library can reach the memory, unseen
        self._address = 0

    @staticmethod
    def on_cpu(array: NDArray) -> Storage:
        storage = Storage(None, array.nbytes, None, None)
        storage.mirror, storage.state = array, "host"
        return storage

    @staticmethod
    def borrowed(device: Device, address: int, nbytes: int, owner: Any) -> Storage:
        storage = Storage(device, nbytes, owner, address)
        storage.is_shared = True
        return storage

    @property
    def address(self) -> int:
        """For telling whether two arrays overlap."""
        if type(self.memory) is int:
            return self.memory
        self._address = self._address or next(_numbers) * _SPACING
        return self._address

    def check_not_held(self, name: str) -> None:
        if self.holders:
            raise RuntimeError(
                f"{name}: an array is open on the host; leave its `with a.host()` block first"
            )

    def is_lent(self) -> bool:
        self.loans = tuple(is_open for is_open in self.loans if is_open())
        return bool(self.loans)

    def to_device(self) -> None:
        if self.state == "host":
            assert self.device is not None
            assert self.mirror is not None
            is_lent = self.is_lent()
            self.device.upload(self.memory, self.mirror)
            self.state = "host" if is_lent else "synced"

    def to_host(self, keeps_content: bool = True) -> NDArray:
        """The mirror, up to date unless the caller is about to replace all of it."""
        if self.device is None:
            assert self.mirror is not None
            return self.mirror
        mirror = ndarrays.scratch_allocator(self.nbytes)() if self.mirror is None else self.mirror
        if self.is_shared and not self.holders:
            self.device.wait(everything=True)
            self.state = "device"
        if keeps_content and self.state == "device":
            self.device.download(mirror, self.memory)
            self.state = "synced"
        self.mirror = mirror
        return mirror

    def written_on_device(self) -> None:
        if self.loans and self.is_lent():
            assert self.device is not None
            assert self.mirror is not None
            self.device.wait(everything=True)  # the writer may be on another stream
            self.device.download(self.mirror, self.memory)
        else:
            self.state, self.mirror = "device", None

    def written_on_host(self) -> None:
        self.state = "host"
        if self.is_shared and not self.holders:
            self.to_device()
