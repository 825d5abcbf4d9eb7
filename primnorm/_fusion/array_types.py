"""What a tracer knows of a value: its dtype, shape and strides, as NumPy would make them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from primnorm._args.coerce import Array
from primnorm._fusion.promotion import FLOAT64, INT64, Dtype, Kind, is_supported
from primnorm._plan import tuning

Shape = tuple[int, ...]

_MOST_AXES = 16


class ArrayType:
    """`array_type` shares one object among equal ones, so that they are quick to look up."""

    __slots__ = "dtype", "is_fusable", "kind", "order", "shape", "size", "strides"

    def __init__(self, dtype: Dtype, shape: Shape, strides: Shape, weak: Kind = None) -> None:
        self.dtype, self.shape, self.size = dtype, shape, math.prod(shape)
        self.kind = dtype if weak is None else weak
        self.strides = tuple(0 if n == 1 else step for n, step in zip(shape, strides, strict=True))
        self.is_fusable = is_supported(dtype) and self.size > 0 and len(shape) <= _MOST_AXES
        # From the slowest in memory to the fastest. An axis without a stride stays in its place.
        moving = [axis for axis, step in enumerate(self.strides) if step]
        ranked = iter(sorted(moving, key=lambda axis: -abs(strides[axis])))
        self.order = tuple(next(ranked) if step else a for a, step in enumerate(self.strides))

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def innermost(self) -> int | None:
        """The axis with the least stride."""
        return next((axis for axis in reversed(self.order) if self.strides[axis]), None)

    def with_dtype(self, dtype: Dtype) -> ArrayType:
        """Of a new array in the same order."""
        return dense_type(dtype, self.shape, self.order)


WEAK_FLOAT, WEAK_INT = ArrayType(FLOAT64, (), (), float), ArrayType(INT64, (), (), int)

array_type = functools.lru_cache(maxsize=tuning.MOST_TRACED_TYPES)(ArrayType)


def type_of(array: Array) -> ArrayType:
    if array.dtype.metadata is not None:  # which no comparison of dtypes sees
        return ArrayType(array.dtype, array.shape, array.strides)
    return array_type(array.dtype, array.shape, array.strides)


def dense_type(dtype: Dtype, shape: Shape, order: Sequence[int] | None = None) -> ArrayType:
    strides, step = [0] * len(shape), dtype.itemsize
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], step = step, step * shape[axis]
    return array_type(dtype, shape, tuple(strides))


def broadcast_type(dtype: Dtype, operands: Sequence[ArrayType]) -> ArrayType:
    """Of a ufunc's result, which follows its operands' order where they agree."""
    shape = np.broadcast_shapes(*(each.shape for each in operands))
    if all(a < b for each in operands for a, b in itertools.pairwise(each.order)):
        return dense_type(dtype, shape)
    result = np.nditer([*map(_miniature, operands), None]).operands[-1]
    return dense_type(dtype, shape, type_of(result).order)


def _miniature(kind: ArrayType) -> Any:
    """An array in the same order, with at most two elements along each axis."""
    shape = tuple(2 if step else 1 for step in kind.strides)
    like = dense_type(np.dtype(np.uint8), shape, kind.order)
    return np.ndarray(shape, like.dtype, bytearray(like.size), 0, like.strides)
