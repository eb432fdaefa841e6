"""torch_scatter's calls, restated as rows that belong to segments.

TorchScript calls these functions and does not read them, so the public ones can be scripted.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stook.core.arguments import as_count, check_axis, check_choice
from stook.core.intake import needs_rules
from stook.core.public import F
from stook.indexing.api import take, take_along_axis
from stook.indexing.ids import Segments
from stook.indexing.segments import segment_reduce, segment_softmax
from stook.indexing.within.api import segment_log_softmax
from stook.torch.torch_scatter.utils import broadcast

_REDUCTIONS = {"add": "sum", "mul": "prod"}
_unscripted: Callable[[F], F] = torch.jit.ignore


class _Rows(NamedTuple):
    """`src` with the axes along which its index varies moved to the front, and flattened.

    Of those axes, `dim` comes last. Each position of the others has `size` segments of its own.
    """

    values: Tensor
    ids: Any
    axes: list[int]
    batch: tuple[int, ...]
    length: int  # of `src` along `dim`
    size: int

    @staticmethod
    def by_index(
        src: Tensor, index: Tensor, dim: int, out: Tensor | None, size: int | None
    ) -> "_Rows":
        dim = check_axis("scatter", dim, src.dim())
        _check_integers("scatter: index", index)
        if out is not None:
            size = out.shape[dim] if dim < out.dim() else src.shape[dim]
            _check_out(out, (*src.shape[:dim], size, *src.shape[dim + 1 :]), src.dtype)
        elif size is None:
            size = max(int(index.max()) + 1, 0) if index.numel() else 0
        size, full = as_count("scatter", "dim_size", size), broadcast(index, src, dim)
        others = [a for a in range(src.dim()) if a != dim]
        varying = [a for a in others if src.shape[a] != 1 and full.stride(a)]
        batch, axes = tuple(src.shape[a] for a in varying), [*varying, dim]
        lines = math.prod(batch)
        ids = full.as_strided([*batch, src.shape[dim]], [full.stride(a) for a in axes])
        if varying:  # an id out of range would land in another line's segments
            ids = ids.long()
            if ((ids < 0) | (ids >= size)).any():
                wrong = int(ids.min() if ids.min() < 0 else ids.max())
                raise IndexError(f"scatter: index {wrong} is out of range for dim_size {size}")
            ids = ids + size * torch.arange(lines, device=ids.device).view(*batch, 1)
        values = src.movedim(axes, list(range(len(axes)))).flatten(0, len(varying))
        return _Rows(values, ids.flatten(), axes, batch, src.shape[dim], size)

    @property
    def segments(self) -> int:
        return math.prod(self.batch) * self.size

    def restored(self, rows: Tensor, size: int) -> Tensor:
        rows = rows.reshape(*self.batch, size, *rows.shape[1:])
        return rows.movedim(list(range(len(self.axes))), self.axes).contiguous()

    def reduced(self, reduce: str, **options: Any) -> Tensor:
        options |= {"reduce": reduce, "dtype": self.values.dtype}
        return self.restored(
            segment_reduce(self.values, self.ids, self.segments, **options), self.size
        )

    def counts(self) -> Tensor:
        """At least 1, in a shape that broadcasts with the result's."""
        shape = (len(self.values), *[1] * (self.values.dim() - 1))
        ones = torch.ones((), dtype=torch.long, device=self.values.device).expand(shape)
        return self._replace(values=ones).reduced("sum").clamp(min=1)

    def extremes(self, reduce: str) -> tuple[Tensor, Tensor]:
        """Of tied entries, the first gets the whole gradient."""
        values = self.values
        top, rows = segment_reduce(
            values.detach(), self.ids, self.segments, reduce=reduce, return_arg=True
        )
        # Under vmap and in forward mode, a tensor is differentiated without requiring a gradient.
        if values.requires_grad or (not torch.compiler.is_compiling() and needs_rules(values)):
            top = take_along_axis(values, rows.where(rows >= 0, len(values)), 0, mode="fill")
        places = (rows % max(self.length, 1) if self.batch else rows).where(rows >= 0, self.length)
        return self.restored(top, self.size), self.restored(places, self.size)


