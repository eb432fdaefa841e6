"""Hands any operation's rules to PyTorch: autograd, forward mode and `torch.func`."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy import ndarray
from torch.autograd import forward_ad

from stook.core import custom_ops, tensor_calls, tensors
from stook.core.custom_ops import Call
from stook.core.operation import Array, Saved, Shaped, Spelling, Tensor
from stook.core.prepared import Prepared, check_out, lower_once, remember


def apply_rules(
    spelling: Spelling, options: tuple[Any, ...], operands: Sequence[Array], out: Tensor | None
) -> Tensor:
    name, operation = spelling.name, spelling.operation
    if torch._C._is_tracing():
        raise RuntimeError(f"{name}: torch.jit.trace is not supported; use torch.compile")
    inputs = [tensors.as_tensor(name, operand) for operand in operands]
    shaped = tuple([tensors.shaped(tensor) for tensor in inputs])
    parameters, (result,) = lower_once(spelling, options, shaped)
    call, device = Call(name, operation, parameters), tensors.leading(inputs).device
    if out is not None:
        check_out(name, tensors.shaped(out), result)
    for slot, tensor in enumerate(inputs):
        # What the rules keep must outlive a write to `out`, and cannot be an inference tensor.
        is_data = slot < operation.data_operands
        may_be_overwritten = out is not None and is_data and operation.keeps_data(parameters)
        if not is_data and tensor.ndim and tensor.is_cpu and device.type == "cuda":
            inputs[slot] = tensor.to(device)  # once, for the rules too
        elif may_be_overwritten or (not is_data and tensor.is_inference()):
            inputs[slot] = tensor.clone()
    if _is_functionalizing():  # which takes operators, and no `autograd.Function`
        operator, arguments = custom_ops.as_operator(call, inputs)
        value = operator(*arguments)
    else:
        value = _apply(call, *inputs)
        if out is None and not tensors.is_watched() and not tensors.is_dispatched(inputs):
            _remember_taped([spelling, options], call, operands, inputs, shaped)
    return value if out is None else tensor_calls.copy_to(name, out, value)


def _is_functionalizing() -> bool:
    transform = torch._C._functorch.peek_interpreter_stack()
    return (
        transform is not None and transform.key() == torch._C._functorch.TransformType.Functionalize
    )


class Rules(torch.autograd.Function):
    """`torch.library.register_autograd` would break `torch.func.grad`; this does not."""

    @staticmethod
    def forward(call: Call, *operands: Tensor) -> Tensor:
        if tensors.is_dispatched(operands):
            return custom_ops.dispatch(call, operands)
        return call.run(operands)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], result: Tensor) -> None:
        call, *operands = inputs
        shapes = [tensors.shaped(operand) for operand in operands]
        context.save_for_forward(*_keep(context, call, shapes, operands, result))

    @staticmethod
    @tensors.hide_from_compiler
    def backward(context: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        call, found = context.call, []
        if gradient is not None:
            *operands, result = context.saved_tensors
            saved = Saved(operands, context.shapes, result, context.needs_input_grad[1:])
            found = list(call.operation.vjp(call.parameters, saved, gradient))
        return None, *found, *[None] * (len(context.shapes) - len(found))

    @staticmethod
    def jvp(context: Any, _: None, *tangents: Tensor | None) -> Tensor | None:
        call, wanted = context.call, [tangent is not None for tangent in tangents]
        if context.is_discrete or not any(wanted):
            return None
        # PyTorch turns forward mode off in here, which would hide this rule from an outer `jvp`.
        with forward_ad._set_fwd_grad_enabled(True):
            kept = [
                t if t is None else forward_ad.unpack_dual(t).primal for t in context.saved_tensors
            ]
            saved = Saved(kept[:-1], context.shapes, kept[-1], wanted)
            return call.operation.jvp(call.parameters, saved, tangents)

    @staticmethod
    def vmap(
        info: Any, axes: tuple[int | None, ...], call: Call, *operands: Tensor
    ) -> tuple[Tensor, int]:
        return call.batch(operands, axes[1:], info.batch_size), 0


def _keep(
    context: Any, call: Call, shapes: Sequence[Shaped], operands: Sequence[Tensor], result: Tensor
) -> list[Tensor | None]:
    """Gives `context` what the rules will need."""
    context.call, context.shapes, operation = call, shapes, call.operation
    context.set_materialize_grads(False)
    kept = [*operands, result if operation.keeps_result(call.parameters) else None]
    if not operation.keeps_data(call.parameters):  # so it may be freed, or changed
        data = min(operation.data_operands, len(operands))
        kept[:data] = [None] * data
    context.save_for_backward(*kept)
    context.is_discrete = not (result.is_floating_point() or result.is_complex())
    if context.is_discrete:
        context.mark_non_differentiable(result)
    return kept


class Taped(torch.autograd.Function):
    """A repeated call in plain reverse mode, for a fraction of what `Rules.apply` costs."""

    @staticmethod
    def forward(
        context: Any, job: tuple[Call, Prepared, Sequence[Shaped], Sequence[int]], *operands: Tensor
    ) -> Tensor | None:
        call, prepared, shapes, addresses = job
        result = prepared.allocate()
        if prepared.run(*addresses, result.data_ptr()):
            return None
        _keep(context, call, shapes, operands, result)
        return result

    backward = staticmethod(Rules.backward)  # type: ignore[assignment]


def _remember_taped(
    key: list[Any],
    call: Call,
    given: Sequence[Array],
    inputs: Sequence[Tensor],
    shapes: Sequence[Shaped],
) -> None:
    """For `tensor_calls.repeat`, which has the caller's operands, and their addresses."""
    has_ndarrays, first_index = ndarray in map(type, given), call.operation.data_operands
    pairs = zip(given, inputs, strict=True)  # a tensor that was cloned may have other strides
    is_plain = all(
        array is used or (type(array) is ndarray and used.is_cpu) for array, used in pairs
    )
    if not is_plain or (prepared := call.prepared(inputs)) is None:
        return

    def taped(addresses: Sequence[Any], operands: Sequence[Array]) -> Tensor | None:
        if has_ndarrays:
            operands = [tensors.as_tensor(call.name, each) for each in operands]
            addresses = [each.data_ptr() for each in operands]
        if any(map(torch.is_inference, operands[first_index:])):
            return None
        return _record((call, prepared, shapes, addresses), *operands)

    with contextlib.suppress(TypeError):  # an unhashable option
        remember((*key, *tensor_calls.layouts_of(given), tensor_calls.TAPED), taped)


# Below `Function.apply`, which only prepares the arguments for `torch.func`.
_record: Callable[..., Tensor | None] = super(torch.autograd.Function, Taped).apply
# `apply` asks for this signature on every call, and working it out takes longer than the call.
Rules.forward.__signature__ = inspect.signature(Rules.forward)  # type: ignore[attr-defined]
_apply: Callable[..., Tensor] = Rules.apply
custom_ops.differentiate_with(_apply)
