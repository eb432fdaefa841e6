import itertools

import numpy as np
import pytest
import torch
from torch import nn

from stook.shapley import FastSHAP, Surrogate, explain, load, superpixels
from stook.shapley.fastshap import trainer
from stook.shapley.fastshap.tasks import Imitation
from tests.shapley.games import animal_model, animals, by_definition, classifier, relative_error

SMALL = (16,)
X = np.random.default_rng(0).normal(size=(1000, 4))


@pytest.fixture(scope="module")
def fitted():
    return Surrogate(SMALL, seed=0).fit(classifier, X, epochs=30, learning_rate=0.02)


def test_a_surrogate_learns_conditional_means(fitted):
    for mask in itertools.product([0, 1], repeat=4):
        expected = [classifier(np.where(mask, row, X)).mean(0) for row in X[:20]]
        assert np.abs(fitted(X[:20], mask) - expected).mean() < 0.05
    np.testing.assert_allclose(fitted(X[0], np.eye(4)).sum(1), 1, rtol=1e-6)
    assert fitted(X[:0], np.ones(4)).shape == (0, 3)
    assert torch.equal(fitted(torch.tensor(X), torch.ones(4)), torch.tensor(fitted(X, np.ones(4))))


def test_explain_takes_a_surrogate(fitted):
    expected = by_definition(lambda mask: fitted(X[3], mask)[0], 4)
    np.testing.assert_allclose(explain(fitted, X[:5], batch_size=3).values[3], expected, atol=1e-6)


@pytest.mark.parametrize("paired", [True, False])
def test_fastshap_learns_the_values_and_knows_its_error(fitted, paired):
    f = FastSHAP(fitted, (32,), seed=0)
    f.fit(X[:900], X[900:932], epochs=25, paired=paired, learning_rate=0.01)
    e, truth = f.explain(X[900:932]), explain(fitted, X[900:932]).values
    assert f.error == pytest.approx(np.mean(list(map(relative_error, e.values, truth))), rel=1e-3)
    assert f.error < 0.05
    np.testing.assert_allclose(
        e.values.sum(1) + e.base_values, fitted(X[900:932], np.ones(4)), atol=1e-6
    )
    np.testing.assert_allclose(e.std_errors[0] ** 2, ((e.values - truth) ** 2).mean(0), rtol=1e-2)
    assert f.explain(X[:0]).values.shape == (0, 4, 3)


def test_regression_in_any_units():
    x, slopes = X * [1e-6, 1, 1e6, 1] + [0, 1e4, 0, 0], np.array([1e9, 2e3, -1e-3, 0])
    s = Surrogate(SMALL, seed=0).fit(lambda x: x @ slopes, x, epochs=30, learning_rate=0.02)
    f = FastSHAP(s, (32,), seed=0).fit(x, epochs=10, learning_rate=0.01)
    assert relative_error(f.explain(x).values, (x - x.mean(0)) * slopes) < 0.02


def test_one_probability_stays_within_0_and_1():
    s = Surrogate(SMALL, seed=0).fit(lambda x: x[:, 0] > 0, X, epochs=15, learning_rate=0.02)
    assert s([[9, 0, 0, 0], [-9, 0, 0, 0]], [1, 0, 0, 0]).round(2).tolist() == [1, 0]
    assert s(X[0], np.zeros(4))[0] == pytest.approx(0.5, abs=0.1)


def test_frames_are_encoded_and_hidden_cells_never_matter(rng):
    frame = animals(rng, 500)
    s = Surrogate(SMALL, seed=0).fit(animal_model, frame, epochs=40, learning_rate=0.02)
    truth = animal_model(frame)
    assert relative_error(s(frame, np.ones(6)) - truth.mean(), truth - truth.mean()) < 0.1
    odd, mask = frame.assign(bill=np.nan, island="Atlantis"), [0, 0, 1, 1, 1, 1]
    assert np.array_equal(s(odd, mask), s(frame, mask))
    assert np.isfinite(s(odd.assign(bill=np.inf), np.ones(6))).all()
    assert explain(s, frame.iloc[0]).feature_names == list(frame)
    with pytest.raises(ValueError, match="column 'bill' held numbers in training"):
        s(frame.assign(bill="long"), mask)
    with pytest.raises(ValueError, match=r"lacks \['year'\]"):
        s(frame.drop(columns="year"), mask)


