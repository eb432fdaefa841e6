"""Packing: an operand copied into panels, in the order that tiles read it.

A panel holds one tile's width of the operand for every term of the sum, so the innermost loop
reads neighbouring, aligned memory whatever the operand's own strides were.
"""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stook.core.operation import CACHE_LINE, Site, View
from stook.dense.loops import Axis, Contraction
from stook.ir import Address, Buffer, Builder, Pointer, Size, Step, Value, larger
from stook.primitives.elements import Element, working_dtype
from stook.primitives.groups import Space
from stook.primitives.loops import Loop, ceil_div, merge, task_work
from stook.primitives.transposes import transposed

# The terms that are copied in one go: few where each is a row of its own, for the prefetchers.
_ROWS_ABREAST, _RUN = 32, 256
_AHEAD_BYTES = 256


class Panels(NamedTuple):
    """An operand's panels: each term has `slots` vectors of `lanes`."""

    buffer: Buffer
    slots: int
    lanes: int


class Form(NamedTuple):
    """How `stook.pack` laid weights out."""

    purpose: str  # the operation, and whatever else gives the weights' axes their meaning
    slots: int
    lanes: int
    winograd: int = 0  # the side of an output tile

    @property
    def text(self) -> str:
        return json.dumps(self)


class Prepacked(NamedTuple):
    form: Form
    array: View

    @staticmethod
    def find(text: str | None, site: Site, purpose: str, weights: View) -> Prepacked | None:
        """None if they are of no use to a call that reads `weights`, the plain snapshot."""
        array, is_complex = site.operands[-1], site.result.dtype.kind == "c"
        if text is None or is_complex or array.dtype != working_dtype(weights.dtype):
            return None
        form = Form(*json.loads(text))
        return Prepacked(form, array) if form.purpose == purpose and array.is_dense else None

    @property
    def panels(self) -> Panels:
        return Panels(self.array.buffer, self.form.slots, self.form.lanes)


