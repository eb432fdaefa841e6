"""The CUDA back end: NVRTC compiles, and the driver's own interface does the rest.

Making a context current would switch the thread's GPU under PyTorch and CuPy. We push the primary
context, which they share, around each call instead.
"""

from __future__ import annotations

import copy
import ctypes
import functools
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from stook.codegen.c_dialects import CUDA
from stook.runtime.gpu.driver import STAGED_BYTES, Bytes, DeviceError, Driver, Properties, Words

_EXTRAS = "install stook with its [cuda] extra, or [cuda12] for a CUDA 12 driver"

try:
    from cuda.bindings import driver as cu
    from cuda.bindings import nvrtc
except ImportError as error:
    raise DeviceError(f"CUDA needs cuda-bindings: {_EXTRAS} ({error})") from error

ADVICE = "check that nvidia-smi lists a GPU"
DEFAULT_STREAM = 0  # the legacy one, where PyTorch and CuPy also start
_ARGUMENT_BYTES = 4096
_CAPTURED = "stook's calls cannot be captured in a CUDA graph"
_CAUSES = {
    "CUDA_ERROR_NO_DEVICE": "the driver sees no GPU; CUDA_VISIBLE_DEVICES may hide it",
    "CUDA_ERROR_STUB_LIBRARY": "libcuda is the toolkit's stub; take it off LD_LIBRARY_PATH",
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": "the driver and its kernel module differ; reboot",
    "CUDA_ERROR_NOT_INITIALIZED": "CUDA was used before a fork; start workers with 'spawn'",
    "CUDA_ERROR_STREAM_CAPTURE_IMPLICIT": _CAPTURED,
}


def find_drivers() -> Iterator[Callable[[], Driver]]:
    try:
        outcome = cu.cuInit(0)
    except RuntimeError as error:  # how the bindings say that there is no libcuda
        raise DeviceError(f"install NVIDIA's driver ({error})") from error
    _checked(outcome)
    for index in range(_checked(cu.cuDeviceGetCount())):
        yield functools.partial(CudaDriver, index)


def _checked(outcome: Sequence[Any]) -> Any:
    code = outcome[0]
    if not code:
        return outcome[-1]
    if code == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError("the GPU is out of memory")
    cause = f": {_CAUSES[code.name]}" if code.name in _CAUSES else ""
    raise DeviceError(f"CUDA failed with {code.name}{cause}")


def nvrtc_version() -> tuple[int, int]:
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError as error:
        raise DeviceError(f"NVRTC is missing: {_EXTRAS} ({error})") from error
    return major, minor


def _driver_version() -> tuple[int, int]:
    return divmod(int(_checked(cu.cuDriverGetVersion())) // 10, 100)


def _check_versions(architecture: int) -> None:
    """A cubin needs a driver of NVRTC's major version, and PTX one of its minor version too."""
    compiler, known = nvrtc_version(), nvrtc.nvrtcGetSupportedArchs()[1]
    driver = _driver_version()
    name = "NVRTC {}.{}".format(*compiler)
    if architecture < min(known):
        raise DeviceError(
            f"{name} cannot compile for sm_{architecture}: install stook with its [cuda12] extra"
        )
    if driver < (compiler[0], 0 if architecture in known else compiler[1]):
        raise DeviceError(
            f"a driver for CUDA {driver[0]}.{driver[1]} cannot load what {name} compiles: "
            f"update the driver, or {_EXTRAS}"
        )


def compile_cuda(source: str, architecture: int, *more: bytes) -> bytes:
    """A cubin, or PTX for the driver to finish if the GPU is newer than NVRTC. It needs no GPU."""
    _, known = nvrtc.nvrtcGetSupportedArchs()
    nearest = max(each for each in known if each <= architecture)
    kind, prefix = ("CUBIN", "sm") if architecture == nearest else ("PTX", "compute")
    # Only `multiply_add` may fuse, as on the other back ends.
    options = [f"--gpu-architecture={prefix}_{nearest}".encode(), b"--fmad=false", *more]
    options.append(b"--diag-suppress=177")  # unused variables would bury an error in the log
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"stook.cu", 0, [], [])
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            raise DeviceError(f"NVRTC failed: {_output(program, 'ProgramLog').decode()}")
        return _output(program, kind)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _output(program: Any, kind: str) -> bytes:
    content = bytearray(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)[1])
    getattr(nvrtc, f"nvrtcGet{kind}")(program, content)
    return bytes(content)


