"""The examples that compare two ways to train run, and the two agree."""

import re
import runpy
import sys
from pathlib import Path

import pytest

from tests.devices import missing

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("name", "size"), [("graph_network", 600), ("fused_layer", 300), ("ragged_graphs", 64)]
)
def test_both_ways_reach_the_same_result(monkeypatch, capsys, name, size):
    monkeypatch.setattr(sys, "argv", [name, str(size)])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    first, second = map(float, re.findall(r" ms \D+([\d.]+)", capsys.readouterr().out))
    assert first == pytest.approx(second, rel=0.02)


def test_graphsage_learns_from_sampled_neighbours(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["sampled_graphsage", "1500"])
    runpy.run_path(str(EXAMPLES / "sampled_graphsage.py"), run_name="__main__")
    assert float(re.findall(r"([\d.]+)%", capsys.readouterr().out)[-1]) > 80


def test_unpadded_sentences_have_the_padded_embeddings(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["skip_padding", "4"])
    try:
        runpy.run_path(str(EXAMPLES / "skip_padding.py"), run_name="__main__")
    except OSError as error:
        missing(f"the model cannot be downloaded: {error}")
    assert float(capsys.readouterr().out.split()[-1]) < 1e-4


def test_a_compiled_resnet_gives_the_same_logits(monkeypatch, capsys, tmp_path):
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(embedding_size=16, hidden_sizes=[64], depths=[1])
    ResNetForImageClassification(config).save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["image_network", "1", str(tmp_path)])
    runpy.run_path(str(EXAMPLES / "image_network.py"), run_name="__main__")
    printed = capsys.readouterr().out
    first, second = map(float, re.findall(r"logit ([\d.]+)", printed))
    assert first == pytest.approx(second, abs=2e-4)
    assert "took convolution (conv2d, batch_norm, add, relu)" in printed


def test_the_demo_fits_one_screen_and_ends_on_a_program(monkeypatch, capsys):
    monkeypatch.setenv("NPROC", "")  # restores what `Peers` sets
    monkeypatch.setattr("stook.bench.peers.keep_memory", lambda: True)  # it would outlast the test
    main = runpy.run_path(str(EXAMPLES / "demo.py"))["main"]
    main.__globals__.update(NODES=200, EDGES=1000, BATCHES=2, ROUNDS=3)
    main()
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) <= 24
    assert re.search(r"mini-batch.* ms .* ms +[\d.]+x", lines[-3])
