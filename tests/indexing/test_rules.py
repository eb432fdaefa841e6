"""Gradients, batching and compilation of every indexing function on tensors."""

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.fx.experimental.proxy_tensor import make_fx

import stook
from tests.processes import run_python

WINDOWS = stook.IndexDims((1, 2), (), (0,))
REPEATS, OUTSIDE = torch.tensor([2, 0, 2, 2, 1]), torch.tensor([2, 9, 0, 2, -7])
GROUPED = stook.Segments(REPEATS, 4)
MASK = torch.tensor([[1, 1, 0], [0, 0, 0], [1, 0, 1], [1, 1, 1]], dtype=torch.bool)


def along(reduce, include_self):
    def function(x, u, i):
        indices = torch.stack([i, i.flip(0), i], 1)
        options = {"reduce": reduce, "include_self": include_self, "mode": "drop"}
        return stook.scatter_along_axis(x, indices, u, 0, **options)

    return function, OUTSIDE


def by_segment(reduce):
    return lambda x, u, i: stook.segment_reduce(u, i, 4, reduce=reduce, mode="drop"), OUTSIDE


def in_place(x, u, i):
    x = x * 1
    stook.at(x)[i].max(u, out=x)
    return x


# Each is a function of x (4, 3), updates (5, 3) and indices (5,), and the indices to use.
CASES = {
    "take": (lambda x, u, i: stook.take(x, i, axis=1), REPEATS),
    "take flat": (lambda x, u, i: stook.take(x.T, i, mode="wrap"), OUTSIDE),
    "take fill": (lambda x, u, i: stook.take(x, i, 0, mode="fill", fill_value=2.5), OUTSIDE),
    "take_along_axis": (lambda x, u, i: stook.take_along_axis(x, i[None], 1, mode="clip"), OUTSIDE),
    "gather": (lambda x, u, i: stook.gather(x, i[:, None], WINDOWS, (2, 2), mode="fill"), OUTSIDE),
    "get": (lambda x, u, i: stook.at(x)[::-1, None, i].get(), REPEATS),
    "get list": (
        lambda x, u, i: stook.at(x)[[[0], [3]], i].get() + stook.at(u)[-1, 1].get(),
        REPEATS,
    ),
    "roll": (lambda x, u, i: stook.roll(u, i) + stook.roll(u, 2, 0), OUTSIDE),
    "unpad": (lambda x, u, i: stook.unpad(x, i[:4, None] > torch.arange(3), size=9)[0], REPEATS),
    "pad": (lambda x, u, i: stook.pad(u, i, (2, 2), fill_value=1), REPEATS),
    "set": (lambda x, u, i: stook.at(x)[i].set(u), REPEATS),
    "set part": (lambda x, u, i: stook.at(x)[i, 1:].set(u[:, :1], mode="drop"), OUTSIDE),
    "add": (lambda x, u, i: stook.at(x)[i].add(u[0]), REPEATS),
    "multiply scalar": (lambda x, u, i: stook.at(x)[i, ::2].multiply(1.5), REPEATS),
    "in place": (in_place, REPEATS),
    "scatter": (
        lambda x, u, i: stook.scatter(x, i[:, None], u[:, :2, None], WINDOWS, reduce="mean"),
        REPEATS,
    ),
    **{
        f"{reduce} {'with' if include_self else 'without'} self": along(reduce, include_self)
        for reduce in ("sum", "prod", "mean", "min")
        for include_self in (True, False)
    },
    **{f"segment {r}": by_segment(r) for r in ("sum", "prod", "mean", "max")},
    "segment arg": (
        lambda x, u, i: sum(stook.segment_reduce(u, i, 4, reduce="max", return_arg=True)),
        REPEATS,
    ),
    "logsumexp": (lambda x, u, i: stook.segment_reduce(u, i, 3, reduce="logsumexp"), REPEATS),
    "Segments": (lambda x, u, i: stook.segment_reduce(u, GROUPED, reduce="mean"), REPEATS),
    "softmax": (lambda x, u, i: stook.segment_softmax(u, i, 4), REPEATS),
    "softmax Segments": (lambda x, u, i: stook.segment_softmax(u, GROUPED), REPEATS),
}
# Their result's shape depends on the data.
DYNAMIC = {
    "mask": (lambda x, u, i: stook.at(x)[MASK].get(), REPEATS),
    "mask update": (lambda x, u, i: stook.at(x)[:, i[:3] > 0].add(u[:4, :1]), REPEATS),
    "mask set": (lambda x, u, i: stook.at(x)[MASK].set(u.flatten()[:7]), REPEATS),
    "unpad and pad": (lambda x, u, i: stook.pad(*stook.unpad(x * x, MASK)[:2], (4, 3)), REPEATS),
    "unpad all": (lambda x, u, i: stook.unpad(x, MASK)[0], REPEATS),
    "no num_segments": (lambda x, u, i: stook.segment_reduce(u, i), REPEATS),
    "from_offsets": (
        lambda x, u, i: stook.segment_reduce(
            u, stook.Segments.from_offsets(i[1:4].cumsum(0) * 5 // 4)
        ),
        REPEATS,
    ),
    "computed count": (lambda x, u, i: stook.segment_reduce(u, i, i.max() + 2), REPEATS),
    "new Segments": (lambda x, u, i: stook.segment_reduce(u, stook.Segments(i, 4)), REPEATS),
}
ALL = CASES | DYNAMIC


def data(*batch, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    shapes = ((*batch, 4, 3), (*batch, 5, 3))
    return [torch.randn(s, dtype=dtype, generator=generator, requires_grad=True) for s in shapes]


def gradients(result, inputs):
    weights = torch.arange(result.numel()).reshape(result.shape)
    return torch.autograd.grad((result * weights).sum(), inputs, materialize_grads=True)


@pytest.mark.parametrize("name", ALL)
def test_derivatives_match_finite_differences(name):
    function, indices = ALL[name]
    checks = {"check_batched_grad": True}
    assert gradcheck(lambda x, u: function(x, u, indices), data(), check_forward_ad=True, **checks)
    assert gradgradcheck(lambda x, u: function(x, u, indices), data(), check_fwd_over_rev=True)


@pytest.mark.parametrize("name", ["take", "set", "add", "prod with self", "mean without self"])
def test_complex_derivatives(name):
    function, indices = ALL[name]
    inputs = data(dtype=torch.complex128)
    assert gradcheck(lambda x, u: function(x.conj(), u, indices), inputs, check_forward_ad=True)


@pytest.mark.parametrize("name", ALL)
def test_torch_func_agrees_with_autograd(name):
    function, indices = ALL[name]
    x, u = (tensor.detach() for tensor in data())
    expected = torch.autograd.functional.jacobian(lambda x, u: function(x, u, indices), (x, u))
    for transform in (torch.func.jacrev, torch.func.jacfwd):
        torch.testing.assert_close(transform(function, (0, 1))(x, u, indices), expected)


@pytest.mark.parametrize(
    "name", ["take", "set", "prod with self", "segment mean", "logsumexp", "softmax"]
)
def test_forward_mode_nests(name):
    function, indices = ALL[name]
    x, u = (tensor.detach() for tensor in data())

    def loss(u):
        return function(x * u[:4], u.sin(), indices).square().sum()

    forward, reverse = torch.func.jacfwd, torch.func.jacrev
    torch.testing.assert_close(forward(forward(loss))(u), reverse(reverse(loss))(u))


@pytest.mark.parametrize("name", CASES)
def test_vmap_is_a_loop_in_no_more_launches_than_one_call(name):
    function, indices = CASES[name]
    stacked = [*data(6), torch.stack([indices.roll(shift) for shift in range(6)])]
    for axes in ((0, 0, 0), (0, 0, None), (None, None, 0), (0, None, None), (None, 0, None)):
        if name == "in place" and axes[0] is None:
            continue  # PyTorch cannot write a batch into one tensor
        inputs = [
            whole if axis == 0 else whole[0] for whole, axis in zip(stacked, axes, strict=True)
        ]
        before = stook.stats().launches
        members = [
            [a[i] if axis == 0 else a for a, axis in zip(inputs, axes, strict=True)]
            for i in range(6)
        ]
        expected = torch.stack([function(*member) for member in members])
        middle = stook.stats().launches
        result = torch.vmap(function, axes)(*inputs)
        assert stook.stats().launches - middle == (middle - before) / 6
        torch.testing.assert_close(result, expected)
        torch.testing.assert_close(gradients(result, stacked[:2]), gradients(expected, stacked[:2]))


@pytest.mark.parametrize("name", ALL)
def test_compile_needs_no_graph_break(name):
    function, indices = ALL[name]
    torch.compiler.reset()
    compiled, inputs = torch.compile(function, fullgraph=True, backend="aot_eager"), data()
    result, expected = compiled(*inputs, indices), function(*inputs, indices)
    torch.testing.assert_close(result, expected)
    torch.testing.assert_close(gradients(result, inputs), gradients(expected, inputs))


def test_one_graph_serves_every_size():
    def layer(x, source, target):
        scores = stook.segment_softmax(stook.at(x)[source].get(), target, x.shape[0])
        mixed = stook.take(x, source, axis=0) * scores
        return stook.at(x)[target].max(mixed) + stook.segment_reduce(
            mixed, target, len(x), reduce="mean"
        )

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for turn, (nodes, edges) in enumerate(((5, 9), (7, 20), (30, 11))):
        x, ids = torch.randn(nodes, 4, requires_grad=True), torch.randint(nodes, (2, edges))
        ids = [row.clone() for row in ids]
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            result = compiled(x, *ids)
        torch.testing.assert_close(result, layer(x, *ids))
        torch.testing.assert_close(gradients(result, x), gradients(layer(x, *ids), x))


def test_the_first_call_may_be_compiled_and_may_be_the_function_itself():
    printed = run_python("""
        import torch, stook
        take = torch.compile(stook.take, fullgraph=True, backend="aot_eager")
        x = torch.arange(4.0, requires_grad=True)
        take(x, torch.tensor([1, 1, 3])).sum().backward()
        print(x.grad.tolist())
    """)
    assert printed == "[0.0, 2.0, 0.0, 1.0]"


def test_numpy_calls_inside_a_compiled_function_stay_numpy():
    def function(x):
        picked = stook.take(np.arange(5.0), np.array([4]))
        return x * 2, picked

    torch.compiler.reset()
    _, picked = torch.compile(function, backend="eager")(torch.ones(1))
    assert type(picked) is np.ndarray
    assert picked.tolist() == [4]


@pytest.mark.parametrize(
    "name", ["take fill", "roll", "unpad", "set", "min with self", "softmax Segments"]
)
def test_the_operators_pass_opcheck(name):
    function, indices = CASES[name]
    calls = []

    class Recorder(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if getattr(target, "namespace", "") == "stook":
                calls.append((target, args))
            return super().call_function(target, args, kwargs)

    inputs = [*(tensor.detach() for tensor in data()), indices]
    Recorder(make_fx(function, _error_on_data_dependent_ops=False)(*inputs)).run(*inputs)
    assert calls
    for operator, (*tensors, numbers, form) in calls:
        leaves = [t.clone().requires_grad_(t.is_floating_point() and t.ndim > 0) for t in tensors]
        torch.library.opcheck(operator, (*leaves, list(numbers), form))


def test_a_traced_graph_refuses_other_shapes():
    graph = make_fx(lambda x, i: stook.take(x, i, 0))(torch.ones(9, 3), REPEATS)
    with pytest.raises(ValueError, match="traced for shapes"):
        graph(torch.ones(2, 3), REPEATS)


def test_only_the_last_update_of_a_place_gets_a_gradient():
    x, updates = torch.zeros(2, requires_grad=True), torch.tensor([5.0, 7], requires_grad=True)
    result = stook.at(x)[[0, 0]].set(updates)
    result.sum().backward()
    assert (result.tolist(), updates.grad.tolist(), x.grad.tolist()) == ([7, 0], [0, 1], [0, 1])


@pytest.mark.parametrize(("include_self", "share"), [(True, 1 / 3), (False, 1 / 2)])
def test_ties_share_equally_among_the_values_that_took_part(include_self, share):
    x, updates = torch.tensor([4.0, 4]).requires_grad_(), torch.tensor([4.0, 1, 4]).requires_grad_()
    options = {"reduce": "max", "include_self": include_self}
    stook.scatter_along_axis(x, [0, 0, 0], updates, **options).sum().backward()
    assert updates.grad.tolist() == pytest.approx([share, 0, share])
    assert x.grad.tolist() == pytest.approx([share * include_self, 1])


def test_products_with_zeros_have_exact_derivatives():
    x = torch.tensor([2.0, 0, 3, 0], dtype=torch.float64, requires_grad=True)
    updates = torch.tensor([0.0, 5, 7, 0, 0, 4, 0, 0], dtype=torch.float64, requires_grad=True)

    def product(x, updates):
        return stook.at(x)[[0, 0, 1, 2, 2, 2, 3, 3]].multiply(updates)

    assert gradcheck(product, (x, updates), check_forward_ad=True)
    assert gradgradcheck(product, (x, updates))


def test_half_precision_gradients_count_past_256():
    x = torch.ones(1, dtype=torch.bfloat16, requires_grad=True)
    stook.take(x, torch.zeros(1000, dtype=torch.int64)).sum().backward()
    assert x.grad.item() == 1000


def test_updates_of_another_dtype_get_a_gradient_of_their_own():
    updates = torch.tensor([1.0, 3], dtype=torch.float64, requires_grad=True)
    stook.at(torch.zeros(2))[[1, 1]].max(updates).sum().backward()
    torch.testing.assert_close(updates.grad, torch.tensor([0.0, 1], dtype=torch.float64))


def test_a_dual_tensor_is_not_mistaken_for_a_plain_one():
    x = torch.arange(3.0)
    for _ in range(3):
        stook.take(x, REPEATS)
    with forward_ad.dual_level():
        result = stook.take(forward_ad.make_dual(x, x * 10), REPEATS)
        assert forward_ad.unpack_dual(result).tangent.tolist() == [20, 0, 20, 20, 10]


def test_a_gather_does_not_keep_its_input_for_the_backward_pass():
    x = torch.ones(3, requires_grad=True)
    hidden = x * 2
    result = stook.take(hidden, REPEATS)
    hidden += 1
    result.sum().backward()
    assert x.grad.tolist() == [2, 2, 6]


@pytest.mark.parametrize("name", ["mask update", "no num_segments", "new Segments"])
def test_vmap_says_why_it_cannot_map_a_shape(name):
    function, indices = DYNAMIC[name]
    with pytest.raises(ValueError, match="vmap"):
        torch.vmap(function, (None, None, 0))(*data(), torch.stack([indices] * 2))


NUMBERS = {
    "shift": lambda x, n: stook.roll(x, n),
    "index": lambda x, n: stook.take(x, n, mode="wrap"),
    "list": lambda x, n: stook.take(x, [0, n, len(x) - 1], mode="clip"),
    "update": lambda x, n: stook.at(x)[REPEATS].add(n),
    "fill": lambda x, n: stook.take(x, OUTSIDE, mode="fill", fill_value=x.detach().max() + n),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_a_number_that_changes_does_not_recompile(name):
    torch.compiler.reset()
    compiled = torch.compile(NUMBERS[name], fullgraph=True, dynamic=True, backend="aot_eager")
    for n in (2, 3, 17):
        x = torch.randn(n + 6)
        with torch.compiler.set_stance("fail_on_recompile" if n > 2 else "default"):
            torch.testing.assert_close(compiled(x, n), NUMBERS[name](x, n))


@pytest.mark.parametrize(("reduce", "kept"), [("logsumexp", [0.5, 0.5]), ("prod", [2, 2])])
def test_a_dropped_row_gets_no_gradient_whatever_it_holds(reduce, kept):
    values = torch.tensor([2, 2, 1e30, torch.nan], requires_grad=True)
    stook.segment_reduce(values, [0, 0, -1, 1], 1, reduce=reduce, mode="drop").backward()
    assert values.grad.tolist() == pytest.approx([*kept, 0, 0])


def test_an_infinite_factor_of_x_has_a_finite_gradient():
    x = torch.tensor([-torch.inf, torch.inf], requires_grad=True)
    stook.at(x)[[0]].multiply(2.0).sum().backward()
    assert x.grad.tolist() == [2, 1]


def test_a_broadcast_update_sums_its_gradient_in_its_own_dtype():
    update = torch.zeros((), requires_grad=True)
    stook.at(torch.zeros(1, dtype=torch.float16))[[0] * 70_000].add(update).backward()
    assert update.grad.item() == 70_000


def test_what_the_rules_keep_survives_what_callers_do():
    x = torch.tensor([2.0, 3], requires_grad=True)
    y = x * 1
    stook.at(y)[[1, 0]].multiply(y.detach(), out=y).sum().backward()
    assert x.grad.tolist() == [3, 2]
    with torch.inference_mode():
        segments = stook.Segments(torch.tensor([0, 0]))
    y = x - x.detach()
    result = stook.segment_softmax(y, segments)
    y += 1
    assert torch.autograd.grad(result[0], x)[0].tolist() == [0.25, -0.25]


def test_compile_leaves_a_first_call_on_ndarrays_alone():
    table, ids = np.arange(6, dtype=np.float32).reshape(3, 2), np.array([2, 0])

    def step(x):
        return x + torch.from_numpy(stook.matmul(stook.take(table, ids, axis=0), table[:2]))

    stook.empty_cache()
    assert torch.compile(step, backend="eager")(torch.ones(2)).tolist() == [[11, 20], [3, 4]]


def gradient_of(function, values, dtype=torch.float64):
    x = torch.tensor(values, dtype=dtype, requires_grad=True)
    return torch.autograd.grad(function(x), x)[0].tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_gradient_of_logsumexp_at_infinities_and_large_values(dtype):
    def totals(x):
        return stook.segment_reduce(x, torch.tensor([0, 0, 1]), 3, reduce="logsumexp")

    inf = float("inf")
    for first, shares in (([-inf, -inf], [0, 0]), ([inf, 1], [1, 0]), ([inf, inf], [0.5, 0.5])):
        assert gradient_of(lambda x: totals(x)[1], [*first, 2], dtype) == [0, 0, 1]
        assert gradient_of(lambda x: totals(x).sum(), [*first, 2], dtype) == [*shares, 1]
    assert gradient_of(lambda x: totals(x)[0], [1e9, 1e9, 2], dtype) == [0.5, 0.5, 0]


@pytest.mark.parametrize("masked", [-float("inf"), float("inf")])
def test_a_softmax_that_is_nan_stays_out_of_the_gradient_of_others(masked):
    values, ids = [masked, masked, 1, 1], torch.tensor([0, 0, 1, 1])
    expected = [0, 0, 0.25, -0.25]
    assert gradient_of(lambda x: stook.segment_softmax(x, ids)[2], values) == expected
    assert gradient_of(lambda x: stook.softmax(x.view(2, 2))[1, 0], values) == expected
    assert gradient_of(lambda x: stook.log_softmax(x.view(2, 2))[1, 0] / 2, values) == expected


def test_the_rules_of_softmax_take_no_memory_for_empty_segments():
    x, ids = torch.linspace(-1, 1, 12).double().view(6, 2), torch.tensor([3, 0, 3, 9, 0, 3])

    def hessian(ids):
        return torch.func.hessian(lambda x: stook.segment_softmax(x, ids).square().sum())(x)

    torch.testing.assert_close(hessian(ids * 10**12), hessian(ids))
    assert torch.autograd.gradgradcheck(stook.segment_softmax, (x.requires_grad_(), ids * 10**12))


def test_the_gradient_of_take_adds_many_terms_accurately():
    x = torch.zeros(2, requires_grad=True)
    (stook.take(x, torch.arange(200_000) % 2) * 0.1).sum().backward()
    torch.testing.assert_close(x.grad, torch.full((2,), 1e4), rtol=1e-4, atol=0)


@pytest.mark.parametrize("dtype", [None, torch.float64])
def test_tensors_of_integers_get_the_dtypes_of_pytorch(dtype):
    def both(x, ids):
        return [stook.segment_reduce(x, ids, 1, reduce=r, dtype=dtype) for r in ("sum", "mean")]

    x, ids = torch.tensor([200, 201], dtype=torch.uint8), torch.tensor([0, 0])
    expected = [torch.tensor([401], dtype=dtype), torch.tensor([200.5], dtype=dtype)]
    for function in (both, torch.compile(both, backend="aot_eager", fullgraph=True)):
        torch.testing.assert_close(function(x, ids), expected)