class CudaDriver(Driver):
    dialect = CUDA
    _owner: object = None

    def __init__(self, index: int) -> None:
        self._device, self._context = _checked(cu.cuDeviceGet(index)), None
        self._stream, self._is_borrowed = cu.CUstream(DEFAULT_STREAM), False
        major, minor = (
            _checked(cu.cuDeviceGetAttribute(getattr(cu.CUdevice_attribute, name), self._device))
            for name in (f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{p}" for p in ("MAJOR", "MINOR"))
        )
        self._architecture = 10 * major + minor
        _check_versions(self._architecture)
        name = _checked(cu.cuDeviceGetName(256, self._device)).split(b"\0")[0].decode()
        memory = _checked(cu.cuDeviceTotalMem(self._device))
        identity = "sm_{}, CUDA {}.{}, NVRTC {}.{}".format(
            self._architecture, *_driver_version(), *nvrtc_version()
        )
        self.properties = Properties(name, identity, memory, memory, _ARGUMENT_BYTES, 1024, True)

    def on_stream(self, stream: int, owner: object) -> CudaDriver:
        """CuPy destroys a stream along with its object, so that `owner` is kept."""
        other = copy.copy(self)
        other._stream, other._is_borrowed, other._owner = cu.CUstream(stream), True, owner
        return other

    def gpu_holding(self, name: str, address: int) -> int:
        ordinal = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        code, index = cu.cuPointerGetAttribute(ordinal, address)
        if code:
            raise ValueError(f"{name}: an array's address is not in a GPU's memory ({code.name})")
        return int(index)

    def _enter(self) -> None:
        if self._context is None:  # it costs a GPU hundreds of megabytes, so listing makes none
            self._context = _checked(cu.cuDevicePrimaryCtxRetain(self._device))
        _checked(cu.cuCtxPushCurrent(self._context))

    def _call(self, function: Any, *arguments: Any) -> Any:
        self._enter()
        try:
            return _checked(function(*arguments))
        finally:
            cu.cuCtxPopCurrent()

    def refuse_capture(self) -> None:
        """A graph would go on using pooled memory. Asking leaves the capture valid."""
        if self._call(cu.cuStreamIsCapturing, self._stream):
            raise DeviceError(_CAPTURED)

    def marker(self) -> Callable[[], bool]:
        events = [self._call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)]
        self._call(cu.cuEventRecord, events[0], self._stream)

        def has_passed() -> bool:
            if events and cu.cuEventQuery(events[0])[0] != cu.CUresult.CUDA_ERROR_NOT_READY:
                cu.cuEventDestroy(events.pop())
            return not events

        return has_passed

    def allocate(self, size: int) -> int:
        self.refuse_capture()
        return int(self._call(cu.cuMemAlloc, size))

    def free(self, memory: int) -> None:
        self.wait(everything=True)
        self._call(cu.cuMemFree, memory)

    def upload(self, memory: int, source: Bytes) -> None:
        self.refuse_capture()
        # From pageable memory this returns once the driver has taken its copy. A caller's may be
        # pinned, and would be read later.
        is_small = source.size <= STAGED_BYTES
        source = source.copy() if is_small else source
        self._call(cu.cuMemcpyHtoDAsync, memory, source.ctypes.data, source.size, self._stream)
        if not is_small:
            self._call(cu.cuStreamSynchronize, self._stream)

    def download(self, target: Bytes, memory: int) -> None:
        self._call(cu.cuMemcpyDtoHAsync, target.ctypes.data, memory, target.size, self._stream)
        self._call(cu.cuStreamSynchronize, self._stream)

    def new_alarm(self) -> ctypes.c_int64:
        alarm = ctypes.c_int64.from_address(int(self._call(cu.cuMemAllocHost, 8)))
        alarm.value = 0
        return alarm

    def compile(self, source: str) -> bytes:
        return compile_cuda(source, self._architecture)

    def load(self, binary: bytes, name: str) -> Any:
        module = self._call(cu.cuModuleLoadData, binary + b"\0")  # PTX is a C string
        return self._call(cu.cuModuleGetFunction, module, name.encode())

    def bind(self, kernel: Any, group_size: int, words: Words) -> Any:
        parameters = array("Q", [words[1:].ctypes.data])  # the address of each: here, of one
        return kernel, group_size, words.data, parameters.buffer_info()[0], parameters

    def launch(self, launches: Sequence[Any], buffers: Sequence[Sequence[Any]]) -> None:
        self._enter()
        try:
            for kernel, size, words, given, _ in launches:
                _checked(
                    cu.cuLaunchKernel(kernel, words[0], 1, 1, size, 1, 1, 0, self._stream, given, 0)
                )
        finally:
            cu.cuCtxPopCurrent()

    def wait(self, everything: bool = False) -> None:
        if everything or self._is_borrowed:  # its owner may have destroyed the stream
            self._call(cu.cuCtxSynchronize)
        else:
            self.finish()

    def finish(self) -> None:
        self._call(cu.cuStreamSynchronize, self._stream)
