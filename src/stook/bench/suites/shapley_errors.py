"""The suite `shapley`'s errors at both ends of the budget, and on text, beside shap's explainers.

STOOK_SENTIMENT names a Hugging Face classifier of text. Without it that figure is left out.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stook import shapley
from stook.bench.datasets import NDArray
from stook.bench.peers import Peers
from stook.bench.suite import Figure

LARGE_BUDGET = 8192
_FEW_ROWS, _MANY_ROWS = 3, 300  # one permutation's error varies tenfold from row to row
_SENTENCES = [
    "the plot is thin but acting superb",
    "not a bad way to spend time",
    "i never thought it would be dull",
]
_TEXT_CALLS, _TEXT_SEEDS = (20, 40), 8
_HIDDEN = "_"  # shap's text masker takes no empty token, so the model drops this one


def relative_error(found: Sequence[NDArray] | NDArray, truth: Sequence[NDArray] | NDArray) -> float:
    """The mean over rows of squared error over squared length."""
    rows = zip(found, truth, strict=True)
    return float(np.mean([np.square(a - b).sum() / np.square(b).sum() for a, b in rows]))


def probes(peers: Peers) -> dict[str, Callable[[], list[Figure]]]:
    if not (peers.load("sklearn") and (shap := peers.load("shap"))):
        return {}
    found = {
        "the smallest budget": lambda: _smallest_budget(shap),
        "the largest budget": lambda: _largest_budget(shap),
    }
    if name := os.environ.get("STOOK_SENTIMENT"):
        found["text"] = lambda: _text(shap, peers, name)
    return found


def _fitted(kind: str, players: int) -> tuple[Any, NDArray]:
    """A regressor, and its rows in float32's values, which are what trees compare."""
    from sklearn import datasets, ensemble, svm

    useful = min(players, 15)
    x, y = datasets.make_classification(
        1000, players, n_informative=useful, n_redundant=0, random_state=0
    )
    x = x.astype(np.float32).astype(np.float64)
    model = {
        "boosted trees": ensemble.GradientBoostingRegressor(
            max_depth=4, max_features=useful, random_state=0
        ),
        "a forest": ensemble.RandomForestRegressor(10, max_depth=8, random_state=0),
        "an SVM": svm.SVR(epsilon=0.4),
    }[kind]
    return model.fit(x, y), x


def _truth(shap: Any, model: Any, x: NDArray, background: NDArray) -> Any:
    if not hasattr(model, "estimators_"):
        return shapley.explain(model.predict, x, background, method="exact", progress=False).values
    trees = shap.TreeExplainer(model, background, feature_perturbation="interventional")
    return trees.shap_values(x, check_additivity=False)


def _smallest_budget(shap: Any) -> list[Figure]:
    figures = []
    kinds = ("an SVM", 8), ("a forest", 16), ("boosted trees", 30), ("boosted trees", 100)
    for kind, players in kinds:
        model, rows = _fitted(kind, players)
        x, baseline, budget = rows[:_MANY_ROWS], rows[-1:], 2 * players
        truth = _truth(shap, model, x, baseline)
        peer = shap.PermutationExplainer(model.predict, baseline, seed=0)
        theirs = relative_error(peer(x, max_evals=budget + 2, silent=True).values, truth)
        found = shapley.explain(model.predict, x, baseline, budget=budget, seed=0, progress=False)
        ours = relative_error(found.values, truth)
        measured = f"{ours:.2g}, {ours / theirs:.2f} of PermutationExplainer's"
        title = f"{kind}, {players} features: error at {budget} coalitions"
        figures.append(Figure(title, measured))
    return figures


def _largest_budget(shap: Any) -> list[Figure]:
    figures, options = [], dict[str, Any](budget=LARGE_BUDGET, seed=0, progress=False)
    for players, others in (20, 1), (30, 1), (30, 10), (100, 1):
        model, rows = _fitted("boosted trees", players)
        x, background = rows[:_FEW_ROWS], rows[-others:]
        found = shapley.explain(model.predict, x, background, **options)
        error = relative_error(found.values, _truth(shap, model, x, background))
        title = f"boosted trees, {players} features, background of {others}"
        figures.append(Figure(f"{title}: error at {LARGE_BUDGET} coalitions", f"{error:.1e}"))
    return figures


def _text(shap: Any, peers: Peers, name: str) -> list[Figure]:
    if (transformers := peers.load("transformers")) is None:
        return []
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    network = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    known: dict[str, float] = {}  # the exact values ask for every text that the others will
    asked: list[str] = []

    def log_odds(given: Sequence[str]) -> NDArray:
        texts = [" ".join(text.replace(_HIDDEN, " ").split()) for text in given]
        if new := sorted(set(texts) - set(known)):
            with peers.torch.no_grad():
                logits = network(**tokenizer(new, padding=True, return_tensors="pt")).logits
            known.update(zip(new, (logits[:, 1] - logits[:, 0]).tolist(), strict=True))
        asked.extend(texts)
        return np.array([known[text] for text in texts])

    def ours(**options: Any) -> Any:
        return shapley.explain(log_odds, _SENTENCES, check=False, progress=False, **options).values

    figures, truth = [], ours(method="exact")
    peer = shap.Explainer(log_odds, shap.maskers.Text(r"\s+", mask_token=_HIDDEN))
    for most in _TEXT_CALLS:
        asked.clear()
        theirs = relative_error(peer(_SENTENCES, max_evals=most, silent=True).values, truth)
        calls = len(asked) // len(_SENTENCES)
        runs = [ours(budget=calls - 2, seed=seed) for seed in range(_TEXT_SEEDS)]
        error = np.mean([relative_error(run, truth) for run in runs])
        measured = f"{error:.2g}, {error / theirs:.2f} of shap's text explainer's"
        figures.append(Figure(f"seven words: error at {calls} calls of the model", measured))
    return figures
