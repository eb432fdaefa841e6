"""One formula at every position of a loop nest: the planner, and a CPU and a GPU kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stook.core.operation import CACHE_LINE, View
from stook.elementwise.streams import Stream
from stook.formula.emission import Number, cost_of, element_of, emit_from
from stook.formula.graph import Formula, Node
from stook.ir import Builder, Fixed, Step, Target, Type, Value
from stook.primitives.groups import Runs, item_each, item_lanes
from stook.primitives.loops import Loop, Tiling, merge, task_work, walk
from stook.primitives.transposes import plan_transpose

TRANSPOSED_COLUMNS = 64  # lines of a transposed operand in use at once; more would evict each other
# A masked vector costs as much as a whole one, so a tail of so few elements gets a narrow one.
SHORT_TAIL = 4


class Streams(NamedTuple):
    formula: Formula
    uniform: tuple[bool, ...]  # for each input node, whether it has one value everywhere
    inputs: tuple[Stream, ...]  # one for each input node
    outputs: tuple[Stream, ...]


def plan_map(
    formula: Formula, operands: Sequence[View], results: Sequence[View], target: Target
) -> list[Step]:
    shape, size = results[0].shape, results[0].size
    if size == 0:
        return []
    inputs = [operands[slot].broadcast(shape) for slot in formula.slots]
    views = [*inputs, *results]
    loops = [
        Loop(shape[axis], tuple(view.strides[axis] for view in views)) for axis in results[0].order
    ]
    one_turn = Loop(1, (0,) * len(inputs) + tuple(r.dtype.itemsize for r in results))
    *outer, inner = merge(loops) or [one_turn]
    each = tuple(map(Stream.of, views, inner.strides))
    uniform = tuple(not any(view.strides) for view in inputs)
    streams = Streams(formula, uniform, each[: len(inputs)], each[len(inputs) :])
    moved = sum(view.dtype.itemsize for view in views if any(view.strides))
    cost = moved // 2 + 1 + cost_of(formula)
    # Strides that are compiled in let an OpenCL compiler for CPUs use vectors.
    pairs = zip(each, inner.strides, strict=True)
    strides = tuple(s if stream.lanes_are == "apart" else Fixed(s) for stream, s in pairs)
    inner, work = Loop(inner.extent, strides), size * cost
    if target.is_gpu:
        widest = max(view.dtype.itemsize for view in views if view in results or any(view.strides))
        runs = Runs.of(outer, inner, item_lanes(target, widest))
        return [item_each(map_runs, streams, runs, count=runs.space.size, target=target, work=work)]

    rows, cells = size // inner.extent, task_work(work) // cost
    tiling = Tiling.in_order(rows, inner.extent, cells, multiple=CACHE_LINE)
    if rows > 1 and inner.extent > TRANSPOSED_COLUMNS and max(map(abs, strides)) >= CACHE_LINE:
        tile = cells // TRANSPOSED_COLUMNS, TRANSPOSED_COLUMNS
        tiling = Tiling.of(rows, inner.extent, *tile, downward=True)
    outer = outer or [Loop(1, (0,) * len(views))]
    return [Step.of(map_rows, streams, tuple(outer), inner, tiling, groups=tiling.tiles, work=work)]


def plan_conversion(source: View, out: View, target: Target) -> list[Step]:
    """out = source, broadcast. Any dtype can be copied to itself."""
    source = source.broadcast(out.shape)
    if (step := plan_transpose(source, out, target)) is not None:
        return [step]
    if source.dtype == out.dtype:
        source, out = _as_words(source), _as_words(out)
    nodes = (Node("input", (), source.dtype.name, "0"), Node("astype", (0,), out.dtype.name))
    return plan_map(Formula(nodes, (1,)), [source], [out], target)


def _as_words(view: View) -> View:
    word = math.gcd(view.dtype.itemsize, 8)
    words = view.dtype.itemsize // word
    return View(view.buffer, (*view.shape, words), (*view.strides, word), np.dtype(f"u{word}"))


def map_rows(
    k: Builder, streams: Streams, outer: Sequence[Loop], inner: Loop, tiling: Tiling
) -> None:
    """Vectors run along the inner loop. Results may be operands, so the tail cannot overlap."""
    known, tile = _uniform_values(k, streams), tiling.tile(k, k.group)
    nodes = streams.formula.nodes
    types = [element_of(k, node.dtype).type for i, node in enumerate(nodes) if i not in known]
    lanes = min(k.target.lanes(type) for type in (*types, streams.outputs[0].element.type))
    counting = Type("int", 8 * k.target.vector_bytes // lanes)
    tails = sorted({min(lanes, SHORT_TAIL), lanes})
    narrowest = {"avx512": 1, "avx2": 4}.get(k.target.isa, math.inf)  # that has masked moves
    can_mask = all(
        s.lanes_are == "same"
        or (s.lanes_are == "adjacent" and s.itemsize == s.element.bytes >= narrowest)
        for s in streams.inputs + streams.outputs
    )

    for row in walk(k, outer, tile):

        def compute(column: Value, lanes: int, mask: Value | None = None, row: Any = row) -> None:
            offsets = [at + column * stride for at, stride in zip(row, inner.strides, strict=True)]
            _compute(k, streams, known, offsets, inner.strides, column + k.iota(lanes), mask)

        if not can_mask:
            for column, width in k.strips(tile.first, tile.last, lanes):
                compute(column, width)
            continue
        rest = (tile.last - tile.first) & (lanes - 1)
        for column in k.range(tile.first, tile.last - rest, lanes):
            compute(column, lanes)
        for shorter, tail in zip([0, *tails], tails, strict=False):
            with k.when((rest > shorter) & (rest <= tail)):
                compute(tile.last - rest, tail, k.iota(tail, counting) < rest.to(counting))


def map_runs(k: Builder, streams: Streams, runs: Runs) -> None:
    known = _uniform_values(k, streams)
    for offsets, column, lanes in runs.own(k):
        _compute(k, streams, known, offsets, runs.inner.strides, column + k.iota(lanes), None)


def _compute(
    k: Builder,
    streams: Streams,
    known: dict[int, Number],
    offsets: Sequence[Value],
    strides: Sequence[Any],
    position: Value,
    mask: Value | None,
) -> None:
    """Every load comes before any store."""
    lanes, formula = position.type.lanes, streams.formula
    loaded = {n: position for n, node in enumerate(formula.nodes) if node.op == "position"} | known
    for slot, number in enumerate(formula.inputs):
        if number not in known:
            loaded[number] = streams.inputs[slot].load(k, offsets[slot], strides[slot], lanes, mask)
    values = emit_from(k, formula, loaded)
    for slot, (stream, result) in enumerate(
        zip(streams.outputs, formula.results, strict=True), len(streams.inputs)
    ):
        stream.store(k, offsets[slot], values[result], strides[slot], lanes, mask)


def _uniform_values(k: Builder, streams: Streams) -> dict[int, Number]:
    """What depends on scalars alone is worked out once, in scalars."""
    formula = streams.formula
    inputs = zip(formula.inputs, streams.inputs, streams.uniform, strict=True)
    known = {
        n: stream.scalar(k, formula.nodes[n].dtype)
        for n, stream, is_uniform in inputs
        if is_uniform
    }
    return emit_from(k, formula, known)
