"""What PyTorch's users expect of any operator: autocast, the profiler, and its thread setting."""

import contextlib

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn import functional

import stook
from stook import sparse
from stook.runtime import environment
from tests.core.test_cuda_arrays import shim, to_gpu  # noqa: F401
from tests.processes import run_python
from tests.torch_ops.test_every_operation import BETWEEN_GRAPHS, CALLS, FITTED

EVERY_CALL = CALLS | BETWEEN_GRAPHS | FITTED
PRODUCTS = {"matmul", "pack", "conv2d", "segment_matmul", "segment_attention"} | {
    f"SparseArray.{name}" for name in ("mT", "__matmul__", "__rmatmul__")
}
FULL = sparse.from_dense(torch.ones(4, 4))
# Ours and PyTorch's, on three (4, 4) tensors.
LOWERED = {
    "matmul": (lambda a, b, c: stook.matmul(a, b, bias=c), lambda a, b, c: c.addmm(a, b)),
    "conv2d": tuple(
        lambda a, b, c, f=f: f(a[None, None], b.reshape(4, 1, 2, 2), c[0])
        for f in (lambda *x: stook.conv2d(*x, layout="NCHW"), functional.conv2d)
    ),
    "sparse": (
        lambda a, b, c: sparse.matmul(FULL.with_values(a.flatten()), b * c),
        lambda a, b, c: a @ (b * c),
    ),
}
# The same on a half-precision tensor, a float32 one, and indices.
ON_CUDA = {
    **{
        name: tuple(lambda h, f, i, of=of, n=name: getattr(of, n)(h) for of in (stook, torch))
        for name in ("exp", "log", "sqrt", "tanh", "sum", "mean", "max")
    },
    **{
        name: tuple(lambda h, f, i, of=of, n=name: getattr(of, n)(h, 0) for of in (stook, torch))
        for name in ("softmax", "log_softmax")
    },
    "matmul": (lambda h, f, i: stook.matmul(f, f), lambda h, f, i: f @ f),
    "power": (lambda h, f, i: stook.fuse(lambda x: x**2 + x)(h), lambda h, f, i: h**2 + h),
    "beside exp": (
        lambda h, f, i: stook.fuse(lambda x: (stook.exp(x), x + x))(h)[1],
        lambda h, f, i: h + h,
    ),
    **{
        f"gathered {name}": (
            lambda h, f, i, ours=ours: stook.fuse(lambda x, rows: ours(x[rows]))(h, i[0]),
            lambda h, f, i, theirs=theirs: theirs(h.index_select(0, i.select(0, 0))),
        )
        for name, ours, theirs in (
            ("exp", stook.exp, torch.exp),
            ("sum", lambda x: stook.sum(x, 1), lambda x: x.sum(1)),
            ("mean", lambda x: stook.mean(x, 1), lambda x: x.mean(1)),
            ("softmax", lambda x: stook.softmax(x, 1), lambda x: x.softmax(1)),
        )
    },
    "fused segment_softmax": (
        lambda h, f, i: stook.fuse(lambda x, to: stook.segment_softmax(x, to, 1))(h, i[0] * 0),
        lambda h, f, i: h.softmax(0),
    ),
    "scatter": (
        lambda h, f, i: stook.scatter_along_axis(h, i, f, 0, reduce="sum"),
        lambda h, f, i: h.scatter_add(0, i, f),
    ),
    "segment_softmax": (
        lambda h, f, i: stook.segment_softmax(h, i.new_zeros(4), 1),
        lambda h, f, i: h.softmax(0),
    ),
    "logsumexp": (
        lambda h, f, i: stook.segment_reduce(h, i.new_zeros(4), 1, reduce="logsumexp"),
        lambda h, f, i: h.logsumexp(0, True),
    ),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@contextlib.contextmanager
def cuda_autocast():
    """`torch.autocast` would turn itself off without a GPU."""
    torch.set_autocast_enabled("cuda", True)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", False)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", LOWERED)
def test_products_follow_autocast_in_both_passes(name, dtype):
    ours, theirs = LOWERED[name]
    leaves = [torch.rand(4, 4, requires_grad=True) for _ in range(3)]

    def passes(function):
        with torch.autocast("cpu", dtype):
            result = function(*leaves)
            assert function(*[leaf.double() for leaf in leaves]).dtype == torch.float64
        return result, *torch.autograd.grad(result.square().sum(), leaves)

    torch._dynamo.reset()
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    for function in (ours, compiled):
        assert function(*leaves).dtype == torch.float32
        torch.testing.assert_close(passes(function), passes(theirs), rtol=0.03, atol=0)


