"""The smallest and the largest budgets, and interaction values."""

import numpy as np
import pytest

from stook.shapley import explain
from stook.shapley.estimation.cpu import likeliest_terms, solve_ridge
from tests.shapley.games import (
    bumpy,
    bumpy_pair,
    interactions_by_definition,
    marginal,
    relative_error,
)


def conjunctions(rng, players, count, depth):
    """What trees are made of, against a baseline of 0. A leaf's members share its value."""
    members = np.array([rng.permutation(players)[:depth] for _ in range(count)])
    leaves = rng.normal(size=count) / np.arange(1, count + 1) ** 0.5
    truth = np.bincount(members.ravel(), leaves.repeat(depth), players) / depth
    return lambda x: (x != 0)[:, members].all(2) @ leaves, truth


@pytest.mark.parametrize(("players", "pairs"), [(3, 2), (5, 13), (9, 203), (40, 270)])
def test_the_ridges_kernels_are_numpys_at_sizes_with_tails(rng, players, pairs):
    absent = np.vstack([rng.random((players, pairs)) < 0.5, np.zeros(pairs, bool)])
    terms = likeliest_terms(rng.normal(size=(3, players, 2)), absent, *rng.random((2, pairs)))
    np.testing.assert_allclose(terms.gram, terms.columns @ terms.columns.mT, atol=1e-11)
    np.testing.assert_allclose(terms.shares.sum(axis=2), 0, atol=1e-12)
    system = terms.gram + terms.ridges[..., None] * np.eye(terms.gram.shape[1])
    found = solve_ridge(terms.gram, terms.ridges, [terms.shares])
    np.testing.assert_allclose(found, np.linalg.solve(system, terms.shares), atol=1e-10)


def test_the_smallest_budget_is_as_good_as_an_antithetic_permutation(rng):
    model, truth = conjunctions(rng, 20, 30, 3)
    orders = np.argsort(rng.random((200, 20)), axis=1)
    prefixes = (orders[:, None] < np.arange(21)[:, None]).reshape(-1, 20)
    steps = np.diff((model(prefixes) - model(~prefixes)).reshape(200, 21)) / 2
    theirs = ((np.take_along_axis(steps, orders, 1) - truth) ** 2).mean()
    e = explain(model, 1 + rng.random((200, 20)), np.zeros(20), budget=40, seed=0)
    assert ((e.values - truth) ** 2).mean() < 1.25 * theirs  # each is a sample of 200


@pytest.mark.parametrize(("players", "budget"), [(24, 4200), (40, 17_000)])
def test_a_large_budget_recovers_shallow_trees(rng, players, budget):
    trees, truth = conjunctions(rng, 24, 60, 4)
    slopes = np.r_[np.zeros(24), np.full(players - 24, 1e-9)]  # weak players are in no term

    def model(x):
        return np.outer(trees(x) + x @ slopes, [1, -2])

    e = explain(model, np.ones(players), np.zeros(players), budget=budget, seed=0)
    expected = np.outer(np.pad(truth, (0, players - 24)) + slopes, [1, -2])
    assert relative_error(e.values[0], expected) < 1e-12


def test_the_pursuits_standard_errors_are_honest(rng):
    x, background = rng.normal(size=(4, 15)), np.zeros(15)
    truth = explain(bumpy, x, background, method="exact").values
    ridge, e = (explain(bumpy, x, background, budget=b, seed=0) for b in (4096, 4098))
    assert relative_error(e.values, truth) < 0.7 * relative_error(ridge.values, truth)
    assert 0.4 < np.linalg.norm(e.values - truth) / np.linalg.norm(e.std_errors) < 1.5


def test_a_pursuit_of_too_many_terms_does_not_pass_for_precise(rng):
    model, truth = conjunctions(rng, 100, 400, 4)
    e = explain(model, 1 + rng.random((3, 100)), np.zeros(100), budget=4200, seed=0)
    assert np.linalg.norm(e.values - truth) < 1.2 * np.linalg.norm(e.std_errors)
    assert (abs(e.values - truth) < 1.96 * e.std_errors).mean() > 0.9


def test_interaction_values_by_their_definition(rng):
    x, background = rng.normal(size=(2, 5)), rng.normal(size=(3, 5))
    background[0, :2] = x[1, :2]
    e = explain(bumpy_pair, x, background, interactions=True)
    for row, output in np.ndindex(2, 2):
        worth = marginal(lambda rows, n=output: bumpy_pair(rows)[:, n], x[row], background)
        expected = interactions_by_definition(worth, 5)
        np.testing.assert_allclose(e.interaction_values[row, ..., output], expected, atol=1e-12)
    assert explain(bumpy, x, background).interaction_values is None
    assert explain(bumpy, x[:0], background, interactions=True).interaction_values.shape == (
        0,
        5,
        5,
    )


def test_sampled_interactions_approach_the_exact_ones(rng):
    x, background, apart = rng.normal(size=(6, 11)), np.zeros(11), ~np.eye(11, dtype=bool)
    truth = explain(bumpy, x, background, interactions=True).interaction_values
    for options, most in [
        ({"budget": 150}, 0.3),
        ({"budget": 1000}, 0.003),
        ({"tolerance": 1e-3}, 0.03),
    ]:
        e = explain(bumpy, x, background, interactions=True, seed=0, **options)
        assert relative_error(e.interaction_values[:, apart], truth[:, apart]) < most
        np.testing.assert_allclose(e.interaction_values.sum(2), e.values, atol=1e-12)
        assert np.array_equal(e.interaction_values, e.interaction_values.mT)


@pytest.mark.parametrize("players", [10, 25])
def test_sampled_interactions_of_a_pairwise_game(rng, players):
    pairs, ones = rng.normal(size=(players, players)), np.ones(players)
    options = {"budget": 2 * players**2, "interactions": True, "seed": 0, "method": "leverage"}
    e = explain(lambda x: ((x @ pairs) * x).sum(1), ones, ones * 0, **options)
    np.testing.assert_allclose(e.interaction_values[0], (pairs + pairs.T) / 2, atol=1e-4)
