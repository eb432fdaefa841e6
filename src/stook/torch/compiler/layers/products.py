"""Hands convolutions and linear layers to `dense`, with the nodes around them folded in.

Before a convolution that is its padding with zeros. After either it is batch normalisation in eval
mode, which goes into the weights, and any element-wise work, which becomes the epilogue.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from stook.core.operation import Declined, Spelling, Tensor
from stook.dense.api import fused_call, pack, with_epilogue
from stook.dense.conv.api import conv2d
from stook.dense.conv.geometry import as_options
from stook.dense.epilogue import ACTIVATIONS, MAX_OPERANDS
from stook.dense.matmul import matmul
from stook.torch.compiler.formulas import Function, expression_of, is_elementwise, typed
from stook.torch.compiler.layers.stacks import Stackable
from stook.torch.compiler.layers.weights import Watch
from stook.torch.compiler.nodes import (
    aliased_by,
    are_equal,
    bound,
    example,
    fixed,
    insert,
    is_idle_dropout,
    is_in_place,
    is_plain,
    name_of,
    pair_of,
    shape_of,
    spelling_of,
    typical,
)
from stook.torch.compiler.parts import TOO_SMALL, laid_out, order_of

# Of a linear layer. With fewer, our way through Python takes longer than our kernel saves.
LEAST_PRODUCTS = 1 << 21
_READING = 8  # to read the weights at all takes as long as so many rows' products


class Product(NamedTuple):
    x: Node
    weight: Node
    bias: Node | None = None
    is_transposed: bool = False  # the weight is (out, in)
    options: dict[str, Any] | None = None  # those of a convolution


class Norm(NamedTuple):
    """Its fields are nodes while a graph is compiled, and their values when it runs."""

    mean: Any
    variance: Any
    scale: Any
    shift: Any
    epsilon: Any

    def folded(self, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """`weight` has the output channels first."""
        factor = (self.variance + self.epsilon).rsqrt()
        factor = factor if self.scale is None else factor * self.scale
        bias = factor * (-self.mean if bias is None else bias - self.mean)
        bias = bias if self.shift is None else bias + self.shift
        return weight * factor.view(-1, *[1] * (weight.ndim - 1)), bias


class Chain(NamedTuple):
    """A product, and what is folded into it."""

    nodes: list[Node]  # the last gives the result
    product: Product
    norm: Norm | None
    epilogue: list[Node]
    watched: list[Node]  # the tensors that it packs; none if it reads them in every call


def take_over(block: Sequence[Node], reasons: dict[Node, str]) -> list[Node]:
    """Gives the calls that now stand for convolutions."""
    free, chains = dict.fromkeys(block), list[Chain]()
    for node in block:
        if spelling_of(node) in _READERS and is_plain(node):
            try:
                chains.append(_chain(node, free))
            except Declined as reason:
                reasons[node] = str(reason)
            else:
                for each in chains[-1].nodes:
                    del free[each]
    kept = None
    if watched := list(dict.fromkeys(each for chain in chains for each in chain.watched)):
        watch = Watch([example(each).nbytes for each in watched])
        kept = insert(min(chain.nodes[-1] for chain in chains), watch, *watched, value=None)
    # The last first, while the nodes that a chain reads are still in the graph.
    chains.sort(key=lambda chain: chain.nodes[-1], reverse=True)
    calls = [(chain, Layer(chain, kept).install()) for chain in chains]
    return [call for chain, call in calls if chain.product.options]


def _chain(node: Node, free: dict[Node, None]) -> Chain:
    product, nodes = bound(_READERS[name_of(node)], node), [node]
    _check(product, node)
    if product.options and (padded := _with_padding(product, free)):
        product, nodes = padded, [product.x, node]
    parameters, norm = [each for each in product[1:3] if isinstance(each, Node)], None
    learns = example(node).requires_grad
    is_static = not learns and all(map(_is_static, parameters))
    if is_static and (norm := _norm_after(node, product, free)):
        nodes += node.users
        parameters += filter(is_plain, norm)
    epilogue = _activation(node, free) if learns else _epilogue(nodes[-1], free)
    # A linear layer reads its weights in place for less than it would cost to watch them.
    packs = is_static and (product.options or norm)
    return Chain([*nodes, *epilogue], product, norm, epilogue, parameters if packs else [])


def _check(product: Product, node: Node) -> None:
    value, operands = example(node), [each for each in product[:3] if each is not None]
    if not all(map(is_plain, operands)):
        raise Declined("an operand is no plain tensor")
    if not value.is_cpu:
        raise Declined("on CUDA its kernels are the faster")
    dtypes = {value.dtype, *(example(each).dtype for each in operands)}
    if dtypes not in ({torch.float32}, {torch.float64}):
        raise Declined("stook's kernels are faster only in float32 and float64")
    x, weight = shape_of(product.x), shape_of(product.weight)
    if (len(x), len(weight)) != (4, 4) if product.options else len(x) < 2 or len(weight) != 2:
        raise Declined("it is no batch of rows or images times one set of weights")
    if product.bias is not None and not are_equal(shape_of(product.bias), _channels(node, product)):
        raise Declined("its bias is not one number for each output")
    if None not in map(fixed, (*x, *weight)):
        sizes = [math.prod(map(typical, shape)) for shape in (x, weight, x[-1:])]
        if 0 in sizes or not (product.options or _gains(*sizes)):
            raise Declined(TOO_SMALL)


def _gains(elements: int, weights: int, inputs: int) -> bool:
    return elements > 0 and (elements // inputs + _READING) * weights >= LEAST_PRODUCTS


def _channels(node: Node, product: Product) -> tuple[Any]:
    return (shape_of(node)[1 if product.options else -1],)


def _is_static(node: Node) -> bool:
    """A module's parameter or buffer, which lies without gaps."""
    value = example(node)
    if node.op != "placeholder" or None in map(fixed, (*value.shape, *value.stride())):
        return False
    is_dense = value.is_contiguous() or value.is_contiguous(memory_format=torch.channels_last)
    return bool(is_dense and (value.ndim == 1 or isinstance(value, torch.nn.Parameter)))


