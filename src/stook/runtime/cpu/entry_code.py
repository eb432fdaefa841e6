"""The native call entry: compiled code that Python calls as builtin functions.

`launch(script, *arrays)` runs a whole program. Each array is an ndarray or an address. The
script is a `bytes` of int64 words: a `Header`, then for each step a `Line` and the step's words.
"""

from __future__ import annotations

from enum import IntEnum

from stook.ir import I32, I64, POINTER, Pointer, Value
from stook.ir.host import HostBuilder
from stook.runtime.cpu.pool_code import share_out
from stook.runtime.cpu.pool_state import State

MAX_ARRAYS = 80
DONE, FAILED = 0, -1  # where a script goes after its last step
LONG = 2
_LAYOUT_WORDS = 512

# CPython's and NumPy's stable layouts, in words from the end of the object header.
_TYPE, _DATA, _RANK, _SHAPE, _STRIDES, _DTYPE = -1, 0, 1, 2, 3, 5
_DTYPE_CODE = 1  # its kind and byte order, then in the upper half its type number
_DTYPE_NAMES = 11
_NUMBERS, _HALF, _USER = 17, 23, 256  # type numbers; registered ones, as bfloat16, begin at 256
_BYTES_CONTENT = bytes.__basicsize__ - 1

PYTHON_SYMBOLS = (
    "PyBytes_FromStringAndSize",
    "PyEval_RestoreThread",
    "PyEval_SaveThread",
    "PyLong_AsLongLong",
    "PyLong_FromLongLong",
    "PyThread_acquire_lock",
    "PyThread_release_lock",
)


class Header(IntEnum):
    FIRST = 0  # the position of the first line
    RELEASES_GIL = 1
    SIZE = 2


class Line(IntEnum):
    KERNEL = 0
    GROUPS = 1
    THREADED = 2  # 0, 1, or LONG if it is worth waking workers for
    NEXT = 3
    ON_FAILURE = 4
    SIZE = 5


def launch(k: HostBuilder, state_array: Value, arguments: Value, count: Value) -> Value:
    """Returns 0, or `FAILED` if a kernel met an index that it could not use."""
    state, objects = _array_data(state_array), Pointer(arguments, POINTER)
    script = Pointer(objects[0], I64) + _BYTES_CONTENT
    buffers = k.local(MAX_ARRAYS, I64)
    for slot in k.range(0, k.min(count - 1, MAX_ARRAYS)):
        buffers[slot] = _address_of(k, state, objects[slot + 1])
    state[State.LAUNCHES] = state[State.LAUNCHES] + 1

    releases_gil, thread = script[Header.RELEASES_GIL] != 0, k.var(0)
    with k.when(releases_gil):
        thread.set(k.call("PyEval_SaveThread", POINTER).to(I64))
    position = k.var(script[Header.FIRST])
    with k.loop():
        k.break_if(position <= DONE)
        line = script.at(position)
        failed = _run_step(k, state, buffers, line)
        position.set(k.select(failed == 0, line[Line.NEXT], line[Line.ON_FAILURE]))
    with k.when(releases_gil):
        k.call("PyEval_RestoreThread", None, thread.to(POINTER))
    return k.call("PyLong_FromLongLong", POINTER, position)


def address(k: HostBuilder, state_array: Value, arguments: Value, count: Value) -> Value:
    """`address(array)`: where its data starts. Every way to ask NumPy takes a microsecond."""
    array = Pointer(arguments, POINTER)[0]
    return k.call("PyLong_FromLongLong", POINTER, _address_of(k, _array_data(state_array), array))


def layouts(k: HostBuilder, state_array: Value, arguments: Value, count: Value) -> Value:
    """`layouts(*arrays)`: their shapes, strides and dtypes as one `bytes`.

    Building and comparing the same as tuples takes longer than a small gather. It is empty unless
    all are exactly ndarrays of numbers, whose dtype one word tells in full.
    """
    words, used, state = k.local(_LAYOUT_WORDS, I64), k.var(0), _array_data(state_array)
    done = k.var(0)
    for slot in k.range(0, count):
        array = _fields(Pointer(arguments, POINTER)[slot])
        k.break_if(array[_TYPE] != state[State.ARRAY_TYPE])
        rank = array.at(_RANK).of(I32).load().to(I64)
        dtype = _fields(array.of(POINTER)[_DTYPE])
        code = dtype[_DTYPE_CODE]
        number = code >> 32
        is_number = number.below(_NUMBERS) | (number == _HALF) | (number - _USER).below(_USER)
        k.break_if(~is_number | (used + 2 * rank + 2 > _LAYOUT_WORDS))
        k.break_if(dtype[_DTYPE_NAMES] != 0)  # a number with fields laid over it
        words[used], words[used + 1] = rank, code
        used += 2
        for axis in k.range(0, rank):
            for field in (_SHAPE, _STRIDES):
                words[used] = Pointer(array.of(POINTER)[field], I64)[axis]
                used += 1
        done += 1
    size = k.select(done == count, used * 8, 0)
    return k.call("PyBytes_FromStringAndSize", POINTER, words.address, size)


def _run_step(k: HostBuilder, state: Pointer, buffers: Pointer, line: Pointer) -> Value:
    kernel, groups, words = line[Line.KERNEL], line[Line.GROUPS], line.at(Line.SIZE)
    failed = k.var(0)
    on_pool = k.var((line[Line.THREADED] != 0) & (state[State.THREADS] > 1))
    with k.when(on_pool):
        # If another caller has the pool, the cores are busy already: work alone.
        on_pool.set(k.atomic("xchg", state.at(State.TAKEN), 1) == 0)
    with k.when(on_pool):
        failed.set(share_out(k, state, kernel, buffers, words, groups, line[Line.THREADED] == LONG))
        k.atomic("xchg", state.at(State.TAKEN), 0)
    with k.otherwise():
        for group in k.range(0, groups):
            failed.set(k.call(kernel, I64, buffers.address, words.address, group))
            k.break_if(failed != 0)
    return failed


def _fields(python_object: Value) -> Pointer:
    return Pointer(python_object, I64) + object.__basicsize__


def _array_data(array: Value) -> Pointer:
    return Pointer(_fields(array).of(POINTER)[_DATA], I64)


def _address_of(k: HostBuilder, state: Pointer, array: Value) -> Value:
    result = k.var(0)
    with k.when(_fields(array)[_TYPE] == state[State.INT_TYPE]):
        result.set(k.call("PyLong_AsLongLong", I64, array))
    with k.otherwise():
        result.set(_array_data(array).to_integer())
    return result
