"""The public functions that make, multiply, save and load sparse arrays."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import IO, Any

import numpy as np

from stook.core import intake
from stook.core.arguments import as_count, as_dtype, as_int
from stook.core.operation import Array, Tensor
from stook.random import Generator
from stook.sparse import arithmetic, concatenation, construction
from stook.sparse.array import SparseArray
from stook.sparse.convert import assembly, dense, files, interchange, stacks
from stook.sparse.convert.compressed import unpadded
from stook.sparse.operators import as_matrices
from stook.sparse.pattern.matrices import Format, Matrices
from stook.sparse.products import dense as products
from stook.sparse.select.compaction import compacted
from stook.sparse.select.neighbours import sampled

Blocksize = int | Sequence[int] | None


def from_dense(
    x: Array,
    format: str = "csr",
    *,
    blocksize: Blocksize = None,
    dense_dims: int = 0,
    mask: Array | None = None,
) -> SparseArray:
    """Compress a dense array: store its nonzero elements (NaN included), or those of a mask.

    >>> a = stook.sparse.from_dense([[0, 1], [2, 9]])
    >>> a.offsets.tolist(), a.indices.tolist(), a.values.tolist()
    ([0, 1, 3], [1, 0, 1], [1, 2, 9])

    A block, or a dense part, is stored if any of its elements would be.

    Args:
        x: An array of batch axes, then the two axes to compress, then any dense axes.
        format: "csr", "csc", or with a `blocksize` "bsr" or "bsc".
        blocksize: The rows and columns of a block: an int or a pair.
        dense_dims: How many of the last axes of `x` stay dense.
        mask: Booleans that choose the elements to store, even zeros.
    """
    chosen = Format.of("from_dense", format, blocksize)
    return SparseArray(dense.compressed(chosen, x, dense_dims, mask), intake.way_back(x))


def from_coo(
    coords: Any,
    values: Array,
    shape: Sequence[int],
    format: str = "csr",
    *,
    blocksize: Blocksize = None,
) -> SparseArray:
    """Build a sparse array from coordinates and values, in any order. Duplicates are summed.

    >>> stook.sparse.from_coo([[1, 0, 1], [0, 1, 0]], [1, 2, 3], (2, 2)).to_dense().tolist()
    [[0, 2], [4, 0]]

    Args:
        coords: A column for each value: its position on each batch axis, its row, and its column.
        values: An entry for each column of `coords`. Any further axes are dense.
        shape: The shape of the result, dense axes included.
        format: "csr", "csc", or with a `blocksize` "bsr" or "bsc".
        blocksize: The rows and columns of a block: an int or a pair.
    """
    chosen = Format.of("from_coo", format, blocksize)
    matrices = assembly.from_coordinates("from_coo", coords, values, shape, chosen)
    return SparseArray(matrices, intake.way_back(values))


def from_edges(
    edge_index: Any, weights: Array | None = None, *, shape: Any = None, batch: Any = None
) -> SparseArray:
    """A graph's adjacency matrix `a`, such that `a @ x` sums rows of x from sources to targets.

    >>> a = stook.sparse.from_edges([[0, 0, 1], [1, 2, 2]])
    >>> (a @ np.array([10.0, 20.0, 30.0])).tolist()
    [0.0, 10.0, 30.0]

    `edge_index`, `weights` and `batch` must be on the CPU.

    Args:
        edge_index: The sources, then the targets: (2, edges), as in PyTorch Geometric.
        weights: A row for each edge; by default 1, in float32. Those of repeated edges are summed.
        shape: (targets, sources), or one number for both; by default, just large enough.
        batch: Each node's graph, in rising order. The result is then a packed stack of the graphs.
    """
    matrices = construction.adjacency("from_edges", edge_index, weights, shape, batch)
    return SparseArray(matrices, intake.way_back(edge_index if weights is None else weights))


def eye(n: int, columns: int | None = None, *, k: int = 0, dtype: Any = np.float64) -> SparseArray:
    """Ones along a diagonal, in CSR. The values are an ndarray.

    >>> stook.sparse.eye(2, 3, k=1, dtype=int).to_dense().tolist()
    [[0, 1, 0], [0, 0, 1]]

    Args:
        n: The number of rows.
        columns: The number of columns; by default, `n`.
        k: The diagonal: 0 is the main one, and positive ones are above it.
        dtype: The dtype of the values.
    """
    n = as_count("eye", "n", n)
    columns = n if columns is None else as_count("eye", "columns", columns)
    k = max(-n, min(as_int("eye", "k", k), columns))
    return SparseArray(construction.identity("eye", (n, columns), k, as_dtype("eye", dtype)))


def from_padded(
    compressed: Array, plain: Array, values: Array, shape: Sequence[int], format: str = "csr"
) -> SparseArray:
    """Build a batch from compressed arrays padded to one length: the inverse of `to_padded`.

    >>> padded = [[0, 2], [0, 1]], [[0, 1], [1, 0]], [[5, 6], [7, 0]]
    >>> a = stook.sparse.from_padded(*padded, shape=(2, 1, 2))
    >>> a.counts.tolist(), a.to_dense().tolist()
    ([2, 1], [[[5, 6]], [[0, 7]]])

    Args:
        compressed: Each matrix's row (or column) offsets. What follows a last offset is ignored.
        plain: Each matrix's column (or row) indices.
        values: Each matrix's values.
        shape: The shape of the result.
        format: "csr", "csc", "bsr" or "bsc".
    """
    arrays = (compressed, plain, values)
    matrices = unpadded("from_padded", ("compressed", "plain"), arrays, shape, format)
    return SparseArray(matrices, intake.way_back(values))


def from_scipy(m: Any) -> SparseArray:
    """A checked copy of a SciPy sparse matrix, with its entries in order.

    >>> import scipy.sparse
    >>> stook.sparse.from_scipy(scipy.sparse.eye_array(3)).nnz
    3

    Args:
        m: A sparse array or matrix. CSC and BSR stay so; other formats become CSR.
    """
    return SparseArray(interchange.read_scipy("from_scipy", m))


def from_torch(t: Tensor) -> SparseArray:
    """A checked copy of one of PyTorch's sparse tensors.

    >>> import torch
    >>> stook.sparse.from_torch(torch.eye(3).to_sparse()).nnz
    3

    Args:
        t: A sparse tensor, whose batches may be padded in either style. COO becomes CSR.
    """
    return SparseArray(interchange.read_torch("from_torch", t))


def stack(arrays: Iterable[Any], packed: bool = False) -> SparseArray:
    """Stack sparse arrays along a new first axis, in the format of the first.

    >>> graphs = [stook.sparse.from_dense(np.eye(n)) for n in (2, 3)]
    >>> a = stook.sparse.stack(graphs, packed=True)
    >>> a.shape, a.shapes.tolist()
    ((2, None, None), [[2, 2], [3, 3]])

    Args:
        arrays: Sparse arrays from stook, SciPy or PyTorch.
        packed: Whether their shapes may differ. Dense operands and results of such a packed stack
            hold the members' rows end to end.
    """
    given, parts = _all_sparse("stack", arrays)
    matrices = stacks.stacked("stack", parts, bool(packed))
    return _like(given[0], matrices)


def concatenate(arrays: Iterable[Any], axis: int = 0) -> SparseArray:
    """Join sparse arrays along an existing axis, in the format of the first. It runs on the CPU.

    >>> a = stook.sparse.eye(2, dtype=int)
    >>> stook.sparse.concatenate([a, 2 * a], axis=1).to_dense().tolist()
    [[1, 0, 2, 0], [0, 1, 0, 2]]

    Args:
        arrays: Sparse arrays from stook, SciPy or PyTorch.
        axis: A batch axis or a sparse one; the arrays must agree on all others. Packed stacks are
            joined member by member along a sparse axis.
    """
    given, parts = _all_sparse("concatenate", arrays)
    matrices = concatenation.concatenated("concatenate", parts, axis)
    return _like(given[0], matrices)


def from_block_diagonal(m: Any, sizes: Any) -> SparseArray:
    """Cut a block-diagonal matrix into a packed stack of its blocks.

    >>> stook.sparse.from_block_diagonal(stook.sparse.eye(5), [2, 3]).shapes.tolist()
    [[2, 2], [3, 3]]

    Args:
        m: One sparse matrix, with no entry outside the blocks.
        sizes: Each block's (rows, columns), or one number for both.
    """
    name = "from_block_diagonal"
    return _like(m, stacks.cut_into_members(name, _sparse(name, "m", m), sizes))


def matmul(a: SparseArray, x: Array, *, reduce: str = "sum") -> Any:
    """The product `a @ x` (SpMM), with a choice of how each row's terms are reduced.

    >>> a = stook.sparse.from_dense([[1, 1], [0, 0]])
    >>> stook.sparse.matmul(a, [[1, 5], [3, 2]], reduce="max").tolist()
    [[3, 5], [0, 0]]

    Args:
        a: A sparse array.
        x: A dense array, or for "sum" a sparse one. Batches broadcast, as in `np.matmul`.
        reduce: "sum", "mean", "min" or "max", over a row's stored entries. A row with none gives 0,
            and the mean of integers is a float.
    """
    matrices = _sparse("matmul", "a", a)
    if (b := as_matrices("matmul", x)) is None:
        result = products.multiply(matrices, x, reduce)
        return a._dense(result) if isinstance(a, SparseArray) else result
    if reduce != "sum":
        raise ValueError(f"matmul: reduce is {reduce!r}, but two sparse arrays take only 'sum'")
    return _like(a, matrices) @ SparseArray(b)


def sampled_matmul(pattern: SparseArray, x: Array, y: Array) -> SparseArray:
    """The product `x @ y`, computed only at the stored entries of `pattern` (SDDMM).

    >>> pattern = stook.sparse.from_dense(np.eye(2))
    >>> stook.sparse.sampled_matmul(pattern, [[1], [2]], [[3, 4]]).values.tolist()
    [3, 8]

    Args:
        pattern: A sparse array, whose values are ignored.
        x: Dense, of shape (..., rows, k).
        y: Dense, of shape (..., k, columns). The transpose of a row-major array needs no copy.
    """
    return _like(pattern, products.sample(_sparse("sampled_matmul", "pattern", pattern), x, y))


def softmax(a: SparseArray) -> SparseArray:
    """The softmax over each row's stored entries, as if the others were minus infinity.

    >>> stook.sparse.softmax(stook.sparse.from_dense([[7.0, 0.0, 7.0]])).to_dense().tolist()
    [[0.5, 0.0, 0.5]]

    Args:
        a: A sparse array of scores.
    """
    matrices = _sparse("softmax", "a", a)
    return _like(a, matrices.holding(arithmetic.normalised(matrices)))


def sample_neighbors(
    a: SparseArray, rows: Any, k: int, *, generator: Generator | None = None, weighted: bool = False
) -> SparseArray:
    """`a[rows]` in CSR, with at most `k` stored entries of each row, drawn without replacement.

    >>> a = stook.sparse.from_dense([[1, 1, 1, 1], [0, 0, 1, 0]])
    >>> b = stook.sparse.sample_neighbors(a, [0, 1], 2, generator=stook.random.Generator(0))
    >>> b.shape, b.sum(1).tolist()
    ((2, 4), [2, 1])

    Args:
        a: One sparse matrix. The result holds its values, which get their gradients.
        rows: Integers, a mask or a slice. A row that repeats is drawn anew.
        k: The most entries to keep of each row.
        generator: The `stook.random.Generator` to draw from; by default, an unseeded one.
        weighted: Whether chances are in proportion to the values. A zero is then never drawn.
    """
    matrices = _sparse("sample_neighbors", "a", a)
    return _like(a, sampled(matrices, rows, k, generator, bool(weighted)))


def compact(b: SparseArray, first: Any = None) -> tuple[SparseArray, Array]:
    """Drop the columns that store nothing. Returns the smaller CSR matrix, and the columns kept.

    >>> b = stook.sparse.from_dense([[0, 5, 0, 0, 6]])
    >>> c, columns = stook.sparse.compact(b, first=[3])
    >>> c.to_dense().tolist(), columns.tolist()
    ([[0, 5, 6]], [3, 1, 4])

    So `c @ x[columns]` is `b @ x`. An array on a device is compacted on the host, and moved back.

    Args:
        b: One sparse matrix.
        first: Distinct columns that stay in any case, and come first. The others follow, rising.
    """
    matrices, columns = compacted(_sparse("compact", "b", b), first)
    c = _like(b, matrices)
    return c, c._dense(columns)


def save(path: str | os.PathLike[str] | IO[bytes], a: SparseArray) -> None:
    """Write a sparse array to a versioned `.npz` file, which holds no pickle.

    >>> import io
    >>> stook.sparse.save(io.BytesIO(), stook.sparse.eye(3))

    Args:
        path: A name, which is used as it is and written atomically; or an open binary file.
        a: The sparse array.
    """
    files.write(path, _sparse("save", "a", a))


def load(path: str | os.PathLike[str] | IO[bytes]) -> SparseArray:
    """Read and check a file from `save`, or from SciPy's `save_npz`. The values are an ndarray.

    >>> import io
    >>> stook.sparse.save(file := io.BytesIO(), stook.sparse.eye(3))
    >>> stook.sparse.load(io.BytesIO(file.getvalue())).shape
    (3, 3)

    Args:
        path: A name, or an open binary file, which is read from its current position.
    """
    return SparseArray(files.read(path))


def _sparse(name: str, what: str, array: Any) -> Matrices:
    if (matrices := as_matrices(name, array)) is None:
        raise TypeError(
            f"{name}: {what} must be a sparse array from stook, SciPy or PyTorch, "
            f"not {type(array).__name__}"
        )
    return matrices


def _all_sparse(name: str, arrays: Iterable[Any]) -> tuple[list[Any], list[Matrices]]:
    if not isinstance(arrays, Iterable) or as_matrices(name, arrays) is not None:
        raise TypeError(f"{name}: arrays must be a list of matrices, not a {type(arrays).__name__}")
    given = list(arrays)
    return given, [_sparse(name, f"array {n}", array) for n, array in enumerate(given)]


def _like(model: Any, matrices: Matrices) -> SparseArray:
    return model._sparse(matrices) if isinstance(model, SparseArray) else SparseArray(matrices)
