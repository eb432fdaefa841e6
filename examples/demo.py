"""One screen of timings: a few calls, a fused layer and a whole program, beside NumPy and SciPy."""

from functools import partial

import numpy as np
import scipy.sparse

import stook
from stook.bench.harness import measure, measure_stream
from stook.bench.peers import OPENBLAS, Peers
from stook.bench.suite import SUM_TOLERANCE, Contest

NODES, EDGES, WIDTH, LAYERS, BATCHES, ROUNDS = 20_000, 100_000, 64, 3, 50, 7

rng = np.random.default_rng(0)


def floats(*shape):
    return rng.standard_normal(shape, np.float32)


def graph(nodes, edges):
    """The nodes' features, the edges' features, and the two ends of each edge."""
    return floats(nodes, WIDTH), floats(edges, WIDTH), *rng.integers(0, nodes, (2, edges))


def sums_in_scipy(rows, ids, count):
    """A sparse product, which is many times faster than `np.add.at`."""
    ones, offsets = np.ones(len(ids), np.float32), np.arange(len(ids) + 1)
    return scipy.sparse.csc_array((ones, ids, offsets), (count, len(ids))) @ rows


def layer_in_numpy(x, e, source, target):
    messages = x.take(source, axis=0)
    messages += e
    return x + sums_in_scipy(np.maximum(messages, 0, out=messages), target, len(x))


@stook.fuse
def layer_on_stook(x, e, source, target):
    return x + stook.segment_reduce(stook.relu(x[source] + e), target, x.shape[0])


def network_in_numpy(weights, x, *edges):
    for w in weights:
        x = layer_in_numpy(x, *edges) @ w
        np.maximum(x, 0, out=x)
    return x.sum(axis=0)


def network_on_stook(weights, x, *edges):
    for w in weights:
        x = stook.matmul(layer_on_stook(x, *edges), w, activation="relu")
    return stook.sum(x, axis=0)


def contest(theirs, ours, *arguments, peer="NumPy"):
    rivals = {peer: partial(theirs, *arguments)}
    return Contest(theirs(*arguments), partial(ours, *arguments), rivals, SUM_TOLERANCE)


def calls():
    x, e, source, target = graph(NODES, EDGES)
    ours = stook.sparse.from_coo(np.stack([target, source]), floats(EDGES), (NODES, NODES))
    theirs = ours.to_scipy()
    yield "pick 100,000 rows by index", contest(np.take, stook.take, x, source, 0)
    yield "sum 100,000 rows by id", contest(sums_in_scipy, stook.segment_reduce, e, target, NODES)
    yield "a sparse matrix times a dense one", contest(theirs.__matmul__, ours.__matmul__, x)
    layer = contest(layer_in_numpy, layer_on_stook, x, e, source, target)
    yield "one graph layer: gather, add, ReLU and sum, fused", layer


def mini_batches():
    """Rounds of graphs, no two of which have the same size."""
    weights = floats(LAYERS, WIDTH, WIDTH) / WIDTH
    for sizes in rng.choice(np.arange(500, 3000), (ROUNDS, BATCHES), replace=False).tolist():
        both = partial(contest, network_in_numpy, network_on_stook, weights, peer=OPENBLAS)
        yield [both(*graph(nodes, 4 * nodes)) for nodes in sizes]


def show(name, result):
    theirs, doubt = min(result.peers.values()), "  (in doubt)" * bool(result.doubts)
    times = f"{1e3 * theirs:11.2f} ms{1e3 * result.ours:7.2f} ms{result.ratio:9.1f}x"
    print(f"  {name:50}{times}{doubt}", flush=True)


def main():
    peers = Peers(stook.get_num_threads())
    print(
        f"stook beside NumPy and SciPy, on {peers.threads} threads. Each result is checked first."
    )
    print(f"\n{f'Single calls, on rows of {WIDTH} floats':52}NumPy or SciPy     stook  speed-up")
    for name, job in calls():
        show(name, measure(name, job, forms=peers.forms))
    print(f"\nA whole program: a graph network of {LAYERS} such layers, on ever new mini-batches")
    name = "predict for one mini-batch of 500 to 3,000 nodes"
    show(name, measure_stream(name, mini_batches(), peers.forms))
    print(
        "\nNext: docs/tutorial.md trains such a network, and `stook bench` times every operation."
    )


if __name__ == "__main__":
    main()
