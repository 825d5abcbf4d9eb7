"""Prefetching the next tile, bit by bit, while a kernel works on this one."""

from __future__ import annotations

from primnorm._simd.spans import whole
from primnorm._simd.spec import Operand, Parameter, Record
from primnorm._simd.vector import Vector, where

Place = tuple[Vector, Vector]  # the bytes to a row of the next tile, and along that row


class Lookahead(Record):
    start: Operand
    row_bytes: Parameter  # with 0, nothing is prefetched
    pitch: Parameter  # from one row to the next
    halves: Parameter  # 1 if this kernel fetches only half as much as it reads

    def prefetch(self, place: Place, size: int) -> Place:
        """Fetch the piece that goes with so many bytes of input. Returns the next one's place."""
        self.start.prefetch(whole(0, size), place[0] + place[1])
        row, column = place[0], place[1] + (size >> self.halves)
        is_through = column >= self.row_bytes
        return where(is_through, row + self.pitch, row), where(is_through, 0, column)
