"""Everything that touches pandas. Whoever has a frame has loaded it, so this never does."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

import stook
from stook.core.operation import NDArray

Frame = Any


def _pandas() -> Any:
    return sys.modules.get("pandas")


def is_frame(value: Any) -> bool:
    return _pandas() is not None and isinstance(value, _pandas().DataFrame)


def is_pandas(value: Any) -> bool:
    return _pandas() is not None and isinstance(value, _pandas().DataFrame | _pandas().Series)


def as_frame(value: Any) -> Frame:
    """A Series is one row."""
    return value if is_frame(value) else value.to_frame().T.infer_objects()


def named(cells: NDArray, labels: Any) -> Frame:
    return _pandas().DataFrame(cells, columns=labels).infer_objects()


def with_common_dtypes(x: Frame, background: Frame, leads: bool) -> tuple[Frame, Frame]:
    """Each column in the dtype of x (if it `leads`) or of the background, where both fit that."""
    if list(x.dtypes) == list(background.dtypes) and not any(
        hasattr(dtype, "categories") for dtype in x.dtypes
    ):
        return x, background
    columns = []
    for position in range(x.shape[1]):
        pair = [each.iloc[:, position].reset_index(drop=True) for each in (x, background)]
        columns.append(_joined(pair, _leading_dtype(pair[0].dtype, pair[1].dtype, leads)))
    joined = _from_columns(columns, x.columns)
    return joined.iloc[: len(x)], joined.iloc[len(x) :]


def _leading_dtype(own: Any, others: Any, leads: bool) -> Any:
    """A row or two, on their own, often lose their dtype or know only their own categories."""
    if hasattr(own, "categories") and hasattr(others, "categories"):
        leads = leads and not own.categories.isin(others.categories).all()
    return own if leads and own != np.dtype(object) else others


def _joined(pair: Sequence[Any], dtype: Any) -> Any:
    pandas = _pandas()
    if hasattr(dtype, "categories"):
        # New categories go last, so that the codes a model has learnt stay as they are.
        found = pandas.concat([each.astype(object) for each in pair], ignore_index=True)
        new = found[found.notna() & ~found.isin(dtype.categories)].unique()
        known = dtype.categories.append(pandas.Index(list(new))) if len(new) else dtype.categories
        return found.astype(pandas.CategoricalDtype(known, dtype.ordered))
    return pandas.concat([_cast_if_it_fits(each, dtype) for each in pair], ignore_index=True)


def _cast_if_it_fits(column: Any, dtype: Any) -> Any:
    try:
        cast = column.astype(dtype)
    except (TypeError, ValueError, OverflowError):
        return column
    if dtype.kind == "f" and column.dtype.kind in "biuf":  # rounding is allowed
        return cast
    known = column.notna()
    fits = cast.notna().equals(known) and cast[known].tolist() == column[known].tolist()
    return cast if fits else column


def mixed(x: Frame, rows: NDArray, masks: NDArray, background: Frame) -> Frame:
    """Row (c, b) has x[rows[c]] where masks[c] is set, and background[b] elsewhere."""
    pandas = _pandas()
    joined = pandas.concat([x, background.set_axis(x.columns, axis=1)], ignore_index=True)
    others = np.arange(len(x), len(joined))
    sources = stook.where(np.ascontiguousarray(masks.T)[:, :, None], rows[:, None], others)
    columns = []
    for (_, column), source in zip(joined.items(), sources.reshape(x.shape[1], -1), strict=True):
        if isinstance(column.dtype, np.dtype) and not column.dtype.hasobject:
            values = stook.take(column.to_numpy(), source)
        else:
            values = column.array.take(source)
        columns.append(pandas.Series(values, dtype=column.dtype, copy=False))
    return _from_columns(columns, x.columns)


def _from_columns(columns: Sequence[Any], labels: Any) -> Frame:
    frame = _pandas().DataFrame(dict(enumerate(columns)), copy=False)  # labels may repeat
    frame.columns = labels
    return frame


def column_of(frame: Frame, position: int) -> NDArray:
    """Numbers and times as float64 with NaN for what is missing; others as objects with None."""
    column = frame.iloc[:, position]
    if column.dtype.kind in "mM":
        origin = _pandas().Timedelta(0)
        if column.dtype.kind == "M":
            origin = _pandas().Timestamp(0, tz=column.dt.tz)
        column = (column - origin).dt.total_seconds()
    if column.dtype.kind in "biuf":
        return np.asarray(column.astype(np.float64))
    values = np.array(column, object)
    values[np.asarray(column.isna())] = None
    return values


def is_categorical(frame: Frame, position: int) -> bool:
    return hasattr(frame.dtypes.iloc[position], "categories")


def missing(cells: NDArray) -> NDArray:
    """Where a column of objects has None, NaN, or one of pandas's own markers."""
    if _pandas() is not None:
        return np.asarray(_pandas().isna(cells))
    return np.array([cell is None or cell != cell for cell in cells], bool)
