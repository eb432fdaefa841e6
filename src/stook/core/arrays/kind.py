"""What a call needs from a kind of array. Each kind has an adapter, and nothing else knows it."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from stook.core.operation import Array, DType, NDArray, Shape, Shaped, Spelling, View, dense_strides
from stook.ir import Buffer, Target, larger
from stook.runtime.program import Program

Key: TypeAlias = tuple[Any, ...]  # see `key_code`
Allocate: TypeAlias = Callable[[], Array]
# Takes the operands, then the result or a tuple of them. Nonzero if a kernel has failed.
Launch: TypeAlias = Callable[[tuple[Array, ...], Array], int]


class Form(NamedTuple):
    """What is known of a new array whatever its sizes are."""

    dtype: DType
    is_row_major: bool


@dataclass(slots=True)
class Call:
    kind: Kind
    spelling: Spelling
    options: tuple[Any, ...]
    arrays: tuple[Array, ...]  # the operands, then each `out`
    outs: int = 0
    in_place: bool = False
    is_transient: bool = False  # its sizes are new, and those of the calls before it were others

    def views(self) -> list[View]:
        name = self.spelling.name
        return [self.kind.view(name, slot, array) for slot, array in enumerate(self.arrays)]


class Kind(ABC):
    """Its methods take only arrays that `placement` has made ready for it."""

    place = "cpu"
    has_fallback = False  # somebody else makes any call that is `Declined`

    @abstractmethod
    def describe(self, spelling: Spelling, options: Any, arrays: tuple[Array, ...]) -> Key: ...

    @abstractmethod
    def view(self, name: str, slot: int, array: Array) -> View: ...

    @abstractmethod
    def address(self, array: Array) -> int:
        """For telling whether two arrays overlap."""

    @abstractmethod
    def target(self) -> Target: ...

    @abstractmethod
    def check_room(self, name: str, what: Callable[[], str], size: int, dtype: DType) -> None:
        """Refuses `size` bytes of `dtype` that could never be held."""

    @abstractmethod
    def allocator(
        self, form: Form, size: int, shape: Shape, strides: Shape, is_transient: bool
    ) -> Allocate:
        """For new arrays of `size` bytes. These strides count elements."""

    @abstractmethod
    def encode(self, name: str, program: Program, new: Sequence[View]) -> tuple[Any, list[int]]:
        """Compiles it. Gives what is the same for all sizes, and the words that are not.

        `new` are the results that are not the caller's `out`.
        """

    @abstractmethod
    def launcher(self, call: Call, outline: Any, words: bytes, scratch: int) -> Launch:
        """From what `encode` gave, and the bytes of working memory. It must not keep `call`."""

    def check_out(self, name: str, out: Array) -> None:  # noqa: B027
        """Refuses an `out` that cannot be written."""

    def writing(self, launch: Launch) -> Launch:
        """The same launch, into arrays that are the caller's."""
        return launch

    def on_host(self, name: str, array: Array) -> NDArray:
        """An operand of a launch that has failed, for the search for the cause."""
        return array  # type: ignore[no-any-return]

    def new_view(self, name: str, slot: int, result: Shaped, order: Shape | None) -> View:
        shape, dtype = result
        self.check_room(name, lambda: f"a result of shape {shape}", result.nbytes, dtype)
        if math.prod([larger(size, 1) for size in (*shape, dtype.itemsize)]) >= 1 << 63:
            raise ValueError(f"{name}: no array can have the shape {shape}")
        return View.dense(Buffer(slot), shape, dtype, order)

    def empty(self, name: str, result: Shaped, order: Shape | None = None) -> Array:
        return _allocator(self, name, result, order)()


@functools.lru_cache(256)
def _allocator(kind: Kind, name: str, result: Shaped, order: Shape | None) -> Allocate:
    view = kind.new_view(name, 0, result, order)
    strides = dense_strides(view.shape, 1, order)
    return kind.allocator(Form(view.dtype, order is None), view.nbytes, view.shape, strides, False)
