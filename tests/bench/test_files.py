import gzip

import pytest

from stook.bench import files

MATRIX = "%%MatrixMarket matrix coordinate pattern symmetric\n% note\n3 3 2\n2 1\n3 3\n"


def entries(path, text):
    data = text.encode()
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    graph = files.read_graph(path)
    return graph.shape, sorted(zip(graph.rows.tolist(), graph.columns.tolist(), strict=True))


@pytest.mark.parametrize("name", ["a.mtx", "a.MTX", "a.mm", "a.mtx.gz"])
@pytest.mark.parametrize(
    "text", [MATRIX, MATRIX[:-1] + " ", "\ufeff" + MATRIX.replace("\n", "\r\n")]
)
def test_a_matrix_is_read(tmp_path, name, text):
    assert entries(tmp_path / name, text) == ((3, 3), [(0, 1), (1, 0), (2, 2)])


@pytest.mark.parametrize("name", ["a.txt", "a.csv.gz"])
@pytest.mark.parametrize(
    "text",
    [
        "# edges\n0 2\n1\t0\n  1   500\n",
        "#comment\n0 2 # first\n% 7 7\n1 0\n1 500\n",
        "\ufeff0, 2\r\n\r\n1,0\r\n1,500",
        "source,target\n0,2\n1,0\n1,500\n",
        "My graph;\n;\nfrom node;to node\n0;2\n1;0\n1;500\n;\n",
        '"from","to"\n"0","2"\n"1","0"\n"1","500"\n',
        "0.0e+00 2.0e+00\n1.0e+00 0.0e+00\n1.0e+00 5.0e+02\n",
        "0 2 0.5\n1 0 7\n1 500 -1\n",
        "0 2 {}\n1 0 {}\n1 500 {}\n",
    ],
)
def test_an_edge_list_is_read_however_it_was_saved(tmp_path, name, text):
    assert entries(tmp_path / name, text) == ((501, 501), [(0, 2), (1, 0), (1, 500)])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.mtx", "hello", "cannot read"),
        ("a.mtx", MATRIX[:-4], "cannot read"),
        ("a.mtx", MATRIX.replace("2 1", "9 1"), "cannot read"),
        ("a.mtx", MATRIX.replace("3 3 2", f"{10**12} {10**12} 2"), "would not fit in memory"),
        ("a.mtx", MATRIX[:-1] + "\0\n", "NUL"),
        ("a.mtx", MATRIX.replace("3 3 2", "3 9 2"), "symmetric matrix cannot be 3 x 9"),
        ("a.mtx", "%%MatrixMarket matrix array real general\n0 0\n", "cannot be 0 x 0"),
        ("a.txt", "0 1e30", "would not fit in memory"),
        ("a.txt", "", "no entries"),
        ("a.txt", "# nothing\n", "no entries"),
        ("a.txt", "0 -1", "line 1 has '-1' for an id"),
        ("a.txt", "0 1\n\n2 1.5", "line 3 has '1.5' for an id"),
        ("a.txt", "0 1\n2", "line 2 has '' for an id"),
        ("a.csv", "0,1\n#N/A,2", "line 2 has '#N/A' for an id"),
        ("a.txt", "from to", "line 1 has 'from' for an id"),
        ("a.csv", '0,1\n"1,500",2\n', "line 2 has '1,500' for an id"),
        ("a.txt", "0\t1\n2\t1,500\n", "ids like 1,500"),
        ("a.csv", ",from,to\n5,0,1\n2,1,2\n3,1,0\n", "pandas' index"),
        ("a.csv", ",0,1\n5,0,1\n2,1,2\n3,1,0\n", "pandas' index"),
        ("a.csv", "0,0,1\n1,1,2\n2,1,0\n", "as an index"),
        ("a.txt", "0 1 1\n1 2 0\n", "2 x edges"),
        ("a.txt", "0 1 " * 50 + "\n" + "1 0 " * 50, "2 x edges"),
        ("a.txt", MATRIX, "name a Matrix Market file .mtx"),
        ("a.txt", "0 1 2 3\n1 2 3\n2 3\n", "adjacency list"),
        ("a.txt", "0 1 2\n1 2 0\n2 0 1\n", "adjacency list"),
        ("a.txt", "3 2\n0 1\n1 2\n", "line 1 looks like sizes"),
        ("a.txt", "3 9 2\n0 8 1\n1 2 1\n", "line 1 looks like sizes"),
        ("a.xz", "0 1\n", "cannot read"),
    ],
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(tmp_path, name, text, message):
    with pytest.raises(ValueError, match=message) as caught:
        entries(tmp_path / name, text)
    assert name in str(caught.value)


def graph_set(folder, edges, owners):
    (folder / "x_A.txt").write_text(edges)
    (folder / "x_graph_indicator.txt").write_text(owners)
    return files.read_graph_set(folder / "x_A.txt")


def test_a_tu_data_set_is_read(tmp_path):
    graphs = graph_set(tmp_path, "2, 1\n1, 2\n3, 5\n", "1\n1\n2\n2\n2\n3\n")
    assert [part.tolist() for part in graphs] == [[2, 3, 1], [0, 1, 2], [1, 0, 4]]


@pytest.mark.parametrize(
    ("edges", "owners", "message"),
    [
        ("0, 1\n", "1\n1\n", "from 1 to 2"),
        ("1, 3\n", "1\n1\n", "from 1 to 2"),
        ("1, 3\n", "1\n2\n1\n", "graph by graph"),
        ("1, 2\n", "1\n2\n", r"the edge \[1, 2\] joins two graphs"),
        ("1, 2\n", "1\nx\n", "x_graph_indicator.txt: line 2"),
    ],
)
def test_a_bad_data_set_is_refused(tmp_path, edges, owners, message):
    with pytest.raises(ValueError, match=message):
        graph_set(tmp_path, edges, owners)
