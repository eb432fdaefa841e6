"""One call for each kernel and each of its forms, as `draw(generator, rows, first_row)`."""

import numpy as np


def table(rows, first_row, n, dtype):
    """Numbers from 0 to 10 that depend on the unsharded row."""
    return ((np.arange(first_row, first_row + rows)[:, None] * 7 + np.arange(n) * 5) % 11).astype(
        dtype
    )


def plain(method, *arguments, **options):
    return lambda g, rows, first: getattr(g, method)(rows, *arguments, **options, first_row=first)


def flat(method, *arguments, **options):
    return lambda g, rows, first: getattr(g, method)(
        *arguments, (rows, 3), **options, first_row=first
    )


def weighted(n, k, dtype, **options):
    def draw(g, rows, first):
        return g.sample(rows, n, k, p=table(rows, first, n, dtype), first_row=first, **options)

    return draw


DRAWS = {
    "shapley, 16 bits": plain("shapley_masks", 12),
    "paired, wide": plain("shapley_masks", 196, paired=True, dtype=bool),
    "uniform, 32 bits": plain("uniform_masks", 21, "f2"),
    "subsets, 64 bits": lambda g, rows, first: g.subsets(
        table(rows, first, 1, "i4")[:, 0] * 6, 64, "i8", first_row=first
    ),
    "permutations": plain("permutations", 37),
    "permuted": lambda g, rows, first: (
        g.permuted(table(rows, first, 9, "f4").T, 0, first_row=first).T
    ),
    "listed sample": plain("sample", 5000, 170, dtype="i2"),
    "hashed sample": plain("sample", 10**12, 10),
    "race": weighted(150, 60, "f4"),
    "lookups": weighted(19, 7, "f8", replace=True),
    "random": flat("random"),
    "normal": flat("normal"),
    "normal, float64": flat("normal", dtype="f8"),
    "narrow integers": flat("integers", -5, 2**24 - 65285, dtype="i4"),
    "wide integers": flat("integers", -(2**62), 2**63),
}
