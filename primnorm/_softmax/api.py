"""`softmax` and `log_softmax`, forward and backward."""

from __future__ import annotations

from typing import Any

from numpy.typing import ArrayLike, DTypeLike

from primnorm._args.coerce import Array, as_float, as_int, dtype_key
from primnorm._args.quant import Quant
from primnorm._call.public import public
from primnorm._fusion.arguments import PostOps, gather
from primnorm._softmax.operations import backward, forward


def _plain(axis: Any, scale: Any, dtype: Any) -> tuple[int, float, Any]:
    return as_int(axis, "axis"), as_float(scale, "scale"), dtype_key(dtype)


@public
def softmax(
    x: ArrayLike,
    axis: int = -1,
    *,
    scale: float = 1.0,
    mask: ArrayLike | None = None,
    post_ops: PostOps = (),
    dst_quant: Quant | None = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Array:
    """The softmax of ``x * scale + mask`` over one axis.

    A set with nothing left, or with only -inf, gives 0. One with NaN or +inf gives NaN.

    Parameters
    ----------
    x : array_like
    axis : int, default -1
    scale : float, default 1
    mask : array_like, optional
        Broadcast against `x`. Floats are added, and bools drop the entries that are False. Integers
        could mean either, so they raise.
    post_ops : step, str or sequence of them
        From `primnorm.post`; applied in order before the result is rounded.
    dst_quant : Quant, optional
        What the stored values of the result mean.
    dtype : dtype or str, optional
        The result's. By default that of `out`, else that of `x`; a float type for integers.
    out : ndarray or tensor, optional
        Filled and returned. It may be `x`.

    Returns
    -------
    ndarray
        In the memory order of `x`.

    Examples
    --------
    >>> pn.softmax(np.zeros((2, 2)), mask=np.tri(2, dtype=bool))
    array([[1. , 0. ],
           [0.5, 0.5]])
    """
    fusion, operands = gather(post_ops, None, dst_quant)
    return forward(False, *_plain(axis, scale, dtype), fusion).on(x, mask, out, *operands)


@public
def log_softmax(
    x: ArrayLike,
    axis: int = -1,
    *,
    scale: float = 1.0,
    mask: ArrayLike | None = None,
    post_ops: PostOps = (),
    dst_quant: Quant | None = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Array:
    """The logarithm of the softmax of ``x * scale + mask`` over one axis.

    A set with nothing left, or with only -inf, gives -inf. One with NaN or +inf gives NaN.

    Parameters
    ----------
    x : array_like
    axis : int, default -1
    scale : float, default 1
    mask : array_like, optional
        Broadcast against `x`. Floats are added, and bools drop the entries that are False. Integers
        could mean either, so they raise.
    post_ops : step, str or sequence of them
        From `primnorm.post`; applied in order before the result is rounded.
    dst_quant : Quant, optional
        What the stored values of the result mean.
    dtype : dtype or str, optional
        The result's. By default that of `out`, else that of `x`; a float type for integers.
    out : ndarray or tensor, optional
        Filled and returned. It may be `x`.

    Returns
    -------
    ndarray
        In the memory order of `x`.

    Examples
    --------
    >>> pn.log_softmax([0.0, -1000.0])
    array([    0., -1000.])
    """
    fusion, operands = gather(post_ops, None, dst_quant)
    return forward(True, *_plain(axis, scale, dtype), fusion).on(x, mask, out, *operands)


@public
def softmax_backward(
    dy: ArrayLike,
    y: ArrayLike,
    axis: int = -1,
    *,
    scale: float = 1.0,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Array:
    """The gradient of `softmax` with respect to its input.

    Parameters
    ----------
    dy : array_like
        The gradient of the result.
    y : array_like
        The forward's result, before any post-ops.
    axis : int, default -1
    scale : float, default 1
        The forward's.
    dtype : dtype or str, optional
        The result's. By default that of `out`, else that of `y`.
    out : ndarray or tensor, optional
        Filled and returned. It may be `dy` or `y`.

    Returns
    -------
    ndarray
        In the memory order of `y`.

    Examples
    --------
    >>> pn.softmax_backward([1.0, 0.0], [0.5, 0.5])
    array([ 0.25, -0.25])
    """
    return backward(False, *_plain(axis, scale, dtype)).on(dy, y, out)


@public
def log_softmax_backward(
    dy: ArrayLike,
    y: ArrayLike,
    axis: int = -1,
    *,
    scale: float = 1.0,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Array:
    """The gradient of `log_softmax` with respect to its input.

    Parameters
    ----------
    dy : array_like
        The gradient of the result.
    y : array_like
        The forward's result, before any post-ops.
    axis : int, default -1
    scale : float, default 1
        The forward's.
    dtype : dtype or str, optional
        The result's. By default that of `out`, else that of `y`.
    out : ndarray or tensor, optional
        Filled and returned. It may be `dy` or `y`.

    Returns
    -------
    ndarray
        In the memory order of `y`.

    Examples
    --------
    >>> pn.log_softmax_backward([1.0, 0.0], np.log([0.5, 0.5])).round(3)
    array([ 0.5, -0.5])
    """
    return backward(True, *_plain(axis, scale, dtype)).on(dy, y, out)
