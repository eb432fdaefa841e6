"""Explains an income classifier with FastSHAP, and checks it against exact Shapley values.

    python examples/census.py adult.data [--picture census.png] [--device opencl]

adult.data is the Adult table of the UCI Machine Learning Repository (Becker and Kohavi, 1996).
This needs pandas, scikit-learn and Matplotlib.
"""

import argparse
import sys
import time
from contextlib import contextmanager

import numpy as np
import pandas as pd
from matplotlib import pyplot
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import train_test_split

from stook import shapley

NUMBERS = ["age", "years of education", "capital gain", "capital loss", "hours a week"]
COLUMNS = [
    *("age", "employer", "weight", "education", "years of education", "marital status"),
    *("occupation", "relationship", "race", "sex", "capital gain", "capital loss"),
    *("hours a week", "country", "income"),
]


def read(path):
    """Text and missing values stay as they are: stook encodes them for its networks."""
    try:
        table = pd.read_csv(path, header=None, skipinitialspace=True, na_values="?")
        table = table.dropna(how="all").set_axis(COLUMNS, axis=1)
        x = table.drop(columns=["weight", "education", "income"])
        x = x.astype({name: float if name in NUMBERS else "category" for name in x})
        return x, table["income"].str.startswith(">")
    except (OSError, ValueError) as error:
        sys.exit(f"cannot read {path} as adult.data (15 fields, commas, no header): {error}")


@contextmanager
def timed(what):
    start = time.perf_counter()
    yield
    print(f"{time.perf_counter() - start:7.3f} s  {what}")


def error(found, exact):
    squares = ((found.values - exact.values) ** 2).sum(axis=1)
    return np.mean(squares / (exact.values**2).sum(axis=1))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", help="UCI's adult.data")
    parser.add_argument("--picture", default="census.png")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--epochs", type=int, default=100, help="the most, for each network")
    options = parser.parse_args()

    x, y = read(options.path)
    x_train, x_test, y_train, y_test = train_test_split(x, y, test_size=0.2, random_state=0)
    x_train, x_val, y_train, _ = train_test_split(x_train, y_train, test_size=0.2, random_state=0)
    with timed("boosted trees"):
        trees = HistGradientBoostingClassifier(random_state=0).fit(x_train, y_train)

    def model(rows):
        return trees.predict_proba(rows)[:, 1]

    with timed("surrogate"):
        surrogate = shapley.Surrogate(device=options.device, seed=0)
        surrogate.fit(model, x_train, x_val, epochs=options.epochs)
    with timed("explainer"):
        explainer = shapley.FastSHAP(surrogate, seed=0).fit(x_train, x_val, epochs=options.epochs)
    with timed(f"FastSHAP's values for {len(x_test)} rows"):
        everyone = explainer.explain(x_test)
    some = x_test.iloc[:100]
    with timed(f"exact values for {len(some)} rows"):
        exact = shapley.explain(surrogate, some, method="exact")
    with timed("the same from 96 coalitions a row"):
        sampled = shapley.explain(surrogate, some, budget=96, seed=0)

    fast = explainer.explain(some)
    print(f"\nthe trees' accuracy: {trees.score(x_test, y_test):.3f}")
    print(f"FastSHAP's error: {error(fast, exact):.4f} (it reports {explainer.error:.4f})")
    print(f"the error from 96 coalitions: {error(sampled, exact):.5f}")

    figure, axes = pyplot.subplots(1, 3, figsize=(17, 5), layout="constrained")
    everyone.plot(ax=axes[0])
    exact.plot(int(model(some).argmax()), ax=axes[1])
    axes[2].scatter(exact.values, fast.values, s=6)
    axes[2].axline((0, 0), slope=1, color="grey", linewidth=0.8)
    axes[2].set(xlabel="exact", ylabel="FastSHAP", title=f"{len(some)} rows")
    figure.savefig(options.picture)
    print(f"wrote {options.picture}")


if __name__ == "__main__":
    main()
