"""What type checkers must see of the public functions. It is not run: `make lint` checks it."""

from typing import Any, TypeVar, assert_type

import numpy as np
from matplotlib.figure import Figure
from torch import Tensor, nn

import stook
from stook import Array

NDArray = np.ndarray[Any, Any]
T = TypeVar("T", Tensor, NDArray, Array)


def each_kind_gives_its_own(t: Tensor, n: np.typing.NDArray[np.float32], a: Array) -> None:
    assert_type(stook.take(t, n), Tensor)
    assert_type(stook.take(n, t), NDArray)
    assert_type(stook.take(a, [0]), Array)
    assert_type(stook.take([1, 2], [0]), NDArray)
    assert_type(stook.relu(nn.Parameter(t)), Tensor)
    assert_type(stook.sqrt(2), NDArray)
    assert_type(stook.argmax(n), NDArray)  # and not of float32
    assert_type(stook.maximum(0, t), Tensor)
    assert_type(stook.where(n > 0, a, 0), Array)
    assert_type(stook.concatenate([t, t]), Tensor)
    assert_type(stook.concatenate([n, n]), NDArray)
    assert_type(stook.softmax(a), Array)
    assert_type(stook.scatter_along_axis(n, [0], t), Tensor)
    assert_type(stook.at(t)[[0]].add(1), Tensor)
    assert_type(stook.at(n)[[0]].get(), NDArray)
    assert_type(stook.unpad(t, t).offsets, Tensor)
    assert_type(stook.pad(a, n, (2, 3)), Array)
    assert_type(stook.segment_reduce(t, stook.Segments(n)), Tensor)
    assert_type(stook.segment_reduce(a, n, reduce="max", return_arg=True), tuple[Array, Array])
    assert_type(stook.segment_topk(n, n, 2), tuple[NDArray, NDArray])
    assert_type(stook.embedding_bag(t, n, n), Tensor)
    assert_type(stook.matmul(t, stook.pack(stook.matmul, t, t)), Tensor)
    assert_type(stook.conv2d(n, n), NDArray)
    assert_type(stook.segment_attention(t, t, t, n), Tensor)
    assert_type(stook.random.Generator(0).permutations(2, 3), NDArray)
    assert_type(stook.random.Generator(0, like=t).normal(3), Tensor)
    assert_type(stook.array_api.acos(a), Array)
    assert_type(stook.array_api.add(1, t), Tensor)


def operators_give_arrays(a: Array, n: NDArray) -> None:
    assert_type((a + a) * 2 - 1 / a, Array)
    assert_type(2**a // n % 3, Array)
    assert_type((a < 1) & (a >= 0) | ~(a == a) ^ (a != 0), Array)
    assert_type(abs(-a) @ a.T, Array)
    assert_type(divmod(a, 2), tuple[Array, Array])
    a <<= 1
    assert_type(a, Array)


def explainers_keep_types(s: stook.shapley.Surrogate, t: Tensor, n: NDArray) -> None:
    assert_type(s(t, n), Tensor)
    assert_type(s(n, [1, 0]), NDArray)
    assert_type(stook.shapley.explain(s, n)[0].plot(), Figure)


@stook.fuse
def on_tensors(x: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    return stook.segment_reduce(x, ids), stook.relu(x)


@stook.fuse
def on_any_kind(x: T) -> T:
    return stook.relu(x)


def fuse_keeps_a_signature(t: Tensor, n: NDArray, a: Array) -> None:
    assert_type(on_tensors(t, t), tuple[Tensor, Tensor])
    assert_type(on_tensors(t, t, out=(t, t)), tuple[Tensor, Tensor])
    assert_type(on_any_kind(t), Tensor)
    assert_type(on_any_kind(n), NDArray)
    assert_type(on_any_kind(a), Array)


def mistakes_are_found() -> None:
    """An `ignore` that is not needed is an error."""
    stook.relu(None)  # type: ignore[arg-type]
    stook.no_such_name()  # type: ignore[attr-defined]
