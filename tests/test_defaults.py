"""Where a plausible number once stood in for the right one, or for an error."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import primnorm as pn
from tests.safety.test_float_modes import in_mode
from tests.support import F32, F64, I32, assert_refused, assert_same, need, sample, slow_but_for

NAN = np.nan


def test_an_array_that_is_both_read_and_passed_on():
    for values in [1, 2, 4], [3, 5, 7]:
        a = np.float32(values)
        assert pn.quantize(a, a, axis=0).tolist() == [1, 1, 1]
    for size in 3, 5:
        a = np.array([size])
        assert pn.resize(a, a, axes=0).tolist() == [size] * size
    a = np.float32([1, 2, 4])
    prepared = pn.prepare(pn.quantize, a, a, axis=0)
    a *= 3
    assert prepared(a).tolist() == [1, 1, 1]


def test_strings_with_the_same_bytes():
    x, lookalike = np.ones((1, 1, 2, 2), F32), b"nchw".decode("utf-16-le")
    for _ in range(2):
        pn.max_pool(x, 2, layout="nchw")
    assert_refused(pn.max_pool, "layout", x, 2, layout=lookalike)


@pytest.mark.parametrize("kind", [np.float32, float])
def test_subnormal_options_where_the_host_flushes_them(kind):
    tiny, dtype = (1e-40, F32) if kind is np.float32 else (1e-310, F64)
    x, options = np.array([-1, 1], dtype) * tiny**0.5, [kind(n * tiny) for n in (0, 1, 3, 0, 1, 3)]
    with in_mode("flush to zero"):
        results = [pn.layer_norm(x, eps=eps) for eps in options]
        step = pn.post.linear(options[1], 0)
    assert_allclose([y[1] for y in results], [1, 0.5**0.5, 0.5] * 2, 1e-4)
    assert pn.apply(np.ones(1, dtype), step) == options[1]


@pytest.mark.parametrize("dtype", slow_but_for([F64], [F64, "int64", I32]))
def test_rolling_variance_of_times(dtype):
    x = np.array([0, 2, 4, 10], dtype) + 1_700_000_000
    assert_allclose(pn.var_pool(x, 3, 1, axes=0, ddof=1), [4, 52 / 3], 1e-12)


@pytest.mark.parametrize(
    ("level", "step", "dtype", "kernel"),
    [
        (100_000.01, 0.01, F64, 5),
        (48.8566, 1e-7, F64, 50),
        (1e16, 2, F64, 5),
        (100_000, 2.0**-7, F32, 31),
        (100_000, 2.0**-7, F32, 50),
        (1_700_000_000 * 10**9, 1, "int64", 5),
    ],
)
def test_rolling_variance_at_any_offset(rng, level, step, dtype, kernel):
    x = np.array(level + step * (rng.random(300) < 0.1).cumsum(), dtype)
    windows = np.lib.stride_tricks.sliding_window_view(np.float64(x - x[0]), kernel)
    expected = (windows - windows[:, :1]).var(1)
    for _ in range(3):  # the careful plan is found in Python, and then natively
        assert_allclose(pn.var_pool(x, kernel, 1, axes=0), expected, 2e-5)


@pytest.mark.parametrize("method", slow_but_for(["linear"], ["linear", "cubic", "lanczos"]))
def test_a_resized_mask_keeps_its_area(method):
    mask = np.pad(np.ones((8, 8), bool), 12)
    halved = pn.resize(mask, 16, layout="hw", method=method)
    assert_same(halved, np.pad(np.ones((4, 4), bool), 6))


def test_averages_of_bools_to_bools_are_rounded():
    mask = np.array([[1, 0, 1, 1, 1, 0], [0, 0, 1, 0, 1, 0]], bool)
    halved = pn.resize(mask, (1, 3), layout="hw", antialias=False)
    for y in halved, pn.avg_pool(mask, 2, layout="hw", dtype=bool):
        assert y.view(np.uint8).tolist() == [[0, 1, 0]]


def test_a_backward_pass_takes_eps_from_its_statistics(rng):
    x, dy = sample(rng, (2, 3, 8)) / 100
    for eps in 1e-3, 1e-2:
        stats = pn.layer_norm(x, eps=eps, return_stats=True)[1]
        expected = pn.layer_norm_backward(dy, x, None, None, eps=eps).dx
        for options in {}, {}, {"eps": np.float32(eps)}:
            dx = pn.layer_norm_backward(dy, x, None, None, stats=stats, **options).dx
            assert_allclose(dx, expected, 1e-5)
        assert stats.eps == stats.merge(pn.moments(x, -1)).eps == eps
        arguments = dy, x, None, None
        assert_refused(pn.layer_norm_backward, "forward.*eps=", *arguments, stats=stats, eps=1e-5)


def test_fixed_statistics_move_no_running_ones():
    mean, var = np.zeros(2), np.ones(2)
    stats = pn.batch_norm(np.ones((10, 2)), mean=mean, var=var, return_stats=True)[1]
    assert_refused(stats.update_running, "fixed", mean, var)
    assert var.tolist() == [1, 1]


def test_instance_norm_needs_spatial_axes():
    x = np.ones((4, 3), F32)
    assert_refused(pn.instance_norm, "no spatial axes", x, out=x)
    assert_refused(pn.instance_norm_backward, "no spatial axes", x, x, None, None)


@pytest.mark.parametrize("skip_nan", [False, True])
def test_the_moments_of_nothing(skip_nan):
    stats = pn.moments([], skip_nan=skip_nan)
    assert np.isnan([stats.mean, stats.var]).all() and stats.count == 0
    merged = stats.merge(pn.moments([1.0, 3.0]))
    assert (merged.mean, merged.var, merged.count) == (2, 1, 2)


def test_a_rolling_sum_of_nothing():
    x, window = np.float32([NAN, NAN, 1]), {"axes": 0, "divisor": 1, "skip_nan": True}
    assert_same(pn.avg_pool(x, 2, 1, **window, min_count=1), np.float32([NAN, 1]))
    assert_same(pn.avg_pool(x, 2, 1, **window), np.float32([0, 1]))


@pytest.mark.slow
def test_a_count_beyond_float32():
    x = np.ones((1 << 24) + 2, F32)
    x[0] = NAN
    window = {"kernel": x.size, "axes": 0, "skip_nan": True}
    for function in pn.max_pool, pn.avg_pool:
        assert function(x, **window, min_count=x.size - 1) == 1
        assert np.isnan(function(x, **window, min_count=x.size))


def test_a_masked_dask_array_is_refused():
    masked = need("dask.array").from_array(np.ma.masked_less([1.0, 2.0, 9.0], 5), chunks=2)
    assert_refused(pn.moments, "x is a masked array", masked)
    assert_refused(pn.moments, "masked", [masked, masked])


@pytest.mark.parametrize(("name", "bad"), [("indices", 99), ("indices", -1), ("taps", 4)])
def test_an_argmax_out_of_range_leaves_out_alone(name, bad):
    dy, out, given = np.ones((1, 2), F32), np.full((2, 4), 7, F32), {name: np.array([[1, bad]])}
    assert_refused(pn.max_pool_backward, name, dy, (2, 4), 2, layout="hw", out=out, **given)


def test_adaptive_averages_of_int64():
    x = np.arange(24).reshape(1, 2, 3, 4)
    assert pn.adaptive_avg_pool(x, 1).ravel().tolist() == [5.5, 17.5]
    assert pn.adaptive_avg_pool(x + 2**60, 1, dtype="int64").ravel().tolist() == [
        2**60 + 6,
        2**60 + 18,
    ]


def test_exact_averages_of_int64_in_windows_of_several_sizes():
    assert pn.avg_pool(np.arange(5), 2, axes=0, ceil_mode=True, dtype="int64").tolist() == [0, 2, 4]
