"""Reading weights, whatever their dtype and size, and naming the one that a kernel refused."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stook.core.operation import NDArray, View
from stook.ir import F32, F64, I64, Address, Builder, Size, Value
from stook.primitives.elements import Element
from stook.random.variates import FRACTION_BITS

_BIASES = {32: 127, 64: 1023}
TOO_FEW = -1  # as a failure's column: the row has too few positive weights


class Weight(NamedTuple):
    """significand * 2**exponent, where the significand is from 1 to 2, unless `is_zero`.

    Apart, no quotient of the two overflows, and no subnormal weight is flushed to zero.
    """

    significand: Value
    exponent: Value
    is_zero: Value


class Weights(NamedTuple):
    address: Address
    element: Element
    items: Size
    row_stride: Size
    step: Size | None  # None if contiguous

    @staticmethod
    def of(p: View) -> Weights:
        row_stride, step = (0, *p.strides)[-2:]
        is_contiguous = step == p.dtype.itemsize
        element = Element.of(p.dtype)
        return Weights(p.buffer, element, p.shape[-1], row_stride, None if is_contiguous else step)

    def read(self, k: Builder, row: Value, item: Value, lanes: int) -> Weight:
        """Fails unless they are finite and not negative."""
        line = self.address.of(self.element.raw) + row * self.row_stride
        if self.step is None:
            raw = line.at(item).load(lanes)
        else:
            raw = line.gather([(item + lane) * self.step for lane in range(lanes)])
        real = F64 if self.element.type == F64 else F32
        integer, shift, bias = real.as_kind("int"), FRACTION_BITS[real.bits], _BIASES[real.bits]
        bits = self.element.decode(k, raw).to(real).view(integer)
        is_zero, infinity = (bits << 1) == 0, (2 * bias + 1) << shift
        evidence = (row, item, raw.to(I64)) if lanes == 1 else ()
        k.fail_if(k.any(~(is_zero | bits.below(infinity))), *evidence)
        # A subnormal number's bits, read as an integer, are a normal number.
        whole = ((bits | ((bias + shift) << shift)).view(real) - 2.0**shift).view(integer)
        bits = k.select(bits < 1 << shift, whole - ((bias + shift - 1) << shift), bits)
        significand = ((bits & ((1 << shift) - 1)) | (bias << shift)).view(real)
        return Weight(significand, ((bits >> shift) - bias).to(I64), is_zero)


def refusal(name: str, p: NDArray, needed: int) -> ValueError:
    table = np.atleast_2d(p)
    table = table[:1] if table.strides[0] == 0 else table
    with np.errstate(invalid="ignore"):
        is_wrong, counts = ~((table >= 0) & np.isfinite(table)), (table > 0).sum(1)
    if is_wrong.any():
        row, item = divmod(int(is_wrong.argmax()), table.shape[1])
        return _wrong_weight(name, p.ndim, row, item, table[row, item])
    row = int((counts < needed).argmax())
    return _too_few(name, p.ndim, row, int(counts[row]), needed)


def reported_refusal(name: str, p: View, needed: int, evidence: Sequence[int]) -> ValueError:
    row, item, number, *_ = evidence
    if item == TOO_FEW:
        return _too_few(name, len(p.shape), row, number, needed)
    weight = np.array(number).astype(f"u{p.dtype.itemsize}").view(p.dtype)[()]
    return _wrong_weight(name, len(p.shape), row, item, weight)


def _wrong_weight(name: str, rank: int, row: int, item: int, weight: object) -> ValueError:
    place = f"{row}, {item}" if rank == 2 else item
    return ValueError(f"{name}: p[{place}] is {weight!s}, but weights must be finite and 0 or more")


def _too_few(name: str, rank: int, row: int, count: int, needed: int) -> ValueError:
    which = f"p[{row}]" if rank == 2 else "p"
    reason = f"k is {needed}" if needed > 1 else "a draw needs one"
    return ValueError(
        f"{name}: {which} has {count} positive weight{'s' * (count != 1)}, but {reason}"
    )
