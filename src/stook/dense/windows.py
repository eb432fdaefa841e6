"""A convolution and its two gradients as contractions, and the zeros around an image.

Here an image's axes are always (n, y, x, channel), and the weights' (group, ry, rx, rc, c),
however they lie in memory.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stook.core.operation import View
from stook.dense.contraction import (
    MAX_MARGIN,
    ZERO_BYTES,
    Contraction,
    axis,
    loop,
    margin_step,
    margins_at,
    reduction,
)
from stook.dense.planner import Directives, Prepacked, plan_contraction
from stook.dense.schedule import CONV_LOOPS, PIXEL_LOOPS, PIXELS, Outline, mentions
from stook.dense.workspace import Workspace, permuted, sliced
from stook.primitives.loops import ceil_div, merge

# With fewer channels than this, a pass over them is too short to repay checking each tap for
# padding. The image is copied inside zeros, and a whole row of taps becomes one loop.
FEW_CHANNELS = 16
CHANNELS_LAST = (0, 1, 2, 3)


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
    def is_padded(self) -> bool:
        return self.before > 0 or self.span - self.before > self.size

    def simplified(self) -> Window:
        """Steps that are never taken may be of any size, and must not reach a kernel."""
        return self._replace(
            stride=self.stride if self.outputs > 1 else 1,
            dilation=self.dilation if self.taps > 1 else 1,
        )


class Convolution(NamedTuple):
    x: View
    w: View
    bias: View | None
    out: View
    windows: tuple[Window, ...]
    activation: str | None = None

    @property
    def is_depthwise(self) -> bool:
        return self.w.shape[0] > 1 and self.w.shape[3:] == (1, 1)


def loops_for(directives: Directives) -> Sequence[str]:
    return PIXEL_LOOPS if directives is None or mentions(directives, PIXELS) else CONV_LOOPS


def plan_direct(
    work: Workspace,
    job: Convolution,
    directives: Directives = None,
    prepacked: Prepacked | None = None,
) -> None:
    out = job.out
    if job.x.size and out.size and not work.target.is_gpu and directives is None:
        if (planar := _planar(job)) is not None:
            plan_contraction(work, planar)
            return
        job = with_channels_last(work, job)
        job = job if prepacked else _with_weights_for_vectors(work, job)
    if out.size and not _can_check_margins(work, job, directives):
        job = _padded(work, job, job.x.order)
    plan_contraction(work, contraction_of(job, directives), directives, prepacked)
    if job.out is not out:
        work.assign(out, job.out)


def _planar(job: Convolution) -> Contraction | None:
    """A 1x1 convolution of whole planes is weights times planes, with no change of layout."""
    x, w, bias, out, windows, activation = job
    is_pointwise = all(each == Window(each.size, each.size, 1, 1, 1, 0) for each in windows)
    pixels = merge(loop(x.shape[d], b=x.strides[d], out=out.strides[d]) for d in (1, 2))
    size, bc = x.dtype.itemsize, bias.strides[0] if bias else 0
    if (
        not is_pointwise
        or w.shape[0] > 1
        or [each.strides[1:3] for each in pixels] != [(size, size)]
    ):
        return None
    axes = (
        axis("n", loop(x.shape[0], b=x.strides[0], out=out.strides[0])),
        axis("c", loop(w.shape[4], a=w.strides[4], out=out.strides[3], bias=bc)),
        axis("yx", *pixels),
        reduction("rc", loop(w.shape[3], a=w.strides[3], b=x.strides[3])),
    )
    buffers = (w.buffer, x.buffer, out.buffer, bias.buffer if bias else None)
    return Contraction(axes, buffers, out.dtype, activation)


def _with_weights_for_vectors(work: Workspace, job: Convolution) -> Convolution:
    """Where vectors will not run along the filters, and so packing would not help."""
    w, lanes = job.w, work.target.vector_bytes // job.w.dtype.itemsize
    if job.is_depthwise and w.strides[0] != w.dtype.itemsize:
        return job._replace(w=work.copy(w, order=(1, 2, 3, 4, 0)))
    if 2 * w.shape[4] <= lanes <= w.shape[3] // 2 and w.strides[3] != w.dtype.itemsize:
        return job._replace(w=work.copy(w, order=(0, 4, 1, 2, 3)))
    return job


def with_channels_last(work: Workspace, job: Convolution) -> Convolution:
    """Vectors run along the channels. If `out` is replaced, the caller must copy it back."""
    x, out = job.x, job.out
    if not _is_interleaved(x):
        job = job._replace(x=work.copy(x, order=CHANNELS_LAST))
    return job if _is_interleaved(out) else job._replace(out=work.array(out.shape, out.dtype))


def _is_interleaved(image: View) -> bool:
    return image.shape[3] <= 1 or image.strides[3] == image.dtype.itemsize


def _can_check_margins(work: Workspace, job: Convolution, directives: Directives) -> bool:
    channels = job.w.shape[0 if job.is_depthwise else 3]
    outline = Outline(work.name, loops_for(directives), directives or ())
    return (
        not work.target.is_gpu
        and (outline.vector is None or outline.roots[outline.vector] in ("c", "rc"))
        and _is_interleaved(job.x)
        and (job.is_depthwise or channels >= FEW_CHANNELS)
        and channels * job.x.dtype.itemsize <= ZERO_BYTES
        and all(each.size + each.span + abs(each.before) < MAX_MARGIN for each in job.windows)
    )


def contraction_of(job: Convolution, directives: Directives) -> Contraction:
    (x, w, bias, out, (down, across), activation), size = job, job.x.dtype.itemsize
    (xn, xy, xx, xc), (on, oy, ox, oc) = x.strides, out.strides
    (groups, _, _, channels, filters), (wg, wy, wx, wr, wc) = w.shape, w.strides
    bc, margins, my, mx = bias.strides[0] if bias else 0, None, 0, 0
    if (down.is_padded or across.is_padded) and out.size and w.size:
        margins = margins_at(-down.before, -across.before, down.size, across.size)
        my, mx = margin_step(0), margin_step(1)
    pixels = [
        loop(out.shape[0], a=xn, out=on),
        loop(down.outputs, a=xy * down.stride, out=oy, margins=my * down.stride),
        loop(across.outputs, a=xx * across.stride, out=ox, margins=mx * across.stride),
    ]
    if loops_for(directives) is CONV_LOOPS or (directives is None and job.is_depthwise):
        outer = [axis(name, part) for name, part in zip("nyx", pixels, strict=True)]
    else:  # either one part or all three, so that a batch of one needs no kernel of its own
        is_even = len(merged := merge(pixels)) == 1 and margins is None
        outer = [axis(PIXELS, *(merged if is_even else pixels))]
    group = loop(groups, a=xc * channels, b=wg, out=oc * filters, bias=bc * filters)
    if job.is_depthwise:
        outer.append(axis("c", group))
    else:
        columns = axis("c", loop(filters, b=wc, out=oc, bias=bc))
        outer = [*[axis("(group)", group)] * (groups > 1), *outer, columns]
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
    buffers = (corner, w.buffer, out.buffer, bias.buffer if bias else None)
    return Contraction((*outer, *sums), buffers, out.dtype, activation, margins)


class _Run(NamedTuple):
    """Positions of a padded copy that hold the image's, from `source` on in steps of `step`."""

    target: int
    source: int
    length: int
    step: int


