"""The one CPU kernel: any contraction under any nest. Its innermost loops are in `visit`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from stook.core.operation import CACHE_LINE, View
from stook.dense.contraction.visit import Code, Edge, Errand, Launch, Offsets, Place, Visit, Walk
from stook.dense.epilogue import dot
from stook.dense.loops import MARGINS, ZERO_BYTES, A, B, Contraction
from stook.dense.schedule.costs import total_work
from stook.dense.schedule.default import SMALL_BYTES
from stook.dense.schedule.nest import Level, Nest
from stook.dense.schedule.report import Report
from stook.ir import BOOL, U8, Builder, Fixed, Pointer, Size, Step, Target, Value, larger, smaller
from stook.primitives.loops import Loop, ceil_div, task_work
from stook.runtime.program import Program

# A visit to a tile with so few terms would spend as long on placing its vectors around a tail.
BRIEF_TERMS = 8
# Looking ahead is not for operands that are in the second cache already. And with fewer terms of a
# tile than this for each line, memory is the limit whoever asks.
FAR_BYTES, _TERMS_PER_LINE = 256 << 10, 8
_ERRAND_FMAS = 12  # in a tile. A smaller one has no load to spare for an errand


def plan(
    contraction: Contraction,
    nest: Nest,
    target: Target,
    prefetch: int = 0,
    is_staged: bool = False,
    later: View | None = None,
) -> Step:
    """`prefetch` is how many bytes ahead of each load of `b` to ask for. `later` is an errand."""
    axes, size = contraction.axes, contraction.dtype.itemsize
    is_fixed = not contraction.columns_vary
    edges = tuple(
        Edge(
            side.axis,
            side.slots,
            side.lanes,
            side.lanes > 1 and is_fixed and axes[side.axis].extent % side.width == 0,
        )
        for side in nest.tile
    )
    sides = (contraction.own_axis(A), contraction.own_axis(B))
    packed = tuple(axis if contraction.packed[i] else None for i, axis in enumerate(sides))
    elements = tuple(map(contraction.element, range(len(contraction.buffers))))
    is_brief = _turns(nest.summed) <= BRIEF_TERMS < contraction.depth
    has_tail = bool(edges) and edges[-1].lanes > 1 and not edges[-1].divides
    peels = is_brief and has_tail and not is_staged
    code = Code(elements, contraction.epilogue, edges, packed, prefetch, is_staged, is_brief, peels)
    points = _turns(nest.parallel)
    work = total_work(contraction, nest.lanes)
    chunk = larger(1, task_work(work) * points // larger(work, 1))
    zero_bytes = size * (contraction.columns if contraction.is_depthwise else axes[-1]).extent
    tasks, terms = ceil_div(points, chunk), chunk * _turns(nest.serial + nest.summed)
    launch = Launch(
        code,
        contraction.buffers,
        contraction.margins,
        tuple(axis.extent for axis in axes),
        tuple(_parts(contraction, nest, number) for number in range(len(axes))),
        tuple(Walk.of(level) for level in nest.parallel),
        tuple(Walk.of(level, axes[level.axis].is_reduction) for level in nest.serial),
        tuple(_summed(contraction, nest)),
        contraction.last_part and (Fixed(contraction.last_part[0]), contraction.last_part[1]),
        later and _errand(later, tasks, terms),
    )
    arguments = launch, _lookaheads(contraction, nest), points, chunk, zero_bytes
    step = Step.of(contract, *arguments, groups=tasks, work=work)
    return step._replace(details=Report(contraction, nest, target, is_staged))


def fetching_ahead(program: Program, later: View | None) -> Program:
    """Each product with packed weights prefetches those of the next, and the last one `later`."""
    steps = list(program)
    for number, step in reversed(list(enumerate(program))):
        report = getattr(step, "details", None)
        if isinstance(report, Report) and report.contraction.packed[B]:
            contraction, nest, target, _ = report
            if later and later.nbytes > SMALL_BYTES and nest.accumulators >= _ERRAND_FMAS:
                steps[number] = plan(contraction, nest, target, later=later)
            later = View.dense(contraction.buffers[B], (contraction.size(B),), contraction.dtype)
    return steps


def _errand(later: View, tasks: int, terms: int) -> Errand:
    pace = smaller(later.nbytes // (tasks * terms), CACHE_LINE)
    return Errand(later.buffer, pace * terms, pace)


def _parts(contraction: Contraction, nest: Nest, number: int) -> tuple[Loop, ...]:
    """The strides that shape the innermost code are compiled in: none, one element, one panel."""
    axis, size = contraction.axes[number], contraction.dtype.itemsize
    streams = [*range(len(contraction.buffers)), MARGINS]
    is_inner = axis.is_reduction or nest.side(number)
    known = {stream: [0] if is_inner and not axis.moves(stream) else [] for stream in streams}
    is_vector = nest.vector is not None and nest.vector.axis == number
    if is_vector or axis is contraction.axes[-1]:
        for stream in streams[:MARGINS]:
            known[stream].append(contraction.element(stream).bytes)
    for stream in (A, B):
        side = nest.side(contraction.own_axis(stream))
        if side and contraction.packed[stream]:
            if axis is contraction.axes[-1]:
                known[stream].append(side.width * size)
            elif side.axis == number:
                known[stream].clear()
    return tuple(
        Loop(extent, tuple(Fixed(s[i]) if s[i] in known[i] else s[i] for i in streams))
        for extent, s in axis.parts
    )


def _summed(contraction: Contraction, nest: Nest) -> list[Walk]:
    """A loop around its own unrolled or vectorised half becomes one loop with one remainder."""
    levels: list[Level] = []
    for level in nest.summed:
        if levels and _are_one_loop(outer := levels[-1], level):
            turns, unroll = outer.turns * level.turns, levels.pop().unroll * level.unroll
            level = level._replace(turns=turns, unroll=unroll)
        levels.append(level)
    walks, axes = [], contraction.axes
    ragged = axes[contraction.last_part[0]] if contraction.last_part else None
    for level in levels:
        own = axes[level.axis]
        is_whole = 1 < level.unroll == own.extent == level.turns and own is not ragged
        is_innermost = level.step == level.lanes
        walk = Walk.of(level, True)._replace(is_whole=is_whole)
        walks.append(walk._replace(step=Fixed(level.step)) if is_innermost else walk)
    return walks


def _are_one_loop(outer: Level, inner: Level) -> bool:
    follows = (outer.axis, outer.step) == (inner.axis, inner.step * inner.turns)
    return follows and (outer.unroll == 1 or inner.unroll >= inner.turns)


def contract(
    k: Builder,
    launch: Launch,
    ahead: Sequence[Lookahead],
    points: Value,
    chunk: Value,
    zero_bytes: Value,
) -> None:
    """A task takes `chunk` neighbouring points of the parallel loops."""
    zeros = None if launch.margins is None else _zeros(k, zero_bytes)
    fetched = k.var(k.group * launch.errand.share if launch.errand else 0)
    for point in k.range(k.group * chunk, k.min((k.group + 1) * chunk, points)):
        starts = [k.constant(0)] * len(launch.extents)
        counters = _digits(point, [walk.turns for walk in launch.parallel])
        is_inside = always = k.constant(1, BOOL)
        for walk, counter in zip(launch.parallel, counters, strict=True):
            starts[walk.axis] = starts[walk.axis] + counter * walk.step
            is_inside = is_inside & (starts[walk.axis] < launch.extents[walk.axis])
        extents = list(launch.extents)
        if launch.last_part is not None:
            axis, extent = launch.last_part
            extents[axis] = k.select(starts[0] == extents[0] - 1, extent, extents[axis])
        with k.when(is_inside):
            visit = Visit(k, launch._replace(extents=tuple(extents)), zeros, fetched)
            _descend(k, visit, launch.serial, Place(starts, {}, always, always), ahead)


def _descend(
    k: Builder, visit: Visit, walks: Sequence[Walk], place: Place, ahead: Sequence[Any]
) -> None:
    """Each axis's offsets are worked out as soon as no loop is left that changes them.

    `ahead` holds `Lookahead`s, which become `_Fetcher`s at the loops over the tiles.
    """
    launch, changing = visit.launch, {walk.axis for walk in walks}
    settled = {
        axis: _slots(k, launch, axis, start)
        for axis, start in enumerate(place.starts)
        if axis not in changing and axis not in place.offsets
    }
    place = place._replace(offsets=place.offsets | settled)
    if launch.code.is_staged and len(walks) == 1:
        visit.stage(place)
    if len(walks) == 2 and ahead:
        ahead = _fetchers(k, launch, place, ahead)
    if not walks:
        for fetcher in ahead:
            fetcher.advance()
        visit.compute(place)
        return
    walk, start = walks[0], place.starts[walks[0].axis]
    stop = k.min(start + walk.turns * walk.step, k.max(launch.extents[walk.axis], 1))
    for position in k.range(start, stop, walk.step):
        inner = place.at(walk.axis, position)
        if walk.is_reduction:
            inner = inner._replace(
                is_first=place.is_first & (position == start),
                is_last=place.is_last & (position + walk.step >= stop),
            )
        for own in _peeled(k, visit, walks, position):
            _descend(k, own, walks[1:], inner, ahead)


def _peeled(k: Builder, visit: Visit, walks: Sequence[Walk], position: Value) -> Iterator[Visit]:
    """The last loop along the vectors tells whole tiles from the tail, if the code `peels`."""
    edge, axes = visit.vector, [walk.axis for walk in walks]
    if not (
        visit.launch.code.peels and edge and edge.axis == axes[0] and edge.axis not in axes[1:]
    ):
        yield visit
        return
    with k.when(position + edge.slots * edge.lanes <= visit.launch.extents[edge.axis], likely=True):
        yield visit.without_tail()
    with k.otherwise():
        yield visit


def _slots(k: Builder, launch: Launch, axis: int, start: Value) -> list[Offsets]:
    """Every stream's offset in each of the tile's slots along `axis`.

    Slots past the end move back onto the last whole one. They repeat its work and give the same
    numbers, so a tail runs the same vector code as any visit, with no masks.
    """
    parts, code = launch.parts[axis], launch.code
    edge = next((edge for edge in code.edges if edge.axis == axis), Edge(axis, 1, 1, True))
    last, extents = launch.extents[axis] - edge.lanes, [part.extent for part in parts]
    if len(parts) == 1:
        positions = [start + slot * edge.lanes for slot in range(edge.slots)]
        counters = [[position if edge.divides else k.min(position, last)] for position in positions]
    else:
        counters = [_digits(start, extents)]
        for slot in range(1, edge.slots):
            counters.append(_advanced(k, counters[-1], extents, start + slot <= last))
    slots = []
    for slot, digits in enumerate(counters):
        offsets = [
            dot(digits, each) for each in zip(*[part.strides for part in parts], strict=True)
        ]
        for stream in (A, B):
            if code.packed[stream] == axis:  # packing has already moved the slots back
                within = slot * edge.lanes * code.elements[stream].bytes
                offsets[stream] = start * parts[0].strides[stream] + within
        slots.append(offsets)
    return slots


def _digits(number: Value, extents: Sequence[Any]) -> list[Value]:
    digits: list[Value] = []
    for extent in extents[:0:-1]:
        digits.insert(0, number % extent)
        number = number // extent
    return [number, *digits][: len(extents)]


def _advanced(k: Builder, digits: list[Value], extents: Sequence[Any], carry: Value) -> list[Value]:
    result: list[Value] = []
    for digit, extent in zip(digits[:0:-1], extents[:0:-1], strict=True):
        digit = digit + carry.to(digit.type)
        carry = digit == extent
        result.insert(0, k.select(carry, 0, digit))
    return [digits[0] + carry.to(digits[0].type), *result]


def _zeros(k: Builder, size: Value) -> Pointer:
    zeros = k.local(ZERO_BYTES)
    for offset in k.range(0, k.min(size, ZERO_BYTES), CACHE_LINE):
        (zeros + offset).store(k.constant(0, U8.vector(CACHE_LINE)))
    # An address that LLVM cannot see through, or it chooses between two for every vector.
    return zeros + (size >> 63)


class Lookahead(NamedTuple):
    """While tiles work on one block of the sum, they ask for the next, in the order that it lies.

    An operand that lies across the sum has a cache line for each term. Tiles read those lines at a
    stride, which the processor's own prefetchers do not follow from memory. A block of it is runs
    of `run` bytes, `stride` apart.
    """

    stream: Fixed
    run: Size
    stride: Size
    lines: Size  # that each tile asks for


def _lookaheads(contraction: Contraction, nest: Nest) -> tuple[Lookahead, ...]:
    """For a nest that ends in blocks of the sum, and then the two loops over the tiles."""
    axes = contraction.axes
    if [axes[level.axis].is_reduction for level in nest.serial[-3:]] != [True, False, False]:
        return ()
    (block, *tiles), found = nest.serial[-3:], []
    for stream in (A, B):
        own, size = contraction.own_axis(stream), contraction.element(stream).bytes
        level = next((level for level in tiles if level.axis == own), None)
        if level is None or contraction.packed[stream] or not contraction.lies_across(stream):
            continue
        run = stride = axes[block.axis].strides[stream]
        if axes[block.axis] is axes[-1] and len(axes[own].parts) == 1:  # only the task's own share
            run = smaller(level.turns * level.step * size + CACHE_LINE - size, stride)
        lines = ceil_div(block.step * ceil_div(run, CACHE_LINE), _turns(tiles))
        is_far = size * contraction.size(stream) > FAR_BYTES
        if is_far and lines > 0 and lines * _TERMS_PER_LINE <= _turns(nest.summed):
            found.append(Lookahead(Fixed(stream), run, stride, lines))
    return tuple(found)


def _turns(levels: Sequence[Level]) -> int:
    return math.prod(level.turns for level in levels)


class _Fetcher:
    """A place in the next block."""

    def __init__(self, k: Builder, plan: Lookahead, corner: Pointer) -> None:
        self.k, self.plan, self.corner = k, plan, corner
        self.start, self.within = k.var(0), k.var(0)

    def advance(self) -> None:
        k, plan = self.k, self.plan
        for _ in k.range(0, plan.lines):
            (self.corner + (self.start + self.within)).prefetch()
            self.within += CACHE_LINE
            with k.when(self.within >= plan.run, likely=False):
                self.start += plan.stride
                self.within.set(0)


def _fetchers(
    k: Builder, launch: Launch, place: Place, ahead: Sequence[Lookahead]
) -> list[_Fetcher]:
    block = launch.serial[-3]
    starts = place.at(block.axis, place.starts[block.axis] + block.step).starts
    corner = [_slots(k, launch, axis, start)[0] for axis, start in enumerate(starts)]
    return [
        _Fetcher(k, plan, launch.buffers[plan.stream] + sum(each[plan.stream] for each in corner))
        for plan in ahead
    ]
