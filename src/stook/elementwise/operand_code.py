"""`as_operands` in compiled code, for `stook.Array`s and Python's numbers.

On a small array, Python would take longer over it than the core's `front` does over the call.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from stook.core import front
from stook.core.arrays import resident
from stook.core.operation import Array, Spelling
from stook.elementwise.operation import python_scalar
from stook.formula.promotion import NUMPY, OWN_SCALAR
from stook.ir import POINTER, Pointer, Value
from stook.ir.host import HostBuilder
from stook.runtime.cpu import objects
from stook.runtime.cpu.native import builtin
from stook.runtime.cpu.references import References, slot

_NEGATIVE_ZERO = -(2**63)  # its bits. The cache of numbers would take it for 0


def try_apply(spelling: Spelling, values: tuple[Any, ...]) -> Array | None:
    """As `apply`, or None if `front` leaves it. The compiled function takes this one's place."""
    compiled = builtin(apply_in_front, **{name: id(each) for name, each in _imports().items()})
    globals()["try_apply"] = compiled
    return compiled(spelling, values)


@functools.cache
def _imports() -> dict[str, Any]:
    """The Python objects that the compiled code names."""
    return {
        "Array": type(resident.on_cpu(np.empty(0))),
        "front": front.loaded(),
        "number": functools.lru_cache(256, typed=True)(python_scalar),
        "rules": NUMPY,
        "own_scalar": OWN_SCALAR,
        "is_None": None,
    }


def apply_in_front(k: HostBuilder, state: Value, arguments: Value, count: Value) -> Value:
    spelling, values = (Pointer(arguments, POINTER)[place] for place in range(2))
    references, nothing, has_array = References(k), k.symbol("is_None"), k.var(0)
    size = objects.length(values)
    options, operands = references.new_tuple(size + 2), references.new_tuple(size)
    objects.items(options)[0] = objects.shared(k, k.symbol("rules"))
    objects.items(options)[1] = objects.none(k)
    for place in k.range(0, size):
        value = objects.items(values)[place]
        operand, hint = objects.items(operands).at(place), objects.items(options).at(place + 2)
        with k.when(objects.is_a(k, value, "Array")):
            has_array.set(1)
            rank = objects.length(slot(value, resident.Resident, "_shape").load())
            operand.store(objects.shared(k, value))
            hint.store(objects.shared(k, k.select(rank == 0, k.symbol("own_scalar"), nothing)))
        with k.otherwise():
            with k.when(objects.is_a(k, value, "PyFloat_Type")):
                references.give_if(objects.fields(value)[0] == _NEGATIVE_ZERO, nothing)
            with k.otherwise():
                references.give_if(~objects.is_a(k, value, "PyLong_Type"), nothing)
            number = objects.items(references.called(k.symbol("number"), value))
            operand.store(objects.shared(k, number[0]))
            hint.store(objects.shared(k, number[1]))
    references.give_if(has_array == 0, nothing)
    return references.give(references.called(k.symbol("front"), spelling, options, operands))
