"""A network that learns to give a surrogate's Shapley values in one pass."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from stook.core.operation import Array, NDArray
from stook.core.public import never_compiled, profiled_as
from stook.random import Generator
from stook.random.streams import as_seed, numbers_of
from stook.shapley.data.rows import Rows
from stook.shapley.explanation import Explanation
from stook.shapley.fastshap import files, trainer
from stook.shapley.fastshap.errors import pairs_for, squared_errors
from stook.shapley.fastshap.networks import (
    Module,
    Network,
    Perceptron,
    check_module,
    constants,
    device_for,
    is_tracked,
)
from stook.shapley.fastshap.predictor import Fitted
from stook.shapley.fastshap.surrogate import Surrogate, fitted_of
from stook.shapley.fastshap.tasks import Attribution, raw_values
from stook.shapley.fastshap.trainer import Settings, blocks
from stook.shapley.options import as_positive, check_memory, progress_bar
from stook.shapley.solution import dense_explanation

# `error` comes from this many rows. Their masks are a share of those that training took.
_CHECKED_ROWS, _CHECK_SHARE = 32, 1 / 16


class _Trained(NamedTuple):
    network: Network
    surrogate: Fitted  # to notice if that is fitted again
    units: NDArray  # for each output, what 1 from the network is worth to the surrogate
    std_errors: NDArray  # (players, outputs): the root mean square error on the checked rows
    constants: tuple[Array, ...]  # the last two, for `tensors.explanation`

    @classmethod
    def of(cls, network: Network, fitted: Fitted, units: NDArray, errors: NDArray) -> _Trained:
        return cls(network, fitted, units, errors, constants(units * fitted.about.scale, errors))


class FastSHAP:
    """A network that gives a row's Shapley values under `surrogate`, in one forward pass.

    >>> x, model = np.random.default_rng(0).normal(size=(99, 4)), lambda x: x[:, 0]
    >>> surrogate = stook.shapley.Surrogate((16,), seed=0).fit(model, x, epochs=1)
    >>> explainer = stook.shapley.FastSHAP(surrogate, (16,), seed=0).fit(x, epochs=1)
    >>> explainer.explain(x[:3]).values.shape
    (3, 4)

    After `fit`, `error` says how far to trust it: the mean, over a few validation rows, of the
    squared distance from `explain`'s values over their squared length.

    Args:
        surrogate: The `Surrogate` whose values it learns.
        hidden: The widths of the built-in network's hidden layers.
        network: A PyTorch module to train instead. `network(x)` returns (rows, players, outputs).
        seed: Fixes the initial weights and the masks: an int or a tuple of ints.
    """

    __module__ = "stook.shapley"  # what pickles record

    def __init__(
        self,
        surrogate: Surrogate,
        hidden: tuple[int, ...] = (128, 128),
        *,
        network: Any = None,
        seed: int | tuple[int, ...] | None = None,
    ) -> None:
        name = "FastSHAP"
        if not isinstance(surrogate, Surrogate):
            raise TypeError(
                f"{name}: surrogate must be a Surrogate, not {type(surrogate).__name__}; "
                "try Surrogate().fit(model, x_train)"
            )
        check_module(name, "network", network)
        device_for(name, surrogate.device, network)
        self.surrogate, self.network = surrogate, network
        self.hidden, self._seed = trainer.as_widths(name, hidden), numbers_of(as_seed(name, seed))
        self.history: list[float] = []
        self.error: float | None = None
        self._trained: _Trained | None = None

    @never_compiled
    def fit(
        self,
        x_train: Any,
        x_val: Any = None,
        *,
        epochs: int = 200,
        batch_size: int = 32,
        samples: int = 32,
        paired: bool = True,
        learning_rate: float = 1e-3,
        patience: int = 10,
        progress: bool | None = None,
    ) -> FastSHAP:
        """Learn the surrogate's Shapley values from random masks, and return this explainer.

        >>> x, model = np.random.default_rng(0).normal(size=(99, 4)), lambda x: x[:, 0]
        >>> surrogate = stook.shapley.Surrogate((16,)).fit(model, x, epochs=1)
        >>> len(stook.shapley.FastSHAP(surrogate, (16,)).fit(x, epochs=2).history)
        2

        Args:
            x_train: The training rows: an array, a tensor or a frame.
            x_val: The validation rows; by default, a tenth of `x_train` is held out.
            epochs: The most passes over the training rows.
            batch_size: The number of rows in one training step.
            samples: The number of masks for each row in a step.
            paired: Whether half of the masks are the complements of the others.
            learning_rate: Adam's first learning rate.
            patience: Training stops after so many epochs with no better validation loss.
            progress: Whether to show a progress bar; by default, in a terminal or a notebook.
        """
        name = "FastSHAP.fit"
        fitted = fitted_of(name, self.surrogate)
        settings = Settings.checked(name, epochs, batch_size, learning_rate, patience, progress)
        samples = as_positive(name, "samples", samples)
        if paired and samples % 2:
            raise ValueError(f"{name}: samples is {samples}, but must be even when paired")
        if fitted.players.number < 2:
            raise ValueError(f"{name}: there is 1 player, but there must be 2 or more")
        rows = fitted.encoder.as_rows(name, "x_train", x_train)
        parts = trainer.split(name, rows, x_val, fitted.encoder, self._seed)
        network = self._new_network(fitted)
        task = Attribution(fitted, network, parts, settings.batch_size, samples, paired, self._seed)
        history = trainer.train(name, task, settings, self._seed)
        # Stored before the check, so that a Ctrl-C there loses nothing.
        unknown = np.full((fitted.players.number, fitted.outputs), math.nan)
        self._trained = _Trained.of(network, fitted, task.units, unknown)
        self.history, self.error = history, None
        try:
            self._check(self._trained, parts[1], len(history) * len(parts[0]) * samples, progress)
        except KeyboardInterrupt:
            warnings.warn(f"{name}: interrupted before `error` was measured", stacklevel=3)
        return self

    def _sizes(self, fitted: Fitted) -> tuple[int, ...]:
        return fitted.features, *self.hidden, fitted.outputs * fitted.players.number

    def _new_network(self, fitted: Fitted) -> Network:
        if self.network is None:
            seed = (*self._seed, trainer.WEIGHTS)
            return Perceptron(self._sizes(fitted), "relu", fitted.device, seed)
        players, outputs = fitted.players.number, fitted.outputs
        results = [(players, outputs), *[(players,)] * (outputs == 1)]
        shape = fitted.encoder.network_shape
        return Module("FastSHAP", self.network, 1, shape, results, fitted.device)

    def _check(self, trained: _Trained, validation: Rows, masks: int, progress: Any) -> None:
        name, fitted = "FastSHAP.fit", trained.surrogate
        generator = Generator((*self._seed, trainer.CHECK))
        chosen = generator.sample(1, len(validation), min(_CHECKED_ROWS, len(validation)))
        x, players = validation[chosen[0]], fitted.players.number
        features, values, found = fitted.encode(name, x), self._values(name, x), []
        pairs = pairs_for(_CHECK_SHARE * masks / _CHECKED_ROWS, players)
        with progress_bar(progress, "measuring the error", len(x)) as advance:
            for rows in blocks(len(x), 2 * pairs * max(players, fitted.outputs)):
                found.append(squared_errors(fitted, features[rows], values[rows], pairs, generator))
                advance(rows.stop - rows.start)
        squares, lengths = map(np.concatenate, zip(*found, strict=True))
        misses = (squares / fitted.about.scale**2).sum(axis=(1, 2))
        self.error = max(0.0, float(np.mean(misses / np.maximum(lengths, 1e-37))))
        self._trained = _Trained.of(*trained[:3], np.sqrt(squares.mean(axis=0).clip(0)))

    def _ready(self, name: str) -> _Trained:
        if self._trained is None:
            raise ValueError(f"{name}: the explainer is not fitted; call its fit(x_train) first")
        if self._trained.surrogate is not self.surrogate._fitted:
            raise ValueError(f"{name}: the surrogate was fitted again; fit the explainer again too")
        return self._trained

    def explain(self, x: Any) -> Explanation:
        """Shapley values that sum to the surrogate's prediction minus its base value.

        >>> x, model = np.random.default_rng(0).normal(size=(99, 4)), lambda x: x[:, 0]
        >>> surrogate = stook.shapley.Surrogate((16,)).fit(model, x, epochs=1)
        >>> stook.shapley.FastSHAP(surrogate, (16,)).fit(x, epochs=1).explain(x[:3])
        Explanation(rows=3, players=4)

        `std_errors` has each player's root mean square error on the rows that gave `error`.

        Args:
            x: The rows to explain, with the columns of the training rows. A tensor gets gradients.
        """
        name = "FastSHAP.explain"
        network, fitted, _, _, own = self._ready(name)
        if not is_tracked(x, has_categories=bool(fitted.encoder.categories)):
            return self._on_host(name, x)
        from stook.shapley.fastshap import tensors

        rows = tensors.as_rows(name, fitted.encoder, x)
        return tensors.explanation(fitted, network, own, rows)

    @never_compiled
    @profiled_as("FastSHAP.explain")
    def _on_host(self, name: str, x: Any) -> Explanation:
        _, fitted, _, std_errors, _ = self._ready(name)
        rows = fitted.encoder.as_rows(name, "x", x)
        check_memory(name, "the result", 2 * len(rows) * std_errors.nbytes)
        values, bases = self._values(name, rows), np.tile(fitted.base(name), (len(rows), 1))
        errors, evaluations = np.tile(std_errors, (len(rows), 1, 1)), np.zeros(len(rows), np.int64)
        shape = fitted.about.output_shape
        return dense_explanation(rows, fitted.players, shape, evaluations, values, bases, errors)

    def _values(self, name: str, rows: Rows) -> NDArray:
        network, fitted, units, std_errors, _ = self._ready(name)
        values, base = np.empty((len(rows), *std_errors.shape)), fitted.base(name)
        scale = units * fitted.about.scale
        for block in blocks(len(rows), fitted.input_floats):
            features = fitted.encode(name, rows[block])
            raw = np.asarray(raw_values(fitted, network, features)).mT * scale
            whole = fitted.worth(name, features, np.ones((len(features), fitted.players.number)))
            values[block] = raw + (whole - base - raw.sum(axis=1))[:, None] / raw.shape[1]
        if not np.isfinite(values).all():
            raise ValueError(f"{name}: the network returned NaN; does a row have one?")
        return values

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the explainer and its surrogate to an `.npz` file, for `stook.shapley.load`.

        >>> x, model = np.random.default_rng(0).normal(size=(99, 4)), lambda x: x[:, 0]
        >>> surrogate = stook.shapley.Surrogate((16,)).fit(model, x, epochs=1)
        >>> stook.shapley.FastSHAP(surrogate, (16,)).fit(x, epochs=1).save("explainer.npz")

        Args:
            path: The file's name. The file is replaced whole or not at all.
        """
        trained = self._ready("FastSHAP.save")
        surrogate = self.surrogate._record(trained.surrogate)
        files.write(path, {"surrogate": surrogate, "explainer": self._record(trained)})

    def _record(self, trained: _Trained) -> files.Record:
        facts = {
            "hidden": self.hidden if self.network is None else None,
            "seed": self._seed,
            "history": self.history,
            "error": self.error,
            "units": trained.units.tolist(),
            "std_errors": trained.std_errors.tolist(),
        }
        return files.Record(facts, trained.network.arrays())

    def _adopt(self, record: files.Record) -> None:
        facts, fitted = record.facts, fitted_of("load", self.surrogate)
        std_errors = np.array(facts["std_errors"], np.float64)
        files.require(std_errors.shape == (fitted.players.number, fitted.outputs), "errors")
        if self.network is None:
            files.require_weights(record, self._sizes(fitted))
        units = np.full(fitted.outputs, facts.get("units", 1), np.float64)
        self._trained = _Trained.of(self._new_network(fitted), fitted, units, std_errors)
        self._trained.network.assign(record.arrays)
        self.history, self.error = list(map(float, facts["history"])), facts["error"]

    def __getstate__(self) -> tuple[int, dict[str, Any], Any]:
        record = self._trained and tuple(self._record(self._ready("pickle")))
        options = {"surrogate": self.surrogate, "hidden": self.hidden, "network": self.network}
        return files.FORMAT, options | {"seed": self._seed}, record

    def __setstate__(self, state: tuple[int, Mapping[str, Any], Any]) -> None:
        files.check_format("unpickle", state[0])
        FastSHAP.__init__(self, **state[1])
        if state[2]:
            self._adopt(files.Record(*state[2]))


