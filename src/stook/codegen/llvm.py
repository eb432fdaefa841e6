"""IR to LLVM IR.

A kernel becomes `i64 kernel(ptr buffers, ptr words, i64 group)`, which returns 1 if it failed.
`buffers` holds the addresses of the call's arrays, and `words` is its step's `Step.words`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from stook.codegen import llvm_isa as isa
from stook.codegen.llvm_text import Module, Register, literal, suffix, type_name
from stook.ir import BOOL, I32, I64, POINTER, Function, Instruction, Target, Type

# The instruction for signed, unsigned and floating-point operands.
_BINARY = {
    "add": ("add", "add", "fadd"),
    "sub": ("sub", "sub", "fsub"),
    "mul": ("mul", "mul", "fmul"),
    "div": ("sdiv", "udiv", "fdiv"),
    "rem": ("srem", "urem", "frem"),
    "and": ("and", "and", None),
    "or": ("or", "or", None),
    "xor": ("xor", "xor", None),
    "shl": ("shl", "shl", None),
    "shr": ("ashr", "lshr", None),
    "lt": ("icmp slt", "icmp ult", "fcmp olt"),
    "le": ("icmp sle", "icmp ule", "fcmp ole"),
    "eq": ("icmp eq", "icmp eq", "fcmp oeq"),
    "ne": ("icmp ne", "icmp ne", "fcmp une"),
}
_INTRINSICS = {
    "multiply_add": "fmuladd",
    "sqrt": "sqrt",
    "fence": "arithmetic.fence",
    "power": "pow",
    "byteswap": "bswap",
    "popcount": "ctpop",
}
_ODDS = {None: "", True: ", !prof !1", False: ", !prof !2"}
_UNALIGNED = literal(I32, [1])


def print_llvm(functions: Sequence[Function], target: Target) -> str:
    module = Module(target)
    definitions = [_Printer(module).function(function) for function in functions]
    width = 8 * target.vector_bytes
    return "\n".join(
        [
            f'target triple = "{target.triple}"',
            *module.globals.values(),
            *definitions,
            # "no-builtins" keeps our copy loops from turning into calls to memcpy.
            f'attributes #0 = {{ nounwind "no-builtins" "prefer-vector-width"="{width}" '
            f'"min-legal-vector-width"="{width}" }}',
            "!0 = !{i32 1}",
            '!1 = !{!"branch_weights", i32 2000, i32 1}',
            '!2 = !{!"branch_weights", i32 1, i32 2000}\n',
        ]
    )


class _Printer:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.registers: dict[int, Register] = {}
        self.loop_exits: list[str] = []
        self.streams = False

    def function(self, function: Function) -> str:
        module = self.module
        module.entry, module.lines = [], []
        if function.returns is None:
            head = f"i64 @{function.name}(ptr %buffers, ptr %words, i64 %group)"
            self._unpack_parameters(function)
            self.block(function.body)
            module.do("br label %exit")
            for label, status in (("exit", 0), ("fail", 1)):
                module.label(label)
                if self.streams:
                    isa.finish_streams(module)
                module.do(f"ret i64 {status}")
        else:
            self.registers = {p.id: Register(p.type, f"%p{p.id}") for p in function.parameters}
            parameters = ", ".join(map(str, self.registers.values()))
            head = f"{type_name(function.returns)} @{function.name}({parameters})"
            self.block(function.body)
            module.do("unreachable")
        return "\n".join([f"\ndefine {head} #0 {{", *module.entry, *module.lines, "}\n"])

    def _unpack_parameters(self, function: Function) -> None:
        def read(type: Type, array: str, index: object) -> Register:
            address = self.module.compute(POINTER, f"getelementptr i64, ptr {array}, i64 {index}")
            return self.module.compute(type, f"load {type_name(type)}, {address}")

        position = 0
        for parameter in function.parameters:
            value = read(I64, "%words", position)
            if parameter.type.kind == "pointer":
                position += 1
                base, offset = read(POINTER, "%buffers", value.name), read(I64, "%words", position)
                value = self.module.compute(POINTER, f"getelementptr i8, {base}, {offset}")
            self.registers[parameter.id] = value
            position += 1

    def block(self, instructions: list[Instruction]) -> None:
        for instruction in instructions:
            args = [self.registers[arg.id] for arg in instruction.args]
            if instruction.result is None:
                self._statement(instruction, args)
            else:
                result = instruction.result
                self.registers[result.id] = self._expression(instruction, result.type, args)

    def _expression(self, instruction: Instruction, type: Type, args: list[Register]) -> Register:
        module, detail = self.module, instruction.detail
        pattern: tuple[Any, ...] = (instruction.op, *args)
        match pattern:
            case op, a, b if op in _BINARY:
                name = _BINARY[op][{"int": 0, "float": 2}.get(a.type.kind, 1)]
                return module.compute(type, f"{name} {a}, {b.name}")
            case ("constant",):
                return literal(type, detail)
            case ("variable",):
                slot = module.fresh("%variable")
                module.entry.append(f"  {slot} = alloca {type_name(type)}")
                return Register(POINTER, slot)
            case (("read" | "load"), address):
                return module.compute(type, f"load {type_name(type)}, {address}, align 1")
            case "load", address, mask:
                name, zero = f"llvm.masked.load.{suffix(type)}.p0", literal(type, [0] * type.lanes)
                return module.call(name, type, address, _UNALIGNED, mask, zero)
            case "offset", address, offset:
                return module.compute(type, f"getelementptr i8, {address}, {offset}")
            case "select", condition, a, b:
                return module.compute(type, f"select {condition}, {a}, {b}")
            case "convert", value:
                return self._convert(value, type)
            case "bitcast", value:
                return module.cast("bitcast", value, type)
            case op, *_ if op in _INTRINSICS:
                return module.call(f"llvm.{_INTRINSICS[op]}.{suffix(type)}", type, *args)
            case "multiply_pairs", total, a, b:
                return isa.multiply_pairs(module, total, a, b)
            case "deposit", *_:
                return module.call("llvm.x86.bmi.pdep.64", type, *args)
            case "splat", value:
                return module.shuffle(module.pack(type, [value]), [0] * type.lanes)
            case "pack", *_:
                return module.pack(type, args)
            case "shuffle", value, *other:
                return module.shuffle(value, detail, *other)
            case "permute", table, order:
                return isa.permute(module, table, order)
            case "compress", value, mask:
                return isa.compress(module, value, mask)
            case "count", mask:
                return module.call("llvm.ctpop.i64", I64, isa.mask_bits(module, mask))
            case ("group",):
                return Register(I64, "%group")
            case ("item",):
                return literal(I64, [0])
            case ("local",):
                return Register(POINTER, module.stack(detail))
            case "call", *_:
                symbol, returns = detail
                if symbol is None:
                    return module.call_address(args[0].name, returns, *args[1:])
                return module.call(symbol, returns, *args)
            case ("symbol",):
                module.globals[detail] = f"@{detail} = external global i8"
                return Register(type, f"@{detail}")
            case "atomic", address, value:
                return module.compute(I64, f"atomicrmw {detail} {address}, {value} seq_cst")
            case "atomic_load", address:
                return module.compute(I64, f"load atomic i64, {address} seq_cst, align 8")
            case ("float_mode",):
                return isa.float_mode(module)
        raise NotImplementedError(f"no LLVM form for {instruction.op}")

    def _statement(self, instruction: Instruction, args: list[Register]) -> None:
        module = self.module
        pattern: tuple[Any, ...] = (instruction.op, *args)
        match pattern:
            case (("write" | "store"), address, value):
                module.do(f"store {value}, {address}, align 1")
            case "store", address, value, mask:
                name = f"llvm.masked.store.{suffix(value.type)}.p0"
                module.call(name, None, value, address, _UNALIGNED, mask)
            case "stream", address, value:
                self.streams = True
                module.do(f"store {value}, {address}, align {value.type.bytes}, !nontemporal !0")
            case "copy", *_:
                module.call("llvm.memcpy.p0.p0.i64", None, *args, literal(BOOL, [0]))
            case "prefetch", address:
                read, keep, data = (literal(I32, [flag]) for flag in (0, 3, 1))
                module.call("llvm.prefetch.p0", None, address, read, keep, data)
            case "if", condition:
                labels = [module.fresh(stem) for stem in ("then", "else", "join")]
                odds = _ODDS[instruction.detail]
                module.do(f"br {condition}, label %{labels[0]}, label %{labels[1]}{odds}")
                for label, block in zip(labels[:2], instruction.blocks, strict=True):
                    module.label(label)
                    self.block(block)
                    module.do(f"br label %{labels[2]}")
                module.label(labels[2])
            case ("loop",):
                head = module.fresh("loop")
                self.loop_exits.append(module.fresh("done"))
                module.do(f"br label %{head}")
                module.label(head)
                self.block(instruction.blocks[0])
                module.do(f"br label %{head}")
                module.label(self.loop_exits.pop())
            case ("break",):
                self._leave(f"br label %{self.loop_exits[-1]}")
            case "fail", *_:
                self._leave("br label %fail")
            case "return", value:
                self._leave(f"ret {value}")
            case ("barrier",):
                pass  # a group has one work-item
            case ("pause",):
                isa.pause(module)
            case "set_float_mode", mode:
                isa.set_float_mode(module, mode)
            case _:
                raise NotImplementedError(f"no LLVM form for {instruction.op}")

    def _leave(self, terminator: str) -> None:
        self.module.do(terminator)
        self.module.label(self.module.fresh("unreached"))

    def _convert(self, value: Register, type: Type) -> Register:
        source = value.type
        if POINTER in (source, type):
            op = "ptrtoint" if source == POINTER else "inttoptr"
        elif source.kind == "float" and type.kind == "float":
            op = "fpext" if type.bits > source.bits else "fptrunc"
        elif source.kind == "float":
            op = "fptosi" if type.kind == "int" else "fptoui"
        elif type.kind == "float":
            op = "sitofp" if source.kind == "int" else "uitofp"
        elif type.bits < source.bits:
            op = "trunc"
        else:
            op = "sext" if source.kind == "int" else "zext"
        return self.module.cast(op, value, type)
