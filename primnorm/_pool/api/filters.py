"""Weighted windows, medians and modes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy.typing import ArrayLike, DTypeLike

from primnorm._args.coerce import Array, Axis
from primnorm._args.layout import Layout
from primnorm._args.quant import Quant
from primnorm._call.public import public
from primnorm._family.geometry import Padding, PaddingModes, Sizes
from primnorm._fusion.arguments import PostOps
from primnorm._pool import calls
from primnorm._pool.kinds.ranking import Median, Mode


@public
def separable_filter(
    x: ArrayLike,
    weights: ArrayLike | Sequence[ArrayLike | None],
    *,
    padding_mode: PaddingModes = "symmetric",
    axes: Axis | None = None,
    layout: Layout | str | None = None,
    post_ops: PostOps = (),
    src_quant: Quant | None = None,
    dst_quant: Quant | None = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Array:
    """`scipy.ndimage.correlate1d` along one to three axes, with nothing rounded between them.

    Parameters
    ----------
    x : array_like
    weights : a 1-D array or None for each axis, or one array for all
        Each is centred at ``len // 2``. None leaves its axis alone.
    padding_mode : "symmetric", "reflect", "edge", "wrap" or None, or one for each axis
        As in `numpy.pad`; None pads with zeros. SciPy calls the default "reflect".
    axes : int or tuple of int, optional
        The one to three axes, in place of `layout`. Weights follow their order.
    layout : Layout or str, optional
        Over the letters n, c, d, h and w. By default (N, C, spatial...).
    post_ops, src_quant, dst_quant, out
        As for `avg_pool`.
    dtype : dtype or str, optional
        The result's. By default that of `out`, else that of `x`; a float type for integers.

    Returns
    -------
    ndarray
        In the memory order of `x`.

    Examples
    --------
    >>> pn.separable_filter([1.0, 4.0, 9.0, 16.0], [[-1, 0, 1]], axes=0)
    array([ 3.,  8., 12.,  7.])
    """
    return calls.weighing(**locals())


@public
def gaussian_filter(
    x: ArrayLike,
    sigma: float | Sequence[float],
    *,
    truncate: float = 4.0,
    padding_mode: PaddingModes = "symmetric",
    skip_nan: bool = False,
    axes: Axis | None = None,
    layout: Layout | str | None = None,
    post_ops: PostOps = (),
    src_quant: Quant | None = None,
    dst_quant: Quant | None = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Array:
    """A Gaussian blur along one to three axes, with the values of SciPy's.

    Parameters
    ----------
    x : array_like
    sigma : float, or one for each axis
        In elements. 0 leaves its axis alone.
    truncate : float, default 4
        A window reaches so many times `sigma` to each side.
    padding_mode : "symmetric", "reflect", "edge", "wrap" or None, or one for each axis
        As in `numpy.pad`; None pads with zeros. SciPy calls the default "reflect".
    skip_nan : bool, default False
        Leave out NaN and any zeros of the padding, and renormalize the weights of the rest. A
        window with nothing else gives NaN.
    axes : int or tuple of int, optional
        The one to three axes, in place of `layout`. Sigmas follow their order.
    layout : Layout or str, optional
        Over the letters n, c, d, h and w. By default (N, C, spatial...).
    post_ops, src_quant, dst_quant, out
        As for `avg_pool`.
    dtype : dtype or str, optional
        The result's. By default that of `out`, else that of `x`; a float type for integers.

    Returns
    -------
    ndarray
        In the memory order of `x`.

    Examples
    --------
    >>> pn.gaussian_filter([2.0, np.nan, 2.0], 1, axes=0, skip_nan=True)
    array([2., 2., 2.])
    """
    return calls.blurring(**locals())


@public
def median_pool(
    x: ArrayLike,
    kernel: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    *,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    padding_mode: PaddingModes = None,
    skip_nan: bool = False,
    min_count: int | None = None,
    axes: Axis | None = None,
    layout: Layout | str | None = None,
    post_ops: PostOps = (),
    src_quant: Quant | None = None,
    dst_quant: Quant | None = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Array:
    """The median of each window's real elements, rounded once. It is NaN if one of them is.

    Parameters
    ----------
    x : array_like
        With one to three spatial axes.
    kernel : int or one int for each spatial axis
        At most 729 elements in all.
    stride, padding, dilation, ceil_mode, padding_mode, skip_nan, min_count
        As for `max_pool`. A filter has ``stride=1, padding="same"``.
    axes : int or tuple of int, optional
        The one to three axes, in place of `layout`. Sizes follow their order.
    layout : Layout or str, optional
        Over the letters n, c, d, h and w. By default (N, C, spatial...).
    post_ops, src_quant, dst_quant, out
        As for `avg_pool`.
    dtype : dtype or str, optional
        The result's. By default that of `out`, else that of `x`.

    Returns
    -------
    ndarray
        In the memory order of `x`.

    Examples
    --------
    >>> pn.median_pool([1, 9, 2, 3], 3, 1, 1, axes=0, padding_mode="edge")
    array([1, 2, 3, 3])
    """
    return calls.ranking(Median, **locals())


@public
def mode_pool(
    x: ArrayLike,
    kernel: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    *,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    padding_mode: PaddingModes = None,
    skip_nan: bool = False,
    min_count: int | None = None,
    axes: Axis | None = None,
    layout: Layout | str | None = None,
    post_ops: PostOps = (),
    src_quant: Quant | None = None,
    dst_quant: Quant | None = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Array:
    """The most frequent of each window's integers or bools; in a tie, the smallest.

    Parameters
    ----------
    x : array_like
        With one to three spatial axes.
    kernel : int or one int for each spatial axis
        At most 729 elements in all.
    stride, padding, dilation, ceil_mode, padding_mode, skip_nan, min_count
        As for `max_pool`. A filter has ``stride=1, padding="same"``.
    axes : int or tuple of int, optional
        The one to three axes, in place of `layout`. Sizes follow their order.
    layout : Layout or str, optional
        Over the letters n, c, d, h and w. By default (N, C, spatial...).
    post_ops, src_quant, dst_quant, out
        As for `avg_pool`.
    dtype : dtype or str, optional
        The result's. By default that of `out`, else that of `x`.

    Returns
    -------
    ndarray
        In the memory order of `x`.

    Examples
    --------
    >>> pn.mode_pool([7, 2, 7, 5, 4, 3], 3, axes=0)
    array([7, 3])
    """
    return calls.ranking(Mode, **locals())
