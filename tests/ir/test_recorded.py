"""Recorded integers and the interpreter that replays them, against Python's own integers."""

import math
import operator
from array import array

import numpy as np
import pytest

from stook.ir import at_least, either, larger, smaller
from stook.ir.recorded import INT64, Tape, peek
from stook.runtime.cpu.native import native
from stook.runtime.cpu.replay import Code

EDGES = [0, 1, -1, 2, -2, 7, 63, 64, 2**31, -(2**31), 2**32 + 1, 2**62, 2**63 - 1, -(2**63)]
STEPS = [
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod),
    *(operator.and_, operator.or_, smaller, larger, at_least),
    lambda a, b: a << b % 70,
    lambda a, b: a >> b % 70,
    lambda a, b: abs(a) - b.bit_length(),
    lambda a, b: -divmod(a, b)[1],
    lambda a, b: either(at_least(a, b), a, 3),
    lambda a, b: min(a, b),
    lambda a, b: a if a <= b else 5,
    lambda a, b: a + (a == b) + (a != 2) + (b > 2**70) + bool(b),
    lambda a, b: len(range(a % 3)) + {1: b}.get(a % 2, 0),
    lambda a, b: int(0.5 * (a % 8)) + math.gcd(b % 12, 8) + len(f"{a % 20}"),
]


def record(function, inputs):
    with Tape(inputs) as tape:
        outputs = function(*tape.inputs)
        return Code(tape, outputs, "label"), list(map(peek, outputs))


def replay(code, inputs):
    """None if a guard fails."""
    found = native().replay(code.address, array("q", inputs).tobytes())
    return None if type(found) is int else memoryview(found[1]).cast("q").tolist()


def evaluated(function, inputs):
    try:
        outputs = function(*inputs)
    except ZeroDivisionError:
        return None
    return outputs if all(each in INT64 for each in outputs) else None


def test_a_replay_gives_what_python_does_or_nothing(rng):
    def numbers():
        small = rng.integers(-9, 30, 3).tolist()
        return [EDGES[rng.integers(len(EDGES))] if rng.random() < 0.15 else n for n in small]

    replayed = 0
    for _ in range(600):
        program = [(rng.integers(len(STEPS)), *rng.integers(4 + i, size=2)) for i in range(4)]

        def function(*inputs, program=program):
            values = [*inputs, 6]
            for step, a, b in program:
                values.append(STEPS[step](values[a], values[b]))
            return values[-2:]

        if (expected := evaluated(function, inputs := numbers())) is None:
            continue
        code, outputs = record(function, inputs)
        assert outputs == expected
        assert replay(code, inputs) == expected or -(2**63) in inputs  # whose `% -1` would trap
        for other in (numbers() for _ in range(30)):
            found = replay(code, other)
            assert found is None or found == evaluated(function, other), (program, inputs, other)
            replayed += found is not None
    assert replayed > 3000


@pytest.mark.parametrize(
    "use",
    [range, hash, float, str, np.empty, "{:,}".format, math.sqrt, [0].__mul__, lambda n: n / 2],
)
def test_any_other_use_pins_a_size(use):
    code, _ = record(lambda n: (use(n), [n + 1])[1], [5])
    assert (replay(code, [5]), replay(code, [6])) == ([6], None)


def test_choices_without_guards_serve_every_size():
    code, _ = record(lambda a, b: [either(at_least(a, b), smaller(a, 9), larger(b, 4))], [1, 2])
    assert [replay(code, each) for each in ([20, 3], [3, 3], [0, 1])] == [[9], [3], [4]]


def test_a_size_that_outlives_its_tape_fails_loudly():
    with Tape([5]) as tape:
        (kept,) = tape.inputs
    with Tape([6]) as tape:
        for use in (int, lambda n: n + tape.inputs[0], lambda n: n < 9):
            with pytest.raises(RuntimeError, match="kept from the planning of one call"):
                use(kept)
