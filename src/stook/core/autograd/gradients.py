"""A whole backward pass as one operation, so that it has one plan and one launch.

An operation's `vjp` runs once, on stand-ins for tensors, and the programs of the calls that it
makes are joined. Tapes then serve all sizes, and neither the rule nor any lowering runs again.
A rule that asks more of a tensor than a stand-in offers is declined, and runs on real ones.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from stook.core.arrays.resident import Resident
from stook.core.operation import (
    Array,
    Declined,
    DType,
    NDArray,
    Operation,
    Saved,
    Shape,
    Shaped,
    Site,
    Spelling,
    View,
    spelled,
)
from stook.ir import Buffer
from stook.runtime.cpu.key_code import MAX_ARRAYS
from stook.runtime.program import Program

ZERO = np.zeros((), np.complex128)  # the last operand. Its bytes are a rule's zero of any dtype


class StandIn(Resident):
    """It has a tensor's methods for views and sums, and no memory."""

    __slots__ = ("joined", "view")

    def __init__(self, joined: Joined, view: View) -> None:
        self.joined, self.view = joined, view
        _, self._shape, self._strides, self._dtype = view

    def _as(self, shape: Shape, strides: Shape, offset: int = 0) -> StandIn:
        return StandIn(
            self.joined, View(self.view.buffer.moved(offset), shape, strides, self.dtype)
        )

    @property
    def mT(self) -> StandIn:
        (*outer, rows, columns), (*steps, down, across) = self.shape, self.strides
        return self._as((*outer, columns, rows), (*steps, across, down))

    @property
    def device(self) -> str:
        return "meta"

    def __getitem__(self, part: slice) -> StandIn:
        start, stop = part.start or 0, self.shape[0] if part.stop is None else part.stop
        _require(part.step is None and 0 <= start <= stop <= self.shape[0])
        return self._as((stop - start, *self.shape[1:]), self.strides, start * self.strides[0])

    def reshape(self, shape: Shape) -> StandIn:
        _require(self.view.is_dense and math.prod(shape) == self.size)
        return StandIn(self.joined, View.dense(self.view.buffer, tuple(shape), self.dtype))

    def flatten(self, first: int, last: int) -> StandIn:
        shape, end = self.shape, last % self.ndim + 1
        return self.reshape((*shape[:first], math.prod(shape[first:end]), *shape[end:]))

    def sum(self, axes: Sequence[int], keepdim: bool = False) -> Array:
        return sys.modules["stook"].sum(self, axes, keepdim)

    def flip(self, axis: int) -> Array:
        return sys.modules["stook"].at(self)[(*[slice(None)] * axis, slice(None, None, -1))].get()

    def stride(self, axis: int) -> int:
        return self.strides[axis] // self.dtype.itemsize

    def is_complex(self) -> bool:
        return self.dtype.kind == "c"

    def conj(self) -> StandIn:
        _require(not self.is_complex())
        return self

    def astype(self, dtype: DType) -> StandIn:
        _require(dtype == self.dtype)
        return self

    def detach(self) -> StandIn:
        return self


def _require(condition: Any) -> None:
    if not condition:
        raise Declined


class _Part(NamedTuple):
    operation: Operation[Any]
    parameters: Any
    operands: Sequence[View]
    results: Sequence[View]


class Joined:
    """The calls that a rule makes. The arrays that they give have slots past any call's."""

    def __init__(self, zero: View) -> None:
        self._zero, self.parts = zero, list[_Part]()
        self.made: dict[int, View] = {}
        self.gradients: dict[int, View] = {}  # by the operand's place

    def add(self, spelling: Spelling, options: tuple[Any, ...], operands: Sequence[Any]) -> Any:
        operation, views = spelling.operation, list(map(self._view_of, operands))
        parameters, shapes = spelling.lowered(options, [view.shaped for view in views])
        order, slots = operation.order(parameters, views), MAX_ARRAYS + len(self.made)
        results = [View.dense(Buffer(n), *each, order) for n, each in enumerate(shapes, slots)]
        self.made |= {view.buffer.slot: view for view in results}
        self.parts.append(_Part(operation, parameters, views, results))
        found = tuple(StandIn(self, view) for view in results)
        return found if len(found) > 1 else found[0]

    def _view_of(self, operand: Any) -> View:
        if type(operand) is StandIn:
            return operand.view
        _require(type(operand) is np.ndarray and not (operand.ndim or any(operand.tobytes())))
        return self._zero._replace(dtype=operand.dtype)

    def finish(self, gradients: Sequence[Any]) -> None:
        """Each must be the whole of an array of its own, which then is written in place."""
        self.gradients = {n: each.view for n, each in enumerate(gradients) if each is not None}
        slots = [view.buffer.slot for view in self.gradients.values()]
        _require(slots and len(set(slots)) == len(slots))
        for view in self.gradients.values():
            _require(view.size == self.made[view.buffer.slot].size)


