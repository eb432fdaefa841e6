"""The libraries that we compare with, if they are installed, on as many threads as we use."""

from __future__ import annotations

import importlib
import importlib.metadata
import os
from collections.abc import Callable
from typing import Any

import numpy as np

import stook
from stook.core.operation import NDArray
from stook.runtime.gpu import registry

TRUSTED = "promise_in_bounds"  # JAX's fastest mode: it checks nothing


class Peers:
    """On CUDA the peers are PyTorch's operators there. Elsewhere they run on the host."""

    def __init__(self, threads: int, device: str = "cpu") -> None:
        os.environ["NPROC"] = str(threads)  # sizes XLA's thread pool, if it has not started
        os.environ.setdefault("HL_NUM_THREADS", str(threads))
        self.threads = threads
        self.versions = {"numpy": np.__version__}
        self.missing: list[str] = []
        self._modules: dict[str, Any] = {}
        self.torch, self.jax = self.load("torch"), self.load("jax")
        if self.torch:
            self.torch.set_num_threads(threads)
        self.device = getattr(registry.open_device("bench", device), "name", "cpu")
        self.on_cuda = bool(
            device.startswith("cuda") and self.torch and self.torch.cuda.is_available()
        )
        if self.on_cuda:
            self.jax = None
            # By default cuDNN rounds float32 operands to 10 bits, which is another job.
            self.torch.backends.cudnn.allow_tf32 = False
            self.torch.backends.cudnn.benchmark = True

    def load(self, name: str) -> Any:
        """The module, or None; either way the report will say so."""
        if name not in self._modules:
            try:
                module = importlib.import_module(name)
                self.versions[name] = getattr(
                    module, "__version__", None
                ) or importlib.metadata.version(name)
            except ImportError:
                module = None
                self.missing.append(name)
            self._modules[name] = module
        return self._modules[name]

    def tensors(self, *arrays: NDArray) -> list[Any]:
        tensors = [self.torch.from_numpy(array) for array in arrays]
        return [tensor.to(self.device) for tensor in tensors] if self.on_cuda else tensors

    def ours(self, *arrays: NDArray) -> Any:
        """Stook's operands, already on the device."""
        if self.device == "cpu":
            return list(arrays)
        return [stook.asarray(array, device=self.device) for array in arrays]

    def finished(self, run: Callable[[], Any]) -> Callable[[], Any]:
        """`run`, and the wait for whatever it queued on the device, PyTorch's work included."""
        if self.device == "cpu":
            return run

        def waiting() -> Any:
            result = run()
            self.torch.cuda.synchronize(self.device) if self.on_cuda else stook.synchronize()
            return result

        return waiting

    def jitted(self, function: Callable[..., Any], *arrays: NDArray) -> Callable[[], Any]:
        """`function(jax.numpy, *arrays)`, compiled, with its arguments in place (as int32)."""
        jax = self.jax
        arguments = [jax.device_put(array) for array in arrays]
        compiled = jax.jit(lambda *given: function(jax.numpy, *given))
        return lambda: jax.block_until_ready(compiled(*arguments))
