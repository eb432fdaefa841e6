"""`Packed`: weights that were laid out once, and stand in for an array."""

from __future__ import annotations

from typing import Any

from stook.core.operation import Array, Shape

PICKLE_FORMAT = 1


class Packed:
    """What `stook.pack` returns: a snapshot of the weights, and the same in panels."""

    __slots__ = ("_form", "_panels", "_weights")

    def __init__(self, weights: Array, panels: Array | None, form: str | None) -> None:
        self._weights, self._panels, self._form = weights, panels, form

    @property
    def shape(self) -> Shape:
        """The shape of the weights."""
        return tuple(self._weights.shape)

    @property
    def dtype(self) -> Any:
        """The dtype of the weights."""
        return self._weights.dtype

    def __repr__(self) -> str:
        return f"<packed weights of shape {self.shape} and dtype {self.dtype}>"

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        raise TypeError("packed weights can only be the second argument of matmul or conv2d")

    def __getstate__(self) -> tuple[Any, ...]:
        return PICKLE_FORMAT, self._weights, self._panels, self._form

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if state[0] != PICKLE_FORMAT:
            raise ValueError(f"pack: these were pickled in format {state[0]}; upgrade stook")
        _, self._weights, self._panels, self._form = state


def operands_of(a: Array, b: Any, *rest: Array) -> tuple[tuple[Array, ...], str | None]:
    """A call's operands, and the form of the panels that come last among them."""
    if type(b) is not Packed:
        return (a, b, *rest), None
    if b._form is None:
        return (a, b._weights, *rest), None
    return (a, b._weights, *rest, b._panels), b._form
