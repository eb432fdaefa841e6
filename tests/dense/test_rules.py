"""Tensors: gradients, forward mode, vmap and compilation, against PyTorch's own operators."""

import functools

import pytest
import torch
from torch.func import grad, jvp, vmap
from torch.nn import functional
from torch.testing import assert_close

import stook
from stook.dense.contraction import long_sums
from tests.dense import oracle


def tensors(rng, *shapes):
    return [torch.from_numpy(oracle.normal(rng, *shape, dtype=float)) for shape in shapes]


def finish(activation, x):
    return x if activation is None else getattr(functional, activation)(x)


def torch_conv(x, w, bias=None, *, padding, layout, activation=None, **options):
    if layout == "NHWC":
        x, w = x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1)
    y = torch.conv2d(functional.pad(x, (*padding[1], *padding[0])), w, bias, **options)
    return finish(activation, y.permute(0, 2, 3, 1) if layout == "NHWC" else y)


def assert_same_derivatives(rng, ours, theirs, operands, forward=True):
    leaves = [operand.clone().requires_grad_() for operand in operands]
    results = ours(*leaves), theirs(*leaves)
    assert_close(*results)
    (weights,) = tensors(rng, results[0].shape)
    assert_close(*[torch.autograd.grad(y, leaves, weights.to(y.dtype)) for y in results])
    if forward:
        tangents = tuple(operand.flip(-1) for operand in operands)
        assert_close(*[jvp(f, tuple(operands), tangents)[1] for f in (ours, theirs)])


@pytest.mark.parametrize(
    ("a", "b", "bias", "activation"),
    [
        *[((5, 3), (3, 4), (4,), each) for each in oracle.ACTIVATIONS],
        ((2, 1, 5, 3), (3, 3, 4), (5, 1), None),
        ((2, 5, 3), (3,), (5,), None),
        ((3,), (2, 3, 4), (1,), None),
        ((3,), (3,), (), None),
    ],
)
def test_matmul(rng, a, b, bias, activation):
    def ours(a, b, bias):
        return stook.matmul(a, b, bias=bias, activation=activation)

    def theirs(a, b, bias):
        return finish(activation, a @ b + bias)

    operands = tensors(rng, a, b, bias)
    assert_same_derivatives(rng, ours, theirs, operands, forward=bool(bias))
    for axes in [(0, None, None), (None, 0, 0), (None, None, 0)] * (activation is None):
        pairs = zip(operands, axes, strict=True)
        batch = [each if axis is None else torch.stack([each, -2 * each]) for each, axis in pairs]
        assert_close(vmap(ours, axes)(*batch), vmap(theirs, axes)(*batch))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_slope_of_elu_is_accurate_far_below_zero(dtype):
    x = torch.linspace(-80, 3, 84, dtype=dtype)[:, None].requires_grad_()
    stook.matmul(x, torch.ones(1, 1, dtype=dtype), activation="elu").sum().backward()
    assert_close(x.grad, torch.where(x > 0, 1, x.exp()), rtol=1e-6, atol=0)


@pytest.mark.parametrize("activation", ["elu", "gelu", "silu"])
def test_the_backward_pass_does_not_compute_the_product_again(rng, small_tasks, activation):
    x, w = tensors(rng, (2, 9, 7, 3), (5, 3, 1, 1))
    x, options = x.permute(0, 3, 1, 2), {"layout": "NCHW", "activation": activation}
    fused = stook.conv2d(x, w, **options)
    y = stook.conv2d(x.requires_grad_(), w, **options)
    assert torch.equal(y, fused)
    assert y.stride() == fused.stride()
    plan = str(stook.plan(torch.autograd.grad, y, x, torch.ones_like(y)))
    assert plan.count("contract:") + plan.count("convolve_planes:") == 1


@pytest.mark.parametrize("activation", ["elu", "gelu", "silu"])
def test_a_kept_product_under_transformations(rng, activation):
    def everything(layer):
        first = grad(lambda x, w: layer(x, w).square().sum(), 1)
        return vmap(first, (1, None))(x, w), torch.func.jacfwd(first, 1)(x[:, 0], w)

    x, w = tensors(rng, (5, 2, 3), (3, 4))
    ours = everything(functools.partial(stook.matmul, activation=activation))
    assert_close(ours, everything(lambda x, w: finish(activation, x @ w)))


def test_a_kept_product_of_any_layout_is_not_computed_again(rng):
    x, w = (each.requires_grad_() for each in tensors(rng, (2, 3, 5, 7), (4, 3, 1, 1)))
    for view in (x, x.contiguous(memory_format=torch.channels_last), x[:, :, ::2], x[:0]):
        ours = stook.conv2d(view, w, layout="NCHW", activation="silu")
        theirs = functional.silu(functional.conv2d(view, w))
        assert_close(ours, theirs)
        before = stook.stats().launches
        found = torch.autograd.grad(ours.mul_(2).sum(), w, create_graph=True)
        assert stook.stats().launches - before == 3  # the slope, and the two gradients
        assert_close(found, torch.autograd.grad(2 * theirs.sum(), w))


