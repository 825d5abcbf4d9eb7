"""`add_layer_norm` and `add_rms_norm`: the sum, and the norm of that sum as it was stored."""

import numpy as np
import pytest

import primnorm as pn
from tests.reference.narrowing import narrow, widen
from tests.support import (
    BF16,
    F16,
    F32,
    F64,
    I8,
    NormCase,
    Scaling,
    assert_same,
    assert_stats,
    sample,
)


def check_add_norm(rng, case, x, residual, sum_dtype=F32, steps=(), dst=None, **options):
    weight, bias = case.parameters(rng)
    expected_sum = narrow(widen(x) + widen(residual), sum_dtype)
    keywords = case.keywords(steps, dst=dst, return_stats=True, **case.sets, **options)
    y, h, stats = getattr(pn, f"add_{case.kind}_norm")(x, residual, weight, bias, **keywords)
    assert_same(h, expected_sum)
    assert y.dtype == options.get("dtype", x.dtype)
    exact = case.reference.forward(h, weight, bias)
    case.assert_stored(y, exact.y, (1e-10 if y.dtype == F64 else 4e-6) * exact.size, steps, dst)
    assert_stats(stats, exact.mean, exact.var, case.reference.count)
    return y, h


@pytest.mark.parametrize("kind", ["layer", "rms"])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((7, 3), -1), ((5, 77), -1), ((400, 768), -1), ((1, 300_001), -1), ((2, 19, 35), 1)],
    ids=str,
)
def test_shapes(rng, kind, shape, axis):
    check_add_norm(rng, NormCase(kind, shape, axis=axis), sample(rng, shape), sample(rng, shape))


@pytest.mark.parametrize(
    ("kind", "x_dtype", "residual_dtype", "sum_dtype"),
    [
        ("layer", BF16, BF16, BF16),
        ("rms", BF16, F32, F32),
        ("rms", F16, BF16, F32),
        ("layer", F32, F64, F64),
    ],
)
def test_the_dtype_of_the_sum(rng, kind, x_dtype, residual_dtype, sum_dtype):
    x, residual = sample(rng, (5, 77), x_dtype), sample(rng, (5, 77), residual_dtype)
    check_add_norm(rng, NormCase(kind, x.shape), x, residual, sum_dtype)


def test_the_norm_sees_the_rounding_of_a_narrow_sum_out(rng):
    x, residual = (sample(rng, (2, 5, 77), F16)).astype(F32)
    sum_out = np.empty(x.shape, BF16)
    _, h = check_add_norm(rng, NormCase("layer", x.shape), x, residual, BF16, sum_out=sum_out)
    assert h is sum_out


@pytest.mark.parametrize("kind", ["layer", "rms"])
@pytest.mark.parametrize("sum_into", [0, 1])
def test_both_results_may_replace_the_inputs(rng, kind, sum_into):
    inputs = [sample(rng, (5, 77)), sample(rng, (5, 77)) + 1e4]
    targets = {"sum_out": inputs[sum_into], "out": inputs[1 - sum_into]}
    y, h = check_add_norm(rng, NormCase(kind, (5, 77)), *inputs, **targets)
    assert y is targets["out"]
    assert h is targets["sum_out"]


def test_post_ops_and_quantization_apply_only_to_the_norm(rng):
    x, residual = sample(rng, (2, 5, 77))
    options = {"steps": [("silu",)], "dst": Scaling(0.0625, -100), "dtype": I8}
    check_add_norm(rng, NormCase("rms", x.shape), x, residual, **options)


def test_given_statistics_and_no_stats_in_the_result(rng):
    x, residual = sample(rng, (2, 5, 77))
    case = NormCase("layer", x.shape)
    given = case.statistics(rng)
    y, h = pn.add_layer_norm(x, residual, **given)
    assert_same(h, x + residual)
    exact = case.reference.forward(h, **given)
    case.assert_stored(y, exact.y, 4e-6 * exact.size)
