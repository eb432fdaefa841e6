"""Element-wise arithmetic on two patterns: on their union, or for a product their intersection.

Each task merges its rows' indices into a list of keys, a vector at a time, with no branch for each
entry. A key is an index, inverted, and two bits that say which sides have it; so 0 is no key, and
comes after all. Once the lists are counted, a second pass lays them end to end with their values.
It pays no heed to rows, so its vectors are full however short those are.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from stook.core.operation import Shaped, Site, View
from stook.indexing.api import take
from stook.ir import Address, Builder, Pointer, Size, Step, Type, Value, Variable, smaller
from stook.primitives.elements import Element, index_dtype
from stook.primitives.scan import plan_scan, scan_lanes
from stook.sorting.network import sorted_bitonic
from stook.sparse.pattern import kinds
from stook.sparse.pattern.layout import Layout
from stook.sparse.pattern.matrices import Matrices
from stook.sparse.pattern.pattern import Pattern
from stook.sparse.pattern.structure import (
    PatternOperation,
    Span,
    Structure,
    index_type,
    store_before,
)

_IN_A, _IN_B, _IN_BOTH = 1, 2, 3  # a key's low bits
_SLACK = 16  # keys after each task's list, for the excess of its last vector
_STEP_WORK = 48
# The kernel computes these itself. For anything else it says where the operands' values are.
_ARITHMETIC = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}
_OPERATORS = _ARITHMETIC | {"less": operator.lt, "greater": operator.gt, "not_equal": operator.ne}
_COMPUTED_DTYPES = "fdiIlLqQ"


class Merging(NamedTuple):
    layout: Layout
    op: str
    entries: int = 0  # of the result, once they are counted

    def span(self, arrays: Sequence[Shaped | View]) -> tuple[Span, int]:
        """Over the entries of both patterns and the ends of their rows; and its work."""
        count = arrays[1].shape[0] + arrays[self.layout.arrays + 1].shape[0] + arrays[0].shape[0]
        return Span.of(count, count * _STEP_WORK), count * _STEP_WORK


class _Lists(NamedTuple):
    """Each task's has room for all the entries of its rows."""

    span: Span
    a: Structure
    b: Structure
    needs_both: bool
    keys: Address
    type: Type

    def own(self, k: Builder) -> tuple[Pointer, Value, Value]:
        """This task's list, and its first row and last."""
        top, bottom = self.span.rows(k, self.a, self.b)
        start = self.a.offset(k, top) + self.b.offset(k, top) + k.group * _SLACK
        return self.keys.of(self.type).at(start), top, bottom


def _plan(
    how: Merging, arrays: Sequence[View], keys: View, kernel: Callable[..., None], *arguments: Any
) -> Step:
    a, b = (Structure.of(how.layout, arrays[n:]) for n in (0, how.layout.arrays))
    span, work = how.span(arrays)
    lists = _Lists(span, a, b, how.op == "multiply", keys.buffer, Type.raw(keys.dtype.itemsize))
    return Step.of(kernel, lists, *arguments, groups=span.tasks, work=work)


class MergedKeys(PatternOperation[Merging]):
    """From both patterns' arrays: the result's offsets, and the lists."""

    name = "sparse_merged_keys"
    measures = True

    def results(self, how: Merging, operands: Sequence[Shaped]) -> Sequence[Shaped]:
        span, _ = how.span(operands)
        dtype = index_dtype(2 * smaller(how.layout.columns, 2**32))  # unsigned, for 4 * columns
        offsets = Shaped(operands[0].shape, how.layout.index_dtype(span.count))
        return offsets, Shaped((span.count + span.tasks * _SLACK,), dtype)

    def program(self, how: Merging, site: Site) -> list[Step]:
        (offsets, keys), type = site.results, index_type(site.result)
        return [
            _plan(how, site.operands, keys, list_keys, offsets.buffer, type),
            *plan_scan(offsets.buffer, how.layout.all_rows, type, site.scratch, site.target),
        ]


class _Values(NamedTuple):
    op: str | None  # without one there are no sources, and the outs get their positions
    sources: tuple[Address, ...]
    type: Type
    outs: tuple[Address, ...]
    out_type: Type


class MergedEntries(PatternOperation[Merging]):
    """From those two, the patterns' arrays and their values: the result's indices and values.

    Given no values, it gives a's positions and b's: one past the last where there is none.
    """

    name = "sparse_merged_entries"

    def results(self, how: Merging, operands: Sequence[Shaped]) -> Sequence[Shaped]:
        dtype, values = operands[0].dtype, operands[2 + 2 * how.layout.arrays :]
        dtypes = [dtype, dtype]
        if values:
            dtypes = [values[0].dtype if how.op in _ARITHMETIC else np.dtype(bool)]
        return [Shaped((how.entries,), each) for each in (dtype, *dtypes)]

    def program(self, how: Merging, site: Site) -> list[Step]:
        (offsets, keys, *arrays), (indices, *outs) = site.operands, site.results
        sources = arrays[2 * how.layout.arrays :]
        values = _Values(
            how.op if sources else None,
            tuple(view.buffer for view in sources),
            Element.of((sources or outs)[0].dtype).type,
            tuple(view.buffer for view in outs),
            Element.of(outs[0].dtype).type,
        )
        out = Structure.of(how.layout, [offsets, indices, *arrays[2:]])
        return [_plan(how, arrays, keys, write_merged, out, values)]


_KEYS, _ENTRIES = MergedKeys(), MergedEntries()


