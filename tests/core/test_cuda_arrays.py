"""Other libraries' arrays on CUDA: used in place, on their owner's stream.

On a GPU these are PyTorch's own. Under the shim, whose device memory is the host's, stand-ins
claim to be there.
"""

import sys
import types

import numpy as np
import pytest
import torch

import stook
from stook.core import cache, dispatch
from stook.core.arrays import cuda_tensors, dlpack
from stook.runtime.cpu.native import native
from stook.runtime.gpu import registry
from tests import devices

STREAM = 0x5000


@pytest.fixture
def shim():
    if "cuda" not in devices.NAMES or not (devices.require("cuda") and devices.shim()):
        pytest.skip("needs the shim")
    return devices.shim()


@pytest.fixture
def to_gpu(request, monkeypatch):
    """Under the shim, every tensor with an axis counts as being on the GPU."""
    if torch.cuda.is_available():
        with torch.cuda.stream(torch.cuda.Stream()):
            yield torch.Tensor.cuda
        return
    driver = request.getfixturevalue("shim")
    monkeypatch.setattr(cuda_tensors, "place_of", lambda tensor: (0, STREAM))
    monkeypatch.setattr(cuda_tensors, "torch_device", lambda device: "cpu")
    monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda tensor: tensor.ndim == 0))
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda tensor: tensor.ndim > 0))
    on_host = native().describe

    def describe(spelling, options, arrays):
        is_on_gpu = any(torch.is_tensor(array) and array.is_cuda for array in arrays)
        return None if is_on_gpu else on_host(spelling, options, arrays)

    monkeypatch.setattr(native(), "describe", describe)
    monkeypatch.setattr(dispatch, "_describe", describe)
    stook.empty_cache()
    driver.streams.clear()
    yield lambda tensor: tensor
    stook.empty_cache()
    assert set(driver.streams) == {STREAM}


def test_tensors_train_in_place(rng, to_gpu):
    x = to_gpu(torch.tensor(rng.random((5, 3), "f4"))).requires_grad_()
    ids, before = to_gpu(torch.tensor([4, 0, 4, 1])), stook.stats()
    ours = stook.softmax(stook.exp(stook.take(x, ids, 0)), 0)
    theirs = x[ids].exp().softmax(0)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (ours, theirs)))
    with torch.no_grad():
        address, expected = x.data_ptr(), x - 0.5 * x
        stook.fuse(lambda w, rate: w - rate * w)(x, 0.5, out=x)
    assert (x.data_ptr(), x.tolist()) == (address, expected.tolist())
    assert (stook.stats().uploads, stook.stats().downloads) == (before.uploads, before.downloads)


def test_a_repeated_call_reads_its_operands_anew(rng, to_gpu, monkeypatch):
    def call(x, ids, floor):
        return stook.maximum(stook.take(x, ids, 0), floor)

    for turn, floor in enumerate([0.25, 0.75, 0.4]):
        x = to_gpu(torch.tensor(rng.random((5, 3), "f4"))).requires_grad_()
        ids, weights = to_gpu(torch.tensor(rng.integers(0, 5, 4))), to_gpu(torch.rand(4, 3))
        if turn == 2:  # nothing is planned again
            monkeypatch.delattr(cache, "find")
        ours, theirs = call(x, ids, floor), x[ids].clamp(min=floor)
        assert ours.equal(theirs)
        assert call(x.detach(), ids, torch.tensor(floor)).equal(theirs)
        torch.testing.assert_close(*(torch.autograd.grad(y, x, weights) for y in (ours, theirs)))


def test_indices_on_the_host_are_uploaded_each_time(to_gpu):
    x = to_gpu(torch.arange(5.0)).requires_grad_()
    for ids in np.array([[1, 2], [4, 0], [3, 3]]):
        assert stook.take(x, ids).tolist() == stook.take(x.detach(), ids).tolist() == ids.tolist()


def test_a_graph_cannot_capture_a_call(shim, to_gpu, monkeypatch):
    monkeypatch.setattr(registry, "_streams", {})
    x = torch.zeros(3)
    for _ in range(2):  # on a new stream, and on a known one
        with monkeypatch.context() as capture:
            capture.setattr(shim, "is_capturing", True)
            with pytest.raises(RuntimeError, match="cannot be captured in a CUDA graph"):
                stook.exp(x)
        assert stook.exp(x).tolist() == [1] * 3


