"""Post-ops on 64-bit integers, such as times in nanoseconds, which float64 would round.

Steps that can keep integers whole work on pairs of float64, as in double-double arithmetic. A pair
holds every int64, uint64 and float, so their types need not agree. The first step of another kind
gets the pair rounded.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from primnorm._simd.convert import encode, float64_parts, rint
from primnorm._simd.formats import FLOAT64, Format
from primnorm._simd.vector import Vector, clamp, constant, where

_LOWER_HALF = (1 << 27) - 1  # of a float64's digits


class Pair(NamedTuple):
    nearest: Vector
    rest: Vector  # 0 if the nearest is not finite


def pair_of(value: Vector | Pair) -> Pair:
    if isinstance(value, Pair):
        return value
    if value.element.is_long_integer:
        return Pair(*float64_parts(value))
    return Pair(value.astype(FLOAT64), constant(0, FLOAT64, value.lanes))


def rounded(value: Pair, stored: Format) -> Vector:
    """As exact as the `stored` type can tell: an integer, if that is one of 64 bits."""
    if not stored.is_long_integer:
        return value.nearest
    low, high = stored.limits
    within = clamp(value.nearest, low, math.nextafter(high, 0))
    origin = encode(within, stored.native)
    return encode(value.nearest - within + value.rest, stored.native, zero_point=origin)


def _sum(a: Vector, b: Vector) -> Pair:
    """Knuth's two-sum."""
    total = a + b
    of_b = total - a
    return Pair(total, where(abs(total) < math.inf, (a - (total - of_b)) + (b - of_b), 0))


def add(a: Pair, b: Pair) -> Pair:
    total, lost = _sum(a.nearest, b.nearest)
    return _sum(total, lost + (a.rest + b.rest))


def multiply(a: Pair, b: Pair) -> Pair:
    """Dekker's product, which needs no fused multiply-add."""
    (a1, a2), (b1, b2), product = _halves(a.nearest), _halves(b.nearest), a.nearest * b.nearest
    lost = (a1 * b1 - product + a1 * b2 + a2 * b1) + a2 * b2
    lost += a.nearest * b.rest + a.rest * b.nearest
    return _sum(product, where(abs(lost) < math.inf, lost, 0))


def _halves(value: Vector) -> tuple[Vector, Vector]:
    upper = (value.bits + (_LOWER_HALF + 1) // 2 & ~_LOWER_HALF).view(FLOAT64)
    return upper, value - upper


def _negative(a: Pair) -> Pair:
    return Pair(-a.nearest, -a.rest)


def _where(condition: Vector, a: Pair, b: Pair) -> Pair:
    return Pair(where(condition, a.nearest, b.nearest), where(condition, a.rest, b.rest))


def _compared(relation: Callable[[Any, Any], Vector], a: Pair, b: Pair) -> Vector:
    is_close = a.nearest == b.nearest
    return relation(where(is_close, a.rest, a.nearest), where(is_close, b.rest, b.nearest))


def _indicator(relation: Callable[[Any, Any], Vector]) -> Callable[[Pair, Pair], Pair]:
    return lambda t, v: pair_of(where(_compared(relation, t, v), constant(1, FLOAT64), 0))


def _picking(beats: Callable[[Any, Any], Vector]) -> Callable[[Pair, Pair], Pair]:
    """A NaN on either side wins."""
    return lambda t, v: _where(_compared(beats, t, v) | (t.nearest != t.nearest), t, v)


_maximum, _minimum = _picking(operator.gt), _picking(operator.lt)

FORMULAS: dict[str, Callable[..., Pair]] = {
    "add": add,
    "sub": lambda t, v: add(t, _negative(v)),
    "mul": multiply,
    "square": lambda t: multiply(t, t),
    "linear": lambda t, alpha, beta: add(multiply(alpha, t), beta),
    "abs": lambda t: _where(t.nearest < 0, _negative(t), t),
    "relu": lambda t: _maximum(t, pair_of(constant(0, FLOAT64))),
    "round": lambda t: _sum(rint(t.nearest), rint(t.rest)),
    "maximum": _maximum,
    "minimum": _minimum,
    "clip": lambda t, low, high: _minimum(_maximum(t, low), high),
    "where": lambda t, condition, v: _where(condition.nearest != 0, t, v),
    **{name: _indicator(getattr(operator, name)) for name in ("ge", "gt", "le", "lt", "eq", "ne")},
}
