"""Device work, host reads, host writes and views in any order, against a model in NumPy."""

from dataclasses import dataclass

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    Bundle,
    RuleBasedStateMachine,
    invariant,
    rule,
    run_state_machine_as_test,
)

import stook

SIZE = 4  # every view is one row of a matrix, or all of it
NUMBERS = st.integers(-9, 9)


@dataclass
class Memory:
    state: str


@dataclass
class Pair:
    array: stook.Array
    model: np.ndarray
    memory: Memory

    @property
    def is_whole(self):
        return self.model.ndim == 2


class Arrays(RuleBasedStateMachine):
    """The model moves data only when the side that needs it is behind."""

    pairs = Bundle("pairs")

    def __init__(self, device):
        super().__init__()
        self.device, self.everything = device, []
        self.uploads, self.downloads = stook.stats().uploads, stook.stats().downloads

    def new(self, array, model, memory):
        self.everything.append(Pair(array, model, memory))
        return self.everything[-1]

    def device_reads(self, *pairs):
        for pair in pairs:
            if pair.memory.state == "host":
                self.uploads, pair.memory.state = self.uploads + 1, "synced"

    def host_reads(self, pair):
        if pair.memory.state == "device":
            self.downloads, pair.memory.state = self.downloads + 1, "synced"

    @rule(target=pairs, start=NUMBERS, order=st.sampled_from("CF"))
    def upload(self, start, order):
        model = np.arange(start, start + SIZE**2, dtype="i4").reshape(SIZE, SIZE, order=order)
        given = model.copy(order)
        array, given[...] = stook.asarray(given, device=self.device), 99
        self.uploads += 1
        return self.new(array, model, Memory("synced"))

    @rule(target=pairs, pair=pairs, row=st.integers(-1, SIZE - 1))
    def view(self, pair, row):
        if row < 0 or not pair.is_whole:
            return self.new(pair.array.T, pair.model.T, pair.memory)
        return self.new(pair.array[row], pair.model[row], pair.memory)

    @rule(target=pairs, a=pairs, b=pairs)
    def add(self, a, b):
        self.device_reads(a, b)
        matrix = stook.zeros((SIZE, SIZE), "i4", device=self.device)
        matrix[...] = a.array + b.array
        return self.new(
            matrix, np.broadcast_to(a.model + b.model, matrix.shape).copy(), Memory("device")
        )

    @rule(pair=pairs, number=NUMBERS)
    def update(self, pair, number):
        self.device_reads(pair)
        pair.array += number
        pair.model += number
        pair.memory.state = "device"

    @rule(to=pairs, source=pairs)
    def assign(self, to, source):
        if source.model.ndim <= to.model.ndim:
            self.device_reads(source, *[to] * (not to.is_whole))
            to.array[...], to.model[...], to.memory.state = source.array, source.model, "device"

    @rule(pair=pairs)
    def read(self, pair):
        self.host_reads(pair)
        seen = np.asarray(pair.array)
        assert seen.tolist() == pair.model.tolist()
        seen[...] = 99

    @rule(pair=pairs, key=st.sampled_from([1, slice(2), [0, 3], ...]), number=NUMBERS)
    def write(self, pair, key, number):
        if not (key is ... and pair.is_whole):
            self.host_reads(pair)
        pair.array[key], pair.model[key], pair.memory.state = number, number, "host"

    @rule(pair=pairs)
    def open_on_host(self, pair):
        self.host_reads(pair)
        with pair.array.host() as view:
            view *= -1
        pair.model *= -1
        pair.memory.state = "host"

    @invariant()
    def states_and_transfers_are_the_model_s(self):
        assert (stook.stats().uploads, stook.stats().downloads) == (self.uploads, self.downloads)
        assert all(pair.array.state == pair.memory.state for pair in self.everything)

    def teardown(self):
        for pair in self.everything:
            self.read(pair)


def test_no_stale_read_no_lost_write_and_no_needless_transfer(gpu):
    budget = settings(
        max_examples=40,
        stateful_step_count=30,
        deadline=None,
        derandomize=True,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: Arrays(gpu), settings=budget)
