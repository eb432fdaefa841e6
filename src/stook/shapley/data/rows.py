"""A caller's rows, kept as the kind of array or frame that their model was trained on."""

from __future__ import annotations

import contextlib
import datetime
import hashlib
import math
import numbers
import os
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

import stook
from stook.core import intake
from stook.core.dispatch import invoke
from stook.core.operation import Array, NDArray, Shape
from stook.runtime import locks
from stook.shapley.data.cpu import ITEMSIZES, MIX

_PLAIN_CELLS = (str, bytes, numbers.Number, np.generic, datetime.date, type(None))
_FAST_DTYPES = tuple(map(np.dtype, ("f8", "f4", "i8", "i4", "u1", "?")))
_ODD = np.uint64(0x9E3779B97F4A7C15)  # 2 ** 64 over the golden ratio
_HALF = np.uint64(32)  # bits


class Pairs(NamedTuple):
    """Rows, each with a partner to mix it with. The functions take pairs' numbers, and masks."""

    players: NDArray  # (pairs, slots): the player of each bit of a mask; -1 if it changes nothing
    mixed: Callable[[NDArray, NDArray], Any]  # rows for the model
    keys: Callable[[NDArray, NDArray], NDArray] | None  # their hashes; None if none can repeat

    @classmethod
    def hashed(cls, players: NDArray, mixed: Any, ours: NDArray, theirs: NDArray) -> Pairs:
        """From the hashes (pairs, slots) of either side, whose sum is that of a mixed row."""
        origins, changes = theirs.sum(axis=1), ours - theirs

        def keys(which: NDArray, masks: NDArray) -> NDArray:
            shown = np.einsum("cp,cp->c", changes.take(which, axis=0), masks)
            return np.asarray(origins[which] + shown)

        return cls(players, mixed, keys)


