"""The networks that can be trained: a perceptron with gradients by hand, or a user's module."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

import stook
from stook.core import intake
from stook.core.arrays.ndarrays import aligned_empty
from stook.core.dispatch import invoke
from stook.core.operation import Array, NDArray, Shape
from stook.random import Generator
from stook.shapley.fastshap.cpu import BETAS, adam
from stook.shapley.fastshap.operation import LEARN, PREDICT, TRACE, Layout, pitch
from stook.shapley.options import Seed

EPSILON = 1e-8
# On the CPU, weights that stay in the second cache go through all the layers in one call. So does a
# training step of up to so many multiplications a pass; a longer one repays `matmul`'s threads.
_SMALL_WEIGHTS, _SMALL_STEP = 1 << 17, 1 << 22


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
    array = aligned_empty(math.prod(shape), np.float32).reshape(shape)
    array.fill(value)
    return array


def generator_on(device: str, seed: Seed) -> Generator:
    return Generator(seed, like=None if device == "cpu" else stook.empty(0, device=device))


# The gradient before an activation, from the one after it and the activation's result.
_THROUGH = {
    "relu": stook.fuse(lambda gradient, y: stook.where(y > 0, gradient, 0)),
    "elu": stook.fuse(lambda gradient, y: gradient + gradient * stook.minimum(y, 0)),
}
_adam = stook.fuse(lambda *operands: adam(stook.sqrt, *operands))


class Perceptron:
    """A layer is one matrix whose last row is its bias, and its input ends with a column of ones.

    So one product gives a layer's whole gradient. All the matrices lie in one array, and so do
    their gradients, so Adam is one kernel.
    """

    def __init__(self, sizes: Sequence[int], activation: str, device: str, seed: Seed) -> None:
        self.device, self.layout = device, Layout(tuple(sizes), activation)
        self.state = filled((3, self.layout.starts[-1]), 0, device)  # with Adam's two averages
        self.weights = self.state[0]
        self.layers = _cut(self.weights, self.layout)
        self.is_small = device == "cpu" and self.weights.size <= _SMALL_WEIGHTS
        generator = Generator(seed)
        drawn = [
            (2 * generator.random(rows * columns) - 1) / math.sqrt(rows - 1)
            for rows, columns in self.layout.shapes
        ]
        self.assign({"weights": np.concatenate(drawn)})

    def inputs(self, *parts: Array) -> Array:
        return stook.concatenate([*parts, filled((len(parts[0]), 1), 1, self.device)], axis=1)

    def predict(self, inputs: Array) -> Array:
        if self.is_small:
            return invoke(PREDICT, (self.layout,), (self.weights, inputs))
        x = inputs
        for number, layer in enumerate(self.layers, 1):
            weights, bias = (layer, None) if number == 1 else (layer[:-1], layer[-1])
            activation = self.layout.activation if number < len(self.layers) else None
            x = stook.matmul(x, weights, bias=bias, activation=activation)
        return x

    def predict_masked(
        self, features: NDArray, masks: NDArray, rows: NDArray, owners: NDArray
    ) -> Array:
        """`predict` on finite features[rows] under masks of 0 and 1, and those. If `is_small`."""
        return invoke(PREDICT, (self.layout,), (self.weights, features, masks, rows, owners))

    def start(self, rows: int) -> None:
        is_small = self.is_small and rows * self.weights.size <= _SMALL_STEP
        self._passes = _WholePasses(self) if is_small else _LayeredPasses(self, rows)
        self.state[1:], self._steps = 0, 0

    def forward(self, inputs: Array) -> Array:
        return self._passes.forward(inputs)

    def learn(self, gradient: Array, rate: float) -> None:
        self._steps += 1
        to_mean, to_square = ((1 - beta) / (1 - beta**self._steps) for beta in BETAS)
        root = to_square**-0.5
        self._passes.learn(gradient, rate * to_mean * root, EPSILON * root)

    def snapshot(self) -> Array:
        return self.weights.copy()

    def restore(self, snapshot: Array) -> None:
        self.weights[...] = snapshot
        self.constants = constants(*_cut(np.asarray(self.weights), self.layout))  # on the host

    def arrays(self) -> dict[str, NDArray]:
        layers = _cut(np.asarray(self.weights), self.layout)
        return {"weights": np.concatenate([layer.ravel() for layer in layers])}

    def assign(self, arrays: Mapping[str, NDArray]) -> None:
        padded, start = np.zeros(self.weights.shape, np.float32), 0
        for layer in _cut(padded, self.layout):
            layer[...] = arrays["weights"][start : start + layer.size].reshape(layer.shape)
            start += layer.size
        self.restore(place(padded, self.device))


def _cut(flat: Array, layout: Layout) -> list[Array]:
    return [
        flat[start : start + rows * pitch(width)].reshape(rows, pitch(width))[:, :width]
        for start, (rows, width) in zip(layout.starts, layout.shapes, strict=False)
    ]


class _WholePasses:
    """Each pass is one call."""

    def __init__(self, network: Perceptron) -> None:
        self._weights, self._state = network.weights, network.state
        self._options, self._rates = (network.layout,), np.empty(2, np.float32)
        start = network.layout.columns[-2]
        self._outputs = np.s_[:, start : start + network.layout.sizes[-1]]

    def forward(self, inputs: Array) -> Array:
        self._inputs, self._trace = inputs, invoke(TRACE, self._options, (self._weights, inputs))
        return self._trace[self._outputs]

    def learn(self, gradient: Array, rate: float, epsilon: float) -> None:
        self._rates[0], self._rates[1] = rate, epsilon
        operands = self._state, self._inputs, self._trace, gradient, self._rates
        invoke(LEARN, self._options, operands, self._state)


class _LayeredPasses:
    """The same from a product or two for each layer, on any device."""

    def __init__(self, network: Perceptron, rows: int) -> None:
        self._layers, self._activation = network.layers, network.layout.activation
        self._state = tuple(network.state[part] for part in range(3))
        self._gradient = filled(network.weights.shape, 0, network.device)
        self._gradients = _cut(self._gradient, network.layout)
        self._transposed = [layer[:-1].T for layer in self._layers[1:]]
        self._hidden, self._with_ones = [], []
        for width in network.layout.sizes[1:-1]:
            padded = filled((rows, pitch(width + 1)), 1, network.device)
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

    def learn(self, gradient: Array, rate: float, epsilon: float) -> None:
        through = _THROUGH[self._activation]
        for below in reversed(range(len(self._hidden))):
            stook.matmul(
                self._with_ones_transposed[below], gradient, out=self._gradients[below + 1]
            )
            gradient = through(stook.matmul(gradient, self._transposed[below]), self._hidden[below])
        stook.matmul(self._inputs.T, gradient, out=self._gradients[0])
        state = self._state
        _adam(state[0], self._gradient, *state[1:], rate, epsilon, out=state)


def is_tracked(x: Any, *others: Any, has_categories: bool) -> bool:
    """Whether the call must be made of operations on tensors. Categories cannot be."""
    if not intake.is_tensor(x):
        return False
    if "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
        return x.requires_grad or not has_categories
    return intake.needs_rules(x, *others)


def constants(*arrays: NDArray) -> tuple[Array, ...]:
    """Tensors, if PyTorch is loaded: it cannot compile `torch.func.grad` over a NumPy array."""
    if (torch := sys.modules.get("torch")) is None:
        return arrays
    with torch.inference_mode(False):  # or autograd could not save them
        # `torch.export.save` fails on an empty tensor from NumPy.
        return tuple(t if t.numel() else t.clone() for t in map(torch.from_numpy, arrays))


def check_module(name: str, what: str, module: Any) -> None:
    torch = sys.modules.get("torch")
    if module is not None and (torch is None or not isinstance(module, torch.nn.Module)):
        raise TypeError(f"{name}: {what} must be a torch.nn.Module, not {type(module).__name__}")


def device_for(name: str, device: str | None, module: Any) -> str:
    """The device's full name. By default it is where the module is, or the CPU."""
    if device is None:
        first = None if module is None else next(module.parameters(), None)
        device = "cpu" if first is None else str(first.device)
    found = stook.empty(0, device=device).device
    is_usable = module is None or found == "cpu"
    if not (is_usable or (found.startswith("cuda") and sys.modules["torch"].cuda.is_available())):
        raise ValueError(f"{name}: PyTorch cannot run a network on {found} here")
    return found


