"""A checkpointed function has the results and gradients of the plain one."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from stook.random import Generator


def noisy(g, x):
    shuffled = g.permuted(x * g.normal(x.shape))
    return (shuffled * g.random(x.shape)).sin()


def with_a_child(g, x):
    return noisy(g.spawn(1)[0], noisy(Generator(5, like=x), x))


def gradients(run, backward_passes=2):
    """Of two forward passes that are both made before any backward pass; then the next draws."""
    g, x = Generator(0, like=torch.empty(0)), torch.linspace(1, 2, 12).requires_grad_()
    first, second = run(g, x), run(g, x)
    for loss in (first.sum(), (2 * second).sum()):
        for left in reversed(range(backward_passes)):
            loss.backward(retain_graph=left > 0)
    return first, second, x.grad, g.random(3), g.spawn(1)[0].random(3)


@pytest.mark.parametrize("function", [noisy, with_a_child])
@pytest.mark.parametrize("reentrant", [False, True])
def test_the_backward_pass_sees_the_same_draws(function, reentrant):
    run = functools.partial(checkpoint, function, use_reentrant=reentrant)
    torch.testing.assert_close(gradients(run), gradients(function))


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("outer", [False, True])
@pytest.mark.parametrize("inner", [False, True])
def test_nested_checkpoints(outer, inner):
    def block(g, x, run=lambda function, *args: function(*args)):
        return noisy(g, run(noisy, g, noisy(g, x)))

    nested = functools.partial(block, run=functools.partial(checkpoint, use_reentrant=inner))
    run = functools.partial(checkpoint, nested, use_reentrant=outer)
    torch.testing.assert_close(gradients(run), gradients(block))


@pytest.mark.parametrize("reentrant", [False, True])
def test_an_unseeded_generator_made_inside(reentrant):
    x = torch.ones(9, requires_grad=True)
    y = checkpoint(lambda x: x * Generator(like=x).random(9), x, use_reentrant=reentrant)
    y.sum().backward()
    assert torch.equal(x.grad, y)


def test_a_gradient_hook_draws_anew():
    def block(x):
        y = x * 1
        if y.requires_grad:
            y.register_hook(lambda gradient: gradient * g.random(4))
        return y * 1

    x = torch.ones(4, requires_grad=True)
    g = Generator(0, like=x)
    checkpoint(block, x, use_reentrant=True).sum().backward()
    assert torch.equal(x.grad, Generator(0, like=x).random(4))


def test_a_draw_that_the_forward_pass_did_not_make_is_refused():
    x, passes = torch.ones(4, requires_grad=True), iter([False, True])
    g = Generator(0, like=x)
    y = checkpoint(lambda x: x * (g.random(4) if next(passes) else 1), x, use_reentrant=True)
    with pytest.raises(RuntimeError, match="checkpoint is recomputing"):
        y.sum().backward()


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("compiled", ["inside", "outside"])
def test_with_torch_compile(compiled, reentrant, backend):
    torch._dynamo.reset()
    inner = torch.compile(noisy, backend=backend) if compiled == "inside" else noisy

    def run(g, x):
        return checkpoint(inner, g, x, use_reentrant=reentrant)

    run = torch.compile(run, backend=backend) if compiled == "outside" else run
    torch.testing.assert_close(gradients(run, 1), gradients(noisy, 1))
