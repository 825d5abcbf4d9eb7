"""The norms."""

from __future__ import annotations

from typing import Any, Literal, TypedDict, Unpack

from numpy.typing import ArrayLike

import primnorm as pn
from primnorm._args.coerce import Axis
from primnorm.dask._lazy_values import LazyQuant
from primnorm.dask._norm_graphs import over_axes, over_channels
from primnorm.dask._signatures import FusionKeywords, LayoutKeywords, with_keywords_of


class _StatsKeywords(TypedDict, total=False):
    eps: float
    var: ArrayLike | None
    return_stats: bool


class _RMSNormKeywords(_StatsKeywords, FusionKeywords, total=False):
    axis: Axis
    dst_quant: pn.Quant | LazyQuant | Literal["dynamic"] | None


class _LayerNormKeywords(_RMSNormKeywords, total=False):
    mean: ArrayLike | None


class _GroupNormKeywords(_StatsKeywords, LayoutKeywords, total=False):
    mean: ArrayLike | None


class _BatchNormKeywords(_GroupNormKeywords, total=False):
    weight: ArrayLike | None
    bias: ArrayLike | None


@with_keywords_of(pn.layer_norm)
def layer_norm(
    x: Any,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    **options: Unpack[_LayerNormKeywords],
) -> Any:
    """`primnorm.layer_norm`, lazily.

    The result has the chunks of `x`. `weight`, `bias`, `mean` and `var` may be Dask arrays.
    `return_stats` gives a delayed `Stats`, as from `moments`, and ``dst_quant="dynamic"`` a delayed
    `Quant`, as from `dynamic_quantize`.

    Examples
    --------
    >>> import dask.array as da, primnorm.dask as pnd
    >>> x = da.from_array([[1.0, 3.0]], chunks=1)
    >>> pnd.layer_norm(x, eps=0).compute()
    array([[-1.,  1.]])
    """
    return over_axes(pn.layer_norm, x, weight=weight, bias=bias, **options)


@with_keywords_of(pn.rms_norm)
def rms_norm(
    x: Any,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    **options: Unpack[_RMSNormKeywords],
) -> Any:
    """`primnorm.rms_norm`, lazily.

    Chunks, lazy arguments and delayed results are as in `layer_norm`.

    Examples
    --------
    >>> import dask.array as da, primnorm.dask as pnd
    >>> x = da.from_array([1.0, 7.0], chunks=1)
    >>> pnd.rms_norm(x, eps=0).compute()
    array([0.2, 1.4])
    """
    return over_axes(pn.rms_norm, x, weight=weight, bias=bias, **options)


@with_keywords_of(pn.group_norm)
def group_norm(
    x: Any,
    groups: int,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    **options: Unpack[_GroupNormKeywords],
) -> Any:
    """`primnorm.group_norm`, lazily.

    Chunks, lazy arguments and `return_stats` are as in `layer_norm`. `layout` has no blocks.

    Examples
    --------
    >>> import dask.array as da, primnorm.dask as pnd
    >>> x = da.from_array([[1.0, 3.0, 8.0, 4.0]], chunks=3)
    >>> pnd.group_norm(x, 2, eps=0).compute()
    array([[-1.,  1.,  1., -1.]])
    """
    return over_channels(pn.group_norm, x, groups=groups, weight=weight, bias=bias, **options)


@with_keywords_of(pn.batch_norm)
def batch_norm(x: Any, **options: Unpack[_BatchNormKeywords]) -> Any:
    """`primnorm.batch_norm`, lazily.

    Chunks, lazy arguments and `return_stats` are as in `layer_norm`. `layout` has no blocks.

    Examples
    --------
    >>> import dask.array as da, primnorm.dask as pnd
    >>> x = da.from_array([[[1.0, 3.0]]], chunks=1)
    >>> pnd.batch_norm(x, eps=0).compute()
    array([[[-1.,  1.]]])
    """
    return over_channels(pn.batch_norm, x, **options)


@with_keywords_of(pn.instance_norm)
def instance_norm(x: Any, **options: Unpack[_BatchNormKeywords]) -> Any:
    """`primnorm.instance_norm`, lazily.

    Chunks, lazy arguments and `return_stats` are as in `layer_norm`. `layout` has no blocks.

    Examples
    --------
    >>> import dask.array as da, primnorm.dask as pnd
    >>> x = da.from_array([[5.0, 1.0]], chunks=1)
    >>> pnd.instance_norm(x, layout="cw", eps=0).compute()
    array([[ 1., -1.]])
    """
    return over_channels(pn.instance_norm, x, **options)
