"""The result of explaining rows."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from stook.core.operation import Array, NDArray
from stook.core.optional import needed_by
from stook.shapley import plots, words
from stook.shapley.data import pandas_frames, sparse
from stook.shapley.data.players import NumberedNames, channel_axis
from stook.shapley.data.rows import on_host

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORMAT = 2  # of pickles; those of format 1 hold the fields alone
_NOTEBOOK_ROWS = 50


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """The Shapley values of some rows, as `explain` returns them. Index it to choose rows.

    >>> e = stook.shapley.explain(lambda texts: [len(t) for t in texts], ["so good", "no"])
    >>> len(e), e[0].feature_names, e[0].values.tolist()
    (2, ['so', 'good'], [2.5, 4.5])

    `e[row].values.sum(axis=0) + e[row].base_values` is the prediction for that row.

    Attributes:
        values: (rows, players), or (rows, players, outputs). For texts, a list with an array for
            each; for sparse rows, a matrix, or a list of one for each output.
        base_values: The prediction with every player hidden: (rows,), or (rows, outputs).
        std_errors: The standard errors of `values`: 0 if exact, and NaN if the budget cannot tell.
        feature_names: A name for each player; for texts, a list of words for each text.
        evaluations: The coalitions evaluated for each row, besides the empty and the full one.
        interaction_values: (rows, players, players), and any outputs; None unless asked for.
    """

    __module__ = "stook.shapley"  # what pickles record

    values: Array
    base_values: Array
    std_errors: Array
    feature_names: Sequence[Any]
    evaluations: Any
    interaction_values: Array = None
    # What was explained: (rows, columns), dense or SciPy's CSR; or each text's `Text.parts`.
    _cells: Any = field(kw_only=True)
    _owners: Array = field(kw_only=True, default=None)
    _library: str = field(kw_only=True, default="pandas")  # of `to_frame`
    _index: Any = field(kw_only=True, default=None)
    _whole: Explanation | None = field(kw_only=True, default=None)  # e[i : i + 1], if this is e[i]

    def __repr__(self) -> str:
        if self._whole is not None:
            return repr(self._whole).replace("rows=1", "one row")
        sizes = {"rows": len(self), "players": len(self.feature_names)}
        if self._has_texts:
            sizes["players"] = sum(map(len, self.feature_names))
        sizes |= dict(zip(["outputs"], self.base_values.shape[1:], strict=False))
        return f"Explanation({', '.join(f'{name}={size}' for name, size in sizes.items())})"

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        if self._whole is not None:
            raise TypeError("Explanation: this is one row, so it has no rows to count or index")
        return len(self.evaluations)

    def __getitem__(self, key: Any) -> Explanation:
        """A slice, a list or a mask gives those rows. An integer gives one, without that axis."""
        numbers = np.arange(len(self))
        try:
            rows = numbers[key if isinstance(key, slice | tuple) else on_host(key)]
            is_valid = rows.ndim <= 1 and not isinstance(key, tuple)
        except IndexError:
            is_valid = isinstance(key, list) and not key
            rows = numbers[:0]
        if not is_valid:
            raise IndexError(f"Explanation: {key!r} does not choose among {len(self)} rows")
        return self._rows(rows) if rows.ndim else self._rows(rows[None])._only_row()

    @property
    def _has_texts(self) -> bool:
        return isinstance(self._cells, list)

    def _rows(self, rows: NDArray) -> Explanation:
        def taken(value: Any) -> Any:
            if isinstance(value, list):
                return [value[row] for row in rows]
            return None if value is None else value[rows]

        def of_matrices(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(of_matrices, value))
            return sparse.like(value, sparse.as_csr(value)[rows])

        of_values = of_matrices if sparse.is_sparse(self._cells) else taken
        by_row = ["base_values", "evaluations", "interaction_values", "_cells", "_index"]
        by_row += ["feature_names"] * self._has_texts
        changes = {name: taken(getattr(self, name)) for name in by_row}
        changes |= {name: of_values(getattr(self, name)) for name in ("values", "std_errors")}
        return dataclasses.replace(self, **changes)

    def _only_row(self) -> Explanation:
        values, errors, pairs = self.values, self.std_errors, self.interaction_values
        if sparse.is_sparse(self._cells):
            values, errors = (self._shaped(sparse.columns_of(each)) for each in (values, errors))
        return Explanation(
            values[0],
            self.base_values[0],
            errors[0],
            self.feature_names[0] if self._has_texts else self.feature_names,
            int(self.evaluations[0]),
            None if pairs is None else pairs[0],
            _cells=None,
            _whole=self,
        )

    def _shaped(self, array: NDArray) -> NDArray:
        return array if self.base_values.ndim == 2 else array[..., 0]

    def _subject(self) -> plots.Subject:
        """Dense, on the host, and with an axis of outputs.

        Texts come one at a time. Of sparse rows, only the first has its interactions.
        """
        bases, pairs = on_host(self.base_values), self.interaction_values
        bases = bases if bases.ndim == 2 else bases[:, None]
        if self._has_texts:
            shape = (1, len(names := self.feature_names[0]), bases.shape[1])
            values, errors = self.values[0].reshape(shape), self.std_errors[0].reshape(shape)
            cells, owners, own = np.array([names], object), np.arange(len(names)), None
            pairs = pairs and pairs[0].reshape(1, len(names), *shape[1:])
        elif sparse.is_sparse(self._cells):
            columns = np.unique(np.concatenate([m.indices for m in sparse.by_output(self.values)]))
            values, errors = (sparse.columns_of(a, columns) for a in (self.values, self.std_errors))
            names, owners = [self.feature_names[c] for c in columns], np.arange(len(columns))
            own = cells = sparse.columns_of(self._cells, columns)[..., 0]
            tables = [[m[columns] for m in sparse.by_output(own)] for own in (pairs or ())[:1]]
            pairs = sparse.columns_of(tables[0], columns)[None] if tables else None
        else:
            values, errors = (np.atleast_3d(on_host(a)) for a in (self.values, self.std_errors))
            names, cells, owners = self.feature_names, on_host(self._cells), on_host(self._owners)
            own = _player_cells(cells, owners.ravel())
            if pairs is not None:
                pairs = on_host(pairs).reshape(*values.shape[:2], *values.shape[1:])
        return plots.Subject(values, errors, bases, names, own, cells, owners, pairs)

    def _each_subject(self) -> Iterator[plots.Subject]:
        return (self._rows(np.array([row]))._subject() for row in range(len(self)))

    def _lines(self) -> tuple[NDArray, NDArray, NDArray]:
        """For each player of each ragged row: the row, its name, and its values (outputs,)."""
        if self._has_texts:
            rows = np.arange(len(self)).repeat([len(own) for own in self.feature_names])
            names = [name for own in self.feature_names for name in own]
            values = np.concatenate([self.base_values[:0], *self.values])
        else:
            rows, columns, values = sparse.entries_of(self.values)
            names = [self.feature_names[column] for column in columns.tolist()]
        return rows, np.array(names, object), values if values.ndim == 2 else values[:, None]

    def to_frame(self, output: int | None = None) -> Any:
        """The values as a frame of x's library, or else of pandas, with a column for each player.

        >>> e = stook.shapley.explain(lambda x: x.sum(axis=1), [[1, 2]], [0, 0])
        >>> e.to_frame().to_dict("list")
        {'x0': [1.0], 'x1': [2.0]}

        Texts and sparse rows give a line for each row's players: `row`, `feature` and `value`.

        Args:
            output: The model's output to give; by default all, in columns such as `a[0]` and
                `a[1]`.
        """
        if self._whole is not None:
            return self._whole.to_frame(output)
        outputs = [*self.base_values.shape, 1][1]
        output = plots.as_index("to_frame", "output", output, outputs)
        ends = {output or 0: ""}
        if output is None and outputs > 1:
            ends = {number: f"[{number}]" for number in range(outputs)}
        if self._owners is not None:
            values = np.atleast_3d(on_host(self.values))
            names = [f"{name}{end}" for name in self.feature_names for end in ends.values()]
            columns = list(values[..., list(ends)].reshape(len(self), len(names)).T)
        else:
            rows, features, values = self._lines()
            names = ["row", "feature", *(f"value{end}" for end in ends.values())]
            columns = [rows, features, *values.T[list(ends)]]
        library = needed_by("to_frame", self._library)
        if self._library == "pandas":  # where names may repeat
            return library.DataFrame(dict(enumerate(columns)), self._index).set_axis(names, axis=1)
        if len(set(names)) < len(names):
            raise ValueError(f"to_frame: {self._library} takes no repeated names, as in {names}")
        from narwhals.stable.v2 import from_dict

        return from_dict(dict(zip(names, columns, strict=True)), backend=library).to_native()

    def to_shap(self, *, pictures: bool | None = None) -> Any:
        """The same as a `shap.Explanation`, for shap's plots.

        >>> e = stook.shapley.explain(lambda x: x.sum(axis=1), [[1, 2]], [0, 0])
        >>> for_shap = e.to_shap()  # doctest: +SKIP

        Args:
            pictures: Whether to spread each player's value over its pixels, for `shap.plots.image`.
                By default that is done for pictures with groups, such as superpixels.
        """
        shap = needed_by("to_shap", "shap")
        if self._whole is not None:
            return self._whole.to_shap(pictures=pictures)[0]
        bases = on_host(self.base_values)
        if self._has_texts:
            tokens = [np.array(words.with_gaps(parts), object) for parts in self._cells]
            names = [list(map(words.printable, each)) for each in self.feature_names]
            values = np.fromiter(self.values, object, len(self))
            return shap.Explanation(values, bases, tuple(tokens), feature_names=names)
        subject = self._subject()
        if pictures is None:
            pictures = subject.is_picture and subject.owners.size > len(subject.names)
        if pictures:
            values, cells = _pixels(subject)
            return shap.Explanation(values=self._shaped(values), base_values=bases, data=cells)
        own = subject.player_cells
        return shap.Explanation(
            values=self._shaped(subject.values),
            base_values=bases,
            data=own if own is None or own.dtype.kind not in "OU" else _sortable(own),
            feature_names=list(map(words.printable, subject.names)),
            error_std=self._shaped(subject.std_errors),
        )

    def plot(
        self,
        row: int | None = None,
        output: int | None = None,
        *,
        top: int = 15,
        ax: Any = None,
        bars: bool = False,
        interactions: bool = False,
    ) -> Figure:
        """Draw each player's mean importance, or one row's waterfall, and return the figure.

        >>> figure = stook.shapley.explain(lambda x: x.sum(axis=1), [[1, 2]], [0, 0]).plot(row=0)

        Pictures get heat maps, and one text gets coloured words.

        Args:
            row: The row to draw; by default, the mean over all rows.
            output: The model's output to draw. By default a row shows its largest, and the mean
                all.
            top: How many players to draw. The rest are drawn as one.
            ax: Matplotlib's axes to draw on.
            bars: Whether to draw bars for pictures and texts too.
            interactions: Whether to draw a heat map of the `top` players' interaction values.
        """
        if self._whole is not None:
            return self._whole.plot(
                row or 0, output, top=top, ax=ax, bars=bars, interactions=interactions
            )
        pyplot = needed_by("plot", "matplotlib.pyplot")
        if len(self) == 0:
            raise ValueError("plot: the explanation has no rows")
        if interactions and self.interaction_values is None:
            raise ValueError(
                "plot: there are no interaction values; pass explain interactions=True"
            )
        row = plots.as_index("plot", "row", row, len(self))
        title = f"row {row}" if row is not None else f"{len(self)} row{'s' * (len(self) > 1)}"
        if row is not None:
            subject = self._rows(np.array([row]))._subject()
        elif self._owners is None:
            tables = (own.interactions for own in self._each_subject()) if interactions else None
            subject = plots.mean_by_name(*self._lines(), self.base_values, tables, top)
        else:
            subject = self._subject()
        parts = self._cells[row] if self._has_texts and row is not None and not bars else None
        subject = subject._replace(owners=subject.owners.ravel()) if bars else subject
        options = plots.Options(title, row is not None, output, top, interactions, parts)
        figure: Figure = plots.draw(pyplot, subject, options, ax)
        return figure

    def to_html(self, output: int | None = None) -> str:
        """HTML of the texts, with each word coloured by its value. A notebook shows it by itself.

        >>> e = stook.shapley.explain(lambda texts: [len(t) for t in texts], ["so good"])
        >>> "good" in e.to_html()
        True

        Args:
            output: The model's output to show; by default, each text's largest.
        """
        if self._whole is not None:
            return self._whole.to_html(output)
        if not self._has_texts:
            raise TypeError("to_html: this explains no texts; try plot or to_frame")
        lines = []
        for parts, subject in zip(self._cells, self._each_subject(), strict=True):
            own = plots.shown_output("to_html", subject, output)
            named = own if subject.bases.shape[1] > 1 else None
            lines.append(
                words.html_of(parts, subject.values[0, :, own], subject.bases[0, own], named)
            )
        return "".join(lines)

    def _repr_html_(self) -> str | None:
        whole = self if self._whole is None else self._whole
        if not whole._has_texts:
            return None
        left = len(whole) - _NOTEBOOK_ROWS
        return whole[:_NOTEBOOK_ROWS].to_html() + f"<p>and {left} more</p>" * (left > 0)

    def __getstate__(self) -> tuple[int, dict[str, Any]]:
        names = self.feature_names
        return _FORMAT, vars(self) | {
            "feature_names": len(names) if isinstance(names, NumberedNames) else names
        }

    def __setstate__(self, state: Any) -> None:
        version, fields = (1, state) if isinstance(state, dict) else state
        if version > _FORMAT:
            raise ValueError(f"unpickle: this has format {version}, not {_FORMAT}; upgrade stook")
        vars(self).update(fields)
        if isinstance(count := fields["feature_names"], int):
            vars(self)["feature_names"] = NumberedNames(count)


def _player_cells(cells: NDArray, owners: NDArray) -> NDArray | None:
    """(rows, players): each player's own cell; NaN for a group of several."""
    _, first, counts = np.unique(owners, return_index=True, return_counts=True)
    if (counts > 1).all():
        return None
    cells = cells[:, first]
    if (counts > 1).any():
        cells = np.where(counts > 1, np.nan, cells.astype(object))
    if cells.dtype.hasobject and all(isinstance(cell, int | float) for cell in cells.flat):
        return cells.astype(np.float64)
    return cells


def _pixels(subject: plots.Subject) -> tuple[NDArray, NDArray]:
    """The values (rows, height, width, channels, outputs), with the same sum; the pictures."""
    if not subject.is_picture:
        raise ValueError("to_shap: neither the rows nor the labels in groups are pictures")
    owners, axis = subject.owners, channel_axis(subject.owners.shape)
    shares = subject.values / np.bincount(owners.ravel())[:, None]
    both = shares[:, owners], subject.cells.astype(np.float64).reshape(-1, *owners.shape)
    values, cells = (
        np.expand_dims(a, 3) if axis is None else np.moveaxis(a, 1 + axis, 3) for a in both
    )
    return values, cells


def _sortable(cells: NDArray) -> NDArray:
    """shap's plots sort each column, so it must be all numbers or all text."""
    found = np.empty(cells.shape, object)
    for player, column in enumerate(cells.T):
        is_missing = pandas_frames.missing(column)
        if all(isinstance(cell, numbers.Real | np.bool_) for cell in column[~is_missing]):
            found[:, player] = np.where(is_missing, np.nan, column)
        else:
            text = np.frompyfunc(words.printable, 1, 1)(column)
            found[:, player] = np.where(is_missing, "missing", text)
    return found
