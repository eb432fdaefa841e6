"""A surrogate once it is fitted: from encoded rows and masks to its predictions."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

import stook
from stook.core.operation import Array, NDArray, Shape
from stook.shapley.data.players import Players
from stook.shapley.data.rows import Rows
from stook.shapley.fastshap import trainer
from stook.shapley.fastshap.encoder import Encoder
from stook.shapley.fastshap.networks import Module, Network, Perceptron, constants, place
from stook.shapley.fastshap.trainer import blocks
from stook.shapley.options import Seed

_MODULE_FLOATS_A_FEATURE = 8  # a guess at the memory that a user's network needs for a row

_hide = stook.fuse(lambda shown, x: stook.where(shown != 0, x, 0))
_SLACK = 1e-2  # how far from 1 probabilities may sum: bfloat16's do not come closer
_TINY = 1e-30


class Description(NamedTuple):
    """What `fit` learns besides the weights. The network predicts (output - shift) / scale."""

    encoder: Encoder
    players: Players
    link: str
    output_shape: Shape
    shift: NDArray  # for each output, as is the scale
    scale: NDArray


class Constants(NamedTuple):
    """What `tensors` reads of a description."""

    means: Array
    scales: Array
    flagged: Array
    feature_owners: Array
    column_owners: Array
    scale: Array
    shift: Array


class Fitted:
    """A surrogate's network, and the arrays that mask its inputs. All stay on its device."""

    def __init__(
        self, about: Description, hidden: Shape, module: Any, device: str, seed: Seed
    ) -> None:
        self.about, self.encoder, self.players = about, about.encoder, about.players
        self.outputs, self.link, self.device = len(about.shift), LINKS[about.link], device
        owners = self.players.owners.ravel()[self.encoder.sources]
        self.features, self.is_module = len(owners), module is not None
        self._is_direct = np.array_equal(owners, np.arange(self.players.number))
        self._owners = place(owners.astype(np.int64), device)
        encoding = self.encoder.means, self.encoder.scales, self.encoder.flagged
        arrays = *encoding, owners, self.players.owners, about.scale, about.shift
        self.constants = Constants(*constants(*arrays))
        self.network: Network
        if module is None:
            sizes = (self.features + self.players.number, *hidden, self.outputs)
            self.network = Perceptron(sizes, "elu", device, (*seed, trainer.WEIGHTS))
            self.input_floats, self.row_floats = sizes[0], max(sizes)
        else:
            results = [(self.outputs,), *[()] * (self.outputs == 1)]
            shape = self.encoder.network_shape
            self.network = Module("Surrogate", module, 2, shape, results, device)
            self.input_floats = 2 * self.features
            self.row_floats = _MODULE_FLOATS_A_FEATURE * self.features

    def encode(self, name: str, x: Rows) -> Array:
        return place(self.encoder.encode(name, x), self.device)

    def inputs(self, features: Array, masks: Array) -> Array:
        """`masks` is (rows, players), where each row of `features` has the same number in turn."""
        shown = masks if self._is_direct else stook.take(masks, self._owners, axis=1)
        kept = _hide(shown.reshape(len(features), -1, self.features), features[:, None])
        return self.network.inputs(kept.reshape(shown.shape), shown if self.is_module else masks)

    def predict(self, features: Array, masks: Array) -> Array:
        """(masks, outputs), before the shift and scale."""
        each = len(masks) // len(features)
        return self._linked(
            self.inputs(features[rows], masks[rows.start * each : rows.stop * each])
            for rows in blocks(len(features), each * self.row_floats)
        )

    def predict_at(self, features: Array, masks: Array, rows: NDArray) -> Array:
        """The same for features[rows], which should come in runs of the same row."""
        network = self.network
        if isinstance(network, Perceptron) and network.is_small:
            return self.link.predict(network.predict_masked(features, masks, rows, self._owners))
        return self._linked(
            self.inputs(stook.take(features, rows[part], axis=0), masks[part])
            for part in blocks(len(rows), self.row_floats)
        )

    def _linked(self, inputs: Iterable[Array]) -> Array:
        parts = list(map(self.network.predict, inputs))
        return self.link.predict(parts[0] if len(parts) == 1 else stook.concatenate(parts))

    def base(self, name: str) -> NDArray:
        """(1, outputs): the worth of no players."""
        blank = place(np.zeros((1, self.features), np.float32), self.device)
        return self.worth(name, blank, np.zeros((1, self.players.number)))

    def worth(
        self, name: str, features: Array, masks: NDArray, rows: NDArray | None = None
    ) -> NDArray:
        """Either of those in the model's units, with the masks and the result on the host."""
        given = features, place(masks.astype(np.float32), self.device)
        found = np.asarray(self.predict(*given) if rows is None else self.predict_at(*given, rows))
        if not np.isfinite(found).all():
            raise ValueError(
                f"{name}: the surrogate's network returned NaN; did a row show it one?"
            )
        return np.asarray(found.astype(np.float64) * self.about.scale + self.about.shift)


class Link(NamedTuple):
    """Each link is its loss's own, so the gradient for the logits is prediction - target."""

    predict: Callable[[Array], Array]
    losses: Callable[[Array, Array], Array]  # of logits and targets; the sum is what counts


@stook.fuse
def _sigmoid(logit: Array) -> Array:
    return 0.5 + 0.5 * stook.tanh(0.5 * logit)


@stook.fuse
def _divergence(log_q: Array, p: Array) -> Array:
    return p * (stook.log(stook.maximum(p, _TINY)) - log_q)


@stook.fuse
def _binary_divergence(logit: Array, p: Array) -> Array:
    log_q = stook.minimum(logit, 0) - stook.log(1 + stook.exp(-stook.abs(logit)))
    return _divergence(log_q, p) + _divergence(log_q - logit, 1 - p)


LINKS = {
    "softmax": Link(stook.softmax, lambda logits, p: _divergence(stook.log_softmax(logits), p)),
    "sigmoid": Link(_sigmoid, _binary_divergence),
    "identity": Link(lambda logits: logits, stook.fuse(lambda a, b: (a - b) * (a - b))),
}


def choose_link(name: str, loss: str, outputs: NDArray) -> str:
    """One output within 0 and 1 is the probability of one class of two, unless it barely moves."""
    low, high, sums = outputs.min(), outputs.max(), outputs.sum(axis=1)
    is_single, is_narrow = outputs.shape[1] == 1, high - low < _SLACK
    are_probabilities = low >= 0 and high <= 1 and (is_single or np.abs(sums - 1).max() <= _SLACK)
    if loss == "kl" and not are_probabilities:
        raise ValueError(
            f'{name}: loss "kl" needs probabilities, but the model returned values from '
            f"{low:.4g} to {high:.4g}, with sums from {sums.min():.4g} to {sums.max():.4g}; "
            'apply a softmax, or use "mse"'
        )
    if loss == "mse" or not are_probabilities or (loss == "auto" and is_single and is_narrow):
        return "identity"
    return "sigmoid" if is_single else "softmax"
