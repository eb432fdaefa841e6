"""Gradients, `torch.func` and `torch.compile`, against finite differences and PyTorch's own."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import stook


@stook.fuse
def formula(a, b):
    chosen = stook.where(a > b, stook.sqrt(a), stook.maximum(a, 0.9) ** b)
    return stook.tanh(a / b) * chosen - stook.log(stook.abs(-a) + stook.exp(b)) + a % b


def reference(a, b):
    chosen = torch.where(a > b, a.sqrt(), a.clamp(min=0.9) ** b)
    return (a / b).tanh() * chosen - (a.abs() + b.exp()).log() + a % b


PAIR = stook.fuse(lambda a, b, rate: (a * b, a - rate * b))
CASES = {
    "fuse": (formula, reference),
    "several": (
        lambda a, b: PAIR(a, b, 0.5)[1] * PAIR(a, b, 2)[0],
        lambda a, b: (a - 0.5 * b) * a * b,
    ),
    "minimum": (stook.minimum, torch.minimum),
    "sum": (lambda a, b: stook.sum(a, 0) * stook.mean(b), lambda a, b: a.sum(0) * b.mean()),
    "max": (
        lambda a, b: stook.max(a, 1, True) * stook.min(b),
        lambda a, b: a.amax(1, True) * b.min(),
    ),
    "softmax": (
        lambda a, b: stook.softmax(a, 0) * stook.log_softmax(b),
        lambda a, b: a.softmax(0) * b.log_softmax(0),
    ),
    "concatenate": (
        lambda a, b: stook.concatenate([a, b[None]]),
        lambda a, b: torch.cat([a, b[None]]),
    ),
}


@pytest.fixture
def operands(rng):
    return tuple(
        torch.tensor(rng.uniform(0.5, 2, shape), requires_grad=True) for shape in ((2, 3), 3)
    )


@pytest.mark.parametrize("case", CASES)
def test_derivatives(operands, case):
    ours, theirs = CASES[case]
    torch.testing.assert_close(ours(*operands), theirs(*operands))
    assert gradcheck(ours, operands, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(ours, operands, fast_mode=True)


@pytest.mark.parametrize("case", CASES)
def test_vmap_of_grad(operands, case):
    a, b = operands
    results = [
        torch.func.vmap(torch.func.grad(lambda b, f=f: f(a, b).square().sum()))(
            torch.stack([b, b + 1])
        )
        for f in CASES[case]
    ]
    torch.testing.assert_close(*results)


def test_compile_with_changing_sizes(rng):
    def run(side, a, b):
        return sum(pair[side](a, b).square().sum() for pair in CASES.values())

    compiled = torch.compile(
        lambda a, b: run(0, a, b), backend="aot_eager", fullgraph=True, dynamic=True
    )
    for rows in (4, 5):
        a, b = (
            torch.tensor(rng.uniform(0.5, 2, shape), requires_grad=True) for shape in ((rows, 3), 3)
        )
        torch.testing.assert_close(
            *(torch.autograd.grad(y, (a, b)) for y in (compiled(a, b), run(1, a, b)))
        )


def test_complex_gradients():
    z, x = torch.tensor([1 + 2j, -3j], dtype=torch.cdouble), torch.tensor([0.5, 2.0]).double()
    function = stook.fuse(lambda z, x: z * z / (x + 1j) + stook.abs(z))
    assert gradcheck(function, (z.requires_grad_(), x.requires_grad_()), check_forward_ad=True)


def test_ties_share_the_gradient_and_the_branch_not_taken_gives_none():
    x = torch.tensor([0.0, 2.0, 2.0], requires_grad=True)
    guarded = stook.fuse(lambda x: stook.where(x > 0, stook.log(x), 0))
    (stook.max(x) + guarded(x).sum() + stook.maximum(x, 0).sum()).backward()
    assert x.grad.tolist() == [0.5, 2, 2]


def test_an_update_in_place_is_seen_by_autograd():
    w, m = torch.ones(2, requires_grad=True), torch.ones(2)
    loss = (w * m).sum()
    with torch.no_grad():
        PAIR(w, m, 3, out=(w, m))
    assert m.tolist() == [-2, -2]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_clamp_stops_the_gradient_before_a_pole():
    x = torch.tensor([-1.0, 4.0], requires_grad=True)
    stook.fuse(lambda x: stook.sqrt(stook.maximum(x, 0)) + stook.where(x > 0, x, 0) ** 0.5001)(
        x
    ).sum().backward()
    torch.testing.assert_close(x.grad, torch.tensor([0, 0.5]), rtol=1e-3, atol=0)


def test_forward_mode_passes_over_discrete_results():
    x = torch.tensor([1.0, 3.0, 2.0])
    assert torch.func.jvp(lambda x: x * stook.argmax(x), (x,), (x,))[1].equal(x)


def test_a_broadcast_half_s_gradient_is_summed_before_it_is_rounded():
    x = torch.ones(1, dtype=torch.bfloat16, requires_grad=True)
    PAIR(x, torch.tensor([1001.0, -1000.0]), 0)[0].sum().backward()
    assert x.grad.item() == 1


def test_compiled_results_have_the_same_strides():
    flatten = torch.compile(
        lambda x: stook.exp(x.T).T.view(-1), backend="aot_eager", fullgraph=True
    )
    x = torch.rand(3, 4)
    torch.testing.assert_close(flatten(x), x.exp().flatten())
