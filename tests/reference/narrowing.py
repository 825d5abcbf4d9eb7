"""Storing a real number in a narrower type, with and without quantization.

The rounding is done here in exact float64 steps, because `astype` may round twice on its way
from float64 to bfloat16 or float8.
"""

import contextlib
import sys
from unittest import mock

import ml_dtypes
import numpy as np

REAL = np.float64  # what the references compute in
# Whether it holds every 64-bit integer, and the square of every float64.
HAS_EXTENDED = np.finfo(np.longdouble).nmant >= 63


@contextlib.contextmanager
def extended_precision():
    with mock.patch.object(sys.modules[__name__], "REAL", np.longdouble), np.errstate(all="ignore"):
        yield


def is_integer(dtype):
    return np.dtype(dtype).kind in "iub" or "int" in np.dtype(dtype).name


def limits(dtype):
    """The lowest and highest finite values."""
    if is_integer(dtype):
        return ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max
    return float(ml_dtypes.finfo(dtype).min), float(ml_dtypes.finfo(dtype).max)


@np.errstate(invalid="ignore")  # signalling NaNs
def widen(values):
    values = np.asarray(values)
    return (values if values.dtype.isbuiltin != 2 else values.astype(np.float64)).astype(REAL)


@np.errstate(all="ignore")
def narrow(values, dtype, saturate=False, zero_point=0):
    """Round once, to nearest even. Exact for floats, and for integers of up to 32 bits."""
    values = widen(values)
    if np.dtype(dtype) == bool:
        return np.rint(values) >= 1
    if is_integer(dtype):
        rounded = np.where(np.isnan(values), 0, np.rint(values)) + zero_point
        clipped = np.clip(rounded, *map(REAL, limits(dtype)))
        return (clipped if np.dtype(dtype).itemsize == 8 else np.float64(clipped)).astype(dtype)
    info = ml_dtypes.finfo(dtype)
    if info.bits < 8:  # no infinity, no NaN
        values, saturate = np.where(np.isnan(values), 0, values), True
    exponent = np.maximum(np.frexp(values)[1] - 1, info.minexp)
    step = np.ldexp(REAL(1), exponent - info.nmant)
    rounded = np.rint(values / step) * step
    beyond = float(info.max) if saturate else np.inf  # float8_e4m3fn stores inf as NaN
    too_large = np.abs(rounded) > float(info.max)
    return (
        np.where(too_large, np.copysign(beyond, values), rounded).astype(np.float64).astype(dtype)
    )


def along(values, axes, ndim):
    """Make `values`, whose axes are `axes` of an `ndim`-axis array, broadcast against it."""
    values = np.asarray(values)
    if values.size == 1:
        return values.reshape(())
    values = values.reshape(values.shape + (1,) * (ndim - values.ndim))
    return np.moveaxis(values, range(len(axes)), axes)


@np.errstate(all="ignore")
def dequantize(q, scale=1, zero_point=0, arithmetic=np.float64):
    scale = np.asarray(scale).astype(arithmetic)
    return np.where(scale == 0, 0, (widen(q) - zero_point).astype(arithmetic) * scale)


@np.errstate(all="ignore")
def quantize(real, dtype, scale=1, zero_point=0, arithmetic=np.float64):
    quotient = np.asarray(real).astype(arithmetic) / np.asarray(scale).astype(arithmetic)
    quotient = np.where(np.equal(scale, 0), 0, quotient)
    return narrow(quotient, dtype, saturate=True, zero_point=zero_point)
