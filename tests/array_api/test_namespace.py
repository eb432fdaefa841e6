"""Everything but the element-wise functions, against array-api-strict."""

import inspect
import itertools
import pickle

import array_api_strict as strict
import numpy as np
import pytest

import stook
from stook.elementwise import cumulative
from stook.runtime.gpu import registry
from tests.arrays import pick, random_shape, small_numbers
from tests.devices import NAMES, read, require

xp = stook.array_api
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:.*2025.12")
LATER = {"isin", "broadcast_shapes"}  # than 2024.12


@pytest.fixture(params=[name for name in NAMES if name != "cpu"][:1])
def gpu(request):
    """Just one: above the kernels, which other tests try on each, devices are alike."""
    return require(request.param)


def assert_agree(ours, theirs, device, what):
    if isinstance(theirs, list | tuple):
        assert getattr(ours, "_fields", None) == getattr(theirs, "_fields", None), what
        for pair in zip(ours, theirs, strict=True):
            assert_agree(*pair, device, what)
        return
    ours, theirs = read(ours, device), np.from_dlpack(theirs)
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), what
    np.testing.assert_allclose(ours, theirs, 1e-5, err_msg=what)


def check(function, arrays, device):
    """`function(library, *arrays)` gives what the oracle does, if that allows the call."""
    try:
        expected = function(strict, *map(strict.asarray, arrays))
    except (TypeError, ValueError, IndexError):
        return False
    found = function(xp, *(xp.asarray(each, device=device) for each in arrays))
    assert_agree(found, expected, device, f"{inspect.getsource(function)}{arrays}")
    return True


def test_every_name_has_the_standard_s_parameters():
    for name in set(strict.__all__) - LATER - {"fft", "linalg", "Device", "__version__"}:
        theirs = getattr(strict, name)
        if "strict" not in name.lower() and inspect.isfunction(theirs):
            ours, wanted = (inspect.signature(f).parameters for f in (getattr(xp, name), theirs))
            kinds = [{(n, p.kind) for n, p in each.items()} for each in (ours, wanted)]
            assert kinds[0] == kinds[1] or name == "expand_dims", name
            assert getattr(xp, name).__doc__, name
        elif "strict" not in name.lower():
            assert hasattr(xp, name), name
    assert xp.zeros(1).__array_namespace__(api_version="2024.12") is xp
    with pytest.raises(ValueError, match="the latest is"):
        xp.zeros(1).__array_namespace__(api_version="2031.12")


def unique_but_for_the_order_of_nans(xp, x):
    """The standard leaves open which NaN comes first, and NumPy's sort is not stable."""

    def settled(positions, values):
        in_order = xp.sort(positions[xp.isnan(values)])
        return xp.where(xp.isnan(values), -1, positions), in_order

    found, pair = xp.unique_all(x), xp.unique_inverse(x)
    indices, inverse = settled(found.indices, found.values), settled(found.inverse_indices, x)
    return (
        found._replace(indices=indices, inverse_indices=inverse),
        pair._replace(inverse_indices=settled(pair.inverse_indices, x)),
    )


