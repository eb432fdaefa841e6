"""The census income table that FastSHAP was published with, or a synthetic one like it."""

from __future__ import annotations

import csv
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stook.bench.datasets import NDArray

_ROWS = 32_561
_FIELDS = 15
_FEATURES = (0, 1, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13)  # not the sampling weight; education once
_NUMBERS = (0, 4, 10, 11, 12)


class Census(NamedTuple):
    """Twelve features, with text as codes. The split is 64, 16 and 20 in a hundred."""

    train: NDArray
    labels: NDArray  # of `train`
    validation: NDArray
    test: NDArray

    @classmethod
    def split(cls, x: NDArray, labels: NDArray) -> Census:
        order = np.random.default_rng(0).permutation(len(x))
        train, validation, test = np.split(order, [int(0.64 * len(x)) - 1, int(0.8 * len(x))])
        return cls(x[train], labels[train], x[validation], x[test])


def read(path: Path) -> Census:
    """UCI's adult.data: 15 fields a line, with commas and no header."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            lines = [[field.strip() for field in line] for line in csv.reader(file)]
    except (OSError, UnicodeError, csv.Error) as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    records = [(number, line) for number, line in enumerate(lines, 1) if any(line)]
    for number, line in records:
        if len(line) != _FIELDS or not all(line[field].isdecimal() for field in _NUMBERS):
            raise ValueError(f"{path}, line {number}: {line} is not a record of UCI's adult.data")
    table = np.array([line for _, line in records], str).reshape(-1, _FIELDS)
    labels = np.char.startswith(table[:, -1], ">")
    if len(table) < 100 or labels.all() or not labels.any():
        raise ValueError(f"{path} must have 100 records or more, with both kinds of income")
    columns = [
        table[:, field] if field in _NUMBERS else np.unique(table[:, field], return_inverse=True)[1]
        for field in _FEATURES
    ]
    return Census.split(np.stack([c.astype(np.float64) for c in columns], axis=1), labels)


def synthetic() -> Census:
    """The same kinds of column, and a label that depends on several of them at once."""
    rng, rows = np.random.default_rng(0), _ROWS

    def codes(count: int) -> NDArray:
        shares = rng.permutation(np.arange(1, count + 1) ** -1.5)
        return rng.choice(count, rows, p=shares / shares.sum())

    age, years = np.rint(17 + rng.gamma(3, 7, rows)), rng.binomial(16, 0.63, rows)
    work, job, race, country = codes(9), codes(15), codes(5), codes(42)
    is_married, sex = rng.random(rows) < np.minimum((age - 17) / 35, 0.6), codes(2)
    status, role = np.where(is_married, 2, codes(7)), np.where(is_married, 5 * sex, 1 + codes(4))
    gain, loss = (np.rint(rng.lognormal(m, 1, rows)) * (rng.random(rows) < 0.07) for m in (8.7, 7))
    hours = np.clip(np.rint(rng.normal(40, 12, rows)), 1, 99)
    logit = (
        (2.2 + 0.15 * (years - 10)) * is_married
        + 0.25 * (years - 10)
        - ((age - 50) / 20) ** 2
        + 0.03 * (hours - 40)
        + 4 * (gain > 7000)
        + 1.5 * (loss > 1800) * is_married
        + rng.normal(0, 0.6, 15)[job]
        + rng.normal(0, 0.3, 9)[work]
        - 2.3
    )
    columns = [age, work, years, status, job, role, race, sex, gain, loss, hours, country]
    return Census.split(np.stack(columns, axis=1), logit + rng.logistic(size=rows) > 0)