class Rows:
    """An array has the rows on its first axis. The elements of a row, flattened, are its columns.

    `given` has the same rows as the caller passed them, if their dtypes had to change.
    """

    labels: list[Any] | None = None  # of a frame's columns
    baselines: Rows | None = None  # one for each row, in place of a background
    is_ragged = False  # whether each row has players of its own
    _hashes: NDArray | None = None

    def __init__(
        self, data: Any, way_back: Callable[[Array], Array] | None = None, given: Rows | None = None
    ) -> None:
        self.data, self._way_back, self.given = data, way_back, given
        self.shape: Shape = tuple(data.shape[1:])
        self.columns = math.prod(self.shape)

    def __len__(self) -> int:
        return int(self.data.shape[0])

    def __getitem__(self, key: slice | NDArray) -> Self:
        given = None if self.given is None else self.given[key]
        found = type(self)(self._take(key), self._way_back, given)
        found.baselines = None if self.baselines is None else self.baselines[key]
        found._hashes = None if self._hashes is None else self._hashes[key]
        return found

    def _take(self, key: slice | NDArray) -> Any:
        return self.data[key]

    @property
    def untouched(self) -> Rows:
        return self if self.given is None else self.given

    @property
    def dtypes(self) -> list[Any]:
        """A frame's, or an array's one."""
        return [self.data.dtype]

    @locks.cached_property
    def cells(self) -> NDArray:
        """(rows, columns) on the host."""
        return np.ascontiguousarray(self._on_host()).reshape(len(self), self.columns)

    def _on_host(self) -> NDArray:
        return on_host(self.data)

    def column(self, position: int) -> NDArray:
        return self.cells[:, position]

    @staticmethod
    def is_categorical(dtype: Any) -> bool:
        return False

    @property
    def row_bytes(self) -> int:
        return self.columns * int(self.data.dtype.itemsize)

    @property
    def width(self) -> int:
        """The most cells that a row holds."""
        return self.columns

    @staticmethod
    def shown(batch: Any, row: int) -> Any:
        """One row of what the model got, for a message."""
        return batch[row]

    def for_model(self) -> Any:
        """A copy as the caller's own kind, which is free to change."""
        return self.as_given(intake.copy(self.data))

    def as_given(self, data: Array) -> Array:
        return data if self._way_back is None else self._way_back(data)

    def _beside(self, array: NDArray) -> Array:
        """A host array as the same kind as `data`, on its device."""
        return intake.like("shapley", self.data, array)

    def as_result(self, array: NDArray) -> Array:
        """Frames give NumPy. Not every device has float64."""
        if self.labels is not None or (type(self.data) is np.ndarray and self._way_back is None):
            return array
        is_far = intake.is_on_device(self.data)
        return self.as_given(self._beside(array.astype(np.float32) if is_far else array))

    def mixed(
        self, rows: NDArray, masks: NDArray, owners: NDArray, others: Rows, partners: Any = None
    ) -> Any:
        """Row (c, b) has rows[c] in the columns of the players in masks[c], else others[b].

        With `partners`, b is only partners[c].
        """
        dtype = self.data.dtype if isinstance(self.data, np.ndarray) else None
        has_kernel = dtype is not None and dtype.itemsize in ITEMSIZES and not dtype.hasobject
        if has_kernel and partners is None:
            indices = (np.ascontiguousarray(each, np.int64) for each in (rows, owners))
            operands = self.cells, others.cells, np.ascontiguousarray(masks, bool), *indices
            return self.as_given(invoke(MIX, (None,), operands).reshape(-1, *self.shape))
        shown = self._beside(stook.take(masks, owners, axis=1)[:, None])
        is_numbers = dtype is None or dtype in _FAST_DTYPES
        library: Any = stook if is_numbers else np  # only NumPy holds text and objects
        own = library.take(self.data.reshape(len(self), 1, self.columns), rows, axis=0)
        theirs = others.data.reshape(len(others), self.columns)
        if partners is not None:
            theirs = library.take(theirs, partners[:, None], axis=0)
        return self.as_given(library.where(shown, own, theirs).reshape(-1, *self.shape))

    def pairs(self, rows: NDArray, others: Rows, partners: NDArray, owners: NDArray) -> Pairs:
        """Of each of `rows` and the same place in `partners`, which are rows of `others`."""
        ours, theirs = self.hashes(owners)[rows], others.hashes(owners)[partners]

        def mixed(which: NDArray, masks: NDArray) -> Any:
            return self.mixed(rows[which], masks, owners, others, partners[which])

        players = np.where(ours != theirs, np.arange(ours.shape[1]), -1)
        if others is self.baselines:
            return Pairs(players, mixed, None)
        return Pairs.hashed(players, mixed, ours, theirs)

    def with_common_dtypes(self, background: Rows, rounds: bool) -> tuple[Rows, Rows]:
        """These rows' own, unless that would change a value. With `rounds`, floats may round."""
        own, cells = intake.dtype_of("explain", self.data), background.cells
        dtype = own if own == cells.dtype else common_dtype(self.cells, cells, rounds)
        cells = cells.reshape(-1, *self.shape)
        theirs = Rows(self._beside(cells.astype(dtype)), self._way_back)
        if dtype != cells.dtype:
            with contextlib.suppress(TypeError):  # x's library may lack the background's dtype
                theirs.given = Rows(self._beside(cells.copy()), self._way_back)
        return self if dtype == own else self.converted(intake.astype(self.data, dtype)), theirs

    def converted(self, data: Any) -> Self:
        """The same rows as `data` holds them."""
        found = type(self)(data, self._way_back, self)
        return found if found.casts() else type(self)(data, self._way_back)

    def casts(self) -> list[tuple[int, Any, Any]]:
        """The position, the old dtype and the new one of each of `dtypes` that had to change."""
        pairs = enumerate(zip(self.untouched.dtypes, self.dtypes, strict=True))
        return [(position, *pair) for position, pair in pairs if not is_same_dtype(*pair)]

    @locks.cached_property
    def fingerprints(self) -> NDArray:
        """A number for each row from its content alone. Floats count as they were given."""
        cells = self._content()
        if cells.dtype.hasobject:
            return np.array([zlib.crc32(ascii([*map(_text, row)]).encode()) for row in cells])
        if self.given is not None and self.given.cells.dtype.kind in "fV":
            cells = self.given.cells
        return np.array([zlib.crc32(row.tobytes()) for row in cells])

    def _content(self) -> NDArray:
        return self.cells

    def _exact_cells(self) -> NDArray:
        return self.cells

    def hashes(self, owners: NDArray) -> NDArray:
        """(rows, players) of uint64, equal where the cells surely are. NaN equals NaN.

        A row's sum is its own hash, so that of a mixed row is known without building it.
        """
        if self._hashes is None:
            mixed = cell_hashes(self._exact_cells(), np.arange(self.columns))
            if (owners != np.arange(self.columns)).any():
                order = owners.argsort(kind="stable")
                starts = owners[order].searchsorted(np.arange(owners.max() + 1))
                mixed = np.add.reduceat(mixed.take(order, axis=1), starts, axis=1)
            self._hashes = mixed
        return self._hashes


