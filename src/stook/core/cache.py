"""Finds a call's plan by its key: among the recent ones, by replaying a tape, or by planning.

A key ends with the call's sizes (see `key_code`). The whole key finds a plan; the key without its
sizes finds the tapes, which make plans for any sizes that pass their guards.
"""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

from stook.core.arrays.kind import Call, Key
from stook.core.operation import View
from stook.core.templates import Plan, Refusal, Template, compiled
from stook.ir.recorded import INT64, Op, Tape, peek
from stook.runtime.cpu import threads
from stook.runtime.cpu.native import native
from stook.runtime.cpu.replay import Code

T = TypeVar("T")

# Each store holds up to twice its number. A plan that has gone costs only a replay.
MAX_PLANS, MAX_TAPES = 2048, 2048
TREE_TAPES = 256  # a tree that has grown to this starts anew
# Recording costs several times what planning does. After so many misses in a row, only every
# so-manyth is recorded.
PATIENCE = 32


class Recent(dict[Hashable, Any]):
    """Holds two generations, and is itself the young one. What neither has used is forgotten."""

    def __init__(self, limit: int) -> None:
        self.limit, self._load = limit, 0
        self._old: dict[Hashable, Any] = {}

    def add(self, key: Hashable, value: Any, weight: int = 1) -> None:
        if self._load >= self.limit:
            self._old, self._load = self.copy(), 0
            super().clear()
        self[key] = value
        self._load += weight

    def take_old(self, key: Hashable) -> Any:
        return self._old.pop(key, None)

    def clear(self) -> None:
        super().clear()
        self._old, self._load = {}, 0


plans, trees = Recent(MAX_PLANS), Recent(MAX_TAPES)
_met: set[int] = set()  # the hashes of keys


def clear() -> None:
    plans.clear()
    trees.clear()
    _met.clear()


threads.on_change.append(clear)


def remembered(key: Hashable, make: Callable[[], T]) -> T:
    """Something else that follows from a key, kept among the plans."""
    try:
        found: T | None = plans.get(key)
    except TypeError:  # an unhashable option, or a symbolic size
        return make()
    if found is None:
        if not _is_repeated(key):
            return make()
        plans.add(key, found := plans.take_old(key) or make())
    return found


def _is_repeated(key: Hashable) -> bool:
    """Only then is a plan kept. Keeping those of ever new sizes would cost as much as replaying."""
    if (number := hash(key)) in _met:
        return True
    if len(_met) >= 4 * MAX_PLANS:
        _met.clear()
    _met.add(number)
    return False


class Tree:
    """The tapes of one structure."""

    def __init__(self) -> None:
        root = Tape([])
        root.add((Op.LESS, (0, 0), (0, 0)))  # fails, and so leads to the first tape
        self.tapes, self.misses = [Code(root, (), None)], 0
        self.address = self.tapes[0].address

    def add(self, tape: Tape, words: Sequence[int], label: Any, failed: int) -> None:
        """Replays that fail at that instruction go on with this tape, unless it is too long."""
        if Code.fits(tape):
            self.tapes.append(code := Code(tape, words, label))
            for earlier in self.tapes:
                earlier.lead_to(code, failed)


def find(key: Key, call: Call) -> Plan:
    """For a key that is not in `plans`."""
    structure = key[:-1]
    try:
        tree: Tree = trees.get(structure) or _revive(structure)
    except TypeError:  # an unhashable option: lowering will say which
        return fresh(call)
    is_repeated = _is_repeated(key)
    plan: Plan | None = plans.take_old(key) if is_repeated else None
    if plan is None:
        found = native().replay(tree.address, key[-1])
        if type(found) is tuple:
            tree.misses, call.is_transient = 0, not is_repeated
            plan = found[0].plan(call, found[1])
        else:
            plan = _after_miss(key, call, tree, found)
    if is_repeated:
        plans.add(key, plan)
    return plan


def fresh(call: Call) -> Plan:
    return _plan(call, *compiled(call, call.options, call.views()))


def _plan(call: Call, template: Template | Refusal, words: Sequence[int]) -> Plan:
    return template.plan(call, array("q", map(peek, words)).tobytes())


def _revive(structure: Key) -> Tree:
    tree: Tree = trees.take_old(structure) or Tree()
    trees.add(structure, tree, len(tree.tapes))
    return tree


def _after_miss(key: Key, call: Call, tree: Tree, failed: int) -> Plan:
    if tree.misses >= PATIENCE and tree.misses % PATIENCE:
        plan = fresh(call)
    else:
        with Tape(memoryview(key[-1]).cast("q")) as tape:
            template, words = compiled(call, *_recorded(call, tape))
            tree.add(tape, words, template, failed)
        trees.add(key[:-1], tree if len(tree.tapes) <= TREE_TAPES else Tree())
        plan = _plan(call, template, words)
    tree.misses += 1
    return plan


def _recorded(call: Call, tape: Tape) -> tuple[tuple[Any, ...], list[View]]:
    """The tape's inputs take the place of the integers that they were read from."""
    inputs = iter(tape.inputs)
    options, views = _with_inputs(call.options, inputs), []
    for view in call.views():
        shape, strides = (tuple(itertools.islice(inputs, len(view.shape))) for _ in range(2))
        views.append(view._replace(shape=shape, strides=strides))
    assert next(inputs, None) is None
    return options, views


def _with_inputs(node: Any, inputs: Iterator[Any]) -> Any:
    if isinstance(node, tuple):
        return getattr(node, "_make", tuple)([_with_inputs(item, inputs) for item in node])
    return next(inputs) if type(node) is int and node in INT64 else node
