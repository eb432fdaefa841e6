"""Finds devices, and opens them by name."""

from __future__ import annotations

import contextlib
import importlib
import re
from collections.abc import Callable, Iterator
from typing import Any

from stook.ir import I32, Address, Buffer, Builder, Step
from stook.runtime import locks, signals
from stook.runtime.gpu.device import Device, forked_error, generation, lock
from stook.runtime.gpu.driver import DeviceError, Driver

BACK_ENDS = ("opencl", "cuda")
MAX_STREAMS = 64  # each has a pool; PyTorch hands out 32 of each priority
# Two names of the legacy default stream, and that of the per-thread one. The last is another queue
# in each thread, but the legacy stream is ordered with all of those, and so serves for them.
OUR_STREAMS = (0, 1, 2)
_NAME = re.compile(r"(cpu|opencl|cuda)(?::([0-9]{1,4}))?")


class _BackEnd:
    """Devices are opened only as far as the one that is asked for."""

    def __init__(self, kind: str) -> None:
        self.kind, self.generation = kind, generation()
        self.opened: list[Device] = []
        self.refusals: list[Exception] = []
        self.is_loaded, self.advice = False, ""
        self._unopened = enumerate(self._find_drivers())

    def devices(self) -> Iterator[Device]:
        if self.is_loaded and self.generation != generation():
            raise forked_error(self.kind)
        count = 0
        while count < len(self.opened) or self._open_next():
            yield self.opened[count]
            count += 1

    @signals.deferred()  # the search cannot be resumed after an interrupt
    def _open_next(self) -> bool:
        for index, open_driver in self._unopened:
            number = index if self.kind == "cuda" else len(self.opened)  # as PyTorch numbers them
            with self._noting_refusal():
                device = Device(f"{self.kind}:{number}" if number else self.kind, open_driver())
                if self.kind == "opencl":  # an old PoCL lists a processor that it cannot build for
                    device.kernels.get("probe", Step.of(probe, Buffer(0), groups=1, work=0).kernel)
                self.opened.append(device)
                return True
        return False

    def _find_drivers(self) -> Iterator[Callable[[], Driver]]:
        with self._noting_refusal():
            module = importlib.import_module(f"stook.runtime.gpu.{self.kind}")
            self.is_loaded, self.advice = True, f"; {module.ADVICE}"
            yield from module.find_drivers()

    @contextlib.contextmanager
    def _noting_refusal(self) -> Iterator[None]:
        """A broken library may raise anything, and must not take the other back ends with it."""
        try:
            yield
        except Exception as error:
            self.refusals.append(error)


def probe(k: Builder, out: Address) -> None:
    out.of(I32)[0] = 1


_back_ends: dict[str, _BackEnd] = {}
_named: dict[str, Device | None] = {"cpu": None}
_streams: dict[tuple[Device, int], Device] = {}


def _back_end(kind: str) -> _BackEnd:
    if kind not in _back_ends:
        _back_ends[kind] = _BackEnd(kind)
    return _back_ends[kind]


def open_device(operation: str, name: Any) -> Device | None:
    """None for the CPU."""
    if not isinstance(name, str):
        if type(name).__name__ != "device":  # PyTorch's prints as our names do
            raise TypeError(f"{operation}: device must be a name such as 'cuda', not {name!r}")
        name = str(name)
    if name not in _named:
        with lock:
            _named[name] = _find(operation, name)
    device = _named[name]
    if device is not None:
        device.check()
    return device


def open_cuda(operation: str, index: int) -> Device:
    device = open_device(operation, f"cuda:{index}")
    assert device is not None
    return device


def _find(operation: str, name: str) -> Device | None:
    match = _NAME.fullmatch(name)
    if match is None or (match[1] == "cpu" and int(match[2] or 0)):
        raise ValueError(
            f"{operation}: device is {name!r}, but must be 'cpu', 'opencl' or 'cuda', "
            "or a numbered one such as 'cuda:1'"
        )
    if match[1] == "cpu":
        return None
    back_end = _back_end(match[1])
    for device in back_end.devices():
        if int(device.name.partition(":")[2] or 0) == int(match[2] or 0):
            return device
    causes = [str(e) if isinstance(e, DeviceError) else repr(e) for e in back_end.refusals]
    if back_end.opened:
        names = ", ".join(repr(device.name) for device in back_end.opened)
        problem = f"{operation}: there is no device {name!r}; of its kind there are {names}"
        raise ValueError("\n".join([problem, *causes]))
    problem = f"{operation}: no working {match[1]} device was found{back_end.advice}"
    raise DeviceError("\n".join([problem, *causes])) from next(iter(back_end.refusals), None)


def all_devices() -> list[Device]:
    """Opens every device that works."""
    found: list[Device] = []
    with lock:
        for kind in BACK_ENDS:
            with contextlib.suppress(DeviceError):  # it was opened before a fork
                found += _back_end(kind).devices()
    return found


def on_stream(device: Device, stream: int, owner: object = None) -> Device:
    """The same GPU, with work queued on a stream that another library owns."""
    if stream in OUR_STREAMS:
        return device
    key = (device, stream)
    with lock:
        if key not in _streams:
            if len(_streams) >= MAX_STREAMS:
                oldest = _streams.pop(next(iter(_streams)))
                oldest.wait()
                oldest.pool.clear()
                oldest.raise_failure()
            driver = device.driver.on_stream(stream, owner)  # type: ignore[attr-defined]
            _streams[key] = Device(device.name, driver, home=device)
        return _streams[key]


def gpu_holding(operation: str, address: int) -> int:
    """The index of the CUDA device that some memory is on."""
    with lock:
        first = next(_back_end("cuda").devices(), None) or _find(operation, "cuda")
        return first.driver.gpu_holding(operation, address)  # type: ignore[union-attr, no-any-return]


def is_stream(device: Device, stream: int) -> bool:
    return device is (device.home if stream in OUR_STREAMS else _streams.get((device.home, stream)))


def in_use() -> list[Device]:
    """The queues that this process has opened."""
    opened = [device for back_end in _back_ends.values() for device in back_end.opened]
    return [device for device in (*opened, *_streams.values()) if device.is_usable]


def clear_pools() -> None:
    with lock:
        for device in in_use():
            device.pool.clear()


def _finish_opencl_work() -> None:
    """PoCL builds and loads kernels on its own threads. A child that is forked meanwhile finds the
    dynamic loader half updated, and cannot look up symbols in libraries that it opens."""
    for device in in_use():
        if device.name.startswith("opencl"):
            with contextlib.suppress(DeviceError, MemoryError):
                device.driver.wait()


locks.on_pause.append(_finish_opencl_work)
