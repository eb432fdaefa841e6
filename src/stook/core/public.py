"""Marks the functions whose Python `torch.compile` must not read: it records or skips them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from sys import modules
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

FUNCTIONS: dict[str, Callable[..., Any]] = {}


def _is_frame_skipped() -> bool:
    """Whether `torch.compile` has skipped the caller, yet would read whatever that calls."""
    frames = modules["torch"]._C._dynamo.eval_frame
    return bool(getattr(frames, "get_eval_frame_callback", bool)())


def public(function: F) -> F:
    """So the function's body may be any Python, and sees only real or fake tensors."""
    name = f"{function.__module__}.{function.__qualname__}"
    FUNCTIONS[name] = function

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if "torch._dynamo" in modules:
            if modules["torch.compiler"].is_dynamo_compiling():
                from stook.core.compiling import record

                return record(name, args, kwargs)
            if _is_frame_skipped():
                from stook.core.compiling import outside_graph

                return outside_graph(function, *args, **kwargs)
        return function(*args, **kwargs)

    return cast(F, call)


def never_compiled(function: F, export_error: str | None = None) -> F:
    """For what runs the user's Python, or computes in NumPy: `torch.compile` breaks its graph."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if "torch._dynamo" in modules and is_being_read(export_error):
            from stook.core.compiling import outside_graph

            return outside_graph(function, *args, **kwargs)
        return function(*args, **kwargs)

    return cast(F, call)


def is_being_read(export_error: str | None) -> bool:
    """Whether `torch.compile` is reading the caller, or has skipped it but reads what it calls."""
    compiler = modules["torch"].compiler
    if compiler.is_dynamo_compiling():
        return True
    if export_error and getattr(compiler, "_is_exporting_flag", False):
        raise RuntimeError(export_error)
    return _is_frame_skipped()
