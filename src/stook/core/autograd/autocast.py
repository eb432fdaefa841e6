"""The casts that `torch.autocast` makes before the counterparts of our operations.

As in PyTorch, they leave alone float64, calls with `out`, and tensors on another kind of device.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Literal

from numpy import ndarray

from stook.core import intake
from stook.core.operation import Array

# PyTorch has the last two for our counterparts on CUDA only.
Policy = Literal["lower", "float32", "widest"]


def cast(
    name: str, policy: Policy, arrays: tuple[Array, ...], spared: int = 0
) -> tuple[Array, ...]:
    """`arrays`, with the dtypes that the call is to see. The last `spared` stay as they are."""
    torch = sys.modules.get("torch")
    if torch is None or not torch._C._is_any_autocast_enabled():
        return arrays
    device = device_under_autocast(arrays)
    if device is None or (device == "cpu" and policy != "lower"):
        return arrays
    if device == "cpu":  # where an ndarray may stand for a tensor
        arrays = tuple(_as_tensor(name, array) for array in arrays)
    eligible = {
        slot: array.dtype
        for slot, array in enumerate(arrays[: len(arrays) - spared])
        if intake.is_tensor(array)
        and array.is_cuda == (device == "cuda")
        and array.dtype in (torch.float32, torch.float16, torch.bfloat16)
    }
    if policy == "widest" and len(set(eligible.values())) < 2:
        return arrays
    dtype = torch.get_autocast_dtype(device) if policy == "lower" else torch.float32
    return tuple(each.to(dtype) if slot in eligible else each for slot, each in enumerate(arrays))


def device_under_autocast(arrays: Sequence[Array]) -> str | None:
    """The kind of device that the tensors among `arrays` are on, if autocast is enabled for it."""
    on_cuda = [array.is_cuda for array in arrays if intake.is_tensor(array)]
    device = "cuda" if any(on_cuda) else "cpu"
    return device if on_cuda and sys.modules["torch"].is_autocast_enabled(device) else None


def _as_tensor(name: str, array: Array) -> Array:
    if type(array) is ndarray and array.dtype.name in ("float32", "float16", "bfloat16"):
        return intake.tensor_support().as_tensor(name, array)
    return array
