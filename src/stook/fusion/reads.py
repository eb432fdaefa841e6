"""What a Python function reads besides its arguments, found from its bytecode."""

from __future__ import annotations

import builtins
import dis
import functools
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

Read = tuple[Callable[[], Any], Any]  # how to look a name up, and what it held

NUMBERS = (int, float, complex, np.number, np.bool_)
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_SYMBOL_ATTRIBUTES = ("astype", "shape", "ndim", "reshape", "detach")
_PURE_BUILTINS = (abs, enumerate, float, int, len, max, min, pow, range, round, sum, tuple, zip)
_PURE_MODULES = ("elementwise.", "indexing.", "array_api.elementwise", "fusion.trace")
_UNKNOWN = object()


def reads_of(function: Any) -> list[Read] | None:
    """While these names hold the same objects, the function does the same.

    None unless that is certain: it may use an object's attribute, a dict, a clock, and so on.
    """
    found: dict[tuple[int, str], Read] = {}
    pending, seen = [function], set()
    while pending:
        value = pending.pop()
        if id(value) in seen or _is_fixed(value):
            continue
        seen.add(id(value))
        if type(value) is tuple:
            pending += value
        elif type(value).__module__ == "stook.fusion.api":
            pending.append(value.__wrapped__)
        elif type(value) is FunctionType:
            pending += _loaded(value, value.__code__, found)
        else:
            return None
    return list(found.values())


def _is_fixed(value: Any) -> bool:
    """Whether it is a constant, or a function of its arguments alone."""
    if isinstance(value, FunctionType):
        is_ours = value.__globals__.get("__name__", "").startswith("stook.")
        return is_ours and value.__module__.removeprefix("stook.").startswith(_PURE_MODULES)
    return (
        type(value) in (bool, int, float, complex, str, type(None))
        or isinstance(value, np.number | np.bool_ | np.dtype)
        or (isinstance(value, type) and issubclass(value, np.generic))
        or (isinstance(value, np.ufunc) and getattr(np, value.__name__, None) is value)
        or (isinstance(value, BuiltinFunctionType) and value.__module__ == "math")
        or (type(value).__module__, type(value).__name__) == ("torch", "dtype")
        or any(value is each for each in _PURE_BUILTINS)
    )


def _loaded(
    function: FunctionType, code: CodeType, found: dict[tuple[int, str], Read]
) -> Iterator[Any]:
    """The objects that `code` gets by name, such as `rate` or `math.pi`. Adds each to `found`."""

    def read(owner: Any, name: str) -> Any:
        lookup = owner.get if type(owner) is dict else functools.partial(getattr, owner)
        get = functools.partial(lookup, name, _UNKNOWN)
        return found.setdefault((id(owner), name), (get, get()))[1]

    if function.__defaults__:
        yield read(function, "__defaults__")
    for name in function.__kwdefaults__ or ():
        yield read(function.__kwdefaults__, name)
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    value = None
    for instruction in dis.get_instructions(code):
        op, name = instruction.opname, instruction.argval
        if op in _ATTRIBUTE_LOADS and isinstance(value, ModuleType):
            value = read(value, name)
            continue
        yield value
        value = None
        if op == "LOAD_GLOBAL":
            if (value := read(function.__globals__, name)) is _UNKNOWN:
                value = getattr(builtins, name, _UNKNOWN)
        elif op == "LOAD_DEREF" and name in cells:
            value = _UNKNOWN if cells[name] == CellType() else read(cells[name], "cell_contents")
        elif op in ("IMPORT_NAME", "LOAD_NAME") or (
            op in _ATTRIBUTE_LOADS and name not in _SYMBOL_ATTRIBUTES
        ):
            yield _UNKNOWN
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _loaded(function, constant, found)
