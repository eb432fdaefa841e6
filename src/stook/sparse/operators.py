"""The state of a `SparseArray`, and its operators."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy import ndarray

from stook.core import intake
from stook.core.operation import Array, NDArray
from stook.sparse import arithmetic
from stook.sparse.convert import interchange
from stook.sparse.pattern import kinds
from stook.sparse.pattern.matrices import Matrices
from stook.sparse.products import dense as products
from stook.sparse.products.pairs import multiply_sparse

WayBack = Callable[[Array], Array] | None


class Operators:
    """The base of `SparseArray`."""

    __slots__ = ("_is_direct", "_parts", "_values_shape", "_way_back")
    __array_ufunc__ = None  # so NumPy's arrays leave their operators to us

    def __init__(self, matrices: Matrices, way_back: WayBack = None) -> None:
        if not isinstance(matrices, Matrices):
            raise TypeError(
                "a SparseArray is made by stook.sparse.from_dense, from_coo and their kin"
            )
        self._parts, self._values_shape, self._way_back = matrices, matrices.values.shape, way_back
        self._is_direct = way_back is None and products.is_direct(matrices)

    @property
    def _matrices(self) -> Matrices:
        """The values are the caller's own array, and the kernels count on its size."""
        if self._parts.values.shape != self._values_shape:
            raise ValueError(
                f"a SparseArray's values have changed shape, from {tuple(self._values_shape)} to "
                f"{tuple(self._parts.values.shape)}; make a new one"
            )
        return self._parts

    def _sparse(self, matrices: Matrices) -> Self:
        return type(self)(matrices, self._way_back)

    def _dense(self, array: Array) -> Array:
        """In the library that the values came from, if that is not NumPy, PyTorch or stook."""
        return array if self._way_back is None or intake.is_tensor(array) else self._way_back(array)

    def __array__(self, *args: Any, **kwargs: Any) -> NDArray:
        # SciPy's `@` honours neither `__array_ufunc__` nor `__array_priority__`. It defers only if
        # `np.asanyarray(a)` is a 0-d object, which for any other caller would hide a mistake. If
        # SciPy renames its method, `m @ a` gets the error below, and never a wrong result.
        caller = sys._getframe(1)
        if caller.f_globals.get("__name__", "").startswith("scipy.sparse.") and (
            caller.f_back and caller.f_back.f_code.co_name == "__matmul__"
        ):
            return np.empty((), object)
        raise TypeError(
            "a SparseArray does not become dense by itself; use a.to_dense(), or beside a SciPy "
            "array, from_scipy"
        )

    # Arithmetic

    def __matmul__(self, other: Any) -> Any:
        if type(other) is ndarray and self._is_direct:
            return products.multiply_directly(self._matrices, other)
        if (b := as_matrices("matmul", other)) is not None:
            return self._sparse(multiply_sparse(self._matrices, b))
        return self._dense(products.multiply(self._matrices, other))

    def __rmatmul__(self, other: Any) -> Any:
        if (a := as_matrices("matmul", other)) is not None:
            return self._sparse(multiply_sparse(a, self._matrices))
        return self._dense(products.multiply_left(other, self._matrices))

    def __add__(self, other: Any) -> Self:
        return self._sparse(arithmetic.combine("add", self._matrices, _summand("+", other)))

    def __radd__(self, other: Any) -> Self:
        if type(other) is int and other == 0:  # where Python's `sum` starts
            return self
        return self._sparse(arithmetic.combine("add", _summand("+", other), self._matrices))

    def __sub__(self, other: Any) -> Self:
        return self._sparse(arithmetic.combine("subtract", self._matrices, _summand("-", other)))

    def __rsub__(self, other: Any) -> Self:
        return self._sparse(arithmetic.combine("subtract", _summand("-", other), self._matrices))

    def __mul__(self, other: Any) -> Self:
        if (b := as_matrices("a * b", other)) is not None:
            return self._sparse(arithmetic.combine("multiply", self._matrices, b))
        return self._sparse(arithmetic.scale("multiply", self._matrices, other))

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Self:
        if as_matrices("a / b", other) is not None:
            raise TypeError("a / b: b is sparse, so most quotients would be NaN; use b.to_dense()")
        return self._sparse(arithmetic.scale("divide", self._matrices, other))

    def __neg__(self) -> Self:
        a = self._matrices
        return self._sparse(a.holding(arithmetic.map_values(a, "negative")))

    def __abs__(self) -> Self:
        a = self._matrices
        return self._sparse(a.holding(arithmetic.map_values(a, "abs")))

    def __pow__(self, exponent: Any) -> Self:
        return self._sparse(arithmetic.power(self._matrices, exponent))

    # Comparisons

    def _compare(self, op: str, other: Any) -> Any:
        b = as_matrices(arithmetic.SIGNS[op], other)
        if b is None and not isinstance(other, kinds.NUMBERS):
            if not (hasattr(other, "shape") or isinstance(other, list | tuple)):
                return NotImplemented
            if getattr(other, "shape", None) != ():
                return self._dense(arithmetic.compare_dense(op, self._matrices, other))
        return self._sparse(arithmetic.compare(op, self._matrices, other if b is None else b))

    def __eq__(self, other: Any) -> Any:
        return self._compare("equal", other)

    def __ne__(self, other: Any) -> Any:
        return self._compare("not_equal", other)

    def __lt__(self, other: Any) -> Any:
        return self._compare("less", other)

    def __le__(self, other: Any) -> Any:
        return self._compare("less_equal", other)

    def __gt__(self, other: Any) -> Any:
        return self._compare("greater", other)

    def __ge__(self, other: Any) -> Any:
        return self._compare("greater_equal", other)

    __hash__ = object.__hash__  # by identity, as a tensor's is


def as_matrices(name: str, array: Any) -> Matrices | None:
    """Of a sparse array from stook, SciPy or PyTorch; None for anything else."""
    if isinstance(array, Operators):
        return array._matrices
    if intake.is_tensor(array):
        is_dense = array.layout == sys.modules["torch"].strided
        return None if is_dense else interchange.read_torch(name, array)
    return interchange.read_scipy(name, array) if interchange.is_scipy(array) else None


def _summand(sign: str, other: Any) -> Matrices:
    if (b := as_matrices(f"a {sign} b", other)) is None:
        raise TypeError(
            f"a {sign} b: with a {type(other).__name__} the result would be dense; "
            "use to_dense() or add_diagonal()"
        )
    return b
