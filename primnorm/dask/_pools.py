"""The pools and filters."""

from __future__ import annotations

from typing import Any, Unpack

import dask.array as da
import numpy as np

import primnorm as pn
from primnorm._args.coerce import Axis
from primnorm._family.geometry import Padding, PaddingModes, Sizes
from primnorm._pool.weights import Weights, given_weights
from primnorm.dask._pool_graphs import pool
from primnorm.dask._signatures import LayoutKeywords, with_keywords_of


class _PoolKeywords(LayoutKeywords, total=False):
    dilation: Sizes
    ceil_mode: bool
    padding_mode: PaddingModes
    skip_nan: bool
    min_count: int | None
    axes: Axis | None


class _FilterKeywords(LayoutKeywords, total=False):
    padding_mode: PaddingModes
    axes: Axis | None


class _GaussianKeywords(_FilterKeywords, total=False):
    truncate: float
    skip_nan: bool


class _MaxPoolKeywords(_PoolKeywords, total=False):
    return_indices: bool
    return_taps: bool


class _AvgPoolKeywords(_PoolKeywords, total=False):
    count_include_pad: bool | None
    divisor: int | None


class _VarPoolKeywords(_PoolKeywords, total=False):
    ddof: int
    return_mean: bool


@with_keywords_of(pn.max_pool)
def max_pool(
    x: Any,
    kernel: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    **options: Unpack[_MaxPoolKeywords],
) -> Any:
    """`primnorm.max_pool`, lazily.

    Each result has the chunks of `x` along an axis that keeps its size, and equal ones along the
    others. Indices count through the whole array. `layout` has no blocks.

    Examples
    --------
    >>> import dask.array as da, primnorm.dask as pnd
    >>> pnd.max_pool(da.from_array([1, 5, 2, 4, 3], chunks=2), 3, 2, 1, layout="w").compute()
    array([5, 5, 4])
    """
    return pool(pn.max_pool, x, kernel=kernel, stride=stride, padding=padding, **options)


@with_keywords_of(pn.min_pool)
def min_pool(
    x: Any,
    kernel: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    **options: Unpack[_MaxPoolKeywords],
) -> Any:
    """`primnorm.min_pool`, lazily.

    Chunks, indices and `layout` are as in `max_pool`.

    Examples
    --------
    >>> import dask.array as da, primnorm.dask as pnd
    >>> pnd.min_pool(da.from_array([1, 5, 2, 4, 3], chunks=2), 3, 2, 1, layout="w").compute()
    array([1, 2, 3])
    """
    return pool(pn.min_pool, x, kernel=kernel, stride=stride, padding=padding, **options)


@with_keywords_of(pn.avg_pool)
def avg_pool(
    x: Any,
    kernel: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    **options: Unpack[_AvgPoolKeywords],
) -> da.Array:
    """`primnorm.avg_pool`, lazily.

    Chunks and `layout` are as in `max_pool`.

    Examples
    --------
    >>> import dask.array as da, primnorm.dask as pnd
    >>> pnd.avg_pool(da.arange(4.0, chunks=1), 2, 1, "same", layout="w").compute()
    array([0.5, 1.5, 2.5, 3. ])
    """
    return pool(pn.avg_pool, x, kernel=kernel, stride=stride, padding=padding, **options)


@with_keywords_of(pn.lp_pool)
def lp_pool(
    x: Any,
    p: float,
    kernel: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    **options: Unpack[_PoolKeywords],
) -> da.Array:
    """`primnorm.lp_pool`, lazily.

    Chunks and `layout` are as in `max_pool`.

    Examples
    --------
    >>> import dask.array as da, primnorm.dask as pnd
    >>> pnd.lp_pool(da.from_array([3.0, -4.0, 5.0, 12.0], chunks=3), 2, 2, axes=0).compute()
    array([ 5., 13.])
    """
    return pool(pn.lp_pool, x, p=p, kernel=kernel, stride=stride, padding=padding, **options)


@with_keywords_of(pn.var_pool)
def var_pool(
    x: Any,
    kernel: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    **options: Unpack[_VarPoolKeywords],
) -> Any:
    """`primnorm.var_pool`, lazily.

    Chunks and `layout` are as in `max_pool`.

    Examples
    --------
    >>> import dask.array as da, primnorm.dask as pnd
    >>> pnd.var_pool(da.from_array([1.0, 3.0, 7.0], chunks=1), 2, 1, axes=0).compute()
    array([1., 4.])
    """
    return pool(pn.var_pool, x, kernel=kernel, stride=stride, padding=padding, **options)


@with_keywords_of(pn.median_pool)
def median_pool(
    x: Any,
    kernel: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    **options: Unpack[_PoolKeywords],
) -> da.Array:
    """`primnorm.median_pool`, lazily.

    Chunks and `layout` are as in `max_pool`.

    Examples
    --------
    >>> import dask.array as da, primnorm.dask as pnd
    >>> pnd.median_pool(da.from_array([7, 2, 7, 5, 4, 3], chunks=2), 3, axes=0).compute()
    array([7, 4])
    """
    return pool(pn.median_pool, x, kernel=kernel, stride=stride, padding=padding, **options)


@with_keywords_of(pn.mode_pool)
def mode_pool(
    x: Any,
    kernel: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    **options: Unpack[_PoolKeywords],
) -> da.Array:
    """`primnorm.mode_pool`, lazily.

    Chunks and `layout` are as in `max_pool`.

    Examples
    --------
    >>> import dask.array as da, primnorm.dask as pnd
    >>> pnd.mode_pool(da.from_array([7, 2, 7, 5, 4, 3], chunks=2), 3, axes=0).compute()
    array([7, 3])
    """
    return pool(pn.mode_pool, x, kernel=kernel, stride=stride, padding=padding, **options)


@with_keywords_of(pn.separable_filter)
def separable_filter(x: Any, weights: Any, **options: Unpack[_FilterKeywords]) -> da.Array:
    """`primnorm.separable_filter`, lazily. The result has the chunks of `x`.

    Examples
    --------
    >>> import dask.array as da, primnorm.dask as pnd
    >>> pnd.separable_filter(da.arange(3.0, chunks=1), [[1, 1, 1]], axes=0).compute()
    array([1., 3., 5.])
    """
    return pool(pn.separable_filter, x, weights=_as_lists(given_weights(weights)), **options)


def _as_lists(weights: Weights) -> Any:
    """An array among a task's options would be cut into chunks."""
    if isinstance(weights, list):
        return tuple(map(_as_lists, weights))
    return tuple(weights.tolist())


@with_keywords_of(pn.gaussian_filter)
def gaussian_filter(x: Any, sigma: Any, **options: Unpack[_GaussianKeywords]) -> da.Array:
    """`primnorm.gaussian_filter`, lazily. The result has the chunks of `x`.

    Examples
    --------
    >>> import dask.array as da, primnorm.dask as pnd
    >>> pnd.gaussian_filter(da.ones(3, chunks=1), 2, axes=0).compute()
    array([1., 1., 1.])
    """
    return pool(pn.gaussian_filter, x, sigma=np.asarray(sigma).tolist(), **options)
