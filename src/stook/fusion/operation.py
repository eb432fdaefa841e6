"""The operation that runs a graph of rows. Its rules are the same operation on other graphs."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from stook.core import intake
from stook.core.dispatch import invoke
from stook.core.operation import (
    NDArray,
    Operation,
    Saved,
    Shaped,
    Site,
    Spelling,
    Tensor,
    View,
    dtype_named,
)
from stook.fusion import derivatives
from stook.fusion.graph import Pipeline, details, operand_id, stored_dtype
from stook.fusion.lowering import Fusion
from stook.fusion.plan import Planner
from stook.indexing.bounds import find_index_error, reported_index_error
from stook.indexing.grouping import by_ids
from stook.runtime.cpu.key_code import MAX_ARRAYS
from stook.runtime.program import Program
from stook.segments.grouping import Grouping


class Loops(Operation[Fusion]):
    name = "fused_loops"
    data_operands = MAX_ARRAYS

    def result(self, how: Fusion, operands: Sequence[Shaped]) -> Shaped:
        return self.results(how, operands)[0]

    def results(self, how: Fusion, operands: Sequence[Shaped]) -> Sequence[Shaped]:
        (pipeline, sizes), found = how, []
        for place, number in enumerate(pipeline.outputs):
            node, (rows, tail) = pipeline.formula.nodes[number], pipeline.graph.forms[number]
            shape = tail if rows is None else (sizes[rows], *tail)
            if node.op == "index":
                found.append(Grouping.shaped(shape[0], sizes[details(node)[0]]))
            else:
                is_visible = place < pipeline.visible
                found.append(
                    Shaped(shape, dtype_named(node.dtype) if is_visible else stored_dtype(node))
                )
        return found

    def program(self, how: Fusion, site: Site) -> Program:
        return Planner(how, site).program()

    def failure(self, name: str, how: Fusion, operands: Sequence[NDArray]) -> Exception:
        for number, node in enumerate(how.pipeline.formula.nodes):
            if node.op == "index" and (given := _given_index(how, number, operands)):
                access, array, what = given
                if error := find_index_error(name, access, [array], what):
                    return error
        return IndexError(f"{name}: an index that the function computed is out of range")

    def device_failure(
        self, name: str, how: Fusion, operands: Sequence[View], evidence: Sequence[int]
    ) -> Exception:
        index, _, offset, number = evidence[:4]
        size, from_end = details(how.pipeline.formula.nodes[number])
        index -= how.sizes[size] * (from_end and index < 0)  # as it was given
        if not (given := _given_index(how, number, operands)):
            return IndexError(
                f"{name}: the computed index {index} is out of range for size {how.sizes[size]}"
            )
        access, array, what = given
        return reported_index_error(name, access, [array], what, (index, 0, offset))

    def keeps_data(self, how: Fusion) -> bool:
        return True

    def keeps_result(self, how: Fusion) -> bool:
        return how.pipeline.keeps_results

    def unread(self, how: Fusion, wanted: Sequence[bool]) -> Sequence[int]:
        return _unread(how.pipeline, tuple(wanted))

    def with_residuals(self, how: Fusion, operands: Sequence[Shaped]) -> Fusion:
        pipeline = how.pipeline
        is_done = pipeline.residuals or pipeline.keeps_results
        return how if is_done else Fusion(derivatives.with_residuals(pipeline), how.sizes)

    def residuals(self, how: Fusion) -> int:
        return how.pipeline.residuals

    def jvp(self, how: Fusion, saved: Saved, tangents: Sequence[Tensor | None]) -> Tensor:
        given = {slot: each for slot, each in enumerate(tangents) if each is not None}
        rule = derivatives.tangents(how.pipeline, tuple(given))
        found = _apply(rule, how, saved, given, how.pipeline.visible)
        # No rule reads a residual's tangent, but PyTorch needs one for every float.
        residuals = saved.results[how.pipeline.visible :]
        found += [
            each.new_zeros(()).expand(each.shape) if each.is_floating_point() else None
            for each in residuals
        ]
        return tuple(found) if len(found) > 1 else found[0]

    def vjp(self, how: Fusion, saved: Saved, gradient: Tensor) -> Sequence[Tensor | None]:
        gradients = gradient[: how.pipeline.visible] if type(gradient) is tuple else (gradient,)
        given = {place: each for place, each in enumerate(gradients) if each is not None}
        return _gradients(how, saved, given, _slots(saved.wanted))

    def batch(
        self, how: Fusion, operands: Sequence[Tensor], batched: Sequence[bool], size: int
    ) -> Tensor:
        """One call for each member, since trailing sizes are compiled in."""
        import torch

        pairs = list(zip(operands, batched, strict=True))
        members = [_run(how, [each[n] if b else each for each, b in pairs]) for n in range(size)]
        stacked = tuple(map(torch.stack, zip(*members, strict=True))) or tuple(
            intake.astype(operands[0].new_empty((0, *shape)), dtype)
            for shape, dtype in self.results(how, ())
        )
        return stacked if len(stacked) > 1 else stacked[0]


LOOPS = Loops()
_AGAIN = Spelling("fuse", LOOPS)


def _run(how: Fusion, operands: Sequence[Tensor]) -> tuple[Tensor, ...]:
    results = invoke(_AGAIN, (how,), tuple(operands))
    return results if type(results) is tuple else (results,)


def _slots(wanted: Sequence[bool]) -> tuple[int, ...]:
    return tuple([slot for slot, is_wanted in enumerate(wanted) if is_wanted])


@functools.lru_cache(1024)
def _unread(call: Pipeline, wanted: tuple[bool, ...]) -> list[int]:
    picks = derivatives.gradient(call, (*range(call.visible),), _slots(wanted)).picks
    return [place for place in range(len(wanted) + len(call.outputs)) if place not in picks]


def _gradients(
    how: Fusion, saved: Saved, given: dict[int, Tensor], wanted: tuple[int, ...]
) -> list[Tensor | None]:
    """In several calls, if one cannot take so many arrays."""
    rule, half = derivatives.gradient(how.pipeline, tuple(given), wanted), len(wanted) // 2
    if len(rule.picks) + len(rule.places) < MAX_ARRAYS or not half:
        return _apply(rule, how, saved, given, len(saved.operands))
    first, second = (_gradients(how, saved, given, part) for part in (wanted[:half], wanted[half:]))
    return [b if a is None else a for a, b in zip(first, second, strict=True)]


def _apply(
    rule: derivatives.Derivative, how: Fusion, saved: Saved, given: dict[int, Tensor], count: int
) -> list[Tensor | None]:
    found: list[Tensor | None] = [None] * count
    if rule.places:
        offered = (*saved.operands, *saved.results, *given.values())
        results = _run(Fusion(rule.pipeline, how.sizes), [offered[pick] for pick in rule.picks])
        for place, result in zip(rule.places, results, strict=True):
            found[place] = result if found[place] is None else found[place] + result
    return found


def _given_index(how: Fusion, number: int, operands: Sequence[Any]) -> Any:
    """The access, the array and its name, unless the index is computed."""
    pipeline: Pipeline = how.pipeline
    node = pipeline.formula.nodes[number]
    (size, from_end), source = details(node), pipeline.formula.nodes[node.args[0]]
    if source.op not in ("operand", "ids"):
        return None
    array = operands[pipeline.operands.index(operand_id(source))]
    if source.op == "ids":
        count = how.sizes[details(source)[-1]]
        array = array._replace(shape=(count,)) if isinstance(array, View) else array[:count]
    access = by_ids(how.sizes[size], array.shape, "raise")._replace(from_end=from_end)
    return access, array, f"argument {operand_id(source)}"
