"""Products over groups of unequal length."""

from __future__ import annotations

import itertools

import numpy as np

import stook
from stook.check.case import Inputs, Pairs, case


@case()
def segment_matmul(on: Inputs) -> Pairs:
    x, weights, ids = on.whole(90, 11), on.whole(7, 11, 18), on.skewed_ids(7, 90)
    wanted = np.einsum("ri,rio->ro", x, weights[ids])
    yield stook.segment_matmul(on(x), on(weights), on(ids)), wanted


@case(False, True)
def segment_attention(on: Inputs, causal: bool) -> Pairs:
    offsets, (q, k, v) = np.array([0, 1, 1, 20, 27]), on.normal(3, 27, 2, 9)
    wanted = np.empty(q.shape)
    for own in itertools.starmap(slice, itertools.pairwise(offsets)):
        powers = np.exp(np.einsum("ihw,jhw->hij", q[own], k[own], dtype=np.float64) / 3)
        powers = np.tril(powers) if causal else powers
        wanted[own] = np.einsum("hij,jhw->ihw", powers / powers.sum(2, keepdims=True), v[own])
    yield stook.segment_attention(*map(on, (q, k, v, offsets)), causal=causal), wanted
