"""What a coalition is worth: a model's mean output, with the absent players from a background.

Shapley values are linear in the game. So a row's are the weighted sum of those of its subgames,
one for each background row or set of them, among only the players in which they differ from it.
The log-odds of a mean are not such a sum, so under that link each row is one subgame.
"""

from __future__ import annotations

import abc
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

import stook
from stook.core.operation import NDArray, Shape
from stook.shapley.data import pandas_frames
from stook.shapley.data.models import READS_BATCH, READS_INDEX, Model
from stook.shapley.data.players import Players
from stook.shapley.data.rows import Pairs, Rows, on_host
from stook.shapley.estimation.memo import Memo
from stook.shapley.options import slices

_CHECKED_ROWS = 16  # of a task
_REPEATS = 8  # rows of the model that must agree, which coarse noise could do by chance with fewer
_COMPARED_CELLS = 1 << 20  # of rows and their background, at once
_MASK_CELLS = 1 << 20  # or outputs, at once; the memo's fixed cost wants many of them
# A look-up costs a cheap model several times its call, so it is made only where a twentieth or so
# of the mixed rows repeat: where no more than this share of the background's rows are distinct,
_MEMO_FROM_DISTINCT = 0.95
# or where the share of the players that agree, over the number that differ, averages this.
_MEMO_FROM_AGREEMENT = 0.004
_ALMOST_ONE = 1 - 1e-12  # a mean of ones may round to less than 1


class Subgames(NamedTuple):
    """Each array has an entry for each subgame. `worth` takes their numbers, and masks of slots."""

    rows: NDArray  # of x
    players: NDArray  # (subgames, slots): -1 where hiding the slot is known to change nothing
    weights: NDArray  # those of one row sum to 1
    bases: NDArray  # (subgames, outputs): the worth of no players
    salts: NDArray  # tell apart the shuffles of one row's subgames
    worth: Callable[[NDArray, NDArray], NDArray]
    batch: int  # the most coalitions that `worth` takes at once


class Play(NamedTuple):
    predictions: NDArray  # (rows, outputs): the worth of all the players
    bases: NDArray
    subgames: Iterable[Subgames]

    def in_log_odds(self, x: Rows) -> Play:
        """Each row of `x` must be one subgame."""

        def linked(what: str, rows: NDArray, worths: NDArray) -> NDArray:
            if (is_outside := (worths <= 0) | (worths > _ALMOST_ONE)).any():
                place, output = np.argwhere(is_outside)[0]
                row = x.shown(x[rows[[place]]].for_model(), 0)
                raise ValueError(
                    f'explain: link "logit" needs probabilities above 0 and below 1, but {what} is '
                    f"{worths[place, output]:.7g} for the row {row}; clip them to 1e-9 from "
                    "either end, or explain the model's own logits"
                )
            return np.asarray(np.log(worths) - np.log1p(-worths))

        def of_subgames(games: Subgames) -> Subgames:
            def worth(which: NDArray, masks: NDArray) -> NDArray:
                return linked("a coalition's worth", games.rows[which], games.worth(which, masks))

            return games._replace(bases=bases[games.rows], worth=worth)

        predictions = linked("the prediction", np.arange(len(x)), self.predictions)
        bases = linked("the base value", np.arange(len(x)), self.bases)
        return Play(predictions, bases, map(of_subgames, self.subgames))


class Game(abc.ABC):
    """Every result is float64 on the host, with the outputs on its last axis."""

    players: Players
    output_shape: Shape  # () or (outputs,)
    most_rows = _COMPARED_CELLS  # for `play`

    def most_players(self, x: Rows) -> int:
        """That matter in one subgame."""
        return self.players.number

    @abc.abstractmethod
    def play(self, x: Rows, task_rows: int, exact_players: int) -> Play:
        """No call of the model spans two tasks. Games of `exact_players` will be enumerated."""


class MaskedModel(abc.ABC):
    """A model that needs no background, because it knows what each coalition is worth."""

    @abc.abstractmethod
    def _game(self, name: str, x: Any, batch_size: Any) -> tuple[Rows, Game]: ...


class _Others(NamedTuple):
    """The rows that hidden players take their values from."""

    rows: Rows
    outputs: NDArray
    partners: NDArray  # (rows of x, shares): which of them each row is mixed with


