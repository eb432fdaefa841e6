"""Turns a caller's rows into the float32 features that a network takes."""

from __future__ import annotations

import collections
import decimal
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from stook.core.arguments import as_shape
from stook.core.operation import NDArray, Shape
from stook.shapley.data.intake import as_rows, with_columns
from stook.shapley.data.rows import Rows
from stook.shapley.fastshap.files import require

# A column's commonest values are categories, and so is any other with enough rows to learn it from.
_COMMONEST, _LEARNABLE_ROWS, MAX_CATEGORIES = 64, 8, 1024
MAX_DEVIATIONS = 30  # how far an outlier or an infinity may pull
# A deviation of so many times the range of most values would make those look alike.
_OUTLYING = 1000
_SAMPLED_ROWS = 1024  # to find that range
_NUMBERS = "biufV"  # bfloat16 is of kind V
_NUMBER_CELLS = (int, float, decimal.Decimal, np.number, np.bool_)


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
        is_plain = x.labels is None and x.cells.dtype.kind in _NUMBERS
        if is_plain and keeps_arrays:
            _check_float32(name, x.cells)
            none = np.zeros(0, np.int64)
            return cls(
                x.shape, None, True, np.arange(x.columns), np.zeros(0), np.zeros(0), none, {}
            )
        categories, dtypes = {}, x.dtypes
        for column in () if is_plain else range(x.columns):
            cells = x.column(column)
            if (x.labels and x.is_categorical(dtypes[column])) or _has_text(cells):
                categories[column] = _categories(name, _label(x, column), cells)
        numeric = np.array([c for c in range(x.columns) if c not in categories], np.int64)
        numbers = _numbers(name, x, numeric)
        means, scales = moments(numbers, np.isfinite(numbers))
        for column, (low, high) in enumerate(_usual_ranges(numbers)):
            if scales[column] / _OUTLYING > high - low > 1e-12 * abs(high):
                own = numbers[:, column]
                means[column], scales[column] = moments(own, (low <= own) & (own <= high))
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
        return with_columns(name, what, rows, "the training rows", self.shape, self.labels)

    def encode(self, name: str, x: Rows) -> NDArray:
        if self.is_raw and x.cells.dtype.kind in _NUMBERS:
            return x.cells.astype(np.float32)
        numbers = _numbers(name, x, self.numeric)
        if self.is_raw:
            return numbers.astype(np.float32)
        with np.errstate(over="ignore"):
            scaled = np.clip((numbers - self.means) / self.scales, -MAX_DEVIATIONS, MAX_DEVIATIONS)
        parts = [np.nan_to_num(scaled, copy=False), np.isnan(numbers[:, self.flagged])]
        for column, known in self.categories.items():
            codes = {category: code for code, category in enumerate(known)}
            found = [
                codes[text] if (text := _category(cell)) in codes else codes.get(_typed(cell), -1)
                for cell in x.column(column)
            ]
            parts.append(np.array(found, int)[:, None] == np.arange(len(known)))
        return np.concatenate(parts, axis=1, dtype=np.float32)


def moments(numbers: NDArray, where: Any = True) -> tuple[NDArray, NDArray]:
    """Each column's mean and standard deviation, which is 1 for a constant but for rounding."""
    # Dividing by a power of two rounds nothing, and keeps the squares in range.
    unit = np.ldexp(0.5, np.frexp(np.abs(numbers).max(axis=0, where=where, initial=0))[1])
    count = np.maximum(np.broadcast_to(where, numbers.shape).sum(axis=0), 1)
    with np.errstate(over="ignore"):  # of what `where` leaves out
        means = (numbers / unit).sum(axis=0, where=where) / count
        scales = np.sqrt(((numbers / unit - means) ** 2).sum(axis=0, where=where) / count)
    floor = scales <= 1e-12 * np.abs(means)
    return means * unit, np.maximum(scales * unit, floor)


def _usual_ranges(numbers: NDArray) -> Iterator[tuple[float, float]]:
    """For each column, that of all but a hundredth of its values at each end."""
    for column in numbers[:: 1 + len(numbers) // _SAMPLED_ROWS].T:
        known = np.sort(column[np.isfinite(column)])
        ends = math.ceil(len(known) / 100)
        yield (float(known[ends]), float(known[-1 - ends])) if len(known) > ends else (0, 0)


def _check_float32(name: str, cells: NDArray) -> None:
    if not np.can_cast(cells.dtype, np.float32) and (known := np.isfinite(cells)).any():
        with np.errstate(over="ignore", invalid="ignore"):
            lost = np.abs(cells.astype(np.float32) - cells).max(where=known, initial=0)
        if lost > 0.01 * moments(cells, known)[1].max():
            raise ValueError(f"{name}: x_train does not fit in the network's float32; rescale it")


def _label(x: Rows, column: int) -> Any:
    return x.labels[column] if x.labels else int(column)


def _has_text(cells: NDArray) -> bool:
    return cells.dtype.kind not in "fmM" and not all(
        cell is None or isinstance(cell, _NUMBER_CELLS) for cell in cells
    )


def _numbers(name: str, x: Rows, columns: NDArray) -> NDArray:
    if x.labels is None and x.cells.dtype.kind in _NUMBERS:
        return x.cells[:, columns].astype(np.float64)
    numbers = np.empty((len(x), len(columns)))
    for position, column in enumerate(columns):
        try:
            cells = x.column(column)
            if cells.dtype.kind in "mM":
                times = cells.astype(f"{cells.dtype.kind}8[us]")
                cells = np.where(np.isnat(times), np.nan, times.astype(np.int64) / 1e6)
            numbers[:, position] = cells.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{name}: column {_label(x, column)!r} held numbers in training, but not now: "
                f"{error}"
            ) from None
    return numbers


def _categories(name: str, label: Any, cells: NDArray) -> list[str | None]:
    """The commonest first. Values that read alike, as 1 and "1" do, are told apart by type."""
    counts = collections.Counter(zip(map(_category, cells), map(_typed, cells), strict=True))
    alike = collections.Counter(text for text, _ in counts)
    learnable = sum(count >= _LEARNABLE_ROWS for count in counts.values())
    if learnable > MAX_CATEGORIES:
        raise ValueError(
            f"{name}: column {label!r} has {learnable} common values, but may have "
            f"{MAX_CATEGORIES}; give the model a coarser one, or numbers"
        )
    common = counts.most_common(max(_COMMONEST, learnable))
    return [text if alike[text] == 1 else typed for (text, typed), _ in common]


def _typed(cell: Any) -> str:
    kind = "number" if isinstance(cell, _NUMBER_CELLS) else "text" if isinstance(cell, str) else ""
    return f"{kind}\0{_category(cell)}"


def _category(cell: Any) -> str | None:
    """Text, so that it can be saved. A missing value makes pandas read 1 as 1.0."""
    if isinstance(cell, float | np.floating):
        return None if math.isnan(cell) else str(int(cell) if cell.is_integer() else cell)
    return None if cell is None else str(cell)
