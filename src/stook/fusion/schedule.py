"""Cuts a graph into loops: which values are stored, and which loop computes each.

Everything else is computed in registers, again in each loop that needs it.
"""

from __future__ import annotations

import enum
import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from stook.fusion.graph import (
    INDICES,
    REDUCTIONS,
    RESHAPES,
    Pipeline,
    RowGraph,
    details,
    stored_dtype,
)
from stook.primitives.loops import Loop as Run
from stook.primitives.loops import merge

# Dot products that several loops need are stored, up to so many bytes a row in all.
STORED_ROW_BYTES = 32
NARROW_BYTES = 64  # a computed row that is gathered is stored up to here, and else computed again
# A reduction within a row that is broadcast again waits on the stack, and is computed again for
# each panel. That needs short rows, and few. Otherwise it is stored, unless it has few terms.
STAGED_ELEMENTS, STAGED_BYTES, FEW_TERMS = 512, 8 << 10, 8
_MAX_LANES = 16
_MAX_PLANES = 4  # reductions in one loop
_GIVEN = ("operand", "ids", "offsets")
_ALWAYS_STORED = ("index", "copy", *REDUCTIONS)
_VIEWS = (*RESHAPES, "take", "first", "convert", "constant")


class Way(enum.Flag):
    """How the elements of a node reach those of a stored one."""

    IN_PLACE = 0
    GATHERED = enum.auto()
    ELSEWHERE = enum.auto()  # gathered, but not just by the index that the stored one reduces by
    REPEATED = enum.auto()
    REDUCED = enum.auto()
    SHARED = enum.auto()


@dataclass(frozen=True)
class Loop:
    """Over the rows of its first node's argument if that is a reduction, and else over its own.

    Nodes that follow reductions are their epilogue.
    """

    pipeline: Pipeline
    computed: tuple[int, ...]
    written: tuple[int, ...]
    read: tuple[int, ...]
    line: int  # within each run of so many elements, no broadcast wraps around

    @property
    def reductions(self) -> list[int]:
        return [n for n in self.computed if self.pipeline.formula.nodes[n].op in REDUCTIONS]

    @property
    def op(self) -> str:
        """Of its reductions."""
        node = self.pipeline.formula.nodes[self.computed[0]]
        return "sum" if node.op == "total" else str(details(node)[0])

    @property
    def sources(self) -> list[int]:
        """What is computed for each of its rows."""
        nodes = self.pipeline.formula.nodes
        return [nodes[number].args[0] for number in self.reductions] or list(self.computed)

    @property
    def index(self) -> int | None:
        """What its entries are grouped by."""
        node = self.pipeline.formula.nodes[self.computed[0]]
        return node.args[1] if node.op == "segment" else None


class Schedule(NamedTuple):
    loops: list[Loop]
    grouped: set[int]  # the indices that something is reduced by
    hosts: dict[int, int]  # for a temporary, a result that overwrites it as it is last read


@functools.lru_cache(1024)
def scheduled(pipeline: Pipeline, *, is_gpu: bool) -> Schedule:
    cut, nodes, outputs = _Cut(pipeline, is_gpu), pipeline.formula.nodes, pipeline.outputs
    groups: list[list[int]] = []
    home: dict[int, int] = {}
    temporaries = {n for n in cut.stored.difference(outputs) if nodes[n].op != "index"}

    def turn(root: int) -> tuple[bool, bool, int]:
        """Given indices go first, so nothing is written before they have passed. Hosts go last."""
        may_host = not cut.readers(root) and any(cut.is_aligned(n, root) for n in temporaries)
        return not is_given_index(pipeline, root), may_host and nodes[root].op == "segment", root

    for root in sorted(cut.stored, key=turn):
        home[root] = _home(pipeline.graph, root, cut.reads(root), groups, home)
        if home[root] == len(groups):
            groups.append([])
        groups[home[root]].append(root)

    loops: list[Loop] = []
    hosts: dict[int, int] = {}
    for place, group in enumerate(groups):
        read = {number for root in group for number in cut.reads(root)}.difference(group)
        written = [n for n in group if n in outputs or not cut.readers(n) <= set(group)]
        loops.append(Loop(pipeline, (*group,), (*written,), (*sorted(read),), cut.line(group)))
        guests = [
            number
            for number in sorted(read & temporaries)
            if all(
                home[root] < place or (root in group and cut.is_aligned(number, root))
                for root in cut.readers(number)
            )
        ]
        hosts.update(zip(guests, [n for n in group if n in outputs], strict=False))
    needed = [nodes[n] for n in cut.uses.keys() | cut.stored if n not in pipeline.known]
    grouped = {node.args[-1] for node in needed if node.op in ("segment", "offsets")}
    return Schedule(loops, grouped, hosts)


