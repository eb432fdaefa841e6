"""New arrays of a caller's kind, for operations that are given their results as `out`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from stook.core import intake, ndarrays, resident
from stook.core.dispatch import invoke, layouts_of
from stook.core.operation import Array, Shape, Shaped, Spelling, View
from stook.core.prepared import check_fits, look_up, lower, lower_once, prepare, remember
from stook.core.resident import Resident
from stook.ir import Buffer
from stook.runtime.gpu.device import Device, lock


def empty_on(name: str, device: Device | None, shaped: Shaped, order: Shape | None = None) -> Array:
    """A `stook.Array`."""
    key = ["empty", device, shaped, order]
    allocate: Callable[[], Array] | None = look_up(key)
    if allocate is None:
        layout = View.dense(Buffer(0), *shaped, order)
        check_fits(name, layout, device)
        allocate = resident.allocator(device, layout) if device else ndarrays.allocator(layout)
        remember(tuple(key), allocate)
    if device is None:
        return resident.on_cpu(allocate())
    with lock:
        device.check()
        return allocate()


def empty_like(name: str, model: Array, shaped: Shaped) -> Array:
    """Of the kind that `model`, an array from `intake.as_array`, is, and on its device."""
    if isinstance(model, Resident):
        return empty_on(name, model._storage.device, shaped)
    is_tensor = intake.is_tensor(model)
    if is_tensor and not (model.is_cpu and intake.tensor_support().has_memory(model)):
        return model.new_empty(shaped.shape, dtype=intake.tensor_support().to_torch(shaped.dtype))
    key = ["empty", is_tensor, shaped]
    allocate: Callable[[], Array] | None = look_up(key)
    if allocate is None:
        layout = View.dense(Buffer(0), *shaped)
        check_fits(name, layout, None)
        allocate = (intake.tensor_calls().tensor_memory if is_tensor else ndarrays).allocator(
            layout
        )
        remember(tuple(key), allocate)
    return allocate()


def new_results(
    spelling: Spelling, options: tuple[Any, ...], operands: Sequence[Array]
) -> tuple[Array, ...]:
    """Room for all the results of a call, on arrays from `intake.as_array`."""
    name, data = spelling.name, operands[: spelling.operation.data_operands]
    shaped = tuple(Shaped(tuple(array.shape), intake.dtype_of(name, array)) for array in operands)
    _, results = lower_once(spelling, options, shaped)
    model = max(
        data, key=lambda a: (intake.is_tensor(a), intake.is_on_device(a), isinstance(a, Resident))
    )
    return tuple(empty_like(name, model, result) for result in results)


def all_results(
    spelling: Spelling, options: tuple[Any, ...], operands: tuple[Array, ...]
) -> Sequence[Array]:
    """New results of an operation that has several. Being new, they overlap nothing."""
    layouts = layouts_of(operands)
    if layouts is None:
        room = new_results(spelling, options, operands)
        return invoke(spelling, options, operands, room)  # type: ignore[no-any-return]
    key = ["all results", spelling, options, layouts]
    if (prepared := look_up(key)) is None:
        views = [ndarrays.view(spelling.name, slot, array) for slot, array in enumerate(operands)]
        _, shapes = lower(spelling, options, [Shaped(view.shape, view.dtype) for view in views])
        outs = [View.dense(Buffer(slot), *each) for slot, each in enumerate(shapes, len(views))]
        for out in outs:
            check_fits(spelling.name, out, None)
        prepared = prepare(spelling, options, views, outs=outs), [*map(ndarrays.allocator, outs)]
        remember(tuple(key), prepared)
    call, allocators = prepared
    results = [allocate() for allocate in allocators]
    if call.run(*operands, *results):
        raise spelling.operation.failure(spelling.name, call.parameters, operands)
    return results
