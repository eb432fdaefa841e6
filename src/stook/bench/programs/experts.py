"""A mixture of experts with top-2 routing, forward and backward, against a loop over experts."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import stook
from stook.bench.datasets import values
from stook.bench.suite import (
    SUM_TOLERANCE,
    Case,
    Contest,
    Group,
    Settings,
    Stream,
    Suite,
)

CHOSEN, ROUNDS = 2, 7
# A small layer's turn has several steps, or it would time little but the waking of threads.
_TURN_PRODUCTS = 8 << 20
# Experts, about how many tokens, and the widths of a token and of an expert's hidden layer.
LAYERS = [(8, 256, 64, 64), (8, 2048, 256, 1024), (32, 1024, 256, 512), (64, 512, 512, 512)]


def suite(settings: Settings) -> Suite:
    name = "{} experts, about {} tokens of {}, hidden width {}"
    cases = [Case(name.format(*each), _steps, settings, *each) for each in settings.some(LAYERS)]
    group = Group("A mixture of experts, forward and backward", cases)
    return Suite([group] if settings.peers.torch else [])


def _steps(settings: Settings, experts: int, tokens: int, width: int, hidden: int) -> Stream:
    """Each step has another number of tokens. The loop's experts are tensors of their own."""
    torch, rng = settings.peers.torch, np.random.default_rng(experts)
    shapes = (width, experts), (experts, width, hidden), (experts, hidden, width)
    arrays = [values(*shape) / math.sqrt(shape[-2]) for shape in shapes]
    router, up, down = (each.requires_grad_() for each in settings.peers.tensors(*arrays))
    ups, downs = ([own.detach().requires_grad_() for own in each] for each in (up, down))

    def grouped(rows: Any, ids: Any) -> Any:
        inner = stook.segment_matmul(rows, up, ids, activation="gelu")
        return stook.segment_matmul(inner, down, ids)

    def ours(x: Any, gates: Any, chosen: Any) -> Any:
        y = grouped(stook.take(x, torch.arange(chosen.numel()) // CHOSEN, axis=0), chosen.flatten())
        return stook.sum(y.view(len(x), CHOSEN, width) * gates[..., None], axis=1)

    def looped(x: Any, gates: Any, chosen: Any) -> Any:
        order, sizes = chosen.flatten().argsort(), chosen.flatten().bincount(minlength=experts)
        parts = zip(
            x.index_select(0, order // CHOSEN).split(sizes.tolist()), ups, downs, strict=True
        )
        y = torch.cat([torch.nn.functional.gelu(rows @ a) @ b for rows, a, b in parts])
        return torch.zeros_like(x).index_add_(0, order // CHOSEN, y * gates.flatten()[order, None])

    def step(layer: Callable[..., Any], weights: list[Any], x: Any) -> Any:
        scores, chosen = (x @ router).topk(CHOSEN)
        y = layer(x, scores.softmax(1), chosen)
        return y.detach(), *torch.autograd.grad(y, [x, router, *weights], y.detach())[:2]

    def contest() -> Contest:
        count = rng.integers(tokens * 7 // 8, tokens * 9 // 8)
        x = torch.from_numpy(rng.standard_normal((count, width), np.float32)).requires_grad_()
        loop = partial(step, looped, ups + downs, x)
        return Contest(loop(), partial(step, ours, [up, down], x), {"a loop": loop}, SUM_TOLERANCE)

    steps = 1 if settings.quick else max(_TURN_PRODUCTS // (tokens * width * hidden), 1)
    for _ in range(settings.rounds(ROUNDS)):
        yield [contest() for _ in range(steps)]
