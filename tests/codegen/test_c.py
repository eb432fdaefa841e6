"""One kernel with work-groups, local memory and barriers, run through LLVM and through OpenCL."""

import os

import numpy as np
import pytest

from stook.codegen.c import OPENCL, print_c
from stook.ir import F32, POINTER
from tests.kernels import as_step, launch
from tests.opencl import working_context


def sum_rows(k, x, out, width):
    """A group for each row; its work-items' partial sums meet in a tree. Fails on NaN."""
    row, partials = x.of(F32).at(k.group * width), k.local(k.group_size, F32)
    total = k.var(k.constant(0, F32))
    for column in k.range(k.item, width, k.group_size):
        total += row[column]
    partials[k.item] = total
    for level in range(1, k.group_size.bit_length()):
        k.barrier()
        with k.when(k.item < k.group_size >> level):
            partials[k.item] = partials[k.item] + partials[k.item + (k.group_size >> level)]
    with k.when(k.item == 0):
        k.fail_if(partials[0] != partials[0])
        out.of(F32)[k.group] = partials[0]


def launch_on_opencl(kernel, *arguments, groups, group_size=64):
    context = working_context()
    if context is None:
        reason = "no working OpenCL runtime: install PoCL (Debian: pocl-opencl-icd)"
        (pytest.fail if os.environ.get("STOOK_TEST_OPENCL") == "required" else pytest.skip)(reason)
    import pyopencl as cl

    step, arrays = as_step(kernel, arguments, groups=groups, group_size=group_size)
    function, queue = step.kernel.trace(OPENCL.target), cl.CommandQueue(context)
    arrays.append(failed := np.zeros(1, np.int32))
    buffers = [cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=array) for array in arrays]
    words, given = iter(step.words), [buffers[-1]]
    for parameter in function.parameters:
        given += [buffers[next(words)]] if parameter.type == POINTER else []
        given.append(np.int64(next(words)))
    (built,) = cl.Program(context, print_c(function, OPENCL)).build().all_kernels()
    built(queue, (groups * group_size,), (group_size,), *given)
    for array, buffer in zip(arrays, buffers, strict=True):
        cl.enqueue_copy(queue, array, buffer)
    return not failed[0]


@pytest.mark.parametrize("run", [launch, launch_on_opencl])
def test_a_work_group_reduction(rng, run):
    x, out = rng.integers(-99, 99, (7, 1001)).astype(np.float32), np.zeros(7, np.float32)
    assert run(sum_rows, x, out, 1001, groups=7)
    assert out.tolist() == x.sum(axis=1).tolist()
    x[3, 500] = np.nan
    assert not run(sum_rows, x, out, 1001, groups=7)
