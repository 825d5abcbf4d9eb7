"""The norms. Each hands on its arguments as `locals()`, so it must define no other name."""

from __future__ import annotations

from typing import Any, Literal

from numpy.typing import ArrayLike, DTypeLike

import primnorm as pn
from primnorm._args.coerce import Axis
from primnorm._fusion.arguments import PostOps
from primnorm.dask._lazy_values import LazyQuant
from primnorm.dask._norm_graphs import over_axes, over_channels


def layer_norm(
    x: Any,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: Axis = -1,
    eps: float = 1e-5,
    mean: ArrayLike | None = None,
    var: ArrayLike | None = None,
    return_stats: bool = False,
    post_ops: PostOps = (),
    src_quant: pn.Quant | LazyQuant | None = None,
    dst_quant: pn.Quant | LazyQuant | Literal["dynamic"] | None = None,
    dtype: DTypeLike | None = None,
) -> Any:
    """`primnorm.layer_norm`, lazily.

    Parameters
    ----------
    x : dask.array.Array
    weight, bias, mean, var : array_like or dask.array.Array, optional
    axis : int or tuple of int, default -1
        The axes to normalize over.
    eps : float, default 1e-5
        Added to the variance. At least 0.
    return_stats : bool, default False
        Also return the `Stats`.
    post_ops : step, str or sequence of them
        From `primnorm.post`; applied in order before the result is rounded.
    src_quant : Quant, optional
        What the stored values of the input mean.
    dst_quant : Quant or "dynamic", optional
        What those of the result mean. "dynamic" finds a scale for each set, and also returns a lazy
        `Quant`.
    dtype : dtype or str, optional
        The result's. By default that of `x`; a float type for integers.

    Returns
    -------
    y : dask.array.Array
        With the chunks of `x`.
    stats : dask.delayed.Delayed
        Only with `return_stats`. As from `moments`.

    Examples
    --------
    >>> import dask.array as da, primnorm.dask as pnd
    >>> x = da.from_array([[1.0, 3.0]], chunks=1)
    >>> pnd.layer_norm(x, eps=0).compute()
    array([[-1.,  1.]])
    """
    return over_axes(pn.layer_norm, **locals())


def rms_norm(
    x: Any,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: Axis = -1,
    eps: float = 1e-5,
    var: ArrayLike | None = None,
    return_stats: bool = False,
    post_ops: PostOps = (),
    src_quant: pn.Quant | LazyQuant | None = None,
    dst_quant: pn.Quant | LazyQuant | Literal["dynamic"] | None = None,
    dtype: DTypeLike | None = None,
) -> Any:
    """`primnorm.rms_norm`, lazily.

    Parameters
    ----------
    x : dask.array.Array
    weight, bias, var : array_like or dask.array.Array, optional
    axis : int or tuple of int, default -1
        The axes to normalize over.
    eps : float, default 1e-5
        Added to the variance. At least 0.
    return_stats : bool, default False
        Also return the `Stats`.
    post_ops : step, str or sequence of them
        From `primnorm.post`; applied in order before the result is rounded.
    src_quant : Quant, optional
        What the stored values of the input mean.
    dst_quant : Quant or "dynamic", optional
        What those of the result mean. "dynamic" finds a scale for each set, and also returns a lazy
        `Quant`.
    dtype : dtype or str, optional
        The result's. By default that of `x`; a float type for integers.

    Returns
    -------
    y : dask.array.Array
        With the chunks of `x`.
    stats : dask.delayed.Delayed
        Only with `return_stats`. As from `moments`.

    Examples
    --------
    >>> import dask.array as da, primnorm.dask as pnd
    >>> x = da.from_array([1.0, 7.0], chunks=1)
    >>> pnd.rms_norm(x, eps=0).compute()
    array([0.2, 1.4])
    """
    return over_axes(pn.rms_norm, **locals())


