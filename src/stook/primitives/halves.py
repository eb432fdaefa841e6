"""float16 and bfloat16, held as uint16, to and from float32. Rounding is to nearest, ties to even.

LLVM would call helpers that the process lacks, so where there is no instruction we use integers.
"""

from __future__ import annotations

from stook.ir import F16, F32, U16, U32, Builder, Value

_SIGN, _INFINITY = 0x8000_0000, 0x7F80_0000
_REBIAS = (127 - 15) << 23  # between the exponent fields of float32 and float16
_SMALLEST_NORMAL = 2.0**-14  # of float16


def widen_bfloat16(k: Builder, bits: Value) -> Value:
    return (bits.to(U32) << 16).view(F32)


def narrow_bfloat16(k: Builder, value: Value) -> Value:
    bits = value.view(U32)
    return k.select(value != value, (bits >> 16) | 0x40, _shift_rounding(bits, 16)).to(U16)


def widen_float16(k: Builder, bits: Value) -> Value:
    if _has_instruction(k):
        return bits.view(F16).to(F32)
    wide = bits.to(U32)
    magnitude = wide & 0x7FFF
    subnormal = (magnitude.to(F32) * (_SMALLEST_NORMAL / 1024)).view(U32)
    normal = k.select(
        magnitude >= 0x7C00, (magnitude << 13) | _INFINITY, (magnitude << 13) + _REBIAS
    )
    return (k.select(magnitude < 0x400, subnormal, normal) | ((wide << 16) & _SIGN)).view(F32)


def narrow_float16(k: Builder, value: Value) -> Value:
    if _has_instruction(k):
        return value.to(F16).view(U16)
    bits = value.view(U32)
    magnitude = bits & (_SIGN - 1)
    normal = k.min(_shift_rounding(magnitude - _REBIAS, 13), 0x7C00)
    # Beside 0.5, float32's last bit is worth float16's smallest step, so the addition rounds.
    subnormal = (magnitude.view(F32) + 0.5).view(U32) & 0xFFFF
    finite = k.select(magnitude.view(F32) < _SMALLEST_NORMAL, subnormal, normal)
    return (k.select(magnitude > _INFINITY, 0x7E00, finite) | ((bits & _SIGN) >> 16)).to(U16)


def _shift_rounding(bits: Value, places: int) -> Value:
    is_odd = (bits >> places) & 1
    return (bits + ((1 << (places - 1)) - 1) + is_odd) >> places


def _has_instruction(k: Builder) -> bool:
    return k.target.isa in ("avx512", "avx2", "neon")
