"""The derivative of a graph of rows is one too, so every order of gradient is fused.

A take and a segment sum by the same index are each other's transpose. A gradient computes a formula
again rather than store it, and reads only what its forward pass had to store anyway: the residuals.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import NamedTuple

from stook.core.operation import dtype_named
from stook.formula.derivatives import through
from stook.formula.functions import call, where
from stook.formula.graph import Formula, Node, Symbol
from stook.formula.promotion import FLOATING, category
from stook.fusion.graph import (
    REDUCTIONS,
    RESHAPES,
    Form,
    Pipeline,
    RowGraph,
    details,
    operand_id,
)
from stook.fusion.schedule import scheduled
from stook.runtime.cpu.key_code import MAX_ARRAYS

_SPARE_ARRAYS = 16  # of a backward call, for its results
_LINEAR = (*RESHAPES, *REDUCTIONS, "take", "first", "along")


class Derivative(NamedTuple):
    pipeline: Pipeline
    picks: tuple[int, ...]  # its operands, among the call's operands, results and given changes
    places: tuple[int, ...]  # for each of its results, the call's operand or result


class _Differentiation:
    """A new graph that goes on from a call's. New operands are numbered as `Derivative.picks`."""

    def __init__(self, call: Pipeline, slots: tuple[int, ...]) -> None:
        self.call, self.graph = call, RowGraph(call.formula.nodes)
        self.first_id = max(call.operands, default=0) + 1
        self.slots = {id: slot for slot, id in enumerate(call.operands)}
        self.varying: set[int] = set()
        for number, node in enumerate(call.formula.nodes):
            is_source = node.op == "operand" and self.slots[operand_id(node)] in slots
            follows = node.op != "detach" and not self.varying.isdisjoint(node.args)
            if (is_source or follows) and category(dtype_named(node.dtype)) == FLOATING:
                self.varying.add(number)

    def change(self, place: int, like: int) -> Symbol:
        id, graph = self.first_id + len(self.call.outputs) + place, self.graph
        return graph.node("operand", [], id, *graph.forms[like], dtype=graph.nodes[like].dtype)

    def finish(self, results: list[Symbol], places: list[int]) -> Derivative:
        call = self.call
        known = dict(zip(call.known[::-1], call.operands[::-1], strict=False))
        for place, node in enumerate(call.outputs):
            is_kept = call.keeps_results and self.graph.nodes[node].op in REDUCTIONS
            if is_kept or place >= call.visible:
                known[node] = self.first_id + place
        pipeline = Pipeline.of(self.graph, results, known)
        shift = len(call.operands) - self.first_id
        picks = tuple(self.slots.get(id, id + shift) for id in pipeline.operands)
        return Derivative(pipeline, picks, tuple(places))

    def _ties(self, number: int) -> tuple[Symbol, Symbol]:
        """Which elements equal a minimum or maximum, and how many do. They share its derivative."""
        node, extreme = self.graph.nodes[number], Symbol(self.graph, number)
        x = Symbol(self.graph, node.args[0])
        ties = (x == self._spread(number, extreme)) | (x != x)
        count = self._summed(number, ties.converted(node.dtype))
        return ties, call("maximum", count, 1)  # an empty segment has none

    def _summed(self, number: int, x: Symbol) -> Symbol:
        """Over the elements that a reduction combines."""
        node = self.graph.nodes[number]
        index = [Symbol(self.graph, arg) for arg in node.args[1:]]
        return self.graph.node(node.op, [x, *index], "sum", *details(node)[1:])

    def _spread(self, number: int, reduced: Symbol) -> Symbol:
        """The transpose of that."""
        graph, (x, *index) = self.graph, self.graph.nodes[number].args
        if index:
            return graph.node("take", [reduced, Symbol(graph, index[0])])
        return graph.shaped_as(reduced, graph.forms[x])

    def _beside_rival(self, number: int, change: Symbol) -> Symbol:
        extreme, is_tie = self.graph.nodes[number].args
        count = self._ties(extreme)[1]
        return where(Symbol(self.graph, is_tie), change * count / (count + 1), change)

    def pushed(self, number: int, side: int, change: Symbol) -> Symbol | None:
        """What a change in a node's argument does to the node."""
        graph, node = self.graph, self.graph.nodes[number]
        if node.op == "rivalled":
            return self._beside_rival(number, change)
        if _is_extreme(node):
            ties, count = self._ties(number)
            return self._summed(number, where(ties, change, 0)) / count
        if node.op in _LINEAR:
            index = [Symbol(graph, arg) for arg in node.args[1:]]
            return graph.node(node.op, [change, *index], *details(node))
        term = through(Symbol(graph, number), side, change)
        return None if term is None else graph.shaped_as(term, graph.forms[number])

    def pulled(self, number: int, side: int, gradient: Symbol) -> Symbol | None:
        """What a node's gradient adds to that of its argument."""
        graph, node = self.graph, self.graph.nodes[number]
        arg = node.args[side]
        if _is_extreme(node):
            ties, count = self._ties(number)
            share = gradient / count
            if node.op == "segment":  # stored in the counts' place, it saves each edge a gather
                share = graph.node("copy", [share])
            return where(ties, self._spread(number, share), 0)
        match node.op:
            case "take":
                return graph.node("segment", [gradient, Symbol(graph, node.args[1])], "sum")
            case "segment" | "along" | "total" | "first":
                return self._spread(number, gradient)
            case "rivalled":
                return self._beside_rival(number, gradient)
            case "reshape":
                return graph.reshaped(gradient, graph.forms[arg].tail)
            case "convert" | "astype":
                return gradient.converted(graph.nodes[arg].dtype)
        term = gradient if node.op in RESHAPES else through(Symbol(graph, number), side, gradient)
        return None if term is None else self._summed_to(term, graph.forms[arg])

    def _summed_to(self, x: Symbol, form: Form) -> Symbol:
        """The transpose of broadcasting."""
        graph, (rows, tail) = self.graph, self.graph.forms[x.number]
        x = graph.node("total", [x]) if rows != form.rows else x
        padded = (1,) * (len(tail) - len(form.tail)) + form.tail
        axes = tuple(axis for axis, size in enumerate(tail) if size != padded[axis])
        return graph.reshaped(graph.node("along", [x], "sum", axes) if axes else x, form.tail)


