"""Message passing, however it is spelled."""

import math

import pytest
import torch
import torch_geometric  # noqa: F401  (it replaces torch.index_select)
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

import stook
from stook.torch.compiler.messages import groupings, regions
from tests.torch_ops.compiler.eager import FUNCTIONS, check, compiled, left, ran

NODES, EDGES, WIDTH = 9, 40, 4
INDEXING = {"index_select", "gather", "index_add", "scatter_add", "scatter_reduce", "index_put"}


def graph(nodes=NODES, edges=EDGES, dtype=torch.float32):
    """Features of nodes and of edges, sources and targets. The last node has no edge."""
    x, e = (torch.randn(n, WIDTH, dtype=dtype, requires_grad=True) for n in (nodes, edges))
    return x, e, *torch.randint(nodes - 1, (2, edges))


def spread(ids, x):
    return ids[:, None].expand(-1, x.size(1))


def summed(m, j, x):
    return torch.zeros_like(x).index_add_(0, j, m)


def reduced(base, how, include_self):
    def layer(x, e, i, j):
        m = x[i] + e
        return base(x).scatter_reduce(0, spread(j, m), m, how, include_self=include_self)

    return layer


def softmax(x, e, i, j):
    scores = (x[i] * x[j]).sum(-1, keepdim=True)
    lowest = scores.new_full((len(x), 1), -math.inf)
    top = lowest.scatter_reduce(0, j[:, None], scores.detach(), "amax")
    powers = (scores - top[j]).exp()
    weights = powers / torch.zeros_like(lowest).index_add(0, j, powers)[j]
    return summed(F.dropout(weights, 0.3) * e, j, x), weights


