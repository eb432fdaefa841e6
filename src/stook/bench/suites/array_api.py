"""The suite `array_api`: the standard's functions beside NumPy's own, and beside pyopencl's."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import stook
from stook.bench.datasets import NDArray
from stook.bench.peers import OPENBLAS, Peers
from stook.bench.suite import SUM_TOLERANCE, Case, Contest, Group, Settings, Suite
from stook.bench.suites.device import finishing, first_opencl, on_pyopencl, waiting

SIDE, SMALL = 1000, 100
# Each takes the namespace and two square matrices of numbers between 0 and 1.
Function = Callable[[Any, Any, Any], Any]

_UNARY = "acos asin asinh atan atanh ceil cos cosh expm1 floor isfinite isinf isnan log10 log1p"
_UNARY += " log2 logical_not reciprocal round sign signbit sin sinh square tan trunc"
_BINARY = "atan2 copysign hypot logaddexp logical_and nextafter"
_ALONG = "argmin count_nonzero cumulative_sum diff prod std"


def _calling(name: str, arity: int, **options: Any) -> Function:
    return lambda xp, *arrays: getattr(xp, name)(*arrays[:arity], **options)


ELEMENTWISE: dict[str, Function] = {
    **{name: _calling(name, 1) for name in _UNARY.split()},
    **{name: _calling(name, 2) for name in _BINARY.split()},
    "acosh": lambda xp, a, b: xp.acosh(a + 1),
    "clip": _calling("clip", 1, min=0.25, max=0.75),
}
OTHERS: dict[str, Function] = {
    **{f"{n} along {axis}": _calling(n, 1, axis=axis) for n in _ALONG.split() for axis in (0, 1)},
    "cumulative_sum, flat": lambda xp, a, b: xp.cumulative_sum(xp.reshape(a, (-1,))),
    "cumulative_prod": lambda xp, a, b: xp.cumulative_prod(1 + (a - b) / 64, axis=1),
    "var, flat": _calling("var", 1),
    "all(a > 0)": lambda xp, a, b: xp.all(a > 0),
    "any(a > 1) along 0": lambda xp, a, b: xp.any(a > 1, axis=0),
    "nonzero(a > b)": lambda xp, a, b: xp.nonzero(a > b),
    "searchsorted": lambda xp, a, b: xp.searchsorted(xp.sort(a[0]), b),
    "unique_values": _calling("unique_values", 1),
    "unique_counts, 100 values": lambda xp, a, b: xp.unique_counts(xp.floor(100 * a)),
    "unique_all": _calling("unique_all", 1),
    "repeat": lambda xp, a, b: xp.repeat(a[:, ::2], 2, axis=1),
    "repeat by counts": lambda xp, a, b: xp.repeat(a, xp.astype(3 * b, xp.int64).reshape(-1)),
    "tile": lambda xp, a, b: xp.tile(a[:100, :100], (10, 10)),
    "roll": _calling("roll", 1, shift=7, axis=1),
    "stack": lambda xp, a, b: xp.stack([a, b], axis=-1),
    "tril": _calling("tril", 1),
    "vecdot": _calling("vecdot", 2),
    "tensordot": _calling("tensordot", 2),
    "eye": lambda xp, a, b: xp.eye(SIDE, dtype=a.dtype),
    "linspace": lambda xp, a, b: xp.linspace(0, 1, SIDE * SIDE, dtype=a.dtype),
    "meshgrid": lambda xp, a, b: tuple(xp.meshgrid(a[0], b[0])),
}
# NumPy's default sorts are not stable, and ours always are.
SORTS: dict[str, Function] = {
    "sort, flat": lambda xp, a, b: xp.sort(xp.reshape(a, (-1,)), stable=False),
    "sort of rows": _calling("sort", 1, stable=False),
    "stable argsort, flat": lambda xp, a, b: xp.argsort(xp.reshape(a, (-1,)), stable=True),
    "stable argsort of rows": _calling("argsort", 1, stable=True),
}
CHAINS: dict[str, Function] = {
    "4 operators": lambda xp, a, b: (a - b) * a / 2 + 1,
    "a softmax in 5 calls": lambda xp, a, b: (e := xp.exp(a - xp.max(a))) / xp.sum(e),
    "a z-score in 4 calls": lambda xp, a, b: (a - xp.mean(a)) / xp.std(a),
}


def suite(settings: Settings) -> Suite:
    peers, opencl = settings.peers, first_opencl(settings.peers)

    def cases(table: dict[str, Function], shape: tuple[int, ...] = (SIDE, SIDE)) -> list[Case]:
        return [
            Case(f"{name}, {dtype}", _against_numpy, peers, table[name], shape, dtype)
            for dtype in settings.some(["float64", "float32"])
            for name in settings.some(list(table))
        ]

    # pyopencl writes its reductions, scans and sorts with Mako.
    names = _ON_OPENCL if opencl and peers.load("mako") else _ON_OPENCL[:_MATHS] if opencl else []
    on_opencl = [Case(f"{n} on OpenCL", _against_pyopencl, peers, n) for n in settings.some(names)]
    return Suite(
        [
            Group("Element-wise functions of a million elements", cases(ELEMENTWISE)),
            Group("Other functions of a million elements", cases(OTHERS)),
            Group("Sorting a million elements", cases(SORTS)),
            Group(f"Chains of calls on {SMALL} elements", cases(CHAINS, (SMALL,))),
            Group("A million elements, against pyopencl", on_opencl),
        ]
    )


def _operands(shape: tuple[int, ...], dtype: str) -> tuple[NDArray, ...]:
    return tuple(np.random.default_rng(0).uniform(0.001, 0.999, (2, *shape)).astype(dtype))


def _against_numpy(peers: Peers, function: Function, shape: tuple[int, ...], dtype: str) -> Contest:
    arrays = _operands(shape, dtype)
    theirs = partial(function, np, *arrays)
    ours = partial(
        function, stook.array_api, *(stook.asarray(a, device=peers.device) for a in arrays)
    )
    # Under this name the harness lets its threads stop spinning, and also tries it on one.
    peer = OPENBLAS if function in (OTHERS["vecdot"], OTHERS["tensordot"]) else "NumPy"
    expected = theirs()
    is_exact = np.asarray(expected[0] if isinstance(expected, tuple) else expected).dtype == bool
    return Contest(expected, ours, {peer: theirs}, 0 if is_exact else SUM_TOLERANCE)


_ON_OPENCL = ["sin", "atan", "log1p", "cosh", "floor", "cumulative_sum", "all", "nonzero", "sort"]
_MATHS = 5  # the first of those


def _against_pyopencl(peers: Peers, name: str) -> Contest:
    """Its sort takes only integers."""
    from pyopencl import array, clmath

    x, _ = _operands((SIDE * SIDE,), "float32")
    if name in ("all", "nonzero", "sort"):
        x = (x * 2**31 if name == "sort" else x > 0.5 * (name == "nonzero")).astype(np.int32)
    queue, pool, (own,) = on_pyopencl(peers, "opencl", x)
    rival: Callable[[], Any]
    if name in ("sort", "nonzero"):
        from pyopencl import algorithm
    if name == "sort":
        sorter = algorithm.RadixSort(queue.context, "int *x", "x[i]", ["x"])
        rival = lambda: sorter(own, key_bits=32, allocator=pool)[0][0]  # noqa: E731
    elif name == "nonzero":
        places = array.arange(queue, len(x), dtype=np.int64, allocator=pool)

        def rival() -> Any:
            kept, count, _ = algorithm.copy_if(places, "x[i] != 0", [("x", own)])
            return kept[: int(count.get())]
    else:
        others = {"cumulative_sum": array.cumsum, "all": array.Array.all}
        rival = partial(others.get(name) or getattr(clmath, name), own)

    def function(xp: Any, x: Any) -> Any:
        return xp.nonzero(x)[0] if name == "nonzero" else getattr(xp, name)(x)

    ours = waiting("opencl", partial(function, stook.array_api), (x,))
    tolerance = SUM_TOLERANCE if x.dtype.kind == "f" else 0
    return Contest(function(np, x), ours, {"pyopencl": finishing(queue, rival)}, tolerance)
