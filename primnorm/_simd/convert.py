"""Between the formats of memory and the types of registers, with one correct rounding."""

from __future__ import annotations

import math
import operator

import numpy as np
from llvmlite import ir

from primnorm import dispatch
from primnorm._simd.control import choose, no_instruction, unspeculated
from primnorm._simd.formats import (
    BFLOAT16,
    FLOAT8_E5M2,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT16,
    INT32,
    INT64,
    MASK,
    UINT8,
    UINT16,
    UINT64,
    Format,
    signed,
    unsigned,
)
from primnorm._simd.integers import can_pack_to_bytes, packed_to_bytes
from primnorm._simd.shuffles import concatenate, pieces, split, tree
from primnorm._simd.vector import (
    I32,
    Vector,
    any_true,
    call,
    clamp,
    constant,
    copysign,
    count_true,
    either_is_nan,
    from_lanes,
    intrinsic,
    ir_type,
    maximum,
    minimum,
    where,
)
from primnorm.dispatch import Capability

_INFINITY = 0x7F800000  # float32's bits
_NANS_AND_SUBNORMALS = 0b1010_0001  # for vfpclassps
CURRENT_ROUNDING = 4
_ROUNDING_OF_A_MEAN = 4e-6  # at most, as pools and resizes promise


def raw_type(stored: Format) -> Format:
    """The register type that holds a format's bits."""
    if stored.swapped or stored.kind == "bool" or (stored.is_float and stored.bits < 32):
        return unsigned(stored.bits)
    return stored.in_registers


def piece_to_load(stored: Format, lanes: int) -> int:
    """How many of these lanes `decode` wants from one load."""
    return 8 if stored == BFLOAT16 and _is_avx2() and lanes % 8 == 0 else lanes


def decode(raw: Vector, stored: Format) -> Vector:
    """The exact value of stored bits: small floats become float32."""
    if stored.swapped:
        raw, stored = intrinsic("bswap", raw).view(raw_type(stored.native)), stored.native
    if stored.kind == "bool":
        return minimum(raw, 1)
    if not stored.is_float and stored.spare_bits:
        lowest = stored.limits[0]  # flipping the sign bit, and subtracting it, extends the sign
        return (raw & (1 << stored.code_bits) - 1 ^ -lowest) + lowest
    if not stored.is_float or stored.bits >= 32:
        return raw
    if stored == BFLOAT16:
        return _decode_bfloat16(raw)
    if stored.specials == "exponent":
        power = (raw.astype(INT32) << 23).view(FLOAT32)
        return where(power == math.inf, math.nan, maximum(power, stored.limits[0]))
    if _converts_halves() and stored.limits[1] <= FLOAT16.limits[1] and stored.bias <= FLOAT16.bias:
        return _decode_as_half(raw, stored)
    return _decode_small_float(raw, stored)


def encode(
    value: Vector, stored: Format, saturate: bool = False, zero_point: Vector | None = None
) -> Vector:
    """The bits that stand for `value`, rounded to even; integers are clamped."""
    if stored.swapped:
        raw = encode(value, stored.native, saturate, zero_point)
        return intrinsic("bswap", raw.view(raw_type(stored)))
    if stored.kind == "bool":
        return (value != 0).astype(UINT8)
    if not stored.is_float:
        return (
            _round_to_integer(value, stored, zero_point) if value.is_float else _fit(value, stored)
        )
    if not value.is_float:
        value = _integer_to_float(value, stored)
    if stored == FLOAT64:
        value = value.astype(FLOAT64)
    if stored.specials == "none":
        value, saturate = where(value == value, value, 0), True
    if saturate:
        value = clamp(value, *stored.limits)
    if stored.bits >= 32:
        return value.astype(stored)
    if value.element == FLOAT64:
        value = _round_to_odd(value)
    if stored == FLOAT16 and _converts_halves():
        return value.astype(FLOAT16).view(raw_type(stored))
    if stored == BFLOAT16:
        return _encode_bfloat16(value)
    if stored.specials == "exponent":  # only for what it holds exactly: this does not round
        return (value.bits >> 23).astype(raw_type(stored))
    return _encode_small_float(value, stored)


def rounded_to(value: Vector, stored: Format) -> Vector:
    """A float as it would come back from another float format, which saturates."""
    return decode(encode(value, stored, saturate=True), stored).astype(value.element)


