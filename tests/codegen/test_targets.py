"""Every kernel compiles for every instruction set, to the instructions that it was written for."""

import re
from pathlib import Path

import numpy as np
import pytest

import stook
from stook.core.arrays import ndarrays
from stook.ir import I64, POINTER
from stook.ir.host import trace_host
from stook.runtime.cpu import compiler, entry_code, pool_code
from stook.runtime.cpu.targets import PORTABLE
from stook.runtime.program import all_steps

FAMILIES = ("primitives", "elementwise", "segments", "indexing")


def zeros(*shape, dtype="f4"):
    return np.zeros(shape, dtype)


def ids(count):
    return np.zeros(count, int)


def calls():
    table = zeros(5000, 20, dtype="f2")
    return {
        "rows": lambda: stook.take(zeros(9, 1000), ids(9000), 0),
        "short rows": lambda: stook.take(zeros(9, 10), ids(10**6), 0, mode="fill"),
        "elements": lambda: stook.take(zeros(9, 900), ids(99), 1, out=zeros(9, 99)),
        "set": lambda: stook.at(table)[table == 0].set(1, out=table),
        "picked": lambda: stook.take(zeros(900), ids(99)),
        "reversed": lambda: stook.take(zeros(9, 90)[:, ::-1], ids(99), 0),
        "columns": lambda: stook.take(zeros(9, 200), ids(99), 1),
        "column-major": lambda: stook.take(zeros(99, 99, dtype="u1").T, ids(99), 1),
        "transposed": lambda: stook.concatenate([zeros(99, 99, dtype="f2").T, table[:99]], 1),
        "parts": lambda: stook.concatenate([zeros(9), zeros(9)]),
        "small table": lambda: stook.take(zeros(9, 20), ids(99), 1),
        "roll": lambda: stook.roll(zeros(9, 90), 1),
        "mask": stook.at(zeros(9999))[zeros(9999) == 0].get,
        "unpad": lambda: stook.unpad(zeros(4, 5, 6), zeros(4, 5), size=3),
        "sums": lambda: stook.segment_reduce(zeros(10**5, 64), ids(10**5), 10**5),
        "means": lambda: stook.segment_reduce(zeros(10**6), ids(10**6), reduce="mean"),
        "wide means": lambda: stook.segment_reduce(ids(9), ids(9), 2, reduce="mean", dtype=int),
        "few halves": lambda: stook.at(table)[ids(9)].max(table[0].copy(), out=table),
        "halves": lambda: stook.at(table)[ids(5000)].max(table[0].copy(), out=table),
        "arg": lambda: stook.segment_reduce(zeros(9, 10**5), ids(9), reduce="max", return_arg=True),
        "softmax": lambda: stook.segment_softmax(zeros(999, 3), ids(999), 9999),
        "logsumexp": lambda: stook.segment_reduce(table, ids(5000), 9, reduce="logsumexp"),
        "Segments": lambda: stook.segment_reduce(zeros(99, 8), stook.Segments(ids(99), 9)),
        "arithmetic": lambda: stook.fuse(lambda a, b: stook.tanh(a) ** b)(table, 1.5),
        "argmax": lambda: stook.argmax(zeros(99, 99), axis=1),
        "maxima": lambda: stook.max(zeros(99, 99), axis=1),
        "lines": lambda: stook.softmax(zeros(99, 99), axis=0),
        "offsets": lambda: stook.Segments.from_offsets([0, 4]),
        "short runs": lambda: stook.segment_reduce(zeros(9999), stook.Segments(ids(9999), 1999)),
        "keys": lambda: stook.Segments.from_keys(ids(99)),
        "running totals": lambda: stook.segment_cumsum(zeros(99), ids(99), 9),
        "best": lambda: stook.segment_topk(zeros(99), ids(99), 2, 9),
        "sparse rows": lambda: stook.sparse.from_dense(np.eye(3, dtype="f4"))[[0, 2]],
    }


@pytest.fixture
def kernels_for(tune):
    def find(isa, *names):
        tune(ndarrays, host_target=lambda: PORTABLE[isa])
        programs = [stook.plan(calls()[name])._program for name in names or calls()]
        return {step.kernel for program in programs for step in all_steps(program)}

    return find


def assembly(kernel, isa):
    return compiler.assembly(kernel.trace(PORTABLE[isa]), PORTABLE[isa])


def test_the_calls_above_reach_every_kernel(kernels_for):
    root = Path(stook.__file__).parent
    paths = [path for family in FAMILIES for path in (root / family).rglob("*.py")]
    launching = r"(?:Step\.of|\b_step|\b_plain_copies)\(\s*(?:\w+\.)?(\w+)"
    launched = {name for path in paths for name in re.findall(launching, path.read_text())}
    assert len(launched) > 30
    assert launched - {kernel.name for kernel in kernels_for("avx512")} == {"kernel"}


@pytest.mark.parametrize("isa", PORTABLE)
def test_every_kernel_compiles_and_calls_no_helper(kernels_for, isa):
    for kernel in kernels_for(isa):
        callees = set(re.findall(r"\t(?:callq|bl)\t\*?(\S+?)(?:@\S+)?\n", assembly(kernel, isa)))
        assert callees <= {"memcpy"}, kernel.name


def test_a_maximum_in_a_table_has_no_masked_store(kernels_for):
    """AMD's processors take several times as long over one."""
    (kernel,) = (each for each in kernels_for("avx2", "halves") if each.name == "accumulate")
    assert "maskmov" not in assembly(kernel, "avx2")


def test_the_runtime_compiles_for_aarch64():
    target = PORTABLE["neon"]
    launch = trace_host(entry_code.launch, target, POINTER, POINTER, I64)
    assert re.search(r"mrs\t\w+, FPCR", compiler.assembly(launch, target))
    assert "isb" in compiler.assembly(trace_host(pool_code.work, target, POINTER), target)


@pytest.mark.parametrize(
    ("isa", "call", "kernel", "instructions"),
    [
        ("avx512", "rows", "copy_rows", [r"vmovnt\w+\t%zmm", "sfence", "prefetcht0"]),
        ("avx2", "rows", "copy_rows", [r"vmovnt\w+\t%ymm", "sfence"]),
        ("neon", "rows", "copy_rows", [r"stnp\t", "prfm"]),
        ("avx512", "small table", "permute_elements", [r"vperm[it]2"]),
        ("avx512", "mask", "compress_elements", [r"v\w?compress"]),
        ("avx2", "mask", "compress_elements", [r"vperm(d|ps)"]),
        ("neon", "mask", "compress_elements", [r"tbl\t"]),
        ("avx512", "sums", "reduce_rows", [r"vaddps\t\S+, %zmm"]),
        ("avx2", "softmax", "spread_blocks", [r"vfmadd\d+ps\t.*%ymm"]),
        ("avx512", "arithmetic", "map_rows", [r"vfmadd\d+pd\t.*%zmm", r"\{%k\d\}"]),
        ("avx2", "lines", "normalise_lines", [r"vmaxps\t.*%ymm"]),
        ("neon", "softmax", "spread_blocks", [r"fmla\tv\d+\.4s"]),
    ],
)
def test_the_intended_instructions_are_there(kernels_for, isa, call, kernel, instructions):
    text = "".join(assembly(each, isa) for each in kernels_for(isa, call) if each.name == kernel)
    assert [pattern for pattern in instructions if not re.search(pattern, text)] == []
