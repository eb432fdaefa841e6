"""Winograd convolution: when it pays, and its steps. The products are ordinary contractions."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from stook.core.operation import CACHE_LINE, View
from stook.dense.contraction.panels import Form, Panels, Prepacked, in_panels
from stook.dense.contraction.plan import nest_for, plan_contraction
from stook.dense.conv import transforms
from stook.dense.conv.direct import interleaved, plan_direct, with_channels_last
from stook.dense.conv.geometry import FEW_CHANNELS, Convolution, Strided
from stook.dense.epilogue import Output
from stook.dense.loops import GROUP, B, Contraction, axis, loop, reduction
from stook.dense.workspace import Workspace, bits_of
from stook.ir import Buffer, Step, Target, Type, larger, smaller
from stook.primitives.elements import Element
from stook.primitives.loops import ceil_div, task_work
from stook.runtime.program import Branch

OUTPUTS = (2, 4)
TOLERANCE = 1e-5  # on the relative L2 error, for "auto"
# The error on data without cancellation, in units of the dtype's epsilon, with a margin.
_ERRORS = {2: 7.0, 4: 32.0}
_LONGEST_CHAIN = 128  # the error grows with its square root, so it is the same for any channels
# The transformed tiles of one round should stay in the last cache,
ROUND_BYTES = 4 << 20
# but be enough to repay reading all the transformed filters.
ROUND_TILES = 96
# In FMAs: moving one transformed vector of a patch or product; making one of a filter, or fetching
# it from memory, where a network's packed weights are; and the same for a plain filter's.
_PATCH_COST, _FILTER_COST, _PACKING_COST = 32, 20, 12
# Filters that are transformed in every call, and outgrow the last cache, go to memory and back.
_FAR_FILTER_BYTES, _FAR_FILTER_COST = 12 << 20, 50
_STEPS_COST = 100_000
_FILTER_RUN = 32


class _Repeated(NamedTuple):
    """Marks a step that `stook.plan` shows once, however many rounds there are."""

    loads_per_fma: None = None
    registers: None = None

    def lines(self) -> list[str]:
        return []


def choose_outputs(
    conv: Convolution, target: Target, is_packed: bool, must: bool, may_pair: bool
) -> int:
    """The side of the output tile that costs least; 0 if direct convolution does."""
    groups, _, _, channels, filters = conv.w.shape
    n, height, width, _ = conv.out.shape
    widest = target.lanes(Element.of(conv.out.dtype).type)
    weights = groups * channels * ceil_div(filters, widest)
    vectors = sum(ceil_div(groups * count, widest) for count in (channels, filters))
    costs = {0: 9 * weights * (n * height * width + _PACKING_COST)}
    costs[0] //= 1 + may_pair  # bfloat16 takes two terms at a time, but only directly
    for m in OUTPUTS:
        tiles = n * ceil_div(height, m) * ceil_div(width, m)
        is_far = (m + 2) ** 2 * weights * target.vector_bytes > _FAR_FILTER_BYTES
        fetching = _FAR_FILTER_COST if is_far and not is_packed else _FILTER_COST
        each = tiles * (weights + vectors * _PATCH_COST) + weights * fetching
        costs[m] = (m + 2) ** 2 * each + _STEPS_COST
    if must or channels < FEW_CHANNELS or filters < widest:
        costs = {m: cost for m, cost in costs.items() if bool(m) == must}
    return min(costs, key=costs.__getitem__)


def form_for(conv: Convolution, outputs: int, purpose: str, target: Target) -> Form:
    nowhere = Buffer(0)
    products = _products(conv, outputs, ROUND_TILES, (nowhere, 1), (nowhere, 1))
    side = nest_for("", products, None, target, will_be_packed=True).side(products.column_axis)
    assert side is not None
    return Form(purpose, side.slots, side.lanes, outputs)


def _products(
    conv: Convolution,
    outputs: int,
    tiles: int,
    patches: tuple[Buffer, int],
    sums: tuple[Buffer, int],
) -> Contraction:
    """For each pair of points and for the energies, tiles by channels times channels by filters."""
    (groups, _, _, channels, filters), size = conv.w.shape, conv.out.dtype.itemsize
    axes = (
        axis("(points)", loop((outputs + 2) ** 2 + 1, a=patches[1], b=1, out=[sums[1]])),
        axis(GROUP, loop(groups, a=channels * size, b=1, out=[filters * size])),
        axis("tile", loop(tiles, a=groups * channels * size, out=[groups * filters * size])),
        axis("c", loop(filters, b=size, out=[size])),
        reduction("rc", loop(channels, a=size, b=filters * size)),
    )
    buffers = (patches[0], Buffer(0), sums[0])
    return Contraction(axes, buffers, conv.out.dtype, longest_chain=_LONGEST_CHAIN)


def _in_panels(conv: Convolution, form: Form) -> tuple[Contraction, int]:
    nowhere = Buffer(0), 1
    products = _products(conv, form.winograd, 1, nowhere, nowhere)
    return in_panels(products, B, Panels(Buffer(0), form.slots, form.lanes))


def packed_size(conv: Convolution, form: Form) -> int:
    return _in_panels(conv, form)[1]


def plan_filters(work: Workspace, conv: Convolution, form: Form, out: View) -> None:
    w, (packed, _) = conv.w, _in_panels(conv, form)
    groups, _, _, channels, filters = w.shape
    if filters > 1 and w.strides[4] != w.dtype.itemsize:  # a transposing copy beats gathering
        w = work.copy(w, order=(*(each for each in w.order if each != 4), 4))
    panels = ceil_div(filters, form.slots * form.lanes)
    step = Step.of(
        transforms.transform_filters,
        transforms.Code(Element.of(w.dtype).type, form.winograd, form.lanes, form.slots),
        transforms.Filters(Strided.of(w), channels, filters, panels, _FILTER_RUN),
        out.buffer,
        tuple(each.strides[B] for each in packed.batches),
        groups=groups * ceil_div(channels, _FILTER_RUN) * panels,
        work=4 * out.nbytes,
    )
    work.steps.append(step)


def plan_winograd(
    work: Workspace, given: Convolution, outputs: int, prepacked: Prepacked | None, is_auto: bool
) -> None:
    """Transforms, products and back, a round of tiles at a time; then, if need be, directly."""
    conv = with_channels_last(work, given._replace(x=interleaved(work, given.x)))
    dtype = conv.out.dtype
    if prepacked is None:
        form = form_for(conv, outputs, "", work.target)
        prepacked = Prepacked(form, work.array((packed_size(conv, form),), dtype))
        plan_filters(work, conv, form, prepacked.array)
    energies, tasks = _plan_rounds(work, conv, prepacked)

    # Each pixel of a patch counts once in its energy, and each filter's taps together.
    error = _ERRORS[outputs] * float(np.finfo(dtype).eps)
    scale = (error / TOLERANCE / (outputs + 2)) ** 2 if is_auto else 0.0
    bits, type = bits_of(scale, 8), Element.of(dtype).type
    check = Step.of(transforms.check_accuracy, type, energies, tasks, bits, groups=1, work=0)
    fallback = Workspace(work.name, work.scratch, work.target)
    plan_direct(fallback, conv)
    work.steps.append(Branch([check], [], fallback.steps))
    work.assign(given.out, conv.out)


def _code(target: Target, type: Type, outputs: int, channels: int) -> transforms.Code:
    lanes = smaller(target.lanes(type), 1 << channels.bit_length() - 1)
    return transforms.Code(type, outputs, lanes)


def _plan_rounds(work: Workspace, conv: Convolution, prepacked: Prepacked) -> tuple[Buffer, int]:
    """Returns where the last transform's tasks leave their energies, and how many those are."""
    x, out, outputs, size = conv.x, conv.out, prepacked.form.winograd, conv.out.dtype.itemsize
    grid, pairs = [ceil_div(each, outputs) for each in out.shape[1:3]], (outputs + 2) ** 2 + 1
    tiles, tile_bytes = out.shape[0] * grid[0] * grid[1], pairs * (x.shape[3] + out.shape[3]) * size
    rounds = larger(tiles // larger(ROUND_BYTES // tile_bytes, ROUND_TILES), 1)
    each = ceil_div(tiles, rounds)
    rounds = ceil_div(tiles, each)
    chunk = larger(task_work(2 * each * tile_bytes) // (2 * tile_bytes), 1)
    # An odd number of lines apart, the planes spread over all the sets of the cache.
    planes = [(ceil_div(each * v.shape[3] * size, CACHE_LINE) | 1) * CACHE_LINE for v in (x, out)]
    patches, sums = (work.array((pairs * plane // size,), out.dtype).buffer for plane in planes)
    zeros, most = work.array(x.shape[3:], x.dtype), rounds * ceil_div(each, chunk)
    work.clear(zeros)
    energies = work.array((most, transforms.ENERGIES), x.dtype).buffer

    corner = (window.before for window in conv.windows)
    source = transforms.Image(x.buffer, x.strides[:3], *x.shape[1:], *corner)
    target = transforms.Image(out.buffer, out.strides[:3], *out.shape[1:])
    output = Output.of(conv.epilogue.formula, [out, *conv.epilogue.operands])
    done, type = 0, Element.of(out.dtype).type
    for turn in range(rounds):
        first, count = turn * each, smaller(each, tiles - turn * each)
        if turn in (0, rounds - 1):  # only the last round may be shorter
            products = Workspace(work.name, work.scratch, work.target)
            contraction = _products(conv, outputs, count, (patches, planes[0]), (sums, planes[1]))
            plan_contraction(products, contraction, None, prepacked)
        own, tasks = (first, first + count, chunk, *grid), ceil_div(count, chunk)
        forward = Step.of(
            transforms.transform_patches,
            _code(work.target, type, outputs, x.shape[3]),
            source,
            transforms.Patches(patches, planes[0], *own),
            zeros.buffer,
            groups=tasks,
            work=4 * pairs * planes[0],
        ).noting("Winograd F({0}x{0}, 3x3)", outputs)
        back = Step.of(
            transforms.transform_products,
            _code(work.target, type, outputs, conv.w.shape[4]),
            target,
            transforms.Patches(sums, planes[1], *own),
            output,
            conv.w.shape[4],
            energies.moved(transforms.ENERGIES * done * size),
            groups=tasks,
            work=4 * pairs * planes[1],
        )
        forward, back = (step._replace(details=_Repeated()) for step in (forward, back))
        work.steps += [forward, *products.steps, back]
        done += tasks
    return energies, done
