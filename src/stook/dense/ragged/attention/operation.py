"""Attention and its gradient as operations, with their rules."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stook.core import intake
from stook.core.arguments import holds
from stook.core.dispatch import invoke
from stook.core.operation import (
    DType,
    NDArray,
    Operation,
    Saved,
    Shaped,
    Site,
    Spelling,
    Tensor,
    View,
    dtype_named,
    spelled,
)
from stook.dense.ragged.attention import cpu, gpu
from stook.dense.ragged.attention.sequences import (
    Gradients,
    Heads,
    Problem,
    offset_error,
    plan_sequences,
)
from stook.dense.workspace import Workspace, bits_of, sliced
from stook.formula.promotion import COMPLEX, category, check_numeric, common_dtype, floating
from stook.indexing.access import check_integers
from stook.primitives.elements import Element, working_dtype
from stook.primitives.loops import ceil_div
from stook.runtime.program import Program


class Attending(NamedTuple):
    dtype: str
    is_causal: bool
    scale: str | None  # a float's text

    def scale_for(self, width: int) -> float:
        return 1 / math.sqrt(width) if self.scale is None else float(self.scale)


class Attention(Operation[Attending]):
    """(q, k, v, offsets, key offsets) -> the result, and the softmax's statistics."""

    name = "segment_attention"
    data_operands = 3

    def result(self, how: Attending, operands: Sequence[Shaped]) -> Shaped:
        return self.results(how, operands)[0]

    def results(self, how: Attending, operands: Sequence[Shaped]) -> Sequence[Shaped]:
        places, dtype = operands[0].shape[:2], dtype_named(how.dtype)
        out = Shaped((*places, operands[2].shape[2]), dtype)
        return [out, Shaped((*places, 2), working_dtype(dtype))]

    def program(self, how: Attending, site: Site) -> Program:
        work, (result, statistics) = Workspace(self.name, site.scratch, site.target), site.results
        is_wide = result.dtype == statistics.dtype
        out = result if is_wide else work.array(result.shape, statistics.dtype)
        problem = _problem(work, how, site, out, statistics)
        if problem is not None:
            (gpu if site.target.is_gpu else cpu).plan_attention(work, site, problem)
            work.assign(result, out)
        return work.steps

    def failure(self, name: str, how: Attending, operands: Sequence[NDArray]) -> Exception:
        for side, offsets in enumerate(operands[-2:]):
            rows, before = len(operands[side]), np.concatenate([offsets[:1], offsets[:-1]])
            wrong = (offsets < before) | (offsets > rows)
            wrong[0] = offsets[0] != 0
            for entry in np.flatnonzero(wrong)[:1]:
                return offset_error(name, rows, side, entry, before[entry], offsets[entry])
        return super().failure(name, how, operands)

    def device_failure(
        self, name: str, how: Attending, operands: Sequence[View], evidence: Sequence[int]
    ) -> Exception:
        return offset_error(name, operands[evidence[0]].shape[0], *evidence[:4])

    def keeps_data(self, how: Attending) -> bool:
        return True

    def jvp(self, how: Attending, saved: Saved, tangents: Sequence[Tensor | None]) -> Tensor:
        change = _change(how, saved.operands[:3], tangents[:3], saved.operands[3:])
        return change, saved.results[1].new_zeros(saved.results[1].shape)

    def vjp(self, how: Attending, saved: Saved, gradient: Tensor) -> Sequence[Tensor | None]:
        kept = (each.detach() for each in saved.results)
        operands = *saved.operands[:3], gradient[0], *kept, *saved.operands[3:]
        found: Sequence[Tensor] = invoke(_GRADIENT, (how,), operands)
        return found

    def batch(
        self, how: Attending, operands: Sequence[Tensor], batched: Sequence[bool], size: int
    ) -> Tensor:
        """The batch is more heads, unless its members have sequences of their own."""
        again = spelled(self.name, self)
        every = [
            each if own else each.expand(size, *each.shape)
            for each, own in zip(operands, batched, strict=True)
        ]
        if any(batched[-2:]):
            members = (invoke(again, (how,), member) for member in zip(*every, strict=True))
            return tuple(map(sys.modules["torch"].stack, zip(*members, strict=True)))
        joined = (each.movedim(0, 1).flatten(1, 2) for each in every[:-2])
        results = invoke(again, (how,), (*joined, *operands[-2:]))
        return tuple(each.unflatten(1, (size, -1)).movedim(1, 0) for each in results)


class AttentionGradient(Attention):
    """(q, k, v, the result's gradient, the result, its statistics, offsets...) -> 3 gradients.

    The result and its statistics only spare work. The rules count them as functions of the rest.
    """

    name = "segment_attention_gradient"
    data_operands = 6

    def results(self, how: Attending, operands: Sequence[Shaped]) -> Sequence[Shaped]:
        return operands[:3]

    def program(self, how: Attending, site: Site) -> Program:
        work, dtype = Workspace(self.name, site.scratch, site.target), site.operands[5].dtype
        given, out, statistics = (work.by_rows(view, dtype) for view in site.operands[3:6])
        problem = _problem(work, how, site, out, statistics)
        if problem is None:
            for result in site.results:
                work.clear(result)
            return work.steps
        # Those of k and v are summed in memory, in whole vectors.
        lanes = site.target.lanes(Element.of(dtype).type)
        sums = [
            _to_sum_in(work, *each, dtype)
            for each in zip(site.results, (1, lanes, lanes), strict=True)
        ]
        gradients = Gradients(*map(Heads.of, (given, *sums)))
        (gpu if site.target.is_gpu else cpu).plan_gradients(work, site, problem, gradients)
        for result, own in zip(site.results, sums, strict=True):
            work.assign(result, own)
        return work.steps

    def keeps_result(self, how: Attending) -> bool:
        return False

    def jvp(self, how: Attending, saved: Saved, tangents: Sequence[Tensor | None]) -> Tensor:
        """Second derivatives are symmetric, and the gradients are linear in the result's."""
        terms = []
        if any(saved.wanted[:3]):
            terms.append(self.vjp(how, saved, tangents[:3])[:3])
        if tangents[3] is not None:
            operands = *saved.operands[:3], tangents[3], *saved.operands[4:]
            terms.append(invoke(_GRADIENT, (how,), operands))
        return tuple(sum(each[1:], each[0]) for each in zip(*terms, strict=True))

    def vjp(self, how: Attending, saved: Saved, gradient: Tensor) -> Sequence[Tensor | None]:
        def pairing(q: Tensor, k: Tensor, v: Tensor, given: Tensor) -> Tensor:
            return (given * _change(how, (q, k, v), gradient, saved.operands[6:])).sum()

        gradients_of = sys.modules["torch"].func.grad(pairing, (0, 1, 2, 3))
        return list(gradients_of(*saved.operands[:4]))


