"""Rounds `t / scale` to an integer as the true division would, without waiting for the divider.

Two reciprocals bracket `1 / scale`. Where both products round alike, so does the quotient between
them. They differ only near a tie, and for huge values and NaN; then the division decides.
"""

from __future__ import annotations

import math
import operator

import numpy as np

from primnorm._simd.control import choose
from primnorm._simd.convert import encode
from primnorm._simd.formats import FLOAT32, INT32, Format
from primnorm._simd.pointer import Pointer
from primnorm._simd.shuffles import fold
from primnorm._simd.spans import Span
from primnorm._simd.vector import Vector, any_true, clamp, fma, where

_MARGIN = 2.0**-22  # more than three roundings: the reciprocal's, a bracket's and the quotient's
_LARGEST_SCALE = 2.0**126  # beyond it, the reciprocal is subnormal and so less exact
_SHIFTER = 1.5 * 2.0**23  # adding it rounds, and leaves the integer in the sum's last bits
_SHIFTER_BITS = int(np.float32(_SHIFTER).view(np.int32))
_BEYOND_BYTES = 512.0  # with any zero point


def suits(at: Span, t: Vector, scale: Pointer, stored: Format) -> bool:
    """Quotients of more than a byte are near a tie too often."""
    if not (stored.is_integer and stored.bits == 8 and t.element == FLOAT32):
        return False
    # The few single vectors at the end of a row would not repay their compiling.
    is_unrolled = at.left is None and at.width > scale.spec.row.width
    return is_unrolled and t.lanes.bit_count() == 1 and scale.operand.access in ("uniform", "any")


def encoded(
    at: Span,
    t: Vector,
    scale: Pointer,
    may_be_zero: bool,
    stored: Format,
    zero_point: Vector | None,
) -> Vector:
    """The bits that stand for `t`."""
    divisor = scale.scalar
    inverse = where(abs(divisor) <= _LARGEST_SCALE, 1 / divisor, math.nan)
    brackets = inverse * (1 - _MARGIN), inverse * (1 + _MARGIN)

    def divided(by: Vector) -> Vector:
        quotient = where(by == 0, 0, t / by) if may_be_zero else t / by
        quotient = where(quotient == quotient, quotient, 0)
        return clamp(quotient, -_BEYOND_BYTES, _BEYOND_BYTES) + _SHIFTER

    def multiplied() -> Vector:
        low, high = (fma(t, each, _SHIFTER) for each in brackets)
        gaps = fold((low - high).bits, scale.spec.row.width * scale.spec.row.channels, operator.or_)
        return choose(~any_true(gaps != 0), lambda: low, lambda: divided(divisor))  # type: ignore[no-any-return]

    if scale.operand.access == "uniform":
        shifted = multiplied()
    else:  # a reciprocal for each lane would take as long as the division
        is_uniform = scale.stride(scale.spec.kernel.levels - 1) == 0
        shifted = choose(is_uniform, multiplied, lambda: divided(scale[at]), likely=False)
    origin = _SHIFTER_BITS if zero_point is None else _SHIFTER_BITS - zero_point.astype(INT32)
    return encode(shifted.bits - origin, stored)
