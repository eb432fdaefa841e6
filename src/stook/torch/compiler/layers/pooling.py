"""Max pooling of channels-last images. PyTorch's also finds each maximum's place, and is slow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from stook.core.dispatch import invoke
from stook.core.operation import Declined, Operation, Shape, Shaped, Site, Spelling, Tensor, View
from stook.dense.workspace import Workspace, permuted
from stook.ir import F32, Address, Builder, Size, Step
from stook.primitives.reductions import Reduction
from stook.runtime.program import Program
from stook.torch.compiler.layers.stacks import CHANNELS_LAST, Stackable
from stook.torch.compiler.nodes import bound, example, pair_of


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


Window = tuple[Axis, Axis]


class MaxPool(Operation[Window]):
    """Of float32 (images, channels, height, width). The result has its channels last in memory."""

    name = "max_pool"

    def result(self, window: Window, operands: Sequence[Shaped]) -> Shaped:
        (images, channels, *plane), dtype = operands[0]
        return Shaped((images, channels, *map(Axis.outputs, window, plane)), dtype)

    def order(self, window: Window, operands: Sequence[View]) -> Shape:
        return CHANNELS_LAST

    def program(self, window: Window, site: Site) -> Program:
        x, out = (permuted(view, CHANNELS_LAST) for view in (*site.operands, site.result))
        work = Workspace(self.name, site.scratch, site.target)
        x = x if x.is_dense else work.copy(x, order=(0, 1, 2, 3))
        rows, arguments = out.shape[0] * out.shape[1], (x.buffer, out.buffer, x.shape[1:], window)
        return [*work.steps, Step.of(max_pool, *arguments, groups=rows, work=2 * x.nbytes)]


def max_pool(k: Builder, x: Address, out: Address, shape: Sequence[Size], window: Window) -> None:
    """A task makes one row of one image, with vectors along the channels."""
    (height, width, channels), (down, across), largest = shape, window, Reduction("max", F32)
    image, y = k.group // down.outputs(height), k.group % down.outputs(height)
    pixels = x.of(F32).at(image * height * width * channels)
    for position in k.range(0, across.outputs(width)):
        result = out.of(F32).at((k.group * across.outputs(width) + position) * channels)
        for channel, lanes in k.strips(0, channels, k.target.lanes(F32)):
            best = k.var(largest.identity(k, lanes))
            for row in k.range(*down.reach(k, y, height)):
                for column in k.range(*across.reach(k, position, width)):
                    tap = pixels.at((row * width + column) * channels + channel).load(lanes)
                    best.set(largest.combine(k, best.get(), tap))
            result.at(channel).store(best.get())


_MAX_POOL = Spelling("max_pool2d", MaxPool())


class Pooling(Stackable):
    def __init__(self, node: Node) -> None:
        """Raises `Declined` for a pooling that stays PyTorch's."""
        value, (_, self._window) = example(node), bound(_max_pool2d, node)
        if value.dtype != torch.float32 or value.ndim != 4 or value.requires_grad:
            raise Declined("stook pools only float32 batches that need no gradient")
        super().__init__("pooling", [node])
        self.images = self.arrays = [0]

    def ours(self, inputs: tuple[Any, ...]) -> Tensor:
        return invoke(*self.call(inputs))

    def call(self, inputs: Any) -> tuple[Spelling, tuple[Any, ...], tuple[Tensor, ...]]:
        return _MAX_POOL, (self._window,), (inputs[0],)


def _max_pool2d(
    input: Node,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> tuple[Node, Window]:
    if pair_of(dilation) != (1, 1) or ceil_mode or return_indices:
        raise Declined("stook pools without dilation, `ceil_mode` and indices")
    down, across = map(Axis, *map(pair_of, (kernel_size, stride or kernel_size, padding)))
    return input, (down, across)
