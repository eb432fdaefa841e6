"""Tensors: gradients, `torch.func`, `torch.compile`, and DataLoader workers."""

import pickle

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import stook
from stook.random import Generator
from tests.core.test_cuda_arrays import shim, to_gpu  # noqa: F401  (fixtures)
from tests.random.draws import DRAWS


def for_tensors(seed=0):
    return Generator(seed, like=torch.empty(0))


@pytest.mark.parametrize("name", DRAWS)
def test_tensors_get_the_same_numbers(name):
    g, plain = pickle.loads(pickle.dumps(for_tensors())), Generator(0)
    for _ in range(2):  # prepared, then repeated
        drawn = DRAWS[name](g, 9, 0)
        assert type(drawn) is torch.Tensor
        assert drawn.numpy().tobytes() == DRAWS[name](plain, 9, 0).tobytes()


def test_masks_are_made_on_a_tensors_gpu_and_stream(to_gpu):  # noqa: F811
    like, before = to_gpu(torch.empty(1)), stook.stats()
    masks = Generator(0, like=like).shapley_masks(9, 12)
    assert (masks.device, stook.stats().uploads) == (like.device, before.uploads)
    assert masks.tolist() == Generator(0).shapley_masks(9, 12).tolist()


def test_without_like_an_argument_decides_and_with_it_only_x():
    g, weights = Generator(0), torch.ones(3, requires_grad=True)
    for drawn in (g.sample(2, 3, 2, p=weights), g.subsets(torch.tensor([1]), 3, torch.bfloat16)):
        assert (type(drawn), drawn.requires_grad) == (torch.Tensor, False)
    g = Generator(0, like=np.empty(0))
    assert type(g.sample(2, 3, 2, p=weights)) is np.ndarray
    assert g.permuted(weights).requires_grad
    with pytest.raises(ValueError, match=r"p\[1\] is -2"):
        for_tensors().sample(1, 2, 1, p=torch.tensor([1, -2], dtype=torch.bfloat16))


def test_derivatives_follow_the_same_shuffle():
    x = torch.arange(12.0, dtype=torch.float64).reshape(3, 4).requires_grad_()

    def shuffle(x):
        return Generator(1).permuted(x, 0)

    order = shuffle(x.detach()).long().ravel()
    assert torch.equal(shuffle(x).ravel(), order.double())
    assert torch.autograd.gradcheck(shuffle, x, check_forward_ad=True)
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        assert torch.equal(jacobian(shuffle)(x).reshape(12, 12), torch.eye(12).double()[order])


def test_each_member_of_a_vmapped_batch_has_draws_of_its_own():
    x, sizes = torch.arange(240.0).reshape(4, 6, 10), torch.arange(8).reshape(4, 2)
    assert torch.equal(torch.vmap(Generator(1).permuted)(x), Generator(1).permuted(x))
    for g in (Generator(1), for_tensors(1)):
        assert torch.equal(
            torch.vmap(g.subsets, (0, None))(sizes, 9), Generator(1).subsets(sizes, 9)
        )
    g, flat = Generator(1), Generator(1)
    drawn = torch.vmap(lambda p: g.sample(6, 10, 3, p=p))(x)
    assert torch.equal(drawn.reshape(24, 3), flat.sample(24, 10, 3, p=x.reshape(24, 10)))
    drawn = torch.vmap(lambda p: g.sample(2, 10, 3, p=p))(x[:, 0])
    assert torch.equal(
        drawn.reshape(8, 3), flat.sample(8, 10, 3, p=x[:, 0].repeat_interleave(2, 0))
    )
    gradient = torch.vmap(torch.func.grad(lambda x: (g.permuted(x) ** 2).sum()))(x)
    assert torch.equal(gradient, 2 * x)


def step(g, x):
    rows, n = x.shape
    masked = g.permuted(x) * g.shapley_masks(rows, n, paired=True, first_row=rows)
    masked = masked + g.uniform_masks(rows, n, torch.float64) + g.normal(x.shape)
    masked = masked * g.subsets(g.integers(1, n, rows), n) + g.permutations(rows, n, "i4")
    drawn = g.sample(rows, n, 2, p=x) + g.sample(rows, n, 2) + g.sample(rows, n, 2, replace=True)
    return masked.gather(1, drawn // 3)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_graph_draws_anew_and_as_uncompiled_code_does(dynamic):
    torch._dynamo.reset()
    graphs, g, eager = [], for_tensors(), for_tensors()

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(step, fullgraph=True, dynamic=dynamic, backend=backend)
    for rows in (4, 4, 7 if dynamic else 4):
        x = (torch.arange(rows * 5.0).reshape(rows, 5) + 1).clone().requires_grad_()
        got, expected = compiled(g, x), step(eager, x)
        assert torch.equal(got, expected)
        assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (got, expected)))
        assert torch.equal(g.random(2), eager.random(2))
    assert len(graphs) == 1


def test_every_draw_works_under_each_transformation():
    def draws(g, x):
        return [draw(g, 3, 2).double() * x for draw in DRAWS.values()]

    def total(x):
        return sum(part.sum() for part in draws(for_tensors(), x))

    x = torch.tensor([2.0, 3.0], dtype=torch.float64)
    expected = draws(for_tensors(), x[0])
    mapped = torch.vmap(lambda x: draws(for_tensors(), x))(x)
    assert all(torch.equal(got[0], wanted) for got, wanted in zip(mapped, expected, strict=True))
    torch.testing.assert_close(torch.func.grad(total)(x[0]), total(x[0]) / 2)
    torch.testing.assert_close(torch.func.jvp(total, (x[0],), (x[0],))[1], total(x[0]))


def test_a_compiled_gradient_draws_anew():
    def gradient(g):
        return torch.func.grad(lambda x: (g.permuted(x) * g.permuted([1, 2, 3, 4])).sum())

    torch._dynamo.reset()
    compiled = torch.compile(gradient(for_tensors()), fullgraph=True, backend="aot_eager")
    eager = gradient(for_tensors())
    for _ in range(3):
        assert torch.equal(compiled(torch.ones(4)), eager(torch.ones(4)))


def test_numpy_draws_and_new_generators_leave_the_graph():
    torch._dynamo.reset()

    def run(g, x):
        return x + torch.from_numpy(g.uniform_masks(2, 9)) + Generator(3, like=x).random(9)

    g, eager, compiled = Generator(0), Generator(0), torch.compile(run, backend="aot_eager")
    for _ in range(3):
        assert torch.equal(compiled(g, torch.ones(9)), run(eager, torch.ones(9)))


def test_export_is_refused_since_it_would_freeze_the_draw():
    class Noise(torch.nn.Module):
        def forward(self, x):
            return x + g.random(3)

    g = for_tensors()
    with pytest.raises(RuntimeError, match="would keep one draw for all its runs"):
        torch.export.export(Noise(), (torch.ones(3),), strict=False)
    with pytest.raises(RuntimeError, match="cannot keep a generator"):
        torch.export.export(Noise(), (torch.ones(3),), strict=True)
    with pytest.raises(RuntimeError, match="make_fx would keep one draw"):
        make_fx(Noise())(torch.ones(3))