def merged(name: str, op: str, a: Matrices, b: Matrices) -> Matrices:
    """Where one side lacks an entry, it counts as zero."""
    layout, arrays = a.pattern.layout, a.pattern.arrays + b.pattern.arrays
    offsets, keys = _KEYS(name, Merging(layout, op), *arrays)
    how, values = Merging(layout, op, offsets.item(-1)), kinds.carried(a.values, b.values)
    is_known = values and op in _OPERATORS and a.values.dtype.char in _COMPUTED_DTYPES
    if is_known and a.values.dtype == b.values.dtype:
        indices, found = _ENTRIES(name, how, offsets, keys, *arrays, *values)
    else:
        indices, left, right = _ENTRIES(name, how, offsets, keys, *arrays)
        left, right = take(a.values, left, 0, mode="fill"), take(b.values, right, 0, mode="fill")
        found = kinds.compute(op, left, right)
    return a.on(Pattern.of(a.pattern.frame, offsets, indices), found)


def list_keys(k: Builder, lists: _Lists, counts: Address, type: Type) -> None:
    """Also counts the entries of each of the result's rows."""
    (own, top, bottom), length = lists.own(k), k.var(0)
    for row in k.range(top, bottom):
        count = k.var(0)
        for keys, are_new in _in_order(k, lists, row):
            own.at(length).store(k.compress(keys, are_new))
            length += k.count(are_new)
            count += k.count(keys & _IN_BOTH == _IN_BOTH if lists.needs_both else are_new)
        counts.of(type)[row] = count.to(type)


def _in_order(k: Builder, lists: _Lists, row: Value) -> Iterator[tuple[Value, Value]]:
    """Vectors of a row's keys, and the lanes in which an index comes for the first time.

    The larger of each of a's next keys and b's in reverse are the largest of both, and they fall
    and then rise (a bitonic merge). An index that both have never straddles two vectors.
    """
    a, b, type, lanes = lists.a, lists.b, lists.type, k.target.lanes(lists.type)
    i, j = k.var(a.offset(k, row)), k.var(b.offset(k, row))
    a_end, b_end, backwards = a.offset(k, row + 1), b.offset(k, row + 1), range(lanes)[::-1]

    def upcoming(s: Structure, first: Value, end: Value, side: int) -> Value:
        is_own = k.iota(lanes, s.type) < (end - first).to(s.type)
        indices = s.indices.of(s.type).at(first).load(lanes, is_own).to(type)
        return k.select(is_own, ~indices << 2 | side, 0)

    with k.loop():
        k.break_if((i >= a_end) | (j >= b_end))
        left = upcoming(a, i, a_end, _IN_A)
        right = k.shuffle(upcoming(b, j, b_end, _IN_B), backwards)
        from_a, from_b = left | _IN_BOTH >= right, right | _IN_BOTH >= left
        largest = k.select(from_a, left, 0) | k.select(from_b, right, 0)
        keys = k.shuffle(sorted_bitonic(k, largest), backwards)
        before = k.shuffle(keys, [0, *range(lanes - 1)])
        after = k.shuffle(keys, [*range(1, lanes), lanes - 1])
        are_new = (keys != 0) & ((keys ^ before > _IN_BOTH) | (k.iota(lanes, type) == 0))
        yield k.select(keys ^ after > _IN_BOTH, keys, keys | after), are_new
        i += k.count(from_a)
        j += k.count(from_b)
    for s, first, end, side in ((a, i, a_end, _IN_A), (b, j, b_end, _IN_B)):  # one side's rest
        for entry in k.range(first, end, lanes):
            keys = upcoming(s, entry, end, side)
            yield keys, keys != 0


def write_merged(k: Builder, lists: _Lists, out: Structure, values: _Values) -> None:
    own, top, bottom = lists.own(k)
    place, i, j = (k.var(s.offset(k, top)) for s in (out, lists.a, lists.b))
    last, entries = out.offset(k, bottom), lists.a.offset(k, bottom) + lists.b.offset(k, bottom)
    arrays = [out.indices.of(out.type), *(each.of(values.out_type) for each in values.outs)]
    lanes = min(k.target.lanes(type) for type in (lists.type, out.type, values.type))
    for start in k.range(0, entries - i - j, lanes):
        k.break_if(place >= last)
        keys = own.at(start).load(lanes)
        in_a, in_b = keys & _IN_A != 0, keys & _IN_B != 0
        left = _spread(k, values, 0, i, lists.a.count, in_a)
        right = _spread(k, values, 1, j, lists.b.count, in_b)
        found = [_OPERATORS[values.op](left, right)] if values.op else [left, right]
        found = [~keys >> 2, *found]
        found = [k.compress(each, in_a & in_b) for each in found] if lists.needs_both else found
        stores = [(to, each.to(to.element)) for to, each in zip(arrays, found, strict=True)]
        store_before(k, stores, place.get(), last)
        place += k.count(in_a & in_b) if lists.needs_both else lanes


def _spread(
    k: Builder, values: _Values, side: int, entry: Variable, count: Size, has: Value
) -> Value:
    """One side's values from `entry` on, in the lanes that have one. `entry` moves past them."""
    lanes, counting, first = has.type.lanes, values.type.as_kind("int"), entry.get()
    steps = scan_lanes(k, has.to(counting), k.var(k.constant(0, counting)))
    entry += k.count(has)
    if values.op is None:
        return k.select(has, steps + first.to(counting), count.to(counting))
    source = values.sources[side].of(values.type).at(first)
    window = k.var(k.constant(0, values.type.vector(lanes)))
    with k.when(first + lanes <= count, likely=True):
        window.set(source.load(lanes))
    with k.otherwise():
        window.set(source.load(lanes, k.iota(lanes) < count - first))
    return k.select(has, k.permute(window, steps), 0)
