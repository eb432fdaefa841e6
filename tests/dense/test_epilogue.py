"""A formula with further operands at the end of each kind of product."""

import numpy as np
import pytest
import torch

import stook
from stook.dense.api import with_epilogue
from stook.dense.contraction import long_sums
from stook.dense.conv.geometry import as_options
from stook.dense.epilogue import traced
from stook.formula.functions import call
from tests.arrays import guarded
from tests.dense import oracle
from tests.dense.oracle import assert_close, normal

CLAMPED = traced(lambda y, bias, skip: call("clip", y + bias, 0, 6) + skip, *["float32"] * 3)
SMOOTH = traced(lambda y, bias, skip: call("tanh", y + bias) * skip, *["float32"] * 3)
ACTIVATED = traced(lambda y, bias, skip: call("tanh", y * bias + skip), *["float32"] * 3)
EXPECTED = {
    ACTIVATED: lambda y, bias, skip: np.tanh(y * bias + skip),
    CLAMPED: lambda y, bias, skip: np.clip(y + bias, 0, 6) + skip,
    SMOOTH: lambda y, bias, skip: np.tanh(y + bias) * skip,
}


@pytest.mark.parametrize(
    ("formula", "depth", "kernel"),
    [(CLAMPED, 20, "contract"), (SMOOTH, 20, "contract"), (CLAMPED, 300, "add_parts")],
)
def test_after_matmul(rng, tune, formula, depth, kernel):
    tune(long_sums, PART_WORK=1, READ_PER_RESULT=1)
    a, b = normal(rng, 2, 7, depth) / 4, normal(rng, depth, 19)
    operands = guarded(normal(rng, 19)), guarded(normal(rng, 2, 7, 19))
    assert str(stook.plan(with_epilogue, formula, a, b, *operands)).count(f"{kernel}:") == 1
    expected = EXPECTED[formula](oracle.matmul(a, b), *operands)
    assert_close(with_epilogue(formula, a, b, *operands), expected)


@pytest.mark.parametrize(
    ("layout", "groups", "channels", "taps", "algorithm", "sign"),
    [
        ("NHWC", 1, 16, 3, "direct", "contract"),
        ("NHWC", 20, 1, 3, "direct", "convolve_depthwise"),
        ("NCHW", 1, 16, 1, "direct", "yxi"),
        ("NCHW", 2, 3, 3, "direct", "convolve_planes"),
        ("NCHW", 1, 16, 3, "winograd", "Winograd"),
    ],
)
def test_after_each_kind_of_convolution(rng, layout, groups, channels, taps, algorithm, sign):
    x, w = normal(rng, 2, 5, 19, groups * channels), normal(rng, taps, taps, channels, 20) / 4
    bias, skip = normal(rng, 20), normal(rng, 2, 5, 19, 20)
    if layout == "NCHW":
        x, skip = (each.transpose(0, 3, 1, 2).copy() for each in (x, skip))
        w, bias = w.transpose(3, 2, 0, 1).copy(), bias[:, None, None]
    options = as_options("conv2d", 1, "same", 1, groups, layout, algorithm)
    arguments = CLAMPED, x, w, guarded(bias), guarded(skip)
    assert sign in str(stook.plan(with_epilogue, *arguments, conv2d=options))
    plain = oracle.conv2d(x, w, padding=[[taps // 2] * 2] * 2, groups=groups, layout=layout)
    assert_close(with_epilogue(*arguments, conv2d=options), EXPECTED[CLAMPED](plain, bias, skip))


@pytest.mark.parametrize("formula", [SMOOTH, ACTIVATED])
def test_long_formulas_after_a_planar_convolution(rng, formula):
    x, w = normal(rng, 2, 3, 5, 19), normal(rng, 7, 3, 3, 3) / 4
    operands = guarded(normal(rng, 7, 1, 1)), guarded(normal(rng, 2, 7, 5, 19))
    options = as_options("conv2d", 1, "same", 1, 1, "NCHW", "direct")
    plain = oracle.conv2d(x, w, padding=[[1, 1]] * 2, layout="NCHW")
    result = with_epilogue(formula, x, w, *operands, conv2d=options)
    assert_close(result, EXPECTED[formula](plain, *operands))


def test_gradients_reach_every_operand(rng):
    shapes = (5, 3), (3, 4), (4,), (5, 4)
    a, b, bias, skip = given = [torch.from_numpy(normal(rng, *s)).requires_grad_() for s in shapes]
    results = with_epilogue(SMOOTH, *given), (a @ b + bias).tanh() * skip
    torch.testing.assert_close(*[torch.autograd.grad(y.square().sum(), given) for y in results])


def test_mistakes(rng):
    a = normal(rng, 4, 4)
    with pytest.raises(ValueError, match=r"\(3,\), which does not broadcast"):
        with_epilogue(CLAMPED, a, a, a[0, :3], a)
    with pytest.raises(TypeError, match="traced for float64"):
        with_epilogue(CLAMPED, a.astype(float), a, a, a)
