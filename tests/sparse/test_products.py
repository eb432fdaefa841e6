"""Products and arithmetic on the CPU, against dense NumPy and SciPy."""

import itertools
import re

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse.linalg

import stook
from stook.primitives import elements, loops
from stook.runtime.cpu import compiler
from stook.runtime.cpu.targets import PORTABLE
from stook.runtime.program import all_steps
from stook.segments import cpu
from stook.sparse import reductions
from stook.sparse.products import pairs
from tests.arrays import assert_same_bytes, assert_same_values, guarded, pick, relaid, small_numbers
from tests.sparse import cases
from tests.sparse.cases import FORMATS, assert_holds, random_case, random_packed, sparse

BATCH_PAIRS = [
    ((), ()),
    ((), (2, 3)),
    ((3,), ()),
    ((3,), (3,)),
    ((3,), (2, 1)),
    ((2, 1), (3,)),
    ((2, 3), (3,)),
    ((0,), (1,)),
    ((1,), (0,)),
]


@pytest.fixture(autouse=True)
def _cut_small(small_tasks, tune):
    cases.force_small_tasks(tune)


@pytest.mark.parametrize("format", FORMATS)
def test_batches_broadcast_on_either_side(rng, format):
    for own, other in BATCH_PAIRS * 2:
        a, dense, _ = random_case(rng, format, cases.random_shape(rng, own))
        rows, columns = dense.shape[-2:]
        for width in (4, 0):
            x = small_numbers(rng, (*other, columns, width), "f4")
            assert_same_values(a @ relaid(rng, x), dense @ x)
        x = small_numbers(rng, (*other, 4, rows), "f4")
        assert_same_values(relaid(rng, x) @ a, x @ dense)
        x, y = (small_numbers(rng, (size,), "f4") for size in (rows, columns))
        assert_same_values(a @ relaid(rng, y), dense @ y)
        assert_same_values(x @ a, x @ dense)


@pytest.mark.parametrize("width", [1, 3, 16, 23, 64, 300])
def test_every_tile_stays_inside_its_rows(rng, width):
    for make in (random_case, random_packed):
        a, dense, _ = make(
            rng, "csr", (18, 36) if make is random_case else [(6, 36), (0, 3), (18, 6)]
        )
        x = small_numbers(rng, (dense.shape[1], width), "f4")
        assert_same_values(a.with_values(guarded(a.values)) @ guarded(x), dense @ x)


@pytest.mark.parametrize(("block", "width"), [((4, 4), 70), ((11, 1), 2), ((1, 44), 1)])
def test_block_tiles(rng, block, width):
    dense = small_numbers(rng, (44, 88), "f8") * (rng.random((44, 88)) < 0.05)
    a, x = sparse.from_dense(dense, "bsr", blocksize=block), small_numbers(rng, (88, width), "f8")
    assert_same_values(a @ guarded(x), dense @ x)


@pytest.mark.parametrize("reduce", ["mean", "min", "max"])
def test_reductions_see_only_stored_entries(rng, reduce):
    for format in ["csr", "csc", "bsr"] * 3:
        a, dense, stored = random_case(rng, format)
        x = small_numbers(rng, (dense.shape[-1], 4), "f4")
        x.flat[:1] = np.nan
        expected = cases.reduced_product(dense, stored, x, reduce)
        np.testing.assert_allclose(sparse.matmul(a, x, reduce=reduce), expected, 1e-6)


@pytest.mark.parametrize(
    ("own", "other"), [("?", "?"), ("i1", "i1"), ("i8", ">f4"), ("f4", "c8"), ("f2", "f2")]
)
def test_dtypes_promote_as_in_numpy(rng, own, other):
    a, dense, stored = random_case(rng, "csr", (18, 36), own)
    x, y = small_numbers(rng, (36, 5), other), small_numbers(rng, (18, 5), own)
    assert_same_values(a @ x, dense @ x)
    assert_holds(sparse.sampled_matmul(a, y, x.T), (y @ x.T) * stored)
    b = random_case(rng, "csr", (36, 6), other.lstrip(">"))
    assert_holds(a @ b.a, dense @ b.dense)


def test_half_precision_is_summed_in_float32():
    a = sparse.from_dense(np.ones((1, 1024), ml_dtypes.bfloat16))
    assert (a @ a.values).tolist() == [1024]
    a = sparse.from_dense(np.full((1, 4), 200, "f2"))
    assert sparse.matmul(a, a.values, reduce="mean").tolist() == [40000]
    a = sparse.from_dense(np.array([[100, 101], [-1, -2]], "i1"))
    assert sparse.matmul(a, np.ones(2, "i1"), reduce="mean").tolist() == [100.5, -1.5]