def _to_sum_in(work: Workspace, result: View, lanes: int, dtype: DType) -> View:
    *places, width = result.shape
    if result.dtype == dtype and width % lanes == 0:
        return result
    return sliced(work.array((*places, ceil_div(width, lanes) * lanes), dtype), 2, 0, width)


def _problem(
    work: Workspace, how: Attending, site: Site, out: View, statistics: View
) -> Problem | None:
    """None if there is nothing to compute. The offsets are checked all the same."""
    q, k, v = (work.by_rows(view, out.dtype) for view in site.operands[:3])
    sequences = plan_sequences(work, tuple(site.operands[-2:]), (q.shape[0], k.shape[0]))
    if out.size == 0:
        return None
    scale = how.scale_for(q.shape[2])
    arrays = map(Heads.of, (q, k, v, out, statistics))
    sharing, bits = q.shape[1] // k.shape[1], bits_of(scale, out.dtype.itemsize)
    return Problem._make((*arrays, sequences, k.shape[1], sharing, bits, how.is_causal))


def _change(
    how: Attending, operands: Sequence[Tensor], tangents: Sequence[Any], offsets: Sequence[Tensor]
) -> Tensor:
    """The result's change, from attention itself, so that it has derivatives in its turn.

    A score changes by a sum over the width of (a number of its query) * (a number of its key). So
    each term is one attention to the values times the key's number, and needs no matrix of scores.
    The softmax takes away the mean change, which is one attention to the keys.
    """
    dtype = working_dtype(dtype_named(how.dtype))
    q, k, v = (intake.astype(each, dtype) for each in operands)
    dq, dk, dv = (each if each is None else intake.astype(each, dtype) for each in tangents)

    def attend(values: Tensor) -> Tensor:
        return invoke(_AGAIN, (how._replace(dtype=dtype.name),), (q, k, values, *offsets))[0]

    out, width = attend(v), q.shape[2]
    change = out.new_zeros(out.shape) if dv is None else attend(dv)
    for of_queries, of_keys in ((dq, k), (q, dk)):
        if of_queries is None or of_keys is None:
            continue
        factors = how.scale_for(width) * of_queries
        change = change - (factors * attend(of_keys)).sum(-1, keepdim=True) * out
        for column in range(width):
            change = change + factors[..., column, None] * attend(of_keys[..., column, None] * v)
    return intake.astype(change, dtype_named(how.dtype))


def _lower(
    name: str,
    operands: Sequence[Shaped],
    is_causal: bool,
    scale: str | None,
    is_cross: bool,
    rules: str,
) -> Attending:
    q, k, v, offsets, key_offsets = (operand.shape for operand in operands)
    for operand in operands[:3]:
        check_numeric(name, operand.dtype)
    dtype = floating(common_dtype([operand.dtype for operand in operands[:3]], rules), rules)
    if category(dtype) == COMPLEX:
        raise TypeError(f"{name}: a softmax is not defined for {dtype}; use a real float")

    def mismatch(rule: str) -> ValueError:
        return ValueError(f"{name}: q, k and v have shapes {q}, {k} and {v}, but {rule}")

    if not len(q) == len(k) == len(v) == 3:
        raise mismatch("each must be (rows, heads, width)")
    if not (holds(q[2] == k[2]) and holds(q[2] > 0)):
        raise mismatch("q and k must have the same width, of 1 or more")
    if not (holds(k[0] == v[0]) and holds(k[1] == v[1])):
        raise mismatch("k and v must have the same rows and heads")
    if not (holds(k[1] > 0) and holds(q[1] % k[1] == 0)):
        raise mismatch("the heads of k must divide those of q")
    if not (is_cross or holds(q[0] == k[0])):
        raise mismatch("without key_offsets they must have the same rows")
    for what, operand in zip(("offsets", "key_offsets"), operands[3:], strict=True):
        check_integers(name, what, [operand])
        if not (len(operand.shape) == 1 and holds(operand.shape[0] > 0)):
            raise ValueError(
                f"{name}: {what} has shape {operand.shape}, but must be (sequences + 1,)"
            )
    if not holds(offsets[0] == key_offsets[0]):
        raise ValueError(
            f"{name}: offsets has {offsets[0]} entries, but key_offsets has {key_offsets[0]}"
        )
    return Attending(dtype.name, is_causal, scale)


_AGAIN = Spelling("segment_attention", Attention())
_GRADIENT = Spelling("segment_attention", AttentionGradient())
SEGMENT_ATTENTION = Spelling("segment_attention", _AGAIN.operation, _lower)
