"""Which columns are shown and hidden together, and what each such player is called."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from stook.core.arguments import as_shape
from stook.core.operation import NDArray, Shape
from stook.shapley.data import pandas_frames
from stook.shapley.data.rows import Rows, on_host
from stook.shapley.options import as_positive

_MAX_CHANNELS = 4  # grey, RGB or RGBA
_NAMED_MEMBERS = 3  # of a longer group, only the first are in its name


class NumberedNames(Sequence[str]):
    """x0, x1 and so on, made on demand: a sparse matrix may have a billion columns."""

    def __init__(self, count: int) -> None:
        self._numbers = range(count)

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, key: Any) -> Any:
        found = self._numbers[key]
        return [f"x{number}" for number in found] if isinstance(key, slice) else f"x{found}"


class Players(NamedTuple):
    owners: NDArray  # the player of each column, in a row's shape or that of its picture
    names: Sequence[str]

    @property
    def number(self) -> int:
        return len(self.names)


def superpixels(shape: Sequence[int], size: int | Sequence[int]) -> NDArray:
    """Labels that cut a picture into squares of `size` pixels, to pass as `groups`.

    >>> stook.shapley.superpixels((3, 5), 2).tolist()
    [[0, 0, 1, 1, 2], [0, 0, 1, 1, 2], [3, 3, 4, 4, 5]]

    Args:
        shape: The picture's (height, width), with or without channels before or after. A square
            holds all of its pixels' channels.
        size: The side of a square, or its (height, width).
    """
    name = "superpixels"
    shape = as_shape(name, shape)
    if len(shape) not in (2, 3) or 0 in shape:
        raise ValueError(f"{name}: shape is {shape}, but must be (height, width), or with channels")
    sizes = tuple(size) if isinstance(size, Iterable) else (size, size)
    if len(sizes) != 2:
        raise ValueError(f"{name}: size is {size}, but must be a number or (height, width)")
    channels = channel_axis(shape)
    extents = [extent for axis, extent in enumerate(shape) if axis != channels]
    down, across = (
        np.arange(extent) // as_positive(name, "size", each)
        for extent, each in zip(extents, sizes, strict=True)
    )
    labels: NDArray = down[:, None] * (across[-1] + 1) + across
    return labels if channels is None else np.expand_dims(labels, channels)


def channel_axis(shape: Shape) -> int | None:
    if len(shape) != 3:
        return None
    return 2 if shape[2] <= _MAX_CHANNELS and shape[2] < shape[0] else 0


def as_players(name: str, groups: Any, rows: Rows, names: Any = None) -> Players:
    """`names` has one for each column, or else for each group. Ragged rows have no `owners`."""
    if isinstance(names, str) or not (names is None or isinstance(names, Iterable)):
        raise TypeError(f"{name}: feature_names must be a list of strings, not {names!r}")
    names = None if names is None else list(names)
    labels = names if names is not None and len(names) == rows.columns else None
    if not rows.is_ragged:
        players = _grouped(name, groups, rows, labels or rows.labels)
    elif groups is None:
        players = Players(np.zeros(0, np.int64), NumberedNames(rows.columns))
    else:
        raise ValueError(f"{name}: sparse rows and texts take no groups")
    are_for_groups = labels is None or groups is None or isinstance(groups, Players)
    if names is None or not are_for_groups:
        return players
    if len(names) != players.number:
        raise ValueError(
            f"{name}: feature_names has {len(names)} names, but there are {players.number} players"
        )
    return players._replace(names=list(map(str, names)))


def _grouped(name: str, groups: Any, rows: Rows, labels: list[Any] | None) -> Players:
    columns = list(map(str, labels or NumberedNames(rows.columns)[:]))
    if groups is None:
        return Players(np.arange(rows.columns).reshape(rows.shape), columns)
    if isinstance(groups, Players) and groups.owners.size == rows.columns:  # a loaded surrogate's
        return groups
    if pandas_frames.is_pandas(groups) and labels is not None and set(groups.index) == set(labels):
        groups = groups.loc[list(labels)]
    if hasattr(groups, "dtype") or (
        isinstance(groups, Sequence) and all(isinstance(g, int | np.integer) for g in groups)
    ):
        return _from_labels(name, on_host(groups), rows)
    if isinstance(groups, str) or not isinstance(groups, Iterable):
        raise TypeError(
            f"{name}: groups must be lists of columns, a dict of them or an array of integer "
            f"labels, not {groups!r}"
        )
    is_named = isinstance(groups, Mapping)
    positions = {label: position for position, label in enumerate(labels or ())}
    owners, names = np.full(rows.columns, -1), list[str]()
    for key, group in groups.items() if isinstance(groups, Mapping) else enumerate(groups):
        is_one = isinstance(group, str) or not isinstance(group, Iterable)
        members = [_position(name, c, positions, rows) for c in ([group] if is_one else group)]
        if not members:
            raise ValueError(f"{name}: groups must partition the columns, but {key!r} is empty")
        for member in members:
            if owners[member] >= 0:
                raise ValueError(
                    f"{name}: groups must partition the columns, but {columns[member]!r} "
                    "is listed twice"
                )
            owners[member] = len(names)
        shown = [columns[member] for member in members[:_NAMED_MEMBERS]]
        shown += ["..."] * (len(members) > _NAMED_MEMBERS)
        names.append(str(key) if is_named else " + ".join(shown))
    if left := [columns[position] for position in np.flatnonzero(owners < 0)[:10]]:
        raise ValueError(f"{name}: groups must partition the columns, but none has {left}")
    return Players(owners.reshape(rows.shape), names)


def _position(name: str, column: Any, positions: Mapping[Any, int], rows: Rows) -> int:
    """A frame's label comes before a position, as in pandas."""
    try:
        position = positions[column] if column in positions else operator.index(column)
    except TypeError:
        position = rows.columns
    if not -rows.columns <= position < rows.columns:
        known = f"{list(positions)} or " if positions else ""
        raise ValueError(
            f"{name}: groups has the column {column!r}, but the columns are "
            f"{known}0 to {rows.columns - 1}"
        )
    return position % rows.columns


def _from_labels(name: str, labels: NDArray, rows: Rows) -> Players:
    if labels.size == 0 or labels.dtype.kind not in "iu" or labels.min() < 0:
        raise ValueError(f"{name}: the labels in groups must be integers from 0, not {labels!r}")
    is_flat_picture = len(rows.shape) == 1 and labels.size == rows.columns
    try:
        spread = labels if is_flat_picture else np.broadcast_to(labels, rows.shape)
    except ValueError:
        raise ValueError(
            f"{name}: the labels in groups have shape {labels.shape}, which does not broadcast "
            f"to a row's {rows.shape}"
        ) from None
    found, owners = np.unique(spread, return_inverse=True)
    return Players(owners.reshape(spread.shape), [f"group {label}" for label in found])