def test_the_bits_do_not_depend_on_the_threads(rng, threads):
    dense = (rng.normal(size=(30, 500)) * cases.ragged_mask(rng, (30, 500))).astype("f4")
    a, x, found = sparse.from_dense(dense), rng.normal(size=(500, 4)).astype("f4"), []
    for count in (1, 3):
        threads(count)
        found.append([a @ x, (a @ a.mT).values, sparse.sampled_matmul(a, a @ x, x.T).values])
    for pair in zip(*found, strict=True):
        assert_same_bytes(*pair)
    np.testing.assert_allclose(found[0][0], dense @ x, atol=1e-4)


def test_a_new_batch_compiles_nothing(rng):
    a, _, _ = random_packed(rng, "csr", [(6, 6), (18, 18), (12, 12), (18, 18), (6, 6)])
    for ids in ([0, 1, 2], [3, 1], [4, 3, 2, 1, 0, 1]):
        before = stook.stats().compilations
        a[ids] @ np.ones((len(a.packed_rows(ids)), 4), "f4")
    assert stook.stats().compilations == before


@pytest.mark.parametrize("format", FORMATS)
def test_sampled_products_broadcast(rng, format):
    for own, other in BATCH_PAIRS:
        a, dense, stored = random_case(rng, format, cases.random_shape(rng, own))
        left, right = (other, pick(rng, [(), own]))[:: pick(rng, [1, -1])]
        x = small_numbers(rng, (*left, dense.shape[-2], 4), "f4")
        y = small_numbers(rng, (*right, 4, dense.shape[-1]), "f4")
        expected = x @ y * stored
        found = sparse.sampled_matmul(a, relaid(rng, x), relaid(rng, y))
        assert_holds(found, expected, np.broadcast_to(stored, expected.shape))


@pytest.mark.parametrize("depth", [1, 7, 32, 150])
def test_sampled_products_of_any_depth(rng, depth):
    a, dense, stored = random_packed(rng, "csr", [(18, 36), (0, 6), (60, 60)])
    x, y = (small_numbers(rng, (size, depth), "f4") for size in dense.shape)
    y[0] = np.inf  # a vector that overlaps must not count it twice, or times zero
    with np.errstate(invalid="ignore"):
        expected = np.where(stored, (x[:, None] * y).sum(-1), 0)
    assert_holds(sparse.sampled_matmul(a, guarded(x), guarded(y).T), expected, stored)


@pytest.mark.parametrize("format", FORMATS)
def test_sparse_times_sparse(rng, format):
    for own, other in BATCH_PAIRS:
        a = random_case(rng, format, cases.random_shape(rng, own))
        b = random_case(rng, pick(rng, [*FORMATS]), (*other, a.dense.shape[-1], 12))
        found = a.a @ b.a
        assert found.format == format
        assert_holds(
            found, a.dense @ b.dense, cases.in_blocks(a.stored @ b.stored, found.blocksize)
        )
    a, dense, _ = random_packed(rng, format)
    assert_holds(a @ a.mT, dense @ dense.T)


@pytest.mark.parametrize("is_narrow", [False, True])
def test_long_rows_of_a_sparse_product_are_in_order(rng, tune, is_narrow):
    tune(pairs, TABLE_COLUMNS=10**6 * is_narrow)
    columns = 700 if is_narrow else 10**6
    a = scipy.sparse.csr_array(
        small_numbers(rng, (12, 30), "f4") * cases.ragged_mask(rng, (12, 30))
    )
    b = scipy.sparse.random_array((30, columns), density=20 / columns, dtype="f4", rng=rng).tocsr()
    found = (sparse.from_scipy(a) @ b).to_scipy()
    assert found.has_canonical_format
    assert abs(found - a @ b).max() < 1e-4


@pytest.mark.parametrize("format", FORMATS)
def test_sums_and_products_of_two_patterns(rng, format):
    for own, other in BATCH_PAIRS:
        a = random_case(rng, format, cases.random_shape(rng, own))
        b = random_case(rng, pick(rng, [*FORMATS]), other + a.dense.shape[-2:], "f8")
        theirs = cases.in_blocks(b.stored, FORMATS[format])
        assert_holds(a.a + b.a, a.dense + b.dense, a.stored | theirs)
        assert_holds(a.a - b.a, a.dense - b.dense, a.stored | theirs)
        assert_holds(a.a * b.a, a.dense * b.dense, a.stored & theirs)
    a, dense, stored = random_packed(rng, format)
    assert_holds(sum([a, -a / 2, a.asformat("csr")]), dense * 1.5, stored)


