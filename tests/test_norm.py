"""The forward norms across layouts, axes, dtypes, parameters and quantization."""

import numpy as np
import pytest

import primnorm as pn
from tests.reference.layouts import to_layout
from tests.support import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    U8,
    U16,
    NormCase,
    Scaling,
    assert_refused,
    assert_same,
    assert_same_bits,
    sample,
)

ROWS = NormCase("layer", (5, 77))
RMS_ROWS = NormCase("rms", (5, 77))
COLUMNS = NormCase("layer", (2, 19, 5, 7), axis=1)
FIRST, LAST, BLOCKED = (NormCase("batch", (3, 19, 5, 7), t) for t in ("nchw", "nhwc", "nChw8c"))
GROUPS = NormCase("group", (2, 18, 5, 7), "nhwc", groups=3)


def check_computed_and_given(rng, case):
    x, parameters = sample(rng, case.shape), case.parameters(rng)
    case.check(x, *parameters, return_stats=True)
    case.check(x, *parameters, **case.statistics(rng))


@pytest.mark.parametrize("kind", ["layer", "rms"])
def test_every_short_row_length(rng, kind):
    for length in [*range(1, 70), 127, 128, 129, 255, 257, 768, 1025, 4099]:
        check_computed_and_given(rng, NormCase(kind, (int(rng.integers(1, 20)), length)))


@pytest.mark.parametrize("kind", ["layer", "rms"])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((37,), 0),
        ((3, 4, 37), (1, 2)),
        ((3, 4, 37), (-1, 1)),
        ((3, 4, 37), (0, 1, 2)),
        ((2, 19, 5, 7), 1),
        ((2, 19, 5, 7), 0),
        ((2, 19, 5, 7), (1, 2)),
        ((2, 19, 5, 7), (3, 1)),
        ((2, 19, 5, 7), (0, 2)),
        ((3, 2, 4, 3, 9), (0, 2, 4)),
        ((4, 1, 9), 1),
        ((50, 3), 0),
        ((515, 1000), -1),
        ((9001, 32), -1),
        ((1, 1_000_003), -1),
        ((2, 96, 57, 56), 1),
    ],
    ids=str,
)
def test_any_axes(rng, kind, shape, axis):
    check_computed_and_given(rng, NormCase(kind, shape, axis=axis))


@pytest.mark.parametrize("kind", ["batch", "group", "instance"])
@pytest.mark.parametrize(
    "tag",
    [
        *("nc", "ncw", "nchw", "ncdhw", "nwc", "nhwc", "ndhwc", "chw", "hwc", "chwn", "hcnw"),
        *("nC8c", "nChw8c", "nChw16c", "nCdhw4c", "nCw5c", "Chw32c", "nhwC8c"),
    ],
)
def test_channel_layouts(rng, kind, tag):
    rank = sum(letter in tag for letter in "dhw")
    if kind == "instance" and not rank:
        case = NormCase(kind, (2, 3), tag)
        assert_refused(case.forward, "x .* has no spatial axes", sample(rng, case.shape))
        return
    for channels, groups in [(1, 1), (3, 1), (16, 4), (19, 19), (30, 5), (200, 8)]:
        batch = int(rng.integers(1, 5)) if "n" in tag else 1
        shape = (batch, channels, *rng.integers(1, [40, 12, 6][rank - 1], rank).tolist())
        sets = {"groups": groups} if kind == "group" else {}
        check_computed_and_given(rng, NormCase(kind, shape, tag, **sets))


@pytest.mark.parametrize(
    "case",
    [
        NormCase("batch", (8, 67, 28, 29)),
        NormCase("batch", (1, 3, 401, 400)),
        NormCase("batch", (64, 200, 7, 7), "nchw"),
        NormCase("batch", (1, 3, 401, 400), "nhwc"),
        NormCase("batch", (4, 200, 28, 29), "nhwc"),
        NormCase("batch", (4, 35, 56, 57), "nChw16c"),
        NormCase("batch", (130, 4099)),
        NormCase("group", (2, 96, 48, 49), groups=32),
        NormCase("group", (1, 96, 64, 65), "nhwc", groups=32),
        NormCase("group", (2, 60, 48, 49), "nChw8c", groups=5),
        NormCase("instance", (3, 19, 20, 21, 22)),
        NormCase("instance", (3, 19, 90, 91), "nhwc"),
    ],
    ids=repr,
)
def test_sizes_that_are_tiled_and_threaded(rng, case):
    check_computed_and_given(rng, case)


@pytest.mark.parametrize(
    ("case", "src", "dst"),
    [
        (ROWS, F64, F64),
        (ROWS, F16, F16),
        (ROWS, BF16, BF16),
        (ROWS, F32, E4M3),
        (ROWS, I32, F64),
        (ROWS, F32, F64),
        (RMS_ROWS, BF16, F32),
        (RMS_ROWS, E5M2, E5M2),
        (COLUMNS, F16, F16),
        (FIRST, F64, F32),
        (FIRST, I16, U16),
        (LAST, F64, F64),
        (LAST, U8, F32),
        (BLOCKED, BF16, BF16),
        (GROUPS, E4M3, F16),
        (GROUPS, U16, I32),
    ],
    ids=str,
)
def test_dtypes(rng, case, src, dst):
    case.check(sample(rng, case.shape, src), *case.parameters(rng), dtype=dst, return_stats=True)


