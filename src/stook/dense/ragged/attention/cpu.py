"""Attention on the CPU: a block of queries meets a block of keys at a time (FlashAttention).

Vectors run along the queries, so every matrix here is transposed: it has a column for each query.
The online softmax then needs no sums across lanes, and keys and values are read where they lie.
The heads of q that share a key head count as more queries.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from stook.core.operation import CACHE_LINE, Site
from stook.dense.ragged.attention.sequences import (
    SPARE,
    Gradients,
    Heads,
    Problem,
    Sequence,
    shift_for,
)
from stook.dense.schedule.costs import work_of
from stook.dense.tile import Matrix, Sizes, Term, accumulate, multiply, tiles_in, whole_vectors
from stook.dense.workspace import Workspace
from stook.ir import I64, Address, Builder, Fixed, Pointer, Size, Step, Value, larger, smaller
from stook.primitives import maths
from stook.primitives.loops import ceil_div, first_where
from stook.primitives.transposes import square_side, transposed
from stook.primitives.workers import Workers
from stook.runtime.cpu.threads import get_num_threads

# A block's scores, and two vectors' width of its queries and results, stay in the first cache.
QUERY_BLOCK, KEY_BLOCK = 64, 64
_SETUP_KEYS = 16  # transposing a query and its result takes as long as so many keys


class _Layout(NamedTuple):
    """A worker's memory is matrices with a column for each query of a block."""

    queries: Fixed
    keys: Fixed
    side: Fixed  # of the squares that are transposed in registers
    widest: Size  # of q and v, in whole vectors
    costs: Address  # for each sequence, the work of all before it
    threads: Size


def plan_attention(work: Workspace, site: Site, problem: Problem) -> None:
    _plan(work, site, attend, problem, (), matrices=2, scores=1, products=2)


def plan_gradients(work: Workspace, site: Site, problem: Problem, gradients: Gradients) -> None:
    _plan(work, site, attend_backward, problem, (gradients,), matrices=5, scores=2, products=5)


def _plan(
    work: Workspace,
    site: Site,
    kernel: Callable[..., None],
    problem: Problem,
    rest: tuple[Gradients, ...],
    matrices: int,
    scores: int,
    products: int,
) -> None:
    """It keeps so many `matrices` of a head's width, and of `scores`, for its `products`."""
    rows, heads, width = site.operands[0].shape
    type, count = problem.q.type, problem.sequences.count
    lanes, narrowest = site.target.lanes(type), smaller(width, problem.v.width)
    side = smaller(square_side(site.target, type), 1 << narrowest.bit_length() - 1)
    widest = ceil_div(larger(width, problem.v.width), lanes) * lanes
    costs, threads = work.array((count + 1,), np.dtype(np.int64)).buffer, get_num_threads()
    layout = _Layout(Fixed(QUERY_BLOCK), Fixed(KEY_BLOCK), Fixed(side), widest, costs, threads)
    work.steps.append(Step.of(add_up_costs, problem, layout, groups=1, work=32 * count))
    # Only the offsets know the work, so this takes the sequences to be of equal length.
    keys = site.operands[1].shape[0] // larger(count - SPARE, 1) + _SETUP_KEYS
    row_work = work_of(products * keys * widest, lanes)
    room = (matrices * widest + scores * KEY_BLOCK + 4) * (QUERY_BLOCK * type.bytes + CACHE_LINE)
    workers = Workers.of(site, rows * heads, row_work, room)
    work.steps.append(workers.step(site.target, kernel, problem, layout, *rest))


def add_up_costs(k: Builder, problem: Problem, layout: _Layout) -> None:
    costs, total = layout.costs.of(I64), k.var(0)
    costs[0] = 0
    for number in k.range(0, problem.sequences.count):
        total += problem.key_heads * _head_cost(problem, problem.sequences.get(k, number))
        costs[number + 1] = total


def _head_cost(problem: Problem, sequence: Sequence) -> Value:
    return (problem.queries_per_head(sequence) + 1) * (sequence.keys + _SETUP_KEYS)


def _query_blocks(problem: Problem, layout: _Layout, sequence: Sequence) -> Value:
    return tiles_in(problem.queries_per_head(sequence), layout.queries)


