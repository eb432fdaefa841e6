"""Direct convolution: the choice of a layout, any padding, and the contractions that result."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from stook.core.operation import View
from stook.dense.contraction.panels import Prepacked
from stook.dense.contraction.plan import Directives, plan_contraction
from stook.dense.conv import depthwise
from stook.dense.conv.geometry import FEW_CHANNELS, Convolution, Window, is_interleaved
from stook.dense.conv.planes import plan_planes
from stook.dense.loops import (
    GROUP,
    MAX_MARGIN,
    ZERO_BYTES,
    Contraction,
    axis,
    loop,
    margin_step,
    margins_at,
    reduction,
)
from stook.dense.schedule.api import CONV_LOOPS, PIXEL_LOOPS, PIXELS, Outline, mentions
from stook.dense.workspace import Workspace, permuted, sliced
from stook.ir import Target, larger, smaller
from stook.primitives.loops import ceil_div, merge

# Where small planes fill their tiles this badly, so many channels repay a change of layout.
_MAX_WASTE_PERCENT, _MANY_CHANNELS = 20, 128
_FEW_PLANES = 4


def loops_for(directives: Directives) -> Sequence[str]:
    return PIXEL_LOOPS if directives is None or mentions(directives, PIXELS) else CONV_LOOPS


def plan_direct(
    work: Workspace,
    conv: Convolution,
    directives: Directives = None,
    prepacked: Prepacked | None = None,
) -> None:
    out, is_depthwise = conv.out, False
    if conv.x.size and out.size and not work.target.is_gpu and directives is None:
        if (pointwise := _pointwise(conv, work.target)) is not None:
            plan_contraction(work, pointwise)
            return
        is_depthwise = depthwise.suits(conv, work.target)
        if not (is_depthwise and is_interleaved(out)) and (step := plan_planes(conv, work.target)):
            work.steps.append(step)
            return
        # A tile reads an image one number at a time, and so takes a few planes as they lie.
        if conv.x.shape[3] > _FEW_PLANES or conv.w.shape[0] > 1:
            conv = conv._replace(x=interleaved(work, conv.x))
        conv = with_channels_last(work, conv)
        conv = conv if prepacked or is_depthwise else _with_weights_for_vectors(work, conv)
    if is_depthwise:
        depthwise.plan_depthwise(work, conv)
    else:
        if out.size and not _can_check_margins(work, conv, directives):
            conv = padded(work, conv, conv.x.order)
        plan_contraction(work, contraction_of(conv, directives), directives, prepacked)
    work.assign(out, conv.out)


def _pointwise(conv: Convolution, target: Target) -> Contraction | None:
    """A 1x1 convolution of whole planes is weights times planes, with no change of layout."""
    x, w, out, windows, epilogue = conv
    steps = partial(epilogue.steps, out)
    is_pointwise = all(each == Window(each.size, each.size, 1, 1, 1, 0) for each in windows)
    pixels = merge(loop(x.shape[d], b=x.strides[d], out=steps(d)) for d in (1, 2))
    size = x.dtype.itemsize
    if (
        not is_pointwise
        or w.shape[0] > 1
        or [each.strides[1:3] for each in pixels] != [(size, size)]
    ):
        return None
    plane, tile = pixels[0].extent, 2 * target.vector_bytes // size
    is_large = min(w.shape[3:]) >= _MANY_CHANNELS and x.shape[0] > 1
    if is_large and 100 * (-plane % tile) > _MAX_WASTE_PERCENT * plane:
        return None
    axes = (
        axis("n", loop(x.shape[0], b=x.strides[0], out=steps(0))),
        axis("c", loop(w.shape[4], a=w.strides[4], out=steps(3))),
        axis("yx", *pixels),
        reduction("rc", loop(w.shape[3], a=w.strides[3], b=x.strides[3])),
    )
    views = w, x, out, *epilogue.operands
    return Contraction.of(axes, views, epilogue.formula)._replace(columns_vary=True)


def _with_weights_for_vectors(work: Workspace, conv: Convolution) -> Convolution:
    """Where vectors will not run along the filters, and so packing would not help."""
    w, lanes = conv.w, work.target.vector_bytes // conv.w.dtype.itemsize
    if conv.is_depthwise and w.strides[0] != w.dtype.itemsize:
        return conv._replace(w=work.copy(w, order=(1, 2, 3, 4, 0)))
    if 2 * w.shape[4] <= lanes <= w.shape[3] // 2 and w.strides[3] != w.dtype.itemsize:
        return conv._replace(w=work.copy(w, order=(0, 4, 1, 2, 3)))
    return conv


def _can_check_margins(work: Workspace, conv: Convolution, directives: Directives) -> bool:
    channels = conv.w.shape[0 if conv.is_depthwise else 3]
    outline = Outline(work.name, loops_for(directives), directives or ())
    return (
        not work.target.is_gpu
        and (outline.vector is None or outline.roots[outline.vector] in ("c", "rc"))
        and is_interleaved(conv.x)
        and (conv.is_depthwise or channels >= FEW_CHANNELS)
        and channels * conv.x.dtype.itemsize <= ZERO_BYTES
        and all(each.size + each.span + abs(each.before) < MAX_MARGIN for each in conv.windows)
    )


def contraction_of(conv: Convolution, directives: Directives) -> Contraction:
    (x, w, out, (down, across), epilogue), size = conv, conv.x.dtype.itemsize
    (xn, xy, xx, xc), (on, oy, ox, oc) = x.strides, (epilogue.steps(out, d) for d in range(4))
    (groups, _, _, channels, filters), (wg, wy, wx, wr, wc) = w.shape, w.strides
    margins, my, mx = None, 0, 0
    if (down.is_padded or across.is_padded) and out.size and w.size:
        margins = margins_at(-down.before, -across.before, down.size, across.size)
        my, mx = margin_step(0), margin_step(1)
    pixels = [
        loop(out.shape[0], a=xn, out=on),
        loop(down.outputs, a=xy * down.stride, out=oy, margins=my * down.stride),
        loop(across.outputs, a=xx * across.stride, out=ox, margins=mx * across.stride),
    ]
    # Under a short sum, to carry a tile on into the next row would cost as much as its products.
    goes_by_rows = conv.is_depthwise or (x.shape[3] <= _FEW_PLANES and across.taps > 1)
    if loops_for(directives) is CONV_LOOPS or (directives is None and goes_by_rows):
        outer = [axis(name, part) for name, part in zip("nyx", pixels, strict=True)]
    else:  # one part or all three, so that neither a batch nor an image of one has its own kernel
        merged = merge(pixels) or pixels[-1:]
        is_even = len(merged) == down.taps == across.taps == 1 and margins is None
        outer = [axis(PIXELS, *(merged if is_even else pixels))]
    group = loop(groups, a=xc * channels, b=wg, out=epilogue.steps(out, 3, filters))
    if conv.is_depthwise:
        outer.append(axis("c", group))
    else:
        columns = axis("c", loop(filters, b=wc, out=oc))
        outer = [*[axis(GROUP, group)] * (groups > 1), *outer, columns]
    taps = loop(across.taps, a=xx * across.dilation, b=wx, margins=mx * across.dilation)
    terms = loop(channels, a=xc if channels > 1 else size, b=wr)
    is_ours = loops_for(directives) is PIXEL_LOOPS or not mentions(directives or (), "rx")
    if 1 < channels < FEW_CHANNELS and is_ours and len(row := merge([taps, terms])) == 1:
        taps, terms = loop(1), row[0]
    sums = (
        reduction("ry", loop(down.taps, a=xy * down.dilation, b=wy, margins=my * down.dilation)),
        reduction("rx", taps),
        reduction("rc", terms),
    )
    corner = x.buffer.moved(-down.before * xy - across.before * xx if out.size and w.size else 0)
    views = x._replace(buffer=corner), w, out, *epilogue.operands
    return Contraction.of((*outer, *sums), views, epilogue.formula)._replace(margins=margins)


def with_channels_last(work: Workspace, conv: Convolution) -> Convolution:
    """Of the result and the epilogue's operands. The caller copies back an `out` that is new."""

    def arranged(view: View) -> View:
        return interleaved(work, view) if all(view.strides[1:]) else view

    out = conv.out
    conv = conv._replace(epilogue=conv.epilogue.with_each(arranged))
    return conv if is_interleaved(out) else conv._replace(out=work.array(out.shape, out.dtype))


