"""ResNet-18 inference on stook's convolutions, checked against PyTorch and timed beside it.

    pip install torch huggingface_hub safetensors
    python examples/resnet.py [--batch 1 16] [--weights model.safetensors]

Both sides get the same treatment: batch norm folded into the weights, and channels last.
"""

import argparse
import functools
import itertools
import statistics
import time

import numpy as np
import torch
from torch.nn import functional

import stook

MODEL = "timm/resnet18.a1_in1k"
BLOCKS = [(f"layer{stage}.{block}", 2 if stage > 1 and block == 0 else 1)
          for stage in range(1, 5) for block in range(2)]  # fmt: skip
TOLERANCE = 1e-4  # of the largest logit


def load(path):
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    return load_file(path or hf_hub_download(MODEL, "model.safetensors"))


def folded(state, name):
    """A convolution's weights, as (out, in, height, width), and bias, with its norm folded in."""
    norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
    scale = state[f"{norm}.weight"] / np.sqrt(state[f"{norm}.running_var"] + np.float32(1e-5))
    bias = state[f"{norm}.bias"] - scale * state[f"{norm}.running_mean"]
    return state[f"{name}.weight"] * scale[:, None, None, None], bias


def logits(ops, images):
    x = ops.pool(ops.conv(images, "conv1", 2, relu=True))
    for block, stride in BLOCKS:
        y = ops.conv(ops.conv(x, f"{block}.conv1", stride, relu=True), f"{block}.conv2", 1)
        x = ops.add_relu(y, x if stride == 1 else ops.conv(x, f"{block}.downsample.0", stride))
    return ops.classify(x)


class WithStook:
    """On NumPy arrays, in NHWC."""

    def __init__(self, state):
        self.state, self.layers = state, {}
        self.add_relu = stook.fuse(lambda y, x: stook.maximum(y + x, 0))
        self.largest = stook.fuse(lambda *taps: functools.reduce(stook.maximum, taps))

    def conv(self, x, name, stride, relu=False):
        if name not in self.layers:
            w, bias = folded(self.state, name)
            options = {"stride": stride, "padding": w.shape[2] // 2}
            packed = stook.pack(stook.conv2d, x, w.transpose(2, 3, 1, 0), **options)
            self.layers[name] = packed, bias, options
        packed, bias, options = self.layers[name]
        return stook.conv2d(x, packed, bias, activation="relu" if relu else None, **options)

    def pool(self, x):
        """3x3 maxima at stride 2. In the first row and column, a tap in the padding is left out."""
        out = np.empty_like(x[:, ::2, ::2])
        edge = slice(0, 1), [slice(0, 1), slice(1, 2)]
        rest = slice(1, None), [slice(1, -1, 2), slice(2, None, 2), slice(3, None, 2)]
        for (rows, downs), (columns, acrosses) in itertools.product((edge, rest), repeat=2):
            taps = [x[:, down, across] for down in downs for across in acrosses]
            self.largest(*taps, out=out[:, rows, columns])
        return out

    def classify(self, x):
        features = stook.mean(x, axis=(1, 2))
        return stook.matmul(features, self.state["fc.weight"].T, bias=self.state["fc.bias"])


class WithTorch:
    def __init__(self, state):
        self.state, self.layers = state, {}

    def conv(self, x, name, stride, relu=False):
        if name not in self.layers:
            w, bias = map(torch.from_numpy, folded(self.state, name))
            self.layers[name] = w.contiguous(memory_format=torch.channels_last), bias
        w, bias = self.layers[name]
        y = functional.conv2d(x, w, bias, stride, w.shape[2] // 2)
        return y.relu_() if relu else y

    def add_relu(self, y, x):
        return y.add_(x).relu_()

    def pool(self, x):
        return functional.max_pool2d(x, 3, 2, 1)

    def classify(self, x):
        w, bias = (torch.from_numpy(self.state[f"fc.{name}"]) for name in ("weight", "bias"))
        return functional.linear(x.mean((2, 3)), w, bias)


def milliseconds(runs, rounds=5):
    """Medians. The contenders take turns, each after a call that is not counted."""
    times = [[] for _ in runs]
    for _ in range(rounds):
        for run, own in zip(runs, times, strict=True):
            run()
            start = time.perf_counter()
            run()
            own.append(1e3 * (time.perf_counter() - start))
    return map(statistics.median, times)


@torch.inference_mode()
def compare(state, batch):
    images = np.random.default_rng(0).standard_normal((batch, 224, 224, 3), np.float32)
    ours = functools.partial(logits, WithStook(state), images)
    tensor = torch.from_numpy(images).permute(0, 3, 1, 2)
    theirs = functools.partial(logits, WithTorch(state), tensor)
    found, expected = ours(), theirs().numpy()
    difference = np.abs(found - expected).max() / np.abs(expected).max()
    if not difference <= TOLERANCE:
        raise SystemExit(f"the logits differ by {difference:.1e} of the largest")
    own, other = milliseconds([ours, theirs])
    print(
        f"batch {batch}: stook {own:.1f} ms, PyTorch {other:.1f} ms ({other / own:.2f}x); "
        f"logits differ by at most {difference:.1e} of the largest"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--weights", help=f"a local copy of {MODEL}'s model.safetensors")
    options = parser.parse_args()
    if min(options.batch) < 1:
        parser.error("a batch needs at least one image")
    torch.set_num_threads(stook.get_num_threads())
    try:
        state = load(options.weights)
    except Exception as error:  # the hub's client and the file's reader each have their own
        raise SystemExit(f"cannot load {options.weights or MODEL}: {error}") from None
    for batch in options.batch:
        compare(state, batch)


if __name__ == "__main__":
    main()
