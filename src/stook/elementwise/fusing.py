"""`fuse`: a Python function of elements, traced once and run as one kernel."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np

from stook.core.dispatch import invoke
from stook.core.operation import Spelling
from stook.core.public import public
from stook.elementwise.formulas import Graph, Symbol
from stook.elementwise.mapping import MAX_OPERANDS, as_operands, spelling_for
from stook.elementwise.promotion import UnfitError

MAX_RESULTS = 15  # with the operands and scratch, what one native call takes
MAX_NODES = 2048  # compile time grows faster than the formula


class _Trace(NamedTuple):
    spelling: Spelling
    results: int  # if the function returns a tuple, its length; else 0
    numbers: tuple[Any, ...]  # those in the function's body, which follow its arguments
    hints: tuple[Any, ...]  # those numbers as `as_operands` gives them
    operands: tuple[Any, ...]


class _Recording(Graph):
    def __init__(self, arguments: int) -> None:
        super().__init__()
        self.numbers: dict[tuple[type, str], Any] = {}
        self.arguments = [self._input(slot) for slot in range(arguments)]

    def _input(self, slot: int) -> Symbol:
        if slot >= MAX_OPERANDS:
            raise ValueError(
                f"fuse: a function may have {MAX_OPERANDS} arguments and numbers in all"
            )
        return Symbol(self, self.add("input", detail=str(slot)))

    def number_of(self, value: Any) -> int:
        if isinstance(value, Symbol) and value.graph is self:
            return value.number
        if type(value) is np.ndarray and value.ndim == 0:  # such as stook.sqrt(2)
            value = value.item()
        if not isinstance(value, int | float | complex | np.generic):
            raise TypeError(
                f"fuse: a fused function met a {type(value).__name__}; it may use only its "
                "arguments and numbers, so pass arrays as arguments"
            )
        key = (type(value), repr(value))
        self.numbers.setdefault(key, value)
        return self._input(len(self.arguments) + list(self.numbers).index(key)).number

    def call(self, op: str, *operands: Any) -> Symbol:
        if len(self.nodes) >= MAX_NODES:
            raise ValueError(f"fuse: a function may have {MAX_NODES} operations; split it")
        return Symbol(self, self.add(op, *map(self.number_of, operands)))


class Fused:
    """What `fuse` returns."""

    _all: ClassVar[weakref.WeakValueDictionary[str, Fused]] = weakref.WeakValueDictionary()
    _tokens = itertools.count()

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._traces = function, dict[tuple[int, str], _Trace]()
        self._token = str(next(self._tokens))  # which torch.compile can pass on, unlike `self`
        self._all[self._token] = self

    def __call__(self, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        values = (*args, *kwargs.values())
        if Symbol in map(type, values):
            return self._function(*args, **kwargs)
        return _run(*values, token=self._token, keywords=" ".join(kwargs), out=out)

    def __reduce__(self) -> tuple[Any, ...]:
        return fuse, (self._function,)

    def trace(self, arguments: int, keywords: str) -> _Trace:
        """The last of the arguments have the names in `keywords`."""
        if (arguments, keywords) not in self._traces:
            graph, names = _Recording(arguments), keywords.split()
            args, named = graph.arguments[: arguments - len(names)], graph.arguments[::-1]
            returned = self._function(*args, **dict(zip(names[::-1], named, strict=False)))
            is_tuple = isinstance(returned, tuple | list)
            results = [graph.number_of(value) for value in (returned if is_tuple else [returned])]
            if not 0 < len(results) <= MAX_RESULTS or not arguments:
                raise ValueError(
                    f"fuse: a function needs an argument, and 1 to {MAX_RESULTS} results"
                )
            spelling = spelling_for("fuse", graph.formula(results))
            numbers = tuple(graph.numbers.values())
            (_, _, *hints), operands = as_operands("fuse", numbers)
            self._traces[arguments, keywords] = _Trace(
                spelling, len(results) * is_tuple, numbers, tuple(hints), operands
            )
        return self._traces[arguments, keywords]


@public
def _run(*args: Any, token: str, keywords: str, out: Any) -> Any:
    spelling, results, numbers, hints, constants = Fused._all[token].trace(len(args), keywords)
    if results and out is not None:
        if not (isinstance(out, tuple | list) and len(out) == results):
            raise TypeError(f"fuse: out must be a tuple of {results} arrays, one for each result")
        out = tuple(out)
    options, operands = as_operands("fuse", args)
    try:
        result = invoke(spelling, options + hints, operands + constants, out)
    except UnfitError as error:
        raise error.naming("fuse", (*args, *numbers)) from None
    return (result,) if results == 1 and out is None else result


def fuse(function: Callable[..., Any]) -> Callable[..., Any]:
    """Turn a function of elements into one kernel, which makes no temporary arrays.

    >>> step = stook.fuse(lambda w, g, rate: w - rate * g)
    >>> w = np.array([1.0, 2.0])
    >>> step(w, np.array([10.0, 10.0]), 0.25, out=w).tolist()
    [-1.5, -0.5]

    The function may use operators, `astype` and stook's element-wise functions, and may return a
    tuple, for which `out` is a tuple too. It runs once, on symbols, so pass whatever changes as
    an argument. Numbers are read at run time, and a new value compiles nothing.
    """
    if not callable(function):
        raise TypeError(f"fuse: function must be callable, not {function!r}")
    return Fused(function)
