"""The weight that each method gives an input, by its distance from an output's centre."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

from primnorm._simd.convert import rint
from primnorm._simd.functions import polynomial
from primnorm._simd.vector import Vector, constant, where

Method = Literal["nearest", "linear", "cubic", "lanczos"]

RADII: dict[Method, int] = {"nearest": 0, "linear": 1, "cubic": 2, "lanczos": 3}

_SINE = [(-1) ** k * math.pi ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(11)]


class Filter(NamedTuple):
    """With `antialias`, windows widen as an axis shrinks, and are cut and renormalized at its ends.

    Without, what falls beyond an end goes to the element at that end.
    """

    method: Method
    antialias: bool

    @property
    def most_taps(self) -> int:
        """Without antialiasing."""
        return 1 if self.method == "nearest" else 2 * self.radius

    @property
    def radius(self) -> int:
        return RADII[self.method]

    def weight(self, distance: Vector) -> Vector:
        """Exactly 0 at every whole distance but 0, so that a NaN there can be left out."""
        x = abs(distance)
        if self.method == "nearest":
            return constant(1, x.element, x.lanes)
        if self.method == "linear":
            inside = 1 - x
        elif self.method == "cubic":
            a = -0.5 if self.antialias else -0.75  # Pillow's; OpenCV's
            inside = where(x < 1, ((a + 2) * x - (a + 3)) * x * x + 1, a * (x - 1) * _square(x - 2))
        else:
            lobes = self.radius
            product = _sin_pi(x) * _sin_pi(x * (1 / lobes)) * (lobes / math.pi**2)
            inside = where(x == 0, 1, product / _square(x))
        return where(x < self.radius, inside, 0)


NEAREST = Filter("nearest", False)


def _square(x: Vector) -> Vector:
    return x * x  # type: ignore[no-any-return]


def _sin_pi(x: Vector) -> Vector:
    """sin(πx), in float64."""
    turns = rint(x)
    rest, half = x - turns, turns * 0.5
    sine = rest * polynomial(rest * rest, _SINE)
    return where(rint(half) == half, sine, -sine)
