"""Programs whose meaning a rewrite could change without changing a plain model's results."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional as F

from tests.torch_ops.compiler.eager import check, compiled, ran


def test_a_convolution_is_added_into_a_slice_that_is_written_again():
    def layer(x, weight, canvas):
        window = canvas[:, :4]
        window += F.conv2d(x, weight, padding=1)
        return window.relu_()

    check(layer, (torch.randn(2, 4, 5, 5), torch.randn(4, 4, 3, 3), torch.randn(2, 8, 5, 5)))
    assert "conv2d" in ran()


def test_the_input_and_bias_of_a_frozen_layer_are_written():
    def layer(x, weight, bias):
        x = x * 2
        x += F.linear(x, weight, bias)
        return x, bias.neg_()

    check(layer, (torch.randn(5, 6, requires_grad=True), torch.randn(6, 6), torch.randn(6)))
    assert "linear" in ran()


def test_attention_is_written_after_a_graph_break():
    def layer(x, scores, i, j):
        weights = scores.exp()
        weights = weights / torch.zeros(len(x)).index_add(0, j, weights)[j]
        y = torch.zeros_like(x).index_add(0, j, x[i] * weights[:, None])
        torch._dynamo.graph_break()
        return y.relu_()

    x, scores = torch.randn(9, 4, requires_grad=True), torch.randn(40, requires_grad=True)
    check(layer, (x, scores, *torch.randint(9, (2, 40))))
    assert "index_add" in ran()


@pytest.mark.parametrize(
    "message",
    [
        lambda m, counts: m.add(counts.to(torch.uint8), alpha=2),
        lambda m, counts: m * (counts.to(torch.uint8) > -1),
        lambda m, counts: m * (counts.int() * 1000) ** 2.0,
        lambda m, counts: (m - 1).clamp(m.round(), m.round() * 0.5),
    ],
    ids=["scaled bytes", "compared bytes", "squared integers", "bounds that meet"],
)
def test_arithmetic_that_numpy_defines_otherwise(message):
    def layer(x, counts, i):
        return torch.zeros_like(x).index_add(0, i, message(x[i], counts))

    x = torch.randn(9, 4, requires_grad=True)
    check(layer, (x, torch.randint(255, (40, 1)), torch.randint(9, (40,))))
    assert "index_add" in ran()


def test_forward_mode_through_a_frozen_network():
    model = torch.nn.Sequential(torch.nn.Conv2d(4, 4, 3), torch.nn.MaxPool2d(2))
    model.requires_grad_(False)
    with forward_ad.dual_level():
        x = forward_ad.make_dual(*torch.randn(2, 1, 4, 6, 6))
        found, expected = (forward_ad.unpack_dual(f(x)) for f in (compiled(model), model))
    torch.testing.assert_close(found, expected)


def test_a_region_with_more_numbers_than_fuse_takes():
    def layer(x, i):
        m = x[i]
        for step in range(40):
            m = m.clamp(step / 100 - 2, 3 - step / 100)
        return torch.zeros_like(x).index_add(0, i, m)

    check(layer, (torch.randn(9, 4, requires_grad=True), torch.randint(9, (40,))))