@_unscripted
def reduced(
    src: Tensor, index: Tensor, dim: int, out: Tensor | None, size: int | None, reduce: str
) -> Tensor:
    check_choice("scatter", "reduce", reduce, ("sum", "add", "mul", "mean", "min", "max"))
    if reduce in ("min", "max"):
        return extremes(src, index, dim, out, size, reduce)[0]
    rows = _Rows.by_index(src, index, dim, out, size)
    if out is None:
        return rows.reduced(_REDUCTIONS.get(reduce, reduce))
    if reduce == "mul":
        return out.mul_(rows.reduced("prod"))
    out.add_(rows.reduced("sum"))
    rounding = None if out.is_floating_point() or out.is_complex() else "floor"
    return out.div_(rows.counts(), rounding_mode=rounding) if reduce == "mean" else out


@_unscripted
def extremes(
    src: Tensor, index: Tensor, dim: int, out: Tensor | None, size: int | None, reduce: str
) -> tuple[Tensor, Tensor]:
    top, places = _Rows.by_index(src, index, dim, out, size).extremes(reduce)
    if out is None:
        return top, places
    is_better = (top < out if reduce == "min" else top > out) | top.isnan()
    wins = is_better & (places < src.shape[dim])
    return out.copy_(top.where(wins, out)), places.where(wins, src.shape[dim])


@_unscripted
def deviations(
    src: Tensor, index: Tensor, dim: int, out: Tensor | None, size: int | None, unbiased: bool
) -> Tensor:
    rows = _Rows.by_index(src, index, dim, out, size)
    counts = rows.counts()
    freedom = (counts - int(unbiased)).clamp(min=1)
    if out is None:
        return rows.reduced("std") * (counts.double() / freedom).sqrt().to(src.dtype)
    variance = (out + rows.reduced("var") * counts) / freedom
    varies = variance != 0  # elsewhere a root has no slope
    return out.copy_(variance.where(varies, 1).sqrt().where(varies, 0))


@_unscripted
def log_sums(src: Tensor, index: Tensor, dim: int, out: Tensor | None, size: int | None) -> Tensor:
    totals = _Rows.by_index(_floats(src), index, dim, out, size).reduced("logsumexp")
    if out is None:
        return totals.where(totals != -math.inf, 0)
    return out.copy_(totals.logaddexp(out.clone()))


@_unscripted
def normalised(src: Tensor, index: Tensor, dim: int, size: int | None, log: bool) -> Tensor:
    rows = _Rows.by_index(_floats(src), index, dim, None, size)
    normalise = segment_log_softmax if log else segment_softmax
    return rows.restored(normalise(rows.values, rows.ids, rows.segments), rows.length)


@_unscripted
def reduced_runs(src: Tensor, indptr: Tensor, out: Tensor | None, reduce: str) -> Tensor:
    check_choice("segment_csr", "reduce", reduce, ("sum", "add", "mean", "min", "max"))
    if reduce in ("min", "max"):
        return extremes_of_runs(src, indptr, out, reduce)[0]
    rows = _runs(src, indptr)
    return _written(out, _inner(rows, rows.reduced(_REDUCTIONS.get(reduce, reduce))))


@_unscripted
def extremes_of_runs(
    src: Tensor, indptr: Tensor, out: Tensor | None, reduce: str
) -> tuple[Tensor, Tensor]:
    rows = _runs(src, indptr)
    top, places = rows.extremes(reduce)
    return _written(out, _inner(rows, top)), _inner(rows, places)


