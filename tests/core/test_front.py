"""A repeated call on `stook.Array`s, made by compiled code, is the call that Python would make."""

import gc
import operator
import sys
import weakref

import numpy as np
import pytest

import stook
from stook.elementwise import operand_code
from stook.elementwise.api import spelling_of
from tests.processes import run_python

xp = stook.array_api


def described(a):
    values = np.asarray(a.copy())
    return type(a), a.shape, a.strides, a.dtype, a.nbytes, type(a.device), values.tobytes()


def test_it_gives_what_the_first_call_gave():
    a = xp.asarray(np.arange(1, 7, dtype="f4").reshape(2, 3))
    bound, scalar = stook.asarray(np.ones(3, "f4")), xp.asarray(2.0)
    pairs = [(a, a), (a.T, 2), (0.5, a[::-1]), (a, bound), (a, scalar), (a[:0], 2**70), (a, 0.0)]
    for values in pairs:
        first = described(operator.mul(*values))
        for _ in range(2):  # only a plan that is used again is kept
            operator.mul(*values)
        assert described(operand_code.try_apply(spelling_of("multiply", 2), values)) == first
    assert np.signbit(a * -0.0).all()


def test_it_leaves_other_calls_alone(device):
    a, spelling = stook.asarray([1, 2], "u1"), spelling_of("add", 2)
    for _ in range(3):
        assert ((a + a).tolist(), (a + 1).tolist()) == ([2, 4], [2, 3])
    assert "add on cpu" in str(stook.plan(operator.add, a, a))
    assert (a.to(device) + 1).device == device
    assert operand_code.try_apply(spelling, (1, 2)) is None
    assert operand_code.try_apply(spelling, (a, "1")) is None
    with pytest.raises(OverflowError, match="256 does not fit uint8"):
        a + 256
    with a.host(), pytest.raises(RuntimeError, match="open on the host"):
        a + a


def test_it_serves_every_operation():
    x, indices = np.arange(6.0).reshape(3, 2), np.array([2, 0])
    a, own = stook.asarray(x), stook.asarray(indices)
    for _ in range(4):
        assert described(stook.take(a, own, 0)) == described(stook.asarray(x[indices]))
        assert described(stook.segment_reduce(a, np.arange(3), 3)) == described(a)
        assert type(stook.take(x, own, 0)) is type(stook.take(x, indices, 0)) is np.ndarray
    with pytest.raises(IndexError, match="index 3 is out of range"):
        stook.take(a, indices + 1, 0)


def test_it_keeps_no_references():
    a = stook.asarray(host := np.ones(3))
    for _ in range(3):
        a * 2.5
    gc.collect()
    counts, blocks = (sys.getrefcount(a), sys.getrefcount(host)), sys.getallocatedblocks()
    for _ in range(2000):
        result = weakref.ref(a * 2.5)
        assert result() is None
        operand_code.try_apply(spelling_of("multiply", 2), (a, None))
    assert (sys.getrefcount(a), sys.getrefcount(host)) == counts
    assert sys.getallocatedblocks() < blocks + 1000


def test_torch_compile_does_not_read_it():
    printed = run_python("""
        import warnings, stook, torch
        warnings.filterwarnings("error", "Dynamo")
        function = torch.compile(lambda t, a: (t * 2, 1 - (a + a) < -2), backend="eager")
        print(function(torch.ones(1), stook.asarray([1.0, 2.0]))[1].tolist())
    """)
    assert printed == "[False, True]"
