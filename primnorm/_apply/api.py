"""`apply` and `apply_backward`."""

from __future__ import annotations

from typing import Any

from numpy.typing import ArrayLike, DTypeLike

from primnorm._apply.operations import backward, forward
from primnorm._args.coerce import Array, as_flag, dtype_key
from primnorm._args.quant import Quant
from primnorm._call.public import public
from primnorm._fusion.arguments import PostOps, gather


@public
def apply(
    x: ArrayLike,
    post_ops: PostOps,
    *,
    src_quant: Quant | None = None,
    dst_quant: Quant | None = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Array:
    """Activations and other steps on their own, in one pass.

    Parameters
    ----------
    x : array_like
    post_ops : step, str or sequence of them
        From `primnorm.post`; applied in order before the result is rounded.
    src_quant, dst_quant : Quant, optional
        What the stored values of `x`, and of the result, mean.
    dtype : dtype or str, optional
        The result's. By default that of `out`, else that of `x`; a float type for integers.
    out : ndarray or tensor, optional
        Filled and returned. It may be `x` or an operand.

    Returns
    -------
    ndarray
        In the memory order of `x`.

    Examples
    --------
    >>> gate, up = np.array([-1.0, 2.0]), np.array([10.0, 10.0])
    >>> pn.apply(gate, ["silu", pn.post.mul(up)]).round(2)
    array([-2.69, 17.62])
    """
    fusion, operands = gather(post_ops, src_quant, dst_quant)
    return forward(fusion, dtype_key(dtype)).on(x, out, *operands)


@public
def apply_backward(
    dy: ArrayLike,
    x: ArrayLike,
    post_ops: PostOps,
    *,
    return_operand_grads: bool = False,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Any:
    """The gradients of `apply`.

    Parameters
    ----------
    dy : array_like
        The gradient of the result.
    x : array_like
        The forward's input.
    post_ops : step, str or sequence of them
        The forward's: unary steps, `add`, `sub`, `mul` and `custom`.
    return_operand_grads : bool, default False
    dtype : dtype or str, optional
        That of the gradients. By default that of `out`, else that of `x`.
    out : ndarray or tensor, optional
        Filled with dx and returned. It may be `dy` or `x`.

    Returns
    -------
    dx : ndarray
    operand_grads : list of ndarray
        Only with `return_operand_grads`: one for each operand, in order, and of its shape.

    Examples
    --------
    >>> steps = "relu", pn.post.mul(3)
    >>> pn.apply_backward([1.0, 1.0], [-1.0, 2.0], steps, return_operand_grads=True)
    (array([0., 3.]), [array(2.)])
    """
    fusion, operands = gather(post_ops, None, None)
    operand_grads = as_flag(return_operand_grads, "return_operand_grads")
    return backward(fusion, operand_grads, dtype_key(dtype)).on(dy, x, out, *operands)
