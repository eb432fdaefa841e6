"""Runs a transformer's feed-forward layer on the real tokens alone, with `unpad` and `pad`.

    python examples/skip_padding.py [BATCH]

The layer treats each token on its own, so whatever it spends on padding is wasted.
"""

import sys
import time

import torch

import stook

LENGTH, WIDTH = 128, 256


def padded(layer, x, mask):
    return layer(x) * mask[..., None]


def unpadded(layer, x, mask):
    tokens, indices, _, _ = stook.unpad(x, mask)
    return stook.pad(layer(tokens), indices, mask.shape)


def step(forward, layer, x, mask):
    times = []
    for _ in range(7):
        start = time.perf_counter()
        loss = forward(layer, x, mask).square().sum() / mask.sum()
        torch.autograd.grad(loss, (x, *layer.parameters()))
        times.append(time.perf_counter() - start)
    return sorted(times)[3], loss.item()


if __name__ == "__main__":
    torch.manual_seed(0)
    batch, nn = int(sys.argv[1]) if sys.argv[1:] else 32, torch.nn
    layer = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
    x = torch.randn(batch, LENGTH, WIDTH, requires_grad=True)
    mask = torch.arange(LENGTH) < torch.randint(8, LENGTH + 1, (batch, 1))
    print(f"{mask.float().mean():.0%} of the tokens are real")
    results = {forward.__name__: step(forward, layer, x, mask) for forward in (padded, unpadded)}
    for name, (seconds, loss) in results.items():
        print(f"{name:<12}{seconds * 1e3:8.1f} ms forward and backward, loss {loss:.4f}")
    print(f"{results['padded'][0] / results['unpadded'][0]:.2f}x")