def is_given_index(pipeline: Pipeline, number: int) -> bool:
    node = pipeline.formula.nodes[number]
    return node.op == "index" and pipeline.formula.nodes[node.args[0]].op in _GIVEN


def is_view(graph: RowGraph, number: int, stored: Any) -> bool:
    """Whether getting a node's elements takes no more than loading them."""
    node = graph.nodes[number]
    if number in stored or node.op in _GIVEN:
        return True
    return node.op in _VIEWS and all(is_view(graph, arg, stored) for arg in node.args[:1])


def broadcast_runs(graph: RowGraph, number: int, arg: int) -> list[Run]:
    """The loops over a node's tail, each with its step among the elements of an argument."""
    tail, own = graph.forms[number].tail, graph.forms[arg].tail
    own = (1,) * (len(tail) - len(own)) + own
    steps = [math.prod(own[axis + 1 :]) * (size != 1) for axis, size in enumerate(own)]
    return merge(Run(size, (step,)) for size, step in zip(tail, steps, strict=True))


def shuffled_run(runs: list[Run]) -> int:
    """Within runs of this length, a broadcast's aligned vector is a load and at most a shuffle."""
    *outer, (extent, (stride,)) = runs
    whole = extent * outer[-1].extent if outer else extent
    is_regular = extent in (2, 4, 8) and (whole % _MAX_LANES == 0 or _MAX_LANES % whole == 0)
    return int(whole if is_regular and not stride else extent)