def test_autocast_spares_out_and_other_devices_and_takes_ndarrays():
    a = torch.rand(4, 4)
    expected = a @ a
    with torch.autocast("cpu"):
        torch.testing.assert_close(stook.matmul(a, a, out=torch.empty(4, 4)), expected)
        assert stook.matmul(a, a.numpy()).dtype == torch.bfloat16
        assert stook.matmul(a, stook.pack(stook.matmul, a, a)).dtype == torch.bfloat16
        assert stook.matmul(a.numpy(), a.numpy()).dtype == "float32"
    with cuda_autocast():
        assert stook.matmul(a, a).dtype == torch.float32
        assert stook.exp(a.half()).dtype == torch.float16


@pytest.mark.parametrize("name", [name for name in EVERY_CALL if name not in PRODUCTS])
def test_the_cpu_s_autocast_changes_nothing_else(name):
    leaves = [(torch.rand(4, 3) + 0.5).requires_grad_() for _ in range(2)]

    def passes():
        result = EVERY_CALL[name](*leaves)
        return result, *torch.autograd.grad(result.sum(), leaves, materialize_grads=True)

    expected = passes()
    with torch.autocast("cpu"):
        torch.testing.assert_close(passes(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ON_CUDA)
def test_cuda_s_autocast_gives_pytorch_s_dtypes(to_gpu, name):  # noqa: F811
    ours, theirs = ON_CUDA[name]
    arrays = (torch.rand(4, 4) + 0.5).half(), torch.rand(4, 4), torch.randint(4, (4, 4))
    with FakeTensorMode(), cuda_autocast():
        dtype = theirs(*[torch.empty(4, 4, dtype=a.dtype, device="cuda") for a in arrays]).dtype
    given = [to_gpu(array).requires_grad_(array.is_floating_point()) for array in arrays]
    exact = [a.detach().double().requires_grad_() for a in arrays[:2]]
    with cuda_autocast():
        result = ours(*given)
    expected = theirs(*exact, arrays[2])
    error = 1e-5 if dtype == torch.float32 else 3e-3
    torch.testing.assert_close(result.cpu(), expected.to(dtype), rtol=error, atol=error)
    if result.ndim:  # under the shim, a 0-d gradient would be on the host
        found, wanted = (
            torch.autograd.grad(y.square().sum(), x, materialize_grads=True)
            for y, x in ((result, given[:2]), (expected, exact))
        )
        for one, other in zip(found, wanted, strict=True):
            torch.testing.assert_close(one.cpu().double(), other, rtol=0.01, atol=0.01)


def test_the_profiler_shows_each_call_once_under_its_name():
    x, ids = torch.rand(4, 3), torch.tensor([2, 0, 2, 1])
    compiled = torch.compile(lambda x: stook.take(x, ids, 0), backend="aot_eager")
    compiled(x)

    def events(call):
        with torch.profiler.profile(record_shapes=True) as profile:
            call()
        return [(e.name, e.input_shapes) for e in profile.events() if e.name.startswith("stook::")]

    take = ("stook::take", [[4, 3], [4]])
    assert events(lambda: stook.take(x, ids, 0)) == [take]
    assert events(lambda: stook.take(x, [1], 0)) == [("stook::take", [[4, 3]])]
    assert events(lambda: compiled(x)).count(take) == 1
    assert events(lambda: stook.take(x.numpy(), [1], 0)) == []
    assert events(lambda: sparse.from_dense(x))[0][0] == "stook::from_dense"
    assert events(lambda: FITTED["shapley.Surrogate"](x, x))[0][0] == "stook::Surrogate"
    x.requires_grad_()
    both = events(lambda: stook.segment_reduce(x, ids, 3).sum().backward())
    assert [name for name, _ in both] == ["stook::segment_reduce", "stook::gather"]


@pytest.mark.skipif(environment.usable_cpus() < 2, reason="needs two CPUs")
@pytest.mark.parametrize(("setting", "expected"), [("", "1 2 1 2 2"), ("2", "2 2 2 2 2")])
def test_calls_follow_pytorch_s_threads_unless_ours_are_set(setting, expected):
    code = """
        import torch, stook
        from stook.runtime.cpu.native import state
        from stook.runtime.cpu.pool_code import State
        x, ids = torch.ones(3, 1000), torch.zeros(900, dtype=int)
        def show(count):
            torch.set_num_threads(count)
            for _ in range(3):  # until the plan is kept
                state[State.SHARERS] = 1
                assert stook.take(x, ids, 0).numpy().all()
                assert state[State.SHARERS] == stook.get_num_threads()
            print(stook.get_num_threads(), end=" ")
        for count in (1, 2, 1, 2):
            show(count)
        stook.set_num_threads(2)
        show(1)
    """
    assert run_python(code, STOOK_NUM_THREADS=setting, OMP_NUM_THREADS=1) == expected
