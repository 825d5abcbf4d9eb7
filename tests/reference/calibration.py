"""Computed scales, cell by cell, in the arithmetic that the manual promises."""

import ml_dtypes
import numpy as np

from tests.reference.narrowing import along, limits, narrow, widen


def _as_tuple(value):
    return tuple(np.atleast_1d(value).tolist())


def _blocks(axis, block_size):
    axes = _as_tuple(-1 if axis is None else axis)
    return zip(axes, np.broadcast_to(block_size, len(axes)).tolist(), strict=True)


def expand(values, shape, axis=None, block_size=None):
    """Scales or zero points, so that they broadcast against an array of `shape`."""
    if block_size is None or np.size(values) == 1:
        return along(values, _as_tuple(axis), len(shape))
    for each, size in _blocks(axis, block_size):
        values = np.take(values, np.arange(shape[each]) // size, each)
    return values


def per_cell(ufunc, x, axis=None, block_size=None):
    if block_size is None:
        kept = () if axis is None else _as_tuple(axis)
        moved = np.moveaxis(x, kept, range(len(kept)))
        return ufunc.reduce(moved, tuple(range(len(kept), x.ndim)))
    for each, size in _blocks(axis, block_size):
        x = ufunc.reduceat(x, range(0, x.shape[each], size), each)
    return x


@np.errstate(all="ignore")
def calibrate(
    x, dtype="int8", axis=None, block_size=None, symmetric=True, scale_dtype=None, full_range=False
):
    """The scale and the zero point."""
    real = np.float64 if x.dtype == np.float64 else np.float32
    x = widen(x).astype(real)
    x = np.where(np.isfinite(x), x, real(0))
    low = np.minimum(per_cell(np.minimum, x, axis, block_size), 0)
    high = np.maximum(per_cell(np.maximum, x, axis, block_size), 0)
    (qmin, qmax), largest = limits(dtype), np.maximum(-low, high)
    if scale_dtype == "float8_e8m0fnu":
        exponent = np.where(largest > 0, np.frexp(largest)[1] - np.frexp(qmax)[1], -127)
        return np.ldexp(1.0, np.clip(exponent, -127, 127)).astype(real), 0
    scale = largest / real(qmax) if symmetric else (high - low) / real(qmax - qmin)
    if full_range:
        scale = largest / real(-qmin)
    if scale_dtype is not None:
        scale = narrow(scale, scale_dtype, saturate=True).astype(real)
    types = {np.dtype(real), np.dtype(scale_dtype or real)}
    least = max(float(ml_dtypes.finfo(each).smallest_subnormal) for each in types)
    has_range = (largest > 0) & (qmax <= np.finfo(real).max)
    scale = np.where(scale == 0, np.where(has_range, real(least), real(1)), scale)
    if full_range:
        is_largest = abs(x) == expand(largest, x.shape, axis, block_size)
        keys = np.where(is_largest, 2 * np.arange(x.size).reshape(x.shape) + (x < 0), 2 * x.size)
        is_positive = (per_cell(np.minimum, keys, axis, block_size) % 2 == 0) & (largest > 0)
        return np.where(is_positive, -scale, scale), 0
    zero_point = widen(narrow(real(qmin) - low / scale, dtype)).astype(np.int64)
    return scale, 0 if symmetric else zero_point


def pack_bits(q, width):
    bits = np.unpackbits(np.ravel(q).view(np.uint8)[:, None], axis=1, bitorder="little")
    return np.packbits(bits[:, :width].ravel(), bitorder="little")
