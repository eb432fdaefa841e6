"""Convolutions and linear layers, with what is folded into them."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F

import stook
from stook.dense.contraction import cpu
from stook.torch.compiler.api import backend
from stook.torch.compiler.layers import products, stacks
from stook.torch.compiler.layers.weights import Watch
from tests.torch_ops.compiler.eager import FUNCTIONS, check, compiled, left, ran


def normalised(kind, channels):
    norm = kind(channels, eps=0.1)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        tensor.data.uniform_(0.5, 2)
    return norm


class Network(nn.Module):
    """A stem, pooling, an inverted residual with a gate, and a classifier."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 16, 3, 2, "valid", bias=False), normalised(nn.BatchNorm2d, 16)
        )
        self.deep = nn.Sequential(nn.Conv2d(16, 16, 3, padding="same", groups=16), nn.Hardswish())
        self.gate, self.mix = nn.Conv2d(16, 16, 1), nn.Conv2d(16, 16, 1)
        self.head = nn.Sequential(nn.Linear(16, 8), normalised(nn.BatchNorm1d, 8), nn.GELU())

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.stem(F.pad(x, (0, 1, 2, 1))), True), 3, 2, 1)
        y = self.deep(x)
        y = self.mix(y * self.gate(y.mean((2, 3), keepdim=True)).sigmoid())
        y += x
        pooled = F.adaptive_avg_pool2d(y.relu_(), 1)
        return self.head(pooled.flatten(1)), y, pooled, x.view(len(x), -1)


def images(count=2, size=14):
    return (torch.randn(count, 3, size, size + 3),)


def test_inference_folds_everything_and_stays_channels_last():
    check(Network().eval(), images(), learns=False)
    assert set(left()) == {"mean", "mul", "flatten", "view"}
    assert "convolution (pad, conv2d, batch_norm, relu)" in stook.torch.report()


def test_images_that_are_channels_last_already_give_such_results():
    check(Network().eval().stem, (images()[0].to(memory_format=torch.channels_last),), learns=False)
    assert "conv2d" in ran()


@pytest.mark.parametrize("is_training", [False, True])
def test_gradients_and_running_statistics(is_training):
    check(Network().train(is_training), images(4), tolerance=1e-3)
    assert (ran().count("conv2d"), ran().count("linear")) == (4, 1)


def test_sizes_that_change():
    check(Network().eval(), images(2, 14), images(5, 20), learns=False, dynamic=True)
    assert stook.torch.report().count("graph of") == 1
    assert not {"conv2d", "batch_norm", "max_pool2d"} & set(left())


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_large_batch_goes_a_few_images_at_a_time(monkeypatch, dynamic):
    class Residual(Network):
        def forward(self, x, each, shared):
            x = F.max_pool2d(self.stem(x).relu(), 2)
            return self.mix(self.deep(x) * each + shared) + x

    monkeypatch.setattr(stacks, "CACHED_BYTES", 80_000)  # three images, and then one is left
    inputs = *images(16, 40), torch.randn(16, 16, 1, 1), torch.randn(1, 16, 1, 1)
    check(Residual().eval(), inputs, learns=False, dynamic=dynamic)
    assert "took stack of layers (convolution, pooling); calls: 1" in stook.torch.report()
    assert "took pooling (max_pool2d); calls: 6" in stook.torch.report()


def test_a_stack_is_one_launch_that_keeps_what_later_layers_read(monkeypatch):
    class Skips(nn.ModuleList):
        def forward(self, x, scale):
            a = self[0](x)
            b = self[1](a).relu()
            c = F.dropout(self[2](b), training=False) + a
            return self[4](self[3](c) * scale + b) + a

    monkeypatch.setattr(cpu, "SMALL_BYTES", 0)  # every layer prefetches
    model = Skips(nn.Conv2d(size, 32, 3, padding=1) for size in (3, 32, 32, 32, 32))
    (x,), scale = images(3), torch.randn(32, 1, 1)
    turned = x.contiguous(memory_format=torch.channels_last)
    check(model, (x, scale), (x[1:], -scale), (turned, scale), learns=False)
    run = compiled(model)
    with torch.no_grad():
        run(x, scale)
        before = stook.stats().launches
        run(x, scale)
    assert stook.stats().launches == before + 2  # the other hashes the weights


