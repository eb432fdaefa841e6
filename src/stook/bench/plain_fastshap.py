"""The peer of `Surrogate.fit` and `FastSHAP.fit`: the same training, plainly in PyTorch.

It has vectorised samplers, the fused Adam, no DataLoader, and what never changes computed once.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from stook.bench.datasets import NDArray

HIDDEN, SAMPLES = (128, 128), 32


def perceptron(inputs: int, outputs: int, activation: type[nn.Module]) -> nn.Sequential:
    layers: list[nn.Module] = []
    for sizes in itertools.pairwise((inputs, *HIDDEN, outputs)):
        layers += nn.Linear(*sizes), activation()
    return nn.Sequential(*layers[:-1])


class PlainFastSHAP:
    def __init__(self, train: NDArray, validation: NDArray, device: str) -> None:
        mean, scale = train.mean(axis=0), train.std(axis=0)
        self._train, self._validation = (
            torch.tensor((x - mean) / scale, dtype=torch.float32, device=device)
            for x in (train, validation)
        )
        self._device, self._players = device, train.shape[1]
        sizes = torch.arange(1, self._players, device=device)
        self._size_shares = 1 / (sizes * (self._players - sizes))
        self._surrogate = perceptron(2 * self._players, 2, nn.ELU).to(device)

    def uniform_masks(self, rows: int) -> Tensor:
        draws = torch.rand(rows, self._players + 1, device=self._device)
        return (draws[:, 1:] > draws[:, :1]).float()

    def shapley_masks(self, rows: int) -> Tensor:
        """(rows, samples, players), in pairs."""
        pairs = rows * SAMPLES // 2
        sizes = torch.multinomial(self._size_shares, pairs, replacement=True) + 1
        ranks = torch.rand(pairs, self._players, device=self._device).argsort(dim=1)
        masks = (ranks < sizes[:, None]).float()
        return torch.stack([masks, 1 - masks], dim=1).view(rows, SAMPLES, self._players)

    def _logits(self, x: Tensor, masks: Tensor) -> Tensor:
        logits: Tensor = self._surrogate(torch.cat([x * masks, masks], dim=-1))
        return logits

    def fit_surrogate(self, model: Callable[[NDArray], NDArray], x: Any, epochs: int) -> float:
        """`x` is the training and the validation rows as the model takes them."""
        torch.manual_seed(0)
        self._surrogate = perceptron(2 * self._players, 2, nn.ELU).to(self._device)
        train, held_out = (torch.tensor(model(each), device=self._device).float() for each in x)
        masks = self.uniform_masks(len(held_out))

        def loss(x: Tensor, masks: Tensor, targets: Tensor) -> Tensor:
            guess = self._logits(x, masks).log_softmax(dim=1)
            return nn.functional.kl_div(guess, targets, reduction="batchmean")

        return self._fit(
            self._surrogate,
            lambda rows: loss(self._train[rows], self.uniform_masks(len(rows)), train[rows]),
            lambda: loss(self._validation, masks, held_out),
            64,
            epochs,
        )

    def fit_explainer(self, epochs: int) -> float:
        torch.manual_seed(0)
        players = self._players
        explainer = perceptron(players, 2 * players, nn.ReLU).to(self._device)

        @torch.no_grad()
        def worth(x: Tensor, masks: Tensor) -> Tensor:
            return self._logits(x, masks).softmax(dim=-1)

        base = worth(self._train[:1], torch.zeros_like(self._train[:1]))
        train, held_out = (
            worth(x, torch.ones_like(x)) - base for x in (self._train, self._validation)
        )
        masks = self.shapley_masks(len(held_out))
        worths = worth(self._validation[:, None], masks)

        def loss(x: Tensor, totals: Tensor, masks: Tensor, worths: Tensor) -> Tensor:
            values = explainer(x).view(-1, players, 2)
            values = values + (totals - values.sum(dim=1))[:, None] / players
            return 2 * nn.functional.mse_loss(base + masks @ values, worths)

        def step(rows: Tensor) -> Tensor:
            x, masks = self._train[rows], self.shapley_masks(len(rows))
            return loss(x, train[rows], masks, worth(x[:, None], masks))

        return self._fit(
            explainer, step, lambda: loss(self._validation, held_out, masks, worths), 32, epochs
        )

    def adopt_surrogate(self, weights: NDArray) -> None:
        """Stook's, so that the two explainers' losses can be compared."""
        flat, start = torch.tensor(weights), 0
        for layer in self._surrogate.modules():
            if isinstance(layer, nn.Linear):
                size = (layer.in_features + 1) * layer.out_features
                matrix = flat[start : start + size].view(-1, layer.out_features)
                layer.load_state_dict({"weight": matrix[:-1].T, "bias": matrix[-1]})
                start += size

    def _fit(
        self,
        network: nn.Module,
        step: Callable[[Tensor], Tensor],
        validate: Callable[[], Tensor],
        batch: int,
        epochs: int,
    ) -> float:
        """The lowest validation loss."""
        optimiser = torch.optim.Adam(network.parameters(), lr=1e-3, fused=True)
        losses = []
        for _ in range(epochs):
            order = torch.randperm(len(self._train), device=self._device)
            for rows in order[: len(order) - len(order) % batch].view(-1, batch):
                optimiser.zero_grad()
                step(rows).backward()
                optimiser.step()
            with torch.no_grad():
                losses.append(float(validate()))
        return min(losses)