def interleaved(work: Workspace, image: View) -> View:
    """With its channels last in memory, as they are among its axes."""
    return image if is_interleaved(image) else work.copy(image, order=(0, 1, 2, 3))


class _Run(NamedTuple):
    """Positions of a padded copy that hold the image's, from `source` on in steps of `step`."""

    target: int
    source: int
    length: int
    step: int


def padded(work: Workspace, conv: Convolution, order: tuple[int, ...]) -> Convolution:
    """The same convolution on a copy of the image with its zeros written out."""
    x = conv.x
    if not any(window.is_padded for window in conv.windows):
        return conv
    (down, rows), (across, columns) = map(_laid_out, conv.windows)
    copy = work.array((x.shape[0], down.size, across.size, x.shape[3]), x.dtype, order)
    if len(rows) == len(columns) == 1:
        for dimension, run in ((1, rows[0]), (2, columns[0])):
            end = run.target + run.length
            work.clear(sliced(copy, dimension, 0, run.target))
            work.clear(sliced(copy, dimension, end, copy.shape[dimension] - end))
    else:
        work.clear(copy)
    for runs in itertools.product(rows, columns):
        source, target = x, copy
        for dimension, run in enumerate(runs, 1):
            source = sliced(source, dimension, run.source, run.length, run.step)
            target = sliced(target, dimension, run.target, run.length)
        work.assign(target, source)
    return conv._replace(x=copy, windows=(down, across))


