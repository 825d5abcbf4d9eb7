"""The norms over axes: layer and RMS norm, alone or after a residual sum, and `moments`."""

from __future__ import annotations

from typing import Any, Literal

from numpy.typing import ArrayLike, DTypeLike

from primnorm._args.coerce import Axis, as_flag, as_ints
from primnorm._args.quant import Quant
from primnorm._call.public import public
from primnorm._fusion.arguments import PostOps
from primnorm._norm import operations
from primnorm._norm.calls import forward
from primnorm._norm.skipping_nan import present_moments
from primnorm._norm.stats import Stats


@public
def layer_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: Axis = -1,
    eps: float = 1e-5,
    mean: ArrayLike | None = None,
    var: ArrayLike | None = None,
    return_stats: bool = False,
    post_ops: PostOps = (),
    src_quant: Quant | None = None,
    dst_quant: Quant | Literal["dynamic"] | None = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Any:
    """``(x - mean) / sqrt(var + eps) * weight + bias``, with statistics over some axes.

    Parameters
    ----------
    x : array_like
    weight, bias : array_like, optional
        Shaped by the normalized axes, in increasing axis order.
    axis : int or tuple of int, default -1
        The axes to normalize over.
    eps : float, default 1e-5
        At least 0.
    mean, var : array_like, optional
        Constants to use in place of the statistics of `x`: both or neither. They have the shape of
        `x` without the normalized axes.
    return_stats : bool, default False
    post_ops : step, str or sequence of them
        From `primnorm.post`; applied in order before the result is rounded.
    src_quant : Quant, optional
        What the stored values of the input mean.
    dst_quant : Quant or "dynamic", optional
        What those of the result mean. "dynamic" finds a symmetric scale for each normalized set.
    dtype : dtype or str, optional
        The result's. By default that of `out`, else that of `x`; a float type for integers.
    out : ndarray or tensor, optional
        Filled and returned. It may be `x`.

    Returns
    -------
    y : ndarray
    stats : Stats
        Only with `return_stats`.
    quant : Quant
        Only with ``dst_quant="dynamic"``.

    Examples
    --------
    >>> pn.layer_norm([[1.0, 3.0], [10.0, 30.0]], bias=[0.0, 5.0], eps=0)
    array([[-1.,  6.],
           [-1.,  6.]])
    """
    return forward("layer", **locals())


@public
def rms_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: Axis = -1,
    eps: float = 1e-5,
    var: ArrayLike | None = None,
    return_stats: bool = False,
    post_ops: PostOps = (),
    src_quant: Quant | None = None,
    dst_quant: Quant | Literal["dynamic"] | None = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Any:
    """``x / sqrt(var + eps) * weight + bias``, where `var` is the mean square over some axes.

    Parameters
    ----------
    x : array_like
    weight : array_like, optional
        Shaped by the normalized axes, in increasing axis order.
    bias : array_like, optional
        Of the weight's shape.
    axis : int or tuple of int, default -1
        The axes to normalize over.
    eps : float, default 1e-5
        Added to the variance. At least 0.
    var : array_like, optional
        A constant to use in place of that of the data, shaped like `x` without the normalized axes.
    return_stats : bool, default False
        Also return the `Stats`.
    post_ops : step, str or sequence of them
        From `primnorm.post`; applied in order before the result is rounded.
    src_quant : Quant, optional
        What the stored values of the input mean.
    dst_quant : Quant or "dynamic", optional
        What those of the result mean. "dynamic" finds a symmetric scale for each normalized set.
    dtype : dtype or str, optional
        The result's. By default that of `out`, else that of `x`; a float type for integers.
    out : ndarray or tensor, optional
        Filled and returned. It may overlap an input.

    Returns
    -------
    y : ndarray
    stats : Stats
        Only with `return_stats`.
    quant : Quant
        Only with ``dst_quant="dynamic"``.

    Examples
    --------
    >>> pn.rms_norm([1.0, 7.0], eps=0)
    array([0.2, 1.4])
    """
    return forward("rms", **locals())


