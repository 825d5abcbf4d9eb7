"""The backward passes of the pools."""

from __future__ import annotations

from typing import Any

from numpy.typing import ArrayLike, DTypeLike

from primnorm._args.coerce import Array, Axis
from primnorm._args.layout import Layout
from primnorm._call.public import public
from primnorm._family.geometry import Padding, Sizes
from primnorm._pool import calls


@public
def max_pool_backward(
    dy: ArrayLike,
    x: ArrayLike | tuple[int, ...],
    kernel: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    *,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    indices: ArrayLike | None = None,
    taps: ArrayLike | None = None,
    axes: Axis | None = None,
    layout: Layout | str | None = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Array:
    """The gradient of `max_pool`; and, given its `indices` or `taps`, of `min_pool`.

    Parameters
    ----------
    dy : array_like
        The gradient of the forward's result.
    x : array_like or tuple
        The forward's input. Its shape is enough if `indices` or `taps` are given.
    kernel, stride, padding, dilation, ceil_mode, axes, layout
        The forward's.
    indices, taps : array_like, optional
        What the forward returned. With neither, the maxima are found again.
    dtype : dtype or str, optional
        That of dx. By default that of `out`, else that of `dy`.
    out : ndarray or tensor, optional
        Receives dx. If a position is out of range, it may be partly written before the error.

    Returns
    -------
    ndarray

    Examples
    --------
    >>> pn.max_pool_backward([1.0, 2.0], [3.0, 9.0, 4.0], 2, 1, layout="w")
    array([0., 3., 0.])
    """
    return calls.max_backward(**locals())


@public
def avg_pool_backward(
    dy: ArrayLike,
    x: ArrayLike | tuple[int, ...],
    kernel: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    *,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    count_include_pad: bool | None = None,
    divisor: int | None = None,
    axes: Axis | None = None,
    layout: Layout | str | None = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Array:
    """The gradient of `avg_pool`.

    Parameters
    ----------
    x : array_like or tuple
        The forward's input, or just its shape.
    kernel, stride, padding, dilation, ceil_mode, count_include_pad, divisor, axes, layout
        The forward's.
    dy : array_like
        The gradient of the forward's result.
    dtype : dtype or str, optional
        That of dx. By default that of `out`, else that of `dy`.
    out : ndarray or tensor, optional
        Receives dx.

    Returns
    -------
    ndarray

    Examples
    --------
    >>> pn.avg_pool_backward([2.0, 4.0], (3,), 2, 1, layout="w")
    array([1., 3., 2.])
    """
    return calls.average_backward(**locals())


@public
def adaptive_max_pool_backward(
    dy: ArrayLike,
    x: ArrayLike | tuple[int, ...],
    *,
    indices: ArrayLike | None = None,
    axes: Axis | None = None,
    layout: Layout | str | None = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Array:
    """The gradient of `adaptive_max_pool`.

    Parameters
    ----------
    dy : array_like
        The gradient of the forward's result.
    x : array_like or tuple
        The forward's input. Its shape is enough if `indices` are given.
    indices : array_like, optional
        What the forward returned. Without them, the maxima are found again.
    axes, layout : optional
        The forward's.
    dtype : dtype or str, optional
        That of dx. By default that of `out`, else that of `dy`.
    out : ndarray or tensor, optional
        Receives dx.

    Returns
    -------
    ndarray

    Examples
    --------
    >>> pn.adaptive_max_pool_backward([5.0], (3,), indices=[2], layout="w")
    array([0., 0., 5.])
    """
    return calls.max_backward(**locals())


@public
def adaptive_avg_pool_backward(
    dy: ArrayLike,
    x: ArrayLike | tuple[int, ...],
    *,
    axes: Axis | None = None,
    layout: Layout | str | None = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Array:
    """The gradient of `adaptive_avg_pool`.

    Parameters
    ----------
    x : array_like or tuple
        The forward's input, or just its shape.
    dy : array_like
        The gradient of the forward's result.
    axes, layout : optional
        The forward's.
    dtype : dtype or str, optional
        That of dx. By default that of `out`, else that of `dy`.
    out : ndarray or tensor, optional
        Receives dx.

    Returns
    -------
    ndarray

    Examples
    --------
    >>> pn.adaptive_avg_pool_backward([6.0], (3,), layout="w")
    array([2., 2., 2.])
    """
    return calls.average_backward(**locals())
