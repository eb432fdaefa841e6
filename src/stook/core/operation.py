"""What a family gives the core: operations, and the public spellings that lower to them."""

from __future__ import annotations

import contextlib
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeAlias, TypeVar

import numpy as np

from stook.ir import Buffer, Target, larger, smaller
from stook.runtime.cpu import key_code
from stook.runtime.program import Program

Array: TypeAlias = Any  # an ndarray, a tensor, or what intake turns into one
Tensor: TypeAlias = Any
NDArray: TypeAlias = np.ndarray[Any, Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

CACHE_LINE = 64
MAX_RANK = key_code.MAX_RANK

P = TypeVar("P")


def dtype_named(name: str) -> DType:
    if name == "bfloat16":
        import ml_dtypes  # noqa: F401  (teaches NumPy the name)
    return np.dtype(name)


class Shaped(NamedTuple):
    """All that lowering may know of an array. Under `torch.compile` the sizes are symbols."""

    shape: Shape
    dtype: DType

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class View(NamedTuple):
    """All that planning may know of an array. Strides are in bytes."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    dtype: DType

    @staticmethod
    def dense(buffer: Buffer, shape: Shape, dtype: DType, order: Shape | None = None) -> View:
        """`order` lists the axes from the outermost in memory; by default, row-major."""
        return View(buffer, shape, dense_strides(shape, dtype.itemsize, order), dtype)

    @property
    def shaped(self) -> Shaped:
        return Shaped(self.shape, self.dtype)

    @property
    def order(self) -> Shape:
        """The axes from the outermost in memory. Those that do not move stay where they are."""
        axes = range(len(self.shape))
        moving = [axis for axis in axes if self.shape[axis] > 1 and self.strides[axis]]
        ranked = iter(sorted(moving, key=lambda axis: -abs(self.strides[axis])))
        return tuple(next(ranked) if axis in moving else axis for axis in axes)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_dense(self) -> bool:
        """Whether the elements lie in row-major order without gaps."""
        wanted = dense_strides(self.shape, self.dtype.itemsize)
        axes = zip(self.shape, self.strides, wanted, strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in axes)

    @property
    def span(self) -> tuple[int, int]:
        """The bytes that it can reach, counted from its first element."""
        if self.size == 0:
            return 0, 0
        reaches = [stride * (n - 1) for n, stride in zip(self.shape, self.strides, strict=True)]
        low = sum(smaller(reach, 0) for reach in reaches)
        return low, sum(reaches) - low + self.dtype.itemsize

    def broadcast(self, shape: Shape) -> View:
        own = [0 if n == 1 else stride for n, stride in zip(self.shape, self.strides, strict=True)]
        return View(self.buffer, shape, (0,) * (len(shape) - len(own)) + tuple(own), self.dtype)


def dense_strides(shape: Shape, itemsize: int, order: Shape | None = None) -> Shape:
    strides = [0] * len(shape)
    for axis in reversed(order or range(len(shape))):
        strides[axis] = itemsize
        itemsize *= larger(shape[axis], 1)
    return tuple(strides)


class Scratch:
    """Hands out parts of the one temporary buffer that a call may have."""

    def __init__(self, slot: int, used: int = 0) -> None:
        self.slot, self.used, self._peak = slot, used, 0

    @property
    def size(self) -> int:
        """The bytes that the buffer must have."""
        return larger(self._peak, self.used)

    def array(self, shape: Shape, dtype: DType) -> View:
        view = View.dense(Buffer(self.slot, self.used), shape, dtype)
        self.used += -(-larger(view.nbytes, 1) // CACHE_LINE) * CACHE_LINE
        return view

    @contextlib.contextmanager
    def lending(self) -> Iterator[None]:
        """For one part of a program. What it is given, the parts after it may use again."""
        start = self.used
        yield
        self._peak, self.used = self.size, start


class Site(NamedTuple):
    """The memory of one call. No result overlaps an operand, unless `in_place`."""

    operands: Sequence[View]
    results: Sequence[View]
    scratch: Scratch
    target: Target
    keep_on_failure: bool = False  # the result is the caller's `out`
    in_place: bool = False  # a result is exactly one of the operands that may be

    @property
    def result(self) -> View:
        return self.results[0]


class Saved(NamedTuple):
    """What the rules know of a call. Data and results are None unless it keeps them."""

    operands: Sequence[Tensor]
    shapes: Sequence[Shaped]
    results: Sequence[Tensor]
    wanted: Sequence[bool]  # which operands have a derivative

    @property
    def result(self) -> Tensor:
        return self.results[0]


class Operation(ABC, Generic[P]):
    """One general operation. Its parameters `P` are nested tuples of ints, flags and strings."""

    name: ClassVar[str]
    data_operands: ClassVar[int] = 1  # these come first, and decide the result's kind of array
    in_place_operands: ClassVar[int] = 0  # so many of the first may be exactly a result
    measures: ClassVar[bool] = False  # its result decides a shape, so even `plan` must run it
    by_name: ClassVar[dict[str, Operation[Any]]] = {}  # for the programs that `torch.export` saved

    def __new__(cls, *arguments: Any) -> Self:
        Operation.by_name.setdefault(cls.name, operation := super().__new__(cls))
        return operation

    @abstractmethod
    def result(self, parameters: P, operands: Sequence[Shaped]) -> Shaped: ...

    def results(self, parameters: P, operands: Sequence[Shaped]) -> Sequence[Shaped]:
        """Several results are a tuple, and so are their gradients, changes and batches."""
        return [self.result(parameters, operands)]

    def order(self, parameters: P, operands: Sequence[View]) -> Shape | None:
        """How a new result's axes lie in memory, from the outermost; None for row-major."""
        return None

    def orders(self, parameters: P, operands: Sequence[View], count: int) -> list[Shape | None]:
        """The same for each of `count` results."""
        return [self.order(parameters, operands)] * count

    @abstractmethod
    def program(self, parameters: P, site: Site) -> Program: ...

    def failure(self, name: str, parameters: P, operands: Sequence[NDArray]) -> Exception:
        """The error to raise after a kernel has failed."""
        return RuntimeError(f"{name}: an argument changed while it was being read")

    def device_failure(
        self, name: str, parameters: P, operands: Sequence[View], evidence: Sequence[int]
    ) -> Exception:
        """The same on a device, from what the kernel gave to `fail_if`."""
        return RuntimeError(f"{name}: an argument changed while it was being read")

    # The rules, which `bridge` hands to PyTorch. They compute with operations and tensor methods
    # alone, so that they can be differentiated, batched and traced in their turn.

    def keeps_data(self, parameters: P) -> bool:
        return False

    def keeps_result(self, parameters: P) -> bool:
        return self.keeps_data(parameters)

    def unread(self, parameters: P, wanted: Sequence[bool]) -> Sequence[int]:
        """Of the operands and then the results that it keeps, those that `vjp` will not need."""
        return ()

    def only_measured(self, parameters: P, wanted: Sequence[bool]) -> Sequence[int]:
        """The operands of which `vjp` will need the layout alone, so that they may be written."""
        return ()

    def with_residuals(self, parameters: P, operands: Sequence[Shaped]) -> P:
        """The call to make if a backward pass will follow. It may have further results."""
        return parameters

    def residuals(self, parameters: P) -> int:
        """How many of the last results are there for the rules, which always keep them."""
        return 0

    def jvp(self, parameters: P, saved: Saved, tangents: Sequence[Tensor | None]) -> Tensor:
        """The result's change for a change in the operands."""
        raise NotImplementedError(f"{self.name} has no derivative")

    def vjp(self, parameters: P, saved: Saved, gradient: Tensor) -> Sequence[Tensor | None]:
        """The gradients of the first operands, from the result's."""
        raise NotImplementedError(f"{self.name} has no derivative")

    def batch(
        self, parameters: P, operands: Sequence[Tensor], batched: Sequence[bool], size: int
    ) -> Tensor:
        """`size` calls as one. The `batched` operands, and the result, have a new first axis."""
        raise ValueError(
            "vmap cannot map over data that decides a shape: pass `size` or `num_segments`, "
            "or use integer indices in place of a mask"
        )


class Declined(Exception):
    """Somebody else is to make this call. Unlike a mistake, that is remembered as a plan is."""


@dataclass(frozen=True, eq=False, slots=True)
class Spelling:
    """A public function's way to an operation: `lower(name, operands, *options)` gives its `P`."""

    name: str
    operation: Operation[Any]
    lower: Callable[..., Any] = lambda name, operands, parameters: parameters
    # Under CUDA's autocast: whether half precision becomes float32, or a spelling that sees to it.
    widens: bool | Spelling = field(default=False, kw_only=True)

    def restated(
        self, options: tuple[Any, ...], operands: Sequence[View]
    ) -> tuple[Spelling, tuple[Any, ...], Sequence[View]]:
        """The call to plan. One that depends on strides names it here, or raises `Declined`."""
        return self, options, operands

    def lowered(
        self, options: tuple[Any, ...], operands: Sequence[Shaped]
    ) -> tuple[Any, Sequence[Shaped]]:
        """The operation's parameters and its results' shapes, or the caller's mistake."""
        parameters = self.lower(self.name, operands, *options)
        results = self.operation.results(parameters, operands)
        if len(results[0].shape) > MAX_RANK:
            raise ValueError(
                f"{self.name}: the result would have {len(results[0].shape)} axes; "
                f"the limit is {MAX_RANK}"
            )
        return parameters, results

    def remark(self, options: tuple[Any, ...], operands: Sequence[Shaped], parameters: Any) -> Any:
        """What the caller must know of the lowering. If not None, a call gives (result, remark).

        It is kept with the plan, and so holds no size.
        """


@functools.cache
def spelled(name: str, operation: Operation[Any]) -> Spelling:
    """An operation called with its parameters, whose errors bear a public function's name."""
    return Spelling(name, operation)
