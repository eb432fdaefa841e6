"""A call's parameters as JSON, for traced graphs and the files that `torch.export` saves.

The integers are taken out, so that they can stay symbolic. A record is an object with its class
under "" and its fields by name, so a field that is added with a default keeps old files readable.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, get_args, get_type_hints

from stook.core.operation import Operation

FORMAT = 1

_parse = functools.lru_cache(1024)(json.loads)


def encode(node: Any) -> tuple[list[int], str]:
    numbers: list[int] = []

    def visit(node: Any) -> Any:
        if names := _fields_of(type(node)):
            return {"": type(node).__name__, **{name: visit(getattr(node, name)) for name in names}}
        if isinstance(node, tuple):
            return list(map(visit, node))
        if node is None or isinstance(node, bool | str):
            return node
        numbers.append(node)
        return 0

    return numbers, json.dumps([FORMAT, visit(node)])


def decode(operation: Operation[Any], numbers: Sequence[int], form: str) -> Any:
    """It makes only tuples, and the records that the type of `operation`'s parameters names."""
    try:
        version, node = _parse(form)
        if version != FORMAT:
            raise ValueError(f"it has format {version!r}, and this stook reads {FORMAT}")
        return _decoded(node, iter(numbers), _records(type(operation)))
    except (KeyError, TypeError, ValueError, StopIteration) as error:
        raise ValueError(
            f"{operation.name}: a saved call is damaged, or needs a later stook: {error!r}"
        ) from None


def _decoded(node: Any, numbers: Iterator[int], records: dict[str, type]) -> Any:
    if type(node) is list:
        return tuple([_decoded(item, numbers, records) for item in node])
    if type(node) is dict:
        given = {name: _decoded(item, numbers, records) for name, item in node.items() if name}
        return records[node[""]](**given)
    return next(numbers) if type(node) is int else node


def _fields_of(kind: Any) -> Sequence[str]:
    return [f.name for f in fields(kind)] if is_dataclass(kind) else getattr(kind, "_fields", ())


@functools.cache
def _records(operation: type) -> dict[str, type]:
    found: dict[str, type] = {}
    hints = [base for each in operation.__mro__ for base in getattr(each, "__orig_bases__", ())]
    while hints:
        hints += get_args(hint := hints.pop())
        if isinstance(hint, type) and _fields_of(hint) and hint.__name__ not in found:
            found[hint.__name__] = hint
            hints += get_type_hints(hint).values()
    return found
