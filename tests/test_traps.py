"""Small inputs that other libraries get wrong, with the right values written out."""

import contextlib

import numpy as np
import pytest
from numpy.testing import assert_allclose

import primnorm as pn
from tests.reference.norm import KINDS
from tests.support import BF16, E4M3, F16, F32, U8, NormCase, assert_same, every_worker

FOUR_STEPS = [-1.34164, -0.44721, 0.44721, 1.34164]
NAN, INF = np.nan, np.inf


def signal(values):
    return np.float32([[values]])


def test_channels_last_group_norm_with_a_large_mean():
    x = np.float32([[[value, value] for value in (10000, 10001, 10002, 10003)]])
    assert_allclose(pn.group_norm(x, 1, layout="nwc")[0].T, [FOUR_STEPS] * 2, atol=2e-5)


@pytest.mark.parametrize("threads", [1, 2])
def test_batch_norm_mean_of_a_million_rows(request, threads):
    default = pn.get_num_threads()
    request.addfinalizer(lambda: pn.set_num_threads(default))
    pn.set_num_threads(threads)
    x = np.tile(np.float32([[100.1, 100.1], [100.3, 100.3]]), (500_000, 1))
    with every_worker() if threads > 1 else contextlib.nullcontext():
        _, stats = pn.batch_norm(x, return_stats=True)
    assert_allclose(stats.mean, x[:2].astype(np.float64).mean(axis=0), rtol=0, atol=1e-6)


def test_batch_norm_of_constant_data():
    x = np.full((2, 2, 5, 5), 12345.678, F32)
    assert_same(pn.batch_norm(x), np.zeros_like(x))


@pytest.mark.parametrize("kind", KINDS)
def test_any_norm_where_the_squares_overflow(kind):
    case = NormCase(kind, (1, 1, 4), **({"groups": 1} if kind == "group" else {}))
    y, _ = case.forward(signal([-3e20, -1e20, 1e20, 3e20]))
    assert_allclose(y, signal(FOUR_STEPS), atol=2e-5)


def test_bfloat16_dbias_of_many_rows():
    x = np.tile(np.array([0, 1], BF16), (4096, 1))
    grads = pn.layer_norm_backward(np.ones_like(x), x, np.ones(2, BF16), np.zeros(2, BF16))
    assert_same(grads.dbias, np.float32([4096, 4096]))


def test_rms_norm_backward_has_no_mean_term():
    grads = pn.rms_norm_backward(np.float32([1, 1]), np.float32([1, 2]), None, None, eps=0)
    assert_allclose(grads.dx, [0.2530, -0.1265], atol=5e-5)


def test_max_pool_keeps_nan_and_minus_inf():
    assert_same(pn.max_pool(signal([NAN, 1, 1, NAN]), (2,)), signal([NAN, NAN]))
    assert_same(pn.max_pool(signal([-INF] * 4), (2,)), signal([-INF, -INF]))


def test_dilated_max_pool_with_same_padding():
    y = pn.max_pool(signal([1, 2, 3, 4, 5]), (3,), 1, "same", dilation=2)
    assert_same(y, signal([3, 4, 5, 4, 5]))


def test_a_ceil_mode_overhang_is_not_counted():
    y = pn.avg_pool(signal([2, 4, 6, 8, 10, 12]), (3,), 2, 1, ceil_mode=True)
    assert_allclose(y, signal([2, 6, 10, 6]), rtol=4e-6)


def test_an_average_recovers_after_a_nan():
    y = pn.avg_pool(signal([1, NAN, 3, 5, 7, 9]), (2,), 1)
    assert_allclose(y, signal([NAN, NAN, 4, 6, 8]), rtol=4e-6)


def test_adaptive_average_of_many_bfloat16_ones():
    y = pn.adaptive_avg_pool(np.ones((40, 20, 20), BF16), (2, 1, 1), layout="dhw")
    assert_same(y, np.ones((2, 1, 1), BF16))


def test_float64_to_float16_rounds_once():
    assert_same(pn.cast(np.float64([1 + 2**-11 + 2**-40]), F16), np.float16([1.0009766]))


def test_float32_to_float8_rounds_once():
    assert_same(pn.cast(np.float32([1.0625 + 2**-20]), E4M3), np.array([1.125], E4M3))


def test_quantize_sends_each_extreme_to_its_own_end():
    q = pn.quantize(np.float32([INF, -INF, 1e10, NAN]), 0.5, 10, dtype=U8)
    assert_same(q, np.uint8([255, 0, 255, 10]))


def test_transpose_of_large_int32_is_exact():
    x = np.arange(2**24 + 1, 2**24 + 401, dtype=np.int32).reshape(20, 20)
    assert_same(pn.transpose(x), x.T)


def test_cast_of_a_squeezed_column():
    x = np.arange(12, dtype=F32).reshape(4, 3)
    assert_same(pn.cast(x[:, :1].squeeze(), "float64"), np.float64([0, 3, 6, 9]))


def test_softmax_of_the_last_tokens_logits():
    logits = np.log(np.float32([[[1, 1], [1, 3]], [[1, 1], [4, 1]]]))
    assert_allclose(pn.softmax(logits[:, -1:].squeeze(1)), [[0.25, 0.75], [0.8, 0.2]], rtol=1e-6)


def test_a_squeezed_out_is_all_that_is_written():
    whole = np.zeros((2, 8), F32)
    pn.softmax(np.ones(4, F32), out=whole[:1, ::2].squeeze())
    assert_same(whole, np.float32([[0.25, 0] * 4, [0] * 8]))


def test_moments_of_a_long_squeezed_row():
    stats = pn.moments(np.ones((1, 200_000), F32)[:, ::2].squeeze())
    assert (stats.mean, stats.var, stats.count) == (1, 0, 100_000)


def test_the_gradient_of_a_volume_that_was_pooled_to_a_width_of_one():
    dy, shape = np.ones((2, 1, 2, 1, 3), F32), (2, 3, 13, 10, 3)
    expected = np.full(shape, 1 / (3 * 7 * 10))
    expected[:, :, 6] *= 2  # both windows of 7 rows hold the middle one
    assert_allclose(pn.adaptive_avg_pool_backward(dy, shape, layout="ndhwc"), expected, rtol=1e-6)
