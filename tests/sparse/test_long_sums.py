"""Sums of so many terms that one chain of additions would drift, stall or wrap."""

import numpy as np
import pytest

from tests.sparse.cases import sparse

TERMS = 1 << 20


def row(terms=TERMS, dtype="f4", **options):
    return sparse.from_dense(np.full((1, terms), 0.1, dtype), **options)


def assert_near(result, expected):
    np.testing.assert_allclose(np.asarray(result), expected, rtol=1e-4)


@pytest.mark.parametrize("width", [1, 3, 32])
def test_a_long_row_times_a_dense_array(device, width):
    terms = TERMS // (4 if width > 3 else 1)
    a, x = row(terms).to(device), np.ones((terms, width), "f4")
    x = sparse.from_dense(x).to(device).to_dense()
    assert_near(a @ x, terms / 10)
    assert_near(sparse.matmul(a, x, reduce="mean"), 0.1)


@pytest.mark.parametrize("width", [64, TERMS // 4])
def test_a_long_row_of_blocks(width):
    assert_near(row(format="bsr", blocksize=(1, width)) @ np.ones(TERMS, "f4"), TERMS / 10)


def test_ones_after_a_term_that_hides_them():
    a = sparse.from_dense(np.ones((1, TERMS // 8), "f4"))
    a.values[0] = 2**24
    assert_near(a @ np.ones((a.nnz, 32), "f4"), 2**24 + a.nnz)


def test_a_long_row_keeps_its_infinity():
    a = row()
    a.values[5000] = np.inf
    assert (a @ np.ones(TERMS, "f4")).tolist() == [np.inf]


@pytest.mark.parametrize("format", ["csr", "csc"])
def test_sums_along_a_long_row(format):
    a = row(format=format)
    for result in (a.sum(), a.sum(1), a.mT.sum(0)):
        assert_near(result, TERMS / 10)
    assert_near(sparse.softmax(a).values, 1 / TERMS)


def test_a_deep_sampled_product(device):
    x = row(TERMS + 3).to(device).to_dense()
    a = sparse.sampled_matmul(row(1).to(device), x, x.T)
    assert_near(a.values, TERMS / 100)


@pytest.mark.parametrize("dtype", ["f4", "c8"])
def test_repeats_and_sparse_products(dtype):
    values = np.full(TERMS, 0.1, dtype)
    assert_near(sparse.from_coo(np.zeros((2, TERMS), int), values, (1, 1)).values, TERMS / 10)
    pairs = sparse.from_coo(np.zeros((2, TERMS), int), np.stack([values] * 2, 1), (1, 1, 2))
    assert_near(pairs.values, TERMS / 10)
    assert_near(sparse.from_dense(values[:, None]).sum(0), TERMS / 10)
    a = sparse.from_dense(np.stack([values, np.arange(TERMS) < 3, values]).astype(dtype))
    dense = a.to_dense().astype("c16")
    assert_near((a @ a.mT).to_dense(), dense @ dense.T)


def test_a_sparse_product_and_its_gradient():
    torch = pytest.importorskip("torch")
    column = torch.full((TERMS // 4,), 0.1, requires_grad=True)
    a, weight = row(len(column)).with_values(column), torch.ones(1, requires_grad=True)
    assert_near((a @ a.mT).values.detach(), len(column) / 100)
    (row(1).with_values(weight) @ a).values.sum().backward()
    assert_near(weight.grad, len(column) / 10)


@pytest.mark.parametrize("dtype", ["i8", "u8"])
def test_the_mean_of_timestamps(dtype):
    a, times = sparse.from_dense(np.ones((1, 12), dtype)), np.full(12, 17 * 10**17, dtype)
    assert sparse.matmul(a, times, reduce="mean").tolist() == [1.7e18]


def test_the_mean_of_booleans():
    a = sparse.from_dense(np.ones((1, 4), bool))
    assert sparse.matmul(a, np.arange(4) > 0, reduce="mean").tolist() == [0.75]
