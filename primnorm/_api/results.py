"""The rules for a result: its dtype, `out=`, and the memory order of the arrays around it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from primnorm._planning.arrays import ArrayInfo
from primnorm._planning.plan import Builder
from primnorm._planning.reorder import plan_reorder
from primnorm._planning.reorder_moves import Reorder
from primnorm._runtime.dtypes import FORMATS, arithmetic_for, format_of

LARGEST_RESULT = 1 << 44  # bytes
_SMALL = 1 << 14  # elements, below which any order is quick


def required(builder: Builder, name: str) -> ArrayInfo:
    if name not in builder.arrays:
        raise TypeError(f"{name} must be an array; got None")
    return builder.arrays[name]


def check_shape(array: ArrayInfo, name: str, shape: Sequence[int], what: str = "") -> None:
    if array.shape != tuple(shape):
        raise ValueError(f"{name} has shape {array.shape}, but must have {tuple(shape)}{what}")


def check_float(dtype: np.dtype[Any], name: str) -> None:
    if not ((stored := format_of(dtype)) and stored.is_float):
        raise TypeError(f"{name} must be of a float type; got {dtype}")


def result_dtype(
    builder: Builder,
    x: ArrayInfo,
    dtype: Any,
    is_fractional: bool = False,
    is_quantized: bool = False,
) -> np.dtype[Any]:
    """`is_fractional` says that the results of integers are not integers."""
    out = builder.arrays.get("out")
    if dtype is None and out is None:
        if is_quantized:
            raise ValueError("dst_quant needs dtype= or out= to say what to quantize to")
        if is_fractional and not x.format.is_float:
            return arithmetic_for(x.format).dtype
    chosen = native(dtype if dtype is not None else (out or x).dtype)
    if out and chosen != native(out.dtype):
        raise ValueError(f"dtype is {chosen}, but out has dtype {out.dtype}")
    if not format_of(chosen) and (format_of(x.dtype) or chosen != native(x.dtype)):
        name = "the dtype of out" if dtype is None else "dtype"
        raise TypeError(f"{name} must be one of {', '.join(FORMATS)}; got {chosen}")
    if dtype is None:
        return chosen
    # Equal dtypes share a plan, though their metadata or scalar types may differ.
    return stored.dtype if (stored := format_of(chosen)) else native(x.dtype)


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def result_array(
    builder: Builder,
    shape: Sequence[int],
    dtype: np.dtype[Any],
    order: Sequence[int] | None,
    name: str = "out",
) -> ArrayInfo:
    """The caller's array for the result, checked, or a new one with its axes in `order`."""
    if (out := builder.arrays.get(name)) is None:
        if math.prod(max(1, size) for size in shape) * dtype.itemsize > LARGEST_RESULT:
            raise ValueError(f"the result would have shape {tuple(shape)}, which is absurdly large")
        return builder.allocate(shape, dtype, order)
    check_shape(out, name, shape)
    if _overlaps_itself(out):
        raise ValueError(f"{name} overlaps itself: shape {out.shape} with strides {out.strides}")
    return out


def _overlaps_itself(array: ArrayInfo) -> bool:
    if not array.nbytes:
        return False
    loops = sorted(
        (abs(step), n) for step, n in zip(array.strides, array.shape, strict=True) if n > 1
    )
    covered, tangled = array.dtype.itemsize, 0
    for position, (step, size) in enumerate(loops, 1):
        tangled = position if step < covered else tangled
        covered += step * (size - 1)
    # Axes that interleave may still never collide; only a look at every offset can tell.
    if math.prod(size for _, size in loops[:tangled]) > 1 << 22:
        return True
    offsets = np.zeros(1, np.int64)
    for step, size in loops[:tangled]:
        offsets = np.add.outer(offsets, np.arange(size) * step).ravel()
    return tangled > 0 and bool((np.diff(np.sort(offsets)) < array.dtype.itemsize).any())


def _goes_against(array: ArrayInfo, order: Sequence[int]) -> bool:
    """Whether walking a large array in this order would take a cache line for each element."""
    if array.size < _SMALL or len(array.shape) != len(order) or 0 in array.strides:
        return False
    innermost = [axis for axis in order if array.shape[axis] > 1][-1]
    finest = min(abs(step) for step, n in zip(array.strides, array.shape, strict=True) if n > 1)
    return abs(array.strides[innermost]) >= max(64, 2 * finest)


def _copy(builder: Builder, source: ArrayInfo, target: ArrayInfo, name: str) -> None:
    builder.note_copy(f"{name}, between its memory order and the input's")
    sizes = {f"{axis}:": size for axis, size in enumerate(source.shape)}
    sides = {"x": source, "y": target}
    digits: Any = {
        side: {d: [(1, step)] for d, step in zip(sizes, array.strides, strict=True)}
        for side, array in sides.items()
    }
    views = {side: array.view(()) for side, array in sides.items()}
    plan_reorder(builder, Reorder(sizes, sizes, views, digits, is_pure=True, permutes=False))


def in_order(builder: Builder, name: str, order: Sequence[int]) -> ArrayInfo:
    """An input, or a copy of it if it lies across the memory order of the main one."""
    array = builder.arrays[name]
    if not _goes_against(array, order):
        return array
    _copy(builder, array, copy := builder.allocate(array.shape, array.dtype, order), name)
    return copy


class Result:
    """Where kernels write a result: in it, or in a copy if it lies across the input's order."""

    def __init__(
        self, builder: Builder, shape: Sequence[int], dtype: np.dtype[Any], order: Sequence[int]
    ) -> None:
        self._builder = builder
        self.final = self.written = result_array(builder, shape, dtype, order)
        if _goes_against(self.final, order):
            self.written = builder.allocate(shape, self.final.dtype, order)

    def finish(self) -> ArrayInfo:
        if self.written is not self.final:
            _copy(self._builder, self.written, self.final, "out")
        return self.final
