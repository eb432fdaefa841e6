"""What a coalition is worth: a model's mean output, with the absent players from a background."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from stook.core import intake
from stook.core.operation import NDArray, Shape
from stook.shapley import frames
from stook.shapley.mixing import mixed
from stook.shapley.options import as_positive
from stook.shapley.players import Players
from stook.shapley.rows import Rows, on_host

# A larger batch spreads a model's fixed cost further; a smaller one stays in the cache.
BATCH_BYTES = 8 << 20
MIN_BATCH_ROWS = 32


class Game(Protocol):
    """Every result is float64 on the host, with the outputs on its last axis."""

    players: Players
    output_shape: Shape  # () or (outputs,)
    base: NDArray  # the worth of no players
    batch: int  # the most coalitions that `worth` takes at once

    def predict(self, x: Rows) -> NDArray:
        """The worth of all the players, for each row."""

    def matter(self, x: Rows) -> NDArray:
        """(rows, players): False where hiding the player is known to change nothing."""

    def on(self, x: Rows) -> Callable[[NDArray, NDArray], NDArray]:
        """`worth(rows, masks)`: that of masks[c] for x[rows[c]]."""


class Model:
    """Calls the user's model in bounded batches, and checks what it returns."""

    def __init__(self, name: str, function: Any, like: Rows, batch_size: int | None) -> None:
        if not callable(function):
            hint = "; pass its predict or predict_proba" * hasattr(function, "predict")
            raise TypeError(f"{name}: model must be callable, not {type(function).__name__}{hint}")
        self._name, self._function = name, function
        self.batch_size = (
            max(MIN_BATCH_ROWS, BATCH_BYTES // like.row_bytes)
            if batch_size is None
            else as_positive(name, "batch_size", batch_size)
        )
        self.output_shape: Shape | None = None
        self._row_bytes = like.row_bytes if batch_size is None else None

    def predict(self, x: Rows) -> NDArray:
        size = self.batch_size
        outputs = np.concatenate(
            [self(x[s : s + size].for_model()).copy() for s in range(0, len(x), size)]
        )
        if self._row_bytes is not None:  # a row's outputs may be far larger than it is
            row_bytes = max(self._row_bytes, outputs[0].nbytes)
            self.batch_size = max(MIN_BATCH_ROWS, BATCH_BYTES // row_bytes)
        return outputs

    def __call__(self, batch: Any) -> NDArray:
        """The result may be the model's own memory, which it may reuse."""
        torch = sys.modules.get("torch")
        with torch.no_grad() if torch and intake.is_tensor(batch) else contextlib.nullcontext():
            returned = self._function(batch)
        outputs = self._as_numbers(returned)
        self._check_shape(outputs, len(batch))
        outputs = outputs.reshape(len(batch), -1)
        if not np.isfinite(outputs).all():
            row, output = np.argwhere(~np.isfinite(outputs))[0]
            given = batch.iloc[row].to_dict() if frames.is_frame(batch) else batch[int(row)]
            bad = "NaN" if np.isnan(outputs[row, output]) else "an infinity"
            raise ValueError(f"{self._name}: the model returned {bad} for the row {given}")
        return outputs

    def _as_numbers(self, returned: Any) -> NDArray:
        try:
            outputs = on_host(returned)
            if returned is None or outputs.dtype.kind in "cSU":
                raise TypeError
            return outputs.astype(np.float64, copy=False)
        except (TypeError, ValueError):
            kind = getattr(returned, "dtype", type(returned).__name__)
            raise TypeError(
                f"{self._name}: the model must return real numbers, such as probabilities, "
                f"not {kind}"
            ) from None

    def _check_shape(self, outputs: NDArray, rows: int) -> None:
        shape, known = outputs.shape, self.output_shape
        if rows == 1 and len(shape) < 2 and (not shape or shape == known):
            shape = (1, *shape)  # a model that ends with squeeze()
        if shape[:1] != (rows,) or len(shape) > 2 or 0 in shape or known not in (None, shape[1:]):
            wanted = f"({rows},) or ({rows}, outputs)" if known is None else (rows, *known)
            raise ValueError(
                f"{self._name}: the model returned shape {outputs.shape} for {rows} rows, "
                f"but must return {wanted}"
            )
        self.output_shape = shape[1:]


class BackgroundGame:
    def __init__(self, model: Model, background: Rows, weights: Any, players: Players) -> None:
        shares = _as_shares(weights, len(background))
        if not shares.all():
            background, shares = background[np.flatnonzero(shares)], shares[shares > 0]
        self._model, self._background, self._shares = model, background, shares
        self._is_constant = background.equal_to(background[:1]).all(axis=0)
        self.players = players
        self.base = shares @ model.predict(background)
        self.output_shape = model.output_shape or ()
        self.batch = max(1, model.batch_size // len(background))

    def predict(self, x: Rows) -> NDArray:
        return self._model.predict(x)

    def matter(self, x: Rows) -> NDArray:
        if not self._is_constant.any():
            return np.ones((len(x), self.players.number), bool)
        rows, columns = np.nonzero(~(self._is_constant & x.equal_to(self._background[:1])))
        found = np.zeros((len(x), self.players.number), bool)
        found[rows, self.players.owners.ravel()[columns]] = True
        return found

    def on(self, x: Rows) -> Callable[[NDArray, NDArray], NDArray]:
        owners, most = self.players.owners.ravel(), self._model.batch_size

        def worth(rows: NDArray, masks: NDArray) -> NDArray:
            total = np.zeros((len(rows), len(self.base)))
            for start in range(0, len(self._background), most):
                part = slice(start, start + most)
                others = self._background[part] if len(self._shares) > most else self._background
                outputs = self._model(mixed(x, rows, masks, owners, others))
                total += self._shares[part] @ outputs.reshape(len(rows), -1, len(self.base))
            return total

        return worth


def _as_shares(weights: Any, rows: int) -> NDArray:
    if weights is None:
        return np.full(rows, 1 / rows)
    try:
        shares = on_host(weights).astype(np.float64)
    except (TypeError, ValueError):
        raise TypeError(f"explain: weights must be numbers, not {weights!r}") from None
    if shares.shape != (rows,):
        raise ValueError(
            f"explain: weights has shape {shares.shape}, but background has {rows} rows"
        )
    if not (np.isfinite(shares).all() and shares.min() >= 0 and shares.any()):
        raise ValueError(f"explain: weights must be finite, 0 or more and not all 0: {shares}")
    shares /= shares.max()
    return np.asarray(shares / shares.sum())
