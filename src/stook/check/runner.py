"""Runs the cases in a process of their own, so that a crash or a hang ends only one of them."""

from __future__ import annotations

import importlib
import multiprocessing
import signal
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Literal, NamedTuple

from stook.check.case import CASES, Case, Mismatch, Skipped

FAMILIES = (
    "indexing",
    "segments",
    "groups",
    "fusion",
    "sorting",
    "arithmetic",
    "dense",
    "ragged",
    "sparse",
    "sampling",
    "standard",
    "gradients",
)
PATIENCE_SECONDS = 120.0  # for one case, its compilations included


class Outcome(NamedTuple):
    name: str
    status: Literal["passed", "skipped", "differs", "failed"]
    message: str = ""
    seconds: float = 0.0

    @property
    def is_wrong(self) -> bool:
        return self.status in ("differs", "failed")


def all_cases() -> list[Case]:
    for family in FAMILIES:
        importlib.import_module(f"stook.check.{family}")
    return CASES


def run_cases(cases: Sequence[Case], device: str) -> Iterator[Outcome]:
    """After an error the rest get a new process, since a GPU's fault spoils all later calls."""
    context, done = multiprocessing.get_context("spawn"), 0
    while done < len(cases):
        receiver, sender = context.Pipe(duplex=False)
        worker = context.Process(target=_work, args=(cases[done:], device, sender), daemon=True)
        worker.start()
        sender.close()
        try:
            for case in cases[done:]:
                start = time.perf_counter()
                try:
                    late = Outcome(case.name, "failed", f"no answer in {PATIENCE_SECONDS:g} s")
                    outcome = receiver.recv() if receiver.poll(PATIENCE_SECONDS) else late
                except EOFError:
                    worker.join()
                    outcome = Outcome(case.name, "failed", f"crashed with status {worker.exitcode}")
                done += 1
                yield outcome._replace(seconds=round(time.perf_counter() - start, 3))
                if outcome.status == "failed":
                    break
        finally:
            worker.kill()
            worker.join()
            receiver.close()


def _work(cases: Sequence[Case], device: str, sender: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends us
    for case in cases:
        try:
            case.run(device)
            sender.send(Outcome(case.name, "passed"))
        except Skipped as reason:
            sender.send(Outcome(case.name, "skipped", str(reason)))
        except Mismatch as problem:
            sender.send(Outcome(case.name, "differs", str(problem)))
        except Exception as error:
            sender.send(Outcome(case.name, "failed", f"{type(error).__name__}: {error}"))
            return
