"""The operations that traced formulas consist of: their values in a kernel, and their derivatives.

Most have the name of a NumPy function. Their arguments arrive in one type already, with bools as
masks and 16-bit floats as float32. Pickles hold these names, so none may change.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from primnorm import dispatch
from primnorm._fusion.formulas import FORMULAS, ROUNDINGS
from primnorm._simd import functions as fn
from primnorm._simd import trigonometry
from primnorm._simd.control import choose
from primnorm._simd.convert import decode, encode, rint
from primnorm._simd.formats import (
    BFLOAT16,
    FLOAT32,
    FLOAT64,
    FORMATS,
    INT32,
    INT64,
    MASK,
    UINT32,
    UINT64,
    Format,
    unsigned,
)
from primnorm._simd.shuffles import tree
from primnorm._simd.vector import (
    Vector,
    any_true,
    constant,
    copysign,
    maximum,
    minimum,
    sqrt,
    where,
)
from primnorm.dispatch import Capability

Tangent = Vector | None  # a derivative, or None if that is always 0

# The types that formulas compute with.
TYPES = {
    name: each
    for name, each in FORMATS.items()
    if not each.spare_bits and (each.bits >= 16 or not each.is_float)
}

_LONGEST_PRODUCT = 8  # factors of a whole power that is multiplied out
DIVISION, LONG = 4, 8  # costs, where an addition has 1


class Primitive(NamedTuple):
    value: Callable[..., Vector]
    # From the arguments' tangents, the result and the arguments. Without it the result has none.
    tangent: Callable[..., Tangent] | None = None
    cost: int = 1
    takes_only_floats: bool = False  # though NumPy's function takes integers as they are


def chained(tangent: Vector, slope: Any) -> Vector:
    """What does not change stays so, even where the slope is infinite."""
    return where(tangent == 0, 0, tangent * slope)


def _with_slopes(*slopes: Callable[..., Any]) -> Callable[..., Tangent]:
    """The chain rule. Each slope takes the result and the arguments."""

    def tangent(tangents: Sequence[Tangent], *values: Vector) -> Tangent:
        pairs = zip(tangents, slopes, strict=True)
        terms = [chained(own, slope(*values)) for own, slope in pairs if own is not None]
        return tree(operator.add, terms)

    return tangent


def _picked(mask: Vector, chosen: Tangent, otherwise: Tangent) -> Tangent:
    if chosen is None and otherwise is None:
        return None
    return where(mask, 0 if chosen is None else chosen, 0 if otherwise is None else otherwise)


def _quotient_tangent(tangents: Sequence[Tangent], y: Vector, _: Vector, b: Vector) -> Tangent:
    """A sigmoid that is spelt out has a slope of 0 even where its `exp` overflows."""
    da, db = tangents
    change = da if db is None else (0 if da is None else da) - chained(y, db)
    assert change is not None
    return chained(change, 1 / b)


def _share(wins: Vector, a: Vector, b: Vector) -> Vector:
    """Of the gradient of a maximum or minimum. A tie splits it, as in PyTorch."""
    return where(a == b, 0.5, _as_number(wins, a))


def _as_number(mask: Vector, like: Vector) -> Vector:
    return where(mask, constant(1, like.element, like.lanes), 0)


def is_quick_exponent(exponent: float) -> bool:
    """Whether products or a square root give such a power, and so repay a kernel of its own."""
    return abs(exponent) == 0.5 or (abs(exponent) <= _LONGEST_PRODUCT and exponent % 1 == 0)


def _power(base: Vector, exponent: Any) -> Vector:
    """`exponent` is a vector, perhaps of float64, or a literal."""
    if not isinstance(exponent, Vector):
        if exponent == 0:
            return constant(1, base.element, base.lanes)
        if abs(exponent) == 0.5:
            return sqrt(base) if exponent > 0 else where(base == -math.inf, 0, 1 / abs(sqrt(base)))
        if is_quick_exponent(exponent):
            return tree(operator.mul, [base if exponent > 0 else 1 / base] * int(abs(exponent)))
        exponent = constant(exponent, FLOAT64, base.lanes)
    if exponent.element != FLOAT32 or not dispatch.has(Capability.FMA):
        return _any_power(base, exponent)
    # As for a gamma curve. Whole powers have to come out exactly.
    is_usual = (abs(exponent) < _LONGEST_PRODUCT) & (rint(exponent) != exponent)
    is_usual &= (base >= 0) & (base < math.inf)
    of_zero = where(exponent < 0, constant(math.inf, FLOAT32), 0)
    usual = where(base == 0, of_zero, fn.moderate_power(base, exponent))
    return choose(  # type: ignore[no-any-return]
        ~any_true(~is_usual),
        lambda: usual,
        lambda: where(is_usual, usual, _any_power(base, exponent)),
    )


def _any_power(base: Vector, exponent: Vector) -> Vector:
    is_even = rint(exponent * 0.5) * 2 == exponent
    of_minus_one = where(rint(exponent) == exponent, 2 * _as_number(is_even, base) - 1, math.nan)
    is_one = (exponent == 0) | (base == 1) | ((base == -1) & (abs(exponent) == math.inf))
    result = where(is_one, 1, fn.power(base, exponent, of_minus_one))
    if base.element == FLOAT32:  # whose powers are rounded from float64
        return result
    is_whole = (rint(base) == base) & (rint(exponent) == exponent) & (exponent > 0)
    return where(is_whole, rint(result), result)


def _slope_in_base(_: Vector, base: Vector, exponent: Any) -> Any:
    if isinstance(exponent, Vector):
        return chained(exponent.astype(base.element), _power(base, exponent - 1))
    return exponent and exponent * _power(base, exponent - 1)


def _function(value: Callable[..., Vector], *slopes: Callable[..., Any]) -> Primitive:
    return Primitive(value, _with_slopes(*slopes), LONG)


def _logarithm(base: int) -> Primitive:
    return _function(lambda a: fn.log(a, base), lambda y, a: 1 / math.log(base) / a)


def _rounding(of_floats: Callable[[Vector], Vector]) -> Primitive:
    return Primitive(lambda a: of_floats(a) if a.is_float else a)


def _floor(a: Vector) -> Vector:
    return where(rint(a) > a, rint(a) - 1, rint(a))


def _absolute(a: Vector) -> Vector:
    return abs(a) if a.element.kind in ("float", "signed") else a


def _sign(a: Vector) -> Vector:
    return where(a > 0, 1, where(a < 0, -1, _absolute(a)))


def _maximum(a: Vector, b: Vector) -> Vector:
    return FORMULAS["maximum"].value(a, b) if a.is_float else maximum(a, b)


def _minimum(a: Vector, b: Vector) -> Vector:
    return FORMULAS["minimum"].value(a, b) if a.is_float else minimum(a, b)  # type: ignore[no-any-return]


def _shift(shift: Callable[[Any, Any], Vector], a: Vector, count: Vector) -> Vector:
    """A count that is negative or too large shifts all bits out."""
    last = a.element.bits - 1
    is_too_large = count.view(unsigned(a.element.bits)) > last
    return where(is_too_large, shift(shift(a, last), 1), shift(a, count & last))


def _as_type(target: Format, a: Vector) -> Vector:
    """NumPy's `astype`."""
    if target.kind == "bool":
        return a if a.element == MASK else a != 0
    if not target.is_float:
        return _truncated(a, target) if a.is_float else a.astype(target)
    if target.bits > 16:
        return a.astype(target)
    by_way_of_float32 = target == BFLOAT16 or a.element == MASK
    return decode(encode(a.astype(FLOAT32) if by_way_of_float32 else a, target), target)


