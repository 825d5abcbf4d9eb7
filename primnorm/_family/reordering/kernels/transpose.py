"""The kernel that transposes elements of one size, through register tiles.

The source is contiguous along the columns, and the target along the rows. Register tiles at an edge
move back to overlap their neighbours, so none is partial.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from primnorm._family.reordering.kernels.index_table import MISSING
from primnorm._family.reordering.kernels.next_tile import NextTile
from primnorm._simd.bridge import InlineKernel
from primnorm._simd.control import choose, loop, when
from primnorm._simd.formats import INT64
from primnorm._simd.memory import as_number, copy_ends, copy_short, load, prefetch
from primnorm._simd.pointer import Pointer
from primnorm._simd.ring import Ring
from primnorm._simd.shuffles import (
    HALF_LINE,
    concatenate,
    every,
    interleave,
    split,
    transpose_squares,
    zip_rows,
)
from primnorm._simd.spans import whole
from primnorm._simd.spec import CACHE_LINE, Operand, Parameter
from primnorm._simd.vector import Vector, index, maximum, minimum, where

SMALLEST_STREAMED = 4  # bytes; with smaller elements there are no registers for whole lines
MOST_INTERLEAVED = 4  # rows or columns, as of a pixel's colours
PACKED_RUN = 16  # columns
_RAGGED_ROW_LINES = 4
_MOST_KEPT_ROWS = 16  # whose addresses a loop across the columns keeps
_GROUP_PIECES, _GROUPS_AT_ONCE = (16, 8, 4, 2), 4  # bytes; groups
_BAND_LINES = 4
CROWDING_PITCH = 512  # at a multiple, the rows of a band overflow their sets of L1
_TARGET_LOOKAHEAD = 2 * CACHE_LINE


class Transpose(InlineKernel):
    """Its levels are (volumes, planes, columns, rows)."""

    levels = 4

    x: Operand
    y: Operand
    row_offsets: Operand  # each row's, in `x`; one that is `MISSING` is read from `zeros`
    column_offsets: Operand  # each column's, in `y`
    zeros: Operand
    are_spaced_evenly: Parameter  # whether the two pitches give the same offsets as the tables
    row_pitch: Parameter
    column_pitch: Parameter
    group_bytes: Parameter  # if more than an element's, as for a pixel, groups move whole
    streams: Parameter  # whether to write whole cache lines around the cache. Rows must be such
    source_is_packed: Parameter  # its rows follow each other without gaps
    target_is_packed: Parameter  # its columns do; with 4 rows or more, within each `PACKED_RUN`
    is_padded: Parameter  # whether any row is `MISSING`
    may_overread: Parameter  # whether a register may be loaded from any element of `x`
    rows_alias: Parameter  # whether a line of each of many rows would evict the others
    columns_ascend: Parameter  # whether the last one is the highest in `y`
    lookahead: NextTile

    def run(self) -> None:
        _first_that_suits(self, list(_strategies(self)), Ring.of(2, INT64))


class _Strategy(NamedTuple):
    """A way to cover a plane with register tiles, which suits it if it is no smaller than one."""

    move: Callable[[_Plane, Vector, Vector], None]
    columns: int
    rows: int
    only_if: Vector | bool = True
    goes_down: bool = False  # first, and then across
    band: int | None = None  # how far it goes that way, before it has crossed the whole plane
    prefetches: bool = False  # the next tile of the source
    prefetches_below: bool = False  # in the target
    streams: bool = False
    by_pitches: bool = False  # and not by the tables
    overreads: bool = False  # if it may, so that it suits fewer columns too

    @property
    def takes_padding(self) -> bool:
        """Going down, each tile would test its rows anew; and many rows fit in no registers."""
        return self.streams or not (self.goes_down or self.rows > _MOST_KEPT_ROWS)


def _strategies(p: Transpose) -> Iterator[_Strategy]:
    """The best first."""
    size, lanes = p.x.stored.size, p.spec.row.width
    _, _, columns, rows = p.sizes
    side, line = HALF_LINE // size, CACHE_LINE // size
    broad = max(side, 8)  # enough columns to repay finding the rows
    in_cache = p.lookahead.row_bytes == 0
    for piece in (each for each in _GROUP_PIECES if 2 * each > size):
        move, suits = partial(_move_groups, piece), p.group_bytes > max(piece - 1, size)
        yield _Strategy(move, _GROUPS_AT_ONCE, 1, suits, goes_down=True)
    yield _Strategy(_move_group, 1, 1, p.group_bytes > size)
    if size >= SMALLEST_STREAMED:
        streamed = _Strategy(_transpose_tile, side, line, p.streams != 0, streams=True)
        yield streamed._replace(
            only_if=streamed.only_if & ~in_cache, goes_down=True, prefetches=True
        )
        yield streamed
    for few in range(2, MOST_INTERLEAVED + 1):
        if few < side or few < 4:
            yield _Strategy(_deinterleave, few, lanes, (p.source_is_packed != 0) & (columns == few))
        width = min(lanes, 2 * PACKED_RUN) if few == MOST_INTERLEAVED else lanes
        yield _Strategy(_interleave, width, few, (p.target_is_packed != 0) & (rows == few))
    if size >= SMALLEST_STREAMED:
        if (half := lanes // 2) > MOST_INTERLEAVED:
            yield _Strategy(_interleave, lanes, half, (p.target_is_packed != 0) & (rows == half))
        yield from _strategies_for_words(p, side, broad, in_cache)
    yield _Strategy(_transpose_tile, broad, lanes, prefetches=True, overreads=side == broad)
    # Smaller tiles, so that few shapes are left to move element by element.
    if (fewer := min(2 * side, 16)) < lanes or (fewer == lanes and side < broad):
        yield _Strategy(_transpose_tile, side, fewer)
    for square in sorted({min(side, 8), min(side, 4), 1}, reverse=True):
        yield _Strategy(_transpose_tile, square, square)


def _strategies_for_words(
    p: Transpose, side: int, broad: int, in_cache: Vector
) -> Iterator[_Strategy]:
    """For elements of 4 bytes or more. Lines that wait in L1 must be few, or in many sets."""
    size, lanes, rows = p.x.stored.size, p.spec.row.width, p.sizes[-1]
    line, tile, is_even = (
        CACHE_LINE // size,
        partial(_Strategy, _transpose_tile),
        p.are_spaced_evenly != 0,
    )
    rows_crowd = ((p.row_pitch & CROWDING_PITCH - 1) == 0) & (rows > line // 2)
    columns_crowd = (p.column_pitch & 2 * CROWDING_PITCH - 1) == 0
    # Few columns at a time are few streams of stores, wherever they lie.
    down = tile(side, line, goes_down=True, band=_BAND_LINES * line)
    yield down._replace(only_if=in_cache & ~rows_crowd & columns_crowd & is_even, by_pitches=True)
    yield down._replace(only_if=in_cache & ~rows_crowd & (columns_crowd | ~is_even))
    # Whole lines of one side, so that none has to wait in L1 for its other half.
    may_prefetch = in_cache & (rows >= _TARGET_LOOKAHEAD // size) & (p.columns_ascend != 0)
    yield tile(line, lanes, may_prefetch & columns_crowd, goes_down=True, prefetches_below=True)
    # Beside such small tiles, reading the tables would cost an eighth.
    half, suits = min(lanes, line // 2), is_even & in_cache & (~rows_crowd | (rows <= line))
    # Going down writes columns of a few ragged lines in the order of their memory.
    is_ragged = (rows < _RAGGED_ROW_LINES * line) & ((rows & line - 1) != 0)
    yield tile(side, half, suits & is_ragged, goes_down=True, by_pitches=True)
    yield tile(side, line, suits & (p.rows_alias == 0), by_pitches=True)
    yield tile(broad, half, is_even, band=_BAND_LINES * line, prefetches=True, by_pitches=True)


def _side_of_squares(p: Transpose) -> int:
    """Words cross a whole register in one shuffle, which beats loading it in four pieces."""
    size = p.x.stored.size
    side = HALF_LINE // size
    return max(side, p.spec.row.width // 2) if size >= SMALLEST_STREAMED else side


class _Plane:
    """Finds the rows and columns of one plane, for one strategy."""

    def __init__(self, p: Transpose, strategy: _Strategy) -> None:
        self.strategy = strategy
        self.side = min(strategy.columns, strategy.rows, _side_of_squares(p))
        self.columns, self.rows = p.sizes[2:]
        self.x, self.y = p.x, p.y if strategy.streams else p.y.but(stream_mask=None)
        self.group_bytes = p.group_bytes
        self._row_pitch, self._column_pitch = p.row_pitch, p.column_pitch
        self._row_offsets, self._column_offsets = p.row_offsets, p.column_offsets
        self._to_zeros = as_number(p.zeros.address) - as_number(self.x.address)

    def sources(self, column: Vector | int, row: Vector | int, count: int) -> Iterator[Pointer]:
        """Rows from this one on, at a column."""
        x, offsets = self.x + column * self.x.stored.size, self._row_offsets + row * INT64.size
        for k in range(count):
            if self.strategy.by_pitches:
                yield x + row * self._row_pitch + k * self._row_pitch
                continue
            # A load that LLVM moved out of its loop would only come back from the stack.
            offset = load((offsets + k * INT64.size).address, INT64, 0, self.strategy.takes_padding)
            if self.strategy.takes_padding:
                offset = where(offset == MISSING, self._to_zeros, offset)
            yield x + offset

    def target(self, column: Vector | int) -> Pointer:
        if self.strategy.by_pitches:
            offset = column * self._column_pitch
        else:
            offset = (self._column_offsets + column * INT64.size).scalar
        target: Pointer = self.y + offset
        return target


def _first_that_suits(p: Transpose, strategies: Sequence[_Strategy], prefetched: Ring) -> None:
    strategy, *others = strategies
    if not others:
        _each_plane(p, strategy, prefetched)
        return
    _, _, columns, rows = p.sizes
    fewest = where(p.may_overread != 0, index(MOST_INTERLEAVED + 1), strategy.columns)
    suits = (columns >= (fewest if strategy.overreads else strategy.columns)) & (
        rows >= strategy.rows
    )
    choose(
        suits & strategy.only_if & (strategy.takes_padding or p.is_padded == 0),
        lambda: _each_plane(p, strategy, prefetched),
        lambda: _first_that_suits(p, others, prefetched),
        likely=False,
    )


def _each_plane(p: Transpose, strategy: _Strategy, prefetched: Ring) -> None:
    with loop(p.sizes[0]) as volume, loop(p.sizes[1]) as plane:
        _sweep(p[volume, plane], strategy, prefetched)


def _sweep(p: Transpose, strategy: _Strategy, prefetched: Ring) -> None:
    plane = _Plane(p, strategy)
    columns = maximum(plane.columns, strategy.columns) if strategy.overreads else plane.columns
    sides = [(plane.rows, strategy.rows), (columns, strategy.columns)]
    (first, first_step), (second, second_step) = sides[::-1] if strategy.goes_down else sides
    steps = (second + second_step - 1) // second_step
    # The last band takes what is left over, too.
    band = steps if strategy.band is None else index(strategy.band // second_step)
    bands = 1 if strategy.band is None else maximum(steps // band, 1)
    with loop(bands) as number, loop((first + first_step - 1) // first_step) as i:
        outer = minimum(i * first_step, first - first_step)
        with loop(where(number == bands - 1, steps - number * band, band)) as j:
            inner = minimum((number * band + j) * second_step, second - second_step)
            if strategy.prefetches:
                with when(p.lookahead.row_bytes > 0):
                    place = prefetched[0].lane(0), prefetched[1].lane(0)
                    size = strategy.columns * strategy.rows * p.x.stored.size
                    prefetched[0], prefetched[1] = p.lookahead.fetch_piece(place, size)
            column, row = (outer, inner) if strategy.goes_down else (inner, outer)
            strategy.move(plane, column, row)


def _load(source: Pointer, start: int, lanes: int) -> Vector:
    return (source + start * source.stored.size).load_raw(whole(0, lanes))


def _transpose_tile(plane: _Plane, column: Vector, row: Vector) -> None:
    """Rows that are a square's side apart share a register, so no shuffle leaves its square."""
    strategy, side = plane.strategy, plane.side
    sources = list(plane.sources(column, row, strategy.rows))
    for left in range(0, strategy.columns, side):
        pieces = [_load(source, left, side) for source in sources]
        lines = transpose_squares([concatenate(pieces[k::side]) for k in range(side)])
        for k, line in enumerate(lines, left):
            may_lack = strategy.overreads and k > MOST_INTERLEAVED
            with when(plane.columns > k, likely=True) if may_lack else contextlib.nullcontext():
                target = plane.target(column + k)
                if strategy.prefetches_below:
                    _prefetch_below(plane, target, row, is_last=k == strategy.columns - 1)
                target.store_raw(whole(row, strategy.rows), line)


