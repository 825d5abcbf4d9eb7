"""The pools. Each hands on its arguments as `locals()`, so it must define no other name."""

from __future__ import annotations

from typing import Any

import dask.array as da
from numpy.typing import DTypeLike

import primnorm as pn
from primnorm._args.coerce import Axis
from primnorm._family.geometry import Padding, Sizes
from primnorm._family.windows import PaddingMode
from primnorm._fusion.arguments import PostOps
from primnorm.dask._lazy_values import LazyQuant
from primnorm.dask._pool_graphs import pool


def max_pool(
    x: Any,
    kernel: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    *,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    padding_mode: PaddingMode | None = None,
    return_indices: bool = False,
    return_taps: bool = False,
    skip_nan: bool = False,
    min_count: int | None = None,
    axes: Axis | None = None,
    layout: pn.Layout | str | None = None,
    post_ops: PostOps = (),
    src_quant: pn.Quant | LazyQuant | None = None,
    dst_quant: pn.Quant | LazyQuant | None = None,
    dtype: DTypeLike | None = None,
) -> Any:
    """`primnorm.max_pool`, lazily.

    Parameters
    ----------
    x : dask.array.Array
    kernel : int or one int for each spatial axis
    stride : int or one int for each spatial axis, optional
        By default the kernel's size.
    padding : int, one int or (before, after) pair for each spatial axis, "valid" or "same"
        Without `padding_mode`, every window must hold a real element.
    dilation : int or one int for each spatial axis, default 1
    ceil_mode : bool, default False
        Also keep a last window that hangs over the end.
    padding_mode : "edge", "reflect", "symmetric" or "wrap", optional
        Pad with real elements, as `numpy.pad` does. Not with `ceil_mode`.
    return_indices : bool, default False
        Also return each first maximum's position in the whole array's flattened spatial axes.
    return_taps : bool, default False
        Also return its position in its window instead.
    skip_nan : bool, default False
        Leave out NaN, and padding. A window with nothing else gives NaN.
    min_count : int, optional
        With `skip_nan`, a window with fewer elements gives NaN.
    axes : int or tuple of int, optional
        The one to three axes to pool, in place of `layout`. Sizes and positions follow their order.
    layout : Layout or str, optional
        Over the letters n, c, d, h and w, without blocks. By default (N, C, spatial...).
    post_ops : step, str or sequence of them
        From `primnorm.post`; applied in order before the result is rounded.
    src_quant : Quant, optional
        What the stored values of the input mean. It may not vary over a pooled axis.
    dst_quant : Quant, optional
        What those of the result mean.
    dtype : dtype or str, optional
        The result's. By default that of `x`.

    Returns
    -------
    y : dask.array.Array
        With the chunks of `x` along an axis that keeps its size, and equal ones along the others.
    positions : dask.array.Array
        Only with `return_indices` or `return_taps`.

    Examples
    --------
    >>> import dask.array as da, primnorm.dask as pnd
    >>> pnd.max_pool(da.from_array([1, 5, 2, 4, 3], chunks=2), 3, 2, 1, layout="w").compute()
    array([5, 5, 4])
    """
    return pool(pn.max_pool, **locals())


