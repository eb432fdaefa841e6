"""Sorts and searches against NumPy's stable ones, through every kernel."""

import ml_dtypes
import numpy as np
import pytest
import torch

import stook
from stook.primitives import radix_sort
from stook.sorting import cpu, gpu
from stook.sorting.api import argsort, searchsorted, sort
from tests.arrays import assert_same_values, random_bytes, relaid
from tests.devices import read


def awkward(rng, shape, dtype):
    """Any bits, with the dtype's extremes and many ties."""
    if dtype == "?":
        return rng.random(shape) < 0.5
    x = random_bytes(rng, shape, dtype).copy()
    if x.dtype.kind in "iu":
        edges = [np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1]
    else:
        edges = [0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan, 1]
    return np.where(rng.random(shape) < 0.4, rng.choice(np.array(edges, dtype), shape), x)


def stable_order(x, axis, descending):
    """NaN is last either way."""
    with np.errstate(invalid="ignore"):
        x = x.astype("f8") if x.dtype.kind in "fV" else x
    if descending:
        x = -x if x.dtype.kind == "f" else ~x
    return np.argsort(x, axis, kind="stable")


def check(x, axis, device, descending=False):
    placed, order = stook.asarray(x, device=device), stable_order(x, axis, descending)
    assert_same_values(read(argsort(placed, axis, descending=descending), device), order)
    values = read(sort(placed, axis, descending=descending), device)
    assert_same_values(values, np.take_along_axis(x, order, axis))


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i4", "u8", "f2", ml_dtypes.bfloat16], ids=str)
def test_every_dtype(rng, dtype):
    for descending in (False, True):
        check(awkward(rng, (3, 500), dtype), 1, "cpu", descending)


@pytest.mark.parametrize(("dtype", "descending"), [("f4", False), ("i8", True)])
def test_short_long_and_several_rows(rng, tune, device, dtype, descending):
    if dtype == {"opencl": "i8", "cuda": "f4"}.get(device):
        pytest.skip("the two share their source, which is slow to build")
    tune(gpu, RANKED_LENGTH=40)
    tune(radix_sort, RANKED_KEYS=200)
    for shape, axis in [((0, 3), 0), ((7, 33), 1), ((2, 70), 1), ((2500,), 0), ((3, 800), 1)]:
        check(awkward(rng, shape, dtype), axis, device, descending)


@pytest.mark.parametrize("sampled_levels", [0, 3, cpu.SAMPLED_LEVELS])
def test_shared_ranges_and_halved_bounds(rng, tune, small_tasks, sampled_levels):
    tune(cpu, SHARED_KEYS=10, SAMPLED_LEVELS=sampled_levels)
    ramp = np.arange(3000.0)
    for x in (ramp, ramp[::-1], ramp % 3, 0 * ramp, 1.2**ramp, awkward(rng, (2, 5000), "f8")):
        check(x, -1, "cpu")
        check(np.roll(x, 1), -1, "cpu")  # a row in order is not split
    check(np.full(100, 2**64 - 1, "u8"), 0, "cpu")
    check(np.array([2**64 - 1] * 200 + [0], "u8"), 0, "cpu")
    check(np.zeros(100, "u8"), 0, "cpu")
    check(awkward(rng, 11, "f8"), 0, "cpu")


@pytest.mark.parametrize("dtype", ["u4", "u8"])
def test_leaves_of_every_size(rng, dtype):
    for length in range(1, 300):
        x = awkward(rng, (3, length), dtype)
        assert_same_values(sort(x), np.sort(x))


@pytest.mark.parametrize("fall", [None, 0, 300, 498])
def test_rows_that_are_in_order_or_nearly(tune, small_tasks, fall):
    tune(cpu, SHARED_KEYS=100)
    x = np.arange(1000).reshape(2, 500) // 3
    if fall is not None:
        x[1, fall] = 999
    assert np.array_equal(sort(x), np.sort(x))
    assert np.array_equal(argsort(x), np.argsort(x, stable=True))
    assert np.array_equal(argsort(-x, descending=True), np.argsort(x, stable=True))


def test_any_layout_and_kind_of_array(rng):
    x = awkward(rng, (5, 90, 3), "f4")
    for axis in range(3):
        assert_same_values(argsort(relaid(rng, x), axis), stable_order(x, axis, False))
    assert_same_values(sort(x.astype(">f4")).astype("f4"), np.sort(x))
    tensor = torch.tensor([[2.0, np.nan, 2.0], [1.0, 3.0, 0.0]], requires_grad=True)
    order = torch.vmap(lambda row: argsort(row, descending=True, nan_first=True))(tensor)
    assert order.tolist() == [[1, 0, 2], [1, 0, 2]]
    assert np.signbit(sort(np.array([0.0, -0.0]))).tolist() == [True, False]


@pytest.mark.parametrize(("dtype", "side"), [("f4", "left"), ("f4", "right"), ("u8", "left")])
def test_searches(rng, device, dtype, side):
    for length in (0, 1, 2, 100):
        x, values = np.sort(awkward(rng, length, dtype)), awkward(rng, (9, 5), dtype)
        placed = [stook.asarray(each, device=device) for each in (x, values)]
        found = searchsorted(placed[0], placed[1].T, side)
        assert_same_values(read(found, device), np.searchsorted(x, values.T, side))


def test_mistakes():
    with pytest.raises(TypeError, match="argsort: complex128 has no order"):
        argsort([1j])
    with pytest.raises(ValueError, match="sort: axis -1 is out of range for 0 axes"):
        sort(np.array(1))
    with pytest.raises(ValueError, match="must have one axis"):
        searchsorted([[1]], [1])
