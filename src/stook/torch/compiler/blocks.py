"""Cuts a graph into blocks in which nothing is written, so that a node may run later than it stood.

A write to a tensor that nothing else can see, as in `zeros.scatter_add_(...)` or in an in-place
ReLU, is no cut: it gives a new value, as its functional form would.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch.fx import Graph, Node

from stook.core.operation import Declined
from stook.torch.compiler.indexing import Scatter, access_of
from stook.torch.compiler.nodes import (
    aliased_by,
    example,
    fresh_like,
    insert,
    is_in_place,
    is_plain,
    shape_of,
    storages_of,
    typical,
    written_by,
)


class Blocks:
    def __init__(self, graph: Graph) -> None:
        self._ends: list[Node] = []  # the nodes that write or change a mode, and the output
        self._written: set[int] = set()  # storages
        self._outside: set[int] = set()  # those of the graph's inputs and results
        block: set[Node] = set()
        for node in list(graph.nodes):
            if not node.op.startswith("call"):
                self._outside.update(*map(_memory_of, (node, *node.all_input_nodes)))
            written = written_by(node)
            if written and is_in_place(node) and _gives_its_target(node):
                if _is_private(written[0], block):
                    written = None
                elif _is_large_scatter(node):
                    node = _through_copy(node)
            if written is not None or node.op == "output":
                self._ends.append(node)
                self._written.update(*map(_memory_of, written or ()))
                block = set()
            elif node.op.startswith("call"):
                block.add(node)

    def __iter__(self) -> Iterator[list[Node]]:
        """The calls in each block, as they now stand."""
        ends = set(self._ends)
        for end in self._ends:
            block, node = [], end.prev
            while node.op != "root" and node not in ends:
                block += [node] if node.op.startswith("call") else []
                node = node.prev
            yield block[::-1]

    def is_written(self, node: Node) -> bool:
        return bool(self._written & _memory_of(node))

    def is_exposed(self, node: Node) -> bool:
        """Whether the graph's caller can reach its memory."""
        return bool(self._outside & _memory_of(node))


def _memory_of(node: Node) -> set[int]:
    storages = storages_of(node)
    while aliased := aliased_by(node):
        storages |= storages_of(node := aliased[0])
    return storages


def _gives_its_target(node: Node) -> bool:
    """If so, later nodes are made to read the target from here, so that they depend on it."""
    target = node.args[0] if node.args else None
    if not (isinstance(target, Node) and is_plain(node) and example(node) is example(target)):
        return False
    target.replace_all_uses_with(node, lambda user: user > node)
    return True


def _is_private(node: Node, block: set[Node]) -> bool:
    """Whether its memory was made in this block, and has had one reader at each step since."""
    is_alone = node in block and len(node.users) == 1
    return is_alone and all(_is_private(each, block) for each in aliased_by(node))


def _is_large_scatter(node: Node) -> bool:
    """With at least as many updates as places, it repays two copies of its target."""
    with contextlib.suppress(Declined):
        if isinstance(found := access_of(node), Scatter):
            return typical(shape_of(found.ids)[0]) >= typical(shape_of(found.base)[0])
    return False


def _through_copy(node: Node) -> Node:
    """x.scatter_add_(...) becomes x.copy_(x.clone().scatter_add_(...)). Gives that `copy_`."""
    target = node.all_input_nodes[0]
    copy = insert(node.next, "copy_", target, node, value=example(target))
    node.replace_all_uses_with(copy, lambda user: user is not copy)
    node.meta["example_value"] = fresh_like(target)
    node.update_arg(0, insert(node, "clone", target, value=example(node)))
    return copy