def regained(value: Vector, gain: Vector) -> Vector:
    """`value * gain`, for a mean of values that were scaled down so that their sum is finite.

    A mean of the type's largest values may be rounded to just beyond them, and is then the largest.
    """
    largest = value.element.limits[1]

    def saturated() -> Vector:
        is_near = abs(value) * (1 - _ROUNDING_OF_A_MEAN) <= largest / gain
        return where(is_near, clamp(value * gain, -largest, largest), value * gain)

    if len(pieces(value)) > 1:  # so many lanes would cross a branch one by one
        return saturated()
    # A sum keeps what is not finite.
    is_suspect = ~(abs(tree(operator.add, _registers(value * gain))) < math.inf)
    return choose(~any_true(is_suspect), lambda: value * gain, lambda: unspeculated(saturated))  # type: ignore[no-any-return]


def rint(value: Vector) -> Vector:
    """Round to the nearest integer, ties to even."""
    if dispatch.has(Capability.ROUNDING):
        return intrinsic("roundeven", value)
    first_without_fraction = 2.0**value.element.mantissa
    magnitude = abs(value)
    rounded = copysign(magnitude + first_without_fraction - first_without_fraction, value)
    return where(magnitude < first_without_fraction, rounded, value)


def floor_divide(dividend: Vector, divisor: Vector) -> Vector:
    """For integers that are held as floats, which vectors can divide."""
    return rint((dividend + 0.5) / divisor - 0.5)


def difference(value: Vector, zero_point: Vector, result: Format) -> Vector:
    """`value - zero_point` for integers, exact until its one rounding to the float `result`."""
    if value.is_float:  # which holds them
        return value.astype(result) - zero_point.astype(result)  # type: ignore[no-any-return]
    if value.element.bits <= 16:
        return (value.astype(INT32) - zero_point.astype(INT32)).astype(result)
    if value.element.bits == 32:
        return (value.astype(FLOAT64) - zero_point.astype(FLOAT64)).astype(result)
    zero_point = zero_point.astype(value.element)
    distance = (maximum(value, zero_point) - minimum(value, zero_point)).view(UINT64).astype(result)
    return where(value < zero_point, -distance, distance)


def float64_parts(value: Vector) -> tuple[Vector, Vector]:
    """A 64-bit integer as the nearest float64, and what that leaves out."""
    upper, lower = ((value & bits).astype(FLOAT64) for bits in (~0x7FF, 0x7FF))
    nearest = upper + lower
    return nearest, lower - (nearest - upper)


def _converts_halves() -> bool:
    """Without the instructions, LLVM would call library functions that are not there."""
    return dispatch.has(Capability.HALVES)


def _is_avx2() -> bool:
    """Its shuffles are cheap only within each half of a register, which LLVM makes little of."""
    return dispatch.has(Capability.AVX2) and not dispatch.has(Capability.BYTE_MASKS)


def _decode_bfloat16(raw: Vector) -> Vector:
    if not _is_avx2() or not raw.lanes or raw.lanes % 8:
        return (raw.astype(INT32) << 16).view(FLOAT32)
    # A load that fills both halves of a register is free, and leaves one shuffle of bytes.
    # If LLVM saw the picks, it would go back to widening and shifting.
    picks = [byte for lane in range(8) for byte in (0x80, 0x80, 2 * lane, 2 * lane + 1)]
    mask = from_lanes([constant(pick, UINT8) for pick in picks])
    kind = ir.FunctionType(mask.value.type, [mask.value.type])
    hidden = no_instruction(kind, "=x,0", [mask.value], is_pinned=False)
    parts = [
        call("llvm.x86.avx2.pshuf.b", hidden.type, part.view(UINT8).tile(32).value, hidden)
        for part in split(raw, 8)
    ]
    return concatenate([Vector(part, UINT8).view(FLOAT32) for part in parts])


def _decode_as_half(raw: Vector, stored: Format) -> Vector:
    """For a format whose exponents fit in float16's."""
    if stored == FLOAT16:
        return raw.view(FLOAT16).astype(FLOAT32)
    upper = raw.astype(INT16) << 16 - stored.code_bits
    if stored == FLOAT8_E5M2:
        return upper.view(FLOAT16).astype(FLOAT32)
    if stored.specials == "ieee":
        return _decode_small_float(raw, stored)
    magnitude = (upper & 0x7FFF) >> FLOAT16.exponent_bits - stored.exponent_bits
    half = upper & -0x8000 | magnitude
    if stored.specials == "fn":  # its one NaN carries into the fifth bit of the exponent
        half |= (magnitude + 0x80) & 0x4000
    elif stored.specials == "fnuz":
        half = where(upper == -0x8000, 0x7E00, half)
    return half.view(FLOAT16).astype(FLOAT32) * 2.0 ** (FLOAT16.bias - stored.bias)


