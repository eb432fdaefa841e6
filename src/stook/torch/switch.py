"""Registering our kernels with PyTorch's dispatcher, and switching them on and off.

While there are other threads they stay registered, because the dispatcher does not wait for a
thread that is inside a kernel before it frees that kernel.
"""

from __future__ import annotations

import functools
import threading
import warnings
from contextlib import AbstractContextManager
from typing import Any

from stook.runtime import locks

_library: list[Any] = []  # while they are registered
_is_on = [False]
_lock = locks.new()


class _Restoring(AbstractContextManager[None]):
    def __init__(self, was_enabled: bool) -> None:
        self._was_enabled = was_enabled

    def __enter__(self) -> None:
        enable()

    def __exit__(self, *error: object) -> None:
        enable() if self._was_enabled else disable()


def enable() -> AbstractContextManager[None]:
    """From now on, or within a `with` block, stook runs PyTorch's indexing on the CPU.

    >>> import torch
    >>> with stook.torch.enable():
    ...     torch.arange(5)[torch.tensor([4, 0])].tolist()
    [4, 0]

    It holds for every thread.
    """
    with _lock:
        if not _library:
            _library.append(_register())
        restoring, _is_on[0] = _Restoring(_is_on[0]), True
        return restoring


def disable() -> None:
    """Let PyTorch's own kernels run its indexing again.

    >>> stook.torch.disable()
    """
    _is_on[0] = False
    if threading.active_count() == 1:
        unregister()


def unregister() -> None:
    """Spares each call its way through Python. No other thread may be running PyTorch."""
    with _lock:
        if _library and not _is_on[0]:
            _library.pop()._destroy()


def _register() -> Any:
    try:
        import torch
    except ImportError:
        raise ImportError("stook.torch.enable needs PyTorch, which is not installed") from None
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings(action="ignore"):  # that a kernel is being overridden
            for name, kernel in _kernels().items():
                if kernel is not None:
                    library.impl(name, kernel, "CPU")
        nothing = torch.zeros(0, dtype=torch.int64, device="cpu")
        torch.index_select(nothing, 0, nothing)  # goes to us, and back
    except (AttributeError, TypeError, RuntimeError) as error:
        library._destroy()
        raise RuntimeError(
            f"stook.torch.enable cannot take over the operators of PyTorch {torch.__version__}, "
            f"and has changed nothing ({error}); it needs torch.library.get_kernel, as in 2.13"
        ) from error
    return library


@functools.cache
def _kernels() -> dict[str, Any]:
    """All are looked up before any is registered, so that none falls back on another of ours."""
    from stook.torch.overrides import kernel_for
    from stook.torch.translations import OPERATORS

    return {name: kernel_for(name, operator, _is_on) for name, operator in OPERATORS.items()}
