"""The stages of a reduction: partial results for chunks of the data, and their totals."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from primnorm._family.reduction.kernels.totals import Totals
from primnorm._family.reduction.schedule import Schedule
from primnorm._plan import tuning
from primnorm._plan.sizes import (
    CHUNK,
    Size,
    ceil_div,
    clamp,
    even_tile,
    is_fixed,
    maximum,
    minimum,
    round_up,
    where,
)
from primnorm._plan.stage import channel_axis_of, make_stage, with_known_end
from primnorm._plan.tiles import Loops, cut, tile_sizes_for
from primnorm._plan.views import (
    Nest,
    View,
    dense_strides,
    innermost,
    map_views,
    merged,
    views_in,
    volume,
)
from primnorm._simd.formats import FLOAT64
from primnorm._simd.pointer import MOST_SINGLE_LANES
from primnorm._simd.prefetch import Lookahead
from primnorm._simd.spec import Kernel, Record, RowShape

T = TypeVar("T")

CHUNKS = "chunk"  # the axis of a table of partial results that counts them
_NO_ROW = "row"  # stands in where every cell is a single element

Levels = list[str | None]


def at_chunk(operands: T, chunk: Size) -> T:
    return map_views(operands, lambda view: view.at({CHUNKS: chunk}))


def by_rows(operands: T, levels: Sequence[str | None]) -> T:
    """Operands with a value for each index of the second level step through them on the last."""
    rows, row = levels[1], levels[-1]
    return map_views(
        operands, lambda v: v.but(strides={**v.strides, row: v.stride(rows)}) if v.strides else v
    )


class Reduction:
    """One reduction: its levels, and how the chunks are cut. A subclass gives the kernel."""

    def __init__(
        self, schedule: Schedule, terms: Record, x: View, cells: Nest, unroll: int
    ) -> None:
        """`cells` are the axes that keep their own results, in the order of their tables.

        `terms` has the operands that are read, `x` among them.
        """
        self._schedule, self._terms, self._cells = schedule, terms, cells
        self._target = target = schedule.builder.target
        self._x = x
        size = self._x.in_registers.size
        tables = View(0, self._x.in_registers, dense_strides(cells, size))  # stands for them all
        views = [*views_in(terms), tables]
        # The kernel follows from the whole nest, so that it is the same however that is cut.
        whole = merged(schedule.nest, views, cells.__contains__)
        kept, reduced = ([a for a in whole if (a in cells) == side] for side in (True, False))
        is_last_kept = bool(kept and reduced and list(whole)[-1] == kept[-1])
        is_pixel = is_last_kept and list(whole)[-2] == reduced[-1]
        self._channel = channel_axis_of(target, whole, views, size) if is_pixel else None
        self._is_across = is_last_kept and not self._channel
        self._is_by_rows = not is_last_kept and len(reduced) <= 1
        self._length = list(whole.values())[-1] if reduced else 1
        self._row = tuning.row_shape(
            target, size, whole[self._channel] if self._channel else 1, unroll
        )
        self._nest = merged(schedule.tile.sizes, views, cells.__contains__)
        if self._is_by_rows and not any(axis not in cells for axis in self._nest):
            self._nest[_NO_ROW] = 1
        self._kept = [a for a in self._nest if a in cells and a != self._channel]
        self._reduced = [axis for axis in self._nest if axis not in cells]

    def _add_stage(
        self, tables_for: Callable[[Size], T], lookahead: Lookahead, is_chunked: bool = True
    ) -> tuple[T, Size]:
        """Returns the tables and their chunks. Unless `is_chunked`, a tile adds to its chunk."""
        schedule, own_tiles = self._schedule, self._schedule.own_tiles()
        invocations = Loops.over_invocations()
        tile_sizes = self._chunk_sizes() if is_chunked else self._parts_of_tile()
        if own_tiles:
            tile_sizes |= self._cell_tile_sizes(tile_sizes)
        tile = cut(self._nest, tile_sizes, own_tiles or invocations)
        chunk, chunks = 0, 1
        for axis in filter(tile.starts.__contains__, reversed(self._reduced)):
            chunk, chunks = tile.numbers[axis] * chunks + chunk, chunks * tile.counts[axis]
        tables, self._part = tables_for(chunks), chunk
        own = at_chunk(tables, chunk if is_chunked else CHUNK)
        kernel, levels, row = self._kernel(
            *tile.of((*schedule.place((self._terms, own)), lookahead))
        )
        schedule.add(
            make_stage(kernel, tile.sizes, levels, row, self._channel, invocations), own_tiles
        )
        return tables, chunks

    def _parts_of_tile(self) -> dict[str, Size]:
        """How a tile that adds to its chunk is cut into invocations, which `_part` counts."""
        return {}

    def _kernel(
        self, terms: Any, tables: Any, lookahead: Lookahead
    ) -> tuple[Kernel, Levels, RowShape]:
        raise NotImplementedError

    def _across(self) -> tuple[Levels, RowShape]:
        """For a kernel over (planes, rows, cells), whose vectors span cells."""
        row, length, kept = self._row, self._length, self._kept
        if is_fixed(length) and length < row.unrolled_width:
            # Partial vectors branch, and only a power of two of lanes crosses a branch quickly.
            lanes = length if length % row.width == 0 else 1 << (length - 1).bit_length()
            row = row._replace(unrolled_width=max(lanes, row.width))
            row = row._replace(length=with_known_end(row, length).length)
        elif is_fixed(length) and _stays_whole(length):
            row = _dividing(row, length)
        if is_fixed(length) and length <= tuning.MOST_COLUMNS:
            row = row._replace(tail=None if length % row.unrolled_width else 0)
        return [*innermost(kept[:-1], 1), *innermost(self._reduced, 1), kept[-1]], row

    def _planes_at_once(self, columns: Size = tuning.MOST_COLUMNS) -> Size:
        """How many planes a kernel across memory takes down the rows together.

        After a crop, the planes are short pieces of each row. One alone would take a few bytes
        from each page, so there are enough of them to make up `columns`.
        """
        if not self._is_across or len(self._kept) < 2 or list(self._nest)[-2] != self._kept[-2]:
            return 1
        return maximum(1, columns // self._length)

    def _chunk_sizes(self) -> dict[str, Size]:
        """How the reduced axes are cut. Those that the kernel has no level for go one by one."""
        levels = self._reduced[-1:] if self._is_across or self._is_by_rows else self._reduced[-2:]
        inner = {axis: self._nest[axis] for axis in levels}
        one_by_one = dict.fromkeys(self._reduced, 1)
        if not self._is_across:
            return one_by_one | tile_sizes_for(
                inner, tuning.LONGEST_SUM // self._row.channels, tuning.ROW_MULTIPLE
            )
        columns = minimum(self._length, tuning.MOST_COLUMNS)
        rows = maximum(
            tuning.FEWEST_SUMMED_ROW_BYTES // self._x.stored.size, 2 * tuning.LONGEST_SUM // columns
        )
        if self._schedule.is_tiled:
            return one_by_one | tile_sizes_for(inner, 8 * rows)  # no other thread takes a part
        chunks = ceil_div(volume(inner), rows)
        chunks = where(chunks > 1, round_up(chunks, 4), 1)  # to share out evenly
        return one_by_one | {axis: ceil_div(size, chunks) for axis, size in inner.items()}

    def _cell_tile_sizes(self, chunk_sizes: Nest) -> dict[str, Size]:
        """Cut the cells as well, so that there are tiles for every core."""
        size, nest = self._x.in_registers.size, self._nest
        tile_sizes, outer = dict.fromkeys(self._kept, 1), self._kept
        each = (
            volume({a: minimum(n, nest[a]) for a, n in chunk_sizes.items()})
            * size
            * self._row.channels
        )
        share = volume(nest) * size // each // self._target.cores
        columns = clamp(share, tuning.FEWEST_SHARED_COLUMNS, tuning.MOST_COLUMNS)
        if self._is_across:
            *outer, last = self._kept
            tile_sizes[last] = self._columns_of_tile(nest[last], columns)
            each *= minimum(tile_sizes[last], nest[last])
        for axis in outer[-1:]:
            fitting = tuning.tile_bytes(self._target, volume(nest) * size) // each
            tile_sizes[axis] = even_tile(
                nest[axis], maximum(fitting, self._planes_at_once(columns))
            )
        return tile_sizes

    def _columns_of_tile(self, columns: Size, most: Size) -> Size:
        """A kernel may be compiled for a short row, which therefore stays whole."""
        if is_fixed(columns) and _stays_whole(columns):
            return columns
        return round_up(
            even_tile(columns, most), max(tuning.COLUMN_MULTIPLE, self._row.unrolled_width)
        )


def _stays_whole(columns: int) -> bool:
    return columns * 4 <= tuning.SHORTEST_PIECE


def _dividing(row: RowShape, length: int) -> RowShape:
    """Unrolled a little more or less, if that leaves a row no partial vector."""
    unroll = row.unrolled_width // row.width
    for count in (unroll, unroll + 1, *range(unroll - 1, 1, -1)):
        if length % (count * row.width) == 0:
            return row._replace(unrolled_width=count * row.width)
    return row


def add_totals(
    schedule: Schedule,
    kernel: Totals,
    kept: Nest,
    members: Nest,
    chunks: Size,
    is_last: bool = False,
) -> None:
    """A stage that combines partial results, with vectors over the last `kept` axis.

    One that `is_last` comes after all of the schedule's tiles.
    """
    target = schedule.builder.target
    own_tiles = Loops.over_tiles() if is_last else schedule.own_tiles()
    if not own_tiles:
        kernel, kept = schedule.place(kernel), schedule.in_tile(kept)
    views = list(views_in(kernel))
    nest, inside = merged(kept, views), merged(members, views)
    assert len(inside) <= 2
    each = tuning.STATISTIC_WORK * chunks * volume(inside)
    moved = volume(nest) * each
    if own_tiles:
        sizes = tile_sizes_for(nest, tuning.tile_bytes(target, moved) // each)
        sizes |= {axis: round_up(sizes[axis], 16) for axis in list(nest)[-1:]}
        tile = cut(nest, sizes, own_tiles)
        kernel, nest = tile.of(kernel), tile.sizes
    plane, last = innermost(list(nest), 2)
    levels = [plane, CHUNKS, *innermost(list(inside), 2), last]
    row = tuning.row_shape(target, FLOAT64.size, unroll=tuning.STATISTICS_UNROLL)
    if members:  # their tables are strided, which only narrow vectors reach without a stall
        row = row._replace(unrolled_width=min(row.unrolled_width, MOST_SINGLE_LANES))
    kernel = replace(kernel, has_members=bool(members))
    stage = make_stage(kernel, {**nest, CHUNKS: chunks, **inside}, levels, row)
    if is_last:
        schedule.builder.add_phase([stage], moved, own_tiles.total)  # type: ignore[union-attr]
    else:
        schedule.add(stage, own_tiles, moved)