def load(
    path: str | os.PathLike[str],
    *,
    network: Any = None,
    surrogate_network: Any = None,
    device: str | None = None,
) -> Any:
    """Read a saved `FastSHAP` or `Surrogate`. No code in the file is run.

    >>> x, model = np.random.default_rng(0).normal(size=(99, 4)), lambda x: x[:, 0]
    >>> stook.shapley.Surrogate((16,)).fit(model, x, epochs=1).save("surrogate.npz")
    >>> stook.shapley.load("surrogate.npz").hidden
    (16,)

    Args:
        path: The file's name.
        network: If it was saved with a PyTorch module, a new one like it, to receive the weights.
        surrogate_network: The same for an explainer's surrogate.
        device: Where to predict; by default the CPU, or where the modules are.
    """
    records = files.read(path)
    if "explainer" not in records and surrogate_network is None:
        network, surrogate_network = None, network
    check_module("load", "network", network)
    check_module("load", "surrogate_network", surrogate_network)
    device = device_for("load", device, network if surrogate_network is None else surrogate_network)
    try:
        options = _options(records["surrogate"], "surrogate_network", surrogate_network)
        surrogate = Surrogate(**options, device=device)
        surrogate._adopt(records["surrogate"])
        if "explainer" not in records:
            return surrogate
        explainer = FastSHAP(surrogate, **_options(records["explainer"], "network", network))
        explainer._adopt(records["explainer"])
    except (KeyError, IndexError, TypeError, OverflowError) as error:
        raise ValueError(f"load: {path} is damaged ({error!r})") from None
    except ValueError as error:
        raise ValueError(f"load: {path}: {error}") from None
    return explainer


def _options(record: files.Record, what: str, module: Any) -> dict[str, Any]:
    hidden = record.facts["hidden"]
    if hidden is None and module is None:
        raise ValueError(f"it has the weights of a PyTorch module; pass one like it as {what}=")
    if hidden is not None and module is not None:
        raise ValueError(f"it has a built-in network, so it takes no {what}=")
    return {"hidden": hidden or (), "network": module, "seed": tuple(record.facts["seed"])}
