"""Each method of a generator as an operation, or the caller's mistake.

Lowering runs once for each plan, so whatever it checks costs a repeated call nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from stook.core.arguments import as_count, as_dtype, check_axis, holds, is_symbol
from stook.core.operation import DType, Shape, Shaped, Spelling
from stook.primitives.elements import Element
from stook.random import operations
from stook.random.mask_sizes import MAX_ITEMS
from stook.random.operations import OWN_OPERANDS, Drawing

MAX_POPULATION = 2**63


def as_integer_dtype(name: str, dtype: Any, lowest: int, highest: int) -> DType:
    """The caller's `dtype`, which must hold both numbers."""
    found = as_dtype(name, dtype)
    if found.kind not in "iu":
        raise TypeError(f"{name}: dtype is {found}, but must be an integer dtype")
    half = 1 << 8 * found.itemsize - 1
    low, high = (-half, half - 1) if found.kind == "i" else (0, 2 * half - 1)
    fits = is_symbol(highest) and found.itemsize == 8  # being an int64
    if not (holds(lowest >= low) and (fits or holds(highest <= high))):
        raise ValueError(
            f"{name}: dtype {found} holds {low} to {high}, "
            f"but values from {lowest} to {highest} can be drawn"
        )
    return found


def _item_dtype(name: str, dtype: Any, n: int) -> str:
    try:
        return as_integer_dtype(name, dtype, 0, n - 1).name
    except ValueError as error:
        raise ValueError(f"{error} with n = {n}") from None


def _is_real(dtype: DType) -> bool:
    return Element.find(dtype) is not None and dtype.kind != "c"


def _check_width(name: str, what: str, items: int) -> None:
    if not holds(as_count(name, what, items) <= MAX_ITEMS):
        raise ValueError(f"{name}: {what} is {items}, but must be at most {MAX_ITEMS:,}")


def _masks(name: str, rows: Shape, what: str, items: int, dtype: Any, form: str) -> Drawing:
    _check_width(name, what, items)
    if not _is_real(found := as_dtype(name, dtype)):
        raise TypeError(f"{name}: dtype is {found}, but must be bool or a real number's")
    return Drawing((*rows, items), found.name, form)


def _subsets(name: str, operands: Sequence[Shaped], n: int, dtype: Any) -> Drawing:
    sizes = operands[OWN_OPERANDS]
    if sizes.dtype.kind not in "iu":
        raise TypeError(f"{name}: sizes must be integers, not {sizes.dtype}")
    return _masks(name, sizes.shape, "n", n, dtype, "given")


def _uniform_masks(
    name: str, _: Sequence[Shaped], rows: int, players: int, dtype: Any, paired: None
) -> Drawing:
    return _masks(name, (as_count(name, "rows", rows),), "players", players, dtype, "uniform")


def _shapley_masks(
    name: str, _: Sequence[Shaped], rows: int, players: int, dtype: Any, paired: bool
) -> Drawing:
    if not holds(players >= 2):
        raise ValueError(f"{name}: players is {players}, but must be 2 or more")
    form = "paired" if paired else "shapley"
    return _masks(name, (as_count(name, "rows", rows),), "players", players, dtype, form)


def _permutations(name: str, _: Sequence[Shaped], rows: int, n: int, dtype: Any) -> Drawing:
    shape = as_count(name, "rows", rows), as_count(name, "n", n)
    return Drawing(shape, _item_dtype(name, dtype, n), axis=-1)


def _permuted(name: str, operands: Sequence[Shaped], axis: int) -> Drawing:
    shape = operands[0].shape
    return Drawing(shape, "int64", axis=check_axis(name, axis, len(shape)) - len(shape))


def _sample(name: str, rows: int, n: int, k: int, dtype: Any, replace: bool) -> Drawing:
    shape = as_count(name, "rows", rows), as_count(name, "k", k)
    if not is_symbol(as_count(name, "n", n)) and n > MAX_POPULATION:
        raise ValueError(f"{name}: n is {n}, but must be at most 2**63")
    if not (replace or holds(k <= n)):
        raise ValueError(f"{name}: k is {k}, but must be at most n = {n} without replacement")
    if not holds((k == 0) | (n > 0)):
        raise ValueError(f"{name}: n is 0, so there is nothing to draw k = {k} items from")
    return Drawing(shape, _item_dtype(name, dtype, n))


def _distinct(name: str, _: Sequence[Shaped], rows: int, n: int, k: int, dtype: Any) -> Drawing:
    return _sample(name, rows, n, k, dtype, False)._replace(last=n - 1)


def _repeating(
    name: str, _: Sequence[Shaped], rows: int, n: int, k: int, dtype: Any, is_wide: bool
) -> Drawing:
    return _sample(name, rows, n, k, dtype, True)._replace(form="wide" if is_wide else "narrow")


def _weighted(
    name: str, operands: Sequence[Shaped], rows: int, n: int, k: int, dtype: Any, replace: bool
) -> Drawing:
    how, p = _sample(name, rows, n, k, dtype, replace), operands[OWN_OPERANDS]
    _check_width(name, "with weights, n", n)
    if not _is_real(p.dtype):
        raise TypeError(f"{name}: p must hold real numbers, not {p.dtype}")
    sizes = zip(p.shape[::-1], (n, rows), strict=False)
    if len(p.shape) not in (1, 2) or not all(holds(size == wanted) for size, wanted in sizes):
        raise ValueError(
            f"{name}: p has shape {p.shape}, but must be (n,) = ({n},) or (rows, n) = {rows, n}"
        )
    return how._replace(form="lookups" if replace else "race")


def _reals(name: str, _: Sequence[Shaped], shape: Shape, dtype: Any) -> Drawing:
    found = as_dtype(name, dtype)
    if not _is_real(found) or found.kind in "biu":
        raise TypeError(
            f"{name}: dtype is {found}, but must be float16, bfloat16, float32 or float64"
        )
    return Drawing(shape, found.name, "normal" if name == "normal" else "uniform")


def _integers(name: str, _: Sequence[Shaped], shape: Shape, dtype: DType, is_wide: bool) -> Drawing:
    return Drawing(shape, dtype.name, "wide" if is_wide else "narrow")


SUBSETS = Spelling("subsets", operations.MASKS, _subsets)
UNIFORM_MASKS = Spelling("uniform_masks", operations.MASKS, _uniform_masks)
SHAPLEY_MASKS = Spelling("shapley_masks", operations.MASKS, _shapley_masks)
PERMUTATIONS = Spelling("permutations", operations.ORDERS, _permutations)
ORDERS = Spelling("permuted", operations.ORDERS, _permuted)
SHUFFLE = Spelling("permuted", operations.SHUFFLE, _permuted)
DISTINCT = Spelling("sample", operations.DISTINCT, _distinct)
REPEATING = Spelling("sample", operations.FILL, _repeating)
WEIGHTED = Spelling("sample", operations.WEIGHTED, _weighted)
RANDOM, NORMAL = (Spelling(name, operations.FILL, _reals) for name in ("random", "normal"))
INTEGERS = Spelling("integers", operations.FILL, _integers)
