"""Embedding batches of sentences with MiniLM: unpadded throughout, against the padded model.

It has the sizes of all-MiniLM-L6-v2 and random weights, so nothing is downloaded.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import stook
from stook.bench.suite import (
    SUM_TOLERANCE,
    Case,
    Contest,
    Group,
    Settings,
    Stream,
    Suite,
)

WIDTH, HEADS, LAYERS, WORDS, ROUNDS = 384, 12, 6, 30522, 5
BATCHES, QUICK_BATCH = [(32, 64), (16, 256)], (2, 8)  # sentences, and the tokens of the longest


def suite(settings: Settings) -> Suite:
    if not (settings.peers.torch and settings.peers.load("transformers")):
        return Suite([])
    name = "MiniLM, {} sentences of up to {} tokens"
    sizes = [QUICK_BATCH] if settings.quick else BATCHES
    cases = [Case(name.format(*each), _batches, settings, *each) for each in sizes]
    return Suite([Group("Sentence embeddings, where a third of the tokens are real", cases)])


def _batches(settings: Settings, sentences: int, longest: int) -> Stream:
    peers, rng = settings.peers, np.random.default_rng(longest)
    torch, library = peers.torch, peers.load("transformers")
    layers = 1 if settings.quick else LAYERS
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_attention_heads": HEADS}
    model = library.BertModel(library.BertConfig(num_hidden_layers=layers, **sizes))
    model.eval().requires_grad_(False)
    encoders = [_encoder(torch, layer) for layer in model.encoder.layer]

    def padded(tokens: Any, mask: Any) -> Any:
        hidden = model(input_ids=tokens, attention_mask=mask).last_hidden_state
        return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    def unpadded(tokens: Any, mask: Any) -> Any:
        tokens, indices, offsets, _ = stook.unpad(tokens, mask)
        x = model.embeddings(input_ids=tokens[None], position_ids=indices[None] % longest)[0]
        for encode in encoders:
            x = encode(x, offsets)
        return stook.segment_reduce(x, stook.Segments.from_offsets(offsets), reduce="mean")

    for _ in range(settings.rounds(ROUNDS)):
        rest = max(sentences * longest // 3 - longest - sentences + 1, 0)
        others = 1 + rng.multinomial(rest, rng.dirichlet(np.full(sentences - 1, 4)))
        is_real = np.arange(longest) < np.append(others, longest)[:, None]
        batch = peers.tensors(rng.integers(0, WORDS, is_real.shape), is_real.astype(np.int64))
        rivals = {"the padded model": partial(padded, *batch)}
        yield [Contest(padded(*batch), partial(unpadded, *batch), rivals, SUM_TOLERANCE)]


def _encoder(torch: Any, layer: Any) -> Callable[[Any, Any], Any]:
    def linear(*parts: Any, **options: Any) -> Callable[[Any], Any]:
        w = torch.cat([each.weight for each in parts])
        bias = torch.cat([each.bias for each in parts])
        packed = stook.pack(stook.matmul, torch.empty(256, w.shape[1]), w.T)
        return partial(stook.matmul, b=packed, bias=bias, **options)

    own, attended, fed = layer.attention.self, layer.attention.output, layer.output
    to_heads, from_heads = linear(own.query, own.key, own.value), linear(attended.dense)
    up, down = linear(layer.intermediate.dense, activation="gelu"), linear(fed.dense)

    def encode(x: Any, offsets: Any) -> Any:
        q, k, v = to_heads(x).view(len(x), 3, HEADS, -1).unbind(1)
        x = attended.LayerNorm(x + from_heads(stook.segment_attention(q, k, v, offsets).flatten(1)))
        return fed.LayerNorm(x + down(up(x)))

    return encode
