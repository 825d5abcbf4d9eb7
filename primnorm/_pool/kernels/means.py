"""Means of integers that are rounded to integers, exactly and with ties to even."""

from __future__ import annotations

from primnorm._simd.formats import FLOAT32, INT16, INT128, UINT16, UINT64
from primnorm._simd.vector import Vector, constant, fma, where


def short_quotient(total: Vector, divisor: int) -> Vector:
    """Round a mean of bytes to even. LLVM turns a division by a constant into a multiplication."""
    is_signed = total.element.kind == "signed"
    offset = 128 * divisor if is_signed else 0  # which makes a sum of bytes positive
    total = total.view(UINT16) + offset
    # Only an even divisor can tie. Then one less rounds down, as an even quotient must.
    is_odd = 1 if divisor % 2 else total // divisor & 1
    quotient = (total + (divisor // 2 - 1) + is_odd) // divisor
    return (quotient - offset // divisor).view(INT16)


def nearest(dividend: Vector, divisor: Vector) -> Vector:
    """The integer nearest to a quotient of up to 20 bits, as float32 computes that."""
    shifter = constant(1.5 * 2**FLOAT32.mantissa, FLOAT32)  # adding it rounds
    return fma(dividend.astype(FLOAT32), 1 / divisor.astype(FLOAT32), shifter).bits - shifter.bits  # type: ignore[no-any-return]


def small_quotient(total: Vector, divisor: Vector) -> Vector:
    """Round to even a quotient of up to 20 bits. A guess at a half less is right or 1 too low."""
    lowered = total - (divisor >> 1)
    guess = nearest(lowered, divisor)
    wins_tie = guess & (~divisor & 1)
    return where(lowered + wins_tie > guess * divisor, guess + 1, guess)


def exact_quotient(total: Vector, divisor: Vector) -> Vector:
    """Round a 128-bit quotient to even, by long division in 16-bit digits."""
    magnitude: Vector = abs(total)
    quotient, remainder = constant(0, INT128, total.lanes), constant(0, UINT64, total.lanes)
    for shift in range(112, -1, -16):
        current = remainder << 16 | (magnitude >> shift).astype(UINT64) & 0xFFFF
        digit = current // divisor
        quotient, remainder = quotient << 16 | digit.astype(INT128), current - digit * divisor
    quotient += (2 * remainder + (quotient.astype(UINT64) & 1) > divisor).astype(INT128)
    return where(total < 0, -quotient, quotient)
