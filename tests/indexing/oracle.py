"""Scatter, as NumPy's `ufunc.at` sees it."""

import numpy as np

UFUNCS = {"sum": np.add, "mean": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}


def reduce_at(x, key, updates, reduce, include_self=True):
    places = np.arange(x.size).reshape(x.shape)[key]
    updates, places = np.broadcast_to(updates, np.shape(places)).ravel(), np.ravel(places)
    wide = x.dtype.newbyteorder("=")
    if x.dtype.name in ("float16", "bfloat16"):
        wide = np.float32
    elif reduce == "mean" and x.dtype.kind in "biu":
        wide = np.int64
    result, updates = x.astype(wide).ravel(), updates.astype(wide)
    counts = np.bincount(places, minlength=x.size) + include_self
    if reduce == "set":
        for place, update in zip(places, updates, strict=True):
            result[place] = update
    else:
        if not include_self:
            touched, first = np.unique(places, return_index=True)
            result[touched] = updates[first]
            places, updates = np.delete(places, first), np.delete(updates, first)
        with np.errstate(invalid="ignore"):
            UFUNCS[reduce].at(result, places, updates)
    if reduce == "mean":
        counts = np.maximum(counts, 1).astype(result.real.dtype)
        result = result // counts if wide == np.int64 else result / counts
    return result.reshape(x.shape).astype(x.dtype)
