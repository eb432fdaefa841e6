"""The one description of indexing that every spelling lowers to.

An access maps each position `p` of a *selection* (gather's result, scatter's updates) to a
position in `x`. Along each axis of `x` that position is

    start + step * p[follows] + (the index that a lookup reads at p)

Slices, windows and batch axes are all the first two terms. No operand is ever reshaped,
broadcast or copied to fit this form.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from stook.core.intake import RENUMBER
from stook.core.operation import Shape, Shaped

NOWHERE = -1
ABSENT = 2**63 - 1  # the index of a row that has no place; in int32, the largest of that type
SKIPPING_MODES = ("skip", "absent")
ROLLING_MODES = ("roll", "unroll")
_ADVICE = dict.fromkeys("OSTUM", RENUMBER) | {
    "f": "; drop or fill any that are missing, and convert the rest to int64"
}


class Walk(NamedTuple):
    """How one axis of `x` is traversed."""

    follows: int = NOWHERE  # an axis of the selection
    start: int = 0
    step: int = 1


class Lookup(NamedTuple):
    """One index for each position of the selection."""

    operand: int  # counted among the index arrays
    axes: tuple[int, ...]  # the axes of x that it addresses, as if flattened
    follows: tuple[int, ...]  # for each axis of the index array, an axis of the selection
    component: int = 0  # its place along an axis of the index array that follows nothing


class Access(NamedTuple):
    """`mode` says what an index out of range does.

    "raise", "clip" and "wrap" are NumPy's. "skip" is gather's "fill" and scatter's "drop".
    "absent" skips `ABSENT` and raises for others. Under "roll" the index is a shift that is
    subtracted from the walk, modulo the axis; under "unroll" it is added.
    """

    x_shape: Shape
    shape: Shape  # the selection's
    walks: tuple[Walk, ...]
    lookups: tuple[Lookup, ...] = ()
    mode: str = "raise"
    from_end: bool = True  # whether negative indices count from the end

    @staticmethod
    def whole(shape: Shape) -> Access:
        """Every element, in its own place."""
        return Access(shape, shape, tuple(map(Walk, range(len(shape)))))

    def batched(self, size: int, x_too: bool, indices_too: Sequence[bool]) -> Access:
        """With a new first axis in the selection, and in those operands that have it."""

        def moved(axis: int) -> int:
            return NOWHERE if axis == NOWHERE else axis + 1

        walks = [Walk(0)] * x_too + [w._replace(follows=moved(w.follows)) for w in self.walks]
        lookups = [
            lookup._replace(
                axes=tuple(axis + x_too for axis in lookup.axes),
                follows=(0,) * indices_too[lookup.operand] + tuple(map(moved, lookup.follows)),
            )
            for lookup in self.lookups
        ]
        x_shape, shape = (size,) * x_too + self.x_shape, (size, *self.shape)
        return Access(x_shape, shape, tuple(walks), tuple(lookups), self.mode, self.from_end)

    def without_whole_axes(self) -> Access:
        """With size 1 on the axes that every index takes whole."""
        indexed = {axis for lookup in self.lookups for axis in lookup.axes}
        varying = {axis for lookup in self.lookups for axis in lookup.follows} | {NOWHERE}
        x_shape, shape = list(self.x_shape), list(self.shape)
        for axis, (follows, start, step) in enumerate(self.walks):
            free = axis not in indexed and follows not in varying
            if free and (start, step, shape[follows]) == (0, 1, x_shape[axis]):
                x_shape[axis] = shape[follows] = 1
        return self._replace(x_shape=tuple(x_shape), shape=tuple(shape))

    def size(self, lookup: Lookup) -> int:
        return math.prod(self.x_shape[axis] for axis in lookup.axes)

    def window(self, lookup: Lookup) -> int:
        """How many elements, from the index on, must lie inside `x`."""
        if len(lookup.axes) != 1 or self.mode in ROLLING_MODES:
            return 1
        follows = self.walks[lookup.axes[0]].follows
        return 1 if follows == NOWHERE else self.shape[follows]

    def limit(self, lookup: Lookup) -> int:
        """Indices are in range below this."""
        return self.size(lookup) - self.window(lookup) + 1


def absent_index(bits: int) -> int:
    return 2**31 - 1 if bits == 32 else ABSENT


def check_integers(name: str, what: str, arrays: Sequence[Shaped]) -> None:
    for array in arrays:
        if array.dtype.kind not in "iu":
            advice = _ADVICE.get(array.dtype.kind, "") if what in ("ids", "indices") else ""
            raise TypeError(f"{name}: {what} must be integers, not {array.dtype}{advice}")
