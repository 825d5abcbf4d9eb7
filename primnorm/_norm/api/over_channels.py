"""The norms with a weight and bias for each channel: batch, instance and group norm."""

from __future__ import annotations

from typing import Any

from numpy.typing import ArrayLike, DTypeLike

from primnorm._args.layout import Layout
from primnorm._args.quant import Quant
from primnorm._call.public import public
from primnorm._fusion.arguments import PostOps
from primnorm._norm.calls import forward


@public
def batch_norm(
    x: ArrayLike,
    *,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    layout: Layout | str | None = None,
    eps: float = 1e-5,
    mean: ArrayLike | None = None,
    var: ArrayLike | None = None,
    return_stats: bool = False,
    post_ops: PostOps = (),
    src_quant: Quant | None = None,
    dst_quant: Quant | None = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Any:
    """Normalize each channel over the batch and all positions.

    Parameters
    ----------
    x : array_like
    weight, bias : array_like, optional
        Of shape (C,).
    layout : Layout or str, optional
        Over the letters n, c, d, h and w, with at most one block, of c. By default
        (N, C, spatial...).
    mean, var : array_like, optional
        Constants of shape (C,), for inference. Without them, the batch's own are used.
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
        The result's. By default that of `out`, else that of `x`; a float type for integers.
    out : ndarray or tensor, optional
        Filled and returned. It may overlap an input.

    Returns
    -------
    y : ndarray
    stats : Stats
        Only with `return_stats`.

    Examples
    --------
    >>> pn.batch_norm([[1.0, 8.0]], mean=[0, 2], var=[1, 4], eps=0, post_ops="relu")
    array([[1., 3.]])
    """
    return forward("batch", **locals())


@public
def instance_norm(
    x: ArrayLike,
    *,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    layout: Layout | str | None = None,
    eps: float = 1e-5,
    mean: ArrayLike | None = None,
    var: ArrayLike | None = None,
    return_stats: bool = False,
    post_ops: PostOps = (),
    src_quant: Quant | None = None,
    dst_quant: Quant | None = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Any:
    """Normalize each channel of each sample over its positions.

    Parameters
    ----------
    x : array_like
    weight, bias : array_like, optional
        Of shape (C,).
    layout : Layout or str, optional
        Over the letters n, c, d, h and w, with at most one block, of c. By default
        (N, C, spatial...).
    mean, var : array_like, optional
        Constants of shape (N, C), or (C,) if the layout has no n.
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
        The result's. By default that of `out`, else that of `x`; a float type for integers.
    out : ndarray or tensor, optional
        Filled and returned. It may overlap an input.

    Returns
    -------
    y : ndarray
    stats : Stats
        Only with `return_stats`.

    Examples
    --------
    >>> pn.instance_norm([[1.0, 3.0], [5.0, 0.0]], layout="cw", eps=0)
    array([[-1.,  1.],
           [ 1., -1.]])
    """
    return forward("instance", **locals())


@public
def group_norm(
    x: ArrayLike,
    groups: int,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    layout: Layout | str | None = None,
    eps: float = 1e-5,
    mean: ArrayLike | None = None,
    var: ArrayLike | None = None,
    return_stats: bool = False,
    post_ops: PostOps = (),
    src_quant: Quant | None = None,
    dst_quant: Quant | None = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Any:
    """Normalize each group of channels of each sample over its channels and positions.

    Parameters
    ----------
    x : array_like
    groups : int
        A divisor of C.
    weight, bias : array_like, optional
        Of shape (C,).
    layout : Layout or str, optional
        Over the letters n, c, d, h and w, with at most one block, of c. By default
        (N, C, spatial...).
    mean, var : array_like, optional
        Constants of shape (N, groups), or (groups,) if the layout has no n.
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
        The result's. By default that of `out`, else that of `x`; a float type for integers.
    out : ndarray or tensor, optional
        Filled and returned. It may overlap an input.

    Returns
    -------
    y : ndarray
    stats : Stats
        Only with `return_stats`.

    Examples
    --------
    >>> pn.group_norm([[1.0, 3.0, 50.0, 10.0]], 2, eps=0)
    array([[-1.,  1.,  1., -1.]])
    """
    return forward("group", **locals())
