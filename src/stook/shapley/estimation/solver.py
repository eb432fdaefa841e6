"""Explains a few rows: the task that runs here or on an executor's worker."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

import stook
from stook.core.operation import NDArray
from stook.random import calls
from stook.random.streams import Stream, as_seed
from stook.shapley.data.rows import Rows
from stook.shapley.estimation import interactions
from stook.shapley.estimation.designs import all_pairs, design, is_shared
from stook.shapley.estimation.games import Game, Subgames
from stook.shapley.estimation.regression import Regression, exact
from stook.shapley.options import Seed, slices
from stook.shapley.solution import Entries, Solution

MAX_EXACT_PLAYERS = 24
DEFAULT_BUDGET, DEFAULT_BUDGET_A_PLAYER = 2048, 8
TOLERANCE_BUDGET = 1 << 16  # the default with a tolerance, which should be what stops the work
MAX_SAMPLED_BUDGET, MAX_DESIGN_SIZE = 1 << 20, 1 << 27  # budget * players; 2 GB or so of matrices

# Worths that are solved together: more spread Python's fixed costs, and fewer need less memory.
# The regression has hundreds of numbers for each, and the definition a few.
SAMPLED_WORTHS, _EXACT_WORTHS = 1 << 15, 1 << 20
# With a tolerance: fewer pairs in the first round would stop on standard errors that are noise.
_FIRST_PAIRS, _FIRST_PAIRS_A_PLAYER = 32, 3
_KEPT_MASK_CELLS = 1 << 24  # of a solver's own regressions, which hold two floats for each


def most_budget(players: int) -> int:
    return min(MAX_SAMPLED_BUDGET, MAX_DESIGN_SIZE // players)


def default_budget(players: int, tolerance: float | None) -> int:
    usual = DEFAULT_BUDGET if tolerance is None else TOLERANCE_BUDGET
    return min(max(usual, DEFAULT_BUDGET_A_PLAYER * players), most_budget(players))


class _Solved(NamedTuple):
    """Subgames with the same number of players."""

    games: NDArray
    slots: NDArray  # (games, players)
    values: NDArray  # (games, players, outputs)
    std_errors: NDArray
    evaluations: int
    pairs: NDArray | None  # (games, players, players, outputs): the interaction values


@dataclass
class Solver:
    game: Game
    method: str
    budget: int | None  # None gives each subgame the default for its own players
    tolerance: float | None
    is_logit: bool
    has_interactions: bool
    seed: Seed
    task_rows: int
    _regressions: dict[Any, Regression] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # Games of up to so many players are enumerated at once.
        most = min(((self.budget or TOLERANCE_BUDGET) + 2).bit_length() - 1, MAX_EXACT_PLAYERS)
        self._exact_players = next(n for n in range(most, 0, -1) if not self._rounds(n))

    def __call__(self, x: Rows) -> Solution:
        """Of one task or several, which still make their own calls of the model.

        Players that cannot matter get no entry, and leave the budget to the others.
        """
        play = self.game.play(x, self.task_rows, self._exact_players)
        predictions, bases, subgames = play.in_log_odds(x) if self.is_logit else play
        evaluations, is_whole = np.zeros(len(x), np.int64), True
        values: list[Entries] = []
        pairs: list[Entries] = []
        for games in subgames:
            for solved in self._solve(x, games, predictions[games.rows] - games.bases):
                rows, weights = games.rows[solved.games], games.weights[solved.games, None, None]
                is_whole &= not values and bool((weights == 1).all())
                players = games.players[solved.games[:, None], solved.slots]
                np.maximum.at(evaluations, rows, solved.evaluations)
                numbers = solved.values * weights, solved.std_errors * weights
                values.append(Entries.of((rows[:, None], players), *numbers))
                if solved.pairs is not None:
                    places = rows[:, None, None], players[:, :, None], players[:, None]
                    pairs.append(Entries.of(places, solved.pairs * weights[..., None]))
        # One lot of whole games has its rows in order, and no place twice.
        outputs, join = bases.shape[1], Entries.joined if is_whole else Entries.summed
        joined = join(pairs, 3, outputs) if self.has_interactions else None
        return Solution(bases, evaluations, join(values, 2, outputs), joined)

    def _solve(self, x: Rows, games: Subgames, totals: NDArray) -> Iterator[_Solved]:
        matter = games.players >= 0
        counts, slots = matter.sum(axis=1), (~matter).argsort(axis=1, kind="stable")
        small = np.flatnonzero((counts > 0) & (counts <= self._exact_players))
        if len(small):
            lots = np.cumsum(totals.shape[1] << counts[small]) // _EXACT_WORTHS
            for part in np.split(small, 1 + np.flatnonzero(np.diff(lots))):
                yield from self._enumerate(games, part, slots[part], counts[part], totals[part])
        for players in sorted(n for n in set(counts.tolist()) if n > self._exact_players):
            rounds, alike = self._rounds(players), np.flatnonzero(counts == players)
            step = max(1, SAMPLED_WORTHS // (2 * rounds[-1] * totals.shape[1]))
            for part in (alike[each] for each in slices(len(alike), step)):
                hashes = x.fingerprints[games.rows[part]] + games.salts[part]
                order = stook.take_along_axis(slots[part], self._shuffles(hashes, players), axis=1)
                yield from self._sample(games, part, order, totals[part], rounds)

    def _rounds(self, players: int) -> tuple[int, ...]:
        """The number of pairs after each round; none if all coalitions are evaluated at once."""
        budget = default_budget(players, self.tolerance) if self.budget is None else self.budget
        last = min(budget // 2, all_pairs(players))
        pairs = max(_FIRST_PAIRS, _FIRST_PAIRS_A_PLAYER * players) if self.tolerance else last
        rounds = []
        while pairs < last:
            rounds.append(pairs)
            pairs *= 2
        return () if not rounds and last == all_pairs(players) else (*rounds, last)

    def _shuffles(self, hashes: NDArray, players: int) -> NDArray:
        """All games share a design, but shuffle their players, so their errors are unrelated.

        A row's shuffle is seeded by a hash of its cells, so it is the same alone and among others.
        """
        key, origin = _first_key(self.seed)
        draw = functools.partial(calls.permutations, None, key, origin)
        return np.concatenate([draw((1, players, np.int64, row)) for row in hashes.tolist()])

    def _enumerate(
        self, games: Subgames, which: NDArray, slots: NDArray, counts: NDArray, totals: NDArray
    ) -> Iterator[_Solved]:
        """Games of all sizes share the model's calls, each of which may have a large fixed cost."""
        sizes = (1 << counts) - 2
        order = slots[:, : counts.max()]
        worths = self._worths(games, which, order, sizes, lambda n: interactions.bits_of(n + 1))
        starts = np.cumsum(sizes) - sizes
        for players in sorted(set(counts.tolist())):
            own, size = np.flatnonzero(counts == players), 2 * all_pairs(players)
            places, bases = starts[own, None] + np.arange(size), games.bases[which[own], None]
            values, pairs = [], []
            for outputs in _blocks(totals, len(own) * (size + 2)):
                ends = totals[own, None, outputs]
                parts = [np.zeros_like(ends), worths[places, outputs] - bases[..., outputs], ends]
                values.append(exact(gains := np.concatenate(parts, axis=1)))
                if self.has_interactions:
                    pairs.append(interactions.exact(gains, values[-1]))
            found = _joined(values)
            errors, table = np.zeros_like(found), _joined(pairs) if pairs else None
            yield _Solved(which[own], slots[own, :players], found, errors, size, table)

    def _sample(
        self,
        games: Subgames,
        which: NDArray,
        order: NDArray,
        totals: NDArray,
        rounds: tuple[int, ...],
    ) -> Iterator[_Solved]:
        worths = np.zeros((len(which), 2, 0, totals.shape[1]))  # of masks, and their complements
        for number, pairs in enumerate(rounds, 1):
            regression = self._regression(order.shape[1], rounds[:number])
            new = regression.masks[worths.shape[2] :]
            both = functools.partial(stook.take, np.concatenate([new, ~new]), axis=0)
            found = self._worths(games, which, order, np.full(len(which), 2 * len(new)), both)
            found = found.reshape(len(which), 2, len(new), -1)
            worths = np.concatenate([worths, found], axis=2) if number > 1 else found
            fits = []
            for outputs in _blocks(totals, 2 * pairs):
                halves = (worths[:, 0, :, outputs] - worths[:, 1, :, outputs]) / 2
                fits.append(regression.fit(halves, totals[:, outputs], self.method == "auto"))
            values, std_errors = map(_joined, zip(*fits, strict=True))
            done: Any = slice(None)
            if number < len(rounds):
                done = std_errors.max(axis=(1, 2)) <= self.tolerance
            table = None
            if self.has_interactions and len(which[done]):
                gains = worths[done].mean(axis=1) - games.bases[which[done], None]
                table = interactions.sampled(regression.masks, gains, totals[done], values[done])
            yield _Solved(
                which[done], order[done], values[done], std_errors[done], 2 * pairs, table
            )
            if number == len(rounds) or done.all():
                return
            which, order, totals, worths = (each[~done] for each in (which, order, totals, worths))

    def _worths(
        self,
        games: Subgames,
        which: NDArray,
        order: NDArray,
        sizes: NDArray,
        masks: Callable[[NDArray], NDArray],
    ) -> NDArray:
        """Those of `masks(arange(size))` for each game in turn. Bit i is slot `order[game, i]`."""
        # A slot that cannot matter may follow any bit.
        bit_of = np.zeros((len(which), games.players.shape[1]), np.int32)
        bit_of[np.arange(len(which))[:, None], order] = np.arange(order.shape[1])
        ends = sizes.cumsum()
        found, starts, first = np.empty((ends[-1], games.bases.shape[1])), ends - sizes, 0
        tasks = (games.rows[which] // self.task_rows).tolist()
        for last in dict(zip(tasks, ends.tolist(), strict=True)).values():
            for start in range(first, last, games.batch):
                places = np.arange(start, min(start + games.batch, last))
                own = ends.searchsorted(places, "right")
                bits = stook.take(bit_of, own, axis=0)
                shown = stook.take_along_axis(masks(places - starts[own]), bits, axis=1)
                found[start : start + len(places)] = games.worth(which[own], shown)
            first = last
        return found

    def _regression(self, players: int, rounds: tuple[int, ...]) -> Regression:
        if is_shared(players, rounds, self.method):
            return _shared_regression(players, rounds)
        kept = self._regressions  # replaced, never changed: threads may share a solver
        if (players, rounds) in kept:
            return kept[players, rounds]
        regression = Regression(design(players, rounds, self.method, self.seed))
        is_full = sum(each.masks.size for each in kept.values()) > _KEPT_MASK_CELLS
        self._regressions = {(players, rounds): regression} | ({} if is_full else kept)
        return regression


@functools.lru_cache(maxsize=8)
def _first_key(seed: Seed) -> Any:
    """What a new generator's first call draws with. Making one for each row costs far more."""
    return Stream(as_seed("explain", seed), is_seeded=True).take()


@functools.lru_cache(maxsize=32)
def _shared_regression(players: int, rounds: tuple[int, ...]) -> Regression:
    """Up to 4 MiB each."""
    return Regression(design(players, rounds, "auto", ()))


def _blocks(totals: NDArray, worths: int) -> list[slice]:
    """Of the outputs, so that many of them need little memory beside their table of worths."""
    return slices(totals.shape[1], max(1, _EXACT_WORTHS // worths))


def _joined(blocks: Any) -> NDArray:
    return np.asarray(blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis=-1))