def test_images_of_ever_new_sizes_are_one_launch_too(rng):
    model = nn.Sequential(
        *(nn.Conv2d(3, 64, 3, 2), normalised(nn.BatchNorm2d, 64), nn.ReLU6()),
        *(nn.Conv2d(64, 64, 3, padding=1), nn.MaxPool2d(2), nn.Conv2d(64, 16, 1)),
        nn.AdaptiveAvgPool2d(1),
    ).eval()
    run = compiled(model, dynamic=True)
    with torch.no_grad():
        run(*images(2, 40))
        for count, size in rng.integers((2, 12), (6, 90), (12, 2)):
            (x,), before = images(count, size), stook.stats().launches
            torch.testing.assert_close(run(x), model(x), rtol=0, atol=1e-4)
            assert stook.stats().launches == before + 2
    assert left() == []


def test_a_float_attribute_is_compiled_in_only_until_it_changes():
    class Scaled(nn.Conv2d):
        def forward(self, x):
            return super().forward(x) * self.scale

    model, (x,) = Scaled(3, 16, 1), images()
    run = compiled(model, dynamic=True)
    with torch.no_grad():
        for model.scale in (0.5, 0.25, 0.75, 0.125):
            torch.testing.assert_close(run(x), model(x))
    assert "convolution (conv2d, mul)" in stook.torch.report()
    assert stook.torch.report().count("graph of") == 2


def test_autocast_is_pytorchs():
    with torch.autocast("cpu"):
        check(Network().eval(), images(), learns=False)
    assert ran() == []


def _step(model):
    model[0].weight.grad = torch.ones_like(model[0].weight)
    torch.optim.SGD([model[0].weight], 0.1).step()


CHANGES = [
    _step,
    lambda model: model.load_state_dict(Network().stem.state_dict()),
    lambda model: model[0].weight.data.neg_(),
    lambda model: model[0].weight.detach().numpy().__setitem__((15, 2, 2, 2), 3),
    lambda model: setattr(model[0].weight, "data", model[0].weight.data.flip(0)),
    lambda model: setattr(model[0], "weight", nn.Parameter(model[0].weight * 2)),
    lambda model: model[1].running_var.data.mul_(4),
    lambda model: model[1].bias.data.zero_(),
    lambda model: setattr(model[1], "eps", 3.0),
    lambda model: setattr(model[1], "eps", 1.0),
    lambda model: setattr(model[1], "eps", 2.0),
]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_weights_are_packed_once_and_again_when_they_change(monkeypatch, mode):
    packs, pack = [], stook.pack
    monkeypatch.setattr(products, "pack", lambda *a, **named: packs.append(1) or pack(*a, **named))
    model, (x,) = Network().stem.eval(), images()
    run = compiled(lambda x: model(x))
    for number, change in enumerate([id, *CHANGES], 1):
        change(model)
        with mode():
            for _ in range(2):
                torch.testing.assert_close(run(x), model(x))
        assert len(packs) == number


@pytest.mark.parametrize("kept_bytes", [0, 64])
def test_weights_whose_storage_has_shrunk_are_refused(kept_bytes):
    model, (x,) = nn.Conv2d(3, 16, 3), images()
    run = compiled(model)
    with torch.no_grad():
        run(x)
        model.weight.untyped_storage().resize_(kept_bytes)
        with pytest.raises(ValueError, match="freed or shrunk"):
            run(x)


