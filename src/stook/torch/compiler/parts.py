"""Puts one call in the place of several nodes, and keeps those for the calls that it hands back."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.fx import Graph, GraphModule, Node

from stook.core.operation import Declined, Shape, Tensor
from stook.torch.compiler.nodes import example, insert, name_of, replace, typical
from stook.torch.compiler.reports import Part

TOO_SMALL = "it is too small to gain"


class Replacement:
    """Runs `ours` on the inputs of some nodes. If that declines, the nodes themselves run."""

    takes_any_strides = False  # so it can read a convolution's result as that lies

    def __init__(self, title: str, nodes: Collection[Node], further: Iterable[Any] = ()) -> None:
        """`further` has what `ours` reads besides the nodes' inputs."""
        self._nodes = sorted(nodes)
        read = [each for node in self._nodes for each in node.all_input_nodes if each not in nodes]
        self._inputs = list(dict.fromkeys([*read, *(e for e in further if isinstance(e, Node))]))
        self._theirs = _as_function(self._nodes, self._inputs)
        self.__name__ = title.replace(" ", "_")  # for the graph's code
        inner = [node.target.part for node in self._nodes if isinstance(node.target, Replacement)]
        names = [each.title for each in inner] or [name_of(node) for node in self._nodes]
        self.part: Part = Part(title, [*dict.fromkeys(names)] if inner else names)
        self.parts = [*inner, self.part]

    def reader(self, argument: Any) -> Callable[[tuple[Any, ...]], Any]:
        """Finds a node's value among the inputs of a call. Anything else is its own value."""
        if not isinstance(argument, Node):
            return lambda inputs: argument
        return operator.itemgetter(self._inputs.index(argument))

    def ours(self, inputs: tuple[Any, ...]) -> Tensor:
        raise NotImplementedError

    def __call__(self, *inputs: Any) -> Tensor:
        try:
            if forward_ad._current_level >= 0:  # examples and packed weights have no tangents
                raise Declined("it is differentiated in forward mode")
            result = self.ours(inputs)
        except Declined as reason:
            self.part.handed_back[str(reason)] += 1
        else:
            self.part.calls += 1
            return result
        return self._theirs(*inputs)

    def install(self) -> Node:
        """At the last of the nodes. The others go too, unless something else still reads them."""
        *others, last = self._nodes
        call = insert(last, self, *self._inputs, value=example(last))
        replace(last, call)
        for node in reversed(others):
            if not node.users:
                node.graph.erase_node(node)
        del self._nodes, self._inputs  # or the compiled function would keep every fake tensor
        return call


def _as_function(nodes: list[Node], inputs: list[Node]) -> Callable[..., Tensor]:
    graph = Graph()
    values = {node: graph.placeholder(f"input_{number}") for number, node in enumerate(inputs)}
    for node in nodes:
        values[node] = graph.node_copy(node, values.__getitem__)
        values[node].meta = {}
    graph.output(values[nodes[-1]])
    return GraphModule(torch.nn.Module(), graph).forward


def order_of(node: Node) -> Shape:
    """How PyTorch would lay out the node's axes in memory, from the outermost."""
    value = example(node)
    sizes, strides = ([*map(typical, each)] for each in (value.shape, value.stride()))
    return tuple(sorted(range(value.ndim), key=lambda axis: (-strides[axis], sizes[axis] == 1)))


def laid_out(x: Tensor, order: Shape) -> Tensor:
    """`x`, or a copy of it, with exactly the strides of that order."""
    shape, strides, step = x.shape, x.stride(), 1
    for axis in reversed(order):
        if strides[axis] != step:
            return torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device).copy_(x)
        step *= shape[axis] or 1
    return x