def min_pool(
    x: Any,
    kernel: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    *,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    padding_mode: PaddingMode | None = None,
    return_indices: bool = False,
    return_taps: bool = False,
    skip_nan: bool = False,
    min_count: int | None = None,
    axes: Axis | None = None,
    layout: pn.Layout | str | None = None,
    post_ops: PostOps = (),
    src_quant: pn.Quant | LazyQuant | None = None,
    dst_quant: pn.Quant | LazyQuant | None = None,
    dtype: DTypeLike | None = None,
) -> Any:
    """`primnorm.min_pool`, lazily.

    Parameters
    ----------
    x : dask.array.Array
    kernel : int or one int for each spatial axis
    stride : int or one int for each spatial axis, optional
        By default the kernel's size.
    padding : int, one int or (before, after) pair for each spatial axis, "valid" or "same"
        Without `padding_mode`, every window must hold a real element.
    dilation : int or one int for each spatial axis, default 1
    ceil_mode : bool, default False
        Also keep a last window that hangs over the end.
    padding_mode : "edge", "reflect", "symmetric" or "wrap", optional
        Pad with real elements, as `numpy.pad` does. Not with `ceil_mode`.
    return_indices : bool, default False
        Also return each first minimum's position in the whole array's flattened spatial axes.
    return_taps : bool, default False
        Also return its position in its window instead.
    skip_nan : bool, default False
        Leave out NaN, and padding. A window with nothing else gives NaN.
    min_count : int, optional
        With `skip_nan`, a window with fewer elements gives NaN.
    axes : int or tuple of int, optional
        The one to three axes to pool, in place of `layout`. Sizes and positions follow their order.
    layout : Layout or str, optional
        Over the letters n, c, d, h and w, without blocks. By default (N, C, spatial...).
    post_ops : step, str or sequence of them
        From `primnorm.post`; applied in order before the result is rounded.
    src_quant : Quant, optional
        What the stored values of the input mean. It may not vary over a pooled axis.
    dst_quant : Quant, optional
        What those of the result mean.
    dtype : dtype or str, optional
        The result's. By default that of `x`.

    Returns
    -------
    y : dask.array.Array
        With the chunks of `x` along an axis that keeps its size, and equal ones along the others.
    positions : dask.array.Array
        Only with `return_indices` or `return_taps`.

    Examples
    --------
    >>> import dask.array as da, primnorm.dask as pnd
    >>> pnd.min_pool(da.from_array([1, 5, 2, 4, 3], chunks=2), 3, 2, 1, layout="w").compute()
    array([1, 2, 3])
    """
    return pool(pn.min_pool, **locals())


def avg_pool(
    x: Any,
    kernel: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    *,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    padding_mode: PaddingMode | None = None,
    count_include_pad: bool | None = None,
    divisor: int | None = None,
    skip_nan: bool = False,
    min_count: int | None = None,
    axes: Axis | None = None,
    layout: pn.Layout | str | None = None,
    post_ops: PostOps = (),
    src_quant: pn.Quant | LazyQuant | None = None,
    dst_quant: pn.Quant | LazyQuant | None = None,
    dtype: DTypeLike | None = None,
) -> da.Array:
    """`primnorm.avg_pool`, lazily.

    Parameters
    ----------
    x : dask.array.Array
    kernel : int or one int for each spatial axis
    stride : int or one int for each spatial axis, optional
        By default the kernel's size.
    padding : int, one int or (before, after) pair for each spatial axis, "valid" or "same"
        Without `padding_mode`, every window must hold a real element.
    dilation : int or one int for each spatial axis, default 1
    ceil_mode : bool, default False
        Also keep a last window that hangs over the end.
    padding_mode : "edge", "reflect", "symmetric" or "wrap", optional
        Pad with real elements, as `numpy.pad` does. Not with `ceil_mode`.
    count_include_pad : bool, optional
        Whether padding counts in the divisor. By default it does, except for "same".
    divisor : int, optional
        Divide by this instead; 1 gives sums.
    skip_nan : bool, default False
        Leave out NaN, and padding. A window with nothing else gives NaN.
    min_count : int, optional
        With `skip_nan`, a window with fewer elements gives NaN.
    axes : int or tuple of int, optional
        The one to three axes to pool, in place of `layout`. Sizes and positions follow their order.
    layout : Layout or str, optional
        Over the letters n, c, d, h and w, without blocks. By default (N, C, spatial...).
    post_ops : step, str or sequence of them
        From `primnorm.post`; applied in order before the result is rounded.
    src_quant : Quant, optional
        What the stored values of the input mean. It may not vary over a pooled axis.
    dst_quant : Quant, optional
        What those of the result mean.
    dtype : dtype or str, optional
        The result's. By default that of `x`; a float type for integers.

    Returns
    -------
    dask.array.Array
        Chunked as from `max_pool`.

    Examples
    --------
    >>> import dask.array as da, primnorm.dask as pnd
    >>> pnd.avg_pool(da.arange(4.0, chunks=1), 2, 1, "same", layout="w").compute()
    array([0.5, 1.5, 2.5, 3. ])
    """
    return pool(pn.avg_pool, **locals())