class _Cut:
    """The nodes to store, chosen from the results backward."""

    def __init__(self, pipeline: Pipeline, is_gpu: bool) -> None:
        self.graph, self.known, self.stored = pipeline.graph, pipeline.known, set(pipeline.outputs)
        self.uses: dict[int, set[tuple[int, Way]]] = {}  # the stored nodes computed from each
        self._stack = 0 if is_gpu else STAGED_BYTES
        self._gathering = set[int]()  # what is computed from a take, with nothing stored between
        for number, node in enumerate(self.graph.nodes):
            is_inline = number not in self.known and node.op not in (*REDUCTIONS, "index", "along")
            if is_inline and (node.op == "take" or not self._gathering.isdisjoint(node.args)):
                self._gathering.add(number)
        products = [number for number in self.known if self.graph.nodes[number].op == "along"]
        self._room = STORED_ROW_BYTES - sum(map(self._row_bytes, products))
        for number, node in reversed(list(enumerate(self.graph.nodes))):
            if number in self.known or not (number in self.uses or number in self.stored):
                continue
            if number not in self.stored and self._is_worth_storing(number):
                self.stored.add(number)
                self._room -= self._row_bytes(number) * (node.op == "along")
            own = {(number, Way.IN_PLACE)} if number in self.stored else self.uses[number]
            for side, arg in enumerate(node.args):
                self.uses.setdefault(arg, set()).update(
                    (root, way | self._step(number, side, root, way)) for root, way in own
                )

    def _step(self, number: int, side: int, root: int, way: Way) -> Way:
        node, reduction = self.graph.nodes[number], self.graph.nodes[root]
        is_own = reduction.op == "segment" and node.args[1:] == reduction.args[1:] and not way
        step = _way(self.graph, number, side)
        return step | Way.ELSEWHERE if node.op == "take" and not is_own else step

    def readers(self, number: int) -> set[int]:
        return {root for root, _ in self.uses.get(number, ())}

    def reads(self, root: int) -> dict[int, Way]:
        """What is in memory, of all that a stored node is computed from."""
        found: dict[int, Way] = {}
        for number, uses in self.uses.items():
            if (
                number in self.stored
                or number in self.known
                or self.graph.nodes[number].op in _GIVEN
            ):
                for way in (way for reader, way in uses if reader == root):
                    found[number] = found.get(number, way) | way
        return found

    def is_aligned(self, number: int, root: int) -> bool:
        """Whether each element of a stored node reads only the other's element at its place."""
        op, ways = self.graph.nodes[root].op, {way for n, way in self.uses[number] if n == root}
        is_alike = op != "total" and _extent(self.graph, number) == _extent(self.graph, root)
        return is_alike and ways == {Way.GATHERED if op == "segment" else Way.IN_PLACE}

    def line(self, group: list[int]) -> int:
        graph, line = self.graph, self.graph.forms[group[0]].size
        ways = Way.IN_PLACE, Way.GATHERED, Way.GATHERED | Way.ELSEWHERE
        across = {(root, way) for root in group for way in ways}
        inside = [n for n, uses in self.uses.items() if n not in self.stored and uses & across]
        for number in (*group, *inside) if line else ():
            for side, arg in enumerate(graph.nodes[number].args):
                if _way(graph, number, side) is Way.REPEATED:
                    line = math.gcd(line, shuffled_run(broadcast_runs(graph, number, arg)))
        return line

    def _row_bytes(self, number: int) -> int:
        return self.graph.forms[number].size * stored_dtype(self.graph.nodes[number]).itemsize

    def _is_worth_storing(self, number: int) -> bool:
        nodes, forms, readers = self.graph.nodes, self.graph.forms, self.readers(number)
        node, form, ways = nodes[number], forms[number], [way for _, way in self.uses[number]]
        if node.op in _GIVEN:
            return False
        if node.op in _ALWAYS_STORED or any(nodes[root].op == "index" for root in readers):
            return True
        if node.op in _VIEWS:
            return False
        if form.rows is None:  # every row would compute it again
            for_rows = any(forms[n].rows is not None or nodes[n].op == "total" for n in readers)
            return for_rows and (form.size > 1 or node.op == "along")
        if any(Way.SHARED in way for way in ways):
            return True
        if any(Way.GATHERED in way for way in ways):  # or it would be computed for every edge
            is_dear = node.op == "along" or number in self._gathering
            return is_dear or self._row_bytes(number) <= NARROW_BYTES
        if node.op != "along":
            return False
        if len(readers) > 1 and self._row_bytes(number) <= self._room:
            return True
        return not self._can_repeat(number, [way for way in ways if Way.REPEATED in way])

    def _can_repeat(self, number: int, ways: list[Way]) -> bool:
        forms = self.graph.forms
        terms, size = forms[self.graph.nodes[number].args[0]].size, self._row_bytes(number)
        if ways and terms <= STAGED_ELEMENTS and size <= self._stack:
            self._stack -= size
            return True
        is_nested = any(Way.REDUCED in way for way in ways)
        return not ways or (terms <= FEW_TERMS * forms[number].size and not is_nested)


def _way(graph: RowGraph, number: int, side: int) -> Way:
    node = graph.nodes[number]
    if node.op == "first":
        return Way.SHARED
    if node.op in ("take", "offsets") or graph.nodes[node.args[side]].op in INDICES:
        return Way.GATHERED
    if node.op == "along":
        return Way.REDUCED
    is_same = graph.forms[node.args[side]].size == graph.forms[number].size
    return Way.IN_PLACE if is_same else Way.REPEATED


def _home(
    graph: RowGraph, root: int, reads: dict[int, Way], groups: list[list[int]], home: dict[int, int]
) -> int:
    """The loop that a node joins, or the next one's number."""
    node, last = graph.nodes[root], max((home.get(number, -1) for number in reads), default=-1)
    if node.op == "index":
        return len(groups)
    if last >= 0 and node.op not in REDUCTIONS:
        leader = groups[last][0]
        in_place = not any(way for number, way in reads.items() if home.get(number) == last)
        if (
            in_place
            and graph.nodes[leader].op != "index"
            and _extent(graph, leader) == _extent(graph, root)
        ):
            return last
    for place in range(last + 1, len(groups)):
        if (
            _kind(graph, groups[place][0]) == _kind(graph, root)
            and len(groups[place]) < _MAX_PLANES
        ):
            return place
    return len(groups)


def _extent(graph: RowGraph, number: int) -> tuple[int | None, int]:
    return graph.forms[number].rows, graph.forms[number].size


def _kind(graph: RowGraph, number: int) -> Any:
    """Nodes of one kind can share a loop."""
    node = graph.nodes[number]
    if node.op in ("index", *REDUCTIONS):
        how = (node.op, node.args[1:], details(node), stored_dtype(node))
        return how, _extent(graph, node.args[0])
    return _extent(graph, number)
