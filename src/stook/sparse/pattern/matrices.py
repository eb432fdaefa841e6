"""A pattern with values, which the family's functions take; and how `torch.compile` sees those."""

from __future__ import annotations

import functools
from collections.abc import Callable
from sys import modules
from typing import Any, NamedTuple, cast

import numpy as np

from stook.core import intake
from stook.core.arguments import as_ints, check_choice
from stook.core.operation import Array, Shape
from stook.core.public import F, public
from stook.sparse.pattern import kinds
from stook.sparse.pattern.coordinates import Weights
from stook.sparse.pattern.layout import Layout
from stook.sparse.pattern.pattern import Frame, Pattern, Sizes

FORMATS = ("csr", "csc", "bsr", "bsc")


class Format(NamedTuple):
    by_columns: bool
    block: Shape  # () or (rows, columns)

    @staticmethod
    def of(name: str, format: str, blocksize: Any) -> Format:
        check_choice(name, "format", format, FORMATS)
        if format[0] == "c":
            if blocksize is not None:
                raise ValueError(f"{name}: blocksize is {blocksize}, but {format} has no blocks")
            return Format(format == "csc", ())
        if blocksize is None:
            raise ValueError(f"{name}: {format} needs a blocksize, such as (2, 2)")
        given = blocksize if hasattr(blocksize, "__len__") else (blocksize, blocksize)
        block = as_ints(name, "blocksize", given)
        if len(block) != 2 or min(block) < 1:
            raise ValueError(f"{name}: blocksize is {block}, but must be two sizes of 1 or more")
        return Format(format == "bsc", block)

    @property
    def name(self) -> str:
        return FORMATS[2 * bool(self.block) + self.by_columns]


CSR = Format(False, ())


class Matrices(NamedTuple):
    """`values` is (entries, *block, *dense axes), with blocks turned as the pattern's are."""

    pattern: Pattern
    values: Array
    batch: Shape
    by_columns: bool  # each matrix is the transpose of the pattern's

    @property
    def mT(self) -> Matrices:
        return Matrices(self.pattern, self.values, self.batch, not self.by_columns)

    def holding(self, values: Array) -> Matrices:
        return Matrices(self.pattern, values, self.batch, self.by_columns)

    def on(self, pattern: Pattern, values: Array) -> Matrices:
        """Other entries, for the same members."""
        return Matrices(pattern, values, self.batch, self.by_columns)

    @property
    def layout(self) -> Layout:
        """As a user sees it: rows are rows, whatever the format."""
        return self.pattern.layout.transposed if self.by_columns else self.pattern.layout

    @property
    def format(self) -> Format:
        block = self.pattern.layout.block
        return Format(self.by_columns, block[::-1] if self.by_columns else block)

    @property
    def is_packed(self) -> bool:
        return self.pattern.layout.is_packed

    @property
    def dense_shape(self) -> Shape:
        return tuple(self.values.shape[1 + len(self.pattern.layout.block) :])

    @property
    def largest(self) -> tuple[int, int]:
        """A member's rows and columns; in a packed stack, the most that any has."""
        layout = self.layout
        height, width = layout.block or (1, 1)
        return layout.rows * height, layout.columns * width

    @property
    def totals(self) -> tuple[int, int]:
        """The rows and columns of the members end to end."""
        layout = self.layout
        return layout.all_rows * layout.height, layout.all_columns * layout.width

    @property
    def sizes(self) -> Sizes:
        starts = self.pattern.frame.starts
        if starts is None:
            return self.largest
        sizes = np.diff(starts[::-1] if self.by_columns else starts).T * (self.layout.block or 1)
        return cast(Sizes, sizes)

    @property
    def shape(self) -> tuple[Any, ...]:
        return (*self.batch, *((None, None) if self.is_packed else self.largest), *self.dense_shape)

    @property
    def upright_values(self) -> Array:
        """With each block as it stands in its matrix."""
        return upright(self.values, self.format)

    @property
    def cells(self) -> Array:
        """The values with no axes for the blocks, in the order of `coordinates`."""
        layout = self.pattern.layout
        count = self.pattern.count * layout.height * layout.width
        return self.values.reshape((count, *self.dense_shape)) if layout.block else self.values

    def holding_cells(self, cells: Array) -> Matrices:
        block = self.pattern.layout.block
        shape = (self.pattern.count, *block, *cells.shape[1:])
        return self.holding(cells.reshape(shape) if block else cells)

    def coordinates(self, is_local: bool = True) -> tuple[Array, Array, Array]:
        """Each cell's member, row and column."""
        found = self.pattern.coordinates(is_local)
        return found[0], found[1 + self.by_columns], found[2 - self.by_columns]

    def places(self, member: int, row: int, column: int, is_local: bool = True) -> Array:
        """Each cell's position in an array with these strides."""
        return self.pattern.coordinates(is_local, (self.weights(member, row, column),))[0]

    def weights(self, member: int, row: int, column: int) -> Weights:
        """Strides in the pattern's order of axes."""
        return (member, column, row) if self.by_columns else (member, row, column)


def upright(values: Array, format: Format) -> Array:
    """Turns a user's blocks as the pattern's are, or back."""
    return kinds.swapped(values, 1, 2) if format.by_columns and format.block else values


def unravelled(members: Array, batch: Shape) -> list[Array]:
    """The members' coordinates on each batch axis."""
    found: list[Array] = []
    for size in batch[:0:-1]:
        found.insert(0, members % max(size, 1))
        members = members // max(size, 1)
    return [members, *found] if batch else []


def untraced(function: F) -> F:
    """For a function that reads or makes a pattern: `torch.compile` runs it between its graphs.

    Its first argument must not be a tensor.
    """
    return public(function)


_TRACED: dict[str, Callable[..., Array]] = {}


def traced(function: F) -> F:
    """For `function(matrices, ...)` with a dense result: `torch.compile` records it whole."""
    name = f"{function.__module__}.{function.__name__}"
    _TRACED[name] = function

    @functools.wraps(function)
    def call(a: Matrices, *rest: Any) -> Array:
        if "torch.compiler" in modules and modules["torch.compiler"].is_dynamo_compiling():
            tensors = [each for each in (a.values, *rest) if intake.is_tensor(each)]
            layout = (*a.pattern.layout,)
            parts = (a.pattern.arrays, layout, a.values, a.batch, a.by_columns)
            return _from_parts(tensors[0], name, *parts, *rest) if tensors else _run(name, a, *rest)
        return function(a, *rest)

    return cast(F, call)


@public
def _from_parts(
    tensor: Array, name: str, arrays: Any, layout: Any, values: Array, *rest: Any
) -> Array:
    """`tensor` tells the compiler that the result is one."""
    batch, by_columns, *arguments = rest
    pattern = Pattern(Frame(Layout(*layout)), *arrays)
    return _TRACED[name](Matrices(pattern, values, tuple(batch), by_columns), *arguments)


@untraced
def _run(name: str, *arguments: Any) -> Array:
    return _TRACED[name](*arguments)
