"""What public functions share: `torch.compile` records or skips them, and families' docstrings."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from sys import modules
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


class Symbolic:
    """What `fuse` passes for an array. As a first argument, it takes a public function over."""

    __slots__ = ()

    def stand_in(self, name: str, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


def is_being_read() -> bool:
    """Whether `torch.compile` is reading the caller, or has skipped it but reads what it calls."""
    return bool(modules["torch._C._dynamo.eval_frame"].get_eval_frame_callback())


is_being_read._torchdynamo_inline = lambda: True  # type: ignore[attr-defined]


def public(function: F) -> F:
    """So the function's body may be any Python, and sees only real or fake tensors."""
    name = f"{function.__module__}:{function.__qualname__}"
    own_name = function.__name__.lstrip("_")

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], Symbolic):
            return args[0].stand_in(own_name, *args, **kwargs)
        if "torch._dynamo" in modules and is_being_read():
            from stook.core.autograd.dynamo import record

            return record(name, args, kwargs)
        return function(*args, **kwargs)

    return cast(F, call)


def never_compiled(function: F, export_error: str | None = None) -> F:
    """For what runs the user's Python, or computes in NumPy: `torch.compile` breaks its graph."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if "torch._dynamo" in modules:
            if is_being_read():
                return outside_graph(function, *args, **kwargs)
            refuse_export(export_error)
        return function(*args, **kwargs)

    return cast(F, call)


def profiled_as(name: str) -> Callable[[F], F]:
    """Names, in `torch.profiler`, a function that hands its kernels tensors as ndarrays."""

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not getattr(modules.get("torch.autograd.profiler"), "_is_profiler_enabled", False):
                return function(*args, **kwargs)
            with modules["torch._C._profiler"]._RecordFunctionFast(f"stook::{name}"):
                return function(*args, **kwargs)

        return cast(F, call)

    return decorate


def outside_graph(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    from stook.core.autograd import dynamo

    return dynamo.outside_graph(function, *args, **kwargs)


def refuse_export(error: str | None) -> None:
    if error and modules["torch.compiler"]._is_exporting_flag:
        raise RuntimeError(error)


def complete_docstrings(functions: Iterable[Any], setup: str, **shared: str) -> None:
    """Adds what a family says only once: its examples' first lines, and its shared parameters.

    A function's own `Args:`, of one line each, take the place of those in `shared`.
    """
    for function in {each for each in functions if each.__doc__}:  # -OO leaves none
        text, _, args = inspect.cleandoc(function.__doc__).partition("\n\nArgs:\n")
        own = {line.split(":")[0].strip(" *"): line.strip() for line in args.splitlines()}
        lines = []
        for name, parameter in inspect.signature(function).parameters.items():
            star = "*" * (parameter.kind is parameter.VAR_POSITIONAL)
            lines.append(own.get(name) or f"{star}{name}: {shared[name]}")
        section = "\n    ".join(["\n\nArgs:", *lines]) if lines else ""
        function.__doc__ = text.replace(">>> ", f"{setup}\n>>> ", 1) + section