def _prefetch_below(plane: _Plane, target: Pointer, row: Vector, is_last: bool) -> None:
    """Stores to many columns would wait for one line after the other.

    The array goes on after each column but the last, for at least the length of another.
    """
    ahead = row * target.stored.size + _TARGET_LOOKAHEAD
    if is_last:
        ahead = minimum(ahead, (plane.rows - 1) * target.stored.size)
    prefetch((target + ahead).address)


def _deinterleave(plane: _Plane, _: Vector, row: Vector) -> None:
    at, few = whole(row, plane.strategy.rows), plane.strategy.columns
    packed = plane.x.load_raw(at.scaled(few))
    for k in range(few):
        plane.target(k).store_raw(at, every(packed, few, k))


def _interleave(plane: _Plane, column: Vector, _: Vector) -> None:
    columns, few = plane.strategy.columns, plane.strategy.rows
    lines = [_load(source, 0, columns) for source in plane.sources(column, 0, few)]
    if few < MOST_INTERLEAVED:
        plane.y.store_raw(whole(column, columns).scaled(few), interleave(lines))
        return
    run = min(columns, PACKED_RUN)
    is_small = plane.x.stored.size < SMALLEST_STREAMED
    block = min(columns, HALF_LINE // plane.x.stored.size) if is_small else columns
    zipped = [split(line, block) for line in zip_rows(lines, block)]
    packed = concatenate([part for parts in zip(*zipped, strict=True) for part in parts])
    for k, part in enumerate(split(packed, run * few)):
        plane.target(column + k * run).store_raw(whole(0, run * few), part)


def _move_group(plane: _Plane, column: Vector, row: Vector) -> None:
    size, (source,) = plane.group_bytes, plane.sources(0, row, 1)
    target = plane.target(column) + row * size
    copy_short(target.address, (source + column * size).address, size)


def _move_groups(piece: int, plane: _Plane, column: Vector, row: Vector) -> None:
    """Each is at least one `piece`, and less than two."""
    size, sources = plane.group_bytes, list(plane.sources(0, row, plane.strategy.rows))
    for own in (column + k for k in range(plane.strategy.columns)):
        target = plane.target(own)
        for k, source in enumerate(sources):
            copy_ends(
                (target + (row + k) * size).address, (source + own * size).address, size, piece
            )
