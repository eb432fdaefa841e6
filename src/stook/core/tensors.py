"""PyTorch tensors as operands and results. Imported when the first tensor arrives."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from stook.core import intake, ndarrays, tensor_memory
from stook.core.operation import Array, DType, NDArray, Shaped, Spelling, Tensor, View
from stook.core.prepared import Prepared, cache, check_out, look_up, prepare, recorders, remember
from stook.core.tensor_dtypes import to_numpy, to_torch
from stook.core.writing import write_to
from stook.ir import Buffer
from stook.runtime.cpu.native import native

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_COMPLEX = {torch.complex32, torch.complex64, torch.complex128}
# A new call, an unhashable option, a tensor with no strides or no memory.
_NOT_REPEATABLE = (KeyError, TypeError, RuntimeError)
_functorch_is_active = torch._C._are_functorch_transforms_active
_dispatch_modes = torch._C._len_torch_dispatch_stack
_jit_is_tracing = torch._C._is_tracing

counts_read: ContextVar[list[int]] = ContextVar("counts_read")  # while torch.compile listens


def is_watched() -> bool:
    """Whether a transformation or tracer must see each call. Its tensors can look plain."""
    return bool(
        _functorch_is_active()
        or forward_ad._current_level >= 0
        or _dispatch_modes()
        or _jit_is_tracing()
    )


def needs_rules(arrays: Sequence[Array]) -> bool:
    tensors = [array for array in arrays if isinstance(array, torch.Tensor)]
    wants_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return bool(tensors) and (wants_gradient or is_watched() or not all(map(has_memory, tensors)))


def is_dispatched(tensors: Sequence[Tensor]) -> bool:
    """Whether a call must pass through PyTorch's dispatcher, to be traced or answered there."""
    return bool(_dispatch_modes()) or not all(map(has_memory, tensors))


def has_memory(tensor: Tensor) -> bool:
    """False for tensors that only PyTorch's dispatcher can read: fake, meta and batched ones."""
    wraps = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return not (wraps or tensor.is_meta) and torch._C._has_storage(tensor)


def shortcut(spelling: Spelling, options: tuple[Any, ...], x: Tensor, y: Any) -> Tensor | None:
    """`_repeat` without its loop, for an `x` of a plain type and integers `y`."""
    if type(y) is not torch.Tensor or not (x.is_cpu and y.is_cpu) or is_watched():
        return None
    if x.is_neg() or y.is_neg() or x.is_conj() or (x.requires_grad and torch.is_grad_enabled()):
        return None
    try:
        call = cache[spelling, options, x.shape, x.stride(), x.dtype, y.shape, y.stride(), y.dtype]
        x_address, y_address = x.data_ptr(), y.data_ptr()
    except _NOT_REPEATABLE:
        return None
    result = call.allocate()
    done = x_address and y_address and not call.run(x_address, y_address, result.data_ptr())
    return result if done else None


def _repeat(spelling: Spelling, options: tuple[Any, ...], operands: Sequence[Any]) -> Tensor | None:
    """Repeat a call on ordinary tensors. None if it is new, unusual or mistaken."""
    if recorders or is_watched():
        return None
    key, addresses = [spelling, options], []
    try:
        for tensor in operands:
            if type(tensor) is np.ndarray:
                key += tensor.shape, tensor.strides, tensor.dtype
                addresses.append(tensor)
                continue
            if type(tensor) not in PLAIN_TYPES or not tensor.is_cpu or tensor.is_neg():
                return None
            dtype, address = tensor.dtype, tensor.data_ptr()
            if not address or (dtype in _COMPLEX and tensor.is_conj()):
                return None
            if tensor.requires_grad and torch.is_grad_enabled():
                return None
            key += tensor.shape, tensor.stride(), dtype
            addresses.append(address)
        call = cache[tuple(key)]
    except _NOT_REPEATABLE:
        return None
    result = call.allocate()
    return None if call.run(*addresses, result.data_ptr()) else result


def invoke(
    spelling: Spelling, options: tuple[Any, ...], operands: tuple[Any, ...], out: Any = None
) -> Tensor:
    """As `dispatch.invoke`, for a tensor result."""
    if out is None and (result := _repeat(spelling, options, operands)) is not None:
        return result
    name = spelling.name
    arrays = intake.as_operands(spelling, operands)
    if out is not None and not isinstance(out, torch.Tensor):
        raise TypeError(f"{name}: out must be a tensor here, not {type(out).__name__}")
    for array in (*arrays, out):
        if isinstance(array, torch.Tensor):
            _check_supported(name, array)
    if needs_rules((*arrays, out)):
        from stook.core.bridge import apply_rules

        return apply_rules(spelling, options, arrays, out)
    return run(spelling, options, arrays, out)


