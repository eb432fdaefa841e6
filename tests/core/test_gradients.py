"""A backward pass that is one operation gives what its rule gives on real tensors."""

import pytest
import torch

import stook


@stook.fuse
def layer(x, w, i):
    return stook.segment_reduce(stook.tanh(x[i] * w), i, x.shape[0])


def stack(rows):
    whole = stook.sparse.from_dense(torch.eye(rows) * torch.arange(1, rows + 1))
    return stook.sparse.from_block_diagonal(whole, [rows - 1, 1])


# Of rows, a square matrix and indices.
CALLS = {
    "take": lambda x, w, i: stook.take(x, i, 0),
    "segment sum": lambda x, w, i: stook.segment_reduce(x, i[: len(x)], len(x)),
    "linear": lambda x, w, i: stook.matmul(x, w.T, bias=w[0], activation="silu"),
    "a shared row": lambda x, w, i: stook.maximum(x, w[0]),
    "fused": lambda x, w, i: layer(x, w[0], i),
    "sparse": lambda x, w, i: stack(len(x)) @ x,
}


@pytest.mark.parametrize("name", CALLS)
def test_it_is_one_launch_for_any_sizes(rng, name):
    for rows in (40, 7, 41, 2):
        x, w = (torch.from_numpy(rng.standard_normal((n, 8), "f4")) for n in (rows, 8))
        leaves = x.requires_grad_(), w.requires_grad_()
        y = CALLS[name](x, w, torch.from_numpy(rng.integers(rows, size=2 * rows)))
        change = torch.from_numpy(rng.standard_normal(y.shape, "f4"))
        options = {"materialize_grads": True, "retain_graph": True}
        expected = torch.autograd.grad(y, leaves, change, **options, create_graph=True)
        before = stook.stats().launches
        found = torch.autograd.grad(y, leaves, change, **options)
        assert stook.stats().launches == before + 1
        torch.testing.assert_close(found, expected)
        assert [each.stride() for each in found] == [each.stride() for each in expected]


def test_an_index_that_has_changed_unseen_is_named():
    x, i = torch.ones(3, requires_grad=True), torch.tensor([0, 1])
    y = stook.take(x, i, 0)
    i.numpy()[1] = 7
    with pytest.raises(IndexError, match="index 7 is out of range"):
        y.sum().backward()


def test_what_is_kept_and_the_gradients_may_be_more_than_one_call_takes(rng):
    def largest(ids, *terms):
        sums = (sum(terms[n + 1 : n + 5], terms[n]) for n in range(0, 60, 5))
        return tuple(stook.segment_reduce(each, ids, 2, reduce="max") for each in sums)

    terms = [torch.from_numpy(each) for each in rng.standard_normal((60, 6))]
    leaves, ids = [each.requires_grad_() for each in terms[::5]], torch.tensor([0, 1] * 3)
    found, expected = (
        torch.autograd.grad(sum(function(ids, *terms)).sum(), leaves)
        for function in (stook.fuse(largest), largest)
    )
    torch.testing.assert_close(found, expected)
