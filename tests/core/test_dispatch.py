"""Kinds of arrays in and out, `out=`, and the plan cache."""

import pickle
import tracemalloc

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import stook
from tests.processes import run_python


def test_lists_and_subclasses_give_plain_arrays(tmp_path):
    np.arange(4).tofile(tmp_path / "numbers")
    for x in ([0, 1, 2, 3], range(4), np.memmap(tmp_path / "numbers", int, "r")):
        result = stook.take(x, (3, 0))
        assert (type(result), result.tolist()) == (np.ndarray, [3, 0])


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_jax_arrays_come_back_as_jax_arrays(dtype):
    x, ids = jnp.arange(4, dtype=dtype), jnp.array([1, 1, 0, 0])
    results = [
        (stook.take(x, ids), [1, 1, 0, 0]),
        (stook.at(x)[x > 1].get(), [2, 3]),
        (stook.at(x)[ids].add(1), [2, 3, 2, 3]),
        (stook.segment_reduce(x, ids), [5, 1]),
        (stook.unpad(x.reshape(2, 2), ids.reshape(2, 2)).values, [0, 1]),
    ]
    for result, expected in results:
        assert (type(result), result.dtype, result.tolist()) == (type(x), dtype, expected)


def test_an_array_on_another_device_is_refused():
    class Elsewhere:
        def __dlpack__(self):
            raise AssertionError("must not be read")

        def __dlpack_device__(self):
            return 8, 0

    with pytest.raises(TypeError, match="not in the CPU's memory"):
        stook.take(Elsewhere(), [0])


def test_out_may_overlap_the_inputs():
    x = np.arange(8)
    assert stook.take(x, x[::-1], out=x) is x
    assert x.tolist() == [7, 6, 5, 4, 3, 2, 1, 0]
    stook.take(x[:6], [0, 1, 2, 3], out=x[2:6])
    assert x.tolist() == [7, 6, 7, 6, 5, 4, 1, 0]
    stook.at(x[:4])[[0]].add(1, out=x[1:5])
    assert x.tolist() == [7, 8, 6, 7, 6, 4, 1, 0]


@pytest.mark.parametrize("count", [5, 500_000])
def test_out_is_left_as_it_was_when_an_index_is_wrong(count):
    out, indices = np.full((count, 2), 7), np.zeros(count, int)
    indices[-1] = 3
    with pytest.raises(IndexError):
        stook.take(np.ones((3, 2), int), indices, 0, out=out)
    assert (out == 7).all()


@pytest.mark.parametrize(
    ("out", "error", "message"),
    [
        (np.zeros(3), ValueError, r"out has shape \(3,\), but the result has \(2,\)"),
        (np.zeros(2, "f4"), TypeError, "out has dtype float32"),
        (np.broadcast_to(0.0, 2), ValueError, "read-only"),
        (np.lib.stride_tricks.as_strided(np.zeros(1), (2,), (0,)), ValueError, "share memory"),
        ([0.0, 0.0], TypeError, "out must be a NumPy array"),
    ],
)
def test_an_unfit_out_is_refused(out, error, message):
    with pytest.raises(error, match=message):
        stook.take(np.ones(4), [0, 1], out=out)


def test_a_repeated_call_is_one_launch_and_sees_every_change_of_layout():
    memory, indices = np.arange(32, dtype=np.int32), np.array([1, 0])
    square = memory[:16].reshape(4, 4)
    layouts = [square, square.T, square.view("f4"), square.view(">i4"), square[:3], square[::-1]]
    layouts += [pickle.loads(pickle.dumps(square)), square.view("M8[s]"), square.view("M8[D]")]
    for x in layouts * 4:
        for axis in (0, 1):
            before = stook.stats().launches
            result = stook.take(x, indices, axis)
            assert stook.stats().launches == before + 1
            assert (result.dtype, result.tobytes()) == (x.dtype, x.take(indices, axis).tobytes())
    indices[0] = 4
    with pytest.raises(IndexError):
        stook.take(square, indices, 0)


def test_changing_sizes_compile_little(tmp_path):
    code = """
        import numpy as np, stook
        rng = np.random.default_rng(0)
        for _ in range(1000):
            x = np.ones(rng.integers(1, 60, 3), np.float32)
            axis = int(rng.integers(3))
            stook.take(x, rng.integers(0, x.shape[axis], rng.integers(1, 200)), axis)
        print(stook.stats().compilations)
    """
    assert 0 < int(run_python(code, STOOK_CACHE_DIR=tmp_path)) <= 16


def test_extra_memory_is_the_result_and_a_little():
    x, indices = np.ones((3000, 2000), np.float32).T, np.arange(1000)
    for call in (
        lambda: stook.take(x, indices, 0),
        lambda: stook.take_along_axis(x, indices[:, None], 0),
    ):
        call()
        stook.empty_cache()
        tracemalloc.start()
        size = call().nbytes
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert size <= peak < size + 100_000


def test_nothing_optional_is_imported():
    code = """
        import sys, stook
        heavy = {"torch", "jax", "scipy", "rich", "ml_dtypes", "pyopencl", "llvmlite"}
        print(heavy & set(sys.modules), end=" ")
        stook.segment_reduce(stook.take([1.0], [0]), [0])
        print(heavy & set(sys.modules))
    """
    assert run_python(code) == "set() {'llvmlite'}"


def test_jax_updates_do_not_narrow_a_numpy_array():
    result = stook.at(np.array([2**40 + 1, 5]))[[1]].set(jnp.array([7]))
    assert (type(result), result.tolist()) == (np.ndarray, [2**40 + 1, 7])


def test_spare_rows_survive_jaxs_32_bit_indices():
    x = jnp.array([[1.0, 2, 0], [3, 4, 5]])
    assert stook.pad(*stook.unpad(x, x > 0, size=6)[:2], (2, 3)).tolist() == x.tolist()


def test_a_jax_tracer_is_refused():
    with pytest.raises(TypeError, match="is JAX tracing"):
        jax.jit(lambda x: stook.take(x, [0]))(jnp.ones(1))


def test_a_small_update_that_overlaps_out_is_all_that_is_copied():
    x = np.arange(1e6).reshape(1000, 1000)
    stook.at(x)[[0, 1]].set(x[1, ::-1], out=x)
    tracemalloc.start()
    stook.at(x)[[0, 2]].set(x[0, ::-1], out=x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert x[:3, 0].tolist() == [1000, 1999, 1000]
    assert peak < 100_000


def test_dtypes_of_one_size_never_share_a_plan():
    names = ["i2", ">i2", "u2", "f2", ml_dtypes.bfloat16, "S2", "V2", [("a", "u1"), ("b", "u1")]]
    names += [("i2", [("low", "u1"), ("high", "u1")])]
    names += ["i8", "M8[s]", "M8[ns]", "m8[s]", "U2", ">U2", "c8", ">c8", "S8"]
    for dtype in map(np.dtype, names * 2):
        x = np.zeros(3, pickle.loads(pickle.dumps(dtype)))
        found = stook.take(x, np.array([2, 0])).dtype
        assert (found, found.names) == (dtype, dtype.names)
