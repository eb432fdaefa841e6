"""The kernels of `"auto"`: they choose the interactions to fit for each row, and solve for them.

A term is the product of three or five players' signs. The choice is small loops that would be
dozens of NumPy calls. Every array is contiguous, and float64 unless it says otherwise.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from stook.core.dispatch import invoke
from stook.core.operation import NDArray, Operation, Shaped, Site, Spelling
from stook.dense.tile import Tile, add_products, new_tile, tile_lines
from stook.ir import F64, I64, U8, Address, Builder, Pointer, Size, Value
from stook.primitives import maths
from stook.primitives.workers import Workers
from stook.runtime.program import Program

# Fitting n terms takes n * n * pairs operations a row, so n grows slowly.
_FEWEST_TERMS, _MOST_TERMS, _PAIRS_A_TERM = 48, 256, 4
_CANDIDATES_A_TERM = 4
# The prior: a term's variance is the product of its players' strengths. A strength is _SLOPE times
# the player's share of all the values, at least _FLOOR of an even share, and at most _CEILING.
_SLOPE, _FLOOR, _CEILING = 1.5, 0.03, 0.7
_UNMODELLED = 0.03  # the variance of terms that are not even candidates, as a share of theirs
_LONGEST = 5  # a triple is padded with one more player, who is always present
_SLACK = 32  # zeros after a line of the system, so that its last vector needs no tail


class Terms(NamedTuple):
    """Each is (rows, terms, ...)."""

    columns: NDArray  # for each pair, (product - mean sign) * scale
    gram: NDArray  # columns @ columns.mT
    shares: NDArray  # for each player, the term's Shapley value less the mean of those
    ridges: NDArray  # the variance of all the terms left out, over this one's prior variance


def likeliest_terms(values: NDArray, absent: NDArray, mean_sign: NDArray, scale: NDArray) -> Terms:
    """`absent` is (players + 1, pairs) of bool, and its last row is all False."""
    count = min(max(len(scale) // _PAIRS_A_TERM, _FEWEST_TERMS), _MOST_TERMS)
    candidates = _candidates(values.shape[1])[: _CANDIDATES_A_TERM * count]
    operands = np.ascontiguousarray(values), candidates, absent, mean_sign, scale
    return Terms(*invoke(_CHOOSE, (min(count, len(candidates)),), operands))


@functools.lru_cache(maxsize=128)
def _candidates(players: int) -> NDArray:
    """Terms as ranks of their players, likeliest first if strength falls as 1 / rank."""
    triples = itertools.combinations(range(min(players, 30)), 3)
    fives = itertools.combinations(range(min(players, 14)), _LONGEST)
    terms = np.array([*((*triple, players, players) for triple in triples), *fives], np.int64)
    strengths = np.append(_CEILING / np.arange(1, players + 1), 1)
    order = np.argsort(-strengths[terms].prod(axis=1), kind="stable")
    return np.asarray(terms[order[: _CANDIDATES_A_TERM * _MOST_TERMS]])


class _Sizes(NamedTuple):
    players: Size
    outputs: Size
    candidates: Size
    terms: Size
    pairs: Size


class _Choose(Operation[int]):
    name = "likeliest_terms"

    def result(self, terms: int, operands: Sequence[Shaped]) -> Shaped:
        return self.results(terms, operands)[0]

    def results(self, terms: int, operands: Sequence[Shaped]) -> Sequence[Shaped]:
        ((rows, players, _), dtype), (pairs,) = operands[0], operands[-1].shape
        shapes = (terms, pairs), (terms, terms), (terms, players), (terms,)
        return [Shaped((rows, *shape), dtype) for shape in shapes]

    def program(self, terms: int, site: Site) -> Program:
        values, candidates, absent, *_ = site.operands
        rows, players, outputs = values.shape
        sizes = _Sizes(players, outputs, candidates.shape[0], terms, absent.shape[1])
        memory = 2 * (players + 1 + sizes.candidates) * F64.bytes
        workers = Workers.of(site, rows, terms * terms * sizes.pairs + sizes.candidates**2, memory)
        buffers = (view.buffer for view in (*site.operands, *site.results))
        return [workers.step(site.target, choose_terms, sizes, *buffers)]


def choose_terms(k: Builder, workers: Workers, sizes: _Sizes, *arrays: Address) -> None:
    values, candidates, absent, mean_sign, scale, *results = (array.of(F64) for array in arrays)
    players, outputs, count, terms, pairs = sizes
    for share in workers.own_share(k):
        strengths = share.workspace.of(F64)
        priors, ranking = strengths.at(players + 1), strengths.at(players + 1 + count).of(I64)
        best = ranking.at(players + 1)

        def members(candidate: Value, ranking: Pointer = ranking) -> list[Value]:
            ranks = candidates.of(I64).at(candidate * _LONGEST)
            return [ranking[k.clamp(ranks[i], 0, players)] for i in range(_LONGEST)]

        for row in k.range(share.first, share.last):
            widths = zip(results, (pairs, terms, players, 1), strict=True)
            columns, gram, shares, ridges = (each.at(row * terms * n) for each, n in widths)
            _weigh(k, values.at(row * players * outputs), players, outputs, strengths, ranking)
            for candidate in k.range(0, count):
                own = [strengths[player] for player in members(candidate)]
                priors[candidate] = functools.reduce(operator.mul, own)
            _order(k, priors, count, best)
            noise = (1 + _UNMODELLED) * _sum(k, count, priors.__getitem__)
            noise = noise - _sum(k, terms, lambda term: priors[best[term]])  # noqa: B023
            for term in k.range(0, terms):
                own = members(best[term])
                for pair, lanes in k.strips(0, pairs, 2 * k.target.lanes(F64)):
                    flips = [absent.of(U8).at(each * pairs + pair).load(lanes) for each in own]
                    product = 1 - 2 * functools.reduce(operator.xor, flips).to(F64)
                    centred = product - mean_sign.at(pair).load(lanes)
                    columns.at(term * pairs + pair).store(centred * scale.at(pair).load(lanes))
                _share_out(k, own, players, shares.at(term * players))
                ridges[term] = noise / priors[best[term]]
            _multiply_by_transpose(k, columns, terms, pairs, gram)


def _share_out(k: Builder, members: Sequence[Value], players: Value, out: Pointer) -> None:
    """A product goes from -1 to 1, which its three or five players share."""
    mean = 2 / players.to(F64)
    for player in k.range(0, players):
        out[player] = -mean
    for player in members:
        with k.when(player < players):
            out[player] = k.select(members[-1] == players, 2 / 3 - mean, 2 / 5 - mean)


def _multiply_by_transpose(k: Builder, x: Pointer, rows: Value, depth: Value, out: Pointer) -> None:
    """One triangle, in register tiles of dot products. BLAS would wake its threads for this."""
    side, lanes = 4 if k.target.vector_registers > 16 else 3, k.target.lanes(F64)

    def add(tile: Tile, left: list[Value], right: list[Value], at: Value, lanes: int) -> None:
        a, b = ([x.at(row * depth + at).load(lanes) for row in own] for own in (left, right))
        add_products(k, tile, a.__getitem__, b.__getitem__)

    for left in tile_lines(k, rows, side):
        for right in tile_lines(k, left[-1] + 1, side):
            tile = new_tile(k, F64.vector(lanes), side, side)
            for at in k.range(0, depth & -lanes, lanes):
                add(tile, left, right, at, lanes)
            tile = {cell: k.var(k.fold(operator.add, each.get())) for cell, each in tile.items()}
            for at in k.range(depth & -lanes, depth):
                add(tile, left, right, at, 1)
            for (i, j), total in tile.items():
                out[left[i] * rows + right[j]] = out[right[j] * rows + left[i]] = total.get()


def _weigh(
    k: Builder, values: Pointer, players: Value, outputs: Value, out: Pointer, ranking: Pointer
) -> None:
    """Each player's strength, and the players from the strongest; then the one who pads."""
    for player in k.range(0, players):
        own = values.at(player * outputs)
        out[player] = k.sqrt(_sum(k, outputs, lambda i: own[i] * own[i])) + 1e-300  # noqa: B023
    total = _sum(k, players, out.__getitem__)
    for player in k.range(0, players):
        out[player] = out[player] / total + _FLOOR / players.to(F64)
    _order(k, out, players, ranking)
    for player in k.range(0, players):
        out[player] = _CEILING * maths.tanh(k, out[player] * (_SLOPE / _CEILING))
    out[players], ranking[players] = 1, players


