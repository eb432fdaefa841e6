"""`Generator`: the public methods, the kind of array that they give, and pickling."""

# mypy: no-warn-return-any
from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from sys import modules
from typing import Any, Generic, overload

import numpy as np

from stook.core import intake
from stook.core.annotations import ArrayLike, Held, Kind
from stook.core.arguments import as_count
from stook.core.arrays.resident import Resident
from stook.core.call import effect
from stook.core.operation import Array, NDArray, Shaped
from stook.core.placement import empty_like, empty_on
from stook.core.public import F, is_being_read, never_compiled, outside_graph, refuse_export
from stook.random import calls, checkpoints, streams
from stook.random.calls import HOST_MODEL
from stook.random.streams import Seed, Stream
from stook.runtime.gpu.driver import DeviceError
from stook.runtime.gpu.registry import open_device

PICKLE_FORMAT = 1
MAX_CHILDREN = 1 << 20  # in one call of `spawn`

_NAME = "Generator"
_EXPORT_ERROR = f"{_NAME}: torch.export would keep one draw for all its runs"
_MODEL = Shaped(HOST_MODEL.shape, HOST_MODEL.dtype)


def _never_compiled(method: F) -> F:
    return never_compiled(method, _EXPORT_ERROR)


def _is_traced_by_fx() -> bool:
    return modules["torch.fx.experimental.proxy_tensor"].get_proxy_mode() is not None


