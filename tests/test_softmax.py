"""Softmax and log softmax, forward and backward."""

import numpy as np
import pytest

import primnorm as pn
from primnorm._plan import tuning
from tests.reference import post, softmax
from tests.reference.narrowing import widen
from tests.safety.calls import Call, kernels_of
from tests.support import (
    BF16,
    F16,
    F32,
    F64,
    FLOATS,
    I8,
    U8,
    assert_close,
    assert_refused,
    assert_same,
    assert_same_bits,
    assert_same_for_any_thread_count,
    sample,
)

slow = pytest.mark.slow
both = pytest.mark.parametrize("name", ["softmax", pytest.param("log_softmax", marks=slow)])
either_axis = pytest.mark.parametrize("axis", [1, pytest.param(0, marks=slow)])
LONG = tuning.LONGEST_SOFTMAX_ROW + 77


def check(name, x, **options):
    return Call(name, {"x": x, **options}).check()[0]


def along(axis, rows):
    return np.ascontiguousarray(np.moveaxis(np.asarray(rows, F32), 1, axis))


@both
@either_axis
def test_every_length(rng, name, axis):
    for length in (*range(1, 70), 127, 1024, 1025, 2100, 50257):
        check(name, along(axis, 5 * sample(rng, (rng.integers(1, 20), length))), axis=axis)


@slow
@both
@pytest.mark.parametrize("dtype", [*FLOATS, I8])
def test_storage_types(rng, name, dtype):
    x = sample(rng, (9, 45), dtype)
    for axis in (0, 1):
        assert check(name, x, axis=axis).dtype == (F32 if dtype == I8 else dtype)


@slow
def test_any_axis_order_and_mask(rng):
    for _ in range(60):
        shape = rng.choice([1, 2, 7, 40], rng.integers(1, 5))
        x = sample(rng, shape).transpose(rng.permutation(len(shape)))
        x = x[..., ::-1] if rng.random() < 0.2 else x
        kept = [n if rng.random() < 0.6 else 1 for n in x.shape][rng.integers(x.ndim + 1) :]
        y = check(
            "softmax", x, axis=int(rng.integers(-x.ndim, x.ndim)), mask=rng.random(kept) < 0.8
        )
        assert y.strides == pn.cast(x, F32).strides or 1 in x.shape


@both
@either_axis
def test_sets_with_special_values(name, axis):
    rows = np.zeros((7, 43), F32)
    rows[0], rows[1, 1:], rows[2, 40], rows[3, 3] = -np.inf, -np.inf, np.nan, np.inf
    rows[4], rows[4, 0], rows[5, :2], rows[6] = -np.inf, np.nan, (3e38, 0), -3e38
    y = np.moveaxis(check(name, along(axis, rows), axis=axis), axis, 1)
    nothing, all_of_it = (0, 1) if name == "softmax" else (-np.inf, 0)
    assert (y[0] == nothing).all() and y[1, 0] == all_of_it and np.isnan(y[2:5]).all()


@both
@either_axis
def test_a_bool_mask_drops_whatever_is_there(rng, name, axis):
    x, mask = sample(rng, (20, 50)), rng.random((20, 50)) < 0.5
    mask[3], mask[:, 4] = False, False
    spoilt = np.where(mask, x, rng.choice([np.nan, np.inf, 1e38], x.shape)).astype(F32)
    expected = check(name, x, axis=axis, mask=mask, scale=0.5)
    assert_same(check(name, spoilt, axis=axis, mask=mask, scale=0.5), expected)


@slow
@both
@either_axis
@pytest.mark.parametrize("scale", [1, 0.1, 30, 0, -0.3, 1e-30, 1e25])
def test_large_logits_keep_their_distances(rng, name, axis, scale):
    x = (sample(rng, (20, 50)) + 1e4) / np.float32(scale or 1)
    check(name, x, axis=axis, scale=scale)
    check(name, x, axis=axis, scale=scale, mask=sample(rng, x.shape) - 1e5)
    check(name, np.float32([[3e38, -3e38]] * 2), axis=axis, scale=min(scale, 0.25))


def test_small_probabilities_are_accurate():
    check("softmax", np.stack([np.zeros(9000), np.linspace(0, -110, 9000)], 1).astype(F32))


def test_equal_terms_of_a_long_row_add_up():
    x = np.full((2, LONG - 77), -0.31, F32)
    x[:, 0] = 0
    check("softmax", x)


def test_a_row_has_the_same_bits_anywhere(rng):
    for length in (5, 49, 300, 3000):
        x = sample(rng, (21, length))
        y = pn.softmax(x)
        for rows in (slice(0, 1), slice(3, 20), 7):
            assert_same_bits(pn.softmax(x[rows]), y[rows])


