"""Conversion and quantization, chunk by chunk."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import dask.array as da
from numpy.typing import ArrayLike, DTypeLike

import primnorm as pn
from primnorm._args.coerce import Axis
from primnorm._args.quant import BlockSize
from primnorm.dask._arguments import axes_of, blocks_of, check_call, result_dtype, with_whole_blocks
from primnorm.dask._calibration import calibrated
from primnorm.dask._chunks import map_chunks, of_quant
from primnorm.dask._lazy_values import LazyQuant
from primnorm.dask._sources import as_chunked, lazy_or_array

QuantAxis = int | tuple[int, ...] | None


def cast(x: Any, dtype: DTypeLike, *, saturate: bool = False) -> da.Array:
    """`primnorm.cast`, lazily.

    The result has the chunks of `x`.

    Examples
    --------
    >>> import dask.array as da, primnorm.dask as pnd
    >>> pnd.cast(da.from_array([0.5, 1.5, 300.0], chunks=2), np.uint8).compute()
    array([  0,   2, 255], dtype=uint8)
    """
    options = {"dtype": dtype, "saturate": saturate}
    x = as_chunked(x)
    return map_chunks(pn.cast, x, options, result_dtype(pn.cast, x, **options))


def quantize(
    x: Any,
    scale: ArrayLike | pn.Quant | LazyQuant,
    zero_point: ArrayLike = 0,
    *,
    axis: QuantAxis = None,
    block_size: BlockSize = None,
    dtype: DTypeLike | None = None,
) -> da.Array:
    """`primnorm.quantize`, lazily.

    The result has the chunks of `x`. `scale` and `zero_point` may be Dask arrays, whose values are
    checked only when they are computed. `scale` may also be a delayed `Quant`.

    Examples
    --------
    >>> import dask.array as da, primnorm.dask as pnd
    >>> x = da.from_array([-2.0, 0.5, 1.5], chunks=2)
    >>> pnd.quantize(x, abs(x).max() / 127).compute()
    array([-127,   32,   95], dtype=int8)
    """
    return _scaled(pn.quantize, as_chunked(x), scale, zero_point, axis, block_size, dtype)


def dequantize(
    q: Any,
    scale: ArrayLike | pn.Quant | LazyQuant,
    zero_point: ArrayLike = 0,
    *,
    axis: QuantAxis = None,
    block_size: BlockSize = None,
    dtype: DTypeLike | None = None,
) -> da.Array:
    """`primnorm.dequantize`, lazily.

    The result has the chunks of `q`. `scale` and `zero_point` may be lazy, as in `quantize`.

    Examples
    --------
    >>> import dask.array as da, primnorm.dask as pnd
    >>> pnd.dequantize(da.from_array(np.uint8([126, 131]), chunks=1), 0.5, 128).compute()
    array([-1. ,  1.5], dtype=float32)
    """
    return _scaled(pn.dequantize, as_chunked(q, "q"), scale, zero_point, axis, block_size, dtype)


def dynamic_quantize(
    x: Any,
    dtype: DTypeLike = "int8",
    *,
    axis: Axis | None = None,
    block_size: BlockSize = None,
    symmetric: bool = True,
    scale_dtype: DTypeLike | None = None,
    full_range: bool = False,
    skip_nan: bool = False,
) -> tuple[da.Array, LazyQuant]:
    """`primnorm.dynamic_quantize`, lazily.

    The codes have the chunks of `x`. The `Quant` is delayed; until it is computed, its `scale` and
    `zero_point` are Dask arrays.

    Examples
    --------
    >>> import dask, dask.array as da, primnorm.dask as pnd
    >>> dask.compute(*pnd.dynamic_quantize(da.from_array([1.0, -254.0, 20.0], chunks=2)))
    (array([   0, -127,   10], dtype=int8), Quant(2, dtype='int8'))
    """
    options = {
        "dtype": dtype,
        "symmetric": symmetric,
        "scale_dtype": scale_dtype,
        "full_range": full_range,
        "skip_nan": skip_nan,
    }
    x = as_chunked(x)
    check_call(pn.dynamic_quantize, x, axis=axis, block_size=block_size, **options)
    aligned = with_whole_blocks(x, blocks_of(x, axis, block_size))
    quant = calibrated(aligned, axis, block_size, options)
    return quantize(x, quant, dtype=dtype), quant


def _scaled(
    function: Callable[..., Any],
    x: da.Array,
    scale: Any,
    zero_point: Any,
    axis: Any,
    block_size: Any,
    dtype: Any,
) -> da.Array:
    options = {"scale": scale, "zero_point": zero_point, "axis": axis, "block_size": block_size}
    codes = None
    if isinstance(scale, pn.Quant | LazyQuant):
        # A stand-in raises for what may not be given beside a Quant, and tells the default dtype.
        codes = scale.dtype
        stand_in = scale if isinstance(scale, pn.Quant) else pn.Quant(1, dtype=codes)
        dtype = result_dtype(function, x, **options | {"scale": stand_in}, dtype=dtype)
        options = {name: getattr(scale, name) for name in options}
    if codes is None:
        dtype = result_dtype(function, x, **options, dtype=dtype)
    axes = () if options["axis"] is None else axes_of(x, options["axis"])
    blocks = blocks_of(x, options["axis"], options["block_size"])
    for name in ("scale", "zero_point"):
        options[name] = of_quant(lazy_or_array(options[name], name), axes, blocks)
    if codes is not None:
        function, options = _with_quant, options | {"function": function, "codes": codes}
    y = map_chunks(function, with_whole_blocks(x, blocks), {"dtype": dtype} | options, dtype)
    return y.rechunk(x.chunks)  # type: ignore[no-any-return]


def _with_quant(chunk: Any, function: Any, dtype: Any, codes: Any, **quant: Any) -> Any:
    return function(chunk, pn.Quant(**quant, dtype=codes), dtype=dtype)
