"""The functions that make an `Array`, list the devices, and wait for them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from stook.array import views
from stook.array.array import Array, placed
from stook.core import intake
from stook.core.arguments import as_dtype, as_scalar, as_shape, as_values, check_choice
from stook.core.arrays import ndarrays, resident
from stook.core.arrays.resident import ANY_DEVICE
from stook.core.dispatch import invoke
from stook.core.operation import Shaped, spelled
from stook.core.placement import empty_on
from stook.elementwise.concatenation import assign
from stook.elementwise.operation import MAP
from stook.formula.graph import Formula, Symbol, TypedGraph
from stook.formula.promotion import check_numeric
from stook.runtime.gpu.device import lock
from stook.runtime.gpu.registry import all_devices, in_use, open_device

Sizes = int | Sequence[int]


def asarray(x: Any, dtype: Any = None, *, device: str | None = None) -> Array:
    """Convert `x` to a `stook.Array`, on a device of your choice.

    >>> stook.asarray([1, 2, 3], np.float32, device="cpu")
    stook.Array([1., 2., 3.], dtype=float32, device='cpu')

    Memory is shared with an array that is on that device already. Otherwise the elements are
    copied, in the order that they have in memory. A tensor's gradient does not follow.

    Args:
        x: An array of any library, nested lists, or a number.
        dtype: The dtype to convert to; by default, that of `x`.
        device: One of the names in `stook.devices()`; by default, where `x` is.
    """
    name = "asarray"
    dtype = None if dtype is None else as_dtype(name, dtype)
    if dtype is not None and isinstance(x, list | tuple):
        x = np.array(x, dtype)
    array = intake.as_array(name, x)
    if intake.is_tensor(array):
        array = intake.cuda_tensors().as_resident(name, array.detach(), writable=True)
    if isinstance(array, Array):
        if array.device != "cpu" and dtype is not None and dtype != array.dtype:
            array = array.astype(dtype)
        if array.device != "cpu" or (dtype is None or dtype == array.dtype):
            return array if device is None else array.to(device)
        array, device = np.asarray(array), device or array.device
    ndarrays.view(name, 0, array)  # refuses objects
    values = array.astype(as_dtype(name, array.dtype) if dtype is None else dtype, "K", copy=False)
    place = open_device(name, device or "cpu")
    if place and not (place.driver.properties.has_float64 or dtype or hasattr(x, "dtype")):
        values = resident.narrowed(values)
    result = placed(name, values, place, is_private=values is not array)
    result._storage.follows, result._storage.is_exposed = device is ANY_DEVICE, values is array
    return result


def empty(shape: Sizes, dtype: Any = np.float32, *, device: str = "cpu", order: str = "C") -> Array:
    """A new array whose elements are not initialised.

    >>> stook.empty((2, 3)).shape
    (2, 3)

    Args:
        shape: The size of each axis.
        dtype: The dtype of the elements.
        device: One of the names in `stook.devices()`.
        order: "C" for row-major, or "F" for column-major.
    """
    return _new("empty", shape, dtype, device, order)


def zeros(shape: Sizes, dtype: Any = np.float32, *, device: str = "cpu", order: str = "C") -> Array:
    """An array of zeros, made on its device.

    >>> stook.zeros((1, 2))
    stook.Array([[0., 0.]], dtype=float32, device='cpu')

    Args:
        shape: The size of each axis.
        dtype: The dtype of the elements.
        device: One of the names in `stook.devices()`.
        order: "C" for row-major, or "F" for column-major.
    """
    array = _new("zeros", shape, dtype, device, order)
    assign(array, np.zeros((), array.dtype))
    return array


def full(
    shape: Sizes, fill_value: Any, dtype: Any = None, *, device: str = "cpu", order: str = "C"
) -> Array:
    """An array filled with one value, made on its device.

    >>> stook.full(2, 0.5).tolist()
    [0.5, 0.5]

    Args:
        shape: The size of each axis.
        fill_value: The value of every element.
        dtype: By default that of `fill_value`, where a Python float gives float32.
        device: One of the names in `stook.devices()`.
        order: "C" for row-major, or "F" for column-major.
    """
    dtype = _default_dtype(fill_value) if dtype is None else as_dtype("full", dtype)
    value = as_scalar("full", "fill_value", fill_value, dtype)
    array = _new("full", shape, dtype, device, order)
    assign(array, value)
    return array


def arange(
    start: float,
    stop: float | None = None,
    step: float = 1,
    dtype: Any = None,
    *,
    device: str = "cpu",
) -> Array:
    """The numbers start, start + step, ... that come before `stop`, made on their device.

    >>> stook.arange(3)
    stook.Array([0, 1, 2], dtype=int64, device='cpu')

    Args:
        start: The first number. Given alone it is `stop`, and the range starts at 0.
        stop: The end of the range, which is not included.
        step: The difference between neighbours.
        dtype: By default int64 for integers, and float32 for floats.
        device: One of the names in `stook.devices()`.
    """
    bounds = [
        b.item() if isinstance(b, np.generic) else b
        for b in ((0, start, step) if stop is None else (start, stop, step))
    ]
    if not all(isinstance(bound, int | float) for bound in bounds):
        raise TypeError(f"arange: start, stop and step must be real numbers, not {bounds}")
    if step == 0 or not all(abs(bound) < math.inf for bound in bounds):
        raise ValueError(f"arange: start, stop and step must be finite, and step not 0: {bounds}")
    start, stop, step = bounds
    is_whole = all(isinstance(bound, int) for bound in bounds)
    count = max(
        0, -((start - stop) // step) if is_whole else math.ceil(min((stop - start) / step, 2.0**63))
    )
    dtype = _default_dtype(0 if is_whole else 0.0) if dtype is None else as_dtype("arange", dtype)
    check_numeric("arange", dtype)
    ends = [start, start + (count - 1) * step]
    is_whole &= dtype.kind in "iu" or max(map(abs, ends)) < 2**63
    if is_whole and count:
        as_values("arange", "the range", ends, dtype if dtype.kind in "iu" else np.dtype(np.int64))
        start, step = (bound % 2**64 - 2**64 * (bound % 2**64 >= 2**63) for bound in (start, step))
    array = _new("arange", int(count), dtype, device, "C")
    if count:
        scalars = np.array([start, step], np.int64 if is_whole else np.float64)
        ramp = _ramp("int64" if is_whole else "float", dtype.name)
        invoke(spelled("arange", MAP), (ramp,), (scalars[0, ...], scalars[1, ...], array), array)
    return array


@functools.cache
def _ramp(working: str, dtype: str) -> Formula:
    """start + i * step. A third operand, which it does not read, gives the shape."""
    graph = TypedGraph()
    position = Symbol(graph, graph.add("position", dtype="int64")).converted(working)
    ramp = graph.input(0, working) + position * graph.input(1, working)
    return graph.formula([graph.add("astype", ramp.number, dtype=dtype)])


def _default_dtype(value: Any) -> Any:
    """Every device has float32."""
    narrow = {float: np.float32, complex: np.complex64}.get(type(value))
    return np.dtype(narrow or np.asarray(value).dtype)


def _new(name: str, shape: Sizes, dtype: Any, device: str, order: str) -> Array:
    check_choice(name, "order", order, ("C", "F"))
    shaped = Shaped(as_shape(name, shape), as_dtype(name, dtype))
    axes = views.axes_in(order, len(shaped.shape))
    array: Array = empty_on(name, open_device(name, device), shaped, axes)
    array._storage.follows = device is ANY_DEVICE
    return array


def devices() -> list[str]:
    """The names of the devices that work here. The first of a kind has no number.

    >>> stook.devices()[0]
    'cpu'
    """
    return ["cpu", *(device.name for device in all_devices())]


def synchronize(device: str | None = None) -> None:
    """Wait for queued work to finish, and raise the error of any that has failed.

    >>> stook.synchronize()

    Args:
        device: The device to wait for; by default, all of them.
    """
    chosen = None if device is None else open_device("synchronize", device)
    with lock:
        queues = [queue for queue in in_use() if device is None or queue.home is chosen]
        for queue in queues:
            queue.wait()
        for queue in queues:
            queue.raise_failure()
