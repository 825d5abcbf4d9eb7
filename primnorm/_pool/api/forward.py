"""Pools with sliding windows."""

from __future__ import annotations

from typing import Any

from numpy.typing import ArrayLike, DTypeLike

from primnorm._args.coerce import Array, Axis
from primnorm._args.layout import Layout
from primnorm._args.quant import Quant
from primnorm._call.public import public
from primnorm._family.geometry import Padding, PaddingModes, Sizes
from primnorm._fusion.arguments import PostOps
from primnorm._pool import calls


@public
def max_pool(
    x: ArrayLike,
    kernel: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    *,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    padding_mode: PaddingModes = None,
    return_indices: bool = False,
    return_taps: bool = False,
    skip_nan: bool = False,
    min_count: int | None = None,
    axes: Axis | None = None,
    layout: Layout | str | None = None,
    post_ops: PostOps = (),
    src_quant: Quant | None = None,
    dst_quant: Quant | None = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Any:
    """The largest value of each window, or NaN if it holds one. Padding is ignored.

    Parameters
    ----------
    x : array_like
        With one to three spatial axes.
    kernel, stride, dilation : int or one int for each spatial axis
        `stride` defaults to `kernel`.
    padding : int, one int or (before, after) pair for each spatial axis, "valid" or "same"
        Without `padding_mode`, every window must hold a real element.
    ceil_mode : bool, default False
        Also keep a last window that hangs over the end, as in PyTorch.
    padding_mode : "edge", "reflect", "symmetric" or "wrap", or one for each axis, optional
        Pad with real elements, as `numpy.pad` does. Not with `ceil_mode`.
    return_indices : bool, default False
        Also return each first maximum's position in the flattened spatial axes, as int64.
    return_taps : bool, default False
        Also return its position in its window instead: uint8 up to 256 taps, else uint32.
    skip_nan : bool, default False
        Leave out NaN, and padding. A window with nothing else gives NaN.
    min_count : int, optional
        With `skip_nan`, a window with fewer elements gives NaN.
    axes : int or tuple of int, optional
        The one to three axes to pool, in place of `layout`. Sizes and positions follow their order.
    layout : Layout or str, optional
        Over the letters n, c, d, h and w, with at most one block, of c. By default
        (N, C, spatial...).
    post_ops : step, str or sequence of them
        From `primnorm.post`; applied in order before the result is rounded.
    src_quant : Quant, optional
        What the stored values of the input mean. It may not vary over a pooled axis.
    dst_quant : Quant, optional
        What those of the result mean.
    dtype : dtype or str, optional
        The result's. By default that of `out`, else that of `x`.
    out : ndarray or tensor, optional
        Filled and returned. It may overlap an input.

    Returns
    -------
    y : ndarray
    positions : ndarray
        Only with `return_indices` or `return_taps`.

    Examples
    --------
    >>> pn.max_pool([1, 5, 2, 4, 3], 3, 2, 1, layout="w", return_indices=True)
    (array([5, 5, 4]), array([1, 1, 3]))
    """
    return calls.picking(is_largest=True, **locals())


@public
def min_pool(
    x: ArrayLike,
    kernel: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    *,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    padding_mode: PaddingModes = None,
    return_indices: bool = False,
    return_taps: bool = False,
    skip_nan: bool = False,
    min_count: int | None = None,
    axes: Axis | None = None,
    layout: Layout | str | None = None,
    post_ops: PostOps = (),
    src_quant: Quant | None = None,
    dst_quant: Quant | None = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Any:
    """The smallest value of each window, or NaN if it holds one. Padding is ignored.

    Parameters
    ----------
    x : array_like
        With one to three spatial axes.
    kernel, stride, dilation : int or one int for each spatial axis
        `stride` defaults to `kernel`.
    padding : int, one int or (before, after) pair for each spatial axis, "valid" or "same"
        Without `padding_mode`, every window must hold a real element.
    ceil_mode : bool, default False
        Also keep a last window that hangs over the end, as in PyTorch.
    padding_mode : "edge", "reflect", "symmetric" or "wrap", or one for each axis, optional
        Pad with real elements, as `numpy.pad` does. Not with `ceil_mode`.
    return_indices : bool, default False
        Also return each first minimum's position in the flattened spatial axes, as int64.
    return_taps : bool, default False
        Also return its position in its window instead: uint8 up to 256 taps, else uint32.
    skip_nan : bool, default False
        Leave out NaN, and padding. A window with nothing else gives NaN.
    min_count : int, optional
        With `skip_nan`, a window with fewer elements gives NaN.
    axes : int or tuple of int, optional
        The one to three axes to pool, in place of `layout`. Sizes and positions follow their order.
    layout : Layout or str, optional
        Over the letters n, c, d, h and w, with at most one block, of c. By default
        (N, C, spatial...).
    post_ops : step, str or sequence of them
        From `primnorm.post`; applied in order before the result is rounded.
    src_quant : Quant, optional
        What the stored values of the input mean. It may not vary over a pooled axis.
    dst_quant : Quant, optional
        What those of the result mean.
    dtype : dtype or str, optional
        The result's. By default that of `out`, else that of `x`.
    out : ndarray or tensor, optional
        Filled and returned. It may overlap an input.

    Returns
    -------
    y : ndarray
    positions : ndarray
        Only with `return_indices` or `return_taps`.

    Examples
    --------
    >>> pn.min_pool([1, 5, 2, 4, 3], 3, 2, 1, layout="w", return_indices=True)
    (array([1, 2, 3]), array([0, 2, 4]))
    """
    return calls.picking(is_largest=False, **locals())


@public
def avg_pool(
    x: ArrayLike,
    kernel: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    *,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    padding_mode: PaddingModes = None,
    count_include_pad: bool | None = None,
    divisor: int | None = None,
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
    """The mean of each window. From integers to integers it is exact, rounded to even.

    Parameters
    ----------
    x : array_like
        With one to three spatial axes.
    kernel : int or one int for each spatial axis
    stride : int or one int for each spatial axis, optional
        By default the kernel's size.
    padding : int, one int or (before, after) pair for each spatial axis, "valid" or "same"
        Without `padding_mode`, every window must hold a real element.
    dilation : int or one int for each spatial axis, default 1
    ceil_mode : bool, default False
        Also keep a last window that hangs over the end.
    padding_mode : "edge", "reflect", "symmetric" or "wrap", or one for each axis, optional
        Pad with real elements, as `numpy.pad` does. Not with `ceil_mode`.
    count_include_pad : bool, optional
        Whether padding counts in the divisor. By default it does, except with ``padding="same"``.
    divisor : int, optional
        Divide by this instead; 1 gives sums. Without `min_count`, the sum of no elements is 0.
    skip_nan : bool, default False
        Leave out NaN, and padding. A window with nothing else gives NaN.
    min_count : int, optional
        With `skip_nan`, a window with fewer elements gives NaN.
    axes : int or tuple of int, optional
        The one to three axes to pool, in place of `layout`. Sizes and positions follow their order.
    layout : Layout or str, optional
        Over the letters n, c, d, h and w. By default (N, C, spatial...).
    post_ops : step, str or sequence of them
        From `primnorm.post`; applied in order before the result is rounded.
    src_quant : Quant, optional
        What the stored values of the input mean. It may not vary over a pooled axis.
    dst_quant : Quant, optional
        What those of the result mean.
    dtype : dtype or str, optional
        The result's. By default that of `out`, else that of `x`; a float type for integers.
    out : ndarray or tensor, optional
        Filled and returned. It may overlap an input.

    Returns
    -------
    ndarray

    Examples
    --------
    >>> pn.avg_pool(np.array([[0, 1, 4, 4], [1, 4, 5, 5]], np.uint8), 2, layout="hw", dtype="uint8")
    array([[2, 4]], dtype=uint8)
    """
    return calls.averaging(**locals())


@public
def lp_pool(
    x: ArrayLike,
    p: float,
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
    """The p-norm of each window: ``sum(abs(x) ** p) ** (1 / p)``.

    Parameters
    ----------
    x : array_like
        With one to three spatial axes.
    p : float
        Positive and finite. Unless it is 1, the powers are taken in float64.
    kernel : int or one int for each spatial axis
    stride : int or one int for each spatial axis, optional
        By default the kernel's size.
    padding : int, one int or (before, after) pair for each spatial axis, "valid" or "same"
        Without `padding_mode`, every window must hold a real element.
    dilation : int or one int for each spatial axis, default 1
    ceil_mode : bool, default False
        Also keep a last window that hangs over the end.
    padding_mode : "edge", "reflect", "symmetric" or "wrap", or one for each axis, optional
        Pad with real elements, as `numpy.pad` does. Not with `ceil_mode`.
    skip_nan : bool, default False
        Leave out NaN, and padding. A window with nothing else gives NaN.
    min_count : int, optional
        With `skip_nan`, a window with fewer elements gives NaN.
    axes : int or tuple of int, optional
        The one to three axes to pool, in place of `layout`. Sizes and positions follow their order.
    layout : Layout or str, optional
        Over the letters n, c, d, h and w. By default (N, C, spatial...).
    post_ops : step, str or sequence of them
        From `primnorm.post`; applied in order before the result is rounded.
    src_quant : Quant, optional
        What the stored values of the input mean. It may not vary over a pooled axis.
    dst_quant : Quant, optional
        What those of the result mean.
    dtype : dtype or str, optional
        The result's. By default that of `out`, else that of `x`; a float type for integers.
    out : ndarray or tensor, optional
        Filled and returned. It may overlap an input.

    Returns
    -------
    ndarray

    Examples
    --------
    >>> pn.lp_pool([3.0, -4.0, 5.0, 12.0], 2, 2, axes=0)
    array([ 5., 13.])
    """
    return calls.norming(**locals())


@public
def var_pool(
    x: ArrayLike,
    kernel: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    *,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    padding_mode: PaddingModes = None,
    ddof: int = 0,
    return_mean: bool = False,
    skip_nan: bool = False,
    min_count: int | None = None,
    axes: Axis | None = None,
    layout: Layout | str | None = None,
    post_ops: PostOps = (),
    src_quant: Quant | None = None,
    dst_quant: Quant | None = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Any:
    """The variance of each window's real elements. It is never negative, and 0 for constant data.

    Parameters
    ----------
    x : array_like
        With one to three spatial axes.
    kernel : int or one int for each spatial axis
    stride : int or one int for each spatial axis, optional
        By default the kernel's size.
    padding : int, one int or (before, after) pair for each spatial axis, "valid" or "same"
        Without `padding_mode`, every window must hold a real element.
    dilation : int or one int for each spatial axis, default 1
    ceil_mode : bool, default False
        Also keep a last window that hangs over the end.
    padding_mode : "edge", "reflect", "symmetric" or "wrap", or one for each axis, optional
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
        Over the letters n, c, d, h and w. By default (N, C, spatial...).
    post_ops : step, str or sequence of them
        From `primnorm.post`; applied in order before the result is rounded.
    src_quant : Quant, optional
        What the stored values of the input mean. It may not vary over a pooled axis.
    dst_quant : Quant, optional
        What those of the result mean.
    dtype : dtype or str, optional
        The result's. By default that of `out`, else that of `x`; a float type for integers.
    out : ndarray or tensor, optional
        Filled and returned. It may overlap an input.

    Returns
    -------
    var : ndarray
    mean : ndarray
        Only with `return_mean`.

    Examples
    --------
    >>> pn.var_pool([1.0, 3.0, 7.0], 2, 1, axes=0, return_mean=True)
    (array([1., 4.]), array([2., 5.]))
    """
    return calls.varying(**locals())