class ModelGame(Game):
    """Each row and each of its partners are a subgame. With no background, x has `baselines`.

    Unless the game `is_linear` in the model's outputs, a row's partners share one subgame.
    """

    def __init__(
        self,
        model: Model,
        x: Rows,
        background: Rows | None,
        weights: Any,
        players: Players,
        check: bool,
        is_linear: bool,
    ) -> None:
        self._model, self.players, self._check, self._shares = model, players, check, np.ones(1)
        if background is not None:
            self._shares = _as_shares(weights, background)
            if not self._shares.all():
                kept = np.flatnonzero(self._shares)
                background, self._shares = background[kept], self._shares[kept]
        self._background, self._is_split = background, is_linear or len(self._shares) == 1
        self._outputs = model.predict(self._others_of(x[:1]))
        self.output_shape = model.output_shape or ()
        width = max(x.width, self._others_of(x).width)
        self.most_rows = max(1, _COMPARED_CELLS // (len(self._shares) * width))

    def _others_of(self, x: Rows) -> Rows:
        others = x.baselines if self._background is None else self._background
        assert others is not None
        return others

    def check_background(self, x: Rows) -> None:
        if self._background is not None:
            self._outputs = self._own_outputs(self._background, self._outputs, x)

    def _own_outputs(self, others: Rows, outputs: NDArray, x: Rows) -> NDArray:
        """Those for the untouched `others`, once they are known to agree with `outputs`."""
        model = self._model
        own = model.untouched(others, outputs) if self._check else outputs
        if own is outputs or np.allclose(own, outputs, rtol=1e-6, atol=0):
            return outputs
        cause, some = cast_of("background", others), x[:_CHECKED_ROWS]
        seen = [(each, model.predict(each)) for each in (others, some) if len(each)]
        is_recoded = any(all(map(x.is_categorical, pair)) for _, *pair in others.casts())
        if not (fault := model.fault(own, outputs, cause, *seen)):
            return own
        if not (is_recoded and cause in fault):
            raise ValueError(fault)
        warnings.warn(f"{fault}; the base value is for x's categories", stacklevel=6)
        return outputs

    def _partners(self, x: Rows) -> NDArray:
        if self._background is None:
            return np.arange(len(x))[:, None]
        return np.arange(len(self._shares))[None].repeat(len(x), axis=0)

    def _pairs(self, x: Rows, others: Rows, rows: NDArray, partners: NDArray) -> Pairs:
        return x.pairs(rows, others, partners, self.players.owners.ravel())

    def most_players(self, x: Rows) -> int:
        most = 0
        for part in (x[rows] for rows in slices(len(x), self.most_rows)):
            rows = np.arange(len(part)).repeat(len(self._shares))
            pairs = self._pairs(part, self._others_of(part), rows, self._partners(part).ravel())
            players = np.sort(pairs.players.reshape(len(rows if self._is_split else part), -1))
            most = max(most, int(np.count_nonzero(np.diff(players, prepend=-1), axis=1).max()))
        return most

    def play(self, x: Rows, task_rows: int, exact_players: int) -> Play:
        predict = functools.partial(self._model.predict, most=task_rows)
        predictions, rows, outputs = predict(x), self._others_of(x), self._outputs
        if self._background is None:
            bases = outputs = self._own_outputs(rows, predict(rows), x)
        else:
            bases = (self._shares @ outputs)[None].repeat(len(x), axis=0)
        others = _Others(rows, outputs, self._partners(x))
        if self._check:
            predictions = self._checked(x, predictions, others)
        subgames = self._subgames(x, predictions, others, task_rows, exact_players)
        return Play(predictions, bases, subgames)

    def _checked(self, x: Rows, predictions: NDArray, others: _Others) -> NDArray:
        """The model's own for the untouched `x`, once they are known to agree with mixed rows'."""
        model, seen = self._model, [(x, predictions), (others.rows, others.outputs)]
        # Full and empty coalitions (-1) take turns, so that no sorting leaves the batch as it is.
        rows = np.array([*[0, -1] * _REPEATS, *range(min(len(x), _CHECKED_ROWS)), -1])
        is_full, rows, turns = rows >= 0, np.maximum(rows, 0), np.arange(len(rows))
        partners = others.partners[rows, turns // 2 % len(self._shares)]
        pairs = self._pairs(x, others.rows, rows, partners)
        masks = is_full[:, None].repeat(pairs.players.shape[1], axis=1)
        try:
            found = self._outputs_of(pairs, None, turns, masks)
        except Exception as error:
            if model.reads_index(x, predictions):
                raise ValueError(f"explain: the model failed because {READS_INDEX}") from error
            raise
        expected = np.where(is_full[:, None], predictions[rows], others.outputs[partners])
        if fault := model.fault(expected, found, READS_BATCH, *seen):
            raise ValueError(fault)
        own = model.untouched(x, predictions)
        if x.given is not None and (fault := model.fault(own, predictions, cast_of("x", x), *seen)):
            raise ValueError(fault)
        return own

    def _ask(self, mixed: Callable[[NDArray], Any], places: NDArray) -> NDArray:
        """The outputs for `mixed(places)`, which is built one batch at a time."""
        found = np.empty((len(places), self._outputs.shape[1]))
        for part in slices(len(places), self._model.batch_size):
            found[part] = self._model(mixed(places[part]))
        return found

    def _outputs_of(
        self, pairs: Pairs, memo: Memo | None, which: NDArray, masks: NDArray
    ) -> NDArray:
        ask = functools.partial(self._ask, lambda some: pairs.mixed(which[some], masks[some]))
        if memo is None or pairs.keys is None:
            return ask(np.arange(len(which)))
        return memo.outputs(pairs.keys(which, masks), ask)

    def _batch(self, slots: int, partners: int = 1) -> int:
        return max(1, _MASK_CELLS // max(slots, partners * self._outputs.shape[1]))

    def _subgames(
        self, x: Rows, predictions: NDArray, others: _Others, task_rows: int, exact_players: int
    ) -> Iterator[Subgames]:
        for task in slices(len(x), task_rows):
            memo = Memo(predictions.shape[1])
            if self._is_split:
                is_paired = np.ones(others.partners[task].shape, bool)
                yield self._paired(x, others, task.start, is_paired, memo)
            else:
                yield from (self._pooled(x, others, row, memo) for row in range(len(x))[task])

    def _paired(
        self, x: Rows, others: _Others, first: int, is_paired: NDArray, memo: Memo | None
    ) -> Subgames:
        """One for each row from `first` on and each partner, where `is_paired`."""
        rows, turns = np.nonzero(is_paired)
        partners = others.partners[first + rows, turns]
        pairs = self._pairs(x, others.rows, first + rows, partners)
        weights, bases = self._shares[turns], others.outputs[partners]
        worth = functools.partial(self._outputs_of, pairs, memo)
        batch = self._batch(pairs.players.shape[1])
        return Subgames(first + rows, pairs.players, weights, bases, turns, worth, batch)

    def _pooled(self, x: Rows, others: _Others, row: int, memo: Memo) -> Subgames:
        """One for a ragged row against all its partners, among the players of any of them."""
        partners, shares = others.partners[row], self._shares
        pairs = self._pairs(x, others.rows, np.full(len(partners), row), partners)
        players = np.unique(pairs.players[pairs.players >= 0])
        slots = players.searchsorted(pairs.players.ravel())

        def worth(which: NDArray, masks: NDArray) -> NDArray:
            own = masks.take(slots, axis=1).reshape(-1, pairs.players.shape[1])
            return _mean(self._outputs_of(pairs, memo, np.tile(partners, len(masks)), own), shares)

        rows, bases = np.array([row]), (shares @ others.outputs)[None]
        batch = self._batch(len(slots), len(partners))
        return Subgames(rows, players[None], np.ones(1), bases, 0 * rows, worth, batch)


class BackgroundGame(ModelGame):
    """For dense rows. Background rows share one subgame, and so one regression, but for those
    that differ in so few players that enumerating their own takes fewer calls of the model."""

    def _subgames(
        self, x: Rows, predictions: NDArray, others: _Others, task_rows: int, exact_players: int
    ) -> Iterator[Subgames]:
        owners = self.players.owners.ravel()
        ours, theirs = x.hashes(owners), others.rows.hashes(owners)
        differs = ours[:, None] != theirs
        counts, matter = differs.sum(axis=2), differs.any(axis=1)
        unions = matter.sum(axis=1, keepdims=True)
        is_paired = (counts <= exact_players) & (counts < unions) & self._is_split
        agreement = (counts > 0) * (unions - counts) / np.maximum(1, unions * counts)
        has_repeats = agreement.mean(axis=1) > _MEMO_FROM_AGREEMENT
        has_repeats |= len(set(theirs.sum(axis=1).tolist())) < _MEMO_FROM_DISTINCT * len(theirs)
        is_plain = ~(is_paired.any(axis=1) | has_repeats)
        if is_plain.any():
            rows = np.flatnonzero(is_plain)
            yield self._joint(x, others, rows, matter[rows], None, None)
        for task in () if is_plain.all() else slices(len(x), task_rows):
            if is_plain[task].all():
                continue
            memo = None
            if has_repeats[task].any():
                memo = Memo(predictions.shape[1])
                memo.outputs(theirs.sum(axis=1), others.outputs.__getitem__)
                memo.outputs(ours[task].sum(axis=1), predictions[task].__getitem__)
            if is_paired[task].any():
                yield self._paired(x, others, task.start, is_paired[task], memo)
            for row in task.start + np.flatnonzero(~(is_plain[task] | is_paired[task].all(axis=1))):
                rest = np.flatnonzero(~is_paired[row])
                players = differs[row, rest].any(axis=0, keepdims=True)
                yield self._joint(x, others, row[None], players, rest, memo)

    def _joint(
        self,
        x: Rows,
        others: _Others,
        rows: NDArray,
        matter: NDArray,
        partners: NDArray | None,
        memo: Memo | None,
    ) -> Subgames:
        """One for each of `rows`, against those `partners` together, or all of them."""
        background, outputs, shares, weight = others.rows, others.outputs, self._shares, 1.0
        owners, model = self.players.owners.ravel(), self._model
        if partners is not None:
            background, outputs = background[partners], outputs[partners]
            shares = shares[partners] / (weight := shares[partners].sum())
        parts = slices(len(shares), model.batch_size)

        def worth(which: NDArray, masks: NDArray) -> NDArray:
            total = np.zeros((len(which), outputs.shape[1]))
            for part in parts:
                some = background if len(parts) == 1 else background[part]
                found = model(x.mixed(rows[which], masks, owners, some))
                total += _mean(found, shares[part])
            return total

        def remembered_worth(which: NDArray, masks: NDArray) -> NDArray:
            assert memo is not None

            def mixed(places: NDArray) -> Any:
                coalitions, turns = np.divmod(places, len(shares))
                shown = stook.take(masks, coalitions, axis=0)
                return x.mixed(rows[which[coalitions]], shown, owners, background, turns)

            theirs = background.hashes(owners)
            keys = theirs.sum(axis=1) + _sums(masks, (x.hashes(owners)[rows] - theirs).T)
            return _mean(memo.outputs(keys.ravel(), functools.partial(self._ask, mixed)), shares)

        memo_batch = self._batch(len(owners), len(shares))
        return Subgames(
            rows,
            np.where(matter, np.arange(matter.shape[1]), -1),
            np.full(len(rows), weight),
            (shares @ outputs)[None].repeat(len(rows), axis=0),
            np.zeros(len(rows), np.int64),
            worth if memo is None else remembered_worth,
            max(1, model.batch_size // len(shares)) if memo is None else memo_batch,
        )


def _sums(masks: NDArray, hashes: NDArray) -> NDArray:
    """masks @ hashes in uint64. BLAS is far faster than NumPy's loop, and exact on each half."""
    halves = np.ascontiguousarray(hashes).view("<u4").astype(np.float64)
    sums = (masks.astype(np.float64) @ halves).astype(np.uint64)
    return np.asarray(sums[:, ::2] + (sums[:, 1::2] << 32))


def _mean(outputs: NDArray, shares: NDArray) -> NDArray:
    """Over each run of rows. For one output that is one product, not one for each run."""
    runs = outputs.reshape(-1, len(shares), outputs.shape[1])
    return np.asarray(shares @ runs if runs.shape[2] > 1 else runs[..., 0] @ shares[:, None])


def cast_of(what: str, rows: Rows) -> str:
    casts = [
        f"{what}{rows.labels[c : c + 1] if rows.labels else ''} from {old!r} to {new!r}"
        for c, old, new in rows.casts()
    ]
    return f"x and background need the same dtypes, which took {', '.join(casts)}"


def _as_shares(weights: Any, background: Rows) -> NDArray:
    rows = len(background)
    if weights is None:
        return np.full(rows, 1 / rows)
    if isinstance(background, pandas_frames.PandasRows):
        weights = pandas_frames.in_order("explain", "weights", weights, background.data.index)
    try:
        shares = on_host(weights).astype(np.float64)
    except (TypeError, ValueError):
        raise TypeError(f"explain: weights must be numbers, not {weights!r}") from None
    if shares.shape != (rows,):
        raise ValueError(
            f"explain: weights has shape {shares.shape}, but background has {rows} rows"
        )
    if not (np.isfinite(shares).all() and shares.min() >= 0 and shares.any()):
        raise ValueError(f"explain: weights must be finite, 0 or more and not all 0: {shares}")
    shares /= shares.max()
    return np.asarray(shares / shares.sum())