@pytest.mark.parametrize("format", FORMATS)
def test_scaling_broadcasts(rng, format):
    a, dense, stored = random_case(rng, format, (3, 6, 12), dense=(2,))
    for shape in [(), (2,), (12, 1), (6, 1, 1), (3, 1, 1, 2), (3, 6, 12, 2), (2, 1, 1, 12, 1)]:
        x = small_numbers(rng, shape, "f4")
        assert_holds(relaid(rng, x) * a, dense * x)
    assert_holds(np.float64(2) * a, dense * 2, stored)
    assert np.isnan((a * np.nan).to_dense()).any(-1).tolist() == stored.tolist()
    a, dense, _ = random_packed(rng, format)
    rows, columns = (small_numbers(rng, (size,), "f4") for size in dense.shape)
    assert_holds(a * rows[:, None] * columns, dense * rows[:, None] * columns)


@pytest.mark.parametrize("format", FORMATS)
def test_sums_along_axes(rng, format):
    a, dense, _ = random_case(rng, format, (2, 3, 6, 12), "i1", dense=(2,))
    for axis in [None, 0, 1, 2, 3, -1, (2, 3), (0, 3, 4), (0, 1, 2, 3), ()]:
        assert_same_values(a.sum(axis), dense.sum(axis))
    a, dense, _ = random_packed(rng, format)
    assert_same_values(a.sum(-1), dense.sum(1))
    assert_same_values(a.sum(-2), dense.sum(0))
    assert a.sum((1, 2)).tolist() == [member.sum() for member in a]


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "i8", "f2"])
def test_rows_are_summed_and_spread_by_their_offsets(rng, tune, dtype):
    tune(reductions, ROWS_AN_ENTRY=10**6)
    for _ in range(12):
        format, dense = pick(rng, ["csr", "csc"]), pick(rng, [(), (), (3,), (9,), (0,)])
        a, x, _ = random_case(rng, format, dtype=dtype, dense=dense)
        if x.dtype.kind != "i" and a.values.size:
            a.values[(0,) * a.values.ndim] = np.nan
            x = cases.read_slowly(a)[0]
        a = a.with_values(relaid(rng, a.values))
        assert_same_bytes(a.to_dense(), x)
        for axis in (-1 - len(dense), -2 - len(dense)):
            assert_same_values(a.sum(axis), x.sum(axis))


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize("format", ["csr", "csc"])
def test_a_few_entries_are_merged_into_long_rows(rng, format):
    for _ in range(25):
        shape = (pick(rng, [0, 1, 3]), *rng.choice([0, 1, 7, 16, 33, 70], 2))
        a, dense, stored = random_case(rng, format, shape)
        mask = rng.random(shape) < pick(rng, [0, 0.03, 0.5])
        x = small_numbers(rng, shape, "f4") * mask
        b, eye = sparse.from_dense(x, format, mask=mask), np.eye(*shape[1:], dtype="f4")
        assert_holds(a + b, dense + x, stored | mask)
        assert_holds(a * b, dense * x, stored & mask)
        assert_holds(a.add_diagonal(2), dense + 2 * eye, stored | (eye > 0))


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize("dtypes", [("i1", "f8"), ("i2", "c16"), ("f4", "f4"), ("i8", "i8")])
@pytest.mark.parametrize("narrow_limit", [2**31 - 1, 300])
def test_rows_merge_however_they_interleave(rng, tune, dtypes, narrow_limit):
    """Under the low limit, the two sides' indices often differ in width."""
    tune(elements, INT32_LIMIT=narrow_limit)
    shape, columns = (9, 100), np.arange(100)
    masks = [rng.random(shape) < share for share in (0, 0.01, 0.1, 0.5, 0.95, 1)]
    masks += [columns < rng.integers(0, 100, (9, 1)), columns >= rng.integers(0, 100, (9, 1))]
    for one, other in itertools.product(masks, masks):
        x, y = (
            rng.integers(0, 3, shape).astype(t) * m
            for t, m in zip(dtypes, (one, other), strict=True)
        )
        a, b = sparse.from_dense(x, mask=one), sparse.from_dense(y, mask=other)
        assert_holds(a - b, x - y, one | other)
        assert_holds(a * b, x * y, one & other)
        assert_holds(a != b, x != y, x != y)


