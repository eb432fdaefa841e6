"""The operations that give each stored cell's coordinates, and the entry at given ones."""

from __future__ import annotations

from collections.abc import Sequence

from stook.core.operation import Operation, Shaped, Site, Spelling
from stook.primitives.sort import Keys
from stook.runtime.program import Program
from stook.sparse.kernels.locating import find_entries, list_coordinates
from stook.sparse.kernels.walking import Structure, plan_span
from stook.sparse.kinds import INT64
from stook.sparse.layout import Layout

_SEARCH_WORK = 256


class Coordinates(Operation[tuple[Layout, bool]]):
    """Three rows: each cell's member, row and column, counted in the member or in the stack."""

    name = "sparse_coordinates"

    def result(self, how: tuple[Layout, bool], operands: Sequence[Shaped]) -> Shaped:
        return Shaped((3, operands[1].shape[0] * how[0].height * how[0].width), INT64)

    def program(self, how: tuple[Layout, bool], site: Site) -> Program:
        (layout, is_local), out = how, site.result
        s = Structure.of(layout, site.operands)
        arguments = (s, layout.height, layout.width, int(is_local), out.buffer)
        return plan_span(
            list_coordinates, *arguments, count=s.count, work=2 * out.nbytes, target=site.target
        )


class Search(Operation[Layout]):
    """The entry at each of the stack's rows and a member's indices, or -1."""

    name = "sparse_search"

    def result(self, layout: Layout, operands: Sequence[Shaped]) -> Shaped:
        return Shaped(operands[0].shape, INT64)

    def program(self, layout: Layout, site: Site) -> Program:
        (rows, indices, *arrays), count = site.operands, site.result.size
        wanted = Keys.of(rows, layout.all_rows), Keys.of(indices, layout.columns)
        arguments = (Structure.of(layout, arrays), *wanted, site.result.buffer)
        return plan_span(
            find_entries, *arguments, count=count, work=count * _SEARCH_WORK, target=site.target
        )


COORDINATES = Spelling("the coordinates of a sparse array", Coordinates())
SEARCH = Spelling("searching a sparse array", Search())