def _own_parts(
    k: Builder,
    workers: Workers,
    problem: Problem,
    layout: _Layout,
    parts_of: Callable[[Sequence], Value],
) -> Iterator[tuple[_Block, Value, Value]]:
    """(block, part, parts), where each key head of a sequence is cut into so many parts.

    Workers take equal shares of the cost, so one long sequence does not idle the others. A part
    belongs to the share in which its cost starts.
    """
    costs, count = layout.costs.of(I64), problem.sequences.count
    share = costs[count] // workers.number + 1
    first, last = k.group * share, (k.group + 1) * share
    earliest = first_where(k, 0, count, lambda number: costs[number + 1] > first)
    for number in k.range(earliest, first_where(k, earliest, count, lambda n: costs[n] >= last)):
        sequence = problem.sequences.get(k, number)
        parts = parts_of(sequence)
        cost = _head_cost(problem, sequence) // k.max(parts, 1)
        low, high = (tiles_in(k.max(end - costs[number], 0), cost) for end in (first, last))
        for own in k.range(low, k.min(high, problem.key_heads * parts)):
            yield _Block(k, problem, layout, sequence, own // parts), own % parts, parts


class _Block:
    """Some queries of one sequence and key head, and the memory of the worker that has them."""

    def __init__(
        self, k: Builder, problem: Problem, layout: _Layout, sequence: Sequence, head: Value
    ) -> None:
        self.k, self.problem, self.layout = k, problem, layout
        self.sequence, self.head = sequence, head
        self.type, self.lanes = problem.q.type, k.target.lanes(problem.q.type)
        self.rows, self.heads, self.seen = (k.local(layout.queries, I64) for _ in range(3))

    def take(self, number: Value) -> None:
        """That block of the queries. Spare lanes repeat the last."""
        k, sharing, sequence = self.k, self.problem.sharing, self.sequence
        first = number * self.layout.queries
        self.count = k.min(self.layout.queries, self.problem.queries_per_head(sequence) - first)
        self.padded = (self.count + (self.lanes - 1)) & -self.lanes
        row, head = k.var(first // sharing), k.var(first % sharing)
        for column in k.range(0, self.padded):
            self.rows[column] = sequence.first_query + row
            self.heads[column] = self.head * sharing + head
            self.seen[column] = sequence.keys_seen(k, row.get(), self.problem.is_causal)
            with k.when(column + 1 < self.count):
                row += (head + 1 == sharing).to(I64)
                head.set(k.select(head + 1 == sharing, 0, head + 1))

    def of(self, array: Heads, column: Value) -> Pointer:
        return array.at(self.rows[column], self.heads[column])

    def vectors(self) -> Iterator[Value]:
        return self.k.range(0, self.padded, self.lanes)

    def key_blocks(self) -> Iterator[tuple[Value, Value]]:
        """The first key and the number of keys, for those that any of the queries sees."""
        k, seen = self.k, self.seen[self.count - 1]
        for first in k.range(0, seen, self.layout.keys):
            yield first, k.min(self.layout.keys, seen - first)

    def at_keys(self, array: Heads, first: Value) -> Matrix:
        address = array.at(self.sequence.first_key + first, self.head)
        return Matrix(address, array.row_bytes, None, self.type)

    def load(self, array: Heads, out: Matrix, factor: Value | None = None) -> None:
        """out = the queries' rows of `array`, transposed."""
        k, side = self.k, self.layout.side
        for column in k.range(0, self.padded, side):
            sources = [self.of(array, column + lane) for lane in range(side)]
            for start in whole_vectors(k, 0, array.width, side):
                square = transposed(k, [source.at(start).load(side) for source in sources])
                for row, value in enumerate(square):
                    out.at(start + row, column).store(value if factor is None else value * factor)

    def store(self, matrix: Matrix, array: Heads, factor: Callable[[Value], Value]) -> None:
        """The reverse, with each column times `factor(column)`."""
        k, side = self.k, self.layout.side
        for column in k.range(0, self.count, side):
            own = factor(column)
            targets = [self.of(array, column + lane) for lane in range(side)]
            for start in whole_vectors(k, 0, array.width, side):
                square = [matrix.at(start + row, column).load(side) * own for row in range(side)]
                for target, value in zip(targets, transposed(k, square), strict=True):
                    target.at(start).store(value)

    def score(self, queries: Matrix, first: Value, keys: Value, scores: Matrix) -> None:
        """scores = those keys times the queries, and -inf where a query does not see a key."""
        k, given = self.k, self.at_keys(self.problem.k, first)
        _product(k, scores, given, queries, (keys, self.problem.k.width, self.count))
        if self.problem.is_causal:
            for column in self.vectors():
                seen = self.seen.at(column).load(self.lanes) - first
                for key in k.range(k.max(self.seen[column] - first, 0), keys):
                    place = scores.at(key, column)
                    place.store(k.select(seen > key, place.load(self.lanes), -math.inf))

    def fill(self, matrix: Matrix, rows: Size, value: float) -> None:
        for row in self.k.range(0, rows):
            for column in self.vectors():
                matrix.at(row, column).store(self.k.constant(value, self.type.vector(self.lanes)))


def _matrices(
    k: Builder, workers: Workers, problem: Problem, layout: _Layout, heights: tuple[Size, ...]
) -> list[Matrix]:
    """In the worker's memory. A spare line in each row spreads a column over the cache's sets."""
    type, start = problem.q.type, workers.workspaces + k.group * workers.workspace_bytes
    matrices = [Matrix(start, layout.queries * type.bytes + CACHE_LINE, None, type)]
    for height in heights[:-1]:
        matrices.append(matrices[-1].starting(height))
    return matrices


def attend(k: Builder, workers: Workers, problem: Problem, layout: _Layout) -> None:
    heights, width = (layout.widest, layout.widest, layout.keys, 3), problem.v.width
    queries, sums, scores, state = _matrices(k, workers, problem, layout, heights)
    largest, totals, shrinking = (state.starting(row) for row in range(3))
    lanes, blocks_of = k.target.lanes(sums.type), partial(_query_blocks, problem, layout)

    def earlier(row: Value, column: Value) -> Value:
        return sums.at(row, column).load(lanes) * shrinking.at(0, column).load(lanes)

    for block, number, _ in _own_parts(k, workers, problem, layout, blocks_of):
        block.take(number)
        block.load(problem.q, queries, problem.scale)
        block.fill(largest, 1, -math.inf)
        block.fill(totals, 1, 0)
        block.fill(sums, width, 0)
        for key, keys in block.key_blocks():
            block.score(queries, key, keys, scores)
            for column in block.vectors():
                _exponentiate(k, scores.starting(0, column), keys, state.starting(0, column))
            values = block.at_keys(problem.v, key).transposed
            _product(k, sums, values, scores, (width, keys, block.count), earlier)
        for column in block.vectors():
            total = totals.at(0, column).load(lanes)
            totals.at(0, column).store(k.select(total == 0, 0, 1 / total))
        block.store(sums, problem.out, lambda column: totals.at(0, column).load(layout.side))
        for column in k.range(0, block.count):
            kept = block.of(problem.statistics, column)
            kept[0], kept[1] = largest.at(0, column).load(), totals.at(0, column).load()


def _exponentiate(k: Builder, scores: Matrix, keys: Value, state: Matrix) -> None:
    """One step of the online softmax, for a vector of queries.

    The state's rows are the largest score so far, the sum of exp(score - that), and the factor by
    which this step shrinks the earlier sums.
    """
    lanes = k.target.lanes(scores.type)
    before = state.at(0).load(lanes)
    largest, total = k.var(before), k.var(k.constant(0, before.type))
    for key in k.range(0, keys):
        largest.set(k.max(scores.at(key).load(lanes), largest))
    shift = shift_for(k, largest.get())
    for key in k.range(0, keys):
        weight = maths.exp(k, scores.at(key).load(lanes) - shift)
        scores.at(key).store(weight)
        total += weight
    shrinking = maths.exp(k, before - shift)
    state.at(0).store(largest)
    state.at(1).store(k.multiply_add(state.at(1).load(lanes), shrinking, total))
    state.at(2).store(shrinking)


def attend_backward(
    k: Builder, workers: Workers, problem: Problem, layout: _Layout, gradients: Gradients
) -> None:
    """One worker sums a block's gradient, so there are no atomics, and the order never changes.

    A sequence's key head is usually one part. One with more than a thread's share of the cost is
    cut: the parts take its blocks of queries in turn, and those of keys too. Where a block of each
    meet, both their owners compute the scores.
    """
    heights = *[layout.widest] * 5, layout.keys, layout.keys, 3
    matrices = _matrices(k, workers, problem, layout, heights)
    # `given` is the result's gradient, `sums` the queries', and `changes` the scores'.
    queries, given, *copies, sums, weights, changes, state = matrices
    # The first two again, with a row for each query, in whole vectors.
    query_rows, given_rows = (e._replace(row_bytes=layout.widest * e.type.bytes) for e in copies)
    width, value_width = problem.k.width, problem.v.width
    fair = (
        layout.costs.of(I64)[problem.sequences.count] // k.min(layout.threads, workers.number) + 1
    )

    def parts_of(sequence: Sequence) -> Value:
        wanted = (_head_cost(problem, sequence) + fair // 2) // fair
        return k.max(k.min(wanted, _query_blocks(problem, layout, sequence)), 1)

    for block, part, parts in _own_parts(k, workers, problem, layout, parts_of):
        for key in k.range(part * layout.keys, block.sequence.keys, parts * layout.keys):
            keys = k.min(layout.keys, block.sequence.keys - key)
            for array in (gradients.k, gradients.v):
                _clear(k, block.at_keys(array, key), keys, array.width)
        for number in k.range(0, _query_blocks(problem, layout, block.sequence)):
            block.take(number)
            block.load(problem.q, queries, problem.scale)
            block.load(gradients.out, given)
            block.load(problem.out, sums)
            _recall_state(k, block, given, sums, state)
            _copy_rows(k, block, problem.q, query_rows, problem.scale)
            _copy_rows(k, block, gradients.out, given_rows)
            block.fill(sums, width, 0)
            count, has_queries = block.count, number % parts == part
            for key, keys in block.key_blocks():
                has_keys = key // layout.keys % parts == part
                with k.when(has_queries | has_keys):
                    block.score(queries, key, keys, weights)
                    values = block.at_keys(problem.v, key)
                    _product(k, changes, values, given, (keys, value_width, count))
                    _through_softmax(k, block, weights, changes, keys, state)
                with k.when(has_queries):
                    turned = block.at_keys(problem.k, key).transposed
                    _add_product(k, sums, turned, changes, (width, keys, count))
                with k.when(has_keys):
                    of_keys, of_values = (block.at_keys(e, key) for e in (gradients.k, gradients.v))
                    _add_product(k, of_keys, changes, query_rows, (keys, count, width))
                    _add_product(k, of_values, weights, given_rows, (keys, count, value_width))
            with k.when(has_queries):
                block.store(sums, gradients.q, lambda column: problem.scale)


def _through_softmax(
    k: Builder, block: _Block, scores: Matrix, changes: Matrix, keys: Value, state: Matrix
) -> None:
    """Scores become weights p, and changes go from v . dout to p (v . dout - out . dout)."""
    lanes = block.lanes
    for column in block.vectors():
        shift, share, mean = (state.at(row, column).load(lanes) for row in range(3))
        for row in k.range(0, keys):
            score, change = scores.at(row, column), changes.at(row, column)
            weight = maths.exp(k, score.load(lanes) - shift) * share
            score.store(weight)
            change.store(weight * (change.load(lanes) - mean))


def _product(
    k: Builder, out: Matrix, a: Matrix, b: Matrix, sizes: Sizes, added: Term | None = None
) -> None:
    for row, column, total in multiply(k, a, b, sizes, added=added):
        out.at(row, column).store(total)


def _add_product(k: Builder, out: Matrix, a: Matrix, b: Matrix, sizes: Sizes) -> None:
    lanes = k.target.lanes(out.type)
    _product(k, out, a, b, sizes, lambda row, column: out.at(row, column).load(lanes))


def _recall_state(k: Builder, block: _Block, given: Matrix, out: Matrix, state: Matrix) -> None:
    """Its rows become the softmax's shift, the reciprocal of its sum, and out . dout."""
    lanes = block.lanes
    for column in k.range(0, block.padded):
        statistics = block.of(block.problem.statistics, column)
        state.at(0, column).store(shift_for(k, statistics[0]))
        state.at(1, column).store(statistics[1])
    for column in block.vectors():
        total = k.var(k.constant(0, block.type.vector(lanes)))
        for row in k.range(0, block.problem.v.width):
            accumulate(k, total, given.at(row, column).load(lanes), out.at(row, column).load(lanes))
        state.at(2, column).store(total)


def _copy_rows(
    k: Builder, block: _Block, array: Heads, out: Matrix, factor: Value | None = None
) -> None:
    """The padding is zeros: whatever was there might be slow subnormal numbers."""
    side, lanes = block.layout.side, block.lanes
    for row in k.range(0, block.count):
        out.at(row, (array.width - 1) & -lanes).store(k.constant(0, out.type.vector(lanes)))
        source = block.of(array, row)
        for start in whole_vectors(k, 0, array.width, side):
            value = source.at(start).load(side)
            out.at(row, start).store(value if factor is None else value * factor)


def _clear(k: Builder, matrix: Matrix, rows: Value, columns: Value) -> None:
    zeros = k.constant(0, matrix.type.vector(k.target.lanes(matrix.type)))
    for row in k.range(0, rows):
        for column in k.range(0, columns, zeros.type.lanes):
            matrix.at(row, column).store(zeros)
