"""Codes of 1, 2 or 4 bits, several to a byte, the first in the lowest bits."""

from __future__ import annotations

import operator

from primnorm._simd.formats import UINT8, unsigned
from primnorm._simd.shuffles import interleave, tree
from primnorm._simd.vector import Vector, builder, ir_type


def pack(codes: Vector, width: int, run: int = 1) -> Vector:
    """From a byte for each code. So many codes as `run` go to neighbouring bytes, at one shift."""
    per_byte, codes = 8 // width, codes & (1 << width) - 1
    count = codes.lanes // per_byte
    if width == 1 and run == 1:
        return Vector(builder().bitcast((codes != 0).value, ir_type(UINT8, count)), UINT8)
    if run == 1:  # within wider integers, which spares the shuffles
        words = codes.view(unsigned(8 * per_byte))
        return tree(operator.or_, [words >> k * (8 - width) for k in range(per_byte)]).astype(UINT8)
    firsts = [byte // run * run * per_byte + byte % run for byte in range(count)]
    planes = [codes.shuffle([i + k * run for i in firsts]) << k * width for k in range(per_byte)]
    return tree(operator.or_, planes)


def unpack(packed: Vector, width: int) -> Vector:
    """The reverse, for a run of 1."""
    return interleave([packed >> shift & (1 << width) - 1 for shift in range(0, 8, width)])
