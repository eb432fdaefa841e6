"""Plain reverse mode, in which each pass is one call whose plan serves all sizes.

Nothing is lowered on the way: the forward plan says what to keep, and the backward pass is an
operation of its own (see `gradients`).
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from numpy import ndarray
from torch.autograd import profiler

from stook.core import cache, placement
from stook.core.arrays import tensors
from stook.core.arrays.cpu_tensors import TENSORS
from stook.core.autograd.gradients import ZERO, backward_of
from stook.core.call import run
from stook.core.operation import Array, Declined, Operation, Saved, Shaped, Spelling, Tensor
from stook.runtime.cpu.native import native

# Operands and results. With the gradients, more might not fit in one call, nor in its key.
_MOST_JOINED = 32

_layout = attrgetter("shape", "dtype")
_is_grad_enabled = torch.is_grad_enabled


def computed(spelling: Spelling, options: tuple[Any, ...], operands: tuple[Array, ...]) -> Any:
    """A call on tensors that have memory, on any device, unseen by autograd."""
    if (key := native().describe(spelling, options, operands)) is None:
        return placement.compute(spelling, options, operands, ())
    return run(TENSORS, key, spelling, options, operands)


def kept_by(operation: Operation[Any], parameters: Any, operands: int, results: int) -> list[bool]:
    """Which operands, and then results, the rules need. The rest may be freed, or changed."""
    data = 0 if operation.keeps_data(parameters) else operation.data_operands
    visible = 0 if operation.keeps_result(parameters) else results - operation.residuals(parameters)
    return [n >= data for n in range(operands)] + [n >= visible for n in range(results)]


def storable(name: str, array: Array) -> Tensor:
    if type(array) is ndarray:
        return tensors.as_tensor(name, array)
    return array.clone() if array.is_inference() else array


def gradients_by_rule(
    operation: Operation[Any], parameters: Any, saved: Saved, gradients: Sequence[Tensor | None]
) -> tuple[Tensor | None, ...]:
    """One for each operand."""
    found: Sequence[Tensor | None] = ()
    if any(each is not None for each in gradients):
        with torch._C._DisableAutocast():  # the forward pass has chosen the dtypes
            found = operation.vjp(parameters, saved, gradients if gradients[1:] else gradients[0])
    return *found, *[None] * (len(saved.shapes) - len(found))


class Keeping(NamedTuple):
    kept: tuple[bool, ...]  # of the operands and then the results
    unchecked: tuple[int, ...]  # the places, among those kept, of any that may be written
    visible: int  # the results before the residuals
    discrete: tuple[int, ...]  # the results that have no gradient


@dataclass(frozen=True, eq=False, slots=True)
class _Forward(Spelling):
    """With its residuals. Its options are the call's, and which operands want a gradient."""

    def lowered(self, options: tuple[Any, ...], operands: Sequence[Shaped]) -> tuple[Any, Any]:
        parameters, _ = Spelling.lowered(self, options[0], operands)
        parameters = self.operation.with_residuals(parameters, operands)
        return parameters, self.operation.results(parameters, operands)

    def remark(self, options: tuple[Any, ...], operands: Sequence[Shaped], _: Any) -> Keeping:
        parameters, results = self.lowered(options, operands)
        kept = kept_by(self.operation, parameters, len(operands), len(results))
        for place in self.operation.unread(parameters, options[1]):
            kept[place] = False
        visible = len(Spelling.lowered(self, options[0], operands)[1])
        discrete = [place for place, each in enumerate(results) if each.dtype.kind in "biu"]
        measured = self.operation.only_measured(parameters, options[1])
        unchecked = tuple(sum(kept[:slot]) for slot in measured)
        return Keeping(tuple(kept), unchecked, visible, tuple(discrete))


