"""What the solver finds, and how that becomes an `Explanation` for each kind of rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stook.core.operation import NDArray, Shape
from stook.shapley.data.narwhals_frames import NarwhalsRows
from stook.shapley.data.pandas_frames import PandasRows
from stook.shapley.data.players import Players
from stook.shapley.data.rows import Rows
from stook.shapley.data.sparse import csr
from stook.shapley.data.texts import TextRows
from stook.shapley.explanation import Explanation


class Entries(NamedTuple):
    """The numbers that may not be 0, as in a sparse array's COO form."""

    places: NDArray  # (axes, entries): the row, then one player or two
    values: NDArray  # (entries, outputs)
    std_errors: NDArray  # the same, or (entries, 0) where they are not estimated

    @classmethod
    def of(cls, places: Sequence[NDArray], values: NDArray, std_errors: Any = None) -> Entries:
        """From arrays that broadcast together, but for the axis of outputs."""
        found = np.empty((len(places), *values.shape[:-1]), np.int64)
        for axis, each in enumerate(places):
            found[axis] = each
        flat = values.reshape(-1, values.shape[-1])
        errors = flat[:, :0] if std_errors is None else std_errors.reshape(flat.shape)
        return cls(found.reshape(len(places), -1), flat, errors)

    @classmethod
    def joined(cls, parts: Sequence[Entries], axes: int, outputs: int) -> Entries:
        if not (parts := [part for part in parts if len(part.values)]):
            return cls(np.zeros((axes, 0), np.int64), *np.zeros((2, 0, outputs)))
        if len(parts) == 1:
            return parts[0]
        places, values, errors = zip(*parts, strict=True)
        return cls(np.hstack(places), np.concatenate(values), np.concatenate(errors))

    @classmethod
    def summed(cls, parts: Sequence[Entries], axes: int, outputs: int) -> Entries:
        """In order, with each place once. The errors of its parts are independent."""
        places, values, errors = cls.joined(parts, axes, outputs)
        places = places.take(order := np.lexsort(places[::-1]), axis=1)
        is_first = np.ones(len(order), bool)
        is_first[1:] = (places[:, 1:] != places[:, :-1]).any(axis=0)
        firsts = np.flatnonzero(is_first)
        sums = np.add.reduceat(values[order], firsts), np.hypot.reduceat(errors[order], firsts)
        return cls(places[:, firsts], *sums)

    def by_row(self, rows: int) -> list[Entries]:
        cuts = self.places[0].searchsorted(np.arange(rows + 1))
        parts = map(slice, cuts, cuts[1:])
        return [Entries(self.places[1:, s], self.values[s], self.std_errors[s]) for s in parts]

    def dense(self, *shape: int) -> list[NDArray]:
        """The values and the standard errors."""
        found = [np.zeros((*shape, numbers.shape[1])) for numbers in self[1:]]
        for array, numbers in zip(found, self[1:], strict=True):
            array[tuple(self.places)] = numbers
        return found


class Solution(NamedTuple):
    bases: NDArray  # (rows, outputs)
    evaluations: NDArray  # (rows,)
    values: Entries
    interactions: Entries | None


class Collector:
    """Takes the solutions of one task's rows after another's. `shape` is that of one prediction.

    Those of dense rows go straight into the result, which is a fraction of their entries' size.
    """

    def __init__(self, x: Rows, players: Players, shape: Shape, has_interactions: bool) -> None:
        self._x, self._players, self._shape, self._done = x, players, shape, 0
        outputs, size = math.prod(shape), 0 if x.is_ragged else players.number
        self._bases, self._evaluations = np.empty((len(x), outputs)), np.empty(len(x), np.int64)
        self._values, self._errors = (np.zeros((len(x), size, outputs)) for _ in range(2))
        self._table = np.zeros((len(x), size, size, outputs)) if has_interactions else None
        self._ragged: list[Solution] = []

    def add(self, part: Solution) -> None:
        """This renumbers its entries in place."""
        rows = slice(self._done, self._done + len(part.bases))
        self._bases[rows], self._evaluations[rows], self._done = *part[:2], rows.stop
        for entries in filter(None, (part.values, part.interactions)):
            entries.places[0] += rows.start
        if self._x.is_ragged:
            self._ragged.append(part)
            return
        places, values, errors = part.values
        self._values[tuple(places)], self._errors[tuple(places)] = values, errors
        if self._table is not None and part.interactions:
            self._table[tuple(part.interactions.places)] = part.interactions.values

    def explanation(self) -> Explanation:
        x, players, shape, bases = self._x, self._players, self._shape, self._bases
        if not x.is_ragged:
            arrays = self._values, bases, self._errors, self._table
            return dense_explanation(x, players, shape, self._evaluations, *arrays)
        values = Entries.joined([part.values for part in self._ragged], 2, bases.shape[1])
        pairs = [part.interactions for part in self._ragged if part.interactions]
        table = None if self._table is None else Entries.joined(pairs, 3, bases.shape[1])
        whole = Solution(bases, self._evaluations, values, table)
        if isinstance(x, TextRows):
            return _of_texts(x, shape, whole)
        return _of_sparse(x, players, shape, whole)


def dense_explanation(
    x: Rows, players: Players, shape: Shape, evaluations: NDArray, *arrays: NDArray | None
) -> Explanation:
    """From the values, the bases, the standard errors and any interaction values, on the host."""
    values, bases, errors, *table = (
        x.as_result(_shaped(array, shape)) for array in arrays if array is not None
    )
    return Explanation(
        values,
        bases,
        errors,
        list(players.names),
        evaluations,
        *table,
        _cells=x.cells.copy(),
        _owners=players.owners,
        _library=x.data.implementation.value if isinstance(x, NarwhalsRows) else "pandas",
        _index=x.data.index if isinstance(x, PandasRows) else None,
    )


def _of_texts(x: TextRows, shape: Shape, solution: Solution) -> Explanation:
    parts = [text.parts for text in x.data]
    words = [each[1::2] for each in parts]
    rows = zip(words, solution.values.by_row(len(x)), strict=True)
    found = [entries.dense(len(own)) for own, entries in rows]
    values, errors = ([_shaped(row[field], shape) for row in found] for field in range(2))
    tables = solution.interactions and [
        _shaped(entries.dense(len(own), len(own))[0], shape)
        for own, entries in zip(words, solution.interactions.by_row(len(x)), strict=True)
    ]
    bases = _shaped(solution.bases, shape)
    return Explanation(values, bases, errors, words, solution.evaluations, tables, _cells=parts)


def _of_sparse(x: Rows, players: Players, shape: Shape, solution: Solution) -> Explanation:
    def matrices(places: NDArray, numbers: NDArray, rows: int) -> Any:
        """One, or a list with one for each output."""
        found = [x.as_given(csr((own, tuple(places)), (rows, x.columns))) for own in numbers.T]
        return found if shape else found[0]

    bases, evaluations, (places, *numbers), pairs = solution
    values, errors = (matrices(places, each, len(x)) for each in numbers)
    tables = pairs and [matrices(*own[:2], x.columns) for own in pairs.by_row(len(x))]
    bases = _shaped(bases, shape)
    return Explanation(values, bases, errors, players.names, evaluations, tables, _cells=x.data)


def _shaped(array: NDArray, shape: Shape) -> NDArray:
    """Without its axis of outputs, if the model's result has none."""
    return array if shape else array[..., 0]
