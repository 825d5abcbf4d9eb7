"""Fetching the next tile, bit by bit, while a kernel works on this one.

In a reorder, `ahead` is where to start. Its rows have `ahead_length` bytes, `ahead_pitch` apart. A
kernel fetches what it reads itself, or with `ahead_halves` half of that; with no length, nothing.
"""

from __future__ import annotations

from primnorm._simd.box import Box
from primnorm._simd.bridge import inline
from primnorm._simd.spans import whole
from primnorm._simd.vector import Vector, where

Place = tuple[Vector, Vector]  # where a row starts, and how far along it


@inline
def first_fetch() -> tuple[int, int]:
    return 0, 0


@inline
def fetch(box: Box, place: Place, elements: int) -> Place:
    """Fetch the piece that goes with so many elements of `x`. Returns the next one's place."""
    size = elements * box.spec.operand("x").stored.size
    box[0].ahead.prefetch(whole(0, size), place[0] + place[1])
    return next_place(place, size >> box.ahead_halves, box.ahead_length, box.ahead_pitch)


def next_place(place: Place, step: Vector | int, length: Vector, pitch: Vector) -> Place:
    row, column = place[0], place[1] + step
    return where(column >= length, row + pitch, row), where(column >= length, 0, column)
