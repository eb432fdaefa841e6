"""The built-in network: a perceptron on stook's operations, with its gradients written out."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

import stook
from stook.core.operation import CACHE_LINE, Array, NDArray
from stook.random import Generator
from stook.shapley.options import Seed

BETAS, EPSILON = (0.9, 0.999), 1e-8
_LINE_FLOATS = CACHE_LINE // 4


class Network(Protocol):
    """Arrays are float32 on the network's device: ndarrays on the CPU, else `stook.Array`s."""

    device: str

    def inputs(self, *parts: Array) -> Array:
        """What `predict` and `forward` take, from parts of shape (rows, any). It can be sliced."""

    def predict(self, inputs: Array) -> Array:
        """(rows, outputs). Safe from many threads."""

    def start(self, rows: int) -> None:
        """Begins training on batches of `rows`, with a new optimiser."""

    def forward(self, inputs: Array) -> Array:
        """As `predict`, for one training batch. The result lasts until the next call."""

    def learn(self, gradient: Array, rate: float) -> None:
        """One step of Adam, given any fixed multiple of the gradient for what `forward` gave."""

    def snapshot(self) -> Any:
        """A copy of the weights that stays on the device."""

    def restore(self, snapshot: Any) -> None: ...

    def arrays(self) -> dict[str, NDArray]:
        """The weights, to be saved."""

    def assign(self, arrays: Mapping[str, NDArray]) -> None: ...


def place(array: NDArray, device: str) -> Array:
    """A step is many small calls, and on the CPU those on ndarrays are the quickest."""
    return array if device == "cpu" else stook.asarray(array, device=device)


def filled(shape: tuple[int, ...], value: float, device: str) -> Array:
    """On the CPU it starts on a cache line, which saves a tenth of a training step."""
    if device != "cpu":
        return stook.full(shape, value, np.float32, device=device)
    memory = np.full(math.prod(shape) + _LINE_FLOATS, value, np.float32)
    start = -memory.ctypes.data // memory.itemsize % _LINE_FLOATS
    return memory[start : start + math.prod(shape)].reshape(shape)


def generator_on(device: str, seed: Seed) -> Generator:
    return Generator(seed, like=None if device == "cpu" else stook.empty(0, device=device))


# The gradient before an activation, from the one after it and the activation's result.
_THROUGH = {
    "relu": stook.fuse(lambda gradient, y: stook.where(y > 0, gradient, 0)),
    "elu": stook.fuse(lambda gradient, y: gradient + gradient * stook.minimum(y, 0)),
}


@stook.fuse
def _adam(weights: Any, gradient: Any, mean: Any, square: Any, rate: Any, epsilon: Any) -> Any:
    """The averages are kept as plain decaying sums; `rate` and `epsilon` make up for that."""
    gradient = gradient + epsilon * epsilon  # or a dead unit's sums would decay to slow denormals
    mean, square = BETAS[0] * mean + gradient, BETAS[1] * square + gradient * gradient
    return weights - rate * mean / (stook.sqrt(square) + epsilon), mean, square


class Perceptron:
    """A layer is one matrix whose last row is its bias, and its input ends with a column of ones.

    So one product gives a layer's whole gradient. All the matrices lie in one array, and so do
    their gradients, so Adam is one kernel.
    """

    def __init__(self, sizes: Sequence[int], activation: str, device: str, seed: Seed) -> None:
        self.device, self._activation = device, activation
        self._shapes = [(inputs + 1, outputs) for inputs, outputs in itertools.pairwise(sizes)]
        generator = Generator(seed)
        drawn = [
            (2 * generator.random(rows * columns) - 1) / math.sqrt(rows - 1)
            for rows, columns in self._shapes
        ]
        self._weights = filled((weight_count(sizes),), 0, device)
        self.restore(place(np.concatenate(drawn), device))
        self._layers = self._cut(self._weights)

    def _cut(self, flat: Array) -> list[Array]:
        ends = itertools.accumulate(map(math.prod, self._shapes))
        return [
            flat[end - math.prod(shape) : end].reshape(shape)
            for shape, end in zip(self._shapes, ends, strict=True)
        ]

    def inputs(self, *parts: Array) -> Array:
        return stook.concatenate([*parts, filled((len(parts[0]), 1), 1, self.device)], axis=1)

    def predict(self, inputs: Array) -> Array:
        x = inputs
        for number, layer in enumerate(self._layers, 1):
            weights, bias = (layer, None) if number == 1 else (layer[:-1], layer[-1])
            activation = self._activation if number < len(self._layers) else None
            x = stook.matmul(x, weights, bias=bias, activation=activation)
        return x

    def start(self, rows: int) -> None:
        self._steps = 0
        self._gradient, self._mean, self._square = (
            filled(self._weights.shape, 0, self.device) for _ in range(3)
        )
        self._gradients = self._cut(self._gradient)
        self._transposed = [layer[:-1].T for layer in self._layers[1:]]
        self._hidden, self._with_ones = [], []
        for _, width in self._shapes[:-1]:
            padded = filled((rows, width - width % _LINE_FLOATS + _LINE_FLOATS), 1, self.device)
            self._hidden.append(padded[:, :width])
            self._with_ones.append(padded[:, : width + 1])
        self._with_ones_transposed = [each.T for each in self._with_ones]

    def forward(self, inputs: Array) -> Array:
        self._inputs = x = inputs
        for layer, hidden, with_ones in zip(
            self._layers, self._hidden, self._with_ones, strict=False
        ):
            stook.matmul(x, layer, activation=self._activation, out=hidden)
            x = with_ones
        return stook.matmul(x, self._layers[-1])

    def learn(self, gradient: Array, rate: float) -> None:
        through = _THROUGH[self._activation]
        for below in reversed(range(len(self._hidden))):
            stook.matmul(
                self._with_ones_transposed[below], gradient, out=self._gradients[below + 1]
            )
            gradient = through(stook.matmul(gradient, self._transposed[below]), self._hidden[below])
        stook.matmul(self._inputs.T, gradient, out=self._gradients[0])
        self._steps += 1
        to_mean, to_square = ((1 - beta) / (1 - beta**self._steps) for beta in BETAS)
        state, root = (self._weights, self._mean, self._square), to_square**-0.5
        _adam(
            state[0], self._gradient, *state[1:], rate * to_mean * root, EPSILON * root, out=state
        )

    def snapshot(self) -> Array:
        return self._weights.copy()

    def restore(self, snapshot: Array) -> None:
        self._weights[...] = snapshot

    def arrays(self) -> dict[str, NDArray]:
        return {"weights": np.array(self._weights)}

    def assign(self, arrays: Mapping[str, NDArray]) -> None:
        self.restore(place(arrays["weights"].astype(np.float32), self.device))


def weight_count(sizes: Sequence[int]) -> int:
    return sum((inputs + 1) * outputs for inputs, outputs in itertools.pairwise(sizes))
