"""Other libraries' arrays on CUDA: used in place, on their owner's stream.

On a GPU these are PyTorch's own. Under the shim, whose device memory is the host's, stand-ins
claim to be there.
"""

import sys
import types
import weakref

import numpy as np
import pytest
import torch

import stook
from stook.core import cache, dispatch, front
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
    monkeypatch.setattr(dispatch, "_front", describe)
    monkeypatch.setattr(front, "loaded", lambda: describe)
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
    record = dlpack._records(capsule)[0]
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


class Foreign(CupyArray):
    """As JAX's: it has no stream to offer, and may speak either version of DLPack."""

    def __init__(self, values, is_versioned=False):
        self.values, self.is_versioned = values, is_versioned

    def __dlpack__(self, stream, **options):
        if options and not self.is_versioned:
            raise TypeError("unexpected keyword")
        return self.values.__dlpack__(**options)


class Numba:
    def __init__(self, shim, values, gpu=0, **entries):
        self.values, shim.owners[values.ctypes.data] = values, gpu
        self.__cuda_array_interface__ = values.__array_interface__ | entries


@pytest.mark.parametrize("protocol", ["dlpack", "interface"])
def test_a_temporary_input_lives_until_its_kernels_end(shim, protocol):
    y, values = stook.zeros(3, device="cuda"), np.ones(3, "f4")
    alive, shim.is_busy = weakref.ref(values), True
    y = y + stook.asarray(Foreign(values) if protocol == "dlpack" else Numba(shim, values))
    del values
    y += 1
    assert alive() is not None
    shim.is_busy = False
    y += 1
    assert (alive(), shim.events, y.tolist()) == (None, set(), [3] * 3)


@pytest.fixture
def cupy_on(monkeypatch):
    """`cupy_on(streams)` installs a CuPy whose current stream is the last of that list."""

    def install(streams):
        cuda = types.SimpleNamespace(get_current_stream=lambda index: streams[-1])
        monkeypatch.setitem(
            sys.modules, "cupy", types.SimpleNamespace(ndarray=CupyArray, cuda=cuda)
        )

    monkeypatch.setattr(registry, "_streams", {})
    return install


class Stream:
    def __init__(self, ptr):
        self.ptr = ptr


def test_an_array_keeps_the_stream_that_it_was_made_on(shim, cupy_on):
    cupy_on(streams := [Stream(STREAM)])
    a, alive = stook.asarray(CupyArray(np.ones(2, "f4"))) + 1, weakref.ref(streams.pop())
    registry._streams.clear()
    assert (alive().ptr, (a + a).tolist()) == (STREAM, [4, 4])


def test_work_for_per_thread_streams_shares_one_ordered_queue(shim, cupy_on):
    cupy_on([Stream(2)])
    x = CupyArray(np.ones(2, "f4"))
    shim.streams.clear()
    assert (stook.asarray(x) + 1).tolist() == [2, 2]
    assert (x.streams, set(shim.streams), registry._streams) == ([1], {0}, {})


@pytest.mark.parametrize("source", ["old capsule", "flag", "interface"])
def test_read_only_memory_is_never_written(shim, source):
    values = np.ones(2, "f4")
    values.flags.writeable = source == "old capsule"
    given = Numba(shim, values) if source == "interface" else Foreign(values, source == "flag")
    a = stook.asarray(given)

    def write_on_the_host():
        with a.host() as view:
            view[0] = 5

    for write in (
        lambda: a.__iadd__(1),
        lambda: a.__setitem__(0, 5),
        lambda: a[::-1].__setitem__([0], a[:1] + 1),
        lambda: stook.exp(a, out=given),
        write_on_the_host,
    ):
        with pytest.raises(ValueError, match="read-only"):
            write()
    assert values.tolist() == a.tolist() == host_view(a).tolist() == [1, 1]
    assert not host_view(a).flags.writeable
    assert a.__cuda_array_interface__["data"][1]


def test_memory_that_its_owner_calls_writable_is_written(shim):
    values = np.ones(2, "f4")
    a = stook.asarray(Foreign(values, is_versioned=True))
    a += 1
    assert values.tolist() == [2, 2]


@pytest.mark.parametrize(("copy", "flags"), [(None, 0), (True, 2)])
def test_an_exported_copy_is_flagged(shim, copy, flags):
    capsule = stook.zeros(2, device="cuda").__dlpack__(max_version=(1, 0), copy=copy)
    assert dlpack._records(capsule)[1].flags == flags


def test_memory_lent_to_another_stream_is_reused_only_after_a_wait(shim):
    stook.empty_cache()
    a = stook.zeros(77, device="cuda")
    address = host_view(a).ctypes.data
    del a
    waits = shim.waits
    assert (stook.empty(77, device="cuda")._storage.memory, shim.waits) == (address, waits + 1)


def test_the_cuda_array_interface_is_taken(shim):
    values, out = np.arange(12, dtype="f4").reshape(3, 4), np.zeros((2, 3), "f4")
    x = Numba(shim, values.T[::-1])
    assert stook.take(x, [0, 3], 0).tolist() == [[3, 7, 11], [0, 4, 8]]
    assert (stook.exp(x).device, stook.maximum(x, 10).tolist()[0]) == ("cuda", [10, 10, 11])
    stook.take(x, [1, 1], 0, out=Numba(shim, out))
    assert out.tolist() == [[2, 6, 10]] * 2
    assert stook.asarray(Numba(shim, np.ones(1), gpu=1)).device == "cuda:1"
    assert stook.asarray(Numba(shim, np.ones((0, 2)), data=(0, False))).shape == (0, 2)


