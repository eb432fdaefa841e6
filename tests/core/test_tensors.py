"""Tensors as operands and results, apart from gradients."""

import io

import numpy as np
import pytest
import torch

import stook

INDICES = torch.tensor([2, 0, 2])
LARGE = 1 << 19  # float32 elements: enough to come from the pool


def thrice(call):
    """The first call prepares, and the later ones take the shortcuts."""
    return [call() for _ in range(3)]


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint16, torch.bfloat16, torch.float8_e4m3fn, torch.complex32]
)
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_comes_back(dtype):
    x = torch.arange(12).reshape(3, 4).to(dtype)
    expected = x.view(torch.uint8)[INDICES]
    for result in thrice(lambda: stook.take(x, INDICES, 0)):
        assert (type(result), result.dtype) == (torch.Tensor, dtype)
        assert torch.equal(result.view(torch.uint8), expected)


def test_views_and_lazy_flags_are_read_by_value():
    z = torch.randn(6, 5, dtype=torch.complex64)
    zero = torch._efficientzerotensor(z.shape, dtype=z.dtype)
    for x in (z, z.conj(), zero, z.imag, z.conj().imag, z.T[1:, ::2], z[:1].expand(4, 5)):
        expected = torch.stack([x[i] + 0 for i in INDICES.tolist()])
        results = thrice(lambda x=x: stook.take(x, INDICES, 0)) + thrice(stook.at(x)[INDICES].get)
        assert all(torch.equal(result, expected) for result in results)
    out = torch.zeros(3, 5, dtype=z.dtype).conj()
    assert torch.equal(stook.take(z, INDICES, 0, out=out), z[INDICES])


def test_the_data_decides_the_kind_of_result():
    x = torch.arange(3.0)
    for indices in ([2, 0], np.array([0, 2], ">i2")[::-1]):
        assert torch.equal(stook.take(x, indices), torch.tensor([2.0, 0]))
    assert type(stook.take(np.arange(3), INDICES)) is np.ndarray
    assert type(stook.at(np.arange(3))[x > 0].get()) is np.ndarray
    assert all(map(torch.is_tensor, stook.unpad(x[None], [[1, 0, 1]])[:3]))
    assert INDICES.untyped_storage().resizable()
    with pytest.raises(TypeError, match="out must be a tensor"):
        stook.take(x, [0], out=np.zeros(1, "f4"))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_tensor_updates_into_a_byte_swapped_array(requires_grad):
    x, updates = np.array([1, 2, 3], ">f4"), torch.tensor([10.0, 20], requires_grad=requires_grad)
    assert stook.at(x)[[2, 0]].set(updates).tolist() == [20, 2, 10]
    assert stook.at(x)[[2, 0]].add(updates).tolist() == [21, 2, 13]


def test_errors_are_the_same_as_for_numpy():
    x, indices = torch.ones(3), torch.tensor([0, 1])
    thrice(lambda: stook.take(x, indices))
    indices[1] = 3
    with pytest.raises(IndexError, match=r"index 3 .* \(indices\[1\]\)"):
        stook.take(x, indices)
    with pytest.raises(TypeError, match="must be integers, not float32"):
        stook.take(x, x)
    with pytest.raises(TypeError, match="sparse"):
        stook.take(x.to_sparse(), indices)


@pytest.mark.parametrize("offset", [0, 1000])
def test_a_freed_storage_is_refused(offset):
    x = torch.ones(offset + 3)[offset:]
    thrice(lambda: stook.take(x, INDICES))
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="freed or shrunk"):
        stook.take(x, INDICES)


def test_meta_tensors_and_a_default_device():
    assert stook.take(torch.ones(4, 5, device="meta"), INDICES, 1).is_meta
    for size in (3, LARGE):
        x, indices = torch.ones(3), torch.zeros(size, dtype=torch.int64)
        with torch.device("meta"):
            result = stook.take(x, indices)
        assert result.sum() == size


