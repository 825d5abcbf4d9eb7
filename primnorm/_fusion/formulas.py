"""The formula of every post-op, and how a gradient passes back through it.

Both take the post-op's input `t`, then its constants and operands. A gradient takes the incoming
`g` first. Products are in the order in which none overflows before the result does.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from primnorm._simd import functions as fn
from primnorm._simd.convert import decode, encode, rint
from primnorm._simd.formats import FLOAT64, FORMATS, Format
from primnorm._simd.memory import kept_constant
from primnorm._simd.vector import Vector, clamp, constant, fma, maximum, minimum, sqrt, where


class Formula(NamedTuple):
    value: Callable[..., Vector]
    gradient: Callable[..., Vector] | None = None
    operand_gradients: tuple[Callable[..., Vector], ...] = ()  # one for each operand, or none
    is_long: bool = False  # it fills the registers without much unrolling
    # Places of operands that keep their own type, and are not converted to the arithmetic's.
    own_types: tuple[int, ...] = ()


def _like(t: Vector, number: float) -> Vector:
    return constant(number, t.element, t.lanes)


def _rounded_as_in_numpy(stored: Format, number: Vector) -> Vector:
    rounded = decode(encode(number, stored), stored).astype(number.element)
    has_infinity = stored.specials == "ieee"
    return rounded if has_infinity else where(abs(number) <= stored.limits[1], rounded, number)


# NumPy calls a Python number *weak*: it is rounded to the type of the array that it is compared
# with. A formula says "weak" until a plan knows that type, and then has its name in that place.
WEAK = "weak"
ROUNDINGS: dict[str, Callable[..., Vector]] = {
    WEAK: lambda number, *_: number,
    **{
        name: functools.partial(_rounded_as_in_numpy, stored)
        for name, stored in FORMATS.items()
        if stored.is_float and stored.bits < 64 and stored.specials != "exponent"
    },
}


def _comparisons(name: str) -> dict[str, Formula]:
    """With an array, and with a Python number."""

    def indicator(rounding: Callable[..., Vector]) -> Formula:
        return Formula(lambda t, v: where(getattr(operator, name)(t, rounding(v)), _like(t, 1), 0))

    with_numbers = {f"{name} {key}": indicator(rounding) for key, rounding in ROUNDINGS.items()}
    return {name: indicator(lambda v: v), **with_numbers}


def _between(t: Vector, low: Any, high: Any) -> Vector:
    return (t > low) & (t < high)


def _gelu_tanh_argument(t: Vector, cubic: float = 0.044715) -> Vector:
    return fma(t * t, cubic * math.sqrt(8 / math.pi), math.sqrt(8 / math.pi))


def _gated_gradient(g: Vector, t: Vector, argument: Vector, slope: Vector) -> Vector:
    """For `t * sigmoid(argument)`, where `slope` is the argument's derivative."""
    gate = fn.sigmoid(argument)
    bend = gate * (1 - gate)
    return g * (gate + where(bend == 0, 0, t * slope * bend))


def _tanh_of_softplus(t: Vector) -> Vector:
    """Both sides of the fraction are scaled up, so that the smallest results are not flushed."""
    scale = 2.0**t.element.bits
    power = fn.exp_roughly_ranged(minimum(20, t), t.element.bits)
    numerator = power * fma(power, 1 / scale, 2)
    return numerator / (numerator + 2 * scale)


def _mish_gradient(g: Vector, t: Vector) -> Vector:
    gate = _tanh_of_softplus(t)
    return g * fma(t * fn.sigmoid(t), 1 - gate * gate, gate)


def _softplus(t: Vector, beta: Vector) -> Vector:
    scaled = t * beta
    soft = (maximum(0, scaled) + fn.log1p_of_fraction(fn.exp(-abs(scaled)))) / beta
    return where(scaled > 20, t, soft)


def _hardswish_gradient(g: Vector, t: Vector, alpha: Vector, beta: Vector) -> Vector:
    ramp = alpha * t + beta
    return where(ramp <= 0, 0, where(ramp >= 1, g, g * fma(alpha, t, ramp)))


def _power_gradient(g: Vector, t: Vector, alpha: Vector, exponent: Vector, sign: Vector) -> Vector:
    factor = alpha.astype(FLOAT64) * exponent
    return g * where(exponent == 1, alpha, fn.power(t, exponent - 1, -sign, factor))


