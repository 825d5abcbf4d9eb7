"""Counting the elements of a window that are not NaN, for the kinds that skip those."""

from __future__ import annotations

import math

from primnorm._family.windowed import WindowedCall
from primnorm._pool.problem import PoolProblem
from primnorm._simd.formats import FLOAT32, FLOAT64, Format
from primnorm._simd.vector import Vector, constant, where


def count_format(problem: PoolProblem, min_count: int) -> Format:
    """A float type for the arithmetic that tells every count from `min_count`."""
    return FLOAT64 if min_count > 1 << FLOAT32.mantissa else problem.arithmetic


def refuse_rounding(call: WindowedCall, min_count: int) -> None:
    """Integers are pooled as floats if a window can give NaN."""
    needs_all_digits = call.fusion.post_ops or not call.y.format.is_float
    if min_count > 1 and call.x.format.is_long_integer and needs_all_digits:
        raise TypeError(
            f"with min_count, x of {call.x.format.name} is pooled as float64, which has too few"
            " digits for post_ops or an integer result; pool without it, or cast x first"
        )


def presence(value: Vector) -> Vector:
    """0 for NaN, and otherwise 1."""
    return where(value == value, constant(1, value.element), 0)


def unless_too_few(value: Vector, count: Vector, fewest: Vector | None) -> Vector:
    return value if fewest is None else where(count < fewest, math.nan, value)
