"""Each gather kernel, forced in turn, on inputs that end at a guard page."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import stook
from stook.indexing.gather import plan as planner
from stook.primitives import copies
from tests.arrays import assert_same_bytes, guarded, pick, random_bytes

# The strategy that picks each kernel, and row widths in bytes that it accepts.
KERNELS = {
    "permute_elements": ("_permutation", [4]),
    "gather_elements": ("_elements", [1, 2, 4, 8]),
    "copy_short_rows": ("_short_rows", [1, 2, 3, 4, 7, 16, 17, 40, 64, 65, 128, 200, 256]),
    "copy_rows": ("_rows", [64, 65, 257, 1000, 2048, 2049, 9000]),
}
STRATEGIES = {"_rotation", "_filling", "_squares", "_striding", "_picking"}
STRATEGIES |= {strategy for strategy, _ in KERNELS.values()}


@pytest.fixture(params=["cached", "prefetched", "streamed"])
def memory(request, tune, small_tasks):
    if request.param != "cached":
        tune(planner, CACHED_SHARE=0, PIECE_BYTES=(512, 4096), REUSED_BYTES=4096)
    if request.param == "streamed":
        tune(copies, STREAMED_BYTES=0, KEPT_SHARE=1 / 6000, STREAMED_RUN_BYTES=0)


@pytest.mark.usefixtures("memory")
@pytest.mark.parametrize("mode", ["raise", "fill"])
@pytest.mark.parametrize("kernel", KERNELS)
def test_each_kernel_agrees_with_numpy(rng, tune, isa, kernel, mode):
    if kernel == "permute_elements" and isa != "avx512":
        pytest.skip("needs AVX-512")
    strategy, widths = KERNELS[kernel]
    tune(planner, **dict.fromkeys(STRATEGIES - {strategy}, lambda *_: None))
    for width in widths * (40 // len(widths)):
        rows, size = pick(rng, [1, 2, 21, 300]), pick(rng, [2, 9, 32, 33, 128])
        counts = [49, 64, 100] if kernel == "permute_elements" else [2, 7, 8, 33, 100]
        count = pick(rng, [*counts, 2100, 5000] if width * rows < 200 else counts)
        rows = min(rows, 21) if width > 256 else rows
        x = guarded(random_bytes(rng, (rows, size, width), "u1"), at_end=rng.random() < 0.7)
        own = (pick(rng, [1, rows]), count, 1)
        indices = guarded(rng.integers(-size, size + (mode == "fill") * 2, own))
        expected = np.where(indices < size, np.take_along_axis(x, indices % size, 1), np.uint8(9))
        arguments, options = (x, indices, 1), {"mode": mode, "fill_value": 9}
        assert stook.plan(stook.take_along_axis, *arguments, **options).kernel == kernel
        out = guarded(np.zeros_like(expected, order="C"), at_end=rng.random() < 0.7)
        assert_same_bytes(stook.take_along_axis(*arguments, **options, out=out), expected)


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize("mode", ["clip", "fill"])
@pytest.mark.parametrize("width", [1, 2, 4, 8])
def test_picked_indices_may_be_out_of_range(rng, width, mode):
    for count, dtype in ((2, "i8"), (7, "u1"), (50, "i4"), (333, "i8")):
        x = guarded(random_bytes(rng, (200, width), "u1"), at_end=rng.random() < 0.5)
        indices = guarded(rng.integers(-300, 300, count).astype(dtype))
        expected = x.take(indices, 0, mode="clip" if mode == "clip" else "wrap")
        if mode == "fill":
            expected[(indices >= 200) | (indices < -200)] = 9
        assert stook.plan(stook.take, x, indices, 0, mode=mode).kernel == "pick_elements"
        assert_same_bytes(stook.take(x, indices, 0, mode=mode, fill_value=9), expected)


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize("step", [-1, 2, -3])
@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "f8"])
def test_rows_with_a_step_need_no_offsets(rng, dtype, step):
    for rows, width in ((3, 2), (40, 7), (5, 33), (1, 64), (9, 1001)):
        whole = random_bytes(rng, (rows, (width - 1) * abs(step) + 1), dtype)
        x = guarded(whole, at_end=rng.random() < 0.5)[:, ::step]
        indices = np.array([0, -1, *rng.integers(-rows, rows, 20)])
        assert stook.plan(stook.take, x, indices, 0).kernel == "step_through_rows"
        out = guarded(np.zeros((22, width), dtype))
        assert_same_bytes(stook.take(x, indices, 0, out=out), x[indices])
        with pytest.raises(IndexError, match="out of range"):
            stook.take(x, [0, rows], 0)


@pytest.mark.usefixtures("memory")
def test_rotation_and_filling(rng):
    short = guarded(random_bytes(rng, (300, 3), "f4"))
    assert_same_bytes(stook.roll(short, -1), np.roll(short, -1, axis=1))
    for size in (2, 15, 16, 17, 100, 1500, 5000):
        x, shifts = guarded(random_bytes(rng, (5, size), "f4")), rng.integers(-size, size, 5)
        assert stook.plan(stook.roll, x, shifts).kernel == "rotate_rows"
        assert_same_bytes(stook.roll(x, shifts), list(map(np.roll, x, shifts)))
        for dtype in ("u1", "f4", "f8"):
            same = np.broadcast_to(random_bytes(rng, (), dtype), size)
            memory = guarded(np.zeros(same.nbytes + 1, "u1"))
            assert stook.plan(stook.at(same)[:].get).kernel == "fill_elements"
            for out in (memory[1:].view(dtype), memory[:-1].view(dtype)):
                assert_same_bytes(stook.at(same)[:].get(out=out), same)


@pytest.mark.usefixtures("memory")
def test_transposed_and_outer_indexing(rng):
    x = guarded(random_bytes(rng, (150, 90), "f4"))
    rows, columns = rng.integers(0, 90, 70), rng.integers(0, 90, 60)
    assert_same_bytes(stook.take(x.T, rows, 0), x.T[rows])
    assert_same_bytes(stook.at(x)[rows[:, None], columns].get(), x[np.ix_(rows, columns)])
    filled = stook.at(x)[np.array([[1], [150]]), [0, 90]].get(mode="fill")
    assert_same_bytes(filled, np.float32([[x[1, 0], 0], [0, 0]]))
    out = np.zeros((90, 70), "f4").T
    assert_same_bytes(stook.take(x, rows, 0, out=out), x[rows])


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "f8"])
def test_columns_of_a_column_major_array_are_turned_in_registers(rng, dtype):
    for rows, count in ((16, 16), (17, 31), (129, 65), (41, 1024), (300, 2100)):
        x = guarded(random_bytes(rng, (3, 40, rows), dtype)).transpose(2, 0, 1)
        indices, out = guarded(rng.integers(-40, 40, count)), np.zeros((rows, 3, count), dtype)
        assert stook.plan(stook.take, x, indices, 2).kernel == "transpose_elements"
        assert_same_bytes(stook.take(x, indices, 2, out=guarded(out)), x.take(indices, 2))
        own = rng.integers(0, 40, (1, 3, count))
        assert_same_bytes(stook.take_along_axis(x, own, 2), np.take_along_axis(x, own, 2))
        assert_same_bytes(stook.at(x)[...].get(), x)
        assert_same_bytes(np.asarray(stook.asarray(x).reshape(-1)), x.reshape(-1))
    with pytest.raises(IndexError, match="index 40 "):
        stook.take(x, [*indices, 40], 2)


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "f8"])
def test_columns_that_rows_share_are_looked_up_in_turned_rows(rng, tune, dtype):
    tune(planner, MAX_TABLE_PARTS=0)
    for rows, size, count in ((8, 8, 8), (9, 25, 15), (67, 501, 170), (20, 9, 2051)):
        x = guarded(random_bytes(rng, (3, rows, size + 2), dtype))[::-1, :, 2:]
        indices, mode = guarded(rng.integers(-size, size, count)), pick(rng, ["raise", "clip"])
        out = guarded(np.zeros((3, rows, count), dtype), at_end=rng.random() < 0.7)
        assert stook.plan(stook.take, x, indices, 2).kernel == "look_up_columns"
        assert_same_bytes(
            stook.take(x, indices, 2, mode=mode, out=out), x.take(indices, 2, mode=mode)
        )
        own = rng.integers(0, size, (3, 1, count))
        assert_same_bytes(stook.take_along_axis(x, own, 2), np.take_along_axis(x, own, 2))
        picked = np.array([2, 0])[:, None]
        assert_same_bytes(stook.at(x)[picked, :, indices].get(), x[picked, :, indices])
    with pytest.raises(IndexError, match="index 9 "):
        stook.take(x, [*indices, 9], 2)


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "f8"])
def test_indices_that_are_used_once_need_no_offsets(rng, dtype):
    for rows, count, index in ((1, 3, "i2"), (3, 50, "u1"), (20, 2051, "i4"), (2, 64, "i8")):
        x = guarded(random_bytes(rng, (rows, 200), dtype), at_end=rng.random() < 0.5)
        indices = guarded(rng.integers(-200 * (index[0] == "i"), 200, (rows, count)).astype(index))
        assert stook.plan(stook.take_along_axis, x, indices).kernel == "pick_elements"
        assert_same_bytes(stook.take_along_axis(x, indices), np.take_along_axis(x, indices, 1))
        for wrong in (200, -201)[: 1 + (index[0] == "i")]:
            indices[-1, rng.integers(count)] = wrong
            with pytest.raises(IndexError, match="out of range"):
                stook.take_along_axis(x, indices)
            indices[-1] = 0


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize("dtype", ["i1", "f2", ">f4", "u8", "c8"])
def test_a_number_is_set_through_a_mask_without_listing_positions(rng, dtype):
    for share in (0, 0.1, 0.99, 1):
        x, mask = guarded(random_bytes(rng, (41, 15), dtype)), guarded(rng.random((41, 15)) < share)
        expected = x.copy()
        expected[mask] = 7
        assert stook.at(x)[mask].set(7, out=x) is x
        assert_same_bytes(x, expected)
    assert stook.plan(stook.at(x)[mask].set, 7, out=x).kernel == "set_where"


def test_threads_may_set_through_disjoint_masks():
    x, odd = np.zeros(1 << 21, "f4"), np.arange(1 << 21) % 2 == 1
    with ThreadPoolExecutor(2) as pool:
        for value in range(1, 9):
            list(pool.map(lambda mask, v=value: stook.at(x)[mask].set(v, out=x), (odd, ~odd)))
            assert (x == value).all()


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "f8", "S12"])
def test_mask_compaction(rng, dtype):
    for size in (1, 2, 15, 16, 17, 100, 4096, 4097, 20_000):
        for share in (0, 0.002, 0.02, 0.5, 1):
            x, mask = guarded(random_bytes(rng, size, dtype)), guarded(rng.random(size) < share)
            assert_same_bytes(stook.at(x)[mask].get(), x[mask])
            assert_same_bytes(stook.at(x[::-1])[mask].get(), x[::-1][mask])
    expected = "copy_short_rows" if dtype == "S12" else "compress_elements"
    assert stook.plan(stook.at(x)[mask].get).kernel == expected


def test_any_nonzero_byte_of_a_mask_is_true():
    mask = np.uint8([0, 2, 255, 0, 128] * 20).view(bool)
    assert stook.at(np.arange(100))[mask].get().tolist() == np.flatnonzero(mask).tolist()


def test_equivalent_spellings_reach_the_same_kernel():
    x, indices = np.zeros((50, 300), np.float32), np.arange(40)
    dims = stook.IndexDims((1,), (0,), (0,))
    plans = [
        stook.plan(stook.take, x, indices, axis=0),
        stook.plan(stook.at(x)[indices].get),
        stook.plan(stook.at(x)[indices, :].get),
        stook.plan(stook.take_along_axis, x, indices[:, None], axis=0),
        stook.plan(stook.take_along_axis, x, np.broadcast_to(indices[:, None], (40, 300)), axis=0),
        stook.plan(stook.gather, x, indices[:, None], dims, (1, 300)),
    ]
    assert {plan.kernel for plan in plans} == {"copy_rows"}
    assert len({str(plan).splitlines()[1] for plan in plans}) == 1


def test_a_large_result_at_the_real_thresholds(rng):
    x = rng.random((3000, 700), np.float32)
    for width, count in ((700, 7000), (25, 200_000), (1, 5_000_000)):
        rows, indices = np.ascontiguousarray(x[:, :width]), rng.integers(0, 3000, count)
        assert ("streamed" in str(stook.plan(stook.take, rows, indices, 0))) == (width == 700)
        assert_same_bytes(stook.take(rows, indices, 0), rows[indices])
