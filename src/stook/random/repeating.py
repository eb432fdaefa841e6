"""Draws with no array among their arguments, where Python's own time counts.

On the host no layout can differ between such calls, so their look-up is shorter than `invoke`'s.
"""

from __future__ import annotations

from collections.abc import Callable
from sys import modules
from typing import Any

import numpy as np

from stook.core import intake, ndarrays
from stook.core.dispatch import invoke
from stook.core.operation import Array, Spelling
from stook.core.prepared import Prepared, cache, prepare, recorders, remember
from stook.random.streams import Stream

HOST_MODEL = np.empty(1, np.uint8)


def draw(spelling: Spelling, options: tuple[Any, ...], model: Array, *words: Array) -> Array:
    """`invoke` on a model, or None, and 0-d operands."""
    model = HOST_MODEL if model is None else model
    allocator = ndarrays.allocator if model is HOST_MODEL else _tensor_allocator(model)
    if allocator is None or recorders:
        return invoke(spelling, options, (model, *words))
    try:
        call: Prepared = cache[spelling, options, allocator]
    except TypeError:  # an unhashable option: lowering will say which
        return invoke(spelling, options, (model, *words))
    except KeyError:
        views = [ndarrays.view(spelling.name, *each) for each in enumerate((HOST_MODEL, *words))]
        call = prepare(spelling, options, views, allocator)
        remember((spelling, options, allocator), call)
    result = call.allocate()
    call.run(HOST_MODEL, *words, result if model is HOST_MODEL else result.data_ptr())
    return result


def repeat(spelling: Spelling, options: tuple[Any, ...], model: Array, stream: Stream) -> Array:
    """The stream's next draw from row 0, if `draw` has prepared it; else None."""
    if recorders or ("torch._dynamo" in modules and modules["torch"].compiler.is_compiling()):
        return None
    is_numpy = model is None or model is HOST_MODEL
    try:
        call = cache[
            spelling, options, ndarrays.allocator if is_numpy else _tensor_allocator(model)
        ]
    except (KeyError, TypeError):
        return None
    allocate, run = call.allocate, call.run  # not method calls, which Python would look up slowly
    result = allocate()
    run(HOST_MODEL, stream.take_key(), stream.origin, result if is_numpy else result.data_ptr())
    return result


def _tensor_allocator(model: Array) -> Callable[..., Any] | None:
    """None unless the model is a tensor on the CPU, and PyTorch need not see the call."""
    if intake.is_tensor(model) and model.is_cpu and not intake.tensor_support().is_watched():
        return intake.tensor_calls().tensor_memory.allocator  # type: ignore[no-any-return]
    return None
