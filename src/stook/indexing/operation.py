"""Gather and scatter, each with its program and its rules. Each one's rules call the other."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from stook.core import intake
from stook.core.arguments import as_dtype
from stook.core.dispatch import invoke
from stook.core.operation import (
    NDArray,
    Operation,
    Saved,
    Shaped,
    Site,
    Spelling,
    Tensor,
    View,
)
from stook.core.rules import unbroadcast, with_rank
from stook.indexing.access import ROLLING_MODES, SKIPPING_MODES, Access
from stook.indexing.bounds import index_error, reported_index_error
from stook.indexing.gather.plan import plan_gather
from stook.indexing.scatter.plan import plan_reduction
from stook.indexing.scatter.request import Request
from stook.runtime.program import Program


class Gather(Operation[Access]):
    """result[p] = x[access(p)]. Operands: x, the index arrays, and a 0-d fill if any is skipped."""

    name = "gather"

    def result(self, access: Access, operands: Sequence[Shaped]) -> Shaped:
        return Shaped(access.shape, operands[0].dtype)

    def program(self, access: Access, site: Site) -> Program:
        x, *indices = site.operands
        fill = indices.pop() if access.mode in SKIPPING_MODES else None
        return plan_gather(access, x, indices, site.result, site.target, fill, site.keep_on_failure)

    def failure(self, name: str, access: Access, operands: Sequence[NDArray]) -> Exception:
        return index_error(name, access, _indices(access, operands), "indices")

    def device_failure(
        self, name: str, access: Access, operands: Sequence[View], evidence: Sequence[int]
    ) -> Exception:
        return reported_index_error(name, access, _indices(access, operands), "indices", evidence)

    def jvp(self, access: Access, saved: Saved, tangents: Sequence[Tensor | None]) -> Tensor:
        return gather(access, tangents[0], _indices(access, saved.operands))

    def vjp(self, access: Access, saved: Saved, gradient: Tensor) -> Sequence[Tensor | None]:
        if access.mode in ROLLING_MODES:
            back = access._replace(mode="unroll" if access.mode == "roll" else "roll")
            return [gather(back, gradient, _indices(access, saved.operands))]
        return [scatter(Scattering(access, "sum"), 0, gradient, _indices(access, saved.operands))]

    def batch(
        self, access: Access, operands: Sequence[Tensor], batched: Sequence[bool], size: int
    ) -> Tensor:
        x, *rest = operands
        if access.mode in SKIPPING_MODES and batched[-1]:
            raise ValueError("vmap cannot map over a fill_value")
        x_too = batched[0] or access.mode in ROLLING_MODES  # a roll keeps the shape of x
        x = x.expand(size, *access.x_shape) if x_too else x
        return invoke(_GATHER, (access.batched(size, x_too, batched[1:]),), (x, *rest))


class GroupedGather(Gather):
    """A last operand is the array of the indices' `Segments`, which spares the gradient a sort."""

    name = "grouped_gather"

    def jvp(self, access: Access, saved: Saved, tangents: Sequence[Tensor | None]) -> Tensor:
        return gather(access, tangents[0], saved.operands[1:2])

    def vjp(self, access: Access, saved: Saved, gradient: Tensor) -> Sequence[Tensor | None]:
        return [scatter(Scattering(access, "sum", grouped=True), 0, gradient, saved.operands[1:])]

    def batch(
        self, access: Access, operands: Sequence[Tensor], batched: Sequence[bool], size: int
    ) -> Tensor:
        return super().batch(access, operands[:2], batched[:2], size)


class Scattering(NamedTuple):
    access: Access
    reduce: str  # a public one, or "arg": the first position whose update equals x, else -1
    include_self: bool = True
    grouped: bool = False  # the last operand is the array of a `Segments`


