"""Listing the devices, and waiting for them."""

from __future__ import annotations

from stook.runtime.gpu import registry
from stook.runtime.gpu.device import lock


def devices() -> list[str]:
    """The names of the devices that work here. The first of a kind has no number.

    >>> stook.devices()[0]
    'cpu'
    """
    return ["cpu", *(device.name for device in registry.all_devices())]


def synchronize(device: str | None = None) -> None:
    """Wait for the work on one device, or on all, and raise the error of any that has failed."""
    chosen = None if device is None else registry.open_device("synchronize", device)
    with lock:
        queues = [queue for queue in registry.in_use() if device is None or queue.home is chosen]
        for queue in queues:
            queue.wait()
        for queue in queues:
            queue.raise_failure()
