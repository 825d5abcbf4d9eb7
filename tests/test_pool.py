"""The forward pools against the reference."""

import numpy as np
import pytest

import primnorm as pn
from tests.reference import pool
from tests.reference.narrowing import narrow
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
    PoolCase,
    Scaling,
    assert_refused,
    assert_same,
    random_pool,
    sample,
    slow_but_for,
)

ROW_TAGS = ["ncw", "nchw", "ncdhw", "hw", "dhw", "cnwh"]
CHANNEL_TAGS = ["nwc", "nhwc", "ndhwc", "hwc", "chwn", "hcwn"]
BLOCKED_TAGS = ["nCw8c", "nChw8c", "nChw16c", "nCdhw4c", "Chw5c"]
MAIN_TAGS = ["nchw", "nhwc", "nChw8c"]
KINDS = ["max", "avg"]


def check_positions(case, x):
    """Indices and taps name the first maximum, or any NaN."""
    expected = pool.max_pool(x, case.table)
    _, indices = case.check(x, return_indices=True)
    assert indices.dtype == np.int64
    numbers = ~np.isnan(expected.y)
    assert_same(indices[numbers], expected.indices[numbers])
    planes = (*x.shape[:2], -1)
    named = np.take_along_axis(x.reshape(planes), indices.reshape(planes), axis=-1)
    assert_same(named.reshape(indices.shape), narrow(expected.y, x.dtype))
    assert (indices[..., None] == case.table).any(axis=-1).all()
    if not case.adaptive:
        _, taps = case.check(x, return_taps=True)
        assert taps.dtype == (np.uint8 if case.table.shape[-1] <= 256 else np.uint32)
        assert_same(taps[numbers], expected.taps[numbers].astype(taps.dtype))


def with_ties(rng, shape, dtype=F32):
    return rng.integers(-3, 3, shape).astype(dtype)


@pytest.mark.parametrize("stride", slow_but_for([2], [1, 2, 3, None]), ids="stride={}".format)
@pytest.mark.parametrize("tag", ROW_TAGS + CHANNEL_TAGS + BLOCKED_TAGS)
@pytest.mark.parametrize("kind", KINDS)
def test_random_geometry(rng, kind, tag, stride):
    for _ in range(12):
        print(case := random_pool(rng, kind, tag, stride))
        case.check(sample(rng, case.shape) - 3)  # mostly negative, so that padding must not win


@pytest.mark.parametrize("stride", slow_but_for([2], [1, 2, None]), ids="stride={}".format)
@pytest.mark.parametrize("tag", ["ncw", "nchw", "dhw", "nwhc", "ndhwc", "nChw8c"])
def test_indices_and_taps_of_random_geometry(rng, tag, stride):
    for _ in range(12):
        print(case := random_pool(rng, "max", tag, stride))
        check_positions(case, with_ties(rng, case.shape))


@pytest.mark.parametrize(("tag", "dtype"), [("nchw", U8), ("nhwc", BF16), ("nchw", F64)])
def test_indices_and_taps_of_other_dtypes(rng, tag, dtype):
    case = PoolCase("max", (2, 19, 9, 70), tag, kernel=3, stride=2, padding=1)
    check_positions(case, abs(with_ties(rng, case.shape)).astype(dtype))


@pytest.mark.parametrize("kernel", [(16, 16), (1, 257), (17, 19)], ids=str)
@pytest.mark.parametrize("tag", ["nchw", "nhwc"])
def test_taps_widen_beyond_256(rng, tag, kernel):
    case = PoolCase("max", (1, 9, 20, 270), tag, kernel=kernel, stride=2, padding=(0, 3))
    x = sample(rng, case.shape)
    x[:, 0] = np.arange(20 * 270).reshape(20, 270)  # the last tap wins
    check_positions(case, x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "tag", "src", "dst"),
    [
        *[("max", "nchw", dtype, dtype) for dtype in (F64, F16, E4M3, I32, U16, I8)],
        *[("max", "nhwc", dtype, dtype) for dtype in (BF16, E5M2, I16, U8)],
        ("max", "nChw16c", I8, I8),
        ("max", "nchw", F32, F16),
        *[("avg", "nchw", dtype, dtype) for dtype in (BF16, I32, U16, U8)],
        *[("avg", "nhwc", dtype, dtype) for dtype in (F64, F16, I16, U8)],
        ("avg", "nChw16c", I8, I8),
        ("avg", "nchw", E4M3, F32),
        ("avg", "nhwc", U8, F32),
        ("avg", "nhwc", U8, I32),
    ],
)
def test_dtypes(rng, kind, tag, src, dst):
    for _ in range(15):
        print(case := random_pool(rng, kind, tag, stride=2))
        case.check(sample(rng, case.shape, src), dtype=dst)


