"""Values that would leave a type's range on the way, or lose digits to a narrow float."""

import operator
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

import primnorm as pn
from primnorm import post
from tests.support import (
    F16,
    F32,
    F64,
    NormCase,
    assert_refused,
    assert_same,
    need,
    sample,
    slow_but_for,
)

STEPS = np.array([-3.0, -1, 1, 3])
TIMES = 1_700_000_000 * 10**9 + np.array([0, 1, 2, 10, 1000])  # in nanoseconds
NORMS = {
    "layer": NormCase("layer", (5, 40)),
    "rms": NormCase("rms", (5, 40)),
    "batch": NormCase("batch", (3, 4, 50)),
    "columns": NormCase("batch", (3, 19, 50), "nwc"),
    "group": NormCase("group", (2, 6, 30), "nwc", groups=2),
    "long": NormCase("instance", (1, 1, 400_000)),
}


def test_layer_norm_of_huge_float64():
    assert_allclose(pn.layer_norm(STEPS * 1e200), STEPS / 5**0.5, 1e-14)


@pytest.mark.parametrize("name", slow_but_for(["layer", "columns"], NORMS))
def test_norms_of_float64_at_any_scale(rng, name):
    case = NORMS[name]
    x, dy = sample(rng, (2, *case.shape), F64)
    y, dx = case.forward(x, eps=0)[0], case.backward(dy, x, None, None, eps=0).dx
    for scale in 2.0**1019, 1e200, 1e154, 1e-162, 1e-200, 1e-300:
        got, stats = case.forward(x * scale, eps=0, return_stats=True)
        assert_allclose(got, y, atol=1e-12)
        for options in {"eps": 0}, {"stats": stats}:
            got = case.backward(dy, x * scale, None, None, **options).dx
            assert_allclose(got * scale, dx, atol=1e-10)


def test_a_norm_of_huge_float64_in_place():
    x = np.stack([STEPS, STEPS * 1e200, STEPS * 1e-200])
    assert_allclose(pn.layer_norm(x, eps=0, out=x), [STEPS / 5**0.5] * 3, 1e-14)


def test_a_norm_of_codes_with_a_huge_scale():
    y = pn.layer_norm(np.int8(STEPS), src_quant=pn.Quant(1e200), dtype=F64)
    assert_allclose(y, STEPS / 5**0.5, 1e-14)


@pytest.mark.parametrize("skip_nan", [False, True])
def test_moments_at_the_ends_of_float64(skip_nan):
    largest = np.finfo(F64).max
    x = np.stack([np.full(4, largest), STEPS * 5e153, STEPS / 4 * largest, STEPS])
    stats = pn.moments(x, 1, skip_nan=skip_nan)
    assert_allclose(stats.var, [0, 1.25e308, np.inf, 5], 1e-14)
    assert stats.mean[0] == largest


@pytest.mark.parametrize("scale", [1e200, 1e-200])
def test_euclidean_pool_of_float64(scale):
    assert_allclose(pn.lp_pool(np.array([3, 4, 0, 0]) * scale, 2, 2, axes=0), [5 * scale, 0], 1e-12)


@pytest.mark.parametrize("dtype", slow_but_for([F32], [F32, F64]))
def test_fill_values_stay_what_they_are(dtype):
    for value in np.finfo(dtype).min, np.finfo(dtype).max * 0.97:
        x = np.full((37, 41), value)
        for y in (
            pn.resize(x, (20, 23), layout="hw"),
            pn.resize(np.full(300, value), 3, axes=0, method="cubic"),
            pn.avg_pool(x, (3, 7), layout="hw"),
        ):
            assert_allclose(y, value, 4e-6)


def test_float16_stays_finite_through_its_codes():
    x = np.array([-65504, 0, 900], F16)
    q, quant = pn.dynamic_quantize(x, "uint8", symmetric=False)
    for y in pn.fake_quantize(x, quant), pn.dequantize(q, quant, dtype=F16):
        assert_allclose(np.float32(y), x, atol=140)
    assert pn.fake_quantize(x, pn.Quant(1000.0))[0] == -65504