def test_half_precision_is_rounded_once_with_or_without_a_gradient(rng):
    x, w = (each.bfloat16() for each in tensors(rng, (9, 7), (7, 11)))
    fused = stook.matmul(x, w, activation="gelu")
    y = stook.matmul(x.requires_grad_(), w, activation="gelu")
    assert torch.equal(y, fused)
    (expected,) = torch.autograd.grad(functional.gelu(x.double() @ w.double()).sum(), x)
    assert_close(torch.autograd.grad(y.sum(), x)[0], expected, rtol=0.05, atol=0.1)


def test_the_gradient_of_transposed_weights_lies_as_they_do(rng):
    x, w = (each.requires_grad_() for each in tensors(rng, (2, 5, 3), (4, 3)))
    assert torch.autograd.grad(stook.matmul(x, w.T).sum(), w)[0].is_contiguous()
    assert_same_derivatives(rng, lambda x, w: stook.matmul(x, w.T), functional.linear, [x, w])


def test_complex_and_mixed_dtypes(rng):
    a, b, c = tensors(rng, (5, 3), (3, 4), (3, 4))
    operands = [a.float(), torch.complex(b, c)]
    assert_same_derivatives(rng, stook.matmul, lambda a, b: a.to(b.dtype) @ b, operands)


def test_random_convolutions(rng):
    for _ in range(5):
        *arrays, options = oracle.random_conv(rng, (1, 4, 16), (4, 9), float)
        operands = [torch.from_numpy(array) for array in arrays if array is not None]
        ours, theirs = (functools.partial(f, **options) for f in (stook.conv2d, torch_conv))
        assert_same_derivatives(rng, ours, theirs, operands, forward=False)


@pytest.mark.parametrize(("groups", "algorithm"), [(4, "direct"), (1, "winograd")])
def test_depthwise_and_winograd_gradients(rng, groups, algorithm):
    options = {
        "padding": ((1, 3), (0, 1)),
        "layout": "NHWC",
        "groups": groups,
        "activation": "silu",
    }
    ours = functools.partial(stook.conv2d, algorithm=algorithm, **options)
    operands = tensors(rng, (2, 5, 6, 4), (3, 3, 4 // groups, 4), (4,))
    assert_same_derivatives(rng, ours, functools.partial(torch_conv, **options), operands)


@pytest.mark.parametrize(
    ("images", "groups", "filters", "stride"), [(1, 3, 3, 1), (5, 1, 9, 2), (2, 1, 9, 2)]
)
def test_gradients_of_planes_and_of_long_sums(rng, tune, images, groups, filters, stride):
    tune(long_sums, PART_TERMS=16, PART_WORK=1)
    options = {"padding": ((1, 0), (2, 1)), "layout": "NCHW", "groups": groups, "stride": stride}
    ours, theirs = (functools.partial(f, **options) for f in (stook.conv2d, torch_conv))
    operands = tensors(rng, (images, 3, 23, 37), (filters, 3 // groups, 3, 3))
    y = ours(*[each.requires_grad_() for each in operands])
    plan = str(stook.plan(torch.autograd.grad, y, operands, torch.ones_like(y)))
    assert "convolve_planes" in plan
    assert "add_parts" in plan
    assert_same_derivatives(rng, ours, theirs, operands, forward=False)


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_per_sample_gradients_ensembles_and_second_derivatives(rng, layout):
    options = {"padding": ((1, 1), (1, 1)), "layout": layout, "stride": 2, "activation": "tanh"}
    x, w, bias = tensors(rng, (3, 1, 2, 2, 2), (3, 2, 2, 2, 2), (3, 2))

    def everything(conv):
        gradients = grad(lambda *operands: conv(*operands, **options).square().sum(), (0, 1, 2))
        penalty = grad(lambda x, w: sum(g.square().sum() for g in gradients(x, w, bias[0])), (0, 1))
        per_sample = vmap(gradients, (0, None, None))(x, w[0], bias[0])
        return per_sample, vmap(gradients, (None, 0, 0))(x[0], w, bias), penalty(x[0], w[0])

    assert_close(everything(stook.conv2d), everything(torch_conv))


def test_no_gradient_reaches_packed_weights(rng):
    x, w = (each.requires_grad_() for each in tensors(rng, (5, 3), (3, 4)))
    stook.matmul(x, stook.pack(stook.matmul, x, w)).sum().backward()
    assert w.grad is None
    assert_close(x.grad, w.sum(1).expand(5, 3))


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_whole(rng, dynamic):
    x, w, head = tensors(rng, (3, 5, 5, 4), (2, 2, 4, 4), (4, 4))
    packed, schedule = stook.pack(stook.matmul, x, head), stook.Schedule().vectorize("c", 4)

    def network(x, w):
        y = stook.conv2d(x, w, padding=(1, 0), activation="relu", schedule=schedule)
        return stook.matmul(stook.matmul(y, head), packed, bias=head[0], activation="gelu")

    compiled = torch.compile(network, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    assert_same_derivatives(rng, compiled, network, [x, w], forward=False)
