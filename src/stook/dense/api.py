"""Functions that take a call of `matmul` or `conv2d`: to pack, to tune, or to give an epilogue."""

from __future__ import annotations

import functools
import inspect
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from stook.core import intake
from stook.core.arrays.ndarrays import aligned_empty
from stook.core.dispatch import invoke
from stook.core.operation import Array, Operation, Shaped, Site, Spelling, View, spelled
from stook.core.public import never_compiled
from stook.dense import matmul
from stook.dense.contraction.panels import Form, Panels, in_panels, plan_packing
from stook.dense.contraction.plan import nest_for, packable_side
from stook.dense.conv import api as convolution
from stook.dense.conv import depthwise, direct, winograd
from stook.dense.conv.geometry import CHANNELS_LAST, Convolution, as_options
from stook.dense.epilogue import MAX_OPERANDS, Epilogue
from stook.dense.loops import B, Contraction, size_of
from stook.dense.operation import Fusion
from stook.dense.pairs import PAIRS, can_pair, halved, in_pairs
from stook.dense.schedule import default
from stook.dense.schedule.api import Schedule, schedule_of, text_of
from stook.dense.weights import Packed, operands_of
from stook.dense.workspace import Workspace
from stook.elementwise.operation import MAP
from stook.formula.graph import Formula
from stook.formula.promotion import rules_for
from stook.ir import Buffer
from stook.primitives.elements import working_dtype
from stook.runtime.cpu.targets import host_target
from stook.runtime.program import Program

TILES = 6
DEPTH_QUARTERS = (4, 2, 8)  # of the default block of the sum
ROUNDS = 3
TURN_SECONDS = 5e-3
_SPACING = ("stride", "padding", "dilation", "groups", "layout", "algorithm")


class DryRun(NamedTuple):
    """A call that is not made. Its operands are dense views of the dtype that kernels use."""

    fusion: Fusion
    shapes: tuple[Shaped, Shaped, Shaped]  # of the two operands and the result
    convolving: convolution.Convolving | None
    paired: tuple[int, int] | None = None  # the axes along which bfloat16 is read in pairs

    @property
    def is_depthwise(self) -> bool:
        if self.convolving is None or self.fusion.schedule is not None:
            return False
        return depthwise.suits(self.convolution(), host_target())

    @property
    def innermost(self) -> int:
        """The axis along which the weights must be contiguous, or a call would copy them."""
        if self.convolving and self.is_depthwise:
            return self.convolving.geometry.axis("w", "out")
        return self.paired[B] if self.paired else -1

    def views(self, weights: View | None = None) -> tuple[View, View, View, Epilogue]:
        dtype = working_dtype(self.shapes[2].dtype)
        a, b, out = (View.dense(Buffer(0), shape, dtype) for shape, _ in self.shapes)
        if self.paired:
            pairs = zip((a, b), self.paired, strict=True)
            a, b = (View.dense(Buffer(0), halved(view.shape, axis), PAIRS) for view, axis in pairs)
        if self.convolving and self.convolving.geometry.layout == "NCHW":
            a, out = (View.dense(*view[:2], view.dtype, CHANNELS_LAST) for view in (a, out))
        return a, weights or b, out, Epilogue()

    def convolution(self, weights: View | None = None) -> Convolution:
        assert self.convolving is not None
        return self.convolving.geometry.convolution(*self.views(weights))

    def contraction(self, weights: View | None = None) -> Contraction:
        if self.convolving is None:
            return matmul.contraction_of(*self.views(weights), self.fusion)
        return direct.contraction_of(self.convolution(weights), self.fusion.directives)


def dry_run(name: str, operation: Callable[..., Any], *args: Array, **options: Any) -> DryRun:
    if operation is not matmul.matmul and operation is not convolution.conv2d:
        shown = getattr(operation, "__name__", operation)
        raise TypeError(
            f"{name}: the operation must be stook.matmul or stook.conv2d, not {shown!r}"
        )
    try:
        bound = inspect.signature(operation).bind(*args, **options)
    except TypeError as error:
        raise TypeError(f"{name}: for {operation.__name__}, {error}") from None
    bound.apply_defaults()
    given, name = bound.arguments, operation.__name__
    arrays = [*bound.args[:2], *[given["bias"]] * (given["bias"] is not None)]
    arrays = [intake.as_array(name, array) for array in arrays]
    shaped = [Shaped(tuple(array.shape), intake.dtype_of(name, array)) for array in arrays]
    text = None if given["schedule"] is None else text_of(name, given["schedule"])
    fused = (given["activation"], text, None, rules_for(*arrays[:2]))
    if operation is matmul.matmul:
        fusion, (result,) = matmul.MATMUL.lowered(fused, shaped)
        return DryRun(fusion, (shaped[0], shaped[1], result), None)
    spacing = as_options(name, *(given[option] for option in _SPACING))
    how, (result,) = convolution.CONV2D.lowered((spacing, *fused), shaped)
    return DryRun(how.fusion, (shaped[0], shaped[1], result), how)


