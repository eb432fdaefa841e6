"""An array on a device as the core sees it, and its storage. `stook.Array` adds the operators."""

from __future__ import annotations

import functools
import itertools
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from stook.core.arrays import ndarrays
from stook.core.operation import DType, NDArray, Shape, View
from stook.ir import Buffer
from stook.runtime.gpu.device import Device, lock
from stook.runtime.gpu.kernels import no_float64

_SPACING = 1 << 48  # between the made-up addresses of buffers that have none
_numbers = itertools.count(1)


class _AnyDevice(str):
    __slots__ = ()


# The device of an array that was made without naming one, and of what is computed from such arrays
# alone. It is the CPU, but beside an array on another device, such an array is uploaded,
# and it moves there for good if it is written to.
ANY_DEVICE = _AnyDevice("cpu")


@dataclass(eq=False, slots=True)
class Storage:
    """On a device, `mirror` is the host's copy. On the CPU it is all that there is.

    Methods that move data must be called under the devices' lock.
    """

    device: Device | None
    nbytes: int
    owner: Any
    memory: Any
    mirror: NDArray | None = None
    state: Literal["host", "device", "synced"] = "device"
    holders: int = 0  # open `host()` blocks
    # Each tells whether a writable view of the mirror, kept from such a block, still lives.
    # Meanwhile the mirror may change unseen, so it stays the newest copy.
    loans: tuple[Callable[[], bool], ...] = ()
    is_shared: bool = False  # another library can reach the memory, unseen
    is_read_only: bool = False
    # How memory from another library is ordered with that library's own work. "stream": it runs on
    # our queue. "held": not at all, once `owner` is dropped. "waited": never, so each call waits.
    order: Literal["stream", "held", "waited"] = "stream"
    follows: bool = False  # it is on the CPU only because no device was named: see ANY_DEVICE
    is_exposed: bool = False  # on the CPU: somebody else holds the mirror, so it cannot move
    _address: int = 0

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
            if self.order != "stream":
                self.device.driver.finish()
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
        if self.is_read_only:
            return
        self.state = "host"
        if self.is_shared and not self.holders:
            self.to_device()


class Resident:
    """Elements of a storage, `_offset` bytes in. Strides are in bytes."""

    __slots__ = ("__weakref__", "_dtype", "_ndarray", "_offset", "_shape", "_storage", "_strides")
    _storage: Storage
    _offset: int
    _shape: Shape
    _strides: Shape
    _dtype: DType
    _ndarray: NDArray | None  # once it has been asked for; valid while the storage is on the CPU

    @property
    def shape(self) -> Shape:
        """The size of each axis."""
        return self._shape

    @property
    def strides(self) -> Shape:
        """The step along each axis in bytes, as in NumPy."""
        return self._strides

    @property
    def dtype(self) -> DType:
        """The NumPy dtype of the elements."""
        return self._dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self._shape)

    @property
    def device(self) -> str:
        """The name of the device that holds the elements."""
        if (device := self._storage.device) is None:
            return ANY_DEVICE if self._storage.follows else "cpu"
        return device.name


@functools.cache
def _array_class() -> Any:
    """By name, since it stands on the families, and is loaded only when it is needed."""
    return sys.modules["stook"].Array


def new(storage: Storage, offset: int, shape: Shape, strides: Shape, dtype: DType) -> Any:
    array = object.__new__(_array_class())
    array._storage, array._offset, array._ndarray = storage, offset, None
    array._shape, array._strides, array._dtype = shape, strides, dtype
    return array


def view_of(slot: int, array: Resident) -> View:
    return View(Buffer(slot), array._shape, array._strides, array._dtype)


def covers_storage(array: Resident) -> bool:
    storage = array._storage
    is_as_large = array.size * array._dtype.itemsize == storage.nbytes
    return is_as_large and not (storage.is_shared or repeats_elements(array))


def repeats_elements(array: Resident) -> bool:
    """Only a broadcast view does."""
    if 0 not in array._strides or 0 in array._shape:
        return False
    return any(n > 1 and not stride for n, stride in zip(array._shape, array._strides, strict=True))


def follows(array: Any) -> bool:
    return isinstance(array, Resident) and array._storage.follows


def on_cpu(array: NDArray, follows: bool = False) -> Any:
    """Shares its memory."""
    storage = Storage(None, array.nbytes, None, None, array, "host", follows=follows)
    resident = new(storage, 0, array.shape, array.strides, array.dtype)
    resident._ndarray = array
    return resident


def has_float64(array: Any) -> bool:
    """False only for an array on a device that lacks it."""
    device = array._storage.device if isinstance(array, Resident) else None
    return device is None or device.driver.properties.has_float64


def narrowed(array: NDArray) -> NDArray:
    """Python's floats, for a device without float64."""
    return array.astype({"d": "f", "D": "F"}.get(array.dtype.char, array.dtype), copy=False)


def check_storable(
    name: str, device: Device, what: Callable[[], str], size: int, dtype: DType
) -> None:
    if dtype.char in "dD" and not device.driver.properties.has_float64:
        raise no_float64(name, device.name)
    device.pool.check_fits(name, what, size)


def allocator(
    device: Device, nbytes: int, shape: Shape, strides: Shape, dtype: DType
) -> Callable[[], Any]:
    lease = device.pool.allocator(nbytes)

    def allocate() -> Any:
        with lock:
            device.check()
            block = lease()
        return new(Storage(device, nbytes, block, block.memory), 0, shape, strides, dtype)

    return allocate


def bound_for(name: str, device: Device, array: NDArray) -> Any:
    """`array` as the host's copy of a new device array, to be uploaded at its first use.

    Its order of axes in memory is kept. Its memory is shared where that needs no copy.
    """
    layout = ndarrays.view(name, 0, array)
    dtype = array.dtype.newbyteorder("=") if array.dtype.names is None else array.dtype
    order = layout.order
    layout = View.dense(layout.buffer, array.shape, dtype, order)
    check_storable(name, device, lambda: f"an array of shape {array.shape}", layout.nbytes, dtype)
    resident = allocator(device, layout.nbytes, *layout[1:])()
    dense = np.ascontiguousarray(array.transpose(order), dtype)
    as_bytes = View.dense(layout.buffer, (layout.nbytes,), np.dtype(np.uint8))
    resident._storage.mirror = ndarrays.reinterpret(dense, 0, as_bytes)
    resident._storage.state = "host"
    return resident


def settle(name: str, storage: Storage, device: Device) -> None:
    """Moves a storage that `follows` and is not exposed to a device, and so all of its views."""
    with lock:
        if storage.follows and storage.mirror is not None:
            moved = bound_for(name, device, storage.mirror)._storage
            storage.owner, storage.memory, storage.mirror = moved.owner, moved.memory, moved.mirror
            storage.device, storage.follows = device, False


def on_host(array: Resident, keeps_content: bool = True) -> NDArray:
    """A view of the host's copy. Whoever writes to it must tell the storage."""
    storage = array._storage
    if array._ndarray is not None and storage.device is None:
        return array._ndarray
    with lock:
        mirror = storage.to_host(keeps_content)
    view = ndarrays.reinterpret(mirror, array._offset, view_of(0, array))
    if storage.device is None:
        array._ndarray = view
    elif storage.is_read_only:
        view.flags.writeable = False
    return view