class FrameRows(Rows):
    """What the frames of every library share."""

    @locks.cached_property
    def labels(self) -> list[Any]:
        return list(self.data.columns)

    @property
    def row_bytes(self) -> int:
        return 8 * self.columns

    def _sources(
        self, rows: NDArray, masks: NDArray, owners: NDArray, others: Rows, partners: Any
    ) -> NDArray:
        """(columns, mixed rows): each cell's row, among these rows followed by `others`."""
        theirs = np.arange(len(others)) if partners is None else partners[:, None]
        by_column = np.ascontiguousarray(stook.take(masks, owners, axis=1).T)[:, :, None]
        sources: NDArray = stook.where(by_column, rows[:, None], len(self) + theirs)
        return sources.reshape(self.columns, -1)


def cell_hashes(cells: NDArray, columns: NDArray) -> NDArray:
    """A uint64 for each cell, from its content and the number of its column."""
    if cells.dtype.hasobject or cells.itemsize not in (1, 2, 4, 8):
        bits = np.fromiter(map(_hash, cells.flat), np.uint64).reshape(cells.shape)
    else:
        bits = cells.view(f"u{cells.itemsize}")
    mixed: NDArray = bits + columns.astype(np.uint64) * _ODD
    for _ in range(2):  # each step can be undone, so no two cells of a column collide
        mixed ^= mixed >> _HALF
        mixed *= _ODD
    mixed ^= mixed >> _HALF
    return mixed


def on_host(value: Any) -> NDArray:
    return np.asarray(stook.asarray(value.detach()) if intake.is_tensor(value) else value)


def is_same_dtype(a: Any, b: Any) -> bool:
    """pandas calls two equal whose categories have other codes."""
    return a == b and (not hasattr(a, "categories") or list(a.categories) == list(b.categories))


def common_dtype(x: NDArray, background: NDArray, rounds: bool) -> Any:
    own, other = x.dtype, background.dtype
    if own.kind in "biufV" and other.kind in "biufV":  # bfloat16 is of kind V
        is_float = own.kind in "fV"
        wide = np.dtype(np.float64) if "V" in own.kind + other.kind else np.result_type(own, other)
        # Integers beside floats become floats, unless they are too long for those.
        is_tried = is_float or other.kind in "biu" or not _fits(x, wide, False)
        return own if is_tried and _fits(background, own, rounds and is_float) else wide
    if (own.kind in "SU") != (other.kind in "SU") and "O" not in (own.kind, other.kind):
        raise TypeError(f"explain: x has dtype {own}, but background has {other}")
    return np.result_type(own, other)


def _fits(cells: NDArray, dtype: Any, rounds: bool) -> bool:
    with np.errstate(all="ignore"):
        cast = cells.astype(dtype)
        if rounds:
            return np.array_equal(np.isinf(cast), np.isinf(cells))
        is_same = (cast == cells) & (cast.astype(cells.dtype) == cells)
        return bool((is_same | (cells != cells) if cast.dtype.kind in "fV" else is_same).all())


def _text(cell: Any) -> str:
    """Empty for an object whose repr may not tell it from another."""
    is_plain = isinstance(cell, _PLAIN_CELLS) or type(cell).__name__ == "NAType"
    return repr(cell) if is_plain else ""


def _hash(cell: Any) -> int:
    """An object that has no text equals no other."""
    text = _text(cell).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest() if text else os.urandom(8))