def test_the_mean_beside_a_variance_with_an_infinity():
    for dtype in F32, F64:
        var, mean = pn.var_pool(np.array([np.inf, 1, 2], dtype), 2, 1, axes=0, return_mean=True)
        assert_same(np.stack([var, mean]), np.array([[np.nan, 0.25], [np.inf, 1.5]], dtype))


@pytest.mark.parametrize("name", slow_but_for(["eq", "lt"], ["eq", "ne", "lt", "le", "gt", "ge"]))
def test_comparing_times(name):
    for value in TIMES[1], int(TIMES[1]), TIMES[::-1], np.uint64(TIMES[1]):
        expected = getattr(operator, name)(TIMES, value)
        assert_same(pn.apply(TIMES, getattr(post, name)(value)), expected.astype(F64))


def test_arithmetic_on_times():
    start, ends = int(TIMES[0]), np.array(np.iinfo(np.int64).max * np.array([1, -1]))
    assert pn.apply(TIMES, [post.sub(start), post.div(2)]).tolist() == [0, 0.5, 1, 5, 500]
    for x, steps, expected in [
        (TIMES, post.add(1), TIMES + 1),
        (-TIMES, ["abs", post.clip(start + 1, start + 3)], TIMES.clip(start + 1, start + 3)),
        (TIMES, post.linear(3, 1 - start), 3 * TIMES + 1 - start),
        (TIMES, post.where(TIMES % 2, start + 7), np.where(TIMES % 2, TIMES, start + 7)),
        (ends, post.add(5), [ends[0], ends[1] + 5]),
        (np.int32([1_700_000_001]), post.mul(10**9 + 1), [1_700_000_001 * (10**9 + 1)]),
    ]:
        assert pn.apply(x, steps, dtype="int64").tolist() == list(expected)


def test_times_through_pools_and_reorders():
    since = post.sub(TIMES[0])
    assert pn.max_pool(TIMES, 2, 1, axes=0, post_ops=since).tolist() == [1, 2, 10, 1000]
    assert pn.reorder(TIMES, post_ops=since).tolist() == [0, 1, 2, 10, 1000]
    window = {"axes": 0, "skip_nan": True, "min_count": 2}
    assert_refused(pn.max_pool, "too few digits", TIMES, 2, 1, **window, post_ops=since)
    assert_same(pn.reorder(TIMES, beta=1, out=TIMES.copy()), 2 * TIMES)


def test_statistics_of_times():
    since = np.float64(TIMES - TIMES[0])
    assert_allclose(pn.layer_norm(TIMES), pn.layer_norm(since), 1e-10)
    assert_allclose(pn.batch_norm(TIMES[:, None])[:, 0], pn.layer_norm(since), 1e-10)
    for skip_nan in False, True:
        assert_allclose(pn.moments(TIMES, skip_nan=skip_nan).var, since.var(), 1e-10)
    assert_refused(pn.softmax, "x has integers beyond", TIMES)


def test_int32_beyond_float32():
    ids = np.int32([600_000_001, 600_000_002])
    assert pn.reorder(ids, post_ops=post.eq(ids[1])).tolist() == [0, 1]
    assert pn.apply(np.float32([6e8, 6e8]), post.sub(ids)).tolist() == [-1, -2]
    assert_same(pn.quantize(ids, 1.0, dtype="int32"), ids)
    assert_same(pn.reorder(ids, beta=1, out=ids.copy()), 2 * ids)


def test_chunks_refuse_what_float64_cannot_tell_them():
    da, pnd = need("dask.array"), need("primnorm.dask")
    for function, x, named in [
        (pnd.softmax, TIMES, "beyond 2"),
        (pnd.moments, TIMES, "beyond 2"),
        (pnd.layer_norm, TIMES, "beyond 2"),
        (pnd.layer_norm, STEPS * 1e200, "beyond the range"),
        (partial(pnd.rms_norm, eps=0), (STEPS + 1) * 1e-200, "beyond the range"),
    ]:
        with np.errstate(all="ignore"):
            assert_refused(function(da.from_array(x, chunks=2)).compute, named)


def test_the_variance_of_times_in_blocks():
    times = TIMES[0] + np.arange(64).reshape(8, 8) ** 2
    expected = (times - TIMES[0]).reshape(4, 2, 4, 2).var(axis=(1, 3))
    assert_allclose(pn.var_pool(times, 2, layout="hw"), expected, 1e-9)