def _sum(k: Builder, count: Value, term: Callable[[Value], Value]) -> Value:
    total = k.var(k.constant(0, F64))
    for position in k.range(0, count):
        total += term(position)
    return total.get()


def _order(k: Builder, numbers: Pointer, count: Value, out: Pointer) -> None:
    """The positions from that of the largest, stably: a rank is how many come before it.

    Positive floats are in the order of their bits, which give a NaN a rank of its own too.
    """
    keys, lanes = numbers.of(I64), 2 * k.target.lanes(I64)
    for first, width in k.strips(0, count, lanes):
        own, places = keys.at(first).load(width), first + k.iota(width)
        ranks = k.var(own & 0)
        for other in k.range(0, count):
            ranks += ((keys[other] > own) | ((keys[other] == own) & (other < places))).to(I64)
        for lane in range(width):
            out[k.blend(ranks, ranks, [lane])] = first + lane


_CHOOSE = Spelling("explain", _Choose())


def solve_ridge(gram: NDArray, ridges: NDArray, sides: Sequence[NDArray]) -> NDArray:
    """Each row's x, where (gram + diag(ridges)) @ x is the `sides` joined. `gram` is symmetric."""
    parts = [gram, *sides, np.zeros((*ridges.shape, _SLACK)), ridges[..., None]]
    system = np.ascontiguousarray(np.concatenate(parts, axis=2))
    invoke(_SOLVE, (None,), (system,), system)
    return system[..., gram.shape[2] : -1 - _SLACK]


