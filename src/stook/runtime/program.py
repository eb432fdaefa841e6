"""A program is the launches of one call, in order. It stops at the first that fails."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from stook.ir import Step


class Branch(NamedTuple):
    """A choice that depends on the data: `then` if no step of `probe` fails, else `otherwise`."""

    probe: Sequence[Step]
    then: Program
    otherwise: Program


Program: TypeAlias = Sequence[Step | Branch]


def all_steps(program: Program) -> Iterator[Step]:
    for node in program:
        if isinstance(node, Branch):
            yield from node.probe
            yield from all_steps(node.then)
            yield from all_steps(node.otherwise)
        else:
            yield node
