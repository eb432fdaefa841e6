"""Random sparse arrays, each beside the dense array and the mask that it stands for."""

from typing import NamedTuple

import numpy as np

import stook
from tests.arrays import assert_same_values, pick, small_numbers

sparse = stook.sparse
FORMATS = {"csr": None, "csc": None, "bsr": (2, 3), "bsc": (2, 3)}
BATCHES = [(), (), (1,), (3,), (2, 3), (0,)]


class Case(NamedTuple):
    a: sparse.SparseArray
    dense: np.ndarray
    stored: np.ndarray  # over the sparse axes, with whole blocks


def ragged_mask(rng, shape):
    """Members and rows differ widely in how much they hold, from nothing to everything."""
    members = rng.choice([0, 0.3, 1, 1], (*shape[:-2], 1, 1)) if shape[2:] else 1
    return rng.random(shape) < members * rng.choice([0, 0.1, 0.4, 1], (*shape[:-1], 1))


def in_blocks(mask, block):
    if block is None:
        return mask
    *batch, rows, columns = mask.shape
    blocks = mask.reshape(*batch, rows // block[0], block[0], columns // block[1], block[1])
    return blocks.any((-3, -1)).repeat(block[0], -2).repeat(block[1], -1)


def random_shape(rng, batch=None):
    batch = pick(rng, BATCHES) if batch is None else batch
    return (*batch, pick(rng, [0, 2, 6, 6, 18, 18]), pick(rng, [0, 6, 6, 12, 36, 36]))


def random_case(rng, format, shape=None, dtype="f4", dense=()):
    """Some of the stored elements are zero."""
    shape = random_shape(rng) if shape is None else shape
    mask, block = ragged_mask(rng, shape), FORMATS[format]
    x = small_numbers(rng, shape + dense, dtype)
    x[~mask] = 0
    a = sparse.from_dense(x, format, blocksize=block, dense_dims=len(dense), mask=mask)
    return Case(a, x, in_blocks(mask, block))


def random_packed(rng, format, shapes=None, dtype="f4"):
    """With the dense array and the mask as block-diagonal matrices."""
    shapes = shapes or [random_shape(rng, ()) for _ in range(rng.integers(1, 6))]
    members = [random_case(rng, format, shape, dtype) for shape in shapes]
    a = sparse.stack([member.a for member in members], packed=True)
    return Case(a, *(block_diagonal([member[n] for member in members]) for n in (1, 2)))


def block_diagonal(blocks):
    out, top, left = np.zeros(np.sum([b.shape for b in blocks], 0), blocks[0].dtype), 0, 0
    for block in blocks:
        out[top : top + len(block), left : left + block.shape[1]] = block
        top, left = top + len(block), left + block.shape[1]
    return out


def read_slowly(a):
    """The dense array and the mask, from the public arrays alone, which must be in order."""
    offsets, indices, values = (np.asarray(each) for each in (a.offsets, a.indices, a.values))
    (height, width), by_columns = a.blocksize or (1, 1), a.format[-1] == "c"
    tail, line, members = values.shape[3 if a.blocksize else 1 :], 0, []
    assert offsets.dtype == indices.dtype
    assert (offsets[0], offsets[-1], len(values)) == (0, a.nnz, a.nnz)
    shapes = np.asarray(a.shapes)
    for rows, columns in shapes.reshape(-1, 2):
        x, stored = np.zeros((rows, columns, *tail), values.dtype), np.zeros((rows, columns), bool)
        for major in range(columns // width if by_columns else rows // height):
            entries = range(offsets[line], offsets[line + 1])
            assert (np.diff(indices[entries]) > 0).all()
            for entry in entries:
                i, j = (indices[entry], major) if by_columns else (major, indices[entry])
                block = np.s_[i * height : (i + 1) * height, j * width : (j + 1) * width]
                assert stored[block].size
                x[block], stored[block] = values[entry], True
            line += 1
        members.append((x, stored))
    assert line + 1 == len(offsets)
    if None in a.shape:
        return tuple(block_diagonal([member[n] for member in members]) for n in (0, 1))
    x, stored = (np.array([m[n] for m in members], t) for n, t in enumerate((values.dtype, bool)))
    return x.reshape(a.shape), stored.reshape(a.shape[: a.ndim - len(tail)])


def assert_holds(a, dense, stored=None):
    found, mask = read_slowly(a)
    assert_same_values(found, dense)
    if stored is not None:
        np.testing.assert_array_equal(mask, stored)


def reduced_product(dense, stored, x, reduce):
    """In float64 or complex128."""
    wide = np.complex128 if "c" in (dense.dtype.kind, x.dtype.kind) else np.float64
    terms = dense.astype(wide)[..., None] * x.astype(wide)[..., None, :, :]
    stored = np.broadcast_to(stored[..., None], terms.shape)
    if reduce in ("sum", "mean"):
        counts = np.maximum(stored.sum(-2), 1) if reduce == "mean" else 1
        return terms.sum(-2, where=stored) / counts
    start = np.inf if reduce == "min" else -np.inf
    return np.where(stored.any(-2), getattr(np, reduce)(terms, -2, where=stored, initial=start), 0)


def force_small_tasks(tune):
    """With the fixture `small_tasks`, so that tiny inputs are cut, carried and prefetched."""
    from stook.primitives import sort
    from stook.segments import sources
    from stook.sparse.convert import dense
    from stook.sparse.products import pairs

    tune(sources, CACHED_SHARE=0)
    tune(sort, CACHED_KEYS=-1)
    tune(dense, TASK_PIECE=20, ITEM_PIECE=5)
    tune(pairs, MIN_TASK_PRODUCTS=8)
