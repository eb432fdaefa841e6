"""Tapes as words, and the compiled interpreter that replays any of them.

A guard that fails leads on to the tape that was recorded when it first failed, past the lines that
the two share. So the tapes of one operation form a tree, and a replay walks one path in it.
"""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

from stook.ir import BOOL, I64, I128, POINTER, U16, U64, Pointer, Value
from stook.ir.host import HostBuilder
from stook.ir.recorded import Op, Tape, term_of
from stook.runtime.cpu import objects

MAX_REGISTERS = 4096  # they are on the stack


class Word(IntEnum):
    """Of a line. The first holds four uint16: the op, its result's register, a's and b's."""

    PACKED = 0
    A = 1  # the constants
    B = 2
    OTHERWISE = 3  # the address of the line to go on at if this one fails, or 0
    SIZE = 4


class Code:
    """A tape that ends by giving `(label, outputs)`, the second as the bytes of int64 words."""

    def __init__(self, tape: Tape, outputs: Sequence[Any], label: object) -> None:
        self._label, self._words = label, array("q")
        for result, (op, a, b) in enumerate(tape.lines, len(tape.inputs) + 1):
            self._words.extend((op | result << 16 | a[0] << 32 | b[0] << 48, a[1], b[1], 0))
        terms = list(map(term_of, outputs))
        patches = [
            word for i, (register, _) in enumerate(terms) if register for word in (i, register)
        ]
        self._words.extend((Op.RETURN, len(terms), len(patches), id(label)))
        self._words.extend([*(constant for _, constant in terms), *patches])
        self.address, self._lines = self._words.buffer_info()[0], len(tape.lines)

    @staticmethod
    def fits(tape: Tape) -> bool:
        return len(tape.inputs) + len(tape.lines) < MAX_REGISTERS

    def lead_to(self, other: Code, failed: int) -> None:
        """If the line at the address `failed` is one of ours, let `other` take over from it."""
        end = (failed - self.address) // 8
        if 0 <= end < self._lines * Word.SIZE:
            columns = [slice(word, end, Word.SIZE) for word in (Word.PACKED, Word.A, Word.B)]
            is_shared = all(self._words[each] == other._words[each] for each in columns)
            self._words[end + Word.OTHERWISE] = other.address + 8 * end * is_shared


def replay(k: HostBuilder, state_array: Value, arguments: Value, count: Value) -> Value:
    """`replay(address, inputs)`: what the tape gives, or the address of the line that failed."""
    start, inputs = (Pointer(arguments, POINTER)[i] for i in range(2))
    registers = k.local(MAX_REGISTERS, I64)
    registers[0] = 0
    for i in k.range(0, k.min(objects.length(inputs) >> 3, MAX_REGISTERS - 1)):
        registers[1 + i] = objects.content(inputs)[i]
    position = k.var(k.call("PyLong_AsLongLong", I64, start))
    with k.loop():
        line = Pointer(position.to(POINTER), I64)
        op, result, a, b = (line.of(U16)[part].to(I64) for part in range(4))
        k.break_if(op == Op.RETURN)
        value, passes = _evaluate(k, op, registers[a] + line[Word.A], registers[b] + line[Word.B])
        with k.when(passes, likely=True):
            registers[result] = value
            position += 8 * Word.SIZE
        with k.otherwise():
            k.return_if(line[Word.OTHERWISE] == 0, lambda k: objects.new_int(k, position))
            position.set(line[Word.OTHERWISE])

    line = Pointer(position.to(POINTER), I64)
    constants, size = line.at(Word.SIZE), line[Word.A]
    outputs, patches = objects.new_bytes(k, constants, 8 * size), constants.at(size)
    for patch in k.range(0, line[Word.B], 2):
        objects.content(outputs)[patches[patch]] = registers[patches[patch + 1]]
    pair = objects.new_tuple(k, 2)
    objects.items(pair)[0] = objects.shared(k, line.of(POINTER)[Word.OTHERWISE])
    objects.items(pair)[1] = outputs
    return pair


def _evaluate(k: HostBuilder, op: Value, a: Value, b: Value) -> tuple[Value, Value]:
    """The line's value, and whether it passes: arithmetic fails where int64 is not Python's."""
    value, passes = k.var(0), k.var(k.constant(1, BOOL))

    def exactly(wide: Value) -> None:
        value.set(wide.to(I64))
        passes.set(passes & (value.to(I128) == wide))

    def divide(is_modulo: bool) -> None:
        passes.set((b != 0) & ((b != -1) | (a != -(2**63))))
        with k.when(passes):
            rest = a % b
            is_low = ((rest != 0) & ((rest ^ b) < 0)).to(I64)
            value.set(rest + is_low * b if is_modulo else a // b - is_low)

    def shift_left() -> None:
        passes.set((b >= 0) & ((b < 64) | (a == 0)))
        exactly(a.to(I128) << (b & 63).to(I128))

    def shift_right() -> None:
        passes.set(b >= 0)
        value.set(a >> k.clamp(b, 0, 63))

    def bit_length() -> None:
        bits = k.select(a < 0, -a, a).view(U64)
        for shift in (1, 2, 4, 8, 16, 32):
            bits = bits | bits >> shift
        value.set(k.popcount(bits).view(I64))

    cases = {
        Op.ADD: lambda: exactly(a.to(I128) + b.to(I128)),
        Op.SUBTRACT: lambda: exactly(a.to(I128) - b.to(I128)),
        Op.MULTIPLY: lambda: exactly(a.to(I128) * b.to(I128)),
        Op.DIVIDE: lambda: divide(False),
        Op.MODULO: lambda: divide(True),
        Op.MIN: lambda: value.set(k.min(a, b)),
        Op.MAX: lambda: value.set(k.max(a, b)),
        Op.AND: lambda: value.set(a & b),
        Op.OR: lambda: value.set(a | b),
        Op.SHIFT_LEFT: shift_left,
        Op.SHIFT_RIGHT: shift_right,
        Op.BIT_LENGTH: bit_length,
        Op.LESS: lambda: passes.set(a < b),
        Op.AT_MOST: lambda: passes.set(a <= b),
        Op.EQUAL: lambda: passes.set(a == b),
        Op.UNEQUAL: lambda: passes.set(a != b),
    }
    k.switch(op, cases)
    return value.get(), passes.get()
