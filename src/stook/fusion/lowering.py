"""From a traced function and its arguments' shapes to a typed graph of rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from stook.core.arguments import as_count, broadcast, check_axis, is_one
from stook.core.operation import DType, Shape, Shaped, dtype_named
from stook.elementwise.operation import widened
from stook.elementwise.reductions import summed
from stook.formula.functions import FUNCTIONS, call, where
from stook.formula.graph import Formula, Node, Symbol
from stook.formula.promotion import (
    FLOATING,
    Hint,
    Promotion,
    Typed,
    category,
    floating,
    hint_by_rank,
)
from stook.fusion.graph import RESHAPES, Pipeline, RowGraph, details
from stook.fusion.shapes import new_tail

_NAME = "fuse"
_INDEXED = ("take", "segment_reduce", "segment_softmax")
_AUTOCAST = (("along", "sum"), ("along", "softmax"), ("segment_softmax", "softmax"))


class Fusion(NamedTuple):
    pipeline: Pipeline
    sizes: tuple[int, ...]  # the distinct numbers of rows


class Argument(NamedTuple):
    """All that a graph may know of one. Sizes are counted among the call's distinct ones."""

    dtype: DType
    hint: Hint | None
    rows: int | None  # None if it has no axes
    tail: Shape
    segments: int | None = None  # of a `Segments`


class Lowering:
    """It keeps a graph for each pattern of equal sizes, so new sizes cost only finding it."""

    def __init__(self, formula: Formula, widens: bool = False) -> None:
        """If it `widens`, its steps have the dtypes that they have apart under CUDA's autocast."""
        self.formula, self._widens = widened(formula) if widens else formula, widens
        nodes = formula.nodes
        uses = [(node.op, side, arg) for node in nodes for side, arg in enumerate(node.args)]
        data = {arg for op, side, arg in uses if not (side and op in _INDEXED)} | {*formula.results}
        # The arguments that serve as nothing but indices.
        self.indices = frozenset(int(nodes[n].detail) for n in formula.inputs if n not in data)
        self._compiled_in: dict[Any, list[int]] = {}
        self._pipelines: dict[Any, Pipeline] = {}

    def __call__(
        self,
        name: str,
        operands: Sequence[Shaped],
        counts: Sequence[int],
        grouped: Sequence[tuple[int, int] | None],
        rules: str,
        _: None,
        *hints: Hint | None,
    ) -> Fusion:
        """`counts` are the numbers of segments. `grouped` has the two sizes of each `Segments`."""
        sizes: list[int] = []

        def place(size: int) -> int:
            if size not in sizes:
                sizes.append(size)
            return sizes.index(size)

        arguments = []
        for slot, ((shape, dtype), hint) in enumerate(zip(operands, hints, strict=True)):
            if slot < len(grouped) and (pair := grouped[slot]):
                arguments.append(Argument(dtype, None, place(pair[0]), (), place(pair[1])))
            else:
                rows = place(shape[0]) if shape else None
                arguments.append(Argument(dtype, hint, rows, tuple(map(int, shape[1:]))))
        counts = [as_count(name, "num_segments", count) for count in counts]
        key = (tuple(arguments), tuple(map(place, counts)), rules)
        pattern = (key, *map(is_one, sizes))
        compiled_in = [int(sizes[rows]) for rows in self._compiled_in.get(pattern, ())]
        if (pipeline := self._pipelines.get((pattern, *compiled_in))) is None:
            typing = _Typing(*key, sizes, self._widens)
            pipeline = typing.pipeline(self.formula)
            self._compiled_in[pattern] = list(typing.compiled_in)
            self._pipelines[pattern, *typing.compiled_in.values()] = pipeline
        return Fusion(pipeline, tuple(sizes))