class Gradient(Operation[Joined]):
    name = "gradient"
    data_operands = MAX_ARRAYS

    def result(self, joined: Joined, operands: Sequence[Shaped]) -> Shaped:
        return self.results(joined, operands)[0]

    def results(self, joined: Joined, operands: Sequence[Shaped]) -> Sequence[Shaped]:
        return [view.shaped for view in joined.gradients.values()]

    def orders(self, joined: Joined, operands: Sequence[View], count: int) -> list[Shape | None]:
        return [view.order for view in joined.gradients.values()]

    def program(self, joined: Joined, site: Site) -> Program:
        pairs, scratch = zip(joined.gradients.values(), site.results, strict=True), site.scratch
        homes = {own.buffer.slot: result.buffer for own, result in pairs}
        for slot, view in joined.made.items():
            if slot not in homes:
                homes[slot] = scratch.array(*view.shaped).buffer

        def placed(view: View) -> View:
            slot, offset = view.buffer
            return view._replace(buffer=homes[slot].moved(offset)) if slot in homes else view

        program: list[Any] = []
        for operation, parameters, *views in joined.parts:
            operands, results = (list(map(placed, each)) for each in views)
            with scratch.lending():
                part = Site(operands, results, scratch, site.target)
                program += operation.program(parameters, part)
        return program

    def failure(self, name: str, joined: Joined, operands: Sequence[NDArray]) -> Exception:
        return Declined()  # the rule's own calls will name the cause


GRADIENT = Gradient()


@dataclass(frozen=True, eq=False, slots=True)
class _Backward(Spelling):
    """The operands are what the forward pass kept, its results' gradients, and `ZERO`."""

    def restated(
        self, options: tuple[Any, ...], operands: Sequence[View]
    ) -> tuple[Spelling, tuple[Any, ...], Sequence[View]]:
        """`present` flags the operands among the forward pass's arrays and then the gradients."""
        (present, wanted, *forward), joined = options, Joined(operands[-1])
        operation, parameters, shapes = self.lower(*forward)
        given = (StandIn(joined, view) for view in operands)
        arrays = [next(given) if is_present else None for is_present in present]
        count, kept = len(shapes), (len(shapes) + len(present)) // 2
        saved = Saved(arrays[:count], shapes, arrays[count:kept], wanted)
        gradient = tuple(arrays[kept:]) if len(arrays) > kept + 1 else arrays[kept]
        try:
            joined.finish(operation.vjp(parameters, saved, gradient))
        except Exception:  # if the mistake is the caller's, real tensors will meet it again
            raise Declined from None
        _require(len(operands) + len(joined.gradients) < MAX_ARRAYS)
        return spelled(self.name, GRADIENT), (joined,), operands

    def lowered(self, options: tuple[Any, ...], operands: Sequence[Shaped]) -> tuple[Any, Any]:
        """Only a failed launch is lowered as it was spelled."""
        return None, ()

    def remark(self, options: tuple[Any, ...], operands: Sequence[Shaped], joined: Any) -> Shape:
        """Which result is each operand's gradient, or -1."""
        places = {slot: place for place, slot in enumerate(joined.gradients)}
        return tuple(places.get(slot, -1) for slot in range(len(options[1])))


def backward_of(name: str, lower: Any) -> Spelling:
    """`lower` gives the forward pass's operation, parameters and shapes from the last options."""
    return _Backward(name, GRADIENT, lower)
