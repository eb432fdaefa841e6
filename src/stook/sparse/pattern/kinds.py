"""The few things that are done alike to ndarrays, tensors and device arrays."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from stook.core import intake
from stook.core.arrays import ndarrays, resident
from stook.core.arrays.resident import Resident
from stook.core.operation import Array, DType, NDArray, Shape, Shaped, Tensor
from stook.core.placement import empty_like
from stook.elementwise.api import spelling_of
from stook.elementwise.concatenation import assign, concatenate
from stook.elementwise.operation import apply
from stook.formula.promotion import check_numeric, common_dtype, rules_for
from stook.indexing.api import take

INT64 = np.dtype(np.int64)
NUMBERS = (int, float, complex, np.generic)
_MAX_SLACK = 1.125  # a result keeps the room that it was made in, unless it is this much larger
_MIRRORED = {"greater": "less", "greater_equal": "less_equal"}


def as_data(name: str, value: Any) -> Array:
    """An ndarray in the machine's byte order, a dense tensor or a `stook.Array`."""
    array = intake.as_array(name, value)
    if type(array) is np.ndarray:
        dtype = ndarrays.view(name, 0, array).dtype
        return array if dtype.isnative else array.astype(dtype.newbyteorder("="))
    intake.dtype_of(name, array)  # refuses sparse tensors
    return array


def as_operand(name: str, values: Array, operand: Any) -> Array:
    """A dense operand. Only a tensor changes the kind of array that results are."""
    array = as_data(name, operand)
    if not hasattr(operand, "dtype") and intake.is_on_device(values):
        return intake.like(name, values, array)  # a list is on no device of its own
    if isinstance(array, Resident) and not intake.is_on_device(array):
        return intake.as_host(name, array)
    return array


def plain(name: str, array: Array) -> Array:
    """The same memory as an ndarray or a device array, unseen by PyTorch."""
    if type(array) is np.ndarray:
        return array
    if not intake.is_tensor(array):
        return array if intake.is_on_device(array) else intake.as_host(name, array)
    torch = sys.modules["torch"]
    while torch._C._functorch.is_functorch_wrapped_tensor(array):
        if torch._C._functorch.is_batchedtensor(array):
            raise ValueError(
                f"{name}: vmap cannot map over data that decides a pattern; "
                "map over the values of one pattern, with `with_values`"
            )
        array = torch._C._functorch.get_unwrapped(array)
    with torch._C._DisableFuncTorch():
        return intake.as_placed(name, array.detach())


def on_host(name: str, array: Array) -> NDArray:
    """Downloaded, if need be."""
    return np.asarray(plain(name, array))


def host_integers(name: str, what: str, given: Any) -> NDArray:
    need_cpu(name, array := intake.as_indices(name, given))
    if (array := on_host(name, array)).dtype.kind not in "iu":
        raise TypeError(f"{name}: {what} must be integers, not {array.dtype}")
    return array


def as_kind_of(model: Array, array: Array) -> Array:
    """A new array from `plain` ones, as the kind that `model` is. Its memory is shared."""
    if type(model) is np.ndarray:
        return array
    if intake.is_tensor(model):
        return shared_tensor(array)
    is_on_cpu = isinstance(model, Resident) and type(array) is np.ndarray
    return resident.on_cpu(array) if is_on_cpu else array


def shared_tensor(array: Array) -> Tensor:
    """An ordinary tensor, whatever mode or transformation is active."""
    torch = sys.modules["torch"]
    if intake.is_tensor(array):
        return array
    with (
        torch._C._DisableFuncTorch(),
        torch._C._DisableTorchDispatch(),
        torch.inference_mode(False),
    ):
        if isinstance(array, Resident):
            return torch.from_dlpack(array)
        if array.dtype.type.__module__ == "numpy":
            return torch.from_numpy(array)
        dtype = intake.tensor_support().to_torch(array.dtype)
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)


def need_cpu(name: str, *arrays: Array) -> None:
    for array in arrays:
        if type(array) is not np.ndarray and intake.is_on_device(array):
            raise ValueError(
                f'{name}: this runs only on the CPU, so an array on {array.device} needs .to("cpu")'
            )


def dtype_of(array: Array) -> DType:
    return array.dtype if type(array) is np.ndarray else intake.dtype_of("sparse", array)


@functools.cache
def name_of(dtype: DType) -> str:
    """NumPy takes microseconds to work it out."""
    return dtype.name


def promoted(name: str, *arrays: Array) -> DType:
    return _promoted(name, rules_for(*arrays), *map(dtype_of, arrays))


@functools.lru_cache(256)
def _promoted(name: str, rules: str, *dtypes: DType) -> DType:
    for dtype in dtypes:
        check_numeric(name, dtype)
    return common_dtype(dtypes, rules)


def converted(array: Array, dtype: DType) -> Array:
    return array if dtype_of(array) == dtype else intake.astype(array, dtype)


def trimmed(array: Array, count: int) -> Array:
    """The start of a new array that was made with room to spare."""
    return array[:count].copy() if array.shape[0] > count * _MAX_SLACK else array[:count]


def expanded(lengths: NDArray) -> tuple[NDArray, NDArray]:
    """For runs of these lengths, end to end: each item's run, and its place in that."""
    runs = np.repeat(np.arange(len(lengths)), lengths)
    return runs, np.arange(len(runs)) - (np.cumsum(lengths) - lengths)[runs]


def are_words(values: Array) -> bool:
    """Whether a kernel that moves entries can copy them along with the indices."""
    return (
        type(values) is np.ndarray
        and values.itemsize in (1, 2, 4, 8)
        and values.strides == (values.itemsize,)
    )


def carried(*values: Array) -> tuple[Array, ...]:
    """The last operands of such a kernel. Without them, it gives the entries' old positions."""
    return values if all(map(are_words, values)) else ()


def delivered(values: Array, moved: Array) -> Array:
    """The new values, from what the kernel made of `carried(values)`. Past the last are zeros."""
    return moved if are_words(values) else take(values, moved, 0, mode="fill")


def compute(op: str, *operands: Any) -> Array:
    if op in _MIRRORED:
        op, operands = _MIRRORED[op], operands[::-1]
    return apply(spelling_of(op, len(operands)), operands)


def swapped(array: Array, one: int, other: int) -> Array:
    """A view with two axes exchanged."""
    if not isinstance(array, Resident):
        return array.swapaxes(one, other)
    order = list(range(array.ndim))
    order[one], order[other] = order[other], order[one]
    return array.transpose(order)  # type: ignore[attr-defined]


def zeros(name: str, model: Array, shape: Shape) -> Array:
    """Of the kind and dtype of `model`. A tensor's are one zero, repeated."""
    if type(model) is np.ndarray:
        return np.zeros(shape, model.dtype)
    if intake.is_tensor(model):
        return model.new_zeros(()).expand(shape)
    array = empty_like(name, model, Shaped(shape, model.dtype))
    return assign(array, np.zeros((), model.dtype))


def joined(name: str, parts: Sequence[Array]) -> Array:
    """Along the first axis. Thousands of small parts need no plans this way."""
    if any(map(intake.is_tensor, parts)):
        tensors = [intake.tensor_support().as_tensor(name, part) for part in parts]
        return sys.modules["torch"].cat(tensors)
    if all(type(part) is np.ndarray and part.dtype == parts[0].dtype for part in parts):
        return np.concatenate(parts)
    return concatenate(parts)
