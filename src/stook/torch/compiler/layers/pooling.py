"""Pooling of channels-last images: the maximum of each window, or the mean of a small plane.

PyTorch's max pooling also finds each maximum's place, and is slow. Its mean would end a stack.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from stook.core.dispatch import invoke
from stook.core.operation import Declined, Operation, Shape, Shaped, Site, Spelling, Tensor, View
from stook.dense.conv.geometry import CHANNELS_LAST
from stook.dense.workspace import Workspace, permuted
from stook.ir import F32, Address, Builder, Size, Step
from stook.primitives.reductions import Reduction
from stook.runtime.program import Program
from stook.torch.compiler.layers.stacks import Stackable
from stook.torch.compiler.nodes import bound, example, name_of, pair_of, shape_of, typical

_MOST_PIXELS = 256  # of a plane whose mean one task takes, a vector of channels at a time


class Axis(NamedTuple):
    """The height or the width of a window."""

    taps: Size
    stride: Size
    padding: Size

    def outputs(self, size: Size) -> Size:
        return (size + 2 * self.padding - self.taps) // self.stride + 1

    def reach(self, k: Builder, position: Size, size: Size) -> tuple[Size, Size]:
        """The inputs under an output's window, without the padding."""
        first = position * self.stride - self.padding
        return k.max(first, 0), k.min(first + self.taps, size)


class Window(NamedTuple):
    down: Axis
    across: Axis
    is_mean: bool = False


class Pool(Operation[Window]):
    """Of float32 (images, channels, height, width). The result has its channels last in memory."""

    name = "pool"

    def result(self, window: Window, operands: Sequence[Shaped]) -> Shaped:
        (images, channels, *plane), dtype = operands[0]
        return Shaped((images, channels, *map(Axis.outputs, window[:2], plane)), dtype)

    def order(self, window: Window, operands: Sequence[View]) -> Shape:
        return CHANNELS_LAST

    def program(self, window: Window, site: Site) -> Program:
        x, out = (permuted(view, CHANNELS_LAST) for view in (*site.operands, site.result))
        work = Workspace(self.name, site.scratch, site.target)
        x = x if x.is_dense else work.copy(x, order=(0, 1, 2, 3))
        rows, arguments = out.shape[0] * out.shape[1], (x.buffer, out.buffer, x.shape[1:], window)
        return [*work.steps, Step.of(pool, *arguments, groups=rows, work=2 * x.nbytes)]


def pool(k: Builder, x: Address, out: Address, shape: Sequence[Size], window: Window) -> None:
    """A task makes one row of one image, with vectors along the channels."""
    (height, width, channels), (down, across, is_mean) = shape, window
    reduction, taps = Reduction("sum" if is_mean else "max", F32), down.taps * across.taps
    image, y = k.group // down.outputs(height), k.group % down.outputs(height)
    pixels = x.of(F32).at(image * height * width * channels)
    for position in k.range(0, across.outputs(width)):
        result = out.of(F32).at((k.group * across.outputs(width) + position) * channels)
        for channel, lanes in k.strips(0, channels, k.target.lanes(F32)):
            total = k.var(reduction.identity(k, lanes))
            for row in k.range(*down.reach(k, y, height)):
                line = k.var(reduction.identity(k, lanes))  # one long sum would drift
                for column in k.range(*across.reach(k, position, width)):
                    tap = pixels.at((row * width + column) * channels + channel).load(lanes)
                    line.set(reduction.combine(k, line.get(), tap))
                total.set(reduction.combine(k, total.get(), line.get()))
            result.at(channel).store(total / taps.to(F32) if is_mean else total.get())


def _lower(name: str, operands: Sequence[Shaped], window: Window | None) -> Window:
    """None stands for the mean of the whole plane."""
    height, width = operands[0].shape[2:]
    return window or Window(Axis(height, 1, 0), Axis(width, 1, 0), is_mean=True)


_POOL = Spelling("pool", Pool(), _lower)


class Pooling(Stackable):
    def __init__(self, node: Node) -> None:
        """Raises `Declined` for a pooling that stays PyTorch's."""
        value = example(node)
        if value.dtype != torch.float32 or value.ndim != 4 or value.requires_grad:
            raise Declined("stook pools only float32 batches that need no gradient")
        self._window = bound(POOLINGS[name_of(node)], node)
        super().__init__("pooling", [node])
        self.images = self.arrays = [0]

    def ours(self, inputs: tuple[Any, ...]) -> Tensor:
        return invoke(*self.call(inputs))

    def call(self, inputs: Any) -> tuple[Spelling, tuple[Any, ...], tuple[Tensor, ...]]:
        return _POOL, (self._window,), (inputs[0],)


def _max_pool2d(
    input: Node,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Window:
    if pair_of(dilation) != (1, 1) or ceil_mode or return_indices:
        raise Declined("stook pools without dilation, `ceil_mode` and indices")
    down, across = map(Axis, *map(pair_of, (kernel_size, stride or kernel_size, padding)))
    return Window(down, across)


def _adaptive_avg_pool2d(input: Node, output_size: Any) -> None:
    pixels = math.prod(map(typical, shape_of(input)[2:]))
    if output_size not in (1, (1, 1), [1, 1]) or not 0 < pixels <= _MOST_PIXELS:
        raise Declined("stook takes only the mean of a whole, small plane")


POOLINGS: dict[str, Any] = {"max_pool2d": _max_pool2d, "adaptive_avg_pool2d": _adaptive_avg_pool2d}
