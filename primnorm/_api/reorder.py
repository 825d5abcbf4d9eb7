"""Reorder, conversion and quantization."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from primnorm._api import extras, norm_calls, reorder_checks
from primnorm._api.call import run
from primnorm._api.extras import NO_EXTRAS
from primnorm._api.results import native
from primnorm._runtime.dtypes import format_of
from primnorm._values.coerce import (
    Array,
    as_array,
    as_dtype,
    as_flag,
    as_float,
    as_ints,
    as_out,
    as_real,
)
from primnorm._values.layout import Layout, as_layout, layout_key
from primnorm._values.packed import PackedWeights
from primnorm._values.quant import Quant

_NAMES = "x_bits", "out", *extras.NAMES

QuantAxis = int | tuple[int, ...] | None


def reorder(
    x: ArrayLike,
    src: Layout | str | None = None,
    dst: Layout | str | None = None,
    *,
    src_quant: Quant | None = None,
    dst_quant: Quant | None = None,
    beta: float = 0.0,
    saturate: bool = False,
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
    dtype : dtype or str, optional
        The result's. By default that of `out`, else that of `x`.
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
    if type(beta) is not float or beta:
        beta = as_float(beta, "beta")
    if saturate is not False:
        saturate = as_flag(saturate, "saturate")
    if not type(src) is type(dst) is str:
        src, dst = layout_key(src, "src"), layout_key(dst, "dst")
    options = src, dst, None, False, beta, saturate
    return _move(x, options, src_quant, dst_quant, dtype, out, beta != 0 or saturate)[0]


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
    dtype, out
        As in `reorder`.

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
    order = True if axes is None else as_ints(axes, "axes")
    order = (order,) if type(order) is int else order
    return _move(x, (None, None, order), None, None, dtype, out, False)[0]


def cast(x: ArrayLike, dtype: DTypeLike, *, saturate: bool = False, out: Any = None) -> Array:
    """Convert to another dtype, with one rounding to nearest even. Integers are clamped.

    Parameters
    ----------
    x : array_like
    dtype : dtype or str
    saturate, out
        As in `reorder`.

    Returns
    -------
    ndarray
        In the memory order of `x`.

    Examples
    --------
    >>> pn.cast([0.5, 1.5, 300.0, np.nan], np.uint8)
    array([  0,   2, 255,   0], dtype=uint8)
    """
    options = None, None, None, True, 0.0, as_flag(saturate, "saturate")
    return _move(x, options, None, None, dtype, out, True)[0]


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
    scale, zero_point, axis
        As in `Quant`.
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
    quant = Quant(scale, zero_point, axis)
    if dtype is None and out is None:
        given = as_array(zero_point, "zero_point").dtype
        dtype = given if given.kind in "iu" and given.itemsize <= 2 else np.int8
    return _move(x, (None, None, None, True), None, quant, dtype, out, True)[0]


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
    scale, zero_point, axis
        As in `Quant`.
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
    dtype = np.float32 if dtype is None and out is None else dtype
    quant = Quant(scale, zero_point, axis)
    return _move(
        as_real(q, "q"),
        (None, None, None, True, 0.0, False, 1.0, "q"),
        quant,
        None,
        dtype,
        out,
        True,
    )[0]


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
    src_quant, dst_quant : Quant, optional
        As in `reorder`. `dst_quant` has no zero point.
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
    src._check((w := as_real(w, "w")).shape, "w")
    options = src, dst, None, False, 0.0, False, scale_adjust, "w"
    data, sizes = _move(w, options, src_quant, dst_quant, np.int8, None, True)
    totals = _totals_by_output(data, dst)
    compensations = ((factor * totals).astype(np.int32) for factor in (-128, -1))
    return PackedWeights(data, Layout(dst.tag, **sizes), scale_adjust, *compensations)


def _totals_by_output(data: Array, layout: Layout) -> Array:
    """The sums over all dimensions but g and o. Means of int8 are exact enough to give them."""
    letters = [*layout._letters, *(letter for letter, _ in layout._blocks)]
    kept = [letter for letter in letters if letter in "go"]
    stats = norm_calls.moments(data, [i for i, letter in enumerate(letters) if letter not in "go"])
    totals = np.rint(stats.mean * stats.count).astype(np.int64)  # type: ignore[operator]
    shape = [data.shape[letters.index(c)] * layout._block(c) for c in "go" if c in kept]
    return totals.transpose(sorted(range(len(kept)), key=kept.__getitem__)).reshape(shape)  # type: ignore[no-any-return]


def _move(
    x: Any,
    options: tuple[Any, ...],
    src_quant: Any,
    dst_quant: Any,
    dtype: Any,
    out: Any,
    needs_numbers: bool,
) -> tuple[Any, dict[str, int]]:
    """The result and the dimensions' true sizes. `options` are those after the extras."""
    x = x if type(x) is np.ndarray else as_array(x, "x")
    if x.dtype.char not in "fdebBhHiI" and format_of(x.dtype) is None:  # the first test is quicker
        target = None if out is None else as_out(out)
        wanted = as_dtype(dtype) if dtype is not None else (x if target is None else target).dtype
        is_plain = not needs_numbers and src_quant is dst_quant is None
        if is_plain and native(wanted) == native(x.dtype) and not x.dtype.hasobject:
            x = x.astype(native(x.dtype) if target is None else target.dtype, copy=False)
        else:
            x = as_real(x, "x")
    arrays: tuple[Any, ...] = x, out
    more = NO_EXTRAS
    if not src_quant is dst_quant is dtype is None:
        more, operands = extras.gather(None, src_quant, dst_quant, dtype)
        arrays += operands
    plan, slots, _ = run(reorder_checks.plan, (more, *options), _NAMES, arrays)
    return slots[plan.results[0]] if out is None else out, plan.facts["sizes"]