class Scatter(Operation[Scattering]):
    """result = x, then result[access(p)] (reduce)= updates[p], in the order of p.

    Operands: x (0-d if it is one value throughout), the updates, and the index arrays.
    """

    name = "scatter"
    data_operands = 2
    in_place_operands = 1

    def result(self, how: Scattering, operands: Sequence[Shaped]) -> Shaped:
        dtype = np.dtype(np.int64) if how.reduce == "arg" else operands[0].dtype
        return Shaped(how.access.x_shape, dtype)

    def program(self, how: Scattering, site: Site) -> Program:
        x, updates, *indices = site.operands
        packed = indices.pop() if how.grouped else None
        request = Request(
            access=how.access,
            reduce=how.reduce,
            include_self=how.include_self,
            x=x.broadcast(site.result.shape),
            updates=updates.broadcast(how.access.shape),
            indices=indices,
            result=site.result,
            scratch=site.scratch,
            target=site.target,
            in_place=site.in_place,
            check_first=site.keep_on_failure,
        )
        return plan_reduction(request, packed)

    def failure(self, name: str, how: Scattering, operands: Sequence[NDArray]) -> Exception:
        return index_error(name, how.access, _indices(how, operands), _noun(name))

    def device_failure(
        self, name: str, how: Scattering, operands: Sequence[View], evidence: Sequence[int]
    ) -> Exception:
        indices = _indices(how, operands)
        return reported_index_error(name, how.access, indices, _noun(name), evidence)

    def keeps_data(self, how: Scattering) -> bool:
        return how.reduce in ("prod", "min", "max", "logsumexp")

    # To first order a scatter is a weighted sum: d result = a * dx + scatter_sum(b * d updates).

    def jvp(self, how: Scattering, saved: Saved, tangents: Sequence[Tensor | None]) -> Tensor:
        weigh_x, weigh_updates = _weights(
            how,
            saved,
            intake.tensor_support().leading([t for t in tangents if t is not None]).device,
            conjugate=False,
        )
        x, updates = tangents[:2]
        base = 0 if x is None else weigh_x(x.expand(how.access.x_shape))
        if updates is None:
            return base.clone()  # type: ignore[union-attr]
        updates = weigh_updates(
            intake.astype(updates, saved.shapes[0].dtype).expand(how.access.shape)
        )
        return scatter(
            how._replace(reduce="sum", include_self=True), base, updates, saved.operands[2:]
        )

    def vjp(self, how: Scattering, saved: Saved, gradient: Tensor) -> Sequence[Tensor | None]:
        weigh_x, weigh_updates = _weights(how, saved, gradient.device, conjugate=True)
        x = updates = None
        if saved.wanted[0]:
            x = unbroadcast(weigh_x(gradient), saved.shapes[0].shape)
        if saved.wanted[1]:
            updates = weigh_updates(gather(how.access, gradient, _indices(how, saved.operands)))
            updates = unbroadcast(
                intake.astype(updates, saved.shapes[1].dtype), saved.shapes[1].shape
            )
        return x, updates

    def batch(
        self, how: Scattering, operands: Sequence[Tensor], batched: Sequence[bool], size: int
    ) -> Tensor:
        x, updates, *indices = operands
        access = how.access.batched(size, True, batched[2:])
        if batched[0]:
            x = with_rank(x, len(access.x_shape))
        if batched[1]:
            updates = with_rank(updates, len(access.shape))
        return invoke(_SCATTER, (how._replace(access=access),), (x, updates, *indices))


GATHER, SCATTER = Gather(), Scatter()
_GATHER, _SCATTER = Spelling("gather", GATHER), Spelling("scatter", SCATTER)


def gather(access: Access, x: Tensor, indices: Sequence[Tensor]) -> Tensor:
    """Skipped positions give zero."""
    fill = [_scalar(0, x.dtype)] if access.mode in SKIPPING_MODES else []
    return invoke(_GATHER, (access,), (x, *indices, *fill))


def scatter(how: Scattering, x: Tensor | int, updates: Tensor, indices: Sequence[Tensor]) -> Tensor:
    base = _scalar(x, updates.dtype) if isinstance(x, int) else x
    return invoke(_SCATTER, (how,), (base, updates, *indices))


Weigh = Callable[[Tensor], Tensor]


