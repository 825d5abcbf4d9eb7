"""Computed scales, cell by cell, in the arithmetic that the manual promises."""

import ml_dtypes
import numpy as np

from tests.reference.narrowing import along, is_integer, limits, narrow, widen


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
    x,
    dtype="int8",
    axis=None,
    block_size=None,
    symmetric=True,
    scale_dtype=None,
    full_range=False,
    skip_nan=False,
):
    """The scale and the zero point."""
    cells, read_back_as = (axis, block_size), x.dtype if x.dtype.itemsize == 2 else None
    real = np.float64 if x.dtype == np.float64 else np.float32
    x = widen(x).astype(real)
    has_nan = per_cell(np.logical_or, np.isnan(x), *cells) & (not skip_nan)
    x = np.where(np.isfinite(x), x, real(0))
    low = np.minimum(per_cell(np.minimum, x, *cells), 0)
    high = np.maximum(per_cell(np.maximum, x, *cells), 0)
    (qmin, qmax), largest, zero_point = limits(dtype), np.maximum(-low, high), 0
    if scale_dtype == "float8_e8m0fnu":
        exponent = np.where(largest > 0, np.frexp(largest)[1] - np.frexp(qmax)[1], -127)
        scale = np.ldexp(1.0, np.clip(exponent, -127, 127)).astype(real)
    elif qmax > np.finfo(real).max:
        scale = np.ones_like(largest)
    elif symmetric:
        steps = -qmin if full_range else qmax
        scale = _rounded(largest / real(steps), largest, steps, scale_dtype)
        scale = _capped(scale, steps if scale_dtype is None else -qmin, read_back_as)
    else:
        steps = real(qmax - qmin)
        scale = np.where(np.isinf(high - low), high / steps - low / steps, (high - low) / steps)
        scale = _rounded(scale, high - low, steps, scale_dtype)
        zero_point = widen(narrow(real(qmin) - low / scale, dtype)).astype(np.int64)
        scale = _capped(scale, np.maximum(qmax - zero_point, zero_point - qmin), read_back_as)
    if full_range:
        is_largest = abs(x) == expand(largest, x.shape, *cells)
        keys = np.where(is_largest, 2 * np.arange(x.size).reshape(x.shape) + (x < 0), 2 * x.size)
        is_positive = (per_cell(np.minimum, keys, *cells) % 2 == 0) & (largest > 0)
        scale = np.where(is_positive, -scale, scale)
    return np.where(has_nan, real(np.nan), scale), np.where(has_nan, 0, zero_point)


def _rounded(scale, extent, steps, scale_dtype):
    """To the nearest, but upwards if it is subnormal."""
    real = scale.dtype.type
    infos = [ml_dtypes.finfo(each) for each in (real, scale_dtype or real)]
    scale = narrow(scale, scale_dtype or real, saturate=True).astype(real)
    is_subnormal = scale < max(float(info.smallest_normal) for info in infos)
    step = real(max(float(info.smallest_subnormal) for info in infos))
    scale = np.where(is_subnormal & (scale * real(steps) < extent), scale + step, scale)
    return np.where(extent > 0, scale, real(1))


def _capped(scale, steps, read_back_as):
    """Just under the scale that would take so many steps to the end of the type."""
    real = scale.dtype.type
    read_back_as = real if read_back_as is None or is_integer(read_back_as) else read_back_as
    cap = np.nextafter(real(limits(read_back_as)[1]) / real(steps), real(0))
    return np.where(np.isfinite(narrow(scale * real(steps), read_back_as)), scale, cap)


def pack_bits(q, width):
    bits = np.unpackbits(np.ravel(q).view(np.uint8)[:, None], axis=1, bitorder="little")
    return np.packbits(bits[:, :width].ravel(), bitorder="little")