def along_axes(axis, axes, keepdims):
    both = {"axis": axes, "keepdims": keepdims}
    return [
        lambda xp, x: xp.sum(x, **both),
        lambda xp, x: xp.prod(x, **both),
        lambda xp, x: xp.min(x, **both),
        lambda xp, x: xp.std(x, correction=0.5, **both),
        lambda xp, x: (xp.all(x, **both), xp.any(x, **both), xp.count_nonzero(x, **both)),
        lambda xp, x: xp.argmin(x, axis=axis, keepdims=keepdims),
        lambda xp, x: xp.cumulative_sum(x, axis=axis, include_initial=keepdims),
        lambda xp, x: xp.cumulative_prod(x, axis=axis, include_initial=keepdims),
        lambda xp, x: xp.diff(x, axis=axis, n=2, prepend=x if keepdims else None),
        lambda xp, x: xp.sort(x, axis=axis, descending=keepdims),
        lambda xp, x: xp.argsort(x, axis=axis, descending=keepdims),
        lambda xp, x: (xp.unique_counts(x), *unique_but_for_the_order_of_nans(xp, x)),
        lambda xp, x: xp.unique_values(x) if xp is not strict else xp.unique_all(x).values,
        lambda xp, x: xp.nonzero(x),
        lambda xp, x: xp.searchsorted(xp.sort(xp.reshape(x, (-1,))), x, side="right"),
        lambda xp, x: xp.roll(x, -7, axis=axes),
        lambda xp, x: xp.repeat(x, 2, axis=axis),
        lambda xp, x: xp.repeat(x, xp.arange(x.shape[axis], device=x.device) % 3, axis=axis),
        lambda xp, x: xp.tile(x, (2, 1)),
        lambda xp, x: (xp.tril(x, k=-1), xp.triu(x, k=keepdims - 1)),
        lambda xp, x: xp.stack([x, x], axis=axis),
        lambda xp, x: xp.concat([x, x], axis=None if keepdims else axis),
        lambda xp, x: xp.tensordot(x, x, axes=((axis,), (axis,))),
        lambda xp, x: xp.vecdot(x, x),
    ]


def views(axis, axes):
    return [
        lambda xp, x: xp.flip(x, axis=axes),
        lambda xp, x: xp.moveaxis(x, (axis, 0), (0, -1)),
        lambda xp, x: xp.unstack(x, axis=axis),
        lambda xp, x: xp.squeeze(xp.expand_dims(x, axis=axis), axis),
        lambda xp, x: xp.permute_dims(x, tuple(np.roll(range(x.ndim), 1).tolist())),
        lambda xp, x: xp.matrix_transpose(x),
        lambda xp, x: xp.broadcast_arrays(x[..., None], xp.reshape(x, (-1,))),
        lambda xp, x: xp.broadcast_to(x, (2, *x.shape)),
        lambda xp, x: xp.reshape(x, (x.size, 1), copy=True),
    ]


def cases(rng, dtype, shapes):
    for shape in shapes:
        x = small_numbers(rng, shape, dtype, 3)
        if x.size > 4 and x.dtype.kind == "f":
            x.flat[rng.integers(x.size, size=3)] = [np.nan, -0.0, pick(rng, [np.inf, np.nan])]
        axis = int(rng.integers(-x.ndim, x.ndim)) if x.ndim else -2  # which the oracle refuses
        yield x, axis, pick(rng, [None, axis, tuple(range(x.ndim))[::2]]), bool(rng.integers(2))


@pytest.mark.parametrize("dtype", ["f8", "i2"])
def test_functions_of_any_shape(rng, dtype):
    shapes, allowed = [(), (0, 3), (19,), (2, 3, 4)] if dtype == "f8" else [(3, 5)], set()
    for x, axis, axes, flag in cases(rng, dtype, shapes):
        functions = along_axes(axis, axes, flag)
        allowed |= {n for n, function in enumerate(functions) if check(function, [x], "cpu")}
    assert len(allowed) >= len(functions) - 1  # integers have no deviation


def test_views(rng):
    allowed, shapes = set(), [random_shape(rng, (0, 4), (0, 1, 2, 3)) for _ in range(40)]
    for x, axis, axes, _ in cases(rng, "f4", shapes):
        functions = views(axis, axes)
        allowed |= {n for n, function in enumerate(functions) if check(function, [x], "cpu")}
    assert len(allowed) == len(functions)


def test_only_counts_are_read_from_a_device(rng, gpu):
    x = xp.asarray(values := small_numbers(rng, (4, 9), "f4"), device=gpu)
    before = stook.stats()
    results = [xp.argmin(x, axis=1), xp.prod(x, axis=0), xp.cumulative_sum(x, axis=1), xp.sort(x)]
    assert (stook.stats().uploads, stook.stats().downloads) == (before.uploads, before.downloads)
    distinct = xp.unique_values(x)
    assert stook.stats().downloads == before.downloads + 1
    expected = [values.argmin(1), values.prod(0), values.cumsum(1), np.sort(values)]
    for result, wanted in zip([*results, distinct], [*expected, np.unique(values)], strict=True):
        np.testing.assert_array_equal(read(result, gpu), wanted)


