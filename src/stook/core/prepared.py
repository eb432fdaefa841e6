"""Prepared calls, and the bounded cache that makes a repeated call one look-up."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from stook.core import ndarrays, resident
from stook.core.operation import CACHE_LINE, MAX_RANK, Array, Scratch, Shaped, Site, Spelling, View
from stook.ir import Buffer, Step, Target
from stook.runtime import environment
from stook.runtime.cpu import threads
from stook.runtime.cpu.native import native
from stook.runtime.cpu.script import assemble
from stook.runtime.cpu.targets import host_target
from stook.runtime.gpu.device import Device, Explain
from stook.runtime.program import Program

MAX_PLANS = 4096


@dataclass(slots=True)
class Prepared:
    """`run(*operands, result)` takes ndarrays or addresses, and returns nonzero on failure.

    On a device it takes the list of a launch's arguments, and a failure is found later.
    """

    allocate: Callable[[], Array]
    run: Callable[..., int]
    parameters: Any
    can_fail: bool = True


class Recorded(NamedTuple):
    """A call that `stook.plan` kept from running."""

    device: str
    target: Target
    program: Callable[[Target], Program]


cache: dict[Hashable, Any] = {}
threads.on_change.append(cache.clear)

# The threads that are inside `stook.plan`, and the programs that each would have run.
recorders: dict[int, list[Recorded]] = {}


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


def forget(key: list[Any]) -> None:
    cache.pop(tuple(key), None)


def lower(
    spelling: Spelling, options: tuple[Any, ...], shaped: Sequence[Shaped]
) -> tuple[Any, Sequence[Shaped]]:
    """The operation's parameters and its results' shapes, or the caller's mistake."""
    parameters = spelling.lower(spelling.name, shaped, *options)
    results = spelling.operation.results(parameters, shaped)
    if len(results[0].shape) > MAX_RANK:
        raise ValueError(
            f"{spelling.name}: the result would have {len(results[0].shape)} axes; "
            f"the limit is {MAX_RANK}"
        )
    return parameters, results


def lower_once(
    spelling: Spelling, options: tuple[Any, ...], shaped: tuple[Shaped, ...]
) -> tuple[Any, Sequence[Shaped]]:
    """`lower`, cached. Symbolic sizes cannot be hashed, and are lowered anew."""
    key = ["lowered", spelling, options, shaped]
    lowered: tuple[Any, Sequence[Shaped]] | None = look_up(key)
    if lowered is None:
        lowered = lower(spelling, options, shaped)
        with contextlib.suppress(TypeError):
            remember(tuple(key), lowered)
    return lowered


def prepare(
    spelling: Spelling,
    options: tuple[Any, ...],
    operands: Sequence[View],
    allocator: Callable[[View], Callable[[], Array]] = ndarrays.allocator,
    outs: Sequence[View] = (),
    in_place: bool = False,
    device: Device | None = None,
) -> Prepared:
    name, operation = spelling.name, spelling.operation
    shaped = [Shaped(view.shape, view.dtype) for view in operands]
    parameters, (result, *_) = lower(spelling, options, shaped)
    order = None if outs else operation.order(parameters, operands)
    results = outs or [View.dense(Buffer(len(operands)), *result, order)]
    if not outs:
        check_fits(name, results[0], device)
    allocate, target = allocator(results[0]), device.kernels.target if device else host_target()

    def site_for(target: Target) -> Site:
        scratch = Scratch(len(operands) + len(results))
        return Site(operands, results, scratch, target, bool(outs), in_place)

    site = site_for(target)
    program = operation.program(parameters, site)
    recorded = recorders.get(threading.get_ident())
    if recorded is not None and not operation.measures:
        where = device.name if device else "cpu"
        recorded.append(
            Recorded(where, target, lambda t: operation.program(parameters, site_for(t)))
        )
        return Prepared(allocate, lambda *arrays: 0, parameters)
    if device is not None:
        explain = functools.partial(operation.device_failure, name, parameters, operands)
        run, can_fail = _on_device(name, device, program, site.scratch.size, explain)
        return Prepared(allocate, run, parameters, can_fail)
    launch = functools.partial(native().launch, assemble(program))
    if site.scratch.size == 0:
        return Prepared(allocate, launch, parameters)
    _check_memory(name, "the working memory", site.scratch.size)
    scratch, address = ndarrays.scratch_allocator(site.scratch.size + CACHE_LINE), native().address

    def run_with_scratch(*arrays: Any) -> int:
        memory = scratch()  # which NumPy aligns only to 16 bytes
        return launch(*arrays, (address(memory) + CACHE_LINE - 1) & -CACHE_LINE)

    return Prepared(allocate, run_with_scratch, parameters)


def _on_device(
    name: str, device: Device, program: Program, scratch_bytes: int, explain: Explain
) -> tuple[Callable[..., int], bool]:
    device.pool.check_fits(name, "the working memory", scratch_bytes)
    steps = cast(Sequence[Step], program)  # a device cannot branch without waiting
    launches = [device.bind(name, step) for step in steps if step.groups]
    lease = device.pool.lessor(scratch_bytes)

    def run(arguments: list[Any]) -> int:
        scratch = lease() if scratch_bytes else None
        device.run(launches, [*arguments, (scratch.memory, 0)] if scratch else arguments, explain)
        return 0

    return run, any(launch.can_fail for launch in launches)


def check_out(name: str, out: Shaped, result: Shaped) -> None:
    if out.shape != result.shape:
        raise ValueError(f"{name}: out has shape {out.shape}, but the result has {result.shape}")
    if out.dtype != result.dtype:
        raise TypeError(f"{name}: out has dtype {out.dtype}, but the result has {result.dtype}")


def check_fits(name: str, result: View, device: Device | None) -> None:
    if device is None:
        _check_memory(name, f"a result of shape {result.shape}", result.nbytes)
    else:
        resident.check_storable(name, device, result)
    if math.prod(size or 1 for size in (*result.shape, result.dtype.itemsize)) >= 1 << 63:
        raise ValueError(f"{name}: no array can have the shape {result.shape}")


def _check_memory(name: str, what: str, size: int) -> None:
    # The system would promise the pages, and kill the process as they are written.
    if size > environment.memory_bytes():
        raise MemoryError(
            f"{name}: {what} needs {size:,} bytes, "
            f"but there are {environment.memory_bytes():,} bytes of memory"
        )
