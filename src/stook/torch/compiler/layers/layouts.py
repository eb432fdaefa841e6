"""Keeps images channels-last between layers, and restores PyTorch's strides wherever they show."""

from __future__ import annotations

from collections.abc import Collection

from torch.fx import Graph, Node

from stook.core.operation import Declined
from stook.torch.compiler.blocks import Blocks
from stook.torch.compiler.formulas import is_elementwise
from stook.torch.compiler.layers.pooling import POOLINGS, Pooling
from stook.torch.compiler.nodes import (
    aliased_by,
    example,
    insert,
    is_in_place,
    is_plain,
    name_of,
)
from stook.torch.compiler.parts import Replacement, laid_out, order_of

# Their values do not depend on strides, and they have kernels for channels-last images.
_INDIFFERENT = {
    *("batch_norm", "group_norm", "cat", "concat", "pad", "interpolate", "mean", "sum", "prelu"),
    *("max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "mish"),
}


def keep_channels_last(
    graph: Graph, convolutions: Collection[Node], blocks: Blocks, reasons: dict[Node, str]
) -> None:
    """A result is *loose* while its strides may differ from those that eager PyTorch gives it."""
    loose = set(convolutions)
    for node in list(graph.nodes):
        if node not in loose and loose.isdisjoint(node.all_input_nodes):
            continue
        if not is_plain(node) or (is_in_place(node) and node.all_input_nodes[0] not in loose):
            continue  # a write keeps the strides of its target
        if name_of(node) in POOLINGS:
            try:
                node = Pooling(node).install()
            except Declined as reason:
                reasons[node] = str(reason)
        loose.add(node)
        # After a write, a copy would no longer equal its source.
        strict = [user for user in node.users if blocks.is_written(node) or _sees_strides(user)]
        if strict:
            restored = insert(min(strict), laid_out, node, order_of(node), value=example(node))
            for user in strict:
                user.replace_input_with(node, restored)


def _sees_strides(node: Node) -> bool:
    if isinstance(node.target, Replacement):
        return not node.target.takes_any_strides
    if name_of(node) == "size":
        return False
    if not is_plain(node) or (aliased_by(node) and not is_in_place(node)):
        return True
    return not (name_of(node) in _INDIFFERENT or is_elementwise(node))
