"""Gather on a device: a work-item for each short run of the result's words."""

from __future__ import annotations

import math
from collections.abc import Sequence

from stook.core.operation import View
from stook.indexing.gather.cpu import Fill
from stook.indexing.nest import FIRST_TERM, SELECTION, Term, X
from stook.indexing.offsets import locate_position
from stook.ir import Address, Builder, Fixed, Step, Target, Type
from stook.primitives.groups import Runs, item_each, item_lanes
from stook.primitives.loops import Loop, merge


def plan_gather(
    x: View, result: View, loops: list[Loop], terms: list[Term], fill: Fill | None, target: Target
) -> Step:
    word = math.gcd(x.dtype.itemsize, 8)  # all that an item is sure to be aligned to
    fills = fill is not None
    streams = len(loops[0].strides) if loops else FIRST_TERM + len(terms)
    # One more stream, the last, finds the word of the fill value.
    loops = [Loop(extent, (*strides, 0)) for extent, strides in loops]
    loops.append(Loop(x.dtype.itemsize // word, (word, word, *[0] * (streams - 2), word * fills)))
    *outer, inner = merge(loops) or loops[-1:]
    # Compiled in: which streams stand still along the run, and which move by a word.
    inner = Loop(inner.extent, tuple(Fixed(s) if s in (0, word) else s for s in inner.strides))
    lanes = item_lanes(target, word) if inner.strides[SELECTION] == word else 1
    runs = Runs.of(outer, inner, lanes)
    arguments = runs, x.buffer, result.buffer, tuple(terms), fill and fill.item, Type.raw(word)
    return item_each(
        gather_words, *arguments, count=runs.space.size, target=target, work=result.nbytes
    )


def gather_words(
    k: Builder,
    runs: Runs,
    x: Address,
    out: Address,
    terms: Sequence[Term],
    fill: Address | None,
    word: Type,
) -> None:
    """A run that is part of one contiguous row reads its indices once."""
    moves = [s if isinstance(s, Fixed) else None for s in runs.inner.strides]
    is_row = moves[X] == word.bytes and all(move == 0 for move in moves[FIRST_TERM:-1])
    for first, _, lanes in runs.own(k):
        length, pieces = lanes if is_row else 1, []
        for lane in range(0, lanes, length):
            streams = runs.moved(first, lane)
            offset, usable = locate_position(k, terms, streams)
            piece = (x + (streams[X] + offset)).of(word).load(length)
            if fill is not None:
                words = [runs.moved(streams, each)[-1] for each in range(length)]
                piece = k.select(usable, piece, fill.of(word).gather(words))
            pieces.append(piece)
        (out + first[SELECTION]).store(k.pack(pieces))
