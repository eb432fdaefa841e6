"""The suite `shapley`: `explain` beside shap, and FastSHAP's training beside PyTorch.

STOOK_CENSUS names UCI's adult.data. Without it the table is a synthetic one like it.
"""

from __future__ import annotations

import cProfile
import functools
import itertools
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import stook
from stook import shapley
from stook.bench import census
from stook.bench.datasets import NDArray
from stook.bench.harness import OURS, race
from stook.bench.suite import Case, Contest, Figure, Group, Run, Settings, Suite
from stook.bench.suites import shapley_errors
from stook.bench.suites.shapley_errors import relative_error
from stook.shapley.data.rows import Rows
from stook.shapley.fastshap.networks import Perceptron, generator_on
from stook.shapley.fastshap.surrogate import fitted_of
from stook.shapley.fastshap.tasks import Attribution

BACKGROUND, BUDGET, SMALL_BUDGET, SEEDS = 50, 512, 96, 5
EPOCHS, SAMPLES = 4, 32
_QUICK_ROWS = 2000
_STEPS = 32  # timed for the sampler's share
_WIDE = {30: 256, 100: 512}  # players, and their budget
_TRUTH_BUDGET = 1 << 15  # stands in for exact values where there are too many players


def suite(settings: Settings) -> Suite:
    bench = Bench(settings)
    cases = [
        Case(f"{rows} rows of {players} features", bench.speed, rows, players)
        for rows, players in settings.some([(4, 12), (1, 12), (32, 12), (16, 30)])
    ]
    title = f"explain, a cheap model, {BACKGROUND} background rows, budget {BUDGET}"
    probes: dict[str, Callable[[], list[Figure]]] = {}
    if settings.peers.load("sklearn"):  # for the boosted trees that are explained
        probes["accuracy"] = bench.accuracy
    if probes and not settings.quick:
        probes["accuracy with more players"] = bench.accuracy_with_more_players
        probes |= shapley_errors.probes(settings.peers)
        probes["repeated rows"] = bench.repeated_rows
        probes["FastSHAP's epochs"] = bench.training
        probes["FastSHAP converged"] = bench.converged
    if not settings.quick:
        probes["the sampler's share"] = bench.sampler_shares
        probes["FastSHAP's closing check"] = bench.closing_check
    return Suite([Group(title, cases)], probes)


