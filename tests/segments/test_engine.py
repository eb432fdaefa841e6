"""A new reduction needs only its row of the table: every driver and back end then has it."""

import numpy as np
import pytest

import stook
from stook.primitives.reductions import OPERATORS, Operator
from stook.runtime.program import all_steps
from tests.arrays import assert_same_values
from tests.devices import read


@pytest.fixture
def xor(monkeypatch, small_tasks):
    monkeypatch.setitem(OPERATORS, "xor", Operator(lambda k, a, b: a ^ b, lambda type: 0, "iu"))


@pytest.mark.parametrize(
    ("kernel", "row", "segments", "is_sorted"),
    [
        ("reduce_scalars", (), 150, True),
        ("reduce_scalars", (), 5, True),
        ("reduce_rows", (70,), 30, False),
        ("accumulate", (3,), 30, False),
    ],
)
def test_every_driver(rng, device, xor, kernel, row, segments, is_sorted):
    ids = np.where(rng.random(900) < 0.5, 2, rng.integers(0, segments - 1, 900))  # with a hub
    ids = np.sort(ids) if is_sorted else ids
    values, expected = rng.integers(0, 2**31, (900, *row), "i4"), np.zeros((segments, *row), "i4")
    np.bitwise_xor.at(expected, ids, values)
    given = [stook.asarray(each, device=device) for each in (values, ids)]
    given[1] = stook.Segments(given[1], segments)
    assert_same_values(read(stook.segment_reduce(*given, reduce="xor"), device), expected)
    steps = all_steps(stook.plan(stook.segment_reduce, *given, reduce="xor")._program)
    assert (kernel if device == "cpu" else "total_blocks") in {step.kernel.name for step in steps}


def test_a_dtype_that_the_reduction_does_not_take(xor):
    with pytest.raises(TypeError, match="xor is not defined for float64"):
        stook.segment_reduce([1.0], [0], reduce="xor")
