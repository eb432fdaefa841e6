"""The family's operations, with their batching rules.

Their first three operands are a model, which only decides the result's kind of array and its
device, and the two words of a `Source`. Those change with every call, and plans do not.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stook.core.dispatch import invoke
from stook.core.operation import (
    NDArray,
    Operation,
    Shape,
    Shaped,
    Site,
    Tensor,
    View,
    dtype_named,
    spelled,
)
from stook.primitives.elements import Element
from stook.random import weighted
from stook.random.fill import Integers, Numbers, Reals, plan_fill
from stook.random.masks import GivenSizes, ShapleySizes, UniformSizes, plan_masks
from stook.random.philox import Source
from stook.random.shuffle import plan_distinct, plan_shuffle
from stook.random.weighted import plan_lookups, plan_race
from stook.runtime.program import Program

OWN_OPERANDS = 3  # where an operation's own begin


class Drawing(NamedTuple):
    """The parameters of them all."""

    shape: Shape
    dtype: str
    form: str = ""
    axis: int = 0  # that is shuffled, counted from the end
    last: int = 0  # of the items to draw from, which may be 2**63 in number


class Draw(Operation[Drawing]):
    method = ""  # whose name a batched call's errors bear

    def result(self, how: Drawing, operands: Sequence[Shaped]) -> Shaped:
        return Shaped(how.shape, dtype_named(how.dtype))

    def program(self, how: Drawing, site: Site) -> Program:
        if self.is_empty(how):
            return []
        _, key, origin, *own = site.operands
        return self.steps(how, site, Source(key.buffer, origin.buffer), own)

    def is_empty(self, how: Drawing) -> bool:
        return 0 in how.shape

    @abstractmethod
    def steps(self, how: Drawing, site: Site, source: Source, own: Sequence[View]) -> Program: ...

    def batch(
        self, how: Drawing, operands: Sequence[Tensor], batched: Sequence[bool], size: int
    ) -> Tensor:
        """The batch's members become more rows, so each has draws of its own."""
        return self.again(how._replace(shape=(size, *how.shape)), operands)

    def again(self, how: Drawing, operands: Sequence[Tensor]) -> Tensor:
        return invoke(spelled(self.method, self), (how,), tuple(operands))


class Fill(Draw):
    """Reals, "uniform" or "normal"; or integers, "narrow" or "wide", with operands low and span."""

    name = "fill_random"

    def steps(self, how: Drawing, site: Site, source: Source, own: Sequence[View]) -> Program:
        element = Element.of(site.result.dtype)
        numbers: Numbers = Reals(element, how.form == "normal")
        if own:
            numbers = Integers(element, own[0].buffer, own[1].buffer, how.form == "wide")
        return [plan_fill(site, source, numbers, site.result)]


class Orders(Draw):
    """A permutation along `axis`."""

    name, method = "random_orders", "permuted"

    def steps(self, how: Drawing, site: Site, source: Source, own: Sequence[View]) -> Program:
        return plan_shuffle(site, source, how.axis)


class Shuffle(Draw):
    """The model, gathered by `Orders` in one pass. It has no rules: tensors take two."""

    name = "shuffle"

    def result(self, how: Drawing, operands: Sequence[Shaped]) -> Shaped:
        return operands[0]

    def steps(self, how: Drawing, site: Site, source: Source, own: Sequence[View]) -> Program:
        return plan_shuffle(site, source, how.axis, site.operands[0])


class Distinct(Draw):
    """Rows of different numbers from 0 to `last`."""

    name = "distinct_sample"

    def steps(self, how: Drawing, site: Site, source: Source, own: Sequence[View]) -> Program:
        return [plan_distinct(site, source, how.last + 1)]


class Weighted(Draw):
    """Rows drawn by a "race", or by "lookups", which replace. The operand is the weights."""

    name, method = "weighted_sample", "sample"

    def steps(self, how: Drawing, site: Site, source: Source, own: Sequence[View]) -> Program:
        if how.form == "race":
            return [plan_race(site, source, own[0])]
        return plan_lookups(site, source, own[0])

    def failure(self, name: str, how: Drawing, operands: Sequence[NDArray]) -> Exception:
        return weighted.refusal(name, operands[OWN_OPERANDS], _needed(how))

    def device_failure(
        self, name: str, how: Drawing, operands: Sequence[View], evidence: Sequence[int]
    ) -> Exception:
        return weighted.reported_refusal(name, operands[OWN_OPERANDS], _needed(how), evidence)

    def batch(
        self, how: Drawing, operands: Sequence[Tensor], batched: Sequence[bool], size: int
    ) -> Tensor:
        (*others, p), (rows, count) = operands, how.shape
        items = p.shape[-1]
        p = (p if p.ndim == 3 else p[:, None]).expand(size, rows, items).reshape(size * rows, items)
        drawn = self.again(how._replace(shape=(size * rows, count)), (*others, p))
        return drawn.reshape(size, rows, count)


def _needed(how: Drawing) -> int:
    """Positive weights in each row."""
    return how.shape[1] if how.form == "race" else 1


class Masks(Draw):
    """Their sizes are "uniform", "shapley", "paired" Shapley, or "given" by the operand."""

    name, method = "random_masks", "subsets"

    def is_empty(self, how: Drawing) -> bool:
        # A row of no items may still have a size to check.
        return 0 in (how.shape[:-1] if how.form == "given" else how.shape)

    def steps(self, how: Drawing, site: Site, source: Source, own: Sequence[View]) -> Program:
        if how.form == "given":
            return plan_masks(site, source, GivenSizes.of(own[0]))
        if how.form == "uniform":
            return plan_masks(site, source, UniformSizes())
        return plan_masks(site, source, ShapleySizes.of(how.shape[-1]), how.form == "paired")

    def failure(self, name: str, how: Drawing, operands: Sequence[NDArray]) -> Exception:
        sizes = operands[OWN_OPERANDS]
        row = int(((sizes < 0) | (sizes > how.shape[-1])).argmax())
        return _wrong_size(name, how, int(sizes.flat[row]), row)

    def device_failure(
        self, name: str, how: Drawing, operands: Sequence[View], evidence: Sequence[int]
    ) -> Exception:
        size, row, *_ = evidence
        is_unsigned = operands[OWN_OPERANDS].dtype.kind == "u"
        return _wrong_size(name, how, size % 2**64 if is_unsigned else size, row)


def _wrong_size(name: str, how: Drawing, size: int, row: int) -> ValueError:
    *rows, items = how.shape
    place = f"[{', '.join(map(str, np.unravel_index(row, rows)))}]" if rows else ""
    return ValueError(f"{name}: sizes{place} is {size}, but must be from 0 to n = {items}")


FILL, ORDERS, SHUFFLE = Fill(), Orders(), Shuffle()
DISTINCT, WEIGHTED, MASKS = Distinct(), Weighted(), Masks()
