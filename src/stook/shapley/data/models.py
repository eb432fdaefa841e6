"""Calls the user's model, and checks that it treats our rows as it treats the user's own."""

from __future__ import annotations

import contextlib
import gc
import itertools
import math
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from stook.core import intake
from stook.core.operation import NDArray, Shape
from stook.runtime import locks
from stook.shapley.data import pandas_frames
from stook.shapley.data.rows import Rows, on_host
from stook.shapley.options import as_positive, slices

# A larger batch spreads a model's fixed cost further; a smaller one stays in the cache.
BATCH_BYTES = 8 << 20
MIN_BATCH_ROWS = 32
# How far rounding may move an output, as a share of the largest, if a dtype's name has this in it.
_ROUNDING = {"float16": 5e-2, "float32": 1e-4, "": 1e-6}
_SEARCHED, _SEARCHED_PARTS = 128, 32  # objects that may lead to a module; more would slow each call
_LEAST_SPREAD = 0.03  # of outputs that are all alike, as a share of their size
_TRIES = 4  # for a random model to show it
_FAR_LABEL = 1009  # any that a frame's own index is unlikely to start at

READS_INDEX = (
    "it reads the frame's index, which rows mixed from two frames lack; make that a column"
)
READS_BATCH = "a row's output depends on the other rows in the call, or on their order"

_switched: list[Any] = []  # each module that was in train mode, once for each call that is using it
_switching = locks.new()


@contextlib.contextmanager
def in_eval_mode(model: Any) -> Iterator[None]:
    """For the PyTorch modules of `model`. The last thread to leave puts back each one's mode."""
    modules = []
    try:
        for module in _modules_of(model) if "torch" in sys.modules else ():
            with _switching:
                if getattr(module, "training", False) or module in _switched:
                    modules.append(module)
                    _switched.append(module)
                    module.training = False
        yield
    finally:
        for module in modules:
            with _switching:
                _switched.remove(module)
                module.training = module not in _switched


def _modules_of(model: Any) -> Iterator[Any]:
    """Those that it is, holds or names, as `net.forward` and `lambda x: net(x)` do."""
    found = [model]
    for each in itertools.islice(found, _SEARCHED):
        if isinstance(each, sys.modules["torch"].nn.Module):
            yield from each.modules()
        elif isinstance(each, types.FunctionType):
            named = map(each.__globals__.get, each.__code__.co_names)
            found += filter(gc.is_tracked, (each.__closure__, each.__defaults__, *named))
        elif not isinstance(each, type | types.ModuleType):
            found += filter(gc.is_tracked, gc.get_referents(each)[:_SEARCHED_PARTS])


