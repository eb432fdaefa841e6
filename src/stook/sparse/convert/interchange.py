"""To and from SciPy, PyTorch and devices. Neither side ever shares its structure with the other."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from stook.core import intake
from stook.core.arguments import as_shape
from stook.core.arrays import resident
from stook.core.operation import Array, NDArray, Tensor
from stook.core.optional import needed_by
from stook.sparse.convert.assembly import from_coordinates, reformatted
from stook.sparse.convert.compressed import as_integers, from_compressed, padded, unpadded
from stook.sparse.pattern import kinds
from stook.sparse.pattern.matrices import CSR, Format, Matrices, untraced
from stook.sparse.pattern.pattern import Frame

_SCIPY_ARRAYS = {
    "csr": ("indptr", "indices"),
    "csc": ("indptr", "indices"),
    "bsr": ("indptr", "indices"),
    "coo": ("coords",),
    "dia": ("offsets",),
}


def is_scipy(matrix: Any) -> bool:
    scipy = sys.modules.get("scipy.sparse")
    return scipy is not None and bool(scipy.issparse(matrix))


@untraced
def read_scipy(name: str, matrix: Any) -> Matrices:
    if not is_scipy(matrix):
        raise TypeError(f"{name}: m must be a SciPy sparse array, not {type(matrix).__name__}")
    matrix = matrix if matrix.format in _SCIPY_ARRAYS else matrix.tocoo()
    arrays = {key: getattr(matrix, key) for key in (*_SCIPY_ARRAYS[matrix.format], "data")}
    return from_scipy_arrays(name, matrix.format, matrix.shape, arrays)


def from_scipy_arrays(name: str, format: str, shape: Any, arrays: Mapping[str, Any]) -> Matrices:
    """From the attributes of a SciPy array, which are also what its files hold."""
    shape, data = as_shape(name, shape), kinds.as_data(name, arrays["data"])
    if len(shape) < 2 or (len(shape) > 2 and format != "coo"):
        raise ValueError(f"{name}: a {format} array of shape {shape} is not a matrix")
    rank = {"bsr": 3, "dia": 2}.get(format, 1)
    if data.ndim != rank:
        raise ValueError(f"{name}: data has shape {data.shape}, but in {format} has {rank} axes")
    if format == "coo":
        return from_coordinates(name, arrays["coords"], data, shape, CSR)
    if format == "dia":
        return from_coordinates(name, *_diagonals(name, arrays["offsets"], data, shape), shape, CSR)
    chosen = Format.of(name, format, data.shape[1:] or None)
    frame = Frame.of(name, 1, (shape[0], shape[1]), chosen.block, chosen.by_columns)
    parts = from_compressed(name, frame, arrays["indptr"], arrays["indices"], data.copy(), "indptr")
    return Matrices(*parts, (), chosen.by_columns)


def _diagonals(name: str, offsets: Any, data: NDArray, shape: Any) -> tuple[Any, NDArray]:
    """As in SciPy, the zeros that fill a diagonal are not entries."""
    offsets = as_integers(name, "offsets", offsets).astype(np.int64)
    if offsets.shape != data.shape[:1]:
        raise ValueError(f"{name}: there are {offsets.shape} offsets for {len(data)} diagonals")
    diagonals, columns = np.nonzero(data[:, : shape[1]])
    rows = columns - offsets[diagonals]
    is_inside = (rows >= 0) & (rows < shape[0])
    return (rows[is_inside], columns[is_inside]), data[diagonals, columns][is_inside]


@untraced
def as_scipy(a: Matrices) -> Any:
    """SciPy has no BSC, which becomes BSR. Each batch axis is a level of lists."""
    name = "to_scipy"
    kinds.need_cpu(name, a.values)
    scipy = needed_by(name, "scipy.sparse")
    if a.dense_shape:
        raise ValueError(f"{name}: a has the dense axes {a.dense_shape}, and SciPy has none")
    a = a.holding(kinds.on_host(name, a.values))
    if a.values.dtype.kind not in "biufc" or a.values.dtype == np.float16:
        raise TypeError(f"{name}: SciPy has no sparse arrays of {a.values.dtype}; use a.astype")
    a = reformatted(name, a, Format(False, a.format.block)) if a.format.block else a
    make, pattern = getattr(scipy, f"{a.format.name}_array"), a.pattern
    tops, _, firsts = pattern.table.tolist()
    members = np.empty(len(tops) - 1, object)
    for n, shape in enumerate(np.broadcast_to(a.sizes, (len(members), 2)).tolist()):
        entries = slice(firsts[n], firsts[n + 1])
        offsets = pattern.offsets[tops[n] : tops[n + 1] + 1] - firsts[n]
        arrays = (a.values[entries].copy(), pattern.indices[entries].copy(), offsets)
        members[n] = make(arrays, shape=tuple(shape))
    return members.reshape(a.batch).tolist()


@untraced
def read_torch(name: str, tensor: Any) -> Matrices:
    """COO becomes CSR. Gradients pass through the values."""
    if not (intake.is_tensor(tensor) and "sparse" in str(tensor.layout)):
        given = (
            "a dense tensor; use from_dense" if intake.is_tensor(tensor) else type(tensor).__name__
        )
        raise TypeError(f"{name}: t must be a sparse tensor, not {given}")
    kinds.need_cpu(name, tensor)
    format = str(tensor.layout).removeprefix("torch.sparse_")
    if format == "coo":
        a = from_coordinates(name, tensor._indices(), tensor._values(), tensor.shape, CSR)
        # Only now is it known to be safe to coalesce, which orders the entries as we do.
        return a.holding(tensor.coalesce().values().clone()) if tensor.requires_grad else a
    labels = (
        ("crow_indices", "col_indices") if format[-1] == "r" else ("ccol_indices", "row_indices")
    )
    compressed, plain = (getattr(tensor, label)() for label in labels)
    return unpadded(name, labels, (compressed, plain, tensor.values()), tensor.shape, format)


@untraced
def as_torch(a: Matrices) -> Tensor:
    torch = needed_by("to_torch", "torch")
    *arrays, values = padded("to_torch", a, "zeros")
    if not intake.is_tensor(values):
        values = intake.tensor_support().as_tensor("to_torch", values)
    return torch.sparse_compressed_tensor(
        *map(kinds.shared_tensor, arrays),
        values,
        (*a.batch, *a.largest, *a.dense_shape),
        layout=getattr(torch, f"sparse_{a.format.name}"),
        check_invariants=False,
    )


@untraced
def moved(a: Matrices, device: str) -> Matrices:
    def move(array: Array) -> Array:
        return (resident.on_cpu(array) if type(array) is np.ndarray else array).to(device)

    if not intake.is_tensor(a.values):
        values = a.values if type(a.values) is np.ndarray and device == "cpu" else move(a.values)
    elif not device.startswith("opencl"):
        values = a.values.to(device)
    elif a.values.requires_grad:
        raise ValueError(f"to: PyTorch has no {device}, so the values' gradient would be lost")
    else:
        values = move(kinds.plain("to", a.values))
    if values is a.values:
        return a
    device = str(values.device)
    pattern = a.pattern.moved(lambda array: kinds.plain("to", move(array)))
    return a.on(pattern, values)