class _Solve(Operation[None]):
    name = "ridge"
    in_place_operands = 1

    def result(self, parameters: None, operands: Sequence[Shaped]) -> Shaped:
        return operands[0]

    def program(self, parameters: None, site: Site) -> Program:
        rows, size, width = site.result.shape
        workers = Workers.of(site, rows, size * size * width)
        return [workers.step(site.target, eliminate, size, width, site.result.buffer)]


def eliminate(k: Builder, workers: Workers, size: Size, width: Size, systems: Address) -> None:
    """Gauss's elimination above the diagonal, in place. A positive definite matrix needs no pivots.

    Each line is finished at once from those before it, so its sums stay in registers.
    """
    for share in workers.own_share(k):
        for row in k.range(share.first, share.last):
            lines = systems.of(F64).at(row * size * width)
            for i in k.range(0, size):
                line = lines.at(i * width)
                for j in k.range(0, i):  # the multipliers go below the diagonal
                    line[j] = lines[j * width + i] * lines[j * width + j]
                _subtract(k, line, lines, width, (0, i), i)
                line[i] = 1 / (line[i] + line[width - 1])  # the last column holds the ridge
            for done in k.range(0, size):
                i = size - 1 - done
                line = lines.at(i * width)
                _subtract(k, line, lines, width, (i + 1, size), size)
                for column in k.range(size, width - 1 - _SLACK):
                    line[column] = line[column] * line[i]


def _subtract(
    k: Builder, line: Pointer, lines: Pointer, width: Value, which: tuple[Size, Size], first: Value
) -> None:
    """line[c] -= sum(line[j] * lines[j, c] for j in `which`), from column `first` on."""
    lanes = min(4 * k.target.lanes(F64), _SLACK)
    for column in k.range(first, width - 1 - _SLACK, lanes):
        total = k.var(line.at(column).load(lanes))
        for j in k.range(*which):
            total.set(k.multiply_add(-line[j], lines.at(j * width + column).load(lanes), total))
        line.at(column).store(total.get())


_SOLVE = Spelling("explain", _Solve())