def _laid_out(window: Window) -> tuple[Window, list[_Run]]:
    """Where strides or dilation skip far more zeros than they read, each tap gets a run."""
    size, outputs, taps, stride, dilation, before = window
    if window.span <= 2 * size + outputs * taps:
        dense = window._replace(size=window.span, before=0)
        return dense, [*_inside(0, -before, window.span, 1, size)]
    runs = [_inside(r * outputs, r * dilation - before, outputs, stride, size) for r in range(taps)]
    return Window(outputs * taps, outputs, taps, 1, outputs, 0), [*itertools.chain(*runs)]


def _inside(target: int, source: int, count: int, step: int, size: int) -> Iterator[_Run]:
    first, last = larger(0, ceil_div(-source, step)), smaller(count, ceil_div(size - source, step))
    if first < last:
        yield _Run(target + first, source + first * step, last - first, step)


# The two gradients: of the weights, a contraction; of the image, convolutions.


def plan_weight_gradient(work: Workspace, conv: Convolution) -> None:
    """Writes `w`, from `x` and the gradient in `out`: the pixels are now the sum."""
    if conv.w.size == 0 or conv.out.size == 0:
        work.clear(conv.w)
        return
    is_along_x = _sums_along_x(conv, work.target)
    is_depthwise = conv.is_depthwise and not is_along_x
    if not (work.target.is_gpu or is_along_x):
        conv = conv._replace(x=interleaved(work, conv.x), out=interleaved(work, conv.out))
    x, w, gradient, (down, across), _ = padded(work, conv, conv.x.order)
    (groups, _, _, channels, filters), (xn, xy, xx, xc) = w.shape, x.strides
    sums = w if work.target.is_gpu else work.array(w.shape, w.dtype, (1, 2, 3, 0, 4))
    (wg, wy, wx, wr, wc), (gn, gy, gx, gc) = sums.strides, gradient.strides
    taps = [
        loop(down.taps, a=xy * down.dilation, out=[wy]),
        loop(across.taps, a=xx * across.dilation, out=[wx]),
        loop(channels, a=xc, out=[wr]),
    ]
    rows = axis("taps", *(merge(taps) or [loop(1)]))
    group = loop(groups, a=xc * channels, b=gc * filters, out=[wg])
    columns = axis("c", group if is_depthwise else loop(filters, b=gc, out=[wc]))
    pixels = (
        reduction("n", loop(x.shape[0], a=xn, b=gn)),
        reduction("y", loop(down.outputs, a=xy * down.stride, b=gy)),
        reduction("x", loop(across.outputs, a=xx * across.stride, b=gx)),
    )
    axes = (*[axis(GROUP, group)] * (not is_depthwise), rows, columns, *pixels)
    plan_contraction(work, Contraction(axes, (x.buffer, gradient.buffer, sums.buffer), w.dtype))
    work.assign(w, sums)


def _sums_along_x(conv: Convolution, target: Target) -> bool:
    """Whether planes with few filters are better left as they lie, with the vectors along x."""
    size, across = conv.x.dtype.itemsize, conv.windows[1]
    lanes = target.vector_bytes // size
    is_planar = conv.x.strides[2] * across.stride == conv.out.strides[2] == size
    return is_planar and 2 * conv.w.shape[4] <= lanes <= across.outputs // 2


class _Phase(NamedTuple):
    """The positions start, start + stride, ... of an image, and the taps that read them."""

    start: int
    stride: int
    last_tap: int
    tap_step: int
    window: Window  # over the gradient


def input_gradient(work: Workspace, conv: Convolution) -> Iterator[Convolution]:
    """Convolutions of the gradient in `out`, by mirrored weights, that together write `x`.

    With a stride, each residue of the position meets its own taps, so no zeros are multiplied.
    """
    phases = [list(_phases(window)) for window in conv.windows]
    counts = (min(window.stride, window.size) for window in conv.windows)
    if conv.out.size == 0 or any(len(own) < n for own, n in zip(phases, counts, strict=True)):
        work.clear(conv.x)
    if math.prod(map(len, phases)) > 1 and not work.target.is_gpu:
        conv = conv._replace(out=interleaved(work, conv.out))  # or each phase would
    for pair in itertools.product(*phases) if conv.out.size and conv.x.size else ():
        x, w = conv.x, permuted(conv.w, (0, 1, 2, 4, 3))
        for dimension, phase in enumerate(pair, 1):
            x = sliced(x, dimension, phase.start, phase.window.outputs, phase.stride)
            w = sliced(w, dimension, phase.last_tap, phase.window.taps, -phase.tap_step)
        yield Convolution(conv.out, w, x, tuple(phase.window for phase in pair))


def _phases(window: Window) -> Iterator[_Phase]:
    size, outputs, taps, stride, dilation, before = window
    tap_step = stride // math.gcd(stride, dilation)
    for first in range(min(taps, tap_step)):
        start, count = (first * dilation - before) % stride, ceil_div(taps - first, tap_step)
        last = first + (count - 1) * tap_step
        if start < size:
            reach = (last * dilation - before - start) // stride
            spacing, positions = tap_step * dilation // stride, ceil_div(size - start, stride)
            mirrored = Window(outputs, positions, count, 1, spacing, reach)
            yield _Phase(start, stride, last, tap_step, mirrored.simplified())
