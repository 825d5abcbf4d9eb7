"""Sines, cosines and angles as vector code."""

from __future__ import annotations

import math

from primnorm._simd.control import choose, loop
from primnorm._simd.formats import FLOAT32, FLOAT64
from primnorm._simd.functions import nearest_integer, polynomial
from primnorm._simd.ring import Ring
from primnorm._simd.vector import (
    Vector,
    any_true,
    constant,
    copysign,
    either_is_nan,
    fma,
    intrinsic,
    maximum,
    minimum,
    where,
)

# π/2 in parts. All but the last have 33 bits, so their products with up to 2**20 are exact.
_HALF_PI = 1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21
_HALF_PI_IN_TWO = _HALF_PI[0], _HALF_PI[1] + _HALF_PI[2]
_LARGEST_REDUCED = 1e6


def sin(x: Vector) -> Vector:
    return _unless_huge("sin", x, where(x == 0, x, _sine(x, 0)))


def cos(x: Vector) -> Vector:
    return _unless_huge("cos", x, _sine(x, 1))


def _sine(x: Vector, quarter_turns: int) -> Vector:
    """Of an angle that is so much larger. The reduction is in float64 for both types."""
    rest = x.astype(FLOAT64)
    quarters, nearest = nearest_integer(rest, 2 / math.pi)
    for part in _HALF_PI_IN_TWO if x.element == FLOAT32 else _HALF_PI:
        rest = fma(nearest, -part, rest)
    rest, quarters = rest.astype(x.element), quarters.astype(x.bits.element) + quarter_turns
    terms = range(5 if x.element == FLOAT32 else 9)
    even, odd = ([(-1) ** k / math.factorial(2 * k + n) for k in terms] for n in (0, 1))
    square = rest * rest
    size = where((quarters & 1) == 0, rest * polynomial(square, odd), polynomial(square, even))
    return (size.bits ^ (quarters & 2) << x.element.bits - 2).view(x.element)


def _unless_huge(name: str, x: Vector, usual: Vector) -> Vector:
    """A huge angle needs hundreds of digits of π, which the C library has."""
    is_huge = abs(x) > _LARGEST_REDUCED

    def lane_by_lane() -> Vector:
        lanes = Ring.unset(1 << (x.lanes - 1).bit_length(), x.element, 1)
        lanes[0] = x
        with loop(x.lanes) as i:
            lanes[i] = intrinsic(name, lanes[i].lane(0))
        return where(is_huge, lanes.all.part(0, x.lanes), usual)

    return choose(~any_true(is_huge), lambda: usual, lane_by_lane)  # type: ignore[no-any-return]


def arctan2(y: Vector, x: Vector) -> Vector:
    low, high = minimum(abs(y), abs(x)), maximum(abs(y), abs(x))
    scale = where(high > 1, constant(0.5, x.element), 1)  # so that no sum overflows
    is_steep = low > high * math.tan(math.pi / 8)  # then the angle is counted from π/4
    low, high = low * scale, high * scale
    ratio = where(is_steep, low - high, low) / where(is_steep, low + high, high)
    is_diagonal = (low == high) & (high > 0)
    ratio = where(is_diagonal | (high == 0), 0, ratio)
    terms = range(9 if x.element == FLOAT32 else 20)
    angle = ratio * polynomial(ratio * ratio, [(-1) ** k / (2 * k + 1) for k in terms])
    angle = where(is_steep | is_diagonal, angle + math.pi / 4, angle)
    angle = where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    angle = where(x.bits < 0, math.pi - angle, angle)
    return where(either_is_nan(y, x), math.nan, copysign(angle, y))
