"""Streams of single calls whose sizes never repeat. To add a call, give `_calls` a line."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np

import stook
from stook.bench.conditions import with_empty_cache
from stook.bench.datasets import NDArray, uniform_ids, values
from stook.bench.peers import Peers
from stook.bench.suite import (
    TOLERANCE,
    WARM_UP_ROUNDS,
    Case,
    Contest,
    Figure,
    Group,
    Rivals,
    Settings,
    Stream,
    Suite,
    trained,
)
from stook.bench.suites import conv, device, gather, matmul, sampling, scatter

BAND, BANDS, WIDTHS = 500, range(500, 6000, 500), (16, 32, 64, 100, 128)
ROUNDS, QUICK_CALLS = 7, 4
DEGREE = 4  # rows for each segment, and edges for each node
SHAPES, QUICK_SHAPES = 5000, 6
_COMPILING = """
import numpy as np, stook
random, source = np.random.default_rng(0), np.ones(1 << 21, np.float32)
def ones(*shape):
    return source[: np.prod(shape)].reshape(shape)
def size(most):
    return int((most + 1) ** random.random())
matrices = [ones(64, 64), ones(256, 128).T, ones(100, 10)]
filters = [(ones(7, 7, 3, 16), 2), (ones(3, 3, 64, 64), 1), (ones(1, 1, 32, 128), 1)]
for call in range({} // 2):
    w, (f, stride) = matrices[call % 3], filters[call % 3]
    stook.matmul(ones(size(6000), len(w)), w)
    stook.conv2d(ones(size(4), size(64), size(64), f.shape[2]), f, stride=stride, padding="same")
print(stook.stats().compilations)
"""

Call = Callable[[NDArray], Contest]  # from a mini-batch of rows


def suite(settings: Settings) -> Suite:
    if not settings.peers.load("scipy"):
        return Suite([])
    warnings.filterwarnings("ignore", "Sparse invariant checks")
    peers, numbers = settings.peers, itertools.count()

    def streams(calls: dict[str, Call]) -> list[Case]:
        return [Case(n, _stream, settings, next(numbers), c) for n, c in calls.items()]

    joins: dict[str, Call] = {
        "concatenate 64 arrays": partial(_concatenate, peers, 64, 64),
        "concatenate 512 arrays": partial(_concatenate, peers, 512, 512),
        "concatenate 64 to 512 arrays": partial(_concatenate, peers, 64, 512),
    }
    groups = [
        Group("Streams of calls", streams(_calls(settings))),
        Group("Many arrays of new lengths", streams(joins)),
    ]
    count = QUICK_SHAPES if settings.quick else SHAPES
    title = f"compilations over {count:,} random matmul and conv shapes, with six weights"
    probe = partial(with_empty_cache, _COMPILING.format(count))
    return Suite(groups, {"compilations": lambda: [Figure(title, str(probe()))]})


def _calls(settings: Settings) -> dict[str, Call]:
    peers, fixed = settings.peers, cache(values)
    generator = stook.random.Generator(0)
    gated = stook.fuse(lambda a, b, bias: stook.maximum(a * b + bias, 0))

    def ids(x: NDArray) -> tuple[NDArray, int]:
        return uniform_ids(len(x) // DEGREE, len(x)), len(x) // DEGREE

    def convolution(x: NDArray) -> Contest:
        width, (across, down) = x.shape[1], divmod(len(x), 64)
        image = np.resize(x, (1, 32 + down, across, width))  # about as many pixels as rows
        return conv.convolution(peers, image, fixed(3, 3, width, width), fixed(width), 1)

    def permutations(x: NDArray) -> Contest:
        contenders = sampling.Contenders(settings, *x.shape)
        contenders.ours = generator
        return sampling.permutations(contenders)

    def in_kinds(name: str, build: Any, rest: Any, kinds: list[str]) -> dict[str, Call]:
        calls: dict[str, Call] = {
            "arrays": lambda x: build(peers, x, *rest(x)),
            "tensors": lambda x: build(peers.without_jax({}), x, *rest(x)),
            "with backward": lambda x: trained(build, peers, x, *rest(x)),
        }
        return {f"{name}, {kind}": calls[kind] for kind in kinds}

    kinds = ["arrays", *["tensors", "with backward"] * peers.has_tensors]
    with_geometric = kinds[1:] if peers.has_geometric else []
    return {
        **in_kinds("take", gather.take, lambda x: (uniform_ids(len(x), len(x)), 0), kinds),
        **in_kinds("segment sum", scatter.reduction, lambda x: (*ids(x), "sum", False), kinds),
        **in_kinds("segment softmax", scatter.softmax, ids, with_geometric),
        "a mask": lambda x: gather.masked(peers, x, uniform_ids(2, len(x)) > 0),
        "along an axis": lambda x: gather.along(peers, x, uniform_ids(x.shape[1], len(x), 8), 1),
        "matmul": lambda x: matmul.product(peers, x, fixed(x.shape[1], x.shape[1])),
        "conv": convolution,
        "a fused formula": lambda x: _formula(peers, gated, x, fixed(x.shape[1])),
        "row sums": lambda x: device.line(peers, "sum", x, 1),
        "softmax of rows": lambda x: device.line(peers, "softmax", x, 1),
        "COO to a product": partial(_coo_product, peers),
        "concatenate 3 arrays": partial(_concatenate, peers, 3, 3),
        "permutations": permutations,
    }


def shapes(stream: int) -> Iterator[list[tuple[int, int]]]:
    """Rounds with each width in each band of row counts, so that they are about equal work.

    No row count recurs within a stream, and no shape in any two of the first 55 streams.
    """
    rng, rounds = np.random.default_rng(0), WARM_UP_ROUNDS + ROUNDS
    bands = [first + rng.permutation(BAND) for first in BANDS]
    cells = rng.permutation(list(np.ndindex(len(BANDS), len(WIDTHS))))
    for turn in range(stream * rounds, (stream + 1) * rounds):
        yield [(int(bands[b][(turn + w * rounds) % BAND]), WIDTHS[w]) for b, w in cells]


def _stream(settings: Settings, number: int, call: Call) -> Stream:
    """All batches lie in the same memory, which is in the cache as a layer's last result is."""
    source = values((BANDS[-1] + BAND) * max(WIDTHS))
    for each in itertools.islice(shapes(number), settings.rounds(ROUNDS)):
        with settings.peers.blas_on_one_thread():  # or its threads would spin into the timing
            chosen = each[:QUICK_CALLS] if settings.quick else each
            contests = [call(source[: rows * width].reshape(rows, width)) for rows, width in chosen]
        yield contests


def _formula(peers: Peers, fused: Any, a: NDArray, bias: NDArray) -> Contest:
    def with_numpy(a: NDArray, b: NDArray, bias: NDArray) -> Any:
        y = a * b
        return np.maximum(np.add(y, bias, y), 0, out=y)

    rivals = Rivals(peers, a, a[:, :1].copy(), bias)
    rivals.numpy("NumPy", with_numpy)
    rivals.torch("PyTorch", lambda a, b, bias: bias.addcmul(a, b).relu_())
    return rivals.against(fused, TOLERANCE)


def _coo_product(peers: Peers, x: NDArray) -> Contest:
    """Everyone starts from the edges, in no order."""
    coords, shape = uniform_ids(len(x), 2, DEGREE * len(x)), (len(x), len(x))
    weights = values(coords.shape[1])
    listed = partial(peers.load("scipy").sparse.coo_array, (weights, tuple(coords)), shape)
    rivals = Rivals(peers, coords, weights, x)
    rivals |= {"SciPy COO": lambda: listed() @ x, "SciPy CSR": lambda: listed().tocsr() @ x}
    rivals.torch("PyTorch COO", lambda c, w, x: peers.torch.sparse_coo_tensor(c, w, shape) @ x)
    return rivals.against(lambda c, w, x: stook.sparse.from_coo(c, w, shape) @ x, TOLERANCE)


def _concatenate(peers: Peers, fewest: int, most: int, x: NDArray) -> Contest:
    rng = np.random.default_rng(x.shape)
    parts = np.split(x, np.sort(rng.integers(0, len(x), rng.integers(fewest - 1, most))))
    rivals: dict[str, Any] = {"np.concatenate": partial(np.concatenate, parts)}
    if peers.torch:
        rivals["torch.cat"] = partial(peers.torch.cat, peers.tensors(*parts))
    return Contest(x, partial(stook.concatenate, parts), rivals)
