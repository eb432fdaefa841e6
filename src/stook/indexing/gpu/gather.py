"""Gather on a device: a work-item for each word of the result."""

from __future__ import annotations

import math
from collections.abc import Sequence

from stook.core.operation import View
from stook.indexing.access import SKIPPING_MODES, Access
from stook.indexing.locating import locate_position
from stook.indexing.nest import SELECTION, Term, X, first_element, loops_of, terms_of
from stook.ir import Address, Builder, Step, Target, Type
from stook.primitives.groups import Space, item_each, own_position
from stook.primitives.loops import Loop


def plan_gather(
    access: Access,
    x: View,
    indices: Sequence[View],
    result: View,
    fill: View | None,
    target: Target,
) -> Step:
    word = math.gcd(x.dtype.itemsize, 8)  # all that an item is sure to be aligned to
    fills = fill is not None and access.mode in SKIPPING_MODES
    loops = sorted(
        loops_of(access, x, result, indices), key=lambda loop: -abs(loop.strides[SELECTION])
    )
    terms = terms_of(access, x, indices)
    streams = len(loops[0].strides) if loops else 2 + len(terms)
    # One more stream, the last, finds the word of the fill value.
    loops = [Loop(extent, (*strides, 0)) for extent, strides in loops]
    loops.append(Loop(x.dtype.itemsize // word, (word, word, *[0] * (streams - 2), word * fills)))
    space = Space.of(loops, streams + 1)
    arguments = (
        first_element(access, x),
        result.buffer,
        tuple(terms),
        fill.buffer if fill and fills else None,
    )
    return item_each(
        gather_words,
        space,
        *arguments,
        Type.raw(word),
        count=space.size,
        target=target,
        work=result.nbytes,
    )


def gather_words(
    k: Builder,
    space: Space,
    x: Address,
    out: Address,
    terms: Sequence[Term],
    fill: Address | None,
    word: Type,
) -> None:
    for position in own_position(k, space.size):
        streams = space.offsets(k, position)
        offset, usable = locate_position(k, terms, streams)
        value = (x + (streams[X] + offset)).of(word).load()
        if fill is not None:
            value = k.select(usable, value, (fill + streams[-1]).of(word).load())
        (out + streams[SELECTION]).store(value)
