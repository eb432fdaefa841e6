"""A formula whose nodes have shapes, and may gather rows and reduce them.

Each value is some rows of a fixed `tail` shape. The number of rows is known only at run time, as
one of the call's sizes. Besides the element-wise functions there are these nodes.

    operand (id, rows, tail)   an array of the call
    ids (size, id, rows)       the ids of a `Segments`, which are checked and grouped already
    index (size, from_end)     x, checked to be indices below that size
    offsets (shift,)           where each segment of an index begins, or with a shift of 1 ends
    take                       x[index]
    first                      x's only row, shared by all rows
    segment (op,)              the rows of x reduced by an index
    total                      the sum of all of x's rows
    along (op, axes)           x reduced along axes of its tail, which stay with size 1
    reshape (tail,)
    expand (rows, tail)        x broadcast
    detach, copy (place,)      x itself: without its derivative, and in an array of its own
    rivalled                   a segment's extreme itself, where a flag counts as one more tie
"""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from stook.core.operation import DType, Shape, dtype_named
from stook.formula.graph import Formula, Node, Symbol, TypedGraph
from stook.primitives.elements import working_dtype
from stook.runtime import locks

INDICES = ("index", "ids")
REDUCTIONS = ("segment", "total")
RESHAPES = ("reshape", "expand", "detach", "copy", "rivalled")  # they only pass elements on


class Form(NamedTuple):
    rows: int | None  # which of the call's sizes; None if all rows share the value
    tail: Shape

    @property
    def size(self) -> int:
        return math.prod(self.tail)


@functools.lru_cache(4096)
def _parsed(detail: str) -> Any:
    return ast.literal_eval(detail or "()")


def details(node: Node) -> Any:
    return _parsed(node.detail)


def stored_dtype(node: Node) -> DType:
    """Between loops, half precision stays in the float32 that it is computed in."""
    dtype = dtype_named(node.dtype)
    return dtype if dtype.kind == "b" else working_dtype(dtype)


class RowGraph(TypedGraph):
    def __init__(self, nodes: Sequence[Node] = ()) -> None:
        super().__init__()
        self.forms: list[Form] = []
        for node in nodes:
            self.add(node.op, *node.args, dtype=node.dtype, detail=node.detail)

    def add(self, op: str, *args: int, dtype: str = "", detail: str = "") -> int:
        number = super().add(op, *args, dtype=dtype, detail=detail)
        if number == len(self.forms):
            self.forms.append(self._form_of(self.nodes[number]))
        return number

    def node(self, op: str, args: Sequence[Symbol], *given: Any, dtype: str = "") -> Symbol:
        """By default it has its first argument's dtype."""
        numbers, dtype = [arg.number for arg in args], dtype or args[0].typed_as
        return Symbol(self, self.add(op, *numbers, dtype=dtype, detail=repr(given)))

    def shaped_as(self, x: Symbol, form: Form) -> Symbol:
        """Broadcast."""
        return x if self.forms[x.number] == form else self.node("expand", [x], *form)

    def reshaped(self, x: Symbol, tail: Shape) -> Symbol:
        return x if self.forms[x.number].tail == tail else self.node("reshape", [x], tail)

    def _form_of(self, node: Node) -> Form:
        forms = [self.forms[arg] for arg in node.args]
        match node.op:
            case "operand" | "expand":
                return Form(*details(node)[-2:])
            case "ids":
                return Form(details(node)[-1], ())
            case "offsets" | "segment":
                return Form(details(self.nodes[node.args[-1]])[0], forms[0].tail)
            case "take":
                return Form(forms[1].rows, forms[0].tail)
            case "first" | "total":
                return Form(None, forms[0].tail)
            case "along":
                axes, (rows, tail) = details(node)[1], forms[0]
                return Form(rows, tuple(1 if axis in axes else n for axis, n in enumerate(tail)))
            case "reshape":
                return Form(forms[0].rows, details(node)[0])
        rows = next((form.rows for form in forms if form.rows is not None), None)
        return Form(rows, np.broadcast_shapes(*(form.tail for form in forms)))


@dataclass(frozen=True)
class Pipeline:
    """A graph with what goes in and out. It is not a tuple, so nothing takes its ints for sizes.

    The formula's results are the visible ones, the residuals, and then the nodes that are known:
    operands hold their values, though derivatives still follow their definitions.
    """

    formula: Formula
    operands: tuple[int, ...]  # the id of each; those of the known nodes come last
    visible: int
    residuals: int = 0
    keeps_results: bool = False  # the gradient reads visible ones too

    def __hash__(self) -> int:
        return hash(self.formula)

    @locks.cached_property
    def graph(self) -> RowGraph:
        """To read. Whoever adds nodes makes a new one."""
        return RowGraph(self.formula.nodes)

    @property
    def outputs(self) -> tuple[int, ...]:
        return self.formula.results[: self.visible + self.residuals]

    @property
    def known(self) -> tuple[int, ...]:
        return self.formula.results[self.visible + self.residuals :]

    @staticmethod
    def of(graph: RowGraph, results: Sequence[Symbol], known: dict[int, int]) -> Pipeline:
        """`known` has an operand's id for some nodes. Those that are not read are left out."""
        outputs: list[int] = []
        for place, result in enumerate(results):
            node, number = graph.nodes[result.number], result.number
            is_taken = node.op == "operand" or number in known or number in outputs
            if is_taken or stored_dtype(node) != dtype_named(node.dtype):
                number = graph.node("copy", [result], place).number
            outputs.append(number)
        read = sorted(known.keys() & reached(graph, outputs, known.keys()))
        formula = graph.formula([*outputs, *read])
        ids = {operand_id(node) for node in formula.nodes if node.op in ("operand", "ids")}
        return Pipeline(formula, (*sorted(ids), *(known[node] for node in read)), len(outputs))


def operand_id(node: Node) -> int:
    return int(details(node)[node.op == "ids"])


def reached(graph: RowGraph, roots: Sequence[int], stops: Any = ()) -> set[int]:
    """The nodes that `roots` depend on, short of what lies behind `stops`."""
    found = set(roots)
    for number in reversed(range(len(graph.nodes))):
        if number in found and number not in stops:
            found.update(graph.nodes[number].args)
    return found
