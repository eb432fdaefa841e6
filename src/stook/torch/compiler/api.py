"""`backend`, which `torch.compile` finds through the entry point "stook"."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch.fx import Graph, GraphModule, Node

from stook.core.call import effect
from stook.torch.compiler.blocks import Blocks
from stook.torch.compiler.layers import layouts, products, stacks
from stook.torch.compiler.messages.regions import regions_of
from stook.torch.compiler.nodes import example, is_plain, name_of, spelling_of
from stook.torch.compiler.parts import Replacement, laid_out
from stook.torch.compiler.reports import REPORTS, Report
from stook.torch.compiler.settings import fix_settings
from stook.torch.compiler.sizes import Sizes

# They change a tensor's shape or history in place, and with it the examples of earlier nodes.
_REDESCRIBING = {
    *("as_strided_", "resize_", "resize_as_", "set_", "squeeze_", "swapaxes_", "swapdims_", "t_"),
    *("transpose_", "unsqueeze_", "detach_", "requires_grad_"),
}
_NO_GAIN = "there is nothing to gain"


def backend(module: GraphModule, inputs: Sequence[Any], **options: Any) -> Callable[..., Any]:
    """Compile one graph of a model, as `torch.compile(model, backend="stook")` does for each.

    >>> import torch
    >>> layer = torch.compile(torch.nn.Conv2d(3, 8, 3).eval(), backend="stook")
    >>> tuple(layer(torch.ones(1, 3, 5, 5)).shape)
    (1, 8, 3, 3)

    `module` is the graph that Dynamo recorded, and `inputs` are those of its first call. There
    are no `options`.
    """
    if options:
        raise TypeError(f"the stook back end has no {' and no '.join(options)}; leave that out")
    report, reasons = Report(_origin(module.graph)), dict[Node, str]()
    fix_settings(module.graph, report.origin)
    REPORTS.append(report)
    graph = Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    if not (obstacle := _obstacle(graph, inputs)):
        _take_over(graph, reasons)
    for node in graph.nodes:
        if isinstance(node.target, Replacement):
            report.taken += node.target.parts
        elif node.op.startswith("call") and is_plain(node) and node.target is not laid_out:
            reason = obstacle or reasons.get(node, _NO_GAIN)
            report.left.setdefault(reason, Counter())[name_of(node) or node.name] += 1
    if not report.taken:
        return module.forward
    for node in graph.nodes:
        node.meta = {}  # or the compiled function would keep every fake tensor
    forward = GraphModule(module, graph).forward
    return lambda *inputs: effect(partial(forward, *inputs), _refuse_plan)


def _refuse_plan() -> NoReturn:
    """The graph would keep groupings and packed weights that no kernel has written."""
    raise TypeError("plan: a compiled model has no plan; see `stook.torch.report`")


def _take_over(graph: Graph, reasons: dict[Node, str]) -> None:
    sizes = Sizes(graph)
    blocks = Blocks(graph)
    for block in blocks:
        for region in regions_of(block, sizes, blocks, reasons):
            region.install()
    convolutions = [call for block in blocks for call in products.take_over(block, reasons)]
    layouts.keep_channels_last(graph, convolutions, blocks, reasons)
    for block in blocks:
        stacks.stack_layers(block)


def _obstacle(graph: Graph, inputs: Sequence[Any]) -> str | None:
    """Why all of the graph stays PyTorch's."""
    for given in filter(torch.is_tensor, inputs):
        if type(given) not in (torch.Tensor, torch.nn.Parameter):
            return f"an input is a {type(given).__name__}, which may redefine any operator"
    for node in graph.nodes:
        if spelling_of(node) in _REDESCRIBING and example(node) is not None:
            return f"`{spelling_of(node)}` changes what the graph knows of a tensor"
    return None


def _origin(graph: Graph) -> str:
    """The outermost `forward` that the graph starts in, or else the outermost function."""
    trace = next((node.stack_trace for node in graph.nodes if node.stack_trace), "")
    frames = re.findall(r'File "(.*)", line (\d+), in (.*)', trace) or [("", 0, "a function")]
    file, line, function = min(frames, key=lambda frame: frame[2] != "forward")
    return f"{function} ({file}:{line})"
