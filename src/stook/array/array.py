"""The class: views, operators, and reading and writing from the host."""

from __future__ import annotations

import operator
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from stook.array import views
from stook.array.loans import Loan
from stook.array.operators import Arithmetic
from stook.core import intake
from stook.core.arguments import as_dtype, as_ints, as_values, broadcast, check_axis, check_choice
from stook.core.arrays import dlpack, resident
from stook.core.arrays.resident import Resident
from stook.core.call import effect
from stook.core.operation import NDArray, Shape, Shaped, View
from stook.core.placement import empty_on
from stook.elementwise.concatenation import assign
from stook.indexing import keys
from stook.indexing.api import check_castable
from stook.indexing.at import get_at, update_at
from stook.runtime.cpu.native import native
from stook.runtime.gpu.device import Device, lock
from stook.runtime.gpu.driver import DeviceError
from stook.runtime.gpu.registry import open_device

PICKLE_FORMAT = 1
MIRRORED_BYTES = 256 << 20  # of a larger upload, no copy is kept on the host
_NAME = "stook.Array"
_BASIC_KEYS = {int, slice, type(None), type(...)}


class Array(Arithmetic):
    """An array that stays on its device. Make one with `stook.asarray`, `zeros` and their kin.

    >>> a = stook.asarray([[1.0, 2.0], [3.0, 4.0]])
    >>> a -= a.T
    >>> a
    stook.Array([[ 0., -1.],
                 [ 1.,  0.]], dtype=float64, device='cpu')

    Operators and keys mean what they do in NumPy, except that one element is a view too. On a
    device they are queued and move no data; only a read or write from the host does.
    """

    __slots__ = ()
    __module__ = "stook"  # what pickles record

    def __init__(self) -> None:
        raise TypeError(f"{_NAME} is made by stook.asarray, zeros, empty, full or arange")

    @property
    def state(self) -> str:
        """Where the newest data is: "host", "device" or "synced". Views share it."""
        return self._storage.state

    @property
    def nbytes(self) -> int:
        """The number of bytes that the elements take."""
        return self.size * self._dtype.itemsize

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError(f"{_NAME}: an array with no axes has no length")
        return self._shape[0]

    def __iter__(self) -> Iterator[Array]:
        return (self[position] for position in range(len(self)))

    # Views and copies

    @property
    def _layout(self) -> View:
        return resident.view_of(0, self)

    def _view(self, layout: View) -> Array:
        view: Array = resident.new(self._storage, self._offset + layout.buffer.offset, *layout[1:])
        return view

    @property
    def _on_cpu(self) -> NDArray | None:
        return self._ndarray if self._storage.device is None else None

    def _on_view(self, host: NDArray) -> Array:
        """On the CPU, NumPy makes a view of `_ndarray` several times faster than `views` can."""
        offset = self._offset + native().address(host) - native().address(self._ndarray)
        view: Array = resident.new(self._storage, offset, host.shape, host.strides, self._dtype)
        view._ndarray = host
        return view

    @property
    def T(self) -> Array:
        """A view with the axes reversed."""
        shape, strides = self._shape[::-1], self._strides[::-1]
        view: Array = resident.new(self._storage, self._offset, shape, strides, self._dtype)
        view._ndarray = None if self._ndarray is None else self._ndarray.T
        return view

    @property
    def mT(self) -> Array:
        """A view with the last two axes exchanged."""
        if self.ndim < 2:
            raise ValueError(f"mT: an array of shape {self._shape} holds no matrices")
        return self.transpose(*range(self.ndim - 2), -1, -2)

    def _broadcast(self, name: str, shape: Shape) -> Array:
        if broadcast(self._shape, shape) != shape:
            raise ValueError(
                f"{name}: an array of shape {self._shape} does not broadcast to {shape}"
            )
        return self if shape == self._shape else self._view(self._layout.broadcast(shape))

    def transpose(self, *axes: Any) -> Array:
        """A view with the axes in another order.

        >>> stook.zeros((2, 3, 4)).transpose(2, 0, 1).shape
        (4, 2, 3)

        Args:
            *axes: The new order, as integers or one tuple; by default, the reverse.
        """
        given = as_ints("transpose", "axes", _unpacked(axes)) or range(self.ndim)[::-1]
        order = [check_axis("transpose", axis, self.ndim) for axis in given]
        if sorted(order) != list(range(self.ndim)):
            raise ValueError(f"transpose: {given} must name each of the {self.ndim} axes once")
        if (host := self._on_cpu) is not None:
            return self._on_view(host.transpose(order))
        shape = tuple(self._shape[axis] for axis in order)
        strides = tuple(self._strides[axis] for axis in order)
        return self._view(self._layout._replace(shape=shape, strides=strides))

    def reshape(self, *shape: Any) -> Array:
        """The elements in row-major order, in a new shape: a view if strides allow, else a copy.

        >>> stook.arange(4).reshape(2, -1).tolist()
        [[0, 1], [2, 3]]

        Args:
            *shape: The new sizes, as integers or one tuple. One may be -1, which takes what is
                left.
        """
        wanted = views.resolved_shape(self._shape, _unpacked(shape))
        if (host := self._on_cpu) is not None:
            with suppress(ValueError):  # it needs a copy
                return self._on_view(host.reshape(wanted, copy=False))
        layout = views.reshaped(self._layout, wanted)
        return self.copy("C").reshape(wanted) if layout is None else self._view(layout)

    def copy(self, order: str = "K") -> Array:
        """A copy on the same device.

        >>> stook.zeros((2, 3)).copy("F").strides
        (4, 8)

        Args:
            order: "C" for row-major, "F" for column-major, or "K" to keep this array's order.
        """
        check_choice("copy", "order", order, ("K", "C", "F"))
        axes = self._layout.order if order == "K" else views.axes_in(order, self.ndim)
        return self._copied("copy", Shaped(self._shape, self._dtype), axes)

    def astype(self, dtype: Any) -> Array:
        """A converted copy. Floats are truncated toward zero.

        >>> stook.asarray([1.9, -1.9]).astype(np.int64).tolist()
        [1, -1]

        Args:
            dtype: The dtype to convert to.
        """
        shaped = Shaped(self._shape, as_dtype("astype", dtype))
        return self._copied("astype", shaped, self._layout.order)

    def _copied(self, name: str, shaped: Shaped, axes: Shape | None = None) -> Array:
        """Broadcast and converted to `shaped`, with `axes` from the outermost in memory."""
        result: Array = empty_on(name, self._storage.device, shaped, axes)
        result._storage.follows = self._storage.follows
        assign(result, self)
        return result

    def to(self, device: str) -> Array:
        """This array if it is on `device`, else a copy there, by way of the host.

        >>> stook.arange(3).to("cpu").device
        'cpu'

        Args:
            device: One of the names in `stook.devices()`.
        """
        if self._is_on(device):
            return self
        result = placed("to", np.array(self._read(), order="K"), open_device("to", device), True)
        result._storage.follows = device is resident.ANY_DEVICE
        return result

    def to_device(self, device: str, /, *, stream: None = None) -> Array:
        """The array API standard's name for `to`.

        >>> stook.arange(3).to_device("cpu").device
        'cpu'

        Args:
            device: One of the names in `stook.devices()`.
            stream: Must be None.
        """
        if stream is not None:
            raise ValueError(f"to_device: stream is {stream!r}, but must be None")
        return self.to(device)

    def _is_on(self, device: str) -> bool:
        own = self._storage.device
        return open_device("to", device) is (own and own.home)

    def __getitem__(self, key: Any) -> Array:
        if type(key) is slice and self._shape and _is_plain(key):  # a training loop's mini-batch
            start, stop, _ = key.indices(self._shape[0])
            shape = (max(0, stop - start), *self._shape[1:])
            offset = self._offset + start * self._strides[0]
            rows: Array = resident.new(self._storage, offset, shape, self._strides, self._dtype)
            rows._ndarray = None if self._ndarray is None else self._ndarray[key]
            return rows
        entries = key if type(key) is tuple else (key,)
        if (host := self._on_cpu) is not None and _BASIC_KEYS.issuperset(map(type, entries)):
            with suppress(IndexError, TypeError, ValueError, OverflowError):  # ours say more, below
                return self._on_view(host[entries if ... in entries else (*entries, ...)])
        if self._dtype.names and keys.names_fields(self, key):
            return self._view(views.field(_NAME, self._layout, key))
        pattern, arrays = keys.split(_NAME, key, "raise")
        if arrays:
            return get_at(self, key, "raise", 0, None)  # type: ignore[no-any-return]
        return self._view(views.indexed(_NAME, self._layout, pattern))

    def __setitem__(self, key: Any, values: Any) -> None:
        if self._dtype.names and keys.names_fields(self, key):
            self, key = self[key], ...
        values, *key = self._to_write(values, *(key if isinstance(key, tuple) else (key,)))
        key = tuple(key)
        pattern, arrays = keys.split(_NAME, key, "raise")
        stays = self._storage.device is not None and resident.follows(values)
        target = self if arrays else self._view(views.indexed(_NAME, self._layout, pattern))
        if hasattr(values, "dtype") and not isinstance(values, np.generic):
            values = intake.as_placed(_NAME, intake.as_array(_NAME, values))
            if values.dtype != self._dtype:
                check_castable(_NAME, values.dtype, self._dtype)
        else:
            values = as_values(_NAME, "the value", values, self._dtype)
        on_device = any(map(intake.is_on_device, (values, *arrays))) or stays
        if on_device and values.ndim and self._storage.device is not None:
            values = intake.like(_NAME, self, values)
        while values.ndim > target.ndim and values.shape[0] == 1 and not arrays:
            values = values[0, ...]

        def write(x: Any) -> None:
            if arrays:
                update_at(x, key, values, "set", "raise", x)
            else:
                assign(x, values)

        if on_device or self._storage.device is None:
            write(target)
            return
        with lock:
            replaces_all = not arrays and resident.covers_storage(target)
            write(resident.on_host(target, keeps_content=not replaces_all))
            effect(self._storage.written_on_host)

    def __contains__(self, value: Any) -> bool:
        return bool(np.any(self == value))

    # The host's side

    @contextmanager
    def host(self) -> Iterator[NDArray]:
        """A writable NumPy view for a `with` block. Inside it, operations on this array raise.

        >>> a = stook.arange(3)
        >>> with a.host() as view:
        ...     view[0] = 7
        >>> a.tolist()
        [7, 1, 2]

        A slice of the view that is kept longer stays a view of the array. On a device that costs
        transfers at every operation, until the slice is deleted.
        """
        storage = self._storage
        with lock:
            loan = Loan(self)
            storage.holders += 1
            storage.is_exposed = True
            storage.written_on_host()
        try:
            yield loan.view
        finally:
            is_kept = loan.end() and storage.device is not None
            with lock:
                storage.holders -= 1
                storage.written_on_host()
                if is_kept and not storage.is_shared:
                    storage.loans += (loan.is_open,)
        if is_kept and storage.is_shared:
            raise _kept_and_shared("host")

    def _read(self) -> NDArray:
        return resident.on_host(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        if self._storage.device is None:
            self._storage.is_exposed |= not copy
            return np.array(self._read().view(), dtype, copy=copy)
        if copy is False:
            raise ValueError(f"{_NAME}: an array on {self.device} cannot be read without a copy")
        with lock:
            return np.array(self._read(), dtype)

    def tolist(self) -> Any:
        """The elements as nested Python lists.

        >>> stook.arange(3).tolist()
        [0, 1, 2]
        """
        return self._read().tolist()

    def item(self) -> Any:
        """The only element, as a Python value.

        >>> stook.arange(3)[2].item()
        2
        """
        if self.size != 1:
            raise ValueError(f"{_NAME}: an array of shape {self._shape} is not one value")
        return self._read().item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.item(), digits)

    def __index__(self) -> int:
        if self._shape or self._dtype.kind not in "iu":
            raise TypeError(f"{_NAME}: only an integer with no axes can stand for one")
        return operator.index(self.item())

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if specification else repr(self)

    def __repr__(self) -> str:
        prefix = f"{_NAME}("
        try:
            content = np.array2string(self._read(), separator=", ", prefix=prefix)
        except DeviceError:
            content = "<unreadable>"
        is_whole = 0 < self.size <= np.get_printoptions()["threshold"]
        shape = "" if is_whole else f", shape={self._shape}"
        return f"{prefix}{content}{shape}, dtype={self._dtype}, device={self.device!r})"

    # Other libraries and processes

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        """`stook.array_api`, which serves code that was written for earlier versions too."""
        if api_version not in (None, "2021.12", "2022.12", "2023.12", "2024.12"):
            raise ValueError(
                f"{_NAME}: api_version is {api_version!r}, but the latest is '2024.12'"
            )
        return sys.modules["stook"].array_api

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device_code(self)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        own = self.__dlpack_device__()
        wanted = own if dl_device is None else (int(dl_device[0]), dl_device[1])
        if wanted == own and own[0] != dlpack.OPENCL:
            if min(self._strides, default=0) < 0 and _may_be_for_torch(stream, max_version):
                if copy is False:
                    raise BufferError(f"{_NAME}: PyTorch cannot share a reversed view; copy it")
                copy = True  # it would abort the process
            if not copy and self._storage.is_lent():
                raise _kept_and_shared("__dlpack__")
            self._storage.is_exposed |= not copy
            return dlpack.export(self.copy() if copy else self, stream, max_version, bool(copy))
        if wanted != (dlpack.CPU, 0) or copy is False:
            raise BufferError(
                f"{_NAME}: an array on {self.device} cannot be shared there; use .to()"
            )
        return dlpack.export(self.to("cpu"), None, max_version, is_copy=True)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        # PyTorch takes strides from here unchecked, and has no negative ones.
        if not self.device.startswith("cuda") or min(self._strides, default=0) < 0:
            raise AttributeError("__cuda_array_interface__ is for unreversed arrays on CUDA")
        if self._storage.is_lent():
            raise _kept_and_shared("__cuda_array_interface__")
        return dlpack.export_interface(self)

    def __copy__(self) -> Array:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> Array:
        return self.copy()

    def __getstate__(self) -> tuple[int, NDArray, str]:
        return PICKLE_FORMAT, np.array(self._read(), order="K"), str(self.device)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if state[0] != PICKLE_FORMAT:
            raise ValueError(f"{_NAME}: this was pickled in format {state[0]}; upgrade stook")
        _, values, name = state
        try:
            array = placed("unpickle", values, open_device("unpickle", name), is_private=True)
        except (DeviceError, ValueError, TypeError, MemoryError) as error:
            warnings.warn(f"an array from {name} is loaded on the cpu: {error}", stacklevel=2)
            array = resident.on_cpu(values)
        for field in Resident.__slots__[1:]:
            setattr(self, field, getattr(array, field))