@public
def add_layer_norm(
    x: ArrayLike,
    residual: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: Axis = -1,
    sum_out: Any = None,
    eps: float = 1e-5,
    mean: ArrayLike | None = None,
    var: ArrayLike | None = None,
    return_stats: bool = False,
    post_ops: PostOps = (),
    src_quant: Quant | None = None,
    dst_quant: Quant | Literal["dynamic"] | None = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Any:
    """``h = x + residual`` and its layer norm, in one pass over memory.

    Parameters
    ----------
    x, residual : array_like
        Floats of one shape.
    sum_out : ndarray or tensor, optional
        Receives `h`, and decides its dtype. It may be either input, but may not overlap `out`.
    weight : array_like, optional
        Shaped by the normalized axes, in increasing axis order.
    bias : array_like, optional
        Of the weight's shape.
    axis : int or tuple of int, default -1
        The axes to normalize over.
    eps : float, default 1e-5
        Added to the variance. At least 0.
    mean : array_like, optional
        A constant to use in place of that of the data, together with `var`.
    var : array_like, optional
        A constant to use in place of that of the data, shaped like `x` without the normalized axes.
    return_stats : bool, default False
        Also return the `Stats`.
    post_ops : step, str or sequence of them
        From `primnorm.post`; applied in order before the result is rounded.
    src_quant : Quant, optional
        What the stored values of the input mean.
    dst_quant : Quant or "dynamic", optional
        What those of the result mean. "dynamic" finds a symmetric scale for each normalized set.
    dtype : dtype or str, optional
        The result's. By default that of `out`, else that of `x`; a float type for integers.
    out : ndarray or tensor, optional
        Filled and returned. It may overlap an input.

    Returns
    -------
    y : ndarray
        The norm of the stored `h`.
    h : ndarray
    stats : Stats
        Only with `return_stats`.
    quant : Quant
        Only with ``dst_quant="dynamic"``.

    Examples
    --------
    >>> pn.add_layer_norm([1.0, 2.0], [0.0, 1.0], eps=0)
    (array([-1.,  1.]), array([1., 3.]))
    """
    return forward("layer", **locals())


@public
def add_rms_norm(
    x: ArrayLike,
    residual: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: Axis = -1,
    sum_out: Any = None,
    eps: float = 1e-5,
    var: ArrayLike | None = None,
    return_stats: bool = False,
    post_ops: PostOps = (),
    src_quant: Quant | None = None,
    dst_quant: Quant | Literal["dynamic"] | None = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Any:
    """``h = x + residual`` and its RMS norm, in one pass over memory.

    Parameters
    ----------
    x : array_like
    residual : array_like
        Floats of the shape of `x`.
    sum_out : ndarray or tensor, optional
        Receives `h`, and decides its dtype. It may be either input, but may not overlap `out`.
    weight : array_like, optional
        Shaped by the normalized axes, in increasing axis order.
    bias : array_like, optional
        Of the weight's shape.
    axis : int or tuple of int, default -1
        The axes to normalize over.
    eps : float, default 1e-5
        Added to the variance. At least 0.
    var : array_like, optional
        A constant to use in place of that of the data, shaped like `x` without the normalized axes.
    return_stats : bool, default False
        Also return the `Stats`.
    post_ops : step, str or sequence of them
        From `primnorm.post`; applied in order before the result is rounded.
    src_quant : Quant, optional
        What the stored values of the input mean.
    dst_quant : Quant or "dynamic", optional
        What those of the result mean. "dynamic" finds a symmetric scale for each normalized set.
    dtype : dtype or str, optional
        The result's. By default that of `out`, else that of `x`; a float type for integers.
    out : ndarray or tensor, optional
        Filled and returned. It may overlap an input.

    Returns
    -------
    y : ndarray
        The norm of the stored `h`.
    h : ndarray
    stats : Stats
        Only with `return_stats`.
    quant : Quant
        Only with ``dst_quant="dynamic"``.

    Examples
    --------
    >>> pn.add_rms_norm([1.0, 3.0], [0.0, 4.0], eps=0)
    (array([0.2, 1.4]), array([1., 7.]))
    """
    return forward("rms", **locals())


@public
def moments(x: ArrayLike, axis: Axis | None = None, *, skip_nan: bool = False) -> Stats:
    """The mean and the biased variance, in float64.

    Parameters
    ----------
    x : array_like
    axis : int or tuple of int, optional
        By default all axes.
    skip_nan : bool, default False
        Leave out NaN. `count` is then an array, and a set of only NaN has NaN statistics.

    Returns
    -------
    Stats

    Examples
    --------
    >>> pn.moments([[1, 3], [2, 8]], axis=1)
    Stats(mean=[2, 5], var=[1, 9], count=2)
    """
    axes = None if axis is None else as_ints(axis, "axis")
    if as_flag(skip_nan, "skip_nan"):
        return present_moments(axes).on(x)
    return operations.moments(axes).on(x)
