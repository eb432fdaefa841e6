import numpy as np
import pytest
import torch

import stook


def test_a_plan_runs_compiles_and_writes_nothing():
    x, indices, out = np.ones((9, 5), "S7"), np.arange(3, dtype=">u2"), np.zeros((3, 5), "S7")
    stook.empty_cache()
    before = dict(stook.stats())
    plan = stook.plan(stook.take, x, indices, axis=0, out=out)
    stook.plan(stook.take, x, indices, axis=0, out=x[3:6])
    stook.plan(stook.take, torch.ones(9), [2])
    assert dict(stook.stats()) == before
    assert not out.any()
    assert (x == b"1").all()
    assert plan.kernel == "copy_short_rows"
    assert "check_indices" in str(plan)
    assert "1 x 3 cells of 35 bytes" in str(plan)
    assert (stook.take(x, indices, axis=0, out=out) == b"1").all()


def test_a_plan_is_made_for_a_call_that_has_been_cached():
    x, indices = np.ones(9), np.arange(3)
    for _ in range(3):
        stook.take(x, indices)
    assert stook.plan(stook.take, x, indices).kernel == "pick_elements"


def test_a_plan_shows_its_source():
    plan = stook.plan(stook.take, np.ones((9, 500)), [1, 2], 0)
    assert "define i64 @copy_rows(" in plan.source("llvm")
    assert "copy_rows:" in plan.source("asm")
    with pytest.raises(ValueError, match="language is 'fortran'"):
        plan.source("fortran")
    assert stook.plan(stook.take, np.ones(3), []).kernel is None


def test_a_plan_refuses_what_the_call_would():
    with pytest.raises(TypeError, match="must be integers"):
        stook.plan(stook.take, [1], [0.5])
    with pytest.raises(TypeError, match="not one of stook's operations"):
        stook.plan(np.take, [1], [0])
    assert stook.take([5], [0]).tolist() == [5]


def test_a_plan_leaves_a_tensor_alone():
    for wants_gradient in (False, True):
        x = torch.ones(3, requires_grad=wants_gradient) * 1
        stook.plan(stook.at(x)[[0]].add, 1.0, out=x)
        assert (x.tolist(), x._version) == ([1, 1, 1], 0)
