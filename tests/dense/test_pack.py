import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import stook
from tests.dense import oracle
from tests.dense.oracle import assert_close, normal

SAVED = Path(__file__).parent.parent / "saved"
ONE = ((1, 1), (1, 1))


@pytest.mark.parametrize("batch", [(), (3,)])
def test_packed_matrices_are_a_snapshot_for_any_number_of_rows(rng, batch):
    a, b = normal(rng, *batch, 50, 37), normal(rng, *batch, 45, 37).mT
    packed, expected = stook.pack(stook.matmul, a, b), oracle.matmul(a, b)
    b[...] = 0
    assert (packed.shape, packed.dtype) == (b.shape, b.dtype)
    for rows in (50, 1):
        plan = str(stook.plan(stook.matmul, a[..., :rows, :], packed))
        assert "packed b" in plan
        assert "pack_panels" not in plan
        assert_close(stook.matmul(a[..., :rows, :], packed), expected[..., :rows, :])


@pytest.mark.parametrize(
    ("channels", "options", "sign"),
    [
        (32, {"algorithm": "winograd"}, "Winograd"),
        (32, {"algorithm": "direct", "groups": 2}, "packed b"),
        (3, {"stride": 2}, "packed b"),
        (32, {"schedule": stook.Schedule().split("c", "o", "i", 8).vectorize("i", 4)}, "packed b"),
    ],
)
def test_packed_filters_are_not_laid_out_again(rng, channels, options, sign):
    groups, stride = options.get("groups", 1), options.get("stride", 1)
    x, w = normal(rng, 2, 9, 9, channels), normal(rng, 3, 3, channels // groups, 40)
    packed = stook.pack(stook.conv2d, x, w, padding=1, **options)
    plan = str(stook.plan(stook.conv2d, x[:1], packed, padding=1, **options)).split("else:")[0]
    assert sign in plan
    assert "pack_panels" not in plan
    assert "transform_filters" not in plan
    expected = oracle.conv2d(x[:1], w, padding=ONE, groups=groups, stride=(stride, stride))
    assert_close(stook.conv2d(x[:1], packed, padding=1, **options), expected)


def test_other_options_than_it_was_packed_for_give_the_right_result(rng):
    x, w = normal(rng, 1, 3, 3, 3), normal(rng, 3, 3, 3, 3)
    for algorithm in ("direct", "winograd"):
        packed = stook.pack(stook.conv2d, x, w, algorithm=algorithm)
        for options in ({"layout": "NCHW"}, {"stride": (2, 2)}):
            assert_close(stook.conv2d(x, packed, **options), oracle.conv2d(x, w, **options))
        assert_close(stook.conv2d(x.astype(float), packed), oracle.conv2d(x, w), np.float64)
        assert_close(stook.conv2d(x * 1j, packed), oracle.conv2d(x * 1j, w), np.complex64)
        assert_close(stook.matmul(x, packed), oracle.matmul(x, w))


def test_pickles():
    a, b = np.ones((2, 3), np.float32), np.arange(12, dtype=np.float32).reshape(3, 4)
    saved = (SAVED / "packed-1.pickle").read_bytes()
    for content in (saved, pickle.dumps(stook.pack(stook.matmul, a, b))):
        assert_close(stook.matmul(a, pickle.loads(content)), a @ b)


def test_mistakes():
    a = np.ones((2, 3))
    with pytest.raises(ValueError, match=r"\(2, 3\) and b has shape \(2, 3\)"):
        stook.pack(stook.matmul, a, a)
    with pytest.raises(TypeError, match=r"pack: for matmul, .*'stride'"):
        stook.pack(stook.matmul, a, a.T, stride=2)
    with pytest.raises(TypeError, match="second argument"):
        stook.matmul(stook.pack(stook.matmul, a, a.T), a)


def test_panels_stay_out_of_the_pool():
    x, w = torch.ones(2, 600), torch.ones(600, 600)
    stook.empty_cache()
    held = stook.stats().pool_bytes  # by any devices that are open
    packed = stook.pack(stook.matmul, x, w)
    assert stook.stats().pool_bytes == held
    assert (stook.matmul(x, packed) == 600).all()


@pytest.mark.filterwarnings("error:Dynamo does not know")
def test_torch_compile_does_not_trace_the_packing():
    def product(x, w):
        return stook.matmul(x, stook.pack(stook.matmul, x, w))

    x, w = torch.randn(5, 64), torch.randn(64, 40)
    torch.testing.assert_close(torch.compile(product, backend="eager")(x, w), x @ w)
