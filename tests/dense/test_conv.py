import itertools

import numpy as np
import pytest

import stook
from stook.dense.conv import planes, winograd
from stook.dense.schedule import default
from stook.runtime.cpu import compiler
from stook.runtime.cpu.targets import PORTABLE
from stook.runtime.program import all_steps
from tests.arrays import guarded, relaid, small_numbers
from tests.dense import oracle
from tests.dense.oracle import assert_close, normal

ONE = ((1, 1), (1, 1))


def relative_error(result, expected):
    return np.linalg.norm(result - expected) / np.linalg.norm(expected)


def test_random_convolutions(rng, tune, small_tasks):
    tune(default, DEPTH_BYTES=160, BLOCK_ROWS=12, RESIDENT_BYTES=0, PACKING_ROWS=40)
    for _ in range(16):
        x, w, bias, options = oracle.random_conv(rng)
        result = stook.conv2d(relaid(rng, x), relaid(rng, w), bias, **options)
        assert_close(result, oracle.conv2d(x, w, bias, **options))


@pytest.mark.parametrize(("channels", "groups", "stride"), [(20, 1, 1), (37, 37, 1), (37, 37, 2)])
def test_padding_needs_no_copy_and_reads_nothing_outside(rng, channels, groups, stride):
    x, w = normal(rng, 2, 5, 7, channels), guarded(normal(rng, 3, 3, channels // groups, channels))
    options = {"padding": ((2, 1), (4, 3)), "groups": groups, "stride": (stride, stride)}
    assert "map_rows" not in str(stook.plan(stook.conv2d, x, w, **options))
    for at_end in (True, False):
        result = stook.conv2d(guarded(x, at_end), w, **options)
        assert_close(result, oracle.conv2d(x, w, **options))


@pytest.mark.parametrize(
    ("width", "taps", "stride", "padding"),
    [
        (23, (3, 3), 1, (1, 1)),
        (28, (2, 3), 2, (0, 1)),
        (6, (3, 5), 1, (2, 1)),
        (1, (1, 7), 2, (3, 3)),
    ],
)
def test_depthwise_tiles_share_their_loads(rng, small_tasks, width, taps, stride, padding):
    x, w, bias = normal(rng, 2, 5, width, 37), normal(rng, *taps, 1, 37), normal(rng, 37)
    w[0, 0, 0, 3] = np.inf  # NaN where it meets the padding
    options = {"padding": ((4, 1), padding), "stride": (2, stride), "dilation": (2, 1)}
    options |= {"groups": 37, "activation": "relu"}
    assert "convolve_depthwise" in str(stook.plan(stook.conv2d, x, w, bias, **options))
    with np.errstate(invalid="ignore"):
        expected = oracle.conv2d(x, w, bias, **options)
    for at_end in (True, False):
        out = guarded(np.empty(expected.shape, np.float32), at_end)
        stook.conv2d(guarded(x, at_end), guarded(w, at_end), bias, out=out, **options)
        np.testing.assert_allclose(out, expected, atol=1e-5)


@pytest.mark.parametrize(("width", "stride"), [(2, 1), (stook.vector_width(np.float32) // 2, 2)])
def test_narrow_groups_share_a_vector(rng, width, stride):
    x, w = normal(rng, 2, 4, 15, 11 * width), normal(rng, 3, 3, width, 11 * width)
    x[0, 1, 2, width] = np.nan  # it must stay in its own group
    options = {"padding": ONE, "stride": (stride, stride), "groups": 11}
    expected, packed = oracle.conv2d(x, w, **options), stook.pack(stook.conv2d, x, w, **options)
    assert str(stook.plan(stook.conv2d, x, packed, **options)).count("task") == 1
    for weights in (guarded(w), np.asfortranarray(w), packed):
        assert "convolve_depthwise" in str(stook.plan(stook.conv2d, x, weights, **options))
        np.testing.assert_allclose(
            stook.conv2d(guarded(x), weights, **options), expected, atol=1e-4
        )


@pytest.mark.parametrize(
    ("padding", "stride", "sides"),
    [("same", 1, ((1, 2), (0, 1))), ("same", 2, ((1, 1), (0, 1))), ("valid", 1, ((0, 0), (0, 0))),
     (2, 1, ((2, 2), (2, 2))), ([1, (0, 2)], 1, ((1, 1), (0, 2)))],
)  # fmt: skip
def test_the_spellings_of_padding(rng, padding, stride, sides):
    x, w = normal(rng, 1, 6, 7, 16), normal(rng, 4, 2, 16, 16)
    result = stook.conv2d(x, w, padding=padding, stride=stride)
    assert_close(result, oracle.conv2d(x, w, padding=sides, stride=(stride, stride)))


def test_vast_padding_and_dilation_cost_only_what_is_read(rng):
    x, w = normal(rng, 1, 4, 5, 2), normal(rng, 3, 3, 2, 3)
    centre = oracle.conv2d(x, w[1:2, 1:2])
    assert_close(stook.conv2d(x, w, padding="same", dilation=10**9), centre)
    result = stook.conv2d(x, w, padding=10**9, stride=10**9)
    expected = np.zeros((1, 3, 3, 3))
    expected[0, 1, 1] = oracle.conv2d(x, w)[0, 0, 0]
    assert_close(result, expected)


@pytest.mark.parametrize(
    ("x", "w"),
    [((0, 4, 4, 2), (3, 3, 2, 5)), ((1, 4, 4, 0), (3, 3, 0, 5)), ((1, 4, 4, 2), (3, 3, 2, 0)),
     ((1, 0, 4, 16), (1, 3, 16, 5))],
)  # fmt: skip
def test_empty_arrays(x, w):
    x, w, bias = np.ones(x), np.ones(w), np.arange(w[3], dtype=float)
    expected = oracle.conv2d(x, w, bias, padding=ONE)
    np.testing.assert_array_equal(stook.conv2d(x, w, bias, padding=1), expected, strict=True)


@pytest.mark.parametrize("dtype", ["int32", "float16", "complex64"])
def test_other_dtypes(rng, dtype):
    x, w, bias = (small_numbers(rng, shape, dtype) for shape in [(1, 4, 4, 3), (2, 2, 3, 8), 8])
    expected = oracle.conv2d(x, w, bias, padding=ONE).astype(dtype)
    np.testing.assert_array_equal(stook.conv2d(x, w, bias, padding=1), expected, strict=True)


@pytest.mark.parametrize(
    ("taps", "filters", "sign"),
    [(1, 21, "vectorised yxi"), (3, 70, "transpose_blocks"), (3, 2, "vectors of")],
)
def test_planar_images_and_few_filters(rng, taps, filters, sign):
    x, w, bias = (
        normal(rng, 2, 67, 9, 11),
        normal(rng, filters, 67, taps, taps),
        normal(rng, filters),
    )
    options = {"padding": ((taps // 2,) * 2,) * 2, "layout": "NCHW"}
    expected = oracle.conv2d(x, w, bias, **options)
    options |= {"algorithm": "direct", "out": guarded(np.empty(expected.shape, np.float32))}
    assert sign in str(stook.plan(stook.conv2d, x, w, bias, **options))
    assert_close(stook.conv2d(guarded(x), guarded(w), bias, **options), expected)


@pytest.mark.parametrize(
    ("groups", "channels", "filters", "stride", "layout", "activation"),
    [
        (5, 1, 1, (1, 1), "NCHW", None),
        (1, 3, 7, (2, 2), "NCHW", "relu"),
        (2, 2, 3, (1, 3), "NHWC", "tanh"),
    ],
)
def test_few_channels_have_their_vectors_along_x(
    rng, tune, small_tasks, groups, channels, filters, stride, layout, activation
):
    tune(planes, MAX_COPIES_PER_TERM=100)
    cases = [
        (planes.PATCH_BYTES, (9, 61), ONE, (1, 1)),
        (4096 * channels, (43, 203), ((3, 0), (2, 5)), (2, 3)),  # in several patches each way
        (planes.PATCH_BYTES, (1, 2), ((9, 2), (30, 31)), (1, 2)),  # hardly any of it inside
    ]
    for room, size, padding, dilation in cases:
        tune(planes, PATCH_BYTES=room)
        x, w = (
            normal(rng, 2, *size, groups * channels),
            normal(rng, 2, 3, channels, groups * filters),
        )
        if layout == "NCHW":
            x, w = x.transpose(0, 3, 1, 2).copy(), w.transpose(3, 2, 0, 1).copy()
        options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        options |= {
            "layout": layout,
            "activation": activation,
            "bias": normal(rng, groups * filters),
        }
        expected = oracle.conv2d(x, w, **options)
        assert "convolve_planes" in str(stook.plan(stook.conv2d, x, w, **options))
        for at_end in (True, False):
            out = guarded(np.empty(expected.shape, np.float32), at_end)
            assert_close(stook.conv2d(guarded(x, at_end), guarded(w), out=out, **options), expected)


@pytest.mark.parametrize(("channels", "stride"), [(8, 1), (5, 2), (19, 1)])
def test_a_tile_goes_through_every_group_in_turn(rng, tune, small_tasks, threads, channels, stride):
    tune(default, BLOCK_ROWS=12, PACKING_ROWS=9, MIN_TASK_WORK=200)
    filters = stook.vector_width(np.float32) + channels % 2
    x, w = normal(rng, 2, 7, 9, 3 * channels), guarded(normal(rng, 3, 2, channels, 3 * filters))
    options = {"stride": (stride, 1), "padding": ONE, "groups": 3, "activation": "relu"}
    options["bias"] = guarded(normal(rng, 3 * filters))
    expected = oracle.conv2d(x, w, **options)
    assert "for (group) in 3" in str(stook.plan(stook.conv2d, x, w, **options))
    for at_end in (True, False):
        out = guarded(np.empty(expected.shape, np.float32), at_end)
        assert_close(stook.conv2d(guarded(x, at_end), w, out=out, **options), expected)
    threads(1)
    np.testing.assert_array_equal(stook.conv2d(x, w, **options), out)


def test_the_few_terms_of_a_tap_are_written_out(rng):
    x, w = normal(rng, 1, 5, 9, 10), normal(rng, 3, 3, 5, 2 * stook.vector_width(np.float32))
    assert "unrolled rci in 5" in str(stook.plan(stook.conv2d, x, w, groups=2))
    assert_close(stook.conv2d(guarded(x), guarded(w), groups=2), oracle.conv2d(x, w, groups=2))


def test_a_batch_of_tiny_planes_is_transposed_under_1x1_filters(rng):
    x, w = normal(rng, 3, 128, 1, 5), normal(rng, 130, 128, 1, 1)
    assert "vectorised ci" in str(stook.plan(stook.conv2d, x, w, layout="NCHW"))
    assert_close(stook.conv2d(x, w, layout="NCHW"), oracle.conv2d(x, w, layout="NCHW"))


def test_channels_last_in_memory_stays_so(rng):
    x, w = normal(rng, 2, 5, 5, 16).transpose(0, 3, 1, 2), normal(rng, 16, 16, 1, 1)
    assert stook.conv2d(x, w, layout="NCHW").transpose(0, 2, 3, 1).flags.c_contiguous
    assert stook.conv2d(x.copy(), w, layout="NCHW").flags.c_contiguous


@pytest.mark.parametrize(
    ("outputs", "groups", "layout", "dtype"),
    [(2, 1, "NHWC", np.float32), (4, 1, "NHWC", np.float32), (4, 2, "NCHW", np.float64)],
)
def test_winograd_in_several_rounds(rng, tune, small_tasks, outputs, groups, layout, dtype):
    tune(winograd, OUTPUTS=(outputs,), ROUND_BYTES=0, ROUND_TILES=5)
    tune(winograd, plan_direct=lambda *arguments: None)  # so that the result is Winograd's own
    for size, padding in (((9, 14), ((1, 0), (5, 2))), ((3, 3), ((0, 0), (0, 0)))):
        x, w = normal(rng, 2, *size, 19 * groups, dtype=dtype), normal(rng, 3, 3, 19, 21 * groups)
        if layout == "NCHW":
            x, w = x.transpose(0, 3, 1, 2).copy(), w.transpose(3, 2, 0, 1).copy()
        options = {"padding": padding, "groups": groups, "layout": layout, "activation": "elu"}
        bias = normal(rng, 21 * groups)
        result = stook.conv2d(guarded(x), guarded(w), bias, algorithm="winograd", **options)
        assert_close(result, oracle.conv2d(x, w, bias, **options), dtype)


@pytest.fixture
def layer(rng):
    x, w = normal(rng, 1, 32, 32, 64), normal(rng, 3, 3, 64, 64)
    assert "F(4x4, 3x3)" in str(stook.plan(stook.conv2d, x, w))
    return x, w


def test_auto_takes_winograd_within_its_error(layer, threads):
    result = stook.conv2d(*layer)
    assert not np.array_equal(result, stook.conv2d(*layer, algorithm="direct"))
    assert relative_error(result, oracle.conv2d(*layer)) < 2e-6
    threads(5)
    np.testing.assert_array_equal(stook.conv2d(*layer), result)


def test_auto_stays_within_its_error_as_cancellation_grows(layer):
    x, w = layer
    w -= w.mean((0, 1))  # edge detectors, blind to the offset
    for offset in (1, 2, 4, 8, 16):
        assert relative_error(stook.conv2d(x + offset, w), oracle.conv2d(x + offset, w)) < 1e-5
    np.testing.assert_array_equal(
        stook.conv2d(x + 1000, w), stook.conv2d(x + 1000, w, algorithm="direct")
    )


@pytest.mark.parametrize(
    ("outlier", "scale", "activation"), [(-1e6, 1, "relu"), (1e4, 1e-28, None)]
)
def test_auto_stays_within_its_error_past_an_activation_and_an_underflow(
    layer, outlier, scale, activation
):
    x, w = (np.abs(each) for each in layer[:2])
    x[0, 5, 5] *= outlier
    w[: 2 * (activation is None)] = 0
    results = [
        stook.conv2d(x * scale, w, activation=activation, algorithm=algorithm).astype("f8")
        for algorithm in ("auto", "direct")
    ]
    assert relative_error(*results) < 1e-5


@pytest.mark.parametrize(("dtype", "groups"), [("f4", 1), ("f4", 2), ("f8", 1)])
@pytest.mark.parametrize("outlier", [1e3, 1e5, 1e7])
def test_an_outlier_spoils_no_window_that_lacks_it(rng, outlier, dtype, groups):
    x, w = normal(rng, 1, 28, 28, 64 * groups, dtype=dtype), normal(rng, 3, 3, 64, 64 * groups)
    x[..., 64:] *= 1e7  # another group must not hide it
    options = {"padding": ((1, 1), (1, 1)), "groups": groups}
    assert "Winograd" in str(stook.plan(stook.conv2d, x, w, **options))
    expected = oracle.conv2d(x, w, **options)[0, ..., :64]
    usual = np.abs(stook.conv2d(x, w, **options)[0, ..., :64] - expected).max()
    x[0, 13, 14, 5] = outlier
    errors = np.abs(stook.conv2d(x, w, **options)[0, ..., :64] - expected)
    errors[12:15, 13:16] = 0
    assert errors.max() < 2 * usual


def test_an_outlier_in_a_gradient_spoils_no_other_window(layer):
    torch = pytest.importorskip("torch")
    gradient, w = map(torch.from_numpy, layer)
    x = torch.zeros(gradient.shape, requires_grad=True)
    (usual,) = torch.autograd.grad(stook.conv2d(x, w, padding=1), x, gradient)
    gradient[0, 13, 14] = 1e7
    errors = (torch.autograd.grad(stook.conv2d(x, w, padding=1), x, gradient)[0] - usual).abs()
    errors[0, 12:15, 13:16] = 0
    assert errors.max() < 1e-3


def test_what_relu_surely_zeroes_does_not_count_against_winograd(layer):
    (x, w), bias = layer, np.where(np.arange(64) % 16, -1000, 0).astype(np.float32)
    result, forced = (
        stook.conv2d(x, w, bias, activation="relu", algorithm=each) for each in ("auto", "winograd")
    )
    np.testing.assert_array_equal(result, forced)
    assert relative_error(result, oracle.conv2d(x, w, bias, activation="relu")) < 2e-6


def test_auto_stays_within_its_error_as_relu_leaves_less(layer):
    x, w = layer
    w -= w.mean((0, 1))
    for offset, cut in itertools.product((0, 1, 3, 10, 100), (0, 30, 60)):
        operands = x + offset, w, np.full(64, -cut, np.float32)
        expected = oracle.conv2d(*operands, activation="relu")
        result, direct = (
            relative_error(stook.conv2d(*operands, activation="relu", algorithm=each), expected)
            for each in ("auto", "direct")
        )
        assert result < 1e-5 or result == direct


def test_a_strided_gradient_is_copied_once():
    torch = pytest.importorskip("torch")
    x = torch.zeros(1, 3, 32, 32, requires_grad=True)
    y = stook.conv2d(x, torch.zeros(64, 3, 8, 8), stride=8, layout="NCHW")
    plan = stook.plan(torch.autograd.grad, y, x, torch.ones(y.shape))
    assert len(plan._program) < 4 * 8 * 8


def test_auto_stays_within_its_error_where_the_transforms_magnify_most(rng, tune):
    tune(winograd, OUTPUTS=(4,), _STEPS_COST=-(10**9))
    x, w = normal(rng, 1, 16, 16, 1024) / 12, np.zeros((3, 3, 1024, 16), np.float32)
    x[:, 2::4, 2::4], w[0, 0] = normal(rng, 4, 4, 1024), normal(rng, 1024, 16)
    assert 1e-6 < relative_error(stook.conv2d(x, w), oracle.conv2d(x, w)) < 1e-5


@pytest.mark.parametrize("algorithm", ["auto", "winograd"])
@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan, 3e38])
@pytest.mark.parametrize("operand", [0, 1])
def test_infinities_and_nan_give_what_direct_gives(layer, algorithm, value, operand):
    layer[operand][0, -1, -1, 5] = value
    direct = stook.conv2d(*layer, algorithm="direct")
    assert np.isfinite(direct).mean() > 0.9
    np.testing.assert_array_equal(stook.conv2d(*layer, algorithm=algorithm), direct)


@pytest.mark.parametrize("shape", [(1, 64, 64, 3), (1, 4, 4, 256)])
def test_auto_stays_direct_where_transforms_would_cost_more(shape):
    x, w = np.empty(shape, np.float32), np.empty((3, 3, shape[3], 256), np.float32)
    assert "Winograd" not in str(stook.plan(stook.conv2d, x, w))


@pytest.mark.parametrize("isa", ["neon", "avx512"])
def test_every_kernel_compiles_for_other_processors(layer, isa):
    (x, w), target = layer, PORTABLE[isa]
    transposed = w.transpose(3, 0, 1, 2).copy().transpose(1, 2, 3, 0)
    (call,) = stook.plan(stook.conv2d, x, transposed, padding=1, algorithm="winograd")._calls
    kernels = {step.kernel for step in all_steps(call.program(target)[0])}
    assert {"transform_filters", "pack_panels", "contract"} < {kernel.name for kernel in kernels}
    for kernel in kernels:
        text = compiler.assembly(kernel.trace(target), target)
        assert "\tcall" not in text
        assert "\tbl\t" not in text


@pytest.mark.parametrize("isa", ["neon", "avx512"])
def test_planes_and_long_sums_compile_for_other_processors(isa):
    x, w, a = (np.empty(s, np.float32) for s in [(1, 3, 64, 64), (8, 3, 3, 3), (20_000, 40)])
    plans = (
        stook.plan(stook.conv2d, x, w, stride=2, layout="NCHW"),
        stook.plan(stook.matmul, a.T, a[:, :20]),
    )
    steps = [step for plan in plans for step in plan._calls[0].program(PORTABLE[isa])[0]]
    assert [step.kernel.name for step in steps] == ["convolve_planes", "contract", "add_parts"]
    for step in steps:
        assert "\tcall" not in compiler.assembly(step.kernel.trace(PORTABLE[isa]), PORTABLE[isa])


@pytest.mark.parametrize(
    ("w", "options", "error", "message"),
    [
        ((3, 3, 5, 8), {}, ValueError, r"\(1, 6, 6, 4\) and w has shape \(3, 3, 5, 8\)"),
        ((3, 4, 8), {}, ValueError, r"\(3, 4, 8\), but NHWC takes"),
        ((7, 3, 4, 8), {}, ValueError, "must fit inside"),
        ((0, 3, 4, 8), {}, ValueError, "must have a tap"),
        ((3, 3, 2, 7), {"groups": 2}, ValueError, "groups is 2"),
        ((3, 3, 4, 8), {"groups": 0}, ValueError, "groups is 0"),
        ((3, 3, 4, 8), {"bias": np.ones(3)}, ValueError, r"\(3,\).*needs \(8,\)"),
        ((3, 3, 4, 8), {"stride": 0}, ValueError, "stride is 0"),
        ((3, 3, 4, 8), {"stride": 1.0}, TypeError, "stride must be an integer"),
        ((3, 3, 4, 8), {"stride": (1, 1, 1)}, ValueError, "or a pair"),
        ((3, 3, 4, 8), {"dilation": 2**40}, ValueError, "dilation is"),
        ((3, 3, 4, 8), {"padding": -1}, ValueError, "padding is -1"),
        ((3, 3, 4, 8), {"padding": "full"}, ValueError, "'same', 'valid'"),
        ((3, 3, 4, 8), {"padding": 10**6}, MemoryError, "bytes"),
        ((3, 3, 4, 8), {"layout": "HWNC"}, ValueError, "'NHWC', 'NCHW'"),
        ((3, 3, 4, 8), {"algorithm": "fft"}, ValueError, "'fft'"),
        ((3, 3, 4, 8), {"algorithm": "winograd", "stride": 2}, ValueError, "Winograd needs"),
        (
            (3, 3, 4, 8),
            {"algorithm": "winograd", "schedule": stook.Schedule()},
            ValueError,
            "implies",
        ),
    ],
)
def test_mistakes(w, options, error, message):
    with pytest.raises(error, match=f"conv2d: .*{message}"):
        stook.conv2d(np.ones((1, 6, 6, 4)), np.ones(w), **options)
