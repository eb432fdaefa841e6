"""The derivative of a formula is a formula, so a gradient is one kernel, and has a gradient too."""

from __future__ import annotations

import functools

from stook.core.operation import dtype_named
from stook.formula.functions import FUNCTIONS, where
from stook.formula.graph import Formula, Graph, Symbol, TypedGraph
from stook.formula.promotion import FLOATING, category


@functools.lru_cache(1024)
def derivative(
    formula: Formula, place: int, slot: int, change_dtype: str, dtype: str
) -> tuple[Formula, list[int]] | None:
    """The change in the result at `place`, as `dtype`, for one in the operand `slot`, or None.

    Its operands are those of `formula` that are listed, and then that change.
    """
    formula = Graph(formula.nodes).formula([formula.results[place]])
    graph = TypedGraph(formula.nodes)
    given = graph.input(-1, change_dtype)
    changes: dict[int, Symbol] = {}
    for number, node in enumerate(formula.nodes):
        if category(dtype_named(node.dtype)) < FLOATING:
            continue
        if node.op == "input" and int(node.detail) == slot:
            changes[number] = given.converted(node.dtype)
        result = Symbol(graph, number)
        terms = [
            term
            for side, arg in enumerate(node.args)
            if arg in changes and (term := through(result, side, changes[arg])) is not None
        ]
        if terms:
            changes[number] = sum(terms[1:], terms[0])
    if formula.results[0] not in changes:
        return None
    found = graph.formula([graph.add("astype", changes[formula.results[0]].number, dtype=dtype)])
    slots = [*(each for each in found.slots if each >= 0), -1]
    nodes = [
        node._replace(detail=str(slots.index(int(node.detail)))) if node.op == "input" else node
        for node in found.nodes
    ]
    return Formula(tuple(nodes), found.results), slots[:-1]


def through(result: Symbol, side: int, change: Symbol) -> Symbol | None:
    """`change` times the slope of a typed node in its argument at `side`; None if it has no slope.

    Forward, `change` is the argument's and this gives the result's. For real numbers it serves in
    reverse too, except that a conversion's gradient must then be converted to the argument's dtype.
    """
    node = result.graph.nodes[result.number]
    if node.op in ("convert", "astype"):
        return change.converted(node.dtype)
    function = FUNCTIONS[node.op]
    if not function.slopes or (slope := function.slopes[side]) is None:
        return None
    term = slope(change, result, *(Symbol(result.graph, arg) for arg in node.args))
    return guarded(term, change) if function.has_pole else term


def guarded(term: Symbol, change: Symbol) -> Symbol:
    """A change that `where` or `maximum` has stopped stays stopped, even at a pole."""
    return where((change == 0) & (term != term), 0, term)
