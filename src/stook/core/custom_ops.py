"""Operations as PyTorch operators, for the tracers that see only what passes its dispatcher.

`stook::gather_2(a, b, numbers, form)` is gather on two operands. `form` is the call as JSON with
its integers taken out; they travel in `numbers`, where `torch.compile` can keep them symbolic.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from stook.core import tensor_calls, tensors
from stook.core.operation import Operation, Shaped, Tensor, spelled
from stook.core.prepared import Prepared, look_up
from stook.core.tensor_dtypes import to_torch
from stook.runtime import locks

_library = torch.library.Library("stook", "DEF")
# A result's strides follow the operands', and a CUDA graph would keep our working memory.
_TAGS = [
    getattr(torch.Tag, t)
    for t in ("needs_exact_strides", "cudagraph_unsafe")
    if hasattr(torch.Tag, t)
]
_operators: dict[str, Any] = {}
_records: dict[str, Any] = {"builtins.tuple": lambda *items: items}  # those met so far
_lock = locks.new()
_differentiable: list[Callable[..., Tensor]] = []


@dataclass(frozen=True, slots=True)
class Call:
    """Not a tuple, so that PyTorch passes it along without looking inside."""

    name: str
    operation: Operation[Any]
    parameters: Any

    def prepared(self, operands: Sequence[Tensor]) -> Prepared | None:
        """What `run` has left for such operands, if anything."""
        key = [spelled(self.name, self.operation), (self.parameters,)]
        return look_up(key + tensor_calls.layouts_of(operands))  # type: ignore[no-any-return]

    def run(self, operands: Sequence[Tensor]) -> Tensor:
        arguments = spelled(self.name, self.operation), (self.parameters,), operands
        result = tensor_calls.repeat(*arguments)
        return tensor_calls.run(*arguments) if result is None else result

    def batch(self, operands: Sequence[Tensor], axes: Sequence[int | None], size: int) -> Tensor:
        pairs = zip(operands, axes, strict=True)
        leading = [operand if axis is None else operand.movedim(axis, 0) for operand, axis in pairs]
        batched = [axis is not None for axis in axes]
        return self.operation.batch(self.parameters, leading, batched, size)


def differentiate_with(apply: Callable[..., Tensor]) -> None:
    """`apply(call, *operands)` is what the operators do when a graph that holds them is run."""
    _differentiable[:] = [apply]


def dispatch(call: Call, operands: Sequence[Tensor]) -> Tensor:
    operator, arguments = as_operator(call, operands)
    with torch._C._AutoDispatchBelowAutograd():
        return operator(*arguments)


def as_operator(call: Call, operands: Sequence[Tensor]) -> tuple[Any, tuple[Any, ...]]:
    numbers: list[int] = []
    shapes = tuple(tuple(operand.shape) for operand in operands)
    form = json.dumps(_encode((call.name, call.parameters, shapes), numbers))
    name = f"{call.operation.name}_{len(operands)}"
    with _lock:
        if name not in _operators:
            _operators[name] = _define(name, call.operation, len(operands))
    return _operators[name], (*operands, numbers, form)


def _define(name: str, operation: Operation[Any], arity: int) -> Any:
    """One operator for each number of operands: `jacobian` cannot batch a list of tensors."""

    def unpack(arguments: Sequence[Any]) -> tuple[Call, Sequence[Tensor], Any]:
        *operands, numbers, form = arguments
        public_name, parameters, shapes = _decode(_parse(form), iter(numbers))
        return Call(public_name, operation, parameters), operands, shapes

    def run(*arguments: Any) -> Tensor:
        call, operands, shapes = unpack(arguments)
        given = tuple(tuple(operand.shape) for operand in operands)
        if given != shapes:
            raise ValueError(f"{call.name}: this was traced for shapes {shapes}, not {given}")
        return call.run(operands)

    def fake(*arguments: Any) -> Tensor:
        call, operands, _ = unpack(arguments)
        result: Shaped = operation.result(call.parameters, list(map(tensors.shaped, operands)))
        model, dtype = tensors.leading(operands), to_torch(result.dtype)
        order = None
        if not all(operand.is_contiguous() for operand in operands):
            order = operation.order(
                call.parameters, [tensors.view_of(name, 0, t) for t in operands]
            )
        if order is None:
            return model.new_empty(result.shape, dtype=dtype)
        return torch.empty_permuted(result.shape, order, dtype=dtype, device=model.device)

    def differentiate(*arguments: Any) -> Tensor:
        call, operands, shapes = unpack(arguments)
        if all(map(tensors.has_memory, operands)) and not tensors.needs_rules(operands):
            return run(*arguments)
        if tuple(tuple(operand.shape) for operand in operands) != shapes:
            raise ValueError(f"{call.name}: this was traced for shapes {shapes}")
        return _differentiable[0](call, *operands)

    def batch(info: Any, axes: Sequence[int | None], *arguments: Any) -> tuple[Tensor, int]:
        call, operands, _ = unpack(arguments)
        return call.batch(operands, axes[:arity], info.batch_size), 0

    operands = ", ".join(f"Tensor operand{i}" for i in range(arity))
    _library.define(f"{name}({operands}, SymInt[] numbers, str form) -> Tensor", tags=_TAGS)
    _library.impl(name, run, "CPU")
    _library.impl(name, run, "CUDA")
    _library.impl(name, differentiate, "Autograd")
    torch.library.register_fake(f"stook::{name}", fake, lib=_library)
    torch.library.register_vmap(f"stook::{name}", batch, lib=_library)
    return getattr(torch.ops.stook, name).default


_parse = functools.lru_cache(1024)(json.loads)


def _encode(node: Any, numbers: list[int]) -> Any:
    if isinstance(node, tuple):
        name = f"{type(node).__module__}.{type(node).__name__}"
        _records.setdefault(name, type(node))
        return [name, *[_encode(item, numbers) for item in node]]
    if node is None or isinstance(node, bool | str):
        return node
    numbers.append(node)
    return 0


def _decode(node: Any, numbers: Iterator[int]) -> Any:
    if isinstance(node, list):
        return _records[node[0]](*[_decode(item, numbers) for item in node[1:]])
    return next(numbers) if type(node) is int else node
