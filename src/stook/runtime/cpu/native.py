"""Loads the call entry and the worker loop, and wraps the entry as builtin functions."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from stook.ir import I64, POINTER
from stook.ir.host import trace_host
from stook.runtime.cpu import compiler, entry_code, pool_code
from stook.runtime.cpu.pool_state import STATE_WORDS, State
from stook.runtime.cpu.targets import host_target

_METH_FASTCALL = 0x80
_STATE_ALIGNMENT = 128


class Native(NamedTuple):
    launch: Callable[..., int]
    address: Callable[[Any], int]
    layouts: Callable[..., bytes]
    worker_address: int
    join_address: int


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def _new_state() -> np.ndarray[Any, np.dtype[np.int64]]:
    words = np.zeros(STATE_WORDS + _STATE_ALIGNMENT // 8, np.int64)
    words = words[-words.ctypes.data % _STATE_ALIGNMENT // 8 :][:STATE_WORDS]
    words[State.INT_TYPE], words[State.ARRAY_TYPE] = id(int), id(np.ndarray)
    compiler.keep_forever(words)
    return words


state = _new_state()


def python_function(name: str, returns: Any, *parameters: Any) -> Any:
    """A function of CPython's C API, without changing the prototypes that others share."""
    return ctypes.PYFUNCTYPE(returns, *parameters)((name, ctypes.pythonapi))


@functools.cache
def native() -> Native:
    target, fastcall = host_target(), (POINTER, POINTER, I64)
    builtins = (entry_code.launch, entry_code.address, entry_code.layouts)
    functions = [trace_host(builtin, target, *fastcall) for builtin in builtins]
    functions += [trace_host(f, target, POINTER) for f in (pool_code.work, pool_code.join)]
    imports = {
        name: ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0
        for name in entry_code.PYTHON_SYMBOLS
    }
    launch, address, layouts, worker, join = compiler.load(functions, imports)
    entries = map(_builtin, (b"launch", b"address", b"layouts"), (launch, address, layouts))
    return Native._make((*entries, worker, join))


def _builtin(name: bytes, address: int) -> Any:
    """A call through ctypes costs microseconds; a METH_FASTCALL builtin, tens of nanoseconds."""
    definition = compiler.keep_forever(_MethodDef(name, address, _METH_FASTCALL, None))
    new = python_function(
        "PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    )
    return new(ctypes.addressof(definition), state, None)
