"""Sparse arrays in pickles, and in `.npz` files without pickle."""

from __future__ import annotations

import io
import math
import os
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from stook.core import intake
from stook.core.archives import write_archive
from stook.core.arguments import as_shape
from stook.core.arrays import resident
from stook.core.operation import NDArray, dtype_named
from stook.runtime.gpu.driver import DeviceError
from stook.sparse.convert.compressed import from_compressed
from stook.sparse.convert.interchange import from_scipy_arrays, moved
from stook.sparse.convert.stacks import as_sizes
from stook.sparse.pattern import kinds
from stook.sparse.pattern.matrices import Format, Matrices, upright
from stook.sparse.pattern.pattern import Frame, Sizes

VERSION, PICKLE_VERSION = 1, 2
_VERSION_KEY = "stook_sparse_version"
_ZIP_MAGIC = b"PK"
# What NumPy and zipfile raise on a file that is cut, altered or hostile.
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
    EOFError,
    NotImplementedError,
    OSError,
    OverflowError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
)


def as_arrays(name: str, a: Matrices) -> dict[str, NDArray]:
    """`sizes` is (2,), or (members, 2) if packed. Dtypes that NumPy cannot name go as bits."""
    values = kinds.on_host(name, a.upright_values)
    is_numpys = values.dtype.type.__module__ == "numpy"
    return {
        _VERSION_KEY: np.array(VERSION),
        "format": np.array(a.format.name),
        "batch": np.array(a.batch, np.int64),
        "sizes": np.array(a.sizes, np.int64),
        "offsets": kinds.on_host(name, a.pattern.offsets),
        "indices": kinds.on_host(name, a.pattern.indices),
        "values": values if is_numpys else values.view(f"u{values.itemsize}"),
        "bits_of": np.array("" if is_numpys else values.dtype.name),
    }


def from_arrays(name: str, arrays: Mapping[str, NDArray]) -> Matrices:
    version = arrays[_VERSION_KEY]
    if version.shape != () or version.dtype.kind not in "iu" or version < 1:
        raise ValueError(f"{name}: its version is {version}, which no stook has written")
    _check_version(name, version, VERSION)
    values, label = _as_values(name, arrays), _text(arrays["format"])
    format = Format.of(name, label, values.shape[1:3] if label.startswith("b") else None)
    batch = as_shape(name, arrays["batch"])
    sizes: Sizes
    if arrays["sizes"].shape == (2,):
        rows, columns = as_shape(name, arrays["sizes"])
        sizes = (rows, columns)
    elif batch != (len(sizes := as_sizes(name, "sizes", arrays["sizes"])),):
        raise ValueError(f"{name}: it has sizes for {len(sizes)} members, but the batch {batch}")
    frame = Frame.of(name, math.prod(batch), sizes, format.block, format.by_columns)
    structure = (arrays["offsets"], arrays["indices"])
    pattern, kept = from_compressed(name, frame, *structure, upright(values, format), "offsets")
    if structure[0][-1] != len(values):
        raise ValueError(f"{name}: offsets end at {structure[0][-1]}, of {len(values)} entries")
    return Matrices(pattern, kept, batch, format.by_columns)


def _check_version(name: str, version: Any, latest: int) -> None:
    if version > latest:
        raise ValueError(
            f"{name}: its version is {version}, but this stook reads up to {latest}; upgrade stook"
        )


def _as_values(name: str, arrays: Mapping[str, NDArray]) -> NDArray:
    values: NDArray = kinds.as_data(name, arrays["values"])
    if not (label := _text(arrays["bits_of"])):
        return values
    dtype_named("bfloat16")  # teaches NumPy the names of its kin too
    if (
        label not in np.sctypeDict
        or np.dtype(label).hasobject
        or np.dtype(label).itemsize != values.itemsize
    ):
        raise ValueError(f"{name}: values of {values.dtype} cannot be the bits of {label!r}")
    return values.view(label)


def _text(array: NDArray) -> str:
    item = array.item() if array.size == 1 else ""
    return item.decode("ascii", "replace") if isinstance(item, bytes) else str(item)


def write(path: Any, a: Matrices) -> None:
    kinds.need_cpu("save", a.values)
    arrays: dict[str, Any] = as_arrays("save", a)
    if _is_file("save", path, "write"):
        np.savez(path, **arrays)
    else:
        write_archive(os.fsdecode(path), arrays)


