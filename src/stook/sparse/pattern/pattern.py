"""Where a stack's entries are. A pattern never changes, so it keeps what it works out."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from stook.core import intake
from stook.core.call import effect
from stook.core.operation import Array, NDArray, Shape
from stook.indexing.api import take
from stook.sparse.pattern import kinds
from stook.sparse.pattern.coordinates import (
    COORDINATES,
    EACH_AXIS,
    SEARCH,
    Locating,
    Searching,
    Weights,
)
from stook.sparse.pattern.layout import MAX_EXTENT, Layout
from stook.sparse.pattern.transpose import parts_of, transposition

_NAME = "the coordinates of a sparse array"

T = TypeVar("T")
Sizes = tuple[int, int] | NDArray  # of every member, or of each member of a packed stack


class Frame(NamedTuple):
    """The members of a pattern, without their entries."""

    layout: Layout
    starts: NDArray | None = None  # if packed: each member's first row, and its first column

    @staticmethod
    def of(name: str, members: int, sizes: Sizes, block: Shape, by_columns: bool) -> Frame:
        """`sizes` and `block` count elements, rows first."""
        check_blocks(name, sizes, block)
        if isinstance(sizes, tuple):
            _check_extent(name, max(members, 1) * max(*sizes, 1))
            rows, columns = (sizes[0] // block[0], sizes[1] // block[1]) if block else sizes
            frame = Frame(Layout.uniform(members, rows, columns, block))
        else:
            _check_extent(name, int(sizes.sum(0, dtype=np.float64).max()))
            starts = np.zeros((2, members + 1), np.int64)
            np.cumsum((sizes // (block or 1)).T, axis=1, out=starts[:, 1:])
            frame = Frame.packed(starts, block)
        return frame.transposed if by_columns else frame

    @staticmethod
    def packed(starts: NDArray, block: Shape) -> Frame:
        rows, columns = (starts[:, 1:] - starts[:, :-1]).max(1, initial=0).tolist()
        (all_rows, all_columns), members = starts[:, -1].tolist(), starts.shape[1] - 1
        return Frame(Layout(members, rows, columns, all_rows, all_columns, block, True), starts)

    @property
    def transposed(self) -> Frame:
        return Frame(self.layout.transposed, None if self.starts is None else self.starts[[1, 0]])

    def first(self, axis: int, members: NDArray) -> NDArray:
        """The stack's row (axis 0), or column, at which each of `members` begins."""
        size = self.layout.columns if axis else self.layout.rows
        found: NDArray = members * size if self.starts is None else self.starts[axis][members]
        return found


def check_blocks(name: str, sizes: Sizes, block: Shape) -> None:
    if not block:
        return
    if isinstance(sizes, tuple):
        if sizes[0] % block[0] or sizes[1] % block[1]:
            raise ValueError(f"{name}: blocksize {block} does not divide the shape {sizes}")
    elif (unfit := np.flatnonzero((sizes % block).any(1))).size:
        raise ValueError(
            f"{name}: blocksize {block} does not divide "
            f"the shape {tuple(sizes[unfit[0]].tolist())} of member {unfit[0]}"
        )


def _check_extent(name: str, extent: int) -> None:
    if extent > MAX_EXTENT:
        raise ValueError(
            f"{name}: the members have {extent:,} rows or columns in all; the limit is 2**62"
        )