def _truncated(a: Vector, target: Format) -> Vector:
    """What does not fit wraps as on x86, where it goes by way of int32 or int64."""
    between = INT64 if target.bits == 64 or target == UINT32 else INT32
    lowest = between.limits[0]
    whole = where(abs(a) < -float(lowest), a.astype(between), lowest).astype(target)
    if target != UINT64:
        return whole
    return where(a >= 2.0**63, where(a < 2.0**64, a.astype(UINT64), 0), whole)


def _rounded(target: Format, a: Vector, zero_point: Vector) -> Vector:
    return decode(encode(a, target, True, zero_point), target)


def _unchanged(tangents: Sequence[Tangent], y: Vector, a: Vector) -> Tangent:
    return tangents[0]


def _conversions(target: Format) -> dict[str, Primitive]:
    """`as` is NumPy's; `cast` is that of primnorm, and `round` adds a zero point to it."""
    return {
        f"as {target.name}": Primitive(partial(_as_type, target), _unchanged),
        f"cast {target.name}": Primitive(lambda a: decode(encode(a, target), target), cost=2),
        f"round {target.name}": Primitive(partial(_rounded, target), cost=DIVISION),
    }


_COMPARISONS = {
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
}
COMPARISONS = tuple(_COMPARISONS)

PRIMITIVES = {
    "add": Primitive(operator.add, _with_slopes(lambda *_: 1, lambda *_: 1)),
    "subtract": Primitive(operator.sub, _with_slopes(lambda *_: 1, lambda *_: -1)),
    "multiply": Primitive(operator.mul, _with_slopes(lambda y, a, b: b, lambda y, a, b: a)),
    "divide": Primitive(operator.truediv, _quotient_tangent, DIVISION),
    "negative": Primitive(operator.neg, _with_slopes(lambda *_: -1)),
    "positive": Primitive(lambda a: a, _unchanged, cost=0),
    "reciprocal": Primitive(lambda a: 1 / a, _with_slopes(lambda y, a: -y * y), DIVISION, True),
    "power": _function(_power, _slope_in_base, lambda y, a, b: chained(y, fn.log(a))),
    "square": Primitive(lambda a: a * a, _with_slopes(lambda y, a: 2 * a)),
    "sqrt": Primitive(sqrt, _with_slopes(lambda y, a: 0.5 / y), DIVISION),
    "hypot": _function(fn.hypot, lambda y, a, b: a / y, lambda y, a, b: b / y),
    **dict.fromkeys(
        ("absolute", "fabs"),
        Primitive(
            _absolute, _with_slopes(lambda y, a: _as_number(a > 0, a) - _as_number(a < 0, a))
        ),
    ),
    "exp": _function(fn.exp, lambda y, a: y),
    "exp2": _function(fn.exp2, lambda y, a: y * math.log(2)),
    "expm1": _function(fn.expm1_anywhere, lambda y, a: fn.exp(a)),
    "log": _function(fn.log, lambda y, a: 1 / a),
    "log1p": _function(fn.log1p, lambda y, a: 1 / (1 + a)),
    "log2": _logarithm(2),
    "log10": _logarithm(10),
    "logaddexp": _function(
        fn.logaddexp, lambda y, a, b: fn.sigmoid(a - b), lambda y, a, b: fn.sigmoid(b - a)
    ),
    "tanh": _function(fn.tanh, lambda y, a: fn.sigmoid_slope(2 * a, 4)),
    "expit": _function(fn.sigmoid, lambda y, a: fn.sigmoid_slope(a)),
    "erf": _function(fn.erf, lambda y, a: fn.exp(-a * a) * (2 / math.sqrt(math.pi))),
    "sin": _function(trigonometry.sin, lambda y, a: trigonometry.cos(a)),
    "cos": _function(trigonometry.cos, lambda y, a: -trigonometry.sin(a)),
    "arctan2": _function(
        trigonometry.arctan2,
        lambda y, a, b: b / fn.hypot(a, b) / fn.hypot(a, b),
        lambda y, a, b: -a / fn.hypot(a, b) / fn.hypot(a, b),
    ),
    "floor": _rounding(_floor),
    "ceil": _rounding(lambda a: -_floor(-a)),
    "trunc": _rounding(lambda a: copysign(_floor(abs(a)), a)),
    "rint": _rounding(rint),
    "sign": Primitive(_sign),
    "maximum": Primitive(
        _maximum,
        _with_slopes(lambda y, a, b: _share(a > b, a, b), lambda y, a, b: _share(b > a, a, b)),
    ),
    "minimum": Primitive(
        _minimum,
        _with_slopes(lambda y, a, b: _share(a < b, a, b), lambda y, a, b: _share(b < a, a, b)),
    ),
    "clip": Primitive(
        lambda a, low, high: _minimum(_maximum(a, low), high),
        lambda d, y, a, low, high: _picked(y == a, d[0], _picked(y == high, d[2], d[1])),
        cost=2,
    ),
    "where": Primitive(where, lambda d, y, mask, a, b: _picked(mask, d[1], d[2])),
    **{name: Primitive(relation) for name, relation in _COMPARISONS.items()},
    "isnan": Primitive(lambda a: a != a),
    "isinf": Primitive(lambda a: abs(a) == math.inf, takes_only_floats=True),
    "isfinite": Primitive(lambda a: abs(a) < math.inf, takes_only_floats=True),
    **dict.fromkeys(("bitwise_and", "logical_and"), Primitive(operator.and_)),
    **dict.fromkeys(("bitwise_or", "logical_or"), Primitive(operator.or_)),
    **dict.fromkeys(("bitwise_xor", "logical_xor"), Primitive(operator.xor)),
    **dict.fromkeys(("invert", "logical_not"), Primitive(operator.invert)),
    "left_shift": Primitive(partial(_shift, operator.lshift)),
    "right_shift": Primitive(partial(_shift, operator.rshift)),
    **{name: each for target in TYPES.values() for name, each in _conversions(target).items()},
    # A Python number, as it is compared with an array of such a type.
    **{f"beside {name}": Primitive(rounding, _unchanged) for name, rounding in ROUNDINGS.items()},
    # The post-ops, on values and operands of one float type.
    **{
        f"step {name}": Primitive(each.value, cost=LONG if each.is_long else 2)
        for name, each in FORMULAS.items()
        if not each.own_types and " " not in name
    },
}


def cost_of(name: str, exponent: float | None = None) -> int:
    """`exponent` is that of a power, if it is compiled in."""
    if exponent is None:
        return PRIMITIVES[name].cost
    return 2 if exponent >= 0 and exponent % 1 == 0 else DIVISION
