"""Groups each array of ids once, for all the layers, graphs and steps that index by it.

Ids are recognised by their contents. A version counter would miss a write through `.data` or NumPy,
and a layer that adds self-loops makes equal ids anew in every step.
"""

from __future__ import annotations

import contextlib
import ctypes
import weakref

import torch

from stook.core.operation import Declined, Tensor
from stook.indexing.ids import Segments

BAD_INDEX = "an index is negative or out of range"

_compare = ctypes.CDLL(None).memcmp  # several times as fast as `torch.equal`
_compare.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


class Grouping:
    """It lives for as long as it is the last that some region used."""

    def __init__(self, ids: Tensor, size: int) -> None:
        with _outside_inference():
            self.ids, self._counts = ids.clone(), None
            try:
                self.segments = Segments(self.ids, size)
            except IndexError:
                raise Declined(BAD_INDEX) from None

    @property
    def counts(self) -> Tensor:
        """How many rows each segment has."""
        if self._counts is None:
            with _outside_inference():
                self._counts = self.segments.counts
        return self._counts


def _outside_inference() -> contextlib.AbstractContextManager[object]:
    """For tensors that a later call may keep for a gradient."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else _AS_IT_IS


_AS_IT_IS = contextlib.nullcontext()
_alive: dict[weakref.ref[Grouping], object] = {}  # each with its ids' layout


def grouping_of(ids: Tensor, size: int) -> Grouping:
    """`Declined` if an index is not from 0 to size - 1, so that PyTorch wraps it or raises."""
    ids = ids.contiguous()
    layout = size, ids.nbytes, ids.dtype, ids.device
    for reference, own in _alive.copy().items():
        if own == layout and (grouping := reference()) and _are_equal(grouping.ids, ids):
            return grouping
    grouping = Grouping(ids, size)
    _alive[weakref.ref(grouping, _alive.pop)] = layout
    return grouping


def _are_equal(first: Tensor, second: Tensor) -> bool:
    if first.is_cpu:
        return not _compare(first.data_ptr(), second.data_ptr(), first.nbytes)
    return torch.equal(first, second)
