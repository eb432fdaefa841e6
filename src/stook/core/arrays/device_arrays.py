"""Arrays on an OpenCL or CUDA device as operands and results: their states, and the launch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

from numpy import ndarray

from stook.core.arrays import ndarrays, resident
from stook.core.arrays.kind import Allocate, Call, Form, Key, Kind, Launch
from stook.core.operation import Array, DType, Shape, Spelling, View
from stook.ir import Buffer, Builder, Immediate, Step, Target
from stook.runtime.cpu.native import native
from stook.runtime.gpu.device import Device, lock, or_zeros
from stook.runtime.gpu.script import Argument, Script
from stook.runtime.program import Program


def is_immediate(array: Array) -> bool:
    """Whether it is a host scalar, which belongs to no device and is never uploaded."""
    return type(array) is ndarray and array.ndim == 0 and array.itemsize <= Immediate.BYTES


def nothing(k: Builder) -> None:
    """One group that only clears a failed call's result, where the last step cannot."""


class DeviceArrays(Kind):
    """Each operand is on this device, or is an immediate."""

    def __init__(self, device: Device) -> None:
        self.device, self.place = device, device.name

    def describe(self, spelling: Spelling, options: Any, arrays: tuple[Array, ...]) -> Key:
        layouts = [each.dtype if type(each) is ndarray else self.layout(each) for each in arrays]
        return native().describe(spelling, (options, self, *layouts), ())  # type: ignore[no-any-return]

    def layout(self, array: Array) -> tuple[Shape, Shape, DType]:
        return array._shape, array._strides, array._dtype

    def view(self, name: str, slot: int, array: Array) -> View:
        if type(array) is ndarray:
            return ndarrays.view(name, slot, array)._replace(buffer=Immediate(slot))
        return View(Buffer(slot), *self.layout(array))

    def address(self, array: Array) -> int:
        return 0 if type(array) is ndarray else array._storage.address + array._offset

    def check_out(self, name: str, out: Array) -> None:
        if isinstance(out, resident.Resident) and out._storage.is_read_only:
            raise ValueError(f"{name}: out is read-only")

    def target(self) -> Target:
        return self.device.kernels.target

    def check_room(self, name: str, what: Callable[[], str], size: int, dtype: DType) -> None:
        resident.check_storable(name, self.device, what, size, dtype)

    def allocator(
        self, form: Form, size: int, shape: Shape, strides: Shape, is_transient: bool
    ) -> Allocate:
        in_bytes = tuple([stride * form.dtype.itemsize for stride in strides])
        return resident.allocator(self.device, size, shape, in_bytes, form.dtype)

    def encode(self, name: str, program: Program, new: Sequence[View]) -> tuple[Any, list[int]]:
        # A device cannot branch without waiting.
        steps = [step for step in cast(Sequence[Step], program) if step.groups > 0]
        kernels = self.device.kernels
        with lock:
            self.device.check()
            self.device.driver.refuse_capture()  # before any module is loaded
            if any("fail" in kernels.ops(step.kernel) for step in steps):
                for view in (view for view in new if view.nbytes > 0):
                    if kernels.ops(steps[-1].kernel) & {"fail", "barrier", "has_failed"}:
                        items = steps[-1].kernel.group_size
                        steps.append(Step.of(nothing, groups=1, work=0, group_size=items))
                    steps[-1] = or_zeros(steps[-1], view.buffer, view.nbytes)
            return self.device.scripts.assemble(name, steps)

    def launcher(self, call: Call, outline: Script, words: bytes, scratch: int) -> Launch:
        device, name, own = self.device, call.spelling.name, outline.words_in(words)
        can_fail, lease = bool(outline.fallible), device.pool.allocator(scratch)
        views = call.views()[: len(call.arrays) - call.outs] if can_fail else []
        explain = functools.partial(_failure, call.spelling, call.options, views)

        def launch(operands: tuple[Array, ...], result: Array) -> int:
            results = result if type(result) is tuple else (result,)
            with lock:
                device.check()
                device.driver.refuse_capture()
                arguments, is_foreign, crosses_streams, owners = self.arguments(
                    name, operands, results, can_fail
                )
                if scratch:
                    memory = lease()
                    arguments.append((memory.memory, 0))
                if crosses_streams:
                    device.wait(everything=True)
                device.run(outline, own, arguments, explain)
                if owners:
                    device.hold(owners)
                self.mark_written(results)
                if crosses_streams:
                    device.wait(everything=True)
                if is_foreign:  # its library reads without asking us
                    device.raise_failure(is_current=True)
            return 0

        return launch

    def arguments(
        self, name: str, operands: Sequence[Array], results: Sequence[Array], can_fail: bool
    ) -> tuple[list[Argument], bool, bool, list[object]]:
        """Uploads what is out of date.

        Also says whether an array is foreign, whether one is of another stream, and what must be
        kept alive while the kernels run.
        """
        owners = []
        arguments: list[Argument] = []
        is_foreign = crosses_streams = False
        for slot, array in enumerate((*operands, *results)):
            if type(array) is ndarray:
                arguments.append(array.tobytes().ljust(Immediate.BYTES, b"\0"))
            elif not isinstance(array, resident.Resident):
                arguments.append((self.address(array), 0))
                is_foreign = True
            else:
                storage = array._storage
                if storage.holders:
                    storage.check_not_held(name)
                if storage.state == "host" and (
                    slot < len(operands) or can_fail or not resident.covers_storage(array)
                ):
                    storage.to_device()
                if storage.is_shared:
                    is_foreign = True
                    crosses_streams |= storage.order == "waited"
                    owners += [storage.owner] * (storage.order == "held")
                crosses_streams |= storage.device is not self.device
                arguments.append((storage.memory, array._offset))
        return arguments, is_foreign, crosses_streams, owners

    def mark_written(self, results: Sequence[Array]) -> None:
        for array in results:
            array._storage.written_on_device()


@functools.lru_cache(256)
def arrays_on(device: Device) -> DeviceArrays:
    return DeviceArrays(device)


def _failure(
    spelling: Spelling, options: tuple[Any, ...], operands: Sequence[View], evidence: Sequence[int]
) -> Exception:
    parameters, _ = spelling.lowered(options, [view.shaped for view in operands])
    return spelling.operation.device_failure(spelling.name, parameters, operands, evidence)
