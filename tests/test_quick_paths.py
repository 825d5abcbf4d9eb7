"""Ordinary data takes quick paths. These tests cross to the careful ones, within an array."""

import numpy as np
import pytest

import primnorm as pn
from tests.reference import post
from tests.reference.narrowing import narrow
from tests.safety.calls import Call
from tests.support import (
    BF16,
    F32,
    I8,
    U8,
    NormCase,
    assert_close,
    assert_same,
    assert_same_bits,
    assert_same_for_any_thread_count,
    sample,
    slow_but_for,
)
from tests.test_norm_backward import check_backward

CASES = [
    NormCase("layer", (37, 77)),
    NormCase("batch", (3, 37, 9, 11)),
    NormCase("batch", (3, 37, 9, 11), "nhwc"),
    NormCase("batch", (3, 37, 9, 11), "nChw8c"),
    NormCase("group", (5, 24, 9, 11), "nhwc", groups=8),
    NormCase("layer", (2, 50, 21), axis=1),
]
each_case = pytest.mark.parametrize("case", slow_but_for(CASES[:2], CASES), ids=repr)

# In deviations. A mean within 8 of them is ordinary.
MEANS = 0, 3, 7.9, 7.999999, 8, 8.000001, -8.1, 1e4, -7.5


def with_statistics(rng, case, means, spreads):
    """Data whose sets take turns with these means, in deviations, and these deviations."""
    view, reduced = case.reference.view, case.reference.reduced
    noise = rng.standard_normal(view)
    noise = (noise - noise.mean(reduced, keepdims=True)) / noise.std(reduced, keepdims=True)
    shape = [1 if axis in reduced else size for axis, size in enumerate(view)]
    data = (noise + np.resize(means, shape)) * np.resize(spreads, shape)
    return data.reshape(case.shape).astype(F32)


@each_case
def test_means_on_both_sides_of_ordinary(rng, case):
    x, parameters = with_statistics(rng, case, MEANS, [1, 0.01]), case.parameters(rng)
    _, stats = case.check(x, *parameters, return_stats=True)
    check_backward(case, sample(rng, case.shape), x, *parameters, stats=stats)


@each_case
def test_spreads_and_weights_on_both_sides_of_ordinary(rng, case):
    x = with_statistics(rng, case, [0, 5, -7], [1, 5e-19, 2e-18, 1e-22, 1e18, 2e19, 1e-3])
    weight, bias = case.parameters(rng)
    weight *= np.resize(np.float32([1, 0, 1e-18, 1e-30, 1e18, 1e30]), weight.shape)
    case.check(x, weight, bias * weight, eps=0, return_stats=True)


@each_case
def test_gradients_on_both_sides_of_ordinary(rng, case):
    """Without centering, the factor of x in dx would overflow or underflow for some of them."""
    x = with_statistics(rng, case, [0, 5], [1, 1e-10, 1e10])
    for size in (1e-20, 1e20):
        check_backward(case, sample(rng, case.shape) * size, x, None, None, eps=0)


@each_case
def test_an_extreme_set_changes_no_bit_of_an_ordinary_one(rng, case):
    dy, parameters = sample(rng, case.shape), case.parameters(rng)
    ordinary, mixed = (
        with_statistics(np.random.default_rng(1), case, means, 1) for means in ([2], [2, 2, 1e4])
    )
    is_same = ordinary == mixed
    assert is_same.any() and not is_same.all()

    def results(x):
        dx = case.read(case.backward(dy, x, *parameters).dx, case.shape)
        return case.forward(x, *parameters)[0], dx

    for got, expected in zip(results(mixed), results(ordinary), strict=True):
        assert_same_bits(got[is_same], expected[is_same])