def _padded(work: Workspace, job: Convolution, order: tuple[int, ...]) -> Convolution:
    """The same convolution on a copy of the image with its zeros written out."""
    x = job.x
    if not any(window.is_padded for window in job.windows):
        return job
    (down, rows), (across, columns) = map(_laid_out, job.windows)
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
    return job._replace(x=copy, windows=(down, across))


def _laid_out(window: Window) -> tuple[Window, list[_Run]]:
    """Where strides or dilation skip far more zeros than they read, each tap gets a run."""
    size, outputs, taps, stride, dilation, before = window
    if window.span <= 2 * size + outputs * taps:
        dense = window._replace(size=window.span, before=0)
        return dense, [*_inside(0, -before, window.span, 1, size)]
    runs = [_inside(r * outputs, r * dilation - before, outputs, stride, size) for r in range(taps)]
    return Window(outputs * taps, outputs, taps, 1, outputs, 0), [*itertools.chain(*runs)]


def _inside(target: int, source: int, count: int, step: int, size: int) -> Iterator[_Run]:
    first, last = max(0, ceil_div(-source, step)), min(count, ceil_div(size - source, step))
    if first < last:
        yield _Run(target + first, source + first * step, last - first, step)


def plan_weight_gradient(work: Workspace, job: Convolution) -> None:
    """Writes `w`, from `x` and the gradient in `out`: the pixels are now the sum."""
    if job.w.size == 0 or job.out.size == 0:
        work.clear(job.w)
        return
    if not work.target.is_gpu:
        x, gradient = (
            view if _is_interleaved(view) else work.copy(view, order=CHANNELS_LAST)
            for view in (job.x, job.out)
        )
        job = job._replace(x=x, out=gradient)
    x, w, _, gradient, (down, across), _ = _padded(work, job, job.x.order)
    (groups, _, _, channels, filters), (xn, xy, xx, xc) = w.shape, x.strides
    sums = w if work.target.is_gpu else work.array(w.shape, w.dtype, (1, 2, 3, 0, 4))
    (wg, wy, wx, wr, wc), (gn, gy, gx, gc) = sums.strides, gradient.strides
    taps = [
        loop(down.taps, a=xy * down.dilation, out=wy),
        loop(across.taps, a=xx * across.dilation, out=wx),
        loop(channels, a=xc, out=wr),
    ]
    rows = axis("taps", *(merge(taps) or [loop(1)]))
    group = loop(groups, a=xc * channels, b=gc * filters, out=wg)
    columns = axis("c", group if job.is_depthwise else loop(filters, b=gc, out=wc))
    pixels = (
        reduction("n", loop(x.shape[0], a=xn, b=gn)),
        reduction("y", loop(down.outputs, a=xy * down.stride, b=gy)),
        reduction("x", loop(across.outputs, a=xx * across.stride, b=gx)),
    )
    axes = (*[axis("(group)", group)] * (not job.is_depthwise), rows, columns, *pixels)
    plan_contraction(
        work, Contraction(axes, (x.buffer, gradient.buffer, sums.buffer, None), w.dtype)
    )
    if sums is not w:
        work.assign(w, sums)


