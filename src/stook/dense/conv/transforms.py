"""Winograd's three transforms for 3x3 filters, and the check that their result can be trusted.

A patch of (m + 2)^2 pixels and a filter are read as polynomials, and evaluated at m + 1 points and
at infinity. There a convolution is one product for each pair of points, in place of 9 m^2.

One more plane follows those of the points. It holds each patch's and each filter's energy (sum of
squares), so its product is the energy of the terms behind each tile of each output channel.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from stook.dense.conv.geometry import Strided
from stook.dense.epilogue import Output, dot, is_short
from stook.dense.tile import accumulate, tiles_in, whole_vectors
from stook.ir import F64, I64, POINTER, Address, Builder, Pointer, Size, Type, Value

# Each comes with its negative, so that the two share their even and their odd terms. These are
# exact in binary, and nearly each other's inverse, which keeps the transforms' weights close to 1.
_POINTS = {2: (1.0,), 4: (0.625, 1.5)}
_SMALLEST_ENERGY = {32: 1e-25, 64: 1e-290}  # below it, too many of the squares may have underflowed
# In epsilons of the terms' norm, and fifty times the error: an epilogue that gives the same
# result for a sum that is so much larger, as ReLU does far below 0, hides that error.
_MARGIN = 256
# A tile's pixels share its rounding errors, so one with less than this of the energy that the
# tile's terms suggest would have over 14 times the usual relative error.
_FAINTEST = 1 / 200
ENERGIES = 3  # numbers that each task of the last transform leaves

Row = Sequence[float]


@dataclass(frozen=True, slots=True)
class Code:
    type: Type
    outputs: int  # m
    lanes: int
    slots: int = 1  # of the weights' panels

    @property
    def side(self) -> int:
        return self.outputs + 2


class Image(NamedTuple):
    address: Address
    strides: tuple[Size, ...]  # of n, y and x; the channels are contiguous
    height: Size
    width: Size
    channels: Size
    top: Size = 0
    left: Size = 0


class Patches(NamedTuple):
    """The tiles `first` to `last` at every pair of points: [pair][tile - first][channel]."""

    address: Address
    plane: Size
    first: Size
    last: Size
    chunk: Size  # the tiles in a task
    down: Size
    across: Size


class Filters(NamedTuple):
    taps: Strided  # contiguous along the filters
    channels: Size
    filters: Size
    panels: Size
    run: Size  # the channels in a task


@functools.cache
def _matrices(outputs: int) -> tuple[list[Row], list[Row]]:
    """For patches, and for filters: the rows for 0, each positive point, and infinity."""
    points = _POINTS[outputs]
    roots = [0.0, *points, *(-point for point in points)]
    others = [[root for root in roots if root != point] for point in (0.0, *points)]
    patches = [np.poly(each)[::-1].tolist() for each in (*others, roots)]
    filters = [
        [point**power / math.prod(point - root for root in each) for power in range(3)]
        for point, each in zip((0.0, *points), others, strict=True)
    ]
    return patches, [*filters, [0.0, 0.0, 1.0]]


@functools.cache
def _error_shares(outputs: int) -> list[float]:
    """Along a tile's side: each output's largest squared error, over the largest mean of them."""
    points = _POINTS[outputs]
    rows = [0, *(1 + n // 2 for n in range(2 * len(points))), -1]  # a negative has the same squares
    patches, filters = (
        np.square([np.pad(matrix[row], (0, outputs + 2 - len(matrix[row]))) for row in rows])
        for matrix in _matrices(outputs)
    )
    back = np.vander([0, *np.repeat(points, 2)], outputs, increasing=True) ** 2
    errors = np.einsum("po,px,pw->oxw", [*back, np.eye(outputs)[-1]], patches, filters)
    return list(map(float, errors.max((1, 2)) / errors.mean(0).max()))


def _limits(code: Code) -> np.finfo[Any]:
    return np.finfo(f"f{code.type.bytes}")


def _dot(k: Builder, row: Row, values: Sequence[Value]) -> Value:
    terms = [(weight, value) for weight, value in zip(row, values, strict=False) if weight]
    (weight, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = total if weight == 1 else total * weight
    for weight, value in rest:
        total = total + value if weight == 1 else k.multiply_add(value, weight, total)
    return total


def _evaluate(k: Builder, matrix: Sequence[Row], values: Sequence[Value]) -> list[Value]:
    results = [_dot(k, matrix[0], values)]
    for row in matrix[1:-1]:
        even, odd = (_dot(k, row[parity::2], values[parity::2]) for parity in range(2))
        results += [even + odd, even - odd]
    return [*results, _dot(k, matrix[-1], values)]


def _interpolate(k: Builder, outputs: int, values: Sequence[Value]) -> list[Value]:
    pairs = list(zip(values[1:-1:2], values[2:-1:2], strict=True))
    folded = [a + b for a, b in pairs], [a - b for a, b in pairs]
    results = []
    for power in range(outputs):
        row = [float(power == 0), float(power == outputs - 1)]
        row += [point**power for point in _POINTS[outputs]]
        results.append(_dot(k, row, [values[0], values[-1], *folded[power % 2]]))
    return results


def _both_ways(
    transform: Callable[[Sequence[Value]], list[Value]], side: int, read: Callable[[int], Value]
) -> Iterator[tuple[int, int, Value]]:
    """Along each row of a square, then down each column. Yields (row, column, value)."""
    rows = [transform([read(y * side + x) for x in range(side)]) for y in range(side)]
    for x, column in enumerate(zip(*rows, strict=True)):
        yield from ((y, x, value) for y, value in enumerate(transform(column)))


def _own_tiles(
    k: Builder, code: Code, image: Image, patches: Patches
) -> Iterator[tuple[Pointer, Value, Value, Value]]:
    """For each: its place among the patches, its image, and its first row and column there."""
    first = patches.first + k.group * patches.chunk
    for tile in k.range(first, k.min(first + patches.chunk, patches.last)):
        line = tile // patches.across
        y, x = line % patches.down * code.outputs, tile % patches.across * code.outputs
        place = patches.address.of(code.type).at((tile - patches.first) * image.channels)
        yield place, line // patches.down, y - image.top, x - image.left


def transform_patches(
    k: Builder, code: Code, image: Image, patches: Patches, zeros: Address
) -> None:
    side, lanes, pixels = code.side, code.lanes, k.local(code.side**2, POINTER)
    evaluate = functools.partial(_evaluate, k, _matrices(code.outputs)[0])
    for place, number, top, left in _own_tiles(k, code, image, patches):
        start = image.address + number * image.strides[0]
        for y in range(side):
            for x in range(side):
                is_inside = (top + y).below(image.height) & (left + x).below(image.width)
                pixel = start + dot((top + y, left + x), image.strides[1:])
                pixels[y * side + x] = k.select(is_inside, pixel.address, zeros.address)
        for channel in whole_vectors(k, 0, image.channels, lanes):
            squares = [k.var(k.constant(0, code.type.vector(lanes))) for _ in range(2)]

            def read(number: int) -> Value:
                value = Pointer(pixels[number], code.type).at(channel).load(lanes)  # noqa: B023
                accumulate(k, squares[number % 2], value, value)  # noqa: B023
                return value

            for y, x, value in _both_ways(evaluate, side, read):
                (place.at(channel) + (x * side + y) * patches.plane).store(value)
            (place.at(channel) + side**2 * patches.plane).store(squares[0] + squares[1])


def transform_filters(
    k: Builder, code: Code, w: Filters, panels: Address, planes: tuple[Size, Size]
) -> None:
    """Straight into panels. `planes` are their strides for a pair of points, and for a group."""
    lanes, runs = code.lanes, tiles_in(w.channels, w.run)
    panel, rest = k.group % w.panels, k.group // w.panels
    group, first, width = rest // runs, rest % runs * w.run, code.slots * lanes
    evaluate = functools.partial(_evaluate, k, _matrices(code.outputs)[1])
    start = w.taps.address.of(code.type)
    for channel in k.range(first, k.min(first + w.run, w.channels)):
        for slot in k.range(0, width, lanes):
            column = k.min(panel * width + slot, w.filters - lanes)
            places = itertools.product([group], range(3), range(3), [channel], [column])
            taps: Any = [(start + dot(each, w.taps.strides)).load(lanes) for each in places]
            place = (panels + group * planes[1]).of(code.type)
            place = place.at((panel * w.channels + channel) * width + slot)
            for y, x, value in _both_ways(evaluate, 3, taps.__getitem__):
                (place + (x * code.side + y) * planes[0]).store(value)
            # The least energy keeps a dead filter's products from being slow subnormal numbers.
            energy = k.constant(math.sqrt(_limits(code).tiny), taps[0].type)
            for tap in taps:
                energy = k.multiply_add(tap, tap, energy)
            (place + code.side**2 * planes[0]).store(energy)


def transform_products(
    k: Builder,
    code: Code,
    image: Image,
    patches: Patches,
    out: Output,
    filters: Value,
    energies: Address,
) -> None:
    """Each task also leaves the energy of its results, that of the terms that can spoil them, and
    the least ratio of one pixel's, in a group of `filters`, to what its tile's terms suggest.
    """
    side, lanes, zero = code.side, code.lanes, k.constant(0, code.type.vector(code.lanes))
    found, terms, shares = k.var(zero), k.var(zero), _error_shares(code.outputs)
    faintest, squares = k.var(k.constant(1, code.type)), k.local(code.outputs**2, zero.type)
    interpolate = functools.partial(_interpolate, k, code.outputs)
    plane: Value = patches.plane
    is_linear = out.formula is None or all(n.op in ("input", "add") for n in out.formula.nodes)
    for place, picture, top, left in _own_tiles(k, code, image, patches):
        corner = out.at(picture, top, left)
        for group in k.range(0, image.channels, filters):
            behind = k.var(zero)
            for number in range(code.outputs**2):
                squares[number] = zero
            for channel in whole_vectors(k, group, group + filters, lanes):
                source, target = place.at(channel), corner.at(0, 0, 0, channel)
                exposed = k.var(zero)

                def read(number: int) -> Value:
                    return (source + number * plane).load(lanes)  # noqa: B023

                energy = read(side**2)
                behind += energy
                margin = k.sqrt(energy) * (_MARGIN * float(_limits(code).eps))
                # The patches were stored transposed, and so these come out.
                for x, y, value in _both_ways(interpolate, side, read):
                    with k.when((top + y < image.height) & (left + x < image.width), likely=True):
                        own = squares.at(y * code.outputs + x)
                        own.store(k.multiply_add(value, value, own.load()))
                        pixel, share = target.at(0, y, x), zero + shares[x] * shares[y]
                        result = pixel.result(k, value)
                        found.set(k.multiply_add(result, result, found))
                        if not is_linear:  # it may hide what is not finite
                            found.set(k.multiply_add(value, 0, found))
                        if not is_linear and is_short(out.formula):
                            share = k.select(pixel.result(k, value + margin) == result, 0, share)
                        exposed += share
                        pixel.store(k, result)
                terms.set(k.multiply_add(energy, k.min(exposed, code.outputs**2), terms))
            least = _least_pixel(k, code, squares, image.height - top, image.width - left)
            faintest.set(k.min(least * side**2 / k.fold(Value.__add__, behind.get()), faintest))
    for number, total in enumerate((found, terms, faintest)):
        energies.of(code.type)[ENERGIES * k.group + number] = k.fold(Value.__add__, total.get())


def _least_pixel(k: Builder, code: Code, squares: Pointer, height: Value, width: Value) -> Value:
    """The least energy among those of a tile's pixels that lie inside the image."""
    least = k.var(k.constant(math.inf, code.type))
    for y in k.range(0, k.min(height, code.outputs)):
        for x in k.range(0, k.min(width, code.outputs)):
            least.set(k.min(k.fold(Value.__add__, squares[y * code.outputs + x]), least))
    return least.get()


def check_accuracy(k: Builder, type: Type, energies: Address, tasks: Size, scale: Value) -> None:
    """Fails if a result is not finite, or is far smaller than its terms would suggest.

    Rounding errors are in proportion to the terms, so such cancellation is what makes them large,
    and for a single pixel, so is a much larger neighbour.
    `scale` is a float64's bits: the least ratio of the results' energy to the terms'.
    """
    ratio, smallest = scale.to(I64).view(F64), _SMALLEST_ENERGY[type.bits]
    found, terms = (k.var(k.constant(0, F64)) for _ in range(2))
    for task in k.range(0, tasks):
        own = energies.of(type).at(ENERGIES * task)
        found += own[0].to(F64)
        terms += own[1].to(F64)
        k.fail_if((ratio != 0) & (own[2] < _FAINTEST))
    is_measured = (ratio == 0) | ((terms > smallest) & (found > smallest))
    k.fail_if(~(is_measured & (terms * ratio <= found) & (found < math.inf)))