def _with_padding(product: Product, free: dict[Node, None]) -> Product | None:
    def zeros(input: Node, pad: Any, mode: str = "constant", value: Any = None) -> Product | None:
        assert product.options is not None
        own = product.options["padding"]
        if mode != "constant" or value not in (None, 0) or isinstance(own, str) or len(pad) != 4:
            return None
        if not all(isinstance(each, int) and each >= 0 for each in pad):
            return None
        padding = (own[0] + pad[2], own[0] + pad[3]), (own[1] + pad[0], own[1] + pad[1])
        return product._replace(x=input, options=product.options | {"padding": padding})

    x = product.x
    is_padding = x in free and name_of(x) == "pad" and len(x.users) == 1
    return bound(zeros, x) if is_padding else None


def _norm_after(node: Node, product: Product, free: dict[Node, None]) -> Norm | None:
    def in_eval_mode(
        input: Node,
        running_mean: Any,
        running_var: Any,
        weight: Any = None,
        bias: Any = None,
        training: bool = False,
        momentum: Any = None,
        eps: Any = 1e-5,
    ) -> Norm | None:
        is_fixed = training is False and input is node
        return Norm(running_mean, running_var, weight, bias, eps) if is_fixed else None

    (user, *others), value = node.users or [node], example(node)
    if others or user not in free or user.target is not torch.nn.functional.batch_norm:
        return None
    has_channels_first = product.options or (product.is_transposed and value.ndim == 2)
    if example(user).requires_grad or not has_channels_first:
        return None
    norm = bound(in_eval_mode, user)
    tensors = [each for each in norm or () if is_plain(each)]
    return norm if all(_is_static(t) and example(t).dtype == value.dtype for t in tensors) else None


def _activation(node: Node, free: dict[Node, None]) -> list[Node]:
    """One that `dense` has the gradient of, and so can apply in the same pass during training."""
    user, *others = node.users or [node]
    if others or user not in free or not is_elementwise(user):
        return []
    plain = (f"stook.{name_of(user)}({{0}})", "stook.elu({0}, 1.0)")
    return [user] if name_of(user) in ACTIVATIONS and expression_of(user).text in plain else []


def _epilogue(start: Node, free: dict[Node, None]) -> list[Node]:
    """The longest run of element-wise nodes from `start` of which only the last is read outside."""
    inside, operands, longest = {start: None}, set[Node](), list[Node]()
    while readers := {user for node in inside for user in node.users if user not in inside}:
        node = min(readers)
        operands |= set(node.all_input_nodes) - set(inside)
        if node not in free or len(operands) >= MAX_OPERANDS or not _fits_epilogue(node, start):
            break
        inside[node] = None
        if readers == {node}:
            longest = list(inside)[1:]
    return longest


def _fits_epilogue(node: Node, start: Node) -> bool:
    is_view = aliased_by(node) and not is_in_place(node)
    if (is_view or not is_elementwise(node)) and not is_idle_dropout(node):
        return False
    values = [node, *node.all_input_nodes]
    if not all(is_plain(each) and example(each).dtype == example(start).dtype for each in values):
        return False
    return are_equal(shape_of(node), shape_of(start)) and not example(node).requires_grad


