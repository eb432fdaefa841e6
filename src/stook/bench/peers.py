"""The libraries that we compare with, if they are installed, on as many threads as we use."""

from __future__ import annotations

import importlib
import importlib.metadata
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from stook.core.operation import NDArray

TRUSTED = "promise_in_bounds"  # JAX's fastest mode: it checks nothing


class Peers:
    def __init__(self, threads: int) -> None:
        os.environ["NPROC"] = str(threads)  # sizes XLA's thread pool, if it has not started
        self.threads = threads
        self.versions = {"numpy": np.__version__}
        self.missing: list[str] = []
        self._modules: dict[str, Any] = {}
        self.torch, self.jax = self.load("torch"), self.load("jax")
        if self.torch:
            self.torch.set_num_threads(threads)

    def load(self, name: str) -> Any:
        """The module, or None; either way the report will say so."""
        if name not in self._modules:
            try:
                module = importlib.import_module(name)
                self.versions[name] = module.__version__
            except ImportError:
                module = None
                self.missing.append(name)
            self._modules[name] = module
        return self._modules[name]

    def tensors(self, *arrays: NDArray) -> list[Any]:
        return [self.torch.from_numpy(array) for array in arrays]

    def jitted(self, function: Callable[..., Any], *arrays: NDArray) -> Callable[[], Any]:
        """`function(jax.numpy, *arrays)`, compiled, with its arguments in place (as int32)."""
        jax = self.jax
        arguments = [jax.device_put(array) for array in arrays]
        compiled = jax.jit(lambda *given: function(jax.numpy, *given))
        return lambda: jax.block_until_ready(compiled(*arguments))
