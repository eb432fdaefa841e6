"""The suite `device`: arrays that stay on a device, element-wise work, and reductions."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import stook
from stook.bench.datasets import NDArray, uniform_ids, values
from stook.bench.harness import WrongResultError
from stook.bench.peers import Peers
from stook.bench.suite import (
    TOLERANCE,
    Case,
    Contest,
    Figure,
    Group,
    Rivals,
    Run,
    Settings,
    Suite,
    Unread,
)
from stook.runtime.gpu import registry
from stook.runtime.gpu.driver import DeviceError

SIZES = (100_000, 1000, 10_000_000)
ADAM_SIZE, RATE, BETAS, EPSILON = 10**6, 1e-3, (0.9, 0.999), 1e-8
CHAINED = 100
# Each takes a namespace with `exp`, and two arrays.
FORMULAS: dict[str, Callable[[Any, Any, Any], Any]] = {
    "a + b": lambda _, a, b: a + b,
    "a * 2.5": lambda _, a, b: a * 2.5,
    "exp(a)": lambda maths, a, b: maths.exp(a),
    "(a - b) * a + 1": lambda _, a, b: (a - b) * a + 1,
}
LINES = [((1000, 1000), 1), ((1000, 1000), 0), ((100_000, 10), 1), ((10**7,), 0), ((32, 50_000), 1)]


def suite(settings: Settings) -> Suite:
    """Without `--device`, the device cases take the first OpenCL device, if there is one."""
    peers = settings.peers
    device = peers.device if peers.device != "cpu" else first_opencl(peers)
    adam = [
        Case(f"Adam, {ADAM_SIZE} elements, against {rival}", _adam, peers, rival)
        for rival in ("NumPy", "PyTorch")[: 1 + bool(peers.torch)]
    ]
    on_device = [
        Case(f"{name}, {size} elements", _against_its_own, peers, device, name, size)
        for size in settings.some(SIZES)
        for name in [*settings.some(list(FORMULAS)), "take"]
    ]
    lines = [
        Case(f"{name} of {shape} along {axis}", _line, peers, name, shape, axis)
        for shape, axis in settings.some(LINES)
        for name in ("sum", "max", "argmax", "softmax")
    ]
    groups = [
        Group(f"Element-wise work and take on {device}", on_device if device else ()),
        Group("A fused Adam update", adam),
        Group("Reductions and softmax", lines),
    ]
    return Suite(groups, {"transfers": partial(_transfers, device)} if device else {})


def first_opencl(peers: Peers) -> str | None:
    try:
        registry.open_device("bench", "opencl")
    except DeviceError:
        peers.missing.append("an OpenCL device")
        return None
    return "opencl"


def _transfers(device: str) -> list[Figure]:
    x, y, before = values(500, 500), values(500, 500)[::-1] / 64 + 1, stook.stats()
    a, b = (stook.asarray(array, device=device) for array in (x, y))
    for turn in range(CHAINED):
        step = (operator.add, operator.sub, operator.mul)[turn % 3]
        a, x = step(a, b), step(x, y)
    if not np.array_equal(a, x):
        raise WrongResultError("stook gave a wrong result for the chained operations")
    after = stook.stats()
    moved = f"{after.uploads - before.uploads} up, {after.downloads - before.downloads} down"
    return [Figure(f"{CHAINED} chained operations on {device}, then a read", moved)]


def _against_its_own(peers: Peers, device: str, name: str, size: int) -> Contest:
    """The peer is the device's own array library. Both sides wait for the result."""
    arrays = values(size), uniform_ids(size, size) if name == "take" else values(size)[::-1].copy()
    formula = FORMULAS.get(name, lambda library, a, b: library.take(a, b))
    rivals: dict[str, Run] = {}
    if peers.on_cuda:
        rivals["PyTorch"] = partial(formula, peers.torch, *peers.tensors(*arrays))
    elif device.startswith("opencl"):
        from pyopencl import array, clmath

        queue, _, operands = on_pyopencl(peers, device, *arrays)
        library = array if name == "take" else clmath
        rivals["pyopencl.array"] = finishing(queue, partial(formula, library, *operands))
    ours = waiting(device, partial(formula, stook), arrays)
    return Contest(formula(np, *arrays), ours, rivals, TOLERANCE)


