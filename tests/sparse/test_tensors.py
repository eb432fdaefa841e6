"""Sparse arrays of tensors: interchange, gradients, `torch.func` and `torch.compile`."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import stook
from tests.sparse.cases import FORMATS, assert_holds, random_case, random_packed, sparse

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")
EXAMPLE = torch.tensor([[[0, 1], [2, 9]], [[3, 0], [0, 4]]])


def normal(rng, *shape, dtype=torch.float64):
    real, imaginary = torch.from_numpy(rng.normal(size=(2, *shape)))
    return (real + 1j * imaginary if dtype.is_complex else real).to(dtype).clone().requires_grad_()


def pattern(format):
    stored = np.zeros((2, 6, 6))
    stored[0, [0, 0, 1, 4], [1, 5, 1, 2]] = stored[1, 5, 4] = 1
    return sparse.from_dense(stored, format, blocksize=FORMATS[format])


def assert_valid(tensor):
    names = ("crow", "col") if "r" in str(tensor.layout)[-1] else ("ccol", "row")
    arrays = [getattr(tensor, f"{name}_indices")() for name in names]
    torch.sparse_compressed_tensor(
        *arrays, tensor.values(), tensor.shape, layout=tensor.layout, check_invariants=True
    )


def test_the_batch_that_pytorch_refuses():
    a = sparse.from_dense(EXAMPLE)
    results = [a.counts, a.offsets, a.values, a.coords(), a.packed_rows(0), *a.to_padded()]
    assert {type(each) for each in results} == {torch.Tensor}
    assert (a @ torch.ones(2, 2, 1)).tolist() == [[[1], [11]], [[3], [4]]]
    assert (a @ torch.ones(2)).dtype == (a * 0.5).dtype == torch.float32
    assert_valid(a.to_torch())
    assert torch.equal(a.to_torch().to_dense(), EXAMPLE)
    a.indices[:] = 7
    assert torch.equal(pickle.loads(pickle.dumps(a)).to_dense(), EXAMPLE)


@pytest.mark.parametrize("format", FORMATS)
def test_to_pytorch_and_back(rng, format):
    for shape, dense in [((6, 12), ()), ((3, 6, 12), ()), ((2, 3, 6, 6), (2,)), ((2, 0, 6), ())]:
        a, expected, _ = random_case(rng, format, shape, dense=dense)
        tensor = a.to_torch()
        assert_valid(tensor)
        assert_holds(sparse.from_torch(tensor), expected)
        if not dense and expected.size:
            assert np.array_equal(tensor.to_dense(), expected)
        tail = [torch.from_numpy(each) for each in a.to_padded()]
        options = {"layout": tensor.layout, "check_invariants": False}
        found = sparse.from_torch(torch.sparse_compressed_tensor(*tail, a.shape, **options))
        assert found.counts.tolist() == a.counts.tolist()


def test_tensors_out_of_order_are_left_as_they_are():
    values = torch.tensor([1.0, 2, 4], requires_grad=True)
    coo = torch.sparse_coo_tensor([[1, 0, 1], [0, 1, 0]], values, check_invariants=True)
    csr = torch.sparse_csr_tensor(
        [0, 3], [1, 0, 1], values.detach(), (1, 2), check_invariants=False
    )
    a = sparse.from_torch(coo)
    assert (a.values.tolist(), sparse.from_torch(csr).values.tolist()) == ([2, 5], [2, 5])
    assert (coo.is_coalesced(), csr.col_indices().tolist()) == (False, [1, 0, 1])
    (a @ torch.tensor([10.0, 20])).sum().backward()
    assert values.grad.tolist() == [10, 20, 10]


# Each is a function of a (2, 6, 6), x (2, 6, 2) and y (2, 6).
FUNCTIONS = {
    "a @ x": lambda a, x, y: a @ x,
    "a @ shared": lambda a, x, y: a @ x[0],
    "y @ a": lambda a, x, y: y @ a,
    "mean": lambda a, x, y: sparse.matmul(a, x, reduce="mean"),
    "max": lambda a, x, y: sparse.matmul(a, x, reduce="max"),
    "sampled": lambda a, x, y: sparse.sampled_matmul(a, x, y).values,
    "softmax": lambda a, x, y: sparse.softmax(a).to_dense(),
    "sums": lambda a, x, y: a.sum(1) * a.sum(2),
    "scaled": lambda a, x, y: (2 * a * y[0] - a).sum(1),
}
NEW_PATTERNS = {
    "a @ a": lambda a, x, y: (a @ a.mT).values,
    "a + a": lambda a, x, y: (a + a[0]).add_diagonal(y).values,
    "a * a": lambda a, x, y: (a * a[::-1].asformat("csc") + a * a[0]).values,
    "packed": lambda a, x, y: sparse.stack([a[1], a[0]], packed=True)[[1, 0]] @ x.flatten(0, 1),
    "broadcast": lambda a, x, y: a[:, None] @ x,
    "padded": lambda a, x, y: sparse.from_padded(*a.to_padded("zeros"), a.shape, a.format).values,
    "from_dense": lambda a, x, y: sparse.from_dense(x, "csc", mask=np.eye(6, 2) > 0).values,
    "from_coo": lambda a, x, y: sparse.from_coo([[0, 1, 0], [1, 1, 1]], y[0, :3], (2, 2)).values,
}


def problem(rng, name, format, dtype=torch.float64):
    a, function = pattern(format), (FUNCTIONS | NEW_PATTERNS)[name]
    inputs = [normal(rng, *shape, dtype=dtype) for shape in (a.values.shape, (2, 6, 2), (2, 6))]
    return (lambda values, x, y: function(a.with_values(values), x, y)), inputs


@pytest.mark.parametrize("format", ["csr", "bsc"])
@pytest.mark.parametrize("name", FUNCTIONS | NEW_PATTERNS)
def test_gradients(rng, name, format):
    function, inputs = problem(rng, name, format)
    assert gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("name", ["a @ x", "sampled", "a @ a"])
def test_complex_gradients(rng, name):
    assert gradcheck(*problem(rng, name, "csr", torch.complex128), fast_mode=True)


@pytest.mark.parametrize("name", [*FUNCTIONS, "a @ a", "a + a", "packed"])
def test_vmap_and_jacobians(rng, name):
    function, inputs = problem(rng, name, "csc")
    batches = [normal(rng, 3, *each.shape).detach() for each in inputs]
    for axes in [(0, 0, 0), (0, None, 0), (None, 0, None)]:
        given = [i if axis is None else b for i, b, axis in zip(inputs, batches, axes, strict=True)]
        members = [
            [g if axis is None else g[n] for g, axis in zip(given, axes, strict=True)]
            for n in range(3)
        ]
        expected = torch.stack([function(*member) for member in members])
        torch.testing.assert_close(torch.func.vmap(function, axes)(*given), expected)
    expected = torch.autograd.functional.jacobian(function, tuple(inputs))
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        torch.testing.assert_close(jacobian(function, (0, 1, 2))(*inputs), expected)


def test_a_pattern_from_data_can_be_differentiated_but_not_mapped():
    x = EXAMPLE.double()
    found = torch.func.grad(lambda x: sparse.from_dense(x).values.square().sum())(x)
    assert torch.equal(found, 2 * x)
    with pytest.raises(ValueError, match="from_dense: vmap cannot map"):
        torch.func.vmap(lambda x: sparse.from_dense(x).values)(x)


def test_products_compile_into_one_graph(rng):
    a = pattern("bsc")
    inputs = [normal(rng, *shape) for shape in (a.values.shape, (2, 6, 2), (2, 6))]

    def everything(values, x, y):
        b = 2 * a.with_values(values)
        results = [FUNCTIONS[name](b, x, y) for name in ("mean", "max", "sampled", "softmax")]
        return sum(
            each.square().sum() for each in (*results, sparse.matmul(b, x[0]), (b + b).sum(1))
        )

    compiled = torch.compile(everything, fullgraph=True, backend="aot_eager")
    found, expected = (torch.autograd.grad(f(*inputs), inputs) for f in (compiled, everything))
    torch.testing.assert_close(found, expected)


def test_a_compiled_layer_takes_other_graphs_and_may_choose_them(rng):
    layer = torch.compile(
        lambda a, x: sparse.matmul(a, x).relu(), fullgraph=True, backend="aot_eager"
    )
    for size in (6, 12, 18):
        a, dense, _ = random_packed(rng, "csr", [(size, 6)] * (size // 3), "f8")
        x = normal(rng, dense.shape[1], 2)
        results = layer(a, x), (torch.from_numpy(dense) @ x).relu()
        torch.testing.assert_close(*[(r, *torch.autograd.grad(r.sum(), x)) for r in results])
    chosen = torch.compile(lambda x: sparse.from_dense(x)[1:] @ x[0], backend="aot_eager")
    assert torch.equal(chosen(EXAMPLE), EXAMPLE[1:] @ EXAMPLE[0])


def test_the_backward_pass_reuses_the_transposed_pattern(rng):
    a, dense, _ = random_case(rng, "csr", (18, 36), "f8")
    x, launches = normal(rng, 36, 2), []
    with torch.inference_mode():
        a @ x.detach()
    for _ in range(2):
        before = stook.stats().launches
        (gradient,) = torch.autograd.grad((a @ x).sum(), x)
        launches.append(stook.stats().launches - before)
    assert launches == [3, 2]
    assert gradient[:, 0].tolist() == dense.sum(0).tolist()


def test_gradients_of_a_huge_matrix_stay_on_its_pattern():
    size, values = 10**6, torch.tensor([2.0, 3.0], requires_grad=True)
    a = sparse.from_coo([[0, size - 1], [size - 1, 5]], values, (size, size))
    ((a @ a) @ torch.ones(size, dtype=torch.float64)).sum().backward()
    assert values.grad.tolist() == [3, 2]


def test_a_checkpoint_opens_with_weights_only():
    eye = torch.eye(2, dtype=torch.bfloat16)
    arrays, file = [sparse.from_dense(x) for x in (eye, np.eye(3), np.zeros((2, 2)))], io.BytesIO()
    torch.save(arrays, file)
    file.seek(0)
    with torch.serialization.safe_globals([sparse.SparseArray]):
        loaded = torch.load(file, weights_only=True)
    for a, b in zip(arrays, loaded, strict=True):
        assert (type(a.values), a.dtype) == (type(b.values), b.dtype)
        assert a.to_dense().tolist() == b.to_dense().tolist()
        b.values *= 2


def test_values_that_are_a_parameter():
    parameter = torch.nn.Parameter(torch.ones(9), requires_grad=False)
    a = sparse.from_dense(torch.eye(9)).with_values(parameter)
    a.values *= 2
    twin, b = copy.deepcopy((parameter, a))
    assert (b.values is twin, twin.tolist()) == (True, [2] * 9)
    parameter.data = torch.ones(1)
    with pytest.raises(ValueError, match=r"values have changed shape, from \(9,\) to \(1,\)"):
        a.asformat("csc")


@pytest.mark.parametrize("format", ["csr", "bsc"])
def test_gradients_of_parts_and_reductions(rng, format):
    a, generator = pattern(format), stook.random.Generator

    def results(values):
        b = a.with_values(values)
        sampled = sparse.sample_neighbors(b[0], [0, 0, 4], 1, generator=generator(0))
        matrices = [
            b[:, [4, 0, 0]],
            b[..., [5, 1, 1]],
            b[1, 2:, 3:],
            abs(b) ** 1.5,
            b.without_zeros(),
        ]
        matrices += [sparse.concatenate([b, b], 2), sparse.compact(sampled, [5])[0]]
        dense = [b[0, 0], b[0, [0, 3], [5, 3]], b.diagonal(1), b.mean(1), b.max(2), b.min()]
        return torch.cat([each.reshape(-1) for each in dense + [m.values for m in matrices]])

    values = normal(rng, *a.values.shape)
    assert gradcheck(results, values, fast_mode=True)
    many = normal(rng, 2, *a.values.shape).detach()
    columns = torch.func.vmap(lambda v: a.with_values(v)[0, 1:, [5, 1]].to_dense())(many)
    assert torch.equal(columns[1], a.with_values(many[1]).to_dense()[0, 1:][:, [5, 1]])


def test_graphs_of_tensors():
    edges, weights = torch.tensor([[0, 1], [1, 2]]), torch.ones(2, requires_grad=True)
    a = sparse.from_edges(edges)
    results = [a.values, a[torch.tensor(1)], *a.nonzero(), sparse.compact(a, edges[0])[1]]
    assert {type(each) for each in results} == {torch.Tensor}

    def total(weights):
        return (sparse.from_edges(edges, weights)[torch.tensor([1, 2])] @ torch.arange(3.0)).sum()

    torch.compile(total, backend="aot_eager")(weights).backward()
    assert weights.grad.tolist() == [0, 1]
