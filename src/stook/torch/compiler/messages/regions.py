"""Finds message passing in a block, and hands each region of it to `fuse`.

A region is one result and the nodes that only it needs: takes of rows, the element-wise work on
them, their reduction by ids, and the element-wise work on that.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from stook.core.operation import Declined, Tensor
from stook.fusion.api import Fused
from stook.torch.compiler.blocks import Blocks
from stook.torch.compiler.formulas import FLOATS, Function, defined
from stook.torch.compiler.messages.groupings import BAD_INDEX, grouping_of
from stook.torch.compiler.messages.steps import Counts, Ids, Step, Translator
from stook.torch.compiler.nodes import (
    aliased_by,
    are_equal,
    example,
    fixed,
    fresh_like,
    insert,
    is_in_place,
    is_plain,
    name_of,
    shape_of,
    typical,
)
from stook.torch.compiler.parts import TOO_SMALL, Replacement, laid_out, order_of
from stook.torch.compiler.sizes import Sizes

# Of edges x width. With fewer, PyTorch's own few calls take no longer than our way through Python.
LEAST_ELEMENTS = 1 << 14
_WIDEST_DOTS = 1024  # PyTorch is slow at sums along short rows, and level on long ones
_MOST_NODES = 64  # of one region, which keeps it well within the limits of `fuse`
_MOST_WIDTHS = 8  # of one region, since `fuse` compiles for each

Steps = Mapping[Node, Step]


def regions_of(
    block: Sequence[Node], sizes: Sizes, blocks: Blocks, reasons: dict[Node, str]
) -> Iterator[Region]:
    """Each must be installed before the next is asked for."""
    steps = _translated(block, sizes, reasons)
    for root, nodes in _partition(steps).items():
        kinds = {steps[node].kind for node in nodes}
        width = max(math.prod(map(typical, shape_of(node)[1:])) for node in nodes)
        looped = [steps[n].ids.node for n in nodes if steps[n].kind in ("take", "reduce")]
        if not looped and _is_dot_products(root, nodes) and width <= _WIDEST_DOTS:
            looped = [root]
        rows = [shape_of(node)[0] for node in looped]
        if not rows or example(root).dtype not in FLOATS:
            continue
        if all(fixed(n) is not None and typical(n) * width < LEAST_ELEMENTS for n in rows):
            reasons |= dict.fromkeys(nodes, TOO_SMALL)
        elif kinds <= {"take", "view"} and not example(root).requires_grad:
            reasons |= dict.fromkeys(nodes, "alone and without a gradient, it is only a copy")
        else:
            own = {node: steps[node] for node in sorted(nodes)}
            yield Region(own, [sizes[n] for n in rows], width, blocks)


def _is_dot_products(root: Node, nodes: set[Node]) -> bool:
    """One for each row or each head, as before attention."""
    terms = root.all_input_nodes[0]
    is_product = terms in nodes and name_of(terms) == "mul" and len(terms.users) == 1
    return name_of(root) == "sum" and is_product and len(shape_of(terms)) <= 3


def _translated(block: Sequence[Node], sizes: Sizes, reasons: dict[Node, str]) -> Steps:
    translator, steps, on_edges = Translator(block, sizes), dict[Node, Step](), set[Node]()
    for node in block:
        if name_of(node) == "dropout" and node.args and node.args[0] in on_edges:
            _draw_mask_apart(node, sizes)
        try:
            step = steps[node] = translator.step_of(node)
        except Declined as reason:
            reasons |= {node: str(reason)} if reason.args else {}
            continue
        if step.kind == "take" or (step.kind != "reduce" and on_edges & set(step.operands)):
            on_edges.add(node)
    return steps


def _draw_mask_apart(node: Node, sizes: Sizes) -> None:
    """dropout(x) becomes x * dropout(ones), so that PyTorch draws what it would have drawn."""
    x, value = node.all_input_nodes[0], example(node)
    if aliased_by(node) or order_of(node) != tuple(range(value.ndim)):
        return
    shape, options = [sizes[n] for n in value.shape], {"dtype": value.dtype, "device": value.device}
    ones = insert(node, torch.ones, shape, value=fresh_like(node), **options)
    mask = insert(node, node.target, ones, *node.args[1:], value=fresh_like(node), **node.kwargs)
    node.target, node.args, node.kwargs = torch.mul, (x, mask), {}


def _partition(steps: Steps) -> dict[Node, set[Node]]:
    """The nodes of each region, by its result; the last result first."""
    reduced_by: dict[Any, set[Ids]] = {}  # the ids of the reductions whose rows a node has
    for node, step in steps.items():
        sources = [reduced_by.get(each, set()) for each in step.operands if step.kind != "take"]
        own = {step.ids} if step.kind == "reduce" else set()
        reduced_by[node] = own or set().union(*sources)

    def flows_into(node: Node, user: Node) -> bool:
        """Whether a loop over the user's rows can compute the node on its way."""
        step = steps[user]
        if step.kind == "take":  # one more sweep over each segment, as in a softmax
            return reduced_by[node] == {step.ids}
        if step.kind == "reduce" and node is step.operands[0]:
            return not reduced_by[node]
        own, theirs = shape_of(node), shape_of(user)
        has_rank = step.kind != "map" or len(own) == len(theirs)
        return node in step.operands and has_rank and are_equal(own[:1], theirs[:1])

    regions: dict[Node, set[Node]] = {}
    roots_of: dict[Node, set[Node]] = {}
    for node in reversed(list(steps)):
        roots: set[Node] = set()
        if all(user in roots_of and flows_into(node, user) for user in node.users):
            roots = roots.union(*(roots_of[user] for user in node.users))
        # A take or a map costs less to repeat than to store. A write must not be repeated.
        if len(roots) > 1 and (steps[node].kind in ("reduce", "fold") or is_in_place(node)):
            roots = set()
        if any(len(regions[root]) >= _MOST_NODES for root in roots):
            roots = set()
        if roots or steps[node].kind != "view":  # a view that is seen must alias its base
            roots_of[node] = roots or {node}
            for root in roots_of[node]:
                regions.setdefault(root, set()).add(node)
    return regions