@_unscripted
def gathered(src: Tensor, index: Tensor, out: Tensor | None) -> Tensor:
    dim = _last_axis("gather_coo: index", index, src)
    if index.numel() and (least := int(index.min())) < 0:
        raise IndexError(f"gather_coo: index {least} is out of range")
    if dim == 0:
        return _written(out, take(src, index, 0))
    spread = index[(..., *[None] * (src.dim() - index.dim()))]
    return _written(out, take_along_axis(src, spread, dim))


@_unscripted
def gathered_runs(src: Tensor, indptr: Tensor, out: Tensor | None) -> Tensor:
    """Rows that are in no run keep what `out` held, or are 0."""
    dim = _last_axis("gather_csr: indptr", indptr, src)
    length = out.shape[dim] if out is not None else int(indptr.max()) if indptr.numel() else 0
    if src.shape[dim] != (runs := max(indptr.shape[-1] - 1, 0)):
        raise ValueError(f"gather_csr: src has {src.shape[dim]} rows, but indptr has {runs} runs")
    batch = src.shape[:dim]
    ids = _segments(indptr, batch, length).ids.view(*batch, length, *[1] * (src.dim() - dim - 1))
    ids = (ids - 1) % (runs + 2)
    result: Tensor = take_along_axis(src, ids, dim, mode="fill")
    _check_out(out, result.shape, result.dtype)
    return result if out is None else out.copy_(result.where(ids < runs, out))


def _runs(src: Tensor, indptr: Tensor) -> _Rows:
    dim = _last_axis("segment_csr: indptr", indptr, src)
    batch, length = tuple(src.shape[:dim]), src.shape[dim]
    segments, size = _segments(indptr, batch, length), max(indptr.shape[-1], 1) + 1
    return _Rows(src.flatten(0, dim), segments, list(range(dim + 1)), batch, length, size)


def _segments(indptr: Tensor, batch: tuple[int, ...], length: int) -> Segments:
    """The runs of each line of the batch, between one of the rows before and one of those after."""
    lines = math.prod(batch)
    indptr = (indptr if indptr.shape[-1] else indptr.new_zeros(1)).long()
    if ((indptr < 0) | (indptr > length)).any():
        raise IndexError(f"indptr must lie between 0 and {length}, the number of rows")
    if (indptr.diff() < 0).any():
        raise ValueError("indptr must not decrease along its last axis")
    offsets = torch.nn.functional.pad(indptr.expand(*batch, -1), (1, 0))
    offsets = offsets + length * torch.arange(lines, device=indptr.device).view(*batch, 1)
    return Segments.from_offsets(
        torch.nn.functional.pad(offsets.flatten(), (0, 1), value=lines * length)
    )


def _inner(rows: _Rows, result: Tensor) -> Tensor:
    return result.narrow(len(rows.batch), 1, rows.size - 2).contiguous()


def _written(out: Tensor | None, result: Tensor) -> Tensor:
    _check_out(out, result.shape, result.dtype)
    return result if out is None else out.copy_(result)


def _check_out(out: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    """PyTorch's in-place operators would broadcast the result, and `copy_` would truncate it."""
    if out is not None and out.shape != shape:
        raise ValueError(f"out has shape {tuple(out.shape)}, but the result has {tuple(shape)}")
    if out is not None and not torch.can_cast(dtype, out.dtype):
        raise TypeError(f"out has dtype {out.dtype}, which cannot hold a result of {dtype}")


def _last_axis(what: str, index: Tensor, src: Tensor) -> int:
    _check_integers(what, index)
    if not 1 <= index.dim() <= src.dim():
        raise ValueError(f"{what} has {index.dim()} axes, but must have 1 to {src.dim()}, as src")
    return index.dim() - 1


def _check_integers(what: str, index: Tensor) -> None:
    if index.is_floating_point() or index.is_complex() or index.dtype == torch.bool:
        raise TypeError(f"{what} must be integers, not {index.dtype}")


def _floats(src: Tensor) -> Tensor:
    if not src.is_floating_point():
        raise ValueError(f"scatter: src must hold floats, not {src.dtype}")
    return src
