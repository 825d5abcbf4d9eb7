"""The backward passes of the norms."""

from __future__ import annotations

from typing import Any

from numpy.typing import ArrayLike, DTypeLike

from primnorm._args.coerce import Axis
from primnorm._args.layout import Layout
from primnorm._call.public import public
from primnorm._fusion.arguments import PostOps
from primnorm._norm.calls import backward
from primnorm._norm.stats import Stats


@public
def layer_norm_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike | None,
    bias: ArrayLike | None,
    *,
    axis: Axis = -1,
    eps: float | None = None,
    stats: Stats | None = None,
    post_ops: PostOps = (),
    add_to_dx: ArrayLike | None = None,
    param_grads: bool = True,
    return_operand_grads: bool = False,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Any:
    """The gradients of `layer_norm`, and of `add_layer_norm` with its `h` as `x`.

    Parameters
    ----------
    dy : array_like
        The gradient of the forward's result.
    x, weight, bias, axis, post_ops
        The forward's. Of the binary post-ops, only add, sub and mul can be differentiated.
    eps : float, optional
        The forward's. By default that of `stats`, else 1e-5. One that contradicts `stats` raises.
    stats : Stats, optional
        What the forward returned. It saves a pass, and if it is fixed no gradient flows through it.
    add_to_dx : array_like, optional
        Added to dx before it is rounded. It may be `out`.
    param_grads : bool, default True
        Whether to compute dweight and dbias, which are float32, or float64 if any of x, dy, dx is.
    return_operand_grads : bool, default False
        Whether to return the gradient of each binary post-op's operand, which must have x's shape.
    dtype : dtype or str, optional
        That of dx. By default that of `out`, else that of `x`.
    out : ndarray or tensor, optional
        Receives dx. It may be `dy`.

    Returns
    -------
    grads : Grads
        ``(dx, dweight, dbias)``; a parameter that is None has None.
    operand_grads : list of ndarray
        Only with `return_operand_grads`.

    Examples
    --------
    >>> pn.layer_norm_backward([1.0, 0.0], [1.0, 3.0], [1.0, 1.0], None, eps=0).dweight.round(3)
    array([-1.,  0.])
    """
    return backward("layer", **locals())


@public
def rms_norm_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike | None,
    bias: ArrayLike | None,
    *,
    axis: Axis = -1,
    eps: float | None = None,
    stats: Stats | None = None,
    post_ops: PostOps = (),
    add_to_dx: ArrayLike | None = None,
    param_grads: bool = True,
    return_operand_grads: bool = False,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Any:
    """The gradients of `rms_norm`, and of `add_rms_norm` with its `h` as `x`.

    Parameters
    ----------
    x, weight, bias, axis, post_ops
        The forward's.
    eps : float, optional
        The forward's. By default that of `stats`, else 1e-5. One that contradicts `stats` raises.
    dy : array_like
        The gradient of the forward's result.
    stats : Stats, optional
        What the forward returned. It saves a pass, and if it is fixed no gradient flows through it.
    add_to_dx : array_like, optional
        Added to dx before it is rounded. It may be `out`.
    param_grads : bool, default True
        Whether to compute dweight and dbias.
    return_operand_grads : bool, default False
        Whether to return the gradient of each binary post-op's operand, which must have x's shape.
    dtype : dtype or str, optional
        That of dx. By default that of `out`, else that of `x`.
    out : ndarray or tensor, optional
        Receives dx. It may be `dy`.

    Returns
    -------
    grads : Grads
        ``(dx, dweight, dbias)``; a parameter that is None has None.
    operand_grads : list of ndarray
        Only with `return_operand_grads`.

    Examples
    --------
    >>> pn.rms_norm_backward([1.0, 1.0], [1.0, 2.0], None, None, eps=0).dx.round(4)
    array([ 0.253 , -0.1265])
    """
    return backward("rms", **locals())


