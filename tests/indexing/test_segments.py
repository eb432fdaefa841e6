"""Segment reductions and softmax, against NumPy and SciPy one segment at a time."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import scipy.special

import stook
from stook.indexing.scatter import plan
from stook.primitives import copies
from stook.segments import cpu, sources
from tests.arrays import assert_same_values, guarded, pick, relaid, small_numbers
from tests.indexing.oracle import reduce_at


@pytest.fixture
def in_registers(tune, small_tasks):
    tune(plan, PROBED_IDS=0, SEGMENT_BYTES=0, ORDERED_ROW_BYTES=0, SORTED_ROW_BYTES=64)


def random_ids(rng, count, segments, is_sorted):
    """With empty segments at both ends and between, and one that holds much of the rows."""
    ids = pick(rng, [0, 2]) + rng.zipf(1.3, count) % (segments - 3)
    ids = rng.permutation(segments)[ids] if rng.random() < 0.5 else ids
    return guarded(np.sort(ids) if is_sorted else ids)


def each_spelling(ids, segments):
    yield ids
    yield stook.Segments(ids, segments)
    if (np.diff(ids) >= 0).all():
        yield stook.Segments.from_offsets(np.searchsorted(ids, np.arange(segments + 1)))


def by_segment(function, values, ids, segments):
    return np.array([function(values[ids == segment]) for segment in range(segments)])


@pytest.mark.usefixtures("in_registers")
@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
@pytest.mark.parametrize("row", [(), (3,), (16,), (5, 9), (300,)], ids=str)
def test_every_spelling_agrees_with_numpy(rng, row, reduce):
    for count, segments in ((1, 5), (40, 90), (700, 12), (2500, 40)):
        for is_sorted in (False, True):
            ids = random_ids(rng, count, segments, is_sorted)
            values = guarded(small_numbers(rng, (count, *row), "f4"))
            expected = reduce_at(np.zeros((segments, *row), "f4"), ids, values, reduce, False)
            for spelled in each_spelling(ids, segments):
                result = stook.segment_reduce(values, spelled, segments, reduce=reduce)
                assert_same_values(result, expected)
    steps = str(stook.plan(stook.segment_reduce, values, ids, segments, reduce=reduce))
    assert "join_cut_segments" in steps


@pytest.mark.usefixtures("in_registers")
@pytest.mark.parametrize(
    "dtype", ["?", "i1", "i4", "u8", "f2", ml_dtypes.bfloat16, ">f8", "c8"], ids=str
)
def test_every_dtype_in_registers(rng, dtype):
    for reduce in ("sum", "prod", "mean", "min")[: 2 if dtype == "c8" else None]:
        row = pick(rng, [(), (7,)])
        values, ids = small_numbers(rng, (90, *row), dtype, top=2), random_ids(rng, 90, 30, True)
        empty = np.full((30, *row), reduce == "prod", dtype)
        expected = reduce_at(empty, ids, values, reduce, False)
        own = None if dtype == ">f8" else dtype
        result = stook.segment_reduce(guarded(values), ids, 30, reduce=reduce, dtype=own)
        assert_same_values(result, expected)


@pytest.mark.usefixtures("in_registers")
@pytest.mark.parametrize("reduce", ["mean", "min"])
def test_narrow_rows_take_their_counts_from_the_segments(rng, tune, reduce):
    tune(plan, ORDERED_ROW_BYTES=128)
    for row in ((), (3,), (2, 8)):
        values, ids = small_numbers(rng, (900, *row), "f4"), random_ids(rng, 900, 40, False)
        expected = reduce_at(np.zeros((40, *row), "f4"), ids, values, reduce, False)
        result = stook.segment_reduce(values, stook.Segments(ids, 40), reduce=reduce)
        assert_same_values(result, expected)


@pytest.mark.parametrize("rows_of_hub", [1000, 1001, 2000])
@pytest.mark.parametrize("hub", [0, 17, 39])
def test_narrow_rows_of_a_hub_are_summed_in_registers(rng, hub, rows_of_hub):
    others = (hub + rng.integers(1, 40, 2000 - rows_of_hub)) % 40
    ids = rng.permutation(np.r_[[hub] * rows_of_hub, others])
    values, segments = guarded(small_numbers(rng, (2000, 3), "f4")), stook.Segments(ids, 40)
    assert "has_hub" in str(stook.plan(stook.segment_reduce, values, segments))
    expected = reduce_at(np.zeros((40, 3), "f4"), ids, values, "sum", False)
    assert_same_values(stook.segment_reduce(values, segments), expected)


@pytest.mark.usefixtures("in_registers")
def test_sorted_indices_reduce_into_an_existing_array(rng):
    x, updates = small_numbers(rng, (30, 7), "f4"), small_numbers(rng, (200, 7), "f4")
    ids = random_ids(rng, 200, 30, True)
    assert "reduce_rows" in str(stook.plan(stook.at(x)[ids].add, updates))
    for shifted in (ids, ids - 30):
        assert_same_values(stook.at(x)[shifted].add(updates), reduce_at(x, ids, updates, "sum"))


@pytest.mark.usefixtures("in_registers")
def test_one_id_out_of_order_or_range_is_noticed_wherever_it_stands(rng):
    values, sorted_ids = small_numbers(rng, 150, "f4"), np.arange(150) // 5
    for position in range(150):
        ids = sorted_ids.copy()
        ids[position] = (ids[position] + pick(rng, [-2, 2, 15])) % 30
        expected = np.bincount(ids, values, 30).astype("f4")
        assert_same_values(stook.segment_reduce(values, ids, 30), expected)
        ids[position] = pick(rng, [-1, 30, 2**40])
        for build in (
            lambda ids: stook.segment_reduce(values, ids, 30),
            lambda ids: stook.Segments(ids, 30),
        ):
            with pytest.raises(IndexError, match=rf"ids\[{position}\]"):
                build(ids)


@pytest.mark.usefixtures("in_registers")
@pytest.mark.parametrize("dtype", ["f4", "i8", "f2"])
@pytest.mark.parametrize("reduce", ["min", "max"])
def test_arg_is_the_first_row_that_holds_the_extreme(rng, reduce, dtype):
    for row, is_sorted in (((), False), ((11,), False), ((19,), True), ((70,), False)):
        values, ids = small_numbers(rng, (300, *row), dtype), random_ids(rng, 300, 20, is_sorted)
        if dtype == "f4":
            values[rng.random(values.shape) < 0.02] = np.nan
        expected = np.full((20, *row), -1)
        for segment in np.unique(ids):
            rows = np.flatnonzero(ids == segment)
            expected[segment] = rows[getattr(values[rows], f"arg{reduce}")(axis=0)]
        for spelled in each_spelling(ids, 20):
            options = {"reduce": reduce, "return_arg": True}
            _, arg = stook.segment_reduce(relaid(rng, values), spelled, 20, **options)
            assert_same_values(arg, expected)


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize("dtype", ["f4", "i1", ml_dtypes.bfloat16], ids=str)
def test_a_few_wide_rows_are_reduced_in_pieces(rng, tune, dtype):
    tune(plan, PROBED_BYTES=0)
    tune(cpu, MIN_PIECE_BYTES=64)
    tune(sources, PREFETCH_BYTES=512)
    for count, width in ((1, 300), (2, 513), (7, 1031), (40, 777)):
        values, ids = small_numbers(rng, (count, width), dtype), rng.integers(0, 6, count)
        if dtype != "i1":
            values[rng.random(values.shape) < 0.02] = np.nan
        expected, first = np.zeros((5, width), dtype), np.full((5, width), -1)
        for segment in np.unique(ids[ids < 5]):
            rows = np.flatnonzero(ids == segment)
            wide = values[rows].astype("f4")
            expected[segment], first[segment] = wide.max(0), rows[wide.argmax(0)]
        options = {"reduce": "max", "mode": "drop", "return_arg": True}
        top, arg = stook.segment_reduce(guarded(values), ids, 5, **options)
        assert_same_values(top, expected)
        assert_same_values(arg, first)
        top, arg = stook.segment_reduce(guarded(values), ids, 6, **options)
        assert_same_values(top[:5], expected)
        assert_same_values(arg[:5], first)
    assert "reduce_rows" in str(stook.plan(stook.segment_reduce, values, ids, 6, reduce="max"))


@pytest.mark.usefixtures("in_registers")
@pytest.mark.parametrize(("dtype", "tolerance"), [("f8", 1e-13), ("f4", 2e-5), ("f2", 2e-3)])
def test_softmax_and_logsumexp_agree_with_scipy(rng, dtype, tolerance):
    for row in ((), (8,), (3,), (1100,)):
        count = 60 if row == (1100,) else 1500
        ids = random_ids(rng, count, 25, rng.random() < 0.5)
        values = (rng.standard_normal((count, *row)) * 3 + 900).astype(dtype)
        exact = values.astype("f8")
        totals = by_segment(lambda rows: scipy.special.logsumexp(rows, axis=0), exact, ids, 25)
        for spelled in each_spelling(ids, 25):
            result = stook.segment_softmax(relaid(rng, values), spelled, 25)
            assert result.dtype == dtype
            np.testing.assert_allclose(result, np.exp(exact - totals[ids]), 10 * tolerance, 1e-7)
            result = stook.segment_reduce(relaid(rng, values), spelled, 25, reduce="logsumexp")
            np.testing.assert_allclose(result, totals, tolerance)


def test_infinities():
    values = [-np.inf, -np.inf, np.inf, 1, np.nan, 1, -np.inf, 2]
    ids = [0, 0, 1, 1, 2, 2, 3, 3]
    totals = stook.segment_reduce(values, ids, 5, reduce="logsumexp")
    np.testing.assert_array_equal(totals, [-np.inf, np.inf, np.nan, 2, -np.inf])
    np.testing.assert_array_equal(stook.segment_softmax(values, ids), [np.nan] * 6 + [0, 1])
    top, arg = stook.segment_reduce(values, ids, 5, reduce="max", return_arg=True)
    np.testing.assert_array_equal(top, [-np.inf, np.inf, np.nan, 2, 0])
    assert arg.tolist() == [0, 2, 4, 7, -1]


def test_known_answers():
    top, arg = stook.segment_reduce([2, 5, 3], [0, 0, 1], 3, reduce="max", return_arg=True)
    assert (top.tolist(), arg.tolist()) == ([5, 3, 0], [1, 2, -1])
    assert stook.segment_reduce([1, 2, 4], [-1, 1, 2], 2, mode="drop").tolist() == [0, 2]
    assert stook.segment_reduce([1, 2, 4], [-1, 1, 2], 2, mode="clip").tolist() == [1, 6]
    assert stook.segment_reduce([1, 2], np.uint8([255, 0])).shape == (256,)


@pytest.mark.parametrize("dtype", ["?", "u1", "i4", "u8"])
def test_integers_get_the_dtypes_of_numpy(rng, device, dtype):
    for count in (40, 1500):
        values, ids = rng.integers(0, 200, (count, 3)).astype(dtype), np.arange(count) % 8
        for reduce in ("sum", "mean", "prod")[: 2 if dtype == "?" else 3]:
            expected = getattr(np, reduce)(
                np.stack([values[ids == s][: count // 8] for s in range(8)]), axis=1
            )
            rows = count // 8 * 8
            given = (stook.asarray(a[:rows], device=device) for a in (values, ids))
            assert_same_values(np.asarray(stook.segment_reduce(*given, 8, reduce=reduce)), expected)


def test_dtype_chooses_the_result():
    def one(values, reduce, **options):
        return stook.segment_reduce(values, [0, 0], reduce=reduce, **options)

    assert one([True, True], "sum").tolist() == [2]
    assert one([True, True], "sum", dtype=bool).tolist() == [True]
    assert one(np.uint8([200, 200]), "sum").tolist() == [400]
    assert one(np.uint8([200, 200]), "sum", dtype="uint8").tolist() == [144]
    assert one([1, 2], "mean").tolist() == [1.5]
    assert one([1, 2], "mean", dtype=int).tolist() == [1]
    assert one(np.float16([6e4, 6e4]), "sum", dtype="f4").tolist() == [12e4]
    assert one([1, 2], "sum", dtype=complex).tolist() == [3]
    assert [a.tolist() for a in one([1, 2], "max", dtype="f4", return_arg=True)] == [[2], [1]]
    with pytest.raises(TypeError, match="values of float64 would lose their value"):
        one([0.5, 0.5], "sum", dtype=int)


@pytest.mark.parametrize("spacing", [10**7, 2**59])
def test_softmax_takes_no_memory_for_empty_segments(rng, device, spacing):
    for count in (10, 1500):
        values, ids = rng.standard_normal((count, 64)).astype("f4"), rng.integers(0, 10, count)
        expected = np.empty_like(values)
        for segment in np.unique(ids):
            expected[ids == segment] = scipy.special.softmax(values[ids == segment], axis=0)
        given = [stook.asarray(a, device=device) for a in (values, ids * spacing)]
        np.testing.assert_allclose(stook.segment_softmax(*given), expected, rtol=1e-5)
    with pytest.raises(IndexError, match=f"index {ids.max() * spacing} is out of range"):
        np.asarray(stook.segment_softmax(*given, ids.max() * spacing))


def test_no_rows_no_segments_no_columns():
    none = np.zeros((0, 2), "f4")
    for ids in ([], stook.Segments([], 2), stook.Segments.from_offsets([0, 0, 0])):
        for reduce, empty in (("sum", 0), ("prod", 1), ("mean", 0), ("logsumexp", -np.inf)):
            assert stook.segment_reduce(none, ids, 2, reduce=reduce).tolist() == [[empty] * 2] * 2
        assert stook.segment_reduce(none, ids, 2, reduce="min", return_arg=True)[1].max() == -1
        assert stook.segment_softmax(none, ids, 2).shape == (0, 2)
    assert stook.segment_reduce(none, []).shape == (0, 2)
    assert stook.segment_reduce(none, stook.Segments.from_offsets([0])).shape == (0, 2)
    assert stook.segment_reduce(none.T, [0, 3]).shape == (4, 0)
    for function in (stook.segment_reduce, stook.segment_softmax):
        with pytest.raises(IndexError, match="index -1"):
            function([1.0], [-1])


@pytest.mark.usefixtures("small_tasks")
def test_segments_are_a_stable_snapshot(rng):
    for dtype in ("i8", "u1", ">i4"):
        ids = relaid(rng, rng.integers(0, 9, 500).astype(dtype))
        segments, before = stook.Segments(ids), ids.copy()
        ids[:] = 0
        segments.offsets[:] = segments.ids[:] = 99
        assert segments.num_segments == 9
        assert segments.ids.tolist() == before.tolist()
        assert np.diff(segments.offsets).tolist() == np.bincount(before).tolist()
        assert segments._packed[500:1000].tolist() == np.argsort(before, kind="stable").tolist()


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "logsumexp"])
def test_memory_does_not_grow_with_the_updates(rng, reduce):
    values, ids = np.ones((200_000, 64), np.float16), rng.integers(0, 100, 200_000)
    stook.segment_reduce(values, ids, 100, reduce=reduce)
    stook.empty_cache()
    tracemalloc.start()
    stook.segment_reduce(values, ids, 100, reduce=reduce)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.nbytes / 10


@pytest.mark.usefixtures("small_tasks")
def test_short_rows_from_memory_are_summed_in_their_own_order(rng, tune):
    values, ids = small_numbers(rng, (2000, 64), "f4"), rng.integers(0, 100, 2000)
    expected = np.zeros((100, 64), "f4")
    np.add.at(expected, ids, values)
    for share in (1, 0):
        tune(copies, KEPT_SHARE=share)
        for spelled in (ids, stook.Segments(ids, 100)):
            assert_same_values(stook.segment_reduce(values, spelled, 100), expected)
        plan = str(stook.plan(stook.segment_reduce, values, spelled, 100))
        assert ("a table for each task" in plan) == (share == 0)
