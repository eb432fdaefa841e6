"""Links the programs of a stack's layers into one script, for images of any size.

Each layer has tapes of its own, which give its piece of the script. One tape for all the layers
would be recorded again whenever any of them made another choice, and a deep network's would be too
long to replay.
"""

from __future__ import annotations

import itertools
import struct
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from stook.core.arrays.ndarrays import scratch_allocator
from stook.core.arrays.tensors import view_of
from stook.core.cache import TREE_TAPES, Recent, Tree
from stook.core.operation import CACHE_LINE, Scratch, Shape, Site, Spelling, Tensor, View
from stook.dense.contraction.cpu import fetching_ahead
from stook.dense.conv.geometry import CHANNELS_LAST
from stook.ir import Buffer
from stook.ir.recorded import Tape, peek
from stook.runtime.cpu.entry_code import DONE, FAILED, Header, Line
from stook.runtime.cpu.native import native
from stook.runtime.cpu.script import assemble, start_threads
from stook.runtime.cpu.targets import host_target

NAME = "stack of layers"
_MOST_SCRIPTS = 32  # of one stack. One that has gone costs a replay for each layer
_WORD, _LAYOUT = struct.Struct("q"), struct.Struct("8q")  # an activation's sizes, then its strides
_NEEDS = struct.Struct("3q")  # a layer's work, and the bytes of its scratch and of its result

# A launch's buffers. The stack's arrays follow, and then the homes of its activations.
_ORIGIN, _RESULT, _FIRST_ARRAY = range(3)


class Wired(NamedTuple):
    """A layer in its stack. A *value* is one of the stack's inputs, or after those, a result."""

    layer: Any
    reads: list[int]  # values
    home: int | None  # of its result, among the parts of the working memory; None for the last


class Script(NamedTuple):
    words: bytes
    shape: Shape  # of the result
    starts: list[int]  # of each part of the working memory, and its end


class Linker:
    """A launch takes few arrays, so it finds the packed weights by their distance from one."""

    def __init__(
        self, wiring: Sequence[Wired], inputs: Sequence[Any], arrays: Sequence[int]
    ) -> None:
        self._origin, self._packed = np.empty(1), list[Tensor]()
        self._layers, self._scripts = list[_Layer](), Recent(_MOST_SCRIPTS)
        self._scratch = _FIRST_ARRAY + len(arrays)
        # Tensors of their own stand in for the arrays and the activations, and are never read.
        values = [each.detach() if place in arrays else each for place, each in enumerate(inputs)]
        views = [view_of(NAME, slot, values[at]) for slot, at in enumerate(arrays, _FIRST_ARRAY)]
        numbers = {id(values[at]): number for number, at in enumerate(arrays)}  # among `views`
        self._ranks = [len(view.shape) for view in views]
        for layer, reads, home in wiring:
            spelling, options, given = layer.call([values[place] for place in reads])
            varying = {at: numbers[id(t)] for at, t in enumerate(given) if id(t) in numbers}
            operands = [views[numbers[id(t)]] if id(t) in numbers else self._keep(t) for t in given]
            _, (shaped,) = spelling.lowered(options, [view.shaped for view in operands])
            buffer = Buffer(_RESULT if home is None else self._scratch + 1 + home)
            values.append(given[0].new_empty(()).expand(shaped.shape))
            numbers[id(values[-1])] = len(views)
            views.append(View.dense(buffer, *shaped))
            self._layers.append(_Layer(spelling, options, operands, varying, buffer, self._scratch))
        for following, layer in itertools.pairwise(reversed(self._layers)):
            layer.later = following.panels or following.later

    def _keep(self, packed: Tensor) -> View:
        self._packed.append(packed)
        distance = packed.data_ptr() - self._origin.ctypes.data
        return view_of(NAME, _ORIGIN, packed)._replace(buffer=Buffer(_ORIGIN, distance))

    def script(self, layouts: bytes) -> Script:
        """`layouts` has the sizes and strides of the arrays, as a call's key does."""
        if (script := self._scripts.get(layouts)) is None:
            script = self._scripts.take_old(layouts) or self._assemble(layouts)
            self._scripts.add(layouts, script)
        return script

    def _assemble(self, given: bytes) -> Script:
        ends = itertools.accumulate((2 * _WORD.size * rank for rank in self._ranks), initial=0)
        layouts = [given[start:stop] for start, stop in itertools.pairwise(ends)]
        script = array("q", assemble([]))
        script[Header.FIRST] = len(script)
        sizes = [0] * (1 + max(self._scratch, *[layer.result.slot for layer in self._layers]))
        for layer in self._layers:
            read = [layouts[number] for number in layer.varying.values()]
            words = layer.replay(_WORD.pack(len(script)) + b"".join(read))
            layouts.append(words[: _LAYOUT.size])
            work, scratch, result = _NEEDS.unpack_from(words, _LAYOUT.size)
            script.frombytes(words[_LAYOUT.size + _NEEDS.size :])
            script[Header.WORK] = max(script[Header.WORK], work)
            sizes[self._scratch] = max(sizes[self._scratch], scratch)
            sizes[layer.result.slot] = max(sizes[layer.result.slot], result)
        script.extend(_jump(DONE))
        start_threads(words := script.tobytes())
        lines = [size + -size % CACHE_LINE for size in sizes[self._scratch :]]
        shape = _LAYOUT.unpack(layouts[-1])[:4]
        return Script(words, shape, [*itertools.accumulate(lines, initial=0)])

    def run(self, script: Script, arrays: Sequence[Tensor], out: Tensor) -> None:
        *starts, size = script.starts
        # A power of two, so that the pool's block need not be fitted to every size of image.
        memory = scratch_allocator(1 << (size + CACHE_LINE).bit_length())()
        aligned = -native().address(memory) % CACHE_LINE
        parts = [memory[aligned + start :] for start in starts]
        native().launch(script.words, (self._origin, out, *arrays, *parts))


