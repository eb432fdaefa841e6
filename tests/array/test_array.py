"""`stook.Array` on the CPU: sharing memory, pickles, and mistakes."""

import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

import stook
from tests import devices

SAVED = Path(__file__).parents[1] / "saved"


def test_memory_is_shared_both_ways():
    tensor = torch.zeros(2, 3)
    a = stook.asarray(tensor.T)
    a[0] += 1
    np.asarray(a)[1] = 2
    np.from_dlpack(a[::-1])[0] = 3
    torch.from_dlpack(a)[0, 0] = 4
    assert tensor.tolist() == [[4, 2, 3], [1, 2, 3]]
    halves = torch.from_dlpack(stook.asarray([1.5], ml_dtypes.bfloat16))
    assert (halves.dtype, halves.item()) == (torch.bfloat16, 1.5)


@pytest.mark.parametrize(
    "convert",
    [torch.as_tensor, torch.tensor, torch.from_dlpack, lambda a: torch.from_dlpack(a.__dlpack__())],
)
def test_pytorch_gets_a_copy_of_a_reversed_view(convert):
    assert convert(stook.arange(4)[::-1]).tolist() == [3, 2, 1, 0]
    assert convert(stook.arange(4).reshape(2, 2)[:, ::-1].T).tolist() == [[1, 3], [0, 2]]
    with pytest.raises(BufferError, match="cannot share a reversed view"):
        torch.from_dlpack(stook.arange(4)[::-1], copy=False)


@pytest.mark.parametrize(
    "keep",
    [lambda h: h[:2], lambda h: np.asarray(h).T, memoryview, torch.from_numpy],
)
def test_what_is_kept_from_a_host_block_stays_a_view(device, keep):
    a = stook.zeros(3, "i4", device=device)
    with a.host() as view:
        kept = keep(view)
    assert (a + 1).tolist() == [1, 1, 1]
    kept[0] = 5
    assert (a + 1).tolist() == [6, 1, 1]
    a += 1
    assert kept[0] == 6
    kept[1] = 0
    assert (a.tolist(), (a * 2).tolist()) == ([6, 0, 1], [12, 0, 2])
    kept[0] = 9
    del kept, view
    assert (a * 2).tolist() == [18, 0, 2]
    assert a.state == ("host" if device == "cpu" else "synced")


def test_cuda_memory_is_not_both_shared_and_kept_from_a_host_block():
    a = stook.zeros(3, "i4", device=devices.require("cuda"))
    with a.host() as view:
        kept = view[1:]
    with pytest.raises(RuntimeError, match="outlives its block"):
        a.__dlpack__()
    del kept
    a.__dlpack__()
    with pytest.raises(RuntimeError, match="outlives its block"), a.host() as view:
        (_kept := view[1:]).fill(4)
    assert (a + 1).tolist() == [1, 5, 5]


def test_the_most_capable_kind_of_array_comes_back():
    a, x = stook.asarray([1.0, 2.0]), np.ones(2)
    assert (
        type(x + a)
        is type(stook.take(a, [0]))
        is type(stook.segment_reduce(a, [0, 0]))
        is stook.Array
    )
    assert type(stook.take(x, a.astype(int) - 1)) is type(stook.exp(a, out=x)) is np.ndarray
    assert type(a * torch.ones(2, requires_grad=True)) is torch.Tensor


def test_opencl_memory_is_exported_only_as_a_copy():
    a = stook.arange(2, device=devices.require("opencl"))
    with pytest.raises(BufferError, match="on opencl cannot be shared"):
        a.__dlpack__()
    assert np.from_dlpack(a, device="cpu").tolist() == [0, 1]


def test_every_format_of_pickle_opens():
    """It was saved from a device that no machine has."""
    with pytest.warns(UserWarning, match="an array from cuda:99 is loaded on the cpu"):
        a = pickle.loads((SAVED / "array-1.pickle").read_bytes())
    assert (a.tolist(), a.dtype, a.strides) == ([[1, 2], [3, 4]], "i2", (2, 4))


A = stook.asarray(np.zeros((2, 3), "i4"))


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda: A[2], IndexError, "index 2 is out of range for axis 0 of size 2"),
        (lambda: A.reshape(4, -1), ValueError, r"shape \(2, 3\) cannot have the shape \(4, -1\)"),
        (lambda: A.reshape(-2, -3), ValueError, "cannot have the shape"),
        (lambda: A.transpose(0, 0), ValueError, "must name each of the 2 axes once"),
        (lambda: A.__setitem__(0, [1, 2]), ValueError, r"shape \(2,\) do not broadcast to \(3,\)"),
        (lambda: A.__setitem__(0, 0.5), ValueError, "0.5 does not fit int32"),
        (lambda: A.__setitem__(0, np.ones(3)), TypeError, "float64 would lose their value"),
        (lambda: A.astype("S3"), TypeError, "int32 cannot be converted to"),
        (lambda: stook.asarray([object()]), TypeError, "holds references"),
        (lambda: stook.zeros(-1), ValueError, "zeros: shape is"),
        (lambda: stook.zeros(1, "real"), TypeError, "'real' is not a dtype"),
        (lambda: stook.zeros((10**9, 10**9)), MemoryError, "zeros: a result of shape"),
        (lambda: stook.full(1, 300, "i1"), ValueError, "300 does not fit int8"),
        (lambda: stook.arange(0, 1, 0), ValueError, "step not 0"),
        (lambda: stook.arange(300, dtype="i1"), ValueError, "does not fit int8"),
        (lambda: stook.arange(0, 1e300, 1e-300), MemoryError, "arange: a result"),
        (stook.Array, TypeError, "is made by stook.asarray"),
    ],
)
def test_mistakes_are_named(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt()
