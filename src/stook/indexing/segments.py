"""Rows that belong to segments: `Segments`, `segment_reduce` and `segment_softmax`."""

# mypy: no-warn-return-any
from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal, Self, overload

import numpy as np

from stook.core import intake
from stook.core.annotations import ArrayLike, Kind
from stook.core.arguments import as_count, as_dtype, check_choice, holds
from stook.core.arrays.resident import Resident, bound_for
from stook.core.autograd import autocast
from stook.core.call import effect
from stook.core.dispatch import invoke
from stook.core.operation import Array, DType, NDArray, Shaped, Spelling
from stook.core.public import Symbolic, never_compiled, public
from stook.core.rules import each_of
from stook.elementwise.reductions import summed
from stook.formula.promotion import floating, rules_for
from stook.indexing.access import check_integers
from stook.indexing.api import check_castable, check_reducible, kernel_converts
from stook.indexing.grouping import BOUND, GROUP_IDS, GROUP_OFFSETS, by_ids
from stook.indexing.labels.api import numbered
from stook.indexing.labels.columns import as_columns
from stook.indexing.lowering import as_mode
from stook.indexing.operation import SCATTER, Scattering
from stook.indexing.softmax import SOFTMAX, Normalising
from stook.indexing.statistics import STATISTICS, Members, reduce_in_steps
from stook.primitives.reductions import OPERATORS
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


@overload
def segment_reduce(
    values: ArrayLike[Kind],
    ids: Array | Segments,
    num_segments: int | None = None,
    *,
    reduce: str,
    mode: str = "raise",
    return_arg: Literal[True],
    dtype: Any = None,
    skip_nan: bool = False,
    fill_value: Any = None,
) -> tuple[Kind, Kind]: ...
@overload
def segment_reduce(
    values: ArrayLike[Kind],
    ids: Array | Segments,
    num_segments: int | None = None,
    *,
    reduce: str = "sum",
    mode: str = "raise",
    return_arg: bool = False,
    dtype: Any = None,
    skip_nan: bool = False,
    fill_value: Any = None,
    ddof: int = 0,
) -> Kind: ...
def segment_reduce(
    values: Array,
    ids: Array | Segments,
    num_segments: int | None = None,
    *,
    reduce: str = "sum",
    mode: str = "raise",
    return_arg: bool = False,
    dtype: Any = None,
    skip_nan: bool = False,
    fill_value: Any = None,
    ddof: int = 0,
) -> Any:
    """Reduce the rows of `values` that share an id, to one row for each segment.

    >>> top, arg = stook.segment_reduce([2, 5, 3], [0, 0, 1], 3, reduce="max", return_arg=True)
    >>> top.tolist(), arg.tolist()
    ([5, 3, 0], [1, 2, -1])

    Args:
        values: An array with one row for each id.
        ids: The segment of each row, from 0 and in any order; or a `Segments`.
        num_segments: The number of segments; by default, one more than the largest id.
        reduce: "sum", "prod", "mean", "min", "max", "logsumexp", "var", "std", "first" or "last".
        mode: What an id that is negative or too large does: "raise", "clip" or "drop".
        return_arg: Whether to also return the row that holds each min, max, first or last. Ties
            give the first row, and an empty segment gives -1.
        dtype: The result's dtype. By default it is that of `values`, except that integers are
            summed and multiplied in 64 bits, booleans are counted, and their mean or variance is a
            float.
        skip_nan: Whether to leave out each NaN.
        fill_value: What an empty segment gives; by default 0 (1 for prod, -inf for logsumexp).
        ddof: A variance divides by the count minus this, and is NaN unless that is positive.
    """
    has_steps = skip_nan or ddof or fill_value is not None
    if isinstance(values, Symbolic):
        if has_steps:
            raise TypeError(
                "fuse: segment_reduce with skip_nan, fill_value or ddof cannot be fused"
            )
        given = {"mode": mode, "return_arg": return_arg, "dtype": dtype}
        return values.stand_in("segment_reduce", values, ids, num_segments, reduce, **given)
    ids, segments, count = unpack("segment_reduce", ids, num_segments, values)
    if has_steps or reduce in STATISTICS:
        options = reduce, return_arg, dtype, skip_nan, fill_value, ddof
        return _reduce_in_steps(values, ids, segments, count, mode, *options)
    return _reduce(values, ids, segments, count, reduce, mode, return_arg, dtype)


