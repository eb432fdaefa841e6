import sys

import numpy as np
import pytest
import torch

import stook
from stook.runtime import memory_pool
from stook.runtime.gpu import registry
from tests.processes import run_python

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


@pytest.mark.parametrize("as_kind", [np.asarray, torch.from_numpy])
def test_trimming_keeps_the_pool_near_the_peak_and_harms_no_result(rng, as_kind):
    live, peak = {}, 0
    for value in range(1, 200):
        size = int(MIB * 12 ** rng.random())
        live[value] = stook.take(as_kind(np.uint8([value])), np.broadcast_to(0, size))
        peak = max(peak, sum(map(len, live.values())))
        assert stook.stats().pool_bytes <= peak + max(0.4 * peak, 4 * MIB)
        if as_kind is torch.from_numpy:  # what `torch.save` would write after the result
            whole = torch.empty(0, dtype=torch.uint8).set_(live[value].untyped_storage())
            assert len(whole) <= 2 * size
            assert not whole.numpy()[size:].any()
            del whole
        for old in [old for old in live if rng.random() < 0.4]:
            assert (np.asarray(live.pop(old)) == old).all()


def test_kept_results_do_not_pin_the_pages_of_larger_ones():
    kept = []
    for _ in range(8):
        pooled(1, 16 * MIB)
        assert stook.stats().pool_bytes <= 1.4 * (16 * MIB + sum(map(len, kept)))
        kept.append(pooled(2, 4 * MIB))


def test_sizes_that_keep_coming_back_stop_trimming_each_other(monkeypatch):
    def cycle():
        for size in (12, 2, 5, 1, 9, 3):
            stook.take(torch.ones(1, dtype=torch.uint8), np.broadcast_to(0, size * MIB))

    for _ in range(6):
        cycle()
    monkeypatch.setattr(memory_pool, "_fitted", None)
    cycle()
    assert stook.stats().pool_bytes <= (12 + 64) * MIB


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's accounts")
@pytest.mark.parametrize("kept", [0, 3])
def test_changing_sizes_reuse_pages_and_keep_the_process_near_its_peak(kept):
    printed = run_python(f"""
        import ctypes, mmap, re, resource, numpy as np, stook
        ctypes.CDLL(None).prctl(41, 1, 0, 0, 0)  # no huge pages, so that faults count bytes
        def usage(field):
            kibibytes = re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]
            return np.array([int(kibibytes) << 10, resource.getrusage(0).ru_minflt * mmap.PAGESIZE])
        x, ids = np.ones((4, 4096), "u1"), np.zeros(20_000, int)
        rows, live = np.random.default_rng(0).integers(256, 20_000, 100), []
        for count in (256, *rows):  # a compilation would page in the compiler
            stook.take(x, ids[:count], 0)
        stook.empty_cache()
        ctypes.CDLL(None).malloc_trim(0)
        open("/proc/self/clear_refs", "w").write("5")  # forgets the peak
        before = usage("VmRSS")
        for count in rows:
            live = live[::-1][:{kept}][::-1]
            live.append(stook.take(x, ids[:count], 0))
        grown, faulted = (usage("VmHWM") - before) / 4096
        print(grown / np.convolve(rows, np.ones({kept} + 1)).max(), faulted / rows.sum())
    """)
    growth, share_faulted = map(float, printed.split())
    assert growth < 1.5
    assert share_faulted < 0.25
