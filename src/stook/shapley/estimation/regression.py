"""From coalitions' worths to Shapley values: by their definition, or by least squares.

Arrays are (rows, players, outputs) or (rows, pairs, outputs). No row's result depends on another.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from stook.core.operation import NDArray
from stook.shapley.estimation.cpu import likeliest_terms, solve_ridge
from stook.shapley.estimation.designs import Design
from stook.shapley.estimation.pursuit import pursue

_TWO_PASSES_UP_TO = 128  # pairs; past that the first ranking of the players is good enough
# With so many spare pairs for each term, the residuals say more of the error than the prior does.
_SANDWICH_FROM = 1.5
_HONEST_PAIRS_A_PLAYER = 1.5  # and one more; with fewer, the residuals understate the error
# Past so many pairs, interactions are also sought in the residuals, for about 0.1 s a row.
_PURSUIT_FROM, _PURSUIT_PLAYERS = 2048, 128
# A term that was chosen for its fit absorbs as much of the residuals as several fixed ones would.
# Against known values, that is about the root of the number of players, up to this.
_MOST_GREED = 7
_POOLING = 0.05  # how much a pair that the fit passes through borrows the others' residuals


def exact(gains: NDArray) -> NDArray:
    """`gains[:, s]` is the worth, less the base, of the coalition that has the bits of s."""
    players = gains.shape[1].bit_length() - 1
    sizes = np.bitwise_count(np.arange(gains.shape[1]))
    joins = np.array([1 / (players * math.comb(players - 1, k)) for k in range(players)] + [0])
    # Coalition s adds joins[|s| - 1] * gain to its members, and takes joins[|s|] * gain from the
    # rest. So take that from everyone, and give both to the members, one bit at a time.
    if_absent = (joins[sizes, None] * gains).sum(axis=1)
    either = (np.roll(joins, 1) + joins)[sizes, None] * gains
    values = np.empty((len(gains), players, gains.shape[2]))
    for player in reversed(range(players)):
        without, within = np.split(either, 2, axis=1)
        values[:, player] = within.sum(axis=1) - if_absent
        either = without + within
    return values


class Regression:
    """Weighted least squares on a design, with the values constrained to their known total.

    Only half the difference between a pair's worths matters to Shapley values. That cancels every
    pairwise interaction, which is why games with no others come out exact.
    """

    def __init__(self, design: Design) -> None:
        self.masks = design.masks
        self._pairs, self._players = design.masks.shape
        signs = np.where(design.masks, 1.0, -1.0)
        self._absent = np.ascontiguousarray(np.vstack([~design.masks.T, [False] * self._pairs]))
        self._mean_sign, self._scale = signs.mean(axis=1), np.sqrt(design.weights)
        self._basis = (signs - self._mean_sign[:, None]) * (self._scale[:, None] / 2)
        self._gram, self._unseen = self._basis.T @ self._basis, design.unseen[:, None]
        # The basis is blind to a shift of all the values; the constant rules that out.
        self._solver = np.linalg.inv(self._gram + self._pairs / self._players**2) @ self._basis.T
        self._freedom = np.maximum(0, 1 - np.einsum("mp,pm->m", self._basis, self._solver))
        self._spare = max(1, self._pairs - self._players + 1)
        self._is_complete = not design.unseen.any()
        self._knows_errors = self._pairs >= _HONEST_PAIRS_A_PLAYER * self._players + 1

    def fit(self, halves: NDArray, totals: NDArray, with_ridge: bool) -> tuple[NDArray, NDArray]:
        """The values and their standard errors, from the half differences and the values' sums."""
        # Variances are squares, so keep the numbers near 1.
        unit = np.maximum(np.abs(halves).max(axis=(1, 2)), np.abs(totals).max(axis=1))
        unit = np.where(unit > 0, unit, 1)[:, None, None]
        totals = totals[:, None] / unit
        halves = halves / unit
        values, residuals = self._plain(halves, totals)
        if with_ridge and not self._is_complete:
            guess = values
            if self._pairs <= _TWO_PASSES_UP_TO:
                guess = values + self._ridge(values, residuals).correction
            ridge = self._ridge(guess, residuals)
            values, variances = values + ridge.correction, self._variance(ridge, residuals)
            if self._pairs > _PURSUIT_FROM and self._players <= _PURSUIT_PLAYERS:
                for row in zip(halves, totals, values, variances, strict=True):
                    self._improve(*row)
        else:
            variances = self._sandwich(self._solver, residuals, 1)
        std_errors = np.sqrt(np.maximum(variances, 0)) * (unit if self._knows_errors else np.nan)
        return values * unit, std_errors

    def _plain(self, halves: NDArray, totals: NDArray) -> tuple[NDArray, NDArray]:
        """The values with no interactions, and the weighted residuals."""
        targets = (halves - totals * self._mean_sign[:, None] / 2) * self._scale[:, None]
        shifts = self._solver @ targets
        return shifts + totals / self._players, targets - self._basis @ shifts

    def _improve(
        self, halves: NDArray, totals: NDArray, values: NDArray, variances: NDArray
    ) -> None:
        """One row's, in place, for each output that the pursuit leaves less in doubt.

        The plain regression of what the pursuit left corrects it, so the values keep their sum.
        """
        fit = pursue(self.masks, halves, values)
        rest, residuals = self._plain(fit.residuals, totals - fit.values.sum(axis=0))
        kept = (1 - fit.absorbed) ** min(math.sqrt(self._players), _MOST_GREED)
        found = self._sandwich(self._solver, residuals[None], kept)[0]
        is_better = found.sum(axis=0) < variances.sum(axis=0)
        np.copyto(values, fit.values + rest, where=is_better)
        np.copyto(variances, found, where=is_better)

    def _sandwich(self, solver: NDArray, residuals: NDArray, kept: Any) -> NDArray:
        """The variance of `solver` @ targets. A pair's is its squared residual, allowing for how
        much the fit absorbed: the plain regression's part, and all but `kept` of the rest."""
        squares = residuals * residuals
        pooled = squares.sum(axis=1, keepdims=True) * (_POOLING / self._spare)
        shares = self._unseen / (self._freedom[:, None] + _POOLING)
        return np.asarray((solver * solver) @ ((squares + pooled) * shares) / kept)

    def _ridge(self, values: NDArray, residuals: NDArray) -> _Ridge:
        """Ridge regression of the residuals on the interactions that `values` make likeliest.

        Each term's Shapley values are known, and so is the plain regression's error on it.
        """
        columns, gram, shares, ridges = likeliest_terms(
            values, self._absent, self._mean_sign, self._scale
        )
        fitted = columns @ self._solver.T
        # The regression has taken its part of each term. The residuals have none of that.
        errors = shares - fitted
        gram -= fitted @ self._gram @ fitted.mT
        solved = solve_ridge(gram, ridges, [errors, columns @ residuals])
        spread, coefficients = solved[..., : self._players], solved[..., self._players :]
        absorbed = 1 - ridges / (ridges + gram.diagonal(0, 1, 2))
        # Each player's and each output's sum of terms, again without the regression's part.
        if solved.shape[2] < ridges.shape[1]:
            sums = solved.mT @ columns - (solved.mT @ fitted) @ self._basis.T
        else:
            sums = solved.mT @ (columns - fitted @ self._basis.T)
        solver, left = self._solver + sums[:, : self._players], sums[:, self._players :].mT
        return _Ridge(errors.mT @ coefficients, solver, residuals - left, errors * spread, absorbed)

    def _variance(self, ridge: _Ridge, residuals: NDArray) -> NDArray:
        """The variance of the corrected values."""
        if self._spare >= _SANDWICH_FROM * ridge.absorbed.shape[1]:
            kept = 1 - ridge.absorbed.sum(axis=1)[:, None, None] / self._spare
            return self._sandwich(ridge.solver, ridge.left, kept)
        # The fit may pass through every pair, so this is the posterior's.
        variance = (residuals * ridge.left).sum(axis=1, keepdims=True) / self._spare
        plain = (self._solver * self._solver) @ self._unseen
        return np.asarray(variance * (ridge.spreads.sum(axis=1)[..., None] + plain))


class _Ridge(NamedTuple):
    correction: NDArray  # to add to the values
    solver: NDArray  # (rows, players, pairs): from the targets to the corrected values
    left: NDArray  # of the residuals
    spreads: NDArray  # (rows, terms, players): they sum to the posterior variance, for noise of 1
    absorbed: NDArray  # (rows, terms): at most so many degrees of freedom
