"""What tracing and lowering must agree on: the shapes of arguments, and what a reshape gives."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from stook.core.operation import Shape
from stook.indexing.ids import Segments


def shape_of(argument: Any) -> Shape:
    if isinstance(argument, int | float):
        return ()
    if type(argument) is Segments:
        return (argument._count,)
    shape = getattr(argument, "shape", None)
    return tuple(np.shape(argument) if shape is None else shape)


def sizes_of(argument: Any) -> tuple[int | None, int | None]:
    """An array's rows or an integer's value, and the number of segments."""
    if type(argument) is Segments:
        return argument._count, argument._segments
    if isinstance(argument, int):
        return argument, None
    return (*shape_of(argument), None)[0], None


def new_tail(op: str, options: Any, shape: Shape) -> Shape:
    """The axes after the first, of a "reshape" to (rows, tail) or of "new_axes" by a key."""
    if op == "reshape":
        tail, size = list(options[1]), operator.index(math.prod(shape[1:]))
        if tail.count(-1) == 1 and options[0] is not None and (rest := -math.prod(tail)) > 0:
            tail[tail.index(-1)] = size // rest
        if shape and math.prod(tail) == size and min(tail, default=0) >= 0:
            return tuple(tail)
        raise TypeError(
            f"fuse: a reshape from {shape} to rows of {options[1]} cannot be fused; it may only "
            "regroup the axes after the first"
        )
    key, spare = list(options), len(shape) - options.count(":")
    place = key.index("...") if "..." in key else len(key)
    key[place : place + 1] = [":"] * spare
    if spare < 0 or "..." in key or key[:1] != [":"]:
        raise TypeError(
            f"fuse: x[{', '.join(options)}] cannot be fused for x of {shape}; "
            "a new axis must come after the first"
        )
    return tuple(
        1 if part == "None" else operator.index(shape[key[:place].count(":")])
        for place, part in enumerate(key)
        if place
    )
