"""A user's graphs: Matrix Market files, edge lists and TU data sets."""

from __future__ import annotations

import bz2
import gzip
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from stook.bench.datasets import Graph, GraphSet, NDArray, printable
from stook.runtime import environment

_WIDEST_ROW_BYTES = 1024
_MOST_FIELDS, _MOST_HEADINGS = 8, 4  # of a line; lines of text above the numbers
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open}
_SEPARATOR = (
    r"\s*(?:%|#(?!N/A|[A-Z/0]+[!?])).*"  # a comment, but not a spreadsheet's #N/A or #REF!
    r'|\s*(?:[;|]|,(?!\d{3}(?:,\d{3})*["\t;]))\s*|\s+'  # but not the comma of "1,500"
)


def read_graph(path: Path) -> Graph:
    """A Matrix Market file (.mtx or .mm), or any other name as one "row column" pair a line."""
    with _reading(path):
        if {".mtx", ".mm"} & {suffix.lower() for suffix in path.suffixes}:
            matrix = _read_matrix(path)
            shape, rows, columns = matrix.shape, matrix.row, matrix.col
        else:
            rows, columns = _read_ids(path, 2)
            shape = (int(np.max([rows, columns], initial=0)) + 1,) * 2
    if rows.size == 0:
        raise ValueError(f"{path} has no entries to index with")
    if max(*shape, rows.size) * _WIDEST_ROW_BYTES > environment.memory_bytes() // 4:
        raise ValueError(
            f"{path} is {shape[0]:,} x {shape[1]:,} with {rows.size:,} entries: "
            "its benchmarks would not fit in memory"
        )
    return Graph(printable(path.stem), shape, rows.astype(np.int64), columns.astype(np.int64))


def read_graph_set(path: Path) -> GraphSet:
    """NAME_A.txt has the edges, from node 1; NAME_graph_indicator.txt has each node's graph."""
    name, found, suffix = path.name.rpartition("_A.")
    if not found:
        raise ValueError(f"{path} is not the edges of a TU data set, which are named NAME_A.txt")
    graph, indicator = read_graph(path), path.with_name(f"{name}_graph_indicator.{suffix}")
    with _reading(indicator):
        (owners,) = _read_ids(indicator, 1)
    ends = np.stack([graph.rows, graph.columns]) - 1
    if ends.min() < 0 or ends.max() >= len(owners):
        raise ValueError(f"{path} must number the nodes of {indicator} from 1 to {len(owners)}")
    if (np.diff(owners) < 0).any():
        raise ValueError(f"{indicator} must list the nodes graph by graph, in rising order")
    if (crossing := ends[:, owners[ends[0]] != owners[ends[1]]] + 1).size:
        raise ValueError(f"{path}: the edge {crossing[:, 0].tolist()} joins two graphs")
    return GraphSet(np.unique(owners, return_counts=True)[1], *np.unique(ends, axis=1))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        with path.open("rb"):
            yield
    except ImportError as error:
        raise ValueError(f"reading {path} needs the extra stook[bench]: {error}") from None
    except Exception as error:  # each kind of compression has errors of its own
        raise ValueError(f"cannot read {path}: {getattr(error, 'strerror', 0) or error}") from None


def _read_matrix(path: Path) -> Any:
    """SciPy's parser crashes on what is refused here, and on a last line without its end."""
    import scipy.io

    opener = _OPENERS.get(path.suffix, open)
    with opener(path, "rt", encoding="utf-8-sig", errors="replace") as file:
        text = file.read() + "\n"
    if "\0" in text:
        raise ValueError("it has NUL characters, so it is not UTF-8 text")
    rows, columns, *_, symmetry = scipy.io.mminfo(io.StringIO(text))
    if not rows * columns or (rows != columns and symmetry != "general"):
        raise ValueError(f"a {symmetry} matrix cannot be {rows} x {columns}")
    return scipy.sparse.coo_array(scipy.io.mmread(io.StringIO(text)))


def _read_ids(path: Path, count: int) -> NDArray:
    """The first `count` columns, as rows. Other layouts that look like that one are refused."""
    import pandas as pd

    with warnings.catch_warnings(action="ignore"):  # that a line is cut after so many fields
        options = {"names": range(_MOST_FIELDS + 1), "index_col": False, "skip_blank_lines": False}
        text = pd.read_csv(
            path,
            sep=_SEPARATOR,
            engine="python",
            dtype=str,
            na_filter=False,
            encoding="utf-8-sig",
            **options,
        )
    text = text.fillna("").apply(lambda column: column.str.strip('"'))
    text = text[(text != "").any(axis=1)]
    if text.empty:
        return np.empty((count, 0))
    numbers: NDArray = text.apply(pd.to_numeric, errors="coerce").to_numpy(float)
    top = np.isnan(numbers[: _MOST_HEADINGS + 1, :count]).all(1).argmin()
    for line in text.index[: top + 1][text[0][: top + 1] == ""]:
        raise ValueError(f"line {line + 1} starts with an empty field, as above pandas' index")
    if cause := _misfit(text[top:], numbers[top:], count):
        raise ValueError(cause)
    return numbers[top:, :count].T


def _misfit(text: Any, numbers: NDArray, count: int) -> str | None:
    """Why the lines are not `count` ids each, followed by weights or the like."""
    ids, widths, lines = numbers[:, :count], (text != "").sum(axis=1).to_numpy(), text.index + 1
    if widths.max() > _MOST_FIELDS or widths.min() > max(len(ids), count):
        return "its lines are too long for edges; transpose a 2 x edges layout"
    for row, column in np.argwhere(~np.isfinite(ids) | (ids < 0) | (ids != ids.round()))[:1]:
        found = f"line {lines[row]} has {text.iat[row, column][:40]!r} for an id"
        return f"{found}; ids are whole numbers from 0, without separators"
    if (
        len(ids) > 1
        and len(ids) - 1 in numbers[0, 1:3]
        and (ids[1:] <= [ids[0, 0], ids[0].max()]).all()
    ):
        return f"line {lines[0]} looks like sizes; remove it, or name a Matrix Market file .mtx"
    if row := (widths != widths[0]).argmax():
        found = f"line {lines[0]} has {widths[0]} fields and line {lines[row]} has {widths[row]}"
        return f"{found}, as in an adjacency list or with ids like 1,500; write one edge a line"
    if widths[0] > count and (np.diff(ids[:, 0]) > 0).all():
        return "its first column only rises, as an index or an adjacency list does; keep the edges"
    return None