@functools.lru_cache(1024)
def _fused(source: str) -> Fused:
    return Fused(defined(source))


class Region(Replacement):
    def __init__(self, steps: Steps, rows: list[Node | int], width: int, blocks: Blocks) -> None:
        """Its loops have so many `rows`, of about that `width`."""
        function, root = Function(), max(steps)
        for node, step in steps.items():
            names = [_name(function, each) for each in step.operands]
            function.assign(node, step.text, names)
        operands = list(function.parameters)
        counted = [each.ids for each in operands if isinstance(each, Counts)]
        all_ids = list(dict.fromkeys([*(e for e in operands if isinstance(e, Ids)), *counted]))
        absorbed = {each for step in steps.values() for each in step.absorbed} - set(operands)
        super().__init__("message passing", {*steps, *absorbed}, [*sum(all_ids, ()), *rows])

        # Only a reduction needs its ids grouped. A take's gradient is one.
        grouped = {*counted, *(step.ids for step in steps.values() if step.kind == "reduce")}
        grouped |= set(all_ids) if example(root).requires_grad else set()
        strict = {step.ids for step in steps.values() if step.kind == "take" and not step.wraps}
        self._operands = [self.reader(e.node if type(e) is Ids else e) for e in operands]
        slots = {each: slot for slot, each in enumerate(operands)}
        self._grouped = [
            (self.reader(ids.node), self.reader(ids.size), slots.get(ids), slots.get(Counts(ids)))
            for ids in all_ids
            if ids in grouped
        ]
        self._strict = [slots[ids] for ids in strict - grouped]
        learning = _reached_by_gradient(steps)
        tensors = [each for each in operands if is_plain(each)]
        self._detached = [
            slots[each] for each in tensors if example(each).requires_grad and each not in learning
        ]
        # Our backward pass may read these again, where PyTorch's reads its own gathered copy.
        self._unsafe = [
            slots[each]
            for each in (tensors if learning else ())
            if blocks.is_written(each) or (blocks.is_exposed(each) and not _is_factor(each, steps))
        ]
        self._copied: list[int] | None = None if self._unsafe else []
        self._changing = [slots[e] for e in tensors if None in map(fixed, shape_of(e)[1:])]
        self._rows, self._width = [*map(self.reader, rows)], width
        self._widths: set[Any] = set()
        self._dtype, self._order = example(root).dtype, order_of(root)
        self._function, self._groupings = _fused(function.source), list[Any]()
        self.part.source = function.source

    def ours(self, inputs: tuple[Any, ...]) -> Tensor:
        elements = max([rows(inputs) for rows in self._rows]) * self._width
        if elements < LEAST_ELEMENTS:
            raise Declined(TOO_SMALL)
        operands = [read(inputs) for read in self._operands]
        if self._changing:
            widths = tuple(operands[slot].shape[1:] for slot in self._changing)
            if widths not in self._widths and len(self._widths) == _MOST_WIDTHS:
                raise Declined("the width of its rows keeps changing")
            self._widths.add(widths)
        self._prepare_ids(inputs, operands)
        for slot in self._detached:
            operands[slot] = operands[slot].detach()
        try:
            if self._copied != []:
                self._protect(operands, elements)
            result = self._function(*operands)
        except IndexError:
            raise Declined(BAD_INDEX) from None
        except ValueError as limit:  # such as the one on a function's arguments and numbers
            raise Declined(str(limit)) from None
        result = result if result.dtype is self._dtype else result.to(self._dtype)
        return laid_out(result, self._order)

    def _prepare_ids(self, inputs: tuple[Any, ...], operands: list[Any]) -> None:
        for slot in self._strict:  # `stook.take` would count a negative index from the end
            if operands[slot].numel() and operands[slot].min().item() < 0:
                raise Declined(BAD_INDEX)
        groupings = []
        for ids, size, as_segments, as_counts in self._grouped:
            groupings.append(grouping := grouping_of(ids(inputs), size(inputs)))
            if as_segments is not None:
                operands[as_segments] = grouping.segments
            if as_counts is not None:
                operands[as_counts] = grouping.counts
        self._groupings = groupings

    def _protect(self, operands: list[Any], elements: int) -> None:
        """Copies what the backward pass will read, if it may be written before then."""
        if self._copied is None:
            kept = self._function._kept(*operands)
            self._copied = [slot for slot in self._unsafe if kept[slot]]
        for slot in self._copied:
            if operands[slot].numel() > elements:
                raise Declined("it would copy more for its gradient than it gathers")
            operands[slot] = operands[slot].clone()


def _is_factor(node: Node, steps: Steps) -> bool:
    """Whether a product keeps it for the other side's gradient, so that nobody may write it."""
    for user in filter(steps.__contains__, node.users):
        others = [each for each in user.all_input_nodes if each is not node and is_plain(each)]
        if name_of(user) == "mul" and any(example(each).requires_grad for each in others):
            return True
        if steps[user].kind == "view" and _is_factor(user, steps):
            return True
    return False


def _reached_by_gradient(steps: Steps) -> set[Any]:
    """Other operands must not make the result, or their own `grad`, differ from eager mode's."""
    root = max(steps)
    reached: set[Any] = {root} if example(root).requires_grad else set()
    for node in reversed(list(steps)):
        if node in reached and name_of(node) != "detach" and example(node).dtype in FLOATS:
            reached.update(steps[node].operands)
    return reached


def _name(function: Function, operand: Node | Ids | Counts) -> str:
    return function.name_of(operand, {Ids: "ids", Counts: "counts"}.get(type(operand), "x"))
