"""Gathers, masks and scatters."""

from __future__ import annotations

import numpy as np

import stook
from stook.check.case import LARGE, Inputs, Mismatch, Pairs, case

UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}


@case(("float32", 1), ("float32", 7), ("float32", 64), ("float32", 1100), ("uint8", 3))
def take_rows(on: Inputs, dtype: str, width: int) -> Pairs:
    x, ids = on.whole(90, width, dtype=dtype), on.ids(180, 200) - 90
    yield stook.take(on(x), on(ids), axis=0), x[ids]
    yield stook.take(on(x), stook.Segments(on(ids % 90), 90), axis=0), x[ids]


@case("clip", "wrap", "fill")
def take_columns(on: Inputs, mode: str) -> Pairs:
    x, ids = on.whole(40, 70, dtype="int16"), on.ids(90, 50)
    inside = {"clip": ids.clip(0, 69), "wrap": ids % 70, "fill": ids.clip(0, 70)}[mode]
    yield stook.take(on(x), on(ids), axis=1, mode=mode), np.pad(x, ((0, 0), (0, 1)))[:, inside]


@case()
def take_along_axis(on: Inputs) -> Pairs:
    x, ids = on.whole(30, 50), on.ids(50, 30, 21).astype(np.int32)
    yield stook.take_along_axis(on(x), on(ids), axis=1), np.take_along_axis(x, ids, 1)


@case()
def keys(on: Inputs) -> Pairs:
    x, rows, columns = on.whole(9, 8, 7), on.ids(9, 5, 1), on.ids(7, 4)
    yield stook.at(on(x))[on(rows), ::-2, on(columns)].get(), x[rows, ::-2, columns]
    yield on(x).T.copy("C"), x.T


@case()
def roll(on: Inputs) -> Pairs:
    x, shifts = on.whole(6, 100), on.ids(300, 6) - 150
    yield stook.roll(on(x), on(shifts)), list(map(np.roll, x, shifts))


@case()
def windows(on: Inputs) -> Pairs:
    x, starts, updates = on.whole(9, 9), on.ids(7, 20, 2), on.whole(20, 3, 3)
    dims, sums = stook.IndexDims((1, 2), (), (0, 1)), x.copy()
    for (i, j), update in zip(starts, updates, strict=True):
        sums[i : i + 3, j : j + 3] += update
    patches = [x[i : i + 3, j : j + 3] for i, j in starts]
    yield stook.gather(on(x), on(starts), dims, slice_sizes=(3, 3)), patches
    yield stook.scatter(on(x), on(starts), on(updates), dims, reduce="sum"), sums


@case()
def masks(on: Inputs) -> Pairs:
    x, mask = on.whole(70, 130), on.whole(70, 130, dtype="bool")
    yield on(x)[on(mask)], x[mask]
    yield stook.at(on(x[:3]))[on(mask[:3])].set(9), np.where(mask[:3], np.float32(9), x[:3])


@case(LARGE)
def long_mask(on: Inputs, _: str) -> Pairs:
    x, mask = on.whole(3_000_000), on.rng.random(3_000_000) < 0.01
    yield on(x)[on(mask)], x[mask]


@case()
def unpad_and_pad(on: Inputs) -> Pairs:
    x, mask = on.whole(7, 40, 5), on.whole(7, 40, dtype="bool")
    values, indices, offsets, _ = stook.unpad(on(x), on(mask))
    yield values, x[mask]
    yield offsets, [0, *mask.sum(1).cumsum()]
    yield stook.pad(values, indices, (7, 40)), x * mask[..., None]


@case()
def concatenate(on: Inputs) -> Pairs:
    parts = [on.whole(rows, 6) for rows in (3, 0, 50)]
    yield stook.concatenate(list(map(on, parts))), np.concatenate(parts)


@case()
def bad_index(on: Inputs) -> Pairs:
    """It is reported, and `out` is left as it was."""
    x, ids = on.whole(9, 4), np.array([1, 2, 9, 3])
    out = on(x)
    try:
        stook.at(out)[on(ids)].add(on(x[:4]), out=out)
        stook.synchronize(on.device)
    except IndexError as error:
        yield "index 9 is out of range" in str(error), True
    else:
        raise Mismatch("an index out of range went unnoticed")
    yield out, x
    yield stook.take(on(x), on(ids[:2]), axis=0, out=out[:2]), x[ids[:2]]


@case(200, 4500)
def assign(on: Inputs, count: int) -> Pairs:
    x, ids, updates = on.whole(200, 3), on.ids(200, count), on.normal(count, 3)
    wanted = x.copy()
    for place, update in zip(ids, updates, strict=True):
        wanted[place] = update
    yield stook.at(on(x))[on(ids)].set(on(updates)), wanted


@case(
    ("sum", "float32"), ("sum", "float16"), ("max", "float32"), ("min", "int32"), ("prod", "int64")
)
def scatter_along_axis(on: Inputs, reduce: str, dtype: str) -> Pairs:
    x, ids = on.whole(12, 30, dtype=dtype), on.ids(30, 12, 45)
    updates, wanted = on.whole(12, 45, dtype=dtype), x.copy()
    UFUNCS[reduce].at(wanted, (np.arange(12)[:, None], ids), updates)
    yield stook.scatter_along_axis(on(x), on(ids), on(updates), axis=1, reduce=reduce), wanted
