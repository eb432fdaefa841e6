"""Depthwise convolution of channels-last images, with the vectors along the channels.

No load is shared between channels, so a contraction would make one for each multiply-add. Here the
register tile is a run of neighbouring outputs, and each input is loaded once for all that read it.
Groups that are narrower than a vector run here too: a shuffle spreads each channel over its group.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from stook.core.operation import View
from stook.dense.conv.geometry import Convolution, Strided, Window
from stook.dense.epilogue import Output, dot
from stook.dense.schedule.costs import work_of
from stook.dense.tile import Tile, accumulate, new_tile, tiles_in, whole_vectors
from stook.dense.workspace import Workspace
from stook.ir import Builder, Fixed, Pointer, Size, Step, Target, Type, Value, larger
from stook.primitives.elements import Element
from stook.primitives.loops import ceil_div, task_work

_WIDTHS = (8, 7, 4, 1)  # of a tile. Many networks' images are a multiple of 7 wide
_TILE_COST = 2  # in outputs: its weights, and the inputs that it shares with its neighbours
_GROUPS = (1, 2, 4, 8)  # channels in each. The code is written out for every one
_MAX_TAPS, _MAX_STRIDE = 7, 2  # along x. A row of taps waits in registers


@dataclass(frozen=True, slots=True)
class _Code:
    vector: Type
    width: int
    taps: int
    stride: int
    group: int  # its channels

    @property
    def reach(self) -> int:
        """The inputs under a tile."""
        return (self.width - 1) * self.stride + self.taps

    def may_be_padding(self, position: int) -> bool:
        return min(position, self.reach - 1 - position) < self.taps // 2


class _Layer(NamedTuple):
    x: Strided
    w: Strided
    out: Output
    down: Window
    across: Window
    channels: Size


def suits(conv: Convolution, target: Target) -> bool:
    (groups, _, _, channels, filters), across = conv.w.shape, conv.windows[1]
    lanes = target.vector_bytes // conv.x.dtype.itemsize
    return (
        channels == filters < lanes <= groups * channels
        and channels in _GROUPS
        and across.taps <= _MAX_TAPS
        and across.stride <= _MAX_STRIDE
        and across.dilation == 1
        and larger(across.before, across.after) <= across.taps // 2
    )


def plan_depthwise(work: Workspace, conv: Convolution) -> None:
    """The channels of both images must be contiguous."""
    (x, w, out, (down, across), epilogue), type = conv, Element.of(conv.x.dtype).type
    vector, group = type.vector(work.target.lanes(type)), int(w.shape[3])
    if w.strides[0] != group * type.bytes or (group > 1 and w.strides[4] != type.bytes):
        w = work.copy(w, order=(1, 2, 3, 0, 4))
    width = min(
        (each for each in _WIDTHS if each <= across.outputs),
        key=lambda each: ceil_div(across.outputs, each) * (each + _TILE_COST),
    )
    code = _Code(vector, width, int(across.taps), int(across.stride), group)
    x, out = _with_fixed_pixels(x), _with_fixed_pixels(out)
    output = Output.of(epilogue.formula, [out, *epilogue.operands])
    layer = _Layer(Strided.of(x), Strided.of(w), output, down, across, x.shape[3])
    tiles = x.shape[0] * down.outputs * ceil_div(across.outputs, width)
    total = work_of(out.size * down.taps * code.taps * group, vector.lanes) + x.nbytes + out.nbytes
    chunk = larger(1, task_work(total) * tiles // total)
    arguments = code, layer, tiles, chunk
    step = Step.of(convolve_depthwise, *arguments, groups=ceil_div(tiles, chunk), work=total)
    work.steps.append(step.noting("{} outputs of {} lanes", width, vector.lanes))


def _with_fixed_pixels(image: View) -> View:
    """One register then addresses all of a tile's row. This distance follows the weights' shape."""
    n, y, x, channel = image.strides
    is_dense = x == image.shape[3] * channel
    return image._replace(strides=(n, y, Fixed(x), channel)) if is_dense else image


def convolve_depthwise(k: Builder, code: _Code, layer: _Layer, tiles: Value, chunk: Value) -> None:
    """A row's last tile shifts back to fit."""
    x, down, across = layer.x, layer.down, layer.across
    in_a_row = tiles_in(across.outputs, code.width)
    for tile in k.range(k.group * chunk, k.min((k.group + 1) * chunk, tiles)):
        image, y = tile // in_a_row // down.outputs, tile // in_a_row % down.outputs
        first = k.min(tile % in_a_row * code.width, across.outputs - code.width)
        columns = [first * code.stride - across.before + each for each in range(code.reach)]
        own = layer._replace(x=x._replace(address=x.address + image * x.strides[0]))
        for channel in whole_vectors(k, 0, layer.channels, code.vector.lanes):
            sums = _sum_tile(k, code, own, y * down.stride - down.before, columns, channel)
            for (output,), total in sums.items():
                layer.out.at(image, y, first + output, channel).finish(k, total.get())


def _sum_tile(
    k: Builder, code: _Code, layer: _Layer, top: Value, columns: Sequence[Value], channel: Value
) -> Tile:
    (x, w, _, down, across, _), vector = layer, code.vector
    sums, offset = new_tile(k, vector, code.width), channel * vector.scalar.bytes

    def read(row: Value, position: int) -> Value:
        column, is_sure = columns[position], not code.may_be_padding(position)
        nearest = column if is_sure else k.clamp(column, 0, across.size - 1)
        pixel: Pointer = x.address.of(vector) + (dot((row, nearest), x.strides[1:]) + offset)
        return pixel.load() if is_sure else k.select(column.below(across.size), pixel.load(), 0)

    for tap in k.range(0, down.taps):
        row = top + tap * down.dilation
        taps = w._replace(address=w.address + (tap * w.strides[1] + offset))
        with k.when(row.below(down.size), likely=True):
            _add_row(k, code, sums, taps, partial(read, row))
        with k.otherwise():  # zero times a weight may still be NaN
            _add_row(k, code, sums, taps, lambda position: k.constant(0, vector))
    return sums


def _add_row(k: Builder, code: _Code, sums: Tile, w: Strided, read: Callable[[int], Value]) -> None:
    for channel in range(code.group):
        places = (w.address + dot((tap, channel), w.strides[2:]) for tap in range(code.taps))
        weights = [place.of(code.vector).load() for place in places]
        spread = [lane - lane % code.group + channel for lane in range(code.vector.lanes)]
        for position in range(code.reach):
            value = k.shuffle(read(position), spread)
            for (output,), total in sums.items():
                if 0 <= (tap := position - output * code.stride) < code.taps:
                    accumulate(k, total, value, weights[tap])
