"""A user's own formulas and `@njit` loops get the speed of the built-in ones."""

from __future__ import annotations

import numba
import numpy as np
import pytest

import primnorm as pn


@pytest.mark.parametrize("rows", [16, 512])
def test_a_custom_silu_keeps_up(target, rows):
    x = np.random.default_rng(0).standard_normal((rows, 1536), np.float32)
    out, custom = np.empty_like(x), pn.post.custom(lambda t: t / (1 + np.exp(-t)))
    np.testing.assert_allclose(pn.apply(x, custom), pn.apply(x, "silu"), rtol=1e-5)
    ratio = target.speedup(
        lambda: pn.apply(x, "silu", out=out), lambda: pn.apply(x, custom, out=out), turns=9
    )
    target.at_most(1.2, ratio, f"SiLU of {rows}×1536: time of a custom step over the built-in")


@numba.njit
def with_primnorm(x, weight, bias, y):
    for row in range(len(x)):
        pn.layer_norm(x[row], weight, bias, out=y[row])


def two_passes(x, weight, bias, y):
    count = np.float32(x.shape[1])
    for row in range(len(x)):
        mean = variance = np.float32(0)
        for value in x[row]:
            mean += value
        mean /= count
        for value in x[row]:
            variance += (value - mean) * (value - mean)
        scale = np.float32(1 / np.sqrt(variance / count + 1e-5))
        for i in range(x.shape[1]):
            y[row, i] = (x[row, i] - mean) * scale * weight[i] + bias[i]


def test_layer_norm_in_a_users_loop(target):
    x, y, expected = np.random.default_rng(0).standard_normal((3, 64, 768), np.float32)
    weight, bias, plain = x[0].copy(), x[1].copy(), numba.njit(two_passes)
    with_primnorm(x, weight, bias, y)
    plain(x, weight, bias, expected)
    np.testing.assert_allclose(y, expected, atol=1e-4)
    speedup = target.speedup(
        lambda: with_primnorm(x, weight, bias, y), lambda: plain(x, weight, bias, y)
    )
    target.at_least(2, speedup, "layer norm of a row of 768 in @njit: speedup over a plain loop")