def test_a_seed_fixes_training_with_any_threads(threads):
    def values(seed):
        s = Surrogate(SMALL, seed=seed).fit(classifier, X, epochs=1)
        return FastSHAP(s, (32,), seed=seed).fit(X, epochs=1).explain(X).values

    first = values(1)
    threads(3)
    assert np.array_equal(values(1), first)
    assert not np.allclose(values(2), first)


class Scripted:
    """A task whose weights are the number of epochs so far."""

    device = "cpu"

    def __init__(self, losses):
        self.network, self.losses, self.rates, self.weights = self, iter(losses), [], 0

    def epoch(self, generator, rate):
        self.rates.append(rate)
        self.weights += 1

    def validation_loss(self):
        return next(self.losses)

    def snapshot(self):
        return self.weights

    def restore(self, snapshot):
        self.weights = snapshot


def test_plateaus_halve_the_rate_and_the_best_epoch_is_kept():
    settings, losses = trainer.Settings(100, 1, 8.0, 6, False), [5, 6, 6, 3, 4, 4, 4, 4, 4, 4, 1]
    task = Scripted(losses)
    assert trainer.train("fit", task, settings, (0,)) == losses[:-1]
    assert (task.weights, task.rates) == (4, [8, 8, 8, 4, 4, 4, 2, 2, 1, 1])
    with pytest.warns(UserWarning, match="the loss was nan after epoch 3; keeping epoch 1"):
        trainer.train("fit", Scripted([1, 2, np.nan]), settings, (0,))
    with pytest.raises(ValueError, match="lower learning_rate"):
        trainer.train("fit", Scripted([np.nan]), settings, (0,))


@pytest.mark.parametrize(("players", "epochs"), [(14, 30), (150, 4)])
def test_the_error_is_estimated_from_a_share_of_the_fit(rng, monkeypatch, players, epochs):
    x, slopes = rng.normal(size=(1032, players)), 1 / np.arange(1, players + 1)
    s = Surrogate((16,), seed=0).fit(lambda x: np.tanh(x @ slopes), x, epochs=5, learning_rate=0.01)
    asked, worth = [], s._fitted.worth

    def counted(name, features, masks, rows=None):
        asked.append(len(masks))
        return worth(name, features, masks, rows)

    monkeypatch.setattr(s._fitted, "worth", counted)
    f = FastSHAP(s, (32,), seed=0).fit(x[32:], x[:32], epochs=epochs, learning_rate=0.01)
    assert sum(asked) < len(f.history) * 1000 * 32 / 10
    e, truth = f.explain(x[:32]), explain(s, x[:32], method="leverage", seed=0).values
    assert f.error == pytest.approx(np.mean([*map(relative_error, e.values, truth)]), rel=0.3)
    assert (e.std_errors**2).mean() == pytest.approx(((e.values - truth) ** 2).mean(), rel=0.3)


def test_ctrl_c_keeps_the_best_epoch(monkeypatch):
    expected = Surrogate(SMALL, seed=0).fit(classifier, X, epochs=2)
    measure, calls = Imitation.validation_loss, itertools.count(1)

    def interrupted(task):
        if next(calls) >= 3:
            raise KeyboardInterrupt
        return measure(task)

    monkeypatch.setattr(Imitation, "validation_loss", interrupted)
    with pytest.warns(UserWarning, match="interrupted; keeping epoch 2"):
        s = Surrogate(SMALL, seed=0).fit(classifier, X)
    assert np.array_equal(s(X, np.ones(4)), expected(X, np.ones(4)))
    with pytest.raises(KeyboardInterrupt):  # no epoch to keep
        Surrogate(SMALL).fit(classifier, X)


class Seeing(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(2, 4, 2, 2), nn.Flatten(), nn.Linear(16, 2))

    def forward(self, x, mask):
        assert x.shape[1:] == mask.shape[1:] == (1, 4, 4)
        assert not x[mask == 0].any()
        return self.layers(torch.cat([x, mask], 1))


def explainer_network():
    layers = nn.Flatten(), nn.BatchNorm1d(16), nn.Linear(16, 8), nn.Unflatten(1, (4, 2))
    return nn.Sequential(*layers)


