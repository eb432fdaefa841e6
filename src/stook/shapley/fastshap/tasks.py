"""What each network trains on: an epoch's masks and targets, their gradient, and the loss."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

import stook
from stook.core.operation import Array, NDArray
from stook.primitives.loops import ceil_div
from stook.random import Generator
from stook.shapley.data.rows import Rows
from stook.shapley.fastshap import trainer
from stook.shapley.fastshap.networks import Network, filled, generator_on, place
from stook.shapley.fastshap.predictor import Fitted
from stook.shapley.fastshap.trainer import blocks
from stook.shapley.options import Seed

# Few validation rows are each masked several times, or noise would choose the best epoch.
_VALIDATION_MASKS, _MAX_MASKS_A_ROW = 4096, 16
_MANY_MASKS = 8  # of one row; fewer do not repay the work that `predict_at` shares between them
_MEMO_BYTES, _MEMO_PLAYERS = 128 << 20, 1 << 12  # totals of players must be exact in float32
# Smaller gains, such as a rare event's, would drown in the network's noise, and are scaled up.
_SMALLEST_SPREAD = 0.1

_centre = stook.fuse(lambda mask, share: mask - share)
_offset = stook.fuse(
    lambda worth, share, whole, base, unit: (base + share * (whole - base) - worth) / unit
)


class Imitation:
    """The surrogate's `Task`: match the model's output for the whole row, under uniform masks."""

    def __init__(
        self, fitted: Fitted, examples: Sequence[tuple[Array, Array]], batch: int, seed: Seed
    ) -> None:
        self._fitted, self._seed = fitted, seed
        self._train, self._validation = examples  # each is features and targets
        self.network, self._batch = fitted.network, min(batch, len(self._train[0]))
        self.network.start(self._batch)

    def epoch(self, generator: Generator, rate: float) -> None:
        fitted, network, batch = self._fitted, self.network, self._batch
        order = generator.permutations(1, len(self._train[0]))[0]
        for block in blocks(len(order), fitted.input_floats, batch):
            features, targets = (stook.take(each, order[block], axis=0) for each in self._train)
            masks = generator.uniform_masks(len(features), fitted.players.number)
            inputs = fitted.inputs(features, masks)
            for start in range(0, len(features), batch):
                rows = slice(start, start + batch)
                gradient = fitted.link.predict(network.forward(inputs[rows])) - targets[rows]
                network.learn(gradient, rate)

    def validation_loss(self) -> float:
        fitted, (features, targets) = self._fitted, self._validation
        generator = generator_on(fitted.device, (*self._seed, trainer.VALIDATION))
        each = min(ceil_div(_VALIDATION_MASKS, len(features)), _MAX_MASKS_A_ROW)
        total = 0
        for rows in blocks(len(features), each * fitted.row_floats):
            masks = generator.uniform_masks(len(features[rows]) * each, fitted.players.number)
            logits = self.network.predict(fitted.inputs(features[rows], masks))
            by_row = logits.reshape(-1, each, fitted.outputs)
            total = total + stook.sum(fitted.link.losses(by_row, targets[rows, None]))
        return float(total) / (len(features) * each) * float(np.mean(fitted.about.scale**2))


def raw_values(fitted: Fitted, network: Network, features: Array) -> Array:
    """The network's own (rows, outputs, players), before they are made to sum right."""
    parts = [
        network.predict(network.inputs(features[rows]))
        for rows in blocks(len(features), fitted.row_floats)
    ]
    return stook.concatenate(parts).reshape(len(features), fitted.outputs, fitted.players.number)


