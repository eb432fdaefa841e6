"""`segment_matmul` and `segment_attention`."""

# mypy: no-warn-return-any
from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np

from stook.core.annotations import ArrayLike, Kind
from stook.core.autograd import autocast
from stook.core.dispatch import invoke
from stook.core.operation import Array
from stook.core.public import public
from stook.dense.ragged.attention.operation import SEGMENT_ATTENTION
from stook.dense.ragged.matmul.operation import SEGMENT_MATMUL
from stook.formula.promotion import rules_for
from stook.indexing.ids import Segments

_NO_BIAS = np.zeros(())


def segment_matmul(
    x: ArrayLike[Kind],
    weights: ArrayLike[Kind],
    ids: Array | Segments,
    *,
    bias: Array | None = None,
    activation: str | None = None,
) -> Kind:
    """Each row times its group's matrix: activation(x[i] @ weights[ids[i]] + bias[ids[i]]).

    >>> weights = np.array([[[1.0], [1.0]], [[1.0], [-1.0]]])
    >>> stook.segment_matmul([[3.0, 2.0], [3.0, 2.0], [5.0, 1.0]], weights, [1, 0, 1]).tolist()
    [[1.0], [5.0], [4.0]]

    This is the grouped GEMM of a mixture of experts or a relational graph network.

    Args:
        x: The rows, of shape (rows, in).
        weights: A matrix for each group, of shape (groups, in, out).
        ids: The group of each row, in any order; or a `Segments`.
        bias: Of shape (groups, out), or (out,) for all groups.
        activation: None, "relu", "elu", "gelu", "silu" or "tanh", which is applied after the bias.
    """
    if isinstance(ids, Segments):
        return _matmul(x, weights, bias, ids._packed, (ids._count, ids._segments), activation)
    return _matmul(x, weights, bias, ids, None, activation)


@public
def _matmul(
    x: Array, w: Array, bias: Array | None, ids: Array, sizes: Any, activation: str | None
) -> Array:
    given = autocast.cast("segment_matmul", "lower", (x, w) if bias is None else (x, w, bias))
    options = bias is not None, activation, sizes, rules_for(x, w)
    return invoke(SEGMENT_MATMUL, options, (*(*given, _NO_BIAS)[:3], ids))


@public
def segment_attention(
    q: ArrayLike[Kind],
    k: ArrayLike[Kind],
    v: ArrayLike[Kind],
    offsets: Array,
    *,
    key_offsets: Array | None = None,
    causal: bool = False,
    scale: float | None = None,
) -> Kind:
    """softmax(scale * q @ k.T) @ v for each sequence and head: variable-length attention.

    >>> q, v = np.zeros((3, 1, 4)), np.array([2.0, 4.0, 7.0]).reshape(3, 1, 1)
    >>> stook.segment_attention(q, q, v, [0, 2, 3]).ravel().tolist()
    [3.0, 3.0, 7.0]

    No matrix of scores is stored, so memory grows with the rows, in the backward pass too. A query
    with no keys gives 0, and so do rows after the last sequence.

    Args:
        q: The queries, of shape (rows, heads, width), with the sequences end to end.
        k: The keys, likewise. They may have fewer heads, each shared by neighbouring heads of `q`
            (grouped-query attention).
        v: The values, with the rows and heads of `k`, and any width.
        offsets: Sequence s is the rows from offsets[s] to offsets[s + 1], as `unpad` returns them.
        key_offsets: The same for `k` and `v`, where they differ from `q` (cross attention).
        causal: Whether a query sees no later key. A sequence's last query aligns with its last key.
        scale: The factor of the scores; by default, 1 / sqrt(width).
    """
    name, text = "segment_attention", None
    if isinstance(offsets, Segments) or isinstance(key_offsets, Segments):
        raise TypeError(
            f"{name}: a Segments stands for ids, not offsets; if its rows are in order, "
            "pass its .offsets"
        )
    if scale is not None:
        is_number = isinstance(scale, numbers.Real) or type(scale).__name__ == "SymFloat"
        if not (is_number and math.isfinite(float(scale))):
            raise ValueError(f"{name}: scale is {scale!r}, but must be a finite number")
        text = repr(float(scale))
    is_cross, arrays = key_offsets is not None, autocast.cast(name, "lower", (q, k, v))
    options = bool(causal), text, is_cross, rules_for(q, k, v)
    bounds = offsets, key_offsets if is_cross else offsets
    return invoke(SEGMENT_ATTENTION, options, (*arrays, *bounds))[0]