@public
def batch_norm_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike | None,
    bias: ArrayLike | None,
    *,
    layout: Layout | str | None = None,
    eps: float | None = None,
    stats: Stats | None = None,
    post_ops: PostOps = (),
    add_to_dx: ArrayLike | None = None,
    param_grads: bool = True,
    return_operand_grads: bool = False,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Any:
    """The gradients of `batch_norm`.

    Parameters
    ----------
    x, weight, bias, layout, post_ops
        The forward's.
    eps : float, optional
        The forward's. By default that of `stats`, else 1e-5. One that contradicts `stats` raises.
    dy : array_like
        The gradient of the forward's result.
    stats : Stats, optional
        What the forward returned. It saves a pass, and if it is fixed no gradient flows through it.
    add_to_dx : array_like, optional
        Added to dx before it is rounded. It may be `out`.
    param_grads : bool, default True
        Whether to compute dweight and dbias.
    return_operand_grads : bool, default False
        Whether to return the gradient of each binary post-op's operand, which must have x's shape.
    dtype : dtype or str, optional
        That of dx. By default that of `out`, else that of `x`.
    out : ndarray or tensor, optional
        Receives dx. It may be `dy`.

    Returns
    -------
    grads : Grads
        ``(dx, dweight, dbias)``; a parameter that is None has None.
    operand_grads : list of ndarray
        Only with `return_operand_grads`.

    Examples
    --------
    >>> pn.batch_norm_backward([[1.0], [2.0]], [[0.0], [4.0]], None, [0.0]).dbias
    array([3.])
    """
    return backward("batch", **locals())


@public
def instance_norm_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike | None,
    bias: ArrayLike | None,
    *,
    layout: Layout | str | None = None,
    eps: float | None = None,
    stats: Stats | None = None,
    post_ops: PostOps = (),
    add_to_dx: ArrayLike | None = None,
    param_grads: bool = True,
    return_operand_grads: bool = False,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Any:
    """The gradients of `instance_norm`.

    Parameters
    ----------
    x, weight, bias, layout, post_ops
        The forward's.
    eps : float, optional
        The forward's. By default that of `stats`, else 1e-5. One that contradicts `stats` raises.
    dy : array_like
        The gradient of the forward's result.
    stats : Stats, optional
        What the forward returned. It saves a pass, and if it is fixed no gradient flows through it.
    add_to_dx : array_like, optional
        Added to dx before it is rounded. It may be `out`.
    param_grads : bool, default True
        Whether to compute dweight and dbias.
    return_operand_grads : bool, default False
        Whether to return the gradient of each binary post-op's operand, which must have x's shape.
    dtype : dtype or str, optional
        That of dx. By default that of `out`, else that of `x`.
    out : ndarray or tensor, optional
        Receives dx. It may be `dy`.

    Returns
    -------
    grads : Grads
        ``(dx, dweight, dbias)``; a parameter that is None has None.
    operand_grads : list of ndarray
        Only with `return_operand_grads`.

    Examples
    --------
    >>> pn.instance_norm_backward([[[1.0, 2.0]]], [[[0.0, 4.0]]], [1.0], None, eps=0).dweight
    array([1.])
    """
    return backward("instance", **locals())


@public
def group_norm_backward(
    dy: ArrayLike,
    x: ArrayLike,
    groups: int,
    weight: ArrayLike | None,
    bias: ArrayLike | None,
    *,
    layout: Layout | str | None = None,
    eps: float | None = None,
    stats: Stats | None = None,
    post_ops: PostOps = (),
    add_to_dx: ArrayLike | None = None,
    param_grads: bool = True,
    return_operand_grads: bool = False,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Any:
    """The gradients of `group_norm`.

    Parameters
    ----------
    x, groups, weight, bias, layout, post_ops
        The forward's.
    eps : float, optional
        The forward's. By default that of `stats`, else 1e-5. One that contradicts `stats` raises.
    dy : array_like
        The gradient of the forward's result.
    stats : Stats, optional
        What the forward returned. It saves a pass, and if it is fixed no gradient flows through it.
    add_to_dx : array_like, optional
        Added to dx before it is rounded. It may be `out`.
    param_grads : bool, default True
        Whether to compute dweight and dbias.
    return_operand_grads : bool, default False
        Whether to return the gradient of each binary post-op's operand, which must have x's shape.
    dtype : dtype or str, optional
        That of dx. By default that of `out`, else that of `x`.
    out : ndarray or tensor, optional
        Receives dx. It may be `dy`.

    Returns
    -------
    grads : Grads
        ``(dx, dweight, dbias)``; a parameter that is None has None.
    operand_grads : list of ndarray
        Only with `return_operand_grads`.

    Examples
    --------
    >>> pn.group_norm_backward([[1.0, 2.0]], [[0.0, 4.0]], 1, [1.0, 1.0], None, eps=0).dweight
    array([-1.,  2.])
    """
    return backward("group", **locals())
