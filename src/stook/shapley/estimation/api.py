"""`explain`: checks its arguments, cuts the rows into tasks, and runs them here or elsewhere."""

from __future__ import annotations

import collections
import copy
import math
import warnings
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from stook.core.arguments import as_int, check_choice
from stook.core.public import never_compiled, profiled_as
from stook.primitives.loops import ceil_div
from stook.random.streams import as_seed, numbers_of
from stook.shapley.data.intake import with_background
from stook.shapley.data.models import Model, in_eval_mode
from stook.shapley.data.players import as_players
from stook.shapley.data.rows import Rows
from stook.shapley.data.texts import TextRows, is_text
from stook.shapley.estimation.designs import all_pairs
from stook.shapley.estimation.games import BackgroundGame, Game, MaskedModel, ModelGame, cast_of
from stook.shapley.estimation.solver import (
    MAX_EXACT_PLAYERS,
    SAMPLED_WORTHS,
    Solver,
    default_budget,
    most_budget,
)
from stook.shapley.explanation import Explanation
from stook.shapley.options import (
    as_positive_real,
    check_memory,
    progress_bar,
    shows_progress,
    slices,
)
from stook.shapley.solution import Collector, Solution

METHODS = ("auto", "exact", "kernel", "leverage")

_TASKS = 16  # larger tasks spread Python's fixed costs; smaller ones feed more workers
_LOCAL_TASKS = 4  # solved together under a progress bar, which more would stall
_TASKS_IN_FLIGHT = 1024
_NAME = "explain"


