"""PyTorch's element-wise calls, as stook's expressions with the same values and gradients."""

from __future__ import annotations

import functools
import itertools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node, map_arg

from stook.core.operation import Declined
from stook.formula.functions import FUNCTIONS
from stook.formula.graph import Formula, Symbol, TypedGraph
from stook.fusion.trace import rivalled
from stook.torch.compiler.nodes import example, is_plain, name_of, named_arguments

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# Not narrower integers, which PyTorch and NumPy combine with a number in different ways.
DTYPES = (*FLOATS, torch.bool, torch.int32, torch.int64)
_SOFTPLUS_THRESHOLD = 20  # from here on, PyTorch's switch to x itself is lost in rounding


class Expression(NamedTuple):
    text: str  # with {0}, {1}, ... for its operands
    operands: Sequence[Any]


def _scaled(sign: str) -> Callable[..., str]:
    def spell(input: str, other: str, *, alpha: Any = 1) -> str:
        return f"{input} {sign} {other}" if alpha == 1 else f"{input} {sign} {alpha} * {other}"

    return spell


def _binary(pattern: str) -> Callable[..., str]:
    return lambda input, other: pattern.format(input, other)


def _unary(pattern: str) -> Callable[..., str]:
    return lambda input: pattern.format(input)


def _power(input: str, exponent: Any) -> str | None:
    """A general power is a call to the maths library for each element, and slower than theirs."""
    patterns = {2: "{0} * {0}", 3: "{0} * {0} * {0}", 0.5: "stook.sqrt({0})", -1: "1 / {0}"}
    pattern = (patterns | {-0.5: "stook.rsqrt({0})"}).get(exponent)
    return pattern and pattern.format(input)


def _hardtanh(input: str, min_val: Any = -1.0, max_val: Any = 1.0) -> str:
    """Unlike `clamp`, it has no gradient on a bound."""
    above = f"stook.where({input} >= {max_val}, {max_val}, {input})"
    return f"stook.where({input} <= {min_val}, {min_val}, {above})"


def _hardsigmoid(input: str) -> str:
    return f"{_hardtanh(input, -3.0, 3.0)} * {1 / 6} + 0.5"


def _softplus(input: str, beta: Any = 1.0, threshold: Any = _SOFTPLUS_THRESHOLD) -> str | None:
    is_smooth = isinstance(threshold, int | float) and threshold >= _SOFTPLUS_THRESHOLD
    return f"stook.softplus({input}, {beta})" if is_smooth else None


_SAME_NAME = "abs cos erf exp expm1 log log1p relu rsqrt sigmoid silu sin sqrt tanh"
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_ARITHMETIC: dict[str, Callable[..., str | None]] = {
    **{name: _unary(f"stook.{name}({{}})") for name in _SAME_NAME.split()},
    **dict.fromkeys(("clone", "float", "double", "half", "bfloat16"), _unary("{}")),
    **dict.fromkeys(("mul", "multiply"), _binary("{} * {}")),
    **dict.fromkeys(("div", "truediv", "divide", "true_divide"), _binary("{} / {}")),
    **dict.fromkeys(("max", "maximum"), _binary("stook.maximum({}, {})")),
    **dict.fromkeys(("min", "minimum"), _binary("stook.minimum({}, {})")),
    **dict.fromkeys(
        ("clamp", "clip"), lambda input, min=None, max=None: f"stook.clip({input}, {min}, {max})"
    ),
    "clamp_min": lambda input, min: f"stook.clip({input}, {min}, None)",
    "clamp_max": lambda input, max: f"stook.clip({input}, None, {max})",
    "to": lambda input, dtype: input,
    "add": _scaled("+"),
    "sub": _scaled("-"),
    "neg": _unary("-{}"),
    "reciprocal": _unary("1 / {}"),
    "square": _unary("{0} * {0}"),
    "pow": _power,
    "leaky_relu": lambda input, negative_slope=0.01: f"stook.leaky_relu({input}, {negative_slope})",
    "elu": lambda input, alpha=1.0: f"stook.elu({input}, {alpha})",
    "gelu": lambda input, approximate="none": (
        f"stook.gelu({input}, 'tanh')" if approximate == "tanh" else f"stook.gelu({input})"
    ),
    "softplus": _softplus,
    "hardtanh": _hardtanh,
    "relu6": lambda input: _hardtanh(input, 0.0, 6.0),
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda input: f"{input} * ({_hardsigmoid(input)})",
    "where": lambda condition, input, other: f"stook.where({condition}, {input}, {other})",
    "masked_fill": lambda input, mask, value: f"stook.where({mask}, {value}, {input})",
}
_TESTS = {name: _binary(f"{{}} {sign} {{}}") for name, sign in _COMPARISONS.items()}


