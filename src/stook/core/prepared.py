"""Prepared calls, and the bounded cache that makes a repeated call one look-up."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from stook.core import ndarrays
from stook.core.operation import Array, Scratch, Shaped, Site, Spelling, View
from stook.ir import Buffer
from stook.runtime import environment
from stook.runtime.cpu import threads
from stook.runtime.cpu.native import native
from stook.runtime.cpu.script import assemble
from stook.runtime.program import Program

MAX_PLANS = 4096
MAX_RANK = 64  # NumPy's


@dataclass(slots=True)
class Prepared:
    """`run(*operands, result)` takes ndarrays or addresses, and returns nonzero on failure."""

    allocate: Callable[[], Array]
    run: Callable[..., int]
    parameters: Any


cache: dict[Hashable, Any] = {}
threads.on_change.append(cache.clear)

# The threads that are inside `stook.plan`, and the programs that each would have run.
recorders: dict[int, list[Program]] = {}


def is_planning() -> bool:
    """Whether this thread is inside `stook.plan`, where nothing may be written."""
    return threading.get_ident() in recorders


def look_up(key: list[Any]) -> Any:
    try:
        return None if recorders else cache.get(tuple(key))
    except TypeError:  # an unhashable option: lowering will say which
        return None


def remember(key: Hashable, entry: Any) -> None:
    if recorders:
        return
    if len(cache) >= MAX_PLANS:
        cache.clear()  # planning again takes microseconds; the compiled kernels stay
    cache[key] = entry


def lower(
    spelling: Spelling, options: tuple[Any, ...], shaped: Sequence[Shaped]
) -> tuple[Any, Shaped]:
    """The operation's parameters and the result's shape, or the caller's mistake."""
    parameters = spelling.lower(spelling.name, shaped, *options)
    result = spelling.operation.result(parameters, shaped)
    if len(result.shape) > MAX_RANK:
        raise ValueError(
            f"{spelling.name}: the result would have {len(result.shape)} axes; "
            f"the limit is {MAX_RANK}"
        )
    return parameters, result


def prepare(
    spelling: Spelling,
    options: tuple[Any, ...],
    operands: Sequence[View],
    allocator: Callable[[Shaped], Callable[[], Array]],
    out: View | None = None,
    in_place: bool = False,
) -> Prepared:
    parameters, result = lower(spelling, options, [Shaped(v.shape, v.dtype) for v in operands])
    if out is None:
        _check_fits(spelling.name, result)
    else:
        check_out(spelling.name, Shaped(out.shape, out.dtype), result)
    target = out or View.dense(Buffer(len(operands)), *result)
    site = Site(operands, target, Scratch(len(operands) + 1), out is not None, in_place)
    program = spelling.operation.program(parameters, site)

    recorded = recorders.get(threading.get_ident())
    if recorded is not None and not spelling.operation.measures:
        recorded.append(program)
        return Prepared(allocator(result), lambda *arrays: 0, parameters)
    launch = functools.partial(native().launch, assemble(program))
    if site.scratch.size == 0:
        return Prepared(allocator(result), launch, parameters)
    _check_memory(spelling.name, "the working memory", site.scratch.size)
    scratch = ndarrays.scratch_allocator(site.scratch.size)
    return Prepared(allocator(result), lambda *arrays: launch(*arrays, scratch()), parameters)


def check_out(name: str, out: Shaped, result: Shaped) -> None:
    if out.shape != result.shape:
        raise ValueError(f"{name}: out has shape {out.shape}, but the result has {result.shape}")
    if out.dtype != result.dtype:
        raise TypeError(f"{name}: out has dtype {out.dtype}, but the result has {result.dtype}")


def _check_fits(name: str, result: Shaped) -> None:
    _check_memory(name, f"a result of shape {result.shape}", result.nbytes)
    if math.prod(size or 1 for size in (*result.shape, result.dtype.itemsize)) >= 1 << 63:
        raise ValueError(f"{name}: no array can have the shape {result.shape}")


def _check_memory(name: str, what: str, size: int) -> None:
    # The system would promise the pages, and kill the process as they are written.
    if size > environment.memory_bytes():
        raise MemoryError(
            f"{name}: {what} needs {size:,} bytes, "
            f"but there are {environment.memory_bytes():,} bytes of memory"
        )
