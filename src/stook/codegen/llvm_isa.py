"""The operations whose best form differs between instruction sets.

LLVM's own fallback for compress is a branch for each lane. Where no instruction does the job we
permute by a table, and the last resort has no branches either.
"""

from __future__ import annotations

from stook.codegen.llvm_text import Module, Register, literal, suffix, type_name
from stook.ir import I32, I64, POINTER, U8, U32, Type


def mask_bits(module: Module, mask: Register) -> Register:
    """Lane i as bit i of an int64."""
    bits = module.cast("bitcast", mask, Type("uint", mask.type.lanes))
    return module.cast("zext", bits, I64)


def compress(module: Module, value: Register, mask: Register) -> Register:
    type, isa = value.type, module.target.isa
    if type.bits >= 32 and isa == "avx512" and type.bytes in (16, 32, 64):
        return module.call(
            f"llvm.x86.avx512.mask.compress.{suffix(type)}", type, value, value, mask
        )
    if type.bits >= 32 and isa == "avx2" and type.bytes == 32:
        order = module.cast("zext", _compress_order(module, mask, 8), U32.vector(8))
        words = module.cast("bitcast", value, order.type)
        return module.cast("bitcast", permute(module, words, order), type)
    if type.bits >= 16 and isa == "neon" and type.bytes == 16:
        order = _compress_order(module, mask, 16)
        table = module.cast("bitcast", value, order.type)
        picked = module.call("llvm.aarch64.neon.tbl1.v16i8", order.type, table, order)
        return module.cast("bitcast", picked, type)
    slots = module.stack(type.bytes)
    module.do(f"store {value}, ptr {slots}")
    kept, element = literal(I64, [0]), type_name(type.scalar)
    for lane in range(type.lanes):
        slot = module.compute(POINTER, f"getelementptr {element}, ptr {slots}, {kept}")
        module.do(f"store {module.shuffle(value, [lane])}, {slot}")
        step = module.cast("zext", module.shuffle(mask, [lane]), I64)
        kept = module.compute(I64, f"add {kept}, {step.name}")
    return module.compute(type, f"load {type_name(type)}, ptr {slots}")


def _compress_order(module: Module, mask: Register, units: int) -> Register:
    """Look up which of a register's `units` parts hold the kept lanes."""
    lanes = mask.type.lanes
    name, share = f"compress.{lanes}.{units}", units // lanes
    if name not in module.globals:
        table = b"".join(
            bytes(unit for unit in range(units) if bits >> (unit // share) & 1).ljust(units, b"\0")
            for bits in range(1 << lanes)
        )
        text = "".join(f"\\{byte:02x}" for byte in table)
        module.globals[name] = f'@{name} = private constant [{len(table)} x i8] c"{text}", align 16'
    row = U8.vector(units)
    bits = mask_bits(module, mask)
    address = module.compute(POINTER, f"getelementptr {type_name(row)}, ptr @{name}, {bits}")
    return module.compute(row, f"load {type_name(row)}, {address}, align 1")


def permute(module: Module, table: Register, order: Register) -> Register:
    type, isa = table.type.vector(order.type.lanes), module.target.isa
    if type.kind != "float" and type.bits == order.type.bits >= 32:
        if isa == "avx512" and type.bytes == 64 and table.type.bytes == 128:
            low = module.shuffle(table, range(type.lanes))
            high = module.shuffle(table, range(type.lanes, 2 * type.lanes))
            name = f"llvm.x86.avx512.vpermi2var.{'d' if type.bits == 32 else 'q'}.512"
            return module.call(name, type, low, order, high)
        if isa == "avx2" and type.bits == 32 and type.bytes == table.type.bytes == 32:
            return module.call("llvm.x86.avx2.permd", type, table, order)
    last = literal(order.type, [table.type.lanes - 1] * type.lanes)
    order = module.compute(order.type, f"and {order}, {last.name}")
    picks = [
        module.compute(type.scalar, f"extractelement {table}, {module.shuffle(order, [lane])}")
        for lane in range(type.lanes)
    ]
    return module.pack(type, picks)


def multiply_pairs(module: Module, total: Register, a: Register, b: Register) -> Register:
    """The kernel language has no bfloat16, so this call's types are spelt out."""
    sums, halves = type_name(total.type), f"<{2 * total.type.lanes} x bfloat>"
    name = f"@llvm.x86.avx512bf16.dpbf16ps.{8 * total.type.bytes}"
    module.globals[name] = f"declare {sums} {name}({sums}, {halves}, {halves})"
    left, right = (module.compute(a.type, f"bitcast {each} to {halves}").name for each in (a, b))
    return module.compute(
        total.type, f"call {sums} {name}({total}, {halves} {left}, {halves} {right})"
    )


def finish_streams(module: Module) -> None:
    """x86 orders streaming stores with nothing but this; a release fence emits no code."""
    if module.target.is_x86:
        module.call("llvm.x86.sse.sfence", None)


def pause(module: Module) -> None:
    if module.target.is_x86:
        module.call("llvm.x86.sse2.pause", None)
    elif module.target.isa == "neon":
        module.call("llvm.aarch64.isb", None, literal(I32, [15]))  # `yield` takes no time


def float_mode(module: Module) -> Register:
    if module.target.is_x86:
        slot = Register(POINTER, module.stack(4))
        module.call("llvm.x86.sse.stmxcsr", None, slot)
        return module.cast("zext", module.compute(U32, f"load i32, {slot}"), I64)
    if module.target.isa == "neon":
        return module.call("llvm.aarch64.get.fpcr", I64)
    return literal(I64, [0])


def set_float_mode(module: Module, mode: Register) -> None:
    if module.target.is_x86:
        slot = Register(POINTER, module.stack(4))
        module.do(f"store {module.cast('trunc', mode, U32)}, {slot}")
        module.call("llvm.x86.sse.ldmxcsr", None, slot)
    elif module.target.isa == "neon":
        module.call("llvm.aarch64.set.fpcr", None, mode)
