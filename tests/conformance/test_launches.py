"""How many launches a call takes on a device. At a mini-batch's size, they are most of its time."""

import numpy as np
import pytest

import stook
from stook.check.fusion import gine
from stook.runtime.gpu import registry


@pytest.fixture
def launches(gpu, monkeypatch):
    """`launches(call)` counts what reaches the driver. Nothing runs."""
    driver = type(registry.open_device("test", gpu).driver)

    def count(call):
        launched = []
        with monkeypatch.context() as patch:
            patch.setattr(driver, "launch", lambda _, program, buffers: launched.extend(program))
            call()
        return len(launched)

    return count


@pytest.mark.parametrize(("rows", "segments"), [(3000, 300), (200_000, 20_000), (200_000, 200_000)])
def test_segment_reductions(gpu, launches, rows, segments):
    values = stook.empty((rows, 4), device=gpu)
    ids = stook.asarray(np.arange(rows) * 7 % segments, device=gpu)
    grouped = stook.Segments(ids, segments)
    assert launches(lambda: stook.segment_reduce(values, ids, segments, reduce="max")) == 3
    assert launches(lambda: stook.segment_reduce(values, ids, segments)) == 5 + (segments > 65_535)
    assert launches(lambda: stook.segment_reduce(values, grouped)) == 2
    assert launches(lambda: stook.segment_softmax(values, grouped)) == 2
    layer, x = stook.fuse(gine), stook.empty((segments, 4), device=gpu)
    assert launches(lambda: layer(x, values, grouped, grouped)) == 2


@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_the_last_launch_clears_the_result_of_a_failed_call(gpu, reduce):
    values, ids = stook.full((1500, 4), 1.0, device=gpu), np.arange(1500) % 300
    assert stook.segment_reduce(values, ids, 300, reduce=reduce).tolist()[-1][-1] > 0
    ids[1400] = 300
    result = stook.segment_reduce(values, ids, 300, reduce=reduce)  # in the same pooled memory
    with pytest.raises(IndexError, match=r"index 300 is out of range .*\[1400\]"):
        stook.synchronize()
    assert not np.asarray(result).any()
