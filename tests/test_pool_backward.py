"""The backward pools against the reference."""

import numpy as np
import pytest

import primnorm as pn
from primnorm._plan import tuning
from tests.reference import pool
from tests.reference.narrowing import widen
from tests.support import (
    BF16,
    E5M2,
    F16,
    F32,
    F64,
    PoolCase,
    assert_close,
    assert_same,
    assert_same_for_any_thread_count,
    random_pool,
    sample,
    slow_but_for,
)

KINDS = ["max", "avg"]
OVERLAPPING = {"kernel": 3, "stride": 2, "padding": 1}
LARGE = [
    *[((1, 35, 112, 113), tag, OVERLAPPING) for tag in ("nchw", "nhwc", "nChw16c")],
    ((2, 8, 150, 301), "nhwc", OVERLAPPING),
    ((2, 16, 131, 270), "nChw8c", {"kernel": 4}),
    ((1, 1, 601, 703), "hw", OVERLAPPING),
    ((1, 3, 301, 403), "hwc", {"kernel": 2}),
    ((1, 1, 60, 71, 73), "dhw", OVERLAPPING),
    ((8, 700, 7, 7), "nchw", {"output_size": 1}),
    ((2, 19, 100, 101), "nhwc", {"output_size": (7, 6)}),
    ((1, 24, 80, 60), "nchw", {"kernel": 21, "stride": 1, "padding": "same"}),
]


def check_backward(case, dy, x, saved=None, **options):
    """Hold dx to 1e-5 of the terms that it sums. `saved` is "indices" or "taps"."""
    terms = widen(dy), np.abs(widen(dy))
    if case.kind == "avg":
        exact, size = (pool.avg_pool_backward(t, x.shape, case.table, **case.divide) for t in terms)
    else:
        maxima = pool.max_pool(x, case.table)
        exact, size = (pool.max_pool_backward(t, x.shape, maxima.indices) for t in terms)
    if saved:
        options[saved] = case.place(case.forward(x, **{f"return_{saved}": True})[1])
    if saved or case.kind == "avg":
        x = case.place(x).shape
    dx = case.backward(dy, x, **options)
    assert dx.dtype == options.get("dtype", dy.dtype)
    assert_close(dx, exact, (1e-10 if dx.dtype == F64 else 1e-5) * size)


def check_every_source_of_maxima(rng, case):
    dy, x = sample(rng, case.result_shape), np.round(sample(rng, case.shape))
    check_backward(case, dy, x)
    if case.kind == "max":
        for saved in ["indices"] if case.adaptive else ["indices", "taps"]:
            check_backward(case, dy, x, saved)


@pytest.mark.parametrize("stride", slow_but_for([2], [1, 2, None]), ids="stride={}".format)
@pytest.mark.parametrize(
    "tag", ["ncw", "nchw", "dhw", "nwc", "nwhc", "ndhwc", "hcwn", "nChw8c", "nCdhw5c"]
)
@pytest.mark.parametrize("kind", KINDS)
def test_random_geometry(rng, kind, tag, stride):
    for _ in range(10):
        print(case := random_pool(rng, kind, tag, stride))
        check_every_source_of_maxima(rng, case)


@pytest.mark.parametrize(
    ("shape", "tag", "geometry"),
    [
        ((3, 4, 50), "nwc", {"kernel": (4,), "stride": 3, "padding": 2, "dilation": 2}),
        ((2, 24, 9, 8), "nhwc", {"kernel": (2, 3), "stride": (1, 4), "ceil_mode": True}),
        ((1, 8, 5, 6, 7), "ndhwc", {"kernel": 2, "stride": 1, "padding": "same"}),
        ((2, 7, 9, 12), "nhwc", {"kernel": 3, "stride": 2, "padding": ((2, 0), (0, 2))}),
        ((1, 37, 11, 10), "nhwc", {"kernel": (1, 2), "stride": 4}),
    ],
    ids=str,
)
def test_small_windows_go_by_blocks(rng, shape, tag, geometry):
    case = PoolCase("max", shape, tag, **geometry)
    check_every_source_of_maxima(rng, case)
    y, x = case.place(sample(rng, case.result_shape)), case.place(sample(rng, shape))
    assert "BlockGradients" in str(pn.explain(pn.max_pool_backward, y, x, **geometry, layout=tag))


def test_blocks_at_every_distance_from_an_edge(rng):
    """A gradient that is not finite shows any window that is taken for its neighbour."""
    for height, width in [(1, 1), (2, 5), (3, 3), (4, 2), (5, 6), (8, 7)]:
        case = PoolCase("max", (2, 5, height, width), "nhwc", **OVERLAPPING)
        dy = sample(rng, case.result_shape)
        dy.flat[rng.integers(dy.size, size=4)] = np.inf
        x = sample(rng, case.shape)
        exact = pool.max_pool_backward(widen(dy), x.shape, pool.max_pool(x, case.table).indices)
        np.testing.assert_allclose(case.backward(dy, x), exact, atol=1e-5)


