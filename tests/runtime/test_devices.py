"""What a device refuses, what it caches, and what it costs those who have none."""

import sys

import numpy as np
import pytest

import stook
from stook.runtime.gpu import device as device_module
from stook.runtime.gpu import registry
from stook.runtime.gpu.device import Device
from tests import devices
from tests.processes import run_python


@pytest.fixture
def lesser(gpu, monkeypatch):
    """`lesser(**properties)` names a device like `gpu` that claims those."""

    def make(**properties):
        driver = registry.open_device("test", gpu).driver
        monkeypatch.setattr(driver, "properties", driver.properties._replace(**properties))
        monkeypatch.setitem(registry._named, f"{gpu}:9", Device(f"{gpu}:9", driver))
        return f"{gpu}:9"

    return make


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("gpu", ValueError, "device is 'gpu', but must be 'cpu', 'opencl' or 'cuda'"),
        ("cpu:1", ValueError, "device is 'cpu:1'"),
        (0, TypeError, "device must be a name"),
    ],
)
def test_an_unknown_device(name, error, message):
    with pytest.raises(error, match=f"zeros: {message}"):
        stook.zeros(1, device=name)


def test_names(gpu):
    assert gpu in stook.devices()
    assert stook.zeros(1, device=f"{gpu}:0").device == gpu
    with pytest.raises(ValueError, match=f"no device '{gpu}:77'; of its kind there are '{gpu}'"):
        stook.zeros(1, device=f"{gpu}:77")


def test_without_float64(lesser):
    name = lesser(has_float64=False)
    a = stook.asarray([1, 2], "f4", device=name)
    for attempt in (
        lambda: stook.asarray(np.ones(1), device=name),
        lambda: a.astype("f8"),
        lambda: stook.fuse(lambda a: a.astype("f8") > 0)(a),
    ):
        with pytest.raises(TypeError, match=f"{name} has no float64; convert to float32"):
            attempt()
    scaled = stook.fuse(lambda a, number: a * (1 * number))
    for number in (0.1, -3e38, 1e-30, 1e300, 0.0, np.float64(7), np.nan):
        with np.errstate(over="ignore"):
            np.testing.assert_array_equal(
                scaled(a, number), np.float32([1, 2]) * np.float32(number)
            )


def test_python_floats_need_no_float64(lesser):
    name = lesser(has_float64=False)
    a = stook.asarray([0.0, 2.0], device=name)
    whole = stook.arange(2, device=name)
    results = [a, stook.where(a > 1, 2.0, 0.0), whole * 2.0, a * [0.5, 1.0]]
    assert [(each.dtype, each.tolist()) for each in results] == [(np.float32, [0, 2])] * 4
    drawn = stook.random.Generator(0, like=a).sample(2, 3, 1, p=[0.0, 0.0, 0.5])
    assert (drawn.device, drawn.tolist()) == (name, [[2], [2]])


def test_a_kernel_that_allows_only_small_groups_is_planned_again(rng, gpu, lesser, monkeypatch):
    monkeypatch.setattr(
        type(registry.open_device("test", gpu).driver), "largest_group", lambda *_: 128
    )
    name, x = lesser(), rng.integers(-9, 9, (3, 700)).astype("i4")
    a, bound = stook.asarray(x, device=name), []
    run = Device.run
    monkeypatch.setattr(Device, "run", lambda *call: bound.extend(call[1].launches) or run(*call))
    assert stook.sum(a[[2, 0]], axis=1).tolist() == x[[2, 0]].sum(1).tolist()
    assert max(launch.group_size for launch in bound) == 128


def test_too_many_work_items_for_one_launch(lesser):
    a = stook.zeros(100, device=lesser(launch_items=1023))
    with pytest.raises(ValueError, match=r"add: [\d,]+ work-items are too many for one launch"):
        a[:, None] + a


def test_past_the_memory(lesser):
    name = lesser(buffer_bytes=4000, memory_bytes=10_000)
    a = stook.arange(1000, dtype="i4", device=name)
    for attempt in (
        lambda: a[:, None] + a,
        lambda: stook.asarray(np.ones(1001, "f4"), device=name),
    ):
        with pytest.raises(MemoryError, match=f"one buffer on {name} holds at most 4,000; split"):
            attempt()
    b = a + 1
    with pytest.raises(MemoryError, match="no room for 4,000 more; delete some"):
        a + b
    del b
    assert (a + a).tolist() == list(range(0, 2000, 2))