def read(path: Any) -> Matrices:
    """One of our files, or one from SciPy's `save_npz`."""
    if _is_file("load", path, "read"):
        name = f"load: {getattr(path, 'name', 'the file')}"
        arrays = _read_arrays(name, path if path.seekable() else io.BytesIO(path.read()))
    else:
        name = f"load: {os.fsdecode(path)}"
        with Path(os.fsdecode(path)).open("rb") as file:
            arrays = _read_arrays(name, file)
    try:
        if _VERSION_KEY in arrays:
            return from_arrays(name, arrays)
        format = _text(arrays.get("format", np.array("")))
        if format not in ("csr", "csc", "bsr", "coo", "dia"):
            raise ValueError(f"{name} is an .npz file, but not of a stook or SciPy sparse array")
        if format == "coo" and "coords" not in arrays:
            arrays["coords"] = (arrays["row"], arrays["col"])
        return from_scipy_arrays(name, format, arrays["shape"], arrays)
    except KeyError as error:
        raise ValueError(f"{name} is damaged: it has no array {error}") from None
    except TypeError as error:  # the file is wrong, not the caller's type
        raise ValueError(str(error)) from None


def _read_arrays(name: str, file: IO[bytes]) -> dict[str, Any]:
    start = file.tell()
    if file.read(len(_ZIP_MAGIC)) != _ZIP_MAGIC:
        where = f" from byte {start:,}, where it stands; rewind it with seek(0)" if start else ""
        raise ValueError(f"{name} is not an .npz file{where}")
    try:
        with zipfile.ZipFile(file) as archive:
            # A zip file is read from its end, which would give the last of several.
            if any(member.header_offset != start for member in archive.infolist()[:1]):
                raise ValueError("another archive follows the first")
            return {
                member.filename.removesuffix(".npy"): _read_array(archive, member)
                for member in archive.infolist()
                if member.filename.endswith(".npy")
            }
    except _DAMAGE as error:
        raise ValueError(f"{name} is truncated or damaged: {error}") from None


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> NDArray:
    """Its header is not trusted to say how much memory to take."""
    with archive.open(member) as file:
        is_first_version = np.lib.format.read_magic(file) == (1, 0)
        headers = np.lib.format.read_array_header_1_0, np.lib.format.read_array_header_2_0
        shape, _, dtype = headers[not is_first_version](file)
        if (
            not dtype.hasobject
            and math.prod(shape) * dtype.itemsize != member.file_size - file.tell()
        ):
            raise ValueError(f"{member.filename} does not hold the {shape} elements that it claims")
        file.seek(0)
        return np.lib.format.read_array(file, allow_pickle=False)


def _is_file(name: str, path: Any, method: str) -> bool:
    """Whether it is an open file, rather than the name of one."""
    if isinstance(path, str | bytes | os.PathLike):
        return False
    if not hasattr(path, method):
        raise TypeError(
            f"{name}: path must be a file's name or an open file, not {type(path).__name__}"
        )
    if hasattr(path, "encoding"):
        raise TypeError(f"{name}: the file is open as text; open it with '{method[0]}b'")
    return True


def pickled(a: Matrices) -> dict[str, Any]:
    """Only built-in types, which `torch.load` accepts with `weights_only`."""
    arrays = {
        key: (dtype_to_descr(array.dtype), array.shape, bytearray(array.tobytes()))
        for key, array in as_arrays("pickle", a).items()
    }
    state = {"version": PICKLE_VERSION, "arrays": arrays}
    is_leaf = intake.is_tensor(a.values) and a.values.requires_grad
    kind = "tensor" if intake.is_tensor(a.values) else type(a.values).__name__
    return state | {"kind": kind, "device": str(a.values.device), "requires_grad": is_leaf}


def unpickled(state: dict[str, Any]) -> Matrices:
    version, arrays = state.get("version", 1), state  # version 1 holds the ndarrays themselves
    _check_version("unpickle", version, PICKLE_VERSION)
    if version > 1:
        arrays = {
            key: np.frombuffer(data, descr_to_dtype(descr)).reshape(shape)
            for key, (descr, shape, data) in state["arrays"].items()
        }
    a = from_arrays("unpickle", arrays)
    if state["kind"] == "tensor":
        a = a.holding(intake.tensor_support().as_tensor("unpickle", a.values))
    elif state["kind"] != "ndarray":
        a = a.holding(resident.on_cpu(a.values))
    try:
        a = moved(a, state["device"])
    except (DeviceError, AssertionError, RuntimeError, ValueError) as error:
        warnings.warn(
            f"an array from {state['device']} is loaded on the cpu: {error}", stacklevel=3
        )
    if state["requires_grad"]:
        a.values.requires_grad_()
    return a
