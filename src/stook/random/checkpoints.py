"""Gives a draw inside `torch.utils.checkpoint` the same key when the backward pass runs it again.

PyTorch rewinds only its own generators, and has no hook for others. So a checkpoint is found on the
call stack, and what the forward pass took is kept on PyTorch's record of that checkpoint.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from sys import modules
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")


def may_be_active() -> bool:
    """Cheap signs of a checkpoint: its hooks, or either pass of a reentrant one's `Function`."""
    torch = modules["torch._C"]
    return (
        torch._autograd._top_saved_tensors_default_hooks(True) is not None
        or not torch._is_fwd_grad_enabled()
        or torch._current_graph_task_id() >= 0
    )


def once(name: str, take: Callable[[], T]) -> T:
    """What `take()` gives or, while a checkpoint is recomputed, what it gave the first time."""
    if not ("torch.utils.checkpoint" in modules and may_be_active()):
        return take()
    entered: list[Any] = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            record, rerun = _checkpoint_of(frame.f_code.co_qualname, frame.f_locals)
            if rerun is not None:
                break
            entered += [] if record is None else [record]
        frame = frame.f_back
    taken: T = take() if frame is None else _taken_before(name, record, rerun)
    for record in entered:
        vars(record).setdefault("stook_taken", {}).setdefault(name, []).append(taken)
    return taken


def _checkpoint_of(function: str, variables: dict[str, Any]) -> tuple[Any, Any]:
    """The record of the checkpoint that a frame runs, and the backward pass, if it is in one."""
    match function:
        case "CheckpointFunction.forward":
            return variables["ctx"], None
        case "CheckpointFunction.backward" if "outputs" not in variables:
            return variables["ctx"], modules["torch._C"]._current_graph_task_id()
        case "checkpoint" if "gen" in variables and variables["gen"].gi_frame:
            return variables["gen"].gi_frame.f_locals["new_frame"], None
        case "_checkpoint_hook.__init__.<locals>.unpack_hook":
            return variables["frame"], variables["gid"]
    return None, None


def _taken_before(name: str, record: Any, rerun: Any) -> Any:
    first = vars(record).get("stook_taken", {}).get(name, ())
    left = vars(record).setdefault("stook_left", {}).setdefault((name, rerun), iter(first))
    for taken in left:
        return taken
    raise RuntimeError(
        f"{name}: torch.utils.checkpoint is recomputing a function whose forward pass is not "
        "known to have made this draw; draw outside the function, and pass the result in"
    )
