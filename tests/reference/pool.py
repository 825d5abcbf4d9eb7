"""Pooling as pad, window, reduce, on logical (N, C, spatial...) arrays.

What is padded and windowed is the plane of flat positions. That gives a table, shaped
(output spatial..., taps), of the position that each tap reads, or PADDING or OUTSIDE.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tests.reference import filters
from tests.reference.narrowing import widen

PADDING = -1  # counts in a divisor if the caller says so
OUTSIDE = -2  # a ceil_mode overhang, or the unused taps of a short adaptive window


class Maxima(NamedTuple):
    y: np.ndarray
    indices: np.ndarray
    taps: np.ndarray


def _padding_pairs(padding, sizes, spans, strides):
    if not isinstance(padding, str):
        columns = np.reshape(padding, (-1, 1)) if np.ndim(padding) < 2 else padding
        return np.broadcast_to(columns, (len(sizes), 2))
    needed = (-(-sizes // strides) - 1) * strides + spans - sizes
    total = np.maximum(needed, 0) * (padding == "same")
    return np.stack([total // 2, total - total // 2], axis=1)


def geometry(spatial, kernel, stride=None, padding=0, dilation=1, ceil_mode=False):
    """For each axis: the number of windows, their stride, dilation and span, and the padding."""
    rank, sizes = len(spatial), np.array(spatial)
    stride = kernel if stride is None else stride
    kernel, stride, dilation = (np.broadcast_to(v, rank) for v in (kernel, stride, dilation))
    spans = (kernel - 1) * dilation + 1
    pairs = _padding_pairs(padding, sizes, spans, stride)
    padded = sizes + pairs.sum(axis=1)
    counts = (padded - spans + ceil_mode * (stride - 1)) // stride + 1
    if ceil_mode:  # the last window has to start before the trailing padding
        counts -= (counts - 1) * stride >= sizes + pairs[:, 0]
    if counts.min() < 1:
        raise ValueError("no window")
    return counts, stride, dilation, spans, pairs


def windows(spatial, *window, **options):
    """The table of a sliding pool. Raises ValueError for no window, or one with no element."""
    counts, stride, dilation, spans, pairs = geometry(spatial, *window, **options)
    plane = np.pad(np.arange(math.prod(spatial)).reshape(spatial), pairs, constant_values=PADDING)
    plane = np.pad(plane, [(0, step) for step in stride], constant_values=OUTSIDE)
    starts = [slice(0, count * step, step) for count, step in zip(counts, stride, strict=True)]
    taps = [slice(None, None, step) for step in dilation]
    table = sliding_window_view(plane, spans)[(*starts, *taps)].reshape(*counts, -1)
    if (table.max(axis=-1) < 0).any():
        raise ValueError("a window holds no real element")
    return table


def padded(x, mode, kernel, stride=None, padding=0, dilation=1, **_):
    """Along the axes that have a mode; and the padding that is left for the others."""
    spans = (np.broadcast_to(kernel, x.ndim - 2) - 1) * dilation + 1
    pairs = _padding_pairs(
        padding, np.array(x.shape[2:]), spans, np.array(kernel if stride is None else stride)
    )
    modes = filters.each_axis(mode, x.ndim - 2)
    for axis, (sides, own) in enumerate(zip(pairs, modes, strict=True), 2):
        x = filters.padded(x, axis, sides, own) if own else x
    return x, [(0, 0) if own else tuple(sides) for sides, own in zip(pairs, modes, strict=True)]


def adaptive_windows(spatial, output_size):
    """The table of an adaptive pool: window i of n covers ⌊i*size/n⌋ to ⌈(i+1)*size/n⌉."""
    counts = np.broadcast_to(output_size, len(spatial))
    sizes, plane = np.array(spatial), np.arange(math.prod(spatial)).reshape(spatial)
    cells = [
        plane[tuple(map(slice, at * sizes // counts, -(-(at + 1) * sizes // counts)))].ravel()
        for at in map(np.array, np.ndindex(*counts))
    ]
    table = np.full((len(cells), max(map(len, cells))), OUTSIDE)
    for row, cell in zip(table, cells, strict=True):
        row[: len(cell)] = cell
    return table.reshape(*counts, -1)


def _gather(x, table, fill):
    planes = widen(x).reshape(*x.shape[:2], math.prod(x.shape[2:]))
    return np.where(table >= 0, planes[:, :, np.maximum(table, 0)], fill)


def _scatter(values, positions, shape):
    """Add each of `values` to its position in its own plane, dropping those on padding."""
    values, positions = np.broadcast_arrays(widen(values), positions)
    plane_starts = np.arange(math.prod(shape[:2])) * math.prod(shape[2:])
    targets = positions + plane_starts.reshape(*shape[:2], *[1] * (values.ndim - 2))
    real = positions >= 0
    return np.bincount(targets[real], np.float64(values[real]), math.prod(shape)).reshape(shape)


def _divisors(table, count_include_pad, divisor):
    return divisor or (table >= (PADDING if count_include_pad else 0)).sum(axis=-1)


def max_pool(x, table):
    values = _gather(x, table, -np.inf)
    y = values.max(axis=-1)
    taps = (((values == y[..., None]) | np.isnan(values)) & (table >= 0)).argmax(axis=-1)
    indices = np.take_along_axis(table[None, None], taps[..., None], axis=-1)[..., 0]
    return Maxima(y, indices, taps)


@np.errstate(invalid="ignore")
def avg_pool(x, table, count_include_pad=True, divisor=None):
    return _gather(x, table, 0).sum(axis=-1) / _divisors(table, count_include_pad, divisor)


@np.errstate(invalid="ignore", divide="ignore", over="ignore")
def reduce_present(kind, x, table, skip_nan=False, p=None):
    """The "max", "min", "avg", "sum" or "lp" of each window's real elements."""
    values = _gather(x, table, np.nan)
    present = ~np.isnan(values) if skip_nan else np.broadcast_to(table >= 0, values.shape)
    total, count = values.sum(axis=-1, where=present), present.sum(axis=-1)
    if kind in ("avg", "sum"):
        return total if kind == "sum" else total / count
    if kind == "lp":
        top = abs(values).max(axis=-1, where=present & np.isfinite(values), initial=1e-300)
        y = top * (abs(values / top[..., None]) ** p).sum(axis=-1, where=present) ** (1 / p)
    else:
        initial = np.inf if kind == "min" else -np.inf
        y = getattr(values, kind)(axis=-1, where=present, initial=initial)
    return np.where(count, y, np.nan)