def _decode_small_float(raw: Vector, stored: Format) -> Vector:
    code, bias = raw.astype(INT32), stored.bias
    magnitude = code & (1 << stored.code_bits - 1) - 1
    shifted = magnitude << 23 - stored.mantissa
    normal = where(
        magnitude > stored.highest_code, shifted | _INFINITY, shifted + (127 - bias << 23)
    )
    subnormal = magnitude.astype(FLOAT32) * 2.0 ** (1 - bias - stored.mantissa)
    bits = where(magnitude < 1 << stored.mantissa, subnormal.bits, normal)
    value = (bits | (code ^ magnitude) << 32 - stored.code_bits).view(FLOAT32)
    return where(code == 0x80, math.nan, value) if stored.specials == "fnuz" else value


def _registers(value: Vector) -> list[Vector]:
    lanes = dispatch.target().register // value.element.size
    return split(value, lanes) if value.lanes and value.lanes % lanes == 0 else [value]


def _with_nan_as(replacement: float, value: Vector) -> Vector:
    """One comparison looks at two registers, so finding no NaN is cheaper than replacing it."""

    def replaced() -> Vector:
        return where(value == value, value, replacement)

    if len(parts := _registers(value)) % 2 or len(pieces(value)) > 1:
        return replaced()
    is_nan = tree(operator.or_, list(map(either_is_nan, parts[::2], parts[1::2])))
    return choose(~any_true(is_nan), lambda: value, lambda: unspeculated(replaced))  # type: ignore[no-any-return]


def _encode_bfloat16(value: Vector) -> Vector:
    def by_formula(value: Vector) -> Vector:
        bits = _with_nan_as(math.nan, value).bits  # a full payload would carry
        return (bits + 0x7FFF + (bits >> 16 & 1) >> 16).astype(UINT16)

    def by_instruction(value: Vector) -> Vector:
        operands = [part.value for part in split(value, 16)][::-1]  # the upper half comes first
        name = "cvtneps2bf16" if len(operands) == 1 else "cvtne2ps2bf16"
        kind = ir_type(UINT16, value.lanes)
        return Vector(call(f"llvm.x86.avx512bf16.{name}.512", kind, *operands), UINT16)

    def guarded(value: Vector) -> Vector:
        """The instructions flush subnormals to zero, and keep a NaN's payload."""
        parts = split(value, min(value.lanes, 32))
        is_special = tree(operator.or_, [_is_nan_or_subnormal(each) for each in split(value, 16)])
        return choose(  # type: ignore[no-any-return]
            count_true(is_special) == 0,
            lambda: concatenate([by_instruction(part) for part in parts]),
            lambda: by_formula(value),
        )

    if dispatch.has(Capability.BFLOAT16) and value.lanes and value.lanes % 16 == 0:
        return concatenate([guarded(piece) for piece in pieces(value)])
    return by_formula(value)


def _is_nan_or_subnormal(value: Vector) -> Vector:
    """Of sixteen float32, by AVX-512's test of classes."""
    name = "llvm.x86.avx512.fpclass.ps.512"
    return Vector(call(name, ir_type(MASK, 16), value.value, I32(_NANS_AND_SUBNORMALS)), MASK)


def _encode_small_float(value: Vector, stored: Format) -> Vector:
    dropped, bias, too_large = 23 - stored.mantissa, stored.bias, stored.highest_code + 1
    magnitude = abs(value)
    bits = magnitude.bits
    rebias_and_round = (bias - 127 << 23) + (1 << dropped - 1) - 1
    normal = (bits + rebias_and_round + (bits >> dropped & 1)) >> dropped
    # Adding this float leaves a subnormal's rounded code in the sum's last bits.
    aligner = np.float32(2.0 ** (1 - bias + dropped))
    subnormal = (magnitude + float(aligner)).bits - int(aligner.view(np.int32))
    code = where(magnitude < 2.0 ** (1 - bias), subnormal, minimum(normal, too_large))
    if stored.specials == "ieee":
        code = where(value != value, too_large | 1 << stored.mantissa - 1, code)
    sign = value.bits >> 31 << stored.code_bits - 1
    if stored.spare_bits:
        sign &= 1 << stored.code_bits - 1
    elif stored.specials == "fnuz":  # 0 has no sign, and NaN is the sign alone
        sign = where(code == too_large, -too_large, where(code == 0, 0, sign))
    return _fit(code | sign, signed(stored.bits)).view(raw_type(stored))


def _round_to_odd(value: Vector) -> Vector:
    """To float32, with an odd last bit if inexact, so that a second rounding is still right."""
    nearest = value.astype(FLOAT32)
    rounded_up = abs(nearest.astype(FLOAT64)) > abs(value)
    rounded_down = abs(nearest.astype(FLOAT64)) < abs(value)
    truncated = nearest.bits - rounded_up.astype(INT32)
    return (truncated | (rounded_up | rounded_down).astype(INT32)).view(FLOAT32)