@pytest.mark.parametrize(("op", "dtype"), [("sum", "f4"), ("prod", "c8")])
def test_running_totals_in_blocks(rng, tune, device, op, dtype):
    tune(cumulative, TASK_BLOCK=4, ITEM_BLOCK=4)
    for shape, axis in [((70,), 0), ((2, 19, 70), 1), ((3, 9), 1)]:
        x = rng.choice([1, -1, 1j] if dtype == "c8" else [1, 2, -5], shape).astype(dtype)
        found = getattr(xp, f"cumulative_{op}")(xp.asarray(x, device=device), axis=axis)
        np.testing.assert_array_equal(read(found, device), getattr(np, f"cum{op}")(x, axis))


def test_a_long_running_sum_does_not_stall():
    ones = xp.broadcast_to(xp.asarray(1, dtype=xp.float32), (2**24 + 4096,))
    assert xp.cumulative_sum(ones)[-1] == ones.size


CREATIONS = [
    lambda xp: [xp.asarray(each) for each in (True, 1, 1.5, 1j, [], [[1, 2.5]], range(2))],
    lambda xp: [xp.full((2,), each) for each in (True, 1, 1.5, 1j)],
    lambda xp: [xp.zeros((0, 2)), xp.ones(2, dtype=xp.bool), xp.ones_like(xp.arange(3))],
    lambda xp: [
        xp.arange(5, -4, -3),
        xp.arange(0.5, 2),
        xp.arange(0),
        xp.arange(3, dtype=xp.uint8),
    ],
    lambda xp: [xp.linspace(1, 2, n, endpoint=e) for n in (0, 1, 4) for e in (True, False)],
    lambda xp: [xp.linspace(0, 1j, 3), xp.linspace(0, 1, 3, dtype=xp.float32)],
    lambda xp: [xp.eye(r, c, k=k) for r, c in [(0, 2), (4, 2), (2, 4)] for k in range(-5, 6)],
    lambda xp: [xp.meshgrid(*map(xp.arange, (2, 3, 0)), indexing=each) for each in ("xy", "ij")],
    lambda xp: [xp.meshgrid(), xp.meshgrid(xp.arange(2)), xp.from_dlpack(np.arange(2.0))],
    lambda xp: [xp.astype(xp.asarray([-1.5, 0.0]), each) for each in (xp.bool, xp.int8)],
    lambda xp: xp.arange(2**70, 2**71, 2**69, dtype=xp.float64),
    lambda xp: xp.arange(2**63, 2**63 + 3, dtype=xp.float64),
    lambda xp: [xp.ones((2, 3))[xp.ones(s, dtype=xp.bool)] for s in [(0,), (2, 0), (0, 3), (0, 0)]],
    lambda xp: xp.clip(xp.asarray([1, 2**63 + 1], dtype=xp.uint64), 2, 2**64 - 1),
    lambda xp: xp.cumulative_prod(xp.arange(9000.0)),
    lambda xp: [xp.tile(xp.ones((1,) * 40), (2, 3)), xp.tile(xp.eye(2), (0, 1))],
    lambda xp: xp.sum(xp.asarray([100, 100]), dtype=xp.int8),
    lambda xp: xp.prod(xp.reshape(xp.arange(1, 7) * 1, (2, 3)), axis=0, dtype=xp.complex64),
    lambda xp: xp.unique_all(xp.asarray([1 + 2j, 1 - 2j, 0j, 1 + 2j])),
    lambda xp: xp.clip(xp.asarray([1, 200], dtype=xp.uint8), -1, 100),
    lambda xp: xp.clip(xp.ones(2, dtype=xp.float32), max=xp.asarray([0.5, 2.0])),
    lambda xp: xp.ones(2, dtype=xp.float32) + xp.asarray(1.0),
    lambda xp: xp.where(xp.asarray([True, False]), xp.ones((), dtype=xp.float32), 2.0),
]


@pytest.mark.parametrize("number", range(len(CREATIONS)))
def test_creation_and_conversion(number):
    assert check(CREATIONS[number], [], "cpu")


