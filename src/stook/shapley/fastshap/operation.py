"""Where a perceptron's weights lie, and the operations that run a small one on the CPU."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from stook.core.operation import CACHE_LINE, Operation, Shape, Shaped, Site, Spelling, View
from stook.dense.tile import Matrix
from stook.ir import Step
from stook.primitives.loops import ceil_div
from stook.primitives.workers import Workers
from stook.runtime.program import Program
from stook.shapley.fastshap import cpu as kernels
from stook.shapley.fastshap.cpu import CHUNK_ROWS, Layer, Masking

_FLOAT = np.dtype(np.float32)
_LINE_FLOATS = CACHE_LINE // _FLOAT.itemsize


def pitch(width: int) -> int:
    """The floats of a padded row. With an odd number of lines, a column spreads over the cache."""
    return (ceil_div(width, _LINE_FLOATS) | 1) * _LINE_FLOATS


class Layout(NamedTuple):
    """Each layer is (inputs + 1, outputs) with padded rows, and follows the last in one array."""

    sizes: Shape  # the inputs, then each layer's outputs
    activation: str

    @property
    def shapes(self) -> list[tuple[int, int]]:
        return [(inputs + 1, outputs) for inputs, outputs in itertools.pairwise(self.sizes)]

    @property
    def starts(self) -> list[int]:
        """Of each layer, and then the end."""
        return [0, *itertools.accumulate(rows * pitch(width) for rows, width in self.shapes)]

    @property
    def columns(self) -> list[int]:
        """The same in a row that has every layer's results."""
        return [0, *itertools.accumulate(map(pitch, self.sizes[1:]))]

    def layers(self, flat: View) -> tuple[Layer, ...]:
        return tuple(
            Layer(Matrix(flat.buffer.moved(4 * start), 4 * pitch(width)), rows - 1, width)
            for start, (rows, width) in zip(self.starts, self.shapes, strict=False)
        )

    def results(self, trace: View) -> list[Matrix]:
        return [_matrix(trace, column) for column in self.columns[:-1]]


def _matrix(view: View, column: int = 0) -> Matrix:
    """One axis is a column."""
    rows, columns = (*view.strides, 4)[:2]
    return Matrix(view.buffer.moved(column * columns), rows, None if columns == 4 else columns)


def _check(operands: Sequence[View], *shapes: Shape, indices: int = 0) -> None:
    """The kernels trust these shapes. The last `indices` operands are int64."""
    dtypes = [_FLOAT] * (len(shapes) - indices) + [np.dtype(np.int64)] * indices
    found = [(view.shape, view.dtype) for view in operands]
    if found != list(zip(shapes, dtypes, strict=True)):
        raise ValueError(f"Perceptron: the arrays are {found}, but must have the shapes {shapes}")


def _room(site: Site, rows: int, width: int) -> Matrix:
    return _matrix(site.scratch.array((rows, pitch(width)), _FLOAT))


def _step(kernel: Callable[..., None], *arguments: Any, work: int) -> Step:
    """On one thread: the weights change with each step, and another's cache would not have them."""
    return Step.of(kernel, *arguments, groups=1, work=work)


class Predict(Operation[Layout]):
    """(weights, inputs), or (weights, features, masks, their rows, owners), to the outputs."""

    name = "perceptron"

    def result(self, layout: Layout, operands: Sequence[Shaped]) -> Shaped:
        _, x, *own = operands
        return Shaped(((own[0] if own else x).shape[0], layout.sizes[-1]), _FLOAT)

    def program(self, layout: Layout, site: Site) -> Program:
        (weights, x, *own), rows = site.operands, site.result.shape[0]
        masking, table_rows = None, 0
        if own:
            features, players = x.shape[1], layout.sizes[0] - x.shape[1]
            shapes = (max(x.shape[0], 1), features), (rows, players), (rows,), (features,)
            _check(site.operands[1:], *shapes, indices=2)
            masking = Masking(_matrix(own[0]), _matrix(own[1]), _matrix(own[2]), *x.shape)
            table_rows = players + 1
        else:
            _check([x], (rows, layout.sizes[0] + 1))
        if rows == 0:
            return []
        row_bytes = 4 * pitch(max(layout.sizes[1:]))
        memory = (2 * CHUNK_ROWS + table_rows) * row_bytes
        workers = Workers.of(site, rows, weights.size, memory, multiple=CHUNK_ROWS)
        network = layout.layers(weights), layout.activation, row_bytes
        arguments = _matrix(x), masking, *network, _matrix(site.result)
        return [workers.step(site.target, kernels.predict_rows, *arguments)]


class Trace(Operation[Layout]):
    """(weights, inputs) to every layer's results, side by side."""

    name = "perceptron_trace"

    def result(self, layout: Layout, operands: Sequence[Shaped]) -> Shaped:
        return Shaped((operands[1].shape[0], pitch(layout.columns[-1])), _FLOAT)

    def program(self, layout: Layout, site: Site) -> Program:
        (weights, x), rows = site.operands, site.result.shape[0]
        _check([x], (rows, layout.sizes[0] + 1))
        layers, flow = layout.layers(weights), [_matrix(x), *layout.results(site.result)]
        activations = [*[layout.activation] * (len(layers) - 1), None]
        return [
            _step(kernels.apply_layer, given, layer, out, rows, own, work=rows * weights.size)
            for given, layer, out, own in zip(flow, layers, flow[1:], activations, strict=False)
        ]


class Learn(Operation[Layout]):
    """One step of Adam, in place: (state, inputs, their trace, the outputs' gradient, rates).

    The state's rows are the weights and their two averages. The rates are those of `adam`.
    """

    name = "perceptron_step"
    in_place_operands = 1

    def result(self, layout: Layout, operands: Sequence[Shaped]) -> Shaped:
        return operands[0]

    def program(self, layout: Layout, site: Site) -> Program:
        state, x, trace, last, rates = site.operands
        rows, outputs, flow = x.shape[0], layout.sizes[-1], [_matrix(x), *layout.results(trace)]
        _check([last], (rows, outputs))
        assert site.in_place
        change, work = _room(site, rows, outputs), rows * state.size
        steps = [_step(kernels.pad_matrix, _matrix(last), change, rows, outputs, work=last.nbytes)]
        # Each layer's transposed weights, and then its gradient.
        most = max(pitch(height) * pitch(width) for height, width in layout.shapes)
        shared = site.scratch.array((most,), _FLOAT).buffer
        for number, layer in reversed(list(enumerate(layout.layers(state)))):
            given, below = flow[number], change
            if number:  # while the weights are still the old ones
                below = _room(site, rows, layer.inputs)
                turned = Matrix(shared, below.row_bytes)
                arguments = change, layer, given, turned, below, rows, layout.activation
                steps.append(_step(kernels.input_gradient, *arguments, work=work))
            gradient = Matrix(shared, layer.weights.row_bytes)
            update = layer, state.strides[0], _matrix(rates), gradient, rows
            steps.append(_step(kernels.update_layer, given, change, *update, work=work))
            change = below
        return steps


PREDICT = Spelling("Perceptron.predict", Predict())
TRACE, LEARN = Spelling("Perceptron.forward", Trace()), Spelling("Perceptron.learn", Learn())
