"""Convolution with the vectors along x, for layers with too few channels to run along those.

A task copies a patch of one group's channels to its stack, inside zeros, with each residue of the
stride in a line of its own. Every tap then reads whole vectors at a fixed distance from the
output's own place, and the image passes through memory once, in whatever layout it has.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from stook.core.operation import CACHE_LINE
from stook.dense.conv.geometry import FEW_CHANNELS, Convolution, Strided, Window, is_interleaved
from stook.dense.epilogue import Output, before_activation, dot, is_short
from stook.dense.schedule.costs import fits_registers, work_of
from stook.dense.tile import (
    Tile,
    add_products,
    new_tile,
    spill,
    tile_lines,
    tiles_in,
    whole_vectors,
)
from stook.dense.workspace import permuted
from stook.ir import I64, Builder, Fixed, Pointer, Size, Step, Target, Type, Value, larger, smaller
from stook.primitives.elements import Element
from stook.primitives.loops import ceil_div, task_work

PATCH_BYTES = 24 << 10  # to stay in the first cache
_STACK_BYTES = PATCH_BYTES + CACHE_LINE  # it is cleared in whole vectors
MAX_TERMS = 1024  # each has two offsets on the stack
# A narrower or more thinly read patch wastes more than changing the layout would.
MIN_WIDTH, MAX_COPIES_PER_TERM = 8, 2
_FEW_FILTERS = 8  # from so many on, half a vector along them beats gathering one along x
_MAX_FILTERS, _MAX_ROWS = 4, 8  # in a tile; each takes an address register


@dataclass(frozen=True, slots=True)
class _Code:
    """A tile is `filters` by `rows`, of one vector each."""

    type: Type
    filters: int
    rows: int
    lanes: int


class _Patch(NamedTuple):
    """Laid out as [channel][line][residue][pitch], for `height` by `width` outputs."""

    height: Size
    width: Size
    lines: Size
    pitch: Size


class _Layer(NamedTuple):
    code: _Code
    x: Strided
    w: Strided
    out: Output  # its axes are (n, y, filter, x)
    down: Window
    across: Window
    groups: Size
    channels: Size
    filters: Size
    patch: _Patch


def plan_planes(conv: Convolution, target: Target) -> Step | None:
    """None where vectors along the channels do better."""
    (x, w, out, (down, across), epilogue), size = conv, conv.x.dtype.itemsize
    (groups, _, _, channels, filters), type = w.shape, Element.of(x.dtype).type
    terms, widest = math.prod(w.shape[1:4]), target.lanes(type)
    is_narrow = groups < widest if conv.is_depthwise else filters < min(widest, _FEW_FILTERS)
    if (is_interleaved(out) and not is_narrow) or channels >= FEW_CHANNELS:
        return None
    if terms > MAX_TERMS or across.outputs < smaller(MIN_WIDTH, widest):
        return None
    m = _evened(filters, _MAX_FILTERS)
    fitting = (n for n in range(1, _MAX_ROWS + 1) if fits_registers(m, n, target))
    rows = _evened(down.outputs, max(fitting))
    code = _Code(type, m, rows, smaller(widest, 1 << across.outputs.bit_length() - 1))
    patch = _largest_patch(code, down, across, PATCH_BYTES // (size * channels * across.stride))
    if patch is None:
        return None
    copied = patch.lines * patch.pitch * across.stride * channels
    if copied > MAX_COPIES_PER_TERM * patch.height * patch.width * terms * filters:
        return None

    along_x = Fixed(size) if x.strides[2] == size else x.strides[2]
    arguments = _Layer(
        code,
        Strided(x.buffer, (*x.strides[:2], along_x, x.strides[3])),
        Strided.of(w),
        Output.of(epilogue.formula, [permuted(v, (0, 1, 3, 2)) for v in (out, *epilogue.operands)]),
        down,
        across._replace(stride=Fixed(across.stride)) if across.stride <= 2 else across,
        groups,
        channels,
        filters,
        patch,
    )
    patches = ceil_div(down.outputs, patch.height) * ceil_div(across.outputs, patch.width)
    points = x.shape[0] * patches * groups
    work = work_of(out.size * terms, code.lanes) + points * copied * size + out.nbytes
    chunk = larger(1, task_work(work) * points // work)
    tasks = ceil_div(points, chunk)
    step = Step.of(convolve_planes, arguments, points, chunk, groups=tasks, work=work)
    return step.noting("{} filters by {} rows of {} lanes", m, rows, code.lanes)


def _largest_patch(code: _Code, down: Window, across: Window, room: int) -> _Patch | None:
    """As wide as leaves a tile's rows, then as high as fits, with lines * pitch <= room."""
    reach, margin = (down.taps - 1) * down.dilation + 1, (across.taps - 1) * across.dilation
    margin //= across.stride
    least = smaller(larger(code.rows, reach // down.stride), down.outputs)
    widest = (room // ((least - 1) * down.stride + reach) - margin) // code.lanes * code.lanes
    if widest <= 0:
        return None
    width = _evened(across.outputs, widest, code.lanes)
    highest = (room // (width + margin) - reach) // down.stride + 1
    height = _evened(down.outputs, highest, code.rows)
    return _Patch(height, width, (height - 1) * down.stride + reach, width + margin)


def _evened(extent: int, most: int, unit: int = 1) -> int:
    """The length of equal parts that cover `extent`: whole units, and no more than `most`."""
    if extent <= most:
        return extent
    return ceil_div(extent, ceil_div(extent, most // unit * unit) * unit) * unit


def convolve_planes(k: Builder, layer: _Layer, points: Value, chunk: Value) -> None:
    """The points are (image, patch, group). A last patch moves left to hold a whole vector."""
    code, patch, (down, across) = layer.code, layer.patch, (layer.down, layer.across)
    copy, offsets = k.local(_STACK_BYTES).of(code.type), _offsets(k, layer)
    columns = tiles_in(across.outputs, patch.width)
    patches, cleared = tiles_in(down.outputs, patch.height) * columns, k.var(-1)
    for point in k.range(k.group * chunk, k.min((k.group + 1) * chunk, points)):
        group, rest = point % layer.groups, point // layer.groups
        image, number = rest // patches, rest % patches
        top = number // columns * patch.height
        left = k.min(number % columns * patch.width, across.outputs - code.lanes)
        with k.when(number != cleared):  # the same patch of any plane has the same zeros
            count = layer.channels * patch.lines * across.stride * patch.pitch
            for index in k.range(0, count, code.lanes):
                copy.at(index).store(k.constant(0, code.type.vector(code.lanes)))
            cleared.set(number)
        x = layer.x.address + (
            image * layer.x.strides[0] + group * layer.channels * layer.x.strides[3]
        )
        _copy_patch(k, layer, x.of(code.type), copy, top, left)
        out = layer.out.at(image, top, group * layer.filters, left)
        height = k.min(patch.height, down.outputs - top)
        width = k.min(patch.width, across.outputs - left)
        for filters in tile_lines(k, layer.filters, code.filters):
            for rows in tile_lines(k, height, code.rows):
                for column in whole_vectors(k, 0, width, code.lanes):
                    sums = _sum_tile(k, layer, copy.at(column), offsets, group, filters, rows)
                    _store(k, out.at(0, 0, 0, column), sums, filters, rows)


def _offsets(k: Builder, layer: _Layer) -> Pointer:
    """For each term, its distance in the patch and in the weights."""
    offsets, used = k.local(2 * MAX_TERMS, I64), k.var(0)
    (down, across), patch = (layer.down, layer.across), layer.patch
    for channel in k.range(0, layer.channels):
        for y in k.range(0, down.taps):
            line = (channel * patch.lines + y * down.dilation) * across.stride
            for x in k.range(0, across.taps):
                reach = x * across.dilation
                place = (line + reach % across.stride) * patch.pitch + reach // across.stride
                offsets[used] = place * layer.code.type.bytes
                offsets[used + 1] = dot((y, x, channel), layer.w.strides[1:4])
                used += 2
    return offsets


def _copy_patch(
    k: Builder, layer: _Layer, x: Pointer, copy: Pointer, top: Value, left: Value
) -> None:
    """Only what lies inside the image."""
    (down, across), patch, step = (layer.down, layer.across), layer.patch, layer.across.stride
    first_row, whole = top * down.stride - down.before, layer.code.lanes
    lines = k.max(-first_row, 0), k.min(patch.lines, down.size - first_row)

    def copy_residue(residue: Value, first: Value, span: tuple[Value, Value], lanes: int) -> None:
        for channel in k.range(0, layer.channels):
            for line in k.range(*lines):
                source = x + dot((first_row + line, first, channel), layer.x.strides[1:])
                target = copy.at(((channel * patch.lines + line) * step + residue) * patch.pitch)
                for index in whole_vectors(k, *span, lanes):
                    address = source + index * step * layer.x.strides[2]
                    target.at(index).store(_load(k, address, step, layer.x.strides[2], lanes))

    for residue in k.range(0, step):
        first = left * step - across.before + residue
        low = tiles_in(k.max(-first, 0), step)
        high = k.min(tiles_in(k.max(across.size - first, 0), step), patch.pitch)
        with k.when(high - low >= whole, likely=True):
            copy_residue(residue, first, (low, high), whole)
        with k.otherwise():
            copy_residue(residue, first, (low, high), 1)


def _load(k: Builder, address: Pointer, step: Size, stride: Size, lanes: int) -> Value:
    if lanes == 1 or not (isinstance(step, Fixed) and isinstance(stride, Fixed)):
        return address.gather([lane * step * stride for lane in range(lanes)])
    if step == 1:
        return address.load(lanes)
    # The two loads overlap by one, so as to end on the last element that is wanted.
    order = [2 * lane + (2 * lane >= lanes) for lane in range(lanes)]
    return k.blend(address.load(lanes), address.at(lanes - 1).load(lanes), order)


def _sum_tile(
    k: Builder,
    layer: _Layer,
    corner: Pointer,
    offsets: Pointer,
    group: Value,
    filters: list[Value],
    rows: list[Value],
) -> Tile:
    code, w = layer.code, layer.w
    lines = [
        corner.at(row * layer.down.stride * layer.across.stride * layer.patch.pitch) for row in rows
    ]
    weights = [w.address + (group * w.strides[0] + each * w.strides[4]) for each in filters]
    sums = new_tile(k, code.type.vector(code.lanes), len(filters), len(rows))
    for term in k.range(0, 2 * layer.channels * layer.down.taps * layer.across.taps, 2):
        in_patch, in_weights = offsets[term], offsets[term + 1]
        add_products(
            k,
            sums,
            lambda i: (weights[i] + in_weights).of(code.type).load(),  # noqa: B023
            lambda j: (lines[j] + in_patch).load(code.lanes),  # noqa: B023
        )
    return sums


def _store(k: Builder, out: Output, sums: Tile, filters: list[Value], rows: list[Value]) -> None:
    places, totals = [out.offsets(0, rows[j], filters[i]) for i, j in sums], [*sums.values()]
    if is_short(out.formula) and all(stream.lanes_are != "apart" for stream in out.streams):
        for offsets, total in zip(places, totals, strict=True):
            out.moved(offsets).finish(k, total.get())
        return
    # Anything else is too long to repeat for each accumulator, and runs in one flat loop. That
    # need not fetch a bias which has been added in the registers.
    if halves := before_activation(out.formula):
        start = out._replace(formula=halves[0])
        out = Output(halves[1], out.streams[:1], out.strides[:1])
        for offsets, total in zip(places, totals, strict=True):
            total.set(start.moved(offsets).result(k, total.get()))
    lanes = totals[0].type.lanes
    spilled = spill(k, totals, lanes)
    tables = [spill(k, [each[stream] for each in places], 1) for stream in range(len(out.streams))]
    for number in k.range(0, len(sums)):
        own = spilled.at(number * lanes).load(lanes)
        out.moved([table[number] for table in tables]).finish(k, own)
