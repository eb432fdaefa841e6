"""Checking indices ahead of a write, and naming the one that a kernel refused."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from stook.core.operation import NDArray, View
from stook.indexing.access import NOWHERE, ROLLING_MODES, Access, Lookup, absent_index
from stook.indexing.nest import FIRST_TERM, Nest, Term, loops_of, terms_of
from stook.indexing.offsets import check_each_index, check_indices
from stook.ir import Fixed, Step, Target
from stook.primitives.groups import Space, item_each
from stook.primitives.loops import Loop, Tiling, merge, task_work

_INDEX_WORK = 4
_SEARCH_CHUNK = 1 << 16


def checks(access: Access, x: View, indices: Sequence[View], target: Target) -> list[Step]:
    """Steps that fail if the access would, reading each index once.

    An axis with nothing on it has nowhere to clip or wrap to, so there those modes raise too.
    """
    empty = 0 in access.shape
    if access.mode in ("skip", *ROLLING_MODES) or (empty and access.mode in ("clip", "wrap")):
        return []
    followed = {axis for lookup in access.lookups for axis in lookup.follows if axis != NOWHERE}
    if any(access.shape[axis] == 0 for axis in followed):
        return []
    loops = loops_of(access, x, View(x.buffer, (), (), x.dtype).broadcast(access.shape), indices)
    steps = []
    for term in terms_of(access, x, indices):
        if term.mode in ("clip", "wrap"):
            if term.limit > 0:
                continue
            term = term._replace(mode="raise")
        steps.append(
            _check_on_device(term, loops, target) if target.is_gpu else _check(term, loops)
        )
    return steps


def _check(term: Term, loops: Sequence[Loop]) -> Step:
    own = [Loop(loop.extent, (0, 0, loop.strides[term.stream])) for loop in loops]
    own = sorted(
        (loop for loop in own if loop.strides[-1]), key=lambda loop: -abs(loop.strides[-1])
    )
    term = term._replace(stream=Fixed(FIRST_TERM), axes=(Loop(1, (0,)),))
    nest = Nest.of(term.indices, term.indices, merge(own), [term])
    work = nest.rows * nest.inner.extent * _INDEX_WORK
    tiling = Tiling.in_order(nest.rows, nest.inner.extent, task_work(work) // _INDEX_WORK)
    return Step.of(check_indices, nest, tiling, groups=tiling.tiles, work=work)


def _check_on_device(term: Term, loops: Sequence[Loop], target: Target) -> Step:
    own = [Loop(n, (0,) * term.stream + (s[term.stream],)) for n, s in loops if s[term.stream]]
    space = Space.of(own, term.stream + 1)
    term = term._replace(axes=(Loop(1, (0,)),))
    return item_each(check_each_index, space, term, count=space.size, target=target)


def index_error(name: str, access: Access, indices: Sequence[NDArray], what: str) -> IndexError:
    error = find_index_error(name, access, indices, what)
    return error or IndexError(f"{name}: an index was out of range, and has changed since")


def find_index_error(
    name: str, access: Access, indices: Sequence[NDArray], what: str
) -> IndexError | None:
    for lookup in access.lookups:
        found = _first_out_of_range(access, lookup, indices[lookup.operand])
        if found is not None:
            return _out_of_range(name, access, lookup, *found, what, len(indices))
    return None


def reported_index_error(
    name: str, access: Access, indices: Sequence[View], what: str, evidence: Sequence[int]
) -> IndexError:
    """From the index, its lookup and its offset, as `locate_position` reports them."""
    value, number, offset, *_ = evidence
    lookup = access.lookups[number]
    array = indices[lookup.operand]
    place = [lookup.component if follows == NOWHERE else 0 for follows in lookup.follows]
    moving = [a for a in array.order if lookup.follows[a] != NOWHERE and array.shape[a] > 1]
    offset -= sum(min(0, array.strides[axis]) * (array.shape[axis] - 1) for axis in moving)
    for axis in moving:
        if array.strides[axis]:
            turns, offset = divmod(offset, abs(array.strides[axis]))
            place[axis] = turns if array.strides[axis] > 0 else array.shape[axis] - 1 - turns
    value = value % 2**64 if array.dtype.kind == "u" else value
    return _out_of_range(name, access, lookup, value, place, what, len(indices))


def _out_of_range(
    name: str,
    access: Access,
    lookup: Lookup,
    value: int,
    place: Sequence[int],
    what: str,
    arrays: int,
) -> IndexError:
    size, window = access.size(lookup), access.window(lookup)
    if len(lookup.axes) == 1:
        where = f"axis {lookup.axes[0]} of size {size}"
    else:
        where = f"the {size} elements of axes {lookup.axes}"
    if window != 1:
        where += f", with a window of {window}"
    array = f"index array {lookup.operand}" if arrays > 1 else what
    source = f" ({array}[{', '.join(map(str, place))}])" if place else ""
    return IndexError(f"{name}: index {value} is out of range for {where}{source}")


def _first_out_of_range(
    access: Access, lookup: Lookup, array: NDArray
) -> tuple[int, tuple[int, ...]] | None:
    key = [
        slice(lookup.component, lookup.component + 1)
        if follows == NOWHERE
        else slice(0, 1 if stride == 0 else None)
        for follows, stride in zip(lookup.follows, array.strides, strict=True)
    ]
    part, limit = array[(*key, ...)], access.limit(lookup)
    for start in range(0, part.size, _SEARCH_CHUNK):
        chunk = part.flat[start : start + _SEARCH_CHUNK]
        wrong = (chunk >= limit) | (chunk < (-limit if access.from_end else 0))
        if access.mode == "absent":
            wrong &= chunk != absent_index(8 * chunk.itemsize)
        if wrong.any():
            first = int(wrong.argmax())
            place = np.unravel_index(start + first, part.shape)
            return int(chunk[first]), tuple(
                int(p) + k.start for p, k in zip(place, key, strict=True)
            )
    return None
