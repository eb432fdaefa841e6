"""Classes of sizes, so that one plan or one block of memory serves all that are near each other."""

from __future__ import annotations

_KEPT_BITS = 4


def rounded_up(size: int, least_step: int = 1) -> int:
    """To its leading bits, which adds an eighth at most."""
    step = max(1 << max(size.bit_length() - _KEPT_BITS, 0), least_step)
    return -(-size // step) * step