SPELLINGS = {
    "index_select, index_add_": lambda x, e, i, j: summed(x.index_select(0, i) * e, j, x),
    "keywords": lambda x, e, i, j: torch.index_add(
        x, dim=0, index=j, source=torch.index_select(x, dim=-2, index=i) * e, alpha=-2
    ),
    "gather, scatter_add": lambda x, e, i, j: torch.zeros(x.shape).scatter_add(
        0, j.unsqueeze(1).repeat(1, WIDTH), x.gather(0, spread(i, x)) * e
    ),
    "index_put_": lambda x, e, i, j: x.clone().index_put_((j,), x[i, :] * e, accumulate=True),
    "int32": lambda x, e, i, j: summed(x[i.int()] * e, j.int(), x),
    "aten": lambda x, e, i, j: torch.ops.aten.index_add.default(x, 0, j, e * x[i]),
    "no reduction": lambda x, e, i, j: (x[i] * x[j]).sum(1),
    "a transposed result": lambda x, e, i, j: x.T.contiguous().T + summed(x[i] * e, j, x),
    "max": reduced(torch.zeros_like, "amax", False),
    "min over a base": reduced(torch.sin, "amin", False),
    "max over -inf": reduced(lambda x: torch.full_like(x, -math.inf), "amax", True),
    "mean": reduced(torch.ones_like, "mean", False),
    "mean with its base": reduced(torch.sin, "mean", True),
    "detached": lambda x, e, i, j: summed((x[i] * e).detach(), j, x),
    "two hops": lambda x, e, i, j: summed(summed(x[i] * e, j, x)[i] * e, j, x),
    "softmax and dropout": softmax,
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    check(SPELLINGS[name], graph())
    assert "getitem" in ran() or {"index_select", "gather"} & set(ran())
    assert not INDEXING & set(left())


@pytest.mark.parametrize("half", [0, 1])
def test_functions_have_pytorchs_gradients_at_their_kinks(half):
    def layer(x, e, i, j):
        m = x[i]
        return summed(sum(f(m) * (n + 1) for n, f in enumerate(FUNCTIONS[half::2])) * e, j, x)

    _, *rest = graph()
    x = (torch.arange(NODES * WIDTH) % 14 - 6.0).view(NODES, WIDTH).requires_grad_()
    check(layer, (x, *rest), tolerance=1e-6)
    assert left() == []


@pytest.mark.parametrize("dynamic", [True, None])
def test_sizes_that_change_compile_no_more_graphs(dynamic):
    check(softmax, *[graph(n, 5 * n) for n in (7, 12, 30)], dynamic=dynamic)
    assert stook.torch.report().count("graph of") == (1 if dynamic else 2)
    assert not INDEXING & set(left())


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_dtypes(dtype):
    def layer(x, e, i, j):
        return summed((x[i] * e.float()).to(dtype), j, x)

    check(layer, graph(dtype=dtype), tolerance=0.03 if dtype == torch.bfloat16 else 1e-6)
    assert "index_add" in ran()


def test_dot_products_of_each_head_are_fused_without_an_index():
    check(lambda x, e, i, j: (e.view(-1, 2, 2) * x[0].view(1, 2, 2)).sum(-1), graph())
    assert ran() == ["view", "mul", "sum"]


def test_autocast():
    @torch.autocast("cpu")
    def layer(x, e, i, j):
        return summed(F.linear(x, e[:WIDTH])[i] * e, j, x)

    check(layer, graph(), tolerance=0.03)
    assert "index_add" in ran()
    assert "linear" in left()


def test_second_derivatives():
    x, e, i, j = graph(dtype=torch.float64)
    layer = compiled(lambda x, e: summed(x[i].tanh() * e, j, x))
    assert torch.autograd.gradgradcheck(layer, (x, e), fast_mode=True)
    assert "index_add" in ran()


@pytest.mark.parametrize(
    ("base", "how", "include_self"),
    [
        (torch.zeros_like, "amax", False),
        (torch.relu, "amin", False),
        (lambda x: torch.full_like(x, -math.inf), "amax", True),
    ],
)
def test_a_base_that_ties_takes_its_share_of_the_gradient(base, how, include_self):
    def layer(x, e, i, j):
        m = x[i].relu() + e
        return base(x).scatter_reduce(0, spread(j, m), m, how, include_self=include_self)

    x, e, i, j = graph(edges=20)
    e = torch.zeros_like(e).masked_fill(j[:, None] == j[0], -math.inf if include_self else 0)
    check(layer, (x, e.requires_grad_(), i, j))
    assert "scatter_reduce" in ran()


WRITTEN = {
    "a gathered factor": lambda x, e, i, j: summed(x[i] * (e + 1), j, x),
    "terms under a function": lambda x, e, i, j: summed((x[i] + e).relu(), j, x),
    "a result that is gathered": lambda x, e, i, j: (summed((h := x + 1)[i].sin(), j, x), h),
}


@pytest.mark.parametrize("name", WRITTEN)
def test_inputs_and_results_may_be_written_before_the_backward_pass(name):
    def gradients(layer):
        x, e = (each * 1 for each in leaves)
        results = tree_leaves(layer(x, e, i, j))
        loss = sum(each.sum() for each in results)
        for each in (x, e, *results):
            each.detach().mul_(-3)
        return torch.autograd.grad(loss, leaves, materialize_grads=True)

    *leaves, i, j = graph()
    torch.testing.assert_close(gradients(compiled(WRITTEN[name])), gradients(WRITTEN[name]))
    assert "index_add" in ran()


def test_a_plan_leaves_no_grouping_behind():
    layer, inputs = compiled(SPELLINGS["int32"]), graph(12)
    layer(*graph(12))
    with pytest.raises(TypeError, match="a compiled model has no plan"):
        stook.plan(layer, *inputs)
    torch.testing.assert_close(layer(*inputs), SPELLINGS["int32"](*inputs))


def into_input(x, e, i, j, out):
    seen = out[:2]
    return out.index_add_(0, j, x[i] * e), seen


def table_changes(x, e, i, j, out):
    table = x * 2
    before = table[i]
    table.add_(1)
    first = summed(before * table[i], j, x)
    table[0] = 5
    return first, table


def ids_change(x, e, i, j, out):
    m = x[i] * e
    i.copy_(j)
    return summed(m * x[i], j, x)


def base_changes(x, e, i, j, out):
    base = torch.zeros_like(x)
    base[1] = 3
    return base.index_add_(0, j, x[i] * e).mul_(2)


def idle_dropout(x, e, i, j, out):
    """It returns its input, so the write reaches the table."""
    table = x * 2
    m = table[i] * e
    F.dropout(table, 0.0).add_(1)
    return summed(F.dropout(m, training=False), j, x), table


def mode_changes(x, e, i, j, out):
    with torch.no_grad():
        fixed = x[i] * e
    return summed(fixed * x[i], j, x)


def breaks(x, e, i, j, out):
    m = summed(x[i] * e, j, x)
    torch._dynamo.graph_break()
    m += 1
    return summed(m[i] * e, j, x)


@pytest.mark.parametrize(
    "layer",
    [into_input, table_changes, ids_change, base_changes, idle_dropout, mode_changes, breaks],
)
def test_writes_and_modes(layer):
    x, e, i, j = graph()
    learns = layer is not ids_change  # which eager PyTorch refuses too
    check(layer, (x, e, i, j, torch.randn(NODES, WIDTH)), learns=learns)
    assert "index_add" in ran()


def test_results_alias_each_other_and_the_inputs():
    def layer(x, e, i, j, out):
        y = summed(x[i] * e, j, x)
        return y, y.view(-1, 2, 2), out.index_add_(0, j, e)

    with torch.no_grad():
        y, view, returned = compiled(layer)(*graph(), out := torch.zeros(NODES, WIDTH))
    assert view._base is y
    assert returned is out
    assert ran().count("index_add") == 2


@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize(("which", "bad"), [(2, NODES), (2, -1), (3, NODES), (3, -1)])
def test_a_bad_index_raises_pytorchs_error(which, bad, learns):
    layer, inputs = SPELLINGS["index_select, index_add_"], graph()
    with torch.set_grad_enabled(learns):
        (run := compiled(layer))(*inputs)
        inputs[which].data[5] = bad
        with pytest.raises((IndexError, RuntimeError)) as expected:
            layer(*inputs)
        with pytest.raises(expected.type) as found:
            run(*inputs)
    assert str(found.value) == str(expected.value)


def test_negative_indices_wrap_where_they_do_in_pytorch():
    x, e, i, j = graph()
    check(SPELLINGS["index_put_"], (x, e, i - NODES, j - NODES))
    assert "handed back, since an index is negative" in stook.torch.report()


def test_ids_are_grouped_once_and_again_when_they_change(monkeypatch):
    made, make = [], groupings.Grouping.__init__
    monkeypatch.setattr(groupings.Grouping, "__init__", lambda *a: made.append(1) or make(*a))
    inputs = graph(11)
    run = compiled(breaks)
    run(*inputs, None), run(*inputs, None)
    assert len(made) == 2
    inputs[3].numpy()[:] = inputs[3].numpy()[::-1].copy()
    torch.testing.assert_close(run(*inputs, None), breaks(*inputs, None))
    assert len(made) == 3


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (lambda x, e, i, j: x.T.index_select(1, i), "does not index the first axis"),
        (lambda x, e, i, j: x.gather(0, torch.stack([i, j, j, i], 1)), "may differ along a row"),
        (lambda x, e, i, j: x.scatter_add(0, j[:, None], e), "do not cover whole rows"),
        (lambda x, e, i, j: x.scatter_add(0, spread(j[:5], e), e), "not a whole row for each"),
        (reduced(torch.ones_like, "prod", True), "only sums, means"),
        (reduced(torch.sin, "amax", True), "share the gradient of a tie"),
        (lambda x, e, i, j: x[i].unsqueeze_(0), "`unsqueeze_` changes"),
    ],
)
def test_what_is_left_is_right_and_says_why(layer, reason):
    check(layer, graph(), learns="whole row" not in reason)  # PyTorch has no gradient for those
    assert reason in stook.torch.report()


def test_small_work_is_handed_back_call_by_call(monkeypatch):
    monkeypatch.setattr(regions, "LEAST_ELEMENTS", 30 * WIDTH)
    check(SPELLINGS["max"], graph(edges=20), graph(edges=50), dynamic=True)
    assert (
        "calls: 1\n    calls handed back, since it is too small to gain: 1" in stook.torch.report()
    )
