"""Fused functions that index: their edge cases, errors, plans and memory."""

import math
import pickle
import re

import numpy as np
import pytest
import torch

import stook
from stook import segment_reduce, segment_softmax
from stook.runtime.cpu.targets import host_target
from stook.runtime.program import all_steps
from tests.arrays import assert_same_bytes, assert_same_values, guarded, small_numbers
from tests.devices import put, read


def gine(x, e, source, target):
    return segment_reduce(stook.maximum(stook.take(x, source, axis=0) + e, 0), target, x.shape[0])


def attend(q, k, v, source, target):
    scores = stook.sum(q[target] * k[source], axis=-1, keepdims=True) / math.sqrt(q.shape[-1])
    return segment_reduce(
        segment_softmax(scores, target, q.shape[0]) * v[source], target, q.shape[0]
    )


def edge_scores(x, source, target):
    return stook.sum(x[source] * x[target], axis=1)


def edge_conv(a, b, source, target):
    return segment_reduce(stook.relu(a[source] + b[target]), target, a.shape[0], reduce="max")


GINE, ATTEND = stook.fuse(gine), stook.fuse(attend)


def graph(rng, nodes=9, edges=40, width=6):
    x, e = (small_numbers(rng, (rows, width), "f4") for rows in (nodes, edges))
    return x, e, *rng.integers(0, nodes, (2, edges))


def with_gradients(function, *arrays):
    tensors = [torch.tensor(a, requires_grad=a.dtype.kind == "f") for a in arrays]
    result = function(*tensors)
    weights = torch.arange(result.numel()).reshape(result.shape) % 5 - 2.0
    floats = [tensor for tensor in tensors if tensor.requires_grad]
    return result, *torch.autograd.grad(result, floats, weights.to(result.dtype))


def test_new_sizes_are_neither_traced_nor_compiled_again(rng):
    runs = []

    def counted(x, e, source, target, n):
        return segment_reduce(x[source] * e, target, n) / x.shape[0]

    fused = stook.fuse(counted)
    for nodes in rng.integers(200, 250, 30):
        given = (*graph(rng, nodes, 4 * nodes), int(nodes) + 3)
        np.testing.assert_allclose(fused(*given), counted(*given), rtol=1e-6)
        runs.append(stook.stats().compilations)
    assert (len(fused._traces), fused._may_change, runs[2]) == (1, False, runs[-1])