@functools.lru_cache(1024)
def _passes(spelling: Spelling) -> tuple[Spelling, Spelling]:
    forward = _Forward(spelling.name, spelling.operation, spelling.lower)

    def lower(options: tuple[Any, ...], layouts: Any) -> tuple[Operation[Any], Any, list[Shaped]]:
        shapes = [Shaped(tuple(shape), tensors.to_numpy(dtype)) for shape, dtype in layouts]
        return forward.operation, forward.lowered((options,), shapes)[0], shapes

    return forward, backward_of(spelling.name, lower)


def keeping_of(spelling: Spelling, options: tuple[Any, ...], operands: Sequence[Array]) -> Keeping:
    wanted = tuple(getattr(each, "requires_grad", False) for each in operands)
    shapes = list(map(tensors.shaped, operands))
    return _passes(spelling)[0].remark((options, wanted), shapes, None)  # type: ignore[no-any-return]


def recorded(
    spelling: Spelling,
    options: tuple[Any, ...],
    operands: Sequence[Array],
    compute: Callable[[], Array] | None = None,
) -> Any:
    """The call's results, with their history. `compute` is another way to their values."""
    request = [spelling, options, compute]
    value = _apply(request, *operands)
    if type(value) is not tuple:
        return value
    visible: Any = request[-1]
    return value[:visible] if visible > 1 else value[0]


class Reverse(torch.autograd.Function):
    """It costs a fraction of what a function with rules for `torch.func` does."""

    @staticmethod
    def forward(context: Any, request: list[Any], *operands: Array) -> Any:
        """Appends the number of visible results to `request`."""
        spelling, options, compute = request
        (forward, backward), wanted = _passes(spelling), context.needs_input_grad[1:]
        if compute is None:
            value, keeping = computed(forward, (options, wanted), operands)
        else:
            value, keeping = compute(), keeping_of(spelling, options, operands)
        kept, unchecked, visible, discrete = keeping
        request.append(visible)
        results, layouts = value if type(value) is tuple else (value,), map(_layout, operands)
        context.call = backward, kept, wanted, (options, tuple(layouts)), compute is None
        context.set_materialize_grads(False)
        saved = [storable(spelling.name, each) for each in compress(operands, kept)]
        for place in unchecked:
            saved[place] = saved[place].data  # which has a version of its own
        context.save_for_backward(*saved, *compress(results, kept[len(operands) :]))
        if discrete:
            context.mark_non_differentiable(*[results[place] for place in discrete])
        return value

    @staticmethod
    @tensors.hide_from_compiler
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        (backward, kept, wanted, call, may_join), saved = context.call, context.saved_tensors
        is_seen = _is_grad_enabled() or profiler._is_profiler_enabled or tensors.is_watched()
        if may_join and not is_seen and len(kept) <= _MOST_JOINED:
            given = [each is not None for each in gradients]
            operands = (*saved, *compress(gradients, given), ZERO)
            if found := _joined(backward, ((*kept, *given), wanted, *call), operands):
                return None, *found
        key = (Reverse, *native().describe(backward, call, ()))
        operation, parameters, shapes = cache.remembered(key, lambda: backward.lower(*call))
        remaining, count = iter(saved), len(shapes)
        arrays = [next(remaining) if is_kept else None for is_kept in kept]
        known = Saved(arrays[:count], shapes, arrays[count:], wanted)
        return None, *gradients_by_rule(operation, parameters, known, gradients)


def _joined(
    backward: Spelling, options: tuple[Any, ...], operands: tuple[Array, ...]
) -> list[Tensor | None] | None:
    """Each operand's gradient, from one call; or None if the rule must run on the tensors."""
    try:
        if key := native().describe(backward, options, operands):
            found, places = run(TENSORS, key, backward, options, operands)
        elif tensors.is_dispatched(operands[:-1]):
            return None
        else:
            found, places = placement.compute(backward, options, operands, ())
    except Declined:
        return None
    found = (*found, None) if type(found) is tuple else (found, None)
    return [*map(found.__getitem__, places)]


# Below `Function.apply`, which only prepares the arguments for `torch.func`.
_apply: Callable[..., Any] = super(torch.autograd.Function, Reverse).apply