@each_case
def test_the_backward_mask_is_the_forwards_on_both_sides(rng, case):
    """Many results are within a rounding of 0, where two formulas would disagree."""
    x, weight = with_statistics(rng, case, MEANS, 1), np.abs(case.parameters(rng)[0])
    view, reduced = case.reference.view, case.reference.reduced
    at_mean = rng.random(view) < 0.5
    mean = x.reshape(view).mean(reduced, np.float64, keepdims=True, where=~at_mean)
    x = np.where(at_mean, mean, x.reshape(view)).reshape(case.shape).astype(F32)
    y, stats = case.forward(x, weight, steps=[("relu",)], return_stats=True)
    steps, ones = [("add", np.zeros_like(x)), ("relu",)], np.ones_like(x)
    for given in (stats, None):
        _, (mask,) = case.backward(
            ones, x, weight, None, steps=steps, stats=given, return_operand_grads=True
        )
        assert_same(case.read(mask, case.shape), (y > 0).astype(F32))


@pytest.mark.slow
def test_which_thread_finds_an_extreme_channel_does_not_matter(rng):
    case = NormCase("batch", (4, 200, 30, 31))
    x, dy = with_statistics(rng, case, [1] * 150 + [1e4], 1), sample(rng, case.shape)
    parameters = case.parameters(rng)
    assert_same_for_any_thread_count(
        lambda: (case.forward(x, *parameters)[0], *case.backward(dy, x, *parameters))
    )


def test_planes_on_both_sides_of_short(rng):
    for length in (*range(1, 35), 63, 64, 65, 127, 128, 129, 255, 256, 257, 300):
        case = NormCase("batch", (2, 3, 1, length))
        x, parameters, given = sample(rng, case.shape), case.parameters(rng), case.statistics(rng)
        y, _ = case.check(x, *parameters, **given)
        assert_same_bits(
            pn.batch_norm(x, weight=parameters[0], bias=parameters[1], out=x, **given), y
        )


def test_softmax_on_both_sides_of_short(rng):
    for length in (31, 32, 33, 63, 64, 65, 127, 128, 129):
        x, dy = 5 * sample(rng, (2, 11, length))
        y = Call("softmax", {"x": x}).check()[0]
        Call("softmax_backward", {"dy": dy, "y": y}).check()


@pytest.mark.parametrize("dtype", [BF16, I8, U8], ids=str)
def test_one_special_value_among_ordinary_ones(rng, dtype):
    """A vector is narrowed the quick way unless one of its lanes is NaN or huge."""
    full_payloads = np.uint32([0x7FFFFFFF, 0xFFFFFFFF]).view(F32)
    ordinary = 50 * sample(rng, (200,))
    for special in (*full_payloads, np.inf, -np.inf, 2.0**31, -(2.0**31), -(2.0**30), 3e38, 4e4):
        for place in range(0, len(ordinary), 7):
            x = ordinary.copy()
            x[place] = special
            assert_same(pn.cast(x, dtype), narrow(x, dtype))


def test_one_negative_variance_anywhere_is_found():
    x, mean = np.ones((2, 21), F32), np.zeros(21, F32)
    for channel in range(21):
        var = np.ones(21, F32)
        pn.batch_norm(x, mean=mean, var=var)
        var[channel] = -1
        with pytest.raises(ValueError, match="negative"):
            pn.batch_norm(x, mean=mean, var=var)


@pytest.mark.slow
def test_several_summed_operand_gradients_in_place(rng):
    """The last sum also stores dx, over dy, which the earlier sums need."""
    x, dy = sample(rng, (2, 37, 70))
    operands = sample(rng, (70,)), sample(rng, x.shape), sample(rng, (37, 1))
    steps = [("add", operands[0]), ("tanh",), ("mul", operands[1]), ("mul", operands[2])]
    exact, size, terms = post.backward(steps, x, dy)
    made = [getattr(pn.post, name)(*arguments) for name, *arguments in steps]
    dx, gradients = pn.apply_backward(dy, x, made, return_operand_grads=True, out=dy)
    assert_close(dx, exact, 1e-5 * size)
    for got, own, operand in zip(gradients, terms, operands, strict=True):
        exact, size = (post.summed_to(each, operand.shape) for each in own)
        assert_close(got, exact, 1e-5 * size)