def segment_softmax(
    values: ArrayLike[Kind], ids: Array | Segments, num_segments: int | None = None
) -> Kind:
    """The softmax over the rows that share an id, for each column on its own.

    >>> stook.segment_softmax([1.0, 7.0, 1.0], [0, 1, 0]).tolist()
    [0.5, 1.0, 0.5]

    Args:
        values: Floating-point scores, with one row for each id.
        ids: The segment of each row, from 0 and in any order; or a `Segments`.
        num_segments: The number of segments; by default, one more than the largest id.
    """
    if isinstance(values, Symbolic):
        return values.stand_in("segment_softmax", values, ids, num_segments)
    return _softmax(values, *unpack("segment_softmax", ids, num_segments, values))


def unpack(name: str, ids: Any, num_segments: Any, values: Array) -> tuple[Array, Any, int | None]:
    """Plain values, which `torch.compile` can pass on: ids or a packed array, and two sizes."""
    if not isinstance(ids, Segments):
        return ids, num_segments, None
    if num_segments is not None and num_segments != ids._segments:
        raise ValueError(f"{name}: num_segments is {num_segments}, but ids is {ids}")
    if ids._unsorted is not None and math.prod(getattr(values, "shape", ())[1:]) < _WIDE_ROWS:
        return ids._unsorted, ids._segments, None
    return ids._packed, ids._segments, ids._count


def members_of(
    name: str, values: Array, ids: Array, segments: Any, count: int | None, mode: str = "raise"
) -> tuple[Array, Members]:
    """For a function of several steps: the values as an array, and `unpack`'s ids beside them."""
    values = intake.as_array(name, values)
    ids = intake.like(name, values, intake.as_indices(name, ids))
    (own, *_), segments = index_operands(name, ids, segments, count)
    check_rows(name, *(Shaped(tuple(a.shape), intake.dtype_of(name, a)) for a in (values, own)))

    def reduce(x: Array, reduce: str, return_arg: bool = False, dtype: Any = None) -> Any:
        return _reduce(x, ids, segments, count, reduce, mode, return_arg, dtype, name)

    return values, Members(reduce, own, segments, mode)


@public
def _reduce_in_steps(
    values: Array,
    ids: Array,
    segments: Any,
    count: int | None,
    mode: str,
    reduce: str,
    return_arg: bool,
    dtype: Any,
    skip_nan: bool,
    fill_value: Any,
    ddof: Any,
) -> Any:
    name, convert = "segment_reduce", intake.way_back(values)
    _check_reduction(name, reduce, return_arg)
    values, members = members_of(name, values, ids, segments, count, mode)
    own, ddof = intake.dtype_of(name, values), as_count(name, "ddof", ddof)
    if dtype is not None:
        check_castable(name, own, dtype := as_dtype(name, dtype), "values", "a result")
    if reduce in ("var", "std"):
        check_reducible(name, reduce, own)
        if dtype is not None and dtype.kind in "biu":
            raise TypeError(f"{name}: {reduce} needs a floating-point dtype, not {dtype}")
    elif ddof:
        raise ValueError(f"{name}: ddof needs reduce='var' or 'std', not {reduce!r}")
    results = reduce_in_steps(
        members, values, reduce, return_arg, dtype, skip_nan, fill_value, ddof
    )
    result = results if return_arg else results[0]
    return each_of(result, convert) if convert else result


