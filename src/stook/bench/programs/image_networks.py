"""Inference of Hugging Face's ResNet-50 and MobileNetV2, under `torch.compile(backend="stook")`."""

from __future__ import annotations

import copy
import io
import itertools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from stook.bench.datasets import values
from stook.bench.peers import Peers
from stook.bench.suite import (
    SUM_TOLERANCE,
    Case,
    Contest,
    Group,
    Run,
    Settings,
    Stream,
    Suite,
)

RESNET, MOBILENET = "microsoft/resnet-50", "MobileNetV2"
BATCHES, SIZE, CLASSES = (1, 4, 8), 224, 1000
EAGER, ONNX = "eager PyTorch", "ONNX Runtime"
# Dynamo would compile again for a single image, and for sides that MobileNetV2 pads in another way.
CHANGING_BATCHES, CHANGING_SIDES, ROUNDS = range(2, 6), range(128, 289, 32), 5


def suite(settings: Settings) -> Suite:
    peers = settings.peers
    if not (peers.torch and peers.load("transformers")):
        return Suite([])
    jobs = settings.some([*itertools.product((RESNET, MOBILENET), BATCHES)])
    rivals = [EAGER, ONNX] if peers.load("onnx") and peers.load("onnxruntime") else [EAGER]

    def cases(rival: str) -> list[Case]:
        return [
            Case(
                f"{name}, batch {batch}, against {rival}", _inference, settings, name, batch, rival
            )
            for name, batch in jobs
        ]

    groups = [Group(f"Image networks, compiled, against {r}", cases(r)) for r in rivals]
    changing = [
        Case(f"{name}, a new batch and image size in every call", _changing, settings, name)
        for name in settings.some((RESNET, MOBILENET))
    ]
    return Suite([*groups, Group("Image networks, compiled, on changing sizes", changing)])


def _network(peers: Peers, name: str, quick: bool) -> Any:
    """ResNet-50 has its trained weights if they have been downloaded. The others are random."""
    from huggingface_hub import try_to_load_from_cache

    torch, models = peers.torch, peers.load("transformers")
    torch.manual_seed(0)
    if name == RESNET and not quick and try_to_load_from_cache(name, "model.safetensors"):
        return models.ResNetForImageClassification.from_pretrained(name, local_files_only=True)
    if name == MOBILENET:
        config = models.MobileNetV2Config(num_labels=CLASSES)
    else:
        config = models.ResNetConfig(**{"depths": [1], "hidden_sizes": [64]} if quick else {})
    model = models.AutoModelForImageClassification.from_config(config)
    # Or the activations would shrink from layer to layer, down to subnormal numbers.
    torch.optim.swa_utils.update_bn(peers.tensors(values(2, 3, SIZE, SIZE)), model)
    return model.eval()


def _inference(settings: Settings, name: str, batch: int, rival: str) -> Contest:
    peers = settings.peers
    model, (x,) = _network(peers, name, settings.quick), peers.tensors(values(batch, 3, SIZE, SIZE))
    contest = _against_eager(peers, model, peers.compiled(model))(x)
    return contest._replace(peers={ONNX: _with_onnx(peers, model, x)}) if rival == ONNX else contest


def _changing(settings: Settings, name: str) -> Stream:
    """Each round has every size of batch once, and no two calls have the same shape.

    Dynamo makes the sizes dynamic as they change, during the warm-up.
    """
    peers, rng = settings.peers, np.random.default_rng(0)
    model, planes = (
        _network(peers, name, settings.quick),
        [*itertools.product(CHANGING_SIDES, repeat=2)],
    )
    contest = _against_eager(peers, model, peers.compiled(model))
    drawn = {batch: rng.permutation(planes) for batch in settings.some(CHANGING_BATCHES)}
    for number in range(settings.rounds(ROUNDS)):
        batches = [values(batch, 3, *sides[number]) for batch, sides in drawn.items()]
        yield [*map(contest, peers.tensors(*batches))]


def _against_eager(peers: Peers, model: Any, compiled: Any) -> Callable[[Any], Contest]:
    torch, layout = peers.torch, peers.torch.channels_last
    turned = copy.deepcopy(model).to(memory_format=layout)

    def logits(model: Any, x: Any) -> Run:
        run: Run = torch.inference_mode()(lambda: model(x).logits)
        return run

    def contest(x: Any) -> Contest:
        rivals = {
            "PyTorch, NCHW": logits(model, x),
            "PyTorch, channels last": logits(turned, x.to(memory_format=layout)),
        }
        return Contest(logits(model, x)(), logits(compiled, x), rivals, SUM_TOLERANCE)

    return contest


def _with_onnx(peers: Peers, model: Any, x: Any) -> Run:
    """Exported for this very shape, with all of the runtime's optimisations."""
    runtime, file = peers.load("onnxruntime"), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # about the exporter that needs no onnxscript
        peers.torch.onnx.export(model, (x,), file, input_names=["images"], dynamo=False)
    options = runtime.SessionOptions()
    options.intra_op_num_threads = peers.threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # after a run, not in it
    session = runtime.InferenceSession(file.getvalue(), options, ["CPUExecutionProvider"])
    feed = {"images": x.numpy()}
    return lambda: session.run(None, feed)[0]
