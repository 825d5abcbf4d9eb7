"""Conversion and quantization, chunk by chunk."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import primnorm as pn
from primnorm.dask._arguments import as_chunked, axes_of, check_call, lazy_or_array, result_dtype
from primnorm.dask._chunks import Along, map_chunks

QuantAxis = int | tuple[int, ...] | None


def cast(x: Any, dtype: DTypeLike, *, saturate: bool = False) -> da.Array:
    """`primnorm.cast`, lazily.

    Parameters
    ----------
    x : dask.array.Array
    dtype : dtype or str
    saturate : bool, default False
        Turn what is too large for a float type into its largest finite value.

    Returns
    -------
    dask.array.Array
        With the chunks of `x`.

    Examples
    --------
    >>> import dask.array as da, primnorm.dask as pnd
    >>> pnd.cast(da.from_array([0.5, 1.5, 300.0], chunks=2), np.uint8).compute()
    array([  0,   2, 255], dtype=uint8)
    """
    options = {"dtype": dtype, "saturate": saturate}
    check_call(pn.cast, x := as_chunked(x), **options)
    return map_chunks(pn.cast, x, options, result_dtype(x, dtype))


def quantize(
    x: Any,
    scale: ArrayLike,
    zero_point: ArrayLike = 0,
    *,
    axis: QuantAxis = None,
    dtype: DTypeLike | None = None,
) -> da.Array:
    """`primnorm.quantize`, lazily.

    Parameters
    ----------
    x : dask.array.Array
    scale, zero_point : array_like or dask.array.Array
        The values of a Dask array are checked only when they are computed.
    axis : int or tuple of int, optional
        The axes that arrays of scales and zero points vary over.
    dtype : dtype or str, optional
        By default the zero point's if it has 8 or 16 bits, else int8.

    Returns
    -------
    dask.array.Array
        With the chunks of `x`.

    Examples
    --------
    >>> import dask.array as da, primnorm.dask as pnd
    >>> x = da.from_array([-2.0, 0.5, 1.5], chunks=2)
    >>> pnd.quantize(x, abs(x).max() / 127).compute()
    array([-127,   32,   95], dtype=int8)
    """
    return _scaled(pn.quantize, as_chunked(x), scale, zero_point, axis, dtype)


def dequantize(
    q: Any,
    scale: ArrayLike,
    zero_point: ArrayLike = 0,
    *,
    axis: QuantAxis = None,
    dtype: DTypeLike | None = None,
) -> da.Array:
    """`primnorm.dequantize`, lazily.

    Parameters
    ----------
    q : dask.array.Array
    scale : float or array_like or dask.array.Array
        Positive and finite.
    zero_point : int or array_like or dask.array.Array, default 0
        Within the range of the integer type, and 0 for a float type.
    axis : int or tuple of int, optional
        The axes that arrays of scales and zero points vary over.
    dtype : dtype or str, default float32

    Returns
    -------
    dask.array.Array
        With the chunks of `q`.

    Examples
    --------
    >>> import dask.array as da, primnorm.dask as pnd
    >>> pnd.dequantize(da.from_array(np.uint8([126, 131]), chunks=1), 0.5, 128).compute()
    array([-1. ,  1.5], dtype=float32)
    """
    return _scaled(pn.dequantize, as_chunked(q, "q"), scale, zero_point, axis, dtype)


def _scaled(
    function: Callable[..., Any], x: da.Array, scale: Any, zero_point: Any, axis: Any, dtype: Any
) -> da.Array:
    options = {"axis": axis, "dtype": dtype}
    check_call(function, x, scale=scale, zero_point=zero_point, **options)
    axes = () if axis is None else axes_of(x, axis)
    for name, given in (("scale", scale), ("zero_point", zero_point)):
        values = lazy_or_array(given, name)
        options[name] = Along(values.reshape(()) if values.size == 1 else values, axes)
    # The default dtype may follow the zero point's. An empty call tells it, and compiles nothing.
    zero = np.zeros((), options["zero_point"].values.dtype)
    empty = function(np.empty(0, x.dtype), 1.0, zero, dtype=dtype)
    return map_chunks(function, x, options, empty.dtype)
