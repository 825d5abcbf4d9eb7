"""The rules for a result: its dtype, its size, and `out=`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from primnorm._args.coerce import Array, as_array, as_dtype, as_out, as_real
from primnorm._args.quant import QuantKind
from primnorm._plan.arrays import ArrayInfo
from primnorm._plan.builder import Builder
from primnorm._plan.sizes import Size, same
from primnorm._simd.formats import FLOAT8_E8M0FNU, FORMATS, arithmetic_for, format_of

LARGEST_RESULT = 1 << 44  # bytes
_MOST_INTERLEAVED = 1 << 22  # elements, whose offsets are all compared


def required(builder: Builder, name: str) -> ArrayInfo:
    if name not in builder.arrays:
        raise TypeError(f"{name} must be an array; got None")
    return builder.arrays[name]


def with_shape(
    builder: Builder, name: str, shape: Sequence[Size], what: str = "", label: str = ""
) -> ArrayInfo:
    """Check an array's shape. From then on the plan knows it by these sizes."""
    array = builder.arrays[name]
    if not builder.is_exploring and array.shape != tuple(shape):
        raise ValueError(
            f"{label or name} has shape {array.shape}, but must have {tuple(shape)}{what}"
        )
    builder.arrays[name] = array.shaped(shape)
    return builder.arrays[name]


def check_float(dtype: np.dtype[Any], name: str) -> None:
    if not ((stored := format_of(dtype)) and stored.is_float):
        raise TypeError(f"{name} must be of a float type; got {dtype}")


def result_dtype(
    builder: Builder,
    x: ArrayInfo,
    dtype: Any,
    is_fractional: bool = False,
    is_quantized: bool = False,
    dst: QuantKind | None = None,
) -> np.dtype[Any]:
    """`is_fractional` says that the results of integers are not integers."""
    out, dtype = builder.arrays.get("out"), None if dtype is None else as_dtype(dtype)
    if dtype is None and out is None and is_quantized and dst:
        dtype = dst.default_dtype
    if dtype is None and out is None:
        if is_quantized:
            raise ValueError(
                "dst_quant needs dtype= or out=, or a dtype of its own, to say what to quantize to"
            )
        if is_fractional and (x.format.is_for_quantization or not x.format.is_float):
            return arithmetic_for(x.format).dtype
    chosen = native(dtype if dtype is not None else (out or x).dtype)
    if out and chosen != native(out.dtype):
        raise ValueError(f"dtype is {chosen}, but out has dtype {out.dtype}")
    if not format_of(chosen) and (format_of(x.dtype) or chosen != native(x.dtype)):
        name = "the dtype of out" if dtype is None else "dtype"
        raise TypeError(f"{name} must be one of {', '.join(FORMATS)}; got {chosen}")
    if format_of(chosen) == FLOAT8_E8M0FNU and (is_fractional or is_quantized or chosen != x.dtype):
        name = "the dtype of out" if dtype is None else "dtype"
        raise TypeError(f"{name} cannot be {chosen}, which is only read, or used as a scale_dtype")
    if dtype is None:
        return chosen
    # Equal dtypes share a plan, though their metadata or scalar types may differ.
    return stored.dtype if (stored := format_of(chosen)) else native(x.dtype)


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def as_movable(value: Any, out: Any, dtype: Any) -> Array:
    """`x` for a call that only moves it, unless `out` or `dtype` differ: of any plain dtype."""
    x = as_array(value, "x")
    if format_of(x.dtype):
        return x
    out = None if out is None else as_out(out)
    wanted = (x if out is None else out).dtype if dtype is None else as_dtype(dtype)
    if native(wanted) != native(x.dtype) or x.dtype.hasobject:
        return as_real(x, "x")
    return x.astype(native(x.dtype) if out is None else out.dtype, copy=False)


def result_array(
    builder: Builder,
    shape: Sequence[Size],
    dtype: np.dtype[Any],
    order: Sequence[int] | None,
    name: str = "out",
) -> ArrayInfo:
    """The caller's array for the result, checked, or a new one with its axes in `order`."""
    if name not in builder.arrays:
        if math.prod(size for size in shape if not same(size, 0)) * dtype.itemsize > LARGEST_RESULT:
            raise ValueError(f"the result would have shape {tuple(shape)}, which is absurdly large")
        return builder.allocate(shape, dtype, order)
    if _overlaps_itself(out := with_shape(builder, name, shape)):
        raise ValueError(f"{name} overlaps itself: shape {out.shape} with strides {out.strides}")
    return out


def _overlaps_itself(array: ArrayInfo) -> bool:
    if array.is_empty or not array.dtype.itemsize or all(p is None for p in array.pitches):
        return False
    loops = sorted(
        (abs(step), n) for step, n in zip(array.strides, array.shape, strict=True) if n > 1
    )
    covered, tangled = array.dtype.itemsize, 0
    for position, (step, size) in enumerate(loops, 1):
        tangled = position if step < covered else tangled
        covered += step * (size - 1)
    # Axes that interleave may still never collide; only a look at every offset can tell.
    if math.prod(size for _, size in loops[:tangled]) > _MOST_INTERLEAVED:
        return True
    offsets = np.zeros(1, np.int64)
    for step, size in loops[:tangled]:
        offsets = np.add.outer(offsets, np.arange(int(size)) * int(step)).ravel()
    return tangled > 0 and bool((np.diff(np.sort(offsets)) < array.dtype.itemsize).any())
