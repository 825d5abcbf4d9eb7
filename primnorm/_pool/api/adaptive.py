"""Pools whose windows follow from the size of the result."""

from __future__ import annotations

from typing import Any

from numpy.typing import ArrayLike, DTypeLike

from primnorm._args.coerce import Array, Axis
from primnorm._args.layout import Layout
from primnorm._args.quant import Quant
from primnorm._call.public import public
from primnorm._family.geometry import Sizes
from primnorm._fusion.arguments import PostOps
from primnorm._pool import calls


@public
def adaptive_max_pool(
    x: ArrayLike,
    output_size: Sizes,
    *,
    return_indices: bool = False,
    skip_nan: bool = False,
    axes: Axis | None = None,
    layout: Layout | str | None = None,
    post_ops: PostOps = (),
    src_quant: Quant | None = None,
    dst_quant: Quant | None = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Any:
    """Max pooling with the windows that give a result of a chosen size.

    Parameters
    ----------
    x : array_like
    output_size : int or one int for each spatial axis
        1 is global pooling. The windows are PyTorch's.
    return_indices : bool, default False
        Also return each first maximum's position in the flattened spatial axes, as int64.
    skip_nan : bool, default False
        Leave out NaN, and padding. A window with nothing else gives NaN.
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
        The result's. By default that of `out`, else that of `x`.
    out : ndarray or tensor, optional
        Filled and returned. It may overlap an input.

    Returns
    -------
    y : ndarray
    indices : ndarray
        Only with `return_indices`.

    Examples
    --------
    >>> pn.adaptive_max_pool([1, 2, 9, 4, 5], 2, layout="w")
    array([9, 9])
    """
    return calls.picking(is_largest=True, **locals())


@public
def adaptive_avg_pool(
    x: ArrayLike,
    output_size: Sizes,
    *,
    skip_nan: bool = False,
    axes: Axis | None = None,
    layout: Layout | str | None = None,
    post_ops: PostOps = (),
    src_quant: Quant | None = None,
    dst_quant: Quant | None = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Array:
    """Average pooling with the windows that give a result of a chosen size.

    Parameters
    ----------
    x : array_like
    output_size : int or one int for each spatial axis
        1 is global pooling. The windows are PyTorch's.
    skip_nan : bool, default False
        Leave out NaN, and padding. A window with nothing else gives NaN.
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
    >>> pn.adaptive_avg_pool([[1.0, 2.0], [3.0, 6.0]], 1, layout="hw")
    array([[3.]])
    """
    return calls.averaging(**locals())