def group_norm(
    x: Any,
    groups: int,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    layout: pn.Layout | str | None = None,
    eps: float = 1e-5,
    mean: ArrayLike | None = None,
    var: ArrayLike | None = None,
    return_stats: bool = False,
    post_ops: PostOps = (),
    src_quant: pn.Quant | LazyQuant | None = None,
    dst_quant: pn.Quant | LazyQuant | None = None,
    dtype: DTypeLike | None = None,
) -> Any:
    """`primnorm.group_norm`, lazily.

    Parameters
    ----------
    x : dask.array.Array
    weight, bias, mean, var : array_like or dask.array.Array, optional
    groups : int
        A divisor of the number of channels.
    layout : Layout or str, optional
        Over the letters n, c, d, h and w, without blocks. By default (N, C, spatial...).
    eps : float, default 1e-5
        Added to the variance. At least 0.
    return_stats : bool, default False
        Also return the `Stats`.
    post_ops : step, str or sequence of them
        From `primnorm.post`; applied in order before the result is rounded.
    src_quant : Quant, optional
        What the stored values of the input mean.
    dst_quant : Quant, optional
        What those of the result mean.
    dtype : dtype or str, optional
        The result's. By default that of `x`; a float type for integers.

    Returns
    -------
    y : dask.array.Array
        With the chunks of `x`.
    stats : dask.delayed.Delayed
        Only with `return_stats`. As from `moments`.

    Examples
    --------
    >>> import dask.array as da, primnorm.dask as pnd
    >>> x = da.from_array([[1.0, 3.0, 8.0, 4.0]], chunks=3)
    >>> pnd.group_norm(x, 2, eps=0).compute()
    array([[-1.,  1.,  1., -1.]])
    """
    return over_channels(pn.group_norm, **locals())


def batch_norm(
    x: Any,
    *,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    layout: pn.Layout | str | None = None,
    eps: float = 1e-5,
    mean: ArrayLike | None = None,
    var: ArrayLike | None = None,
    return_stats: bool = False,
    post_ops: PostOps = (),
    src_quant: pn.Quant | LazyQuant | None = None,
    dst_quant: pn.Quant | LazyQuant | None = None,
    dtype: DTypeLike | None = None,
) -> Any:
    """`primnorm.batch_norm`, lazily.

    Parameters
    ----------
    x : dask.array.Array
    weight, bias, mean, var : array_like or dask.array.Array, optional
    layout : Layout or str, optional
        Over the letters n, c, d, h and w, without blocks. By default (N, C, spatial...).
    eps : float, default 1e-5
        Added to the variance. At least 0.
    return_stats : bool, default False
        Also return the `Stats`.
    post_ops : step, str or sequence of them
        From `primnorm.post`; applied in order before the result is rounded.
    src_quant : Quant, optional
        What the stored values of the input mean.
    dst_quant : Quant, optional
        What those of the result mean.
    dtype : dtype or str, optional
        The result's. By default that of `x`; a float type for integers.

    Returns
    -------
    y : dask.array.Array
        With the chunks of `x`.
    stats : dask.delayed.Delayed
        Only with `return_stats`. As from `moments`.

    Examples
    --------
    >>> import dask.array as da, primnorm.dask as pnd
    >>> x = da.from_array([[[1.0, 3.0]]], chunks=1)
    >>> pnd.batch_norm(x, eps=0).compute()
    array([[[-1.,  1.]]])
    """
    return over_channels(pn.batch_norm, **locals())


def instance_norm(
    x: Any,
    *,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    layout: pn.Layout | str | None = None,
    eps: float = 1e-5,
    mean: ArrayLike | None = None,
    var: ArrayLike | None = None,
    return_stats: bool = False,
    post_ops: PostOps = (),
    src_quant: pn.Quant | LazyQuant | None = None,
    dst_quant: pn.Quant | LazyQuant | None = None,
    dtype: DTypeLike | None = None,
) -> Any:
    """`primnorm.instance_norm`, lazily.

    Parameters
    ----------
    x : dask.array.Array
    weight, bias, mean, var : array_like or dask.array.Array, optional
    layout : Layout or str, optional
        Over the letters n, c, d, h and w, without blocks. By default (N, C, spatial...).
    eps : float, default 1e-5
        Added to the variance. At least 0.
    return_stats : bool, default False
        Also return the `Stats`.
    post_ops : step, str or sequence of them
        From `primnorm.post`; applied in order before the result is rounded.
    src_quant : Quant, optional
        What the stored values of the input mean.
    dst_quant : Quant, optional
        What those of the result mean.
    dtype : dtype or str, optional
        The result's. By default that of `x`; a float type for integers.

    Returns
    -------
    y : dask.array.Array
        With the chunks of `x`.
    stats : dask.delayed.Delayed
        Only with `return_stats`. As from `moments`.

    Examples
    --------
    >>> import dask.array as da, primnorm.dask as pnd
    >>> x = da.from_array([[5.0, 1.0]], chunks=1)
    >>> pnd.instance_norm(x, layout="cw", eps=0).compute()
    array([[ 1., -1.]])
    """
    return over_channels(pn.instance_norm, **locals())
