"""Runs a stack of consecutive layers as one launch, and on a few images at a time.

With no Python between the layers, the threads never go to sleep, and every activation reuses memory
that is still in the cache. The first layers of an image network have small weights and large
activations, so on a whole batch each of them would wait for memory all the same.
"""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.fx import Node

from stook.core.arrays.cpu_tensors import TENSORS
from stook.core.arrays.tensors import is_watched, profiled, to_numpy
from stook.core.operation import Declined, Shaped, Spelling, Tensor
from stook.dense.conv.geometry import CHANNELS_LAST
from stook.runtime.cpu.key_code import MAX_ARRAYS
from stook.runtime.cpu.native import native
from stook.runtime.cpu.threads import get_num_threads
from stook.torch.compiler.layers.scripts import NAME, Linker, Wired
from stook.torch.compiler.nodes import are_equal, example, is_plain, shape_of, typical
from stook.torch.compiler.parts import Replacement

CACHED_BYTES = 4 << 20  # of one activation, so that a layer's input and result fit the last cache
_OWN_BUFFERS = 3  # of a launch: the packed weights, the result, and scratch


class Stackable(Replacement):
    """A layer that treats each image on its own, if it has `images`."""

    images: Sequence[int] = ()  # the inputs that are batches
    arrays: Sequence[int] = ()  # the inputs that every call reads: the images, and any others
    kept: int | None = None  # the input that holds packed weights

    def call(self, inputs: Sequence[Any]) -> tuple[Spelling, tuple[Any, ...], tuple[Tensor, ...]]:
        """What to `invoke`. Its other operands than the `arrays` must be from `kept`."""
        raise NotImplementedError


def stack_layers(block: Sequence[Node]) -> None:
    for chain in list(_chains(block)):
        while chain:
            end = _end_of_stack(chain)
            if (stack := Stack(chain[:end])).can_join:
                stack.install()
            chain = chain[end:]


def _images_of(node: Node) -> list[Any]:
    return [node.args[place] for place in getattr(node.target, "images", ())]


def _chains(block: Sequence[Node]) -> Iterator[list[Node]]:
    """Stackable calls on one batch, up to the first other node that reads one of them."""
    chain: list[Node] = []
    for node in block:
        if _images_of(node):
            if chain and not are_equal(shape_of(node)[:1], shape_of(chain[0])[:1]):
                yield chain
                chain = []
            chain.append(node)
        elif any(each in chain for each in node.all_input_nodes):
            yield chain
            chain = []
    yield chain


def _end_of_stack(chain: list[Node]) -> int:
    """Only its last layer is read outside it. Large activations get a stack of their own."""
    ends, readers = [], set[Node]()
    for end, node in enumerate(chain, 1):
        readers.discard(node)
        ends += [] if readers else [end]
        readers.update(node.users)
    large = [place for place, node in enumerate(chain[: ends[-1]]) if _is_large(node)]
    if not large:
        return ends[-1]
    before = [end for end in ends if end <= large[0]]
    return before[-1] if before else next(end for end in ends if end > large[-1])


def _bytes(node: Node, first_axis: int = 0) -> int:
    return math.prod(map(typical, shape_of(node)[first_axis:])) * int(example(node).itemsize)


def _is_large(node: Node) -> bool:
    """Whether its activations outweigh its weights, which each group of images reads again."""
    images = [node, *_images_of(node)]
    weights = [each for each in node.all_input_nodes if is_plain(each) and each not in images]
    largest = max(images, key=_bytes)
    is_heavy = _bytes(largest, 1) >= 2 * sum(map(_bytes, weights))
    return is_heavy and _bytes(largest) > max(CACHED_BYTES, _bytes(largest, 1))


def _homes(nodes: Sequence[Node]) -> dict[Node, int]:
    """Each activation reuses the memory of one that is no longer needed."""
    homes: dict[Node, int] = {}
    for node in nodes[:-1]:
        taken = {home for each, home in homes.items() if any(user >= node for user in each.users)}
        homes[node] = next(home for home in itertools.count() if home not in taken)
    return homes


class Stack(Replacement):
    """It can join its layers if some have packed weights, and a launch can take its buffers."""

    def __init__(self, nodes: list[Node]) -> None:
        super().__init__(NAME, nodes)
        number = {node: place for place, node in enumerate([*self._inputs, *nodes])}
        homes = _homes(nodes)
        self._wiring = [
            Wired(node.target, [number[each] for each in node.all_input_nodes], homes.get(node))
            for node in nodes
        ]

        def outside(places: Callable[[Stackable], Sequence[int]]) -> list[int]:
            found = {reads[place] for layer, reads, _ in self._wiring for place in places(layer)}
            return sorted(place for place in found if place < len(self._inputs))

        self._cut = outside(lambda layer: layer.images)
        self._arrays = outside(lambda layer: layer.arrays)
        self._kept = outside(lambda layer: [] if layer.kept is None else [layer.kept])
        self._dtype = to_numpy(example(nodes[-1]).dtype)
        self._group_bytes = sys.maxsize  # of the first input, for the images that run together
        if sum(map(_is_large, nodes)) > 1:
            first, largest = self._inputs[self._cut[0]], max(_bytes(node) for node in nodes)
            self._group_bytes = CACHED_BYTES * _bytes(first) // largest
        buffers = _OWN_BUFFERS + len(self._arrays) + len({*homes.values()})
        self.can_join = len(self._kept) == 1 and buffers <= MAX_ARRAYS

    def ours(self, inputs: tuple[Any, ...]) -> Tensor:
        first, out = inputs[self._cut[0]], None
        count = first.shape[0]
        step = max(self._group_bytes * count // max(first.nbytes, 1), 1)
        for start in range(0, max(count, 1), step):
            group = inputs if count <= step else self._group(inputs, slice(start, start + step))
            arrays = tuple([group[place] for place in self._arrays])
            key = native().describe(None, (), arrays)
            if key is None or inputs[self._kept[0]] is None or is_watched():
                raise Declined("its tensors are traced, transformed or freed")
            linker = self._linker(group)
            script = linker.script(key[-1])
            if out is None:
                shaped = Shaped((count, *script.shape[1:]), self._dtype)
                out = TENSORS.empty(NAME, shaped, CHANNELS_LAST)
            with profiled(NAME, arrays):
                linker.run(script, arrays, out[start:] if start else out)
            for layer, _, _ in self._wiring:
                layer.part.calls += 1
        return out

    def _group(self, inputs: Sequence[Any], images: slice) -> list[Any]:
        some = list(inputs)
        for place in self._cut:
            some[place] = inputs[place][images]
        return some

    def _linker(self, inputs: Sequence[Any]) -> Linker:
        kept, key = inputs[self._kept[0]], (self, get_num_threads())
        linker: Linker | None = kept.get(key)
        if linker is None:
            linker = kept[key] = Linker(self._wiring, inputs, self._arrays)
        return linker
