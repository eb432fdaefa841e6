import platform
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest

from stook.bench import harness
from stook.bench.suite import Contest
from tests.processes import run_python

EXPECTED = np.arange(4.0)


@pytest.mark.parametrize("wrong", [EXPECTED + 1e-3, EXPECTED[:3], EXPECTED * np.nan])
@pytest.mark.parametrize("tolerance", [0, 1e-6])
def test_a_wrong_result_is_never_timed(wrong, tolerance):
    with pytest.raises(harness.WrongResultError, match="stook gave a wrong result for sums"):
        harness.measure("sums", Contest(EXPECTED, wrong.copy, {}, tolerance))
    with pytest.raises(harness.WrongResultError, match="rival gave"):
        harness.measure("sums", Contest(EXPECTED, EXPECTED.copy, {"rival": wrong.copy}, tolerance))


class Clock:
    """Moves only when a contender runs."""

    def __init__(self):
        self.now, self.order, self.is_alone = 0.0, [], False

    def taking(self, *seconds, alone=None):
        """Its calls take those times, and the last from then on."""
        left = list(seconds)

        def run():
            spent = left.pop(0) if left[1:] else left[0]
            self.order.append(alone if self.is_alone else spent)
            self.now += self.order[-1]
            return EXPECTED

        return run

    def forms(self, name):
        @contextmanager
        def alone():
            self.is_alone = True
            yield
            self.is_alone = False

        return [nullcontext, alone]


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(harness.time, "perf_counter", lambda: clock.now)
    return clock


def test_contenders_alternate_and_the_ratio_is_to_the_fastest_peer(clock):
    rivals = {"slow": clock.taking(7), "fast": clock.taking(2), "far behind": clock.taking(9)}
    result = harness.measure("", Contest(EXPECTED, clock.taking(1), rivals))
    assert (result.fastest_peer, result.ratio, result.doubts) == ("fast", 2, [])
    assert clock.order[4:] == [9, 2, 7, 1, 1, 7, 2, 2, 7, 1]


@pytest.mark.parametrize(
    ("threaded", "alone", "doubts"),
    [(2, 4, []), (4, 2, []), (80, 2, ["the threads of rival stalled: 40 times its time on one"])],
)
def test_a_peer_gets_the_better_of_one_thread_and_all(clock, threaded, alone, doubts):
    contest = Contest(EXPECTED, clock.taking(1), {"rival": clock.taking(threaded, alone=alone)})
    result = harness.measure("", contest, forms=clock.forms)
    assert (result.ratio, result.doubts) == (2, doubts)


def test_unsteady_turns_are_doubted(clock):
    contest = Contest(EXPECTED, clock.taking(1), {"rival": clock.taking(1, 1, 50)})
    (doubt,) = harness.measure("", contest).doubts
    assert doubt == "rival was unsteady: its median turn took 50.0 times its quickest"


@pytest.mark.parametrize(
    ("cores", "doubts"), [(1.9, []), (1.1, ["the machine is busy: 2 threads got 1.1 cores"])]
)
def test_a_busy_machine_is_noticed(clock, monkeypatch, cores, doubts):
    monkeypatch.setattr(harness.hashlib, "sha256", lambda _: setattr(clock, "now", 1))
    monkeypatch.setattr(harness.time, "process_time", lambda: cores * clock.now)
    assert harness.busy_machine(2) == doubts


def test_a_stream_runs_each_call_once_and_does_not_count_the_warm_up(clock):
    def calls(seconds):
        return [Contest(EXPECTED, clock.taking(s), {"rival": clock.taking(60)}) for s in seconds]

    rounds = [calls([1000] * 4)] * harness.WARM_UP_ROUNDS + [calls([500, 1, 2, 6])]
    result = harness.measure_stream("", iter(rounds))
    assert (result.ours, result.ratio) == (3, 20)
    assert [s for s in clock.order if s != 60] == [1000] * 8 + [500, 1, 2, 6]


@pytest.mark.parametrize("spoiled", range(4))
def test_a_stream_is_checked_in_every_round(spoiled):
    rounds = ([Contest(EXPECTED + (n == spoiled), EXPECTED.copy, {})] for n in range(4))
    with pytest.raises(harness.WrongResultError):
        harness.measure_stream("", rounds)


def test_the_libraries_really_go_to_one_thread_and_back():
    printed = run_python("""
        import threadpoolctl, torch
        from stook.bench.peers import OPENBLAS, Peers
        peers = Peers(2)
        def blas():
            pools = threadpoolctl.threadpool_info()
            return max(pool["num_threads"] for pool in pools if pool["user_api"] == "blas")
        for name, count in (("index_add_", torch.get_num_threads), (OPENBLAS, blas)):
            for form in peers.forms(name) * 2:
                with form():
                    print(count(), end="")
    """)
    assert printed == "21212121"


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the settings are glibc's")
def test_the_allocator_keeps_its_memory():
    printed = run_python("""
        import resource, numpy as np
        from stook.bench.peers import keep_memory
        def faults():
            np.ones(10**7)
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            np.ones(10**7)
            return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
        print(faults() > 30, keep_memory(), faults() > 30)
    """)
    assert printed == "True True False"