def test_blocks_in_tiles_that_find_their_own_maxima(rng, monkeypatch):
    monkeypatch.setattr(tuning, "most_argmax_bytes", lambda _: 0)
    case = PoolCase("max", (2, 6, 150, 611), "nhwc", kernel=3, stride=2, padding=((2, 1), (1, 0)))
    dy, x = sample(rng, case.result_shape), np.round(sample(rng, case.shape))
    check_backward(case, dy, x)
    options = case.keywords(**case.geometry)
    (_,) = pn.explain(pn.max_pool_backward, case.place(dy), case.place(x), **options)._plan.phases


@pytest.mark.parametrize("kernel", [3, 5])
def test_one_bad_tap_anywhere_is_refused(rng, kernel):
    x, window = sample(rng, (2, 9, 11, 19)), {"kernel": kernel, "stride": 2, "layout": "nhwc"}
    y, taps = pn.max_pool(x, **window, return_taps=True)
    taps[...] = kernel**2 - 1
    pn.max_pool_backward(y, x.shape, **window, taps=taps)
    for place in (0, *rng.integers(taps.size, size=20), -1):
        bad = taps.copy()
        bad.flat[place] = rng.choice([kernel**2, 255])
        out = np.full_like(x, 7)
        with pytest.raises(ValueError, match="taps must be from 0"):
            pn.max_pool_backward(y, x.shape, **window, taps=bad, out=out)
        assert (out == 7).all()


@pytest.mark.parametrize(("shape", "tag", "geometry"), LARGE, ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_large_arrays_and_large_windows(rng, kind, shape, tag, geometry):
    check_every_source_of_maxima(rng, PoolCase(kind, shape, tag, **geometry))


@pytest.mark.parametrize(("shape", "tag", "geometry"), LARGE, ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_the_same_bits_for_any_thread_count(rng, kind, shape, tag, geometry):
    case = PoolCase(kind, shape, tag, **geometry)
    dy, x = sample(rng, case.result_shape), sample(rng, shape)
    assert_same_for_any_thread_count(lambda: [*case.forward(x), case.backward(dy, x)])


@pytest.mark.parametrize(
    ("kind", "tag", "x_dtype", "dy_dtype", "dx_dtype"),
    [
        ("max", "nchw", F64, F64, None),
        ("max", "nhwc", BF16, F16, None),
        ("max", "nChw8c", F32, BF16, F32),
        ("avg", "nchw", F32, F16, None),
        ("avg", "nhwc", F64, F64, None),
        ("avg", "nChw8c", F32, F32, E5M2),
    ],
)
def test_dtypes(rng, kind, tag, x_dtype, dy_dtype, dx_dtype):
    case = PoolCase(kind, (2, 19, 9, 37), tag, **OVERLAPPING)
    dy, x = sample(rng, case.result_shape, dy_dtype), sample(rng, case.shape, x_dtype)
    check_backward(case, dy, x, **({"dtype": dx_dtype} if dx_dtype else {}))


@pytest.mark.parametrize(("kind", "tag"), [("max", "nchw"), ("avg", "nhwc")])
def test_overlapping_gradients_add_up_wide(kind, tag):
    case = PoolCase(kind, (1, 3, 41, 41), tag, kernel=21, stride=1)
    x = np.zeros(case.shape, F32)
    x[..., 20, 20] = 1  # the maximum of all 441 windows; a bfloat16 sum of ones stops at 256
    check_backward(case, np.ones(case.result_shape, BF16), x)


@pytest.mark.parametrize("tag", ["nchw", "nhwc"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_nan_gradient_reaches_only_its_own_inputs(rng, kind, tag):
    case = PoolCase(kind, (2, 11, 20, 45), tag, **OVERLAPPING)
    dy = sample(rng, case.result_shape)
    dy.flat[::97], dy.flat[50::97] = np.nan, np.inf
    check_backward(case, dy, sample(rng, case.shape))


def test_a_window_of_minus_inf_sends_its_gradient_to_its_first_real_element(rng):
    case = PoolCase("max", (1, 2, 6, 6), **OVERLAPPING)
    for saved in (None, "indices", "taps"):
        x = np.full(case.shape, -np.inf, F32)
        check_backward(case, sample(rng, case.result_shape), x, saved)


def test_a_tap_on_padding_drops_its_gradient():
    dy, taps = np.float32([[[1, 2, 4]]]), np.uint8([[[0, 0, 2]]])
    dx = pn.max_pool_backward(dy, (1, 1, 5), (3,), 2, 1, taps=taps)
    assert_same(dx, np.float32([[[0, 2, 0, 0, 0]]]))


@pytest.mark.parametrize("kind", KINDS)
def test_out_is_overwritten_and_may_be_dy(rng, kind):
    dy, x = sample(rng, (2, 2, 3, 20, 37))
    backward = getattr(pn, f"{kind}_pool_backward")
    expected = backward(dy, x, 3, 1, 1)
    for out in (np.full_like(x, np.nan), dy):
        assert backward(dy, x, 3, 1, 1, out=out) is out
        assert_same(out, expected)


@pytest.mark.parametrize("kind", KINDS)
def test_elements_outside_every_window_get_zero(kind):
    dy, x, out = np.float32([[[3, 5]]]), np.ones((1, 1, 4), F32), np.full((1, 1, 4), np.nan, F32)
    getattr(pn, f"{kind}_pool_backward")(dy, x, (1,), 2, out=out)
    assert_same(out, np.float32([[[3, 0, 5, 0]]]))
