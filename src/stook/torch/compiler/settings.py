"""Compiles a module's float attributes in, such as `eps` and `max_val`, until they change.

With `dynamic=True`, Dynamo passes each of them to every call as a new tensor. That takes longer
than a small layer does, and an activation whose bounds are unknown cannot become an epilogue.
"""

from __future__ import annotations

from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import TensorifyState
from torch.fx import Graph

from stook.torch.compiler.nodes import example

_first_values: dict[tuple[str, str], float] = {}  # by the graph's origin and the attribute's path


def fix_settings(graph: Graph, origin: str) -> None:
    """Has Dynamo trace again if there are any, as Inductor does. It then guards their values."""
    names = set[str]()
    for node in graph.find_nodes(op="placeholder"):
        given, symbol = node.meta.get("grapharg"), getattr(example(node), "item_memo", None)
        if given is None or symbol is None or not given.pass_arg_as_tensor:
            continue
        is_setting = given.source.guard_source.is_unspecialized_nn_module()
        value = symbol.node.hint
        if is_setting and _first_values.setdefault((origin, given.source.name), value) == value:
            names.add(str(symbol.node._expr))
    if names - TensorifyState.force_specializations:
        TensorifyState.force_specializations |= names
        raise TensorifyScalarRestartAnalysis
    TensorifyState.clear()  # or later graphs would have symbols of the same names compiled in
