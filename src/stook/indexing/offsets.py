"""Kernel parts that read indices, bound them, and turn them into offsets in `x`."""

from __future__ import annotations

from collections.abc import Sequence

from stook.indexing.access import ROLLING_MODES, SKIPPING_MODES, absent_index
from stook.indexing.nest import FIRST_TERM, Nest, Term, X
from stook.ir import BOOL, I64, U64, Builder, Pointer, Value
from stook.primitives.groups import Space, own_position
from stook.primitives.loops import Loop, Tiling, walk


def locate_row(k: Builder, nest: Nest, row: Sequence[Value]) -> tuple[Value, Value]:
    """The offset in `x` of a row, and whether its indices are to be used rather than skipped."""
    start = k.constant(0)
    offset, usable, wrong = _locate(k, nest.row_terms, nest.inner, row, start, 1)
    k.fail_if(wrong)
    return row[X] + offset, usable


def locate_columns(
    k: Builder, nest: Nest, row: Sequence[Value], column: Value, lanes: int
) -> tuple[Value, Value]:
    """The same for `lanes` columns, relative to their row. Skipped offsets are safe to read."""
    offsets, usable, wrong = _locate(k, nest.column_terms, nest.inner, row, column, lanes)
    k.fail_if(k.any(wrong))
    stride = nest.inner.strides[X]
    return offsets + column * stride + k.iota(lanes) * stride, usable


def locate_position(
    k: Builder, terms: Sequence[Term], streams: Sequence[Value]
) -> tuple[Value, Value]:
    """The same for one position, on a device, which must be told what was wrong and where."""
    zero = k.constant(0)
    still, offset, usable = Loop(1, (zero,) * len(streams)), zero, k.constant(1, BOOL)
    for term in terms:
        part, is_usable, wrong = _locate(k, [term], still, streams, zero, 1)
        if term.mode in ("raise", "absent"):
            place = streams[term.stream]
            k.fail_if(wrong, read_indices(k, term, place, zero, 1), term.stream - FIRST_TERM, place)
        offset, usable = offset + part, usable & is_usable
    return offset, usable


def check_each_index(k: Builder, space: Space, term: Term) -> None:
    for position in own_position(k, space.size):
        locate_position(k, [term], space.offsets(k, position))


def check_indices(k: Builder, nest: Nest, tiling: Tiling) -> None:
    """Fails if any index is out of range, and writes nothing."""
    tile = tiling.tile(k, k.group)
    for row in walk(k, nest.outer, tile):
        locate_row(k, nest, row)
        for column, lanes in k.strips(tile.first, tile.last, k.target.lanes(I64)):
            locate_columns(k, nest, row, column, lanes)


def indices_at(nest: Nest, term: Term, row: Sequence[Value], column: Value) -> Pointer:
    offset = row[term.stream] + column * nest.inner.strides[term.stream]
    indices: Pointer = (term.indices + offset).of(term.type)
    return indices


def read_indices(k: Builder, term: Term, offset: Value, stride: Value, lanes: int) -> Value:
    """`lanes` indices as int64; a uint64 of 2**63 or more comes out negative."""
    indices = (term.indices + offset).of(term.type)
    if lanes == 1:
        raw = indices.load()
    else:
        raw = k.var(k.constant(0, term.type.vector(lanes)))
        with k.when(stride == term.type.bytes):
            raw.set(indices.load(lanes))
        with k.otherwise():
            raw.set(indices.gather([stride * lane for lane in range(lanes)]))
    return (k.byteswap(raw) if term.swapped else raw).to(I64)


def wrap(k: Builder, term: Term, index: Value) -> Value:
    """`index` modulo the limit. Division is slow, and few calls need any."""
    signed = term.type.kind == "int"
    result = k.var(k.select(index < 0, index + term.limit, index) if signed else index)
    with k.when(k.any(~result.below(term.limit))):
        if signed:
            remainder = result % term.limit
            result.set(k.select(remainder < 0, remainder + term.limit, remainder))
        else:
            result.set((result.view(U64) % term.limit.view(U64)).view(I64))
    return result.get()


def _locate(
    k: Builder, terms: Sequence[Term], inner: Loop, row: Sequence[Value], column: Value, lanes: int
) -> tuple[Value, Value, Value]:
    offsets = k.constant(0, I64.vector(lanes))
    usable, wrong = k.constant(1, BOOL.vector(lanes)), k.constant(0, BOOL.vector(lanes))
    for term in terms:
        stride = inner.strides[term.stream]
        index = read_indices(k, term, row[term.stream] + column * stride, stride, lanes)
        if term.mode in ROLLING_MODES:
            turn = row[term.stream + 1] + (column + k.iota(lanes)) * inner.strides[term.stream + 1]
            index = turn - shift(k, term, index)
            index = k.select(index < 0, index + term.limit, index)
        else:
            index, is_usable, is_wrong = bounded(k, term, index)
            usable, wrong = usable & is_usable, wrong | is_wrong
        offsets = offsets + _offset(term, index)
    return offsets, usable, wrong


def bounded(k: Builder, term: Term, given: Value) -> tuple[Value, Value, Value]:
    """Indices as their mode has them, which are to be used, and which are errors."""
    always = k.constant(1, BOOL.vector(given.type.lanes))
    if term.mode == "clip":
        clipped = k.select(given.below(term.limit), given, _nearest_end(k, term, given))
        return clipped, always, ~always
    if term.mode == "wrap":
        return wrap(k, term, given), always, ~always
    index = k.select(given < 0, given + term.limit, given) if term.from_end else given
    inside = index.below(term.limit)
    if term.mode not in SKIPPING_MODES:
        return index, always, ~inside
    wrong = ~inside & (given != absent_index(term.type.bits)) if term.mode == "absent" else ~always
    return k.select(inside, index, 0), inside, wrong


def shift(k: Builder, term: Term, index: Value) -> Value:
    """How far a rolling term moves elements toward the end: from 0 to the limit, inclusive."""
    wrapped = wrap(k, term, index)
    return wrapped if term.mode == "roll" else term.limit - wrapped


def _nearest_end(k: Builder, term: Term, index: Value) -> Value:
    last: Value = term.limit - 1
    return k.select(index < 0, 0, last) if term.type.kind == "int" else last


def _offset(term: Term, index: Value) -> Value:
    parts = []
    for axis in term.axes[:0:-1]:
        parts.append(index % axis.extent * axis.strides[0])
        index = index // axis.extent
    offset: Value = sum(parts, index * term.axes[0].strides[0])
    return offset
