"""Turns a caller's rows into the float32 features that a network takes."""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from stook.core.arguments import as_shape
from stook.core.operation import NDArray, Shape
from stook.shapley import frames
from stook.shapley.rows import Rows, as_rows, check_columns
from stook.shapley.saving import require

MAX_CATEGORIES = 64  # of one column; the rarer ones look alike to the network
MAX_DEVIATIONS = 30  # how far an outlier or an infinity may pull
_NUMBERS = "biufV"  # bfloat16 is of kind V


@dataclass(frozen=True)
class Encoder:
    """The features are: scaled numbers, a flag for each that may be missing, then categories.

    None of them is ever NaN. With `is_raw`, for an array and the user's own network, the features
    are simply the columns.
    """

    shape: Shape
    labels: list[str] | None
    is_raw: bool
    numeric: NDArray  # columns
    means: NDArray
    scales: NDArray
    flagged: NDArray  # positions in `numeric`
    categories: dict[int, list[str | None]]

    @classmethod
    def fit(cls, name: str, x: Rows, keeps_arrays: bool) -> Encoder:
        labels = None if x.labels is None else [str(label) for label in x.labels]
        is_plain = not x.is_frame and x.cells.dtype.kind in _NUMBERS
        if is_plain and keeps_arrays:
            none = np.zeros(0, np.int64)
            return cls(
                x.shape, None, True, np.arange(x.columns), np.zeros(0), np.zeros(0), none, {}
            )
        categories = {}
        for column in () if is_plain else range(x.columns):
            cells = _column(x, column)
            if (x.is_frame and frames.is_categorical(x.data, column)) or _has_text(cells):
                common = collections.Counter(map(_category, cells)).most_common(MAX_CATEGORIES)
                categories[column] = [category for category, _ in common]
        numeric = np.array([c for c in range(x.columns) if c not in categories], np.int64)
        numbers = _numbers(name, x, numeric)
        is_known = np.isfinite(numbers)
        known = np.maximum(is_known.sum(axis=0), 1)
        means = numbers.sum(axis=0, where=is_known) / known
        scales = np.sqrt(((numbers - means) ** 2).sum(axis=0, where=is_known) / known)
        scales[scales <= 1e-12 * np.abs(means)] = 1  # constant, but for rounding
        flagged = np.flatnonzero(np.isnan(numbers).any(axis=0))
        return cls(x.shape, labels, False, numeric, means, scales, flagged, categories)

    @property
    def sources(self) -> NDArray:
        """The column that each feature comes from."""
        spread = [np.full(len(known), column) for column, known in self.categories.items()]
        return np.concatenate([self.numeric, self.numeric[self.flagged], *spread])

    @property
    def network_shape(self) -> Shape:
        """That of a row, as the user's own network gets it."""
        return self.shape if self.is_raw else (len(self.sources),)

    def facts(self) -> dict[str, Any]:
        """The fields as JSON holds them."""
        fields = vars(self) | {"categories": list(self.categories.items())}
        return {key: v.tolist() if isinstance(v, np.ndarray) else v for key, v in fields.items()}

    @classmethod
    def from_facts(cls, facts: Mapping[str, Any]) -> Encoder:
        shape, labels = as_shape("load", facts["shape"]), facts["labels"]
        numeric, flagged = (np.array(facts[key], np.int64) for key in ("numeric", "flagged"))
        means, scales = (np.array(facts[key], np.float64) for key in ("means", "scales"))
        categories = {int(column): list(known) for column, known in facts["categories"]}
        columns = sorted([*numeric, *categories])
        require(len(columns) == math.prod(shape) and columns == [*range(len(columns))], "columns")
        require(facts["is_raw"] or means.shape == scales.shape == numeric.shape, "scales")
        return cls(shape, labels, facts["is_raw"], numeric, means, scales, flagged, categories)

    def as_rows(self, name: str, what: str, x: Any) -> Rows:
        rows = as_rows(name, what, x, len(self.shape))
        check_columns(name, what, rows, "the training rows", self.shape, self.labels)
        return rows

    def encode(self, name: str, x: Rows) -> NDArray:
        if self.is_raw and x.cells.dtype.kind in _NUMBERS:
            return x.cells.astype(np.float32)
        numbers = _numbers(name, x, self.numeric)
        if self.is_raw:
            return numbers.astype(np.float32)
        scaled = np.clip((numbers - self.means) / self.scales, -MAX_DEVIATIONS, MAX_DEVIATIONS)
        parts = [np.nan_to_num(scaled, copy=False), np.isnan(numbers[:, self.flagged])]
        for column, known in self.categories.items():
            codes = {category: code for code, category in enumerate(known)}
            found = np.array([codes.get(_category(cell), -1) for cell in _column(x, column)], int)
            parts.append(found[:, None] == np.arange(len(known)))
        return np.concatenate(parts, axis=1, dtype=np.float32)


def _column(x: Rows, column: int) -> NDArray:
    return frames.column_of(x.data, column) if x.is_frame else x.cells[:, column]


def _has_text(cells: NDArray) -> bool:
    return cells.dtype.kind != "f" and not all(
        cell is None or isinstance(cell, int | float | np.number | np.bool_) for cell in cells
    )


def _numbers(name: str, x: Rows, columns: NDArray) -> NDArray:
    if not x.is_frame and x.cells.dtype.kind in _NUMBERS:
        return x.cells[:, columns].astype(np.float64)
    numbers = np.empty((len(x), len(columns)))
    for position, column in enumerate(columns):
        try:
            numbers[:, position] = _column(x, column).astype(np.float64)
        except (TypeError, ValueError) as error:
            label = x.labels[column] if x.labels else int(column)
            raise ValueError(
                f"{name}: column {label!r} held numbers in training, but not now: {error}"
            ) from None
    return numbers


def _category(cell: Any) -> str | None:
    """Text, so that it can be saved. A missing value makes pandas read 1 as 1.0."""
    if isinstance(cell, float | np.floating):
        return None if math.isnan(cell) else str(int(cell) if cell.is_integer() else cell)
    return None if cell is None else str(cell)
