import numpy as np
import pytest

from stook.bench import datasets, harness
from stook.bench.suite import Contest

EXPECTED = np.arange(4.0)


@pytest.mark.parametrize("wrong", [EXPECTED + 1e-3, EXPECTED[:3], EXPECTED * np.nan])
@pytest.mark.parametrize("tolerance", [0, 1e-6])
def test_a_wrong_result_is_never_timed(wrong, tolerance):
    with pytest.raises(harness.WrongResultError, match="stook gave a wrong result for sums"):
        harness.measure("sums", Contest(EXPECTED, wrong.copy, {}, tolerance))
    with pytest.raises(harness.WrongResultError, match="rival gave"):
        harness.measure("sums", Contest(EXPECTED, EXPECTED.copy, {"rival": wrong.copy}, tolerance))


def test_contenders_alternate_and_the_ratio_is_to_the_fastest_peer(monkeypatch):
    clock, order = [0.0], []

    def taking(seconds):
        def run():
            clock[0] += seconds
            order.append(seconds)
            return EXPECTED

        return run

    monkeypatch.setattr(harness.time, "perf_counter", lambda: clock[0])
    result = harness.measure(
        "", Contest(EXPECTED, taking(1), {"slow": taking(7), "fast": taking(2)})
    )
    assert (result.fastest_peer, result.ratio) == ("fast", 2)
    assert order[-9:] == [2, 7, 1, 1, 7, 2, 2, 7, 1]


MATRIX = "%%MatrixMarket matrix coordinate pattern symmetric\n% note\n3 3 2\n2 1\n3 3\n"


@pytest.mark.parametrize(
    ("name", "text", "entries"),
    [
        ("a.mtx", MATRIX, {(1, 0), (0, 1), (2, 2)}),
        ("a.MTX", MATRIX.replace("\n", "\r\n"), {(1, 0), (0, 1), (2, 2)}),
        ("a.txt", "# edges\n0 2\n1\t0\n", {(0, 2), (1, 0)}),
        ("a.csv", "\ufeff0, 2\r\n\r\n1,0", {(0, 2), (1, 0)}),
    ],
)
def test_a_users_graph_is_read(tmp_path, name, text, entries):
    (tmp_path / name).write_text(text, newline="")
    graph = datasets.read_graph(tmp_path / name)
    assert (graph.shape, set(zip(graph.rows, graph.columns, strict=True))) == ((3, 3), entries)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.mtx", "hello", "cannot read"),
        ("a.mtx", MATRIX[:-4], "cannot read"),
        ("a.mtx", MATRIX.replace("2 1", "9 1"), "cannot read"),
        ("a.mtx", MATRIX.replace("3 3 2", f"{10**12} {10**12} 2"), "would not fit in memory"),
        ("a.txt", "", "no entries"),
        ("a.txt", "0 -1", "node -1 is negative"),
        ("a.csv", "0,1\n#N/A,2", "cannot read"),
        ("a.txt", "from to", "cannot read"),
    ],
)
def test_a_bad_file_is_refused_with_its_name(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=message) as caught:
        datasets.read_graph(tmp_path / name)
    assert name in str(caught.value)