@pytest.mark.parametrize(
    "function",
    [
        lambda x, ids, n: segment_reduce(x, ids, x.shape[0] + 1) * math.sqrt(x.shape[0]),
        lambda x, ids, n: segment_reduce(x, ids, 2 * n + 1),
        lambda x, ids, n: segment_reduce(x * 2, ids),
        lambda x, ids, n: x[ids] * (2 if x.shape[0] > 10 else 3),
        lambda x, ids, n: stook.sum(x.reshape(x.shape[0], n - n + 2, -1), axis=2),
        lambda x, ids, n: x[ids[ids]] + x[(ids + 1) // 2, None][..., None, :].reshape(-1, 4),
        lambda x, ids, n: (
            (h := segment_reduce(x, ids * 0, n) + x[:, None].reshape(-1, 4)) / h.shape[0]
        ),
        lambda x, ids, n: x / segment_reduce(ids * 0 + 1.0, ids * 0, 1),
        lambda x, ids, n: x - segment_reduce(x, ids * 0, 1, reduce="mean"),
    ],
)
def test_sizes_and_indices_that_are_computed(rng, function):
    fused = stook.fuse(function)
    for rows in (7, 12, 1, 8):
        given = small_numbers(rng, (rows, 4), "f8"), rng.integers(0, rows, rows), rows
        np.testing.assert_allclose(fused(*given), function(*given), atol=1e-12)


@pytest.mark.parametrize("dtype", ["?", "i1", "u4", "f2", "bfloat16"])
def test_other_dtypes(rng, dtype):
    def function(x, ids):
        return tuple(segment_reduce(x[ids], ids, 9, reduce=op) for op in ("sum", "max", "mean"))

    dtype = stook.core.operation.dtype_named(dtype)
    x, ids = small_numbers(rng, (8, 5), dtype), np.repeat(np.arange(8, dtype="u1"), 4)
    for found, expected in zip(stook.fuse(function)(x, ids), function(x, ids), strict=True):
        assert_same_values(found, expected)


@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_ties_share_a_gradient(rng, dtype):
    def function(x, e, source, target):
        return stook.max(segment_reduce(x[source] * e, target, x.shape[0], reduce="min"), axis=1)

    x, e, *indices = graph(rng)
    given = (np.sign(x).astype(dtype), np.sign(e).astype(dtype), *indices)
    found, expected = (with_gradients(f, *given) for f in (stook.fuse(function), function))
    torch.testing.assert_close(found, expected, rtol=0.005, atol=0.005)
    assert (expected[2] % 1 != 0).any()


def test_infinite_scores():
    scores = np.array([0, -np.inf, 1e4, -np.inf, -np.inf, np.inf, 1, 9999])
    ids = np.array([0, 0, 3, 1, 1, 2, 2, 3])
    for function in (
        lambda s, ids: segment_softmax(s, ids, 5),
        lambda s, ids: stook.softmax(s[ids * 0 + ids][:, None] + s[:, None] * 0),
    ):
        found, expected = (with_gradients(f, scores, ids) for f in (stook.fuse(function), function))
        torch.testing.assert_close(found, expected, equal_nan=True)


def test_long_sums_and_the_same_bits_on_any_threads(rng, threads):
    def function(x, w, ids):
        return segment_reduce(x[ids] * w[:, None], ids, 2), stook.sum(w.reshape(-1, 1), axis=1)

    x, w = np.ones((2, 16), "f4"), np.full(1_000_000, 0.1, "f4")
    ids, fused, found = (rng.random(len(w)) < 0.01).astype("i4"), stook.fuse(function), []
    for count in (1, 3):
        threads(count)
        found.append(fused(x, w, ids)[0])
    assert_same_bytes(*found)
    np.testing.assert_allclose(found[0][:, 0], np.bincount(ids) / 10, rtol=1e-4)
    np.testing.assert_allclose(
        stook.fuse(lambda w: stook.sum(w, 1))(np.tile(w, (2, 4))), 4e5, rtol=1e-4
    )


def test_segments_are_grouped_once(rng):
    x, e, source, target = map(torch.tensor, graph(rng))
    grouped, shorter = (
        [stook.Segments(ids, 9) for ids in (source, target)],
        stook.Segments(source % 5),
    )

    def step(function, *indices):
        result = function(x.requires_grad_(), e, *indices)
        return result, *torch.autograd.grad(result, x, result)

    for function in (GINE, gine):
        torch.testing.assert_close(step(function, *grouped), step(gine, source, target))
        torch.testing.assert_close(step(function, shorter, target), step(gine, source % 5, target))
    assert "count_keys" in str(stook.plan(step, GINE, source, target))
    assert not re.search("count_keys|copy_ids", str(stook.plan(step, GINE, *grouped)))
    assert_same_values(stook.take(x.detach().numpy(), grouped[0], 0), x.detach().numpy()[source])


def test_the_plan_names_each_loop_and_what_it_stores(rng):
    text = str(stook.plan(GINE, *graph(rng)))
    assert re.findall(r": ([^:]*stores.*)", text) == [
        "the sum of 40 rows by segment; stores result 0 (9, 6)"
    ]


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (gine, [(1, 256), (0, 256)]),
        (attend, [(1, 4, 64)] * 3),
        (attend, [(1, 16, 8)] * 3),
        (edge_scores, [(1, 256)]),
        (edge_conv, [(1, 256)] * 2),
    ],
)
def test_working_memory(function, shapes):
    nodes, edges = 20_000, 20_000 * (16 if shapes[0][1] == 16 else 6)
    rows = [torch.empty(nodes if is_node else edges, *tail) for is_node, *tail in shapes]
    floats, fused = [each.requires_grad_() for each in rows], stook.fuse(function)
    ids = torch.zeros(edges, dtype=torch.long)
    calls = stook.plan(lambda: fused(*floats, ids, ids.clone()).sum().backward())._calls
    residuals = calls[0].results[1:]
    scratch = [call.program(call.call.kind.target())[1] for call in calls]
    assert sum(view.nbytes for view in residuals) + max(scratch) <= 64 * edges


@pytest.mark.parametrize("width", [16, 37])
@pytest.mark.parametrize(
    "path", [["target"], ["source"], ["source", "target"], ["target", "target"], []]
)
def test_a_temporary_waits_in_a_result_only_where_that_is_safe(
    rng, device, small_tasks, path, width
):
    def function(e, source, target):
        totals = segment_reduce(e, target, e.shape[0])
        for name in path:
            totals = totals[source if name == "source" else target]
        return segment_reduce(totals * e, target, e.shape[0])

    _, e, source, target = graph(rng, 300, 300, width)
    target[rng.random(300) < 0.5] = 7  # so that a segment is cut
    found = stook.fuse(function)(*(put(rng, each, device) for each in (e, source, target)))
    assert_same_values(read(found, device), function(e, source, target))


def test_the_ties_of_a_hub_share_its_gradient(rng, small_tasks):
    a, _, source, target = graph(rng, 20, 600, 32)
    target[rng.random(600) < 0.5] = 7
    given = a, a[::-1].copy(), source, target
    found, expected = (with_gradients(f, *given) for f in (stook.fuse(edge_conv), edge_conv))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("wrong", [9, -10, 2**40])
