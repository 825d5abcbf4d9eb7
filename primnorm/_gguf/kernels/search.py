"""Writes the formats that leave the choice of scales to the writer, several blocks at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from primnorm._gguf.formats import BlockFormat
from primnorm._gguf.kernels.fields import store_codes, store_fields
from primnorm._gguf.kernels.finite import tally_of
from primnorm._gguf.kernels.fitting import SubBlocks, nearest_code
from primnorm._simd.bridge import InlineKernel
from primnorm._simd.control import State, carry, loop, repeat, when
from primnorm._simd.convert import encode
from primnorm._simd.formats import FLOAT16, FLOAT32, INT32, UINT8
from primnorm._simd.ring import Ring
from primnorm._simd.spans import whole
from primnorm._simd.spec import Operand
from primnorm._simd.vector import (
    Vector,
    constant,
    fma,
    index,
    maximum,
    minimum,
    where,
)

_PIECE = 32  # values that get their codes at once
# More than any searched block can hold, but so little that no sum of squares overflows.
_BEYOND_REACH = 2.0**29


class SearchBlocks(InlineKernel):
    """Its levels are (rows, blocks, a block's values or bytes). Its lanes count sub-blocks."""

    levels = 3

    x: Operand
    importance: Operand | None
    y: Operand
    format: BlockFormat

    def run(self) -> None:
        _encode_all(self)


def _encode_all(p: SearchBlocks) -> None:
    members = p.spec.row.width // p.format.sub_blocks
    repeat(0, p.sizes[0] * p.sizes[1], members, lambda first: _encode_group(p, first, members))


def _encode_group(p: SearchBlocks, first: Vector, members: int) -> None:
    """The last group repeats the last block."""
    (rows, blocks, _), block = p.sizes, p.format

    def member(number: Vector) -> SearchBlocks:
        place = minimum(first + number, rows * blocks - 1)
        return p[place // blocks, place - place // blocks * blocks]

    def gathered(operand: Callable[[SearchBlocks], Any]) -> Ring:
        pieces = Ring.unset(members * block.length // _PIECE, FLOAT32, _PIECE)
        each = block.length // _PIECE
        with loop(members) as number:
            source = operand(member(number))
            with loop(each) as piece:
                pieces[number * each + piece] = source[whole(piece * _PIECE, _PIECE)]
        return pieces

    def bounded(piece: Vector, tally: State) -> State:
        given = values[piece]
        values[piece] = minimum(maximum(given, -_BEYOND_REACH), _BEYOND_REACH)  # NaN too
        return (tally[0] + tally_of(given),)

    values = gathered(lambda own: own.x)
    (tally,) = carry(0, values.slots, 1, (index(0),), bounded)
    importance = None if p.importance is None else gathered(lambda own: own.importance)
    choice = SubBlocks(block, values, importance).search()
    spilled = {name: Ring.holding(value, block.sub_blocks) for name, value in choice.items()}
    with loop(members) as number:
        own = {name: ring[number] for name, ring in spilled.items()}
        _store_block(member(number), own, values, number * (block.length // _PIECE))
    with when(tally < 0, likely=False), loop(members) as number:
        _spoil_if_not_finite(member(number))


def _spoil_if_not_finite(p: SearchBlocks) -> None:
    """The block then reads as NaN."""
    with (
        loop(p.format.length // _PIECE) as piece,
        when(tally_of(p.x[whole(piece * _PIECE, _PIECE)]) < 0),
    ):
        p.y[whole(p.format.d, 2)] = encode(constant(math.nan, FLOAT32, 1), FLOAT16).view(UINT8)


def _store_block(p: SearchBlocks, own: dict[str, Vector], values: Ring, first: Vector) -> None:
    """`own` has the block's lanes of what `search` returns, and its `values` start at `first`."""
    block, count = p.format, p.format.length // _PIECE
    for name in ("d", "dmin"):
        if name in own:
            half = encode(own[name].part(0, 1), FLOAT16)
            p.y[whole(getattr(block, name), 2)] = half.view(UINT8)
    if groups := [(getattr(block, name), own[name]) for name in ("scales", "mins") if name in own]:
        store_fields(p.y, groups)
    per_piece = block.sub_blocks // count
    inverses, shifts = (Ring.holding(own[name], per_piece) for name in ("inverse", "shift"))
    codes = Ring.unset(count, UINT8, _PIECE)
    spread = [i * per_piece // _PIECE for i in range(_PIECE)]
    with loop(count) as piece:
        place = fma(values[first + piece], *(r[piece].shuffle(spread) for r in (inverses, shifts)))
        codes[piece] = (
            nearest_code(block, where(place == place, place, 0)).astype(INT32).astype(UINT8)
        )
    store_codes(p.y, block.codes, codes.all)
