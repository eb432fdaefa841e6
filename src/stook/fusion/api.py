"""`fuse`: a Python function of arrays, traced on symbols and run without its temporaries."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from sys import modules
from typing import Any, NamedTuple, ParamSpec, Protocol, TypeVar, overload

import numpy as np

from stook.core import intake
from stook.core.dispatch import invoke, kept_operands
from stook.core.operation import Spelling
from stook.core.public import is_being_read, outside_graph, public
from stook.elementwise.operation import MAX_OPERANDS, as_operands, spelling_for
from stook.formula.graph import Graph, Symbol
from stook.formula.promotion import UnfitError, hint_for
from stook.fusion.lowering import Lowering
from stook.fusion.operation import LOOPS
from stook.fusion.reads import NUMBERS, Read, reads_of
from stook.fusion.shapes import shape_of, sizes_of
from stook.fusion.trace import MAX_NODES, TOO_LONG, Step, Trace
from stook.indexing.ids import Segments
from stook.ir.recorded import Tape, peek, term_of

MAX_RESULTS = 15  # with the operands and scratch, what one native call takes
_INPUT = ("input", "")

P = ParamSpec("P")
R = TypeVar("R", covariant=True)


class FusedFunction(Protocol[P, R]):
    """For type checkers: a fused function has its function's signature, and also takes `out`."""

    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...
    @overload
    def __call__(self, *args: Any, out: Any, **kwargs: Any) -> R: ...


class _Size(NamedTuple):
    """Among a function's numbers: one of `sizes_of` an argument, in whichever call."""

    slot: int
    which: int


class _Traced(NamedTuple):
    spelling: Spelling
    results: int  # if the function returns a tuple, its length; else 0
    numbers: Sequence[Any]  # those in the function's body, which follow its arguments
    constants: tuple[Any, ...] | None  # their hints and operands, unless one is a `_Size`
    counts: Sequence[int | _Size]  # of segments
    reads: Sequence[Read] = ()  # it holds while these do


