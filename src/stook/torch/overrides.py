"""The kernel that stands in for one of PyTorch's: whose turn a call is, and running ours."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from stook.core.arrays.cpu_tensors import Tensors
from stook.core.arrays.kind import Launch
from stook.core.arrays.tensors import hide_from_compiler
from stook.core.call import run
from stook.core.operation import Declined, Spelling, Tensor, View, spelled
from stook.core.templates import decline
from stook.indexing.access import Access
from stook.indexing.operation import GATHER, SCATTER
from stook.runtime.cpu.native import native
from stook.torch import gains
from stook.torch.translations import Operator, Translation

_is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]


class _Dispatched(Tensors):
    """Inside one of PyTorch's kernels, where the dispatcher has counted the write already."""

    has_fallback = True

    def writing(self, launch: Launch) -> Launch:
        return launch


@dataclass(frozen=True, eq=False, slots=True)
class _Translated(Spelling):
    translate: Callable[..., Translation | None] = lambda *arguments: None

    def restated(
        self, options: tuple[Any, ...], operands: Sequence[View]
    ) -> tuple[Spelling, tuple[Any, ...], Sequence[View]]:
        found = self.translate(*options, *operands) if all(map(_suits_us, operands)) else None
        if found is None:
            raise Declined
        operation = GATHER if isinstance(found.parameters, Access) else SCATTER
        return spelled(self.name, operation), (found.parameters,), found.operands


_DISPATCHED = _Dispatched()


def kernel_for(name: str, operator: Operator, is_on: list[bool]) -> Callable[..., Tensor] | None:
    """None if this version of PyTorch has no such operator."""
    base, _, overload = name.partition(".")
    theirs: Any = getattr(getattr(torch.ops.aten, base, None), overload or "default", None)
    if theirs is None or [p.name for p in theirs._schema.arguments] != operator.parameters.split():
        return None
    fall_back = torch.library.get_kernel(theirs, "CPU").call_boxed
    cpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    _, gain, arguments, translate, in_place, finish = operator
    # Only a failed launch is lowered as it was spelled. It has written nothing.
    spelling, describe = _Translated(name, SCATTER, decline, translate), native().describe

    def ours(options: tuple[Any, ...], tensors: tuple[Tensor, ...]) -> Tensor | None:
        x, outs = tensors[0], tensors[:in_place]
        if in_place and any(_is_alias_of(x, other) for other in tensors[1:]):
            return None  # PyTorch refuses some overlaps
        if (key := describe(spelling, options, tensors + outs)) is None:
            return None
        try:
            result = run(_DISPATCHED, key, spelling, options, tensors, outs)
        except (Declined, MemoryError, ValueError):  # for PyTorch to say in its own way
            return None
        if finish is not None:
            finish(result, *options)
        return x if in_place else result

    @hide_from_compiler
    def kernel(*args: Any, **kwargs: Any) -> Tensor:
        if is_on[0] and gain(*args, **kwargs) >= gains.WORTHWHILE:
            given = arguments(*args, **kwargs)
            if given and (result := ours(*given)) is not None:
                return result
        return fall_back(cpu, *args, **kwargs)

    return kernel


def _suits_us(view: View) -> bool:
    """PyTorch has the faster kernels for transposed operands."""
    return view.size > 0 and view.order == tuple(range(len(view.shape)))