def test_a_bad_index_is_named_and_nothing_is_written(rng, device, wrong):
    def nested(x, e, source, target):
        return x * 2, x[source + 0]

    for function, slot, message in (
        (GINE, 2, rf"fuse: index {wrong} is out of range for axis 0 of size 9 \(argument 2\[7\]\)"),
        (GINE, 3, rf"index {wrong} .*argument 3\[7\]"),
        (stook.fuse(nested), 2, "computed"),
    ):
        given = graph(rng)
        given[slot][7] = wrong
        given = [stook.asarray(guarded(each), device=device) for each in given]
        outs = [stook.full(shape, 7, "f4", device=device) for shape in ((9, 6), (40, 6))]
        with pytest.raises(IndexError, match=message):  # noqa: PT012
            function(*given, out=outs[0] if function is GINE else outs)
            stook.synchronize()
        assert (read(outs[0], device) == 7).all()


def test_out_may_be_strided_or_an_argument(rng):
    x, e, source, target = graph(rng, width=19)
    expected, out = gine(x, e, source, target), np.zeros((19, 18), "f4").T[::2]
    assert_same_values(GINE(x, e, source, target, out=out), expected)
    assert_same_values(GINE(x, e, source, target, out=x), expected)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x, i: x[:, 1:], TypeError, "only x.indices."),
        (lambda x, i: x[None], TypeError, "after the first"),
        (lambda x, i: x.reshape(2, -1), TypeError, "to 2 rows"),
        (lambda x, i: x[0], TypeError, "only x.indices."),
        (lambda x, i: x @ x, TypeError, "matmul cannot be fused"),
        (lambda x, i: x.T, TypeError, r"\.T cannot be fused"),
        (lambda x, i: stook.roll(x, i), TypeError, "roll cannot be fused"),
        (lambda x, i: stook.sum(x), TypeError, "sum over the first axis"),
        (lambda x, i: stook.max(x, -2), TypeError, "max over the first axis"),
        (lambda x, i: stook.sum(x, 2), ValueError, "axis 2 is out of range"),
        (lambda x, i: stook.take(x, i, 1), TypeError, "take cannot be fused with axis=1"),
        (lambda x, i: stook.take(x, i), TypeError, "axis=None"),
        (lambda x, i: stook.take(x, i, 0, mode="clip"), TypeError, "mode='clip'"),
        (lambda x, i: x[i[:, None]], TypeError, "must have one axis"),
        (lambda x, i: x[i > 0], TypeError, "must be integers, not bool"),
        (lambda x, i: x.reshape(-1), TypeError, r"reshape from \(3, 4\) to rows of \(\)"),
        (lambda x, i: segment_reduce(x[i], i, 3, reduce="prod"), TypeError, "reduce='prod'"),
        (
            lambda x, i: segment_reduce(x, i, 3),
            ValueError,
            r"\(3, 4\) must have one row for each of the 4",
        ),
        (lambda x, i: segment_reduce(x[i], i, -1), ValueError, "num_segments is -1"),
        (lambda x, i: segment_reduce(x[i], i + 0), TypeError, "need num_segments"),
        (lambda x, i: x[i] + x, ValueError, r"shapes \(4, 4\), \(3, 4\) do not broadcast"),
        (lambda x, i: x * i[i], TypeError, "None. missing"),
        (lambda x, i: x[i] * 1j, TypeError, "complex128 cannot be fused"),
    ],
)
def test_what_cannot_be_fused_is_named(function, error, message):
    fused = stook.fuse(function)
    for _ in range(2):
        with pytest.raises(error, match=message):
            fused(np.ones((3, 4)), np.array([0, 1, 2, 2]))


def test_empty_rows_and_tails():
    for nodes, edges, width in ((0, 0, 3), (4, 0, 3), (4, 5, 0)):
        x, ids = np.ones((nodes, 2, width)), np.zeros(edges, int)
        found, expected = (
            with_gradients(f, x, ids, ids) for f in (stook.fuse(edge_scores), edge_scores)
        )
        torch.testing.assert_close(found, expected)


def test_under_torch_compile_with_dynamic_sizes(rng):
    compiled = torch.compile(
        lambda *a: ATTEND(*a) * 2, backend="aot_eager", fullgraph=True, dynamic=True
    )
    for nodes in (5, 7):
        floats = [rng.standard_normal((nodes, 2, 3)) for _ in range(3)]
        given = (*floats, *rng.integers(0, nodes, (2, 4 * nodes)))
        expected = with_gradients(lambda *a: attend(*a) * 2, *given)
        torch.testing.assert_close(with_gradients(compiled, *given), expected)


