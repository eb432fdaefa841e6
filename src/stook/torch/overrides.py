"""The kernel that stands in for one of PyTorch's: whose turn a call is, and running ours."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from stook.core import tensor_memory
from stook.core.operation import Tensor, View, spelled
from stook.core.prepared import cache, prepare, recorders, remember
from stook.core.tensors import hide_from_compiler, view_of
from stook.core.writing import overlaps_itself
from stook.indexing.access import Access
from stook.indexing.operations import GATHER, SCATTER, Scattering
from stook.indexing.segment_planner import PROBED_IDS
from stook.ir import Buffer
from stook.torch.translations import Operator

# Planning takes about as long as PyTorch takes for this many elements. A smaller call is planned
# only once its shapes have come up a few times, and then costs less than handing it back.
LARGE_WORK = 1 << 18
_INDEX_WORK = 7  # it takes as long over an index as over this many elements
SIGHTINGS = 3
_MAX_SIGHTED = 4096

_sighted: dict[Hashable, int] = {}
_THEIRS = "PyTorch's"


class _Call(NamedTuple):
    allocate: Callable[[], Tensor]
    run: Callable[..., int]
    # In place, a tensor overlaps the first if the distance from that lies within these bounds.
    hazards: Sequence[tuple[int, int, int]]


def kernel_for(name: str, operator: Operator) -> Callable[..., Tensor] | None:
    """None if this version of PyTorch has no such operator."""
    base, _, overload = name.partition(".")
    theirs: Any = getattr(getattr(torch.ops.aten, base, None), overload or "default", None)
    if theirs is None or [p.name for p in theirs._schema.arguments] != operator.parameters.split():
        return None
    fall_back = torch.library.get_kernel(theirs, "CPU").call_boxed
    cpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    _, arguments, _, in_place, finish = operator

    @hide_from_compiler
    def kernel(*args: Any, **kwargs: Any) -> Tensor:
        given = None if recorders else arguments(*args, **kwargs)
        if given is None:
            return fall_back(cpu, *args, **kwargs)
        options, tensors = given
        layouts, addresses = [name, options], []
        for tensor in tensors:
            layouts += tensor.shape, tensor.stride(), tensor.dtype
            addresses.append(tensor.data_ptr())
        key = tuple(layouts)
        call = cache.get(key) or _consider(key, operator, options, tensors)
        if call is _THEIRS or 0 in addresses:
            return fall_back(cpu, *args, **kwargs)
        for slot, above, below in call.hazards:
            if above < addresses[slot] - addresses[0] < below:
                return fall_back(cpu, *args, **kwargs)
        result = tensors[0] if in_place else call.allocate()
        if call.run(*addresses, result.data_ptr()):  # a bad index; nothing has been written
            return fall_back(cpu, *args, **kwargs)
        if finish is not None:
            finish(result, *options)
        return result

    return kernel


def _consider(key: Hashable, operator: Operator, options: Any, tensors: Sequence[Tensor]) -> Any:
    """A plan, or `_THEIRS`."""
    sightings, is_large = _sighted.pop(key, 0) + 1, _likely_work(tensors) >= LARGE_WORK
    if not is_large and sightings < SIGHTINGS:
        if len(_sighted) >= _MAX_SIGHTED:
            _sighted.clear()
        _sighted[key] = sightings
        return _THEIRS
    views = [view_of("", slot, tensor) for slot, tensor in enumerate(tensors)]
    found = operator.translate(*options, *views) if all(map(_suits_us, views)) else None
    call: Any = _THEIRS
    if found is not None and (is_large or _has_their_bits(*found)):
        call = _plan(*found, views, operator.in_place)
    remember(key, call)
    return call


def _likely_work(tensors: Sequence[Tensor]) -> int:
    """A guess, since translating would cost a small call more than its kernel does.

    The last tensor is an index, which most often selects rows or elements.
    """
    x, index = tensors[0], tensors[-1]
    row = math.prod(x.shape[1:]) if index.ndim < x.ndim else 1
    distinct = math.prod(n for n, stride in zip(index.shape, index.stride(), strict=True) if stride)
    return int(max(index.numel() * row, tensors[1].numel()) + distinct * _INDEX_WORK)


def _suits_us(view: View) -> bool:
    """PyTorch has the faster kernels for transposed operands."""
    return view.size > 0 and view.order == tuple(range(len(view.shape)))


def _has_their_bits(how: Access | Scattering, operands: Sequence[View]) -> bool:
    """A small call is PyTorch's at first and ours later, which must not show in its result."""
    if isinstance(how, Access) or how.reduce == "set" or operands[0].dtype.kind != "f":
        return True
    is_in_order = all(index.size < PROBED_IDS for index in operands[2:])
    return how.reduce == "sum" and how.include_self and is_in_order


def _plan(
    how: Access | Scattering, operands: Sequence[View], views: Sequence[View], in_place: bool
) -> Any:
    x, operation = views[0], GATHER if isinstance(how, Access) else SCATTER
    spelling = spelled(operation.name, operation)
    outs = [x._replace(buffer=Buffer(len(views)))] * in_place
    if in_place and overlaps_itself(x):
        return _THEIRS
    try:
        call = prepare(spelling, (how,), operands, tensor_memory.allocator, outs, in_place)
    except (MemoryError, ValueError):  # for PyTorch to say in its own way
        return _THEIRS
    # PyTorch judges overlap by whole tensors, so these are not the operands' narrower views.
    hazards = [
        (slot, x.span[0] - other.span[1], x.span[1] - other.span[0])
        for slot, other in enumerate(views)
        if slot and in_place
    ]
    return _Call(call.allocate, call.run, hazards)
