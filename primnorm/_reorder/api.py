"""`reorder`, `transpose` and `cast`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy.typing import ArrayLike, DTypeLike

from primnorm._args.coerce import Array, as_flag, as_float, as_ints, dtype_key
from primnorm._args.layout import Layout, layout_key
from primnorm._args.quant import Quant
from primnorm._call.public import public
from primnorm._fusion.arguments import PostOps, gather
from primnorm._reorder.checked import REVERSED
from primnorm._reorder.operations import casting, reordering, transposing


@public
def reorder(
    x: ArrayLike,
    src: Layout | str | None = None,
    dst: Layout | str | None = None,
    *,
    src_quant: Quant | None = None,
    dst_quant: Quant | None = None,
    beta: float = 0.0,
    saturate: bool = False,
    post_ops: PostOps = (),
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Array:
    """Change layout, dtype and quantization in one pass.

    Parameters
    ----------
    x : array_like
        For a pure layout change, of any dtype without objects.
    src, dst : Layout or str, optional
        Layouts over the same letters. `dst` defaults to `src`; with neither, the axes stay.
    src_quant, dst_quant : Quant, optional
        What the stored values of `x`, and of the result, mean.
    beta : float, default 0
        Store ``real(x) + beta * real(out)``. With 0, `out` is never read.
    saturate : bool, default False
        Turn what is too large for a float type into its largest finite value.
    post_ops : step, str or sequence of them
        From `primnorm.post`; applied after `beta` and before `dst_quant`. Their operands broadcast
        against the result, which must not be blocked.
    dtype : dtype or str, optional
        The result's. By default that of `out`, else that of `x`; a float type for integers that are
        dequantized or go through post-ops.
    out : ndarray or tensor, optional
        Filled and returned.

    Returns
    -------
    ndarray
        C-contiguous, with 0 in the padding of blocks.

    Examples
    --------
    >>> pn.reorder(np.arange(6).reshape(1, 3, 2), "ncw", "nCw4c", dtype=np.int8)
    array([[[[0, 2, 4, 0],
             [1, 3, 5, 0]]]], dtype=int8)
    """
    beta = as_float(beta, "beta")
    saturate = as_flag(saturate, "saturate")
    src, dst = layout_key(src, "src"), layout_key(dst, "dst")
    fusion, operands = gather(post_ops, src_quant, dst_quant)
    return reordering(dtype_key(dtype), src, dst, None, fusion, beta, saturate).on(
        x, out, *operands
    )


@public
def transpose(
    x: ArrayLike,
    axes: Sequence[int] | None = None,
    *,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Array:
    """`numpy.transpose`, as a new C-contiguous array.

    Parameters
    ----------
    x : array_like
        Of any dtype without objects, unless it is converted.
    axes : sequence of int, optional
        The axis of `x` that each axis of the result is. By default they are reversed.
    dtype : dtype or str, optional
        The result's. By default that of `out`, else that of `x`.
    out : ndarray or tensor, optional
        Filled and returned. It may overlap an input.

    Returns
    -------
    ndarray

    Examples
    --------
    >>> pn.transpose([[1, 2, 3], [4, 5, 6]], dtype=np.float16)
    array([[1., 4.],
           [2., 5.],
           [3., 6.]], dtype=float16)
    """
    order = REVERSED if axes is None else as_ints(axes, "axes")
    if type(order) is int:
        order = (order,)
    return transposing(dtype_key(dtype), order).on(x, out)


@public
def cast(x: ArrayLike, dtype: DTypeLike, *, saturate: bool = False, out: Any = None) -> Array:
    """Convert to another dtype, with one rounding to nearest even. Integers are clamped.

    Parameters
    ----------
    x : array_like
    dtype : dtype or str
    saturate : bool, default False
        Turn what is too large for a float type into its largest finite value.
    out : ndarray or tensor, optional
        Filled and returned. It may overlap an input.

    Returns
    -------
    ndarray
        In the memory order of `x`.

    Examples
    --------
    >>> pn.cast([0.5, 1.5, 300.0, np.nan], np.uint8)
    array([  0,   2, 255,   0], dtype=uint8)
    """
    saturate = as_flag(saturate, "saturate")
    return casting(dtype_key(dtype), saturate).on(x, out)
