"""The accuracy of the norms on hard data, and the reproducibility of their bits."""

import numpy as np
import pytest

import primnorm as pn
from tests.support import (
    BF16,
    F16,
    F32,
    F64,
    NormCase,
    assert_same,
    assert_same_bits,
    assert_same_for_any_thread_count,
    sample,
)

SMALL = [
    NormCase("layer", (6, 77)),
    NormCase("layer", (3, 2051)),
    NormCase("layer", (2, 50, 21), axis=1),
    NormCase("rms", (6, 77)),
    NormCase("rms", (2, 50, 21), axis=1),
    NormCase("batch", (3, 5, 9, 11)),
    NormCase("batch", (3, 3, 9, 11), "nhwc"),
    NormCase("batch", (3, 19, 9, 11), "nhwc"),
    NormCase("batch", (3, 19, 9, 11), "nChw8c"),
    NormCase("group", (2, 18, 9, 11), groups=3),
    NormCase("group", (2, 18, 9, 11), "nhwc", groups=3),
    NormCase("group", (2, 18, 9, 11), "nChw16c", groups=3),
    NormCase("instance", (2, 19, 9, 11), "nhwc"),
]
LARGE = [
    NormCase("layer", (1, 1_000_003)),
    NormCase("rms", (1, 1_000_003)),
    NormCase("layer", (700, 771)),
    NormCase("layer", (30_011, 19), axis=0),
    NormCase("batch", (5, 2, 300, 301)),
    NormCase("batch", (2, 3, 300, 301), "nhwc"),
    NormCase("batch", (3, 19, 100, 101), "nChw8c"),
    NormCase("group", (1, 40, 120, 121), "nhwc", groups=2),
]
CENTRED = [case for case in SMALL if case.kind != "rms"]

# Each turns standard normal noise into hard data, and comes with its eps.
HARD_DATA = {
    "mean of 1e4": (lambda noise: 1e4 + noise, 1e-5),
    "spread of a few ulps": (lambda noise: -1e7 + noise, 1e-5),
    "mean of 1e30": (lambda noise: 1e30 + 1e25 * noise, 1e-5),
    "squares overflow": (lambda noise: 1e20 * noise, 1e-5),
    "differences overflow": (lambda noise: np.where(noise > 1, -3e38, 3e38 + 1e36 * noise), 1e-5),
    "squares underflow": (lambda noise: 1e-30 * noise, 0),
    "squares are subnormal": (lambda noise: 1e-21 * noise, 0),
    "subnormal": (lambda noise: 1e-41 * noise, 0),
    "spread below eps": (lambda noise: 1 + 1e-5 * noise, 1e-5),
    "heavy tails": (lambda noise: noise**9, 1e-5),
}


@pytest.mark.parametrize("data", HARD_DATA)
@pytest.mark.parametrize("case", SMALL, ids=repr)
def test_hard_data(rng, case, data):
    make, eps = HARD_DATA[data]
    x = make(rng.standard_normal(case.shape)).astype(F32)
    case.check(x, *case.parameters(rng), eps=eps, return_stats=True)


@pytest.mark.parametrize("data", ["mean of 1e4", "squares overflow"])
@pytest.mark.parametrize("case", LARGE, ids=repr)
def test_hard_data_in_long_sums(rng, case, data):
    x = HARD_DATA[data][0](rng.standard_normal(case.shape)).astype(F32)
    case.check(x, *case.parameters(rng), return_stats=True)


@pytest.mark.parametrize("case", SMALL + LARGE, ids=repr)
def test_the_first_element_is_no_guide_to_the_mean(rng, case):
    x, view, reduced = sample(rng, case.shape) + 1e4, case.reference.view, case.reference.reduced
    x.reshape(view)[tuple(0 if a in reduced else slice(None) for a in range(len(view)))] = 0
    case.check(x, *case.parameters(rng), return_stats=True)


@pytest.mark.parametrize("case", LARGE, ids=repr)
def test_a_drifting_mean(rng, case):
    x = sample(rng, case.shape)
    x += np.linspace(0, 1e4, x.size, dtype=F32).reshape(x.shape)
    case.check(x, *case.parameters(rng), return_stats=True)


@pytest.mark.parametrize("mean", [1e4, 1e9])
@pytest.mark.parametrize("case", [SMALL[0], SMALL[5], SMALL[7]], ids=repr)
def test_float64_with_a_huge_mean(rng, case, mean):
    case.check(mean + rng.standard_normal(case.shape), *case.parameters(rng, F64))


@pytest.mark.parametrize("case", CENTRED, ids=repr)
def test_a_given_float64_mean_is_used_in_full(rng, case):
    x = (1e6 + rng.standard_normal(case.shape)).astype(F32)
    mean = 1e6 + rng.uniform(-1, 1, case.stats_shape)
    case.check(x, *case.parameters(rng), mean=mean, var=np.ones(case.stats_shape))


@pytest.mark.parametrize("value", [0, 0.1, -12345.678, 1e-40, 3e38])
@pytest.mark.parametrize("case", [*CENTRED, LARGE[0], LARGE[5]], ids=repr)
def test_constant_data_gives_exactly_the_bias(rng, case, value):
    weight, bias = case.parameters(rng)
    y, _ = case.forward(np.full(case.shape, value, F32), weight, bias)
    assert_same(y, case.reference.forward(np.zeros(case.shape), weight, bias).y.astype(F32))


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("case", SMALL, ids=repr)
def test_a_nan_or_inf_spoils_only_its_own_set(rng, case, poison):
    clean, parameters = sample(rng, case.shape), case.parameters(rng)
    exact = case.reference.forward(clean, *parameters)
    for position in (0, rng.integers(clean.size), clean.size - 1):
        x, marked = clean.copy(), clean.copy()
        x.flat[position], marked.flat[position] = poison, np.nan
        spoiled = np.isnan(case.reference.forward(marked).y)
        y, _ = case.forward(x, *parameters)
        case.assert_stored(y[~spoiled], exact.y[~spoiled], 4e-6 * exact.size[~spoiled])
        assert np.isnan(y[spoiled]).all() if np.isnan(poison) else np.isnan(y.flat[position])


@pytest.mark.parametrize("case", LARGE, ids=repr)
def test_the_same_bits_for_any_thread_count(rng, case):
    x, dy = sample(rng, (2, *case.shape))
    parameters = case.parameters(rng)

    def forward_and_backward():
        y, stats = case.forward(x, *parameters, return_stats=True)
        statistics = [values for values in (stats.mean, stats.var) if values is not None]
        return y, *statistics, *case.backward(dy, x, *parameters)

    assert_same_for_any_thread_count(forward_and_backward)


@pytest.mark.parametrize(
    ("function", "dtype"),
    [(pn.layer_norm, F32), (pn.rms_norm, F32), (pn.layer_norm, F16), (pn.layer_norm, BF16)],
)
@pytest.mark.parametrize(
    ("rows", "length"),
    [(37, 3), (37, 8), (4001, 33), (37, 128), (403, 200), (403, 771), (5, 200_003)],
)
def test_a_row_has_the_same_bits_whatever_its_neighbours(rng, function, dtype, rows, length):
    x, (weight, bias) = sample(rng, (rows, length), dtype), sample(rng, (2, length))
    x[1], x[3] = x[1] + 1000, np.nan  # neighbours that may take a slower, more careful path
    together = function(x, weight, bias)
    for row in (0, 1, 2, 4, rows - 1):
        assert_same_bits(function(x[row].copy(), weight, bias), together[row])
    assert_same_bits(function(x[::2], weight, bias), together[::2])
