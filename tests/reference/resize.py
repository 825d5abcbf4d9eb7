"""Resizing as one matrix for each axis, in float64, on logical (N, C, spatial...) arrays."""

import numpy as np

from tests.reference.narrowing import widen

RADII = {"linear": 1, "cubic": 2, "lanczos": 3}


def _filter(method, x, a):
    x = abs(x)
    if method == "linear":
        values = 1 - x
    elif method == "cubic":
        near, far = np.polyval([a + 2, -a - 3, 0, 1], x), np.polyval([a, -5 * a, 8 * a, -4 * a], x)
        values = np.where(x < 1, near, far)
    else:
        values = np.sinc(x) * np.sinc(x / 3)
    is_root = (abs(x - np.rint(x)) < 1e-11) & (x > 0.5)
    return np.where((x < RADII[method]) & ~is_root, values, 0)


def matrix(inputs, outputs, method="linear", antialias=True, align_corners=False):
    """The weights, shaped (outputs, inputs)."""
    o = np.arange(outputs)[:, None]
    if method == "nearest":
        return 1.0 * (np.arange(inputs) == (2 * o + 1) * inputs // (2 * outputs))
    centres = (o + 0.5) * inputs / outputs - 0.5
    if align_corners:
        centres = o * (inputs - 1) / max(outputs - 1, 1)
    if antialias:
        weights = _filter(method, (np.arange(inputs) - centres) / max(inputs / outputs, 1), -0.5)
        return weights / weights.sum(axis=1, keepdims=True)
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    weights = np.zeros((outputs, inputs))
    np.add.at(weights, (o, taps.clip(0, inputs - 1)), _filter(method, taps - centres, -0.75))
    return weights


def _applied(matrices, x):
    for axis, weights in enumerate(matrices, x.ndim - len(matrices)):
        x = np.moveaxis(np.moveaxis(x, axis, -1) @ weights.T, -1, axis)
    return x


def _matrices(inputs, outputs, options):
    return [matrix(n, m, **options) for n, m in zip(inputs, outputs, strict=True)]


def resize(x, size, **options):
    """The result, and the largest finite magnitude in each window."""
    x, matrices = widen(x), _matrices(x.shape[2:], size, options)
    finite = np.where(np.isfinite(x), x, 0)
    largest = abs(finite)
    for axis, weights in enumerate(matrices, 2):
        rows = [largest.compress(row != 0, axis).max(axis, initial=0) for row in weights]
        largest = np.stack(rows, axis)
    # What is not finite reaches only the results that give it a weight, and takes that one's sign.
    signs, reach = [np.sign(each) for each in matrices], [1.0 * (each != 0) for each in matrices]
    has_nan, infinities = (_applied(reach, 1.0 * test(x)) for test in (np.isnan, np.isinf))
    balance = _applied(signs, np.where(np.isinf(x), np.sign(x), 0))
    y = np.where(infinities > 0, np.copysign(np.inf, balance), _applied(matrices, finite))
    return np.where((has_nan > 0) | (abs(balance) < infinities), np.nan, y), largest


def resize_backward(dy, shape, **options):
    """dx, and the sum of its terms' magnitudes."""
    dy, matrices = widen(dy), [each.T for each in _matrices(shape[2:], dy.shape[2:], options)]
    return _applied(matrices, dy), _applied([abs(each) for each in matrices], abs(dy))