class _Phase(NamedTuple):
    """The positions start, start + stride, ... of an image, and the taps that read them."""

    start: int
    stride: int
    last_tap: int
    tap_step: int
    window: Window  # over the gradient


def input_gradient(work: Workspace, job: Convolution) -> Iterator[Convolution]:
    """Convolutions of the gradient in `out`, by mirrored weights, that together write `x`.

    With a stride, each residue of the position meets its own taps, so no zeros are multiplied.
    """
    phases = [list(_phases(window)) for window in job.windows]
    counts = (min(window.stride, window.size) for window in job.windows)
    if job.out.size == 0 or any(len(own) < n for own, n in zip(phases, counts, strict=True)):
        work.clear(job.x)
    if math.prod(map(len, phases)) > 1 and not (work.target.is_gpu or _is_interleaved(job.out)):
        job = job._replace(out=work.copy(job.out, order=CHANNELS_LAST))  # or each phase would
    for pair in itertools.product(*phases) if job.out.size and job.x.size else ():
        x, w = job.x, permuted(job.w, (0, 1, 2, 4, 3))
        for dimension, phase in enumerate(pair, 1):
            x = sliced(x, dimension, phase.start, phase.window.outputs, phase.stride)
            w = sliced(w, dimension, phase.last_tap, phase.window.taps, -phase.tap_step)
        yield Convolution(job.out, w, None, x, tuple(phase.window for phase in pair))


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
