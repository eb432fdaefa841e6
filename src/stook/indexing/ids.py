"""`Segments`, and how the functions that take one, or plain ids, read that argument."""

# mypy: no-warn-return-any
from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from stook.core import intake
from stook.core.arguments import as_count, holds
from stook.core.arrays.resident import Resident, bound_for
from stook.core.call import effect
from stook.core.dispatch import invoke
from stook.core.operation import Array, NDArray, Shaped, Spelling
from stook.core.public import never_compiled, public
from stook.indexing.access import check_integers
from stook.indexing.grouping import BOUND, GROUP_IDS, GROUP_OFFSETS
from stook.indexing.labels.api import numbered
from stook.indexing.labels.columns import as_columns
from stook.runtime.gpu.registry import open_device

PICKLE_FORMAT = 1
_WIDE_ROWS = 32  # elements: narrower rows are reduced faster by their ids than in sorted order


class Segments(intake.Grouped):
    """Ids that are checked and sorted once, for many reductions. Pass it in place of `ids`.

    >>> segments = stook.Segments([1, 0, 1])
    >>> stook.segment_reduce([1, 2, 3], segments).tolist(), segments.offsets.tolist()
    ([2, 4], [0, 1, 3])

    Args:
        ids: The segment of each row, from 0 and in any order. They are copied.
        num_segments: The number of segments; by default, one more than the largest id.
    """

    __module__ = "stook"  # which pickles name
    # Ids that are known to be in range, and are sorted only if a call needs that.
    _unsorted: NDArray | None = None

    def __init__(self, ids: Array, num_segments: int | None = None) -> None:
        self._grouping, self._count, self._segments = _group_ids(ids, num_segments)

    @classmethod
    def from_offsets(cls, offsets: Array) -> Self:
        """Segments of consecutive rows, given by where each starts, as in a CSR matrix.

        >>> stook.Segments.from_offsets([0, 2, 3]).ids.tolist()
        [0, 0, 1]

        Args:
            offsets: Segment s is the rows from offsets[s] to offsets[s + 1]. Rows count from
                offsets[0], so those of a sliced Arrow list go with its `flatten()`.
        """
        return cls._of(*_group_offsets(offsets))

    @classmethod
    def _of(cls, packed: Array, count: int, segments: int) -> Self:
        new = cls.__new__(cls)
        new._grouping, new._count, new._segments = packed, count, segments
        return new

    def _unpacked(self) -> tuple[Array, int, int]:
        return self._packed, self._count, self._segments

    @classmethod
    @never_compiled
    def from_keys(cls, keys: Any, *, sort: bool = False) -> tuple[Self, Array]:
        """Group rows by their keys, as a group-by does. Returns the segments, and their first rows.

        >>> keys = np.array([70, -5, 70])
        >>> segments, first = stook.Segments.from_keys(keys)
        >>> keys[first].tolist(), stook.segment_reduce([1, 2, 3], segments).tolist()
        ([70, -5], [4, 2])

        Args:
            keys: One column, a (rows, k) array, a data frame, or a tuple of those, of integers,
                booleans, times or text. A column of pandas, polars or Arrow may also hold
                categories and nulls.
            sort: Whether to number segments in the keys' order, nulls last, or as they first
                appear.
        """
        ids, first = numbered(as_columns(keys, sort), sort)
        if convert := intake.way_back(keys[0] if isinstance(keys, tuple) else keys):
            ids, first = convert(ids), convert(first)
        segments = cls.__new__(cls)
        segments._hold(ids, first.shape[0], is_deferred=type(ids) is np.ndarray)
        return segments, first

    @property
    def num_segments(self) -> int:
        """The number of segments, empty ones included."""
        return self._segments

    @property
    def ids(self) -> Array:
        """A copy of each row's segment."""
        return intake.copy(
            self._packed[: self._count] if self._unsorted is None else self._unsorted
        )

    @property
    def order(self) -> Array:
        """A copy of the rows' numbers, stably sorted by id."""
        return intake.copy(self._packed[self._count : 2 * self._count])

    @property
    def offsets(self) -> Array:
        """A copy of where each segment starts among the sorted rows, then the number of rows."""
        return intake.copy(self._packed[2 * self._count : -1])

    @property
    def counts(self) -> Array:
        """The number of rows in each segment."""
        offsets = self._packed[2 * self._count : -1]
        return offsets[1:] - offsets[:-1]

    def to(self, device: Any) -> Self:
        """The same segments on another device. Tensors stay tensors where PyTorch has the device.

        >>> stook.Segments([1, 0, 1]).to("cpu")
        Segments(3 rows in 2 segments)

        Args:
            device: The name of a device, or a `torch.device`.
        """
        name, packed = "Segments.to", self._packed
        if intake.is_tensor(packed) and not str(device).startswith("opencl"):
            packed = packed.to(device)
        else:
            packed = intake.as_placed(name, intake.as_array(name, packed))
            if isinstance(packed, Resident):
                packed = packed.to(str(device))  # type: ignore[attr-defined]
            elif opened := open_device(name, str(device)):
                packed = bound_for(name, opened, packed)
        return self._of(packed, self._count, self._segments)

    def __repr__(self) -> str:
        return f"Segments({self._count} rows in {self._segments} segments)"

    def __getstate__(self) -> tuple[int, dict[str, Any]]:
        is_deferred = self._unsorted is not None
        return PICKLE_FORMAT, {"ids": self.ids, "segments": self._segments, "deferred": is_deferred}

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):  # the first release pickled its attributes
            self._hold(state["_packed"][: state["_count"]], state["_segments"], False)
        elif state[0] == PICKLE_FORMAT:
            self._hold(state[1]["ids"], state[1]["segments"], state[1]["deferred"])
        else:
            raise ValueError(f"Segments: this was pickled in format {state[0]}; upgrade stook")

    def _hold(self, ids: Array, segments: int, is_deferred: bool) -> None:
        self._count, self._segments = len(ids), segments
        self._unsorted = ids if is_deferred else None
        self._grouping = None if is_deferred else _group_ids(ids, segments)[0]

    @property
    def _packed(self) -> Array:
        """The ids, their order and the offsets in one array: see `Grouping`."""
        if self._grouping is not None:
            return self._grouping
        packed = _group_ids(self._unsorted, self._segments)[0]
        effect(lambda: setattr(self, "_grouping", packed))
        return packed


