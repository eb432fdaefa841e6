"""One run of a function on symbols. It may be made at every call, so it only takes notes."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

from stook.core.arguments import as_int, check_axis
from stook.formula.graph import Graph, Symbol
from stook.fusion.shapes import new_tail, shape_of
from stook.indexing.ids import count_segments
from stook.ir.recorded import peek

MAX_NODES = 2048  # compile time grows faster than the formula
TOO_LONG = f"fuse: a function may have {MAX_NODES} operations; split it"
_MAX_STEPS = 16 * MAX_NODES  # before those that repeat are merged
_ON_SIZES = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "floor_divide": operator.floordiv,
}
_WHOLE = slice(None)

# An operation, a dtype's name or a tuple of its options, and the earlier steps that it takes.
Step: TypeAlias = tuple[Any, ...]


class Trace(Graph):
    def __init__(self, arguments: Sequence[Any], sizes: Any) -> None:
        """`sizes(slot)` has an argument's rows or its value, and then its number of segments."""
        self.arguments, self._sizes = arguments, sizes
        self.steps: list[Step] = [("input", "")] * len(arguments)
        self.numbers: list[Any] = []  # those in the function's body
        self.counts: list[Any] = []  # of segments, and of the rows that a reshape names
        self.shapes: list[tuple[Any, ...]] = []  # of the first steps, as far as any was asked for
        self.reads_data = False
        self._number_at: dict[int, Any] = {}

    def add(self, op: str, *args: int, dtype: Any = "", detail: str = "") -> int:
        self.steps.append((op, dtype, *args))
        if len(self.steps) > _MAX_STEPS:
            raise ValueError(TOO_LONG)
        return len(self.steps) - 1

    def call(self, op: str, *operands: Any, options: Any = "") -> Symbol:
        args: tuple[int, ...] = ()
        for value in operands:
            if type(value) is Symbol and value.graph is self:
                args += (value.number,)
            else:
                self.numbers.append(value)
                self._number_at[len(self.steps)] = value
                args += (self.add("input"),)
        return Symbol(self, self.add(op, *args, dtype=options))

    def apply(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if name in ("sum", "mean", "max", "min"):
            return self._along(name, *args, **kwargs)
        if name in _METHODS:
            return getattr(self, _METHODS[name])(*args, **kwargs)
        return super().apply(name, *args, **kwargs)

    def _take(self, x: Any, indices: Any, axis: Any = 0, **others: Any) -> Symbol:
        _refuse("take", **others)
        axis = None if axis is None else as_int("take", "axis", axis)
        return self.call("take", x, indices, options=(axis,))

    def _segment_reduce(self, x: Any, ids: Any, count: Any, reduce: str, **others: Any) -> Symbol:
        if reduce not in ("sum", "mean", "min", "max"):
            others["reduce"] = reduce
        _refuse("segment_reduce", **others)
        return self.call("segment_reduce", x, ids, options=(reduce, self._count(ids, count)))

    def _segment_softmax(self, x: Any, ids: Any, count: Any) -> Symbol:
        return self.call("segment_softmax", x, ids, options=("softmax", self._count(ids, count)))

    def _along(self, name: str, x: Symbol, axis: Any = None, keepdims: bool = False) -> Symbol:
        if axis is not None:
            axes = axis if isinstance(axis, tuple | list) else [axis]
            axis = tuple(operator.index(self._size(each)) for each in axes)
        return self.call("along", x, options=(name, axis, bool(keepdims)))

    def _softmax(self, x: Symbol, axis: int = -1) -> Symbol:
        return self._along("softmax", x, axis, True)

    def _detach(self, x: Symbol) -> Symbol:
        return self.call("detach", x, options=())

    def _reshape(self, x: Symbol, *shape: Any) -> Symbol:
        sizes = shape[0] if shape and isinstance(shape[0], tuple | list) else shape
        if not sizes:
            raise TypeError("fuse: a reshape to no axes cannot be fused")
        rows = (
            None if isinstance(sizes[0], int) and peek(sizes[0]) == -1 else self._count(x, sizes[0])
        )
        tail = tuple(operator.index(self._size(size)) for size in sizes[1:])
        return self.call("reshape", x, options=(rows, tail))

    def _index(self, x: Symbol, key: Any) -> Symbol:
        """`x[indices]`, and new axes after the first."""
        key = key if isinstance(key, tuple) else (key,)
        if key and type(key[0]) is Symbol:
            x, key = self._take(x, key[0]), (_WHOLE, *key[1:])
        if not all(part is None or part is ... or _is_whole(part) for part in key):
            raise TypeError(
                "fuse: of indexing, only x[indices], x[:, None] and x[..., None] can be fused; "
                "pass the indices, or a slice or a row, as an argument"
            )
        parts = tuple("None" if part is None else "..." if part is ... else ":" for part in key)
        return self.call("new_axes", x, options=parts) if parts != (":",) else x

    def _count(self, ids: Any, count: Any) -> int:
        """Where a number of rows is among `counts`."""
        if count is None:
            if type(ids) is not Symbol or ids.number >= len(self.arguments):
                raise TypeError("fuse: ids that are not an argument need num_segments")
            if (count := self._sizes(ids.number)[1]) is None:
                count, self.reads_data = count_segments(self.arguments[ids.number]), True
        self.counts.append(self._size(count))
        return len(self.counts) - 1

    def _size(self, size: Any) -> Any:
        if type(size) is not Symbol:
            return as_int("fuse", "a size or an axis", size)
        op, _, *args = self.steps[size.number]
        if size.number in self._number_at:
            return self._size(self._number_at[size.number])
        if op in _ON_SIZES:
            return _ON_SIZES[op](*(self._size(Symbol(self, arg)) for arg in args))
        if op != "input":
            raise TypeError(f"fuse: a size cannot be computed by {op}; pass it as an argument")
        if isinstance(given := self.arguments[size.number], int):
            return self._sizes(size.number)[0]
        self.reads_data = True
        return as_int("fuse", "a size", given)

    def _shape(self, x: Any) -> tuple[Any, ...]:
        while len(self.shapes) <= x.number:
            self.shapes.append(self._next_shape(*self.steps[len(self.shapes)]))
        shape: tuple[Any, ...] = self.shapes[x.number]
        return shape

    def _next_shape(self, op: str, options: Any, *args: int) -> tuple[Any, ...]:
        """Mistakes are left to lowering, which sees every call."""
        if (slot := len(self.shapes)) < len(self.arguments):
            given = shape_of(self.arguments[slot])
            return (self._sizes(slot)[0], *map(operator.index, given[1:])) if given else ()
        shape, *others = [self.shapes[arg] for arg in args] or [()]
        if op == "take":
            return others[0] + shape[1:]
        if op == "segment_reduce":
            return self.counts[options[1]], *shape[1:]
        if op in ("reshape", "new_axes"):
            return shape[0], *new_tail(op, options, shape)
        if op == "along" and options[0] != "softmax":
            name, given, keepdims = options
            axes = [check_axis(name, axis, len(shape)) for axis in given or ()]
            kept = [1 if axis in axes else size for axis, size in enumerate(shape)]
            return tuple(size for axis, size in enumerate(kept) if keepdims or axis not in axes)
        for other in others if op != "segment_softmax" else ():
            shape = _broadcast(shape, other)
        return shape


_METHODS = {
    "take": "_take",
    "segment_reduce": "_segment_reduce",
    "segment_softmax": "_segment_softmax",
    "softmax": "_softmax",
    "detach": "_detach",
    "reshape": "_reshape",
    "indexing": "_index",
    "shape": "_shape",
}


def rivalled(extreme: Symbol, rival: Any) -> Symbol:
    """A segment's minimum or maximum. Where `rival` equals it, that takes a share of its gradient.

    So does the base of PyTorch's `scatter_reduce`, even if it is left out of the reduction.
    """
    return extreme.graph.call("rivalled", extreme, extreme == rival, options=())  # type: ignore[call-arg]


def _is_whole(part: Any) -> bool:
    return isinstance(part, slice) and part.start is part.stop is part.step is None


def _broadcast(a: tuple[Any, ...], b: tuple[Any, ...]) -> tuple[Any, ...]:
    a, b = (a, b) if len(a) >= len(b) else (b, a)
    start = len(a) - len(b)
    return a[:start] + tuple(n if peek(m) == 1 else m for m, n in zip(a[start:], b, strict=True))


def _refuse(name: str, **options: Any) -> None:
    for option, value in options.items():
        if not (value is None or value is False or (option, value) == ("mode", "raise")):
            raise TypeError(f"fuse: {name} with {option}={value!r} cannot be fused")