class Fused:
    """What `fuse` returns. It keeps a trace only until something that the function reads changes.

    From then on, or if `reads_of` cannot tell, it runs the function at every call.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._may_change, self._reads_shapes = function, False, False
        self._traces: dict[tuple[Any, ...], _Traced] = {}

    def __call__(self, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        values = (*args, *kwargs.values())
        if "torch._dynamo" in modules and is_being_read():
            return self._record(args, kwargs, out)
        if Symbol in map(type, values):
            return self._function(*args, **kwargs)
        return _run(self._traced((len(args), *kwargs), values), values, out)

    def _kept(self, *args: Any) -> Sequence[bool]:
        """Which of these tensors and `Segments` the call's backward pass would read."""
        traced = self._traced((len(args),), args)
        return kept_operands(traced.spelling, *_arguments(traced, args))

    def _traced(self, signature: tuple[Any, ...], values: Sequence[Any]) -> _Traced:
        key = _with_shapes(signature, values) if self._reads_shapes else signature
        if traced := self._traces.get(key):
            for get, value in traced.reads:
                if get() is not value:
                    self._traces, self._may_change, traced = {}, True, None
                    break
        return traced or self._trace(signature, values)

    def __reduce__(self) -> tuple[Any, ...] | str:
        """By name, if it has taken its function's place as a decorator does."""
        name = getattr(self, "__qualname__", "")
        is_named = getattr(modules.get(self.__module__), name, None) is self
        return name if is_named else (fuse, (self._function,))

    def _on_symbols(self, trace: Trace, count: int, *keywords: str) -> tuple[Step, ...]:
        """The steps, of which the last lists the results."""
        symbols = [Symbol(trace, slot) for slot in range(len(trace.arguments))]
        returned = self._function(
            *symbols[:count], **dict(zip(keywords, symbols[count:], strict=True))
        )
        if isinstance(returned, (tuple, list)):
            trace.call("tuple", *returned)
        else:
            trace.call("return", returned)
        return tuple(trace.steps)

    def _trace(self, signature: tuple[Any, ...], values: Sequence[Any]) -> _Traced:
        """Sizes are recorded as for a planner. If they are only passed on, others will do too."""
        for slot, value in enumerate(values):
            if value is None or isinstance(value, str):
                raise TypeError(
                    f"fuse: argument {slot} is {value!r}, but must be an array or a number; "
                    "let the function read an option from a closure"
                )
        reads = None if self._may_change else reads_of(self._function)
        is_constant = reads is not None and not any(_holds_numbers(each) for _, each in reads)
        with Tape([]) as tape:

            def sizes(slot: int) -> Any:
                if not tape.inputs:
                    tape.take_inputs([size or 0 for value in values for size in sizes_of(value)])
                rows, segments = tape.inputs[2 * slot : 2 * slot + 2]
                return rows, segments if type(values[slot]) is Segments else None

            def kept(number: Any) -> Any:
                register = term_of(number)[0] if not tape.lines else 0
                return _Size(*divmod(register - 1, 2)) if register else _as_number(peek(number))

            trace = Trace(values, sizes)
            steps = self._on_symbols(trace, *signature)
            numbers, counts = list(map(kept, trace.numbers)), list(map(kept, trace.counts))
            is_general, has_sizes = not (tape.lines or trace.reads_data), bool(tape.inputs)
        traced = _traced(steps, numbers, counts, is_constant and is_general)
        self._may_change = reads is None or not is_general
        self._reads_shapes |= has_sizes or bool(trace.shapes)
        if not self._may_change:
            key = _with_shapes(signature, values) if self._reads_shapes else signature
            self._traces[key] = traced._replace(reads=reads or ())
        return traced

    def _record(self, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> Any:
        """`torch.compile` reads the function itself, and so sees which numbers change."""
        import torch
        from torch.fx.experimental.symbolic_shapes import has_static_value

        from stook.fusion.dynamo import set_graph

        values = [*args, *kwargs.values()]
        if any(isinstance(value, Symbol) for value in values):
            return self._function(*args, **kwargs)
        arrays = [value for value in values if not isinstance(value, (int, float, Segments))]
        has_tensor = bool(arrays) and isinstance(arrays[0], torch.Tensor)
        if not (has_tensor and torch.compiler.is_dynamo_compiling()):
            return outside_graph(self, *args, out=out, **kwargs)
        set_graph(trace := Trace(list(values), lambda slot: sizes_of(values[slot])))
        try:  # nor can the graph break in here: the whole call then runs outside it
            steps, numbers = self._on_symbols(trace, len(args), *kwargs), trace.numbers
        finally:
            set_graph(None)
        grouped = [sizes_of(value) if type(value) is Segments else None for value in values]
        values, floats = [v._packed if type(v) is Segments else v for v in values], []
        for slot, value in enumerate(values + numbers):
            if slot >= len(args) + len(kwargs):
                is_numpy = isinstance(value, np.ndarray) and value.ndim == 0
                values.append(torch.as_tensor(value) if is_numpy else _as_number(value))
            if isinstance(value, float) and not has_static_value(value):
                # Only in arithmetic does a float stay an input, and not compile for each value.
                values[slot] = torch.ones((), dtype=torch.float64, device="cpu") * value
                floats.append(slot)
        sizes: Any = {"count": len(numbers), "counts": trace.counts, "grouped": grouped}
        return _run_in_graph(*values, steps=steps, **sizes, floats=floats, out=out)


def _with_shapes(signature: tuple[Any, ...], values: Sequence[Any]) -> tuple[Any, ...]:
    """All that a general trace may depend on."""
    for value in values:
        if (kind := type(value)) is Segments:
            signature += (kind, value._count == 1, value._segments == 1)
        elif shape := shape_of(value):
            signature += (kind, shape[0] == 1, shape[1:])
        else:
            signature += (kind, isinstance(value, int) and value == 1)
    return signature


def _holds_numbers(value: Any) -> bool:
    return isinstance(value, (*NUMBERS, tuple))


def _as_number(value: Any) -> Any:
    if isinstance(value, (int, float, complex, np.generic)):
        return value
    if type(value) is np.ndarray and value.ndim == 0:  # such as stook.sqrt(2)
        return value.item()
    raise TypeError(
        f"fuse: a fused function met a {type(value).__name__}; it may use only its "
        "arguments and numbers, so pass arrays as arguments"
    )


def _traced(
    steps: tuple[Step, ...], numbers: Sequence[Any], counts: Sequence[Any], is_constant: bool
) -> _Traced:
    """Equal numbers share an operand if they will stay equal, or if there are too many."""
    shared = None
    if is_constant or (len(steps) > MAX_OPERANDS and steps.count(_INPUT) > MAX_OPERANDS):
        keys = [(type(n), repr(n) if isinstance(n, (*NUMBERS, _Size)) else id(n)) for n in numbers]
        distinct = dict(zip(keys, numbers, strict=True))
        slots = {key: slot for slot, key in enumerate(distinct)}
        shared, numbers = tuple(slots[key] for key in keys), list(distinct.values())
    constants = None if _Size in map(type, numbers) else _constants(numbers)
    results = len(steps[-1]) - 2 if steps[-1][0] == "tuple" else 0
    return _Traced(_spelling(steps, shared), results, numbers, constants, counts)


def _constants(numbers: Sequence[Any]) -> tuple[Any, ...]:
    options, operands = as_operands("fuse", numbers)
    return options[2:], operands


@functools.lru_cache(1024)
def _spelling(steps: tuple[Step, ...], shared: tuple[int, ...] | None) -> Spelling:
    """`shared` has each number's place among the distinct ones."""
    graph, nodes, (_, _, *results) = Graph(), list[int](), steps[-1]
    first = steps.count(_INPUT) - len(shared or ())
    slots = [*range(first), *(first + slot for slot in shared or ())]
    if not 0 < len(results) <= MAX_RESULTS:
        raise ValueError(f"fuse: a function needs 1 to {MAX_RESULTS} results")
    if max(slots) >= MAX_OPERANDS:
        raise ValueError(f"fuse: a function may have {MAX_OPERANDS} arguments and numbers in all")
    inputs = map(str, slots)
    for op, options, *args in steps[:-1]:
        dtype, detail = (options, "") if isinstance(options, str) else ("", repr(tuple(options)))
        detail = next(inputs) if op == "input" else detail
        nodes.append(graph.add(op, *(nodes[arg] for arg in args), dtype=dtype, detail=detail))
    if len(graph.nodes) > MAX_NODES + 1:
        raise ValueError(TOO_LONG)
    formula = graph.formula([nodes[result] for result in results])
    if all(isinstance(options, str) for _, options, *_ in steps):  # all are element-wise
        return spelling_for("fuse", formula)
    wide = Spelling("fuse", LOOPS, Lowering(formula, widens=True))
    return Spelling("fuse", LOOPS, Lowering(formula), widens=wide)


def _run(traced: _Traced, args: Sequence[Any], out: Any, floats: Sequence[int] = ()) -> Any:
    """`floats` lists the operands that are Python floats in the guise of tensors."""
    results = traced.results
    if not args:
        raise ValueError("fuse: a function needs an argument")
    if results and out is not None:
        if not (isinstance(out, tuple | list) and len(out) == results):
            raise TypeError(f"fuse: out must be a tuple of {results} arrays, one for each result")
        out = tuple(out)
    try:
        result = invoke(traced.spelling, *_arguments(traced, args, floats), out)
    except UnfitError as error:
        raise error.naming("fuse", (*args, *_present(traced.numbers, args))) from None
    return (result,) if results == 1 and out is None else result


def _arguments(
    traced: _Traced, args: Sequence[Any], floats: Sequence[int] = ()
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The options and operands for `invoke`."""
    spelling, _, numbers, constants, counts, _ = traced
    hints, given = constants or _constants(_present(numbers, args))
    sizes: tuple[Any, ...] = ()
    if spelling.operation is LOOPS:
        grouped, arrays = [None] * len(args), list(args)
        for slot, arg in enumerate(args):
            if type(arg) is Segments:
                grouped[slot], arrays[slot] = (arg._count, arg._segments), arg._packed  # type: ignore[call-overload]
        sizes = _present(counts, args), tuple(grouped)
        args = _with_indices(arrays, spelling.lower.indices)  # type: ignore[attr-defined]
    options, operands = as_operands("fuse", args)
    options += hints
    for slot in floats:
        options = (*options[: 2 + slot], hint_for(0.0), *options[3 + slot :])
    return sizes + options, operands + given


def _with_indices(args: Sequence[Any], slots: frozenset[int]) -> Sequence[Any]:
    """Indices may be an empty list, and never decide that the result is a tensor."""
    is_one_kind = len(set(map(type, args)) - {int, float}) <= 1 and type(args[0]) is not list
    if is_one_kind or all(map(intake.is_tensor, args)):
        return args
    has_tensor = any(intake.is_tensor(arg) for slot, arg in enumerate(args) if slot not in slots)
    args = [intake.as_indices("fuse", a) if slot in slots else a for slot, a in enumerate(args)]
    return [a.numpy() if not has_tensor and intake.is_tensor(a) and a.is_cpu else a for a in args]


def _present(numbers: Sequence[Any], args: Sequence[Any]) -> tuple[Any, ...]:
    """Their values in this call."""
    return tuple([sizes_of(args[n.slot])[n.which] if type(n) is _Size else n for n in numbers])


@public
def _run_in_graph(
    *values: Any, steps: Any, count: int, counts: Any, grouped: Any, floats: Sequence[int], out: Any
) -> Any:
    """The last `count` of the values are the function's own numbers."""
    args = values[: len(values) - count]
    traced = _traced(tuple(map(tuple, steps)), values[len(args) :], counts, is_constant=False)
    marked = {id(values[slot]) for slot in floats}
    slots = [slot for slot, value in enumerate((*args, *traced.numbers)) if id(value) in marked]
    args = tuple(
        Segments._of(a, *sizes) if sizes else a for a, sizes in zip(args, grouped, strict=True)
    )
    return _run(traced, args, out, slots)


def fuse(function: Callable[P, R]) -> FusedFunction[P, R]:
    """Run a function of arrays in as few loops as it allows, without its temporary arrays.

    >>> step = stook.fuse(lambda w, g, rate: w - rate * g)
    >>> w = np.array([1.0, 2.0])
    >>> step(w, np.array([10.0, 10.0]), 0.25, out=w).tolist()
    [-1.5, -0.5]
    >>> @stook.fuse
    ... def weighted_sum(x, w, source, target):
    ...     return stook.segment_reduce(x[source] * w[:, None], target, x.shape[0])
    >>> weighted_sum(np.array([[1.0], [10.0]]), [2.0, 3.0], [0, 1], [1, 1]).tolist()
    [[0.0], [32.0]]

    The fused function also takes `out=`, which is a tuple if the function returns one. It may read
    numbers from anywhere: each call uses their present values, and a new value compiles nothing.
    Passing them as arguments is the fastest.

    Args:
        function: It may use operators, `astype` and stook's element-wise functions. It may also
            gather rows (`take`, `x[indices]`), reduce them (`segment_reduce`, `segment_softmax`),
            reduce and reshape trailing axes, and read `x.shape`. Anything else is a `TypeError`
            that names it.
    """
    if not callable(function):
        raise TypeError(f"fuse: function must be callable, not {function!r}")
    return Fused(function)


fuse.__module__ = "stook"  # which pickles name
