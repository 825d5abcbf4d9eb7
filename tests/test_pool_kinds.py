"""`min_pool`, `lp_pool`, `axes=` and `skip_nan=`."""

import numpy as np
import pytest

import primnorm as pn
from tests.reference import pool
from tests.support import (
    BF16,
    E4M3,
    F16,
    F32,
    F64,
    I8,
    U8,
    PoolCase,
    assert_close,
    assert_same,
    sample,
    slow_but_for,
)

slow = pytest.mark.slow

# One for each kernel, and for the pool in two phases.
CASES = {
    "sliding": ((1, 2, 9, 70), "nchw", {"kernel": 3, "stride": 2, "padding": 1}),
    "across": ((2, 35, 6, 7), "nhwc", {"kernel": 3, "stride": 1, "padding": "same"}),
    "blocks": ((1, 3, 8, 90), "hwc", {"kernel": 2}),
    "long": ((1, 1, 40, 90), "hw", {"kernel": (9, 21), "stride": 1, "padding": (4, 10)}),
    "gathered": ((1, 1, 3, 900), "hw", {"kernel": (1, 3), "stride": (1, 11), "ceil_mode": True}),
    "parts": ((1, 1, 70000), "w", {"kernel": (69999,)}),
}


def run(name, case, x, *arguments, **options):
    y = getattr(pn, name)(case.place(x), *arguments, **case.keywords(**case.geometry, **options))
    return case.read(y, case.result_shape)


def with_holes(rng, shape, dtype=F32):
    """Scattered NaNs of both signs, and a patch that fills whole windows."""
    x = sample(rng, shape)
    x[rng.random(shape) < 0.2] = np.nan
    x[..., :25] = np.nan
    return (x * rng.choice([-1, 1], shape)).astype(dtype) if dtype != F32 else x


def case_of(name):
    shape, tag, geometry = CASES[name]
    return PoolCase("max", shape, tag, **geometry)


@pytest.mark.parametrize("name", slow_but_for(["sliding"], CASES))
def test_skip_nan(rng, name):
    case = case_of(name)
    x = with_holes(rng, case.shape)
    assert_close(
        run("max_pool", case, x, skip_nan=True), pool.reduce_present("max", x, case.table, True)
    )
    exact, size = (pool.reduce_present("avg", a, case.table, True) for a in (x, abs(x)))
    assert_close(run("avg_pool", case, x, skip_nan=True), exact, 4e-6 * size)


@slow
def test_skip_nan_in_sums_norms_and_adaptive_pools(rng):
    case = case_of("across")
    x = with_holes(rng, (2, 35, 6, 30))[..., 21:28]
    sums = pool.reduce_present("sum", x, case.table, True)
    assert_close(run("avg_pool", case, x, skip_nan=True, divisor=1), sums, 1e-5)
    norms = pool.reduce_present("lp", x, case.table, True, 2)
    assert np.isnan(norms).any()
    assert_close(run("lp_pool", case, x, 2, skip_nan=True), norms, 1e-6 * norms)
    for kind in ("avg", "max"):
        got = getattr(pn, f"adaptive_{kind}_pool")(x, (2, 3), skip_nan=True)
        assert_close(
            got, pool.reduce_present(kind, x, pool.adaptive_windows((6, 7), (2, 3)), True), 1e-5
        )


def test_skip_nan_does_not_count_the_padding_of_integers():
    y = pn.avg_pool(np.uint8([2, 4, 9]), 3, 1, 1, axes=0, skip_nan=True)
    assert_same(y, np.float32([3, 5, 6.5]))


@slow
@pytest.mark.parametrize("skip_nan", [False, True])
@pytest.mark.parametrize("dtype", [F16, BF16, E4M3])
@pytest.mark.parametrize("kind", ["max", "min"])
def test_nans_of_small_floats(rng, kind, dtype, skip_nan):
    case = case_of("across")
    x = with_holes(rng, (2, 35, 6, 30), dtype)[..., 22:29]
    exact = pool.reduce_present(kind, x, case.table, skip_nan)
    assert_close(run(f"{kind}_pool", case, x, skip_nan=skip_nan), exact)


@pytest.mark.parametrize("dtype", slow_but_for([F32], [F32, U8]))
@pytest.mark.parametrize("name", slow_but_for(["sliding"], ["sliding", "across", "long"]))
def test_min_pool(rng, name, dtype):
    case = case_of(name)
    x = sample(rng, case.shape, dtype)
    if dtype == F32:
        x += 9  # so that padding must not win
        x.flat[100] = np.nan
    assert_close(run("min_pool", case, x), pool.reduce_present("min", x, case.table))


@slow
def test_the_first_minimum_gets_the_gradient(rng):
    x, window = rng.integers(-3, 3, (1, 2, 9, 40)).astype(F32), (3, 2, 1)
    y, indices = pn.min_pool(x, *window, return_indices=True)
    expected = pool.max_pool(-x, pool.windows((9, 40), *window))
    assert_same(indices, expected.indices)
    dx = pn.max_pool_backward(y, x.shape, *window, indices=indices)
    assert_close(dx, pool.max_pool_backward(y, x.shape, indices))


@pytest.mark.parametrize("p", slow_but_for([2], [1, 2, 3, 0.5, 20.5]))
def test_lp_pool(rng, p):
    case = case_of("sliding")
    x = sample(rng, case.shape) * (1e30 if p == 2 else 1)  # whose squares are not float32
    x[..., :6] = 0
    x[0, 0, 0, -1], x[0, 1, 0, -1] = np.nan, -np.inf
    exact = pool.reduce_present("lp", x, case.table, p=p)
    assert_close(run("lp_pool", case, x, p), exact, 4e-6 * exact)


