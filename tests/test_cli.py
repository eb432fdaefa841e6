import json
import re

import pytest

from stook.bench import harness, peers, runner
from stook.bench.runner import SUITES
from stook.bench.suites import gather
from stook.cli import main
from tests import devices
from tests.processes import run_python


@pytest.fixture(autouse=True)
def _short_turns(monkeypatch):
    monkeypatch.setattr(harness, "_TURN_SECONDS", 1e-4)
    monkeypatch.setattr(harness, "_ROUNDS", (1, 1))
    monkeypatch.setenv("NPROC", "")  # restores what `Peers` sets
    monkeypatch.setattr(harness, "_PROBE_SECONDS", 1e-3)
    for module in (peers, runner):  # the allocator's settings would outlast the test
        monkeypatch.setattr(module, "keep_memory", lambda: True)


def test_info(capsys, isa):
    assert main(["info"]) == 0
    assert isa in capsys.readouterr().out


def test_info_says_why_the_disk_cache_is_off(capsys, tmp_path, monkeypatch):
    def line():
        assert main(["info"]) == 0
        return next(each for each in capsys.readouterr().out.splitlines() if "disk cache" in each)

    monkeypatch.setenv("STOOK_CACHE_DIR", str(tmp_path))
    assert line().startswith(f"disk cache   {tmp_path}")
    (folder,) = tmp_path.iterdir()
    folder.chmod(0o770)
    assert f"off: cannot use {folder}: it is writable by its group" in line()
    (tmp_path / "file").touch()
    monkeypatch.setenv("STOOK_CACHE_DIR", str(tmp_path / "file"))
    assert line().endswith("Not a directory")


GROUPS = {
    "scatter": 7,
    "segments": 3,
    "sampling": 5,
    "device": 3,
    "array_api": 5,
    "sparse": 13,
    "matmul": 5,
    "conv": 3,
    "ragged": 2,
    "torch": 4,
    "shapley": 1,
    "programs": 14,
}


@pytest.mark.parametrize("suite", [name for name in SUITES if name != "gather"])
def test_each_quick_suite_reports_every_group(tmp_path, suite):
    graph, file = tmp_path / "graph.txt", tmp_path / "out.json"
    graph.write_text("0 1\n1 2\n2 0\n")
    assert main(["bench", suite, "--quick", "--matrix", str(graph), "--json", str(file)]) == 0
    assert len(json.loads(file.read_text())["suites"][suite]["groups"]) == GROUPS[suite]


def test_the_benchmark_prints_saves_and_plots(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(gather, "QUICK_GRID", [(10, 10, 10, 10)])
    monkeypatch.setattr(gather, "LARGE_OUTPUT_BYTES", 4000)
    graph, files = tmp_path / "[bold]$x^$.txt", [tmp_path / "out.json", tmp_path / "out.png"]
    graph.write_text("0 1\n1 2\n2 0\n")
    arguments = ["--quick", "--matrix", graph, "--json", files[0], "--plot", files[1]]
    assert main(["bench", "gather", *map(str, arguments)]) == 0
    printed, report = capsys.readouterr().out, json.loads(files[0].read_text())
    assert "[bold]$x^$: 3 rows" in printed
    assert "Which spelling wins" in printed
    assert files[1].read_bytes().startswith(b"\x89PNG")
    assert len(report["suites"]["gather"]["groups"]) == 3
    case = report["suites"]["gather"]["groups"][0]["cases"][-1]
    assert case["ratio"] == case["seconds"][case["fastest_peer"]] / case["seconds"]["stook"]
    assert "torch.index_select" in case["with_out"]["seconds"]


def test_cases_and_probes_are_chosen_by_name(tmp_path):
    file, names = tmp_path / "out.json", ["--only", "row sums", "--only", "compilations"]
    assert main(["bench", "programs", "--quick", *names, "--json", str(file)]) == 0
    suite = json.loads(file.read_text())["suites"]["programs"]
    assert [case["name"] for group in suite["groups"] for case in group["cases"]] == ["row sums"]
    assert [int(f["measured"]) > 0 for f in suite["figures"] if "shapes" in f["title"]] == [True]


def test_control_characters_in_a_name_are_spelled_out(tmp_path, capsys):
    graph = tmp_path / "a\x1b[2J\x07.txt"
    arguments = ["bench", "sparse", "--quick", "--only", "2J", "--matrix", str(graph)]
    assert main(arguments) == 1
    graph.write_text("0 1\n1 2\n2 0\n")
    assert main(arguments) == 0
    for printed in capsys.readouterr():
        assert r"a\x1b[2J\x07" in printed
        assert not {"\x1b", "\x07"} & set(printed)


def test_peers_that_are_not_installed_are_named():
    printed = run_python("""
        import sys
        sys.modules.update(dict.fromkeys(["torch", "jax", "sklearn"]))
        from stook.cli import main
        sys.stderr = sys.stdout
        main(["bench", "--quick", "--only", "pad"])
    """)
    assert printed.endswith("not installed, so not compared: torch, jax, sklearn")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing"], "there is no suite 'nothing'"),
        (["--only", "unheard"], "no case has 'unheard'"),
        (["--matrix", "missing.mtx"], "cannot read missing.mtx: No such file"),
        (["--dataset", "edges.txt"], "named NAME_A.txt"),
        (["--device", "tpu"], "device is 'tpu'"),
        (["--json", "missing/out.json"], "cannot write missing/out.json"),
        (["--plot", "out.doc"], "its suffix must be one of"),
    ],
)
def test_mistakes_are_named_before_any_timing(capsys, arguments, message):
    assert main(["bench", *arguments]) == 1
    assert message in capsys.readouterr().err


def test_fused_layers_and_ragged_products_run_on_a_device(capsys, monkeypatch, gpu):
    from stook.bench.programs import layers
    from stook.bench.suites import ragged

    monkeypatch.setattr(layers, "CITATIONS", (20, 60))
    monkeypatch.setattr(ragged, "PRODUCTS", [(3, 4, 8, 8)] * 2)
    chosen = ["--only", "fused weighted sum", "--only", "8 to 8, sorted"]
    assert main(["bench", "programs", "--quick", "--device", gpu, *chosen]) == 0
    assert re.search(r"(?s)A fused layer, forward.*segment_matmul", capsys.readouterr().out)


def test_a_suite_runs_on_a_device(capsys):
    gpu = devices.require("opencl")
    assert main(["bench", "gather", "scatter", "--quick", "--device", gpu, "--only", "pad"]) == 0
    assert f"stook on {gpu}: " in capsys.readouterr().out
