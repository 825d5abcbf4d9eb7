"""Quantizing with given scales, and packing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy.typing import ArrayLike, DTypeLike

from primnorm._args.coerce import Array, as_float, as_int, dtype_key, shape_only
from primnorm._args.layout import Layout, as_layout
from primnorm._args.quant import BlockSize, Quant, unpack
from primnorm._call.public import public
from primnorm._fusion.arguments import gather
from primnorm._quant.bit_packing import bit_packing, bit_unpacking
from primnorm._quant.operations import (
    dequantizing,
    fake_quantizing,
    packing,
    quantizing,
    unpacked,
)
from primnorm._quant.packed import PackedWeights

QuantAxis = int | tuple[int, ...] | None


@public
def quantize(
    x: ArrayLike,
    scale: ArrayLike | Quant,
    zero_point: ArrayLike = 0,
    *,
    axis: QuantAxis = None,
    block_size: BlockSize = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Array:
    """``round(x / scale) + zero_point``, clamped. A float type gets ``x / scale``, saturated.

    Parameters
    ----------
    x : array_like
    scale : float, array_like or Quant
        Finite. A `Quant` also gives the zero point, the axis and the block size.
    zero_point : int or array_like, default 0
        Within the range of the integer type, and 0 for a float type.
    axis : int or tuple of int, optional
        The axes that arrays of scales and zero points vary over.
    block_size : int or tuple of int, optional
        So many neighbours along each of `axis`, by default the last, share a scale.
    dtype : dtype or str, optional
        By default that of `out`; else a `Quant`'s own; else the zero point's if it has 8 or 16
        bits; else int8. It must hold the codes of a `Quant` that has a dtype, and gets just those.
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
    kind, scales, zero_points = unpacked(scale, zero_point, axis, block_size)
    return quantizing(dtype_key(dtype), kind).on(x, out, None, None, scales, zero_points)


@public
def dequantize(
    q: ArrayLike,
    scale: ArrayLike | Quant,
    zero_point: ArrayLike = 0,
    *,
    axis: QuantAxis = None,
    block_size: BlockSize = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Array:
    """``scale * (q - zero_point)``.

    Parameters
    ----------
    q : array_like
    scale : float, array_like or Quant
        Finite. A `Quant` also gives the zero point, the axis and the block size.
    zero_point : int or array_like, default 0
        Within the range of the integer type, and 0 for a float type.
    axis : int or tuple of int, optional
        The axes that arrays of scales and zero points vary over.
    block_size : int or tuple of int, optional
        So many neighbours along each of `axis`, by default the last, share a scale.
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
    kind, scales, zero_points = unpacked(scale, zero_point, axis, block_size)
    return dequantizing(dtype_key(dtype), kind).on(q, out, scales, zero_points)


@public
def fake_quantize(
    x: ArrayLike, quant: Quant, dtype: DTypeLike | None = None, *, out: Any = None
) -> Array:
    """``dequantize(quantize(x))`` in one pass: the values that quantization would leave.

    Parameters
    ----------
    x : array_like
    quant : Quant
    dtype : dtype or str, optional
        The type to quantize to on the way. By default as in `quantize`.
    out : ndarray or tensor, optional
        Filled and returned. It may be `x`.

    Returns
    -------
    ndarray
        In the memory order of `x`, and in its dtype, saturated. Integers give floats.

    Examples
    --------
    >>> pn.fake_quantize([0.3, -1.1, 9.0], pn.Quant(0.5), "int4")
    array([ 0.5, -1. ,  3.5])
    """
    kind, scaling = unpack(quant, "quant")
    if kind is None:
        raise TypeError("quant must be a Quant; got None")
    return fake_quantizing(dtype_key(dtype), kind).on(x, out, None, None, *scaling)


@public
def pack_bits(q: ArrayLike, axis: int | None = None) -> Array:
    """Pack 2- or 4-bit values as ONNX stores them: in C order, the first in the lowest bits.

    Parameters
    ----------
    q : array_like
        Of int4, uint4, float4_e2m1fn, int2 or uint2.
    axis : -1, optional
        Pack each row on its own, and keep the other axes. By default the result is flat.

    Returns
    -------
    ndarray
        Of uint8. The bits that are left over in a row's last byte are 0.

    Examples
    --------
    >>> pn.pack_bits(pn.cast([1, -1, 7], "int4")).tobytes().hex(" ")
    'f1 07'
    """
    return bit_packing(None if axis is None else as_int(axis, "axis")).on(q)


@public
def unpack_bits(
    data: ArrayLike | bytes, dtype: DTypeLike, shape: int | Sequence[int], axis: int | None = None
) -> Array:
    """The reverse of `pack_bits`.

    Parameters
    ----------
    data : array_like of uint8, or bytes
        Exactly as many bytes as the values take, in C order.
    dtype : dtype or str
        int4, uint4, float4_e2m1fn, int2 or uint2.
    shape : int or sequence of int
    axis : -1, optional
        Each row starts at a whole byte.

    Returns
    -------
    ndarray

    Examples
    --------
    >>> pn.unpack_bits(bytes([0xF1, 0x07]), "int4", 3).tolist()
    [1, -1, 7]
    """
    axis = None if axis is None else as_int(axis, "axis")
    return bit_unpacking(dtype_key(dtype), axis).on(data, shape_only(shape, "shape"))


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
    return packing(src, dst, fusion, scale_adjust).on(w, None, *operands)
