"""How far FastSHAP's values are from the surrogate's own, without finding those.

Each pair of a mask and its complement gives an unbiased guess of the difference. The mean product
of two different pairs' guesses is then an unbiased one of its square. A few hundred pairs tell
that for thousands of players, where the values themselves would take many pairs for each.
"""

from __future__ import annotations

import numpy as np

from stook.core.operation import Array, NDArray
from stook.random import Generator
from stook.shapley.estimation.interactions import bits_of
from stook.shapley.estimation.regression import exact
from stook.shapley.fastshap.predictor import Fitted

_FEWEST_PAIRS, _MOST_PAIRS, _MOST_MASK_CELLS = 32, 2048, 1 << 22
_NAME = "FastSHAP.fit"


def pairs_for(masks: float, players: int) -> int:
    """For a row that has about so many masks to spend."""
    return max(_FEWEST_PAIRS, min(int(masks / 2), _MOST_PAIRS, _MOST_MASK_CELLS // players))


def squared_errors(
    fitted: Fitted, features: Array, values: NDArray, pairs: int, generator: Generator
) -> tuple[NDArray, NDArray]:
    """Those of `values` (rows, players, outputs), and the squared length of each row's true values.

    The length has each output in its own standard deviations.
    """
    rows, players, _ = values.shape

    def worths(masks: NDArray) -> NDArray:
        """(rows, masks, outputs), for (rows, masks, players)."""
        owners = np.arange(rows).repeat(masks.shape[1])
        found = fitted.worth(_NAME, features, masks.reshape(-1, players), owners)
        return found.reshape(*masks.shape[:2], -1)

    def in_all(squares: NDArray) -> NDArray:
        return np.asarray((squares / fitted.about.scale**2).sum(axis=(1, 2)))

    if 1 << players <= 2 * pairs:
        table = worths(np.tile(bits_of(np.arange(1 << players))[:, :players], (rows, 1, 1)))
        truth = exact(table - table[:, :1])
        return (values - truth) ** 2, in_all(truth**2)

    masks = np.stack([_drawn(generator, pairs, players) for _ in range(rows)])
    shares = masks.sum(axis=2, keepdims=True) / players
    shown, hidden = np.split(worths(np.concatenate([masks, ~masks], axis=1)), 2, axis=1)
    centred, totals = masks - shares, values.sum(axis=1, keepdims=True)
    halves = (shown - hidden) / 2 - (shares - 0.5) * totals
    weights = (players - 1) / (players * shares * (1 - shares))
    centred_squares = centred * centred

    def squares(residuals: NDArray) -> NDArray:
        guesses = weights * residuals
        products = (centred.mT @ guesses) ** 2 - centred_squares.mT @ guesses**2
        return np.asarray(products / (pairs * (pairs - 1)))

    residuals = halves - centred @ values
    errors = squares(residuals)
    misses, lengths = in_all(errors), in_all(squares(halves) + (totals / players) ** 2)
    # No length is known to be below the noise of its own estimate.
    noise = (players - 1) * in_all(weights * halves**2) / pairs**2
    lengths = np.maximum(lengths, noise * (2 / players) ** 0.5)
    # Where the values miss by little, they are themselves the better start.
    differences = centred.mT @ (weights * residuals) / pairs
    nearby = misses + np.maximum(0, in_all(values * (values + 2 * differences)))
    # With few pairs for each player, one player's own estimate is mostly noise.
    trust = pairs / (pairs + players)
    errors = trust * errors + (1 - trust) * errors.mean(axis=1, keepdims=True)
    return errors, np.where(misses < lengths / 2, nearby, lengths)


def _drawn(generator: Generator, pairs: int, players: int) -> NDArray:
    """One mask of each pair. Every size is as likely as any other."""
    sizes = 1 + (generator.random(pairs) * (players - 1)).astype(np.int64)
    masks: NDArray = generator.subsets(np.minimum(sizes, players - 1), players)
    return masks
