"""Explains a classifier of handwritten digits, with convolutional networks and superpixels.

    python examples/digits.py [--picture digits.png]

The defaults are for a quick look, and stop FastSHAP well short of its best: with 160 values for
each picture it learns slowly. Expect an error near 0.2, which more `--epochs` lower.

This needs PyTorch, scikit-learn and Matplotlib.
"""

import argparse

import numpy as np
import torch
from matplotlib import pyplot
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from torch import nn

from stook import shapley

SHAPE, SQUARE, PLAYERS, CLASSES, SHOWN = (1, 8, 8), 2, 16, 10, 5


def body(channels, width):
    """From a picture to `width` features, by way of a few for each superpixel."""
    layers = nn.Conv2d(channels, 12, SQUARE, stride=SQUARE), nn.ELU(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(12 * PLAYERS, width), nn.BatchNorm1d(width), nn.ReLU())


class SurrogateNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(body(2, 96), nn.Linear(96, CLASSES))

    def forward(self, x, mask):
        return self.layers(torch.cat([x, mask], dim=1))


def explainer_network():
    last = nn.Linear(256, PLAYERS * CLASSES)
    for weights in last.parameters():
        nn.init.zeros_(weights)  # most values are near 0, so start there
    layers = body(1, 256), nn.Linear(256, 256), nn.ReLU(), last
    return nn.Sequential(*layers, nn.Unflatten(1, (PLAYERS, CLASSES)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--picture", default="digits.png")
    parser.add_argument("--epochs", type=int, default=12, help="the most, for each network")
    parser.add_argument("--blends", type=int, default=6000, help="pictures to train them on")
    options = parser.parse_args()

    x, y = load_digits(return_X_y=True)
    x = np.float32(x / 16).reshape(-1, *SHAPE)
    x_train, x_test, y_train, y_test = train_test_split(x, y, test_size=0.1, random_state=0)
    classifier = LogisticRegression(max_iter=500).fit(x_train.reshape(-1, 64), y_train)

    def model(pictures):
        return classifier.predict_proba(pictures.reshape(-1, 64))

    # Neither network needs labels, so blends of two pictures are more to learn from.
    rng = np.random.default_rng(0)
    first, second = rng.choice(x_train, (2, options.blends))
    blends = first + np.float32(rng.random((options.blends, 1, 1, 1)) / 3) * (second - first)

    torch.manual_seed(0)
    groups = shapley.superpixels(SHAPE, SQUARE)
    surrogate = shapley.Surrogate(groups=groups, network=SurrogateNetwork(), seed=0)
    surrogate.fit(model, blends, x_test, epochs=options.epochs, learning_rate=0.003)
    explainer = shapley.FastSHAP(surrogate, network=explainer_network(), seed=0)
    explainer.fit(blends, x_test, epochs=options.epochs, batch_size=64, learning_rate=0.001)
    print(f"FastSHAP's error after {len(explainer.history)} epochs: {explainer.error:.3f}")

    explanations = {
        "FastSHAP": explainer.explain(x_test[:SHOWN]),
        "regression": shapley.explain(surrogate, x_test[:SHOWN], seed=0),
    }
    figure, axes = pyplot.subplots(2, SHOWN, figsize=(3.4 * SHOWN, 5.4), layout="constrained")
    for line, (name, explanation) in zip(axes, explanations.items(), strict=True):
        for row, ax in enumerate(line):
            explanation.plot(row, output=y_test[row], ax=ax)
            ax.set_title(f"{name}: why {y_test[row]}")
    figure.savefig(options.picture)
    print(f"wrote {options.picture}")


if __name__ == "__main__":
    main()
