"""Integer operations that LLVM does not find the instructions for by itself."""

from __future__ import annotations

from primnorm import dispatch
from primnorm._simd.formats import INT16, UINT16
from primnorm._simd.shuffles import concatenate, split
from primnorm._simd.vector import Vector, call, constant, ir_type
from primnorm.dispatch import Capability

_MULTIPLY_ADD_OF_BYTES = {
    16: "llvm.x86.ssse3.pmadd.ub.sw.128",
    32: "llvm.x86.avx2.pmadd.ub.sw",
    64: "llvm.x86.avx512.pmaddubs.w.512",
}


def pair_sums(values: Vector) -> Vector:
    """Of bytes 0 and 1, 2 and 3, and so on, as int16."""
    is_signed = values.element.kind == "signed"
    lanes = min(values.lanes & -values.lanes, 64 if dispatch.has(Capability.BYTE_MASKS) else 32)
    if not dispatch.has(Capability.BYTE_PAIRS) or lanes not in _MULTIPLY_ADD_OF_BYTES:
        words = values.view(INT16 if is_signed else UINT16)
        return ((words << 8 >> 8) + (words >> 8)).view(INT16)
    ones, kind = constant(1, values.element, lanes).value, ir_type(INT16, lanes // 2)

    def of(part: Vector) -> Vector:
        operands = (ones, part.value) if is_signed else (part.value, ones)  # the second has a sign
        return Vector(call(_MULTIPLY_ADD_OF_BYTES[lanes], kind, *operands), INT16)

    return concatenate([of(part) for part in split(values, lanes)])
