"""Keys and arguments that are not plain arrays give NumPy's result, or say what to do."""

import numpy as np
import pytest
import scipy.sparse

import stook


class Index:
    def __init__(self, number):
        self.number = number

    def __index__(self):
        return self.number


def records():
    x = np.zeros(5, [("flag", "i1"), ("weight", "f4"), ("pair", "i4", (2,))])
    x["flag"], x["weight"], x["pair"] = 7, np.arange(5) / 2, np.arange(10).reshape(5, 2)
    return x


@pytest.mark.parametrize("item", [True, False, None, np.zeros(1, int)], ids=repr)
@pytest.mark.parametrize("count", [65, 78, 79, 80, 200, 10**5])
def test_a_key_that_is_too_long_for_numpy_is_an_index_error(item, count):
    x, key = np.ones(1), (item,) * count
    at, own = stook.at(x)[key], stook.asarray(x)
    for call in (lambda: x[key], at.get, lambda: at.add(1), lambda: own[key]):
        with pytest.raises(IndexError):
            call()


def test_the_longest_key_of_bools():
    x, key = np.arange(3.0), (True,) * 63
    assert np.array_equal(stook.at(x)[key].get(), x[key])
    assert stook.at(x)[key].add(1).tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    "key", [Index(1), (Index(-1), Index(2)), ([0, 2], Index(1)), np.s_[Index(1) :, Index(0)]]
)
def test_a_key_with_only_an_index_method(key):
    x = np.arange(12).reshape(3, 4)
    own, expected = stook.asarray(x.copy()), x.copy()
    for got in (stook.at(x)[key].get(), stook.at(x)[key].get("wrap"), own[key]):
        assert np.array_equal(got, x[key])
    own[key] = expected[key] = -1
    assert np.array_equal(own, expected)
    assert np.array_equal(stook.at(x)[key].set(-1), expected)


@pytest.mark.parametrize("key", ["flag", "weight", "pair", ["pair", "flag"]])
def test_field_names(key):
    x, expected = records(), records()
    got = stook.at(x)[key].get()
    assert got.dtype == x[key].dtype
    assert np.array_equal(got, x[key])
    assert not np.shares_memory(got, x)
    expected[key] = x[key][::-1]
    assert np.array_equal(stook.at(x)[key].set(x[key][::-1]), expected)
    assert np.array_equal(x, records())
    assert stook.at(x)[key].set(x[key][::-1], out=x) is x
    assert np.array_equal(x, expected)


@pytest.mark.parametrize("key", ["flag", "weight", "pair"])
@pytest.mark.parametrize("is_aligned", [False, True])
def test_a_field_of_a_stook_array_is_a_view(device, key, is_aligned):
    expected = records().astype(np.dtype(records().dtype.descr, align=is_aligned))
    x = stook.asarray(expected.copy(), device=device)
    assert np.array_equal(x[1:][key], expected[1:][key])
    assert np.array_equal(stook.at(x)[key].add(2)[key], expected[key] + 2)
    for each in (x, expected):
        each[key] += 1
        each[key][0] = 9
    assert np.array_equal(np.asarray(x), expected)
    with pytest.raises(ValueError, match="no field 'other'"):
        x["other"]


def test_arrow_arrays():
    pa = pytest.importorskip("pyarrow")
    assert stook.take(pa.array([True, False]), pa.array([1, 0])).tolist() == [False, True]
    assert stook.at(np.arange(3))[pa.array([False, True, True])].get().tolist() == [1, 2]
    for nulls in (pa.array([1, None]), pa.chunked_array([[1], [None]])):
        with pytest.raises(ValueError, match=r"take: 1 of .* null; use its \.fill_null"):
            stook.take(nulls, [0])
    labels = pa.array(["b", "a", "b"])
    with pytest.raises(TypeError, match=r"string .*dictionary_encode\(\)\.indices"):
        stook.segment_reduce([1, 2, 4], labels)
    assert stook.segment_reduce([1, 2, 4], labels.dictionary_encode().indices).tolist() == [5, 2]


def test_a_scipy_matrix_is_not_dense():
    with pytest.raises(TypeError, match=r"take: a SciPy csr_matrix .*\.toarray\(\)"):
        stook.take(scipy.sparse.csr_matrix(np.eye(2)), [0], axis=0)


@pytest.mark.parametrize(
    "ids",
    [["a", "b"], np.array(["a", "b"], object), [1, 10**15], [1, 10**30], np.array([1, 10**30])],
)
def test_labels_are_to_be_numbered(ids):
    for call in (lambda: stook.segment_reduce([1.0, 2.0], ids), lambda: stook.Segments(ids)):
        with pytest.raises((TypeError, IndexError, MemoryError), match=r"np\.unique"):
            call()


def test_the_most_arrays_that_a_call_takes():
    """Each has a place in the native entry's tables."""
    x, key = np.ones((1,) * 64), (np.zeros((1,) * 64, int),) * 64
    assert stook.at(x)[key].add(1).sum() == 2
    running_sums = stook.fuse(lambda *a: tuple(sum(a[i + 1 :], a[i]) for i in range(15)))
    assert [each[0] for each in running_sums(*np.ones((64, 1)))] == list(range(64, 49, -1))