class _Typing:
    def __init__(
        self,
        arguments: Sequence[Argument],
        counts: Sequence[int],
        rules: str,
        sizes: Sequence[int],
        widens: bool,
    ) -> None:
        self.arguments, self.counts, self.rules, self.sizes = arguments, counts, rules, sizes
        self.graph, self.widens = RowGraph(), widens
        self.promotion = Promotion(_NAME, rules, self.graph)
        self.compiled_in: dict[int, int] = {}  # the sizes that became trailing axes
        self._whole: dict[int, int] = {}

    def pipeline(self, formula: Formula) -> Pipeline:
        ids = {node.args[1] for node in formula.nodes if node.op.startswith("segment_")}
        typed: list[Typed] = []
        for node in formula.nodes:
            args = [typed[arg] for arg in node.args]
            if node.op == "input":
                typed.append(self._argument(int(node.detail)))
            elif node.op == "astype" or node.op in FUNCTIONS:
                typed.append(self.promotion.apply(node, self._broadcast(args)))
            else:
                # Ids are never negative, so a take by the same array shares their check.
                value = self._structural(node, args, from_end=node.args[-1] not in ids)
                typed.append(self._typed(value))
        results = [Symbol(self.graph, typed[result].number) for result in formula.results]
        if any(self.graph.nodes[result.number].op == "ids" for result in results):
            raise TypeError(f"{_NAME}: a Segments can only stand where indices or ids do")
        return replace(
            Pipeline.of(self.graph, results, {}), operands=(*range(len(self.arguments)),)
        )

    def _argument(self, slot: int) -> Typed:
        dtype, hint, rows, tail, segments = self.arguments[slot]
        if dtype.kind == "c":
            raise TypeError(f"{_NAME}: {dtype} cannot be fused across indexing or reductions")
        if segments is not None:
            ids = self.graph.node("ids", [], segments, slot, rows, dtype="int64")
            return self._typed(ids)
        hint = hint or hint_by_rank(rows is not None)
        return self.promotion.input(slot, dtype, hint, "operand", repr((slot, rows, tail)))

    def _typed(self, x: Symbol) -> Typed:
        return Typed(x.number, dtype_named(x.typed_as), hint_by_rank(len(self._shape(x.number))))

    def _shape(self, number: int) -> Shape:
        rows, tail = self.graph.forms[number]
        return tail if rows is None else (self.sizes[rows], *tail)

    def _broadcast(self, args: Sequence[Typed]) -> list[Typed]:
        """Those of a lower rank, or with one row, come to be shared by the others' rows."""
        shapes = [self._shape(arg.number) for arg in args]
        if (shape := broadcast(*shapes)) is None:
            listed = ", ".join(map(str, shapes))
            raise ValueError(f"{_NAME}: arrays of shapes {listed} do not broadcast together")
        aligned = []
        for arg, own in zip(args, shapes, strict=True):
            number = arg.number
            if own and is_one(own[0]) and (len(own) < len(shape) or not is_one(shape[0])):
                number = self.graph.node("first", [Symbol(self.graph, number)]).number
            elif 0 < len(own) < len(shape):
                number = self._as_one_row(number)
            aligned.append(arg._replace(number=number))
        return aligned

    def _as_one_row(self, number: int) -> int:
        """The same value, with its first axis as a trailing one."""
        graph, node = self.graph, self.graph.nodes[number]
        rows, tail = graph.forms[number]
        if rows is None or number in self._whole:
            return self._whole.get(number, number)
        tail = (self.compiled_in.setdefault(rows, int(self.sizes[rows])), *tail)
        if node.op == "operand":
            detail = repr((details(node)[0], None, tail))
        elif node.op == "along":
            detail = repr((details(node)[0], tuple(axis + 1 for axis in details(node)[1])))
        elif node.op == "reshape":
            detail = repr((tail,))
        elif node.op in (*FUNCTIONS, *RESHAPES, "convert", "astype"):
            detail = node.detail
        else:
            raise TypeError(
                f"{_NAME}: the {tail[0]} rows of a gather or a segment reduction cannot be "
                "broadcast along a trailing axis; is a [:, None] missing?"
            )
        args = map(self._as_one_row, node.args)
        self._whole[number] = graph.add(node.op, *args, dtype=node.dtype, detail=detail)
        return self._whole[number]

    def _structural(self, node: Node, args: Sequence[Typed], from_end: bool) -> Symbol:
        graph, name, dtype = self.graph, node.op, args[0].dtype
        x, shape = Symbol(graph, args[0].number), self._shape(args[0].number)
        if name == "detach":
            return graph.node(name, [x])
        if name == "rivalled":
            return graph.node(name, [x, Symbol(graph, args[1].number)])
        if not shape:
            raise ValueError(f"{_NAME}: {name} needs an array with rows, not a number")
        rows = graph.forms[x.number].rows
        if (
            name == "reshape"
            and (count := details(node)[0]) is not None
            and self.counts[count] != rows
        ):
            raise TypeError(
                f"{_NAME}: a reshape from {shape} to {self.sizes[self.counts[count]]} rows cannot "
                "be fused; it may only regroup the axes after the first"
            )
        if name in ("reshape", "new_axes"):
            return graph.reshaped(x, new_tail(name, details(node), shape))
        if name == "take":
            if (axis := details(node)[0]) not in (0, -len(shape), *[None] * (len(shape) == 1)):
                raise TypeError(f"{_NAME}: take cannot be fused with axis={axis}, only with 0")
            return graph.node(name, [x, self._index(name, args[1], rows, from_end)])
        op = details(node)[0]
        if category(dtype) < FLOATING and op in ("sum", "mean", "softmax"):
            if name == "segment_softmax":
                raise TypeError(f"{name}: softmax needs floating-point values, not {dtype}")
            x = x.converted((summed if op == "sum" else floating)(dtype, self.rules).name)
        elif self.widens and dtype.itemsize == 2 and (name, op) in _AUTOCAST:
            x = x.converted("float32")
        if name == "along":
            return self._along(x, *details(node))
        index = self._index(name, args[1], self.counts[details(node)[1]], False)
        if graph.forms[index.number].rows != graph.forms[x.number].rows:
            raise ValueError(
                f"{name}: values of shape {shape} must have one row for each of "
                f"the {self._shape(index.number)[0]} ids"
            )
        return self._by_segment(x, op, index)

    def _index(self, name: str, given: Typed, size: int | None, from_end: bool) -> Symbol:
        node, shape = self.graph.nodes[given.number], self._shape(given.number)
        what, x = "indices" if name == "take" else "ids", Symbol(self.graph, given.number)
        if given.dtype.kind not in "iu":
            raise TypeError(f"{name}: {what} must be integers, not {given.dtype}")
        if len(shape) != 1:
            raise TypeError(f"{_NAME}: {what} of {name} must have one axis, but have shape {shape}")
        if node.op == "ids" and details(node)[0] == size:
            return x
        if node.op == "ids" and name != "take" and size is not None:
            own, count = self.sizes[details(node)[0]], self.sizes[size]
            raise ValueError(f"{name}: num_segments is {count}, but ids is a Segments of {own}")
        return self.graph.node("index", [x], size, from_end, dtype="int64")

    def _by_segment(self, x: Symbol, op: str, index: Symbol) -> Symbol:
        node = self.graph.node
        if op == "softmax":
            return self._softmax(
                x, lambda op, x: node("take", [node("segment", [x, index], op), index])
            )
        if op != "mean":
            return node("segment", [x, index], op)
        count = node("offsets", [index], 1) - node("offsets", [index], 0)
        share = 1 / call("maximum", count, 1).converted(x.typed_as)
        return node("segment", [x, index], "sum") * share  # type: ignore[no-any-return]

    def _along(self, x: Symbol, op: str, given: tuple[int, ...] | None, keepdims: bool) -> Symbol:
        graph, tail = self.graph, self.graph.forms[x.number].tail
        axes = sorted(check_axis(op, axis, 1 + len(tail)) - 1 for axis in given or ())
        if given is None or -1 in axes:
            raise TypeError(
                f"{_NAME}: {op} over the first axis cannot be fused, only over the others"
            )
        if len(set(axes)) < len(axes):
            raise ValueError(f"{op}: axis {given} names an axis twice")
        count = math.prod(tail[axis] for axis in axes)
        if count == 0 and op in ("min", "max"):
            raise ValueError(
                f"{op}: x has shape {self._shape(x.number)}, so there is nothing to choose"
            )

        def reduced(op: str, x: Symbol) -> Symbol:
            return graph.node("along", [x], op, tuple(axes))

        if op == "softmax":
            return self._softmax(x, reduced)
        result = reduced("sum", x) / count if op == "mean" else reduced(op, x)
        left = tuple(size for axis, size in enumerate(tail) if axis not in axes)
        return result if keepdims else graph.reshaped(result, left)

    def _softmax(self, x: Symbol, spread: Callable[[str, Symbol], Symbol]) -> Symbol:
        """Where the maximum is not finite, it is 0 / 0, and no gradient passes."""
        top = self.graph.node("detach", [spread("max", x)])
        powers = call("exp", where(top - top == 0, x - top, -math.inf))
        return powers / spread("sum", powers)  # type: ignore[no-any-return]