@slow
@both
def test_threads_share_a_long_row(rng, name):
    call = Call(name, {"x": sample(rng, (1, LONG))})
    assert "SoftmaxRows" not in kernels_of([call.plan()])
    (y,) = call.check()
    assert_same_for_any_thread_count(call.results)
    assert_same_bits(call.but(x=np.tile(call.arguments["x"], (5, 1))).run()[3], y[0])
    backward = Call(f"{name}_backward", {"dy": sample(rng, y.shape), "y": y})
    backward.check()
    assert_same_for_any_thread_count(backward.results)


@slow
def test_post_ops_and_quantized_results(rng):
    x, keep = sample(rng, (9, 45)), sample(rng, (9, 45))
    for axis in (0, 1):
        exact = softmax.forward(x, axis)
        y = pn.softmax(x, axis, post_ops=[pn.post.mul(keep), "tanh"], dtype=F16)
        assert_close(y, *post.apply([("mul", keep), ("tanh",)], *exact))
        q = pn.softmax(x, axis, dst_quant=pn.Quant(1 / 255), dtype=U8)
        assert_close(widen(q), 255 * exact[0], 0.501)


@both
@either_axis
def test_gradients(rng, name, axis):
    for length in (1, 7, 49, 1100):
        y = check(name, along(axis, sample(rng, (11, length))), axis=axis)
        Call(f"{name}_backward", {"dy": sample(rng, y.shape), "y": y, "axis": axis}).check()


@slow
@both
@either_axis
def test_gradients_match_finite_differences(rng, name, axis):
    x, dy, direction = sample(rng, (3, 6, 13), F64)
    forward = lambda x: getattr(pn, name)(x, axis, scale=0.7)  # noqa: E731
    dx = getattr(pn, f"{name}_backward")(dy, forward(x), axis, scale=0.7)
    change = (forward(x + 1e-6 * direction) - forward(x - 1e-6 * direction)) / 2e-6
    assert (dx * direction).sum() == pytest.approx((dy * change).sum(), rel=1e-7)


@slow
def test_gradients_of_narrow_types(rng):
    y = pn.softmax(sample(rng, (9, 45), BF16))
    assert Call("softmax_backward", {"dy": sample(rng, y.shape), "y": y}).check()[0].dtype == BF16


def test_empty_arrays():
    for shape in ((0, 3), (3, 0)):
        assert (
            pn.softmax(x := np.ones(shape, F32)).shape == pn.softmax_backward(x, x).shape == shape
        )


X = np.ones((2, 3), F32)


@pytest.mark.parametrize(
    ("named", "options"),
    [
        ("axis", {"axis": 2}),
        ("axis", {"axis": (0, 1)}),
        ("scale", {"scale": np.nan}),
        ("scale", {"scale": np.inf}),
        ("mask", {"mask": np.ones(2)}),
        ("mask", {"mask": np.ones((1, 2, 3))}),
        ("mask", {"mask": ["a"] * 3}),
        ("dst_quant", {"dst_quant": "dynamic"}),
        ("dtype", {"dtype": F64}),
    ],
)
def test_bad_arguments(named, options):
    assert_refused(pn.softmax, named, X, out=np.zeros_like(X), **options)


def test_bad_gradients():
    assert_refused(pn.softmax_backward, "dy", X[:1], X, out=np.zeros_like(X))
    assert_refused(pn.log_softmax_backward, "y must be of a float", X, X.astype(I8))
    assert_refused(pn.softmax, "axis", np.float32(1))


@both
@either_axis
@pytest.mark.parametrize("unbounded", [np.inf, -np.inf, np.nan])
def test_a_dropped_entry_counts_for_nothing_in_a_gradient(rng, name, axis, unbounded):
    """As for an entropy, whose derivative is infinite where a probability is 0."""
    x, dy = (along(axis, each) for each in sample(rng, (2, 3, 37)))
    mask, backward = along(axis, rng.random((3, 37))) < 0.7, getattr(pn, f"{name}_backward")
    y = getattr(pn, name)(x, axis, mask=mask)
    expected = backward(np.where(mask, dy, 0), y, axis)
    got = backward(np.where(mask, dy, unbounded), y, axis)
    np.testing.assert_allclose(got, expected, atol=1e-5)


@pytest.mark.parametrize("function", [pn.softmax, pn.log_softmax])
def test_a_mask_of_integers_is_refused(function):
    x, mask = np.zeros(4, F32), np.int64([1, 1, 0, 0])
    for given in (mask, mask.tolist(), mask * -10_000, np.uint8(mask), 0):
        assert_refused(function, r"mask\.astype\(bool\)", x, mask=given, out=np.ones(4, F32))
