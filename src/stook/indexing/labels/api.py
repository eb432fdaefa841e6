"""Numbering rows by their keys, for `Segments.from_keys` and for sparse gradients."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import numpy as np

from stook.core import intake
from stook.core.dispatch import invoke
from stook.core.operation import Array, Operation, Shaped, Site, Spelling, spelled
from stook.elementwise.concatenation import concatenate
from stook.indexing.access import Access
from stook.indexing.grouping import GROUP_OFFSETS
from stook.indexing.labels.columns import NAME
from stook.indexing.labels.cpu import plan_numbering
from stook.indexing.lowering import along_one_axis
from stook.indexing.masks.operation import positions_of
from stook.indexing.operation import GATHER
from stook.primitives.elements import index_dtype
from stook.runtime.program import Program
from stook.sorting.api import argsort


class NumberKeys(Operation[tuple[()]]):
    """Each row's number; and the count of numbers, then the first row of each. On the CPU."""

    name = "number_keys"
    measures = True

    def result(self, parameters: tuple[()], operands: Sequence[Shaped]) -> Shaped:
        return Shaped(operands[0].shape[:1], index_dtype(operands[0].shape[0]))

    def results(self, parameters: tuple[()], operands: Sequence[Shaped]) -> Sequence[Shaped]:
        ids = self.result(parameters, operands)
        return ids, Shaped((ids.shape[0] + 1,), np.dtype(np.int64))

    def program(self, parameters: tuple[()], site: Site) -> Program:
        return plan_numbering(site.operands, site.results[0], site.results[1], site.scratch)


def numbered(arrays: Sequence[Array], sort: bool) -> tuple[Array, Array]:
    """Each row's id, and each id's first row."""
    if intake.is_on_device(arrays[0]):
        ids, firsts = _by_sorting(arrays)
        order = None if sort else argsort(firsts)
    else:
        ids, firsts = invoke(_NUMBER, ((),), tuple(arrays))
        firsts = intake.copy(firsts[1 : 1 + intake.read_count(firsts, 0)])
        order = _in_order([rows_of(array, firsts) for array in arrays]) if sort else None
    if order is None:
        return ids, firsts
    ranks = intake.astype(argsort(order), intake.dtype_of(NAME, ids))
    return rows_of(ranks, ids), rows_of(firsts, order)


def rows_of(x: Array, rows: Array) -> Array:
    return invoke(_ROWS, (), (x, rows))


def _by_sorting(arrays: Sequence[Array]) -> tuple[Array, Array]:
    """Numbers in the keys' order. A hash table on a device would need atomics."""
    order = _in_order(arrays)
    if not len(order):
        return order, order
    columns = [rows_of(column, order) for column in _single_columns(arrays)]
    changes = functools.reduce(operator.or_, [column[1:] != column[:-1] for column in columns])
    end = order[:1] >= 0
    offsets = positions_of(concatenate([end, changes, end]))
    packed = invoke(spelled(NAME, GROUP_OFFSETS), (len(order),), (offsets,))
    return rows_of(packed, argsort(order)), rows_of(order, offsets[:-1])


def _in_order(arrays: Sequence[Array]) -> Array:
    """The stable order of the rows, by their first column, then their second, and so on."""
    *others, last = _single_columns(arrays)
    order = argsort(last)
    for column in reversed(others):
        order = rows_of(order, argsort(rows_of(column, order)))
    return order


def _single_columns(arrays: Sequence[Array]) -> list[Array]:
    tables = [array[:, None] if array.ndim == 1 else array for array in arrays]
    return [table[:, column] for table in tables for column in range(table.shape[1])]


def lower_rows(name: str, operands: Sequence[Shaped]) -> Access:
    return along_one_axis(name, operands[0].shape, operands[1], 0, "raise")


_NUMBER, _ROWS = Spelling(NAME, NumberKeys()), Spelling(NAME, GATHER, lower_rows)