class Bench:
    def __init__(self, settings: Settings) -> None:
        self._peers, self._quick = settings.peers, settings.quick
        path = os.environ.get("STOOK_CENSUS")
        self._title = "census" if path else "synthetic census"
        data = census.read(Path(path)) if path else census.synthetic()
        self._data = census.Census(*(a[:_QUICK_ROWS] for a in data)) if self._quick else data

    def _trees(self, x: NDArray, labels: NDArray) -> Any:
        """Boosted trees' `predict_proba`."""
        from sklearn.ensemble import HistGradientBoostingClassifier

        trees = HistGradientBoostingClassifier(max_iter=20 if self._quick else 100, random_state=0)
        return trees.fit(x, labels).predict_proba

    @functools.cached_property
    def _model(self) -> Any:
        return self._trees(self._data.train, self._data.labels)

    def _with_shap(self, model: Any, background: NDArray, budget: int) -> Any:
        """`run(x, seed)`, or None without shap."""
        if (shap := self._peers.load("shap")) is None:
            return None
        explainer = shap.KernelExplainer(model, background)

        def run(x: NDArray, seed: int) -> Any:
            np.random.seed(seed)  # noqa: NPY002 - shap's only seed
            return explainer.shap_values(x, nsamples=budget, l1_reg=False, silent=True)

        return run

    def speed(self, rows: int, players: int) -> Contest:
        rng = np.random.default_rng(players)
        x, background = np.split(rng.standard_normal((rows + BACKGROUND, players)), [rows])
        slopes = rng.standard_normal(players) / np.sqrt(players)

        def model(x: NDArray) -> Any:
            return 1 / (1 + np.exp(x @ slopes))

        def ours(budget: int = BUDGET, method: str = "auto") -> Any:
            options: Any = {"budget": budget, "method": method, "seed": 0, "progress": False}
            return shapley.explain(model, x, background, **options).values

        theirs = self._with_shap(model, background, BUDGET)
        rivals: dict[str, Run] = {"shap.KernelExplainer": lambda: theirs(x, 0)} if theirs else {}
        return Contest(ours(8 * BUDGET, "leverage"), ours, rivals, tolerance=0.05)

    def accuracy(self) -> list[Figure]:
        x, means = self._data.test[: 4 if self._quick else 100], self._data.train.mean(0)[None]
        title = f"{self._title}: error at {SMALL_BUDGET} coalitions"
        return self._errors(title, self._model, x, means, SMALL_BUDGET)

    def accuracy_with_more_players(self) -> list[Figure]:
        from sklearn.datasets import make_classification

        figures = []
        for players, budget in _WIDE.items():
            x, labels = make_classification(2000, players, n_informative=15, random_state=0)
            title = f"trees on {players} synthetic features: error at {budget} coalitions"
            figures += self._errors(title, self._trees(x, labels), x[:10], x.mean(0)[None], budget)
        return figures

    def _errors(
        self, title: str, classifier: Any, x: NDArray, baseline: NDArray, budget: int
    ) -> list[Figure]:
        seeds = 1 if self._quick else SEEDS

        def model(rows: NDArray) -> Any:
            return classifier(rows)[:, 1]

        def mean_error(run: Callable[[int], NDArray]) -> float:
            return float(np.mean([relative_error(run(seed), truth) for seed in range(seeds)]))

        explain = functools.partial(shapley.explain, model, x, baseline, progress=False)
        truth = explain(method="leverage", budget=_TRUTH_BUDGET, seed=SEEDS).values
        theirs = self._with_shap(model, baseline, budget)
        rival = mean_error(functools.partial(theirs, x)) if theirs else None
        figures = []
        for method in ("auto", "leverage", "kernel"):
            runs = [explain(method=method, budget=budget, seed=seed) for seed in range(seeds)]
            error = mean_error([run.values for run in runs].__getitem__)
            covered = np.mean([abs(r.values - truth) <= 1.96 * r.std_errors + 1e-12 for r in runs])
            share = f", {error / rival:.2f} of shap's" if rival else ""
            measured = f"{error:.2g}{share}; {covered:.0%} in 1.96 SE"
            figures.append(Figure(f"{title}, {method}", measured))
        return figures

    def repeated_rows(self) -> list[Figure]:
        from sklearn.ensemble import RandomForestClassifier

        data, asked = self._data, list[int]()
        forest = RandomForestClassifier(random_state=0).fit(data.train[:5000], data.labels[:5000])

        def model(rows: NDArray) -> Any:
            asked.append(len(rows))
            return forest.predict_proba(rows)[:, 1]

        x, background = data.test[:8], data.train[:BACKGROUND]
        start, found = time.perf_counter(), shapley.explain(model, x, background, progress=False)
        measured = (
            f"{(time.perf_counter() - start) / len(x) * 1e3:.0f} ms and {sum(asked) // len(x):,} "
            f"rows of the model; standard errors up to {found.std_errors.max():.1g}"
        )
        return [Figure(f"{self._title}: one row of a random forest, by default", measured)]

    def closing_check(self) -> list[Figure]:
        figures = []
        for players in (12, 2000):
            x = np.random.default_rng(0).standard_normal((1000, players))
            surrogate = shapley.Surrogate(device=self._peers.device, seed=0)
            surrogate.fit(lambda x: x[:, :5].sum(axis=1), x, epochs=1, progress=False)
            explainer = shapley.FastSHAP(surrogate, seed=0)
            explainer.fit(x, epochs=1, progress=False)  # compiles
            profile = cProfile.Profile()
            profile.runcall(explainer.fit, x, epochs=EPOCHS, progress=False)
            seconds = {e.code: e.totaltime for e in profile.getstats()}
            check, whole = seconds[shapley.FastSHAP._check.__code__], max(seconds.values())
            title = f"the closing check's share of a fit: {players} features, {EPOCHS} epochs"
            figures.append(Figure(title, f"{check / whole:.0%} of {whole:.2f} s"))
        return figures

    def _surrogate(self, **options: Any) -> shapley.Surrogate:
        surrogate = shapley.Surrogate(device=self._peers.device, seed=0)
        data = self._data
        return surrogate.fit(self._model, data.train, data.validation, progress=False, **options)

    def _explainer(self, surrogate: shapley.Surrogate, **options: Any) -> shapley.FastSHAP:
        explainer, data = shapley.FastSHAP(surrogate, seed=0), self._data
        return explainer.fit(data.train, data.validation, progress=False, **options)

    def _plain(self, train: NDArray, validation: NDArray) -> Any:
        if self._peers.torch is None:
            return None
        from stook.bench.plain_fastshap import PlainFastSHAP

        device = self._peers.device if self._peers.on_cuda else "cpu"
        return PlainFastSHAP(train, validation, device)

    def training(self) -> list[Figure]:
        """Whole calls of `fit`, with their set-up and validation, over their epochs."""
        epochs, x = 1 if self._quick else EPOCHS, (self._data.train, self._data.validation)
        plain, surrogate = self._plain(*x), self._surrogate(epochs=epochs)
        # Each side asks the trees once for each row. That is no part of an epoch.
        answers = {len(rows): self._model(rows) for rows in x}

        def model(rows: NDArray) -> Any:
            return answers[len(rows)]

        def fit_surrogate() -> float:
            fresh = shapley.Surrogate(device=self._peers.device, seed=0)
            return min(fresh.fit(model, *x, epochs=epochs, check=False, progress=False).history)

        def fit_explainer() -> float:
            return min(self._explainer(surrogate, epochs=epochs).history)

        theirs = plain and functools.partial(plain.fit_surrogate, model, x, epochs)
        figures = [self._epoch("surrogate", fit_surrogate, theirs, epochs)]
        if plain:
            plain.adopt_surrogate(fitted_of("bench", surrogate).network.arrays()["weights"])
            theirs = functools.partial(plain.fit_explainer, epochs)
        return [*figures, self._epoch("explainer", fit_explainer, theirs, epochs)]

    def _epoch(self, network: str, ours: Run, theirs: Run | None, epochs: int) -> Figure:
        losses: dict[str, float] = {}
        runs = {OURS: ours} | ({"PyTorch": theirs} if theirs else {})

        def note_loss(name: str) -> None:
            losses[name] = runs[name]()

        seconds = race({n: functools.partial(note_loss, n) for n in runs}, True, self._peers.forms)
        sides = [f"{seconds[n] / epochs * 1e3:.0f} ms, loss {losses[n]:.3g}" for n in runs]
        measured = " against PyTorch's ".join(sides)
        ratio = f"{seconds['PyTorch'] / seconds[OURS]:.1f}x: " if theirs else ""
        title = f"{self._title}: an epoch of the {network}"
        return Figure(title, ratio + measured)

    def converged(self) -> list[Figure]:
        start, surrogate, x = time.perf_counter(), self._surrogate(), self._data.test[:100]
        explainer = self._explainer(surrogate)
        seconds = time.perf_counter() - start
        truth = shapley.explain(surrogate, x, method="exact", progress=False).values
        error = relative_error(explainer.explain(x).values, truth)
        measured = (
            f"{error:.4f} (it reports {explainer.error:.4f}) after {len(surrogate.history)} and "
            f"{len(explainer.history)} epochs, {seconds:.0f} s"
        )
        return [Figure(f"{self._title}: FastSHAP's error, converged", measured)]

    def sampler_shares(self) -> list[Figure]:
        figures, device = [], self._peers.device
        for players, batch in itertools.product((12, 192), (32, 64, 128)):
            x = np.random.default_rng(0).standard_normal((_STEPS * batch, players))
            surrogate = shapley.Surrogate(device=device, seed=0)
            surrogate.fit(lambda x: stook.softmax(x[:, :2]), x, epochs=1, progress=False)
            network = Perceptron((players, 128, 128, 2 * players), "relu", device, (0,))
            parts = Rows(x), Rows(x[:1])
            task = Attribution(
                fitted_of("bench", surrogate), network, parts, batch, SAMPLES, True, (0,)
            )
            generator = generator_on(device, (0,))
            runs: dict[str, Run] = {
                OURS: functools.partial(task.epoch, generator, 1e-3),
                "masks": functools.partial(
                    generator.shapley_masks, batch * SAMPLES, players, paired=True
                ),
            }
            seconds = race({name: self._peers.finished(run) for name, run in runs.items()})
            step = seconds[OURS] / _STEPS
            measured = f"{seconds['masks'] / step:.1%} of {step * 1e6:.0f} us"
            title = f"the sampler's share of a step: {players} features, batch {batch}"
            figures.append(Figure(title, measured))
        return figures