def waiting(device: str, function: Callable[..., Any], arrays: tuple[NDArray, ...]) -> Run:
    """`function` of the arrays, which are already on the device, and the wait for its end."""
    operands = [stook.asarray(array, device=device) for array in arrays]

    def run() -> Any:
        result = function(*operands)
        stook.synchronize(device)
        return result

    return run


def on_pyopencl(peers: Peers, device: str, *arrays: NDArray) -> tuple[Any, Any, list[Any]]:
    """Its queue, a memory pool, which is not its default, and the arrays in that."""
    from pyopencl import array, tools

    queue = peers.opencl_queue(device)
    pool = tools.MemoryPool(tools.ImmediateAllocator(queue))
    return queue, pool, [array.to_device(queue, each, allocator=pool) for each in arrays]


def finishing(queue: Any, function: Run) -> Run:
    def run() -> Any:
        result = function()
        queue.finish()
        return Unread(result.get)

    return run


def _adam_step(w: Any, g: Any, m: Any, v: Any, rate: float, root: float) -> tuple[Any, Any, Any]:
    m = m + (1 - BETAS[0]) * (g - m)
    v = BETAS[1] * v + (1 - BETAS[1]) * g * g
    return w - rate * m / (stook.sqrt(v) * root + EPSILON), m, v


def _adam(peers: Peers, rival: str) -> Contest:
    """Everyone updates a state of their own in place; the first step is the one that is checked."""

    def new_state() -> list[NDArray]:
        weights = values(ADAM_SIZE).copy()
        return [weights, weights[::-1].copy(), np.zeros_like(weights), np.zeros_like(weights)]

    def corrections() -> Iterator[tuple[float, float]]:
        for step in itertools.count(1):
            yield RATE / (1 - BETAS[0] ** step), (1 - BETAS[1] ** step) ** -0.5

    fused, (w, g, m, v), ours = stook.fuse(_adam_step), peers.ours(*new_state()), corrections()

    def with_numpy(state: list[NDArray], steps: Iterator[tuple[float, float]]) -> NDArray:
        (w, g, m, v, spare), (rate, root) = state, next(steps)
        m += np.multiply(np.subtract(g, m, spare), 1 - BETAS[0], spare)
        v *= BETAS[1]
        v += np.multiply(np.multiply(g, g, spare), 1 - BETAS[1], spare)
        np.add(np.multiply(np.sqrt(v, spare), root / rate, spare), EPSILON / rate, spare)
        w -= np.divide(m, spare, spare)
        return w

    def in_numpy() -> Run:
        return partial(with_numpy, [*new_state(), np.empty(ADAM_SIZE, np.float32)], corrections())

    run, expected = in_numpy(), in_numpy()()
    if rival == "PyTorch":
        tw, *rest = peers.tensors(*new_state())
        count, lists = tw.new_zeros(()), [[tensor] for tensor in (tw, *rest)]
        options = {"lr": RATE, "beta1": BETAS[0], "beta2": BETAS[1], "eps": EPSILON}
        options |= {"weight_decay": 0.0, "amsgrad": False, "maximize": False}

        def run() -> Any:  # the operator itself, without the optimiser's Python
            peers.torch._fused_adam_(*lists, [], [count.add_(1)], **options)
            return tw

    step = partial(fused, w, g, m, v, out=(w, m, v))
    return Contest(expected, lambda: step(*next(ours))[0], {rival: run}, 1e-6)


def _line(peers: Peers, name: str, shape: tuple[int, ...], axis: int) -> Contest:
    return line(peers, name, values(*shape), axis)


def line(peers: Peers, name: str, x: NDArray, axis: int) -> Contest:
    def softmax(x: NDArray, axis: int) -> Any:
        powers = np.exp(x - x.max(axis, keepdims=True))
        return np.divide(powers, powers.sum(axis, keepdims=True), powers)

    rivals = Rivals(peers, x)
    rivals.numpy("NumPy", partial(getattr(np, name, softmax), axis=axis))
    if name == "sum" and x.ndim == 2:
        rivals.numpy("np.einsum", partial(np.einsum, "ij->" + "ji"[axis]))
    rivals.torch("PyTorch", operator.methodcaller("amax" if name == "max" else name, axis))
    rivals.jax(lambda jnp, x: getattr(jnp, name, peers.jax.nn.softmax)(x, axis))
    tolerance = 0 if name in ("max", "argmax") else 10 * TOLERANCE
    return rivals.against(partial(getattr(stook, name), axis=axis), tolerance)