class Module:
    """A user's PyTorch module as a `Network`. It shares memory with the loop's arrays.

    The module takes `parts` tensors with rows of `shape`, and returns one of `results`.
    Results that are (rows, players, outputs) become (rows, outputs * players).
    """

    def __init__(
        self,
        name: str,
        module: Any,
        parts: int,
        shape: Shape,
        results: Sequence[Shape],
        device: str,
    ) -> None:
        self._name, self._shape, self._results = name, shape, results
        self._torch, self.device = sys.modules["torch"], device
        self._module = module.to(device).eval()
        first = next(module.parameters(), None)
        self._dtype = self._torch.float32 if first is None else first.dtype
        if any(map(self._torch.nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
            self.predict(filled((2, parts, math.prod(shape)), 0, device))  # which gives it weights

    def inputs(self, *parts: Array) -> Array:
        return stook.concatenate([part[None] for part in parts]).transpose(1, 0, 2)

    def _call(self, inputs: Array) -> Any:
        torch = self._torch
        tensor = torch.from_numpy(inputs) if self.device == "cpu" else torch.from_dlpack(inputs)
        return self.on_tensors(tensor.unbind(1))

    def on_tensors(self, flat: Sequence[Any]) -> Any:
        torch, rows = self._torch, flat[0].shape[0]
        parts = [part.reshape(rows, *self._shape).to(self._dtype) for part in flat]
        try:
            result = self._module(*parts)
        except RuntimeError as error:
            error.add_note(f"{self._name} gives its network rows of shape {self._shape}")
            raise
        wanted = [(rows, *shape) for shape in self._results]
        if rows == 1 and torch.is_tensor(result) and result.shape in self._results:
            result = result[None]  # a network that ends with squeeze()
        if not torch.is_tensor(result) or result.shape not in wanted:
            found = tuple(result.shape) if torch.is_tensor(result) else type(result).__name__
            raise ValueError(
                f"{self._name}: the network returned {found} for {rows} rows, but must return "
                f"a tensor of shape {' or '.join(map(str, wanted))}"
            )
        ordered = result.mT if result.ndim == 3 else result
        return ordered.reshape(rows, math.prod(result.shape[1:])).float()

    def _as_array(self, tensor: Any) -> Array:
        array = stook.asarray(tensor.detach())
        return np.asarray(array) if self.device == "cpu" else array

    def stop_training(self) -> None:
        if self._module.training:
            self._module.eval()

    def predict(self, inputs: Array) -> Array:
        self.stop_training()
        with self._torch.no_grad():
            return self._as_array(self._call(inputs))

    def start(self, rows: int) -> None:
        weights = [each for each in self._module.parameters() if each.requires_grad]
        if not weights:
            raise ValueError(f"{self._name}: the network has no parameters to train")
        self._optimiser = self._torch.optim.Adam(weights, betas=BETAS, eps=EPSILON, fused=True)

    def forward(self, inputs: Array) -> Array:
        if not self._module.training:
            self._module.train()
        with self._torch.enable_grad():
            self._result = self._call(inputs)
        return self._as_array(self._result)

    def learn(self, gradient: Array, rate: float) -> None:
        self._optimiser.param_groups[0]["lr"] = rate
        self._optimiser.zero_grad()
        self._result.backward(self._torch.from_dlpack(gradient))
        self._optimiser.step()

    def snapshot(self) -> dict[str, Any]:
        return {key: tensor.detach().clone() for key, tensor in self._module.state_dict().items()}

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        self._module.load_state_dict(snapshot)
        self._module.eval()

    def arrays(self) -> dict[str, NDArray]:
        """NumPy has no bfloat16 of its own."""
        return {
            key: (tensor.float() if tensor.dtype == self._torch.bfloat16 else tensor).cpu().numpy()
            for key, tensor in self.snapshot().items()
        }

    def assign(self, arrays: Mapping[str, NDArray]) -> None:
        own = {key: tuple(tensor.shape) for key, tensor in self._module.state_dict().items()}
        saved = {key: array.shape for key, array in arrays.items()}
        for key in sorted(own.keys() | saved.keys()):
            if own.get(key) != saved.get(key):
                raise ValueError(
                    f"the network given is not the one that was saved: {key!r} has shape "
                    f"{own.get(key)} in it, but {saved.get(key)} in the file"
                )
        self.restore({key: self._torch.tensor(array) for key, array in arrays.items()})