class Pattern:
    """Rows lie end to end, member after member. Within a row the indices rise strictly.

    The arrays are ndarrays or device arrays, whatever the values are, and nobody else has them.
    Only while `torch.compile` traces are they tensors, and then `frame.starts` is not known.
    """

    __slots__ = ("_kept", "arrays", "frame", "layout")

    def __init__(self, frame: Frame, offsets: Array, indices: Array, *starts: Array) -> None:
        if frame.starts is not None and not starts:
            starts = (intake.like("sparse", offsets, frame.starts),)
        self.frame, self.layout, self.arrays = frame, frame.layout, (offsets, indices, *starts)
        self._kept: dict[Hashable, Any] = {}

    @staticmethod
    def of(frame: Frame, offsets: Array, indices: Array) -> Pattern:
        """From integers of any width."""
        dtype = frame.layout.index_dtype(indices.shape[0])
        if not offsets.dtype == indices.dtype == dtype:
            offsets, indices = kinds.converted(offsets, dtype), kinds.converted(indices, dtype)
        return Pattern(frame, offsets, indices)

    @property
    def offsets(self) -> Array:
        return self.arrays[0]

    @property
    def indices(self) -> Array:
        return self.arrays[1]

    @property
    def count(self) -> int:
        count: int = self.arrays[1].shape[0]
        return count

    def kept(self, key: Hashable, find: Callable[[], T]) -> T:
        """What `find` gives, found once."""
        if key in self._kept:
            return self._kept[key]  # type: ignore[no-any-return]
        found = find()
        effect(lambda: self._kept.setdefault(key, found))
        return found

    @property
    def table(self) -> NDArray:
        """On the host: the first row, column and entry of each member, and of one past the last."""
        return self.kept("table", self._find_table)

    def _find_table(self) -> NDArray:
        members = np.arange(self.layout.members + 1)
        rows, columns = (self.frame.first(axis, members) for axis in (0, 1))
        on_device = intake.is_on_device(self.offsets)
        entries = np.asarray(take(self.offsets, rows)) if on_device else self.offsets[rows]
        return np.stack([rows, columns, entries])

    def placed(self, array: NDArray) -> Array:
        """An array from the host, where the pattern is."""
        is_on_host = type(self.arrays[0]) is np.ndarray
        return array if is_on_host else intake.like("sparse", self.offsets, array)

    def moved(self, move: Callable[[Array], Array]) -> Pattern:
        pattern, table = Pattern(self.frame, *map(move, self.arrays)), self.table
        pattern.kept("table", lambda: table)  # so that selection need not wait for a device
        return pattern

    def coordinates(self, is_local: bool = True, weights: tuple[Weights, ...] = EACH_AXIS) -> Array:
        """Each cell's member, row and column, in elements; the latter two local, or the stack's."""
        return COORDINATES(_NAME, Locating(self.layout, is_local, weights), *self.arrays)

    def find(self, rows: Array, indices: Array, *values: Array) -> Array:
        """The entry at each of the stack's `rows` and a member's `indices`; if none, `count`.

        With `kinds.carried` values, its value instead.
        """
        return SEARCH(_NAME, Searching(self.layout), *self.arrays[:2], rows, indices, *values)

    def rows_of_entries(self) -> Array:
        """The stack's row, in blocks, for each entry."""
        blocks = Locating(self.layout._replace(block=()), False, ((0, 1, 0),))
        return COORDINATES(_NAME, blocks, *self.arrays)[0]

    @property
    def transposition(self) -> Array:
        return self.kept("transposition", lambda: transposition(self.layout, self.arrays))

    def transposed(self) -> tuple[Pattern, Array]:
        """The pattern by columns, and where each of its entries is in this one."""

        def find() -> tuple[Pattern, Array]:
            offsets, indices, order = parts_of(self.layout, self.count, self.transposition)
            starts = [take(starts, [1, 0], axis=0) for starts in self.arrays[2:]]
            return Pattern(self.frame.transposed, offsets, indices, *starts), order

        return self.kept("transposed", find)

    def stacked(self) -> Pattern:
        """The members, of one shape, on top of each other as one tall matrix."""
        layout = Layout.uniform(1, self.layout.all_rows, self.layout.columns, self.layout.block)
        return self.kept("stacked", lambda: Pattern(Frame(layout), *self.arrays))

    def operands(self, *data: Array, may_transpose: bool = False) -> tuple[Array, ...]:
        """The arrays for a call on `data`. The gradient of the last may go by columns."""
        transposes = may_transpose and intake.needs_rules(data[-1])
        if not (transposes or intake.needs_rules(*data)) or intake.is_tensor(self.arrays[0]):
            return self.arrays
        return self.kept(("tensors", transposes), partial(self._as_tensors, transposes))

    def _as_tensors(self, transposes: bool) -> tuple[Array, ...]:
        arrays = (*self.arrays, self.transposition) if transposes else self.arrays
        return tuple(map(kinds.shared_tensor, arrays))
