"""The kernel that transposes elements of one size, through register tiles.

Its box is (volumes, planes, columns, rows). The source is contiguous along the columns, and a table
gives each row's offset in it, or says to read `zeros`. The target is contiguous along the rows, and
a table gives each column's offset. Tiles at an edge move back to overlap their neighbours, so none
is partial.

With `streams`, tiles as long as a cache line of the target bypass the cache. The target's rows must
then be whole lines. If it also fetches, it goes down the rows first, to write each in order.

With a `group` of more bytes than an element, such as a pixel's channels, groups move whole.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from primnorm._kernels.elementwise import Kernel
from primnorm._kernels.fetching import fetch
from primnorm._runtime.dtypes import INT64
from primnorm._runtime.frame import CACHE_LINE, SMALLEST_STREAMED, ZERO_ROW, KernelSpec
from primnorm._simd.box import Box, Cursor, Pointer
from primnorm._simd.bridge import inline, opener
from primnorm._simd.control import loop, when
from primnorm._simd.memory import as_number, copy_short
from primnorm._simd.ring import Ring
from primnorm._simd.shuffles import HALF_LINE, concatenate, every, interleave, transpose_squares
from primnorm._simd.spans import whole
from primnorm._simd.vector import Vector, index, minimum, where

Move = Callable[[Cursor, Vector, Vector, int, int], None]


class _Way(NamedTuple):
    """A way to cover a plane with tiles, which suits it if it is no smaller than one."""

    move: Move
    columns: int
    rows: int
    only_if: Vector | bool = True
    goes_down: bool = False  # first, and then across
    fetches: bool = False
    streams: bool = False


def transpose(spec: KernelSpec) -> Kernel:
    open_box = opener(spec)

    def kernel(frame: int) -> int:
        box, fetching = open_box(), _first_place()
        volumes, planes, _, _ = box.sizes
        for volume in range(volumes):
            for plane in range(planes):
                _transpose_plane(box[volume, plane], fetching)
        return 0

    return kernel


def _ways(box: Box) -> Iterator[_Way]:
    """The best first."""
    size, lanes, (_, _, columns, rows) = (
        box.spec.operand("x").stored.size,
        box.spec.narrow,
        box.sizes,
    )
    side = HALF_LINE // size
    broad = max(side, 8)  # enough columns to repay finding the rows
    yield _Way(_move_group, 1, 1, box.group > size)
    if size >= SMALLEST_STREAMED:
        streamed = _Way(_transpose_tile, side, CACHE_LINE // size, box.streams != 0, streams=True)
        yield streamed._replace(
            only_if=streamed.only_if & (box.ahead_length > 0), goes_down=True, fetches=True
        )
        yield streamed
    for few in (2, 3, 4):
        if few < side or few < 4:
            yield _Way(_deinterleave, few, lanes, (box.source_is_packed != 0) & (columns == few))
        yield _Way(_interleave, lanes, few, (box.target_is_packed != 0) & (rows == few))
    if side < broad:
        # Going down, a line that two tiles share is still at hand for the second.
        are_ragged = ((rows & lanes - 1) != 0) & (rows < 4 * lanes)
        yield _Way(_transpose_tile, side, lanes, (columns < broad) | are_ragged, goes_down=True)
    yield _Way(_transpose_tile, broad, lanes, fetches=True)
    # Smaller squares, so that few shapes are left to move element by element.
    for square in sorted({min(side, 8), min(side, 4), 1}, reverse=True):
        yield _Way(_transpose_tile, square, square)


@inline
def _first_place() -> Ring:
    return Ring.of(2, INT64)


@inline
def _transpose_plane(p: Cursor, fetching: Ring) -> None:
    box, is_open = Box(p.spec), index(0) == 0
    for way in _ways(box):
        suits = (box.sizes[2] >= way.columns) & (box.sizes[3] >= way.rows) & way.only_if
        with when(is_open & suits):
            _sweep(Cursor(_streaming(p.spec), p.indices) if way.streams else p, way, fetching)
        is_open &= ~suits


def _sweep(p: Cursor, way: _Way, fetching: Ring) -> None:
    box = Box(p.spec)
    sides = [(box.sizes[3], way.rows), (box.sizes[2], way.columns)]
    (first, first_step), (second, second_step) = sides[::-1] if way.goes_down else sides
    with loop((first + first_step - 1) / first_step) as i:
        outer = minimum(i * first_step, first - first_step)
        with loop((second + second_step - 1) / second_step) as j:
            inner = minimum(j * second_step, second - second_step)
            if way.fetches:
                with when(box.ahead_length > 0):
                    place = fetching[0].lane(0), fetching[1].lane(0)
                    fetching[0], fetching[1] = fetch(box, place, way.columns * way.rows)
            column, row = (outer, inner) if way.goes_down else (inner, outer)
            way.move(p, column, row, way.columns, way.rows)


def _streaming(spec: KernelSpec) -> KernelSpec:
    return spec._replace(operands=tuple(o._replace(streams=o.name == "y") for o in spec.operands))


def _source(p: Cursor, row: Vector | int) -> Pointer:
    box = Box(p.spec)
    offset = box[0, 0, 0, row].row_offset.scalar
    to_zeros = as_number(box[0].zeros.address) - as_number(p.x.address)
    return p.x + where(offset == ZERO_ROW, to_zeros, offset)


def _target(p: Cursor, column: Vector | int) -> Pointer:
    return p.y + (Box(p.spec)[0].column_offset + column * 8).scalar


def _transpose_tile(p: Cursor, column: Vector, row: Vector, columns: int, rows: int) -> None:
    """Rows that are a square's side apart share a register, so no shuffle crosses its halves."""
    size, sources = p.x.operand.stored.size, [_source(p, row + k) for k in range(rows)]
    side = min(columns, HALF_LINE // size)
    for left in range(0, columns, side):
        pieces = [source.load_raw(whole(column + left, side)) for source in sources]
        lines = transpose_squares([concatenate(pieces[k::side]) for k in range(side)])
        for k, line in enumerate(lines):
            _target(p, column + left + k).store_raw(whole(row, rows), line)


def _deinterleave(p: Cursor, _: Vector, row: Vector, columns: int, rows: int) -> None:
    packed = p.x.load_raw(whole(row * columns, rows * columns))
    for k in range(columns):
        _target(p, k).store_raw(whole(row, rows), every(packed, columns, k))


def _interleave(p: Cursor, column: Vector, _: Vector, columns: int, rows: int) -> None:
    lines = [_source(p, k).load_raw(whole(column, columns)) for k in range(rows)]
    p.y.store_raw(whole(column * rows, columns * rows), interleave(lines))


def _move_group(p: Cursor, column: Vector, row: Vector, *_: int) -> None:
    group = Box(p.spec).group
    target, source = _target(p, column) + row * group, _source(p, row) + column * group
    copy_short(target.address, source.address, group)