def run(
    spelling: Spelling, options: tuple[Any, ...], operands: Sequence[Array], out: Any = None
) -> Tensor:
    """Compute on memory alone, unseen by autograd. Operands may also be ndarrays."""
    name = spelling.name
    arrays = [array if type(array) is np.ndarray else _resolved(array) for array in operands]
    if out is not None:
        if out.is_neg() or out.is_conj():
            return _copy_to(name, out, run(spelling, options, operands))
        arrays.append(out)
    key = [spelling, options]
    for array in arrays:
        strides = array.strides if isinstance(array, np.ndarray) else array.stride()
        key += array.shape, strides, array.dtype
    addresses = [_address(name, array) for array in arrays]

    def views() -> list[View]:
        return [_view(name, slot, array) for slot, array in enumerate(arrays)]

    def as_ndarrays() -> list[NDArray]:
        return [a if type(a) is np.ndarray else as_ndarray(name, a.detach()) for a in operands]

    if out is not None:
        if not write_to(spelling, options, [*key, "out"], addresses, views, as_ndarrays):
            return _copy_to(name, out, run(spelling, options, operands))
        torch.autograd.graph.increment_version(out)  # or a saved `out` gives wrong gradients
        return out
    call: Prepared | None = look_up(key)
    if call is None:
        call = prepare(spelling, options, views(), tensor_memory.allocator)
        remember(tuple(key), call)
    result = call.allocate()
    if call.run(*addresses, result.data_ptr()):
        raise spelling.operation.failure(name, call.parameters, as_ndarrays())
    return result


def numpy_dtype(name: str, tensor: Tensor) -> DType:
    _check_supported(name, tensor)
    return to_numpy(tensor.dtype)


def as_ndarray(name: str, tensor: Tensor) -> NDArray:
    """A view of the tensor's memory. `.numpy()` would stop its storage from ever growing."""
    _check_supported(name, tensor)
    if not has_memory(tensor):
        raise TypeError(f"{name}: a transformed or traced tensor cannot index a NumPy array")
    tensor = _resolved(tensor)
    view = _view(name, 0, tensor)
    if view.size == 0:
        return np.empty(view.shape, view.dtype)
    return np.asarray(_Memory(tensor, _address(name, tensor), view)).view(view.dtype)


def as_tensor(name: str, array: Array) -> Tensor:
    """A tensor with the value of `array`, for PyTorch to keep or trace."""
    if isinstance(array, torch.Tensor):
        return array
    native_order = np.array(array, array.dtype.newbyteorder("="), order="C")
    try:
        dtype = to_torch(native_order.dtype)
    except TypeError as error:
        raise TypeError(f"{name}: {error}") from None
    if native_order.dtype.type.__module__ == "numpy":
        return torch.from_numpy(native_order)
    return torch.from_numpy(native_order.view(f"i{dtype.itemsize}")).view(dtype)


def arange(count: int) -> Tensor:
    return torch.arange(count, device="cpu")


def read_count(count: Tensor, bound: int | None) -> int:
    if bound is not None and _is_vmapped(count):
        return bound
    value = count.item()
    torch._check(value >= 0)
    counts_read.get([]).append(value)
    return value  # type: ignore[no-any-return]


def expect(condition: Any) -> bool:
    from torch.fx.experimental.symbolic_shapes import guard_or_true

    if guard_or_true(condition):
        torch._check(condition)
        return True
    return False


def _is_vmapped(tensor: Tensor) -> bool:
    functorch = torch._C._functorch
    while functorch.is_functorch_wrapped_tensor(tensor) and not functorch.is_batchedtensor(tensor):
        tensor = functorch.get_unwrapped(tensor)
    return bool(functorch.is_batchedtensor(tensor))


def as_number(name: str, what: str, tensor: Tensor) -> Any:
    if tensor.ndim != 0 or tensor.requires_grad:
        raise TypeError(f"{name}: {what} must be one number, with no gradient")
    return tensor.item()


class _Memory:
    def __init__(self, owner: Tensor, address: int, view: View) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "data": (address, True),
            "shape": view.shape,
            "strides": view.strides,
            "typestr": f"|V{view.dtype.itemsize}",
        }


def _check_supported(name: str, tensor: Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise TypeError(f"{name}: sparse, nested and quantized tensors are not supported")
    if not (tensor.is_cpu or tensor.is_meta):
        raise TypeError(f"{name}: a tensor is on {tensor.device}; only the CPU is supported")


def _resolved(tensor: Tensor) -> Tensor:
    """The tensor with its value in its memory, not in a flag."""
    if tensor._is_zerotensor():
        return torch.zeros((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)
    return tensor.resolve_conj().resolve_neg()


def _address(name: str, array: Array) -> int:
    if type(array) is np.ndarray:
        return native().address(array)
    if array.numel():
        last = sum(
            (size - 1) * stride for size, stride in zip(array.shape, array.stride(), strict=True)
        )
        if (array.storage_offset() + last + 1) * array.itemsize > array.untyped_storage().nbytes():
            raise ValueError(f"{name}: a tensor's storage has been freed or shrunk")
    return int(array.data_ptr())


def _view(name: str, slot: int, array: Array) -> View:
    if type(array) is np.ndarray:
        return ndarrays.view(name, slot, array)
    strides = tuple([stride * array.itemsize for stride in array.stride()])
    return View(Buffer(slot), tuple(array.shape), strides, to_numpy(array.dtype))


def _copy_to(name: str, out: Tensor, result: Tensor) -> Tensor:
    check_out(name, shaped(out), shaped(result))
    return out.copy_(result)


def shaped(tensor: Tensor) -> Shaped:
    return Shaped(tuple(tensor.shape), to_numpy(tensor.dtype))
