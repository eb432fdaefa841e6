"""Compiled code that reads a tensor's layout through PyTorch's C interface.

Asking for the same in Python takes half a microsecond for each tensor.
"""

from __future__ import annotations

import ctypes

import torch

from stook.ir import I32, I64, POINTER, U8, Pointer, Type, Value
from stook.ir.host import HostBuilder, trace_host
from stook.runtime.cpu import native, objects, threads
from stook.runtime.cpu.key_code import MAX_RANK
from stook.runtime.cpu.objects import Field
from stook.runtime.cpu.pool_code import State
from stook.runtime.cpu.targets import host_target

_GETTERS = "data_ptr device_type dim dtype sizes storage_offset storage_size strides"
_ITEMSIZE, _CPU = "aoti_torch_dtype_element_size", 0
_STORAGE = 2  # in words from the start of a TensorImpl
# at::native::is_neg and is_conj, which the stable interface lacks.
_FLAGS = ("_ZN2at6native6is_negERKNS_6TensorE", "_ZN2at6native7is_conjERKNS_6TensorE")


def read_tensor(k: HostBuilder, python_object: Value, fields: Value) -> Value:
    """0 unless it is a plain tensor on the CPU, whose storage holds its elements as they are."""

    def refuse_if(condition: Value) -> None:
        k.return_if(condition, lambda k: k.constant(0))

    def get(what: str, type: Type = I64) -> Value:
        found = k.local(1, type)
        refuse_if(k.call(f"aoti_torch_get_{what}", I32, tensor, found.address) != 0)
        return found[0]

    refuse_if(
        ~(objects.is_a(k, python_object, "Tensor") | objects.is_a(k, python_object, "Parameter"))
    )
    tensor, out = objects.fields(python_object).address, Pointer(fields, I64)
    # Asking for the data of a tensor without storage would cost a C++ exception.
    refuse_if(Pointer(objects.fields(python_object).of(POINTER)[0], I64)[_STORAGE] == 0)
    refuse_if(get("device_type", I32) != _CPU)
    out[Field.DATA], rank, dtype = get("data_ptr"), get("dim"), get("dtype", I32)
    refuse_if(rank > MAX_RANK)
    for flag in _FLAGS:
        refuse_if(k.call(flag, U8, tensor) & 1 != 0)
    itemsize = k.call(_ITEMSIZE, I64, dtype)
    out[Field.RANK], out[Field.SHAPE], out[Field.STRIDES] = rank, get("sizes"), get("strides")
    out[Field.UNIT] = out[Field.ITEMSIZE] = itemsize
    out[Field.CODE], out[Field.DTYPE] = dtype.to(I64), 0

    shape, strides = objects.axes_of(out)
    end, is_empty = k.var(get("storage_offset") + 1), k.var(0)
    for axis in k.range(0, rank):
        end += (shape[axis] - 1) * strides[axis]
        is_empty += (shape[axis] == 0).to(I64)
    is_held = (out[Field.DATA] != 0) & (end * itemsize <= get("storage_size"))
    return (is_held | (is_empty != 0)).to(I64)


def install() -> None:
    """From now on, the native entry takes tensors as it takes ndarrays."""
    library = ctypes.CDLL(torch._C.__file__)  # finds the symbols of its dependencies too
    names = [*(f"aoti_torch_get_{what}" for what in _GETTERS.split()), _ITEMSIZE, *_FLAGS]
    sample = torch._C._dynamo.guards._empty_strided_cpu((), (), torch.bool)  # type: ignore[attr-defined]
    first_field = ctypes.c_void_p.from_address(id(sample) + object.__basicsize__).value
    storage = ctypes.c_void_p.from_address(sample._cdata + 8 * _STORAGE).value
    is_as_read = (first_field, storage) == (sample._cdata, sample.untyped_storage()._cdata)
    if not is_as_read or not all(hasattr(library, name) for name in names):
        raise RuntimeError(f"stook cannot read the tensors of PyTorch {torch.__version__}")
    threads.get_num_threads()  # from here on, keys hold PyTorch's number
    (native.state[State.READ_TENSOR],) = native.load(
        [trace_host(read_tensor, host_target(), POINTER, POINTER)],
        Tensor=id(torch.Tensor),
        Parameter=id(torch.nn.Parameter),
        **{name: native.address_in(library, name) for name in names},
    )
