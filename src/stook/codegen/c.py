"""IR to C for GPUs. Work-items take the place of lanes, so a vector is just several scalars.

A kernel takes one record of int64 words: a `Header`, then its parameters in order. A size is one
word, an immediate is its bytes, and a buffer is its address. Where the dialect has no addresses,
that word is an offset, and the status and the buffers come first, as arguments of their own.
Unlike on the CPU, memory must be aligned to the type that is read or written.

A kernel with barriers never returns early, which PoCL miscompiles. So it runs even after an
earlier launch has failed, and goes on after its own `fail_if`.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from enum import IntEnum

from stook.codegen.c_dialects import Dialect
from stook.ir import F64, IMMEDIATE, POINTER, Function, Instruction, Type, Value


class Header(IntEnum):
    STATUS = 0
    NUMBER = 1  # launches are numbered
    GUARDED_FROM = 2  # do nothing if a launch from this one on has failed
    SIZE = 3


class Status(IntEnum):
    """Where kernels leave word of failures."""

    LATEST = 0  # the number of the last launch that failed
    CLAIMED = 1  # by the first work-item that failed, which fills in the rest
    ALARM = 2  # where a dialect has addresses: that of a word on the host, which is also set
    FIRST = 3
    EVIDENCE = 4
    SIZE = 8


_WRAPPING = {"add": "+", "sub": "-", "mul": "*", "shl": "<<"}
_PLAIN = {"div": "/", "rem": "%", "and": "&", "or": "|", "xor": "^", "shr": ">>"}
_COMPARING = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_OPERATORS = _WRAPPING | _PLAIN | _COMPARING
_FUNCTIONS = {"multiply_add": "fma", "sqrt": "sqrt", "power": "pow", "rem": "fmod"}
_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long"}


def print_c(function: Function, dialect: Dialect) -> str:
    return _Printer(dialect).kernel(function)


def kernel_name(function: Function) -> str:
    """With a prefix, since both dialects have hundreds of built-in names."""
    return f"stook_{function.name}"


def parameter_words(parameter: Value) -> int:
    return parameter.type.bytes // 8


def uses_float64(function: Function) -> bool:
    return any(
        i.result is not None and i.result.type.scalar == F64 for i in function.instructions()
    )


def _type_name(type: Type) -> str:
    if type.kind == "bool":
        return "bool"
    if type.kind == "float":
        return {32: "float", 64: "double"}[type.bits]
    name = _INTEGERS[type.bits]
    return f"u{name}" if type.kind == "uint" else "signed char" if name == "char" else name


def _literal(type: Type, value: float) -> str:
    if type.kind != "float":
        return f"{int(value) % (1 << type.bits)}UL"
    packed = struct.pack("<f" if type.bits == 32 else "<d", value)
    if not math.isfinite(value):
        return f"as_{_type_name(type)}(0x{packed[::-1].hex()}U{'L' * (type.bits == 64)})"
    return repr(float(value)) if type.bits == 64 else f"{struct.unpack('<f', packed)[0]!r}f"


def _lanes(value: Value) -> list[str]:
    if value.type.lanes == 1:
        return [f"v{value.id}"]
    return [f"v{value.id}_{lane}" for lane in range(value.type.lanes)]


class _Printer:
    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        self.spaces: dict[int, str] = {}  # the address space of each pointer
        self.immediates: dict[int, int] = {}  # pointers that are offsets from a word of the record
        self.leave: list[str] = []
        self.locals: list[str] = []  # must stand at the kernel's outermost scope

    def kernel(self, function: Function) -> str:
        dialect, space = self.dialect, self.dialect.global_space
        buffers: list[str] = []

        def address(position: int) -> str:
            if dialect.has_addresses:
                return f"(char *)a.words[{position}]"
            buffers.append(f"{space}char *buffer{len(buffers)}")
            return f"buffer{len(buffers) - 1} + a.words[{position}]"

        position = int(Header.SIZE)
        prologue = [f"{space}long *status = ({space}long *)({address(Header.STATUS)});"]
        if {"barrier", "has_failed"}.isdisjoint(each.op for each in function.instructions()):
            self.leave = ["return;"]
            prologue.append(f"if ({_has_failed()}) return;")
        for parameter in function.parameters:
            name = f"v{parameter.id}"
            if parameter.type == POINTER:
                self.spaces[parameter.id] = space
                prologue.append(f"{space}char *{name} = {address(position)};")
            elif parameter.type == IMMEDIATE:
                self.immediates[parameter.id] = position
                prologue.append(f"const long {name} = 0;")
            else:
                prologue.append(f"const long {name} = a.words[{position}];")
            position += parameter_words(parameter)
        body = self.block(function.body)
        signature = ", ".join([*buffers, "const Arguments a"])
        return "\n".join(
            [
                dialect.preamble,
                *[dialect.doubles] * uses_float64(function),
                f"typedef struct {{ long words[{position}]; }} Arguments;\n",
                dialect.kernel.format(group_size=function.group_size),
                f"{kernel_name(function)}({signature}) {{",
                *_indent(self.locals + prologue + body),
                "}\n",
            ]
        )

    def block(self, instructions: list[Instruction]) -> list[str]:
        lines = []
        for instruction in instructions:
            result = instruction.result
            if result is None:
                lines += self._statement(instruction)
            elif instruction.op == "offset" and instruction.args[0].id in self.immediates:
                base, offset = instruction.args
                self.immediates[result.id] = self.immediates[base.id]
                lines.append(f"const long v{result.id} = v{base.id} + v{offset.id};")
            elif result.type == POINTER:
                address = self._address(instruction, result)
                lines.append(f"{self.spaces[result.id]}char *v{result.id} = {address};")
            elif instruction.op == "variable":
                lines.append(f"{_type_name(result.type)} {', '.join(_lanes(result))};")
            elif instruction.op == "load" and (
                whole := self._whole(result.type, *instruction.args)
            ):
                name, type = f"v{result.id}", _type_name(result.type)
                lines.append(f"const {whole} {name} = {whole}::load(v{instruction.args[0].id});")
                lines += [
                    f"const {type} {v} = {name}.at[{i}];" for i, v in enumerate(_lanes(result))
                ]
            else:
                type = _type_name(result.type)
                for lane, name in enumerate(_lanes(result)):
                    expression = self._expression(instruction, result.type, lane)
                    lines.append(f"const {type} {name} = ({type})({expression});")
        return lines

    def _address(self, instruction: Instruction, result: Value) -> str:
        match instruction.op, *instruction.args:
            case ("local",):
                space = self.spaces[result.id] = self.dialect.local_space
                words = -(-instruction.detail // 8)
                self.locals.append(f"{self.dialect.local_array} long local{result.id}[{words}];")
                return f"({space}char *)local{result.id}"
            case "offset", Value() as base, Value() as offset:
                self.spaces[result.id] = self.spaces[base.id]
                return f"v{base.id} + v{offset.id}"
        raise NotImplementedError(f"no C form for {instruction.op} of pointers")

    def _memory(self, address: Value, type: Type, lane: int) -> str:
        space = self.spaces[address.id]
        return f"(({space}{_type_name(type)} *)v{address.id})[{lane}]"

    def _whole(self, type: Type, address: Value, *mask: Value) -> str | None:
        """The type that moves a vector in one access, if there is one."""
        access = self.dialect.target.access_bytes
        if mask or address.id in self.immediates:
            return None
        if type.lanes == 1 or not access or access % type.bytes:
            return None
        return f"Lanes<{_type_name(type)}, {type.lanes}>"

    def _immediate(self, address: Value, type: Type, lane: int) -> str:
        """By shifts, because a pointer into the record would copy it out of its registers."""
        word, offset = self.immediates[address.id], f"(v{address.id} + {lane * type.scalar.bytes})"
        both = f"(ulong)({offset} < 8 ? a.words[{word}] : a.words[{word + 1}])"
        bits = type.as_kind("uint")
        return _bitcast(f"({_type_name(bits)})({both} >> 8 * ({offset} & 7))", bits, type)

    def _expression(self, instruction: Instruction, type: Type, lane: int) -> str:
        op, args = instruction.op, instruction.args
        if op in ("shuffle", "pack"):
            sources = [name for arg in args for name in _lanes(arg)]
            return sources[instruction.detail[lane] if op == "shuffle" else lane]
        if op == "count":
            return " + ".join(_lanes(args[0]))
        if op == "load":
            read = self._immediate if args[0].id in self.immediates else self._memory
            element = read(args[0], type, lane)
            return f"{_lanes(args[1])[lane]} ? {element} : 0" if args[1:] else element
        match op, *(_lanes(arg)[min(lane, arg.type.lanes - 1)] for arg in args):
            case op, *operands if op in _FUNCTIONS and type.kind == "float":
                return f"{_FUNCTIONS[op]}({', '.join(operands)})"
            case op, a, b if op in _WRAPPING and type.kind != "float":
                unsigned = "ulong" if type.bits == 64 else "uint"  # signed overflow is undefined
                return f"({unsigned}){a} {_WRAPPING[op]} ({unsigned}){b}"
            case op, a, b if op in _OPERATORS:
                return f"{a} {_OPERATORS[op]} {b}"
            case ("constant",):
                return _literal(type, instruction.detail[lane])
            case (("read" | "convert" | "splat"), value):
                return value
            case "bitcast", value if type.lanes == args[0].type.lanes:
                return _bitcast(value, args[0].type, type)
            case "byteswap", value:
                places = range(0, type.bits, 8)
                return " | ".join(
                    f"((ulong){value} >> {low} & 255) << {type.bits - 8 - low}" for low in places
                )
            case "popcount", value:
                return f"popcount((ulong){value})"
            case "select", condition, a, b:
                return f"{condition} ? {a} : {b}"
            case (("group" | "item"),):
                return op.upper()
            case ("has_failed",):
                return _has_failed()
        raise NotImplementedError(f"no C form for {op}")

    def _store(self, address: Value, value: Value, *mask: Value) -> list[str]:
        names = _lanes(value)
        if whole := self._whole(value.type, address, *mask):
            return [f"{whole}{{{', '.join(names)}}}.store(v{address.id});"]
        lines = [f"{self._memory(address, value.type, i)} = {v};" for i, v in enumerate(names)]
        return list(map("if ({}) {}".format, _lanes(*mask), lines)) if mask else lines

    def _statement(self, instruction: Instruction) -> list[str]:
        blocks = [_indent(self.block(block)) for block in instruction.blocks]
        match instruction.op, *instruction.args:
            case "write", Value() as variable, Value() as value:
                return [f"{a} = {b};" for a, b in zip(_lanes(variable), _lanes(value), strict=True)]
            case "store", *_:
                return self._store(*instruction.args)
            case "if", Value() as condition:
                otherwise = ["} else {", *blocks[1]] if blocks[1] else []
                return [f"if (v{condition.id}) {{", *blocks[0], *otherwise, "}"]
            case ("loop",):
                return ["for (;;) {", *blocks[0], "}"]
            case ("break",):
                return ["break;"]
            case "fail", *_:
                return _failure(instruction.args, self.dialect) + self.leave
            case ("barrier",):
                return [self.dialect.global_barrier if instruction.detail else "BARRIER;"]
            case "combine", Value() as address, Value() as value:
                word = self._memory(address, value.type, 0)
                return [f"{self.dialect.atomics[instruction.detail]}(&{word}, v{value.id});"]
        raise NotImplementedError(f"no C form for {instruction.op}")


def _bitcast(value: str, source: Type, target: Type) -> str:
    if target.kind == "float":
        return f"as_{_type_name(target)}({value})"
    return f"as_{_type_name(source.as_kind('uint'))}({value})" if source.kind == "float" else value


def _has_failed() -> str:
    number, guarded = (f"a.words[{word}]" for word in (Header.NUMBER, Header.GUARDED_FROM))
    latest = f"status[{Status.LATEST}]"
    return f"{guarded} < {number} && {guarded} <= {latest} && {latest} < {number}"


def _failure(evidence: Sequence[Value], dialect: Dialect) -> list[str]:
    number = f"a.words[{Header.NUMBER}]"
    report = [f"status[{Status.EVIDENCE + i}] = v{word.id};" for i, word in enumerate(evidence)]
    report += [f"*(long *)status[{Status.ALARM}] = 1;"] * dialect.has_addresses
    return [
        f"status[{Status.LATEST}] = {number};",
        f"if (CLAIM(status + {Status.CLAIMED})) {{",
        *_indent([f"status[{Status.FIRST}] = {number};", *report]),
        "}",
    ]


def _indent(lines: list[str]) -> list[str]:
    return [f"  {line}" for line in lines]
