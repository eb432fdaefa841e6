"""Training a graph isomorphism network (GIN) on shuffled mini-batches of small graphs."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np

import stook
from stook.bench.datasets import GraphSet, NDArray, small_graphs, uniform_ids, values
from stook.bench.peers import Peers, enabled
from stook.bench.suite import (
    SUM_TOLERANCE,
    Case,
    Contest,
    Group,
    Settings,
    Stream,
    Suite,
)

GRAPHS, QUICK_GRAPHS, BATCH_SIZES = 1113, 96, (32, 128)
FEATURES, HIDDEN, LAYERS, CLASSES, EPOCHS = 32, 64, 3, 2, 5
RATE = 1e-4  # at 1e-3, rounding alone moves the second loss by as much as the check allows
REWRITTEN, ENABLED, COMPILED = "on stook", "under enable()", "under torch.compile"
_CHECKED_STEPS = 3  # enough to go through the gradients; rounding makes later losses drift apart

Forward = Callable[[Any, NDArray], tuple[Any, Any]]  # the model and graphs' ids: logits, labels


def suite(settings: Settings) -> Suite:
    if not settings.peers.has_geometric:
        return Suite([])

    def cases(how: str) -> list[Case]:
        sizes = settings.some(BATCH_SIZES)
        return [Case(f"GIN {how}, batch {size}", _epochs, settings, size, how) for size in sizes]

    groups = [
        Group("An epoch written on stook", cases(REWRITTEN)),
        Group("An epoch of the unchanged model", cases(ENABLED)),
        Group("An epoch of the unchanged model, compiled", cases(COMPILED)),
    ]
    return Suite(groups)


def _epochs(settings: Settings, size: int, how: str) -> Stream:
    """Each epoch has a new order, starts from the same weights, and assembles its own batches."""
    peers, torch, rng = settings.peers, settings.peers.torch, np.random.default_rng(size)
    graphs = settings.dataset or small_graphs(QUICK_GRAPHS if settings.quick else GRAPHS)
    count, model = len(graphs.sizes), _model(torch)
    features = values(int(graphs.sizes.sum()), FEATURES)
    x, labels = peers.tensors(features, uniform_ids(CLASSES, count))
    start = copy.deepcopy(model.state_dict())
    ours = theirs = _on_geometric(peers, graphs, x, labels, _logits)
    if how == REWRITTEN:
        ours = _on_stook(graphs, x, labels)
    elif how == COMPILED:
        ours = _on_geometric(peers, graphs, x, labels, peers.compiled(_logits))

    def epoch(forward: Forward, batches: list[NDArray]) -> Any:
        model.load_state_dict(start)
        optimiser, losses = torch.optim.Adam(model.parameters(), RATE, fused=True), []
        for ids in batches:
            optimiser.zero_grad()
            loss = torch.nn.functional.cross_entropy(*forward(model, ids))
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
        return np.array(losses[:_CHECKED_STEPS])

    for _ in range(settings.rounds(EPOCHS)):
        batches = np.array_split(rng.permutation(count), -(-count // size))
        expected = epoch(theirs, batches[:_CHECKED_STEPS])
        rivals = {"PyG": partial(epoch, theirs, batches)}
        contest = Contest(expected, partial(epoch, ours, batches), rivals, SUM_TOLERANCE)
        yield [contest._replace(around=enabled if how == ENABLED else nullcontext)]


def _model(torch: Any) -> Any:
    from torch_geometric.nn import GINConv

    def layer(inputs: int) -> Any:
        first, second = (nn.Linear(width, HIDDEN) for width in (inputs, HIDDEN))
        steps = first, nn.ReLU(True), second, nn.ReLU(True), nn.BatchNorm1d(HIDDEN)
        return GINConv(nn.Sequential(*steps))

    torch.manual_seed(0)
    nn, widths = torch.nn, [FEATURES] + [HIDDEN] * (LAYERS - 1)
    return nn.ModuleList([*map(layer, widths), nn.Linear(HIDDEN, CLASSES)])


def _logits(model: Any, x: Any, edges: Any, owners: Any, count: int) -> Any:
    from torch_geometric.nn import global_add_pool

    *layers, head = model
    for layer in layers:
        x = layer(x, edges)
    return head(global_add_pool(x, owners, count))


def _on_geometric(peers: Peers, graphs: GraphSet, x: Any, labels: Any, logits: Any) -> Forward:
    from torch_geometric.data import Batch, Data

    tops, (edges,) = np.cumsum([0, *graphs.sizes]), peers.tensors(np.stack(graphs[1:]))
    firsts = np.searchsorted(graphs.sources, tops)
    members = [
        Data(x[tops[n] : tops[n + 1]], edges[:, firsts[n] : firsts[n + 1]] - tops[n], y=label)
        for n, label in enumerate(labels[:, None])
    ]

    def forward(model: Any, ids: NDArray) -> tuple[Any, Any]:
        batch = Batch.from_data_list([members[n] for n in ids.tolist()])
        return logits(model, batch.x, batch.edge_index, batch.batch, len(ids)), batch.y

    return forward


def _on_stook(graphs: GraphSet, x: Any, labels: Any) -> Forward:
    """A GIN adds each node to its neighbours' sum, which is a product with A + I."""
    edges, ones = np.stack([graphs.targets, graphs.sources]), x.new_ones(len(graphs.sources))
    whole = stook.sparse.from_coo(edges, ones, (len(x), len(x))).add_diagonal(1)
    stack = stook.sparse.from_block_diagonal(whole, graphs.sizes)

    def forward(model: Any, ids: NDArray) -> tuple[Any, Any]:
        adjacency, (*layers, head) = stack[ids], model
        h = stook.take(x, stack.packed_rows(ids), axis=0)
        for layer in layers:
            first, _, second, _, normalise = layer.nn
            h = stook.matmul(adjacency @ h, first.weight.T, bias=first.bias, activation="relu")
            h = normalise(stook.matmul(h, second.weight.T, bias=second.bias, activation="relu"))
        return head(stook.segment_reduce(h, adjacency.row_segments)), labels[ids]

    return forward