def _check_reduction(name: str, reduce: str, return_arg: bool) -> None:
    if return_arg and reduce not in ("min", "max", "first", "last"):
        raise ValueError(
            f"{name}: return_arg needs reduce='min' or 'max', or 'first' or 'last', not {reduce!r}"
        )
    check_choice(name, "reduce", reduce, (*OPERATORS, "mean", "logsumexp", *STATISTICS))


@public
def _reduce(
    values: Array,
    ids: Array,
    segments: Any,
    count: int | None,
    reduce: str,
    mode: str,
    return_arg: bool,
    dtype: Any = None,
    name: str = "segment_reduce",
) -> Any:
    _check_reduction(name, reduce, return_arg)
    if reduce == "logsumexp":
        (values,) = autocast.cast(name, "float32", (values,))
    own = intake.dtype_of(name, values)
    if dtype is None:
        dtype = _widened(reduce, own, rules_for(values)) if own.kind in "biu" else own
    elif (dtype := as_dtype(name, dtype)) != own:
        check_castable(name, own, dtype, "values", "a result")
        if reduce not in ("sum", "prod", "mean") or not kernel_converts(own, dtype, reduce):
            values = intake.astype(intake.as_array(name, values), dtype)
    empty = _empty_segment(reduce, dtype)
    indices, segments = index_operands(name, ids, segments, count)
    try:
        result = invoke(_reducing(name), (segments, reduce, mode), (empty, values, *indices))
    except MemoryError as error:
        raise MemoryError(f"{error}{intake.RENUMBER}") from None
    if not return_arg:
        return result
    extremes, values = (intake.detached(array) for array in (result, values))
    return result, invoke(_reducing(name), (segments, "arg", mode), (extremes, values, indices[0]))


@public
def _softmax(values: Array, ids: Array, segments: Any, count: int | None) -> Array:
    indices, segments = index_operands("segment_softmax", ids, segments, count)
    return invoke(_SOFTMAX, (segments,), (values, *indices))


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


def _widened(reduce: str, dtype: DType, rules: str) -> DType:
    if reduce == "mean":
        return floating(dtype, rules)
    may_overflow = reduce == "sum" or (reduce == "prod" and dtype.kind != "b")
    return summed(dtype, rules) if may_overflow else dtype


@functools.cache
def _empty_segment(reduce: str, dtype: DType) -> NDArray:
    check_reducible("segment_reduce", reduce, dtype)
    empty = OPERATORS[reduce].empty if reduce in OPERATORS else 0
    return np.array(-math.inf if reduce == "logsumexp" else empty, dtype)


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


def _lower_reduce(
    name: str, operands: Sequence[Shaped], segments: int, reduce: str, mode: str
) -> Scattering:
    _, values, ids, *packed = operands
    check_rows(name, values, ids)
    access = by_ids(segments, values.shape, as_mode(name, mode, ("raise", "clip", "drop")))
    # Where an empty segment's value is the identity, there is no need to count updates.
    has_identity = reduce == "sum" or (reduce == "prod" and values.dtype.kind != "c")
    return Scattering(access, reduce, has_identity, bool(packed))


def _lower_softmax(name: str, operands: Sequence[Shaped], segments: int) -> Normalising:
    values, ids, *packed = operands
    check_rows(name, values, ids)
    check_reducible(name, "softmax", values.dtype)
    return Normalising(segments, bool(packed))


def _lower_ids(name: str, operands: Sequence[Shaped], segments: int) -> int:
    _check_vector(name, "ids", operands[0])
    return segments


@functools.cache
def _reducing(name: str) -> Spelling:
    return Spelling(name, SCATTER, _lower_reduce)


_SOFTMAX = Spelling("segment_softmax", SOFTMAX, _lower_softmax, widens=True)
_BOUND = Spelling("segment ids", BOUND)
_GROUP_IDS = Spelling("Segments", GROUP_IDS, _lower_ids)
_GROUP_OFFSETS = Spelling("Segments.from_offsets", GROUP_OFFSETS)