class Pack(Operation[tuple[DryRun, Form]]):
    name = "pack"

    def result(self, how: tuple[DryRun, Form], operands: Sequence[Shaped]) -> Shaped:
        call, form = how
        if form.winograd:
            size = winograd.packed_size(call.convolution(), form)
        else:
            _, size = in_panels(call.contraction(), B, Panels(Buffer(0), form.slots, form.lanes))
        return Shaped((size,), call.views()[1].dtype)

    def program(self, how: tuple[DryRun, Form], site: Site) -> Program:
        (call, form), result = how, site.result
        work = Workspace(self.name, site.scratch, site.target)
        (given,), axes = site.operands, call.paired
        weights = in_pairs(work, given, axes[B]) if axes else work.typed(given, result.dtype)
        work.clear(result)  # or the gaps between panels would carry old memory into a pickle
        if form.winograd:
            winograd.plan_filters(work, call.convolution(weights), form, result)
            return work.steps
        panels = Panels(result.buffer, form.slots, form.lanes)
        return [*work.steps, plan_packing(call.contraction(weights), B, panels)]


_PACK = Spelling("pack", Pack())


@never_compiled
def pack(
    operation: Callable[..., Any], x: Array, w: Array, /, *args: Any, **options: Any
) -> Packed:
    """Lay out weights once for `matmul` or `conv2d`. Pass the result in place of `w`.

    >>> x, w = np.ones((8, 64), np.float32), np.ones((64, 32), np.float32)
    >>> packed = stook.pack(stook.matmul, x, w)
    >>> w[:] = 0
    >>> stook.matmul(x[:5], packed)[0, 0].item()
    64.0

    The result is a snapshot: later changes to `w` do not reach it, and no gradient reaches `w`.
    With any other `x` or options it gives the right result, if not always as fast.

    Args:
        operation: `stook.matmul` or `stook.conv2d`.
        x: A typical input. Only its shape and dtype matter.
        w: The weights.
        *args: The operation's other positional arguments.
        **options: Its keyword arguments.
    """
    w = w._weights if type(w) is Packed else w
    if intake.is_tensor(w) and (torch := sys.modules["torch"]).is_inference_mode_enabled():
        with torch.inference_mode(False):  # or no later call could keep them for its gradient
            return pack(operation, x, w, *args, **options)
    call = dry_run("pack", operation, x, w, *args, **options)
    weights, form = intake.detached(intake.as_array("pack", w)), None
    if not intake.is_on_device(weights):
        call, form = _form(call)
    weights = _snapshot(weights, call.innermost)
    if form is None:
        return Packed(weights, None, None)
    out = _lasting(weights, _PACK.operation.result((call, form), []))
    return Packed(weights, invoke(_PACK, ((call, form),), (weights,), out), form.text)


def _lasting(like: Array, panels: Shaped) -> Array | None:
    """Memory from outside the pool, which a network's many panels would fill for good."""
    memory = aligned_empty(panels.shape[0], panels.dtype)
    if intake.is_tensor(like) and not intake.tensor_support().needs_rules([like]):
        return sys.modules["torch"].from_numpy(memory)
    return memory if type(like) is np.ndarray else None


def _snapshot(weights: Array, innermost: int) -> Array:
    if intake.is_tensor(weights):
        return weights.movedim(innermost, -1).contiguous().clone().movedim(-1, innermost)
    if type(weights) is not np.ndarray:
        return weights.copy("C")
    return np.moveaxis(np.moveaxis(weights, innermost, -1).copy("C"), -1, innermost)


def _form(call: DryRun) -> tuple[DryRun, Form | None]:
    """The call as it will be made, and None where the kernels read the weights as they are."""
    target, how = host_target(), call.convolving
    if call.shapes[2].dtype.kind == "c" or size_of(call.contraction().axes) == 0:
        return call, None
    purpose = "matmul" if how is None else convolution.purpose(how)
    if how is None:
        if can_pair(call.shapes, call.fusion.dtype, call.shapes[0].shape[-1], target):
            call = call._replace(paired=matmul.summed_axes(call.shapes))
    else:
        conv, may_pair = call.convolution(), convolution.suits_pairs(how, call.shapes, target)
        if outputs := convolution.winograd_outputs(target, conv, how, True, may_pair):
            return call, winograd.form_for(conv, outputs, purpose, target)
        call = call._replace(paired=how.geometry.channel_axes if may_pair else None)
    if call.is_depthwise:
        return call, None
    contraction = call.contraction()
    nest = nest_for("pack", contraction, call.fusion.directives, target, will_be_packed=True)
    side = packable_side(contraction, nest, B)
    return call, Form(purpose, side.slots, side.lanes) if side and side.width > 1 else None


