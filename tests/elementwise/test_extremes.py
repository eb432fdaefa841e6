"""`argmax` and `argmin` of long lines on the CPU, against NumPy's."""

import numpy as np
import pytest

import stook
from stook.elementwise import lanes, reductions


@pytest.mark.parametrize(
    ("name", "dtype"), [("argmax", "f4"), ("argmax", "u1"), ("argmin", "f8"), ("argmin", "i2")]
)
def test_ties_and_nan_anywhere_in_a_line(rng, tune, name, dtype):
    tune(lanes, LANE_SHARE=256)
    for length in (2048, 2051, 49_157):
        x = np.zeros((7, length), dtype)
        x[0], x[1] = rng.integers(0, 100, length), np.linspace(0, 100, length)
        x[2], x[3, -1], x[4, :-1] = x[1, ::-1], 1, 1
        if x.dtype.kind == "f":
            x[5], x[6, rng.integers(0, length, 3)] = -np.inf if name == "argmax" else np.inf, np.nan
        assert stook.plan(reductions.reduce, name, x, 1, False).kernel == "search_blocks"
        for lines in (x, x[:, ::-1]):
            found = reductions.reduce(name, lines, 1, False)
            assert found.tolist() == getattr(lines, name)(1).tolist()
