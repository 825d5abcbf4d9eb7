"""The pools. Each hands on its arguments as `locals()`, so it must define no other name."""

from __future__ import annotations

from typing import Any

import dask.array as da
from numpy.typing import DTypeLike

import primnorm as pn
from primnorm._fusion.arguments import PostOps
from primnorm._pool.geometry import Padding, Sizes
from primnorm.dask._pool_graphs import pool


def max_pool(
    x: Any,
    kernel: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    *,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    return_taps: bool = False,
    layout: pn.Layout | str | None = None,
    post_ops: PostOps = (),
    src_quant: pn.Quant | None = None,
    dst_quant: pn.Quant | None = None,
    dtype: DTypeLike | None = None,
) -> Any:
    """`primnorm.max_pool`, lazily.

    Parameters
    ----------
    x : dask.array.Array
    kernel, stride, padding, dilation, ceil_mode, return_indices, return_taps
        As in `primnorm.max_pool`. Indices count through the whole array, not through a chunk.
    layout, post_ops, src_quant, dst_quant, dtype
        As in `primnorm.max_pool`. The layout has no blocks.

    Returns
    -------
    y : dask.array.Array
        With a chunk for each chunk of `x` in which a window starts.
    positions : dask.array.Array
        Only with `return_indices` or `return_taps`.

    Examples
    --------
    >>> import dask.array as da, primnorm.dask as pnd
    >>> pnd.max_pool(da.from_array([1, 5, 2, 4, 3], chunks=2), 3, 2, 1, layout="w").compute()
    array([5, 5, 4])
    """
    return pool(pn.max_pool, **locals())


def avg_pool(
    x: Any,
    kernel: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    *,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    count_include_pad: bool | None = None,
    divisor: int | None = None,
    layout: pn.Layout | str | None = None,
    post_ops: PostOps = (),
    src_quant: pn.Quant | None = None,
    dst_quant: pn.Quant | None = None,
    dtype: DTypeLike | None = None,
) -> da.Array:
    """`primnorm.avg_pool`, lazily.

    Parameters
    ----------
    x : dask.array.Array
    kernel, stride, padding, dilation, ceil_mode, count_include_pad, divisor
        As in `primnorm.avg_pool`.
    layout, post_ops, src_quant, dst_quant, dtype
        As in `max_pool`.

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