def test_shapes_and_axes_as_arguments():
    assert xp.zeros(xp.asarray(2)).shape == (2,)
    with pytest.raises(ValueError, match="must name each of the 2 axes once"):
        xp.permute_dims(xp.ones((2, 3)), ())


def test_an_empty_mask_goes_with_any_shape(device):
    x, mask = xp.ones((2, 3), device=device), xp.empty((2, 0), dtype=xp.bool, device=device)
    x[mask] = 5.0
    assert (x[mask].shape, x[:, mask[0]].shape, x.tolist()) == ((0,), (2, 0), [[1] * 3] * 2)


def test_promotion_and_limits():
    dtypes = xp.__array_namespace_info__().dtypes()
    assert dtypes.keys() == strict.__array_namespace_info__().dtypes().keys()
    for a, b in itertools.product(dtypes, repeat=2):
        try:
            expected = strict.result_type(getattr(strict, a), getattr(strict, b))
        except TypeError:
            continue
        name = next(name for name in dtypes if getattr(strict, name) == expected)
        assert xp.result_type(dtypes[a], xp.empty(0, dtype=dtypes[b])) == dtypes[name]
        assert (xp.empty(0, dtype=dtypes[a]) * xp.empty((), dtype=dtypes[b])).dtype == dtypes[name]
        assert xp.can_cast(dtypes[a], dtypes[b]) == (name == b)
    assert xp.result_type(xp.float32, 1j) == xp.complex64
    assert xp.finfo(xp.complex64)[:2] == (32, 2.0**-23)
    assert type(xp.finfo(xp.zeros(1)).max) is float
    assert xp.iinfo(xp.uint8) == (8, 255, 0, xp.uint8)


def test_copies_and_views():
    x = xp.asarray(source := np.arange(6.0).reshape(2, 3))
    assert xp.asarray(x, copy=False) is xp.astype(x, x.dtype, copy=False) is x
    copies = [xp.asarray(source, copy=True), xp.astype(x, x.dtype), xp.reshape(x, (6,), copy=True)]
    x[...] = 9
    assert source.min() == 9 > max(xp.max(each) for each in copies)
    for refused in (lambda: xp.asarray([1], copy=False), lambda: xp.reshape(x.T, -1, copy=False)):
        with pytest.raises(ValueError, match="copy is False"):
            refused()
    with pytest.raises(ValueError, match="a broadcast view cannot be written"):
        xp.broadcast_to(x[0], (2, 3))[...] += 1
    with pytest.raises(ValueError, match="repeats must be 0 or more"):
        xp.repeat(x, xp.asarray([2**62, 2**62]), axis=0)


def test_an_array_with_no_named_device_follows_the_others(gpu):
    x, free = xp.ones(3, dtype=xp.float32, device=gpu), xp.astype(xp.arange(3), xp.float32)
    assert read(xp.zeros_like(free)[::-1] + 2 * free + x, gpu).tolist() == [1, 3, 5]
    written, shared = 1 * free, xp.asarray(memory := np.zeros(3, np.float32))
    view = written[::-1]
    for target in (written, shared):
        target[x > 0] += x
    assert read(view[:2].reshape(2, 1).T, gpu).tolist() == [[3, 2]]
    assert (shared.device, memory.tolist()) == ("cpu", [1, 1, 1])
    x[...] = free
    assert x.state == "device"
    for named in (xp.ones(3, device="cpu") + free, pickle.loads(pickle.dumps(free))):
        with pytest.raises(ValueError, match=f"one array is on cpu and another on {gpu}"):
            named + x


def test_a_device_without_float64_says_so(gpu, monkeypatch):
    driver, info = registry.open_device("test", gpu).driver, xp.__array_namespace_info__()
    monkeypatch.setattr(driver, "properties", driver.properties._replace(has_float64=False))
    assert list(info.dtypes(device=gpu, kind="real floating")) == ["float32"]
    assert info.default_dtypes(device=gpu)["complex floating"] == xp.complex64
    assert xp.asarray([0.5], device=gpu).dtype == xp.empty(1, device=gpu).dtype == xp.float32
    with pytest.raises(TypeError, match="float64"):
        xp.zeros(3, dtype=xp.float64, device=gpu)
