"""Hands a call on tensors, and its rules, to PyTorch: autograd, forward mode and `torch.func`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy import ndarray
from torch.autograd import forward_ad, profiler

from stook.core import cache, placement
from stook.core.arrays import tensors
from stook.core.arrays.cpu_tensors import TENSORS
from stook.core.arrays.kind import Key
from stook.core.arrays.tensors import is_watched, profiled, wants_gradient
from stook.core.autograd import autocast, custom_ops
from stook.core.autograd.custom_ops import Call
from stook.core.call import effect, run
from stook.core.operation import Array, Saved, Shaped, Spelling, Tensor
from stook.core.writing import check_outs

_is_any_autocast_enabled = torch._C._is_any_autocast_enabled


def on_plain_tensors(
    key: Key,
    spelling: Spelling,
    options: tuple[Any, ...],
    operands: tuple[Array, ...],
    outs: tuple[Array, ...],
    is_named: bool = False,
) -> Any:
    """For arrays that have a key on the host, and so need no checks or conversions."""
    if profiler._is_profiler_enabled and not is_named:
        with profiled(spelling.name, operands):
            return on_plain_tensors(key, spelling, options, operands, outs, True)
    if not is_watched():
        if not wants_gradient(operands + outs):
            return run(TENSORS, key, spelling, options, operands, outs)
        if not outs:
            lowered = cache.remembered(
                (Lowered, *key), lambda: Lowered(spelling, options, operands)
            )
            return lowered.visible(_record(lowered, *operands))
    return _on_tensors(spelling, options, operands, outs)


def in_reverse_mode(
    spelling: Spelling,
    options: tuple[Any, ...],
    operands: tuple[Array, ...],
    compute: Callable[[], Array],
) -> Any:
    lowered = Lowered(spelling, options, operands)
    lowered.run = lambda operands: compute()
    return _record(lowered, *operands)


def on_tensors(
    spelling: Spelling, options: tuple[Any, ...], operands: Sequence[Array], outs: Sequence[Any]
) -> Any:
    """For any arrays from `intake.as_array`, if the result is a tensor."""
    if spelling.widens and not outs and autocast.device_under_autocast(operands) == "cuda":
        if isinstance(spelling.widens, Spelling):
            spelling = spelling.widens
        else:
            operands = autocast.cast(spelling.name, "float32", tuple(operands))
    if profiler._is_profiler_enabled:
        with profiled(spelling.name, operands):
            return _on_tensors(spelling, options, operands, outs)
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
    lowered = Lowered(spelling, options, inputs)
    call, device = lowered.call, tensors.leading(inputs).device
    if outs:
        check_outs(name, list(map(tensors.shaped, outs)), lowered.results)
    for slot, tensor in enumerate(inputs):
        is_data = slot < call.operation.data_operands
        if not is_data and tensor.ndim and tensor.is_cpu and device.type == "cuda":
            inputs[slot] = tensor.to(device)  # once, for the rules too
        elif outs and is_data and call.operation.keeps_data(call.parameters):
            inputs[slot] = tensor.clone()  # what the rules keep must outlive the write
    if _is_functionalizing():  # which takes operators, and no `autograd.Function`
        operator, arguments = custom_ops.as_operator(call, inputs)
        value = operator(*arguments)
    elif is_watched() or tensors.is_dispatched(inputs):
        value = _apply(call, *inputs)
    else:
        value = _record(lowered, *inputs)
    value = lowered.visible(value)
    for out, own in zip(outs, value if type(value) is tuple else (value,), strict=False):
        effect(lambda: out.copy_(own))  # noqa: B023
    return value


def _is_functionalizing() -> bool:
    transform = torch._C._functorch.peek_interpreter_stack()
    return (
        transform is not None and transform.key() == torch._C._functorch.TransformType.Functionalize
    )


class Lowered:
    """What autograd must know of a call besides its tensors."""

    def __init__(
        self, spelling: Spelling, options: tuple[Any, ...], operands: Sequence[Array]
    ) -> None:
        operation, self.shapes = spelling.operation, list(map(tensors.shaped, operands))
        parameters, self.results = spelling.lowered(options, self.shapes)
        if wants_gradient(operands):
            parameters = operation.with_residuals(parameters, self.shapes)
        self.call = Call(spelling.name, operation, parameters)
        self.run: Callable[[tuple[Array, ...]], Any] = self.call.run

    def visible(self, value: Any) -> Any:
        """Without the residuals."""
        if type(value) is not tuple:
            return value
        return value[: len(self.results)] if len(self.results) > 1 else value[0]


class Rules(torch.autograd.Function):
    """`torch.library.register_autograd` would break `torch.func.grad`; this does not."""

    @staticmethod
    def forward(call: Call, *operands: Tensor) -> Any:
        if tensors.is_dispatched(operands):
            return custom_ops.dispatch(call, operands)
        return call.run(operands)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], value: Any) -> None:
        call, *operands = inputs
        shapes = list(map(tensors.shaped, operands))
        context.save_for_forward(*_keep(context, call, shapes, operands, value))

    @staticmethod
    @tensors.hide_from_compiler
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if _is_any_autocast_enabled():  # the forward pass has chosen the dtypes
            with torch._C._DisableAutocast():
                return Rules.backward(context, *gradients)
        call, shapes, found = context.call, context.shapes, ()
        count, gradient = len(shapes), gradients[0] if len(gradients) == 1 else gradients
        if gradients[0] is not None or any(each is not None for each in gradients):
            kept = context.saved_tensors
            saved = Saved(kept[:count], shapes, kept[count:], context.needs_input_grad[1:])
            found = call.operation.vjp(call.parameters, saved, gradient)
        return None, *found, *[None] * (count - len(found))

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


class Reverse(torch.autograd.Function):
    """Plain reverse mode, for a fraction of what `Rules.apply` costs."""

    @staticmethod
    def forward(context: Any, lowered: Lowered, *operands: Array) -> Any:
        value = lowered.run(operands)
        _keep(context, lowered.call, lowered.shapes, operands, value)
        return value

    backward = staticmethod(Rules.backward)  # type: ignore[assignment]


def _keep(
    context: Any, call: Call, shapes: Sequence[Shaped], operands: Sequence[Array], value: Any
) -> list[Tensor | None]:
    """Gives `context` what the rules will need. The rest may be freed, or changed."""
    operation, parameters = call.operation, call.parameters
    results, data = value if type(value) is tuple else (value,), operation.data_operands
    kept: list[Any] = [] if operation.keeps_data(parameters) else [None] * min(data, len(operands))
    for slot in range(len(kept), len(operands)):
        operand = operands[slot]
        if type(operand) is ndarray:
            operand = tensors.as_tensor(call.name, operand)
        kept.append(operand.clone() if slot >= data and operand.is_inference() else operand)
    dropped = 0
    if not operation.keeps_result(parameters):
        dropped = len(results) - operation.residuals(parameters)
    kept += [None] * dropped + [*results[dropped:]]
    context.call, context.shapes = call, shapes
    context.set_materialize_grads(False)
    context.save_for_backward(*kept)
    discrete = [each for each in results if not (each.is_floating_point() or each.is_complex())]
    context.is_discrete = len(discrete) == len(results)
    if discrete:
        context.mark_non_differentiable(*discrete)
    return kept


# Below `Function.apply`, which only prepares the arguments for `torch.func`.
_record: Callable[..., Any] = super(torch.autograd.Function, Reverse).apply
# `apply` asks for this signature on every call, and working it out takes longer than the call.
Rules.forward.__signature__ = inspect.signature(Rules.forward)  # type: ignore[attr-defined]
_apply: Callable[..., Any] = Rules.apply
custom_ops.differentiate_with(_apply)
