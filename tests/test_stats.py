"""`moments`, and what can be done with `Stats`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import primnorm as pn
from tests.reference.narrowing import widen
from tests.support import (
    BF16,
    F32,
    F64,
    U8,
    NormCase,
    assert_refused,
    assert_same,
    assert_stats,
    sample,
)


def assert_moments(stats, x, axis):
    mean = widen(x).mean(axis)
    assert_stats(stats, mean, widen(x).var(axis), x.size // mean.size)


@pytest.mark.parametrize("axis", [None, 0, 1, -1, (0, 2), (2, 1), (0, 1, 2)], ids=str)
@pytest.mark.parametrize("shape", [(4, 19, 37), (70, 90, 101)], ids=str)
def test_moments_over_any_axes(rng, shape, axis):
    x = sample(rng, shape) + 1e4
    assert_moments(pn.moments(x, axis), x, axis)
    assert_moments(pn.moments(x.T, axis), x.T, axis)


@pytest.mark.parametrize("dtype", [F64, BF16, U8])
def test_moments_of_other_dtypes(rng, dtype):
    x = sample(rng, (50, 77), dtype)
    assert_moments(pn.moments(x), x, None)


def test_stats_is_not_a_tuple():
    stats = pn.Stats(np.float32([1, 2]), np.float32([3, 4]), 5)
    assert not isinstance(stats, tuple)
    assert (stats.count, stats.fixed) == (5, False)
    assert_same(stats.mean, np.float64([1, 2]))
    assert_same(stats.var, np.float64([3, 4]))


@pytest.mark.parametrize("kind", ["layer", "rms", "batch", "instance"])
def test_given_statistics_come_back_fixed(rng, kind):
    case = NormCase(kind, (3, 4, 20))
    given = case.statistics(rng)
    _, stats = case.check(
        sample(rng, case.shape), *case.parameters(rng), return_stats=True, **given
    )
    assert stats.fixed
    assert (stats.mean is None) == (kind == "rms")
    for name, values in given.items():
        assert_same(getattr(stats, name), widen(values))


@pytest.mark.parametrize("split", [0, 1, 30, 100])
def test_merge_gives_the_statistics_of_all_the_data(rng, split):
    x = sample(rng, (100, 19)) + np.linspace(1e6, 1e6 + 50, 100, dtype=F32)[:, None]
    assert_moments(pn.moments(x[:split], 0).merge(pn.moments(x[split:], 0)), x, 0)


def test_merge_of_mean_squares(rng):
    x = sample(rng, (5, 77))
    left, right = (pn.rms_norm(part, return_stats=True)[1] for part in np.split(x, [20], axis=1))
    assert_stats(left.merge(right), None, (widen(x) ** 2).mean(axis=1), 77)


def test_merge_of_nothing_is_nothing():
    nothing = pn.Stats(np.zeros(3), np.zeros(3), 0)
    assert_stats(nothing.merge(nothing), np.zeros(3), np.zeros(3), 0)


def test_merge_refuses_fixed_or_unlike_statistics():
    ones = np.ones(3)
    free, fixed = pn.Stats(ones, ones, 4), pn.Stats(ones, ones, 4, fixed=True)
    assert_refused(free.merge, "fixed", fixed)
    assert_refused(fixed.merge, "fixed", free)
    assert_refused(free.merge, "other|shape", pn.Stats(ones[:2], ones[:2], 4))
    assert_refused(free.merge, "other|mean", pn.Stats(None, ones, 4))


@pytest.mark.parametrize("kind", ["batch", "instance"])
def test_update_running_follows_torch(rng, torch, kind):
    running = [np.zeros(6, F32), np.ones(6, F32)]
    expected = [torch.tensor(values) for values in running]
    peer = getattr(torch.nn.functional, f"{kind}_norm")
    for _ in range(3):
        x = sample(rng, (4, 6, 5))
        getattr(pn, f"{kind}_norm")(x, return_stats=True)[1].update_running(*running)
        peer(torch.tensor(x), *expected, None, None, True)
    assert_allclose(running, [values.numpy() for values in expected], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("unbiased", "var"), [(True, 3.75), (False, 3)])
def test_update_running_with_a_momentum(unbiased, var):
    running_mean, running_var = np.float32([4]), np.array([1], BF16)
    stats = pn.Stats(np.float64([8]), np.float64([9]), 4)
    stats.update_running(running_mean, running_var, momentum=0.25, unbiased=unbiased)
    assert (running_mean[0], running_var[0]) == (5, var)


def test_update_running_with_too_few_values():
    running = np.full((2, 3), 7, F32)
    pn.Stats(np.zeros(3), np.zeros(3), 0).update_running(*running)
    single = pn.Stats(np.ones(3), np.zeros(3), 1)
    assert_refused(single.update_running, "unbiased", *running)
    assert (running == 7).all()
    single.update_running(*running, momentum=1, unbiased=False)
    assert running.tolist() == [[1, 1, 1], [0, 0, 0]]


def test_update_running_checks_both_arrays_before_it_writes():
    running_mean = np.zeros(3)
    update = pn.Stats(np.ones(3), np.ones(3), 4).update_running
    assert_refused(update, "running_var", running_mean, np.ones(4))
    assert not running_mean.any()


def test_std_is_the_root_of_the_variance():
    np.testing.assert_array_equal(pn.Stats([1, 2], [4, 0], 5).std, [2, 0])
    assert pn.moments([1.0, 5.0]).std == 2
