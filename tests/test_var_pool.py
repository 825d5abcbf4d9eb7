"""`var_pool`, and `min_count` in all pools."""

import numpy as np
import pytest

import primnorm as pn
from tests.reference import pool
from tests.support import (
    BF16,
    F16,
    F32,
    F64,
    I8,
    I32,
    U8,
    U16,
    PoolCase,
    Scaling,
    assert_close,
    assert_refused,
    assert_same,
    assert_same_for_any_thread_count,
    fill_workspaces_with_nan,
    need,
    sample,
    slow_but_for,
)

SAME = {"stride": 1, "padding": "same"}
CASES = {
    "small": PoolCase("avg", (2, 2, 20, 150), "nchw", kernel=3, **SAME),
    "blocks": PoolCase("avg", (1, 3, 20, 150), "nhwc", kernel=2),
    "channels": PoolCase(
        "avg", (2, 19, 9, 14), "nhwc", kernel=3, stride=2, padding=1, ceil_mode=True
    ),
    "blocked": PoolCase("avg", (1, 11, 9, 14), "nChw8c", kernel=(2, 5), stride=1, dilation=2),
    "tiny planes": PoolCase("avg", (2, 40, 5, 6), "nchw", kernel=3, **SAME),
    "large": PoolCase("avg", (1, 1, 50, 200), "nchw", kernel=(17, 31), **SAME),
    "series": PoolCase("avg", (1, 2, 9000), "ncw", kernel=(500,), stride=1, padding=((499, 0),)),
    "sparse": PoolCase("avg", (1, 2, 6, 400), "nchw", kernel=3, stride=(1, 11), padding=1),
    "runs": PoolCase("avg", (1, 2, 4000), "ncw", kernel=(200,)),
    "huge": PoolCase("avg", (1, 1, 300_000), "ncw", kernel=(140_000,)),
    "volume": PoolCase("avg", (1, 1, 9, 12, 40), "ncdhw", kernel=5, **SAME),
}


def run(case, name, x, **options):
    result = getattr(pn, name)(case.place(x), **case.keywords(**case.geometry, **options))
    return [
        case.read(each, case.result_shape)
        for each in (result if type(result) is tuple else [result])
    ]


def check(case, x, src=None, **options):
    """Hold the standard deviation and the mean to the promised accuracy."""
    deviation, mean = run(
        case, "var_pool", x, src=src, post_ops="sqrt", return_mean=True, **options
    )
    known = {name: options[name] for name in ("ddof", "skip_nan") if name in options}
    var, exact_mean, largest = pool.var_pool(case.real(x, src), case.table, **known)
    assert_close(deviation, np.sqrt(var), 1e-5 * np.sqrt(var))
    assert_close(mean, exact_mean, 4e-7 * largest)
    return deviation


@pytest.mark.parametrize("name", CASES)
def test_data_far_from_zero(rng, name):
    case = CASES[name]
    check(case, sample(rng, case.shape) + 3e4, ddof=1)
    assert not check(case, np.full(case.shape, 1234.567, F32)).any()


@pytest.mark.parametrize("name", slow_but_for(["large"], CASES))
def test_bytes(rng, name):
    case = CASES[name]
    assert check(case, sample(rng, case.shape, U8)).dtype == F32
    assert not check(case, np.full(case.shape, 255, U8)).any()


@pytest.mark.parametrize("name", slow_but_for(["small", "series"], CASES))
def test_gaps(rng, name):
    case = CASES[name]
    x = np.where(rng.random(case.shape) < 0.6, np.nan, sample(rng, case.shape, F64))
    check(case, x, skip_nan=True, ddof=1)
    assert not np.nan_to_num(check(case, x * 0 + 0.1, skip_nan=True, ddof=1)).any()


@pytest.mark.parametrize("dtype", slow_but_for([F64], [F64, F16, BF16, I8, U16, I32, "bool"]))
def test_dtypes_are_those_of_an_average(rng, dtype):
    case = CASES["small"]
    x = sample(rng, case.shape, F32 if dtype == "bool" else dtype)
    x = x > 0 if dtype == "bool" else x
    assert check(case, x).dtype == case.forward(x)[0].dtype


def test_a_quantized_input(rng):
    case = CASES["channels"]
    check(case, sample(rng, case.shape, I8), Scaling(rng.uniform(1, 2, 19).astype(F32), 3, "c"))


@pytest.mark.parametrize("ddof", [1, 4, 8])
def test_too_few_elements_give_nan(rng, ddof):
    case = CASES["small"]
    deviation = check(case, sample(rng, case.shape) + 100, ddof=ddof)
    assert np.isnan(deviation[0, 0, 0, 0]) == (ddof >= 4)


