"""What the core needs to know of a tensor, and conversions. Imported when the first one arrives."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np
import torch
from torch.autograd import forward_ad

from stook.core.arrays import ndarrays, resident, tensor_code
from stook.core.arrays.kind import Launch
from stook.core.arrays.resident import Resident
from stook.core.operation import Array, DType, NDArray, Shape, Shaped, Tensor, View
from stook.ir import Buffer

F = TypeVar("F", bound=Callable[..., Any])

_any_requires_grad = torch._C._any_requires_grad
_is_grad_enabled = torch.is_grad_enabled
_functorch_is_active = torch._C._are_functorch_transforms_active
_dispatch_modes = torch._C._len_torch_dispatch_stack
_jit_is_tracing = torch._C._is_tracing

tensor_code.install()

counts_read: ContextVar[list[int]] = ContextVar("counts_read")  # while torch.compile listens
_met: dict[DType, torch.dtype] = {}


@functools.cache
def to_numpy(dtype: torch.dtype | DType) -> DType:
    """Planners know only NumPy's dtypes."""
    if isinstance(dtype, np.dtype):
        return dtype
    found = _translate(str(dtype).removeprefix("torch."), dtype.itemsize)
    _met[found] = dtype
    return found


@functools.cache
def to_torch(dtype: DType) -> torch.dtype:
    found = _met.get(dtype) or getattr(torch, dtype.name, None)
    if not (isinstance(found, torch.dtype) and dtype.isnative):
        raise TypeError(f"PyTorch has no dtype like {dtype}")
    return found


def _translate(name: str, itemsize: int) -> DType:
    if name == "bool" or hasattr(np, name):
        return np.dtype(name)
    import ml_dtypes

    if hasattr(ml_dtypes, name) and np.dtype(getattr(ml_dtypes, name)).itemsize == itemsize:
        return np.dtype(name)
    return np.dtype([(name, f"V{itemsize}")])  # opaque: it can be moved, and nothing more


def is_watched() -> bool:
    """Whether a transformation or tracer must see each call. Its tensors can look plain."""
    return (
        _functorch_is_active()
        or forward_ad._current_level >= 0
        or _dispatch_modes() > 0
        or _jit_is_tracing()
    )


def profiled(name: str, operands: Sequence[Array]) -> AbstractContextManager[None]:
    """An event in `torch.profiler`, like an operator's."""
    if not torch.autograd.profiler._is_profiler_enabled:
        return nullcontext()
    inputs = [operand for operand in operands if isinstance(operand, torch.Tensor)]
    return torch._C._profiler._RecordFunctionFast(f"stook::{name}", inputs)


def hide_from_compiler(function: F) -> F:
    """For callbacks, in which `torch.compile` would trace our planners after a graph break."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def wants_gradient(arrays: Sequence[Array]) -> bool:
    return _is_grad_enabled() and _any_requires_grad(*arrays)


def needs_rules(arrays: Sequence[Array]) -> bool:
    tensors = [array for array in arrays if isinstance(array, torch.Tensor)]
    return bool(tensors) and (
        wants_gradient(tensors) or is_watched() or not all(map(has_memory, tensors))
    )


def is_dispatched(tensors: Sequence[Tensor]) -> bool:
    """Whether a call must pass through PyTorch's dispatcher, to be traced or answered there."""
    return bool(_dispatch_modes()) or not all(map(has_memory, tensors))


def has_memory(tensor: Tensor) -> bool:
    """False for tensors that only PyTorch's dispatcher can read: fake, meta and batched ones."""
    wraps = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return not (wraps or tensor.is_meta) and torch._C._has_storage(tensor)


def numpy_dtype(name: str, tensor: Tensor) -> DType:
    check_supported(name, tensor)
    return to_numpy(tensor.dtype)


def as_ndarray(name: str, tensor: Tensor, writable: bool = False) -> NDArray:
    """A view of the tensor's memory. `.numpy()` would stop its storage from ever growing."""
    check_supported(name, tensor)
    if not has_memory(tensor) or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        raise TypeError(f"{name}: a transformed or traced tensor cannot index a NumPy array")
    with torch._C._DisableFuncTorch():
        tensor = plain(name, tensor)
    view = view_of(name, 0, tensor)
    return ndarrays.at_address(tensor, tensor.data_ptr(), view, read_only=not writable)


