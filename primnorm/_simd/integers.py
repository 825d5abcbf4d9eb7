"""Integer operations that LLVM does not find the instructions for by itself."""

from __future__ import annotations

from primnorm import dispatch
from primnorm._simd import memory
from primnorm._simd.formats import INT16, INT32, UINT8, UINT16, Format, signed
from primnorm._simd.shuffles import concatenate, split
from primnorm._simd.vector import Vector, call, constant, ir_type
from primnorm.dispatch import Capability

_MULTIPLY_ADD_OF_BYTES = {
    16: "llvm.x86.ssse3.pmadd.ub.sw.128",
    32: "llvm.x86.avx2.pmadd.ub.sw",
    64: "llvm.x86.avx512.pmaddubs.w.512",
}
_LOOKUPS = {
    Capability.WIDE_LOOKUP: "llvm.x86.avx512.permvar.qi.512",
    Capability.X86_LOOKUP: "llvm.x86.ssse3.pshuf.b.128",
    Capability.ARM_LOOKUP: "llvm.aarch64.neon.tbl1.v16i8",
}


def _widest_register() -> int:
    return 64 if dispatch.has(Capability.BYTE_MASKS) else 32


def pair_sums(values: Vector) -> Vector:
    """Of bytes 0 and 1, 2 and 3, and so on, as int16."""
    is_signed = values.element.kind == "signed"
    lanes = min(values.lanes & -values.lanes, _widest_register())
    if not dispatch.has(Capability.AVX2) or lanes not in _MULTIPLY_ADD_OF_BYTES:
        words = values.view(INT16 if is_signed else UINT16)
        return ((words << 8 >> 8) + (words >> 8)).view(INT16)
    ones, kind = constant(1, values.element, lanes).value, ir_type(INT16, lanes // 2)

    def of(part: Vector) -> Vector:
        operands = (ones, part.value) if is_signed else (part.value, ones)  # the second has a sign
        return Vector(call(_MULTIPLY_ADD_OF_BYTES[lanes], kind, *operands), INT16)

    return concatenate([of(part) for part in split(values, lanes)])


def can_pack_to_bytes(value: Vector) -> bool:
    is_whole = value.lanes > 0 and value.lanes % _widest_register() == 0
    return is_whole and value.element == INT32 and dispatch.has(Capability.AVX2)


def packed_to_bytes(value: Vector, byte: Format) -> Vector:
    """Clamp int32 to bytes, with 4 shuffles for four registers where LLVM would take 11."""
    register = _widest_register()
    instruction = "llvm.x86.avx512.{}.512" if register == 64 else "llvm.x86.avx2.{}"

    def pack(name: str, element: Format, low: Vector, high: Vector) -> Vector:
        kind = ir_type(element, 2 * low.lanes)
        return Vector(call(instruction.format(name), kind, low.value, high.value), element)

    def of_four(value: Vector) -> Vector:
        """Each pack mixes its registers in blocks of 16 bytes, which the last shuffle undoes."""
        a, b, c, d = split(value, register // 4)
        words = pack("packssdw", INT16, a, b), pack("packssdw", INT16, c, d)
        quads = pack("packsswb" if byte.kind == "signed" else "packuswb", byte, *words).view(INT32)
        order = [4 * block + k for k in range(4) for block in range(register // 16)]
        return quads.shuffle(order).view(byte)

    return concatenate([of_four(part) for part in split(value, register)])


def lookup_bytes() -> int:
    """The size of a table for `look_up`."""
    return 64 if dispatch.has(Capability.WIDE_LOOKUP) else 16


def look_up(table: Vector, places: Vector) -> Vector:
    """The bytes at these places of a register. A place beyond it gives any value."""
    for capability, name in _LOOKUPS.items():
        if dispatch.has(capability):
            return Vector(call(name, table.value.type, table.value, places.value), table.element)
    return memory.gather(memory.spill(table), table.element, places & table.lanes - 1)


def permuted(table: Vector, places: Vector) -> Vector:
    """A register's lanes, of 4 or 8 bytes, at these places. Only the places' last bits count."""
    size = table.lanes * table.element.size
    if dispatch.has(Capability.BYTE_MASKS if size == 64 else Capability.AVX2) and size >= 32:
        unit, name = (
            INT32,
            "llvm.x86.avx2.permd" if size == 32 else "llvm.x86.avx512.permvar.si.512",
        )
    elif size == lookup_bytes():
        unit, name = UINT8, None
    else:
        return memory.gather(memory.spill(table), table.element, places & table.lanes - 1)
    units, parts = table.view(unit), table.element.size // unit.size
    if parts > 1:  # each place becomes one for each unit of its lane
        numbers = sum(part << part * unit.bits for part in range(parts))
        ones = sum(1 << part * unit.bits for part in range(parts))
        places = (
            (places & table.lanes - 1).astype(signed(table.element.bits)) * (parts * ones) + numbers
        ).view(unit)
    if name is None:
        return look_up(units, places).view(table.element)
    return Vector(call(name, units.value.type, units.value, places.value), unit).view(table.element)
