"""A convolution's sizes: `conv2d`'s arguments checked, and its operands as planners take them.

There an image's axes are always (n, y, x, channel), and the weights' (group, ry, rx, rc, c),
however they lie in memory.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from stook.core.arguments import as_int, check_choice, holds
from stook.core.operation import Shape, View
from stook.dense.epilogue import Epilogue
from stook.dense.workspace import permuted
from stook.ir import Address, Size, larger

ALGORITHMS = ("auto", "direct", "winograd")
CHANNELS_LAST = (0, 2, 3, 1)  # the order in memory of the axes of an NCHW image
MAX_SPACING = 2**31 - 1  # of a stride, a dilation or padding, so that no offset overflows
_AXES = {
    "NHWC": {"x": "n y x in", "y": "n y x out", "w": "y x in out"},
    "NCHW": {"x": "n in y x", "y": "n out y x", "w": "out in y x"},
}
# With fewer channels than this, a pass over them is too short to repay checking each tap for
# padding. The image is copied inside zeros, and a whole row of taps becomes one loop. Nor do they
# repay a change of layout, or Winograd's transforms.
FEW_CHANNELS = 16


class Window(NamedTuple):
    """Along one dimension, output i's tap r reads position i * stride + r * dilation - before."""

    size: int
    outputs: int
    taps: int
    stride: int
    dilation: int
    before: int

    @property
    def span(self) -> int:
        return (self.outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    @property
    def after(self) -> int:
        return self.span - self.before - self.size

    @property
    def is_padded(self) -> bool:
        return self.before > 0 or self.after > 0

    def simplified(self) -> Window:
        """Steps that are never taken may be of any size, and must not reach a kernel."""
        return self._replace(
            stride=self.stride if self.outputs > 1 else 1,
            dilation=self.dilation if self.taps > 1 else 1,
        )


class Convolution(NamedTuple):
    x: View
    w: View
    out: View
    windows: tuple[Window, ...]
    epilogue: Epilogue = Epilogue()

    @property
    def is_depthwise(self) -> bool:
        return self.w.shape[0] > 1 and self.w.shape[3:] == (1, 1)


class Strided(NamedTuple):
    """An image or weights, as a kernel takes them."""

    address: Address
    strides: tuple[Size, ...]

    @staticmethod
    def of(view: View) -> Strided:
        return Strided(view.buffer, view.strides)


def is_interleaved(image: View) -> bool:
    return image.shape[3] <= 1 or image.strides[3] == image.dtype.itemsize


class Geometry(NamedTuple):
    layout: str
    images: int
    size: tuple[int, ...]
    groups: int
    channels: int  # into one group
    filters: int  # out of one group
    taps: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    before: tuple[int, ...]
    outputs: tuple[int, ...]

    @property
    def suits_winograd(self) -> bool:
        return self.taps == (3, 3) and self.stride == self.dilation == (1, 1)

    @property
    def channel_axes(self) -> tuple[int, int]:
        """Those of x and w that are summed over."""
        return self.axis("x", "in"), self.axis("w", "in")

    def axis(self, role: str, name: str) -> int:
        return _AXES[self.layout][role].split().index(name)

    def shape_of(self, role: str) -> Shape:
        y, x = {"x": self.size, "w": self.taps, "y": self.outputs}[role]
        channels = self.channels * (self.groups if role == "x" else 1)
        sizes = {
            "n": self.images,
            "y": y,
            "x": x,
            "in": channels,
            "out": self.filters * self.groups,
        }
        return tuple(sizes[name] for name in _AXES[self.layout][role].split())

    def convolution(self, x: View, w: View, y: View, epilogue: Epilogue) -> Convolution:
        def arranged(view: View, role: str = "y") -> View:
            return permuted(view, [self.axis(role, name) for name in _AXES["NHWC"][role].split()])

        x, w, y = map(arranged, (x, w, y), "xwy")
        w = w._replace(
            shape=(self.groups, *w.shape[:3], self.filters),
            strides=(w.strides[3] * self.filters, *w.strides),
        )
        fields = (self.size, self.outputs, self.taps, self.stride, self.dilation, self.before)
        windows = tuple(each.simplified() for each in map(Window, *fields))
        return Convolution(x, w, y, windows, epilogue.with_each(arranged))


def as_options(
    name: str, stride: Any, padding: Any, dilation: Any, groups: Any, layout: Any, algorithm: Any
) -> tuple[Any, ...]:
    """In a form that can key a plan: 1.0 and True must not pass for the 1 that came before."""
    if not type(stride) is type(dilation) is type(groups) is int:
        stride, dilation = _as_ints(name, "stride", stride), _as_ints(name, "dilation", dilation)
        groups = as_int(name, "groups", groups)
    if type(padding) is not int and not isinstance(padding, str):
        padding = _as_ints(name, "padding", padding, depth=2)
    if type(algorithm) is not str or algorithm not in ALGORITHMS:
        check_choice(name, "algorithm", algorithm, ALGORITHMS)
    return stride, padding, dilation, groups, layout, algorithm


def _as_ints(name: str, what: str, value: Any, depth: int = 1) -> Any:
    if not (depth and (isinstance(value, tuple | list) or getattr(value, "ndim", 0))):
        return as_int(name, what, value)
    if len(value) != 2:
        raise ValueError(f"{name}: {what} is {value!r}, but must be an integer or a pair")
    return tuple(_as_ints(name, what, item, depth - 1) for item in value)


def _pair(name: str, what: str, value: Any, least: int) -> tuple[int, ...]:
    pair = value if isinstance(value, tuple) else (value, value)
    if not all(least <= each <= MAX_SPACING for each in pair):
        raise ValueError(f"{name}: {what} is {value}, but must be from {least} to {MAX_SPACING:,}")
    return pair


def geometry_of(
    name: str,
    x: Shape,
    w: Shape,
    bias: Shape | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    layout: str,
) -> Geometry:
    check_choice(name, "layout", layout, tuple(_AXES))
    shapes = functools.partial("x has shape {} and w has shape {}".format, x, w)
    names = _AXES[layout]
    if len(x) != 4 or len(w) != 4:
        raise ValueError(
            f"{name}: {shapes()}, but {layout} takes ({names['x']}) and ({names['w']})"
        )
    image, filters = (dict(zip(names[r].split(), s, strict=True)) for r, s in (("x", x), ("w", w)))
    if groups < 1 or not holds(filters["out"] % groups == 0):
        raise ValueError(
            f"{name}: groups is {groups}, but must be 1 or more and divide the {filters['out']} "
            f"output channels; {shapes()}"
        )
    if not holds(image["in"] == filters["in"] * groups):
        raise ValueError(
            f"{name}: {shapes()}, so in {layout} x has {image['in']} channels, but w takes "
            f"{filters['in']}" + f" for each of {groups} groups" * bool(groups > 1)
        )
    if bias is not None and not (len(bias) == 1 and holds(bias[0] == filters["out"])):
        raise ValueError(
            f"{name}: bias has shape {bias} and w has shape {w}, which needs ({filters['out']},)"
        )
    size, taps = (image["y"], image["x"]), (filters["y"], filters["x"])
    stride, dilation = _pair(name, "stride", stride, 1), _pair(name, "dilation", dilation, 1)
    reach = [(count - 1) * step + 1 for count, step in zip(taps, dilation, strict=True)]
    sides = _sides(name, padding, size, reach, stride)
    room = [extent + sum(own) - r for extent, own, r in zip(size, sides, reach, strict=True)]
    if not all(holds(each >= 0) for each in room) or not all(holds(each > 0) for each in taps):
        raise ValueError(
            f"{name}: {shapes()}, but a filter must have a tap, and with dilation {dilation} must "
            f"fit inside the image with padding {sides}"
        )
    outputs = tuple(each // step + 1 for each, step in zip(room, stride, strict=True))
    counts = groups, filters["in"], filters["out"] // groups
    before = (sides[0][0], sides[1][0])
    return Geometry(layout, image["n"], size, *counts, taps, stride, dilation, before, outputs)


def _sides(
    name: str, padding: Any, size: Shape, reach: list[int], stride: Shape
) -> tuple[tuple[int, ...], ...]:
    if isinstance(padding, str):
        check_choice(name, "padding", padding, ("same", "valid"))
        if padding == "same":  # as many outputs as the stride leaves of the image
            triples = zip(size, reach, stride, strict=True)
            totals = [larger(own - 1 - (extent - 1) % step, 0) for extent, own, step in triples]
            return tuple((total // 2, total - total // 2) for total in totals)
        padding = 0
    pair = padding if isinstance(padding, tuple) else (padding, padding)
    return tuple(_pair(name, "padding", each, 0) for each in pair)