def test_modules_that_share_a_graph_keep_their_own_weights():
    models, (x,) = [Network().stem.eval() for _ in range(2)], images()
    run = compiled(lambda model, x: model(x))
    with torch.no_grad():
        for model in [*models, copy.deepcopy(models[0]), *models]:
            torch.testing.assert_close(run(model, x), model(x))
    assert stook.torch.report().count("graph of") == 1


def test_a_weight_written_inside_the_graph_and_a_result_written_through_a_view():
    class Writes(nn.Conv2d):
        def forward(self, x):
            y = super().forward(x)
            self.weight.mul_(2)
            y[:, 1].zero_()
            return super().forward(x) + y.tanh(), y

    check(Writes(3, 16, 1), images(), images(), learns=False)
    assert ran().count("conv2d") == 2


def test_every_byte_is_watched(rng):
    tensors = [torch.zeros(size) for size in (1, 37, 70_001)]
    watch = Watch([tensor.nbytes for tensor in tensors])
    for tensor in tensors:
        for place in {0, len(tensor) - 1, *rng.integers(0, len(tensor), 20)}:
            kept = watch(*tensors)
            assert watch(*tensors) is kept
            tensor[place] = np.nextafter(np.float32(0), 1).item()
            assert watch(*tensors) is not kept
    kept = watch(*tensors)
    tensors[2].copy_(tensors[2].roll(16))
    assert watch(*tensors) is not kept


@pytest.mark.parametrize("window", [(2,), (3, 1, 1), ((3, 2), (1, 3), (1, 0))])
def test_pooling(window):
    weight, x = torch.eye(19)[:, :, None, None], torch.randn(2, 19, 7, 9) - 3
    x[0, :, 2, 3] = torch.nan
    check(lambda x: F.max_pool2d(F.conv2d(x, weight), *window), (x,), learns=False)
    assert "max_pool2d" in ran()


@pytest.mark.parametrize("learns", [False, True])
def test_spellings_of_a_linear_layer(learns):
    def spellings(x, w, bias):
        y = F.elu(x @ w) + torch.addmm(bias, x[0], w).tanh()
        return F.linear(y.mT, w[:, :4].T[:, :5]), (x[1].mm(w) * 2).T.contiguous().T + x[2]

    inputs = [torch.randn(shape, requires_grad=True) for shape in ((3, 5, 6), (6, 6), (6,))]
    check(spellings, tuple(inputs), learns=learns)
    assert {"matmul", "addmm", "linear", "mm", "elu", "tanh"} <= set(ran())


def test_any_function_can_be_an_epilogue():
    def layer(x, w):
        y = x @ w
        return sum(f(y) * (n + 1) for n, f in enumerate(FUNCTIONS) if n != 16)  # that has masks

    check(layer, (torch.randn(5, 6), torch.randn(6, 7)), learns=False, tolerance=1e-5)
    assert left() == []


def test_on_cuda_only_message_passing_is_taken():
    """Fake tensors show what is translated. Running it takes a GPU."""

    def layer(x, w, ids):
        return x.index_add(0, ids, F.linear(x, w).index_select(0, ids))

    module = torch.fx.symbolic_trace(layer)
    with FakeTensorMode():
        inputs = [torch.empty(4, 4, device="cuda") for _ in range(2)]
        inputs.append(torch.empty(9, dtype=torch.int64, device="cuda"))
        (run := torch.fx.Interpreter(module, garbage_collect_values=False)).run(*inputs)
    for node, value in run.env.items():
        node.meta["example_value"] = value
    backend(module, [])
    assert "took message passing (index_select, index_add)" in stook.torch.report()
    assert "left linear: on CUDA" in stook.torch.report()


def test_a_graph_with_nothing_to_take_is_returned_as_it_was():
    check(lambda x: x.cumsum(0).sort().values, (torch.randn(5),))
    assert stook.torch.report().endswith(": there is nothing to gain")


def test_options_are_refused():
    with pytest.raises(Exception, match="the stook back end has no mode"):
        compiled(torch.sin, mode="max-autotune")(torch.ones(2))