class Layer(Stackable):
    takes_any_strides = True

    def __init__(self, chain: Chain, kept: Node | None) -> None:
        """`kept` gives the dictionary in which packed weights are kept."""
        (x, weight, bias, self._is_transposed, self._options), last = chain.product, chain.nodes[-1]
        kept = kept if chain.watched else None
        super().__init__("convolution" if self._options else "linear layer", chain.nodes, [kept])
        self._x, self._weight, self._bias, self._kept = map(self.reader, (x, weight, bias, kept))
        self._norm = [*map(self.reader, chain.norm or ())]
        options = self._options
        self._conv2d = as_options("conv2d", **options, algorithm="auto") if options else None
        self._order, self._learns = order_of(last), example(last).requires_grad
        self._activation = name_of(last) if chain.epilogue else None

        function, sums = Function(), chain.nodes[-1 - len(chain.epilogue)]
        names = [*map(function.name_of, ["sums", "bias"] if bias or chain.norm else ["sums"])]
        function.assign(sums, " + ".join(names), ())
        for node in chain.epilogue:
            is_idle = is_idle_dropout(node)
            text, read = ("{0}", node.all_input_nodes) if is_idle else expression_of(node)
            function.assign(node, text, [*map(function.name_of, read)])
        operands = list(function.parameters)[len(names) :]
        self._operands = [*map(self.reader, operands)]
        if kept and options:
            batches = [e for e in operands if len(shape_of(e)) == 4 and fixed(shape_of(e)[0]) != 1]
            self.images = [*map(self._inputs.index, (x, *batches))]
            self.arrays = [*map(self._inputs.index, (x, *operands))]
            self.kept = self._inputs.index(kept)
        dtypes = [str(example(last).dtype).removeprefix("torch.")] * len(function.parameters)
        self._formula = typed(function.source, *dtypes)
        self.part.source = function.source if chain.epilogue else ""

    def ours(self, inputs: tuple[Any, ...]) -> Tensor:
        x = self._x(inputs)
        if self._options:
            return self._apply(x.contiguous(memory_format=torch.channels_last), inputs)
        if not _gains(x.numel(), self._weight(inputs).numel(), x.size(-1)):
            raise Declined(TOO_SMALL)
        return laid_out(self._apply(x, inputs), self._order)

    def _apply(self, x: Tensor, inputs: tuple[Any, ...]) -> Tensor:
        if self._learns:
            weight, bias = self._parameters(inputs)
            if self._options:
                return conv2d(x, weight, bias, activation=self._activation, **self._options)
            return matmul(x, weight, bias=bias, activation=self._activation)
        return with_epilogue(self._formula, x, *self._further(x, inputs), conv2d=self._conv2d)

    def call(self, inputs: Any) -> tuple[Spelling, tuple[Any, ...], tuple[Tensor, ...]]:
        x = self._x(inputs)
        return fused_call(self._formula, x, *self._further(x, inputs), conv2d=self._conv2d)

    def _further(self, x: Tensor, inputs: tuple[Any, ...]) -> list[Any]:
        """The weights, any bias, and the epilogue's own operands."""
        kept = self._kept(inputs)
        if kept is None or (leading := kept.get(self)) is None:
            weight, bias = self._parameters(inputs)
            leading = [weight]
            if bias is not None:
                leading.append(bias[:, None, None] if self._options else bias)
            if kept is not None:
                packed = pack(conv2d if self._options else matmul, x, weight, **self._options or {})
                leading = kept[self] = [packed, *(each.clone() for each in leading[1:])]
        return [*leading, *[read(inputs) for read in self._operands]]

    def _parameters(self, inputs: tuple[Any, ...]) -> tuple[Tensor, Tensor | None]:
        weight, bias = self._weight(inputs), self._bias(inputs)
        if self._norm:
            weight, bias = Norm(*[read(inputs) for read in self._norm]).folded(weight, bias)
        return weight.T if self._is_transposed else weight, bias


def _conv2d(
    input: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Product:
    options = {
        "stride": pair_of(stride),
        "padding": padding if padding == "same" else pair_of(0 if padding == "valid" else padding),
        "dilation": pair_of(dilation),
        "groups": pair_of(groups)[0],
        "layout": "NCHW",
    }
    return Product(input, weight, bias, options=options)


_READERS: dict[str, Any] = {
    "conv2d": _conv2d,
    "linear": lambda input, weight, bias=None: Product(input, weight, bias, is_transposed=True),
    "matmul": lambda input, other: Product(input, other),
    "mm": lambda input, mat2: Product(input, mat2),
    "addmm": lambda input, mat1, mat2: Product(mat1, mat2, input),
}
