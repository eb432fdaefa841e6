"""IR to C for GPUs. Values are scalars: work-items take the place of vector lanes.

A kernel takes `failed`, which it sets on failure, and then its parameters in order: an int64 for
each size, and a pointer and an int64 byte offset for each buffer.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from stook.ir import POINTER, Function, Instruction, Target, Type, Value


class Dialect(NamedTuple):
    """All that differs between the GPU flavours of C."""

    target: Target
    preamble: str
    kernel: str
    global_space: str
    local_space: str
    group: str
    item: str
    barrier: str
    bitcast: str  # with {type} and {value}


OPENCL = Dialect(
    target=Target("opencl", vector_bytes=0),
    preamble="#pragma OPENCL FP_CONTRACT OFF",
    kernel="__kernel void",
    global_space="__global",
    local_space="__local",
    group="get_group_id(0)",
    item="get_local_id(0)",
    barrier="barrier(CLK_LOCAL_MEM_FENCE)",
    bitcast="as_{type}({value})",
)

_WRAPPING = {"add": "+", "sub": "-", "mul": "*", "shl": "<<"}
_PLAIN = {"div": "/", "rem": "%", "and": "&", "or": "|", "xor": "^", "shr": ">>"}
_COMPARING = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_OPERATORS = _WRAPPING | _PLAIN | _COMPARING
_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long"}


def print_c(function: Function, dialect: Dialect) -> str:
    return _Printer(dialect).kernel(function)


def _type_name(type: Type) -> str:
    if type.lanes > 1 or (type.kind, type.bits) == ("float", 16):
        raise NotImplementedError(f"no C form for {type}")
    if type.kind == "bool":
        return "bool"
    if type.kind == "float":
        return "float" if type.bits == 32 else "double"
    return ("u" if type.kind == "uint" else "") + _INTEGERS[type.bits]


def _literal(type: Type, value: float) -> str:
    if type.kind != "float":
        return f"{int(value) % (1 << type.bits)}UL"
    if math.isfinite(value):
        return float(value).hex() + ("f" if type.bits == 32 else "")
    return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"


class _Printer:
    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        self.spaces: dict[int, str] = {}  # the address space of each pointer
        self.locals: list[str] = []  # must stand at the kernel's outermost scope

    def kernel(self, function: Function) -> str:
        space = self.dialect.global_space
        parameters, prologue = [f"{space} int *failed"], []
        for parameter in function.parameters:
            name = f"v{parameter.id}"
            if parameter.type == POINTER:
                self.spaces[parameter.id] = space
                parameters += [f"{space} char *{name}", f"long {name}_offset"]
                prologue.append(f"{name} += {name}_offset;")
            else:
                parameters.append(f"{_type_name(parameter.type)} {name}")
        body = self.block(function.body)
        head = f"{self.dialect.kernel} {function.name}({', '.join(parameters)}) {{"
        lines = [self.dialect.preamble, head, *_indent(self.locals + prologue + body), "}\n"]
        return "\n".join(lines)

    def block(self, instructions: list[Instruction]) -> list[str]:
        lines = []
        for instruction in instructions:
            result = instruction.result
            if result is None:
                lines += self._statement(instruction)
            elif instruction.op == "variable":
                lines.append(f"{_type_name(result.type)} v{result.id};")
            elif result.type == POINTER:
                address = self._address(instruction, result)
                lines.append(f"{self.spaces[result.id]} char *v{result.id} = {address};")
            else:
                name = _type_name(result.type)
                expression = self._expression(instruction, result.type)
                lines.append(f"const {name} v{result.id} = ({name})({expression});")
        return lines

    def _address(self, instruction: Instruction, result: Value) -> str:
        match instruction.op, *instruction.args:
            case ("local",):
                space = self.spaces[result.id] = self.dialect.local_space
                self.locals.append(f"{space} long local{result.id}[{-(-instruction.detail // 8)}];")
                return f"({space} char *)local{result.id}"
            case "offset", Value() as base, Value() as offset:
                self.spaces[result.id] = self.spaces[base.id]
                return f"v{base.id} + v{offset.id}"
        raise NotImplementedError(f"no C form for {instruction.op} of pointers")

    def _memory(self, address: Value, type: Type) -> str:
        return f"*({self.spaces[address.id]} {_type_name(type)} *)v{address.id}"

    def _expression(self, instruction: Instruction, type: Type) -> str:
        match instruction.op, *(f"v{arg.id}" for arg in instruction.args):
            case op, a, b if op in _WRAPPING and type.kind != "float":
                unsigned = "ulong" if type.bits == 64 else "uint"  # signed overflow is undefined
                return f"({unsigned}){a} {_WRAPPING[op]} ({unsigned}){b}"
            case op, a, b if op in _OPERATORS:
                return f"{a} {_OPERATORS[op]} {b}"
            case ("constant",):
                return _literal(type, instruction.detail[0])
            case (("read" | "convert"), value):
                return value
            case "bitcast", value:
                return self.dialect.bitcast.format(type=_type_name(type), value=value)
            case "select", condition, a, b:
                return f"{condition} ? {a} : {b}"
            case "multiply_add", a, b, c:
                return f"fma({a}, {b}, {c})"
            case "load", _:
                return self._memory(instruction.args[0], type)
            case ("group",):
                return self.dialect.group
            case ("item",):
                return self.dialect.item
        raise NotImplementedError(f"no C form for {instruction.op}")

    def _statement(self, instruction: Instruction) -> list[str]:
        blocks = [_indent(self.block(block)) for block in instruction.blocks]
        match instruction.op, *(f"v{arg.id}" for arg in instruction.args):
            case "write", variable, value:
                return [f"{variable} = {value};"]
            case "store", _, value:
                return [f"{self._memory(instruction.args[0], instruction.args[1].type)} = {value};"]
            case "if", condition:
                otherwise = ["} else {", *blocks[1]] if blocks[1] else []
                return [f"if ({condition}) {{", *blocks[0], *otherwise, "}"]
            case ("loop",):
                return ["for (;;) {", *blocks[0], "}"]
            case ("break",):
                return ["break;"]
            case ("fail",):
                return ["*failed = 1;", "return;"]
            case ("barrier",):
                return [f"{self.dialect.barrier};"]
        raise NotImplementedError(f"no C form for {instruction.op}")


def _indent(lines: list[str]) -> list[str]:
    return [f"  {line}" for line in lines]
