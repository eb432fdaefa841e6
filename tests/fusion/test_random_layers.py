"""Random fused functions, against the undecorated function and against PyTorch."""

import functools

import numpy as np
import pytest
import torch

import stook
from stook.fusion import emission, schedule
from stook.segments import sources
from tests.arrays import relaid
from tests.devices import put, read
from tests.fusion.layers import TORCH, Layer

KINDS = ["plain", "plain", "hub", "no edges", "one"]


def derivatives(function, layer, seed, order):
    """The results, and for each order the gradients of a random sum of those before."""
    generator = torch.Generator().manual_seed(seed)
    arguments = [torch.tensor(each) for each in layer.arguments]
    floats = [each.requires_grad_() for each in arguments if each.is_floating_point()]
    found = latest = list(function(*arguments))
    for _ in range(order):
        weights = [
            torch.randn(each.shape, dtype=each.dtype, generator=generator) for each in latest
        ]
        loss = sum((each * w).sum() for each, w in zip(latest, weights, strict=True))
        loss = loss + 0 * sum(each.sum() for each in floats)
        latest = torch.autograd.grad(loss, floats, create_graph=True)
        found = [*found, *latest]
    return found


@pytest.mark.parametrize("case", range(20))
def test_values_and_gradients(rng, request, tune, case):
    if case % 2:
        request.getfixturevalue("small_tasks")
        tune(sources, CACHED_SHARE=0)
    order = 1 + (case % 4 == 0)
    layer = Layer(rng, KINDS[case % len(KINDS)], steps=9 if order == 1 else 6)
    plain = functools.partial(layer, stook)
    found = derivatives(stook.fuse(plain), layer, case, order)
    for oracle in (plain, functools.partial(layer, TORCH)):
        expected = derivatives(oracle, layer, case, order)
        torch.testing.assert_close(found, expected, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("case", range(5))
def test_float32_with_any_strides(rng, device, tune, case):
    tune(schedule, STORED_ROW_BYTES=case % 2 * 32)
    tune(emission, UNROLLED=1 + case % 2 * 3)
    layer = Layer(rng, KINDS[case], steps=8)
    expected = layer(TORCH, *(torch.tensor(each) for each in layer.arguments))
    given = [each.astype("f4") if each.dtype == "f8" else each for each in layer.arguments]
    placed = [relaid(rng, each) if device == "cpu" else put(rng, each, device) for each in given]
    for result, own in zip(
        stook.fuse(functools.partial(layer, stook))(*placed), expected, strict=True
    ):
        result = result if device == "cpu" else read(result, device)
        assert result.dtype == np.float32
        np.testing.assert_allclose(
            result, own, rtol=1e-3, atol=1e-4 * (1 + own.abs().sum() / max(own.numel(), 1))
        )
