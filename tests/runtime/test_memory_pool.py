import numpy as np
import pytest
import torch

import stook
from stook.runtime import memory_pool
from stook.runtime.gpu import registry

MIB = 1 << 20


def pooled(value, size=2 * MIB):
    return stook.take(np.uint8([value]), np.broadcast_to(0, size))


@pytest.fixture(autouse=True)
def _empty_pool(monkeypatch):
    monkeypatch.setattr(registry, "in_use", list)  # other tests' device arrays may be alive
    stook.empty_cache()


def test_memory_that_nobody_uses_is_reused():
    address = pooled(1).ctypes.data
    decoy = np.empty(2 * MIB + 64, np.uint8)
    assert pooled(2).ctypes.data == address != decoy.ctypes.data
    assert stook.stats().pool_bytes == 2 * MIB
    stook.empty_cache()
    assert stook.stats().pool_bytes == 0


@pytest.mark.parametrize(
    "keep",
    [
        lambda a: a,
        lambda a: a[9:][::2],
        memoryview,
        np.from_dlpack,
        torch.from_numpy,
        lambda a: a.flat,
    ],
)
def test_memory_is_not_reused_while_any_view_lives(keep):
    kept = keep(pooled(1))
    for _ in range(3):
        pooled(2)
    assert (np.asarray(kept) == 1).all()


def test_the_pool_is_bounded_and_forgetting_a_block_harms_no_result(monkeypatch):
    monkeypatch.setattr(memory_pool, "limit", lambda: 7 * MIB)
    results = [pooled(value) for value in range(8)] + [pooled(8, 8 * MIB)]
    assert stook.stats().pool_bytes == 6 * MIB
    assert [(a.min(), a.max()) for a in results] == [(value, value) for value in range(9)]


def test_changing_sizes_keep_the_pool_near_the_largest(rng):
    for size in [*range(MIB, 8 * MIB, MIB // 8), *rng.integers(MIB, 8 * MIB, 100)]:
        pooled(1, int(size))
        assert stook.stats().pool_bytes < 6 * 8 * MIB