def lp_pool(
    x: Any,
    p: float,
    kernel: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    *,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    padding_mode: PaddingMode | None = None,
    skip_nan: bool = False,
    min_count: int | None = None,
    axes: Axis | None = None,
    layout: pn.Layout | str | None = None,
    post_ops: PostOps = (),
    src_quant: pn.Quant | LazyQuant | None = None,
    dst_quant: pn.Quant | LazyQuant | None = None,
    dtype: DTypeLike | None = None,
) -> da.Array:
    """`primnorm.lp_pool`, lazily.

    Parameters
    ----------
    x : dask.array.Array
    p : float
        Positive and finite.
    kernel : int or one int for each spatial axis
    stride : int or one int for each spatial axis, optional
        By default the kernel's size.
    padding : int, one int or (before, after) pair for each spatial axis, "valid" or "same"
        Without `padding_mode`, every window must hold a real element.
    dilation : int or one int for each spatial axis, default 1
    ceil_mode : bool, default False
        Also keep a last window that hangs over the end.
    padding_mode : "edge", "reflect", "symmetric" or "wrap", optional
        Pad with real elements, as `numpy.pad` does. Not with `ceil_mode`.
    skip_nan : bool, default False
        Leave out NaN, and padding. A window with nothing else gives NaN.
    min_count : int, optional
        With `skip_nan`, a window with fewer elements gives NaN.
    axes : int or tuple of int, optional
        The one to three axes to pool, in place of `layout`. Sizes and positions follow their order.
    layout : Layout or str, optional
        Over the letters n, c, d, h and w, without blocks. By default (N, C, spatial...).
    post_ops : step, str or sequence of them
        From `primnorm.post`; applied in order before the result is rounded.
    src_quant : Quant, optional
        What the stored values of the input mean. It may not vary over a pooled axis.
    dst_quant : Quant, optional
        What those of the result mean.
    dtype : dtype or str, optional
        The result's. By default that of `x`; a float type for integers.

    Returns
    -------
    dask.array.Array
        Chunked as from `max_pool`.

    Examples
    --------
    >>> import dask.array as da, primnorm.dask as pnd
    >>> pnd.lp_pool(da.from_array([3.0, -4.0, 5.0, 12.0], chunks=3), 2, 2, axes=0).compute()
    array([ 5., 13.])
    """
    return pool(pn.lp_pool, **locals())


def var_pool(
    x: Any,
    kernel: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    *,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    padding_mode: PaddingMode | None = None,
    ddof: int = 0,
    return_mean: bool = False,
    skip_nan: bool = False,
    min_count: int | None = None,
    axes: Axis | None = None,
    layout: pn.Layout | str | None = None,
    post_ops: PostOps = (),
    src_quant: pn.Quant | LazyQuant | None = None,
    dst_quant: pn.Quant | LazyQuant | None = None,
    dtype: DTypeLike | None = None,
) -> Any:
    """`primnorm.var_pool`, lazily.

    Parameters
    ----------
    x : dask.array.Array
    kernel : int or one int for each spatial axis
    stride : int or one int for each spatial axis, optional
        By default the kernel's size.
    padding : int, one int or (before, after) pair for each spatial axis, "valid" or "same"
        Without `padding_mode`, every window must hold a real element.
    dilation : int or one int for each spatial axis, default 1
    ceil_mode : bool, default False
        Also keep a last window that hangs over the end.
    padding_mode : "edge", "reflect", "symmetric" or "wrap", optional
        Pad with real elements, as `numpy.pad` does. Not with `ceil_mode`.
    ddof : int, default 0
        The divisor is the number of elements less this. Where that leaves none, the result is NaN.
    return_mean : bool, default False
        Also return each window's mean, without post-ops or `dst_quant`.
    skip_nan : bool, default False
        Leave out NaN, and padding. A window with nothing else gives NaN.
    min_count : int, optional
        With `skip_nan`, a window with fewer elements gives NaN.
    axes : int or tuple of int, optional
        The one to three axes to pool, in place of `layout`. Sizes and positions follow their order.
    layout : Layout or str, optional
        Over the letters n, c, d, h and w, without blocks. By default (N, C, spatial...).
    post_ops : step, str or sequence of them
        From `primnorm.post`; applied in order before the result is rounded.
    src_quant : Quant, optional
        What the stored values of the input mean. It may not vary over a pooled axis.
    dst_quant : Quant, optional
        What those of the result mean.
    dtype : dtype or str, optional
        The result's. By default that of `x`; a float type for integers.

    Returns
    -------
    var : dask.array.Array
    mean : dask.array.Array
        Only with `return_mean`.

    Examples
    --------
    >>> import dask.array as da, primnorm.dask as pnd
    >>> pnd.var_pool(da.from_array([1.0, 3.0, 7.0], chunks=1), 2, 1, axes=0).compute()
    array([1., 4.])
    """
    return pool(pn.var_pool, **locals())
