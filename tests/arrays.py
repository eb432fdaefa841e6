"""Inputs that try to catch a kernel out: odd strides, and memory that ends at a guard page."""

import ctypes
import mmap

import numpy as np

_PROT_NONE = 0
_libc = ctypes.CDLL(None, use_errno=True)


def random_bytes(rng, shape, dtype):
    """Any bit pattern, so that a copy is right only if every byte is."""
    dtype = np.dtype(dtype)
    size = int(np.prod(shape, dtype=np.int64)) * dtype.itemsize
    return np.frombuffer(bytearray(rng.bytes(size)), dtype).reshape(shape)


def small_numbers(rng, shape, dtype, top=4):
    """Whole numbers whose sums are exact in any order."""
    dtype = np.dtype(dtype)
    values = rng.integers(0 if dtype.kind in "bu" else -top, 2 if dtype.kind == "b" else top, shape)
    if dtype.kind == "c":
        values = values + 1j * rng.integers(-top, top, shape)
    return np.asarray(values).astype(dtype)


def guarded(array, at_end=True):
    """A copy that touches an unreadable page, so that one byte too far ends the process."""
    pages = -(-array.nbytes // mmap.PAGESIZE)
    memory = mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE)
    address = np.frombuffer(memory, np.uint8).ctypes.data
    for page in (0, pages + 1):
        start = ctypes.c_void_p(address + page * mmap.PAGESIZE)
        assert _libc.mprotect(start, ctypes.c_size_t(mmap.PAGESIZE), _PROT_NONE) == 0
    offset = (pages + 1) * mmap.PAGESIZE - array.nbytes if at_end else mmap.PAGESIZE
    copy = np.ndarray(array.shape, array.dtype, memory, offset)
    copy[...] = array
    return copy


def relaid(rng, array):
    """The same values in a random layout."""
    array = np.asarray(array)
    kind = rng.choice(["guarded", "guarded", "unaligned", "strided"])
    if kind == "guarded":
        return guarded(array, at_end=rng.random() < 0.7)
    if kind == "unaligned":
        copy = np.ndarray(array.shape, array.dtype, bytearray(array.nbytes + 1), 1)
    else:
        steps, order = rng.choice([1, 1, 2, -1], array.ndim), rng.permutation(array.ndim)
        shape = np.array(array.shape, int) * np.abs(steps)
        larger = guarded(np.zeros(shape[order], array.dtype)).transpose(np.argsort(order))
        copy = larger[(*(slice(None, None, step) for step in steps), ...)]
    copy[...] = array
    return copy


def random_shape(rng, ranks=(1, 4), sizes=(1, 2, 3, 5, 8, 17)):
    return tuple(int(size) for size in rng.choice(sizes, rng.integers(*ranks)))


def pick(rng, options):
    return options[rng.integers(len(options))]


def assert_same_bytes(actual, expected):
    expected = np.asarray(expected)
    assert type(actual) is np.ndarray
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.tobytes() == expected.tobytes()


def assert_same_values(actual, expected):
    """Equal, except that NaN is NaN and the two zeros are one."""
    expected = np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.name == "bfloat16":
        actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_array_equal(actual, expected)
