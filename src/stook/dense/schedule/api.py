"""`Schedule`: how a contraction's loops are cut, ordered, vectorised and threaded."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from stook.core.arguments import as_dtype, as_int
from stook.primitives.elements import Element
from stook.primitives.loops import ceil_div
from stook.runtime.cpu.targets import host_target

MATMUL_LOOPS = ("b", "i", "j", "k")
CONV_LOOPS = ("n", "y", "x", "c", "ry", "rx", "rc")
PIXELS = "nyx"  # n, y and x as one loop, so that a tile can run on from one row into the next
PIXEL_LOOPS = (PIXELS, *CONV_LOOPS[3:])
REDUCTIONS = ("k", "ry", "rx", "rc")
WIDTHS = (1, 2, 4, 8, 16, 32, 64)
MAX_DIRECTIVES = 64
PICKLE_FORMAT = 1

Directive: TypeAlias = tuple[Any, ...]  # a method's name, then its arguments


def vector_width(dtype: Any) -> int:
    """How many numbers of `dtype` one of this CPU's vector registers computes on.

    >>> stook.vector_width(np.float32) == 2 * stook.vector_width(np.float64)
    True

    Args:
        dtype: A numeric dtype.
    """
    element = Element.find(found := as_dtype("vector_width", dtype))
    if element is None:
        raise TypeError(f"vector_width: there is no arithmetic on {found}")
    return host_target().lanes(element.type)


class Schedule:
    """An immutable recipe for the loops of `matmul` or `conv2d`. Each method returns a new one.

    >>> s = stook.Schedule().split("j", "jo", "ji", 16).split("i", "io", "ii", 6).vectorize("ji")
    >>> stook.matmul(np.ones((7, 3)), np.ones((3, 20)), schedule=s).sum().item()
    420.0

    The loops of `matmul` are b (batch), i (rows), j (columns) and k (the sum). Those of `conv2d`
    are n (images), y, x and c (output channels), and the sums ry, rx and rc. A schedule changes
    only speed and rounding. `stook.plan` shows the loops that it gives.
    """

    __slots__ = ("_text",)
    __module__ = "stook"  # what pickles record
    _text: str  # the directives as JSON: quick to hash, and a constant to `torch.compile`

    def __init__(self) -> None:
        object.__setattr__(self, "_text", "[]")

    def split(self, loop: str, outer: str, inner: str, factor: int) -> Schedule:
        """Replace a loop by two nested loops: tiling.

        >>> s = stook.Schedule().split("j", "jo", "ji", 16)

        Args:
            loop: The name of the loop to split.
            outer: A name for the new outer loop.
            inner: A name for the new inner loop.
            factor: The inner loop's number of iterations, which need not divide the loop's.
        """
        factor = as_int("Schedule.split", "factor", factor)
        if factor < 1:
            raise ValueError(f"Schedule.split: factor is {factor}, but must be 1 or more")
        return self._then("split", (loop, outer, inner), factor)

    def reorder(self, *loops: str) -> Schedule:
        """Change the nesting of some loops. The others keep their places.

        >>> s = stook.Schedule().reorder("k", "j")

        Args:
            *loops: Their names in the new order, outermost first.
        """
        return self._then("reorder", loops)

    def vectorize(self, loop: str, width: int | None = None) -> Schedule:
        """Run a loop in the lanes of vector registers.

        >>> s = stook.Schedule().split("j", "jo", "ji", 16).vectorize("ji")

        Args:
            loop: Its name. Of a loop that was split, only the innermost part can be vectorised.
            width: The number of lanes, a power of 2 up to 64; by default, `vector_width(dtype)`.
        """
        if width is None:
            return self._then("vectorize", (loop,))
        width = as_int("Schedule.vectorize", "width", width)
        if width not in WIDTHS:
            raise ValueError(f"Schedule.vectorize: width is {width}, but must be one of {WIDTHS}")
        return self._then("vectorize", (loop,), width)

    def unroll(self, *loops: str) -> Schedule:
        """Write out each iteration. Unrolled loops over the result join the register tile.

        >>> s = stook.Schedule().split("i", "io", "ii", 6).unroll("ii")

        Args:
            *loops: The names of the loops to unroll.
        """
        return self._then("unroll", loops)

    def parallel(self, *loops: str) -> Schedule:
        """Share loops among threads. They become the outermost.

        >>> s = stook.Schedule().parallel("i")

        Args:
            *loops: Their names. A loop of the sum cannot be parallel.
        """
        return self._then("parallel", loops)

    def _then(self, verb: str, names: Sequence[str], *numbers: int) -> Schedule:
        if not names or not all(isinstance(name, str) and name for name in names):
            raise TypeError(f"Schedule.{verb}: expected the names of loops, not {names!r}")
        directives = (*directives_of(self._text), (verb, *names, *numbers))
        if len(directives) > MAX_DIRECTIVES:
            raise ValueError(f"Schedule.{verb}: a schedule has at most {MAX_DIRECTIVES} steps")
        first, conv = directives[0][1], PIXEL_LOOPS if mentions(directives, PIXELS) else CONV_LOOPS
        if first not in (*MATMUL_LOOPS, *CONV_LOOPS, PIXELS):
            raise ValueError(
                f"Schedule.{verb}: there is no loop {first!r}; matmul has "
                f"{' '.join(MATMUL_LOOPS)}, and conv2d has {' '.join(CONV_LOOPS)}"
            )
        Outline(f"Schedule.{verb}", MATMUL_LOOPS if first in MATMUL_LOOPS else conv, directives)
        return schedule_of(directives)

    def __repr__(self) -> str:
        steps = directives_of(self._text)
        calls = [f".{verb}({', '.join(map(repr, arguments))})" for verb, *arguments in steps]
        return "stook.Schedule()" + "".join(calls)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schedule) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("a Schedule is immutable; its methods return a new one")

    def __getstate__(self) -> tuple[int, str]:
        return PICKLE_FORMAT, self._text

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if state[0] != PICKLE_FORMAT:
            raise ValueError(f"Schedule: this was pickled in format {state[0]}; upgrade stook")
        object.__setattr__(self, "_text", state[1])


def schedule_of(directives: Sequence[Directive]) -> Schedule:
    schedule = Schedule()
    object.__setattr__(schedule, "_text", json.dumps(directives))
    return schedule


def text_of(name: str, schedule: Any) -> str:
    if not isinstance(schedule, Schedule):
        raise TypeError(f"{name}: schedule must be a stook.Schedule, not {schedule!r}")
    return schedule._text


@functools.lru_cache(256)
def directives_of(text: str) -> tuple[Directive, ...]:
    return tuple(map(tuple, json.loads(text)))


def mentions(directives: Sequence[Directive], loop: str) -> bool:
    """Whether they act on the contraction's own loop of that name."""
    for verb, *arguments in directives:
        if loop in (arguments[:1] if verb == "split" else arguments):
            return True
        if verb == "split" and loop in arguments:
            return False
    return False


