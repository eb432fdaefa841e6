"""Measures the pictures in docs/schedules.md on this machine.

pip install matplotlib
python examples/schedules.py [FOLDER]
"""

import functools
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from rich.progress import track

import stook
from stook.bench.harness import race
from stook.bench.limits import fma_peak

VECTORS, PIXELS = (1, 2, 4, 8), (1, 2, 3, 4, 5, 6, 8, 10)
LANES = stook.vector_width(np.float32)

rng = np.random.default_rng(0)
x = rng.standard_normal((5, 82, 102, 128), np.float32)
w, bias = rng.standard_normal((3, 3, 128, 128), np.float32), rng.standard_normal(128, np.float32)
layer = functools.partial(stook.conv2d, w=w, bias=bias, activation="relu")


def over_channels(vectors, pixels):
    schedule = stook.Schedule().split("c", "co", "ci", vectors * LANES)
    return schedule.split("x", "xo", "xi", pixels).vectorize("ci")


def over_x(vectors, rows):
    schedule = stook.Schedule().split("x", "xo", "xi", vectors * LANES)
    return schedule.split("y", "yo", "yi", rows).vectorize("xi")


def shares_of_peak(images, options):
    """Each call's speed over the FMA peak's, timed in the same turns."""
    runs = {name: functools.partial(layer, images, **own) for name, own in options.items()}
    expected = layer(images, algorithm="direct")
    for run in runs.values():
        np.testing.assert_allclose(run(), expected, atol=1e-4 * expected.max())
    peak = fma_peak(expected.size * w[..., 0].size, expected.dtype)
    times = race(runs | {"peak": peak.burst})
    return {name: times["peak"] * peak.bursts / times[name] for name in runs}


def draw_tiles(path):
    tiles = [(vectors, pixels) for vectors in VECTORS for pixels in PIXELS]
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    axes, shares = figure.subplots(), []
    for tile in track(tiles, "tile shapes", auto_refresh=False):
        options = {"schedule": over_channels(*tile)}
        shares.append(shares_of_peak(x[:1, :22], {"tile": options})["tile"])
        plan = stook.plan(layer, x, **options)
        spills = "\nspills" * ("the tile spills" in str(plan))
        label = f"{shares[-1]:.0%}\n{plan.loads_per_fma:.2f}{spills}"
        place = PIXELS.index(tile[1]), VECTORS.index(tile[0])
        axes.text(*place, label, ha="center", va="center", color="kw"[shares[-1] > 0.6])
    axes.imshow(np.reshape(shares, (len(VECTORS), -1)), cmap="Blues", vmin=0, vmax=1, aspect="auto")
    axes.set_xticks(range(len(PIXELS)), PIXELS)
    axes.set_yticks(range(len(VECTORS)), VECTORS)
    axes.set(xlabel="height: pixels along x", ylabel=f"width: vectors of {LANES} channels")
    axes.set_title("Share of the FMA peak, and loads per FMA, for each tile")
    figure.savefig(path, dpi=110)


def draw_schedules(path):
    options = {
        "(b) 4 vectors of x, by 5 y": {"schedule": over_x(4, 5)},
        "(a) 4 vectors of c, by 5 x": {"schedule": over_channels(4, 5)},
        "2 vectors of c, by 5 x": {"schedule": over_channels(2, 5)},
        "the default, direct": {"algorithm": "direct"},
        "the default, auto (Winograd)": {},
    }
    shares = shares_of_peak(x, options)
    figure = Figure(figsize=(8, 2.8), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(shares), [100 * s for s in shares.values()]), fmt=" %.0f%%")
    axes.axvline(100, color="silver", linewidth=1, zorder=0)
    axes.margins(x=0.1)
    axes.invert_yaxis()
    axes.set(title="The reference layer", xlabel="% of the FMA peak, counting direct products")
    figure.savefig(path, dpi=110)
    print(*(f"{share:4.0%} {name}" for name, share in shares.items()), sep="\n")


if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else ".")
    folder.mkdir(parents=True, exist_ok=True)
    draw_tiles(folder / "tiles.png")
    draw_schedules(folder / "schedules.png")
