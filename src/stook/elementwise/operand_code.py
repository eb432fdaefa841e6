"""`as_operands` in compiled code, for `stook.Array`s and Python's numbers.

On a small array, Python would take longer over it than the core's `front` does over the call, whose
steps follow here.
"""

from __future__ import annotations

import functools
from typing import Any

from stook.core import front
from stook.core.arrays.resident import Resident
from stook.core.operation import Array, Spelling
from stook.elementwise.operation import python_scalar
from stook.formula.promotion import NUMPY, OWN_SCALAR
from stook.ir import POINTER, Pointer, Value
from stook.ir.host import HostBuilder
from stook.runtime.cpu import objects
from stook.runtime.cpu.references import References, slot

_NEGATIVE_ZERO = -(2**63)  # its bits. The cache of numbers would take it for 0


def try_apply(spelling: Spelling, values: tuple[Any, ...]) -> Array | None:
    """As `apply`, or None if Python must do it. The compiled function takes this one's place."""
    # With a cache for each type, neither need put the type in its keys.
    numbers = {name: functools.lru_cache(256)(python_scalar) for name in ("from_float", "from_int")}
    compiled = front.compiled(apply_in_front, rules=NUMPY, own_scalar=OWN_SCALAR, **numbers)
    globals()["try_apply"] = compiled
    return compiled(spelling, values)


def apply_in_front(k: HostBuilder, state: Value, arguments: Value, count: Value) -> Value:
    spelling, values = (Pointer(arguments, POINTER)[place] for place in range(2))
    references, nothing, size = References(k), k.symbol("is_None"), objects.length(values)
    options, operands = references.new_tuple(size + 2), references.new_tuple(size)
    objects.items(options)[0] = objects.shared(k, k.symbol("rules"))
    objects.items(options)[1] = objects.none(k)
    has_array, follows = k.var(0), k.var(1)
    for place in k.range(0, size):
        value = objects.items(values)[place]
        operand, hint = objects.items(operands).at(place), objects.items(options).at(place + 2)
        with k.when(objects.is_a(k, value, "Array")):
            has_array.set(1)
            operand.store(objects.shared(k, front.unwrapped(k, references, value, follows)))
            rank = objects.length(slot(value, Resident, "_shape").load())
            hint.store(objects.shared(k, k.select(rank == 0, k.symbol("own_scalar"), nothing)))
        with k.otherwise():
            number = objects.items(_from_number(k, references, value))
            operand.store(objects.shared(k, number[0]))
            hint.store(objects.shared(k, number[1]))
    references.give_if(has_array == 0, nothing)
    key = references.called(k.symbol("describe"), spelling, options, operands)
    result, allocate = front.run_kept_plan(k, references, key, operands, nothing)
    return references.give(front.wrapped(k, references, result, allocate, follows))


def _from_number(k: HostBuilder, references: References, value: Value) -> Value:
    """As `python_scalar`. Anything but a float or an int is left to Python."""
    is_float, nothing = objects.is_a(k, value, "PyFloat_Type"), k.symbol("is_None")
    with k.when(is_float):
        references.give_if(objects.fields(value)[0] == _NEGATIVE_ZERO, nothing)
    with k.otherwise():
        references.give_if(~objects.is_a(k, value, "PyLong_Type"), nothing)
    cached = k.select(is_float, k.symbol("from_float"), k.symbol("from_int"))
    return references.called(cached, value)
