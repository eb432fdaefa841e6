"""Rows whose work-items take several elements at once: whole, ragged, and off their alignment."""

import numpy as np
import pytest

import stook
from stook import sparse
from tests.arrays import small_numbers
from tests.devices import read

WIDTHS = (2, 24, 67)


def shifted(values, device, shift):
    """Contiguous, and beginning `shift` elements into its buffer."""
    flat = np.concatenate([np.zeros(shift, values.dtype), values.ravel()])
    return stook.asarray(flat, device=device)[shift:].reshape(values.shape)


@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_arithmetic_and_gathers(rng, gpu, dtype):
    for shift, width in enumerate(WIDTHS[::-1]):
        x, ids = small_numbers(rng, (9, width), dtype), rng.integers(-2, 11, width)
        a, filled = shifted(x, gpu, shift), np.concatenate([x, np.full_like(x[:2], 7), x[-2:]])
        np.testing.assert_array_equal(read(a * a[0], gpu), x * x[0])
        np.testing.assert_array_equal(
            read(stook.take(a, ids, 1, mode="wrap"), gpu), x[:, ids % width]
        )
        taken = stook.take(a, ids, 0, mode="fill", fill_value=7)
        np.testing.assert_array_equal(read(taken, gpu), filled[ids])


@pytest.mark.parametrize("width", WIDTHS[:2])
def test_segments_long_enough_for_two_levels_of_blocks(rng, gpu, width):
    ids = rng.permutation(np.repeat([0, 1, 3, 4], [70, 8300, 1, 130]))
    x = small_numbers(rng, (len(ids), width), "float32")
    a, groups = shifted(x, gpu, 1), stook.Segments(stook.asarray(ids, device=gpu), 5)
    sums, powers = np.zeros((2, 5, width))
    np.add.at(sums, ids, x)
    np.add.at(powers, ids, np.exp(x))
    np.testing.assert_array_equal(read(stook.segment_reduce(a, groups), gpu), sums)
    shares = read(stook.segment_softmax(a, groups), gpu)
    np.testing.assert_allclose(shares, np.exp(x) / powers[ids], rtol=1e-5)


@pytest.mark.parametrize("width", WIDTHS[:2])
def test_sparse_products(rng, gpu, width):
    mask = rng.random((7, 90)) < 0.6
    dense = mask * rng.integers(1, 5, mask.shape).astype("f4")
    x, y = (small_numbers(rng, (rows, width), "float32") for rows in mask.shape)
    a, b, matrix = shifted(x, gpu, 0), shifted(y, gpu, 3), sparse.from_dense(dense).to(gpu)
    np.testing.assert_array_equal(read(matrix @ b, gpu), dense @ y)
    np.testing.assert_array_equal(
        read(sparse.sampled_matmul(matrix, a, b.T).values, gpu), (x @ y.T)[mask]
    )
