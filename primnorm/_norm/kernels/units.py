"""Squares of float64 that would leave its range, as in Blue's algorithm for a vector's norm.

Such terms are summed again, multiplied by a *unit*: 2**-600 if they are huge, and 2**600 if they
are tiny. The unit of all others is 1.
"""

from __future__ import annotations

from primnorm._simd.formats import FLOAT64
from primnorm._simd.vector import Vector, constant, maximum, minimum, where

_FOR_HUGE, _FOR_TINY = 2.0**-600, 2.0**600
# Within float64's range, with room to add up many.
LARGEST_SQUARE, SMALLEST_SQUARE = 2.0**940, 2.0**-940

_EXPONENT_BITS, _EXPONENT_OF_ONE = 0x7FF << 52, 1023 << 52


def unit_for(mean_square: Vector) -> Vector:
    """NaN counts as huge: an overflow may have given it."""
    unit = where(mean_square < SMALLEST_SQUARE, constant(_FOR_TINY, FLOAT64), 1)
    return where(mean_square < LARGEST_SQUARE, unit, _FOR_HUGE)


def distance(x: Vector, origin: Vector, unit: Vector) -> Vector:
    """`(x - origin) * unit`, with no overflow on the way."""
    down, up = minimum(unit, 1), maximum(unit, 1)
    return (x * down - origin * down) * up  # type: ignore[no-any-return]


def moved(origin: Vector, shift: Vector, unit: Vector) -> tuple[Vector, Vector]:
    """`origin + shift / unit`, and what its rounding leaves out."""
    down, up = minimum(unit, 1), maximum(unit, 1)
    origin, shift = origin * down, shift * inverse(up)
    total = origin + shift
    return total * inverse(down), (origin - total + shift) * inverse(down)


def power_of_two(value: Vector) -> Vector:
    return (value.bits & _EXPONENT_BITS).view(FLOAT64)


def inverse(power: Vector) -> Vector:
    """Of a power of two."""
    return (2 * _EXPONENT_OF_ONE - power.bits).view(FLOAT64)
