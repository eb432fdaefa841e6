"""The dense product and the sampled product. Each is the other's derivative.

Both take two data operands, whose leading axes broadcast into copies of the problem, then the
pattern's arrays and, if a gradient will want it, what `transposition` gives for them.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stook.core import intake
from stook.core.arguments import broadcast
from stook.core.dispatch import invoke
from stook.core.operation import (
    DType,
    Operation,
    P,
    Saved,
    Shape,
    Shaped,
    Site,
    Tensor,
    View,
    dtype_named,
    spelled,
)
from stook.core.rules import unbroadcast, with_rank
from stook.elementwise.plan import plan_conversion
from stook.indexing.api import take
from stook.ir import Buffer, Fixed, Step
from stook.primitives.chains import CHAIN
from stook.primitives.elements import Element, working_dtype
from stook.primitives.reductions import Reduction
from stook.runtime.program import Program
from stook.segments.contract import Tile
from stook.sparse.pattern.layout import Layout
from stook.sparse.pattern.structure import Structure, made_dense
from stook.sparse.pattern.transpose import parts_of, transposition
from stook.sparse.products.product import Products, plan_product
from stook.sparse.products.sampled import Factors, plan_sampled


class Multiplying(NamedTuple):
    layout: Layout
    dtype: str
    reduce: str = "sum"  # or, for the dense product and with no derivative, "min" or "max"


def summed_dtype(dtype: DType) -> DType:
    """The sparse kernels keep a complex number's parts together."""
    return dtype if dtype.kind == "c" else working_dtype(dtype)


def doubled(dtype: DType) -> DType:
    """Floats in double precision, in which no sum is long enough to drift."""
    dtype = summed_dtype(dtype)
    return np.promote_types(dtype, np.float64) if dtype.kind in "fc" else dtype


def reduction_in(dtype: DType, op: str = "sum") -> Reduction:
    return Reduction(op, Element.of(dtype).type, dtype.kind == "c")


def as_gradient(change: Tensor, operand: Shaped) -> Tensor:
    change = change.real if change.is_complex() and operand.dtype.kind != "c" else change
    return intake.astype(unbroadcast(change, operand.shape), operand.dtype)


class _Call:
    """Gathers the steps that bring operands into the form that the kernels take."""

    def __init__(self, site: Site, copies: Shape, chain: int = 1) -> None:
        """`chain` is how many terms the kernel must add in one run."""
        self.site, self.copies, self.steps = site, copies, list[Step]()
        result = site.result
        self.dtype = (summed_dtype if chain <= CHAIN else doubled)(result.dtype)
        is_direct = self.dtype == result.dtype
        self.out = result if is_direct else site.scratch.array(result.shape, self.dtype)

    def read_as(self, *views: View) -> DType:
        """Half precision is widened as it is read; anything else is converted first."""
        first = views[0].dtype
        is_half = first.itemsize == 2 and Element.of(first).kind in ("float", "bfloat")
        is_read = is_half and self.dtype == np.float32 and all(v.dtype == first for v in views)
        return first if is_read else self.dtype

    def operand(self, view: View, rank: int, dtype: DType) -> tuple[Buffer, int]:
        """Its address, and its stride from one copy to the next."""
        own, shape = math.prod(view.shape[:-rank]), view.shape[-rank:]
        if own not in (1, math.prod(self.copies)):
            view = view.broadcast(self.copies + shape)
        stride = 0 if own == 1 else math.prod(shape) * dtype.itemsize
        return made_dense(view, dtype, self.site, self.steps).buffer, stride

    def around(self, steps: list[Step]) -> Program:
        result, target = self.site.result, self.site.target
        ending = [] if self.out is result else plan_conversion(self.out, result, target)
        return self.steps + steps + ending


class Bilinear(Operation[P]):
    """Linear in each of its first two operands. The rest are patterns."""

    data_operands = 2
    public_name = "matmul"

    def __call__(self, how: P, *operands: Tensor) -> Tensor:
        return invoke(spelled(self.public_name, self), (how,), operands)

    def keeps_data(self, how: P) -> bool:
        return True

    def keeps_result(self, how: P) -> bool:
        return False

    def jvp(self, how: P, saved: Saved, tangents: Sequence[Tensor | None]) -> Tensor:
        first, second, *arrays = saved.operands
        pairs = [(tangents[0], second), (first, tangents[1])]
        terms = [self(how, a, b, *arrays) for a, b in pairs if a is not None and b is not None]
        return sum(terms[1:], terms[0])


class _OnOnePattern(Bilinear[Multiplying]):
    @abstractmethod
    def ranks(self, layout: Layout) -> tuple[int, int]:
        """Of the data operands, without their leading axes."""

    def copies(self, layout: Layout, operands: Sequence[Shaped | View]) -> Shape:
        first, second = self.ranks(layout)
        copies = broadcast(operands[0].shape[:-first], operands[1].shape[:-second])
        assert copies is not None
        return copies

    def batch(
        self, how: Multiplying, operands: Sequence[Tensor], batched: Sequence[bool], size: int
    ) -> Tensor:
        data = list(zip(operands, batched, self.ranks(how.layout), strict=False))
        leading = 1 + max(operand.ndim - is_batched - rank for operand, is_batched, rank in data)
        aligned = [with_rank(o, leading + rank) if b else o for o, b, rank in data]
        return self(how, *aligned, *operands[2:])