def _is_extreme(node: Node) -> bool:
    return node.op in ("segment", "along") and details(node)[0] != "sum"


@functools.lru_cache(1024)
def gradient(call: Pipeline, given: tuple[int, ...], wanted: tuple[int, ...]) -> Derivative:
    """Of the operands in `wanted`, from the gradients of the results in `given`."""
    work, nodes = _Differentiation(call, wanted), call.formula.nodes
    found = {call.outputs[p]: work.change(n, call.outputs[p]) for n, p in enumerate(given)}
    for number in sorted(work.varying, reverse=True):
        for side, arg in enumerate(nodes[number].args if number in found else ()):
            if (
                arg in work.varying
                and (term := work.pulled(number, side, found[number])) is not None
            ):
                found[arg] = found[arg] + term if arg in found else term
    operands = [n for n in sorted(found) if nodes[n].op == "operand"]
    slots = [work.slots[operand_id(nodes[number])] for number in operands]
    return work.finish([found[number] for number in operands], slots)


@functools.lru_cache(1024)
def tangents(call: Pipeline, given: tuple[int, ...]) -> Derivative:
    """Of the visible results that are floats, from the tangents of the operands in `given`."""
    work, nodes = _Differentiation(call, given), call.formula.nodes
    found: dict[int, Symbol] = {}
    for number in sorted(work.varying):
        if nodes[number].op == "operand":
            found[number] = work.change(given.index(work.slots[operand_id(nodes[number])]), number)
        for side, arg in enumerate(nodes[number].args):
            if arg in found and (term := work.pushed(number, side, found[arg])) is not None:
                found[number] = found[number] + term if number in found else term
    results, places = [], []
    for place, number in enumerate(call.outputs[: call.visible]):
        if category(dtype_named(dtype := nodes[number].dtype)) == FLOATING:
            zero = Symbol(work.graph, work.graph.add("constant", dtype=dtype, detail="0"))
            results.append(work.graph.shaped_as(found.get(number, zero), work.graph.forms[number]))
            places.append(place)
    return work.finish(results, places)


@functools.lru_cache(1024)
def with_residuals(call: Pipeline) -> Pipeline:
    """Its further results are those of the values that it stores which a gradient could read."""
    nodes, schedule = call.formula.nodes, scheduled(call, is_gpu=False)
    stored = {
        number
        for loop in schedule.loops
        for number in loop.computed
        if nodes[number].op in REDUCTIONS or number not in call.outputs
        if nodes[number].op != "index" or number in schedule.grouped
    }
    # Those that a call has no room for are computed again.
    room = max(MAX_ARRAYS - _SPARE_ARRAYS - len(call.operands) - 2 * call.visible, 0)
    offered = _with_outputs(call, sorted(stored.difference(call.outputs))[:room], True)
    everything = gradient(offered, (*range(call.visible),), (*range(len(call.operands)),))
    read = {pick - len(call.operands) for pick in everything.picks}
    read = {node for place, node in enumerate(offered.outputs) if place in read}
    return _with_outputs(
        call, sorted(read.difference(call.outputs)), not read.isdisjoint(call.outputs)
    )


def _with_outputs(call: Pipeline, residuals: list[int], keeps_results: bool) -> Pipeline:
    formula = Formula(call.formula.nodes, (*call.outputs, *residuals, *call.known))
    return replace(call, formula=formula, residuals=len(residuals), keeps_results=keeps_results)