def rank(kind, x, table, skip_nan=False):
    """The "median" or "mode" of each window's real elements."""
    values = _gather(x, table, 0)
    is_real = np.broadcast_to(table >= 0, values.shape)
    if kind == "mode":
        return filters.mode(values, is_real)
    return filters.median(values, is_real, skip_nan)


def max_pool_backward(dy, shape, indices):
    return _scatter(dy, indices, shape)


def avg_pool_backward(dy, shape, table, count_include_pad=True, divisor=None):
    shares = widen(dy) / _divisors(table, count_include_pad, divisor)
    return _scatter(shares[..., None], table, shape)


def count_present(x, table):
    return (~np.isnan(_gather(x, table, np.nan))).sum(axis=-1)


@np.errstate(invalid="ignore", divide="ignore", over="ignore")
def var_pool(x, table, ddof=0, skip_nan=False):
    """The variance, the mean and the largest magnitude of each window's real elements."""
    values = _gather(x, table, np.nan)
    present = ~np.isnan(values) if skip_nan else np.broadcast_to(table >= 0, values.shape)
    count = present.sum(axis=-1)
    pivot = np.nan_to_num(values.max(axis=-1, where=present, initial=-np.inf), posinf=0, neginf=0)
    shifted = values - pivot[..., None]
    mean = shifted.sum(axis=-1, where=present) / count
    squares = ((shifted - mean[..., None]) ** 2).sum(axis=-1, where=present)
    largest = abs(values).max(axis=-1, where=present, initial=0)
    return np.where(count > ddof, squares / (count - ddof), np.nan), mean + pivot, largest
