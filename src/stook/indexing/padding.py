"""Between a padded batch and its kept rows, end to end."""

# mypy: no-warn-return-any
from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple

import numpy as np

from stook.core import intake
from stook.core.annotations import ArrayLike, Kind
from stook.core.arguments import as_count, as_ints, as_scalar, holds
from stook.core.dispatch import invoke
from stook.core.operation import Array, Shaped, Spelling
from stook.core.public import public
from stook.indexing.access import ABSENT, Access, absent_index, check_integers
from stook.indexing.masks import operation as masks
from stook.indexing.masks.operation import Cut
from stook.indexing.operation import GATHER, SCATTER, Scattering


class Unpadded(NamedTuple, Generic[Kind]):
    """What `unpad` returns, and variable-length attention takes.

    Attributes:
        values: The kept rows, end to end.
        indices: Their int64 positions in the flattened (batch, length).
        offsets: Where each sequence starts among them, then their number, in int32.
        max_length: The number of rows in the longest sequence.
    """

    values: Kind
    indices: Kind
    offsets: Kind
    max_length: int


@public
def unpad(x: ArrayLike[Kind], mask: Array, size: int | None = None) -> Unpadded[Kind]:
    """Drop a batch's padding: keep the rows where `mask` is nonzero, end to end.

    >>> x = np.array([[1, 2, 0], [3, 0, 0]])
    >>> values, indices, offsets, max_length = stook.unpad(x, mask=x)
    >>> values.tolist(), indices.tolist(), offsets.tolist(), max_length
    ([1, 2, 3], [0, 1, 3], [0, 2, 3], 2)

    It returns what variable-length attention takes: the `values`, their int64 `indices` into the
    flattened (batch, length), the int32 `offsets` of the sequences, and the longest length.

    Args:
        x: The padded batch, of shape (batch, length, ...).
        mask: Booleans or numbers of shape (batch, length).
        size: A fixed number of rows, for static shapes. Spare rows are zero, with the index 2**63 -
            1, which `pad` skips. Too few is a `ValueError`.
    """
    name, convert = "unpad", intake.way_back(x)
    x, mask = intake.as_array(name, x), intake.as_array(name, mask)
    if len(x.shape) < 2 or tuple(mask.shape) != tuple(x.shape[:2]):
        raise ValueError(
            f"{name}: mask has shape {tuple(mask.shape)}, but must be (batch, length) "
            f"for x of shape (batch, length, ...) = {tuple(x.shape)}"
        )
    if not masks.is_mask_dtype(dtype := intake.dtype_of(name, mask)):
        raise TypeError(f"{name}: mask must hold booleans or real numbers, not {dtype}")
    mask, batch = intake.like(name, x, mask), mask.shape[0]
    tally = invoke(masks.UNPAD_TALLY, (Cut(True, is_static=size is not None),), (mask,))
    rows = intake.read_count(tally, batch) if size is None else as_count(name, "size", size)
    indices = invoke(masks.UNPAD_POSITIONS, (Cut(True, rows),), (mask, tally))
    fill = () if size is None else (np.zeros((), intake.dtype_of(name, x)),)
    values, offsets = invoke(_ROWS, (), (x, indices, *fill)), tally[:-1]
    if convert is not None:  # JAX may narrow the indices to int32
        largest = absent_index(8 * convert(indices[:0]).dtype.itemsize)
        if largest != ABSENT:
            from stook.elementwise.api import minimum

            indices = minimum(indices, largest)
        values, indices, offsets = map(convert, (values, indices, offsets))
    return Unpadded(values, indices, offsets, intake.read_count(tally, batch + 1, mask.shape[1]))


@public
def pad(values: ArrayLike[Kind], indices: Array, shape: Sequence[int], fill_value: Any = 0) -> Kind:
    """Undo `unpad`: put rows back into a padded batch.

    >>> stook.pad([1, 2, 3], [0, 1, 3], (2, 3), fill_value=-1).tolist()
    [[1, 2, -1], [3, -1, -1]]

    Args:
        values: The rows, end to end.
        indices: Each row's position in the flattened (batch, length).
        shape: The (batch, length) of the result.
        fill_value: The value of the padding.
    """
    name = "pad"
    sizes = as_ints(name, "shape", shape)
    if len(sizes) != 2 or not all(holds(size >= 0) for size in sizes):
        raise ValueError(f"{name}: shape is {sizes}, but must be (batch, length), both 0 or more")
    fill = as_scalar(name, "fill_value", fill_value, intake.dtype_of(name, values))
    return invoke(_PAD, (sizes,), (fill, values, indices))


def _lower_pad(name: str, operands: Sequence[Shaped], sizes: tuple[int, int]) -> Scattering:
    _, values, indices = operands
    check_integers(name, "indices", [indices])
    if not (
        len(indices.shape) == 1 and values.shape and holds(values.shape[0] == indices.shape[0])
    ):
        raise ValueError(
            f"{name}: indices has shape {indices.shape}, but must have one entry for each row "
            f"of values, of shape {values.shape}"
        )
    access = masks.first_axes((*sizes, *values.shape[1:]), 2, indices.shape[0], "absent")
    return Scattering(access, "set")


def _lower_rows(name: str, operands: Sequence[Shaped]) -> Access:
    x, indices, *fill = operands
    return masks.first_axes(x.shape, 2, indices.shape[0], "skip" if fill else "raise")


_ROWS = Spelling("unpad", GATHER, _lower_rows)
_PAD = Spelling("pad", SCATTER, _lower_pad)
