"""Weighted windows, medians and modes, over drawn sizes, ranks, layouts, dtypes and borders."""

import contextlib
import math
from functools import partial

import numpy as np
import pytest
from scipy import ndimage

import primnorm as pn
from tests.reference import filters
from tests.safety.pages import Fence, no_compiling, planning_for
from tests.support import F32, F64, U8, assert_same_bits, need, sample

MODES = None, "symmetric", "reflect", "edge", "wrap"
SCIPYS = dict(zip(MODES, ("constant", "reflect", "mirror", "nearest", "wrap"), strict=True))
INTEGERS = "uint8", "uint8", "int8", "uint16", "int16", "int32", "int64", "uint64", "bool"
FLOATS = "float32", "float32", "float32", "float64", "float16"
SEEDS = [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 40))]


def drawn(rng, dtypes, labels=200, most=12_000):
    """An array between protected pages, perhaps strided; its spatial axes; and their modes."""
    rank = rng.integers(1, 4)
    sides = [int(rng.choice([1, 2, 5, 9, 17, 40, 70, 150, 300])) for _ in range(rank)]
    outer, inner = [[2], []][rng.integers(2)], [[], [], [3], [4], [19]][rng.integers(5)]
    while math.prod(outer + sides + inner) > most:
        sides[np.argmax(sides)] //= 2
    shape, dtype = outer + sides + inner, np.dtype(rng.choice(dtypes))
    if dtype.kind == "f":
        x = np.where(
            rng.random(shape) < rng.choice([0, 0.01, 0.4]), np.nan, rng.normal(1, 3, shape)
        )
    else:
        x = rng.integers(-labels // 2, labels // 2, shape) * (dtype.itemsize < 8 or 1)
        x = abs(x) if dtype == "uint64" else x
    x = Fence(at_end=rng.random() < 0.5)(x.astype(dtype))
    axes = tuple(rng.permutation(rank).tolist())
    modes = [MODES[n] for n in rng.integers(5, size=rank)]
    x = x[..., ::-1] if rng.random() < 0.2 else x
    return x, tuple(a + len(outer) for a in axes), modes if rng.random() < 0.3 else modes[0]


def on_some_machine(seed):
    return planning_for("64 cores") if seed % 2 else contextlib.nullcontext()


@pytest.mark.parametrize("seed", SEEDS)
def test_weighted_windows(seed):
    rng = np.random.default_rng(seed)
    with on_some_machine(seed):
        for _ in range(2):
            x, axes, modes = drawn(rng, FLOATS[:4] + INTEGERS[:4])
            weights = [
                rng.normal(size=n) if n else None
                for n in rng.choice([0, 1, 2, 3, 4, 7, 40], len(axes))
            ]
            sizes = [None if each is None else abs(each) for each in weights]
            got = pn.separable_filter(x, weights, axes=axes, padding_mode=modes)
            exact = filters.correlate(x, weights, axes, modes)
            bound = 4e-6 * filters.correlate(abs(x.astype(F64)), sizes, axes, modes)
            assert (np.isnan(got) == np.isnan(exact)).all() and not (abs(got - exact) > bound).any()
            sigma, skip_nan = (
                rng.choice([0, 0.3, 1, 2.5, 9], len(axes)).tolist(),
                rng.random() < 0.5,
            )
            got = pn.gaussian_filter(x, sigma, axes=axes, padding_mode=modes, skip_nan=skip_nan)
            exact = filters.gaussian(x, sigma, axes, modes, skip_nan)
            np.testing.assert_allclose(
                got, exact, rtol=4e-6, atol=4e-6 * np.nanmax(abs(1.0 * x), initial=0)
            )


def drawn_window(rng, x, axes, modes):
    kernel = [int(rng.choice([1, 2, 3, 3, 4, 5, 9])) for _ in axes]
    stride = [int(rng.choice([1, 1, 1, 2, 3, 9])) for _ in axes]
    dilation = [int(rng.choice([1, 1, 1, 2])) if x.shape[a] > 4 else 1 for a in axes]
    padding = []
    for axis, taps, gap in zip(axes, kernel, dilation, strict=True):
        span = (taps - 1) * gap + 1
        padding.append(
            (0, 0) if x.shape[axis] >= span and rng.random() < 0.3 else (span // 2, (span - 1) // 2)
        )
    window = {"kernel": kernel, "stride": stride, "padding": padding, "dilation": dilation}
    return window, {
        "axes": axes,
        "padding_mode": modes,
        "ceil_mode": modes is None and dilation == [1] * len(axes) and rng.random() < 0.5,
    }


@pytest.mark.parametrize("seed", SEEDS)
def test_medians(seed):
    rng = np.random.default_rng([seed, 1])
    with on_some_machine(seed):
        for _ in range(3):
            x, axes, modes = drawn(rng, FLOATS + INTEGERS)
            (window, options), skip_nan = drawn_window(rng, x, axes, modes), rng.random() < 0.5
            got = pn.median_pool(x, **window, **options, skip_nan=skip_nan)
            exact = filters.median(
                *filters.windows(x, axes, got.shape, **window, modes=modes), skip_nan
            )
            rounded = exact if x.dtype.kind == "f" else np.rint(exact)
            np.testing.assert_array_equal(got, rounded.astype(x.dtype), strict=True)


@pytest.mark.parametrize("seed", SEEDS)
def test_modes(seed):
    rng = np.random.default_rng([seed, 2])
    with on_some_machine(seed):
        for _ in range(3):
            x, axes, modes = drawn(rng, INTEGERS, labels=rng.choice([2, 6, 40]), most=5000)
            window, options = drawn_window(rng, x, axes, modes)
            got = pn.mode_pool(x, **window, **options)
            exact = filters.mode(*filters.windows(x, axes, got.shape, **window, modes=modes))
            np.testing.assert_array_equal(got, exact, strict=True)


@pytest.mark.parametrize("mode", MODES)
def test_scipy_agrees(rng, mode):
    x, options = sample(rng, (9, 30, 41), F64), {"layout": "dhw", "padding_mode": mode}
    expected = ndimage.gaussian_filter(x, (0, 1.3, 6), mode=SCIPYS[mode], truncate=3)
    np.testing.assert_allclose(
        pn.gaussian_filter(x, (0, 1.3, 6), truncate=3, **options), expected, atol=1e-14
    )
    expected = ndimage.correlate1d(x, [1, -2, 5, 3], 1, mode=SCIPYS[mode])
    np.testing.assert_allclose(
        pn.separable_filter(x, [None, [1, -2, 5, 3], None], **options), expected, atol=1e-13
    )
    if mode:
        assert_same_bits(
            pn.median_pool(x, 3, 1, 1, **options), ndimage.median_filter(x, 3, mode=SCIPYS[mode])
        )


@pytest.mark.parametrize("taps", [2, 100])
def test_extreme_values_in_medians_and_modes(taps):
    def of(function, values, stored, **options):
        return function(np.repeat(np.array(values, stored), taps // 2), taps, axes=0, **options)[0]

    assert of(pn.median_pool, [2**63 - 1, 2**63 - 4], "int64") == 2**63 - 2
    assert of(pn.median_pool, [-128, 127], "int8") == 0
    assert of(pn.median_pool, [2, 3], U8, dtype=F32) == 2.5
    assert of(pn.median_pool, [1.7e308, 1.5e308], F64) == 1.6e308
    assert of(pn.median_pool, [1, np.inf], F32) == np.inf
    assert np.isnan(of(pn.median_pool, [1, np.nan], F32, skip_nan=True, min_count=taps))
    assert of(pn.mode_pool, [2**64 - 1, 2**64 - 2], "uint64") == 2**64 - 2


@pytest.mark.parametrize("dtype", [F32, F64])
def test_sums_of_fill_values_do_not_overflow(dtype):
    x = np.full((9, 40), lowest := np.finfo(dtype).min, dtype)
    for skip_nan in (False, True):
        np.testing.assert_allclose(
            pn.gaussian_filter(x, 2.3, layout="hw", skip_nan=skip_nan), x, 4e-6
        )
    got = pn.separable_filter(x, [(1, 2, 1), (1, 1, -1.875)], layout="hw")
    np.testing.assert_allclose(got, lowest / 2, 1e-4)


def test_post_ops_scales_and_fusing(rng):
    x, gain = sample(rng, (50, 60, 3), U8), sample(rng, 3)
    for function, argument in (pn.gaussian_filter, 1.5), (pn.median_pool, 3):
        plain = function(x * np.float32(0.5), argument, layout="hwc") * gain
        got = function(
            x, argument, layout="hwc", src_quant=pn.Quant(0.5), post_ops=pn.post.mul(gain)
        )
        np.testing.assert_allclose(got, plain, rtol=1e-5)
        fused = pn.fuse(lambda x: function(x * np.float32(0.5), argument, layout="hwc") * gain)  # noqa: B023
        np.testing.assert_allclose(fused(x), plain, rtol=1e-5)
        assert str(pn.explain(fused, x)).count("\npass") == 1


def test_a_new_sigma_compiles_nothing(rng):
    pn.prepare(pn.gaussian_filter, x := sample(rng, (60, 70)), 1, layout="hw")
    with no_compiling():
        for sigma in (0.6, 1.1, 7, 30):
            pn.gaussian_filter(x, sigma, layout="hw")


@pytest.mark.parametrize("size", [(7, 9), (20, 25), (61, 33), (40, 130)])
@pytest.mark.parametrize(("antialias", "dtype"), [(True, F32), (False, F32), (True, "float16")])
def test_resizing_skips_nan(rng, size, antialias, dtype):
    x = np.where(rng.random((40, 50, 2)) < 0.4, np.nan, rng.random((40, 50, 2))).astype(dtype)
    options = {"layout": "hwc", "antialias": antialias}
    with np.errstate(invalid="ignore"):
        exact = np.divide(
            *(pn.resize(a.astype(F64), size, **options) for a in (np.nan_to_num(x), x == x))
        )
    got = pn.resize(x, size, skip_nan=True, post_ops="square", **options)
    np.testing.assert_allclose(got, exact**2, rtol=1e-5 if dtype == F32 else 2e-3, atol=1e-6)


@pytest.mark.parametrize("shape", [(4, 400, 3), (7030, 40, 3), (501, 703, 4), (300, 900, 19)])
def test_long_windows_of_a_resize_skip_nan(rng, shape):
    x = np.where(rng.random(shape) < 0.3, np.nan, 50).astype(F32)
    for size in (2, 3), (3, 97), (97, 3), (32, 4):
        np.testing.assert_allclose(pn.resize(x, size, layout="hwc", skip_nan=True), 50, 1e-5)


def test_integers_skip_empty_padding():
    y = pn.gaussian_filter(
        np.full((9, 13), 17, U8), 1, axes=(0, 1), skip_nan=True, padding_mode=None
    )
    np.testing.assert_allclose(y, 17, 1e-6)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_mode_for_each_axis_of_a_pool(seed):
    rng = np.random.default_rng([seed, 3])
    with on_some_machine(seed):
        x, axes, _ = drawn(rng, ["float32", "uint8"], most=5000)
        x, modes = np.nan_to_num(x), [MODES[n] for n in rng.integers(1, 5, len(axes))]
        modes[rng.integers(len(axes))] = None
        window, _ = drawn_window(rng, x, axes, modes)
        for pool, reduce in (pn.max_pool, np.nanmax), (partial(pn.avg_pool, divisor=1), np.nansum):
            got = pool(x, **window, axes=axes, padding_mode=modes)
            values, is_real = filters.windows(x, axes, got.shape, **window, modes=modes)
            exact = reduce(np.where(is_real, values.astype(F64), np.nan), -1)
            np.testing.assert_allclose(got, exact, rtol=1e-5, atol=1e-3)


def test_only_longitude_wraps(rng):
    x = sample(rng, (20, 30))
    got = pn.avg_pool(x, 3, 1, "same", layout="hw", padding_mode=(None, "wrap"))
    expected = pn.avg_pool(
        np.pad(x, ((0, 0), (1, 1)), "wrap"), 3, 1, ((1, 1), 0), layout="hw", count_include_pad=False
    )
    np.testing.assert_allclose(got, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("gaussian_filter", [(2, 0.7)], {"skip_nan": True, "padding_mode": (None, "wrap")}),
        ("gaussian_filter", [1.2], {}),
        ("separable_filter", [[np.arange(4), None]], {"padding_mode": None}),
        ("median_pool", [3, 1, "same"], {"skip_nan": True}),
        ("mode_pool", [2], {}),
        ("avg_pool", [3, 1, "same"], {"padding_mode": ("wrap", None)}),
        ("resize", [(11, 70)], {"skip_nan": True}),
    ],
)
def test_in_dask(rng, name, arguments, options):
    da, pnd = need("dask.array"), need("primnorm.dask")
    x = np.where(rng.random((30, 40)) < 0.1, np.nan, rng.random((30, 40)))
    x = (x > 0.5).astype(U8) if name == "mode_pool" else x
    got = getattr(pnd, name)(da.from_array(x, (7, 9)), *arguments, layout="hw", **options)
    np.testing.assert_allclose(
        got.compute(), getattr(pn, name)(x, *arguments, layout="hw", **options)
    )


@pytest.mark.parametrize(
    ("name", "arguments", "options", "words"),
    [
        ("gaussian_filter", [-1], {}, "sigma"),
        ("gaussian_filter", [np.nan], {}, "sigma"),
        ("gaussian_filter", [1e9], {}, "sigma"),
        ("gaussian_filter", [(1, 2, 3)], {}, "sigma must be one value, or one for each of 2"),
        ("gaussian_filter", [1], {"truncate": -1}, "truncate"),
        ("gaussian_filter", [1], {"padding_mode": ["wrap"] * 3}, "padding_mode"),
        ("separable_filter", [[[], [1]]], {}, "weights"),
        ("separable_filter", [[]], {}, "weights"),
        ("gaussian_filter", [(1, None)], {}, "0 to leave"),
        ("separable_filter", [np.eye(2)], {}, "not a kernel"),
        ("separable_filter", [3], {}, "weights"),
        ("median_pool", [28, 1, "same"], {}, "at most 729"),
        ("mode_pool", [1], {}, "integers or bools"),
        ("resize", [30], {"skip_nan": True, "method": "cubic"}, "linear"),
    ],
)
def test_bad_input_writes_nothing(name, arguments, options, words):
    out = np.full((30, 30), 9, F32)
    with pytest.raises((TypeError, ValueError), match=words):
        getattr(pn, name)(np.ones_like(out), *arguments, layout="hw", out=out, **options)
    assert (out == 9).all()
