"""A pool's backward pass for small windows, with vectors along the rows.

A row of dx is cut into blocks of one stride. Which taps of which windows fall on a block's pixels
is the same for all blocks, and is compiled in. So a vector of blocks sums a vector for each of its
pixels, and then interleaves those.
"""

from __future__ import annotations

from typing import Any

from primnorm._simd.bridge import InlineKernel
from primnorm._simd.control import State, carry, loop, repeat
from primnorm._simd.formats import INT32, UINT32
from primnorm._simd.shuffles import interleave
from primnorm._simd.spans import span, whole
from primnorm._simd.spec import Operand, Parameter, Record
from primnorm._simd.vector import Vector, constant, index, iota, maximum, minimum, natural, where


class OuterAxis(Record):
    """One before the row, which is not dilated."""

    taps: int
    stride: int
    unit: int  # what each tap adds to an argmax
    first_pixel: Parameter  # of the tile, counted from the start of its first window
    windows: Parameter
    pitch: Parameter  # elements from one window to the next

    def windows_over(self, pixel: Vector) -> tuple[Vector, Vector]:
        """Their range."""
        first = natural(maximum(pixel - self.taps + self.stride, 0)) // self.stride
        return first, minimum(natural(maximum(pixel + self.stride, 0)) // self.stride, self.windows)


class PlanarGradients(InlineKernel):
    """Its levels are (planes, two spatial levels, pixels of a row).

    `dy` and `argmax` are at their planes, and lie alike in scratch, with room around them.
    """

    levels = 4

    dy: Operand
    argmax: Operand | None  # without, every tap of a window gets its dy
    dx: Operand
    outer: tuple[OuterAxis, ...]  # of the last spatial levels
    # For each pixel of a block: its windows, counted from the block's number, and its tap in each.
    offers: tuple[tuple[tuple[int, int], ...], ...]
    first_window: Parameter  # that a row's first block counts from
    windows: Parameter

    def run(self) -> None:
        planes, depth, height, length = self.sizes
        blocks = (length + len(self.offers) - 1) // len(self.offers)
        with loop(planes) as plane, loop(depth) as d, loop(height) as h:
            repeat(0, blocks, self.spec.row.width, self[plane, d, h].fill_blocks)

    def fill_blocks(self, block: Vector) -> None:
        width = self.spec.row.width
        zeros = (constant(0, self.dy.loaded, width),) * len(self.offers)
        sums = self._over_outer_windows(0, block + self.first_window, index(0), index(0), zeros)
        self.dx[span(block * len(sums), self.sizes[-1], width * len(sums))] = interleave(sums)

    def _over_outer_windows(
        self, number: int, first: Vector, offset: Vector, taps: Vector, sums: State
    ) -> State:
        """From the outer axis of that number on. The earlier ones add `offset` and `taps`."""
        if number == len(self.outer):
            return self._with_row_of_windows(first, offset, taps, sums)
        axis = self.outer[number]
        pixel = axis.first_pixel + self.indices[3 - len(self.outer) + number]

        def add(window: Vector, sums: State) -> State:
            own = offset + window * axis.pitch, taps + (pixel - window * axis.stride) * axis.unit
            return self._over_outer_windows(number + 1, first, *own, sums)

        return carry(*axis.windows_over(pixel), 1, sums, add)

    def _with_row_of_windows(
        self, first: Vector, offset: Vector, taps: Vector, sums: State
    ) -> State:
        width = self.spec.row.width

        def load(operand: Any, window: int) -> Vector:
            return (operand + offset * operand.stored.size)[whole(first + window, width)]  # type: ignore[no-any-return]

        def term(window: int, tap: int) -> Vector:
            numbers = iota(INT32, width) + (first + window)
            is_taken = numbers.view(UINT32) < self.windows
            if self.argmax is not None:
                is_taken &= load(self.argmax, window) == taps + tap
            return where(is_taken, load(self.dy, window), 0)

        pairs = zip(sums, self.offers, strict=True)
        return tuple(sum((term(*offer) for offer in own), total) for total, own in pairs)
