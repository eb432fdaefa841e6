"""From coalitions' worths to Shapley values: by their definition, or by least squares.

Arrays are (rows, players, outputs) or (rows, pairs, outputs). No row's result depends on another.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

import stook
from stook.core.operation import NDArray
from stook.shapley.coalitions import Design

# Interactions. Fitting n of them takes n * n * pairs operations a row, so n grows slowly.
_FEWEST_TERMS, _MOST_TERMS, _PAIRS_A_TERM = 48, 256, 4
_CANDIDATES_A_TERM = 4
_TWO_PASSES_UP_TO = 128  # pairs; past that the first ranking of the players is good enough
# The prior: a term's variance is the product of its players' strengths. A strength is _SLOPE times
# the player's share of all the values, at least _FLOOR of an even share, and at most _CEILING.
_SLOPE, _FLOOR, _CEILING = 1.5, 0.03, 0.7
_UNMODELLED = 0.03  # the variance of terms that are not even candidates, as a share of theirs
_POOLING = 0.05  # how much a pair that the fit passes through borrows the others' residuals


class Estimate(NamedTuple):
    values: NDArray
    std_errors: NDArray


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


_term_values = stook.fuse(lambda a, b, c, d, e, mean, scale: (a * b * c * d * e - mean) * scale)


class Regression:
    """Weighted least squares on a design, with the values constrained to their known total.

    Only half the difference between a pair's worths matters to Shapley values. That cancels every
    pairwise interaction, which is why games with no others come out exact.
    """

    def __init__(self, design: Design) -> None:
        self.masks = design.masks
        self._pairs, self._players = design.masks.shape
        signs = np.where(design.masks, 1, -1).astype(np.int8)
        # One more player, always present, pads triples to the length of the longer terms.
        self._signs = np.vstack([signs.T, np.ones(self._pairs, np.int8)])
        self._mean_sign, self._scale = signs.mean(axis=1), np.sqrt(design.weights)
        self._basis = (signs - self._mean_sign[:, None]) * (self._scale[:, None] / 2)
        self._gram = self._basis.T @ self._basis
        # The basis is blind to a shift of all the values; the constant rules that out.
        self._solver = np.linalg.inv(self._gram + self._pairs / self._players**2) @ self._basis.T
        self._sensitivity = self._solver**2 * design.unseen
        self._freedom = np.maximum(0, 1 - np.einsum("mp,pm->m", self._basis, self._solver))
        self._is_complete = not design.unseen.any()

    @property
    def nbytes(self) -> int:
        return 3 * int(self._basis.nbytes)

    def fit(self, halves: NDArray, totals: NDArray, with_interactions: bool) -> Estimate:
        """`halves` are the half differences, and `totals` (rows, outputs) the values' sums."""
        # Variances are squares, so keep the numbers near 1.
        unit = np.maximum(np.abs(halves).max(axis=(1, 2)), np.abs(totals).max(axis=1))
        unit = np.where(unit > 0, unit, 1)[:, None, None]
        totals = totals[:, None] / unit
        targets = (halves / unit - totals * self._mean_sign[:, None] / 2) * self._scale[:, None]
        shifts = self._solver @ targets
        values, residuals = shifts + totals / self._players, targets - self._basis @ shifts
        if with_interactions and not self._is_complete:
            correction = np.zeros_like(values)
            for _ in range(1 + (self._pairs <= _TWO_PASSES_UP_TO)):
                correction, variances = self._interactions(values + correction, residuals)
            values = values + correction
        else:
            variances = self._sensitivity @ self._noise(residuals)
        return Estimate(values * unit, np.sqrt(np.maximum(variances, 0)) * unit)

    def _noise(self, residuals: NDArray) -> NDArray:
        """Each pair's variance: its squared residual, allowing for how much the fit absorbed."""
        squares = residuals**2
        pooled = squares.sum(axis=1, keepdims=True) / max(1, self._pairs - self._players + 1)
        return np.asarray((squares + _POOLING * pooled) / (self._freedom[:, None] + _POOLING))

    def _interactions(self, values: NDArray, residuals: NDArray) -> tuple[NDArray, NDArray]:
        """Ridge regression of the residuals on products of three or five players' signs.

        Each product's Shapley values are known, and so is the plain regression's error on it.
        Returns the sum of those errors, to add to the values, and the variance of what is left.
        """
        terms, shares, priors, noise = _likeliest_terms(values, self._pairs)
        factors = stook.take(self._signs, terms.transpose(2, 0, 1), axis=0)
        products = _term_values(*factors, self._mean_sign, self._scale)  # (rows, terms, pairs)
        fitted = products @ self._solver.T
        errors = shares - fitted

        # The regression has taken its part of each product. The residuals have none of that.
        gram = products @ products.mT - fitted @ self._gram @ fitted.mT
        np.einsum("rtt->rt", gram)[...] += noise / priors
        evidence = products @ residuals
        solved = np.linalg.solve(gram, np.concatenate([errors, evidence], axis=2))
        spread, coefficients = solved[..., : self._players], solved[..., self._players :]
        left = (residuals**2).sum(axis=1) - (evidence * coefficients).sum(axis=1)
        variance = left[:, None] / max(1, self._pairs - self._players + 1)
        doubt = (errors * spread).sum(axis=1) + self._sensitivity.sum(axis=1)
        return errors.mT @ coefficients, variance * doubt[..., None]


