"""A result that fits its type comes out, even if a step on the way would overflow or underflow."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import primnorm as pn
from tests.reference import post, softmax
from tests.reference.narrowing import widen
from tests.safety import pages
from tests.safety.calls import Call
from tests.support import BF16, F32, F64, NormCase, every_worker, sample, slow_but_for

slow = pytest.mark.slow
LARGEST, LEAST_NORMAL = float(np.finfo(F32).max), float(np.finfo(F32).tiny)


def near_the_top(rng, shape, dtype):
    top = np.finfo(F64).max if dtype == F64 else 0.99 * LARGEST
    return (rng.uniform(0.5, 1, shape) * top).astype(dtype)


@pytest.mark.parametrize("dtype", slow_but_for([F32], [F32, BF16, F64]))
@pytest.mark.parametrize(
    ("shape", "window"),
    [
        ((1, 3, 9, 40), {"kernel": 3, "stride": 2, "padding": 1}),
        pytest.param((1, 9, 9, 40), {"kernel": 2, "layout": "nhwc"}, marks=slow),
        pytest.param((40, 90), {"kernel": 15, "stride": 1, "layout": "hw"}, marks=slow),
        pytest.param((1, 2, 300, 300), {"kernel": 300}, marks=slow),
        pytest.param((1, 2, 8, 40), {"kernel": 2, "skip_nan": True}, marks=slow),
    ],
)
def test_averages(rng, shape, window, dtype):
    x, shrink = near_the_top(rng, shape, dtype), 2.0**-30
    expected = widen(pn.avg_pool((widen(x) * shrink).astype(dtype), **window)) / shrink
    assert_allclose(widen(pn.avg_pool(x, **window)), expected, 2**-7 if dtype == BF16 else 4e-6)


@slow
@pytest.mark.parametrize("dtype", [F32, F64])
def test_an_overflow_on_any_thread_is_noticed(dtype):
    for plane in (0, 17, 39):
        x = np.ones((1, 40, 128, 128), dtype)
        x[0, plane, :2, :2] = top = np.finfo(dtype).max
        with pages.threads(3), every_worker():
            y = pn.avg_pool(x, 2)
        assert (y[0, plane, 0, 0], (y != 1).sum()) == (top, 1)


@slow
def test_infinity_and_nan_in_the_data_still_reach_an_average():
    x = np.float32([[[np.inf, 1, np.nan, 1, LARGEST, LARGEST, np.inf, -np.inf]]])
    assert_allclose(pn.avg_pool(x, (2,)), [[[np.inf, np.nan, LARGEST, np.nan]]])


@slow
def test_the_gradient_of_an_average(rng):
    shape, window = (1, 3, 9, 40), {"kernel": 3, "stride": 1, "padding": 1}
    dy = near_the_top(rng, shape, F32)
    expected = pn.avg_pool_backward(widen(dy), shape, **window)
    assert_allclose(pn.avg_pool_backward(dy, shape, **window), expected, 1e-5)


@slow
@pytest.mark.parametrize(
    ("dtype", "p", "size"),
    [
        (F32, 2, 1e38),
        (F32, 3, 1e-37),
        (F32, 20, 1e30),
        (F32, 20, 1e-30),
        (F32, 1000.5, 3.0),
        (F64, 3, 1e200),
        (F64, 1.5, 1e-300),
    ],
)
def test_lp_pools(rng, dtype, p, size):
    x = (rng.uniform(-1, 1, (1, 2, 80)) * size).astype(dtype)
    x[0, 0, :6] = 0
    windows = abs(widen(x)).reshape(1, 2, 20, 4)
    top = np.maximum(windows.max(-1), 1e-305)
    expected = top * ((windows / top[..., None]) ** p).sum(-1) ** (1 / p)
    assert_allclose(pn.lp_pool(x, p=p, kernel=(4,)), expected, 4e-6 if dtype == F32 else 1e-10)


NORMS = [
    NormCase("layer", (3, 70)),
    NormCase("rms", (3, 70)),
    NormCase("batch", (4, 20, 9), "nwc"),
    NormCase("group", (2, 4, 70), groups=2),
]


@slow
@pytest.mark.parametrize("case", NORMS, ids=repr)
@pytest.mark.parametrize(
    ("x_size", "dy_size", "weight_size"), [(1e10, 3e37, 1), (1e20, 1e25, 1e25), (1e30, 1e30, 1)]
)
def test_gradients_of_norms(rng, case, x_size, dy_size, weight_size):
    x, dy = sample(rng, case.shape) * np.float32(x_size), abs(sample(rng, case.shape)) / 4
    dy, weight = dy * np.float32(dy_size), case.parameters(rng)[0] * np.float32(weight_size)
    exact, size = case.reference.backward(dy, x, weight)
    dx = case.read(case.backward(dy, x, weight, None, param_grads=False).dx, case.shape)
    assert (abs(dx - exact.dx) <= 1e-5 * size.dx).all()


@slow
@pytest.mark.parametrize(("x", "var", "weight"), [(1e30, 1e-30, 1e-20), (1e-30, 1e-10, 1e38)])
def test_a_weight_that_brings_given_statistics_into_range(x, var, weight):
    given = {"weight": np.float32([weight] * 3), "mean": np.zeros(3), "var": np.full(3, var)}
    y = pn.batch_norm(np.full((2, 3, 40), x, F32), eps=0, **given)
    assert_allclose(y, x / np.sqrt(var) * weight, 4e-6)


@slow
@pytest.mark.parametrize(
    ("x", "scale"),
    [
        (np.float32([3e38, -3e38, 0]), 1e-38),
        (np.float32([3e38, 2e38, 0]), 10),
        (np.float32([1e-38, 2e-38, 0]), 1e38),
        (np.float32([1e-44, 3e-44, 0]), 1e44),
        (np.float64([1.7e308, -1.7e308, 0]), 1e-308),
    ],
)
def test_softmax(x, scale):
    assert_allclose(pn.softmax(x, scale=scale), softmax.forward(x, scale=scale)[0], 3e-5)


@slow
def test_the_gradient_of_log_softmax():
    y, dy = np.log(np.full((2, 40), 1 / 40, F32)), np.full((2, 40), 1e38, F32)
    dy[:, 0] = 0
    exact, size = softmax.backward(dy, y, is_log=True)
    assert (abs(pn.log_softmax_backward(dy, y) - exact) <= 1e-5 * size).all()


MAGNITUDES = np.float32([*np.geomspace(1e-37, 3e38, 300), *np.arange(60, 110, 0.5)])
STEPS = [
    *((name,) for name in ("sigmoid", "silu", "mish", "exp", "sqrt", "log", "square", "tanh")),
    ("pow", 2, 1e-30),
    ("pow", 3, 1e30),
    ("pow", 5, 1e-30),
    ("pow", -1.5, 1e30),
]


@slow
@pytest.mark.parametrize("step", STEPS, ids=str)
def test_post_ops(step):
    t = np.concatenate([MAGNITUDES, -MAGNITUDES])
    exact, got = post.apply([step], t)[0], pn.apply(t, getattr(pn.post, step[0])(*step[1:]))
    fits = (abs(exact) > 2 * LEAST_NORMAL) & (abs(exact) < LARGEST / 2)
    assert_allclose(got[fits], exact[fits], 1e-4)


@slow
@pytest.mark.parametrize(
    ("step", "t", "dy"),
    [
        (("square",), 0.25, 3e38),
        (("tanh",), 0.5, 3e38),
        (("pow", 3, 1e20), 1e-20, 1e30),
        (("pow", 2, 1e20), 1e-20, 1e30),
        (("pow", 5, 1e-30), 1e15, 1),
        (("elu", 1e10), -30, 1e38),
    ],
    ids=str,
)
def test_gradients_of_post_ops(step, t, dy):
    t, dy = np.full(20, t, F32), np.full(20, dy, F32)
    got = pn.apply_backward(dy, t, getattr(pn.post, step[0])(*step[1:]))
    assert_allclose(got, post.backward([step], t, dy)[0], 1e-4)


@pytest.mark.parametrize("dtype", slow_but_for(["int8"], ["int8", "uint8", "int4", "int16"]))
@pytest.mark.parametrize("scale_dtype", slow_but_for([None], [None, BF16]))
def test_the_largest_values_survive_a_round_trip(dtype, scale_dtype):
    x = np.float32([[-LARGEST, 0, 1], [LARGEST, 0, 1], [-LARGEST, LARGEST, 0]])
    options = {"dtype": dtype, "axis": 0, "symmetric": dtype != "uint8", "scale_dtype": scale_dtype}
    back = pn.dequantize(*pn.dynamic_quantize(x, **options))
    step, rounding = 1 / (7 if dtype == "int4" else 127), 2.0**-7 if scale_dtype else 1e-6
    assert_allclose(back, widen(x), atol=LARGEST * (step + rounding))


def test_a_scale_that_rounds_to_zero_becomes_the_least():
    x = np.float32([3e-6, -1e-6, 2e-6])
    q, quant = pn.dynamic_quantize(x, scale_dtype="float16")
    assert quant.scale == 2.0**-24
    assert_allclose(pn.dequantize(q, quant), x, 0.03)
    Call("dynamic_quantize", {"x": np.float32([3e-45, -1e-45, 0])}).check()