@never_compiled
@profiled_as("explain")
def explain(
    model: Any,
    x: Any,
    background: Any = None,
    *,
    baselines: Any = None,
    feature_names: Any = None,
    link: str | None = None,
    interactions: bool = False,
    tokenizer: Any = None,
    mask_token: str = "",
    method: str = "auto",
    budget: int | None = None,
    tolerance: float | None = None,
    groups: Any = None,
    weights: Any = None,
    seed: int | tuple[int, ...] | None = None,
    batch_size: int | None = None,
    check: bool = True,
    executor: Any = None,
    progress: bool | None = None,
) -> Explanation:
    """Shapley values: each feature's share of `model(x)` minus the model's mean on `background`.

    >>> model = lambda x: x[:, 0] * x[:, 1] + x[:, 2]
    >>> stook.shapley.explain(model, np.ones((1, 3)), np.zeros((1, 3))).values.round(9).tolist()
    [[0.5, 0.5, 1.0]]

    A player is a column or a group of columns, and a coalition is a set of players that are shown.

    Args:
        model: Any callable from rows to (rows,) or (rows, outputs), or a fitted `Surrogate`.
        x: The rows to explain: an array, a tensor, a frame, a sparse matrix or a list of texts. The
            model gets the same kind.
        background: The rows that hidden players take their values from. Texts need none.
        baselines: One row for each row of `x`, in place of a background.
        feature_names: A name for each column, or for each group.
        link: "logit" explains the log-odds of the model's mean probability, as shap does.
        interactions: Whether to find `interaction_values` too.
        tokenizer: A Hugging Face tokenizer, whose pieces are a text's players in place of words.
        mask_token: What a hidden word or piece becomes.
        method: "exact", "kernel", "leverage" or "auto". All are exact if the budget allows.
        budget: The most coalitions for one row, besides the empty and the full one.
        tolerance: Sampling stops for a row once none of its standard errors is above this.
        groups: Columns that count as one player: lists of columns, a dict of those, or labels.
        weights: A weight for each row of `background`.
        seed: Fixes the sampled coalitions: an int or a tuple of ints.
        batch_size: The most rows in one call of the model.
        check: Whether to make sure that the base value and the predictions are the model's own.
        executor: A `concurrent.futures.Executor` or a Dask client to share the rows between.
        progress: Whether to show a progress bar; by default, in a terminal or a notebook.
    """
    check_choice(_NAME, "link", "identity" if link is None else link, ("identity", "logit"))
    check_choice(_NAME, "method", method, METHODS)
    tolerance = None if tolerance is None else as_positive_real(_NAME, "tolerance", tolerance)
    if executor is not None and not hasattr(executor, "submit"):
        raise TypeError(
            f"{_NAME}: executor must be a concurrent.futures.Executor or a Dask client, "
            f"not {executor!r}"
        )
    seeds = numbers_of(as_seed(_NAME, seed))
    has_others = background is not None or baselines is not None
    is_masked, is_logit = isinstance(model, MaskedModel), link == "logit"
    has_texts = not (is_masked or has_others) and is_text(x)
    if not has_texts:
        why = "only texts, which have no background, take"
        _refuse(why, tokenizer=tokenizer, mask_token=mask_token or None)

    def game_of(rows: Rows, others: Rows | None) -> ModelGame:
        players = as_players(_NAME, groups, rows, feature_names)
        caller = Model(_NAME, model, rows, batch_size)
        kind = ModelGame if others is None or rows.is_ragged else BackgroundGame
        return kind(caller, rows, others, weights, players, check, is_linear=not is_logit)

    with in_eval_mode(model):
        if is_masked:
            why = "a Surrogate hides its own players itself, and takes no"
            _refuse(why, background=background, baselines=baselines, groups=groups, weights=weights)
            rows, game = model._game(_NAME, x, batch_size)
            game.players = as_players(_NAME, game.players, rows, feature_names)
        elif has_texts:
            _refuse("texts take no", weights=weights, feature_names=feature_names)
            game = game_of(rows := TextRows.of(x, tokenizer, mask_token), None)
        else:
            if baselines is not None:
                _refuse("with baselines there can be no", background=background, weights=weights)
            with _noting_texts(x):
                rows, game = _in_one_dtype(x, background, baselines, game_of)
        players = max(1, game.most_players(rows)) if rows.is_ragged else game.players.number
        outputs = math.prod(game.output_shape)
        cells = players * (2 + players * bool(interactions))
        check_memory(_NAME, "the result", 8 * len(rows) * cells * outputs)
        most = _as_budget(budget, method, tolerance, players, game, rows)
        is_shared = budget is not None or method == "exact" or not rows.is_ragged
        worths = (2 + min(most, 2 * all_pairs(players))) * outputs
        together = max(1, min(SAMPLED_WORTHS // worths, game.most_rows))
        size = max(1, min(ceil_div(len(rows), _TASKS), together))
        stop, own_budget = None if method == "exact" else tolerance, most if is_shared else None
        solver = Solver(game, method, own_budget, stop, is_logit, interactions, seeds, size)
        if executor is None and not interactions:  # whose bits follow the rows solved together
            size *= min(_LOCAL_TASKS if shows_progress(progress) else _TASKS, together // size)
        tasks, worst = map(rows.__getitem__, slices(len(rows), size)), 0.0
        found = Collector(rows, game.players, game.output_shape, interactions)
        with progress_bar(progress, "explaining", len(rows)) as advance:
            with closing(_run(model, solver, tasks, executor)) as results:
                for part in results:
                    found.add(part)
                    worst = part.values.std_errors.max(initial=worst)
                    advance(len(part.bases))

    if tolerance is not None and not worst <= tolerance:
        warnings.warn(
            f"{_NAME}: a budget of {most} left a standard error of {worst:.3g}, "
            f"not within the tolerance {tolerance:g}",
            stacklevel=3,
        )
    return found.explanation()


def _refuse(why: str, **options: Any) -> None:
    for what, given in options.items():
        if given is not None:
            raise ValueError(f"{_NAME}: {why} {what}")


@contextmanager
def _noting_texts(x: Any) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_text(x):
            error.add_note(
                f"{_NAME}: with a background or baselines, strings are the cells of one row; to "
                "explain texts, pass neither"
            )
        raise


def _in_one_dtype(x: Any, background: Any, baselines: Any, game_of: Any) -> tuple[Rows, Game]:
    """The rows and their game, in the widest dtypes of theirs that the model takes."""
    if background is None and baselines is None:
        raise ValueError(
            f"{_NAME}: a model needs a background, the rows that hidden columns take their "
            "values from; try a few dozen training rows"
        )
    given = ("background", background) if baselines is None else ("baselines", baselines)
    ours, theirs = with_background(_NAME, x, *given)
    if baselines is not None and len(theirs) != len(ours):
        raise ValueError(
            f"{_NAME}: baselines has {len(theirs)} rows, but x has {len(ours)}; rows that all of "
            "x share are a background"
        )

    def play(rows: Rows, others: Rows) -> tuple[Rows, ModelGame]:
        rows.baselines = None if baselines is None else others
        return rows, game_of(rows, others if baselines is None else None)

    exact = None
    try:
        rows, game = play(*(exact := ours.with_common_dtypes(theirs, rounds=False)))
    except Exception as error:  # a float32 network, or a device, may take no wider floats than x's
        rounded = ours.with_common_dtypes(theirs, rounds=True)
        if exact and exact[0].dtypes == rounded[0].dtypes:
            if exact[0].casts():
                error.add_note(f"{_NAME}: {cast_of('x', exact[0])}")
            raise
        rows, game = play(*rounded)
    game.check_background(rows)
    return rows, game


def _as_budget(
    budget: Any, method: str, tolerance: float | None, players: int, game: Game, x: Rows
) -> int:
    fewer = "shorter rows" if x.is_ragged else "groups, such as superpixels"
    if method == "exact":
        active = players if x.is_ragged else max(1, game.most_players(x))
        if active > MAX_EXACT_PLAYERS:
            raise ValueError(
                f'{_NAME}: method "exact" takes up to {MAX_EXACT_PLAYERS} players, not {active}; '
                f'use method "auto", or {fewer}'
            )
        needed = 2 * all_pairs(active)
        if budget is not None and as_int(_NAME, "budget", budget) < needed:
            raise ValueError(
                f'{_NAME}: budget is {budget}, but method "exact" needs {needed} for '
                f"{active} players"
            )
        return needed
    if (most := most_budget(players)) < 2 * players:
        raise ValueError(f"{_NAME}: {players} players are too many; use {fewer}")
    if budget is None:
        return default_budget(players, tolerance)
    count, everything = as_int(_NAME, "budget", budget), 2 * all_pairs(players)
    least = min(2 * players, everything)
    is_exact = count >= everything and players <= MAX_EXACT_PLAYERS and tolerance is None
    if not (is_exact or least <= min(count, everything) <= most):
        raise ValueError(
            f"{_NAME}: budget is {count}, but must be from {least} to {most} for {players} players"
        )
    return count


def _run(model: Any, solver: Solver, tasks: Iterable[Rows], executor: Any) -> Generator[Solution]:
    """The tasks are the same wherever they run, and so are the model's batches and the results."""
    if executor is None:
        yield from map(solver, tasks)
        return
    shared: Any = _Work(model, solver)
    options = {}
    if hasattr(executor, "scatter"):  # Dask: the model travels to each worker once
        options = {"pure": False}
        shared = executor.submit(copy.copy, shared, **options)
    pending: collections.deque[Any] = collections.deque()
    try:
        for task in tasks:
            pending.append(executor.submit(_Work.solve, shared, task, **options))
            if len(pending) >= _TASKS_IN_FLIGHT:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


@dataclass
class _Work:
    model: Any
    solver: Solver

    def solve(self, x: Rows) -> Solution:
        with in_eval_mode(self.model):  # a worker may have its own modules, or outlast the call
            return self.solver(x)
