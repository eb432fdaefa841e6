"""The OpenCL back end, on pyopencl. It asks for no more than OpenCL 1.2."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from stook.codegen.c_dialects import OPENCL
from stook.runtime.gpu.driver import STAGED_BYTES, Bytes, DeviceError, Driver, Properties, Words

try:
    import pyopencl as cl
except ImportError as error:
    raise DeviceError(
        f"OpenCL needs pyopencl: install stook with its [opencl] extra ({error})"
    ) from error

ADVICE = "install your GPU's OpenCL driver, or PoCL for the CPU (Debian: pocl-opencl-icd)"
_AMD = 0x1002  # its runtime counts a launch's work-items in 32 bits
# The public method first tries other types, at 14 us for the exceptions.
_set_bytes = getattr(cl.Kernel, "_set_arg_buf", cl.Kernel.set_arg)


def find_drivers() -> Iterator[Callable[[], Driver]]:
    """GPUs first."""
    devices = []
    for platform in _or_none(cl.get_platforms):
        devices += _or_none(platform.get_devices)
    for device in sorted(devices, key=lambda device: not device.type & cl.device_type.GPU):
        if device.available and device.compiler_available and device.endian_little:
            yield functools.partial(OpenCLDriver, device)


def _or_none(query: Any) -> list[Any]:
    try:
        return list(query())
    except cl.Error:  # how OpenCL says that there are none
        return []


def _translating(method: Callable[..., None]) -> Callable[..., None]:
    """Memory is claimed at its first use, so any call may find that there is none."""

    def call(*args: Any, **kwargs: Any) -> None:
        try:
            method(*args, **kwargs)
        except cl.MemoryError as error:
            raise MemoryError(f"the OpenCL device is out of memory ({error})") from None
        except cl.Error as error:
            raise DeviceError(f"OpenCL failed: {error}") from None

    return call


class OpenCLDriver(Driver):
    dialect = OPENCL

    def __init__(self, device: Any) -> None:
        self._device, self.context = device, cl.Context([device])
        self._queue = cl.CommandQueue(self.context)
        exact = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self._options = "-w" + " -cl-fp32-correctly-rounded-divide-sqrt" * bool(exact)
        self._built: tuple[bytes, Any] = (b"", None)
        item_bits = 32 if device.vendor_id == _AMD else min(device.address_bits, 63)
        self.properties = Properties(
            description=f"{device.name.strip()} ({device.platform.name})",
            identity=repr((device.name, device.driver_version, device.platform.version)),
            memory_bytes=device.global_mem_size,
            buffer_bytes=device.max_mem_alloc_size,
            argument_bytes=device.max_parameter_size,
            group_size=min(device.max_work_group_size, device.max_work_item_sizes[0]),
            has_float64="cl_khr_fp64" in device.extensions.split(),
            launch_items=2**item_bits - 1,
        )

    def allocate(self, size: int) -> Any:
        try:
            return cl.Buffer(self.context, cl.mem_flags.READ_WRITE, size)
        except cl.Error as error:
            raise MemoryError(str(error)) from None

    def free(self, memory: Any) -> None:
        memory.release()

    @_translating
    def upload(self, memory: Any, source: Bytes) -> None:
        # A blocking write would wait for the whole queue. A new buffer takes its copy at once.
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
        if source.size <= STAGED_BYTES:
            staged = cl.Buffer(self.context, flags, hostbuf=source)
            cl.enqueue_copy(self._queue, memory, staged, byte_count=source.size)
        else:
            cl.enqueue_copy(self._queue, memory, source)

    @_translating
    def download(self, target: Bytes, memory: Any) -> None:
        cl.enqueue_copy(self._queue, target, memory)

    def compile(self, source: str) -> bytes:
        program = self._build(source)
        self._built = (bytes(program.get_info(cl.program_info.BINARIES)[0]), program)
        return self._built[0]

    def load(self, binary: bytes, name: str) -> Any:
        latest, program = self._built
        if binary is not latest:
            program = self._build([self._device], [binary])
        return cl.Kernel(program, name)

    def _build(self, *content: Any) -> Any:
        try:
            with warnings.catch_warnings(action="ignore"):  # of any word in the compiler's log
                return cl.Program(self.context, *content).build(self._options, cache_dir=False)
        except cl.Error as error:  # its message has the compiler's log
            raise DeviceError(f"{self.properties.description}: {error}") from None

    def largest_group(self, kernel: Any) -> int:
        query = cl.kernel_work_group_info.WORK_GROUP_SIZE
        return int(kernel.get_work_group_info(query, self._device))

    def bind(self, kernel: Any, group_size: int, words: Words) -> Any:
        return kernel, group_size, words.data, words[1:].data

    @_translating
    def launch(self, launches: Sequence[Any], buffers: Sequence[Sequence[Any]]) -> None:
        for (kernel, size, words, record), own in zip(launches, buffers, strict=True):
            for position, buffer in enumerate(own):
                kernel.set_arg(position, buffer)
            _set_bytes(kernel, len(own), record)
            cl.enqueue_nd_range_kernel(self._queue, kernel, (words[0] * size,), (size,))

    @_translating
    def wait(self, everything: bool = False) -> None:
        self._queue.finish()
