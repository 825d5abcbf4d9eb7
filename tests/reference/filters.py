"""Filters, medians and modes in plain NumPy and float64. Spatial axes are given by number."""

import warnings

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def each_axis(value, count):
    return list(value) if isinstance(value, tuple | list) else [value] * count


def padded(x, axis, sides, mode, fill=0):
    widths = [sides if each == axis % x.ndim else (0, 0) for each in range(x.ndim)]
    return np.pad(x, widths, mode) if mode else np.pad(x, widths, constant_values=fill)


def correlate(x, weights, axes, modes):
    y = x.astype(np.result_type(x, np.float64))
    for axis, own, mode in zip(axes, weights, each_axis(modes, len(axes)), strict=True):
        own = np.ones(1) if own is None else np.asarray(own, np.float64)
        around = padded(y, axis, (len(own) // 2, (len(own) - 1) // 2), mode)
        y = (sliding_window_view(around, len(own), axis) * own).sum(-1)
    return y


def bell(sigma, truncate):
    radius = int(truncate * sigma + 0.5)
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / (sigma or 1)) ** 2)
    return weights / weights.sum()


@np.errstate(invalid="ignore")
def gaussian(x, sigma, axes, modes, skip_nan=False, truncate=4):
    weights, is_nan = [bell(each, truncate) for each in each_axis(sigma, len(axes))], x != x
    if not skip_nan:
        return correlate(x, weights, axes, modes)
    total, weight = (correlate(a, weights, axes, modes) for a in (np.where(is_nan, 0, x), ~is_nan))
    return total / weight


def windows(x, axes, shape, kernel, stride, padding, dilation, modes):
    """For a result of this shape: its windows along a last axis, and which elements are real."""
    options = (each_axis(each, len(axes)) for each in (kernel, stride, padding, dilation, modes))
    both = [x, np.ones(x.shape, bool)]
    axes = [axis % x.ndim for axis in axes]
    for axis, taps, step, sides, gap, mode in zip(axes, *options, strict=True):
        before, after = each_axis(sides, 2)
        places = np.arange(shape[axis])[:, None] * step + np.arange(taps) * gap
        around = (
            padded(padded(a, axis, (before, after), mode), axis, (0, step), None) for a in both
        )
        both = [np.moveaxis(np.take(a, places, axis), axis + 1, -1) for a in around]
    return [each.reshape(*shape, -1) for each in both]


def median(values, is_real, skip_nan=False):
    values = values.astype(np.result_type(values, np.float64))
    with warnings.catch_warnings(action="ignore"):
        middle = np.nanmedian(np.where(is_real, values, np.nan), -1)
    return middle if skip_nan else np.where((np.isnan(values) & is_real).any(-1), np.nan, middle)


def mode(values, is_real):
    best, most = np.zeros(values.shape[:-1], values.dtype), np.zeros(values.shape[:-1], int)
    for label in np.unique(values):
        count = ((values == label) & is_real).sum(-1)
        best, most = np.where(count > most, label, best), np.maximum(count, most)
    return best
