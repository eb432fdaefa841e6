import ml_dtypes
import numpy as np
import pytest
import torch
from torch.func import grad, hessian, vmap

import stook
from stook.dense.ragged.matmul import cpu
from tests.arrays import guarded
from tests.dense import oracle
from tests.dense.oracle import assert_close, normal


def uneven_ids(rng, counts):
    return rng.permutation(np.repeat(np.arange(len(counts)), counts))


@pytest.mark.parametrize(
    ("depth", "columns", "is_transposed", "activation"),
    [
        (35, 131, False, "gelu"),
        (300, 131, False, "gelu"),
        (300, 131, True, None),
        (3, 1, False, None),
    ],
)
def test_groups_of_every_size(rng, small_tasks, threads, depth, columns, is_transposed, activation):
    ids = uneven_ids(rng, [0, 1, 3, 0, 0, 4, 7, 13, 203, 0])
    x, w, bias = (
        normal(rng, len(ids), depth),
        normal(rng, 10, depth, columns),
        normal(rng, 10, columns),
    )
    laid_out = guarded(w.mT.copy()).mT if is_transposed else guarded(w)
    options = {"bias": guarded(bias), "activation": activation}
    result = stook.segment_matmul(guarded(x), laid_out, guarded(ids), **options)
    assert_close(result, oracle.segment_matmul(x, w, ids, bias, activation))
    threads(1)
    order = np.argsort(ids, kind="stable")
    for given, rows in [(stook.Segments(ids, 10), slice(None)), (ids[order], order)]:
        again = stook.segment_matmul(x[rows], laid_out, given, **options)
        np.testing.assert_array_equal(again, result[rows])


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.int32, bool])
def test_other_dtypes_and_strides(rng, dtype):
    x, w = (rng.integers(-1, 2, shape).astype(dtype) for shape in [(9, 40), (3, 20, 3)])
    ids = rng.integers(0, 3, 18).astype(">i2")[::2]
    result = stook.segment_matmul(x[:, ::2], w[::-1], ids)
    expected = np.stack([row @ w[::-1][own] for row, own in zip(x[:, ::2], ids, strict=True)])
    np.testing.assert_array_equal(result, expected.astype(dtype), strict=True)


@pytest.mark.parametrize(
    ("rows", "groups", "depth", "columns"), [(0, 2, 3, 1), (0, 0, 3, 1), (2, 2, 0, 1), (2, 2, 3, 0)]
)
def test_empty_arrays(rows, groups, depth, columns):
    x, w, bias = (
        torch.ones(s, requires_grad=True)
        for s in [(rows, depth), (groups, depth, columns), (columns,)]
    )
    y = stook.segment_matmul(x, w, np.zeros(rows, int), bias=bias)
    assert y.equal(torch.ones(rows, columns))
    gradients = torch.autograd.grad(y.sum(), (x, w, bias))
    assert [each.sum().item() for each in gradients] == [0, 0, rows * columns]


def test_long_sums_do_not_drift():
    x, w = torch.full((2_000_000, 1), 0.1), torch.ones(1, 1, 1, requires_grad=True)
    stook.segment_matmul(x, w, torch.zeros(len(x), dtype=torch.int32)).sum().backward()
    assert w.grad.item() == pytest.approx(200_000, rel=2e-5)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_gradients_over_several_blocks(rng, tune, small_tasks, is_transposed):
    tune(cpu, BLOCK_ROWS=24)
    ids = torch.from_numpy(uneven_ids(rng, [150, 0, 2, 9]))
    x, w, bias = (torch.from_numpy(normal(rng, *s)) for s in [(161, 131), (4, 131, 131), (4, 131)])
    leaves = [each.requires_grad_() for each in (x, w.mT if is_transposed else w, bias)]
    ours = stook.segment_matmul(*leaves[:2], stook.Segments(ids), bias=bias, activation="relu")
    x, w, bias = (each.double() for each in leaves)
    theirs = ((x[:, None] @ w[ids])[:, 0] + bias[ids]).relu()
    found, expected = (torch.autograd.grad(y.square().sum(), leaves) for y in (ours, theirs))
    assert found[1].stride() == leaves[1].stride()
    for each, own in zip(found, expected, strict=True):
        assert_close(each.numpy(), own.numpy())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_activation_keeps_its_product_and_rounds_once(rng, dtype):
    x, w = (torch.from_numpy(normal(rng, *s)).to(dtype) for s in [(9, 20), (3, 20, 3)])
    ids = torch.arange(9) % 3
    fused = stook.segment_matmul(x, w, ids, activation="gelu")
    y = stook.segment_matmul(x.requires_grad_(), w, ids, activation="gelu")
    assert y.equal(fused)
    before = stook.stats().launches
    (found,) = torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)
    assert stook.stats().launches - before == 2  # the slope, and one product
    exact = torch.nn.functional.gelu(x.double()[:, None] @ w.double()[ids])
    allowed = 1e-5 if dtype == torch.float32 else 0.1
    torch.testing.assert_close(found, torch.autograd.grad(exact.sum(), x)[0], rtol=0, atol=allowed)


def test_second_derivatives_and_batches_with_ids_of_their_own(rng):
    def ours(x, w, bias, ids):
        return stook.segment_matmul(x, w, ids, bias=bias, activation="silu")

    def theirs(x, w, bias, ids):
        return torch.nn.functional.silu((x[:, None] @ w[ids])[:, 0] + bias)

    def everything(layer):
        def loss(*operands):
            return layer(*operands).square().sum()

        each = vmap(grad(loss, (0, 1, 2)), (0, None, None, 0))(x, w[0], bias[0], ids)
        ensemble = vmap(layer, (None, 0, 0, None))(x[0], w, bias, ids[0])
        return each, ensemble, hessian(loss, (0, 1, 2))(x[0], w[0], bias[0], ids[0])

    x, w, bias = (torch.from_numpy(rng.normal(size=s)) for s in [(2, 5, 3), (2, 4, 3, 3), (2, 3)])
    ids = torch.from_numpy(rng.integers(0, 4, (2, 5)))
    torch.testing.assert_close(everything(ours), everything(theirs))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"ids": [0, 2, 1]}, IndexError, r"index 2 is out of range .* size 2 \(ids\[1\]\)"),
        ({"ids": [0, 0, -1]}, IndexError, r"index -1 .*\(ids\[2\]\)"),
        ({"ids": [0, 1]}, ValueError, r"ids has shape \(2,\), but x has 3 rows"),
        ({"ids": [0.0, 1, 1]}, TypeError, "ids"),
        ({"ids": stook.Segments([0, 1, 2])}, ValueError, "3 segments, .* has 2 groups"),
        ({"weights": np.ones((4, 5))}, ValueError, r"\(groups, in, out\)"),
        ({"weights": np.ones((2, 4, 5), complex)}, TypeError, "complex128"),
        ({"bias": np.ones((3, 5))}, ValueError, r"must be \(2, 5\) or \(5,\)"),
        ({"bias": 1.0}, ValueError, r"bias has shape \(\)"),
        ({"activation": "swish"}, ValueError, "'swish'"),
    ],
)
def test_mistakes(changes, error, message):
    given = {"x": np.ones((3, 4)), "weights": np.ones((2, 4, 5)), "ids": [0, 1, 1]} | changes
    with pytest.raises(error, match=f"segment_matmul: .*{message}"):
        stook.segment_matmul(**given)
