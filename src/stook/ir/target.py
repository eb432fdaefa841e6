"""What a kernel may know about the processor that it is traced for."""

from __future__ import annotations

from dataclasses import dataclass

from stook.ir.types import Type


@dataclass(frozen=True, slots=True)
class Target:
    isa: str  # "avx512", "avx2", "neon", "baseline", or a C dialect
    vector_bytes: int  # 0 where work-items take the place of lanes
    triple: str = ""
    cpu: str = ""
    features: str = ""
    group_size: int = 1  # the work-items that a planner may put in a group: a power of two
    has_float64: bool = True
    access_bytes: int = 0  # what a work-item moves at once from an aligned address, if known
    vector_registers: int = 16
    # One core's second cache, and the shared last one. They are typical sizes and never detected,
    # because planners choose the order of a sum by them.
    l2_bytes: int = 1 << 20
    l3_bytes: int = 32 << 20

    @property
    def is_gpu(self) -> bool:
        return self.vector_bytes == 0

    def lanes(self, type: Type) -> int:
        """How many scalars of `type` fill one vector register."""
        return max(1, self.vector_bytes * 8 // type.bits)

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def multiplies_pairs(self) -> bool:
        """Whether one instruction sums the products of two pairs of bfloat16 into a float32."""
        return "+avx512bf16" in self.features
