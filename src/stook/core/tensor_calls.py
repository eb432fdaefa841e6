"""One call with a tensor result: repeated quickly, run with care, or handed to the bridge."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from stook.core import intake, tensor_memory
from stook.core.operation import Array, Spelling, Tensor, View
from stook.core.prepared import (
    Prepared,
    cache,
    check_out,
    is_planning,
    look_up,
    prepare,
    recorders,
    remember,
)
from stook.core.tensors import (
    address_of,
    as_ndarray,
    check_supported,
    is_watched,
    needs_rules,
    resolved,
    shaped,
    view_of,
)
from stook.core.writing import as_outs, with_copy, write_to

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_COMPLEX = {torch.complex32, torch.complex64, torch.complex128}
# A new call, an unhashable option, a tensor with no strides or no memory.
_NOT_REPEATABLE = (KeyError, TypeError, RuntimeError)
# A tensor whose storage has been freed gives its offset as its address.
_MAX_ITEMSIZE = 16
TAPED = "taped"  # ends the key of a call that autograd records


def shortcut(spelling: Spelling, options: tuple[Any, ...], x: Tensor, y: Any) -> Tensor | None:
    """`repeat` without its loop, for an `x` of a plain type and integers `y`."""
    if type(y) is not torch.Tensor or not (x.is_cpu and y.is_cpu) or is_watched():
        return None
    if x.is_neg() or y.is_neg() or x.is_conj() or (x.requires_grad and torch.is_grad_enabled()):
        return None
    try:
        call = cache[spelling, options, x.shape, x.stride(), x.dtype, y.shape, y.stride(), y.dtype]
        x_address, y_address = x.data_ptr(), y.data_ptr()
    except _NOT_REPEATABLE:
        return None
    if x_address <= _MAX_ITEMSIZE * x.storage_offset() or y_address <= 8 * y.storage_offset():
        return None
    result = call.allocate()
    return None if call.run(x_address, y_address, result.data_ptr()) else result


def repeat(spelling: Spelling, options: tuple[Any, ...], operands: Sequence[Any]) -> Tensor | None:
    """Repeat a call on ordinary tensors. None if it is new, unusual or mistaken."""
    if recorders or is_watched():
        return None
    key, addresses, is_taped = [spelling, options], [], False
    try:
        for tensor in operands:
            if type(tensor) is np.ndarray:
                key += tensor.shape, tensor.strides, tensor.dtype
                addresses.append(tensor)
                continue
            if type(tensor) not in PLAIN_TYPES or tensor.is_neg():
                return None
            dtype, address = tensor.dtype, tensor.data_ptr()
            if address <= _MAX_ITEMSIZE * tensor.storage_offset() or (
                dtype in _COMPLEX and tensor.is_conj()
            ):
                return None
            is_taped |= tensor.requires_grad
            key += tensor.shape, tensor.stride(), dtype
            if not tensor.is_cpu:
                key.append(_place_of(tensor))
            addresses.append(address)
        is_taped = is_taped and torch.is_grad_enabled()
        call = cache[(*key, TAPED) if is_taped else tuple(key)]
    except _NOT_REPEATABLE:
        return None
    if is_taped:
        return call(addresses, operands)
    result = call.allocate()
    return None if call.run(*addresses, result.data_ptr()) else result


def invoke(
    spelling: Spelling, options: tuple[Any, ...], operands: tuple[Any, ...], out: Any = None
) -> Tensor:
    """As `dispatch.invoke`, for a tensor result."""
    if out is None and (result := repeat(spelling, options, operands)) is not None:
        return result
    name = spelling.name
    arrays = intake.as_operands(spelling, operands)
    outs = () if out is None else as_outs(out)
    for target in outs:
        if not isinstance(target, torch.Tensor):
            raise TypeError(f"{name}: out must be a tensor here, not {type(target).__name__}")
    for array in (*arrays, *outs):
        if isinstance(array, torch.Tensor):
            check_supported(name, array)
    if needs_rules((*arrays, *outs)):
        from stook.core.bridge import apply_rules

        return apply_rules(spelling, options, arrays, out)
    return run(spelling, options, arrays, out)


def run(
    spelling: Spelling, options: tuple[Any, ...], operands: Sequence[Array], out: Any = None
) -> Tensor:
    """Compute on memory alone, unseen by autograd. Operands may also be other kinds of arrays."""
    name, outs = spelling.name, () if out is None else as_outs(out)
    if any(target.is_neg() or target.is_conj() for target in outs):
        if len(outs) > 1:
            raise ValueError(f"{name}: out has a lazy negation or conjugation; resolve it first")
        copy_to(name, outs[0], run(spelling, options, operands))
        return out
    if any(map(intake.is_on_device, (*operands, *outs))):
        result = intake.cuda_tensors().run(spelling, options, operands, outs)
        return out if outs else result
    arrays: list[Array] = [
        resolved(array) if isinstance(array, torch.Tensor) else intake.as_host(name, array)
        for array in operands
    ]
    arrays += outs
    key = [spelling, options, *layouts_of(arrays)]
    addresses = [address_of(name, array) for array in arrays]

    def views() -> list[View]:
        return [view_of(name, slot, array) for slot, array in enumerate(arrays)]

    def launch(call: Prepared, *result: int) -> None:
        if call.run(*addresses, *result):
            given = arrays[: len(operands)]
            hosts = [a if type(a) is np.ndarray else as_ndarray(name, a.detach()) for a in given]
            raise spelling.operation.failure(name, call.parameters, hosts)

    if outs:
        slot = write_to(spelling, options, [*key, len(outs)], addresses, views, launch, len(outs))
        if slot is None:
            # Or a saved `out` gives wrong gradients.
            torch.autograd.graph.increment_version(() if is_planning() else outs)
        elif math.prod(arrays[slot].shape) <= outs[0].numel() or len(outs) > 1:
            run(spelling, options, with_copy(operands, slot, intake.copy(arrays[slot])), out)
        else:
            copy_to(name, outs[0], run(spelling, options, operands))
        return out
    call: Prepared | None = look_up(key)
    if call is None:
        call = prepare(spelling, options, views(), tensor_memory.allocator)
        remember(tuple(key), call)
    result = call.allocate()
    launch(call, result.data_ptr())
    return result


def layouts_of(arrays: Sequence[Array]) -> list[Any]:
    layouts: list[Any] = []
    for array in arrays:
        strides = array.strides if isinstance(array, np.ndarray) else array.stride()
        layouts += array.shape, strides, array.dtype
        if not (isinstance(array, np.ndarray) or array.is_cpu):
            layouts.append(_place_of(array))
    return layouts


def _place_of(tensor: Tensor) -> Any:
    return intake.cuda_tensors().place_of(tensor) if tensor.is_cuda else tensor.device


def copy_to(name: str, out: Tensor, result: Tensor) -> Tensor:
    check_out(name, shaped(out), shaped(result))
    return out if is_planning() else out.copy_(result)