class Part(NamedTuple):
    name: str
    turns: int | None  # None for a loop's outermost part, which takes what is left


class Outline:
    """What directives ask of the given loops, before any size is known."""

    def __init__(
        self,
        name: str,
        loops: Sequence[str],
        directives: Sequence[Directive],
        reductions: Sequence[str] = REDUCTIONS,
    ) -> None:
        self.name, self.reductions = name, reductions
        self.parts = {loop: [Part(loop, None)] for loop in loops}  # each loop's, outermost first
        self.roots = {loop: loop for loop in loops}  # the loop that each part is of
        self.reordered: list[str] | None = None
        self.unrolled: list[str] = []
        self.threaded: list[str] = []
        self.vector: str | None = None
        self.width: int | None = None
        for verb, *arguments in directives:
            getattr(self, f"_{verb}")(*arguments)

    def is_reduction(self, part: str) -> bool:
        return self.roots[part] in self.reductions

    def inner_halves(self) -> list[str]:
        """The innermost part of each loop over the result that has been split."""
        split = [parts[-1].name for parts in self.parts.values() if len(parts) > 1]
        return [part for part in split if not self.is_reduction(part)]

    def order(self) -> list[str]:
        if self.reordered is not None:
            return self.reordered
        halves, names = self.inner_halves(), [p.name for ps in self.parts.values() for p in ps]
        return [name for name in names if name not in halves] + halves

    def _split(self, loop: str, outer: str, inner: str, factor: int) -> None:
        self._check_unmarked("split", loop)
        root = self.roots.pop(loop)
        for name in (outer, inner):
            if name in self.roots:
                raise ValueError(f"{self.name}: there is already a loop {name!r}")
            self.roots[name] = root
        parts = self.parts[root]
        place = [part.name for part in parts].index(loop)
        turns = parts[place].turns
        parts[place : place + 1] = (
            Part(outer, turns and ceil_div(turns, factor)),
            Part(inner, factor),
        )
        if self.reordered is not None:
            place = self.reordered.index(loop)
            self.reordered[place : place + 1] = outer, inner

    def _reorder(self, *loops: str) -> None:
        for loop in loops:
            self._check_known(loop)
        if len(set(loops)) < len(loops):
            raise ValueError(f"{self.name}: reorder{loops} names a loop twice")
        given = iter(loops)
        self.reordered = [next(given) if name in loops else name for name in self.order()]

    def _vectorize(self, loop: str, width: int | None = None) -> None:
        self._check_unmarked("vectorised", loop, self.unrolled)
        if self.vector is not None:
            raise ValueError(
                f"{self.name}: only one loop can be vectorised, and {self.vector!r} is"
            )
        if self.roots[loop] == PIXELS:
            raise ValueError(f"{self.name}: {PIXELS} is not evenly spaced in memory; vectorise x")
        if (innermost := self.parts[self.roots[loop]][-1].name) != loop:
            raise ValueError(
                f"{self.name}: lanes are neighbours, so {innermost!r} can be vectorised, "
                f"but not {loop!r}"
            )
        self.vector, self.width = loop, width

    def _unroll(self, *loops: str) -> None:
        for loop in loops:
            self._check_unmarked("unrolled", loop, [self.vector, *self.unrolled])
            self.unrolled.append(loop)

    def _parallel(self, *loops: str) -> None:
        for loop in loops:
            self._check_unmarked("parallel", loop, self.threaded)
            if self.is_reduction(loop):
                raise ValueError(
                    f"{self.name}: {loop!r} is a reduction, and cannot be parallel: "
                    "its turns all add to the same results"
                )
            self.threaded.append(loop)

    def _check_known(self, loop: str) -> None:
        if loop not in self.roots:
            known = " ".join(self.order())
            raise ValueError(f"{self.name}: there is no loop {loop!r}; the loops are {known}")

    def _check_unmarked(self, wish: str, loop: str, allowed: Sequence[str | None] = ()) -> None:
        self._check_known(loop)
        vectors = [self.vector] if self.vector else []
        marks = {"vectorised": vectors, "unrolled": self.unrolled, "parallel": self.threaded}
        for mark, loops in marks.items():
            if loop in loops and loop not in allowed:
                raise ValueError(f"{self.name}: {loop!r} is {mark}, so it cannot also be {wish}")