def tune(
    operation: Callable[..., Any],
    x: Array,
    w: Array,
    /,
    *args: Any,
    progress: bool | None = None,
    **options: Any,
) -> Schedule:
    """Time `operation(x, w, **options)` under candidate schedules, and return the fastest.

    >>> x, w = np.ones((1, 4), np.float32), np.ones((4, 1), np.float32)
    >>> best = stook.tune(stook.matmul, x, w, progress=False)
    >>> stook.matmul(x, w, schedule=best).tolist()
    [[4.0]]

    Args:
        operation: `stook.matmul` or `stook.conv2d`.
        x: The input to time it with, on the CPU.
        w: The weights, plain or packed.
        *args: The operation's other positional arguments.
        progress: Whether to show a progress bar; by default, on a terminal.
        **options: Its keyword arguments.
    """
    from rich.console import Console
    from rich.progress import Progress

    if options.pop("schedule", None) is not None or options.get("algorithm") == "winograd":
        raise ValueError(
            'tune: it chooses the schedule of a direct product; leave out "schedule" and "winograd"'
        )
    weights = w._weights if type(w) is Packed else w
    call = dry_run("tune", operation, x, weights, *args, **options)
    if intake.is_on_device(x) or intake.is_on_device(weights):
        raise ValueError("tune: schedules apply to the CPU, but the arrays are on another device")
    options.pop("out", None)
    contraction = call.contraction()
    if size_of(contraction.axes) == 0:
        return Schedule()
    runs = {
        schedule: functools.partial(operation, x, w, *args, schedule=schedule, **options)
        for schedule in _candidates(contraction)
    }
    times: dict[Schedule, list[float]] = {schedule: [] for schedule in runs}
    console = Console(stderr=True)
    is_hidden = not (console.is_terminal if progress is None else progress)
    # Redrawn only between turns: a refreshing thread would disturb the timing.
    with Progress(console=console, auto_refresh=False, disable=is_hidden) as bar:
        task = bar.add_task(f"tuning {operation.__name__}", total=ROUNDS * len(runs))
        for number in range(ROUNDS):  # in turns, so that noise falls on all alike
            for schedule, run in runs.items():
                if number == 0:
                    run()
                times[schedule].append(_seconds(run))
                bar.update(task, advance=1, refresh=True)
    return min(times, key=lambda schedule: statistics.median(times[schedule]))


def _candidates(contraction: Contraction) -> Iterator[Schedule]:
    source = default.supply(contraction)
    for choice in default.choices(contraction, host_target())[:TILES]:
        for quarters in DEPTH_QUARTERS:
            yield schedule_of(default.blocked(contraction, choice, source, quarters))


def _seconds(run: Callable[[], Any]) -> float:
    calls, start = 0, time.perf_counter()
    while not calls or time.perf_counter() - start < TURN_SECONDS:
        run()
        calls += 1
    return (time.perf_counter() - start) / calls


def with_epilogue(
    formula: Formula, x: Array, w: Array, *operands: Array, conv2d: tuple[Any, ...] | None = None
) -> Array:
    """formula(x @ w, *operands); or the same of a convolution, whose `as_options` are `conv2d`.

    It takes one pass, unless PyTorch needs the rules or the operands are too many.
    """
    is_apart = len(operands) > MAX_OPERANDS or (
        intake.is_tensor(x) and intake.tensor_support().needs_rules((x, w, *operands))
    )
    if not is_apart:
        return invoke(*fused_call(formula, x, w, *operands, conv2d=conv2d))
    product = invoke(*fused_call(None, x, w, conv2d=conv2d))
    return invoke(spelled("epilogue", MAP), (formula,), (product, *operands))


def fused_call(
    formula: Formula | None, x: Array, w: Array, *operands: Array, conv2d: tuple[Any, ...] | None
) -> tuple[Spelling, tuple[Any, ...], tuple[Array, ...]]:
    """The arguments of `invoke` for that one pass."""
    given, form = operands_of(x, w, *operands)
    options = formula, None, form, rules_for(*given[:2])
    if conv2d is None:
        return matmul.MATMUL, options, given
    return convolution.CONV2D, (conv2d, *options), given
