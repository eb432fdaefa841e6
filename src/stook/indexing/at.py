"""`at(x)[key]`: reading and updating through any of NumPy's keys."""

# mypy: no-warn-return-any
from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Generic

from numpy import ndarray

from stook.core import intake
from stook.core.annotations import ArrayLike, Held, Kind
from stook.core.arguments import as_values, is_one
from stook.core.arrays.resident import Resident
from stook.core.dispatch import invoke
from stook.core.operation import Array, Shaped, Spelling
from stook.core.public import public
from stook.indexing import keys
from stook.indexing.access import Access
from stook.indexing.api import read, reducing, write
from stook.indexing.keys import Entry
from stook.indexing.lowering import GATHER_MODES, SCATTER_MODES, as_mode
from stook.indexing.masks import operation as masks
from stook.indexing.operation import GATHER, SCATTER, Scattering


def at(x: ArrayLike[Kind]) -> Indexer[Kind]:
    """Read or update `x` through any of NumPy's keys: `at(x)[key].get()`, `.add(v)` and so on.

    >>> x = np.array([[1, 2], [3, 4]])
    >>> stook.at(x)[[1, 0], ::-1].get().tolist()
    [[4, 3], [2, 1]]
    >>> stook.at(x)[[0, 0], 1].add(10).tolist()
    [[1, 22], [3, 4]]

    The methods are `get`, `set`, `add`, `multiply`, `min` and `max`. An update gives a new array,
    unless you pass `out=x`.

    Args:
        x: The array to index.
    """
    return Indexer(x)


class Indexer(Generic[Held]):
    """What `at(x)` returns. Index it to get a `Selection`."""

    __slots__ = ("_x",)
    __iter__ = None  # or iteration would ask for ever more keys

    def __init__(self, x: Array) -> None:
        self._x = x

    def __getitem__(self, key: Any) -> Selection[Held]:
        return Selection(self._x, key)


class Selection(Generic[Held]):
    """What `at(x)[key]` returns: the selected elements, to read or to update."""

    __slots__ = ("_key", "_x")

    def __init__(self, x: Array, key: Any) -> None:
        self._x, self._key = x, key

    def get(self, mode: str = "raise", fill_value: Any = 0, *, out: Array | None = None) -> Held:
        """A copy of `x[key]`, with its axes in NumPy's order.

        >>> stook.at([1, 2, 3])[[2, 9]].get(mode="fill", fill_value=-1).tolist()
        [3, -1]

        Args:
            mode: What an index out of range does: "raise", "clip", "wrap" or "fill".
            fill_value: What an index out of range gives under `mode="fill"`.
            out: An array to write the result to.
        """
        return get_at(self._x, self._key, mode, fill_value, out)

    def set(self, updates: Any, mode: str = "raise", out: Array | None = None) -> Held:
        """`x` after `x[key] = updates`. Where an index repeats, the last update wins.

        >>> stook.at([1, 2, 3])[[0, 0]].set([5, 7]).tolist()
        [7, 2, 3]

        Args:
            updates: A number, or an array that broadcasts to the shape of `x[key]`.
            mode: What an index out of range does: "raise", "clip", "wrap" or "drop".
            out: An array to write the result to; `out=x` updates in place.
        """
        return update_at(self._x, self._key, updates, "set", mode, out)

    def add(self, updates: Any, mode: str = "raise", out: Array | None = None) -> Held:
        """`x` with every update added, even where an index repeats, as by `np.add.at`.

        >>> stook.at([1, 2, 3])[[0, 0]].add([5, 7]).tolist()
        [13, 2, 3]

        Args:
            updates: A number, or an array that broadcasts to the shape of `x[key]`.
            mode: What an index out of range does: "raise", "clip", "wrap" or "drop".
            out: An array to write the result to; `out=x` updates in place.
        """
        return update_at(self._x, self._key, updates, "sum", mode, out)

    def multiply(self, updates: Any, mode: str = "raise", out: Array | None = None) -> Held:
        """`x` with every update multiplied in, as by `np.multiply.at`.

        >>> stook.at([1, 2, 3])[[0, 0]].multiply([5, 7]).tolist()
        [35, 2, 3]

        Args:
            updates: A number, or an array that broadcasts to the shape of `x[key]`.
            mode: What an index out of range does: "raise", "clip", "wrap" or "drop".
            out: An array to write the result to; `out=x` updates in place.
        """
        return update_at(self._x, self._key, updates, "prod", mode, out)

    def min(self, updates: Any, mode: str = "raise", out: Array | None = None) -> Held:
        """`x` with each element the least of itself and its updates, as by `np.minimum.at`.

        >>> stook.at([9, 2, 3])[[0, 0]].min([5, 7]).tolist()
        [5, 2, 3]

        Args:
            updates: A number, or an array that broadcasts to the shape of `x[key]`.
            mode: What an index out of range does: "raise", "clip", "wrap" or "drop".
            out: An array to write the result to; `out=x` updates in place.
        """
        return update_at(self._x, self._key, updates, "min", mode, out)

    def max(self, updates: Any, mode: str = "raise", out: Array | None = None) -> Held:
        """`x` with each element the greatest of itself and its updates, as by `np.maximum.at`.

        >>> stook.at([1, 2, 3])[[0, 0]].max([5, 7]).tolist()
        [7, 2, 3]

        Args:
            updates: A number, or an array that broadcasts to the shape of `x[key]`.
            mode: What an index out of range does: "raise", "clip", "wrap" or "drop".
            out: An array to write the result to; `out=x` updates in place.
        """
        return update_at(self._x, self._key, updates, "max", mode, out)


