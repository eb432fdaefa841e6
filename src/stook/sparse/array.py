"""The class `SparseArray`: what a user sees of a pattern and its values."""

from __future__ import annotations

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import numpy as np
from numpy import ndarray

from stook.core import intake
from stook.core.arguments import as_dtype
from stook.core.arrays import ndarrays
from stook.core.arrays.resident import Resident
from stook.core.operation import Array, DType, Shape, Tensor
from stook.indexing.ids import Segments
from stook.sparse import arithmetic, reductions
from stook.sparse.convert import files, interchange, stacks
from stook.sparse.convert.assembly import reformatted
from stook.sparse.convert.compressed import padded
from stook.sparse.convert.placement import densified
from stook.sparse.operators import Operators, as_matrices
from stook.sparse.pattern import kinds
from stook.sparse.pattern.matrices import Format, Matrices, unravelled, untraced, upright
from stook.sparse.products import dense as products
from stook.sparse.select import keys, members
from stook.sparse.select.filter import without_zeros

_DENSE_KEYS = (ndarray, tuple, slice, int, list)


class SparseArray(Operators):
    """A batch of sparse matrices, stored end to end. `stook.sparse`'s functions make them.

    >>> a = stook.sparse.from_dense([[[0, 1], [2, 9]], [[3, 0], [0, 4]]])
    >>> a
    SparseArray(shape=(2, 2, 2), format='csr', nnz=5, dtype=int64)
    >>> a.counts.tolist(), (a @ np.ones(2, int)).tolist()
    ([3, 2], [[1, 11], [3, 4]])

    Its shape is the batch axes, the two sparse axes, then any dense axes. Its structure never
    changes; its values may, in place. Results are the kind of array that `values` is, unless a
    dense operand is a tensor.
    """

    __slots__ = ()
    __module__ = "stook.sparse"  # what pickles record

    def _beside_values(self, array: Array) -> Array:
        """A new ndarray or device array, as the kind of array that the values are."""
        values = self._matrices.values
        return self._dense(
            intake.like("sparse", values, array)
            if intake.is_on_device(values)
            else kinds.as_kind_of(values, array)
        )

    # What it is

    @property
    def shape(self) -> tuple[Any, ...]:
        """The size of each axis. A packed stack has None for its members' rows and columns."""
        return self._matrices.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        """The dtype of the values."""
        return self._matrices.values.dtype

    @property
    def device(self) -> str:
        """The name of the device that holds the values."""
        return str(self._matrices.values.device)

    @property
    def format(self) -> str:
        """One of "csr", "csc", "bsr" and "bsc"."""
        return self._matrices.format.name

    @property
    def blocksize(self) -> Shape | None:
        """The rows and columns of a block in BSR and BSC; otherwise None."""
        return self._matrices.format.block or None

    @property
    def nnz(self) -> int:
        """The stored elements of all members. A block counts as one."""
        return self._matrices.pattern.count

    @property
    def counts(self) -> Array:
        """The stored elements of each member, in the shape of the batch."""
        a = self._matrices
        return self._beside_values(np.diff(a.pattern.table[2]).reshape(a.batch))

    @property
    def shapes(self) -> Array:
        """Each member's rows and columns: (*batch, 2)."""
        a = self._matrices
        return self._beside_values(stacks.member_shapes(a).reshape(*a.batch, 2))

    @property
    def nbytes(self) -> int:
        """The bytes of the values, indices and offsets, and a packed stack's offsets of members."""
        return sum(each.nbytes for each in (self._matrices.values, *self._matrices.pattern.arrays))

    @property
    def offsets(self) -> Array:
        """Where each row (CSR, BSR) or column starts among the values, through all the members."""
        return self._unchangeable(self._matrices.pattern.offsets)

    @property
    def indices(self) -> Array:
        """Each stored element's column (CSR, BSR) or row, in its member, counted in blocks."""
        return self._unchangeable(self._matrices.pattern.indices)

    def _unchangeable(self, array: Array) -> Array:
        """A read-only view, or a copy where there is no such thing."""
        if type(self._matrices.values) is not ndarray:
            return self._beside_values(array.copy())
        if array.size == 0:
            return self._dense(np.frombuffer(b"", array.dtype))
        layout = ndarrays.view("sparse", 0, array)
        return self._dense(ndarrays.at_address(array, array.ctypes.data, layout, read_only=True))

    @property
    def values(self) -> Array:
        """The stored values, shared with this array: (nnz, *blocksize, *dense axes)."""
        return self._dense(self._matrices.upright_values)

    @values.setter
    def values(self, values: Array) -> None:
        """Copied in, so that `a.values *= 2` works."""
        own = self._matrices.upright_values
        if values is not own:
            own[...] = values

    @untraced
    def coords(self) -> Array:
        """The coordinates of the stored elements, in the order of `values`: a row for each axis.

        >>> stook.sparse.from_dense([[0, 1], [2, 9]]).coords().tolist()
        [[0, 1, 1], [1, 0, 1]]

        Each cell of a block has a column. Dense axes have no row.
        """
        a = self._matrices
        kinds.need_cpu("coords", a.values)
        members, rows, columns = a.coordinates()
        found = np.stack([*unravelled(members, a.batch), rows, columns])
        if a.by_columns and a.format.block:  # in the order of `values`
            blocks = found.reshape(len(found), self.nnz, *a.pattern.layout.block)
            found = blocks.swapaxes(2, 3).reshape(found.shape)
        return self._beside_values(found)

    def __repr__(self) -> str:
        block = f", blocksize={self.blocksize}" if self.blocksize else ""
        device = "" if self.device == "cpu" else f", device={self.device!r}"
        return (
            f"SparseArray(shape={self.shape}, format={self.format!r}{block}, nnz={self.nnz}, "
            f"dtype={self.dtype}{device})"
        )

    # Members, rows and elements

    def __len__(self) -> int:
        if not self._matrices.batch:
            raise TypeError("one sparse matrix has no length; use a.shape or a.nnz")
        return self._matrices.batch[0]

    def __bool__(self) -> bool:
        raise ValueError("a SparseArray is neither true nor false; use a.nnz")

    def __iter__(self) -> Iterator[SparseArray]:
        return (self[position] for position in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        """A copy of some members, rows or columns; or a dense array of some elements.

        >>> a = stook.sparse.from_dense([[0, 1, 2], [3, 0, 4]])
        >>> a[[1], 1:].to_dense().tolist(), a[:, 0].tolist(), a[[0, 1], [2, 0]].tolist()
        ([[0, 4]], [0, 3], [2, 3])

        Args:
            key: Any of NumPy's keys, or a sparse array of booleans. The result is dense if a sparse
                axis gets an integer, or an array that pairs with another (except as from `np.ix_`).
        """
        if type(key) not in _DENSE_KEYS and (mask := as_matrices(members.NAME, key)) is not None:
            key = keys.under_mask(self._matrices, mask)
        found = keys.indexed(self._matrices, key)
        return self._sparse(found) if isinstance(found, Matrices) else self._dense(found)

    def diagonal(self, k: int = 0) -> Array:
        """Each member's diagonal, dense: (*batch, length, *dense axes).

        >>> stook.sparse.from_dense([[0, 1, 2], [3, 0, 4]]).diagonal(1).tolist()
        [1, 4]

        A packed stack gives its members' diagonals end to end.

        Args:
            k: The diagonal: 0 is the main one, and positive ones are above it.
        """
        return self._dense(keys.diagonal(self._matrices, k))

    def nonzero(self) -> tuple[Array, ...]:
        """The coordinates of the elements that are not zero, in row-major order.

        >>> [axis.tolist() for axis in stook.sparse.from_dense([[0, 1], [2, 0]]).nonzero()]
        [[0, 1], [1, 0]]

        There is an array for each batch axis, then one of rows and one of columns. An entry with
        dense axes is listed once, if any of it is not zero.
        """
        return tuple(map(self._beside_values, keys.nonzero("nonzero", self._matrices)))

    def packed_rows(self, ids: Any) -> Array:
        """The numbers of some members' rows, to select the dense rows that go with `a[ids]`.

        >>> a = stook.sparse.from_block_diagonal(stook.sparse.eye(5), [2, 3])
        >>> a.packed_rows([1, 0]).tolist()
        [2, 3, 4, 0, 1]

        Args:
            ids: The members, in the order wanted.
        """
        return self._dense(members.packed_rows(self._matrices, ids))

    @property
    def row_segments(self) -> Segments:
        """The member of each row, for pooling with `stook.segment_reduce`."""
        return _row_segments(self._matrices)

    def block_diagonal(self) -> SparseArray:
        """One matrix with the members along its diagonal. The values are shared.

        >>> stook.sparse.from_dense(np.ones((4, 2, 3))).block_diagonal().shape
        (8, 12)
        """
        return self._sparse(stacks.as_block_diagonal("block_diagonal", self._matrices))

    # Conversions

    def with_values(self, values: Array) -> SparseArray:
        """The same structure with other values, which are not copied.

        >>> stook.sparse.eye(2).with_values([5, 7]).to_dense().tolist()
        [[5, 0], [0, 7]]

        Args:
            values: An entry for each stored element, of any dtype, kind of array and dense axes.
        """
        a = self._matrices
        array = values if intake.is_tensor(values) else _as_values(a, values)
        wanted = (self.nnz, *a.format.block)
        if tuple(array.shape[: len(wanted)]) != wanted:
            raise ValueError(
                f"with_values: values has shape {tuple(array.shape)}, but must begin with {wanted}"
            )
        is_on_device = not array.is_cpu if intake.is_tensor(array) else intake.is_on_device(array)
        if is_on_device != isinstance(a.pattern.offsets, Resident):
            raise ValueError(
                f"with_values: values is on {array.device}, but the structure on {self.device}"
            )
        way_back = None if array is values else intake.way_back(values)
        return SparseArray(a.holding(upright(array, a.format)), way_back)

    @untraced
    def astype(self, dtype: Any) -> SparseArray:
        """The same structure with a converted copy of the values.

        >>> stook.sparse.eye(2).astype(int).values.tolist()
        [1, 1]

        Args:
            dtype: The dtype to convert to.
        """
        wanted: DType = as_dtype("astype", dtype)
        return self._sparse(self._matrices.holding(intake.astype(self._matrices.values, wanted)))

    @property
    def mT(self) -> SparseArray:
        """Each matrix transposed, at no cost: CSR becomes CSC, with the same arrays."""
        return self._sparse(self._matrices.mT)

    @property
    def T(self) -> SparseArray:
        """The same as `mT`: batch axes stay where they are."""
        return self.mT

    def copy(self) -> SparseArray:
        """A copy of the values, in the same structure, which never changes and so is shared.

        >>> a = stook.sparse.eye(2)
        >>> np.shares_memory(a.copy().values, a.values)
        False
        """
        return self._sparse(self._matrices.holding(intake.copy(self._matrices.values)))

    def without_zeros(self) -> SparseArray:
        """A copy without the stored zeros. A block or a dense part goes only if it is all zeros.

        >>> a = stook.sparse.eye(3)
        >>> (a - a).nnz, (a - a).without_zeros().nnz
        (3, 0)
        """
        return self._sparse(without_zeros("without_zeros", self._matrices))

    @untraced
    def asformat(self, format: str, *, blocksize: Any = None) -> SparseArray:
        """The same matrices in another format.

        >>> stook.sparse.eye(4).asformat("bsr", blocksize=2).nnz
        2

        Args:
            format: "csr", "csc", or with a `blocksize` "bsr" or "bsc".
            blocksize: The rows and columns of a block: an int or a pair; by default, this array's.
        """
        kinds.need_cpu("asformat", self._matrices.values)
        if blocksize is None and format in ("bsr", "bsc"):
            blocksize = self.blocksize
        wanted = Format.of("asformat", format, blocksize)
        return self._sparse(reformatted("asformat", self._matrices, wanted))

    def to(self, device: Any) -> SparseArray:
        """The same array on another device. Tensors stay tensors where PyTorch has the device.

        >>> stook.sparse.eye(2).to("cpu").device
        'cpu'

        Args:
            device: The name of a device, or a `torch.device`.
        """
        a = self._matrices
        moved = interchange.moved(a, str(device))
        return self if moved is a else SparseArray(moved)

    def to_dense(self) -> Array:
        """A dense copy. A packed stack's members are padded with zeros to the largest.

        >>> stook.sparse.eye(2, dtype=int).to_dense().tolist()
        [[1, 0], [0, 1]]
        """
        return self._dense(densified(self._matrices))

    @untraced
    def to_padded(self, style: str = "tail") -> tuple[Array, Array, Array]:
        """The offsets, indices and values of each member, padded to the length of the longest.

        >>> a = stook.sparse.from_dense([[[5, 6]], [[0, 7]]])
        >>> [array.tolist() for array in a.to_padded()]
        [[[0, 2], [0, 1]], [[0, 1], [1, 0]], [[5, 6], [7, 0]]]

        Args:
            style: "tail" leaves each last offset at the true count, and zeroes what follows.
                "zeros" stores zeros at the first free positions, until all counts are equal.
        """
        compressed, plain, values = padded("to_padded", self._matrices, style)
        return self._beside_values(compressed), self._beside_values(plain), self._dense(values)

    def to_scipy(self) -> Any:
        """A copy as a SciPy array, or lists of them where there are batches. BSC becomes BSR.

        >>> stook.sparse.eye(2).to_scipy().format
        'csr'
        """
        return interchange.as_scipy(self._matrices)

    def to_torch(self) -> Tensor:
        """A copy as one of PyTorch's compressed tensors, padded in the style "zeros".

        >>> stook.sparse.eye(2).to_torch().layout
        torch.sparse_csr
        """
        return interchange.as_torch(self._matrices)

    def as_linear_operator(self) -> Any:
        """A `LinearOperator` for SciPy's solvers. A stack stands for its block-diagonal matrix.

        >>> stook.sparse.eye(2).as_linear_operator().matvec(np.ones(2)).tolist()
        [1.0, 1.0]
        """
        return products.as_linear_operator(self._matrices)

    # Arithmetic

    def sum(self, axis: Any = None) -> Array:
        """The sum, as a dense array. Integers are summed in 64 bits.

        >>> stook.sparse.from_dense([[0, 1], [2, 9]]).sum(1).tolist()
        [1, 11]

        Args:
            axis: The axis to reduce, a tuple of axes, or None for all.
        """
        return self._dense(reductions.total(self._matrices, axis))

    def mean(self, axis: Any = None) -> Array:
        """The mean, as a dense array. Absent entries count as zeros.

        >>> stook.sparse.from_dense([[0, 1], [2, 9]]).mean(1).tolist()
        [0.5, 5.5]

        Args:
            axis: The axis to reduce, a tuple of axes, or None for all.
        """
        return self._dense(reductions.mean(self._matrices, axis))

    def max(self, axis: Any = None) -> Array:
        """The maximum, as a dense array. Absent entries count as zeros; an empty axis is an error.

        >>> stook.sparse.from_dense([[0, -1], [-2, -9]]).max(1).tolist()
        [0, -2]

        Args:
            axis: The axis to reduce, a tuple of axes, or None for all.
        """
        return self._dense(reductions.extreme("max", self._matrices, axis))

    def min(self, axis: Any = None) -> Array:
        """The minimum, as a dense array. Absent entries count as zeros; an empty axis is an error.

        >>> stook.sparse.from_dense([[0, 1], [2, 9]]).min(1).tolist()
        [0, 2]

        Args:
            axis: The axis to reduce, a tuple of axes, or None for all.
        """
        return self._dense(reductions.extreme("min", self._matrices, axis))

    def add_diagonal(self, v: Any) -> SparseArray:
        """A copy with `v` added to each main diagonal, such as a graph's self loops.

        >>> stook.sparse.from_dense([[0, 1], [2, 9]]).add_diagonal(1).to_dense().tolist()
        [[1, 1], [2, 10]]

        Args:
            v: A number, or an array that broadcasts to (*batch, length, *dense axes); for a packed
                stack, to its members' diagonals end to end.
        """
        return self._sparse(arithmetic.with_diagonal(self._matrices, v))

    # Other processes

    def __getstate__(self) -> dict[str, Any]:
        return files.pickled(self._matrices)

    def __setstate__(self, state: dict[str, Any]) -> None:
        SparseArray.__init__(self, files.unpickled(state))

    def __deepcopy__(self, memo: dict[int, Any]) -> SparseArray:
        """Values that are a model's parameter stay so in the model's copy."""
        a = self._matrices
        is_derived = intake.is_tensor(a.values) and not a.values.is_leaf
        values = a.values.detach().clone() if is_derived else deepcopy(a.values, memo)
        return self._sparse(a.holding(values))

    __copy__ = copy


@untraced
def _as_values(a: Matrices, values: Any) -> Array:
    array = kinds.as_data("with_values", values)
    is_list = not hasattr(values, "dtype")
    return intake.like("with_values", a.values, array) if is_list else array


@untraced
def _row_segments(a: Matrices) -> Segments:
    def find() -> Segments:
        tops = a.pattern.table[int(a.by_columns)] * a.layout.height
        return Segments.from_offsets(intake.like("row_segments", a.pattern.offsets, tops))

    return a.pattern.kept(("row segments", a.by_columns), find)
