"""Operations as PyTorch operators, for the tracers that see only what passes its dispatcher.

`stook::gather_2(a, b, numbers, form)` is gather on two operands. The last two are the rest of
the call (see `forms`). A third part of the name counts the results, if there are several.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from stook.core import placement
from stook.core.arrays import tensors
from stook.core.arrays.cpu_tensors import TENSORS
from stook.core.arrays.tensor_dtypes import to_torch
from stook.core.autograd import forms
from stook.core.call import run
from stook.core.operation import Array, Operation, Shaped, Tensor, spelled
from stook.runtime import locks
from stook.runtime.cpu.native import native

_library = torch.library.Library("stook", "DEF")
# A result's strides follow the operands', and a CUDA graph would keep our working memory.
_TAGS = [torch.Tag.needs_exact_strides, torch.Tag.cudagraph_unsafe]
_names: set[str] = set()
_lock = locks.new()
_differentiable: list[Callable[..., Tensor]] = []


@dataclass(frozen=True, slots=True)
class Call:
    """Not a tuple, so that PyTorch passes it along without looking inside."""

    name: str
    operation: Operation[Any]
    parameters: Any

    def run(self, operands: tuple[Array, ...]) -> Any:
        spelling, options = spelled(self.name, self.operation), (self.parameters,)
        if (key := native().describe(spelling, options, operands)) is None:
            return placement.compute(spelling, options, operands, ())
        return run(TENSORS, key, spelling, options, operands)

    def results(self, operands: Sequence[Tensor]) -> Sequence[Shaped]:
        return self.operation.results(self.parameters, list(map(tensors.shaped, operands)))

    def batch(self, operands: Sequence[Tensor], axes: Sequence[int | None], size: int) -> Any:
        """The batched results, and where their batch axes are."""
        pairs = zip(operands, axes, strict=True)
        leading = [operand if axis is None else operand.movedim(axis, 0) for operand, axis in pairs]
        batched = [axis is not None for axis in axes]
        with torch._C._DisableAutocast():
            result = self.operation.batch(self.parameters, leading, batched, size)
        return result, (0,) * len(result) if type(result) is tuple else 0


def differentiate_with(apply: Callable[..., Tensor]) -> None:
    """`apply(call, *operands)` is what the operators do when a graph that holds them is run."""
    _differentiable[:] = [apply]


def dispatch(call: Call, operands: Sequence[Tensor]) -> Tensor:
    operator, arguments = as_operator(call, operands)
    with torch._C._AutoDispatchBelowAutograd():
        return operator(*arguments)


def as_operator(call: Call, operands: Sequence[Tensor]) -> tuple[Any, tuple[Any, ...]]:
    shapes = tuple(tuple(operand.shape) for operand in operands)
    name = defined(call.operation, len(operands), len(call.results(operands)))
    rest = forms.encode((call.name, call.parameters, shapes))
    return getattr(torch.ops.stook, name).default, (*operands, *rest)


def defined(operation: Operation[Any], arity: int, results: int) -> str:
    """The name of an operator, which exists from now on."""
    name = f"{operation.name}_{arity}" + f"_{results}" * (results > 1)
    with _lock:
        if name not in _names:
            _names.add(name)  # first, since PyTorch looks the name up while we define it
            _define(name, operation, arity, results)
    return name


def _define(name: str, operation: Operation[Any], arity: int, results: int) -> None:
    """One operator for each number of operands: `jacobian` cannot batch a list of tensors."""

    def unpack(arguments: Sequence[Any]) -> tuple[Call, tuple[Tensor, ...], Any]:
        *operands, numbers, form = arguments
        public_name, parameters, shapes = forms.decode(operation, numbers, form)
        return Call(public_name, operation, parameters), tuple(operands), shapes

    def compute(*arguments: Any) -> Tensor:
        call, operands, shapes = unpack(arguments)
        given = tuple(tuple(operand.shape) for operand in operands)
        if given != shapes:
            raise ValueError(f"{call.name}: this was traced for shapes {shapes}, not {given}")
        if torch.autograd.profiler._is_profiler_enabled:
            with tensors.profiled(call.name, operands):
                return call.run(operands)
        return call.run(operands)

    def fake(*arguments: Any) -> Tensor:
        call, operands, _ = unpack(arguments)
        device, order = tensors.leading(operands).device, None
        if not all(operand.is_contiguous() for operand in operands):
            views = [tensors.view_of(name, 0, operand) for operand in operands]
            order = operation.order(call.parameters, views)
        made = tuple(
            torch.empty_permuted(
                shape, order or (*range(len(shape)),), dtype=to_torch(dtype), device=device
            )
            for shape, dtype in call.results(operands)
        )
        return made if results > 1 else made[0]

    def differentiate(*arguments: Any) -> Tensor:
        call, operands, shapes = unpack(arguments)
        if all(map(tensors.has_memory, operands)) and not tensors.needs_rules(operands):
            return compute(*arguments)
        if tuple(tuple(operand.shape) for operand in operands) != shapes:
            raise ValueError(f"{call.name}: this was traced for shapes {shapes}")
        return _differentiable[0](call, *operands)

    def batch(info: Any, axes: Sequence[int | None], *arguments: Any) -> Any:
        call, operands, _ = unpack(arguments)
        return call.batch(operands, axes[:arity], info.batch_size)

    operands = ", ".join(f"Tensor operand{i}" for i in range(arity))
    returns = ", ".join(["Tensor"] * results)
    _library.define(f"{name}({operands}, SymInt[] numbers, str form) -> ({returns})", tags=_TAGS)
    _library.impl(name, compute, "CPU")
    _library.impl(name, compute, "CUDA")
    _library.impl(name, differentiate, "Autograd")
    torch.library.register_fake(f"stook::{name}", fake, lib=_library)
    torch.library.register_vmap(f"stook::{name}", batch, lib=_library)
