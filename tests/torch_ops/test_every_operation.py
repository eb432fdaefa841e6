"""Every public operation under `backward`, `torch.func` and `torch.compile`."""

import pytest
import torch

import stook

IDS, MASK = torch.tensor([2, 0, 2, 1]), torch.tensor([[1, 0, 1], [0, 0, 1], [1, 1, 1], [0, 1, 0]])
ROWS = stook.IndexDims((1,), (0,), (0,))
SEGMENTS = stook.Segments(IDS, 3)
FUSED = stook.fuse(lambda a, b: (a * b, a / b))

# Each takes two (4, 3) tensors of positive numbers.
CALLS = {
    "take": lambda a, b: stook.take(a, IDS, 0) * b,
    "take_along_axis": lambda a, b: stook.take_along_axis(a, IDS[:, None], 1) * b,
    "gather": lambda a, b: stook.gather(a, IDS[:, None], ROWS, (1, 3)) * b,
    "roll": lambda a, b: stook.roll(a, IDS) * b,
    "at": lambda a, b: stook.at(a)[IDS].multiply(stook.at(b)[::-1].get()),
    "scatter": lambda a, b: stook.scatter(a, IDS[:, None], b, ROWS, reduce="mean"),
    "scatter_along_axis": lambda a, b: stook.scatter_along_axis(
        a, IDS[:, None], b, 0, reduce="max"
    ),
    "segment_reduce": lambda a, b: stook.segment_reduce(a * b, IDS, 3, reduce="logsumexp"),
    "segment_softmax": lambda a, b: stook.segment_softmax(a, IDS, 3) * b,
    "Segments": lambda a, b: stook.segment_reduce(a * b, SEGMENTS),
    "unpad": lambda a, b: stook.unpad(a * b, MASK, size=8).values,
    "pad": lambda a, b: stook.pad(a * b, torch.tensor([5, 0, 3, 1]), (2, 3)),
    "abs": lambda a, b: stook.abs(a - b),
    **{
        name: lambda a, b, name=name: getattr(stook, name)(a) * b
        for name in ("exp", "log", "sqrt", "tanh", "softmax", "log_softmax")
    },
    **{
        name: lambda a, b, name=name: getattr(stook, name)(a, 0) * b
        for name in ("sum", "mean", "max", "min", "argmax")
    },
    "maximum": lambda a, b: stook.maximum(a, b),
    "minimum": lambda a, b: stook.minimum(a, b),
    "where": lambda a, b: stook.where(MASK, a, b),
    "concatenate": lambda a, b: stook.concatenate([a, b], 1),
    "matmul": lambda a, b: stook.matmul(a, b.T, activation="silu"),
    "conv2d": lambda a, b: stook.conv2d(a.view(1, 2, 2, 3), b.view(2, 1, 3, 2), padding="same"),
    "fuse": lambda a, b: torch.stack(FUSED(a, b)),
}
# These take no tensor that has a gradient.
OTHERS = {
    *(
        "Array",
        "arange",
        "asarray",
        "empty",
        "full",
        "zeros",
        "devices",
        "synchronize",
        "IndexDims",
    ),
    *("plan", "stats", "empty_cache", "get_num_threads", "set_num_threads"),
    *("Schedule", "pack", "tune", "vector_width"),
}


def test_the_table_is_complete():
    assert set(stook.__all__) == CALLS.keys() | OTHERS


@pytest.mark.parametrize("name", CALLS)
def test_each_transformation_agrees_with_finite_differences(rng, name):
    a, b, *steps = torch.tensor(rng.uniform(0.5, 2, (4, 4, 3)))

    def loss(a, b):
        return CALLS[name](a, b).sin().sum()

    def gradient_of(function):
        leaves = a.clone().requires_grad_(), b.clone().requires_grad_()
        return torch.autograd.grad(function(*leaves), leaves, materialize_grads=True)

    ahead, behind = (loss(a + h * steps[0], b + h * steps[1]) for h in (1e-6, -1e-6))
    slope, gradient = (ahead - behind) / 2e-6, gradient_of(loss)
    torch.testing.assert_close(
        sum(map(torch.sum, map(torch.mul, gradient, steps))), slope, rtol=1e-6, atol=1e-6
    )
    torch.testing.assert_close(
        torch.func.jvp(loss, (a, b), tuple(steps))[1], slope, rtol=1e-6, atol=1e-6
    )

    each = torch.vmap(torch.func.grad(loss, (0, 1)))(torch.stack([b, a]), torch.stack([a, b]))
    torch.testing.assert_close(tuple(part[1] for part in each), gradient)
    torch._dynamo.reset()
    torch.testing.assert_close(
        gradient_of(torch.compile(loss, backend="aot_eager", fullgraph=True)), gradient
    )
