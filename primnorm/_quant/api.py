"""`quantize`, `dequantize` and `pack_weights`."""

from __future__ import annotations

from typing import Any

from numpy.typing import ArrayLike, DTypeLike

from primnorm._core.calls import execute, public
from primnorm._core.coerce import Array, as_float, dtype_key
from primnorm._core.layout import Layout, as_layout
from primnorm._core.quant import Quant
from primnorm._fusion.arguments import gather
from primnorm._quant.operations import default_dtype, dequantizing, packing, quantizing, unpacked
from primnorm._quant.packed import PackedWeights

QuantAxis = int | tuple[int, ...] | None


@public
def quantize(
    x: ArrayLike,
    scale: ArrayLike,
    zero_point: ArrayLike = 0,
    *,
    axis: QuantAxis = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Array:
    """``round(x / scale) + zero_point``, clamped. A float type gets ``x / scale``, saturated.

    Parameters
    ----------
    x : array_like
    scale : float or array_like
        Positive and finite.
    zero_point : int or array_like, default 0
        Within the range of the integer type, and 0 for a float type.
    axis : int or tuple of int, optional
        The axes that arrays of scales and zero points vary over.
    dtype : dtype or str, optional
        By default that of `out`, else the zero point's if it has 8 or 16 bits, else int8.
    out : ndarray or tensor, optional
        Filled and returned.

    Returns
    -------
    ndarray
        In the memory order of `x`.

    Examples
    --------
    >>> pn.quantize([-1.0, 0.26, 1e9], 0.1, np.uint8(128))
    array([118, 131, 255], dtype=uint8)
    """
    kind, scales, zero_points = unpacked(scale, zero_point, axis)
    operation = quantizing(dtype_key(dtype), kind, default_dtype(zero_point))
    return execute(operation, (x, out, None, None, scales, zero_points))


@public
def dequantize(
    q: ArrayLike,
    scale: ArrayLike,
    zero_point: ArrayLike = 0,
    *,
    axis: QuantAxis = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Array:
    """``scale * (q - zero_point)``.

    Parameters
    ----------
    q : array_like
    scale : float or array_like
        Positive and finite.
    zero_point : int or array_like, default 0
        Within the range of the integer type, and 0 for a float type.
    axis : int or tuple of int, optional
        The axes that arrays of scales and zero points vary over.
    dtype : dtype or str, optional
        By default that of `out`, else float32.
    out : ndarray or tensor, optional
        Filled and returned.

    Returns
    -------
    ndarray
        In the memory order of `q`.

    Examples
    --------
    >>> pn.dequantize(np.array([0, 128, 255], np.uint8), 0.5, 128)
    array([-64. ,   0. ,  63.5], dtype=float32)
    """
    kind, scales, zero_points = unpacked(scale, zero_point, axis)
    return execute(dequantizing(dtype_key(dtype), kind), (q, out, scales, zero_points))


@public
def pack_weights(
    w: ArrayLike,
    src: Layout | str,
    dst: Layout | str,
    *,
    src_quant: Quant | None = None,
    dst_quant: Quant | None = None,
    scale_adjust: float = 1.0,
) -> PackedWeights:
    """Reorder weights to int8, with the compensations that int8 convolutions and matmuls need.

    Parameters
    ----------
    w : array_like
    src, dst : Layout or str
        With the letter o for output channels, and g for groups if there are any.
    src_quant : Quant, optional
        What the stored values of the input mean.
    dst_quant : Quant, optional
        What those of the result mean. It has no zero point.
    scale_adjust : float, default 1
        Multiplies ``t / scale`` before it is rounded.

    Returns
    -------
    PackedWeights

    Examples
    --------
    >>> packed = pn.pack_weights([[0.5, 1.0], [-1.0, 0.0]], "oi", "Oi4o", dst_quant=pn.Quant(0.5))
    >>> packed.zero_point_compensation
    array([-3,  2,  0,  0], dtype=int32)
    """
    src = as_layout(src, "src")
    dst = src if dst is None else as_layout(dst, "dst")
    if "o" not in src._letters:
        raise ValueError(
            f"src and dst must have the letter o, for output channels; got {src.tag!r}"
        )
    if isinstance(dst_quant, Quant) and dst_quant._kind.has_zero_point:
        raise ValueError(
            f"dst_quant cannot have a zero_point for packed weights; got {dst_quant!r}"
        )
    if (scale_adjust := as_float(scale_adjust, "scale_adjust")) <= 0:
        raise ValueError(f"scale_adjust must be positive; got {scale_adjust}")
    fusion, operands = gather((), src_quant, dst_quant)
    return execute(packing(src, dst, fusion, scale_adjust), (w, None, *operands))
