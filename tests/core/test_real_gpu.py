"""What the shim cannot show: real CuPy and JAX arrays, streams that overlap, and large launches."""

import concurrent.futures

import numpy as np
import pytest
import torch
from torch import nn

import stook
from stook.shapley import FastSHAP, Surrogate
from tests.shapley.games import bumpy

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_cupy_arrays_on_their_own_stream(rng):
    cupy = pytest.importorskip("cupy")
    x, ids = rng.random((3000, 40), "f4"), rng.integers(0, 3000, 5000)
    with cupy.cuda.Stream(non_blocking=True):
        theirs = cupy.asarray(x)[:, ::-1]
        taken = stook.take(theirs * 2, cupy.asarray(ids), 0)
        assert stook.maximum(taken, 1, out=taken) is taken
        np.testing.assert_array_equal(taken.get(), np.maximum(2 * x[ids, ::-1], 1))
    ours = stook.asarray(x, device="cuda") + 1
    np.testing.assert_array_equal(cupy.from_dlpack(ours).get(), x + 1)


def test_jax_arrays_come_back_as_its_own(rng, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    x = rng.random((300, 40), "f4")
    theirs = jax.numpy.asarray(x) * 2
    taken = stook.take(theirs, [5, 0], 0)
    assert (type(taken), taken.devices()) == (type(theirs), theirs.devices())
    np.testing.assert_array_equal(taken, 2 * x[[5, 0]])


def test_a_call_waits_for_what_its_stream_has_queued():
    with torch.cuda.stream(torch.cuda.Stream()):
        x, ids = torch.zeros(1000, device="cuda"), stook.arange(1000, device="cuda")
        for turn in range(1, 4):
            torch.cuda._sleep(20_000_000)
            x.fill_(turn)
            assert stook.sum(x).item() == 1000 * turn
            torch.cuda._sleep(20_000_000)
            assert stook.take(x + 1, ids).tolist() == [turn + 1] * 1000


def test_a_graph_cannot_capture_a_call():
    x, stream = torch.ones(3, device="cuda"), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        stook.exp(x)
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream):
        x.add_(1)
        with pytest.raises(RuntimeError, match="cannot be captured in a CUDA graph"):
            stook.exp(x)


def test_threads_with_streams_of_their_own():
    def work(seed):
        with torch.cuda.stream(torch.cuda.Stream()):
            ids = torch.arange(100_000, device="cuda") * (2 * seed + 1) % 777
            x = torch.full((100_000, 8), seed, device="cuda")
            expected = x.new_zeros(777, 8).index_add_(0, ids, x)
            return all(stook.segment_reduce(x, ids, 777).equal(expected) for _ in range(20))

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


@pytest.mark.parametrize("shift", range(4))
def test_tensors_that_begin_anywhere_in_their_storage(shift):
    x = torch.randn(64 * 64 + 3, device="cuda")[shift : shift + 64 * 64].view(64, 64)
    ids = torch.arange(64, device="cuda").flip(0)
    for _ in range(2):
        assert stook.take(x, ids, 0).equal(x[ids])
        assert stook.maximum(x, 0).equal(x.relu())
        assert stook.segment_reduce(x, ids, 64).equal(x[ids])
        assert stook.max(x, 0).equal(x.amax(0))
        torch.testing.assert_close(stook.matmul(x, x), (x.double() @ x.double()).float())


def test_more_than_2_to_the_32_elements():
    if torch.cuda.mem_get_info()[0] < 30 << 30:
        pytest.skip("needs 30 GiB")
    rows, width = (1 << 22) + 3, 1025
    x = torch.empty(rows, width, dtype=torch.int8, device="cuda").random_(-100, 100)
    ids = torch.arange(rows, device="cuda").flip(0)
    assert stook.take(x, ids, 0).equal(x.flip(0))
    assert stook.maximum(x, 0).equal(x.clamp(min=0))
    assert stook.max(x, 1).equal(x.amax(1))
    assert stook.at(x)[ids].set(x).equal(x.flip(0))
    del x
    torch.cuda.empty_cache()


def test_modules_train_on_the_gpu_as_on_the_cpu():
    class Joined(nn.Sequential):
        def forward(self, x, mask):
            return super().forward(torch.cat([x, mask], 1))

    x = np.random.default_rng(0).normal(size=(200, 4))

    def fit(device):
        torch.manual_seed(0)
        first, second = Joined(nn.Linear(8, 5), nn.Tanh(), nn.Linear(5, 1)), nn.Linear(4, 4)
        s = Surrogate(network=first.to(device), device=device, seed=0).fit(bumpy, x, epochs=2)
        return FastSHAP(s, network=second.to(device), seed=0).fit(x, epochs=2).explain(x).values

    np.testing.assert_allclose(fit("cuda"), fit("cpu"), atol=1e-3)