def test_a_retired_stream_s_calls_become_quick_again(shim, to_gpu, monkeypatch):
    monkeypatch.setattr(registry, "_streams", {})
    monkeypatch.setattr(registry, "MAX_STREAMS", 1)
    x = stook.exp(torch.zeros(3))
    registry.on_stream(registry.open_device("test", "cuda"), STREAM + 1)
    for _ in range(2):
        stook.log(stook.exp(x))
    monkeypatch.delattr(cache, "find")
    torch.testing.assert_close(stook.exp(x), x.exp())


@pytest.mark.parametrize("on_host", [True, False])
def test_a_bad_index_in_a_tensor_is_raised_by_the_call_itself(to_gpu, on_host):
    x, good, bad = to_gpu(torch.ones(3)), [0], [3]
    if not on_host:
        good, bad = (to_gpu(torch.tensor(each)) for each in (good, bad))
    for _ in range(2):
        with pytest.raises(IndexError, match="take: index 3 is out of range"):
            stook.take(x, bad)
        with pytest.raises(IndexError, match="at: index 3 is out of range"):
            stook.at(x)[bad].add(x[:1].clone().requires_grad_(), out=x)
        assert stook.take(x, good).tolist() == [1]


def test_a_failed_result_is_not_handed_to_another_library_unnoticed(shim):
    result = stook.take(stook.arange(3, device="cuda"), [3])
    with pytest.raises(IndexError, match="take: index 3 is out of range"):
        host_view(result)
    assert host_view(result).tolist() == [0]


class CupyArray:
    """An ndarray that says, through DLPack, that it is on the first GPU."""

    def __init__(self, values):
        self.values, self.streams = values, []

    def __dlpack_device__(self):
        return dlpack.CUDA, 0

    def __dlpack__(self, stream):
        self.streams.append(stream)
        return self.values.__dlpack__()


def host_view(array):
    capsule = array.__dlpack__(stream=STREAM, max_version=(1, 0))
    record = dlpack._record(capsule)
    assert (record.device_type, record.device_id) == array.__dlpack_device__() == (dlpack.CUDA, 0)
    record.device_type = dlpack.CPU
    return np.from_dlpack(types.SimpleNamespace(__dlpack__=lambda **_: capsule))


def test_cupy_s_arrays_come_back_as_its_own(shim, monkeypatch):
    cupy = types.SimpleNamespace(
        ndarray=CupyArray,
        from_dlpack=lambda array: CupyArray(host_view(array)),
        cuda=types.SimpleNamespace(
            get_current_stream=lambda index: types.SimpleNamespace(ptr=STREAM)
        ),
    )
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    x, ours = (
        CupyArray(np.arange(6, dtype="f4").reshape(2, 3)[:, ::-1]),
        stook.arange(1, device="cuda"),
    )
    shim.streams.clear()
    assert stook.take(x, ours, 1).values.tolist() == [[2], [5]]
    assert stook.maximum(1, x, out=x) is x
    assert (x.values.tolist(), set(x.streams), set(shim.streams)) == (
        [[2, 1, 1], [5, 4, 3]],
        {STREAM},
        {STREAM},
    )


def test_shared_memory_is_never_stale(shim):
    a = stook.asarray([1, 2, 3], device="cuda")
    theirs = host_view(a[1:])
    assert a.tolist() == [1, 2, 3]
    theirs[0] = 7
    a[2] = 8
    assert (a.tolist(), theirs.tolist()) == ([1, 7, 8], [7, 8])
    del a
    stook.full(3, 0, device="cuda")
    assert theirs.tolist() == [7, 8]


def test_two_gpus_do_not_mix(shim):
    a, b = (stook.full(1, 1.0, device=name) for name in ("cuda", "cuda:1"))
    with pytest.raises(ValueError, match="one array is on cuda and another on cuda:1"):
        a + b
    assert (a.to("cuda:1") + b).tolist() == [2]
