"""Gives each stored value its memory, and each loop its launches."""

from __future__ import annotations

from collections.abc import Sequence

from stook.core.operation import Site, View
from stook.elementwise.plan import plan_conversion
from stook.formula.functions import FUNCTIONS
from stook.fusion.emission import Array
from stook.fusion.graph import INDICES, details, operand_id, reached, stored_dtype
from stook.fusion.kernels import Body, map_columns, map_rows
from stook.fusion.lowering import Fusion
from stook.fusion.schedule import Loop, is_given_index, scheduled
from stook.ir import Fixed, Step, larger
from stook.primitives.elements import Element, index_dtype
from stook.primitives.groups import item_each, item_lanes
from stook.primitives.loops import ceil_div, task_work
from stook.primitives.reductions import Reduction
from stook.primitives.sort import Keys
from stook.runtime.program import Branch, Program
from stook.segments.contract import MAX_TILE_ROWS, Groups, Reducer, Tile, Traffic
from stook.segments.grouping import Grouping, plan_checked_ids, plan_grouping
from stook.segments.plan import plan_grouped
from stook.segments.sources import outgrows_cache, rows_ahead

_ROW_WORK = 24  # what a row costs besides its elements, in bytes moved
_USUAL_ROWS = 3  # that a reduction reads for each entry


