"""The methods and constructors that SciPy has too."""

import itertools

import numpy as np
import pytest
import scipy.sparse

from tests.arrays import assert_same_values, guarded
from tests.sparse import cases
from tests.sparse.cases import FORMATS, assert_holds, random_case, sparse


@pytest.mark.parametrize("format", FORMATS)
def test_means_and_extremes(rng, format):
    for shape, dense, dtype in [((6, 12), (), "i4"), ((2, 2, 6), (2,), "f4")]:
        a, x, _ = random_case(rng, format, shape, dtype, dense)
        pairs = itertools.combinations(range(x.ndim), 2)
        for axis in [None, *range(-1, x.ndim), *pairs]:
            np.testing.assert_allclose(a.mean(axis), x.mean(axis), 1e-6, strict=True)
            assert_same_values(a.max(axis), x.max(axis))
            assert_same_values(a.min(axis), x.min(axis))


def test_only_absent_entries_count_as_zeros():
    full = sparse.from_dense(np.array([[-1, -2], [-3, np.nan]]))
    assert_same_values(full.max(1), [-1, np.nan])
    assert (full[:1].max(), full[:, :1].max(0), (-full[:1]).min()) == (-1, -1, 1)
    assert (full - full)[:1].without_zeros().max() == 0
    assert np.isnan(full[:0].mean(0)).tolist() == [True, True]
    assert sparse.from_dense(np.full((1, 4), 60000, "f2")).mean() == 60000


def test_reductions_of_a_packed_stack(rng):
    members = [random_case(rng, "csc", shape) for shape in [(2, 6), (18, 12), (6, 1)]]
    a = sparse.stack([member.a for member in members], packed=True)
    for name in ("mean", "max", "min"):
        reduce = getattr(np, name)
        for axis in (1, 2, (1, 2)):
            expected = np.hstack([reduce(member.dense[None], axis)[0] for member in members])
            np.testing.assert_allclose(getattr(a, name)(axis), expected, 1e-6)
        everything = np.hstack([member.dense.ravel() for member in members])
        np.testing.assert_allclose(getattr(a, name)(), reduce(everything), 1e-6)


@pytest.mark.parametrize("format", FORMATS)
def test_maps_and_zeros(rng, format):
    for _ in range(5):
        a, x, stored = random_case(rng, format)
        assert_holds(abs(a), abs(x), stored)
        assert_holds(a**2, x**2, stored)
        assert_holds(a.T, x.mT)
        assert_holds(a.without_zeros(), x, cases.in_blocks(x != 0, FORMATS[format]))
        assert np.array_equal(a.nonzero(), x.nonzero())
    assert (sparse.from_dense([[0.0, 4.0]]) ** -0.5).to_dense().tolist() == [[0, 0.5]]


def test_scipy_on_the_left(rng):
    (a, x, _), (_, y, _) = (random_case(rng, "csr", (6, 6)) for _ in range(2))
    for kind in (scipy.sparse.csr_array, scipy.sparse.coo_array, scipy.sparse.csc_matrix):
        assert_holds(kind(y) @ a, y @ x)
        assert_holds(kind(y) + a, y + x)
        assert_holds(kind(y) - a, y - x)
    with pytest.raises(TypeError, match="does not become dense"):
        scipy.sparse.csr_matrix(y) * a  # a matrix product to SciPy, and element-wise to stook


def test_eye():
    for n, columns, k in itertools.product([0, 1, 4], [None, 0, 6], [0, 2, -1, -9, 9]):
        assert_holds(sparse.eye(n, columns, k=k, dtype="i2"), np.eye(n, columns, k, "i2"))


@pytest.mark.parametrize("format", FORMATS)
def test_concatenate(rng, format):
    for shape in [(6, 12), (2, 3, 6, 6)]:
        for axis in range(-len(shape), 0):
            shapes = [
                np.where(np.arange(-len(shape), 0) == axis, n, shape).tolist() for n in (6, 0, 12)
            ]
            formats = [format, "csr", "csc"]
            parts = [random_case(rng, f, tuple(s)) for f, s in zip(formats, shapes, strict=True)]
            joined = sparse.concatenate([part.a for part in parts], axis)
            assert joined.format == format
            assert_holds(joined, np.concatenate([part.dense for part in parts], axis))
    members = [random_case(rng, format, shape) for shape in [(2, 6), (6, 3)]]
    a = sparse.stack([member.a for member in members], packed=True)
    for axis in (1, 2):
        expected = [np.concatenate([m.dense, -m.dense], axis - 1) for m in members]
        assert_holds(sparse.concatenate([a, -a], axis), cases.block_diagonal(expected))
    expected = cases.block_diagonal([members[n].dense for n in (0, 1, 1)])
    assert_holds(sparse.concatenate([a, a[1:]]), expected)


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize("dtypes", [("i1", "i1"), ("f8", "f8"), ("i2", "c16")])
def test_rows_of_any_length_are_joined(rng, dtypes):
    for width in (0, 1, 15, 16, 17, 70):
        x, y = (
            random_case(rng, "csr", (2, 9, w), t) for w, t in zip((width, 40), dtypes, strict=True)
        )
        parts = [part._replace(a=part.a.with_values(guarded(part.a.values))) for part in (x, y, x)]
        arrays, dense, stored = zip(*parts, strict=True)
        assert_holds(sparse.concatenate(arrays, 2), np.dstack(dense), np.dstack(stored))


@pytest.mark.parametrize("packed", [False, True])
def test_joined_columns_outgrow_their_indices(packed):
    def last_column(width):
        return sparse.stack([sparse.from_coo([[0], [width - 1]], [1.0], (1, width))], packed=packed)

    joined = sparse.concatenate([last_column(2**30)] * 3, 2)
    assert joined.indices.tolist() == [n * 2**30 - 1 for n in (1, 2, 3)]
    with pytest.raises(ValueError, match="the limit is 2"):
        sparse.concatenate([last_column(2**62)] * 4, 2)


def test_blocks_need_only_divide_what_is_concatenated():
    first = sparse.eye(4).asformat("bsr", blocksize=2)
    joined = sparse.concatenate([first, sparse.eye(3, 4), sparse.eye(1, 4)])
    assert (joined.format, joined.blocksize) == ("bsr", (2, 2))
    assert_holds(joined, np.vstack([np.eye(4), np.eye(3, 4), np.eye(1, 4)]))


def test_from_edges(rng):
    edges, weights = rng.integers(0, [[5], [3]], (2, 30)), rng.integers(1, 9, 30)
    expected = np.zeros((4, 5), int)
    np.add.at(expected, (edges[1], edges[0]), weights)
    assert_holds(sparse.from_edges(edges, weights, shape=(4, 5)), expected)
    assert_holds(sparse.from_edges([[2, 2], [0, 0]]), 2 * np.eye(3, k=2, dtype="f4"))
    assert sparse.from_edges([[0], [1]], shape=np.array(4)).shape == (4, 4)
    assert sparse.from_edges([[], []]).shape == (0, 0)
    graphs = sparse.from_edges([[1, 2], [0, 4]], batch=[0, 0, 2, 2, 2, 3])
    assert graphs.shapes[:, 0].tolist() == [2, 0, 3, 1]
    assert (graphs @ np.arange(6)).tolist() == [1, 0, 0, 0, 2, 0]