def placed(name: str, values: NDArray, device: Device | None, is_private: bool) -> Array:
    """On the CPU, `values` itself. `is_private` says that nobody else can change them."""
    array: Array = (
        resident.on_cpu(values) if device is None else resident.bound_for(name, device, values)
    )
    storage = array._storage
    if device is not None and storage.mirror is not None:
        with lock:
            storage.to_device()
        if storage.nbytes > MIRRORED_BYTES:
            storage.written_on_device()
        elif not (is_private and storage.mirror.flags.writeable):
            storage.mirror = storage.mirror.copy()
    return array


def _may_be_for_torch(stream: int | None, max_version: tuple[int, int] | None) -> bool:
    """DLPack does not say who asks, so look at the caller of `__dlpack__`."""
    caller = sys._getframe(1).f_back
    is_by_hand = stream is None and max_version is None
    return is_by_hand or bool(caller and caller.f_globals.get("__name__") == "torch.utils.dlpack")


def _kept_and_shared(name: str) -> RuntimeError:
    return RuntimeError(
        f"{name}: a view from `with a.host()` outlives its block, so the device's memory cannot "
        "also be shared with another library; delete the view, or keep a copy of it"
    )


def _unpacked(arguments: tuple[Any, ...]) -> Any:
    """Both f(2, 3) and f((2, 3))."""
    is_sequence = len(arguments) == 1 and (
        type(arguments[0]) is tuple or np.ndim(arguments[0]) == 1
    )
    return arguments[0] if is_sequence else arguments


def _is_plain(key: slice) -> bool:
    return key.step is None and {type(key.start), type(key.stop)} <= {int, type(None)}
