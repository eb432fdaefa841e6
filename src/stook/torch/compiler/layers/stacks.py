"""Runs a stack of consecutive layers as one launch, and on a few images at a time.

With no Python between the layers, the threads never go to sleep, and every activation reuses memory
that is still in the cache. The first layers of an image network have small weights and large
activations, so on a whole batch each of them would wait for memory all the same.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.fx import Node

from stook.core.arrays.cpu_tensors import TENSORS
from stook.core.arrays.kind import Form
from stook.core.arrays.tensors import is_watched, profiled, to_numpy, view_of
from stook.core.cache import Recent
from stook.core.operation import CACHE_LINE, Declined, Scratch, Shaped, Site, Spelling, Tensor, View
from stook.dense.contraction.cpu import fetching_ahead
from stook.ir import Buffer, Step
from stook.runtime.cpu.key_code import MAX_ARRAYS
from stook.runtime.cpu.native import native
from stook.runtime.cpu.script import launcher
from stook.runtime.cpu.threads import get_num_threads
from stook.runtime.program import Branch
from stook.torch.compiler.nodes import are_equal, example, fixed, is_plain, shape_of, typical
from stook.torch.compiler.parts import Replacement

CACHED_BYTES = 4 << 20  # of one activation, so that a layer's input and result fit the last cache
CHANNELS_LAST = (0, 2, 3, 1)
_MOST_LAUNCHES = 32  # of one stack: each serves one size of batch
_NAME, _BYTES = "stack of layers", Form(np.dtype(np.uint8), True)

# With the places of what each reads, among the stack's inputs and then the layers' results.
Layers: TypeAlias = list[tuple[Any, list[int]]]


class Stackable(Replacement):
    """A layer that treats each image on its own, if it has `images`."""

    arrays: Sequence[int] = ()  # the inputs that every call reads: the images, and any others
    kept: int | None = None  # the input that holds packed weights

    def call(self, inputs: Sequence[Any]) -> tuple[Spelling, tuple[Any, ...], tuple[Tensor, ...]]:
        """What to `invoke`. Its other operands than the `arrays` must be from `kept`."""
        raise NotImplementedError


def stack_layers(block: Sequence[Node]) -> None:
    for chain in list(_chains(block)):
        while chain:
            end = _end_of_stack(chain)
            if (stack := Stack(chain[:end])).gains:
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


class Stack(Replacement):
    """Its layers are *joined* into one program if their images are always of one size."""

    def __init__(self, nodes: list[Node]) -> None:
        super().__init__(_NAME, nodes)
        number = {node: place for place, node in enumerate([*self._inputs, *nodes])}
        self._layers: Layers = [
            (node.target, [number[each] for each in node.all_input_nodes]) for node in nodes
        ]

        def outside(places: Callable[[Stackable], Sequence[int]]) -> list[int]:
            found = {read[place] for layer, read in self._layers for place in places(layer)}
            return sorted(place for place in found if place < len(self._inputs))

        self._cut = outside(lambda layer: layer.images)
        self._arrays = outside(lambda layer: layer.arrays)
        self._kept = outside(lambda layer: [] if layer.kept is None else [layer.kept])
        self._image: Any = tuple(map(fixed, shape_of(nodes[-1])[1:]))
        self._dtype = to_numpy(example(nodes[-1]).dtype)
        self._step = sys.maxsize
        if sum(map(_is_large, nodes)) > 1:
            self._step = max(CACHED_BYTES // max(_bytes(node, 1) for node in nodes), 1)
        # Layers that run apart replay their tapes, which is far quicker than to plan them all anew.
        has_one_size = all(None not in map(fixed, shape_of(node)[1:]) for node in nodes)
        self._is_joined = has_one_size and len(self._kept) == 1
        self._is_joined &= len(self._arrays) + 3 <= MAX_ARRAYS
        self.gains = self._is_joined or self._step < sys.maxsize

    def ours(self, inputs: tuple[Any, ...]) -> Tensor:
        count, step = inputs[self._cut[0]].shape[0], self._step
        if not self._is_joined:
            groups = (self._theirs(*self._group(inputs, n)) for n in range(0, count, step))
            return torch.cat([*groups]) if count > step else self._theirs(*inputs)
        out = TENSORS.empty(_NAME, Shaped((count, *self._image), self._dtype), CHANNELS_LAST)
        if count <= step:
            self._launch(inputs, out)
        else:
            for start in range(0, count, step):
                self._launch(self._group(inputs, start), out[start:])
        return out

    def _group(self, inputs: Sequence[Any], start: int) -> list[Any]:
        some = list(inputs)
        for place in self._cut:
            some[place] = inputs[place][start : start + self._step]
        return some

    def _launch(self, inputs: Sequence[Any], out: Tensor) -> None:
        kept, arrays = inputs[self._kept[0]], tuple([inputs[place] for place in self._arrays])
        key = native().describe(None, (get_num_threads(),), arrays)
        if key is None or is_watched():
            raise Declined("its tensors are traced or transformed")
        if (launches := kept.get(self)) is None:
            launches = kept[self] = Recent(_MOST_LAUNCHES)
        if (launch := launches.get(key)) is None:
            launch = launches.take_old(key) or _Launch(self._layers, inputs, self._arrays)
            launches.add(key, launch)
        for layer, _ in self._layers:
            layer.part.calls += 1
        with profiled(_NAME, arrays):
            launch.run(*arrays, launch.origin, out, launch.new_scratch())


class _Launch:
    """Its buffers are the arrays, an origin for the packed weights, the result, and scratch."""

    def __init__(self, layers: Layers, inputs: Sequence[Any], arrays: Sequence[int]) -> None:
        self.origin, self._packed = torch.empty(1, device="cpu"), list[Tensor]()
        origin, result, scratch = range(len(arrays), len(arrays) + 3)
        # Tensors of their own stand in for the arrays and the activations, and are never read.
        values = [each.detach() if place in arrays else each for place, each in enumerate(inputs)]
        known = {id(values[at]): view_of(_NAME, slot, values[at]) for slot, at in enumerate(arrays)}
        program, room, live = list[Step | Branch](), 0, dict[int, range]()
        for number, (layer, read) in enumerate(layers, 1):
            spelling, options, operands = layer.call([values[place] for place in read])
            views = [known.get(id(each)) or self._keep(each, origin) for each in operands]
            how, (shaped,) = spelling.lowered(options, [each.shaped for each in views])
            buffer = Buffer(result)
            if number < len(layers):
                live[len(values)] = own = _first_gap(live.values(), shaped.nbytes)
                buffer = Buffer(scratch, own.start)
            values.append(operands[0].new_empty(()).expand(shaped.shape))
            out = known[id(values[-1])] = View.dense(
                buffer, shaped.shape, shaped.dtype, CHANNELS_LAST
            )
            work = Scratch(scratch, max((span.stop for span in live.values()), default=0))
            program += spelling.operation.program(how, Site(views, [out], work, TENSORS.target()))
            later = {place for _, read in layers[number:] for place in read}
            room, live = max(room, work.size), {place: live[place] for place in later & {*live}}
        self.run = launcher(fetching_ahead(program))
        self.new_scratch = TENSORS.allocator(_BYTES, room, (room,), (1,), False)

    def _keep(self, packed: Tensor, origin: int) -> View:
        """A launch takes few arrays, so it finds these by their distance from one."""
        self._packed.append(packed)
        view = view_of(_NAME, origin, packed)
        return view._replace(buffer=view.buffer.moved(packed.data_ptr() - self.origin.data_ptr()))


def _first_gap(taken: Iterable[range], size: int) -> range:
    """The lowest whole cache lines that hold `size` bytes."""
    start, size = 0, size + -size % CACHE_LINE
    for span in sorted(taken, key=lambda span: span.start):
        if span.start - start >= size:
            break
        start = max(start, span.stop)
    return range(start, start + size)
