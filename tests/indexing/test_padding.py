import ml_dtypes
import numpy as np
import pytest

import stook
from tests.arrays import assert_same_bytes, pick, random_bytes, relaid


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize("mask_dtype", ["?", "i8", "f4", ">f8", ml_dtypes.bfloat16], ids=str)
def test_unpad_and_pad_agree_with_numpy(rng, mask_dtype):
    for _ in range(15):
        batch, length = pick(rng, [0, 1, 3, 40]), pick(rng, [0, 1, 7, 150])
        x = relaid(rng, random_bytes(rng, (batch, length, *pick(rng, [(), (5,), (2, 40)])), "f4"))
        kept = rng.random((batch, length)) < pick(rng, [0, 0.5, 1])
        mask = relaid(rng, np.where(kept, -2.0, -0.0).astype(mask_dtype))
        values, indices, offsets, max_length = stook.unpad(x, mask)
        assert_same_bytes(values, x[kept])
        assert_same_bytes(indices, np.flatnonzero(kept))
        assert_same_bytes(offsets, np.int32([0, *kept.sum(1).cumsum()]))
        assert type(max_length) is int
        assert max_length == kept.sum(1).max(initial=0)
        expected = np.full_like(x, 7)
        expected[kept] = x[kept]
        assert_same_bytes(stook.pad(values, indices, (batch, length), fill_value=7), expected)


def test_size_adds_rows_that_pad_skips():
    x, mask = np.arange(1, 7).reshape(2, 3), [[1, 0, 0], [1, 1, 0]]
    values, indices, offsets, max_length = stook.unpad(x, mask, size=8)
    assert values.tolist() == [1, 4, 5, 0, 0, 0, 0, 0]
    assert indices.tolist() == [0, 3, 4, *[2**63 - 1] * 5]
    assert (offsets.tolist(), max_length) == ([0, 1, 3], 2)
    assert stook.pad(values + 10, indices, (2, 3)).tolist() == [[11, 0, 0], [14, 15, 0]]


def test_too_small_a_size_loses_nothing_silently():
    with pytest.raises(ValueError, match="keeps 3 entries, but size is 2"):
        stook.unpad(np.ones((2, 3)), [[1, 0, 0], [1, 1, 0]], size=2)


def test_pad_checks_its_indices():
    assert stook.pad([1, 2, 3], [-1, 0, 0], (1, 3)).tolist() == [[3, 0, 1]]
    with pytest.raises(IndexError, match=r"index 6 is out of range .*\(indices\[2\]\)"):
        stook.pad([1, 2, 3], [0, 2**63 - 1, 6], (2, 3))
