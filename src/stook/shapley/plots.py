"""Draws an explanation: mean importance, one row's waterfall, or a heat map."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import stook
from stook.core.arguments import as_int
from stook.core.operation import NDArray
from stook.shapley import words
from stook.shapley.data.players import channel_axis
from stook.shapley.options import as_positive
from stook.shapley.words import LOWERS, PLAIN, RAISES, printable

_NEUTRAL = "#555555"
_LONGEST_LABEL = 48
_LEGEND_OUTPUTS = 10  # as many as Matplotlib has colours


class Subject(NamedTuple):
    values: NDArray  # (rows, players, outputs)
    std_errors: NDArray
    bases: NDArray  # (rows, outputs)
    names: Sequence[str]
    player_cells: NDArray | None
    cells: NDArray  # (rows, columns)
    owners: NDArray
    interactions: NDArray | None  # (rows, players, players, outputs)

    @property
    def is_picture(self) -> bool:
        return self.owners.ndim in (2, 3) and self.cells.dtype.kind in "biufV"


class Options(NamedTuple):
    title: str
    is_row: bool  # whether the subject is one row to be drawn as it is, not as a mean
    output: Any
    top: Any
    interactions: bool
    text: Sequence[str] | None  # its parts, to be drawn as words


def draw(pyplot: Any, subject: Subject, options: Options, ax: Any) -> Any:
    _, players, outputs = subject.values.shape
    is_row, top = options.is_row, as_positive("plot", "top", options.top)
    output = as_index("plot", "output", options.output, outputs)
    if is_row:
        output = shown_output("plot", subject, output)
    if players == 0 and (options.text is None or options.interactions):
        raise ValueError("plot: there are no players to draw")

    def axes(*size: float) -> Any:
        return ax or pyplot.subplots(figsize=size, layout="constrained")[1]

    bars = 7.5, 1.4 + 0.32 * min(players, top + 1)
    if options.interactions:
        _interactions(ax := axes(7, 5.6), subject, is_row, output, top)
    elif subject.is_picture:
        _heat_map(ax := axes(5, 4), subject, is_row, output)
    elif not is_row or output is None:
        _importance(ax := axes(*bars), subject, output, top)
    elif options.text is None:
        _waterfall(ax := axes(*bars), subject, output, top)
    else:
        lines = 1 + max((line for _, line, _ in words.laid_out(options.text)), default=0)
        ax = axes(0.2 + words.CHARACTER_INCHES * words.LINE, 0.7 + words.LINE_INCHES * lines)
        words.draw_words(ax, options.text, subject.values[0, :, output], subject.bases[0, output])
    ax.set_title(options.title + f", output {output}" * (output is not None and outputs > 1))
    return ax.figure


def as_index(name: str, what: str, value: Any, size: int) -> int | None:
    if value is None:
        return None
    index = as_int(name, what, value)
    if not -size <= index < size:
        raise IndexError(f"{name}: {what} {index} is out of range for {size} {what}s")
    return index % size


def shown_output(name: str, row: Subject, output: Any) -> int:
    """By default, the largest."""
    predictions = row.bases[0] + row.values[0].sum(axis=0)
    index = as_index(name, "output", output, len(predictions))
    return int(predictions.argmax()) if index is None else index


def mean_by_name(
    rows: NDArray, names: NDArray, values: NDArray, bases: NDArray, tables: Any, top: Any
) -> Subject:
    """The players of ragged rows as one row, with each name's mean size.

    With `tables`, the interactions of each row in turn, only the `top` names are kept.
    """
    codes: dict[str, int] = {}
    places = np.array([codes.setdefault(name, len(codes)) for name in names], int)
    sizes = stook.segment_reduce(np.abs(values), places, len(codes)) / len(bases)
    kept, mean = np.argsort(-sizes.sum(axis=1), kind="stable"), None
    if tables is not None:
        kept = kept[: as_positive("plot", "top", top)]
        mean = np.zeros((1, len(kept), len(kept), sizes.shape[1]))
        by_row = np.split(places, rows.searchsorted(np.arange(1, len(bases))))
        for table, own in zip(tables, by_row, strict=True):
            players, ranks = np.nonzero(own[:, None] == kept)
            found = np.abs(table[0][np.ix_(players, players)]) / len(bases)
            np.add.at(mean[0], np.ix_(ranks, ranks), found)
    shown, sizes = np.array(list(codes), object)[kept].tolist(), sizes[None, kept]
    return Subject(sizes, sizes, bases, shown, None, sizes, np.arange(len(kept)), mean)


def _mean_sizes(subject: Subject, output: int | None) -> NDArray:
    chosen = subject.values if output is None else subject.values[..., [output]]
    return np.asarray(np.abs(chosen).mean(axis=0))


def _importance(ax: Any, subject: Subject, output: int | None, top: int) -> None:
    sizes = _mean_sizes(subject, output)
    if sizes.shape[1] > _LEGEND_OUTPUTS:
        sizes = sizes.sum(axis=1, keepdims=True)
    _, bars, labels = _largest(sizes, sizes.sum(axis=1), subject.names, top)
    for number, (widths, ends) in enumerate(zip(bars.T, bars.cumsum(axis=1).T, strict=True)):
        ax.barh(range(len(bars)), widths, left=ends - widths, label=f"output {number}")
    if bars.shape[1] > 1:
        ax.legend(frameon=False, loc="lower right")
    _label(ax, labels, "mean |Shapley value|")


def _waterfall(ax: Any, subject: Subject, output: int, top: int) -> None:
    """From the base value at the bottom to the prediction at the top."""
    values, base = subject.values[0, :, output], subject.bases[0, output]
    names = list(subject.names)
    if subject.player_cells is not None:
        is_alone = np.bincount(subject.owners.ravel()) == 1
        for player in np.flatnonzero(is_alone):
            names[player] += f" = {_shown(subject.player_cells[0, player])}"
    order, steps, labels = _largest(values, np.abs(values), names, top)
    ends = base + steps[::-1].cumsum()[::-1]
    places = np.arange(len(steps))
    colours = [RAISES if step > 0 else LOWERS for step in steps]
    ax.use_sticky_edges = False
    ax.barh(places, steps, left=ends - steps, color=colours, height=0.7)
    doubt = np.zeros(len(steps))
    doubt[: len(order)] = np.nan_to_num(subject.std_errors[0, order, output])
    if doubt.any():
        ax.errorbar(ends, places, xerr=doubt, fmt="none", ecolor="black", elinewidth=1)
    edges = np.maximum(ends + doubt, ends - steps)
    for place, step, edge in zip(places, steps, edges, strict=True):
        ax.annotate(f"{step:+.3g}", (edge, place), (4, 0), textcoords="offset points", va="center")
    for position in (base, ends[0]):
        ax.axvline(position, color=_NEUTRAL, linewidth=0.8, linestyle=":", zorder=0)
    ax.margins(x=0.15)
    _label(ax, labels, words.summary(values, base))


def _largest(
    bars: NDArray, sizes: NDArray, names: Sequence[str], top: int
) -> tuple[NDArray, NDArray, list[str]]:
    """The `top` players, their bars and their names; then the sum of the rest, if several."""
    order = np.argsort(-sizes, kind="stable")
    if len(order) <= top + 1:
        return order, bars[order], [names[player] for player in order]
    shown, rest = order[:top], order[top:]
    labels = [*(names[player] for player in shown), f"{len(rest)} others"]
    return shown, np.concatenate([bars[shown], bars[rest].sum(axis=0, keepdims=True)]), labels


def _shown(cell: Any) -> str:
    is_fraction = isinstance(cell, numbers.Real) and not isinstance(cell, numbers.Integral)
    return f"{cell:.5g}" if is_fraction else str(cell)


def _shortened(labels: Sequence[str]) -> list[str]:
    texts = map(printable, labels)
    return [t if len(t) <= _LONGEST_LABEL else t[: _LONGEST_LABEL - 3] + "..." for t in texts]


def _label(ax: Any, labels: Sequence[str], measure: str) -> None:
    ax.set_yticks(range(len(labels)), _shortened(labels), **PLAIN)
    ax.invert_yaxis()
    ax.set_xlabel(measure, **PLAIN)
    ax.spines[["top", "right"]].set_visible(False)


def _show(ax: Any, heat: NDArray, is_signed: bool, measure: str) -> None:
    limit = np.nanmax(np.abs(heat), initial=0) or 1
    colours = {"cmap": "RdBu_r", "vmin": -limit} if is_signed else {"cmap": "Reds", "vmin": 0}
    drawn = ax.imshow(heat, vmax=limit, interpolation="nearest", **colours)
    ax.figure.colorbar(drawn, ax=ax, label=measure if is_signed else f"mean |{measure}|")


def _interactions(ax: Any, subject: Subject, is_row: bool, output: int | None, top: int) -> None:
    """The diagonal is left blank: the players' own effects would drown the pairs'."""
    assert subject.interactions is not None
    table = subject.interactions if output is None else subject.interactions[..., [output]]
    order = np.argsort(-np.abs(table).sum(axis=(0, 2, 3)), kind="stable")[:top]
    table = table[:, order[:, None], order]
    heat = (table[0] if is_row else np.abs(table).mean(axis=0)).sum(axis=2)
    np.fill_diagonal(heat, np.nan)
    _show(ax, heat, is_row, "interaction value")
    labels = _shortened([subject.names[player] for player in order])
    ax.set_xticks(range(len(order)), labels, rotation=90, **PLAIN)
    ax.set_yticks(range(len(order)), labels, **PLAIN)


def _heat_map(ax: Any, subject: Subject, is_row: bool, output: int | None) -> None:
    """Each pixel has the colour of its player's value, over the picture or the mean picture."""
    owners = subject.owners
    values = subject.values[0, :, output] if is_row else _mean_sizes(subject, output).sum(axis=1)
    heat, picture = values[owners], subject.cells.astype(float).mean(axis=0).reshape(owners.shape)
    if (channels := channel_axis(owners.shape)) is not None:
        is_shared = (owners == owners.take([0], channels)).all()
        heat = heat.mean(channels) if is_shared else heat.sum(channels)
        picture = picture.mean(channels)
    _show(ax, heat, is_row, "Shapley value")
    ax.imshow(picture, cmap="gray_r", alpha=0.25, interpolation="nearest")
    ax.set(xticks=[], yticks=[])
