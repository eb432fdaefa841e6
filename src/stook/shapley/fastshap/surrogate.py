"""A network that learns what a model predicts when only some players are shown."""

# mypy: no-warn-return-any
from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from stook.core.annotations import ArrayLike, Kind
from stook.core.arguments import check_choice
from stook.core.operation import Array, NDArray, Shape
from stook.core.public import never_compiled, profiled_as
from stook.random.streams import as_seed, numbers_of
from stook.shapley.data import pandas_frames
from stook.shapley.data.intake import as_rows
from stook.shapley.data.models import READS_BATCH, Model, in_eval_mode
from stook.shapley.data.players import Players, as_players
from stook.shapley.data.rows import Rows, on_host
from stook.shapley.estimation.games import Game, MaskedModel, Play, Subgames
from stook.shapley.fastshap import files, trainer
from stook.shapley.fastshap.encoder import Encoder, moments
from stook.shapley.fastshap.networks import (
    check_module,
    device_for,
    is_tracked,
    place,
)
from stook.shapley.fastshap.predictor import Description, Fitted, choose_link
from stook.shapley.fastshap.tasks import Imitation
from stook.shapley.fastshap.trainer import Settings
from stook.shapley.options import as_positive, check_memory, slices

_CHECKED_ROWS = 32  # which the model is asked about twice
_SCALE_LIMIT = 1e140  # of the outputs, and of their inverse: losses are in their squares


