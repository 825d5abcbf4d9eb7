"""Elementary functions as vector code, to the precision of float32 or float64."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from primnorm import dispatch
from primnorm._simd.convert import CURRENT_ROUNDING
from primnorm._simd.formats import FLOAT32, FLOAT64, INT32, signed
from primnorm._simd.memory import kept_constant
from primnorm._simd.shuffles import concatenate, split
from primnorm._simd.vector import (
    I32,
    Vector,
    call,
    clamp,
    constant,
    copysign,
    fma,
    maximum,
    minimum,
    sqrt,
    where,
)
from primnorm.dispatch import Capability

# ln 2 in two parts; the first is short, so that its product with an exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = -2.1219444005469058e-4
_LOG10_2_HIGH, _LOG10_2_LOW = 0.301025390625, 4.605038981195214e-6

# log(erfc(a)) / a on [0, 4], a minimax fit with a relative error of 2e-7 in erf.
_LOG_ERFC = (
    *(-1.12837939, -0.636604013, -0.102946012, 0.0198132137),
    *(-1.03700303e-3, -5.618614e-4, 1.08529428e-4),
)

# log2(2 Φ(-a)) / a on [0, 6], a minimax fit weighted by the effect on GELU, which is under 3e-7.
_NORMAL_TAIL = (-1.1511278, -0.45900431, -0.053101126, 7.8859907e-3, -7.1316073e-4, 2.7188391e-5)

# 2**f on [-1/2, 1/2], a minimax fit with a relative error of 1e-7.
_EXP2 = (1, 0.693146978, 0.240222421, 0.0555073374, 0.00967151265, 0.00132647271)


def polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    """Lowest power first."""
    *lower, result = (kept_constant(each, x) for each in coefficients)
    for coefficient in reversed(lower):
        result = fma(result, x, coefficient)
    return result


def exp(x: Vector) -> Vector:
    limit = 2 * (x.element.bias - 2) * math.log(2)
    x = clamp(x, -limit, limit)
    exponent, nearest = nearest_integer(x, 1 / math.log(2))
    rest = fma(nearest, -_LN2_LOW, fma(nearest, -_LN2_HIGH, x))
    power = polynomial(rest, [1, *_expm1_series(x)])
    # A product that underflows is slow, and masked logits give many.
    is_zero = x < (math.log2(x.element.least_positive) - 1) * math.log(2)
    return _scaled(where(is_zero, 0, power), exponent, nearest)


def exp2(x: Vector, factor: Vector | None = None) -> Vector:
    """Exact for whole numbers. A `factor` can bring a result back into range."""
    limit = 2 * (x.element.bias - 2)
    exponent, nearest = nearest_integer(x := clamp(x, -limit, limit), 1)
    return _scaled(_exp2_of_fraction(x - nearest), exponent, nearest, factor)


def _exp2_of_fraction(x: Vector) -> Vector:
    series = enumerate([1, *_expm1_series(x)])
    return polynomial(x, [coefficient * math.log(2) ** k for k, coefficient in series])


def _scaled(
    value: Vector, exponent: Vector, nearest: Vector, factor: Vector | None = None
) -> Vector:
    """By 2 to the `exponent`, which `nearest` has as a float.

    Two half scalings reach the subnormals and overflow where they should.
    """
    lanes = 512 // value.element.bits
    if (
        factor is None
        and dispatch.has(Capability.SCALING)
        and value.lanes % lanes == 0 < value.lanes
    ):
        name = f"llvm.x86.avx512.mask.scalef.p{'s' if value.element == FLOAT32 else 'd'}.512"
        rest = constant(-1, signed(lanes)).value, I32(CURRENT_ROUNDING)
        pairs = zip(split(value, lanes), split(nearest, lanes), strict=True)
        parts = [call(name, a.value.type, a.value, b.value, a.value, *rest) for a, b in pairs]
        return concatenate([Vector(part, value.element) for part in parts])
    half = (exponent.astype(INT32) >> 1).astype(exponent.element)
    halfway = value * _power_of_two(half, value)
    return (halfway if factor is None else halfway * factor) * _power_of_two(exponent - half, value)


def exp_roughly_ranged(x: Vector, doublings: int = 0) -> Vector:
    """A cheaper `exp`, which gives 0 for subnormal results and inf for the very largest.

    The result is doubled so many times, at no cost, and its range moves along.
    """
    lowest, highest = -x.element.bias - doublings, x.element.bias + 1 - doublings
    exponent, fraction = _reduced(clamp(x, lowest * math.log(2), highest * math.log(2)))
    return (fraction + 1) * _power_of_two(exponent + doublings, x)


def exp_of_negative(x: Vector) -> Vector:
    """The cheapest `exp`, for x up to 0. In float32 its relative error is under 2e-7 * (1 - x).

    What would be subnormal is 0, and exp(0) is exactly 1.
    """
    if x.element != FLOAT32:
        return exp_roughly_ranged(x)
    x = maximum(kept_constant(-FLOAT32.bias * math.log(2), x), x)
    # Adding the shifter leaves a biased exponent.
    shifter = kept_constant(1.5 * 2**FLOAT32.mantissa + FLOAT32.bias, x)
    shifted = fma(x, per_doubling := kept_constant(math.log2(math.e), x), shifter)
    fraction = fma(x, per_doubling, shifter - shifted)
    return polynomial(fraction, _EXP2) * (shifted.bits << FLOAT32.mantissa).view(FLOAT32)


def expm1(x: Vector) -> Vector:
    """For |x| of at most 80."""
    exponent, fraction = _reduced(x)
    scale = _power_of_two(exponent, x)
    return fma(fraction, scale, scale - 1)


def sigmoid(x: Vector) -> Vector:
    """Both sides of the fraction are scaled down, or the smallest results would be 1 / inf."""
    one = 2.0**-x.element.bits
    return one / (one + exp_roughly_ranged(-x, -x.element.bits))


def sigmoid_slope(x: Vector, factor: float = 1) -> Vector:
    """The derivative, which is `sigmoid(x) * sigmoid(-x)`. It is scaled as `sigmoid` is."""
    one = 2.0**-x.element.bits
    power = exp_roughly_ranged(-abs(x), x.element.bits)
    total = fma(power, one, 1)
    return power / (total * total) * (one * factor)


def tanh(x: Vector) -> Vector:
    """Where one rounding would spoil the reduction of the argument, the result is flat."""
    size, element = minimum(20, abs(x)), x.element
    shifter = 1.5 * 2.0**element.mantissa + element.bias  # adding it leaves a biased exponent
    shifted = fma(size, 2 / math.log(2), shifter)
    rest = fma(shifted - shifter, -math.log(2) / 2, size)
    series = [coefficient * 2 ** (k + 1) for k, coefficient in enumerate(_expm1_series(x))]
    scale = (shifted.bits << element.mantissa).view(element)
    grown = fma(polynomial(rest, series) * rest, scale, scale - 1)
    return copysign(grown / (grown + 2), x)


def expm1_anywhere(x: Vector) -> Vector:
    """With two half scalings, as in `_scaled`."""
    exponent, fraction = _reduced(clamp(x, -40, 2 * (x.element.bias - 2) * math.log(2)))
    half = (exponent.astype(INT32) >> 1).astype(exponent.element)
    scale, rest = _power_of_two(half, x), _power_of_two(exponent - half, x)
    return where(x == 0, x, fma(fraction, scale, scale - _power_of_two(half - exponent, x)) * rest)


def log1p(x: Vector) -> Vector:
    """The last term makes up for the rounding of 1 + x."""
    total = 1 + x
    correction = where((total > 0) & (total < math.inf), (x - (total - 1)) / total, 0)
    return where(x == 0, x, log(total) + correction)


def _log_parts(x: Vector) -> tuple[Vector, Vector]:
    """Of a positive number: its power of two, and the natural logarithm of what that leaves."""
    element = x.element
    is_subnormal = x < 2.0 ** (1 - x.element.bias)
    bits = where(is_subnormal, x * 2.0**element.mantissa, x).bits
    # Split into a power of two and a factor within √2 of 1.
    offset = bits - int(np.array(math.sqrt(0.5), element.dtype).view(f"i{element.size}"))
    factor = (bits - (offset & -1 << element.mantissa)).view(element)
    upper = (offset >> element.bits - 32).astype(INT32)
    exponent = (upper >> element.mantissa - element.bits + 32).astype(element)
    exponent = where(is_subnormal, exponent - element.mantissa, exponent)
    return exponent, _twice_atanh((factor - 1) / (factor + 1), 0.172)


def log(x: Vector, base: float = math.e) -> Vector:
    exponent, of_factor = _log_parts(x)
    of_factor = of_factor if base == math.e else of_factor * (1 / math.log(base))
    if base == 10:  # one rounding at the end makes its powers exact, so `floor` counts digits
        result = fma(exponent, _LOG10_2_HIGH, fma(exponent, _LOG10_2_LOW, of_factor))
    else:
        result = fma(exponent, math.log(2, base), of_factor)
    special = where(x == 0, -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), result, special)


def power(
    x: Vector, exponent: Vector, of_minus_one: Vector, factor: Vector | None = None
) -> Vector:
    """`factor * x ** exponent`, given `(-1) ** exponent`.

    Float64 keeps a large logarithm's error small.
    """
    logarithm = log(abs(x).astype(FLOAT64), 2) * exponent.astype(FLOAT64)
    size = exp2(logarithm, None if factor is None else factor.astype(FLOAT64)).astype(x.element)
    keeps_sign = (x.bits < 0) & (of_minus_one < 0)
    return where((x > -math.inf) & (x < 0), size * of_minus_one, where(keeps_sign, -size, size))


def moderate_power(x: Vector, exponent: Vector) -> Vector:
    """For a positive, finite `x`. The error is about an ulp for every 2 of the exponent."""
    doublings, of_factor = _log_parts(x)
    small, limit = of_factor * (exponent * (1 / math.log(2))), 2 * (x.element.bias - 2)
    whole, nearest = nearest_integer(clamp(fma(doublings, exponent, small), -limit, limit), 1)
    rest = clamp(fma(doublings, exponent, -nearest) + small, -1, 1)
    return _scaled(_exp2_of_fraction(rest), whole, nearest)


def logaddexp(a: Vector, b: Vector) -> Vector:
    distance = where(a == b, 0, abs(a - b))  # two like infinities have none
    return maximum(a, b) + log1p_of_fraction(exp(-distance))


def hypot(a: Vector, b: Vector) -> Vector:
    """Both are scaled if a square would leave the range."""
    a, b, far = abs(a), abs(b), 2.0 ** (a.element.bias // 2 - 2)
    larger, shift = maximum(a, b), constant(2.0 ** (3 * a.element.bias // 4), a.element)
    is_huge, is_tiny = larger > far, larger < 1 / far * 2.0**a.element.mantissa
    scale = where(is_huge, 1 / shift, where(is_tiny, shift, 1))
    length = sqrt(fma(a * scale, a * scale, (b * scale) * (b * scale)))
    length *= where(is_huge, shift, where(is_tiny, 1 / shift, 1))
    return where((a == math.inf) | (b == math.inf), math.inf, length)


def erf(x: Vector) -> Vector:
    if x.element == FLOAT32:
        distance = minimum(4, abs(x))
        return copysign(expm1(distance * polynomial(distance, _LOG_ERFC)), x)
    series = [
        2 / math.sqrt(math.pi) * (-1) ** k / math.factorial(k) / (2 * k + 1) for k in range(18)
    ]
    far = copysign(1 - 2 * normal_cdf(abs(x) * -math.sqrt(2)), x)
    return where(abs(x) < 1, x * polynomial(x * x, series), far)


def log1p_of_fraction(x: Vector) -> Vector:
    """For x from 0 to 1."""
    return _twice_atanh(x / (x + 2), 1 / 3)


def normal_density(x: Vector) -> Vector:
    return exp_roughly_ranged(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))


def normal_cdf(x: Vector) -> Vector:
    """Φ, which is (1 + erf(x / √2)) / 2."""
    distance = abs(x)
    if x.element == FLOAT32:
        logarithm = polynomial(distance, [math.log(2) * c for c in (-1, *_NORMAL_TAIL)])
        exponent, fraction = _reduced(logarithm)
        tail = where(distance > 6, 0, (fraction + 1) * _power_of_two(exponent, x))
    else:
        near = 4 / (4 + minimum(36, distance))
        smooth = polynomial(fma(near, 2 / 0.9, -1.1 / 0.9), _mills_ratio())
        tail = smooth * near * exp_roughly_ranged(x * x * -0.5)
    return where(x > 0, 1 - tail, tail)


@functools.cache
def _mills_ratio() -> list[float]:
    """Φ(-a) exp(a²/2) / t, which is smooth in t = 4 / (4 + a); t from 0.1 to 1 maps to ±1."""

    def ratio(t: float) -> float:
        a = 4 / t - 4
        return math.erfc(a / math.sqrt(2)) * math.exp(a * a / 2) / (2 * t)

    series = Chebyshev.interpolate(np.vectorize(lambda u: ratio(0.55 + 0.45 * u)), 20)
    return [float(c) for c in series.convert(kind=Polynomial).coef]


def _power_of_two(exponent: Vector, like: Vector) -> Vector:
    return (exponent + like.element.bias << like.element.mantissa).view(like.element)


def _reduced(x: Vector) -> tuple[Vector, Vector]:
    """An integer n and a float f with exp(x) = 2**n * (1 + f)."""
    exponent, nearest = nearest_integer(x, 1 / math.log(2))
    rest = fma(nearest, -_LN2_LOW, fma(nearest, -_LN2_HIGH, x))
    return exponent, polynomial(rest, _expm1_series(x)) * rest


def nearest_integer(x: Vector, factor: float) -> tuple[Vector, Vector]:
    """That to `x * factor`, which must be small: as an integer, and as a float."""
    shifter = np.array(1.5 * 2.0**x.element.mantissa, x.element.dtype)  # adding it rounds
    shifted = fma(x, factor, float(shifter))
    return shifted.bits - int(shifter.view(f"i{x.element.size}")), shifted - float(shifter)


def _expm1_series(x: Vector) -> list[float]:
    """Of expm1(x) / x, for |x| up to ln(2) / 2."""
    return [1 / math.factorial(k + 1) for k in range(6 if x.element == FLOAT32 else 13)]


def _twice_atanh(x: Vector, largest: float) -> Vector:
    terms = math.ceil(x.element.mantissa / -math.log2(largest**2))
    return x * polynomial(x * x, [2 / (2 * k + 1) for k in range(terms)])