FORMULAS = {
    # Of a 0 that it knows, LLVM would make a comparison and a mask.
    "relu": Formula(lambda t: maximum(kept_constant(0, t), t), lambda g, t: where(t <= 0, 0, g)),
    "leaky_relu": Formula(
        lambda t, slope: where(t > 0, t, t * slope), lambda g, t, slope: where(t > 0, g, g * slope)
    ),
    "elu": Formula(
        lambda t, alpha: where(t > 0, t, alpha * fn.expm1(clamp(t, -80, 0))),
        lambda g, t, alpha: where(t > 0, g, g * (alpha * fn.exp_roughly_ranged(t))),
        is_long=True,
    ),
    "gelu": Formula(
        lambda t: t * fn.normal_cdf(t),
        lambda g, t: g * fma(t, fn.normal_density(t), fn.normal_cdf(t)),
        is_long=True,
    ),
    "gelu_tanh": Formula(
        lambda t: t * fn.sigmoid(t * _gelu_tanh_argument(t)),
        lambda g, t: _gated_gradient(
            g, t, t * _gelu_tanh_argument(t), _gelu_tanh_argument(t, 3 * 0.044715)
        ),
        is_long=True,
    ),
    "softplus": Formula(_softplus, lambda g, t, beta: g * fn.sigmoid(t * beta), is_long=True),
    "mish": Formula(lambda t: t * _tanh_of_softplus(t), _mish_gradient, is_long=True),
    "sigmoid": Formula(fn.sigmoid, lambda g, t: g * fn.sigmoid_slope(t), is_long=True),
    "tanh": Formula(fn.tanh, lambda g, t: g * fn.sigmoid_slope(2 * t, 4), is_long=True),
    "exp": Formula(fn.exp, lambda g, t: g * fn.exp(t), is_long=True),
    "log": Formula(fn.log, lambda g, t: g / t, is_long=True),
    "sqrt": Formula(sqrt, lambda g, t: g / (2 * sqrt(t))),
    "abs": Formula(abs, lambda g, t: where(t > 0, g, where(t < 0, -g, 0))),
    "square": Formula(lambda t: t * t, lambda g, t: g * t * 2),
    "round": Formula(rint, lambda g, t: _like(g, 0)),
    "silu": Formula(
        lambda t, alpha: t * fn.sigmoid(alpha * t),
        lambda g, t, alpha: _gated_gradient(g, t, alpha * t, alpha),
        is_long=True,
    ),
    # Not fused: 3 * (1/6) + 0.5 must land on the kink exactly.
    "hardsigmoid": Formula(
        lambda t, alpha, beta: clamp(alpha * t + beta, 0, 1),
        lambda g, t, alpha, beta: where(_between(alpha * t + beta, 0, 1), g * alpha, 0),
    ),
    "hardswish": Formula(
        lambda t, alpha, beta: t * clamp(alpha * t + beta, 0, 1), _hardswish_gradient
    ),
    "linear": Formula(lambda t, alpha, beta: fma(alpha, t, beta), lambda g, t, alpha, _: g * alpha),
    "clip": Formula(clamp, lambda g, t, low, high: where((t >= low) & (t <= high), g, 0)),
    # A float32 exponent would be too coarse for a large base.
    "pow": Formula(
        lambda t, alpha, exponent, sign: fn.power(t, exponent, sign, alpha),
        _power_gradient,
        is_long=True,
        own_types=(1,),
    ),
    "pow_0": Formula(lambda t, alpha: alpha, lambda g, t, alpha: _like(g, 0)),
    "pow_0.5": Formula(lambda t, alpha: alpha * sqrt(t), lambda g, t, a: g * (a / (2 * sqrt(t)))),
    "pow_2": Formula(lambda t, alpha: alpha * t * t, lambda g, t, alpha: g * (alpha * t) * 2),
    "pow_3": Formula(lambda t, alpha: alpha * t * t * t, lambda g, t, a: g * (a * t * t) * 3),
    "add": Formula(lambda t, v: t + v, lambda g, t, v: g, (lambda g, t, v: g,)),
    "sub": Formula(lambda t, v: t - v, lambda g, t, v: g, (lambda g, t, v: -g,)),
    "mul": Formula(lambda t, v: t * v, lambda g, t, v: g * v, (lambda g, t, v: g * t,)),
    "div": Formula(lambda t, v: t / v),
    "maximum": Formula(lambda t, v: where(t != t, t, maximum(t, v))),
    "minimum": Formula(lambda t, v: where(t != t, t, minimum(t, v))),
    **_comparisons("ge"),
    **_comparisons("gt"),
    **_comparisons("le"),
    **_comparisons("lt"),
    **_comparisons("eq"),
    **_comparisons("ne"),
    "is_number": Formula(lambda t: where(t == t, _like(t, 1), 0)),
    "number_or_0": Formula(lambda t: where(t == t, t, 0)),
    "where": Formula(lambda t, condition, v: where(condition != 0, t, v), own_types=(0,)),
}
