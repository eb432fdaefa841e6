"""CUDA C to machine code, which needs no GPU."""

from __future__ import annotations

from stook.runtime.gpu.driver import DeviceError

try:
    from cuda.bindings import nvrtc
    from cuda.core import Program, ProgramOptions
except ImportError as error:
    raise DeviceError(
        "CUDA needs cuda.core and NVRTC: install stook with its [cuda] extra, "
        f"or [cuda12] for a CUDA 12 driver ({error})"
    ) from error


def version() -> tuple[int, int]:
    _, major, minor = nvrtc.nvrtcVersion()
    return major, minor


def compile_cuda(source: str, architecture: int) -> bytes:
    """A cubin, or PTX for the driver to finish if the GPU is newer than NVRTC."""
    _, known = nvrtc.nvrtcGetSupportedArchs()
    older = [each for each in known if each <= architecture]
    if not older:
        raise DeviceError(
            f"NVRTC {version()[0]} cannot compile for sm_{architecture}: "
            "install stook with its [cuda12] extra"
        )
    kind, prefix = ("cubin", "sm") if architecture in known else ("ptx", "compute")
    # Only `multiply_add` may fuse, as on the other back ends.
    options = ProgramOptions(arch=f"{prefix}_{max(older)}", fma=False)
    try:
        return bytes(Program(source, "c++", options).compile(kind).code)
    except Exception as error:  # cuda.core's own class is private; the message has the log
        raise DeviceError(f"NVRTC failed: {error}") from None
