"""The steps of one call as they are planned, and the copies that bring operands into shape."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from stook.core.operation import DType, Scratch, Shape, View
from stook.elementwise.plan import plan_conversion, plan_map
from stook.formula.graph import Formula, Node
from stook.ir import Immediate, Step, Target, smaller
from stook.runtime.program import Branch


class Workspace:
    def __init__(self, name: str, scratch: Scratch, target: Target) -> None:
        self.name, self.scratch, self.target = name, scratch, target
        self.steps: list[Step | Branch] = []

    def array(self, shape: Shape, dtype: DType, order: Shape | None = None) -> View:
        return View.dense(self.scratch.array(shape, dtype).buffer, shape, dtype, order)

    def assign(self, target: View, source: View) -> None:
        """Nothing happens if the planner found that it could write the target itself."""
        if source is not target:
            self.steps += plan_conversion(source, target, self.target)

    def copy(self, view: View, dtype: DType | None = None, order: Shape | None = None) -> View:
        """Axes that only repeat their elements go on doing so, unless there is an `order`."""
        once = unrepeated(view) if order is None else view
        result = self.array(once.shape, dtype or view.dtype, once.order if order is None else order)
        self.assign(result, once)
        return repeated(result, view.shape)

    def typed(self, view: View, dtype: DType) -> View:
        is_ready = view.dtype == dtype and not isinstance(view.buffer, Immediate)
        return view if is_ready else self.copy(view, dtype)

    def by_rows(self, view: View, dtype: DType) -> View:
        """Contiguous along its last axis."""
        if view.dtype == dtype and (view.strides[-1] == dtype.itemsize or view.shape[-1] <= 1):
            return view
        once = view._replace(shape=(*unrepeated(view).shape[:-1], view.shape[-1]))
        return repeated(self.copy(once, dtype, tuple(range(len(view.shape)))), view.shape)

    def apply(self, formula: Formula, operands: Sequence[View], out: View) -> None:
        self.steps += plan_map(formula, operands, [out], self.target)

    def clear(self, view: View) -> None:
        self.apply(Formula((Node("constant", (), view.dtype.name, "0"),), (0,)), [], view)


def bits_of(number: float, size: int) -> int:
    """A float of `size` bytes, as an integer that a kernel can take at run time."""
    return int(np.array(number, f"f{size}").view(f"i{size}"))


def unrepeated(view: View) -> View:
    """Axes that only repeat their elements, as those of a broadcast do, have one."""
    sizes = zip(view.shape, view.strides, strict=True)
    return view._replace(shape=tuple(n if stride else smaller(n, 1) for n, stride in sizes))


def repeated(view: View, shape: Shape) -> View:
    return view if view.shape == shape else view.broadcast(shape)


def permuted(view: View, axes: Sequence[int]) -> View:
    shape, strides = (tuple(each[axis] for axis in axes) for each in (view.shape, view.strides))
    return view._replace(shape=shape, strides=strides)


def sliced(view: View, axis: int, start: int, count: int, step: int = 1) -> View:
    shape, strides = list(view.shape), list(view.strides)
    buffer = view.buffer.moved(start * strides[axis] if count else 0)
    shape[axis], strides[axis] = count, strides[axis] * (step if count > 1 else 1)
    return View(buffer, tuple(shape), tuple(strides), view.dtype)


def with_axis(view: View, place: int) -> View:
    shape, strides = view.shape, view.strides
    return view._replace(
        shape=(*shape[:place], 1, *shape[place:]),
        strides=(*strides[:place], view.dtype.itemsize, *strides[place:]),
    )
