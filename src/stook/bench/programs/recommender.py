"""A recommender's training step: embedding bags from one large table, and sparse Adam."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

import stook
from stook.bench.datasets import uniform_ids, values, zipf_ids
from stook.bench.suite import Case, Contest, Group, Settings, Stream, Suite

ROWS, QUICK_ROWS, WIDTH = 1_000_000, 2000, 64
BATCH_SIZES, LONGEST_BAG = (512, 4096), 40
ROUNDS, STEPS, RATE = 5, 4, 1e-3


def suite(settings: Settings) -> Suite:
    sizes = settings.some(BATCH_SIZES) if settings.peers.torch else ()
    cases = [Case(f"recommender, batch {size}", _steps, settings, size) for size in sizes]
    return Suite([Group("A step with embedding bags and sparse Adam", cases)])


def _steps(settings: Settings, size: int) -> Stream:
    """Every step has new bags. Both sides must first agree on the table after a few steps."""
    peers, torch = settings.peers, settings.peers.torch
    functional, rows = torch.nn.functional, QUICK_ROWS if settings.quick else ROWS
    rounds = settings.rounds(ROUNDS)
    lengths = 1 + uniform_ids(LONGEST_BAG, (rounds + 1) * STEPS, size)
    items = np.random.default_rng(0).permutation(rows)[zipf_ids(rows, int(lengths.sum()))]
    parts = zip(np.split(items, lengths.sum(1).cumsum()[:-1]), lengths, strict=True)
    batches = [peers.tensors(ids, np.cumsum([0, *each])) for ids, each in parts]
    start, head, clicks = peers.tensors(
        values(rows, WIDTH), values(WIDTH) / WIDTH, uniform_ids(2, size)
    )

    def trainer(bags: Any, adam: Any) -> tuple[Any, Any]:
        table = start.clone().requires_grad_()
        optimiser = adam([table], RATE)

        def step(ids: Any, offsets: Any) -> Any:
            optimiser.zero_grad()
            loss = functional.binary_cross_entropy_with_logits(
                bags(table, ids, offsets) @ head, clicks.float()
            )
            loss.backward()
            optimiser.step()
            return loss.detach()

        for batch in batches[:STEPS]:
            step(*batch)
        return step, table.detach() - start

    def with_pytorch(table: Any, ids: Any, offsets: Any) -> Any:
        return functional.embedding_bag(
            ids, table, offsets, mode="sum", sparse=True, include_last_offset=True
        )

    ours, change = trainer(partial(stook.embedding_bag, sparse_grad=True), stook.torch.SparseAdam)
    theirs, expected = trainer(with_pytorch, torch.optim.SparseAdam)
    agree = bool(torch.dist(change, expected) < 0.01 * expected.norm())
    del change, expected

    def is_right(loss: Any) -> bool:
        return agree and bool(np.isfinite(loss))

    for first in range(STEPS, len(batches), STEPS):
        yield [
            Contest(is_right, partial(ours, *batch), {"F.embedding_bag": partial(theirs, *batch)})
            for batch in batches[first : first + STEPS]
        ]
