"""Classifies graphs of unequal sizes in mini-batches: on `stook.sparse`, and on padded tensors.

    python examples/ragged_graphs.py [GRAPHS]

The graphs are random, and a few are far larger than the rest. The denser ones are class 1.
"""

import sys
import time

import numpy as np
import torch

import stook

FEATURES, HIDDEN, BATCH, EPOCHS = 4, 64, 32, 5


def random_graph(rng, label):
    nodes = min(int(rng.lognormal(3.3, 0.9)) + 4, 500)
    ends = rng.integers(0, nodes, (2, nodes * (2 + label)))
    edges = np.concatenate([ends, ends[::-1]], axis=1)
    return stook.sparse.from_coo(edges, torch.full(edges.shape[1:], 0.2), (nodes, nodes))


def packed(graphs, x, ids, layers):
    """The members lie end to end, and so do their nodes' features."""
    a, h = graphs[ids], x[graphs.packed_rows(ids)]
    for layer in layers:
        h = (a @ layer(h)).relu()
    return stook.segment_reduce(h, a.row_segments, reduce="mean")


def padded(graphs, x, ids, layers):
    """Each member is padded to the largest of its mini-batch."""
    a, sizes = graphs[ids].to_dense(), graphs.shapes[ids, :1]
    h = x.new_zeros(*a.shape[:2], FEATURES)
    h[torch.arange(a.shape[1]) < sizes] = x[graphs.packed_rows(ids)]
    for layer in layers:
        h = (a @ layer(h)).relu()
    return h.sum(1) / sizes


def train(embed, graphs, x, labels):
    torch.manual_seed(0)
    sizes = ((FEATURES, HIDDEN), (HIDDEN, HIDDEN), (HIDDEN, 2))
    model = torch.nn.ModuleList(torch.nn.Linear(*size) for size in sizes)
    optimiser, times = torch.optim.Adam(model.parameters(), lr=0.003), []
    for _ in range(EPOCHS):
        start, right = time.perf_counter(), 0
        for ids in torch.randperm(len(labels)).split(BATCH):
            scores = model[-1](embed(graphs, x, ids, model[:-1]))
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(scores, labels[ids]).backward()
            optimiser.step()
            right += int((scores.argmax(1) == labels[ids]).sum())
        times.append(time.perf_counter() - start)
    return sorted(times)[EPOCHS // 2], right / len(labels)


if __name__ == "__main__":
    rng, labels = (
        np.random.default_rng(0),
        torch.arange(int(sys.argv[1]) if sys.argv[1:] else 1000) % 2,
    )
    graphs = stook.sparse.stack([random_graph(rng, int(label)) for label in labels], packed=True)
    x = torch.tensor(rng.random((int(graphs.shapes[:, 0].sum()), FEATURES), np.float32))
    results = {embed.__name__: train(embed, graphs, x, labels) for embed in (padded, packed)}
    for name, (seconds, accuracy) in results.items():
        print(f"{name:<12}{seconds * 1e3:8.1f} ms an epoch, {accuracy:.1%} right in the last")
    print(f"{results['padded'][0] / results['packed'][0]:.2f}x")
