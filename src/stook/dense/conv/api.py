"""`conv2d` and its two gradients: their shapes, the choice of algorithm, and their rules.

The three are one sum over (x, w, y), each solved for another of the three. So the gradients of
any one are the other two.
"""

# mypy: no-warn-return-any
from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from stook.core.annotations import ArrayLike, Kind
from stook.core.autograd import autocast
from stook.core.dispatch import invoke
from stook.core.operation import (
    Array,
    Saved,
    Shape,
    Shaped,
    Site,
    Spelling,
    Tensor,
    View,
    dtype_named,
)
from stook.core.public import public
from stook.core.rules import each_of
from stook.dense.contraction.panels import Prepacked
from stook.dense.conv import winograd
from stook.dense.conv.direct import input_gradient, loops_for, plan_direct, plan_weight_gradient
from stook.dense.conv.geometry import (
    CHANNELS_LAST,
    FEW_CHANNELS,
    Convolution,
    Geometry,
    as_options,
    geometry_of,
)
from stook.dense.epilogue import Epilogue
from stook.dense.operation import Fused, Fusion, check_broadcasts, fusion_of
from stook.dense.pairs import PAIRS, can_pair, in_pairs
from stook.dense.schedule.api import Outline, Schedule, text_of
from stook.dense.weights import Packed, operands_of
from stook.dense.workspace import Workspace
from stook.formula.promotion import rules_for
from stook.ir import Target

ROLES = ("x", "w", "y")


class Convolving(NamedTuple):
    fusion: Fusion
    geometry: Geometry
    algorithm: str
    solves: str = "y"  # the result; the operands are the other two, in order

    @property
    def given(self) -> list[str]:
        return [role for role in ROLES if role != self.solves]

    def plain(self, solves: str, has_bias: bool = False) -> Convolving:
        return Convolving(
            Fusion(self.fusion.dtype, has_bias), self.geometry, self.algorithm, solves
        )


