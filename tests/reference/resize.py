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
    """The result, and the largest magnitude in each window. Only NaN may be not finite."""
    x, matrices = widen(x), _matrices(x.shape[2:], size, options)
    is_nan, largest = np.isnan(x), np.nan_to_num(abs(x))
    for axis, weights in enumerate(matrices, 2):
        rows = [largest.compress(row != 0, axis).max(axis, initial=0) for row in weights]
        largest = np.stack(rows, axis)
    has_nan = _applied([abs(each) for each in matrices], 1.0 * is_nan) > 0
    return np.where(has_nan, np.nan, _applied(matrices, np.where(is_nan, 0, x))), largest


def resize_backward(dy, shape, **options):
    """dx, and the sum of its terms' magnitudes."""
    dy, matrices = widen(dy), [each.T for each in _matrices(shape[2:], dy.shape[2:], options)]
    return _applied(matrices, dy), _applied([abs(each) for each in matrices], abs(dy))
