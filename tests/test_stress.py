"""Mixed operations from many threads and processes, and for a long time."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import stook
from tests.processes import run_python

FUSED = stook.fuse(lambda a, b: a * b + 1)


def mixed_work(seed, turns=6):
    """Whole numbers, so that every answer is exact."""
    rng = np.random.default_rng(seed)
    for _ in range(turns):
        x = rng.integers(-3, 4, (rng.integers(2, 9000), 32)).astype("f4")
        ids = rng.integers(0, len(x), len(x))
        sums = np.zeros_like(x)
        np.add.at(sums, ids, x)
        assert np.array_equal(stook.take(x, ids, 0), x[ids])
        assert np.array_equal(stook.segment_reduce(x, ids, len(x)), sums)
        assert np.array_equal(stook.sum(FUSED(x, 2), 1), (2 * x + 1).sum(1))
    return True


def test_sixteen_threads():
    with ThreadPoolExecutor(16) as pool:
        assert all(pool.map(mixed_work, range(16)))


def test_forks_while_threads_are_at_work():
    printed = run_python("""
        import multiprocessing, threading, numpy.random
        from tests.test_stress import mixed_work
        busy = threading.Thread(target=mixed_work, args=(0, 40))
        busy.start()
        with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
            print(pool.map(mixed_work, range(4), 1))
        busy.join()
    """)
    assert printed == str([True] * 4)


def test_eight_processes_fill_one_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STOOK_CACHE_DIR", str(tmp_path))
    code = "import stook; assert stook.take([1, 2], [1]) == 2; print(stook.stats().compilations)"
    racing = [
        subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.DEVNULL) for _ in range(8)
    ]
    assert [process.wait() for process in racing] == [0] * 8
    assert (run_python(code), list(tmp_path.glob("*/*.part"))) == ("0", [])


def test_memory_stays_flat_over_100_000_new_shapes_from_sixteen_threads():
    printed = run_python("""
        import gc, sys, numpy as np, stook
        from concurrent.futures import ThreadPoolExecutor
        x, ids, counts = np.ones((200, 8), "f4"), np.zeros(500, int), []
        def work(rows):
            for count in range(2, 252):
                taken = stook.take(x[:rows], ids[:count], 0)
                assert stook.segment_reduce(taken, ids[:count], rows)[0, 0] == count
        with ThreadPoolExecutor(16) as pool:
            for first in (1, 41, 81, 121, 161):
                list(pool.map(work, range(first, first + 40)))
                gc.collect()
                counts.append((sys.getallocatedblocks(), stook.stats().compilations))
        print(counts[-1][0] - counts[1][0] < 20_000, counts[-1][1] == counts[1][1])
    """)
    assert printed == "True True"
