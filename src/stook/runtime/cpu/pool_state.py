"""The layout of the words that the pool's threads, and Python, share."""

from enum import IntEnum

MAX_THREADS = 256


class State(IntEnum):
    """Words that different threads write are 128 bytes apart."""

    SEATED = 0  # threads with a seat, the caller included
    TAKEN = 1  # 1 while some caller owns the pool
    LAUNCHES = 2
    HELPED = 4  # whether a worker took part in the last job
    TEAM_OWNER = 5  # the thread whose OpenMP team we may borrow, or 0
    TEAM_CLOCK = 6  # the CPU-time clock of one member
    JOIN = 7  # this and the next four are the addresses of functions
    GOMP_PARALLEL = 8
    OMP_GET_THREAD_NUM = 9
    OMP_GET_MAX_THREADS = 10
    PTHREAD_GETCPUCLOCKID = 11
    LAST_END = 12  # when the last job ended, in nanoseconds
    READ_TENSOR = 13  # the address of that function, once a tensor has been met
    FOLLOWED = 14  # the address of PyTorch's `get_num_threads`, while it decides ours
    JOB = 16  # counts jobs; workers wait for it to change
    SHARERS = 17
    KERNEL = 18
    BUFFERS = 19
    WORDS = 20
    FLOAT_MODE = 21
    PENDING = 32  # groups not yet finished
    FAILED = 33
    SEATS = 48


class Seat(IntEnum):
    """Words of one thread's seat. Seat 0 is the caller's."""

    LEFT = 0  # groups of this share that nobody has claimed
    END = 1
    ASLEEP = 8
    LOCK = 9  # a CPython lock, held except to wake the thread
    NUMBER = 10
    SIZE = 16


STATE_WORDS = State.SEATS + MAX_THREADS * Seat.SIZE