def _likeliest_terms(values: NDArray, pairs: int) -> tuple[NDArray, NDArray, NDArray, NDArray]:
    """For each row: the terms' players (terms, 5), their Shapley values less the mean of those
    (terms, players), their prior variances, and the variance of all the terms left out."""
    rows, players, _ = values.shape
    count = min(max(pairs // _PAIRS_A_TERM, _FEWEST_TERMS), _MOST_TERMS)
    sizes = np.sqrt((values * values).sum(axis=2)) + 1e-300
    shares = sizes / sizes.sum(axis=1, keepdims=True) + _FLOOR / players
    row, ranking = np.arange(rows)[:, None], np.full((rows, players + 1), players)
    ranking[:, :-1] = np.argsort(-shares, axis=1, kind="stable")
    strengths = np.ones((rows, players + 1))
    strengths[:, :-1] = _CEILING * np.tanh(shares[row, ranking[:, :-1]] * (_SLOPE / _CEILING))
    candidates = _candidates(players)[: _CANDIDATES_A_TERM * count]
    priors = strengths.take(candidates.T, axis=1).prod(axis=1)
    best = np.argsort(-priors, axis=1, kind="stable")[:, :count]
    kept, terms = priors[row, best], ranking[row[..., None], candidates[best]]
    noise = (1 + _UNMODELLED) * priors.sum(axis=1) - kept.sum(axis=1)
    # A product of signs goes from -1 to 1, which its three or five players share.
    gains = np.zeros((*kept.shape, players + 1))
    each = np.where(terms[..., -1:] == players, 2 / 3, 2 / 5)
    gains[row[..., None], np.arange(kept.shape[1])[:, None], terms] = each
    return terms, gains[..., :-1] - 2 / players, kept, noise[:, None]


@functools.lru_cache(maxsize=128)
def _candidates(players: int) -> NDArray:
    """Terms as ranks of their players, likeliest first if strength falls as 1 / rank."""
    triples = itertools.combinations(range(min(players, 30)), 3)
    fives = itertools.combinations(range(min(players, 14)), 5)
    terms = np.array([*((*triple, players, players) for triple in triples), *fives])
    strengths = np.append(_CEILING / np.arange(1, players + 1), 1)
    order = np.argsort(-strengths[terms].prod(axis=1), kind="stable")
    return np.asarray(terms[order[: _CANDIDATES_A_TERM * _MOST_TERMS]])
