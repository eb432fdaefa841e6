"""A caller's rows, kept as the kind of array or frame that their model was trained on."""

from __future__ import annotations

import datetime
import math
import numbers
import sys
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

import stook
from stook.core import intake
from stook.core.operation import Array, NDArray, Shape
from stook.runtime import locks
from stook.shapley import frames

_PLAIN_CELLS = (str, bytes, numbers.Number, np.generic, datetime.date, type(None))


class Rows:
    """`data` has the rows on its first axis. The elements of a row, flattened, are its columns."""

    def __init__(self, data: Any, way_back: Callable[[Array], Array] | None = None) -> None:
        self.data, self._way_back = data, way_back
        self.is_frame = frames.is_frame(data)
        self.shape: Shape = tuple(data.shape[1:])
        self.columns = math.prod(self.shape)
        self.labels: list[Any] | None = list(data.columns) if self.is_frame else None

    def __len__(self) -> int:
        return int(self.data.shape[0])

    def __getitem__(self, key: slice | NDArray) -> Rows:
        return Rows(self.data.iloc[key] if self.is_frame else self.data[key], self._way_back)

    @locks.cached_property
    def cells(self) -> NDArray:
        """(rows, columns) on the host."""
        host = self.data.to_numpy(object) if self.is_frame else on_host(self.data)
        return np.ascontiguousarray(host).reshape(len(self), self.columns)

    @property
    def row_bytes(self) -> int:
        return self.columns * (8 if self.is_frame else int(self.data.dtype.itemsize))

    def for_model(self, data: Any = None) -> Any:
        """`data` as the caller's own kind; by default a copy of these rows, free to change."""
        data = intake.copy(self.data) if data is None else data
        return data if self._way_back is None else self._way_back(data)

    def beside(self, array: NDArray) -> Array:
        """A host array as the same kind as `data`, on its device."""
        return array if self.is_frame else intake.like("shapley", self.data, array)

    def as_result(self, array: NDArray) -> Array:
        """Frames give NumPy. Not every device has float64."""
        if self.is_frame or (type(self.data) is np.ndarray and self._way_back is None):
            return array
        is_far = intake.is_on_device(self.data)
        return self.for_model(self.beside(array.astype(np.float32) if is_far else array))

    def fingerprints(self) -> list[int]:
        """A number for each row that depends on its content alone."""
        if self.cells.dtype.hasobject:
            return [zlib.crc32(ascii([*map(_text, row)]).encode()) for row in self.cells]
        return [zlib.crc32(row.tobytes()) for row in self.cells]

    def equal_to(self, row: Rows) -> NDArray:
        """(rows, columns): where these surely hold what the one `row` does. NaN equals NaN."""
        if self.cells.dtype.hasobject:
            text = np.frompyfunc(_text, 1, 1)
            theirs = text(row.cells)
            return np.asarray((text(self.cells) == theirs) & (theirs != ""))
        bits = np.dtype((np.void, self.cells.itemsize))
        return np.asarray(self.cells.view(bits) == row.cells.view(bits))


def as_rows(name: str, what: str, value: Any, rank: int | None = None) -> Rows:
    """`rank` is that of one row, if known. A single row may come without its first axis."""
    if frames.is_pandas(value):
        rows = Rows(frames.as_frame(value))
    else:
        if "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(value):
            raise TypeError(f"{name}: {what} is a sparse matrix; pass its .toarray()")
        array = intake.detached(intake.as_array(name, value))
        if intake.is_tensor(array) and not intake.tensor_support().has_memory(array):
            raise TypeError(f"{name}: {what} cannot be a tensor of torch.func's or a tracer's")
        if array.ndim == 0:
            raise TypeError(f"{name}: {what} must be an array or a frame of rows, not {value!r}")
        if isinstance(value, list | tuple) and array.dtype.kind == "U":
            array = np.array(value, object)  # or the numbers among the text would become text
        is_one = array.ndim == 1 or array.ndim == rank
        rows = Rows(array[None] if is_one else array, intake.way_back(value))
    if rows.columns == 0:
        raise ValueError(f"{name}: {what} has shape {tuple(rows.data.shape)}, so it has no columns")
    return rows


def with_background(name: str, x: Any, background: Any) -> tuple[Rows, Rows]:
    """Both as one kind with one dtype, which is x's unless that would truncate."""
    ours, theirs = as_rows(name, "x", x), as_rows(name, "background", background)
    if len(ours.shape) == len(theirs.shape) - 1:
        ours = as_rows(name, "x", x, len(theirs.shape))
    elif len(theirs.shape) == len(ours.shape) - 1:
        theirs = as_rows(name, "background", background, len(ours.shape))
    check_columns(name, "background", theirs, "x", ours.shape, ours.labels)
    if len(theirs) == 0:
        raise ValueError(f"{name}: background has no rows")
    if ours.is_frame or theirs.is_frame:
        labels = (ours if ours.is_frame else theirs).data.columns
        pair = [r.data if r.is_frame else frames.named(r.cells, labels) for r in (ours, theirs)]
        left, right = frames.with_common_dtypes(pair[0], pair[1], leads=frames.is_frame(x))
        return Rows(left), Rows(right)
    own, other = intake.dtype_of(name, ours.data), theirs.cells.dtype
    dtype = _common_dtype(name, own, theirs.cells) if own != other else own
    data = ours.data if dtype == own else intake.astype(ours.data, dtype)
    cells = theirs.cells.astype(dtype).reshape(len(theirs), *ours.shape)
    return Rows(data, ours._way_back), Rows(ours.beside(cells), ours._way_back)


def check_columns(
    name: str, what: str, rows: Rows, other: str, shape: Shape, labels: list[Any] | None
) -> None:
    if rows.labels is not None and labels is not None:
        given, wanted = list(map(str, rows.labels)), list(map(str, labels))
        if given != wanted:
            faults = [
                f"{verb} {found}"
                for verb, some, others in (("lacks", wanted, given), ("adds", given, wanted))
                if (found := sorted(set(some) - set(others)))
            ]
            fault = " and ".join(faults) or f"has them as {given}, not {wanted}"
            raise ValueError(f"{name}: {what} must have the columns of {other}, but {fault}")
    if rows.shape != shape:
        raise ValueError(
            f"{name}: a row of {what} has shape {rows.shape}, but a row of {other} has {shape}"
        )


def on_host(value: Any) -> NDArray:
    return np.asarray(stook.asarray(value.detach()) if intake.is_tensor(value) else value)


def _common_dtype(name: str, own: Any, background: NDArray) -> Any:
    other = background.dtype
    if other.kind in "biufV" and own.kind in "fV":  # bfloat16 is of kind V
        return own
    if other.kind in "biu" and own.kind in "biu" and (background.astype(own) == background).all():
        return own
    if (own.kind in "SU") != (other.kind in "SU") and "O" not in (own.kind, other.kind):
        raise TypeError(f"{name}: x has dtype {own}, but background has {other}")
    return np.result_type(own, other)


def _text(cell: Any) -> str:
    """Empty for an object whose repr may not tell it from another."""
    is_plain = isinstance(cell, _PLAIN_CELLS) or type(cell).__name__ == "NAType"
    return repr(cell) if is_plain else ""