@pytest.mark.parametrize("case", [ROWS, RMS_ROWS, COLUMNS, LAST, GROUPS], ids=repr)
def test_weight_and_bias_are_each_optional(rng, case):
    x, (weight, bias) = sample(rng, case.shape), case.parameters(rng)
    case.check(x)
    case.check(x, weight, eps=0.5)
    case.check(x, None, bias, eps=0)


@pytest.mark.parametrize("dtype", [F64, BF16, I8])
@pytest.mark.parametrize("case", [ROWS, LAST], ids=repr)
def test_parameters_of_any_dtype_leave_the_result_float32(rng, case, dtype):
    y, _ = case.check(sample(rng, case.shape), *case.parameters(rng, dtype))
    assert y.dtype == F32


def test_a_parameter_gives_the_true_channel_count(rng):
    x, (weight, bias) = sample(rng, BLOCKED.shape), BLOCKED.parameters(rng)
    got = pn.batch_norm(BLOCKED.place(x), weight=weight, bias=bias, layout="nChw8c")
    assert_same(got, to_layout(BLOCKED.check(x, weight, bias)[0], "nchw", "nChw8c"))


def test_positional_parameters(rng):
    x, (weight, bias) = sample(rng, ROWS.shape), ROWS.parameters(rng)
    assert_same(pn.layer_norm(x, weight, bias), ROWS.check(x, weight, bias)[0])
    assert_same(pn.rms_norm(x, weight, bias), RMS_ROWS.check(x, weight, bias)[0])
    groups = NormCase("group", ROWS.shape, groups=7)
    assert_same(pn.group_norm(x, 7, weight, bias), groups.check(x, weight, bias)[0])


@pytest.mark.parametrize("case", [FIRST, LAST, BLOCKED], ids=repr)
@pytest.mark.parametrize(
    ("dtype", "steps"), [(I8, []), (I8, [("relu",)]), (U8, [("relu", 0.1)])], ids=str
)
def test_8_bit_batch_norm_rounds_and_saturates(rng, case, dtype, steps):
    x, (weight, bias) = sample(rng, case.shape, dtype), case.parameters(rng)
    given = case.statistics(rng, spread=30)
    y, _ = case.check(x, 60 * weight, 20 * bias, steps=steps, dtype=dtype, **given)
    assert y.max() == np.iinfo(dtype).max


def test_integer_results_round_ties_to_even():
    q, ones = np.arange(-128, 128).astype(I8).reshape(1, 1, -1), np.ones(1, F32)
    y = pn.batch_norm(q, weight=ones / 2, bias=0 * ones, mean=0 * ones, var=ones, eps=0, dtype=I8)
    assert_same(y, np.rint(q / 2).astype(I8))


PER_CHANNEL = Scaling(np.linspace(0.02, 0.1, 19, dtype=F32), np.arange(100, 119), "c")
PER_ROW = Scaling(np.linspace(0.02, 0.1, 5, dtype=F32), 0, 0)
PER_COLUMN = Scaling(np.linspace(0.02, 0.1, 77, dtype=F32), 3, -1)


@pytest.mark.parametrize(
    ("case", "src_dtype", "src", "dtype", "dst"),
    [
        (ROWS, F32, None, I8, Scaling(0.0625, -5)),
        (ROWS, I8, Scaling(0.125, 7), F32, None),
        (ROWS, U8, PER_COLUMN, I8, PER_ROW),
        (RMS_ROWS, I8, PER_ROW, U8, PER_COLUMN),
        (RMS_ROWS, BF16, None, E4M3, Scaling(2.0**-7)),
        (FIRST, U8, PER_CHANNEL, F32, None),
        (LAST, F32, None, U8, PER_CHANNEL),
        (BLOCKED, U8, PER_CHANNEL, U8, Scaling(0.0625, 128)),
        (GROUPS, I8, Scaling(np.float32([0.5, 0.25]), 0, "n"), I8, Scaling(0.0625)),
    ],
    ids=lambda value: "quant" if isinstance(value, Scaling) else str(value),
)
def test_quantized_input_and_result(rng, case, src_dtype, src, dtype, dst):
    x = sample(rng, case.shape, src_dtype)
    case.check(x, *case.parameters(rng), src=src, dst=dst, dtype=dtype, return_stats=True)


@pytest.mark.parametrize("case", [ROWS, RMS_ROWS, COLUMNS, FIRST, BLOCKED, GROUPS], ids=repr)
def test_in_place(rng, case):
    x, parameters = sample(rng, case.shape), case.parameters(rng)
    expected, _ = case.check(x, *parameters)
    buffer = case.place(x)
    function = getattr(pn, f"{case.kind}_norm")
    keywords = case.keywords(weight=parameters[0], bias=parameters[1], **case.sets)
    assert function(buffer, out=buffer, **keywords) is buffer
    assert_same_bits(case.read(buffer, case.shape), expected)
