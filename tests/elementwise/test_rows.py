"""Maps over short rows on the CPU, whose last elements take a masked vector."""

import numpy as np
import pytest

import stook
from tests.arrays import assert_same_values, guarded, small_numbers


@pytest.mark.parametrize("dtype", ["i1", "f2", "f4", "f8"])
def test_a_row_of_any_length_touches_only_its_own_elements(rng, dtype):
    for width in range(2, 70):
        x, row = (guarded(small_numbers(rng, shape, dtype)) for shape in ((3, width), (width,)))
        room = np.full((3, width + 1), 7, dtype)
        stook.maximum(x, row, out=room[:, :-1])
        assert_same_values(room[:, :-1], np.maximum(x, row))
        assert (room[:, -1] == 7).all()
