"""The built-in network against PyTorch, in one call and layer by layer."""

import numpy as np
import pytest
import torch
from torch import nn

from stook.shapley import FastSHAP, Surrogate
from stook.shapley.fastshap import networks, tasks
from stook.shapley.fastshap.networks import Perceptron
from tests.shapley.games import classifier


def by_pytorch(layers, x, activation):
    hidden = torch.tensor(x)
    for layer in layers:
        outputs = hidden @ layer[:-1] + layer[-1]
        hidden = getattr(nn.functional, activation)(outputs)
    return outputs


@pytest.mark.parametrize("activation", ["relu", "elu"])
@pytest.mark.parametrize(
    ("sizes", "rows", "is_small"),
    [((8, 16, 16, 3), 64, False), ((7, 41, 17, 3), 13, True), ((1, 33), 5, True)],
)
def test_the_perceptron_trains_as_pytorch_does(rng, tune, activation, sizes, rows, is_small):
    tune(networks, _SMALL_WEIGHTS=is_small << 20)
    network = Perceptron(sizes, activation, "cpu", (0,))
    layers = [torch.tensor(layer, requires_grad=True) for layer in network.layers]
    optimiser = torch.optim.Adam(layers, lr=0.01)
    network.start(rows)
    allowed = [np.full(layer.shape, 2e-5) for layer in layers]
    for _ in range(8):
        x, y = (rng.standard_normal((rows, n), np.float32) for n in (sizes[0], sizes[-1]))
        network.learn(network.forward(network.inputs(x)) - y, 0.01)
        optimiser.zero_grad()
        ((by_pytorch(layers, x, activation) - torch.tensor(y)).square().sum() / 2).backward()
        optimiser.step()
        for errors, layer in zip(allowed, layers, strict=True):
            # Adam makes a whole step of a gradient that is only rounding.
            errors[((layer.grad != 0) & (layer.grad.abs() < 1e-6)).numpy()] = 0.01
    for ours, theirs, errors in zip(network.layers, layers, allowed, strict=True):
        np.testing.assert_array_less(abs(ours - theirs.detach().numpy()), errors)


@pytest.mark.parametrize("count", [0, 1, 7, 97, 500])
def test_masked_rows_are_predicted_without_being_built(rng, small_tasks, count):
    network, owners = Perceptron((12, 35, 3), "elu", "cpu", (0,)), rng.integers(0, 5, 7)
    features = rng.standard_normal((7, 9), np.float32).T
    masks, rows = np.float32(rng.random((count, 5)) < 0.5), np.sort(rng.integers(0, 9, count))
    x = np.hstack([features[rows] * masks[:, owners], masks])
    expected = by_pytorch(map(torch.tensor, network.layers), x, "elu")
    found = network.predict_masked(features, masks, rows, owners)
    np.testing.assert_allclose(found, expected, atol=1e-6)
    np.testing.assert_allclose(network.predict(network.inputs(x)), expected, atol=1e-6)
    with pytest.raises(ValueError, match="must have the shapes"):
        network.predict_masked(features, masks[:, 1:], rows, owners)


@pytest.mark.parametrize("players", [2, 4])
def test_remembered_worths_change_nothing_that_is_learnt(rng, tune, players):
    x, groups = rng.normal(size=(200, 4)), np.arange(4) % players
    s = Surrogate((16,), groups=groups, seed=0).fit(classifier, x, epochs=1)

    def history():
        return FastSHAP(s, (32,), seed=0).fit(x, epochs=3).history

    remembering = history()
    tune(tasks, _MEMO_BYTES=0)
    assert history() == remembering
    tune(tasks, _MANY_MASKS=1000)
    np.testing.assert_allclose(history(), remembering, rtol=1e-3)
