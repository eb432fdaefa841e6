"""Benchmark inputs: seeded synthetic data, and scikit-learn's digits."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from stook.core.arrays.ndarrays import aligned_empty

NDArray = np.ndarray[Any, Any]
Shape = tuple[int, ...]

PADDED_BATCHES = [(32, 128, 768), (16, 64, 64), (64, 512, 1024), (256, 200, 16)]

_PERIOD = 1_000_003  # prime, so no two rows of a large array repeat each other in step
_ZIPF_EXPONENT = 1.05  # about that of words in text


class Graph(NamedTuple):
    """The positions of a matrix's stored entries, in the order of its file."""

    name: str
    shape: tuple[int, int]
    rows: NDArray
    columns: NDArray


class GraphSet(NamedTuple):
    """Small graphs, with nodes numbered one graph after another and edges sorted by source."""

    sizes: NDArray
    sources: NDArray
    targets: NDArray


def printable(text: str) -> str:
    """With control characters spelled out, so that they reach no terminal and break no SVG."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def values(*shape: int) -> NDArray:
    """Random float32. Past a million they repeat, which is much quicker to make."""
    size = math.prod(shape)
    first = np.random.default_rng(size).standard_normal(min(size, _PERIOD), np.float32)
    # JAX takes an aligned array without a copy, which for gigabytes there is no room for.
    array = aligned_empty(size, np.float32) if size >= 5 * 10**8 else np.empty(size, np.float32)
    for start in range(0, size, _PERIOD):
        array[start : start + _PERIOD] = first[: size - start]
    return array.reshape(shape)


def uniform_ids(limit: int, *shape: int, seed: int = 0) -> NDArray:
    return np.random.default_rng((seed, limit, *shape)).integers(0, limit, shape)


def zipf_ids(limit: int, count: int) -> NDArray:
    """Id r is drawn in proportion to 1 / (r + 1) ** 1.05, as from a sorted vocabulary."""
    weights = np.arange(1, limit + 1) ** -_ZIPF_EXPONENT
    return np.random.default_rng((limit, count)).choice(limit, count, p=weights / weights.sum())


def padding_mask(batch: int, length: int) -> NDArray:
    """Sequences of between a quarter and all of `length`."""
    lengths = np.random.default_rng(batch).integers(length // 4, length + 1, (batch, 1))
    return np.arange(length) < lengths


def small_graphs(count: int) -> GraphSet:
    """Like PROTEINS: about 40 nodes, but a few of hundreds, and 4 neighbours for each."""
    rng = np.random.default_rng(count)
    sizes = 4 + rng.lognormal(3.2, 0.85, count).astype(np.int64)
    members = np.repeat(np.arange(count), 2 * sizes)
    ends = (np.cumsum(sizes) - sizes)[members] + rng.integers(0, sizes[members], (2, len(members)))
    return GraphSet(sizes, *np.unique(np.concatenate([ends, ends[::-1]], 1), axis=1))


def digits() -> tuple[NDArray, NDArray]:
    """1,797 images of 8 x 8 pixels, and their labels."""
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    return np.ascontiguousarray(images, np.float32), labels.astype(np.int64)