def test_small_work_groups(rng, lesser):
    name, x = lesser(group_size=12), rng.integers(-9, 9, 2000).astype("i4")
    a = stook.asarray(x, device=name)
    assert stook.segment_reduce(a, a + 9).tolist() == np.bincount(x + 9, x).tolist()


def test_too_many_axes_for_one_launch(lesser):
    a = stook.zeros((2,) * 12, device=lesser(argument_bytes=256))
    with pytest.raises(ValueError, match=r"add: .* but a launch on \S+ takes 256; use fewer"):
        a + a.T


def test_a_long_run_holds_little(gpu, monkeypatch):
    monkeypatch.setattr(device_module, "MAX_QUEUED", 16)
    a, order = stook.zeros(100, device=gpu), stook.arange(100, device=gpu)
    held = []
    for _ in range(200):
        a = a[order] + 1.0
        held.append(stook.stats().pool_bytes)
    assert (held[5], a.tolist()) == (held[-1], [200] * 100)
    del a
    stook.empty_cache()
    assert stook.stats().pool_bytes < held[-1]


def test_freeing_an_array_runs_no_python_that_could_swallow_ctrl_c(gpu):
    a, pool, frames = stook.zeros(100, device=gpu), registry.open_device("test", gpu).pool, []
    idle = pool.idle_bytes
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame.f_code.co_name))
    del a
    sys.setprofile(None)
    assert (frames, pool.idle_bytes > idle) == ([], True)


def test_without_libraries_or_drivers(tmp_path):
    printed = run_python("""
        import sys, stook
        stook.synchronize(), stook.zeros(3) + 1
        assert not {"pyopencl", "cuda"} & set(sys.modules)
        sys.modules.update(dict.fromkeys(["pyopencl", "cuda"]))
        print(stook.devices())
        for name in ("opencl", "cuda"):
            try:
                stook.zeros(1, device=name)
            except RuntimeError as error:
                print(error)
    """)
    assert printed.startswith("['cpu']")
    assert "install stook with its [opencl] extra" in printed
    assert "install stook with its [cuda] extra" in printed
    pytest.importorskip("cuda.bindings")
    code = "import stook\ntry: stook.zeros(1, device='cuda')\nexcept RuntimeError as e: print(e)"
    printed = run_python(code, CUDA_VISIBLE_DEVICES="")
    assert "install NVIDIA's driver" in printed or "CUDA_VISIBLE_DEVICES may hide it" in printed


@pytest.mark.parametrize(
    "source",
    [
        "raise AttributeError('no dlinfo')",
        "raise ImportError('no dlinfo')",
        "Error = KeyError\nclass Kernel: set_arg = None\ndef get_platforms(): 1 .no_dlinfo",
    ],
)
def test_a_broken_back_end_is_left_out_and_named_with_its_cause(tmp_path, source):
    (tmp_path / "pyopencl.py").write_text(source)
    printed = run_python(f"""
        import sys, stook
        sys.path.insert(0, {str(tmp_path)!r})
        print(stook.devices()[:1], "opencl" in stook.devices(), stook.arange(2).tolist())
        try:
            stook.zeros(1, device="opencl")
        except RuntimeError as error:
            print(error, error.__cause__ is not None)
    """)
    assert printed.startswith("['cpu'] False [0, 1]\nzeros: no working opencl device was found")
    assert "dlinfo" in printed
    assert printed.endswith("True")


def test_binaries_are_cached_and_a_fork_is_refused(tmp_path):
    code = """
        import os, stook
        a, synced = stook.full(2, 3.0, device="opencl"), stook.asarray([1], device="opencl")
        if os.fork() == 0:
            for attempt in (lambda: a + 1, a.tolist, lambda: stook.zeros(1, device="opencl")):
                try:
                    attempt()
                except RuntimeError as error:
                    print("'spawn'" in str(error), end=" ")
            stook.synchronize(), stook.empty_cache()
            print(synced.tolist(), stook.devices()[:1], end=" ", flush=True)
            os._exit(0)
        os.wait()
        print(a.tolist(), stook.stats().compilations)
    """
    devices.require("opencl")
    first, second = (run_python(code, STOOK_CACHE_DIR=tmp_path) for _ in range(2))
    assert (first, second) == tuple(f"True True True [1] ['cpu'] [3.0, 3.0] {n}" for n in (3, 0))