def test_a_trace_with_one_segment_does_not_serve_more():
    def function(x, ids, n, bias):
        pooled = segment_reduce(x, ids, n) + bias
        return pooled / pooled.shape[0]

    fused, x, bias = stook.fuse(function), np.ones((5, 4)), np.ones((1, 4))
    for n in (1, 3):
        assert_same_values(
            fused(x, np.arange(5) % n, n, bias), function(x, np.arange(5) % n, n, bias)
        )


@pytest.mark.parametrize("indices", [range(3), [], (2, 0), torch.tensor([1, 1])])
def test_any_kind_of_indices(indices):
    x = np.arange(24.0).reshape(4, 2, 3)
    found = stook.fuse(lambda x, i: x[i][..., None] * x[i].shape[-1])(x, indices)
    assert_same_bytes(found, x[np.array([*indices], int)][..., None] * 3)


def test_forward_over_reverse(rng):
    def loss(layer, q):
        return layer(q, q.sin(), q.cos(), source, target).square().sum()

    q, (source, target) = (
        torch.tensor(rng.standard_normal((2, 1, 2))),
        torch.tensor([[0, 1, 1], [1, 1, 0]]),
    )
    found, expected = (torch.func.hessian(loss, 1)(layer, q) for layer in (ATTEND, attend))
    torch.testing.assert_close(found, expected)


def test_a_long_sum_that_is_computed_again_has_the_same_bits(rng):
    """Or the gradient of its maximum would find no tie."""

    def function(x, w, source, target, zeros):
        sums = [segment_reduce(each, target, 4) for each in (x[source], stook.tanh(x[source]))]
        return w * segment_reduce(sums[0], zeros, 1, reduce="max") + segment_reduce(
            sums[1], zeros, 1
        )

    def mixed(layer):
        inner = torch.func.grad(lambda w, x: layer(x, w, *ends, torch.zeros(4, dtype=int)).sum())
        return torch.func.grad(lambda x: inner(torch.ones(1, 16), x).sum())(x)

    x, ends = (
        torch.tensor(rng.standard_normal((4, 16), "f4")),
        torch.tensor(rng.integers(0, 4, (2, 3000))),
    )
    torch.testing.assert_close(mixed(stook.fuse(function)), mixed(function))


def sinkhorn(x, i):
    for _ in range(6):
        x = x / stook.sum(x, 1, True)
        x = x / stook.sum(x, 2, True)
    return x


def hops(x, i):
    for _ in range(12):
        x = x[i] + x[i[i]]
    return x


@pytest.mark.parametrize("function", [sinkhorn, hops, lambda x, i: stook.mean(x, 1)[i] * 2])
def test_nothing_dear_is_computed_again_and_again(rng, function):
    x, i = rng.random((5, 6, 20)) + 1, rng.integers(0, 5, 5)
    fused, target = stook.fuse(function), host_target()
    np.testing.assert_allclose(fused(x, i), function(x, i))
    steps = [*all_steps(stook.plan(fused, x, i)._program)]
    assert sum(len([*step.kernel.trace(target).instructions()]) for step in steps) < 20_000
    assert function is sinkhorn or sum(step.kernel.name == "map_rows" for step in steps) > 1


def test_arrays_that_the_gradient_does_not_read_may_change(rng):
    def function(x, w, source, target):
        return [
            segment_reduce(x[source] * w, target, 9, reduce="sum"),
            segment_reduce(w, target, 9, reduce="max"),
        ]

    found = []
    for layer in (stook.fuse(function), function):
        leaf, w, *ends = map(torch.tensor, graph(np.random.default_rng(0)))
        x = leaf.requires_grad_() * 2
        x += layer(x, w, *ends)[0].relu_()
        found += torch.autograd.grad(x.sum(), leaf)
    torch.testing.assert_close(*found)


def test_more_gradients_than_one_call_can_give():
    def function(i, *arrays):
        return sum(each[i] * each[i] for each in arrays)

    arrays = [torch.full((2,), float(n), requires_grad=True) for n in range(40)]
    found = torch.autograd.grad(stook.fuse(function)(torch.tensor([1]), *arrays), arrays)
    assert torch.stack(found).tolist() == [[0, 2 * n] for n in range(40)]


def test_a_number_of_segments_that_changes_under_torch_compile():
    layer = stook.fuse(lambda x, i, n: segment_reduce(x[i], i, n) / x[i].shape[0])
    compiled = torch.compile(lambda *given: layer(*given) * 2, backend="aot_eager", fullgraph=True)
    for n in (6, 8, 9):
        assert compiled(torch.ones(3), torch.tensor([0, 0]), n).tolist() == [2] + [0] * (n - 1)


@stook.fuse
def decorated(x, i):
    return x[i]


def test_a_decorated_function_is_pickled_by_name():
    assert pickle.loads(pickle.dumps(decorated)) is decorated
