"""Reducing the lines along one axis, and their softmax: planners and kernels."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from stook.core.operation import Scratch, View
from stook.elementwise.lanes import Across, Along, LaneLayout, Line, Walker
from stook.elementwise.streams import Stream
from stook.ir import Address, Buffer, Builder, Size, Step, Target, Value
from stook.primitives import maths
from stook.primitives.chains import carried
from stook.primitives.elements import Element, dtype_holding
from stook.primitives.loops import Loop, ceil_div, merge
from stook.primitives.reductions import Reduction

X, OUT, REFERENCE, FIRST = range(4)  # the streams; the last is where a line's part begins
_LINE_WORK, _EXP_WORK = 32, 16
_LONGEST_SHARES = 8  # a longer line would leave the cache between a softmax's sweeps
_BLOCK_VECTORS = 16  # fewer spend more on folding their lanes, and more on the second look
_KEPT_BYTES = 48 << 10  # of exponentials on the stack


class AxisReduction(NamedTuple):
    """out = the reduction of x along some axes, where `out` and `reference` have size 1.

    What is reduced is the "value", its "truth", or its "exp" relative to the reference. The form
    "position" gives where the first extreme is along one loop, or else its entry in `positions`.
    """

    x: View
    out: View
    reduction: Reduction
    form: str = "value"
    reference: View | None = None
    divisor: int | None = None
    positions: Buffer | None = None  # laid out as x is


class LineTask(NamedTuple):
    x: Stream
    out: Stream
    reference: Stream | None
    line: Loop
    share: Size
    reduction: Reduction
    form: str
    divisor: Size | None
    keeps: str | None = None  # a softmax's exponentials, in the "result" or on the "stack"
    positions: Address | None = None  # of the elements of x, which are the extremes of parts
    out_positions: Address | None = None  # beside `out`, if that gets such extremes

    def read(self, k: Builder, walker: Walker, line: Line, position: Value) -> Any:
        offset = line.offsets[X] + position * self.line.strides[X]
        return self.x.load(k, offset, self.lane_stride(walker, X), walker.lanes)

    def lane_stride(self, walker: Walker, stream: int) -> Size:
        return (walker.inner if isinstance(walker, Across) else self.line).strides[stream]


def plan_reduction(how: AxisReduction, scratch: Scratch, target: Target) -> list[Step]:
    """In passes: each reduces one loop, or parts of it, and leaves the rest to the next."""
    x, out, rest = how.x, how.out, None
    if x.size == 0:  # one empty axis is enough, and leaves no pass with nothing to write
        empty = x.shape.index(0)
        x = x._replace(shape=(*out.shape[:empty], 0, *out.shape[empty + 1 :]))
    references = how.reference.strides if how.reference else [0] * len(x.shape)
    axes = [axis for axis, size in enumerate(x.shape) if size != out.shape[axis]]
    loops = {axis: Loop(x.shape[axis], (x.strides[axis], 0, 0, 0)) for axis in axes}
    *later, line = merge(loops[a] for a in x.order if a in loops) or [Loop(1, (0, 0, 0, 0))]
    kept = [
        Loop(size, (x.strides[axis], out.strides[axis], references[axis], 0))
        for axis, size in enumerate(x.shape)
        if axis not in loops
    ]
    others = sorted([*later, *kept], key=lambda loop: -abs(loop.strides[X]))
    layout = LaneLayout.of(line, merge(others), x.dtype.itemsize, how.reduction.type, target)
    parts = ceil_div(line.extent, layout.share) if line.extent > 2 * layout.share else 1
    share, across_parts = layout.share if parts > 1 else line.extent, []
    if parts > 1 or later:
        # These totals are dense, so loops merge at least as far as the layout has counted on.
        shape = (parts, *(loop.extent for loop in others))
        totals = scratch.array(shape, dtype_holding(how.reduction.type))
        strides = (0, *(loop.strides[OUT] for loop in others))
        sizes = (1, *(1 if any(loop is each for each in later) else loop.extent for loop in others))
        final = View(out.buffer, sizes, strides, out.dtype)
        rest = AxisReduction(totals, final, how.reduction, divisor=how.divisor)
        if how.form == "position":
            positions = scratch.array(shape, totals.dtype).buffer
            rest = rest._replace(form=how.form, positions=positions)
        out, across_parts = totals, [Loop(parts, (0, totals.strides[0], 0, share))]
        pairs = zip(others, totals.strides[1:], strict=True)
        others = [Loop(n, (own[X], stride, *own[REFERENCE:])) for (n, own), stride in pairs]
    lines = [*across_parts, *(merge(others) or [Loop(1, (0, 0, 0, 0))])]
    strides = (line if layout.is_along else lines[-1]).strides
    streams = _streams([x, out, how.reference], strides, target)
    task = LineTask(*streams, line, share, how.reduction, how.form, None if rest else how.divisor)
    line_work = share * (x.dtype.itemsize + _EXP_WORK * (how.form == "exp")) + _LINE_WORK
    task = task._replace(positions=how.positions, out_positions=rest.positions if rest else None)
    kernel: Callable[..., None] = find_extremes if how.form == "position" else reduce_lines
    if kernel is find_extremes and layout.is_along and not (target.is_gpu or how.positions):
        kernel = search_blocks if share >= 2 * _BLOCK_VECTORS * layout.size else kernel
    step = layout.step(kernel, task, lines, line_work, target)
    return [step, *plan_reduction(rest, scratch, target)] if rest else [step]


def plan_softmax(x: View, out: View, axis: int, form: str, target: Target) -> Step | None:
    """None for long lines, which must be cut into parts."""
    type = Element.of(out.dtype).type
    line = Loop(x.shape[axis], (x.strides[axis], out.strides[axis]))
    loops = merge(Loop(x.shape[a], (x.strides[a], out.strides[a])) for a in x.order if a != axis)
    layout = LaneLayout.of(line, loops, x.dtype.itemsize, type, target)
    if line.extent > _LONGEST_SHARES * layout.share:
        return None
    loops = loops or [Loop(1, (0, 0))]
    streams = _streams([x, out, None], (line if layout.is_along else loops[-1]).strides, target)
    task = LineTask(*streams, line, line.extent, Reduction("sum", type), form, None)
    if form == "plain" and not target.is_gpu:
        count = line.extent * (1 if layout.is_along else layout.size)
        if count * type.bytes <= _KEPT_BYTES:
            task = task._replace(keeps="stack")
        elif layout.is_along and out.dtype.itemsize == type.bytes:
            task = task._replace(keeps="result")
    line_work = line.extent * 2 * _EXP_WORK + _LINE_WORK
    return layout.step(normalise_lines, task, loops, line_work, target)


def _streams(
    views: Sequence[View | None], strides: Sequence[Size], target: Target
) -> tuple[Any, Any, Any]:
    x, out, reference = [
        view and Stream.of(view, 0 if target.is_gpu else strides[stream])
        for stream, view in enumerate(views)
    ]
    return x, out, reference


def reduce_lines(k: Builder, task: LineTask, walker: Walker) -> None:
    reduction, lanes = task.reduction, walker.lanes
    for line in walker.each_line(k):
        first, total = line.offsets[FIRST], k.var(reduction.identity(k, lanes))
        reference: Any = task.reference and task.reference.load(
            k, line.offsets[REFERENCE], task.lane_stride(walker, REFERENCE), lanes
        )
        last = k.min(first + task.share, task.line.extent)
        for position, is_new in walker.sweep(k, line, first, last):
            value = task.read(k, walker, line, position)
            value = (value != 0 if task.form == "truth" else value).to(reduction.type)
            value = maths.exp(k, value - reference) if task.form == "exp" else value
            _take_in(k, reduction, total, value, is_new)
        result = walker.fold(k, line, reduction, total.get())
        if task.divisor is not None:
            result = result / task.divisor.to(reduction.type)
        if reduction.op == "sum":
            result = result + 0  # an empty sum is 0, not -0
        with _as_writer(k, line):
            task.out.store(k, line.offsets[OUT], result, task.lane_stride(walker, OUT), lanes)


def find_extremes(k: Builder, task: LineTask, walker: Walker) -> None:
    """One sweep, in which each lane keeps its first extreme, or first NaN, and where that was.

    Seeing an element twice changes nothing. Position 0 stands until a value exceeds the identity.
    """
    reduction, lanes = task.reduction, walker.lanes
    earliest = Reduction("min", reduction.type.as_kind("int"))
    type, element = earliest.type, Element.holding(earliest.type)
    given = task._replace(x=task.x._replace(address=task.positions, element=element))
    for line in walker.each_line(k):
        first, last = line.offsets[FIRST], k.min(line.offsets[FIRST] + task.share, task.line.extent)
        best, found = k.var(reduction.identity(k, lanes)), k.var(k.constant(0, type.vector(lanes)))
        for position, _ in walker.sweep(k, line, first, last):
            value = task.read(k, walker, line, position).to(reduction.type)
            here = given.read(k, walker, line, position) if task.positions else position.to(type)
            is_better = _beats(reduction, value, best)
            found.set(k.select(is_better, here, found))
            best.set(k.select(is_better, value, best))
        if isinstance(walker, Along) and not task.positions:
            found += k.iota(lanes, type)
        extreme = walker.fold(k, line, reduction, best.get())
        ties = k.select((best == extreme) | (best != best), found, earliest.identity(k, lanes))
        _store_extreme(k, task, walker, line, extreme, walker.fold(k, line, earliest, ties))


def search_blocks(k: Builder, task: LineTask, walker: Along) -> None:
    """The same for long lines: find the block with the extreme, then look at that one again.

    The first sweep carries no positions, so its lanes are no wider than the elements.
    """
    own, lanes = Reduction(task.reduction.op, task.x.element.type), walker.lanes
    earliest, size = Reduction("min", task.reduction.type.as_kind("int")), _BLOCK_VECTORS * lanes

    def block(line: Line, start: Value, last: Value) -> Iterator[tuple[Value, Value]]:
        for position, _ in walker.sweep(k, line, start, k.min(start + size, last)):
            yield position, task.read(k, walker, line, position)

    for line in walker.each_line(k):
        first, last = line.offsets[FIRST], k.min(line.offsets[FIRST] + task.share, task.line.extent)
        best, winner = k.var(own.identity(k, 1)), k.var(first)
        for start in k.range(first, last, size):
            running = k.var(own.identity(k, lanes))
            for _, value in block(line, start, last):
                _take_in(k, own, running, value, None)
            extreme = walker.fold(k, line, own, running.get())
            winner.set(k.select(_beats(own, extreme, best), start, winner))
            best.set(own.combine(k, best, extreme))
        found = k.var(k.splat((last - 1).to(earliest.type), lanes))
        for position, value in block(line, winner.get(), last):
            here = position.to(earliest.type) + k.iota(lanes, earliest.type)
            found.set(k.select((value == best) | (value != value), k.min(here, found), found))
        _store_extreme(k, task, walker, line, best.get(), walker.fold(k, line, earliest, found))


def _beats(reduction: Reduction, value: Value, best: Value) -> Value:
    """A NaN beats every number, and nothing beats a NaN."""
    return ~(value <= best if reduction.op == "max" else value >= best) & (best == best)


def _store_extreme(
    k: Builder, task: LineTask, walker: Walker, line: Line, extreme: Value, position: Value
) -> None:
    out, stride = task.out, task.lane_stride(walker, OUT)
    with _as_writer(k, line):
        if task.out_positions:
            out.store(k, line.offsets[OUT], extreme, stride, walker.lanes)
            element = Element.holding(position.type.scalar)
            out = out._replace(address=task.out_positions, element=element)
        out.store(k, line.offsets[OUT], position, stride, walker.lanes)


def normalise_lines(k: Builder, task: LineTask, walker: Walker) -> None:
    """Three sweeps over a line that stays in the cache: its maximum, its sum, and the result."""
    type, lanes, stride = task.reduction.type, walker.lanes, task.lane_stride(walker, OUT)
    powers = k.local(_KEPT_BYTES // type.bytes, type) if task.keeps == "stack" else None
    spacing = 1 if isinstance(walker, Along) else lanes
    whole_line = k.constant(0), task.line.extent
    for line in walker.each_line(k):

        def sweep(
            parts: Iterable[tuple[Value, Value]] = (whole_line,), line: Line = line
        ) -> Iterator[tuple[Value, Value, Value | None]]:
            for part in parts:
                for position, is_new in walker.sweep(k, line, *part):
                    yield task.read(k, walker, line, position).to(type), position, is_new

        def place(position: Value, line: Line = line) -> Value:
            offset: Value = line.offsets[OUT] + position * task.line.strides[OUT]
            return offset

        largest = Reduction("max", type)
        running = k.var(largest.identity(k, lanes))
        for value, _, _ in sweep():
            running.set(k.max(value, running))  # it passes over NaN, which the sum does not
        maximum = walker.fold(k, line, largest, running.get())
        total = k.var(task.reduction.identity(k, lanes))
        parts = carried(k, task.reduction, [total], *whole_line, lanes)
        for value, position, is_new in sweep(parts if isinstance(walker, Along) else [whole_line]):
            _take_in(k, task.reduction, total, power := maths.exp(k, value - maximum), is_new)
            if powers is not None:
                powers.at(position * spacing).store(k.splat(power, lanes))
            elif task.keeps:
                task.out.store(k, place(position), power, stride, lanes)
        whole = walker.fold(k, line, task.reduction, total.get())
        scale = maths.log(k, whole) if task.form == "log" else 1 / whole
        with _if(k, line.is_real):
            for value, position, is_new in sweep():
                if task.form == "log":
                    result = value - maximum - scale
                elif powers is not None:
                    result = powers.at(position * spacing).load(lanes) * scale
                elif task.keeps:
                    kept: Any = task.out.load(k, place(position), stride, lanes)
                    result = kept * (scale if is_new is None else k.select(is_new, scale, 1))
                else:
                    result = maths.exp(k, value - maximum) * scale
                task.out.store(k, place(position), result, stride, lanes)


def _take_in(
    k: Builder, reduction: Reduction, total: Any, value: Value, is_new: Value | None
) -> None:
    combined = reduction.combine(k, *k.unify(total, value))
    total.set(combined if is_new is None else k.select(is_new, combined, total))


def _as_writer(k: Builder, line: Line) -> AbstractContextManager[None]:
    """One member writes for a team."""
    return _if(k, line.is_real if line.member is None else line.is_real & (line.member == 0))  # type: ignore[operator]


def _if(k: Builder, condition: Value | None) -> AbstractContextManager[None]:
    return contextlib.nullcontext() if condition is None else k.when(condition)