class Surrogate(MaskedModel):
    """A network that predicts a model's mean output, given only the players that a mask shows.

    >>> x, model = np.random.default_rng(0).normal(size=(99, 4)), lambda x: x[:, 0]
    >>> surrogate = stook.shapley.Surrogate((16,), seed=0).fit(model, x, epochs=1)
    >>> surrogate(x[:3], masks=[1, 0, 1, 1]).shape
    (3,)

    Args:
        hidden: The widths of the built-in network's hidden layers.
        groups: Columns that count as one player, as in `explain`.
        network: A PyTorch module to train instead. `network(x, mask)` returns logits, where hidden
            entries of `x` are 0 and `mask` has its shape.
        device: Where to train and predict; by default the CPU, or where `network` is.
        seed: Fixes the initial weights and the masks: an int or a tuple of ints.
    """

    __module__ = "stook.shapley"  # what pickles record

    def __init__(
        self,
        hidden: tuple[int, ...] = (128, 128),
        *,
        groups: Any = None,
        network: Any = None,
        device: str | None = None,
        seed: int | tuple[int, ...] | None = None,
    ) -> None:
        name = "Surrogate"
        check_module(name, "network", network)
        self.hidden, self.network = trainer.as_widths(name, hidden), network
        self.device = device_for(name, device, network)
        self.history: list[float] = []
        self._groups, self._seed = groups, numbers_of(as_seed(name, seed))
        self._fitted: Fitted | None = None

    @never_compiled
    def fit(
        self,
        model: Any,
        x_train: Any,
        x_val: Any = None,
        *,
        epochs: int = 100,
        batch_size: int = 64,
        loss: str = "auto",
        learning_rate: float = 1e-3,
        patience: int = 10,
        check: bool = True,
        progress: bool | None = None,
    ) -> Surrogate:
        """Learn `model`'s outputs from rows under random masks, and return this surrogate.

        >>> x, model = np.random.default_rng(0).normal(size=(99, 4)), lambda x: x[:, 0]
        >>> len(stook.shapley.Surrogate((16,)).fit(model, x, epochs=2).history)
        2

        It keeps the best epoch, also at Ctrl-C. `history` has each epoch's validation loss.

        Args:
            model: Any callable from rows to (rows,) or (rows, outputs).
            x_train: The training rows: an array, a tensor or a frame.
            x_val: The validation rows; by default, a tenth of `x_train` is held out.
            epochs: The most passes over the training rows.
            batch_size: The number of rows in one training step.
            loss: "kl" for probabilities, "mse" for anything else, or "auto" to choose by the
                outputs.
            learning_rate: Adam's first learning rate.
            patience: Training stops after so many epochs with no better validation loss.
            check: Whether to refuse a model that is random, or mixes its rows.
            progress: Whether to show a progress bar; by default, in a terminal or a notebook.
        """
        name = "Surrogate.fit"
        check_choice(name, "loss", loss, ("auto", "kl", "mse"))
        settings = Settings.checked(name, epochs, batch_size, learning_rate, patience, progress)
        rows = as_rows(name, "x_train", x_train)
        if isinstance(self._groups, Players):  # a loaded one's, which know only positions
            rows = fitted_of(name, self).encoder.as_rows(name, "x_train", x_train)
        players = as_players(name, self._groups, rows)
        encoder = Encoder.fit(name, rows, keeps_arrays=self.network is not None)
        parts = trainer.split(name, rows, x_val, encoder, self._seed)
        teacher = Model(name, model, rows, None)
        with in_eval_mode(model):
            outputs = [teacher.predict(part) for part in parts]
            if check:
                some = np.arange(min(len(parts[0]), _CHECKED_ROWS))[::-1].copy()
                again, own = teacher.predict(parts[0][some]), outputs[0][some]
                if fault := teacher.fault(own, again, READS_BATCH, (parts[0][some], again)):
                    raise ValueError(fault)

        link = choose_link(name, loss, np.concatenate(outputs))
        shift, scale = np.zeros(outputs[0].shape[1]), np.ones(outputs[0].shape[1])
        if link == "identity":
            shift, scale = moments(outputs[0])
        if scale.min() < 1 / _SCALE_LIMIT or scale.max() > _SCALE_LIMIT:
            raise ValueError(f"{name}: the model's outputs have the scale {scale}; rescale them")
        outputs = [(each - shift) / scale for each in outputs]
        about = Description(encoder, players, link, teacher.output_shape or (), shift, scale)
        fitted = Fitted(about, self.hidden, self.network, self.device, self._seed)
        examples = [
            (fitted.encode(name, x), place(y.astype(np.float32), self.device))
            for x, y in zip(parts, outputs, strict=True)
        ]
        task = Imitation(fitted, examples, settings.batch_size, self._seed)
        self.history = trainer.train(name, task, settings, self._seed)
        self._fitted = fitted
        return self

    def __call__(self, x: ArrayLike[Kind], masks: Any) -> Kind:
        """Predict the model's mean output, given only the players that are shown.

        Args:
            x: The rows. One row goes with every mask.
            masks: (rows, players), where nonzero shows a player. One mask goes with every row.
        """
        name = "Surrogate"
        fitted = fitted_of(name, self)
        if pandas_frames.is_pandas(masks):
            by_player, names = masks.T.rename(index=str), fitted.players.names
            masks = pandas_frames.in_order(name, "masks", by_player, names).T.to_numpy()
        if not is_tracked(x, masks, has_categories=bool(fitted.encoder.categories)):
            return self._on_host(name, fitted, x, masks)
        from stook.shapley.fastshap import tensors

        rows = tensors.as_rows(name, fitted.encoder, x)
        shown = tensors.as_shown(rows, masks)
        _count(name, rows.shape[0], tuple(shown.shape), fitted.players.number)
        shown = shown.reshape(-1, fitted.players.number)
        return tensors.as_result(fitted, tensors.worth(fitted, rows, shown))

    @never_compiled
    @profiled_as("Surrogate")
    def _on_host(self, name: str, fitted: Fitted, x: Any, masks: Any) -> Array:
        rows, shown = fitted.encoder.as_rows(name, "x", x), on_host(masks)
        if shown.dtype.kind not in "biufV":
            raise ValueError(f"{name}: masks is {shown.dtype}, but must be numbers")
        players = fitted.players.number
        count = _count(name, len(rows), shown.shape, players)
        check_memory(name, "masks", 4 * count * players)
        found = np.zeros((0, fitted.outputs))
        if count:
            shown = np.broadcast_to(shown != 0, (count, players))
            found = fitted.worth(name, fitted.encode(name, rows), shown)
        return rows.as_result(found.reshape(count, *fitted.about.output_shape))

    def _game(self, name: str, x: Any, batch_size: Any) -> tuple[Rows, Game]:
        game = SurrogateGame(name, self, batch_size)
        return fitted_of(name, self).encoder.as_rows(name, "x", x), game

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the surrogate to an `.npz` file, for `stook.shapley.load`.

        >>> x, model = np.random.default_rng(0).normal(size=(99, 4)), lambda x: x[:, 0]
        >>> stook.shapley.Surrogate((16,)).fit(model, x, epochs=1).save("surrogate.npz")

        Args:
            path: The file's name. The file is replaced whole or not at all.
        """
        files.write(path, {"surrogate": self._record(fitted_of("save", self))})

    def _record(self, fitted: Fitted) -> files.Record:
        about, encoder = fitted.about, fitted.encoder
        facts = {
            "hidden": self.hidden if self.network is None else None,
            "seed": self._seed,
            "history": self.history,
            "encoder": encoder.facts(),
            "players": about.players.names,
            "link": about.link,
            "output_shape": about.output_shape,
            "shift": about.shift.tolist(),
            "scale": about.scale.tolist(),
            "is_grouped": self._groups is not None,
            "owners": about.players.owners.tolist(),
        }
        return files.Record(facts, fitted.network.arrays())

    def _adopt(self, record: files.Record) -> None:
        facts = record.facts
        encoder = Encoder.from_facts(facts["encoder"])
        players = Players(np.array(facts["owners"], np.int64), list(map(str, facts["players"])))
        shift, shape = np.array(facts["shift"], np.float64), tuple(facts["output_shape"])
        files.require(players.owners.size == np.prod(encoder.shape), "players")
        files.require(np.array_equal(np.unique(players.owners), range(players.number)), "players")
        files.require(shift.shape == (shape or (1,)), "outputs")
        if self.network is None:
            inputs = len(encoder.sources) + players.number
            files.require_weights(record, (inputs, *self.hidden, len(shift)))
        scale = np.full(shift.shape, facts["scale"], np.float64)
        about = Description(encoder, players, facts["link"], shape, shift, scale)
        self._fitted = Fitted(about, self.hidden, self.network, self.device, self._seed)
        self._fitted.network.assign(record.arrays)
        self._groups = players if facts.get("is_grouped") else None
        self.history = list(map(float, facts["history"]))

    def __getstate__(self) -> tuple[int, dict[str, Any], Any]:
        record = self._fitted and tuple(self._record(self._fitted))
        groups = None if record else self._groups
        options = {"groups": groups, "network": self.network, "device": self.device}
        return files.FORMAT, options | {"hidden": self.hidden, "seed": self._seed}, record

    def __setstate__(self, state: tuple[int, Mapping[str, Any], Any]) -> None:
        files.check_format("unpickle", state[0])
        Surrogate.__init__(self, **state[1])
        if state[2]:
            self._adopt(files.Record(*state[2]))


def _count(name: str, rows: int, masks: Shape, players: int) -> int:
    """The number of predictions."""
    shape = (1,) * (2 - len(masks)) + masks
    count = shape[0] if rows == 1 else rows
    if shape != (count, players) and shape != (1, players):
        raise ValueError(
            f"{name}: masks has shape {masks}, but must be of shape {(count, players)} or "
            f"{(players,)}"
        )
    return count


def fitted_of(name: str, surrogate: Surrogate) -> Fitted:
    if surrogate._fitted is None:
        raise ValueError(f"{name}: the surrogate is not fitted; call its fit(model, x_train) first")
    return surrogate._fitted


class SurrogateGame(Game):
    """Each row is one subgame, in which every player matters."""

    def __init__(self, name: str, surrogate: Surrogate, batch_size: Any) -> None:
        self._name, self._surrogate = name, surrogate
        fitted = fitted_of(name, surrogate)
        self.players, self.output_shape = fitted.players, fitted.about.output_shape
        self._batch = max(1, trainer.BLOCK_FLOATS // fitted.input_floats)
        if batch_size is not None:
            self._batch = as_positive(name, "batch_size", batch_size)

    def play(self, x: Rows, task_rows: int, exact_players: int) -> Play:
        name, fitted = self._name, fitted_of(self._name, self._surrogate)
        features, rows = fitted.encode(name, x), np.arange(len(x))
        players = np.tile(np.arange(self.players.number), (len(x), 1))
        wholes = [
            fitted.worth(name, features[task][part], players[task][part] >= 0)
            for task in slices(len(x), task_rows)
            for part in slices(len(rows[task]), self._batch)
        ]
        bases = np.tile(fitted.base(name), (len(x), 1))

        def worth(which: NDArray, masks: NDArray) -> NDArray:
            return fitted.worth(name, features, masks, which)

        games = Subgames(rows, players, np.ones(len(x)), bases, 0 * rows, worth, self._batch)
        return Play(np.concatenate(wholes), bases, [games])
