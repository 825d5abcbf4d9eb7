"""The kernel that packs small pixels which are reversed, have gaps, or both.

One shuffle of a register's bytes takes several pixels. Its pattern comes from a table, so the same
kernel serves flipped rows, BGR, RGB within RGBA and every other element, in any dtype.
"""

from __future__ import annotations

from primnorm._simd import memory
from primnorm._simd.bridge import InlineKernel
from primnorm._simd.control import State, carry, choose, loop, repeat
from primnorm._simd.formats import UINT8
from primnorm._simd.integers import look_up
from primnorm._simd.prefetch import Lookahead
from primnorm._simd.spans import whole
from primnorm._simd.spec import Operand, Parameter
from primnorm._simd.vector import Vector, index, minimum, where

_UNROLL = 4


class Repack(InlineKernel):
    """Its levels are (volumes, planes, rows, pixels). All else counts in bytes."""

    levels = 4

    x: Operand  # at the start of the first register. Going backwards, its pixels are at the end
    y: Operand
    picks: Operand  # for each byte of some pixels, its distance from their first element
    first_element: Parameter  # within a register
    pixel_span: Parameter  # from a pixel's lowest byte in `x` to beyond its highest
    pixels_per_register: Parameter
    margin: Parameter  # with fewer pixels left in a row, a whole register would reach beyond it

    lookahead: Lookahead  # the next row, since hardware is slow to follow rows that go backwards

    def run(self) -> None:
        volumes, planes, rows, _ = self.sizes
        picks = self.picks[whole(0, self.spec.row.width)] + self.first_element
        with loop(volumes) as volume, loop(planes) as plane, loop(rows) as row:
            _repack_row(self[volume, plane, row], picks)


def _repack_row(p: Repack, picks: Vector) -> None:
    length, step, width = p.sizes[-1], p.pixels_per_register, p.spec.row.width
    x, y, pitch = p.x, p.y, p.x.stride(3)

    def whole_register(pixel: Vector) -> None:
        loaded = memory.load(x.moved(3, pixel).address, UINT8, width)
        memory.store(y.moved(3, pixel).address, look_up(loaded, picks))

    def unrolled(start: Vector, _: State) -> State:
        lowest = minimum(start * pitch, (start + _UNROLL * step) * pitch)
        p.lookahead.fetch(whole(0, _UNROLL * width), lowest)
        for number in range(_UNROLL):
            whole_register(start + number * step)
        return (start + _UNROLL * step,)

    def partial_register(start: Vector) -> None:
        count = minimum(step, length - start)
        size = (count - 1) * abs(pitch) + p.pixel_span
        skipped = where(pitch < 0, width - size, 0)
        loaded = memory.load_first((x.moved(3, start) + skipped).address, UINT8, width, size)
        packed, target = look_up(loaded, picks - skipped), y.moved(3, start).address
        choose(
            count * y.stride(3) == width,  # pixels that get a spare channel grow
            lambda: memory.store(target, packed),
            lambda: memory.store_first(target, [packed], count * y.stride(3)),
        )

    last = length - p.margin  # the pixel that the last whole register starts with
    done = where(last < 0, 0, last + step)
    (rest,) = carry(0, last + 1 - (_UNROLL - 1) * step, _UNROLL * step, (index(0),), unrolled)
    repeat(rest, done, step, lambda pixel: whole_register(minimum(pixel, last)))
    repeat(done, length, step, partial_register)
