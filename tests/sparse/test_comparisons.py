import operator

import numpy as np
import pytest
import scipy.sparse

from tests.sparse.cases import FORMATS, assert_holds, random_case, sparse

STRICT = [operator.ne, operator.lt, operator.gt]


@pytest.mark.parametrize("format", FORMATS)
def test_comparisons_give_sparse_booleans(rng, format):
    for dense_axes in ((), (2,)):
        a, x, _ = random_case(rng, format, (2, 6, 12), dense=dense_axes)
        b, y, _ = random_case(rng, "csr", (6, 12), "i4", dense_axes)
        for op in STRICT:
            assert_holds(op(a, b), op(x, y))
            assert_holds(op(a, 0), op(x, 0))
            assert_holds(op(a, a), op(x, x))
        assert_holds(a == 2, x == 2)
        assert_holds(np.float32(1) <= a, x >= 1)
        assert_holds(a <= np.array(-1), x <= -1)


@pytest.mark.parametrize("op", STRICT)
def test_only_what_scipy_stores_is_stored(rng, op):
    m, n = (scipy.sparse.csr_array(rng.integers(-1, 2, (9, 7))) for _ in range(2))
    for other in (0, n):
        result, expected = op(sparse.from_scipy(m), other), op(m, other)
        assert result.offsets.tolist() == expected.indptr.tolist()
        assert result.indices.tolist() == expected.indices.tolist()


def test_absent_entries_cannot_be_true():
    a, full = sparse.from_dense(np.eye(2, dtype="i1")), sparse.from_dense(np.ones((2, 2)))
    packed = sparse.stack([a, full], packed=True)
    cases = [("eq", a, a), ("ge", a, 0), ("lt", a, 1000), ("ne", a, np.nan), ("le", packed, 1)]
    for op, left, right in cases:
        with pytest.raises(ValueError, match="absent entries would be True"):
            getattr(operator, op)(left, right)
    assert_holds(a == full, np.eye(2, dtype=bool))
    assert (packed > 0).counts.tolist() == [2, 4]


def test_other_operands():
    a = sparse.from_dense(np.eye(2))
    assert (np.ones(2) == a).tolist() == (a >= [1, 1]).tolist() == [[True, False], [False, True]]
    assert a not in (None, "a")
    assert {a: 1}[a] == 1


def test_tensors():
    torch = pytest.importorskip("torch")
    a = sparse.from_dense(torch.tensor([[0.0, 1.0, 2.0]], requires_grad=True))
    assert torch.equal((a > 1).to_dense(), torch.tensor([[False, False, True]]))
    assert (torch.ones(3) < a).tolist() == [[False, False, True]]
