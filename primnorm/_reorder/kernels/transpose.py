"""The kernel that transposes elements of one size, through register tiles.

The source is contiguous along the columns, and the target along the rows. Register tiles at an edge
move back to overlap their neighbours, so none is partial.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from primnorm._reorder.kernels.index_table import MISSING
from primnorm._reorder.kernels.lookahead import Lookahead
from primnorm._simd.bridge import inline, opener
from primnorm._simd.control import loop, when
from primnorm._simd.formats import INT64
from primnorm._simd.memory import as_number, copy_short
from primnorm._simd.pointer import Pointer
from primnorm._simd.ring import Ring
from primnorm._simd.shuffles import HALF_LINE, concatenate, every, interleave, transpose_squares
from primnorm._simd.spans import whole
from primnorm._simd.spec import CACHE_LINE, Function, Kernel, KernelSpec, Operand, Parameter
from primnorm._simd.vector import Vector, index, minimum, where

SMALLEST_STREAMED = 4  # bytes; with smaller elements there are no registers for whole lines
_SHORT_ROW_LINES = 3


class Transpose(Kernel):
    """Its levels are (volumes, planes, columns, rows)."""

    levels = 4

    x: Operand
    y: Operand
    row_offsets: Operand  # each row's, in `x`; one that is `MISSING` is read from `zeros`
    column_offsets: Operand  # each column's, in `y`
    zeros: Operand
    group_bytes: Parameter  # if more than an element's, as for a pixel, groups move whole
    streams: Parameter  # whether to write whole cache lines around the cache. Rows must be such
    source_is_packed: Parameter  # its rows follow each other without gaps
    target_is_packed: Parameter
    rows_alias: Parameter  # whether a line of each of many rows would evict the others
    lookahead: Lookahead

    @staticmethod
    def build(spec: KernelSpec) -> Function:
        open_args = opener(spec)

        def kernel(address: int) -> int:
            args, prefetched = open_args(), _first_place()
            volumes, planes, _, _ = args.sizes
            for volume in range(volumes):
                for plane in range(planes):
                    _transpose_plane(args[volume, plane], prefetched)
            return 0

        return kernel


class _Way(NamedTuple):
    """A way to cover a plane with register tiles, which suits it if it is no smaller than one."""

    move: Callable[[Transpose, Vector, Vector, _Way], None]
    columns: int
    rows: int
    only_if: Vector | bool = True
    goes_down: bool = False  # first, and then across
    prefetches: bool = False
    streams: bool = False


def _ways(p: Transpose) -> Iterator[_Way]:
    """The best first."""
    size, lanes = p.x.stored.size, p.spec.row.width
    _, _, columns, rows = p.sizes
    side = HALF_LINE // size
    broad = max(side, 8)  # enough columns to repay finding the rows
    in_cache = p.lookahead.row_bytes == 0
    yield _Way(_move_group, 1, 1, p.group_bytes > size)
    if size >= SMALLEST_STREAMED:
        streamed = _Way(_transpose_tile, side, CACHE_LINE // size, p.streams != 0, streams=True)
        yield streamed._replace(
            only_if=streamed.only_if & (p.lookahead.row_bytes > 0), goes_down=True, prefetches=True
        )
        yield streamed
    for few in (2, 3, 4):
        if few < side or few < 4:
            yield _Way(_deinterleave, few, lanes, (p.source_is_packed != 0) & (columns == few))
        yield _Way(_interleave, lanes, few, (p.target_is_packed != 0) & (rows == few))
    if size >= SMALLEST_STREAMED:
        # Whole lines of one side, so that none has to wait in L1 for its other half.
        line = CACHE_LINE // size
        are_short = (columns <= _SHORT_ROW_LINES * line) & (rows > columns)
        yield _Way(_transpose_tile, line, lanes, are_short & in_cache, goes_down=True)
        fill_lines = ((rows & line - 1) == 0) | (rows >= _SHORT_ROW_LINES * line)
        yield _Way(_transpose_tile, side, line, fill_lines & (p.rows_alias == 0) & in_cache)
    if side < broad:
        # Going down, a line that two tiles share is still at hand for the second.
        are_ragged = ((rows & lanes - 1) != 0) & (rows < 4 * lanes)
        yield _Way(_transpose_tile, side, lanes, (columns < broad) | are_ragged, goes_down=True)
    yield _Way(_transpose_tile, broad, lanes, prefetches=True)
    # Smaller squares, so that few shapes are left to move element by element.
    for square in sorted({min(side, 8), min(side, 4), 1}, reverse=True):
        yield _Way(_transpose_tile, square, square)


@inline
def _first_place() -> Ring:
    return Ring.of(2, INT64)


@inline
def _transpose_plane(p: Transpose, prefetched: Ring) -> None:
    is_open = index(0) == 0
    for way in _ways(p):
        suits = (p.sizes[2] >= way.columns) & (p.sizes[3] >= way.rows) & way.only_if
        with when(is_open & suits):
            _sweep(p, way, prefetched)
        is_open &= ~suits


def _sweep(p: Transpose, way: _Way, prefetched: Ring) -> None:
    sides = [(p.sizes[3], way.rows), (p.sizes[2], way.columns)]
    (first, first_step), (second, second_step) = sides[::-1] if way.goes_down else sides
    with loop((first + first_step - 1) // first_step) as i:
        outer = minimum(i * first_step, first - first_step)
        with loop((second + second_step - 1) // second_step) as j:
            inner = minimum(j * second_step, second - second_step)
            if way.prefetches:
                with when(p.lookahead.row_bytes > 0):
                    place = prefetched[0].lane(0), prefetched[1].lane(0)
                    size = way.columns * way.rows * p.x.stored.size
                    prefetched[0], prefetched[1] = p.lookahead.prefetch(place, size)
            column, row = (outer, inner) if way.goes_down else (inner, outer)
            way.move(p, column, row, way)


def _source(p: Transpose, row: Vector | int) -> Pointer:
    offset = (p.row_offsets + row * INT64.size).scalar
    to_zeros = as_number(p.zeros.address) - as_number(p.x.address)
    source: Pointer = p.x + where(offset == MISSING, to_zeros, offset)
    return source


def _target(p: Transpose, column: Vector | int, way: _Way) -> Pointer:
    target: Pointer = p.y + (p.column_offsets + column * INT64.size).scalar
    return target if way.streams else target.but(stream_mask=None)


def _transpose_tile(p: Transpose, column: Vector, row: Vector, way: _Way) -> None:
    """Rows that are a square's side apart share a register, so no shuffle crosses its halves."""
    sources = [_source(p, row + k) for k in range(way.rows)]
    side = min(way.columns, HALF_LINE // p.x.stored.size)
    for left in range(0, way.columns, side):
        pieces = [source.load_raw(whole(column + left, side)) for source in sources]
        lines = transpose_squares([concatenate(pieces[k::side]) for k in range(side)])
        for k, line in enumerate(lines):
            _target(p, column + left + k, way).store_raw(whole(row, way.rows), line)


def _deinterleave(p: Transpose, _: Vector, row: Vector, way: _Way) -> None:
    packed = p.x.load_raw(whole(row, way.rows).scaled(way.columns))
    for k in range(way.columns):
        _target(p, k, way).store_raw(whole(row, way.rows), every(packed, way.columns, k))


def _interleave(p: Transpose, column: Vector, _: Vector, way: _Way) -> None:
    at = whole(column, way.columns)
    lines = [_source(p, k).load_raw(at) for k in range(way.rows)]
    p.y.but(stream_mask=None).store_raw(at.scaled(way.rows), interleave(lines))


def _move_group(p: Transpose, column: Vector, row: Vector, way: _Way) -> None:
    size = p.group_bytes
    target, source = _target(p, column, way) + row * size, _source(p, row) + column * size
    copy_short(target.address, source.address, size)