class Convolve(Fused[Convolving]):
    name = "conv2d"

    def result(self, how: Convolving, operands: Sequence[Shaped]) -> Shaped:
        return Shaped(how.geometry.shape_of(how.solves), dtype_named(how.fusion.dtype))

    def order(self, how: Convolving, operands: Sequence[View]) -> Shape | None:
        """As in PyTorch, an image with its channels last in memory gives another."""
        image = operands[how.solves == "x"]
        if how.solves == "w" or how.geometry.layout == "NHWC" or image.is_dense:
            return None
        return CHANNELS_LAST if image.strides[1] == image.dtype.itemsize else None

    def as_read(self, how: Convolving, work: Workspace, site: Site, out: View) -> Sequence[View]:
        x, w, *_ = site.operands
        if how.solves == "y" and suits_pairs(how, site.operands, work.target):
            if how.fusion.form is None:
                conv = how.geometry.convolution(x, w, out, Epilogue())
                is_paired = not winograd_outputs(work.target, conv, how, False, may_pair=True)
            else:
                is_paired = site.operands[-1].dtype == PAIRS and how.algorithm != "winograd"
            if is_paired:
                return list(map(partial(in_pairs, work), (x, w), how.geometry.channel_axes))
        return [work.typed(view, out.dtype) for view in (x, w)]

    def plan(
        self,
        how: Convolving,
        work: Workspace,
        site: Site,
        a: View,
        b: View,
        out: View,
        end: Epilogue,
    ) -> None:
        views = dict(zip((*how.given, how.solves), (a, b, out), strict=True))
        conv = how.geometry.convolution(views["x"], views["w"], views["y"], end)
        if how.solves == "w":
            plan_weight_gradient(work, conv)
        elif how.solves == "x":
            for phase in input_gradient(work, conv):
                _plan(work, phase, how, None)
        else:
            _plan(work, conv, how, Prepacked.find(how.fusion.form, site, purpose(how), b))

    def again(self, how: Convolving, saved: Saved, a: Tensor, b: Tensor, *bias: Tensor) -> Tensor:
        return invoke(_AGAIN, (how.plain(how.solves, bool(bias)),), (a, b, *bias))

    def axes_after_bias(self, how: Convolving) -> int:
        return 3 - how.geometry.axis("y", "out")

    def transposes(
        self, how: Convolving, saved: Saved, a: Tensor, b: Tensor, gradient: Tensor
    ) -> list[Tensor | None]:
        known = dict(zip((*how.given, how.solves), (a, b, gradient), strict=True))
        found: list[Tensor | None] = []
        for role, is_wanted in zip(how.given, saved.wanted, strict=False):
            other = how.plain(role)
            operands = map(known.get, other.given)
            found.append(self.again(other, saved, *operands) if is_wanted else None)
        if how.fusion.has_bias and saved.wanted[2]:
            found.append(gradient.sum([a for a in range(4) if a != how.geometry.axis("y", "out")]))
        return found

    def batch(
        self, how: Convolving, operands: Sequence[Tensor], batched: Sequence[bool], size: int
    ) -> Tensor:
        """Calls that share their weights are one larger batch; others are groups."""
        geometry, roles = how.geometry, [*how.given, *["bias"] * how.fusion.has_bias]
        moving = {role for role, is_batched in zip(roles, batched, strict=False) if is_batched}
        as_groups = how.solves == "w" or bool(moving & {"w", "bias"})

        def place(role: str) -> int:
            if role == "bias" or not as_groups:
                return 0
            return geometry.axis(role, "in" if role == "x" else "out")

        joined = []
        for role, operand in zip(roles, operands, strict=False):
            if as_groups or role in moving:
                operand = operand if role in moving else operand.expand(size, *operand.shape)
                operand = operand.movedim(0, place(role)).flatten(place(role), place(role) + 1)
            joined.append(operand)
        larger = geometry._replace(
            groups=geometry.groups * (size if as_groups else 1),
            images=geometry.images * (1 if as_groups else size),
        )
        again = how._replace(fusion=how.fusion._replace(form=None), geometry=larger)
        result, axis = invoke(_AGAIN, (again,), tuple(joined)), place(how.solves)
        sizes = size, geometry.shape_of(how.solves)[axis]
        return each_of(result, lambda each: each.unflatten(axis, sizes).movedim(axis, 0))


def purpose(how: Convolving) -> str:
    return f"conv2d {how.geometry.layout} {how.geometry.groups}"


def suits_pairs(how: Convolving, operands: Sequence[Shaped | View], target: Target) -> bool:
    channels = how.geometry.channels
    return can_pair(operands, how.fusion.dtype, channels, target) and channels >= 2 * FEW_CHANNELS


def winograd_outputs(
    target: Target, conv: Convolution, how: Convolving, is_packed: bool, may_pair: bool = False
) -> int:
    """The side of the output tile, or 0 to convolve directly."""
    if how.algorithm == "direct" or target.is_gpu or not (conv.x.size and conv.out.size):
        return 0
    if not how.geometry.suits_winograd or conv.out.dtype.kind != "f" or conv.x.dtype == PAIRS:
        return 0
    return winograd.choose_outputs(conv, target, is_packed, how.algorithm == "winograd", may_pair)


def _plan(work: Workspace, conv: Convolution, how: Convolving, prepacked: Prepacked | None) -> None:
    outputs = winograd_outputs(work.target, conv, how, False)
    if prepacked and prepacked.form.winograd:
        is_whole = prepacked.array.size == winograd.packed_size(conv, prepacked.form)
        if is_whole and winograd_outputs(
            work.target, conv, how._replace(algorithm="winograd"), True
        ):
            outputs = prepacked.form.winograd if how.algorithm != "direct" else 0
        prepacked = prepacked if is_whole and outputs else None
    elif prepacked and outputs:
        outputs, prepacked = (0, prepacked) if how.algorithm == "auto" else (outputs, None)
    if outputs:
        winograd.plan_winograd(work, conv, outputs, prepacked, how.algorithm == "auto")
    else:
        plan_direct(work, conv, how.fusion.directives, prepacked)