class Generator(Generic[Held]):
    """A random generator that draws a whole batch of independent rows in one call.

    >>> g = stook.random.Generator(seed=0)
    >>> g.permutations(3, 5).shape
    (3, 5)
    >>> masks = g.shapley_masks(4, 6, paired=True)
    >>> (masks[0] + masks[1]).tolist()
    [1.0, 1.0, 1.0, 1.0, 1.0, 1.0]

    A row depends only on the seed, the number of the call and the number of the row. With
    `first_row=r`, a method gives the rows from r on of what it would have given without.

    Args:
        seed: An int, or a tuple of ints such as `(seed, epoch, index)`. With one, the generator's
            copy in each DataLoader worker of each epoch draws other numbers, the same in every run.
            Without one, it takes a seed from the system, and another in each process that it is
            copied to.
        like: An array whose kind and device the results get. Without it they follow `x`, `sizes` or
            `p`, and are otherwise NumPy's.
    """

    __slots__ = ("_convert", "_model", "_stream")
    _convert: Callable[[Array], Array] | None  # to the library of a foreign `like`
    _model: Array
    _stream: Stream

    @overload
    def __init__(
        self: Generator[NDArray],
        seed: int | Sequence[int] | None = None,
        *,
        like: NDArray | None = None,
    ) -> None: ...
    @overload
    def __init__(
        self: Generator[Kind], seed: int | Sequence[int] | None = None, *, like: ArrayLike[Kind]
    ) -> None: ...
    @_never_compiled
    def __init__(self, seed: int | Sequence[int] | None = None, *, like: Array = None) -> None:
        self._stream = Stream(streams.as_seed(_NAME, seed), is_seeded=seed is not None)
        self._follow(like)

    @property
    def seed(self) -> Seed:
        """The seed in use. A generator made with it repeats this one's draws."""
        return self._stream.settled().seed

    def permutations(self, rows: int, n: int, dtype: Any = np.int64, *, first_row: int = 0) -> Held:
        """A random permutation of the numbers 0 to n - 1 in each row: (rows, n).

        >>> np.sort(stook.random.Generator(0).permutations(2, 3)).tolist()
        [[0, 1, 2], [0, 1, 2]]

        Args:
            rows: The number of rows to draw.
            n: The length of each permutation.
            dtype: The dtype of the result.
            first_row: The number of the first row, to draw one shard of a larger batch.
        """
        return self._call(calls.permutations, (rows, n, dtype, first_row))

    def permuted(self, x: ArrayLike[Kind], axis: int = -1, *, first_row: int = 0) -> Kind:
        """A copy of `x` with every slice along `axis` shuffled on its own. It is differentiable.

        >>> np.sort(stook.random.Generator(0).permuted([[1, 2, 3], [4, 5, 6]])).tolist()
        [[1, 2, 3], [4, 5, 6]]

        Args:
            x: The array to shuffle.
            axis: The axis to shuffle along.
            first_row: Where this shard starts in a larger batch, along the first of the other axes.
        """
        return self._call(calls.permuted, (x, axis, first_row))

    def sample(
        self,
        rows: int,
        n: int,
        k: int,
        *,
        p: Array | None = None,
        replace: bool = False,
        dtype: Any = np.int64,
        first_row: int = 0,
    ) -> Array:
        """Draw k of the numbers 0 to n - 1 for each row, in the order of drawing: (rows, k).

        >>> drawn = stook.random.Generator(0).sample(1, 4, 2, p=[0, 5, 2, 0])
        >>> sorted(drawn[0].tolist())
        [1, 2]

        Args:
            rows: The number of rows to draw.
            n: How many numbers there are. Without `p` it may be 2**63: time and memory follow k.
            k: How many to draw for each row.
            p: Weights of shape (n,) or (rows, n), which need not sum to 1; by default, equal.
            replace: Whether a row may draw a number more than once.
            dtype: The dtype of the result.
            first_row: The number of the first row, to draw one shard of a larger batch.
        """
        replace = replace if type(replace) is bool else _as_flag("sample", "replace", replace)
        return self._call(calls.sample, (rows, n, k, p, replace, dtype, first_row))

    def subsets(self, sizes: Array, n: int, dtype: Any = bool, *, first_row: int = 0) -> Array:
        """Uniformly random masks with a given number of ones each: (*sizes.shape, n).

        >>> stook.random.Generator(0).subsets([0, 2, 5], 5).sum(1).tolist()
        [0, 2, 5]

        Args:
            sizes: The number of ones in each mask.
            n: The length of a mask.
            dtype: The dtype of the result.
            first_row: The number of the first row, to draw one shard of a larger batch.
        """
        return self._call(calls.subsets, (sizes, n, dtype, first_row))

    def uniform_masks(
        self, rows: int, players: int, dtype: Any = np.float32, *, first_row: int = 0
    ) -> Held:
        """Random masks whose number of ones is uniform from 0 to `players`: (rows, players).

        >>> stook.random.Generator(0).uniform_masks(4, 6).shape
        (4, 6)

        Args:
            rows: The number of rows to draw.
            players: The number of players, and so the length of a mask.
            dtype: The dtype of the result.
            first_row: The number of the first row, to draw one shard of a larger batch.
        """
        return self._call(calls.masks, (rows, players, None, dtype, first_row))

    def shapley_masks(
        self,
        rows: int,
        players: int,
        *,
        paired: bool = False,
        dtype: Any = np.float32,
        first_row: int = 0,
    ) -> Held:
        """Random masks from the Shapley kernel: (rows, players).

        >>> stook.random.Generator(0).shapley_masks(2, 3, paired=True).sum(0).tolist()
        [1.0, 1.0, 1.0]

        A mask has s ones, from 1 to players - 1, with a chance in proportion to 1 / (s * (players -
        s)).

        Args:
            rows: The number of rows to draw.
            players: The number of players, and so the length of a mask.
            paired: Whether row 2i + 1 is the complement of row 2i, counting in the whole batch.
            dtype: The dtype of the result.
            first_row: The number of the first row, to draw one shard of a larger batch.
        """
        paired = paired if type(paired) is bool else _as_flag("shapley_masks", "paired", paired)
        return self._call(calls.masks, (rows, players, paired, dtype, first_row))

    def random(
        self, shape: int | Sequence[int], dtype: Any = np.float32, *, first_row: int = 0
    ) -> Held:
        """Uniform numbers from 0 up to, but never, 1.

        >>> bool(stook.random.Generator(0).random((2, 3)).max() < 1)
        True

        Args:
            shape: The shape of the result.
            dtype: The dtype of the result.
            first_row: The number of the first row, to draw one shard of a larger batch.
        """
        return self._call(calls.reals, (shape, False, dtype, first_row))

    def normal(
        self, shape: int | Sequence[int], dtype: Any = np.float32, *, first_row: int = 0
    ) -> Held:
        """Normal numbers with mean 0 and variance 1.

        >>> round(stook.random.Generator(0).normal(1000).std())
        1

        Args:
            shape: The shape of the result.
            dtype: The dtype of the result.
            first_row: The number of the first row, to draw one shard of a larger batch.
        """
        return self._call(calls.reals, (shape, True, dtype, first_row))

    def integers(
        self,
        low: int,
        high: int,
        shape: int | Sequence[int],
        dtype: Any = np.int64,
        *,
        first_row: int = 0,
    ) -> Held:
        """Uniform integers in a range, with no bias however large it is.

        >>> np.unique(stook.random.Generator(0).integers(1, 4, 100)).tolist()
        [1, 2, 3]

        Args:
            low: The least integer.
            high: One more than the greatest.
            shape: The shape of the result.
            dtype: The dtype of the result.
            first_row: The number of the first row, to draw one shard of a larger batch.
        """
        return self._call(calls.integers, (low, high, shape, dtype, first_row))

    @_never_compiled
    def spawn(self, n: int) -> list[Generator[Held]]:
        """New generators, independent of each other and of this one, whose draws do not change.

        >>> first, second = stook.random.Generator(0).spawn(2)

        Args:
            n: How many to make.
        """
        if as_count("spawn", "n", n) > MAX_CHILDREN:
            raise ValueError(f"spawn: n is {n}, but must be at most {MAX_CHILDREN:,}")
        children = []
        for stream in self._stream.spawn(int(n)):
            child = object.__new__(type(self))
            child._stream, child._model, child._convert = stream, self._model, self._convert
            children.append(child)
        return children

    def __repr__(self) -> str:
        kind, device = self._place()
        where = "" if kind is None else f", {kind} on {device}"
        return f"<stook.random.Generator: seed {self.seed}, {self._stream.calls} calls made{where}>"

    def _call(self, function: Callable[..., Array], args: calls.Arguments) -> Array:
        stream = self._stream
        take = stream.take
        if "torch._dynamo" in modules:  # which a checkpoint imports too
            if is_being_read():
                from stook.random import graphs

                if graphs.can_record(stream, self._model, function, args):
                    return graphs.record(stream, self._model, function, args)
                return outside_graph(self._call, function, args)
            refuse_export(_EXPORT_ERROR)
            if modules["torch._C"]._len_torch_dispatch_stack() and _is_traced_by_fx():
                raise RuntimeError(f"{_NAME}: make_fx would keep one draw for all its runs")
            if checkpoints.may_be_active():  # one that is recomputed takes its first key again
                take = functools.partial(checkpoints.once, _NAME, take)
        key, origin = effect(take, _no_key)
        try:
            result = function(self._model, key, origin, args)
            return result if self._convert is None else _converted(self._convert, result)
        except Exception:
            checkpoints.once("a failed draw", functools.partial(stream.give_back, key))
            raise

    def _follow(self, like: Array) -> None:
        """Keep a model of one element, so that `like` itself may be freed."""
        self._convert, self._model = intake.way_back(like), None
        if like is None:
            return
        if not (hasattr(like, "shape") or isinstance(like, list | tuple)):
            raise TypeError(
                f"{_NAME}: like must be an array, as `stook.empty(0, device=...)` is, not {like!r}"
            )
        array = intake.as_array(_NAME, like)
        if intake.is_tensor(array):
            intake.tensor_support().check_supported(_NAME, array)
            self._model = _tensor_model(array.device)
        elif isinstance(array, Resident):
            self._model = empty_like(_NAME, array, _MODEL)
        else:
            self._model = HOST_MODEL

    def _place(self) -> tuple[str | None, str]:
        model = self._model
        if model is None:
            return None, "cpu"
        kind = "torch" if intake.is_tensor(model) else type(model).__module__.partition(".")[0]
        return "dlpack" if self._convert else kind, str(model.device)

    def __getstate__(self) -> tuple[int, dict[str, Any]]:
        stream, (kind, device) = self._stream.settled(), self._place()
        stream.count_copy()
        return PICKLE_FORMAT, {
            "seed": stream.seed,
            "calls": stream.calls,
            "children": stream.children,
            "copies": stream.copies,
            "process": None if stream.is_seeded else streams.process_token,
            "kind": kind,
            "device": device,
            "like": self._convert and self._convert(self._model),
        }

    def __setstate__(self, state: tuple[int, dict[str, Any]]) -> None:
        if state[0] != PICKLE_FORMAT:
            raise ValueError(f"{_NAME}: this was pickled in format {state[0]}; upgrade stook")
        saved = state[1]
        self._follow(
            saved["like"] if saved["kind"] == "dlpack" else _like(saved["kind"], saved["device"])
        )
        if saved["process"] in (None, streams.process_token):
            counts = saved["calls"], saved["children"], saved.get("copies", 0)
            self._stream = Stream(saved["seed"], saved["process"] is None, *counts)
        else:
            self._stream = Stream(streams.entropy(), is_seeded=False)