class Planner:
    def __init__(self, fusion: Fusion, site: Site) -> None:
        self.pipeline, self.sizes, self.site = *fusion, site
        self.graph = self.pipeline.graph
        self.schedule = scheduled(self.pipeline, is_gpu=site.target.is_gpu)
        self.views: dict[int, View] = {}  # each with an axis for its rows
        self.groups: dict[int, Groups] = {}

    def program(self) -> Program:
        pipeline, site, nodes = self.pipeline, self.site, self.graph.nodes
        given = dict(zip(pipeline.operands, site.operands, strict=True))
        for number, node in enumerate(nodes):
            if node.op in ("operand", "ids"):
                self._bind(number, given[operand_id(node)])
        for number, view in zip(pipeline.known[::-1], site.operands[::-1], strict=False):
            self._bind(number, view)
        # An index that is computed could fail after a part of the caller's `out` had been written.
        results, indices = site.results, [n for n, node in enumerate(nodes) if node.op == "index"]
        if site.keep_on_failure and not all(is_given_index(pipeline, n) for n in indices):
            results = [site.scratch.array(*view.shaped) for view in results]
        for number, view in zip(pipeline.outputs, results, strict=True):
            self._bind(number, view)

        program: list[Step | Branch] = []
        for loop in self.schedule.loops:
            for number in loop.written:
                self._reserve(number)
            with site.scratch.lending():
                is_index = nodes[loop.computed[0]].op == "index"
                program += self._plan_index(loop.computed[0]) if is_index else self._plan_loop(loop)
        for own, result in zip(results, site.results, strict=True):
            program += [] if own is result else plan_conversion(own, result, site.target)
        return program

    def _rows(self, number: int) -> int:
        rows = self.graph.forms[number].rows
        return 1 if rows is None else self.sizes[rows]

    def _limit(self, number: int) -> int | None:
        node = self.graph.nodes[number]
        return self.sizes[details(node)[0]] if node.op in INDICES else None

    def _bind(self, number: int, view: View) -> None:
        """An index that is given, or is a result, is a packed grouping."""
        rows, tail = self.graph.forms[number]
        count, limit = self._rows(number), self._limit(number)
        shape = tail if rows is None else (count, *tail)
        shape = shape if limit is None else Grouping.shaped(count, limit).shape
        if view.shape != shape or not (limit is None or view.is_dense):
            raise ValueError(f"fuse: this was traced for an array of {shape}, not of {view.shape}")
        if limit is not None:
            self.groups[number] = Grouping.of(view, count, limit).groups
            view = view._replace(shape=(count,))
        self.views[number] = view.broadcast((1, *tail)) if rows is None else view

    def _reserve(self, number: int) -> None:
        if number in self.views:
            return
        scratch, limit = self.site.scratch, self._limit(number)
        shape = (self._rows(number), *self.graph.forms[number].tail)
        if limit is not None and number in self.schedule.grouped:
            self._bind(number, scratch.array(*Grouping.shaped(shape[0], limit)))
        elif limit is not None:
            self.views[number] = scratch.array(shape, index_dtype(limit))
        elif host := self._host(number):
            self.views[number] = View.dense(host.buffer, shape, host.dtype)
        else:
            self.views[number] = scratch.array(shape, stored_dtype(self.graph.nodes[number]))

    def _view(self, number: int) -> View:
        if (node := self.graph.nodes[number]).op != "offsets":
            return self.views[number]
        dtype, groups = self.views[node.args[0]].dtype, self.groups[node.args[0]]
        start = groups.offsets.moved(details(node)[0] * dtype.itemsize)
        return View.dense(start, (groups.segments,), dtype)

    def _host(self, number: int) -> View | None:
        """The result that a value can wait in, since each of its elements replaces that one."""
        if (result := self.schedule.hosts.get(number)) is None:
            return None
        loop = next(loop for loop in self.schedule.loops if result in loop.computed)
        if not (loop.reductions and (view := self.views[result]).size):
            return None
        tile = self._tile(loop)
        is_exact = tile.width % tile.span == tile.span % tile.lanes == 0
        fits = view.is_dense and view.dtype == stored_dtype(self.graph.nodes[number])
        return view if is_exact and fits else None

    def _plan_index(self, number: int) -> Program:
        node, scratch, target = self.graph.nodes[number], self.site.scratch, self.site.target
        size, from_end = details(node)
        keys = Keys.of(self._view(node.args[0]), self.sizes[size], from_end)
        if number in self.schedule.grouped:
            return plan_grouping(keys, self.views[number], scratch, target, number)
        return [plan_checked_ids(keys, self.views[number], target, number)]

    def _arrays(self, numbers: Sequence[int]) -> tuple[Array, ...]:
        forms = self.graph.forms
        return tuple(Array.of(self._view(n), forms[n], self._limit(n)) for n in numbers)

    def _reduction(self, loop: Loop) -> Reduction:
        return Reduction(loop.op, Element.of(stored_dtype(self.graph.nodes[loop.computed[0]])).type)

    def _tile(self, loop: Loop) -> Tile:
        height, target = self.graph.forms[loop.computed[0]].size // loop.line, self.site.target
        planes = len(loop.reductions)
        most_rows = 1 if target.is_gpu else MAX_TILE_ROWS // planes
        tile = Tile.of(
            loop.line,
            self._reduction(loop),
            target,
            height=height,
            planes=planes,
            most_rows=most_rows,
        )
        return tile._replace(width=Fixed(tile.width), span=Fixed(tile.span))

    def _plan_loop(self, loop: Loop) -> list[Step]:
        body = Body(loop, self._arrays(loop.read), self._arrays(loop.written))
        target, leader = self.site.target, loop.computed[0]
        rows, size = self._rows(leader), self.graph.forms[leader].size
        if rows * size == 0:
            return []
        work, ahead = self._traffic(loop)
        if loop.reductions:
            count = self._rows(loop.sources[0])
            groups = Groups.of_all(count) if loop.index is None else self.groups[loop.index]
            job = Reducer(groups, body, self._reduction(loop), body, self._tile(loop))
            # A sum that another graph computes again must be cut alike, whatever else a loop does.
            usual = _USUAL_ROWS * size * job.reduction.type.bytes + _ROW_WORK
            traffic = Traffic(usual, ahead, extra_work=max(work - usual, 0))
            steps = plan_grouped(job, traffic, self.site.scratch, target)
        elif target.is_gpu:
            lanes = Fixed(
                item_lanes(target, stored_dtype(self.graph.nodes[leader]).itemsize, loop.line)
            )
            arguments, items = (body, rows, lanes, rows * size < 1 << 32), rows * (size // lanes)
            steps = [
                item_each(map_columns, *arguments, count=items, target=target, work=rows * work)
            ]
        else:
            share = larger(1, task_work(rows * work) // work)
            steps = [
                Step.of(
                    map_rows,
                    body,
                    rows,
                    share,
                    ahead,
                    groups=ceil_div(rows, share),
                    work=rows * work,
                )
            ]
        return [
            s._replace(note=lambda: self._note(loop)) if s.kernel.name in _MAIN else s
            for s in steps
        ]

    def _traffic(self, loop: Loop) -> tuple[int, int | None]:
        """The work of a row, and how many rows ahead to prefetch."""
        graph, target = self.graph, self.site.target
        moved = [n for n in (*loop.read, *loop.written) if graph.forms[n].rows is not None]
        row_bytes = sum(graph.forms[n].size * self._view(n).dtype.itemsize for n in moved)
        computed = reached(graph, loop.computed, loop.read).difference(loop.read)
        functions = [n for n in computed if graph.nodes[n].op in FUNCTIONS]
        cost = sum(FUNCTIONS[graph.nodes[n].op].cost * graph.forms[n].size for n in functions)
        reach = sum(self._view(n).nbytes for n in moved)
        is_far = not target.is_gpu and outgrows_cache(reach, target)
        return row_bytes + cost + _ROW_WORK, rows_ahead(row_bytes) if is_far else None

    def _note(self, loop: Loop) -> str:
        def name(number: int) -> str:
            outputs, shape = self.pipeline.outputs, self._view(number).shape
            is_visible = number in outputs[: self.pipeline.visible]
            what = f"result {outputs.index(number)}" if is_visible else "a temporary"
            return f"{what} {shape[self.graph.forms[number].rows is None :]}"

        rows = f"{self._rows(loop.sources[0]):,} rows"
        work = (
            f"the {loop.op} of {rows}{' by segment' * (loop.index is not None)}"
            if loop.reductions
            else rows
        )
        return f"{work}; stores {', '.join(map(name, loop.written))}"


_MAIN = ("reduce_rows", "reduce_segments", "map_rows", "map_columns")