def _integer_to_float(value: Vector, stored: Format) -> Vector:
    """A float that rounds to `stored` as the integer itself would."""
    if stored.bits >= 32:
        return value.astype(stored)
    if value.element.bits <= 16:
        return value.astype(FLOAT32)
    if value.element.bits == 64:  # round to odd where float64 runs out of bits
        odd = (value | (value & 0x7FF) + 0x7FF) & ~0x7FF
        value = where(abs(value.astype(FLOAT64)) < 2.0**53, value, odd)
    return value.astype(FLOAT64)


def _fit(value: Vector, stored: Format) -> Vector:
    """Clamp integers to another integer type."""
    if stored.bits == 8 and not stored.spare_bits and can_pack_to_bytes(value):
        return packed_to_bytes(value, stored.in_registers)
    (low, high), (own_low, own_high) = stored.limits, value.element.limits
    if low > own_low:
        value = maximum(value, low)
    if high < own_high:
        value = minimum(value, high)
    fitted = value.astype(stored.in_registers)
    return fitted & (1 << stored.code_bits) - 1 if stored.spare_bits else fitted


def _small_integers(value: Vector, is_shifted: bool) -> Vector:
    """Round to int32, with 0 for NaN. What lies beyond 17 bits need only stay beyond them."""
    if value.element == FLOAT32 and dispatch.has(Capability.AVX) and value.lanes % 8 == 0:

        def bounded() -> Vector:
            return _converted(clamp(where(value == value, value, 0), -(2.0**17), 2.0**17))

        if len(pieces(value)) > 1:  # so many lanes would cross a branch one by one
            return bounded()
        # NaN, and whatever is out of range, gives the lowest int32. Nothing may wrap if shifted.
        rounded = _converted(minimum(2.0**17, value) if is_shifted else value)
        needs_redo = any_true(tree(minimum, _registers(rounded)) < -(1 << 30))
        return choose(~needs_redo, lambda: rounded, lambda: unspeculated(bounded))  # type: ignore[no-any-return]
    # Adding 1.5 * 2**mantissa rounds, and leaves the integer in the sum's last bits.
    shifter = value.element.dtype.type(1.5 * 2.0**value.element.mantissa)
    shifted = clamp(_with_nan_as(0, value), -(2.0**17), 2.0**17) + float(shifter)
    return (shifted.bits - int(shifter.view(f"i{shifter.itemsize}"))).astype(INT32)


def _converted(value: Vector) -> Vector:
    """float32 to int32, by AVX's instruction."""
    if dispatch.has(Capability.BYTE_MASKS) and value.lanes % 16 == 0:
        name, kind = "llvm.x86.avx512.mask.cvtps2dq.512", ir_type(INT32, 16)
        rest = kind(None), ir_type(INT16)(-1), I32(CURRENT_ROUNDING)
        parts = [call(name, kind, part.value, *rest) for part in split(value, 16)]
    else:
        name, kind = "llvm.x86.avx.cvt.ps2dq.256", ir_type(INT32, 8)
        parts = [call(name, kind, part.value) for part in split(value, 8)]
    return concatenate([Vector(part, INT32) for part in parts])


def _round_to_integer(value: Vector, stored: Format, zero_point: Vector | None) -> Vector:
    if stored.bits <= 16:
        rounded = _small_integers(value, zero_point is not None)
        return _fit(rounded if zero_point is None else rounded + zero_point.astype(INT32), stored)
    value = where(value == value, value, 0)
    value = rint(value).astype(FLOAT64)
    if stored.bits == 32:
        value = value if zero_point is None else value + zero_point.astype(FLOAT64)
        return clamp(value, *stored.limits).astype(stored)
    # 64 bits do not fit a float: move from the zero point by saturating unsigned steps.
    size = abs(value)
    name = f"llvm.fptoui.sat.v{value.lanes}i64.{size.suffix}"
    distance = Vector(call(name, ir_type(INT64, value.lanes), size.value), UINT64)
    flip = -stored.limits[0]
    origin = flip if zero_point is None else zero_point.astype(UINT64) ^ flip
    down, up = (intrinsic(step, origin, distance) for step in ("usub.sat", "uadd.sat"))
    return (where(value < 0, down, up) ^ flip).view(stored)


def half_to_the(exponent: Vector, element: Format) -> Vector:
    """2**-exponent, for an integer."""
    bits = (element.bias - exponent).astype(signed(element.bits)) << element.mantissa
    return bits.view(element)  # type: ignore[no-any-return]
