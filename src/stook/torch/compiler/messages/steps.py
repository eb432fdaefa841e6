"""Translates each node that may be part of message passing into one line of a fused function."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from stook.core.operation import Declined
from stook.torch.compiler.formulas import DTYPES, FLOATS, expression_of
from stook.torch.compiler.indexing import Scatter, Take, access_of, is_reshape
from stook.torch.compiler.nodes import (
    aliased_by,
    are_equal,
    bound,
    example,
    fixed,
    is_idle_dropout,
    is_in_place,
    is_plain,
    name_of,
    shape_of,
    spelling_of,
)
from stook.torch.compiler.sizes import Sizes, constant_of

_FOLDS = {"sum": "sum", "mean": "mean", "amax": "max", "amin": "min"}


class Ids(NamedTuple):
    """An operand that is a `Segments`."""

    node: Node
    size: Node | int


class Counts(NamedTuple):
    """An operand with the number of rows in each segment."""

    ids: Ids


class Step(NamedTuple):
    kind: str  # "map", "view", "fold" (over trailing axes), "take" or "reduce"
    text: str  # with {0}, {1}, ... for the operands
    operands: Sequence[Node | Ids | Counts]
    absorbed: Sequence[Node] = ()  # constants and broadcasts that the line makes needless
    wraps: bool = False

    @property
    def ids(self) -> Ids:
        return next(each for each in self.operands if isinstance(each, Ids))


class Translator:
    """For the nodes of one block."""

    def __init__(self, block: Sequence[Node], sizes: Sizes) -> None:
        self._block, self._sizes = set(block), sizes
        self._rows: dict[tuple[Any, ...], Node] = {}

    def step_of(self, node: Node) -> Step:
        """Raises `Declined`, with a reason if the node indexes."""
        if not (is_plain(node) and shape_of(node)):
            raise Declined
        if (access := access_of(node)) is not None:
            if not self._block.issuperset(access.spread):
                raise Declined("its indices may have been written since they were broadcast")
            return self._take(access) if isinstance(access, Take) else self._scatter(access, node)
        if fixed(shape_of(node)[0]) in (0, 1):  # one row is shared, and not looped over
            raise Declined
        if is_reshape(node):
            return _reshape(node)
        if spelling_of(node) == "detach" or is_idle_dropout(node):
            text = "{0}.detach()" if name_of(node) == "detach" else "{0}"
            return Step("view", text, node.all_input_nodes[:1])
        if name_of(node) in (*_FOLDS, "softmax") and example(node).dtype in FLOATS:
            return bound(_fold, node, node)
        is_view = aliased_by(node) and not is_in_place(node)
        return Step("view" if is_view else "map", *expression_of(node))

    def _ids(self, ids: Node, size: Any) -> Ids:
        """Every `edge_index[1]` of a block stands for the first, so that they are one operand."""
        if name_of(ids) in ("getitem", "select") and aliased_by(ids) and ids in self._block:
            first = self._rows.setdefault((name_of(ids), ids.args[0], repr(ids.args[1:])), ids)
            ids = ids if ids.kwargs else first
        return Ids(ids, self._sizes[size])

    def _take(self, take: Take) -> Step:
        ids = self._ids(take.ids, shape_of(take.table)[0])
        text = "stook.take({0}, {1}, axis=0)"
        return Step("take", text, (take.table, ids), take.spread, take.wraps)

    def _scatter(self, scatter: Scatter, node: Node) -> Step:
        base, values, _, spread, reduce, include_self, scale = scatter
        ids, rank = self._ids(scatter.ids, shape_of(base)[0]), len(shape_of(base))
        dtype = str(example(node).dtype).removeprefix("torch.")
        counts = f"{{3}}.astype('{dtype}')" + f".reshape(-1{', 1' * (rank - 1)})" * (rank > 1)
        fill, term = (constant_of(n) if n in self._block else None for n in (base, values))
        kept = "{2}" if fill is None else repr(float(fill))
        absorbed = [*spread, *[base] * (fill is not None)]
        if (reduce, rank, fill, term, scale) == ("sum", 1, 0, 1, 1):
            return Step("map", f"{{0}}.astype('{dtype}')", [Counts(ids)], [*absorbed, values])

        total = f"stook.segment_reduce({{0}}, {{1}}, reduce='{reduce}')"
        if reduce in ("max", "min") and example(node).requires_grad:
            total = f"rivalled({total}, {kept})"
        identity = {"sum": 0, "max": -math.inf, "min": math.inf}.get(reduce)
        if fill == 0 and (reduce == "sum" or not include_self):
            text = total if scale == 1 else f"{scale} * {total}"
        elif not include_self or (fill is not None and fill == identity):
            text = f"stook.where({counts} > 0, {total}, {kept})"
        elif reduce == "sum":
            text = f"{kept} + {total}" if scale == 1 else f"{kept} + {scale} * {total}"
        elif reduce == "mean":
            text = f"({kept} + {total.replace('mean', 'sum')}) / ({counts} + 1)"
        elif example(node).requires_grad:
            raise Declined("its base would share the gradient of a tie with its updates")
        else:
            text = f"stook.where({counts} > 0, stook.{reduce}imum({total}, {kept}), {kept})"
        operands = (values, ids, base, Counts(ids))
        used = [each if f"{{{n}}}" in text else ids for n, each in enumerate(operands)]
        return Step("reduce", text, used, absorbed)  # type: ignore[arg-type]


def _reshape(node: Node) -> Step:
    x = node.all_input_nodes[0]
    if example(node).dtype not in DTYPES:
        raise Declined
    if are_equal(shape_of(x), shape_of(node)):
        return Step("view", "{0}", [x])
    sizes = ["-1"]
    for size in shape_of(node)[1:]:
        same = [axis for axis, own in enumerate(shape_of(x)) if axis and are_equal([own], [size])]
        if fixed(size) is None and not same:
            raise Declined
        sizes.append(f"{{0}}.shape[{same[0]}]" if fixed(size) is None else str(fixed(size)))
    return Step("view", f"{{0}}.reshape({', '.join(sizes)})", [x])


def _fold(node: Node, input: Node, dim: Any, keepdim: Any = False, **named: Any) -> Step:
    """F.softmax has no `keepdim`, but a stack level in its place."""
    rank, axes = len(shape_of(input)), dim if isinstance(dim, tuple | list) else [dim]
    if not (axes and all(isinstance(axis, int) and axis % rank for axis in axes)):
        raise Declined
    if example(input).dtype != example(node).dtype or set(named) - {"dtype", "_stacklevel"}:
        raise Declined
    if name_of(node) == "softmax":
        return Step("fold", f"stook.softmax({{0}}, axis={dim % rank})", [input])
    options = f"axis={tuple(axis % rank for axis in axes)}, keepdims={bool(keepdim)}"
    return Step("fold", f"stook.{_FOLDS[name_of(node)]}({{0}}, {options})", [input])