@slow
def test_lp_pool_of_quantized_values(rng):
    case, quant = case_of("across"), pn.Quant(0.5, 7)
    x = sample(rng, case.shape, I8)
    exact = pool.reduce_present("lp", (x - 7.0) / 2, case.table, p=2)
    y = pn.lp_pool(case.place(x), 2, **case.geometry, layout="nhwc", src_quant=quant)
    assert_close(case.read(y, case.result_shape), exact, 4e-6 * exact)


@pytest.mark.parametrize("axes", slow_but_for([(4, 1)], [(4, 1), (-1,), (2, 3, 4), (5, 0, 2)]))
def test_axes_of_any_rank_in_any_order(rng, axes):
    x, rank = rng.integers(-9, 9, (4, 5, 4, 5, 9, 3)).astype(F32), len(axes)
    window = {"kernel": (3, 2, 2)[:rank], "stride": (2, 1, 2)[:rank], "padding": (1, 0, 1)[:rank]}

    def planes(array):
        moved = np.moveaxis(array, axes, range(-rank, 0))
        return moved.reshape(1, -1, *moved.shape[-rank:])

    table = pool.windows(planes(x).shape[2:], **window)
    expected = pool.max_pool(planes(x), table)
    y, indices = pn.max_pool(x, **window, axes=axes, return_indices=True)
    assert_close(planes(y), expected.y)
    assert_same(planes(indices), expected.indices)
    dx = pn.max_pool_backward(y, x.shape, **window, indices=indices, axes=axes)
    assert_close(planes(dx), pool.max_pool_backward(planes(y), planes(x).shape, expected.indices))


@slow
def test_axes_of_taps_averages_and_adaptive_pools(rng):
    x = sample(rng, (7, 3, 9))
    as_planes = x.transpose(1, 2, 0)[None]

    def back(y):
        return y[0].transpose(2, 0, 1)

    taps = pn.max_pool(x, (3, 2), axes=(2, 0), return_taps=True)[1]
    assert_close(taps, back(pool.max_pool(as_planes, pool.windows((9, 7), (3, 2))).taps))
    table = pool.adaptive_windows((9, 7), (4, 2))
    y = pn.adaptive_avg_pool(x, (4, 2), axes=(2, 0))
    assert_close(y, back(pool.avg_pool(as_planes, table)), 1e-5)
    exact = pool.avg_pool_backward(y.transpose(1, 2, 0)[None], as_planes.shape, table)
    assert_close(pn.adaptive_avg_pool_backward(y, x.shape, axes=(2, 0)), back(exact), 1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"axes": (0, 1), "layout": "nchw"}, "axes or layout"),
        ({"axes": (0, 1, 2, 3)}, "1 to 3"),
        ({"axes": ()}, "1 to 3"),
        ({"axes": (1, -3)}, "each axis once"),
        ({"axes": 4}, "axes"),
        ({"axes": (0, 1), "stride": (1, 1, 1)}, "stride"),
        ({"axes": 2, "src_quant": pn.Quant([1, 2, 3, 4], axis=2)}, "pooled axis"),
        ({"skip_nan": True, "return_indices": True}, "return_indices"),
        ({"skip_nan": True, "return_taps": True}, "return_taps"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        pn.min_pool(np.ones((2, 3, 4, 5), F32), 2, **options)


@pytest.mark.parametrize("p", [0, -1, np.inf, np.nan])
def test_bad_p(p):
    with pytest.raises(ValueError, match="p must be"):
        pn.lp_pool(np.ones((1, 1, 4, 4), F32), p, 2)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, for sets of only NaN
@pytest.mark.parametrize("axis", slow_but_for([-1], [-1, 0, None, (0, 2)]))
@pytest.mark.parametrize(("dtype", "offset"), [(F32, 0), (F32, 1e6), (F64, 1e12)])
def test_moments_skipping_nan(rng, axis, dtype, offset):
    x = with_holes(rng, (6, 5, 70)).astype(dtype) + offset
    x[2, 3] = np.nan
    wide = x.astype(F64) - offset
    whole = pn.moments(x, axis, skip_nan=True)
    split = 2 if axis == -1 else 0
    first, second = (pn.moments(part, axis, skip_nan=True) for part in np.split(x, 2, split))
    for stats, tolerance in ((whole, 1e-9), (first.merge(second), 1e-9 + 1e-15 * offset)):
        assert_same(stats.count, np.asarray((x == x).sum(axis)))
        np.testing.assert_allclose(stats.mean, np.nanmean(wide, axis) + offset, 1e-14, 1e-12)
        np.testing.assert_allclose(stats.var, np.nanvar(wide, axis), tolerance)


def test_running_statistics_with_counts_that_vary():
    stats = pn.Stats([2.0, np.nan], [1.0, np.nan], [2, 0])
    mean, var = np.zeros(2), np.ones(2)
    stats.update_running(mean, var, momentum=0.5)
    assert (mean.tolist(), var.tolist()) == ([1, 0], [1.5, 1])
    assert stats.merge(pn.Stats([4.0, 7.0], [1.0, 3.0], 2)).mean.tolist() == [3, 7]
    with pytest.raises(ValueError, match="count has shape"):
        pn.Stats([2.0, 1.0], [1.0, 1.0], [2, 0, 1])