def test_a_call_waits_for_the_stream_that_the_interface_names(shim):
    for stream, waits in [(None, 0), (1, 0), (STREAM, 2)]:
        x, before = Numba(shim, np.ones(2, "f4"), stream=stream), shim.waits
        out = stook.asarray(Numba(shim, np.ones(2, "f4")))
        stook.exp(x, out=out)
        assert shim.waits - before == waits


@pytest.mark.parametrize(
    ("entries", "error", "message"),
    [
        ({"mask": object()}, TypeError, "would lose its mask"),
        ({"typestr": ">f4"}, TypeError, "cannot have the dtype >f4"),
        ({"strides": (6,)}, ValueError, "not aligned"),
        ({"data": (64, False)}, ValueError, "not in a GPU's memory"),
    ],
)
def test_a_bad_cuda_array_interface(shim, entries, error, message):
    with pytest.raises(error, match=f"exp: .*{message}"):
        stook.exp(Numba(shim, np.ones(4, "f4")[:2], **entries))


def test_the_cuda_array_interface_is_offered(shim):
    a = stook.arange(6, dtype="i4", device="cuda").reshape(2, 3)
    for view in (a, a.T, a[1:, 1:]):
        lent = types.SimpleNamespace(__array_interface__=view.__cuda_array_interface__)
        assert np.asarray(lent).tolist() == view.tolist()
    np.asarray(lent)[0, 0] = 9
    assert a.tolist() == [[0, 1, 2], [3, 9, 5]]
    assert a[:0].__cuda_array_interface__["data"] == (0, False)
    assert not any(hasattr(b, "__cuda_array_interface__") for b in (a[::-1], stook.zeros(1)))


def test_running_out_of_memory_frees_the_pools_and_is_pytorch_s_error(shim, to_gpu, monkeypatch):
    x, allocate = torch.zeros(3), torch.empty_strided
    pool = registry.open_device("test", "cuda").pool

    def unless_pooled(*args, **kwargs):
        if pool.idle_bytes or args[0] == (4,):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate")
        return allocate(*args, **kwargs)

    monkeypatch.setattr(torch, "empty_strided", unless_pooled)
    stook.empty(9, device="cuda")
    assert pool.idle_bytes
    assert stook.exp(x).tolist() == [1] * 3
    for large in (torch.zeros(4), x[:1].expand(2**40)):
        with pytest.raises(torch.OutOfMemoryError, match=r"^CUDA out of memory\. (Tried|exp)"):
            stook.exp(large)


@pytest.mark.parametrize("kind", ["tensor", "default stream"])
def test_a_capture_is_refused_before_anything_is_loaded(shim, to_gpu, monkeypatch, kind):
    x = torch.zeros(3) if kind == "tensor" else stook.asarray(np.zeros(3, "f4"), device="cuda")
    before = len(shim.modules), len(shim.blocks), shim.waits
    with monkeypatch.context() as capture:
        capture.setattr(shim, "is_capturing", True)
        with pytest.raises(RuntimeError, match="cannot be captured in a CUDA graph"):
            stook.fuse(lambda x: x * x - x * x * x + 1)(x)
    assert (len(shim.modules), len(shim.blocks), shim.waits) == before
    assert stook.exp(torch.zeros(3)).tolist() == [1] * 3


@pytest.fixture
def unopened(shim, monkeypatch):
    monkeypatch.setattr(registry, "_back_ends", {})
    monkeypatch.setattr(registry, "_named", {})
    return lambda **facts: [monkeypatch.setattr(shim, *fact) for fact in facts.items()]


@pytest.mark.parametrize(
    ("facts", "message"),
    [
        ({"init_error": 100}, "NO_DEVICE: the driver sees no GPU"),
        ({"init_error": 803}, "MISMATCH: the driver and its kernel module differ"),
        ({"version": 12080}, "a driver for CUDA 12.8 cannot load what NVRTC 13"),
        ({"architectures": [(7, 0)] * 2}, r"cannot compile for sm_70: .*\[cuda12\]"),
        ({"architectures": [(99, 0)] * 2}, "a driver for CUDA 13.0 cannot load"),
    ],
)
def test_a_gpu_that_cannot_work_is_not_listed(unopened, facts, message):
    unopened(**facts)
    with pytest.raises(RuntimeError, match=message) as caught:
        stook.zeros(1, device="cuda")
    assert "install NVIDIA's driver" not in str(caught.value)
    assert not registry._back_ends["cuda"].opened


def test_an_unusable_gpu_does_not_renumber_the_others(unopened):
    unopened(architectures=[(7, 0), (9, 0)])
    assert stook.empty(1, device="cuda:1").device == "cuda:1"
    with pytest.raises(ValueError, match=r"there are 'cuda:1'\n.*sm_70"):
        stook.zeros(1, device="cuda")
