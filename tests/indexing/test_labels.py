"""`Segments.from_keys`, against NumPy and pandas."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

import stook
from stook.indexing.labels import cpu
from tests.arrays import guarded, relaid


def check(keys, table, sort):
    """`table` has the same keys, as (rows, k) numbers in the same order."""
    segments, first = stook.Segments.from_keys(keys, sort=sort)
    _, firsts, ids = np.unique(table, axis=0, return_index=True, return_inverse=True)
    if not sort:
        ids, firsts = np.argsort(np.argsort(firsts))[ids], np.sort(firsts)
    assert np.asarray(first).tolist() == firsts.tolist()
    assert np.asarray(segments.ids).tolist() == ids.ravel().tolist()
    assert segments.num_segments == len(firsts)
    return segments


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize("dtype", ["u8", ">i2", "?"])
def test_one_column(rng, tune, dtype):
    tune(cpu, FIRST_BITS=6, CACHED_BITS=10, _BLOCK=32)
    for rows, distinct in [(0, 1), (1, 1), (70, 9), (5000, 40), (5000, 9000)]:
        keys = rng.integers(-(2**63), 2**63 - 1, distinct)[rng.integers(0, distinct, rows)]
        keys = guarded(keys > 0 if dtype == "?" else keys.astype(dtype))
        for sort in (False, True):
            check(keys, keys, sort)


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize("sort", [False, True])
def test_several_columns(rng, tune, sort):
    tune(cpu, FIRST_BITS=6, _BLOCK=32)
    table = rng.integers(-3, 4, (3000, 4))
    check(relaid(rng, table), table, sort)
    check((table[:, 0].astype("i1"), table[:, 1:3], table[:, 3].tolist()), table, sort)
    check(torch.tensor(table), table, sort)


def test_keys_of_32_bits_and_fewer(rng, tune):
    tune(cpu, FIRST_BITS=6, CACHED_BITS=7)
    table = rng.choice([0, 1, 2**31, 2**32 - 1], (3000, 5))
    for width in (3, 5):
        check(guarded(table[:, :width].astype("u4")), table[:, :width], False)
    check((table[:, 0].astype("i4"), table[:, 1].astype("u4")), table[:, :2], False)


def test_no_rows_on_a_device(gpu):
    table = np.zeros((0, 2), int)
    assert check(stook.asarray(table, device=gpu), table, False).ids.device == gpu


WORDS, RANKS = ["pear", None, "fig", "pear", None, ""], [2, 3, 1, 2, 3, 0]
NUMBERS = [7, None, -1, 7, None, -5]
COLUMNS = {
    "pandas text": pd.Series(WORDS, index=range(6, 0, -1)),
    "pandas category": pd.Series(WORDS, dtype="category"),
    "pandas nullable": pd.Series(NUMBERS, dtype="Int64"),
    "pandas array": pd.array(NUMBERS),
    "pandas frame": pd.DataFrame({"same": True, "word": WORDS}),
    "pandas zoned times": pd.Series(pd.to_datetime(NUMBERS, utc=True)),
    "polars text": pl.Series(WORDS),
    "polars category": pl.Series(WORDS, dtype=pl.Categorical),
    "polars enum": pl.Series(WORDS, dtype=pl.Enum(["", "fig", "pear"])),
    "polars nullable": pl.Series(NUMBERS),
    "polars dates": pl.Series(NUMBERS).cast(pl.Date),
    "polars decimals": pl.Series(NUMBERS).cast(pl.Decimal(9, 2)),
    "polars frame": pl.DataFrame({"same": [True] * 6, "word": WORDS}),
    "Arrow table": pa.table({"same": [True] * 6, "number": NUMBERS}),
    "Arrow views": pa.array(WORDS, pa.string_view()),
    "Arrow text": pa.array(WORDS),
    "Arrow chunks": pa.chunked_array([WORDS[:2], WORDS[2:]]),
    "Arrow dictionary": pa.array(WORDS).dictionary_encode(),
    "Arrow nullable": pa.array(NUMBERS),
    "NumPy times": np.array(NUMBERS, "M8[s]"),
    "objects": np.array(["pear", None, "fig", "pear", np.nan, ""], object),
    "NumPy strings": np.array(WORDS, np.dtypes.StringDType(na_object=None)),
    "a list of words": [word or "z" * (word is None) for word in WORDS],
}


@pytest.mark.parametrize("name", COLUMNS)
def test_a_column_of_any_library_keeps_its_nulls_together_and_last(name):
    for sort in (False, True):
        check(COLUMNS[name], np.array(RANKS), sort)
        check((np.zeros(6, int), COLUMNS[name]), np.array(RANKS), sort)


def test_the_segments_are_like_any_others(rng):
    keys = rng.integers(0, 5, 40) * 10**15
    segments, _ = stook.Segments.from_keys(keys, sort=True)
    stook.plan(stook.segment_reduce, np.ones((40, 64)), segments)  # which must not group them
    for each in (segments, pickle.loads(pickle.dumps(segments)), segments.to("cpu")):
        assert np.array_equal(each.order, np.argsort(keys, kind="stable"))
        assert np.array_equal(each.counts, np.bincount(keys // 10**15))
        for width in (1, 64):
            assert np.array_equal(
                stook.segment_reduce(np.ones((40, width)), each)[:, 0], each.counts
            )


@pytest.mark.parametrize(
    ("keys", "error", "message"),
    [
        (np.ones(3), TypeError, "not float64; round them to integers"),
        (np.array([[1, "x"]], object), TypeError, "pass a tuple of columns"),
        ([{}, {}], TypeError, "from_keys: these keys cannot be grouped: .*unhashable"),
        ((), ValueError, "has 0 arrays"),
        (([1, 2], [1]), ValueError, r"as many rows, not \(2,\), \(1,\)"),
        (np.ones((2, 2, 2), int), ValueError, r"must be \(rows,\) or \(rows, k\)"),
        (np.ones((2, 0), int), ValueError, "no columns"),
    ],
)
def test_bad_keys_are_named(keys, error, message):
    with pytest.raises(error, match=message):
        stook.Segments.from_keys(keys)


def test_the_offsets_of_a_sliced_arrow_list(device):
    lists = pa.array([[1, 2], [3], [], [4, 5, 6], [7]])[1:4]
    segments = stook.Segments.from_offsets(stook.asarray(lists.offsets, device=device))
    totals = stook.segment_reduce(stook.asarray(lists.flatten(), device=device), segments)
    assert np.asarray(totals).tolist() == [3, 0, 15]
    assert np.asarray(segments.offsets).tolist() == [0, 1, 1, 4]