@dataclass
class _Layer:
    spelling: Spelling
    options: tuple[Any, ...]
    operands: list[View]
    varying: dict[int, int]  # the operands whose layouts change, with the number of each layout
    result: Buffer
    scratch: int  # its slot
    later: View | None = None  # the next panels that will be read
    tree: Tree = field(default_factory=Tree)

    @property
    def panels(self) -> View | None:
        last = self.operands[-1]
        return last if last.buffer.slot == _ORIGIN and len(last.shape) == 1 else None

    def replay(self, inputs: bytes) -> bytes:
        """What `_plan` gives for these words, from a tape if one fits them."""
        found: tuple[None, bytes] | int = native().replay(self.tree.address, inputs)
        if isinstance(found, tuple):
            return found[1]
        with Tape(memoryview(inputs).cast("q")) as tape:
            words = self._plan(*tape.inputs)
            if len(self.tree.tapes) <= TREE_TAPES:
                self.tree.add(tape, words, None, found)
        return array("q", map(peek, words)).tobytes()

    def _plan(self, position: int, *layouts: int) -> list[int]:
        """The result's layout, the layer's needs, and its lines for that position in a script."""
        operands, sizes, scratch = list(self.operands), iter(layouts), Scratch(self.scratch)
        for place in self.varying:
            rank = len(operands[place].shape)
            shape, strides = (tuple(itertools.islice(sizes, rank)) for _ in range(2))
            operands[place] = operands[place]._replace(shape=shape, strides=strides)
        how, (shaped,) = self.spelling.lowered(self.options, [view.shaped for view in operands])
        out = View.dense(self.result, *shaped, CHANNELS_LAST)
        program = self.spelling.operation.program(
            how, Site(operands, [out], scratch, host_target())
        )
        words = assemble(fetching_ahead(program, self.later))
        needs = words[Header.WORK], scratch.size, out.nbytes
        return [*out.shape, *out.strides, *needs, *_moved(words, position)]


def _moved(words: list[int], position: int) -> list[int]:
    """A script as a piece of a longer one. Its header becomes a jump, and it ends in the next."""
    moved, jumps = list(words), [int(Header.FIRST)]
    for jump in jumps:  # which grow as lines are found
        if (line := words[jump]) != FAILED:
            moved[jump] = position + (line or len(words))
        if line > DONE and line + Line.NEXT not in jumps:
            jumps += line + Line.NEXT, line + Line.ON_FAILURE
    return [*_jump(moved[Header.FIRST]), *moved[Header.SIZE :]]


def _jump(line: int) -> list[int]:
    """A line with no groups to run. It is as long as a header."""
    return [line if field == Line.NEXT else 0 for field in range(Line.SIZE)]