def test_parameters_need_no_detaching_without_gradients():
    weight = torch.nn.Parameter(torch.arange(3.0))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not any(r.requires_grad for r in thrice(lambda: stook.take(weight, INDICES)))
    assert stook.take(weight, INDICES).requires_grad
    with torch.no_grad():
        stook.at(weight)[INDICES].add(1.0, out=weight)
    assert weight.tolist() == [1, 1, 4]


def test_writing_to_a_saved_tensor_is_noticed_by_autograd():
    weight, factor = torch.ones(3, requires_grad=True), torch.ones(3)
    loss = (weight * factor).sum()
    stook.take(torch.zeros(3), INDICES, out=factor)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def pooled(value, size=LARGE):
    return stook.take(torch.tensor([float(value)]), torch.zeros(size, dtype=torch.int32))


KEEPERS = {
    "tensor": (lambda t: t, lambda kept: kept),
    "slice": (lambda t: t[5:9], lambda kept: kept),
    "detached": (lambda t: t.detach(), lambda kept: kept),
    "storage": (lambda t: t.untyped_storage(), lambda kept: torch.empty(0).set_(kept)),
    "numpy": (lambda t: t.numpy()[3:], lambda kept: kept),
    "capsule": (torch.to_dlpack, torch.from_dlpack),
    "graph": (lambda t: t * torch.ones(1, requires_grad=True), lambda k: k.grad_fn._saved_self),
}


@pytest.mark.parametrize("keeper", KEEPERS)
def test_pooled_memory_is_not_reused_while_anything_can_reach_it(keeper):
    keep, read = KEEPERS[keeper]
    stook.empty_cache()
    kept = keep(pooled(1))
    for _ in range(3):
        pooled(2)
    assert (read(kept) == 1).all()


def test_pooled_tensors_are_reused_and_behave_as_any_other():
    stook.empty_cache()
    address = pooled(1).data_ptr()
    decoy = torch.empty(LARGE)
    assert pooled(2).data_ptr() == address != decoy.data_ptr()
    for change in (lambda t: t.resize_(2 * LARGE), torch.Tensor.share_memory_, torch.Tensor.numpy):
        change(pooled(3))
        result = pooled(4)
        assert result.sum() == 4 * LARGE
        assert not result.is_shared()
        assert result.resize_(3 * LARGE)[:LARGE].sum() == 4 * LARGE


def test_saving_a_pooled_tensor_leaks_no_earlier_result():
    stook.empty_cache()
    pooled(1234.5)
    torch.save(pooled(1, LARGE - 1000), file := io.BytesIO())
    assert np.float32(1234.5).tobytes() not in file.getvalue()


def test_a_repeated_call_with_gradients_keeps_autograds_guarantees():
    x, indices = torch.arange(4.0, requires_grad=True), torch.tensor([3, 0, 3])
    for result in thrice(lambda: stook.take(x, indices)):
        assert torch.autograd.grad(result.sum(), x)[0].tolist() == [1, 0, 0, 2]
    with torch.no_grad():
        assert not stook.take(x, indices).requires_grad
    with pytest.raises(IndexError, match="index 4 "):
        stook.take(x, torch.tensor([3, 4, 3]))

    with torch.inference_mode():
        frozen = indices.clone()
    assert torch.autograd.grad(stook.take(x, frozen).sum(), x)[0].tolist() == [1, 0, 0, 2]

    with torch.inference_mode():
        strided = torch.arange(4)[::2]
    for each in (strided, torch.arange(4)[::2], strided, torch.arange(4)[::2]):
        assert stook.take(x, each).tolist() == [0, 2]

    host = np.array([3, 0, 3])
    *_, result = thrice(lambda: stook.take(x, host))
    host[0] = 1
    assert torch.autograd.grad(result.sum(), x)[0].tolist() == [1, 0, 0, 2]

    result = stook.take(x, indices)
    indices[0] = 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()