@pytest.mark.parametrize(("kind", "dtype"), [("max", I8), ("avg", U8), ("avg", BF16)])
def test_adaptive_dtypes(rng, kind, dtype):
    for _ in range(10):
        print(case := random_pool(rng, kind, "nchw"))
        case.check(sample(rng, case.shape, dtype), dtype=dtype)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("shape", "tag", "geometry"),
    [
        ((1, 1, 701, 803), "hw", {"kernel": 2}),
        ((1, 3, 401, 403), "hwc", {"kernel": 2}),
        ((1, 1, 70, 71, 73), "dhw", {"kernel": 2}),
        ((1, 1, 400_003), "w", {"kernel": 3, "stride": 1, "padding": "same"}),
        *[((1, 35, 112, 113), t, {"kernel": 3, "stride": 2, "padding": 1}) for t in MAIN_TAGS],
        ((8, 700, 7, 7), "nchw", {"kernel": 3, "stride": 1, "padding": 1}),
        ((8, 700, 7, 7), "nchw", {"kernel": 7}),
        *[((8, 700, 7, 7), tag, {"output_size": 1}) for tag in MAIN_TAGS],
        *[((1, 3, 400, 401), tag, {"output_size": 1}) for tag in MAIN_TAGS[:2]],
        ((2, 19, 100, 101), "nchw", {"output_size": (7, 6)}),
        ((1, 1, 50, 90), "hw", {"kernel": 31, "stride": 1, "padding": "same"}),
        ((1, 9, 30, 33), "nhwc", {"kernel": 13, "stride": 1, "padding": 6}),
        ((1, 2, 3000), "ncw", {"kernel": 301, "stride": 1, "padding": 300}),
        ((1, 2, 12, 13, 14), "ncdhw", {"kernel": 7, "stride": 1, "padding": 3}),
    ],
    ids=str,
)
def test_large_arrays_and_large_windows(rng, kind, shape, tag, geometry):
    case = PoolCase(kind, shape, tag, **geometry)
    case.check(sample(rng, shape))
    if kind == "max":
        check_positions(case, np.round(sample(rng, shape)))


@pytest.mark.parametrize("geometry", [(3, 2), (3, 1), (9, 1), None], ids=str)
@pytest.mark.parametrize("tag", MAIN_TAGS)
@pytest.mark.parametrize("kind", KINDS)
def test_nan_and_inf_touch_only_their_windows(rng, kind, tag, geometry):
    window = {"output_size": (5, 9)}
    if geometry:
        window = {"kernel": geometry[0], "stride": geometry[1], "padding": 1}
    case = PoolCase(kind, (2, 11, 20, 45), tag, **window)
    x = sample(rng, case.shape)
    for value in (np.nan, -np.nan, np.inf, -np.inf, 1e30):
        x.flat[rng.integers(x.size, size=25)] = value
    x[0, 1], x[1, 2] = -np.inf, np.nan
    case.check(x)
    if kind == "max":
        check_positions(case, x)


@pytest.mark.parametrize(("tag", "dtype"), [("nchw", F16), ("nchw", E4M3), ("nhwc", BF16)])
def test_max_of_narrow_floats_keeps_nan_of_either_sign(rng, tag, dtype):
    case = PoolCase("max", (1, 19, 8, 70), tag, kernel=2)
    values = [np.nan, -np.nan, *rng.normal(-2, 2, 20)]
    case.check(rng.choice(values, case.shape).astype(dtype))


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_max_is_exact_for_64_bit_integers(rng, dtype):
    x = np.iinfo(dtype).max - rng.integers(0, 100, (2, 3, 40)).astype(dtype)
    assert_same(pn.max_pool(x, (2,)), x.reshape(2, 3, 20, 2).max(axis=-1))


def test_max_of_bools_is_any(rng):
    mask = rng.random((6, 40)) < 0.2
    assert_same(pn.max_pool(mask, 2, layout="hw"), mask.reshape(3, 2, 20, 2).any(axis=(1, 3)))


