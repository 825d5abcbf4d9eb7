"""Small windows side by side, as in halving a picture: all axes in one pass."""

from __future__ import annotations

import itertools
import operator

from primnorm._pool.kernels.along import RowByRow
from primnorm._pool.kernels.reducer import Partial
from primnorm._simd import memory
from primnorm._simd.control import State, carry
from primnorm._simd.formats import INT8, INT16, INT32, UINT8
from primnorm._simd.integers import pair_sums
from primnorm._simd.pointer import Pointer
from primnorm._simd.shuffles import HALF_LINE, concatenate, every, tree
from primnorm._simd.spans import Span, whole
from primnorm._simd.spec import Parameter
from primnorm._simd.vector import Vector, index, minimum, where


class PoolBlocks(RowByRow):
    stride: int
    row_offsets: tuple[Parameter, ...]  # the bytes to each row of a window

    def pool_row(self) -> None:
        row = self.spec.row
        if row.channels.bit_count() == 1:
            self.deliver_row(self._windows)
            return
        # Partial vectors of such pixels are slow, so ever narrower whole ones cover the row.
        widths = [row.unrolled_width]
        while widths[-1] > 1:
            widths.append(max(1, widths[-1] // 4))
        done = index(0)
        for width, narrower in itertools.pairwise([*widths, 0]):
            done = self._cover(done, width, narrower)

    def _cover(self, start: Vector, width: int, rest: int) -> Vector:
        """Leave at most `rest` outputs, unless the row is too short. Returns where they start."""
        length = self.sizes[-1]

        def step(i: Vector, _: State) -> State:
            at = whole(minimum(i, length - width), width)
            self.deliver(at, self._windows(at))
            return (i + width,)

        return carry(start, where(length < width, 0, length - rest), width, (start,), step)[0]

    def _windows(self, at: Span) -> Partial:
        source, channels = at.scaled(self.stride), self.spec.row.channels
        rows = [self.x + offset for offset in self.row_offsets]
        if len(rows) > 1:  # later rows, in the order that they lie in memory
            self.lookahead.fetch(source.scaled(len(rows)))
        factors = [2, 2] if self.stride == 4 else [self.stride]
        if factors[0] == 2 and self._sums_bytes(source):
            partial: Partial = (self._pair_sums(rows, source),)
            del factors[0]
        else:
            partial = self.combine(*(self._take_row(each, source) for each in self.row_offsets))
        for factor in factors:
            taps = [
                tuple(every(part, factor, k, channels) for part in partial) for k in range(factor)
            ]
            partial = self.combine(*taps)
        return partial

    def _take_row(self, offset: Vector, at: Span) -> Partial:
        return self.take(lambda x: (x + offset)[at], 0)

    def _sums_bytes(self, at: Span) -> bool:
        """And whether the vector has whole pieces of 16 bytes, with two pixels or more in each."""
        channels = self.spec.row.channels
        is_sum = self.reducer.may_subtract and self.reducer.formats == (INT16,)
        is_sum &= self.x.stored in (INT8, UINT8)
        return is_sum and 2 * channels <= HALF_LINE <= at.width * channels

    def _pair_sums(self, rows: list[Pointer], at: Span) -> Vector:
        """Of neighbouring pixels, over all rows. Each 16 bytes of a register hold whole pairs."""
        channels = self.spec.row.channels
        size, used = at.width * channels, HALF_LINE - HALF_LINE % (2 * channels)
        order = sorted(range(used), key=lambda byte: (byte // (2 * channels), byte % channels))
        order += order[: HALF_LINE - used]
        lanes = self.spec.row.width * channels
        register = min(2 * (lanes & -lanes), 1 << size.bit_length() - 1)
        pieces = range(register // HALF_LINE)

        def of_register(row: Pointer, start: int) -> Vector:
            place = min(start, size - register)  # within the span
            raw = memory.load((row + (at.start * channels + place)).address, row.stored, register)
            picks = [start - place + used * piece + byte for piece in pieces for byte in order]
            return pair_sums(raw.shuffle([min(pick, register - 1) for pick in picks]))

        def of_row(row: Pointer) -> Vector:
            if used == HALF_LINE:
                picks = [start + byte for start in range(0, size, used) for byte in order]
                return pair_sums(row.load_raw(at).shuffle(picks))
            return concatenate([of_register(row, i) for i in range(0, size, used * len(pieces))])

        sums = tree(operator.add, [of_row(row) for row in rows])
        units = sums.view(INT16 if used % 4 else INT32)  # wider ones are quicker to shuffle
        kept = [i for i in range(units.lanes) if i * units.element.size % HALF_LINE < used]
        return units.shuffle(kept).view(INT16).part(0, size // 2)