@public
def get_at(x: Array, key: Any, mode: str, fill_value: Any, out: Array | None) -> Array:
    may_compact = mode == "raise" and out is None
    if may_compact and type(x) is type(key) is ndarray and key.dtype.kind == "b":
        return _compacted(x, key, ())
    if keys.names_fields(x, key):
        x, key = x[key], ...
    pattern, arrays = keys.split("at", key, mode)
    if may_compact and keys.is_leading_mask(pattern) and not intake.needs_rules(x, *arrays):
        return _compacted(x, arrays[0], pattern[1:])
    return read(_GET, (pattern, mode), x, _without_masks(pattern, arrays), mode, fill_value, out)


def _compacted(x: Array, mask: Array, rest: Sequence[Entry]) -> Array:
    tally, count = masks.tally_of(mask)
    return invoke(_COMPACT, (rest, count), (x, mask, tally))


@public
def update_at(x: Array, key: Any, updates: Any, reduce: str, mode: str, out: Array | None) -> Array:
    if keys.names_fields(x, key):
        field = update_at(x[key], ..., updates, reduce, mode, None)
        result: Array = x if out is x else get_at(x, ..., "raise", 0, out)
        result[key] = field
        return result
    pattern, arrays = keys.split("at", key, mode)
    is_assignment = reduce == "set" and mode == "raise" and out is x
    if is_assignment and type(updates) in (int, float) and _masks_each_word(x, pattern, arrays):
        value = as_values("at", "updates", updates, x.dtype)
        return invoke(_SET_WHERE, ((),), (x, value, arrays[0]), out)
    while (isinstance(updates, ndarray | Resident) or intake.is_tensor(updates)) and is_one(
        (*updates.shape, 0)[0]
    ):
        updates = updates[0, ...]  # NumPy lets these axes exceed the selection's
    return write(
        _UPDATE, (pattern, reduce, mode), x, updates, _without_masks(pattern, arrays), reduce, out
    )


def _masks_each_word(x: Array, pattern: Sequence[Entry], arrays: Sequence[Array]) -> bool:
    if type(x) is not ndarray or pattern != (Entry("mask", x.shape),):
        return False
    is_dense = type(arrays[0]) is ndarray and arrays[0].flags.c_contiguous and x.flags.c_contiguous
    return bool(is_dense and x.size and x.itemsize in (1, 2, 4, 8))


def _without_masks(pattern: Sequence[Entry], arrays: Sequence[Array]) -> list[Array]:
    kinds = [entry.kind for entry in pattern if entry.kind in ("array", "mask")]
    return [
        masks.positions_of(array) if kind == "mask" else array
        for kind, array in zip(kinds, arrays, strict=True)
    ]


def _lower_get(
    name: str, operands: Sequence[Shaped], pattern: Sequence[Entry], mode: str
) -> Access:
    indices = operands[1:-1] if mode == "fill" else operands[1:]
    return keys.lower(name, operands[0].shape, indices, pattern, as_mode(name, mode, GATHER_MODES))


def _lower_compact(
    name: str, operands: Sequence[Shaped], rest: Sequence[Entry], count: int
) -> masks.Cut:
    pattern = (Entry("mask", operands[1].shape), *rest)
    keys.lower(name, operands[0].shape, [Shaped((count,), masks.INT64)], pattern, "raise")  # checks
    return masks.Cut(by_rows=False, size=count)


def _lower_update(
    name: str, operands: Sequence[Shaped], pattern: Sequence[Entry], reduce: str, mode: str
) -> Scattering:
    mode = as_mode(name, mode, SCATTER_MODES)
    access = keys.lower(name, operands[0].shape, operands[2:], pattern, mode)
    return reducing(name, access, operands, reduce)


_SET_WHERE = Spelling("at", masks.SetWhere())
_UPDATE = Spelling("at", SCATTER, _lower_update)
_COMPACT = Spelling("at", masks.COMPACT, _lower_compact)
_GET = Spelling("at", GATHER, _lower_get)
