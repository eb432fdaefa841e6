"""Keys of any kind as columns of integers: text, times, nulls, and data frames' columns."""

from __future__ import annotations

from sys import modules
from typing import Any

import numpy as np

from stook.core import intake
from stook.core.operation import Array

NAME = "Segments.from_keys"
MAX_ARRAYS = 32
_LIBRARIES = ("pandas", "polars", "pyarrow")


def as_columns(keys: Any, sort: bool) -> list[Array]:
    """Arrays of integers of one kind, with a row or an entry for each key."""
    parts = keys if isinstance(keys, tuple) else (keys,)
    given = [column for part in parts for column in _unframed(part)]
    if not 1 <= len(given) <= MAX_ARRAYS:
        raise ValueError(f"{NAME}: keys has {len(given)} arrays, but must have 1 to {MAX_ARRAYS}")
    arrays = [_as_integers(each, sort) for each in given]
    shapes = [tuple(array.shape) for array in arrays]
    if not all(len(shape) in (1, 2) and shape[0] == shapes[0][0] for shape in shapes):
        raise ValueError(
            f"{NAME}: keys must be (rows,) or (rows, k), or a tuple of such arrays with as many "
            f"rows, not {', '.join(map(str, shapes))}"
        )
    model = next(filter(intake.is_on_device, arrays), arrays[0])
    return [intake.like(NAME, model, array) for array in arrays]


def _unframed(keys: Any) -> list[Any]:
    """A data frame's columns, each with its own dtype and nulls; anything else as it is."""
    pandas, polars, arrow = map(modules.get, _LIBRARIES)
    if pandas and isinstance(keys, pandas.DataFrame):
        return [column for _, column in keys.items()]
    if polars and isinstance(keys, polars.DataFrame):
        return list(keys)
    if arrow and isinstance(keys, arrow.Table | arrow.RecordBatch):
        return list(keys.columns)
    return [keys]


def _as_integers(column: Any, sort: bool) -> Array:
    array = intake.as_indices(NAME, _encoded(column, sort))
    dtype = intake.dtype_of(NAME, array)
    if array.ndim == 2 and not array.shape[1]:
        raise ValueError(f"{NAME}: keys of shape {tuple(array.shape)} have no columns")
    if dtype.kind in "mM":  # NaT is the least integer, and wraps round to the greatest
        return np.asarray(array).view(f"{dtype.byteorder}i8") - 1
    if dtype.kind in "OT" and array.ndim == 1:
        return _encoded_objects(array.tolist(), sort)
    if dtype.kind in "STU":
        return np.unique(array, return_inverse=True)[1]
    if dtype.kind not in "biu":
        advice = "round them to integers" if dtype.kind == "f" else "pass a tuple of columns"
        raise TypeError(
            f"{NAME}: keys must be integers, booleans, times or text, not {dtype}; {advice}"
        )
    return array


def _encoded(column: Any, sort: bool) -> Any:
    """A data frame's column that is not plain integers, as its library's codes. Nulls come last."""
    pandas, polars, arrow = map(modules.get, _LIBRARIES)
    if pandas and isinstance(
        column, pandas.Series | pandas.Index | pandas.api.extensions.ExtensionArray
    ):
        is_plain = isinstance(column.dtype, np.dtype) and column.dtype.kind in "biumM"
        return column if is_plain else pandas.factorize(column, sort=sort, use_na_sentinel=False)[0]
    if polars and isinstance(column, polars.Series):
        if not sort:  # any codes will do, and these need no ranking
            if column.dtype == polars.String:
                column = column.cast(polars.Categorical(polars.Categories.random()))
            column = column.to_physical()
        fits = column.dtype.is_integer() and column.dtype not in (polars.Int128, polars.UInt128)
        if fits and not column.has_nulls():
            return column.to_numpy()
        return column.rank("dense").fill_null(len(column) + 1).to_numpy()
    if arrow and isinstance(column, arrow.Array | arrow.ChunkedArray):
        if arrow.types.is_integer(column.type) and not column.null_count:
            return column
        from pyarrow import compute

        if arrow.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        if arrow.types.is_string_view(column.type):  # which Arrow can neither sort nor look up
            column = column.cast(arrow.large_string())
        distinct = column.unique()
        return compute.index_in(column, distinct.sort() if sort else distinct)
    return column


def _encoded_objects(keys: list[Any], sort: bool) -> Array:
    """None and NaN are one null, which comes last. `np.unique` would have to compare them."""
    keys = [None if isinstance(key, float) and key != key else key for key in keys]
    try:
        distinct = set(keys) - {None}
        codes = {key: code for code, key in enumerate(sorted(distinct) if sort else distinct)}
    except TypeError as error:
        raise TypeError(f"{NAME}: these keys cannot be grouped: {error}") from None
    return np.array([codes.get(key, len(codes)) for key in keys], np.int64)
