"""Random keys and random XLA dimension numbers."""

from typing import NamedTuple

import numpy as np

import stook
from tests.arrays import pick, random_shape, relaid


def random_key(rng, shape):
    """A valid NumPy key for `shape`."""
    block = random_shape(rng, (0, 3), (1, 2, 3, 9))
    key, axis, has_mask, has_array, has_rest = [], 0, False, False, False
    while axis < len(shape) and rng.random() < 0.9:
        size = shape[axis]
        kind = pick(rng, ["slice", "slice", "int", "array", "array", "mask", "new", "rest"])
        if kind == "slice":
            start, stop = (pick(rng, [None, None, int(rng.integers(-9, 9))]) for _ in range(2))
            key.append(slice(start, stop, pick(rng, [None, None, 2, -1, -3])))
        elif kind == "int":
            key.append(int(rng.integers(-size, size)))
        elif kind == "array" and not has_mask:
            own = [pick(rng, [n, n, 1]) for n in block[rng.integers(len(block) + 1) :]]
            key.append(relaid(rng, rng.integers(-size, size, own)))
            has_array = True
        elif kind == "mask" and not (has_mask or has_array):
            rank = int(rng.integers(0, len(shape) - axis + 1))
            key.append(relaid(rng, rng.random(shape[axis : axis + rank]) < 0.6))
            axis, has_mask = axis + rank - 1, True
        elif kind == "rest" and not has_rest:
            key.append(Ellipsis)
            axis, has_rest = int(rng.integers(axis, len(shape) + 1)) - 1, True
        else:
            key.append(None)
            axis -= 1
        axis += 1
    if has_rest:
        key += [slice(None)] * (len(shape) - axis)
    return tuple(key)


class Windows(NamedTuple):
    shape: tuple
    indices: np.ndarray
    dims: stook.IndexDims
    sizes: tuple


def random_windows(rng, in_range):
    shape = random_shape(rng, (1, 5), (1, 2, 4, 7))
    roles = rng.choice(["window", "window", "collapsed", "batch"], len(shape))
    axes = {role: tuple(map(int, np.flatnonzero(roles == role))) for role in set(roles)}
    windowed, collapsed, batch = (axes.get(role, ()) for role in ("window", "collapsed", "batch"))
    if not windowed + collapsed:
        return random_windows(rng, in_range)
    sizes = tuple(int(rng.integers(1, n + 1)) if a in windowed else 1 for a, n in enumerate(shape))
    mapped = tuple(map(int, rng.permutation(windowed + collapsed)[: rng.integers(1, 4)]))

    extents = [shape[axis] for axis in batch] + list(random_shape(rng, (0, 3), (1, 3, 9)))
    order = rng.permutation(len(extents))
    index_shape = [extents[i] for i in order]
    index_batch = tuple(map(int, np.argsort(order)[: len(batch)]))
    limits = np.array([shape[axis] - sizes[axis] + 1 for axis in mapped])
    margin = 0 if in_range else 1
    indices = rng.integers(-margin, limits + margin, (*index_shape, len(mapped)), np.int32)
    rank = len(index_shape) + len(windowed)
    window_dims = tuple(sorted(map(int, rng.permutation(rank)[: len(windowed)])))
    dims = stook.IndexDims(window_dims, collapsed, mapped, batch, index_batch)
    return Windows(shape, indices, dims, sizes)