def _lower(
    name: str, operands: Sequence[Shaped], options: tuple[Any, ...], *rest: Any
) -> Convolving:
    fusion, (*spacing, algorithm) = fusion_of(name, operands, *rest), options
    bias = operands[2].shape if fusion.has_bias else None
    geometry = geometry_of(name, operands[0].shape, operands[1].shape, bias, *spacing)
    if not fusion.has_bias:
        check_broadcasts(name, fusion, operands, geometry.shape_of("y"))
    if fusion.directives is not None:
        if algorithm == "winograd":
            raise ValueError(f'{name}: a schedule implies "direct", but algorithm is "winograd"')
        Outline(name, loops_for(fusion.directives), fusion.directives)
        algorithm = "direct"
    if algorithm == "winograd":
        if not geometry.suits_winograd:
            raise ValueError(
                f"{name}: Winograd needs 3x3 filters with stride and dilation 1, but they are "
                f"{geometry.taps}, with stride {geometry.stride} and dilation {geometry.dilation}"
            )
        if dtype_named(fusion.dtype).kind in "biu":
            raise TypeError(f"{name}: Winograd divides, so it needs floats, not {fusion.dtype}")
    return Convolving(fusion, geometry, algorithm)


_AGAIN = Spelling("conv2d", Convolve())
CONV2D = Spelling("conv2d", _AGAIN.operation, _lower)


def conv2d(
    x: ArrayLike[Kind],
    w: ArrayLike[Kind] | Packed,
    bias: Array | None = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | str | Sequence[int] | Sequence[Sequence[int]] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    activation: str | None = None,
    layout: str = "NHWC",
    algorithm: str = "auto",
    schedule: Schedule | None = None,
    out: Array | None = None,
) -> Kind:
    """Convolve a batch of images with filters, and apply a bias and an activation in the same pass.

    >>> stook.conv2d(np.ones((1, 3, 3, 2)), np.ones((3, 3, 2, 1)), padding="same")[0, :, :, 0]
    array([[ 8., 12.,  8.],
           [12., 18., 12.],
           [ 8., 12.,  8.]])

    Args:
        x: The images: (images, height, width, channels), or (images, channels, height, width) in
            NCHW.
        w: The filters: (height, width, in, out), or (out, in, height, width) in NCHW, where `in` is
            one group's channels. They may be from `pack`.
        bias: One number for each output channel.
        stride: The step between windows: an int or a pair.
        padding: An int, a pair, ((top, bottom), (left, right)), "valid", or "same", which gives
            ceil(size / stride) outputs.
        dilation: The step between a filter's taps: an int or a pair.
        groups: The number of independent groups of channels; for a depthwise layer, the channels.
        activation: None, "relu", "elu", "gelu", "silu" or "tanh", which is applied after the bias.
        layout: "NHWC", or "NCHW" as in PyTorch.
        algorithm: "auto", "direct", or "winograd" for 3x3 filters with stride and dilation 1.
        schedule: A `Schedule` for the loops on the CPU, in place of the default.
        out: An array to write the result to.
    """
    operands, form = operands_of(x, w) if bias is None else operands_of(x, w, bias)
    text = None if schedule is None else text_of("conv2d", schedule)
    options = (stride, padding, dilation, groups, layout, algorithm)
    return _conv2d(*operands, options=options, fused=(activation, text, form), out=out)


@public
def _conv2d(
    *operands: Array, options: tuple[Any, ...], fused: tuple[Any, ...], out: Array | None
) -> Array:
    if out is None:  # panels hold float32 for half precision too
        operands = autocast.cast("conv2d", "lower", operands, fused[-1] is not None)
    checked, rules = as_options("conv2d", *options), rules_for(*operands[:2])
    return invoke(CONV2D, (checked, *fused, rules), operands, out)