def test_pytorch_modules_explain_pictures(tmp_path):
    torch.manual_seed(0)
    x, groups = torch.randn(700, 1, 4, 4), superpixels((4, 4), 2)

    def model(x):
        return torch.stack([x[:, 0, :2, :2].sum((1, 2)), -x[:, 0, 2:, :2].sum((1, 2))], 1)

    options = {"epochs": 12, "learning_rate": 0.03}
    s = Surrogate(groups=groups, network=Seeing(), seed=0).fit(model, x, **options)
    f = FastSHAP(s, network=explainer_network(), seed=0).fit(x, **options)
    expected = torch.zeros(700, 4, 2)
    expected[:, [0, 2], [0, 1]] = model(x)
    assert relative_error(f.explain(x).values, expected) < 0.05

    holed = x[:1].clone()
    holed[..., 0, 0] = torch.nan
    assert torch.equal(s(holed, [0, 1, 1, 1]), s(x[:1], [0, 1, 1, 1]))
    with pytest.raises(ValueError, match="returned NaN"):
        s(holed, [1, 1, 1, 1])

    f.save(path := tmp_path / "pictures")
    loaded = load(path, network=explainer_network(), surrogate_network=Seeing())
    assert torch.equal(loaded.explain(x).values, f.explain(x).values)
    with pytest.raises(ValueError, match="pass one like it as surrogate_network="):
        load(path)
    with pytest.raises(ValueError, match="not the one that was saved"):
        load(path, network=nn.Linear(2, 2), surrogate_network=Seeing())
    with pytest.raises(ValueError, match=r"must return a tensor of shape \(32, 4, 2\)"):
        FastSHAP(s, network=nn.Linear(4, 4)).fit(x)


def test_lazy_modules_train_and_load(tmp_path):
    class Lazy(nn.LazyLinear):
        cls_to_become = None

        def initialize_parameters(self, x, mask):
            super().initialize_parameters(torch.cat([x, mask], 1))

        def forward(self, x, mask):
            return super().forward(torch.cat([x, mask], 1))

    def explainer():
        return nn.Sequential(nn.LazyBatchNorm1d(), nn.LazyLinear(12), nn.Unflatten(1, (4, 3)))

    torch.manual_seed(0)
    s = Surrogate(network=Lazy(3), seed=0).fit(classifier, X, epochs=2)
    f = FastSHAP(s, network=explainer(), seed=0).fit(X, epochs=2)
    assert s.history[1] < s.history[0]
    assert f.history[1] < f.history[0]
    f.save(tmp_path / "f")
    loaded = load(tmp_path / "f", network=explainer(), surrogate_network=Lazy(3))
    assert np.array_equal(loaded.explain(X).values, f.explain(X).values)


def test_mistakes_are_named(fitted):
    refitted = Surrogate(SMALL).fit(classifier, X, epochs=1)
    stale = FastSHAP(refitted, (32,)).fit(X, epochs=1)
    refitted.fit(classifier, X, epochs=1)
    for mistake, message in [
        (lambda: Surrogate((0,)), "each of hidden is 0"),
        (lambda: Surrogate(network=classifier), "must be a torch.nn.Module"),
        (lambda: Surrogate(device="abacus"), "abacus"),
        (lambda: Surrogate()(X, np.ones(4)), "is not fitted"),
        (lambda: Surrogate().fit(lambda x: x, X, loss="kl"), "needs probabilities"),
        (lambda: Surrogate().fit(lambda x: x * np.nan, X), "the model returned NaN"),
        (lambda: Surrogate().fit(classifier, X, X[:, :3]), r"a row of x_val has shape \(3,\)"),
        (lambda: Surrogate().fit(classifier, X[:1]), "0 rows to train on"),
        (lambda: Surrogate().fit(classifier, X[:0]), "0 rows to train on"),
        (lambda: Surrogate().fit(classifier, X, epochs=0), "epochs is 0"),
        (lambda: fitted(X, np.ones((2, 4))), r"of shape \(1000, 4\) or \(4,\)"),
        (lambda: explain(fitted, X, X), "takes no background"),
        (lambda: FastSHAP(classifier), "must be a Surrogate"),
        (lambda: FastSHAP(fitted).explain(X), "the explainer is not fitted"),
        (lambda: FastSHAP(fitted).fit(X, samples=3), "must be even when paired"),
        (lambda: stale.explain(X), "the surrogate was fitted again"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            mistake()
