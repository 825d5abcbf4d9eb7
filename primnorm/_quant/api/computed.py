"""Finding ranges and scales."""

from __future__ import annotations

from typing import Any

from numpy.typing import ArrayLike, DTypeLike

from primnorm._args.coerce import Array, Axis, as_flag, as_ints, dtype_key
from primnorm._args.quant import BlockSize, Quant, as_granularity
from primnorm._call.operation import Operation
from primnorm._call.public import public
from primnorm._quant.calibrating import calibrating, ranging


def _operation(
    dtype: Any,
    axis: Any,
    block_size: Any,
    symmetric: Any,
    scale_dtype: Any,
    full_range: Any,
    skip_nan: Any,
    quantizes: bool,
) -> Operation:
    if axis is not None:
        axis = as_ints(axis, "axis")
    if block_size is not None:
        axis, block_size = as_granularity(axis, block_size)
    symmetric = as_flag(symmetric, "symmetric")
    scale_dtype = dtype_key(scale_dtype, "scale_dtype")
    return calibrating(
        dtype_key(dtype),
        axis,
        block_size,
        symmetric,
        scale_dtype,
        as_flag(full_range, "full_range"),
        as_flag(skip_nan, "skip_nan"),
        quantizes,
    )


@public
def calibrate(
    x: ArrayLike,
    dtype: DTypeLike = "int8",
    *,
    axis: Axis | None = None,
    block_size: BlockSize = None,
    symmetric: bool = True,
    scale_dtype: DTypeLike | None = None,
    full_range: bool = False,
    skip_nan: bool = False,
) -> Quant:
    """The scales with which a type covers the finite values of `x`.

    Parameters
    ----------
    x : array_like
    dtype : dtype or str, default "int8"
        The type to quantize to.
    axis : int or tuple of int, optional
        Each index of these axes gets a scale; by default one serves all. With `block_size`, the
        axes that are cut into blocks, by default the last.
    block_size : int or tuple of int, optional
        So many neighbours along each of `axis` share a scale.
    symmetric : bool, default True
        Map the largest magnitude to the type's largest value. Otherwise map the range of the
        values, 0 included, to that of an integer type, with a zero point.
    scale_dtype : dtype or str, optional
        A float type to round the scales to. "float8_e8m0fnu" gives the powers of two of OCP MX.
        A scale that is too large for it raises.
    full_range : bool, default False
        For symmetric signed integers: map the first value of largest magnitude to the type's
        lowest, as int4's -8. The scale may then be negative.
    skip_nan : bool, default False
        Leave out NaN. By default it makes its scale NaN, so that it reads back as NaN, together
        with the values that share that scale.

    Returns
    -------
    Quant
        With this `dtype`, and float32 scales, or float64 ones for float64 data. None is 0.

    Examples
    --------
    >>> pn.calibrate([[0.5, -3.5], [14.0, np.inf]], "int4", axis=0)
    Quant([0.5, 2], axis=0, dtype='int4')
    """
    operation = _operation(
        dtype, axis, block_size, symmetric, scale_dtype, full_range, skip_nan, quantizes=False
    )
    return operation.on(x)


@public
def dynamic_quantize(
    x: ArrayLike,
    dtype: DTypeLike = "int8",
    *,
    axis: Axis | None = None,
    block_size: BlockSize = None,
    symmetric: bool = True,
    scale_dtype: DTypeLike | None = None,
    full_range: bool = False,
    skip_nan: bool = False,
    out: Any = None,
) -> tuple[Array, Quant]:
    """`calibrate` and `quantize`, reading each row or block from memory once.

    Parameters
    ----------
    x : array_like
    dtype : dtype or str, default "int8"
        The type to quantize to.
    axis : int or tuple of int, optional
        Each index of these axes gets a scale; by default one serves all. With `block_size`, the
        axes that are cut into blocks, by default the last.
    block_size : int or tuple of int, optional
        So many neighbours along each of `axis` share a scale.
    symmetric : bool, default True
        Map the largest magnitude to the type's largest value. Otherwise map the range of the
        values, 0 included, to that of an integer type, with a zero point.
    scale_dtype : dtype or str, optional
        A float type to round the scales to. "float8_e8m0fnu" gives the powers of two of OCP MX.
        A scale that is too large for it raises.
    full_range : bool, default False
        For symmetric signed integers: map the first value of largest magnitude to the type's
        lowest, as int4's -8. The scale may then be negative.
    skip_nan : bool, default False
        Leave out NaN. By default it makes its scale NaN, so that it reads back as NaN, together
        with the values that share that scale.
    out : ndarray or tensor, optional
        Filled and returned.

    Returns
    -------
    q : ndarray
        In the memory order of `x`.
    quant : Quant

    Examples
    --------
    >>> q, quant = pn.dynamic_quantize([[1.0, -4.0], [254.0, 10.0]], axis=0)
    >>> q
    array([[  32, -127],
           [ 127,    5]], dtype=int8)
    >>> pn.dequantize(q, quant)[1]
    array([254.,  10.], dtype=float32)
    """
    operation = _operation(
        dtype, axis, block_size, symmetric, scale_dtype, full_range, skip_nan, quantizes=True
    )
    return operation.on(x, out)


@public
def extrema(
    x: ArrayLike, axis: Axis | None = None, *, skip_nan: bool = False
) -> tuple[Array, Array]:
    """``x.min(axis), x.max(axis)`` in one pass. A NaN makes both NaN.

    Parameters
    ----------
    x : array_like
    axis : int or tuple of int, optional
        By default all axes. None of them may be empty.
    skip_nan : bool, default False
        Leave out NaN, as `numpy.nanmin` does. Where there is nothing else, both are NaN.

    Returns
    -------
    min, max : ndarray
        In the dtype of `x`.

    Examples
    --------
    >>> pn.extrema([[1, 7], [4, -2]], axis=0)
    (array([ 1, -2]), array([4, 7]))
    """
    axis = None if axis is None else as_ints(axis, "axis")
    return ranging(axis, as_flag(skip_nan, "skip_nan")).on(x)
