"""The steps of `invoke` in compiled code, for a call on the CPU whose plan is kept.

It unwraps each `stook.Array`, runs the plan and wraps the result, which in Python takes six times
as long as a small call's own work. It stands in for `describe` once an `Array` has been met.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import numpy as np

from stook.core import cache, call
from stook.core.arrays import resident
from stook.core.arrays.resident import Resident, Storage
from stook.ir import I64, POINTER, Pointer, Value, Variable
from stook.ir.host import HostBuilder
from stook.runtime.cpu import objects
from stook.runtime.cpu.compiler import keep_forever
from stook.runtime.cpu.native import builtin, native
from stook.runtime.cpu.references import References, is_same, slot


@functools.cache
def loaded() -> Any:
    return compiled(front)


def compiled(function: Callable[..., Value], **named: Any) -> Any:
    """A builtin that may name those Python objects, and the ones that the steps below name."""
    named |= {
        "Array": sys.modules["stook"].Array,
        "Storage": Storage,
        "model_storage": resident.on_cpu(np.empty(0))._storage,
        "describe": native().describe,
        "plans": cache.plans,
        "dry_runs": call.dry_runs,
        "layout_of": attrgetter("shape", "strides", "dtype", "nbytes"),
        "layout_key": "layout",
        "data_operands_of": attrgetter("operation.data_operands"),
        **{f"is_{each}": each for each in (None, True, False, 0)},
    }
    return builtin(function, **{name: id(each) for name, each in keep_forever(named).items()})


def front(k: HostBuilder, state: Value, arguments: Value, count: Value) -> Value:
    """`front(spelling, options, operands)`: the one result, or else what `describe` gives."""
    spelling, options, given = (Pointer(arguments, POINTER)[place] for place in range(3))
    references, nothing = References(k), k.symbol("is_None")
    references.give_if(~objects.is_a(k, given, "PyTuple_Type"), nothing)
    first, operands, follows = k.var(-1), k.var(given.to(I64)), k.var(1)
    for place in k.range(0, objects.length(given)):
        is_first = (first < 0) & objects.is_a(k, objects.items(given)[place], "Array")
        first.set(k.select(is_first, place, first))
    with k.when(first > 0):  # indices do not decide the result's kind
        data = references.called(k.symbol("data_operands_of"), spelling)
        references.give_if(first >= k.call("PyLong_AsLongLong", I64, data), nothing)
    with k.when(first >= 0):
        hosts = references.new_tuple(objects.length(given))
        for place in k.range(0, objects.length(given)):
            host = unwrapped(k, references, objects.items(given)[place], follows)
            objects.items(hosts)[place] = objects.shared(k, host)
        operands.set(hosts.to(I64))
    key = references.called(k.symbol("describe"), spelling, options, operands.to(POINTER))
    undone = k.select(first < 0, key, nothing)
    result, allocate = run_kept_plan(k, references, key, operands.to(POINTER), undone)
    references.give_if(first < 0, result)
    return references.give(wrapped(k, references, result, allocate, follows))


def unwrapped(k: HostBuilder, references: References, value: Value, follows: Variable) -> Value:
    """The ndarray inside an `Array`, or else the value. Clears `follows` if the `Array` doesn't."""
    found = k.var(value.to(I64))
    with k.when(objects.is_a(k, value, "Array")):
        host, storage = (slot(value, Resident, name).load() for name in ("_ndarray", "_storage"))
        references.give_if(host.to(I64) == 0, k.symbol("is_None"))

        def holds(name: str, constant: Any) -> Value:
            return is_same(k, slot(storage, Storage, name).load(), f"is_{constant}")

        is_ready = ~is_same(k, host, "is_None") & holds("device", None) & holds("holders", 0)
        references.give_if(~is_ready, k.symbol("is_None"))
        follows.set(follows & holds("follows", True).to(I64))
        found.set(host.to(I64))
    return found.to(POINTER)


def run_kept_plan(
    k: HostBuilder, references: References, key: Value, operands: Value, undone: Value
) -> tuple[Value, Value]:
    """The result and its allocator. If Python must make the call, the builtin gives `undone`."""
    references.give_if(is_same(k, key, "is_None"), key)
    has_tensor = ~is_same(k, objects.items(key)[0], "is_0")
    references.give_if(has_tensor | (objects.length(k.symbol("dry_runs")) > 0), undone)
    plan = k.call("PyDict_GetItemWithError", POINTER, k.symbol("plans"), key)
    with k.when(plan.to(I64) == 0):
        k.call("PyErr_Clear", None)  # of an unhashable key, which `PyDict_GetItem` would print
    references.give_if(plan.to(I64) == 0, undone)
    steps = objects.items(references.hold(objects.shared(k, plan)))
    result = references.called(steps[0])
    references.give_if(~objects.is_a(k, result, "ndarray"), undone)
    failed = references.called(steps[1], operands, result)
    references.give_if(~is_same(k, failed, "is_0"), undone)  # Python will fail again, and say why
    return result, steps[0]


def _layout(k: HostBuilder, references: References, allocate: Value, result: Value) -> Value:
    """All of a plan's results have the same, so it is kept as an attribute of the allocator."""
    made = k.call("PyObject_GenericGetDict", POINTER, allocate, k.constant(0).to(POINTER))
    attributes, key = references.hold(made), k.symbol("layout_key")
    layout = k.var(k.call("PyDict_GetItemWithError", POINTER, attributes, key).to(I64))
    with k.when(layout == 0):
        found = references.called(k.symbol("layout_of"), result)
        layout.set(k.call("PyDict_SetDefault", POINTER, attributes, key, found).to(I64))
    return layout.to(POINTER)


def wrapped(
    k: HostBuilder, references: References, host: Value, allocate: Value, follows: Value
) -> Value:
    """As `resident.on_cpu`."""
    layout = objects.items(_layout(k, references, allocate, host))
    shape, strides, dtype, nbytes = (layout[place] for place in range(4))
    model = k.symbol("model_storage")
    usual = {name: slot(model, Storage, name).load() for name in Storage.__slots__}
    flag = k.select(follows != 0, k.symbol("is_True"), k.symbol("is_False"))
    storage = references.new(Storage, usual | {"nbytes": nbytes, "mirror": host, "follows": flag})
    own = {"_offset": k.symbol("is_0"), "_shape": shape, "_strides": strides, "_dtype": dtype}
    return references.new(sys.modules["stook"].Array, own | {"_storage": storage, "_ndarray": host})