class Attribution:
    """The explainer's `Task`: make the values of a mask's players sum to what the mask gains.

    Adding (total - sum(values)) / players to each value makes them sum to the total. That is
    linear, so it moves into the masks and the targets, and out of the training step:

        loss = ((mask - mean(mask)) . values + offset) ** 2
        offset = base + mean(mask) * total - worth(mask)
    """

    def __init__(
        self,
        fitted: Fitted,
        network: Network,
        parts: tuple[Rows, Rows],
        batch: int,
        samples: int,
        paired: bool,
        seed: Seed,
    ) -> None:
        self._fitted, self.network, self._samples, self._paired = fitted, network, samples, paired
        self._players, self._batch = fitted.players.number, min(batch, len(parts[0]))
        self._row_floats = samples * max(self._players, fitted.outputs) + fitted.features
        network.start(self._batch)
        features, held_out = (fitted.encode("FastSHAP.fit", part) for part in parts)
        self._base = fitted.predict(features[:1], filled((1, self._players), 0, fitted.device))
        self._train = features, self._whole(features)
        gains = self._train[1] - self._base
        spreads = np.sqrt(np.asarray(stook.mean(gains * gains, axis=0), np.float64))
        self.units = np.where(spreads > 0, np.minimum(spreads / _SMALLEST_SPREAD, 1), 1)
        self._units = place(self.units.astype(np.float32)[:, None], fitted.device)
        # A device would have to wait for the number of new masks.
        self._is_by_runs = fitted.device == "cpu" and samples >= _MANY_MASKS
        memo_bytes = 8 * len(features) * self._players * fitted.outputs
        has_memo = self._is_by_runs and self._players <= _MEMO_PLAYERS and memo_bytes <= _MEMO_BYTES
        self._memo = _Memo(fitted, len(features)) if has_memo else None
        generator = generator_on(fitted.device, (*seed, trainer.VALIDATION))
        self._validation = [
            (each, *self._questions(each, self._whole(each), generator))
            for each in (held_out[rows] for rows in blocks(len(held_out), self._row_floats))
        ]
        self._validation_masks = len(held_out) * samples

    def _whole(self, features: Array) -> Array:
        everyone = filled((len(features), self._players), 1, self._fitted.device)
        return self._fitted.predict(features, everyone)

    def _worths(self, features: Array, masks: Array, numbers: Array) -> Array:
        """`numbers` are those of training rows, or None for others."""
        if self._memo is not None and numbers is not None:
            return self._memo.predict(features, masks, numbers)
        if self._is_by_runs:
            return self._fitted.predict_at(features, masks, np.arange(len(masks)) // self._samples)
        return self._fitted.predict(features, masks)

    def _questions(
        self, features: Array, whole: Array, generator: Generator, numbers: Array = None
    ) -> tuple[Array, Array]:
        """New centred masks (rows, samples, players), and offsets (rows, outputs, samples)."""
        rows, samples = len(features), self._samples
        masks = generator.shapley_masks(rows * samples, self._players, paired=self._paired)
        worths = self._worths(features, masks, numbers).reshape(rows, samples, -1)
        shares = stook.mean(masks, axis=1).reshape(rows, samples, 1)
        worth, share, total = (a.transpose(0, 2, 1) for a in (worths, shares, whole[:, None]))
        offsets = _offset(worth, share, total, self._base.T, self._units).copy("C")
        return _centre(masks.reshape(rows, samples, -1), shares), offsets

    def epoch(self, generator: Generator, rate: float) -> None:
        network, batch = self.network, self._batch
        order = generator.permutations(1, len(self._train[0]))[0]
        for block in blocks(len(order), self._row_floats, batch):
            features, whole = (stook.take(each, order[block], axis=0) for each in self._train)
            masks, offsets = self._questions(features, whole, generator, order[block])
            inputs, by_player = network.inputs(features), masks.transpose(0, 2, 1)
            for start in range(0, len(features), batch):
                rows = slice(start, start + batch)
                values = network.forward(inputs[rows]).reshape(batch, -1, self._players)
                misses = stook.matmul(values, by_player[rows], bias=offsets[rows])
                gradient = stook.matmul(misses, masks[rows])
                network.learn(gradient.reshape(batch, -1), rate)

    def validation_loss(self) -> float:
        total = 0
        for features, masks, offsets in self._validation:
            values = raw_values(self._fitted, self.network, features)
            misses = stook.matmul(values, masks.transpose(0, 2, 1), bias=offsets)
            total = total + stook.sum(misses * misses)
        unit = np.mean((self.units * self._fitted.about.scale) ** 2)
        return float(total) / self._validation_masks * float(unit)


@stook.fuse
def _slot(size: Array, total: Array, players: Array, all_total: Array) -> Array:
    """From a mask's size and the total of its players' numbers. Other masks share a last slot."""
    absent = stook.where(size == players - 1, players + all_total - total, 2 * players)
    return stook.where(size == 1, total, absent)


class _Memo:
    """The worths of masks that show one player or hide one, for each training row; NaN if unknown.

    With 12 players those are a third of all that are drawn, and a row has only 24 of them.
    """

    def __init__(self, fitted: Fitted, rows: int) -> None:
        self._fitted, self._players = fitted, fitted.players.number
        self._slots = 2 * self._players + 1
        self._worths = np.full((rows * self._slots, fitted.outputs), np.nan, np.float32)
        self._counters = np.vander(np.arange(self._players), 2, increasing=True).astype(np.float32)

    def predict(self, features: NDArray, masks: NDArray, numbers: NDArray) -> Array:
        """As `Fitted.predict`, for the training rows with those `numbers`."""
        players, each = self._players, len(masks) // len(features)
        sizes, totals = stook.matmul(masks, self._counters).T
        slots = _slot(sizes, totals, players, players * (players - 1) // 2).astype(np.int64)
        places = (slots.reshape(-1, each) + self._slots * numbers[:, None]).ravel()
        worths = stook.take(self._worths, places, axis=0)
        new = np.flatnonzero(np.isnan(worths[:, 0]))
        if len(new):
            found = self._fitted.predict_at(features, stook.take(masks, new, axis=0), new // each)
            stook.at(worths)[new].set(found, out=worths)
            stook.at(self._worths)[places].set(worths, out=self._worths)
            self._worths[2 * players + self._slots * numbers] = np.nan  # the shared slots
        return worths
