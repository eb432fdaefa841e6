"""CUDA kernels compile for old and new GPUs, and the tuned ones keep their sums in registers."""

import contextlib
import functools
import re

import pytest

import stook
from stook.check.case import LARGE, Inputs, Skipped
from stook.check.runner import FAMILIES, all_cases
from stook.codegen.c import print_c
from stook.codegen.c_dialects import CUDA
from stook.ir import F32, Buffer, Step
from stook.runtime.gpu.driver import DeviceError
from stook.runtime.gpu.kernels import Kernels
from tests import devices

NO_SPILLS = b"--ptxas-options=--warn-on-spills", b"--ptxas-options=--warning-as-error"
CHOSEN_SPILL = 32  # with registers to spare, ptxas may trade a few words for more resident warps
TUNED = {  # each with a family that must reach it
    "contract_tiles": "dense",
    "reduce_segments": "segments",
    "place_by_digit": "segments",
    "gather_words": "indexing",
    "map_runs": "arithmetic",
}


@pytest.fixture(scope="module")
def compile_for():
    if "cuda" not in devices.NAMES:
        pytest.skip("CUDA is not among the devices to test")
    devices.require("cuda")
    from stook.runtime.gpu import cuda

    with_nvrtc = cuda.compile_cuda.args[0] if devices.shim() else cuda.compile_cuda

    @functools.cache
    def build(kernel, architecture, *, is_alone=False):
        """The bytes that it spills. A group that `is_alone` may take all the registers."""
        source = print_c(kernel.trace(CUDA.target), CUDA)
        if is_alone:
            source = re.sub(r"(__launch_bounds__\(\d+)", r"\1, 1", source)
        number = architecture or max(cuda.nvrtc.nvrtcGetSupportedArchs()[1])
        try:
            with_nvrtc(source, number, *NO_SPILLS)
        except DeviceError as error:
            if not (spills := re.search(r"(\d+) bytes spill stores", str(error))):
                raise
            return int(spills[1])
        return 0

    return build


def kernels_of(family, monkeypatch):
    found, get = {}, Kernels.get
    monkeypatch.setattr(Kernels, "get", lambda *call: found.setdefault(call[-1]) or get(*call))
    stook.empty_cache()
    for case in (case for case in all_cases() if case.name.startswith(family)):
        if LARGE in case.arguments and family == "dense":
            plan = stook.plan(list, case.function(Inputs("cuda", [0]), *case.arguments))
            found |= dict.fromkeys(step.kernel for step in plan._program)
        else:
            with contextlib.suppress(Skipped):
                case.run("cuda")
    return list(found)


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "gradients"])
def test_kernels_compile_without_spills(compile_for, monkeypatch, family):
    """Every variant that `stook check` reaches. Running them has compiled them for sm_90."""
    kernels = kernels_of(family, monkeypatch)
    assert kernels
    assert {name for name, home in TUNED.items() if home == family} <= {k.name for k in kernels}
    for kernel in kernels:
        is_tuned = kernel.name.startswith(tuple(TUNED))
        for architecture in (75, 90, None) if is_tuned else (75, None):
            if (spilled := compile_for(kernel, architecture)) and is_tuned:
                assert spilled <= CHOSEN_SPILL, (kernel.name, architecture)
                assert compile_for(kernel, architecture, is_alone=True) == 0, kernel.name


def hoards(k, x, turns):
    x = x + 400 * k.item
    sums = [k.var(x.of(F32)[i]) for i in range(100)]
    for turn in k.range(0, turns):
        for total in sums:
            total.set(total * x.of(F32)[turn] + 1)
    for i, total in enumerate(sums):
        x.of(F32)[i] = total


def test_a_spill_would_be_seen(compile_for):
    step = Step.of(hoards, Buffer(0), 9, groups=1, work=0, group_size=1024)
    assert compile_for(step.kernel, 75, is_alone=True) > CHOSEN_SPILL
