"""Traced functions to machine code in this process, by way of the disk cache."""

from __future__ import annotations

import ctypes
import functools
import itertools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from stook.codegen.llvm import print_llvm
from stook.ir import Function, Kernel, Target
from stook.runtime import disk_cache
from stook.runtime.cpu.llvm_library import llvm, lock, uses_llvm
from stook.runtime.cpu.targets import host_target

# Kernels spell out their own vectors and unrolling; LLVM's would only cost compile time.
_PASSES = {"loop_vectorization": False, "slp_vectorization": False, "loop_unrolling": False}
_SPEED_LEVEL = 2

_addresses: dict[Kernel, int] = {}
_library_ids = itertools.count()
compilations = 0


def kernel_address(kernel: Kernel) -> int:
    address = _addresses.get(kernel)
    if address is None:
        with lock:
            if kernel not in _addresses:
                (_addresses[kernel],) = load([kernel.trace(host_target())])
            address = _addresses[kernel]
    return address


@uses_llvm
def load(functions: Sequence[Function], imports: Mapping[str, int] | None = None) -> list[int]:
    """The addresses of `functions`, valid for the life of the process."""
    global compilations
    target = host_target()
    source = print_llvm(functions, target)
    versions = (llvm().llvm_version_info, sys.modules["llvmlite"].__version__)
    name = disk_cache.entry_name(source, repr((target, versions, _PASSES, _SPEED_LEVEL)))
    code = disk_cache.load(name)
    if code is None:
        code = _machine(target).emit_object(_optimise(source, target))
        compilations += 1
        disk_cache.store(name, code)
    library = llvm().JITLibraryBuilder().add_object_img(code).add_current_process()
    for symbol, address in (imports or {}).items():
        library.import_symbol(symbol, address)
    for function in functions:
        library.export_symbol(function.name)
    tracker = keep_forever(library.link(_linker(), f"stook{next(_library_ids)}"))
    return [tracker[function.name] for function in functions]


@uses_llvm
def assembly(function: Function, target: Target) -> str:
    """What `function` compiles to, for this processor or any other."""
    module = _optimise(print_llvm([function], target), target)
    return str(_machine(target).emit_assembly(module))


def keep_forever(thing: Any) -> Any:
    """Leak `thing`: workers still run in its memory while the interpreter shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
    return thing


def _optimise(source: str, target: Target) -> Any:
    machine = _machine(target)
    module = llvm().parse_assembly(source)
    module.data_layout = str(machine.target_data)
    module.verify()
    options = llvm().create_pipeline_tuning_options(speed_level=_SPEED_LEVEL)
    for option, enabled in _PASSES.items():
        setattr(options, option, enabled)
    passes = llvm().create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


@functools.cache
def _machine(target: Target) -> Any:
    family = llvm().Target.from_triple(target.triple)
    return family.create_target_machine(
        target.cpu, target.features, opt=_SPEED_LEVEL, reloc="pic", codemodel="small"
    )


@functools.cache
def _linker() -> Any:
    # ORC, because it raises on a missing symbol or a cut object, where MCJIT crashes.
    # JITLink, because the older linker may put code and its constants gigabytes apart, and abort.
    return keep_forever(llvm().create_lljit_compiler(use_jit_link=True))
