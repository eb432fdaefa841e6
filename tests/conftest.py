"""Shared fixtures. Compiled code goes to pytest's own cache, never to the user's."""

import collections
import os
import zlib

import numpy as np
import pytest

import stook
from stook.core import templates
from stook.runtime.cpu import targets
from stook.runtime.gpu import pool
from tests import devices


def pytest_configure(config):
    if "STOOK_CACHE_DIR" not in os.environ:
        os.environ["STOOK_CACHE_DIR"] = str(config.rootpath / ".pytest_cache" / "stook")
    # Or PoCL builds each kernel twice, and keeps it in the user's cache.
    os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
    os.environ.setdefault("POCL_CACHE_DIR", str(config.rootpath / ".pytest_cache" / "pocl"))
    # With no slack after an array, Oclgrind and the shim's guard pages see one element too far.
    pool.size_class = lambda size: max(size, 1)
    if "cuda" in devices.NAMES:  # before anything looks for a driver, and remembers finding none
        devices.why_missing("cuda")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "rng" in item.fixturenames:
            item.add_marker("seeded")
    if not {"STOOK_TEST_DEVICES", "STOOK_TEST_SEED"} & os.environ.keys():
        items[:] = _on_devices_in_turn(items)


def _on_devices_in_turn(items):
    """OpenCL and CUDA share their kernels, and compiling for both is most of a run's time.

    So each variant of a test runs on one of them: every fourth on OpenCL, since PoCL takes four
    times as long as NVRTC and the shim. The cases of `stook check` run on both.
    """
    variants = collections.defaultdict(list)
    for item in items:
        given = getattr(item, "callspec", None) and item.callspec.params
        name = given and given.get("device", given.get("gpu"))
        if name in ("opencl", "cuda") and len(given) > 1 and item.originalname != "test_case":
            variants[item.function, name].append(item)
    left_out = {
        item
        for (function, name), own in variants.items()
        if len(own) == len(variants.get((function, "opencl" if name == "cuda" else "cuda"), ())) > 1
        for number, item in enumerate(own)
        if (number % 4 == 0) != (name == "opencl")
    }
    return [item for item in items if item not in left_out]


@pytest.fixture(params=devices.NAMES)
def device(request):
    """Each back end in turn. No failure may be left behind on it."""
    yield devices.require(request.param)
    stook.synchronize()


@pytest.fixture(params=[name for name in devices.NAMES if name != "cpu"])
def gpu(request):
    """The same without the CPU."""
    yield devices.require(request.param)
    stook.synchronize()


@pytest.fixture
def checked_replays(monkeypatch):
    """Each plan made from a tape must equal the one that plain integers give, word for word."""
    made = templates.Template.plan

    def plan(template, call, words):
        fresh, expected = templates.compiled(call, call.options, call.views())
        assert (template.outline, template[2:]) == (fresh.outline, fresh[2:])
        assert memoryview(words).cast("q").tolist() == expected
        return made(template, call, words)

    monkeypatch.setattr(templates.Template, "plan", plan)


@pytest.fixture
def rng(request, checked_replays):
    """Seeded by the test's name. Set STOOK_TEST_SEED to draw other cases."""
    seed = int(os.environ.get("STOOK_TEST_SEED", "0"))
    return np.random.default_rng([seed, zlib.crc32(request.node.nodeid.encode())])


@pytest.fixture
def threads():
    """`stook.set_num_threads`, undone after the test."""
    before = stook.get_num_threads()
    yield stook.set_num_threads
    stook.set_num_threads(before)


@pytest.fixture
def tune(monkeypatch):
    """`tune(module, NAME=value)` changes thresholds, so that small inputs reach every kernel."""

    def change(module, **values):
        for name, value in values.items():
            monkeypatch.setattr(module, name, value)
        stook.empty_cache()

    yield change
    stook.empty_cache()


@pytest.fixture
def small_tasks(tune, threads):
    """Cuts even tiny jobs into many tasks, on three threads."""
    from stook.indexing.scatter import tasks
    from stook.primitives import loops, sort
    from stook.runtime.cpu import script
    from stook.segments import cpu

    threads(3)
    tune(loops, MIN_TASK_WORK=200)
    tune(script, THREADED_WORK=0, WAKING_WORK=0)
    tune(tasks, SHARED_WORK=1)
    tune(cpu, MIN_SHARE=3)
    tune(sort, _MIN_TASK_KEYS=4)


@pytest.fixture
def isa():
    return targets.host_target().isa
