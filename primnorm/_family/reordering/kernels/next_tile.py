"""Prefetching the next tile in memory order, while a kernel takes this one in another."""

from __future__ import annotations

from primnorm._simd.prefetch import Lookahead
from primnorm._simd.spans import whole
from primnorm._simd.spec import Parameter
from primnorm._simd.vector import Vector, where

Place = tuple[Vector, Vector]  # the bytes to a row of the next tile, and along that row


class NextTile(Lookahead):
    row_bytes: Parameter  # with 0, nothing is prefetched
    pitch: Parameter  # from one row to the next
    halves: Parameter  # 1 if this kernel fetches only half as much as it reads

    def fetch_piece(self, place: Place, size: int) -> Place:
        """The one that goes with so many bytes of input. Returns the next one's place."""
        self.fetch(whole(0, size), place[0] + place[1])
        row, column = place[0], place[1] + (size >> self.halves)
        is_through = column >= self.row_bytes
        return where(is_through, row + self.pitch, row), where(is_through, 0, column)
