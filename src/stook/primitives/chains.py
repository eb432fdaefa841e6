"""Long float sums as short chains of additions, joined by compensated (Kahan) summation."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from stook.ir import Builder, Operand, Value, Variable
from stook.primitives.reductions import finite_or_zero

# Each float32 addition may lose 2**-24 of the sum, so this many, and half as many again, lose
# under 1e-4 of it.
CHAIN = 1024


def settle(k: Builder, settled: Variable, total: Variable) -> None:
    """Moves `total` into `settled`, and leaves in it what that addition rounded off."""
    both = settled + total
    total.set(finite_or_zero(k, total - (both - settled)))
    settled.set(both)


def chained(
    k: Builder,
    totals: Sequence[Variable],
    start: Operand,
    stop: Operand,
    step: int = 1,
    turns: int = CHAIN,
) -> Iterator[Value]:
    """`k.range` for a body that adds to `totals`, which are settled after so many `turns`."""
    if totals[0].type.kind != "float":
        yield from k.range(start, stop, step)
        return
    pairs = [(k.var(k.constant(-0.0, total.type)), total) for total in totals]
    for first in k.range(start, stop, turns * step):
        yield from k.range(first, k.min(first + turns * step, stop), step)
        with k.when(first + turns * step < stop, likely=False):
            for pair in pairs:
                settle(k, *pair)
    for settled, total in pairs:
        total.set(settled + total)