def _weights(how: Scattering, saved: Saved, device: Any, conjugate: bool) -> tuple[Weigh, Weigh]:
    """How much of a change in x, and in each update, reaches the result."""
    if how.reduce == "sum" and how.include_self:
        return _unchanged, _unchanged
    access, indices = how.access, _indices(how, saved.operands)

    def total(
        base: Tensor | int, updates: Tensor, through: Access = access, reduce: str = "sum"
    ) -> Tensor:
        return scatter(Scattering(through, reduce), base, updates, indices)

    def spread(table: Tensor, through: Access = access) -> Tensor:
        return gather(through, table, indices)

    slim = access.without_whole_axes()  # along those, every element is counted alike
    if how.reduce == "set":
        turns = intake.tensor_support().arange(math.prod(slim.shape), device).reshape(slim.shape)
        last = total(-1, turns, slim, "set")
        return (lambda x: x.where(last < 0, 0)), (lambda u: u.where(spread(last, slim) == turns, 0))
    true = intake.tensor_support().true(device)
    if how.reduce in ("logsumexp", "prod"):
        updates = saved.operands[1].to(device, saved.result.dtype).expand(access.shape)
        if access.mode in SKIPPING_MODES:  # a skipped value must not turn its zero into NaN
            updates = updates.where(spread(true.expand(slim.x_shape), slim), 1)
    if how.reduce == "logsumexp":
        shares = _softmax(updates, spread(saved.result.detach()), total, spread)
        return (lambda x: x * 0), (lambda change: (change * shares).to(change.dtype))

    counts = total(0, true.long(), slim)
    takes_part = (counts == 0) | how.include_self
    if how.reduce == "sum":
        return (lambda x: x.where(takes_part, 0)), _unchanged
    if how.reduce == "mean":
        return _shared_equally(takes_part, None, counts + takes_part, lambda n: spread(n, slim))

    x, result = saved.operands[0].to(device), saved.result
    if how.reduce in ("min", "max"):
        updates = saved.operands[1].to(device, result.dtype).expand(access.shape)
        x_ties = takes_part & ((x == result) | x.isnan())
        ties = (updates == spread(result.detach())) | updates.isnan()
        return _shared_equally(x_ties, ties, total(x_ties.int(), ties), spread)

    if how.reduce != "prod":
        raise NotImplementedError(f"a reduction by {how.reduce} has no derivative")

    def weigh_x(change: Tensor) -> Tensor:
        weight = total(1, updates, reduce="prod")
        return (change * (weight.conj() if conjugate else weight)).where(takes_part, 0)

    def weigh_updates(change: Tensor) -> Tensor:
        weight = _product_of_others(x.where(takes_part, 1), updates, total, spread)
        return change * (weight.conj() if conjugate else weight)

    return weigh_x, weigh_updates


def _unchanged(change: Tensor) -> Tensor:
    return change


def _softmax(
    updates: Tensor, near_top: Tensor, total: Callable[..., Tensor], spread: Weigh
) -> Tensor:
    """-inf has no share, even among its like, and +infs share equally.

    `near_top` is a rounded logsumexp, so the powers relative to it do not quite sum to 1.
    """
    wide = updates.float() if updates.dtype.itemsize < 4 else updates
    at_infinite_top = (updates == near_top) & near_top.isinf()
    powers = (wide - near_top).where(~at_infinite_top, near_top.clamp(max=0)).exp()
    sums = spread(total(0, powers))
    return powers / sums.where(sums != 0, 1)


def _product_of_others(
    x: Tensor, updates: Tensor, total: Callable[..., Tensor], spread: Weigh
) -> Tensor:
    """Zeros are kept out of the division but in the expression, so second derivatives hold too."""
    is_zero = updates == 0
    nonzero, zero = updates.where(~is_zero, 1), updates.where(is_zero, 0)
    other_nonzeros = spread(total(x.where(x != 0, 1), nonzero, reduce="prod")) / nonzero
    other_zeros = spread(total((x == 0).int(), is_zero)) - is_zero.int()
    the_other_zero = spread(total(x.where(x == 0, 0), zero)) - zero
    return other_nonzeros * the_other_zero.where(other_zeros == 1, 0).where(other_zeros > 0, 1)


def _shared_equally(
    x_shares: Tensor, update_shares: Tensor | None, sharers: Tensor, spread: Weigh
) -> tuple[Weigh, Weigh]:
    def divided(change: Tensor, count: Tensor) -> Tensor:
        wide = change.float() if change.dtype.itemsize < 4 else change  # a half cannot count far
        return (wide / count.clamp(min=1)).to(change.dtype)

    def weigh_updates(change: Tensor) -> Tensor:
        share = divided(change, spread(sharers))
        return share if update_shares is None else share.where(update_shares, 0)

    return (lambda change: divided(change, sharers).where(x_shares, 0)), weigh_updates


def _indices(parameters: Access | Scattering, operands: Sequence[Any]) -> Sequence[Any]:
    if isinstance(parameters, Scattering):
        return operands[2 : -1 if parameters.grouped else None]
    return operands[1 : -1 if parameters.mode in SKIPPING_MODES else None]


def _noun(name: str) -> str:
    return "ids" if "segment" in name else "indices"


@functools.cache
def _scalar(value: int, dtype: Any) -> NDArray:
    """An ndarray, because under vmap a new tensor would be batched too."""
    return np.full((), value, as_dtype("scatter", dtype))
