"""Benchmark inputs: seeded synthetic data, scikit-learn's digits, and a user's matrix or graph."""

from __future__ import annotations

import math
import re
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stook.core.ndarrays import aligned_empty
from stook.core.operation import NDArray
from stook.runtime import environment

PADDED_BATCHES = [(32, 128, 768), (16, 64, 64), (64, 512, 1024), (256, 200, 16)]

_PERIOD = 1_000_003  # prime, so no two rows of a large array repeat each other in step
_WIDEST_ROW_BYTES = 1024
_ZIPF_EXPONENT = 1.05  # about that of words in text


class Graph(NamedTuple):
    """The positions of a matrix's stored entries, in the order of its file."""

    name: str
    shape: tuple[int, int]
    rows: NDArray
    columns: NDArray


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


def digits() -> tuple[NDArray, NDArray]:
    """1,797 images of 8 x 8 pixels, and their labels."""
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    return np.ascontiguousarray(images, np.float32), labels.astype(np.int64)


def read_graph(path: Path) -> Graph:
    """A Matrix Market file (.mtx), or any other name as one "row column" pair a line."""
    try:
        with path.open("rb"):
            is_matrix = ".mtx" in [suffix.lower() for suffix in path.suffixes]
            shape, rows, columns = _read_matrix(path) if is_matrix else _read_edges(path)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, OverflowError, EOFError, MemoryError) as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    if rows.size == 0:
        raise ValueError(f"{path} has no entries to index with")
    if max(*shape, rows.size) * _WIDEST_ROW_BYTES > environment.memory_bytes() // 4:
        raise ValueError(
            f"{path} is {shape[0]:,} x {shape[1]:,} with {rows.size:,} entries: "
            "its benchmarks would not fit in memory"
        )
    return Graph(path.stem, shape, rows.astype(np.int64), columns.astype(np.int64))


def _read_matrix(path: Path) -> tuple[tuple[int, int], NDArray, NDArray]:
    try:
        import scipy.io
        import scipy.sparse
    except ImportError:
        raise ValueError("Matrix Market files need SciPy: pip install scipy") from None
    matrix = scipy.sparse.coo_array(scipy.io.mmread(path))
    return matrix.shape, matrix.row, matrix.col


def _read_edges(path: Path) -> tuple[tuple[int, int], NDArray, NDArray]:
    lines = re.sub(r'[,;"]', " ", path.read_text("utf-8-sig")).splitlines()
    with warnings.catch_warnings(action="ignore"):  # an empty file gets our own message
        edges = np.loadtxt(lines, np.int64, comments=("# ", "%"), usecols=(0, 1), ndmin=2)
    if edges.min(initial=0) < 0:
        raise ValueError(f"node {edges.min()} is negative")
    nodes = int(edges.max(initial=0)) + 1
    return (nodes, nodes), edges[:, 0], edges[:, 1]