def test_extreme_values(rng):
    case = CASES["small"]
    for scale in (1e-30, 1e30):
        check(case, sample(rng, case.shape) * np.float32(scale))
    check(case, sample(rng, case.shape, F64) * 1e152 + 1e156)
    assert not check(case, np.full(case.shape, 1e300)).any()
    for dtype in (F32, F64):
        y = pn.var_pool(np.array([1, np.inf, 1, 2, np.nan, 3, 3], dtype), 2, 1, axes=0)
        assert_same(y, np.array([np.nan, np.nan, 0.25, np.nan, np.nan, 0], dtype))


def test_any_thread_count_gives_the_same_bits(rng):
    x = sample(rng, (500, 900))
    assert_same_for_any_thread_count(
        lambda: pn.var_pool(x, (17, 31), **SAME, return_mean=True, layout="hw")
    )


@pytest.mark.parametrize("name", slow_but_for(["small"], CASES))
@pytest.mark.parametrize("kind", ["max", "sum", "var"])
def test_min_count(rng, name, kind):
    case = CASES[name]
    x = np.where(rng.random(case.shape) < 0.5, np.nan, sample(rng, case.shape))
    counts = pool.count_present(x, case.table)
    function = {"sum": "avg"}.get(kind, kind) + "_pool"
    options = {"skip_nan": True} | ({"divisor": 1} if kind == "sum" else {})
    (y,) = run(case, function, x, min_count=(least := max(2, int(np.median(counts)))), **options)
    expected = np.where(counts < least, np.nan, run(case, function, x, **options)[0])
    assert_close(y, expected, 1e-6 * counts * (kind == "sum"))


def test_integers_with_a_min_count_give_floats():
    x, window = np.array([4, 2, 6], U8), {"padding": [(1, 0)], "axes": 0, "skip_nan": True}
    for function, expected in (pn.min_pool, [2, 2]), (pn.avg_pool, [3, 4]):
        assert_same(function(x, 2, 1, **window, min_count=2), np.array([np.nan, *expected], F32))
    y = pn.avg_pool(x, 2, 1, **window, min_count=2, src_quant=pn.Quant(0.5, 2))
    assert_same(y, np.array([np.nan, 0.5, 1], F32))


def test_pandas_has_the_same_rolling_statistics(rng):
    x = np.where(rng.random(500) < 0.4, np.nan, sample(rng, 500, F64))
    rolling = need("pandas").Series(x).rolling(20, min_periods=12)
    window = {"kernel": 20, "stride": 1, "padding": [(19, 0)], "axes": 0, "skip_nan": True}
    for y, expected in [
        (pn.var_pool(x, **window, min_count=12, ddof=1), rolling.var()),
        (pn.avg_pool(x, **window, min_count=12), rolling.mean()),
        (pn.max_pool(x, **window, min_count=12), rolling.max()),
        (
            pn.lp_pool(x, 2, **window, min_count=12),
            rolling.apply(lambda w: np.nansum(w * w) ** 0.5),
        ),
    ]:
        assert_close(y, expected.to_numpy(), 1e-12)


@pytest.mark.parametrize(
    ("named", "options"),
    [
        ("ddof", {"ddof": -1}),
        ("ddof", {"ddof": 0.5}),
        ("return_mean", {"return_mean": "yes"}),
        ("needs skip_nan", {"min_count": 2}),
        ("min_count", {"min_count": 0, "skip_nan": True}),
        ("min_count", {"min_count": 2.0, "skip_nan": True}),
    ],
)
def test_bad_arguments(named, options):
    x = np.ones((1, 1, 4, 4), F32)
    assert_refused(pn.var_pool, named, x, 3, 1, 1, out=np.zeros_like(x), **options)


@pytest.mark.parametrize("width", range(2, 20))
def test_what_an_earlier_call_left_in_scratch_does_not_make_windows_whole(rng, width):
    x = rng.standard_normal((59, width, 5), np.float32)
    options = {"kernel": 2, "stride": 2, "padding": ((1, 0), (1, 0)), "layout": "hwc"}
    padded = np.pad(x.astype(F64), ((1, 0), (1, 0), (0, 0)), constant_values=np.nan)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (2, 2), (0, 1))[::2, ::2]
    pn.var_pool(x, **options)
    fill_workspaces_with_nan()
    expected = np.nanvar(windows, (-2, -1))
    assert_close(pn.var_pool(x, **options), expected, 2e-5 * expected)