@pytest.mark.parametrize("width", [2**30 - 1, 2**30, 2**30 + 1, 2**31 + 1, 2**62])
def test_the_last_columns_merge(width):
    """A key has two bits more than an index."""
    a = sparse.from_coo([[0, 0, 1], [0, width - 1, width - 1]], [1.0, 2.0, 3.0], (3, width))
    b = sparse.from_coo([[0, 1, 2], [width - 1, width - 2, width - 1]], [4.0, 5.0, 6.0], (3, width))
    assert (a - b).indices.tolist() == [0, width - 1, width - 2, width - 1, width - 1]
    assert ((a - b).values.tolist(), (a * b).values.tolist()) == ([1, -2, -5, 3, -6], [8])
    assert (a < b).coords().tolist() == [[0, 1, 2], [width - 1, width - 2, width - 1]]


@pytest.mark.parametrize("format", FORMATS)
def test_softmax_and_diagonals(rng, format):
    a, dense, stored = random_case(rng, format, (3, 6, 12), dense=(2,))
    powers = np.exp(dense) * stored[..., None]
    expected = powers / np.maximum(powers.sum(2, keepdims=True), 1e-9)
    shifted = a.with_values(a.values + 1000)
    np.testing.assert_allclose(sparse.softmax(shifted).to_dense(), expected, 1e-5)
    v = small_numbers(rng, (6, 2), "f4")
    dense[:, range(6), range(6)] += v
    assert_holds(a.add_diagonal(v), dense)
    a, dense, _ = random_packed(rng, format, [(6, 12), (0, 3), (6, 6)])
    eyes = cases.block_diagonal([np.eye(*shape, dtype="f4") for shape in a.shapes])
    assert_holds(a.add_diagonal(2), dense + 2 * eyes)


def test_scipys_solvers_take_the_operator(rng):
    a, dense, _ = random_case(rng, "csr", (2, 6, 6), "c8")
    operator, b = a.add_diagonal(40).as_linear_operator(), small_numbers(rng, (12,), "c8")
    whole = cases.block_diagonal(list(dense)) + 40 * np.eye(12)
    np.testing.assert_allclose(whole @ scipy.sparse.linalg.bicg(operator, b)[0], b, atol=1e-3)
    np.testing.assert_allclose(operator.H @ b[:, None], whole.conj().T @ b[:, None], 1e-6)


@pytest.mark.parametrize(
    ("isa", "multiply", "compress"),
    [
        ("avx512", r"vfmadd\d+ps\t.*%zmm", "compress"),
        ("avx2", r"vfmadd\d+ps\t.*%ymm", "vperm"),
        ("neon", r"fmla\tv\d+\.4s", r"tbl\t"),
    ],
)
def test_the_kernels_compile_to_vector_code_for_other_processors(isa, multiply, compress):
    x, target = np.ones((32, 32), "f4"), PORTABLE[isa]
    a, text = sparse.from_dense(x), {}
    for call in [
        lambda: a.mT @ x,
        lambda: sparse.from_dense(x[:, :4]) @ x[0, :4],
        lambda: a @ a,
        lambda: sparse.stack([a])[0],
        lambda: sparse.sampled_matmul(a, x, x),
        lambda: sparse.from_coo([[0], [0]], x[0, :1], (1, 1)),
        lambda: sparse.from_dense(x).coords(),
    ]:
        for recorded in stook.plan(call)._calls:
            for step in all_steps(recorded.program(target)[0]):
                family = step.kernel.function.__module__.split(".")[1]
                if step.kernel.name not in text and family in ("sparse", "segments"):
                    text[step.kernel.name] = compiler.assembly(step.kernel.trace(target), target)
    assert all(re.search(multiply, text[name]) for name in ("reduce_rows", "dot_rows"))
    assert all(re.search(compress, text[name]) for name in ("compress_pieces", "reduce_scalars"))
    assert set(re.findall(r"\t(?:callq|bl)\t\*?(\w+)", "".join(text.values()))) <= {"memcpy"}


@pytest.mark.parametrize("length", [0.03, 0.5, 4, 14, 20, 3000])  # 0.5 and 20 go either way
@pytest.mark.parametrize("share", [2000, 10**6])
def test_a_vector_product_with_shares_of_the_usual_size(rng, tune, length, share):
    tune(cpu, MIN_SHARE=share)
    rows = int(12000 / (length + 1)) + 2
    lengths = np.minimum(rng.geometric(1 / (length + 1), rows) - 1, 9000)
    coords = np.repeat(np.arange(rows), lengths), rng.integers(0, 9000, lengths.sum())
    m = scipy.sparse.csr_array((small_numbers(rng, lengths.sum(), "f4"), coords), (rows, 9000))
    x = small_numbers(rng, (9000,), "f4")
    x[m.indices[5]] = np.inf  # which must not reach the rows beside it
    assert_same_values(sparse.from_scipy(m) @ guarded(x), m @ x)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("diagonals", [1, 5, 8, 27])
