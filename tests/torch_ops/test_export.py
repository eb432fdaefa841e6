"""Programs that `torch.export` saved, in a process that has only imported `stook.torch`."""

import json
from pathlib import Path

import pytest
import torch

import stook
import stook.torch
from stook.core.autograd import forms
from stook.core.operation import Operation
from tests.processes import run_python
from tests.torch_ops.test_every_operation import BETWEEN_GRAPHS, CALLS, FITTED

SAVED = Path(__file__).parents[1] / "saved" / "export-1.pt2"


class Calling(torch.nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, a, b):
        return self.call(a, b)


def with_gradients(call, inputs):
    leaves = [each.clone().requires_grad_(each.is_floating_point()) for each in inputs]
    result, wanted = call(*leaves), [leaf for leaf in leaves if leaf.requires_grad]
    return result.detach(), *torch.autograd.grad(result.sum(), wanted, materialize_grads=True)


def test_every_operation_loads_and_trains_in_another_process(rng, tmp_path):
    expected = {}

    def save(name, call, example, inputs, **options):
        program = torch.export.export(Calling(call), tuple(example), **options)
        torch.export.save(program, tmp_path / f"{name}.pt2")
        expected[name] = inputs, with_gradients(call, inputs)

    for name, call in (CALLS | BETWEEN_GRAPHS | FITTED).items():
        save(name, call, *[[torch.tensor(rng.uniform(0.5, 2, (4, 3))) for _ in "ab"] for _ in "xy"])
    sized = [[torch.tensor(rng.random((n, 3))), torch.arange(n) % (n - 2)] for n in (5, 9)]
    rows = {0: torch.export.Dim("rows")}
    for name, call in {
        "any rows": lambda x, ids: stook.exp(stook.take(x, ids, 0)),
        "no rows": lambda x, ids: stook.take(x, [], 0).sum() + x,
        "counted": lambda x, ids: stook.segment_reduce(x, ids),
        "masked": lambda x, ids: stook.at(x)[ids > 0].get(),
    }.items():
        for strict in (False, True):
            save(f"{name} {strict}", call, *sized, dynamic_shapes=(rows, rows), strict=strict)
    torch.save(expected, tmp_path / "expected.pt")
    code = f"""
        import logging, stook.torch, torch
        logging.disable(logging.WARNING)  # of sizes that the graph reads and never uses
        for name, (inputs, expected) in torch.load("{tmp_path}/expected.pt").items():
            leaves = [each.requires_grad_() for each in inputs if each.is_floating_point()]
            result = torch.export.load(f"{tmp_path}/{{name}}.pt2").module()(*inputs)
            gradients = torch.autograd.grad(result.sum(), leaves, materialize_grads=True)
            torch.testing.assert_close((result, *gradients), expected, msg=name)
            print(name)
    """
    assert run_python(code, PYTHONWARNINGS="ignore").splitlines() == list(expected)


def test_a_program_of_format_1_still_runs():
    """It is softmax(exp(segment_reduce(take(x, ids, 0), ids, 3)) @ x.T)."""
    x, ids = torch.linspace(-1, 1, 12).reshape(4, 3), torch.tensor([2, 0, 2, 1])
    expected = (torch.zeros(3, 3).index_add(0, ids, x[ids]).exp() @ x.T).softmax(-1)
    torch.testing.assert_close(torch.export.load(SAVED).module()(x, ids), expected)


@pytest.mark.parametrize(
    "form",
    [
        [1, {"": "os.system", "command": "true"}],
        [1, {"": "Formula", "nodes": [], "results": []}],  # another operation's
        [1, {"": "Access", "unknown": None}],
        [1, [0]],
        [2, []],
    ],
)
def test_a_form_makes_nothing_but_its_operation_s_records(form):
    with pytest.raises(ValueError, match="gather: a saved call is damaged, or needs a later"):
        torch.ops.stook.gather_2(torch.ones(2), torch.tensor([0]), [], json.dumps(form))


def test_only_operations_become_operators():
    assert not any(hasattr(torch.ops.stook, name) for name in ("os_1", "gather_100", "gather"))


def test_the_records_of_every_operation_can_be_listed():
    assert hasattr(torch.ops.stook, "sparse_product_4")
    records = {name: forms._records(type(each)) for name, each in Operation.by_name.items()}
    assert set(records["map"]) == {"Formula", "Node"}
