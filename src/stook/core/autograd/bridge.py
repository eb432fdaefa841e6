"""Hands a call on tensors, and its rules, to PyTorch: autograd, `torch.func` and its tracers.

Tracers see only what passes the dispatcher, so each operation is an operator too:
`stook::gather_2(a, b, numbers, form)` is gather on two operands. The last two are the rest of
the call (see `forms`). A third part of the name counts the results, if there are several.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.autograd import forward_ad, profiler

from stook.core import placement
from stook.core.arrays import tensors
from stook.core.arrays.cpu_tensors import TENSORS
from stook.core.arrays.kind import Key
from stook.core.arrays.tensors import is_watched, profiled, to_torch, wants_gradient
from stook.core.autograd import autocast, forms, reverse
from stook.core.call import effect, run
from stook.core.operation import Array, Operation, Saved, Shaped, Spelling, Tensor, spelled
from stook.core.templates import check_outs
from stook.runtime import locks

_library = torch.library.Library("stook", "DEF")
# A result's strides follow the operands', and a CUDA graph would keep our working memory.
_TAGS = [torch.Tag.needs_exact_strides, torch.Tag.cudagraph_unsafe]
_names: set[str] = set()
_lock = locks.new()


@dataclass(frozen=True, slots=True)
class Call:
    """Not a tuple, so that PyTorch passes it along without looking inside."""

    name: str
    operation: Operation[Any]
    parameters: Any

    def run(self, operands: tuple[Array, ...]) -> Any:
        return reverse.computed(spelled(self.name, self.operation), (self.parameters,), operands)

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
        with profiled(call.name, operands):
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
        return _apply(call, *operands)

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


def on_plain_tensors(
    key: Key,
    spelling: Spelling,
    options: tuple[Any, ...],
    operands: tuple[Array, ...],
    outs: tuple[Array, ...],
) -> Any:
    """For arrays that have a key on the host, and so need no checks or conversions."""
    if not (profiler._is_profiler_enabled or is_watched()):
        if not wants_gradient(operands + outs):
            return run(TENSORS, key, spelling, options, operands, outs)
        if not outs:
            return reverse.recorded(spelling, options, operands)
    return on_tensors(spelling, options, operands, outs)


def on_tensors(
    spelling: Spelling, options: tuple[Any, ...], operands: Sequence[Array], outs: Sequence[Any]
) -> Any:
    """For any arrays from `intake.as_array`, if the result is a tensor."""
    if spelling.widens and not outs and autocast.device_under_autocast(operands) == "cuda":
        if isinstance(spelling.widens, Spelling):
            spelling = spelling.widens
        else:
            operands = autocast.cast(spelling.name, "float32", tuple(operands))
    with profiled(spelling.name, operands):
        return _on_tensors(spelling, options, operands, outs)


def _on_tensors(
    spelling: Spelling, options: tuple[Any, ...], operands: Sequence[Array], outs: Sequence[Any]
) -> Any:
    name = spelling.name
    for out in outs:
        tensors.check_out(name, out)
    for array in (*operands, *outs):
        if isinstance(array, torch.Tensor):
            tensors.check_supported(name, array)
    if not (tensors.needs_rules((*operands, *outs)) or any(map(tensors.is_lazy, outs))):
        return placement.compute(spelling, options, operands, outs)
    if torch._C._is_tracing():
        raise RuntimeError(f"{name}: torch.jit.trace is not supported; use torch.compile")
    inputs = [tensors.as_tensor(name, operand) for operand in operands]
    operation, device = spelling.operation, tensors.leading(inputs).device
    for slot in range(operation.data_operands, len(inputs) if device.type == "cuda" else 0):
        if inputs[slot].ndim and inputs[slot].is_cpu:
            inputs[slot] = inputs[slot].to(device)  # once, for the rules too
    if outs:
        parameters, results = spelling.lowered(options, list(map(tensors.shaped, inputs)))
        check_outs(name, list(map(tensors.shaped, outs)), results)
        if operation.keeps_data(parameters):  # what the rules keep must outlive the write
            data = operation.data_operands
            inputs[:data] = [tensor.clone() for tensor in inputs[:data]]
    if is_watched() or tensors.is_dispatched(inputs):
        value = _with_rules(spelling, options, inputs)
    else:
        value = reverse.recorded(spelling, options, inputs)
    for out, own in zip(outs, value if type(value) is tuple else (value,), strict=False):
        effect(partial(out.copy_, own))
    return value


def _with_rules(spelling: Spelling, options: tuple[Any, ...], operands: Sequence[Tensor]) -> Any:
    shapes = list(map(tensors.shaped, operands))
    parameters, results = spelling.lowered(options, shapes)
    if wants_gradient(operands):
        parameters = spelling.operation.with_residuals(parameters, shapes)
    call = Call(spelling.name, spelling.operation, parameters)
    if _is_functionalizing():  # which takes operators, and no `autograd.Function`
        operator, arguments = as_operator(call, operands)
        value = operator(*arguments)
    else:
        value = _apply(call, *operands)
    if type(value) is not tuple:
        return value
    return value[: len(results)] if len(results) > 1 else value[0]


def _is_functionalizing() -> bool:
    transform = torch._C._functorch.peek_interpreter_stack()
    return (
        transform is not None and transform.key() == torch._C._functorch.TransformType.Functionalize
    )


class Rules(torch.autograd.Function):
    """`torch.library.register_autograd` would break `torch.func.grad`; this does not."""

    @staticmethod
    def forward(call: Call, *operands: Tensor) -> Any:
        if tensors.is_dispatched(operands):
            return dispatch(call, operands)
        return call.run(operands)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], value: Any) -> None:
        call, *operands = inputs
        results = value if type(value) is tuple else (value,)
        flags = reverse.kept_by(call.operation, call.parameters, len(operands), len(results))
        kept = [
            each if is_kept else None
            for each, is_kept in zip((*operands, *results), flags, strict=True)
        ]
        for slot in range(call.operation.data_operands, len(operands)):
            kept[slot] = reverse.storable(call.name, kept[slot])
        context.call, context.shapes = call, list(map(tensors.shaped, operands))
        context.set_materialize_grads(False)
        context.save_for_backward(*kept)
        context.save_for_forward(*kept)
        discrete = [each for each in results if not (each.is_floating_point() or each.is_complex())]
        context.is_discrete = len(discrete) == len(results)
        if discrete:
            context.mark_non_differentiable(*discrete)

    @staticmethod
    @tensors.hide_from_compiler
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        call, kept, count = context.call, context.saved_tensors, len(context.shapes)
        saved = Saved(kept[:count], context.shapes, kept[count:], context.needs_input_grad[1:])
        return None, *reverse.gradients_by_rule(call.operation, call.parameters, saved, gradients)

    @staticmethod
    def jvp(context: Any, _: None, *tangents: Tensor | None) -> Any:
        call, count = context.call, len(tangents)
        wanted = [tangent is not None for tangent in tangents]
        # PyTorch turns forward mode off in here, which would hide this rule from an outer `jvp`.
        with forward_ad._set_fwd_grad_enabled(True), torch._C._DisableAutocast():
            kept = [
                t if t is None else forward_ad.unpack_dual(t).primal for t in context.saved_tensors
            ]
            if context.is_discrete or not any(wanted):
                return (None,) * (len(kept) - count)
            saved = Saved(kept[:count], context.shapes, kept[count:], wanted)
            return call.operation.jvp(call.parameters, saved, tangents)

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], call: Call, *operands: Tensor) -> Any:
        return call.batch(operands, axes[1:], info.batch_size)


# `apply` asks for this signature on every call, and working it out takes longer than the call.
Rules.forward.__signature__ = inspect.signature(Rules.forward)  # type: ignore[attr-defined]
_apply: Callable[..., Any] = Rules.apply
