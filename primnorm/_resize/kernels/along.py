"""Resizes the axis that lies along memory, for pixels with few channels.

Neighbouring outputs have different weights, but all rows have the same. So a vector holds one
element of as many rows as it has lanes: squares of the input are transposed into a ring that stays
in L1, and squares of results are transposed back. The cost of that depends neither on the number of
taps nor on the channels.
"""

from __future__ import annotations

from primnorm._simd import memory
from primnorm._simd.bridge import InlineKernel
from primnorm._simd.control import State, carry, repeat
from primnorm._simd.pointer import Pointer
from primnorm._simd.shuffles import transposed
from primnorm._simd.spans import whole
from primnorm._simd.spec import Operand, Parameter
from primnorm._simd.vector import Vector, constant, fma, index, minimum, where


class ResizeAlong(InlineKernel):
    """Its levels are (rows, blocks of results, taps, the results of a block).

    `x` and `y` are scratch, whose rows are padded to whole vectors.
    """

    levels = 4

    x: Operand
    y: Operand
    # From `WeightTable`.
    offsets: Operand
    weights: Operand | None  # without, each result is its one tap
    ends: Operand
    ring: Operand
    slots: Parameter  # of the ring, each a vector. One more holds `empty_sum`
    empty_sum: float
    is_mirrored: Parameter  # so the last block needs the start of the row

    def run(self) -> None:
        _resize_rows(self)


def _resize_rows(p: ResizeAlong) -> None:
    lanes = p.spec.row.width
    p.ring[whole(p.slots * lanes, lanes)] = constant(p.empty_sum, p.ring.stored)
    repeat(0, p.sizes[0], lanes, lambda row: _resize_group(p, row))


def _resize_group(p: ResizeAlong, first_row: Vector) -> None:
    (rows, blocks, _, _), lanes = p.sizes, p.spec.row.width
    numbers = [minimum(first_row + lane, rows - 1) for lane in range(lanes)]
    sources, targets = ([end.moved(0, row) for row in numbers] for end in (p.x, p.y))

    def read_square(column: Vector, state: State) -> State:
        slot = state[1]
        for number, vector in enumerate(transposed([x[whole(column, lanes)] for x in sources])):
            p.ring[whole((slot + number) * lanes, lanes)] = vector
        return column + lanes, where(slot + lanes == p.slots, index(0), slot + lanes)

    def write_square(turn: Vector, state: State) -> State:
        block = where(p.is_mirrored != 0, blocks - 1 - turn, turn)
        state = carry(state[0], p[0, block].ends.scalar, lanes, state, read_square)
        for y, vector in zip(targets, transposed(_results(p, block)), strict=True):
            y[whole(block * lanes, lanes)] = vector
        return state

    carry(0, blocks, 1, (index(0), index(0)), write_square)


def _results(p: ResizeAlong, block: Vector) -> State:
    lanes = p.spec.row.width

    def entries(table: Pointer) -> list[Vector]:
        return [(table + lane * table.stored.size).scalar for lane in range(lanes)]

    def elements(tap: ResizeAlong) -> list[Vector]:
        places = [(p.ring + offset).address for offset in entries(tap.offsets)]
        return [memory.load(place, p.ring.stored, lanes) for place in places]

    def add(number: Vector, sums: State) -> State:
        tap = p[0, block, number]
        assert tap.weights is not None
        return tuple(map(fma, elements(tap), entries(tap.weights), sums))

    if p.weights is None:
        return tuple(elements(p[0, block]))
    return carry(0, p.sizes[2], 1, (constant(p.empty_sum, p.ring.stored, lanes),) * lanes, add)