def in_panels(contraction: Contraction, stream: int, panels: Panels) -> tuple[Contraction, int]:
    """The contraction reading `stream` from `panels`, and how many elements those hold."""
    size, width = contraction.dtype.itemsize, panels.slots * panels.lanes
    axes, across = list(contraction.axes), contraction.own_axis(stream)
    stride = width * size
    for number in reversed(range(len(axes))):
        if axes[number].is_reduction:
            axes[number] = _with_stride(axes[number], stream, stride)
            stride *= axes[number].extent
    axes[across] = _with_stride(axes[across], stream, stride // width)
    # The spare line keeps the same place in each matrix from falling in one set of the cache.
    stride = stride * ceil_div(axes[across].extent, width) + CACHE_LINE
    for number in reversed(range(len(contraction.batches))):
        if axes[number].moves(stream):
            axes[number] = _with_stride(axes[number], stream, stride)
            stride *= axes[number].extent
    buffers, packed = list(contraction.buffers), list(contraction.packed)
    buffers[stream], packed[stream] = panels.buffer, True
    halves = list(contraction.halves)
    halves[stream] = Element.holding(contraction.element(stream).type)  # packing widens
    changed = {"axes": tuple(axes), "buffers": tuple(buffers), "packed": tuple(packed)}
    return contraction._replace(halves=tuple(halves), **changed), stride // size  # type: ignore[arg-type]


def _with_stride(axis: Axis, stream: int, stride: int) -> Axis:
    ((extent, strides),) = axis.parts
    return axis._replace(parts=(Loop(extent, (*strides[:stream], stride, *strides[stream + 1 :])),))


@dataclass(frozen=True, slots=True)
class _Code:
    element: Element  # of the source
    slots: int
    lanes: int
    source: str  # which way it is contiguous: "across" the panel, "along" it, or "neither"


class _Copy(NamedTuple):
    source: Address
    target: Address
    space: Space  # its streams: the source, the target, the first term and the first column
    chunk: Size
    terms: Loop  # the innermost reduction, in the source
    run: Size
    columns: Loop


def plan_packing(contraction: Contraction, stream: int, panels: Panels) -> Step:
    packed, elements = in_panels(contraction, stream, panels)
    size, width = contraction.dtype.itemsize, panels.slots * panels.lanes
    loops = [
        Loop(before.extent, (before.strides[stream], after.strides[stream]))
        for before, after in zip(contraction.axes, packed.axes, strict=True)
    ]
    columns = loops[contraction.own_axis(stream)]
    batches = [loop for loop in loops[: len(contraction.batches)] if loop.strides[0]]
    *taps, terms = merge(loops[len(contraction.result_axes) :]) or [Loop(1, (0, 0))]
    element = contraction.element(stream)
    source = "across" if columns.strides[0] == element.bytes else "neither"
    if (
        source == "neither"
        and terms.strides[0] == element.bytes
        and terms.extent >= panels.lanes > 1
    ):
        source = "along"
    run = _ROWS_ABREAST if abs(terms.strides[0]) > abs(columns.strides[0]) else _RUN
    outer = [Loop(loop.extent, (*loop.strides, 0, 0)) for loop in (*batches, *taps)]
    # Only for their order do these two have a stride in the source.
    runs = Loop(ceil_div(terms.extent, run), (terms.strides[0] * run, 0, run, 0))
    panel_loop = Loop(
        ceil_div(columns.extent, width), (*(s * width for s in columns.strides), 0, width)
    )
    ordered = sorted([*outer, runs, panel_loop], key=lambda loop: -abs(loop.strides[0]))
    ordered = [
        Loop(loop.extent, (0, *loop.strides[1:])) if any(loop.strides[2:]) else loop
        for loop in ordered
    ]
    points, work = math.prod(loop.extent for loop in ordered), 3 * elements * size
    chunk = larger(1, task_work(work) * points // work)
    copy = _Copy(
        contraction.buffers[stream],
        panels.buffer,
        Space(tuple(ordered), points, points < 1 << 32),
        chunk,
        terms,
        run,
        columns,
    )
    code = _Code(element, panels.slots, panels.lanes, source)
    step = Step.of(pack_panels, code, copy, groups=ceil_div(points, chunk), work=work)
    return step.noting("{} in panels of {}", "ab"[stream], width)


def pack_panels(k: Builder, code: _Code, copy: _Copy) -> None:
    """Slots past the last column move back onto it, as the tile's own do."""
    lanes, element, first = code.lanes, code.element, k.group * copy.chunk
    term_stride, column_stride = copy.terms.strides[0], copy.columns.strides[0]
    for point in k.range(first, k.min(first + copy.chunk, copy.space.size)):
        offset, place, start, column = copy.space.offsets(k, point)
        stop = k.min(start + copy.run, copy.terms.extent)
        columns = [
            k.min(column + slot * lanes, copy.columns.extent - lanes) for slot in range(code.slots)
        ]
        sources = [(copy.source + offset + c * column_stride).of(element.raw) for c in columns]
        panel = (copy.target + place).of(element.type)
        if code.source == "along":
            _transpose_run(k, code, copy, sources, panel, start, stop)
            continue
        for term in k.range(start, stop):
            for slot, source in enumerate(sources):
                source = source + term * term_stride
                if code.source == "neither":
                    value = source.gather([lane * column_stride for lane in range(lanes)])
                else:
                    value = source.load(lanes)
                    if slot * lanes * element.bytes % CACHE_LINE == 0:
                        (source + _AHEAD_BYTES).prefetch()
                panel.at((term * code.slots + slot) * lanes).store(element.decode(k, value))


def _transpose_run(
    k: Builder,
    code: _Code,
    copy: _Copy,
    sources: Sequence[Pointer],
    panel: Pointer,
    start: Value,
    stop: Value,
) -> None:
    lanes, stride = code.lanes, copy.columns.strides[0]
    for slot, source in enumerate(sources):
        for position in k.range(start, stop, lanes):
            term = k.min(position, copy.terms.extent - lanes)
            square = [
                code.element.load(source.at(term) + lane * stride, lanes) for lane in range(lanes)
            ]
            for row, value in enumerate(transposed(k, square)):
                panel.at(((term + row) * code.slots + slot) * lanes).store(value)