def unpack(name: str, ids: Any, num_segments: Any, values: Array) -> tuple[Array, Any, int | None]:
    """Plain values, which `torch.compile` can pass on: ids or a packed array, and two sizes."""
    if not isinstance(ids, Segments):
        return ids, num_segments, None
    if num_segments is not None and num_segments != ids._segments:
        raise ValueError(f"{name}: num_segments is {num_segments}, but ids is {ids}")
    if ids._unsorted is not None and math.prod(getattr(values, "shape", ())[1:]) < _WIDE_ROWS:
        return ids._unsorted, ids._segments, None
    return ids._packed, ids._segments, ids._count


@public
def _group_ids(ids: Array, segments: Any) -> tuple[Array, int, int]:
    ids = intake.as_indices("Segments", ids)
    _, segments = index_operands("Segments", ids, segments, None)
    try:
        return invoke(_GROUP_IDS, (segments,), (ids,)), ids.shape[0], segments
    except MemoryError as error:
        raise MemoryError(f"{error}{intake.RENUMBER}") from None


@public
def _group_offsets(offsets: Array) -> tuple[Array, int, int]:
    name = "Segments.from_offsets"
    offsets = intake.as_indices(name, offsets)
    count = bound(name, "offsets", offsets) - bound(name, "offsets", offsets[:1])
    if offsets.shape[0] == 0:
        raise ValueError(f"{name}: offsets is empty, but must at least hold 0")
    holds(count >= 0)  # for the compiler: no offset is larger than the largest
    return invoke(_GROUP_OFFSETS, (count,), (offsets,)), count, offsets.shape[0] - 1


def index_operands(
    name: str, ids: Array, segments: Any, count: int | None
) -> tuple[list[Array], int]:
    """The operation's index operands, and the number of segments."""
    if count is not None:
        return [intake.first_of(ids, count), ids], segments
    if segments is not None:
        return [ids], as_count(name, "num_segments", segments)
    ids = intake.as_indices(name, ids)
    return [ids], bound(name, "ids", ids)


def count_segments(ids: Array) -> int:
    """One more than the largest id."""
    return index_operands("segment_reduce", ids, None, None)[1]


def bound(name: str, what: str, array: Array) -> int:
    _check_vector(name, what, Shaped(tuple(array.shape), intake.dtype_of(name, array)))
    return intake.read_count(invoke(_BOUND, (None,), (array,)), 0)


def _check_vector(name: str, what: str, array: Shaped) -> None:
    check_integers(name, what, [array])
    if len(array.shape) != 1:
        raise ValueError(f"{name}: {what} must have one axis, but has shape {array.shape}")


def check_rows(name: str, values: Shaped, ids: Shaped) -> None:
    _check_vector(name, "ids", ids)
    if not (values.shape and holds(values.shape[0] == ids.shape[0])):
        raise ValueError(
            f"{name}: values of shape {values.shape} must have one row for each of "
            f"the {ids.shape[0]} ids"
        )


def _lower_ids(name: str, operands: Sequence[Shaped], segments: int) -> int:
    _check_vector(name, "ids", operands[0])
    return segments


_BOUND = Spelling("segment ids", BOUND)
_GROUP_IDS = Spelling("Segments", GROUP_IDS, _lower_ids)
_GROUP_OFFSETS = Spelling("Segments.from_offsets", GROUP_OFFSETS)