def _batch_rows(row_bytes: int) -> int:
    return max(MIN_BATCH_ROWS, BATCH_BYTES // row_bytes)


class Model:
    """Calls the user's model in bounded batches, and checks what it returns."""

    def __init__(self, name: str, function: Any, like: Rows, batch_size: int | None) -> None:
        if not callable(function):
            hint = "; pass its predict or predict_proba" * hasattr(function, "predict")
            raise TypeError(f"{name}: model must be callable, not {type(function).__name__}{hint}")
        self._name, self._function, self._shown = name, function, like.shown
        self.output_shape: Shape | None = None
        self._row_bytes = like.row_bytes if batch_size is None else None
        size = _batch_rows(like.row_bytes) if batch_size is None else batch_size
        self.batch_size = as_positive(name, "batch_size", size)

    def predict(self, x: Rows, most: int = sys.maxsize) -> NDArray:
        """No batch spans two runs of `most` rows."""
        starts = [s for run in slices(len(x), most) for s in range(len(x))[run][:: self.batch_size]]
        cuts = itertools.pairwise([*starts, None])
        parts = [x] if len(starts) == 1 else [x[start:stop] for start, stop in cuts]
        outputs = np.concatenate([self(part.for_model()).copy() for part in parts])
        if self._row_bytes is not None:  # a row's outputs may be far larger than it is
            self.batch_size = _batch_rows(max(self._row_bytes, outputs[0].nbytes))
        return outputs

    def __call__(self, batch: Any) -> NDArray:
        """The result may be the model's own memory, which it may reuse."""
        torch = sys.modules.get("torch")
        # The model may sort a frame in place.
        index = batch.index if pandas_frames.is_frame(batch) else None
        count = len(batch) if isinstance(batch, list) else batch.shape[0]
        with torch.no_grad() if torch and intake.is_tensor(batch) else contextlib.nullcontext():
            returned = self._function(batch)
        outputs = self._as_numbers(returned, index)
        self._check_shape(outputs, count)
        outputs = outputs.reshape(count, -1)
        if not np.isfinite(outputs).all():
            row, output = map(int, np.argwhere(~np.isfinite(outputs))[0])
            bad = "NaN" if np.isnan(outputs[row, output]) else "an infinity"
            raise ValueError(
                f"{self._name}: the model returned {bad} for the row {self._shown(batch, row)}"
            )
        return outputs

    def _as_numbers(self, returned: Any, index: Any) -> NDArray:
        is_several = isinstance(returned, list | tuple) and any(
            getattr(each, "ndim", 0) == 2 for each in returned
        )
        parts = returned if is_several else [returned]
        if index is not None:
            parts = [
                pandas_frames.in_order(self._name, "the model's result", p, index) for p in parts
            ]
        try:
            outputs = np.column_stack([*map(on_host, parts)]) if is_several else on_host(parts[0])
            if returned is None or outputs.dtype.kind in "cSU":
                raise TypeError
            self._dtype = outputs.dtype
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

    def untouched(self, x: Rows, outputs: NDArray) -> NDArray:
        """`outputs` for `x` in the dtypes that it came in, if the model can take those."""
        if x.given is not None:
            with contextlib.suppress(Exception):
                return self.predict(x.given)
        return outputs

    def fault(self, own: NDArray, found: NDArray, cause: str, *seen: tuple[Rows, NDArray]) -> str:
        """Why `found` is not the model's `own`, or "" if it is. `seen` are rows and their outputs.

        The reason is `cause`, unless the model proves to be random or to read a frame's index.
        """
        gaps, size = np.abs(found - own), max(np.abs(outputs).max() for _, outputs in seen)
        if gaps.max() <= _ROUNDING[""] * size:
            return ""
        dtypes = str([self._dtype, *(x.untouched.dtypes for x, _ in seen)]).lower()
        rounding = next(share for dtype, share in _ROUNDING.items() if dtype in dtypes)
        if gaps.max() <= rounding * size:
            return ""
        spread = np.ptp(np.concatenate([outputs for _, outputs in seen]))
        fresh = [(x, self.predict(x)) for x, _ in seen]
        if any(np.abs(self.predict(x) - y).max() > rounding * size for x, y in fresh * _TRIES):
            cause = "it is random; turn off its noise, or put its modules in eval mode"
        elif any(self.reads_index(x, y, rounding * size) for x, y in fresh):
            cause = READS_INDEX
        elif gaps.max() <= math.sqrt(rounding) * (spread + _LEAST_SPREAD * size):
            return ""  # it may use less precision within, whose rounding varies with the batch
        worst = gaps.argmax()
        return (
            f"{self._name}: the model gave {own.flat[worst]:.7g} and then {found.flat[worst]:.7g} "
            f"for the same rows, because {cause} (check=False skips this check)"
        )

    def reads_index(self, x: Rows, outputs: NDArray, slack: float = math.inf) -> bool:
        """Whether it fails, or gives other `outputs`, when a frame's rows are numbered anew."""
        if not isinstance(x, pandas_frames.PandasRows):
            return False
        try:
            renumbered = type(x)(x.data.set_axis(range(_FAR_LABEL, _FAR_LABEL + len(x))))
            return bool(np.abs(self.predict(renumbered) - outputs).max() > slack)
        except Exception:
            return True
