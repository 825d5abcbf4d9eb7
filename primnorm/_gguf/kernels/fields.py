"""Between a block's bytes and the integers of its fields."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from primnorm._gguf.formats import Field
from primnorm._simd import bits
from primnorm._simd.formats import INT32, UINT8
from primnorm._simd.pointer import Pointer
from primnorm._simd.spans import whole
from primnorm._simd.vector import Vector, constant, from_lanes, where


def load_integers(block: Pointer, field: Field, numbers: range) -> Vector:
    total, width = constant(0, INT32, len(numbers)), 0
    for part in field.parts:
        offsets, shifts = zip(*map(part.place, numbers), strict=True)
        first = min(offsets)
        stored = block[whole(first, max(offsets) + 1 - first)].astype(INT32)
        spread = stored.shuffle([offset - first for offset in offsets])
        shifted = spread >> from_lanes([constant(shift, INT32) for shift in shifts])
        total |= (shifted & (1 << part.width) - 1) << width
        width += part.width
    return total << 32 - width >> 32 - width if field.is_signed else total - field.zero


def looked_up(table: Sequence[int], codes: Vector) -> Vector:
    """In a table of signed bytes. Selects pick a word of four, and shifts the byte in that."""

    def word(first: int, count: int) -> Vector:
        if count == 4:
            packed = bytes(entry & 0xFF for entry in table[first : first + 4])
            return constant(int.from_bytes(packed, "big", signed=True), INT32, codes.lanes)
        half = count // 2
        return where(codes >= first + half, word(first + half, half), word(first, half))

    return word(0, len(table)) << ((codes & 3) << 3) >> 24  # type: ignore[no-any-return]


def store_codes(block: Pointer, field: Field, codes: Vector) -> None:
    """From a byte for each. The field's parts fill whole bytes."""
    for part in field.parts:
        packed = bits.pack(codes, part.width, part.run)
        block[whole(part.offset, packed.lanes)] = packed
        codes = codes >> part.width % 8


def store_fields(block: Pointer, groups: Sequence[tuple[Sequence[Field], Vector]]) -> None:
    """A group is some fields, and their integers in a row. All together fill a run of bytes."""
    layers: list[tuple[Vector, dict[int, int]]] = []  # bits in their places, and each byte's lane
    for fields, values in groups:
        first = 0
        for field in fields:
            remaining = values.astype(INT32) + field.zero
            for part in field.parts:
                by_shift = collections.defaultdict[int, dict[int, int]](dict)
                for number in range(field.length):
                    byte, shift = part.place(number)
                    by_shift[shift][byte] = first + number
                own = remaining & (1 << part.width) - 1
                layers += [(own << shift, lanes) for shift, lanes in by_shift.items()]
                remaining >>= part.width
            first += field.length
    used = [byte for _, lanes in layers for byte in lanes]
    run = range(min(used), max(used) + 1)
    packed = constant(0, INT32, len(run))
    for shifted, lanes in layers:
        packed |= shifted.shuffle([lanes.get(byte, shifted.lanes) for byte in run], shifted * 0)
    block[whole(run.start, len(run))] = packed.astype(UINT8)