def _no_key() -> tuple[Array, Array]:
    return np.zeros((), np.int64), np.zeros((), np.int64)


def _like(kind: str | None, device: str) -> Array:
    """A device that is not here gives way to the CPU, which draws the same numbers."""
    if kind not in ("torch", "stook"):
        return kind and HOST_MODEL
    try:
        if kind == "torch":
            return _tensor_model(device)
        return empty_on(_NAME, open_device(_NAME, device), _MODEL)
    except (DeviceError, ValueError, RuntimeError, AssertionError) as error:
        if device == "cpu":
            raise
        warnings.warn(f"a generator for {device} is loaded on the cpu: {error}", stacklevel=2)
        return _like(kind, "cpu")


def _tensor_model(device: Any) -> Array:
    return intake.tensor_support().true(device)[None]


def _as_flag(name: str, what: str, value: Any) -> bool:
    if not (isinstance(value, int | np.bool_ | np.integer) and value in (0, 1)):
        raise TypeError(f"{name}: {what} must be True or False, not {value!r}")
    return bool(value)


def _converted(convert: Callable[[Array], Array], result: Array) -> Array:
    """JAX narrows 64-bit integers without a word, unless it is told to keep them."""
    if intake.is_tensor(result):
        return result
    foreign = convert(result)
    is_narrowed = result.dtype.kind in "iu" and foreign.dtype != result.dtype
    if is_narrowed and effect(lambda: not np.array_equal(foreign, result)):
        raise ValueError(
            f"{_NAME}: the numbers drawn need {result.dtype}, but the library of `like` "
            f"makes them {foreign.dtype}; turn on its 64-bit types"
        )
    return foreign
