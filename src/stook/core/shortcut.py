"""A faster look-up than `invoke`'s, for calls on two arrays where a microsecond counts.

It only repeats what `invoke` has prepared. For a call that is new, unusual or mistaken it gives
None, and the caller goes on to `invoke`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numpy import ndarray

from stook.core import intake
from stook.core.operation import Array, Spelling
from stook.core.prepared import Prepared, cache, recorders
from stook.runtime.cpu.native import native

_tensor_shortcuts: dict[type, Callable[..., Array | None]] = {}


def shortcut(spelling: Spelling, options: tuple[Any, ...], x: Any, y: Any) -> Array | None:
    if recorders:
        return None
    if type(x) is not ndarray or type(y) is not ndarray:
        other = _tensor_shortcuts.get(type(x))
        return _learn_type(x) if other is None else other(spelling, options, x, y)
    try:
        call: Prepared = cache[spelling, options, native().layouts(x, y)]
    except (KeyError, TypeError):  # a new call, or an unhashable option
        return None
    allocate, run = call.allocate, call.run  # not method calls, which Python would look up slowly
    result = allocate()
    return None if run(x, y, result) else result


# What torch.compile traces in its place. A test of our own would cost every call 0.1 us.
shortcut._torchdynamo_inline = lambda *arguments: None  # type: ignore[attr-defined]


def _learn_type(x: Any) -> Any:
    if intake.is_tensor(x) and type(x) in intake.tensor_calls().PLAIN_TYPES:
        _tensor_shortcuts[type(x)] = intake.tensor_calls().shortcut
