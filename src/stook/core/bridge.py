"""Hands any operation's rules to PyTorch: autograd, forward mode and `torch.func`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from stook.core import custom_ops, tensors
from stook.core.custom_ops import Call
from stook.core.operation import Array, Saved, Spelling, Tensor
from stook.core.prepared import check_out, lower


def apply_rules(
    spelling: Spelling, options: tuple[Any, ...], operands: Sequence[Array], out: Tensor | None
) -> Tensor:
    name, operation = spelling.name, spelling.operation
    if torch._C._is_tracing():
        raise RuntimeError(f"{name}: torch.jit.trace is not supported; use torch.compile")
    inputs = [tensors.as_tensor(name, operand) for operand in operands]
    parameters, result = lower(spelling, options, [tensors.shaped(tensor) for tensor in inputs])
    call = Call(name, operation, parameters)
    if out is None:
        return _apply(call, *inputs)
    check_out(name, tensors.shaped(out), result)
    # What the rules keep must outlive the write, if that lands on it.
    first_kept = 0 if operation.needs_values(parameters) else operation.data_operands
    inputs[first_kept:] = [t.clone() if _may_alias(t, out) else t for t in inputs[first_kept:]]
    return out.copy_(_apply(call, *inputs))


def _may_alias(a: Tensor, b: Tensor) -> bool:
    return (a if a._base is None else a._base) is (b if b._base is None else b._base)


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
        context.call, context.shapes = call, [tensors.shaped(operand) for operand in operands]
        context.set_materialize_grads(False)
        kept = [*operands, result]
        if not call.operation.needs_values(call.parameters):  # so they may be freed, or changed
            kept[: call.operation.data_operands] = [None] * call.operation.data_operands
            kept[-1] = None
        context.save_for_backward(*kept)
        context.save_for_forward(*kept)
        if not (result.is_floating_point() or result.is_complex()):
            context.mark_non_differentiable(result)

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        call, found = context.call, []
        if gradient is not None:
            saved = _saved(context, context.needs_input_grad[1:])
            found = list(call.operation.vjp(call.parameters, saved, gradient))
        return None, *found, *[None] * (len(context.shapes) - len(found))

    @staticmethod
    def jvp(context: Any, _: None, *tangents: Tensor | None) -> Tensor | None:
        call, wanted = context.call, [tangent is not None for tangent in tangents]
        if not any(wanted):
            return None
        return call.operation.jvp(call.parameters, _saved(context, wanted), tangents)

    @staticmethod
    def vmap(
        info: Any, axes: tuple[int | None, ...], call: Call, *operands: Tensor
    ) -> tuple[Tensor, int]:
        return call.batch(operands, axes[1:], info.batch_size), 0


def _saved(context: Any, wanted: Sequence[bool]) -> Saved:
    *operands, result = context.saved_tensors
    return Saved(operands, context.shapes, result, wanted)


_apply: Callable[..., Tensor] = Rules.apply
custom_ops.differentiate_with(_apply)