def test_a_vector_product_with_bands(rng, dtype, diagonals):
    """Some entries are missing and some are off their diagonals, so bands begin anywhere."""
    size, shifts = 1500, 3 * rng.permutation(40)[:diagonals] - 60
    rows = np.repeat(np.arange(size), diagonals)
    columns = rows + np.tile(shifts, size) + (rng.random(len(rows)) < 0.02 / diagonals)
    kept = (columns >= 0) & (columns < size) & (rng.random(len(rows)) > 0.02 / diagonals)
    values, x = small_numbers(rng, kept.sum(), dtype), small_numbers(rng, (size,), dtype)
    m = scipy.sparse.csr_array((values, (rows[kept], columns[kept])), (size, size))
    x[700] = np.inf
    assert_same_values(sparse.from_scipy(m) @ guarded(x), m @ x)


def test_a_band_ends_with_its_member(rng, tune):
    """The members' own indices continue one diagonal, but each has another part of x."""
    tune(cpu, MIN_SHARE=2000)  # a band needs a vector of whole rows in one share
    members = [sparse.eye(21, 84, k=21 * n) for n in range(4)]
    x = small_numbers(rng, (4, 84), "f8")
    expected = np.concatenate([x[n, 21 * n : 21 * n + 21] for n in range(4)])
    assert_same_values(sparse.stack(members, packed=True) @ guarded(x.ravel()), expected)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_one_misfit_anywhere_ends_a_band(rng, tune, dtype):
    tune(cpu, MIN_SHARE=2000)  # a band needs a vector of whole rows in one share
    columns = np.arange(40)[:, None] + [0, 3, 6]
    values, x = small_numbers(rng, columns.shape, dtype) + 9, np.arange(47, dtype=dtype)
    for entry in range(columns.size):
        moved = columns + (np.arange(columns.size) == entry).reshape(columns.shape)
        m = scipy.sparse.csr_array((values.ravel(), moved.ravel(), np.arange(41) * 3), (40, 47))
        a = sparse.from_scipy(m)
        assert_same_values(a @ guarded(x), m @ x)
        assert_same_values(sparse.matmul(a, x, reduce="max"), (values * x[moved]).max(1))


@pytest.mark.parametrize("narrow_limit", [2**31 - 1, 0])
def test_matrices_whose_rows_are_nearly_all_empty(rng, tune, narrow_limit):
    tune(elements, INT32_LIMIT=narrow_limit)
    tune(loops, MIN_TASK_WORK=10**6)  # so that a task has several batches of rows
    tune(cpu, MIN_SHARE=10**6)
    stored = (rng.random((2, 1300, 1)) < 0.02) & (rng.random((2, 1300, 40)) < [[[0.1]], [[0.9]]])
    stored[0, [511, 512, 1299], 0] = True
    dense = (rng.integers(1, 4, stored.shape) * stored).astype("f4")
    a, x = sparse.from_dense(dense), small_numbers(rng, (40, 1), "f4")
    assert_same_values(a @ guarded(x), dense @ x)
    assert_same_values((-a).min(-1), -dense.max(-1))
    assert_same_values(np.array(a.nonzero()), np.array(dense.nonzero()))
    assert_holds(a.asformat("csc"), dense, stored)
    assert_holds(a.add_diagonal(1), dense + np.eye(1300, 40, dtype="f4"))
    assert_holds(sparse.concatenate([a, -a], 2), np.concatenate([dense, -dense], 2))


@pytest.mark.parametrize("dtype", ["f4", "c8"])
def test_sparse_products_whose_rows_need_no_table(rng, dtype):
    """The rows that are met lie in order, touch in one column, or fall."""
    a, dense, stored = random_case(rng, "csr", (18, 18), dtype)
    eye = np.eye(18, dtype=dtype)
    for factor in (eye, eye + np.roll(eye, 1, 1), eye[::-1], eye * (np.arange(18) % 3)):
        factor = factor * rng.integers(1, 4, factor.shape).astype(dtype)
        b = sparse.from_dense(factor)
        assert_holds(a @ b, dense @ factor, stored @ (factor != 0))
        assert_holds(b @ a, factor @ dense, (factor != 0) @ stored)


def test_a_diagonal_is_added_to_an_empty_batch_of_tall_matrices():
    a = sparse.from_coo(np.zeros((3, 0), int), np.zeros(0), (0, 2**40, 3))
    assert a.add_diagonal(1).shape == a.shape
