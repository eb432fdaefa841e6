"""Holds back Python's signal handlers, for code that an exception must not cut short."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

_NUMBERS = tuple(map(int, signal.valid_signals()))


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """The handler of each signal that arrives in the block runs at its end."""
    if threading.current_thread() is not threading.main_thread():  # handlers run only there
        yield
        return
    handlers = {n: handler for n in _NUMBERS if callable(handler := signal.getsignal(n))}
    is_deferring = True

    def defer(number: int, frame: FrameType | None) -> None:
        if is_deferring:
            arrived.callback(handlers[number], number, frame)
        else:
            handlers[number](number, frame)

    with contextlib.ExitStack() as arrived:
        try:
            for number in handlers:
                signal.signal(number, defer)
            yield
        finally:
            is_deferring = False  # so that no signal is lost if one interrupts this loop
            for number, handler in handlers.items():
                signal.signal(number, handler)