def as_tensor(name: str, array: Array) -> Tensor:
    """A tensor with the value of `array`, for PyTorch to keep or trace."""
    if isinstance(array, torch.Tensor):
        return array
    if isinstance(array, Resident):
        if array.device.startswith("opencl"):
            raise ValueError(f"{name}: a tensor cannot meet an array on {array.device}; move one")
        array = resident.on_host(array) if array.device == "cpu" else array
        if isinstance(array, Resident):
            return torch.from_dlpack(array.copy())  # type: ignore[attr-defined]
    native_order = np.array(array, array.dtype.newbyteorder("="), order="C")
    try:
        dtype = to_torch(native_order.dtype)
    except TypeError as error:
        raise TypeError(f"{name}: {error}") from None
    if not native_order.size:  # `torch.export.save` fails on an empty tensor from NumPy
        return torch.empty(native_order.shape, dtype=dtype, device="cpu")
    if native_order.dtype.type.__module__ == "numpy":
        return torch.from_numpy(native_order)
    return torch.from_numpy(native_order.view(f"i{dtype.itemsize}")).view(dtype)


def is_symbolic(value: Any) -> bool:
    """Whether a number or a nested list holds something that a trace knows only as a symbol."""
    if isinstance(value, list | tuple):
        return any(map(is_symbolic, value))
    if isinstance(value, torch.Tensor):
        return not has_memory(value)
    return isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)


def from_symbols(value: Any, dtype: DType | None = None) -> Tensor:
    wanted = None if dtype is None else to_torch(dtype)
    if isinstance(value, list | tuple):
        return torch.stack([from_symbols(item, dtype) for item in value])
    if isinstance(value, torch.Tensor):
        return value.to(wanted)
    return torch.full((), value, dtype=wanted, device="cpu")


def symbol_as_tensor(value: Any) -> Tensor:
    """With all the bits that the Python number would have."""
    return from_symbols(value, np.dtype(np.float64) if isinstance(value, torch.SymFloat) else None)


def arange(count: int, device: Any) -> Tensor:
    return torch.arange(count, device=device)


def true(device: Any) -> Tensor:
    return torch.ones((), dtype=torch.bool, device=device)


def leading(tensors: Sequence[Tensor]) -> Tensor:
    """The operand whose device is the call's: numbers and indices may have stayed on the host."""
    return next((tensor for tensor in tensors if not tensor.is_cpu), tensors[0])


def read_count(count: Tensor, bound: int | None) -> int:
    if bound is not None and _is_vmapped(count):
        return bound
    value = read_int(count)
    torch._check(value >= 0)
    return value


def read_int(tensor: Tensor) -> int:
    value: int = tensor.item()
    counts_read.get([]).append(value)
    return value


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


def check_supported(name: str, tensor: Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise TypeError(f"{name}: sparse, nested and quantized tensors are not supported")
    if not (tensor.is_cpu or tensor.is_meta or is_on_gpu(tensor)):
        raise TypeError(
            f"{name}: a tensor is on {tensor.device}; only the CPU and CUDA are supported"
        )


def is_on_gpu(tensor: Tensor) -> bool:
    return bool(tensor.is_cuda) and not torch.version.hip  # ROCm's tensors say "cuda" too


def plain(name: str, tensor: Tensor) -> Tensor:
    """Of no subclass, with its value in its memory and not in a flag."""
    if tensor._is_zerotensor():
        return torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        tensor = torch.Tensor._make_subclass(torch.Tensor, tensor)
    if tensor.numel():
        axes = zip(tensor.shape, tensor.stride(), strict=True)
        end = tensor.storage_offset() + sum([(size - 1) * stride for size, stride in axes]) + 1
        if end * tensor.itemsize > tensor.untyped_storage().nbytes():
            raise ValueError(f"{name}: a tensor's storage has been freed or shrunk")
    return tensor.resolve_conj().resolve_neg() if is_lazy(tensor) else tensor


def is_lazy(tensor: Tensor) -> bool:
    return bool(tensor.is_neg() or tensor.is_conj())


def view_of(name: str, slot: int, array: Array) -> View:
    if type(array) is np.ndarray:
        return ndarrays.view(name, slot, array)
    check_supported(name, array)
    return View(Buffer(slot), *layout(array))


def layout(tensor: Tensor) -> tuple[Shape, Shape, DType]:
    size = tensor.itemsize
    strides = tuple([stride * size for stride in tensor.stride()])
    return tuple(tensor.shape), strides, to_numpy(tensor.dtype)


def shaped(array: Array) -> Shaped:
    return Shaped(tuple(array.shape), to_numpy(array.dtype))


def check_out(name: str, out: Array) -> None:
    if not isinstance(out, torch.Tensor):
        raise TypeError(f"{name}: out must be a tensor here, not {type(out).__name__}")


def counting_writes(launch: Launch) -> Launch:
    """Or an `out` that autograd has saved would give wrong gradients."""

    def counted(operands: tuple[Array, ...], outs: tuple[Tensor, ...]) -> int:
        failed = launch(operands, outs)
        torch.autograd.graph.increment_version(() if failed else outs)
        return failed

    return counted
