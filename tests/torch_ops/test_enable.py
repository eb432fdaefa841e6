"""PyTorch's operators with and without `enable()`: the same values, strides and errors."""

import functools
import os

import numpy as np
import pytest
import torch

import stook
from stook.torch import gains, translations
from tests.arrays import pick, random_shape
from tests.processes import run_python

CASES = int(os.environ.get("STOOK_TEST_CASES", "120"))
DTYPES = [torch.float32] * 6 + [
    torch.int64,
    torch.bool,
    torch.bfloat16,
    torch.complex64,
    torch.uint16,
]


@pytest.fixture(autouse=True)
def _disabled_afterwards():
    yield
    stook.torch.disable()


@pytest.fixture
def _every_size(tune):
    tune(gains, WORTHWHILE=0)
    tune(translations, LONG_MASK=0)


class Maker:
    """Random operands, now and then mistaken. Two makers with one seed make the same ones."""

    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        self.dtype = pick(rng, DTYPES)
        self.shape = self.often(
            random_shape(rng, (1, 4), (1, 2, 3, 5)), random_shape(rng, (0, 3), (0, 2))
        )
        self.dim = self.often(int(rng.integers(-len(self.shape), len(self.shape) or 1)), 3)
        self.size = self.shape[self.dim] if -len(self.shape) <= self.dim < len(self.shape) else 1
        self.x = self.values(self.shape)

    def often(self, usual, rare):
        return usual if self.rng.random() < 0.96 else rare

    def laid_out(self, tensor):
        kind = pick(self.rng, ["plain"] * 5 + ["strided", "transposed", "expanded"])
        if tensor.ndim == 0 or kind == "plain":
            return tensor
        if kind == "expanded":
            return tensor[..., :1].expand(tensor.shape)
        if kind == "strided":
            return torch.stack([tensor, tensor], -1)[..., 1]
        return tensor.transpose(0, -1).contiguous().transpose(0, -1)

    def values(self, shape):
        shape = self.often(shape, (*shape, 2))
        tensor = torch.tensor(self.rng.integers(0, 4, shape)).to(
            self.often(self.dtype, torch.float64)
        )
        tensor = self.laid_out(tensor * 1j + 1 if tensor.is_complex() else tensor)
        if tensor.is_complex() and self.rng.random() < 0.5:
            return tensor.conj()
        return (
            torch._neg_view(tensor)
            if tensor.is_floating_point() and self.rng.random() < 0.1
            else tensor
        )

    def indices(self, shape, size, from_end=False, unique=False):
        low, high = self.often((-size * from_end, size), (-size - 1, size + 2))
        ids = self.rng.integers(low, max(high, low + 1), shape)
        if unique:  # PyTorch promises no order among assignments to one place
            ids = (self.rng.permutation(max(size, ids.size))[: ids.size] + low).reshape(shape)
        return self.laid_out(
            torch.tensor(ids).to(pick(self.rng, [torch.int64] * 8 + [torch.int32, torch.int16]))
        )

    def rows(self, unique=False):
        index = self.indices(self.often((min(self.size, 4),), ()), self.size, unique=unique)
        shape = [
            index.numel() if a == self.dim % len(self.shape) else n
            for a, n in enumerate(self.shape)
        ]
        return self.x, self.dim, index, self.values(tuple(shape))

    def elements(self):
        shape = tuple(self.often(pick(self.rng, [n, n, n // 2 + 1]), n + 1) for n in self.shape)
        return (
            self.x,
            self.dim,
            self.indices(shape, self.size),
            self.values(tuple(n + 1 for n in shape)),
        )

    def key(self):
        block = random_shape(self.rng, (1, 3), (1, 2, 3))
        if self.rng.random() < 0.25:
            return (torch.tensor(self.rng.random(self.shape[:2]) < 0.6),)
        return tuple(
            pick(self.rng, [slice(None), self.indices(block, n, True)]) for n in self.shape
        )

    def put(self, accumulate):
        key = self.key()
        selected = torch.empty(self.shape)[key].shape
        indices = [None if isinstance(entry, slice) else entry for entry in key]
        values = self.values(selected[self.rng.integers(2) :] if accumulate else ())
        return torch.ops.aten.index_put_(self.x, indices, values, accumulate)

    def embed(self):
        weight = self.values((5, 3)).detach().requires_grad_(self.dtype == torch.float32)
        rows = torch.nn.functional.embedding(
            self.indices(self.shape, 5), weight, pick(self.rng, [None, 2])
        )
        return (
            torch.autograd.grad(rows, weight, self.values(rows.shape))[0]
            if weight.requires_grad
            else rows
        )

    def method(self, name):
        return getattr(torch.Tensor, name + "_" * int(self.rng.integers(2)))


CALLS = {
    "index_select": lambda m: torch.index_select(*m.rows()[:3]),
    "gather": lambda m: torch.gather(*m.elements()[:3]),
    "take": lambda m: m.x.take(m.indices((2, 3), m.x.numel(), True)),
    "take_along_dim": lambda m: m.x.take_along_dim(m.indices(m.shape, m.size), m.dim),
    "index": lambda m: m.x[m.key()],
    "embedding": Maker.embed,
    "index_put": lambda m: m.put(bool(m.rng.integers(2))),
    "index_add": lambda m: m.method("index_add")(*m.rows(), alpha=m.often(1, 2)),
    "index_copy": lambda m: m.method("index_copy")(*m.rows(unique=True)),
    "scatter": lambda m: m.method("scatter")(*m.elements()),
    "scatter a number": lambda m: m.method("scatter")(
        *m.elements()[:3], pick(m.rng, [2, 2.5, -1, 1e99])
    ),
    "scatter_add": lambda m: m.method("scatter_add")(*m.elements()),
    "scatter_reduce": lambda m: m.method("scatter_reduce")(
        *m.elements(),
        pick(m.rng, ["sum", "prod", "mean", "amax", "amin"]),
        include_self=m.rng.random() < 0.5,
    ),
}


def outcome(call, seed):
    maker = Maker(seed)
    try:
        result = call(maker)
    except (RuntimeError, IndexError, ValueError, TypeError) as error:
        return type(error), str(error)
    return (
        result.dtype,
        result.shape,
        result.stride(),
        result.tolist(),
        result is maker.x,
        maker.x.tolist(),
    )


@pytest.mark.usefixtures("_every_size")
@pytest.mark.parametrize("name", CALLS)
def test_nothing_shows_but_the_speed(rng, name):
    seeds, before = rng.integers(2**32, size=CASES), stook.stats().launches
    expected = [outcome(CALLS[name], seed) for seed in seeds]
    with stook.torch.enable():
        for seed, theirs in zip(seeds, expected, strict=True):
            assert outcome(CALLS[name], seed) == theirs, seed
    assert stook.stats().launches - before >= CASES // 10


SIZED = {
    "index_select": lambda x, ids, rows: x.index_select(0, ids),
    "columns": lambda x, ids, rows: x.view(64, -1).index_select(-1, ids),
    "gather": lambda x, ids, rows: x.gather(0, ids[:, None].expand_as(rows)),
    "index": lambda x, ids, rows: x[ids],
    "index, later axis": lambda x, ids, rows: x.view(64, -1)[:, ids],
    "index_put": lambda x, ids, rows: x.index_put_((ids,), rows, accumulate=True),
    "index_add": lambda x, ids, rows: x.index_add_(0, ids, rows),
    "index_copy": lambda x, ids, rows: x.index_copy_(0, ids, rows),
    "scatter": lambda x, ids, rows: x.scatter_(0, ids[:, None].expand_as(rows), rows),
}


def launches(function):
    before = stook.stats().launches
    function()
    return stook.stats().launches - before


def test_switching():
    select = functools.partial(torch.ones(3, 1 << 21).index_select, 0, torch.tensor([1]))
    with stook.torch.enable():
        with stook.torch.enable():
            stook.torch.disable()
            assert launches(select) == 0
        assert launches(select) == 1
    assert launches(select) == 0
    stook.torch.enable()
    result = select()
    assert result.resize_(2, 1 << 21)[0].sum() == 1 << 21


@pytest.mark.parametrize("name", SIZED)
def test_only_a_large_call_is_ours_however_large_the_table(name):
    table = torch.zeros(1 << 15, 64)
    with stook.torch.enable():
        for count, is_ours in ((100, False), (len(table), True)):
            call = functools.partial(SIZED[name], table, torch.arange(count), table[:count] + 1)
            assert bool(launches(call)) == is_ours


def test_it_may_be_switched_while_another_thread_trains():
    printed = run_python("""
        import threading, stook, torch
        x, ids, sums = torch.ones(50, 8, requires_grad=True), torch.arange(50).repeat(2), set()
        def train():
            for _ in range(2000):
                sums.add(int(torch.autograd.grad(x.index_select(0, ids).sum(), x)[0].sum()))
        stook.torch.enable(), stook.torch.disable()
        (thread := threading.Thread(target=train)).start()
        while thread.is_alive():
            with stook.torch.enable():
                thread.join(0.0002)
            thread.join(0.0002)
        print(sums)
    """)
    assert printed == "{800}"


@pytest.mark.usefixtures("_every_size")
def test_autograd_vmap_and_overlap_are_pytorch_s_still():
    x, ids = (
        torch.rand(5, 3, dtype=torch.float64, requires_grad=True),
        torch.tensor([[4, 0], [4, 4]]),
    )
    expected = torch.vmap(lambda i: x[i].sum(0))(ids)
    with stook.torch.enable():
        assert torch.autograd.gradgradcheck(lambda x: x[ids[0]].square().gather(0, ids % 2), (x,))
        assert torch.vmap(lambda i: x[i].sum(0))(ids).equal(expected)
        y = x.detach()
        with pytest.raises(RuntimeError, match="single memory location"):
            y.index_add_(0, ids[0], y[:2])
        mask = y > 0.5
        with pytest.raises(RuntimeError, match="single memory location"):
            mask[mask] = torch.zeros(int(mask.sum()), dtype=torch.bool)
        with torch.inference_mode():
            assert y[ids].is_inference()


@pytest.mark.usefixtures("_every_size")
def test_the_compiler_does_not_trace_our_kernels_after_a_graph_break():
    def step(x, mask):
        (x + 1)[mask].sum().backward()
        stook.exp(x).sum().backward()

    def frames():
        torch._dynamo.reset()
        counts = torch._dynamo.utils.counters["frames"]
        before, x = counts["total"], torch.rand(9, 2, requires_grad=True)
        torch.compile(step, backend="eager")(x, x[:, 0] > -1)
        return counts["total"] - before

    plain = frames()
    with stook.torch.enable():
        assert frames() == plain < 10


def test_it_is_silent_and_works_in_loader_workers():
    printed = run_python("""
        import stook, torch
        stook.torch.enable()
        table, ids = torch.arange(1 << 20).reshape(4, -1), torch.tensor([3] * 8)
        def collate(_):
            before = stook.stats().launches
            found = int(table[ids][0, 0]), int(table.index_select(0, ids)[0, 1])
            return *found, stook.stats().launches > before
        print(collate(0), *torch.utils.data.DataLoader(range(2), num_workers=1, collate_fn=collate))
    """)
    assert printed == "(786432, 786433, True)" + " (786432, 786433, True)" * 2


@pytest.mark.parametrize("change", ["parameters", "get_kernel"])
def test_another_version_works_or_says_why(change):
    printed = run_python(f"""
        import stook, torch
        from stook.torch.translations import OPERATORS
        OPERATORS["take"] = OPERATORS["take"]._replace(parameters="self indices")
        if {change == "get_kernel"}:
            del torch.library.get_kernel
        try:
            stook.torch.enable()
        except RuntimeError as error:
            print("has changed nothing" in str(error) and "get_kernel" in str(error))
        else:
            before = stook.stats().launches
            torch.ones(9).take(torch.zeros(1 << 18, dtype=int))
            print(stook.stats().launches == before)
    """)
    assert printed == "True"