def expression_of(node: Node) -> Expression:
    """Raises `Declined` unless the node is element-wise, and stook has its function."""
    name, value, operands = name_of(node), example(node), node.all_input_nodes
    spell = (_TESTS if name in _TESTS else _ARITHMETIC).get(name)
    if spell is None or not is_plain(node) or (value.dtype not in FLOATS and name not in _TESTS):
        raise Declined
    tensors = [example(each) for each in operands if is_plain(each)]
    numbers = [
        each for each in operands if isinstance(example(each), torch.SymFloat | torch.SymInt)
    ]
    if len(tensors) + len(numbers) < len(operands) or not tensors:
        raise Declined
    if any(each.device != value.device or each.dtype not in DTYPES for each in tensors):
        raise Declined
    if name == "pow" and tensors[0].dtype not in FLOATS:  # its products would overflow
        raise Declined
    if name in ("clamp", "clip") and any(each.requires_grad for each in tensors[1:]):
        raise Declined  # PyTorch gives no gradient to bounds that meet
    given: Any = node.args, node.kwargs
    if (named := named_arguments(node)) is not None:
        given = (), {name: each for name, each in named.items() if name != "inplace"}
    args, kwargs = map_arg(given, lambda each: f"{{{operands.index(each)}}}")
    if name == "where" and node.op == "call_method":
        args = (*args[1:2], args[0], *args[2:])
    if name == "to" and operands[1:]:
        raise Declined
    try:
        text = spell(*args, **kwargs)
    except TypeError:  # arguments that its signature lacks, such as `rounding_mode`
        raise Declined from None
    if text is None:
        raise Declined
    if name not in _TESTS and {each.dtype for each in tensors} - {torch.bool} != {value.dtype}:
        text = f"({text}).astype('{str(value.dtype).removeprefix('torch.')}')"
    return Expression(text, operands)


def is_elementwise(node: Node) -> bool:
    try:
        expression_of(node)
    except Declined:
        return False
    return True


class Function:
    """The source of a function, written line by line. Equal regions get equal text."""

    def __init__(self) -> None:
        self.parameters: dict[Any, str] = {}  # by whatever will give their values
        self._lines: list[str] = []
        self._values: dict[Any, str] = {}

    def name_of(self, operand: Any, prefix: str = "x") -> str:
        """An earlier line's value, or else a parameter."""
        if operand in self._values:
            return self._values[operand]
        return self.parameters.setdefault(operand, f"{prefix}{len(self.parameters)}")

    def assign(self, node: Node, text: str, names: Sequence[str]) -> None:
        name = self._values[node] = f"v{len(self._lines)}"
        self._lines.append(f"    {name} = {text.format(*names)}\n")

    @property
    def source(self) -> str:
        header = f"def region({', '.join(self.parameters.values())}):\n"
        return f"{header}{''.join(self._lines)}    return v{len(self._lines) - 1}"


@functools.lru_cache(1024)
def defined(source: str) -> Callable[..., Any]:
    """The source holds only this file's own patterns, numbers, and names that `Function` made."""
    names: dict[str, Any] = {"stook": sys.modules["stook"], "inf": math.inf, "nan": math.nan}
    names["rivalled"] = rivalled
    exec(source, names)
    function: Callable[..., Any] = names["region"]
    return function


class _Expanding(TypedGraph):
    """A function that is defined by others becomes those, since only they have code."""

    def call(self, op: str, *operands: Any) -> Symbol:
        definition = FUNCTIONS[op].definition
        return definition(*operands) if definition else super().call(op, *operands)


@functools.lru_cache(1024)
def typed(source: str, *dtypes: str) -> Formula:
    """The function as an epilogue, whose arguments have these dtypes."""
    graph = _Expanding()
    result = defined(source)(*itertools.starmap(graph.input, enumerate(dtypes)))
    return graph.formula([result.number])