class Product(_OnOnePattern):
    """(..., entries, *block) and (..., the stack's columns, width) to (..., its rows, width).

    Where no rule is needed, x may also be a vector.
    """

    name = "sparse_product"

    def ranks(self, layout: Layout) -> tuple[int, int]:
        return 1 + len(layout.block), 2

    def result(self, how: Multiplying, operands: Sequence[Shaped]) -> Shaped:
        layout, x = how.layout, operands[1].shape
        shape = (*self.copies(layout, operands), layout.all_rows * layout.height, *x[1:][-1:])
        return Shaped(shape, dtype_named(how.dtype))

    def program(self, how: Multiplying, site: Site) -> Program:
        (values, x, *arrays), layout = site.operands, how.layout
        if site.result.size == 0:
            return []
        call = _Call(site, self.copies(layout, site.operands), layout.width)
        reduction, x_dtype = reduction_in(call.dtype, how.reduce), call.read_as(x)
        values_at, values_stride = call.operand(values, 1 + len(layout.block), call.dtype)
        x_at, x_stride = call.operand(x, 2, x_dtype)
        width = math.prod(x.shape[1:][-1:]) * reduction.least_lanes
        s, copies = Structure.of(layout, arrays), math.prod(call.copies)
        x_element, depth = Element.of(x_dtype), Fixed(layout.width)
        strides = (values_stride, x_stride, width * x_element.bytes)
        source = Products(s, values_at, x_at, x_element, depth, *strides, reduction)
        tile = Tile.of(width, reduction, site.target, height=Fixed(layout.height), copies=copies)
        return call.around(plan_product(source, call.out.buffer, tile, site.scratch, site.target))

    def vjp(self, how: Multiplying, saved: Saved, gradient: Tensor) -> Sequence[Tensor | None]:
        (values, x, *arrays), found = saved.operands, [None, None]
        if saved.wanted[0]:
            found[0] = as_gradient(SAMPLED(how, gradient, x.conj(), *arrays), saved.shapes[0])
        if saved.wanted[1]:
            change = _transposed_product(how, values.conj(), gradient, arrays)
            found[1] = as_gradient(change, saved.shapes[1])
        return found


class Sampled(_OnOnePattern):
    """(..., the stack's rows, depth) and (..., its columns, depth) to (..., entries, *block)."""

    name, public_name = "sparse_sampled", "sampled_matmul"

    def ranks(self, layout: Layout) -> tuple[int, int]:
        return 2, 2

    def result(self, how: Multiplying, operands: Sequence[Shaped]) -> Shaped:
        shape = (*self.copies(how.layout, operands), operands[3].shape[0], *how.layout.block)
        return Shaped(shape, dtype_named(how.dtype))

    def program(self, how: Multiplying, site: Site) -> Program:
        (x, y, *arrays), layout = site.operands, how.layout
        if site.result.size == 0:
            return []
        call = _Call(site, self.copies(layout, site.operands))
        reduction, dtype = reduction_in(call.dtype), call.read_as(x, y)
        (x_at, x_stride), (y_at, y_stride) = call.operand(x, 2, dtype), call.operand(y, 2, dtype)
        job = Factors(
            x_at,
            y_at,
            Element.of(dtype),
            call.out.buffer,
            x.shape[-1] * reduction.least_lanes,
            Fixed(layout.height),
            Fixed(layout.width),
            x_stride,
            y_stride,
            reduction,
        )
        s = Structure.of(layout, arrays)
        return call.around(plan_sampled(s, job, math.prod(call.copies), site.target))

    def vjp(self, how: Multiplying, saved: Saved, gradient: Tensor) -> Sequence[Tensor | None]:
        (x, y, *arrays), found = saved.operands, [None, None]
        if saved.wanted[0]:
            found[0] = as_gradient(PRODUCT(how, gradient, y.conj(), *arrays), saved.shapes[0])
        if saved.wanted[1]:
            change = _transposed_product(how, gradient, x.conj(), arrays)
            found[1] = as_gradient(change, saved.shapes[1])
        return found


PRODUCT, SAMPLED = Product(), Sampled()


def _transposed_product(
    how: Multiplying, values: Tensor, x: Tensor, arrays: Sequence[Tensor]
) -> Tensor:
    layout = how.layout
    own, kept = arrays[: layout.arrays], arrays[layout.arrays :]
    found = kept[0] if kept else transposition(layout, own)
    *turned, order = parts_of(layout, own[1].shape[0], found)
    values = take(values.mT if layout.block else values, order, -1 - len(layout.block))
    starts = [each.flip(0) for each in own[2:]]
    return PRODUCT(how._replace(layout=layout.transposed), values, x, *turned, *starts)
