"""`exp`, `log`, `elu` and `tanh` keep their stated bounds, against a wider type."""

import numpy as np
import pytest

from stook.ir import F32, F64
from stook.primitives import maths
from tests.kernels import launch

BOUND_ULPS = {"exp": 2, "log": 2, "tanh": 3, "elu": 2}
SPECIALS = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, 1e30, -1e30]


def elu(x):
    return np.where(x > 0, x, np.expm1(x))


def apply(k, function, type, x, out, size):
    for i, lanes in k.strips(0, size, k.target.lanes(type)):
        out.of(type).at(i).store(function(k, x.of(type).at(i).load(lanes)))


@pytest.mark.parametrize("name", BOUND_ULPS)
@pytest.mark.parametrize(("dtype", "type", "wide"), [("f4", F32, "f8"), ("f8", F64, "g")])
def test_within_the_stated_units_in_the_last_place(rng, name, dtype, type, wide):
    if np.finfo(wide).nmant <= np.finfo(dtype).nmant:
        pytest.skip("no wider type to compare with")
    reach = -float(np.log(np.finfo(dtype).smallest_subnormal)) + 3
    any_bits = np.frombuffer(rng.bytes(1 << 21), dtype)
    near = [rng.uniform(-reach, reach, 1 << 18), rng.uniform(0, 2, 1 << 18), SPECIALS]
    with np.errstate(all="ignore"):
        x = np.concatenate([any_bits, *near], dtype=dtype)
        launch(apply, getattr(maths, name), type, x, result := np.empty_like(x), len(x))
        exact = getattr(np, name, elu)(x.astype(wide))
        rounded = exact.astype(dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(result[~finite], rounded[~finite])
    error = np.abs(result[finite] - exact[finite]) / np.spacing(np.abs(rounded[finite]))
    assert error.max() <= BOUND_ULPS[name]
