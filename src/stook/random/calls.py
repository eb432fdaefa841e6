"""A generator's methods as pure functions, which is what `torch.compile` can record.

Each takes a model of the result's kind of array (None if the generator has no `like`), the call's
key and the stream's origin, and the method's own arguments in a tuple, which is faster to pass on
than `*args`.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy import ndarray

from stook.core import intake
from stook.core.arguments import as_count, as_int, as_shape, check_axis, holds
from stook.core.dispatch import invoke
from stook.core.operation import Array, Shape, Spelling
from stook.indexing.gathering import take_along_axis
from stook.random import lowering
from stook.random.philox import NARROW_BOUND

Arguments = tuple[Any, ...]

HOST_MODEL = np.empty(1, np.uint8)
_MOVED_ITEMSIZES = (1, 2, 4, 8, 16)  # which the shuffle moves itself


def masks(model: Array, key: Array, origin: Array, args: Arguments) -> Array:
    """Shapley masks, or if `paired` is None, uniform ones."""
    rows, players, paired, dtype, first_row = args
    spelling = lowering.UNIFORM_MASKS if paired is None else lowering.SHAPLEY_MASKS
    if not type(rows) is type(players) is type(first_row) is int or first_row:
        rows, players = _integers(spelling, rows=rows, players=players)
        origin = _moved(spelling, origin, first_row)
    operands = HOST_MODEL if model is None else model, key, origin
    return invoke(spelling, (rows, players, dtype, paired), operands)


def subsets(model: Array, key: Array, origin: Array, args: Arguments) -> Array:
    sizes, n, dtype, first_row = args
    spelling = lowering.SUBSETS
    try:
        array = intake.as_indices(spelling.name, sizes)
    except IndexError as error:
        raise ValueError(str(error).replace("index", "size").partition(";")[0]) from None
    origin = _moved(spelling, origin, first_row, array.shape[1:])
    options = (*_integers(spelling, n=n), dtype)
    return invoke(spelling, options, (_model_for(model, sizes, array), key, origin, array))


def permutations(model: Array, key: Array, origin: Array, args: Arguments) -> Array:
    rows, n, dtype, first_row = args
    spelling = lowering.PERMUTATIONS
    if not type(rows) is type(n) is type(first_row) is int or first_row:
        rows, n = _integers(spelling, rows=rows, n=n)
        origin = _moved(spelling, origin, first_row)
    return invoke(spelling, (rows, n, dtype), (HOST_MODEL if model is None else model, key, origin))


def permuted(model: Array, key: Array, origin: Array, args: Arguments) -> Array:
    x, axis, first_row = args
    name = "permuted"
    is_numpy = type(x) is ndarray and (model is None or model is HOST_MODEL)
    is_plain = type(axis) is type(first_row) is int and not first_row
    if is_numpy and is_plain and x.itemsize in _MOVED_ITEMSIZES:
        return invoke(lowering.SHUFFLE, (axis,), (x, key, origin))
    array, axis = intake.as_array(name, x), as_int(name, "axis", axis)
    if model is not None and type(array) is ndarray and not intake.way_back(x):
        x = array = intake.like(name, model, array)
    others = list(array.shape)
    del others[check_axis(name, axis, len(others))]
    origin = _moved(lowering.SHUFFLE, origin, first_row, tuple(others[1:]))
    if intake.dtype_of(name, array).itemsize in _MOVED_ITEMSIZES and not intake.needs_rules(array):
        return invoke(lowering.SHUFFLE, (axis,), (x, key, origin))
    # With the order as an array, every transformation of the result sees the same one.
    order = invoke(lowering.ORDERS, (axis,), (intake.detached(array), key, origin))
    return take_along_axis(x, order, axis)


def sample(model: Array, key: Array, origin: Array, args: Arguments) -> Array:
    rows, n, k, p, replace, dtype, first_row = args
    spelling = lowering.DISTINCT
    if not type(rows) is type(n) is type(k) is int:
        rows, n, k = _integers(spelling, rows=rows, n=n, k=k)
    origin = _moved(spelling, origin, first_row, (k,) if replace else ())
    if p is not None:
        array = p if type(p) is ndarray else intake.detached(intake.as_array(spelling.name, p))
        operands = _model_for(model, p, array), key, origin, array
        return invoke(lowering.WEIGHTED, (rows, n, k, dtype, replace), operands)
    if not replace:
        return _draw(spelling, (rows, n, k, dtype), model, key, origin)
    options = rows, n, k, dtype, bool(n > NARROW_BOUND)
    return _draw(lowering.REPEATING, options, model, key, origin, _word(0), _word(n))


def reals(model: Array, key: Array, origin: Array, args: Arguments) -> Array:
    shape, is_normal, dtype, first_row = args
    spelling = lowering.NORMAL if is_normal else lowering.RANDOM
    shape = as_shape(spelling.name, shape)
    origin = _moved(spelling, origin, first_row, shape[1:])
    return _draw(spelling, (shape, dtype), model, key, origin)


def integers(model: Array, key: Array, origin: Array, args: Arguments) -> Array:
    low, high, shape, dtype, first_row = args
    spelling = lowering.INTEGERS
    shape, (low, high) = as_shape(spelling.name, shape), _integers(spelling, low=low, high=high)
    if not holds(low < high):
        raise ValueError(f"{spelling.name}: low is {low}, but must be below high = {high}")
    dtype = lowering.as_integer_dtype(spelling.name, dtype, low, high - 1)
    origin = _moved(spelling, origin, first_row, shape[1:])
    options = shape, dtype, bool(high - low > NARROW_BOUND)
    return _draw(spelling, options, model, key, origin, _word(low), _word(high - low))


def _draw(spelling: Spelling, options: tuple[Any, ...], model: Array, *words: Array) -> Array:
    return invoke(spelling, options, (HOST_MODEL if model is None else model, *words))


def _integers(spelling: Spelling, **values: Any) -> list[int]:
    """Before the look-up, where True and 1.0 would find the plan for 1."""
    return [v if type(v) is int else as_int(spelling.name, what, v) for what, v in values.items()]


def _word(number: int) -> Array:
    """An operand, modulo 2**64, so that one plan serves every value."""
    if type(number) is not int:
        return intake.tensor_support().symbol_as_tensor(number)
    return np.array((number + 2**63) % 2**64 - 2**63, np.int64)


def _moved(spelling: Spelling, origin: Array, first_row: Any, row_shape: Shape = ()) -> Array:
    """The origin for a result whose rows each take as many counters as `row_shape` has elements."""
    if type(first_row) is int and not first_row:
        return origin
    first_row, counters = as_count(spelling.name, "first_row", first_row), math.prod(row_shape)
    if type(skipped := first_row * counters) is int and not 0 < skipped < 2**63:
        if skipped <= 0:  # a negative size is lowering's to name
            return origin
        most = (2**63 - 1) // counters
        raise ValueError(f"{spelling.name}: first_row is {first_row}, but must be at most {most}")
    return _word(int(origin) + skipped) if type(origin) is ndarray else origin + skipped


def _model_for(model: Array, given: Any, array: Array) -> Array:
    """Without a `like`, an array that the caller has given decides."""
    if model is not None:
        return model
    return given if given is array or intake.way_back(given) else array
