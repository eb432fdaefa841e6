"""Lets `torch.compile` compare a symbol with a number that changes. Imported while it traces.

PyTorch 2.13 takes any such comparison with an object for one with `None`, without asking the
object. These handlers come before its own, and act only on symbols.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from typing import Any

from torch._dynamo.variables import BuiltinVariable, UserDefinedObjectVariable
from torch._dynamo.variables.tensor import SymNodeVariable

from stook.elementwise.formulas import Symbol

_MIRRORED = {"lt": "gt", "le": "ge", "eq": "eq", "ne": "ne", "ge": "le", "gt": "lt"}


def _compare(op: str, translator: Any, left: Any, right: Any) -> Any:
    if isinstance(left, SymNodeVariable):
        op, left, right = _MIRRORED[op], right, left
    if left.python_type() is not Symbol:
        return None
    return left.call_method(translator, f"__{op}__", [right], {})


def _register() -> None:
    kinds = SymNodeVariable, UserDefinedObjectVariable
    for op in _MIRRORED:
        handlers = BuiltinVariable._binop_handlers()[getattr(operator, op)]
        handlers[:0] = [(pair, functools.partial(_compare, op)) for pair in (kinds, kinds[::-1])]


with contextlib.suppress(AttributeError, KeyError):  # a later PyTorch may have no such table
    _register()
