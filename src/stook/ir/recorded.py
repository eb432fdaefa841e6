"""Integers that record what a planner does to them, so that its plan can serve other sizes.

Arithmetic is appended to a tape. A comparison gives its real answer, and leaves a guard that a
replay must pass. Any other use (a hash, a loop's length, a float, a text) pins the integer: it
leaves a guard on the exact value. So a planner is plain Python and is right whatever it does, and
it serves more sizes the less it compares and pins.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import Any, Self, TypeAlias

INT64 = range(-(2**63), 2**63)

# A register plus a constant, one of them zero. Register 0 holds zero; the inputs come next.
Term: TypeAlias = tuple[int, int]


class Op(IntEnum):
    """Those up to `BIT_LENGTH` have Python's meaning. Each of the next four is a guard."""

    ADD = 0
    SUBTRACT = 1
    MULTIPLY = 2
    DIVIDE = 3
    MODULO = 4
    MIN = 5
    MAX = 6
    AND = 7
    OR = 8
    SHIFT_LEFT = 9
    SHIFT_RIGHT = 10
    BIT_LENGTH = 11
    LESS = 12
    AT_MOST = 13
    EQUAL = 14
    UNEQUAL = 15
    RETURN = 16


class Tape:
    """Line i writes the i-th register after the inputs. No line is written twice."""

    def __init__(self, inputs: Iterable[int]) -> None:
        self.take_inputs(inputs)
        self.lines: dict[tuple[Op, Term, Term], Any] = {}  # each with its result
        self.is_open = True

    def take_inputs(self, inputs: Iterable[int]) -> None:
        """Before any line is written."""
        self.inputs: list[Any] = [Recorded(self, place, n) for place, n in enumerate(inputs, 1)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.is_open, self.inputs, self.lines = False, [], {}  # which also breaks their cycles

    def add(self, line: tuple[Op, Term, Term], value: int | None = None) -> Any:
        if line not in self.lines:
            register = len(self.inputs) + len(self.lines) + 1
            self.lines[line] = None if value is None else Recorded(self, register, value)
        return self.lines[line]


def term_of(size: Any) -> Term:
    if type(size) is not Recorded:
        return 0, size
    if not size._register:
        return 0, size._value
    if not size._tape.is_open:
        raise RuntimeError("a size was kept from the planning of one call, and used after it")
    return size._register, 0


def peek(size: Any) -> int:
    """The value in this call, unrecorded: only for whoever also records how it came about."""
    return size._value if type(size) is Recorded else size


def _is_free(size: Any) -> bool:
    return type(size) is Recorded and size._register != 0


def _pinned(size: Any) -> Any:
    return size.__index__() if type(size) is Recorded else size


def _is_word(number: Any) -> bool:
    return isinstance(number, int) and INT64.start <= number < INT64.stop


def _arithmetic(op: Op, function: Callable[[Any, Any], Any], identity: int | None = None) -> Any:
    commutes = op in (Op.ADD, Op.MULTIPLY, Op.MIN, Op.MAX, Op.AND, Op.OR)

    def apply(a: Any, b: Any) -> Any:
        if type(a) is int is type(b):
            return function(a, b)
        x, y = peek(a), peek(b)
        if not (_is_word(x) and _is_word(y) and _is_word(value := function(x, y))):
            return function(_pinned(a), _pinned(b))
        left, right = term_of(a), term_of(b)
        if commutes and left < right:
            a, left, right = b, right, left
        if not (left[0] or right[0]) or (op is Op.MULTIPLY and right == (0, 0)):
            return int(value)  # `min` could give a `Fixed`
        if right == (0, identity):
            return a
        return (a if left[0] else b)._tape.add((op, left, right), value)

    return apply


def _swapped(function: Callable[[Any, Any], Any]) -> Any:
    return lambda a, b: function(b, a)


def _pinning(function: Callable[..., Any]) -> Any:
    return lambda *operands: function(*map(_pinned, operands))


def _less(a: Any, b: Any) -> bool:
    x, y, left, right = peek(a), peek(b), term_of(a), term_of(b)
    # A constant beyond 64 bits is beyond every register, and needs no guard.
    if left[0] != right[0] and _is_word(x) and _is_word(y):
        line = (Op.LESS, left, right) if x < y else (Op.AT_MOST, right, left)
        (a if left[0] else b)._tape.add(line)
    return bool(x < y if isinstance(x, int) and isinstance(y, int) else _pinned(a) < _pinned(b))


def _equal(a: Recorded, b: Any) -> bool:
    y = peek(b)
    if not isinstance(y, int):
        return bool(hasattr(y, "__float__") and _pinned(a) == y)
    holds, (low, high) = a._value == y, sorted((term_of(a), term_of(b)))
    if low[0] != high[0] and _is_word(y):
        (a if a._register else b)._tape.add((Op.EQUAL if holds else Op.UNEQUAL, low, high))
        if holds:  # from here on they are one, which shortens the tape
            for size in filter(_is_free, (a, b)):
                size._register = low[0]
    return holds


_min, _max = _arithmetic(Op.MIN, min), _arithmetic(Op.MAX, max)
_add, _subtract = _arithmetic(Op.ADD, operator.add, 0), _arithmetic(Op.SUBTRACT, operator.sub, 0)
_multiply = _arithmetic(Op.MULTIPLY, operator.mul, 1)
_divide = _arithmetic(Op.DIVIDE, operator.floordiv, 1)
_modulo = _arithmetic(Op.MODULO, operator.mod)
_and, _or = _arithmetic(Op.AND, operator.and_), _arithmetic(Op.OR, operator.or_, 0)
_shift_left = _arithmetic(Op.SHIFT_LEFT, operator.lshift, 0)
_shift_right = _arithmetic(Op.SHIFT_RIGHT, operator.rshift, 0)
_bit_length = _arithmetic(Op.BIT_LENGTH, lambda a, _: a.bit_length())


class Recorded:
    """Not a subclass of `int`, which `range`, `struct` and NumPy would read without asking."""

    __slots__ = ("_register", "_tape", "_value")
    __class__ = property(lambda self: int)  # but `isinstance` agrees

    def __init__(self, tape: Tape, register: int, value: int) -> None:
        self._tape, self._register, self._value = tape, register, value

    __add__, __radd__ = _add, _add
    __sub__, __rsub__ = _subtract, _swapped(_subtract)
    __mul__, __rmul__ = _multiply, _multiply
    __floordiv__, __rfloordiv__ = _divide, _swapped(_divide)
    __mod__, __rmod__ = _modulo, _swapped(_modulo)
    __and__, __rand__, __or__, __ror__ = _and, _and, _or, _or
    __lshift__, __rlshift__ = _shift_left, _swapped(_shift_left)
    __rshift__, __rrshift__ = _shift_right, _swapped(_shift_right)
    __lt__, __gt__, __eq__ = _less, _swapped(_less), _equal
    __truediv__, __rtruediv__ = _pinning(operator.truediv), _swapped(_pinning(operator.truediv))
    __pow__, __rpow__ = _pinning(pow), _swapped(_pinning(pow))
    __hash__, __repr__, __format__ = _pinning(hash), _pinning(repr), _pinning(format)

    def __index__(self) -> int:
        _equal(self, self._value)
        return self._value

    def __le__(self, other: Any) -> bool:
        return not _less(other, self)

    def __ge__(self, other: Any) -> bool:
        return not _less(self, other)

    def __bool__(self) -> bool:
        return not _equal(self, 0)

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return _max(self, -self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def bit_length(self) -> Any:
        return _bit_length(self, 0)


# Python's own `min`, `max`, `>=` and `if` leave guards, and each guard that goes both ways doubles
# the tapes. These four leave none.


def smaller(*sizes: int) -> int:
    return functools.reduce(_min, sizes)


def larger(*sizes: int) -> int:
    return functools.reduce(_max, sizes)


def at_least(a: int, b: int) -> int:
    """1 if a >= b, else 0."""
    return smaller(larger(a - b + 1, 0), 1)


def either(flag: int, if_one: int, if_zero: int) -> int:
    return if_zero + flag * (if_one - if_zero)
