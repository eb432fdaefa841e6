"""The annotations by which type checkers see that a result is the kind of array that went in.

In `def relu(x: ArrayLike[Kind]) -> Kind`, a tensor, a `stook.Array` or a JAX array is recognised
by a method, whose result sets `Kind`. So no library need be installed, and a subclass such as
`nn.Parameter` gives a plain tensor. Anything else leaves `Kind` at its default, the ndarray.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar

import numpy as np

if TYPE_CHECKING:
    import typing_extensions  # which type checkers bring along; `default` needs Python 3.13

    Kind = typing_extensions.TypeVar("Kind", default=np.ndarray[Any, Any])
    Held = typing_extensions.TypeVar("Held", default=Any)  # by a class, whose bare name means any
else:
    Kind, Held = TypeVar("Kind"), TypeVar("Held")

_Result = TypeVar("_Result", covariant=True)


class _Tensor(Protocol[_Result]):
    def detach(self) -> _Result: ...


class _OnNamedDevice(Protocol[_Result]):
    def to_device(self, device: str, /) -> _Result: ...


class _Jax(Protocol[_Result]):
    def block_until_ready(self) -> _Result: ...


class _Column(Protocol):
    """Of pandas, polars or Arrow."""

    def to_numpy(self) -> Any: ...


_Plain: TypeAlias = np.ndarray[Any, Any] | np.generic | complex | Sequence[Any] | _Column
ArrayLike: TypeAlias = _Tensor[Kind] | _OnNamedDevice[Kind] | _Jax[Kind] | _Plain
