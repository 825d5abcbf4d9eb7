"""Fetching the next tile of a reorder, bit by bit, while a kernel works on this one.

The operand `ahead` is where to start. Its rows have `ahead_length` bytes, `ahead_pitch` apart. A
kernel fetches what it reads itself, or with `ahead_halves` half of that; with no length, nothing.
"""

from __future__ import annotations

from primnorm._simd.box import Box
from primnorm._simd.bridge import inline
from primnorm._simd.spans import whole
from primnorm._simd.vector import Vector, where

Place = tuple[Vector, Vector]  # in bytes: a row, and how far along it


@inline
def first_fetch() -> tuple[int, int]:
    return 0, 0


@inline
def fetch(box: Box, place: Place, elements: int) -> Place:
    """Fetch the piece that goes with so many elements of `x`. Returns the next one's place."""
    row, column = place
    size = elements * box.spec.operand("x").stored.size
    box[0].ahead.prefetch(whole(0, size), row + column)
    column += size >> box.ahead_halves
    ends_row = column >= box.ahead_length
    return where(ends_row, row + box.ahead_pitch, row), where(ends_row, 0, column)
