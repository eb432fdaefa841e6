"""One call, from the caller's arguments to the caller's kind of result."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from numpy import copyto, ndarray

from stook.core import intake, ndarrays
from stook.core.operation import Array, NDArray, Spelling, View
from stook.core.prepared import Prepared, look_up, prepare, remember
from stook.core.writing import with_copy, write_to
from stook.runtime.cpu.native import native


def invoke(
    spelling: Spelling, options: tuple[Any, ...], operands: tuple[Any, ...], out: Any = None
) -> Array:
    """Run `spelling`. Plans are cached by `options` and by the operands' layouts."""
    key = [spelling, options]
    for array in operands:
        if type(array) is not ndarray:
            return _invoke_other(spelling, options, operands, out)
        key += array.shape, array.strides, array.dtype
    if out is not None:
        return _invoke_with_out(spelling, options, operands, out, key)
    call: Prepared | None = look_up(key)
    if call is None:
        call = prepare(spelling, options, _views(spelling, operands), ndarrays.allocator)
        remember(tuple(key), call)
    result = call.allocate()
    if call.run(*operands, result):
        raise spelling.operation.failure(spelling.name, call.parameters, operands)
    return result


def _invoke_other(
    spelling: Spelling, options: tuple[Any, ...], operands: tuple[Any, ...], out: Any
) -> Array:
    if intake.is_tensor(operands[0]):
        return intake.tensor_calls().invoke(spelling, options, operands, out)
    name, data = spelling.name, spelling.operation.data_operands
    arrays = intake.as_operands(spelling, operands)
    if any(map(intake.is_tensor, arrays[:data])):
        return intake.tensor_calls().invoke(spelling, options, tuple(arrays), out)
    arrays = [
        intake.tensor_support().as_ndarray(name, array) if intake.is_tensor(array) else array
        for array in arrays
    ]
    result = invoke(spelling, options, tuple(arrays), out)
    # The first array decides. A 0-d ndarray before it is only the value that a result starts from.
    is_start = data > 1 and type(operands[0]) is ndarray and operands[0].ndim == 0
    convert = intake.way_back(operands[is_start])
    return result if convert is None or out is not None else convert(result)


def _invoke_with_out(
    spelling: Spelling,
    options: tuple[Any, ...],
    operands: tuple[NDArray, ...],
    out: Any,
    key: list[Any],
) -> Array:
    name = spelling.name
    if not isinstance(out, ndarray):
        raise TypeError(f"{name}: out must be a NumPy array here, not {type(out).__name__}")
    target = intake.as_array(name, out)
    if not target.flags.writeable:
        raise ValueError(f"{name}: out is read-only")
    arrays = (*operands, target)
    key += "out", target.shape, target.strides, target.dtype
    addresses = list(map(native().address, arrays))
    views = functools.partial(_views, spelling, arrays)
    slot = write_to(spelling, options, key, addresses, views, lambda: operands)
    if slot is None:
        return out
    if operands[slot].size <= target.size:
        return invoke(spelling, options, with_copy(operands, slot, operands[slot].copy()), out)
    copyto(target, invoke(spelling, options, operands))
    return out


def _views(spelling: Spelling, arrays: Sequence[NDArray]) -> list[View]:
    return [ndarrays.view(spelling.name, slot, array) for slot, array in enumerate(arrays)]
