"""An element-wise computation as a list of nodes, and the symbols that record one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Protocol, Self, TypeVar

from stook.core.arguments import as_dtype
from stook.core.public import Symbolic
from stook.runtime import locks

COMPARISONS = ("less", "less_equal", "equal", "not_equal")
_Own = TypeVar("_Own")


class Node(NamedTuple):
    """Besides the rows of `FUNCTIONS` there are these.

    "input" is the operand `detail`, and "constant" the number `detail`. "position" counts along a
    result with one axis. "astype" rounds to its dtype, where "convert" keeps half precision in
    float32, and "view" keeps the bits.
    The dtypes "float" and "complex" are scalars: 64 bits on any device that has them.
    """

    op: str
    args: tuple[int, ...] = ()  # earlier nodes
    dtype: str = ""  # before promotion, only "astype" has one
    detail: str = ""


@dataclass(frozen=True)
class Formula:
    """Not a tuple, so that neither a plan nor a kernel takes its numbers for sizes."""

    nodes: tuple[Node, ...]
    results: tuple[int, ...]

    def __hash__(self) -> int:
        return self._hash

    @locks.cached_property
    def _hash(self) -> int:
        return hash((self.nodes, self.results))

    @staticmethod
    def of(op: str, arity: int) -> Formula:
        inputs = [Node("input", detail=str(slot)) for slot in range(arity)]
        return Formula((*inputs, Node(op, tuple(range(arity)))), (arity,))

    @property
    def inputs(self) -> list[int]:
        """The input nodes, in the order of `slots`."""
        return [number for number, node in enumerate(self.nodes) if node.op == "input"]

    @property
    def slots(self) -> list[int]:
        return [int(node.detail) for node in self.nodes if node.op == "input"]


class UnfusedError(TypeError, AttributeError):
    """What a fused function cannot hold. To `hasattr` it is a missing attribute."""

    def __str__(self) -> str:
        return f"fuse: {self.args[0]} cannot be fused; do that before or after the fused function"


class Graph:
    """Collects nodes, each once."""

    def __init__(self, nodes: Sequence[Node] = ()) -> None:
        self.nodes = list(nodes)
        self._numbers = {node: number for number, node in enumerate(nodes)}

    def add(self, op: str, *args: int, dtype: str = "", detail: str = "") -> int:
        node = Node(op, args, dtype, detail)
        if node not in self._numbers:
            self._numbers[node] = len(self.nodes)
            self.nodes.append(node)
        return self._numbers[node]

    def formula(self, results: Sequence[int]) -> Formula:
        """With only the nodes that `results` need."""
        needed = set(results)
        for number in reversed(range(len(self.nodes))):
            needed.update(self.nodes[number].args if number in needed else ())
        kept = {old: new for new, old in enumerate(sorted(needed))}
        nodes = [
            self.nodes[n]._replace(args=tuple(kept[a] for a in self.nodes[n].args)) for n in kept
        ]
        return Formula(tuple(nodes), tuple(kept[result] for result in results))

    def call(self, op: str, *operands: Any) -> Symbol:
        """`op` of symbols and numbers."""
        raise NotImplementedError

    def apply(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Whatever is asked of a symbol that is not element-wise."""
        raise UnfusedError(name)


class TypedGraph(Graph):
    """Symbols that meet have one dtype already, and numbers take it."""

    def call(self, op: str, *operands: Any) -> Symbol:
        values = operands[op == "where" :]
        dtype = next(value.typed_as for value in values if isinstance(value, Symbol))
        args = [
            operand.number
            if isinstance(operand, Symbol)
            else self.add("constant", dtype=dtype, detail=str(operand))
            for operand in operands
        ]
        return Symbol(self, self.add(op, *args, dtype="bool" if op in COMPARISONS else dtype))

    def input(self, slot: int, dtype: str) -> Symbol:
        return Symbol(self, self.add("input", dtype=dtype, detail=str(slot)))


class Operator(Protocol):
    """For type checkers: a method whose result is of its own class."""

    def __get__(self, instance: _Own, owner: Any = None, /) -> Callable[..., _Own]: ...


def _operator(op: str, *, swap: bool = False) -> Operator:
    if swap:
        return lambda self, other: self._compute(op, other, self)
    return lambda self, other: self._compute(op, self, other)


def _unary(op: str) -> Operator:
    return lambda self: self._compute(op, self)


def _both_ways(op: str) -> tuple[Operator, Operator]:
    return _operator(op), _operator(op, swap=True)


class Operators:
    """Python's operators, for symbols and for arrays."""

    __slots__ = ()
    __array_priority__ = 100  # NumPy's arrays and scalars then leave their operators to us

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("subtract")
    __mul__, __rmul__ = _both_ways("multiply")
    __truediv__, __rtruediv__ = _both_ways("divide")
    __floordiv__, __rfloordiv__ = _both_ways("floor_divide")
    __mod__, __rmod__ = _both_ways("remainder")
    __pow__, __rpow__ = _both_ways("power")
    __and__, __rand__ = _both_ways("bitwise_and")
    __or__, __ror__ = _both_ways("bitwise_or")
    __xor__, __rxor__ = _both_ways("bitwise_xor")
    __lshift__, __rlshift__ = _both_ways("left_shift")
    __rshift__, __rrshift__ = _both_ways("right_shift")
    __lt__, __gt__ = _both_ways("less")
    __le__, __ge__ = _both_ways("less_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __neg__, __pos__, __abs__, __invert__ = map(_unary, ("negative", "positive", "abs", "invert"))
    __hash__ = None  # type: ignore[assignment]

    def _compute(self, op: str, *operands: Any) -> Self:
        raise NotImplementedError


def _name_of(dtype: Any) -> str:
    return as_dtype("astype", dtype).name


_name_of._dynamo_marked_constant = True  # type: ignore[attr-defined]


class Symbol(Operators, Symbolic):
    """Stands for every element of an array at once."""

    __slots__ = ("graph", "number")

    def __init__(self, graph: Graph, number: int) -> None:
        self.graph, self.number = graph, number

    def _compute(self, op: str, *operands: Any) -> Symbol:
        return self.graph.call(op, *operands)

    def astype(self, dtype: Any) -> Symbol:
        return Symbol(self.graph, self.graph.add("astype", self.number, dtype=_name_of(dtype)))

    @property
    def typed_as(self) -> str:
        """In a `TypedGraph`."""
        return self.graph.nodes[self.number].dtype

    def converted(self, dtype: str) -> Symbol:
        return Symbol(self.graph, self.graph.add("convert", self.number, dtype=dtype))

    def stand_in(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return self.graph.apply(name, *args, **kwargs)

    @property
    def shape(self) -> Any:
        return self.graph.apply("shape", self)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def reshape(self, *shape: Any) -> Any:
        return self.graph.apply("reshape", self, *shape)

    def detach(self) -> Any:
        return self.graph.apply("detach", self)

    def __getitem__(self, key: Any) -> Any:
        return self.graph.apply("indexing", self, key)

    def __matmul__(self, other: Any) -> Any:
        return self.graph.apply("matmul", self, other)

    def __getattr__(self, name: str) -> Any:
        raise UnfusedError(f"an array's .{name}")

    def __bool__(self) -> NoReturn:
        raise TypeError("fuse: a fused function cannot branch on its arguments; use stook.where")

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "fuse: a fused function may use only operators, astype, and stook's own functions"
        )

    __float__ = __index__ = __array__
    __rmatmul__ = __matmul__