@pytest.mark.parametrize("tag", ["nchw", "nhwc"])
@pytest.mark.parametrize("geometry", [{"output_size": 1}, {"kernel": (600, 601), "stride": 2}])
def test_a_huge_window_keeps_its_accuracy(rng, tag, geometry):
    case = PoolCase("avg", (1, 2, 600, 601), tag, **geometry)
    case.check(np.full(case.shape, 0.1, F32))
    case.check(sample(rng, case.shape) + 1000)


@pytest.mark.parametrize(("tag", "dtype"), [("nchw", U16), ("nhwc", U8), ("nchw", I32)])
def test_a_huge_integer_window_is_exact_at_and_beside_a_tie(tag, dtype):
    case = PoolCase("avg", (1, 3, 400, 400), tag, kernel=400, stride=2)
    top = np.iinfo(dtype).max
    x = np.full(case.shape, top, dtype)
    x[:, :, :200] -= 1
    x[0, 1, 0, 0], x[0, 2, 0, 0] = top, top - 2
    assert case.forward(x, dtype=dtype)[0].ravel().tolist() == [top - 1, top, top - 1]


PER_CHANNEL = Scaling(np.linspace(0.02, 0.1, 19, dtype=F32), np.arange(100, 119), "c")
PER_PLANE = Scaling(np.linspace(0.02, 0.1, 38, dtype=F32).reshape(2, 19), -3, "nc")


@pytest.mark.parametrize(
    ("kind", "tag", "src_dtype", "src", "dtype", "dst"),
    [
        ("max", "nchw", U8, PER_CHANNEL, F32, None),
        ("max", "nChw8c", I8, Scaling(0.125, -7), U8, PER_CHANNEL),
        ("max", "nhwc", F32, None, E4M3, Scaling(2.0**-7)),
        ("avg", "nchw", U8, Scaling(0.125, 128), U8, Scaling(0.0625, 100)),
        ("avg", "nhwc", I8, PER_PLANE, F32, None),
        ("avg", "nChw8c", U8, PER_CHANNEL, I8, Scaling(0.0625, 5)),
    ],
    ids=lambda value: "quant" if isinstance(value, Scaling) else str(value),
)
def test_quantized_input_and_result(rng, kind, tag, src_dtype, src, dtype, dst):
    # Padding stands for a real 0, not for a stored one.
    case = PoolCase(kind, (2, 19, 9, 37), tag, kernel=3, stride=2, padding=1)
    case.check(sample(rng, case.shape, src_dtype), src=src, dst=dst, dtype=dtype)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("shape", "geometry"),
    [
        ((2, 3, 9), {"kernel": (2,)}),
        ((2, 3, 9, 8), {"kernel": 2}),
        ((2, 3, 5, 9, 8), {"kernel": 2}),
        ((2, 3, 9, 8), {"kernel": [3, 2], "padding": [1, 0]}),
        ((2, 3, 9, 8), {"kernel": np.int64(2), "padding": ((0, 1), (1, 0))}),
        ((1, 1, 2, 2), {"kernel": 3, "stride": 2, "ceil_mode": True}),
        ((1, 1, 5, 5), {"kernel": 2, "padding": 1, "ceil_mode": True}),
        ((1, 1, 1, 1), {"kernel": 5, "stride": 1, "padding": 4}),
        ((2, 3, 9), {"output_size": (4,)}),
        ((2, 3, 5, 9, 8), {"output_size": 2}),
    ],
    ids=str,
)
def test_argument_forms_and_edges_without_a_layout(rng, kind, shape, geometry):
    PoolCase(kind, shape, **geometry).check(sample(rng, shape))


@pytest.mark.parametrize("kind", KINDS)
def test_in_place(rng, kind):
    x = sample(rng, (2, 3, 20, 37))
    [expected] = PoolCase(kind, x.shape, kernel=3, stride=1, padding=1).check(x)
    assert getattr(pn, f"{kind}_pool")(x, 3, 1, 1, out=x) is x
    assert_same(x, expected)


@pytest.mark.parametrize("shape", [(8,), (8, 8)])
def test_the_error_for_a_plain_array_tells_of_axes(shape):
    assert_refused(pn.max_pool, "axes=", np.ones(shape, F32), 2)
