"""The stages that move one piece of a reorder: a loop nest with one stride on each side.

A piece whose innermost loop is contiguous on both sides is converted run by run. Any other is
transposed in tiles of about the size of L1, and converted on its way into or out of the tile,
whichever leaves the narrower elements to transpose.
"""

from __future__ import annotations

from dataclasses import replace

from primnorm._family.reordering.kernels.convert import Convert
from primnorm._family.reordering.kernels.next_tile import NextTile
from primnorm._family.reordering.kernels.transpose import CROWDING_PITCH, SMALLEST_STREAMED
from primnorm._family.reordering.problem import ReorderProblem
from primnorm._family.reordering.repacking import LoosePixels, loose_pixels, repacking_stages
from primnorm._family.reordering.repeated_scales import with_repeated_scales
from primnorm._family.reordering.stages import (
    Padding,
    contiguous_axis,
    convert_stage,
    copying,
    descends,
    flipped,
    next_tile,
    transposition_companions,
    transposition_stages,
    with_ends,
)
from primnorm._plan import tuning
from primnorm._plan.builder import Builder
from primnorm._plan.sizes import Size, ceil_div, even_tile, maximum, round_up, same, where
from primnorm._plan.stage import Stage
from primnorm._plan.tiles import Loops, Tile, balanced, cut, settled, tile_sizes_for
from primnorm._plan.views import Nest, View, dense_strides, merged, views_in, volume
from primnorm._simd.formats import unsigned
from primnorm._simd.spec import CACHE_LINE

_LOOPS_IN_TARGET_ORDER = 3


def memory_order(nest: Nest, view: View) -> dict[str, Size]:
    """The axes from the slowest in memory to the fastest. Broadcast ones go first."""
    broadcast = [axis for axis in nest if not view.varies_along(axis)]
    moving = sorted((a for a in nest if a not in broadcast), key=lambda a: -abs(view.stride(a)))
    return {axis: nest[axis] for axis in (*broadcast, *moving)}


class Move:
    """One piece. `nest` is in the target's memory order."""

    def __init__(
        self,
        builder: Builder,
        problem: ReorderProblem,
        conversion: Convert,
        nest: Nest,
        tiles: Loops,
        streams: Size,
        is_tiny: bool,
    ) -> None:
        self.is_tiny = is_tiny
        self.builder, self.target, self.problem = builder, builder.target, problem
        self.conversion, self.nest, self.tiles, self.streams = conversion, nest, tiles, streams
        self.x, self.y = conversion.source.x, conversion.epilogue.y
        self.target_order, self.source_order = list(nest), list(memory_order(nest, self.x))

    def stages(self) -> list[Stage]:
        self._turn_forwards()
        x, y = self.x, self.y
        if pixels := self._loose_pixels():
            return self._repacked(pixels)
        if self.source_order == self.target_order:
            return self._in_order()
        self.streams = bool(self.streams)
        if self._streams_lines():
            return self._streamed()
        tile, inner = self._cut(self._tile_sizes()), self.target_order[-1]
        # A run that both sides share, and that fills a vector on neither, moves as one element.
        run = self.nest[inner] * max(x.stored.size, y.stored.size)
        has_runs = inner == self.source_order[-1] and run >= tuning.LONGEST_GROUP
        if has_runs and self.streams and self.problem.is_pure and run < CACHE_LINE:
            return self._with_joined_runs(tile)
        if has_runs or not contiguous_axis(self.nest, x, x.stored.size):
            # The outer loops follow the source, so that its lines are read in turn.
            inside = self.target_order[-_LOOPS_IN_TARGET_ORDER:]
            tile = tile.in_order([*(a for a in self.source_order if a not in inside), *inside])
            return [self._convert(tile.of(self.conversion), tile, True, self._next(tile))]
        return self._with_widened_pixels(tile) or self._transposed(tile)

    def padded_stages(self, padding: Padding) -> list[Stage] | None:
        """Transpose blocks that end in padding whole, if they suit that."""
        x, y, columns = self.x, self.y, self.source_order[-1]
        is_crossed = self.target_order[-1] == padding.axis != columns
        if not (is_crossed and x.stride(columns) == y.stride(padding.axis) == y.stored.size):
            return None
        if self.nest[padding.axis] * y.stored.size > tuning.STREAMED_ROW:
            return None
        self.streams = bool(self.streams)
        if self._streams_lines():
            return self._streamed(padding)
        tile = self._cut({a: size for a, size in self._tile_sizes().items() if a != padding.axis})
        return transposition_stages(self.builder, tile.of(x), tile.of(y), tile, padding=padding)

    def _turn_forwards(self) -> None:
        """Walk each side's innermost axis upwards in memory; if they differ on one, the target's.

        Where both have the same, that holds for the next ones too, along which pixels follow.
        """
        for depth in (1, 2) if self.source_order[-1:] == self.target_order[-1:] else (1,):
            read, written = (order[-depth:][:1] for order in (self.source_order, self.target_order))
            for axis in dict.fromkeys(read + written):
                if descends(self.y if axis in written else self.x, axis):
                    turned = flipped(self.conversion, axis, self.nest[axis])
                    self.x = _with_known_strides(turned.source.x, self.nest, self.source_order)
                    self.y = _with_known_strides(turned.epilogue.y, self.nest, self.target_order)
                    self.conversion = with_ends(turned, self.x, self.y)

    def _loose_pixels(self) -> LoosePixels | None:
        """As in a flipped picture, if the target has them in the same order of axes."""
        shared: Nest = {}
        for read, written in reversed(list(zip(self.source_order, self.target_order, strict=True))):
            if read != written:
                break
            shared = {read: self.nest[read], **shared}
        return loose_pixels(self.builder, shared, self.x)

    def _repacked(self, pixels: LoosePixels) -> list[Stage]:
        builder, size = self.builder, self.y.stored.size
        if repeated := with_repeated_scales(
            builder, self.conversion, self.nest, self.tiles, [self.y]
        ):
            stages, conversion, tile = repeated
        else:
            elements = self.target.l1 // (4 * self.x.stored.size)
            sizes = tile_sizes_for(self.nest, elements, tuning.ROW_MULTIPLE)
            sizes = {axis: n for axis, n in sizes.items() if axis != pixels.channel}
            tile = cut(self.nest, sizes, self.tiles)
            stages, conversion = [], tile.of(self.conversion)
        x, y = conversion.source.x, conversion.epilogue.y
        strides = dense_strides({axis: self.nest[axis] for axis in filter(None, pixels)}, size)
        is_dense = all(y.stride(axis) == stride for axis, stride in strides.items())
        if self.problem.is_pure and is_dense and not self.streams:
            return repacking_stages(builder, x, y, tile, pixels)
        packed = builder.scratch(tile.largest, x.stored).but(loaded=x.loaded)
        last = self._convert(with_ends(conversion, x=packed), tile, True)
        return [*stages, *repacking_stages(builder, x, packed, tile, pixels), last]

    def _cut(self, tile_sizes: Nest, order: list[str] | None = None) -> Tile:
        """By default tiles follow each other in the target; or beyond the cache, in the source."""
        order = order or (self.source_order if self.streams else self.target_order)
        nest = {axis: self.nest[axis] for axis in order}
        sizes = settled(nest, tile_sizes)
        if not self.streams:
            sizes = self._balanced(sizes)
        return cut(nest, sizes, self.tiles).in_order(self.target_order)

    def _balanced(self, tile_sizes: Nest) -> dict[str, Size]:
        """The target's rows stay as they are: threads that share one fetch each other's lines."""
        multiples = {
            axis: tuning.SHORTEST_TILE_RUN if axis == self.source_order[-1] else 1
            for axis in self.target_order[:-1]
            if not same(tile_sizes.get(axis, 1), 1)
        }
        moved = volume(self.nest) * (self.x.stored.size + self.y.stored.size)
        return balanced(self.nest, tile_sizes, tuning.busy_threads(self.target, moved), multiples)

    def _next(self, tile: Tile, half: int | None = None) -> NextTile | None:
        return next_tile(tile.of(self.x), tile, self.source_order, half) if self.streams else None

    def _convert(
        self, conversion: Convert, tile: Tile, is_last: bool, lookahead: NextTile | None = None
    ) -> Stage:
        streams = is_last and self.streams
        return convert_stage(self.builder, conversion, tile.sizes, None, streams, lookahead)

    def _in_order(self) -> list[Stage]:
        if self.is_tiny:
            return [convert_stage(self.builder, self.conversion, self.nest)]
        if repeated := with_repeated_scales(
            self.builder, self.conversion, self.nest, self.tiles, [self.x, self.y]
        ):
            stages, conversion, tile = repeated
            return [*stages, self._convert(conversion, tile, is_last=True)]
        tiles = self.tiles if self.target.cores > 1 else None  # they only serve to share the work
        run = list(self.nest.values() or [1])[-1] * self.y.stored.size
        streams = self.streams & (run >= CACHE_LINE)
        return [convert_stage(self.builder, self.conversion, self.nest, tiles, streams)]

    def _with_joined_runs(self, tile: Tile) -> list[Stage]:
        """Streaming is slow to start a row, so short runs are first joined in scratch."""
        x, y, joined = tile.of(self.x), tile.of(self.y), self._scratch(tile, self.x)
        return [
            self._convert(copying(x, joined), tile, False),
            self._convert(copying(joined, y), tile, True, self._next(tile)),
        ]

    def _with_widened_pixels(self, tile: Tile) -> list[Stage] | None:
        """Pixels of three small colours get a fourth, and are then transposed as integers."""
        builder, channel, size = self.builder, self.target_order[-1], self.x.stored.size
        if (
            not self.problem.is_pure
            or size > 2
            or len(self.nest) < 3
            or channel != self.source_order[-1]
        ):
            return None
        read, written = self.source_order[-2], self.target_order[-2]
        is_dense = self.nest[channel] == 3
        for end, row in (self.x, read), (self.y, written):
            is_dense &= (end.stride(channel) == size) & (end.stride(row) == 3 * size)
        if read == written or not builder.size_class(is_dense):
            return None
        tile = replace(tile, sizes=tile.sizes | {channel: 3}, largest=tile.largest | {channel: 3})
        as_read, wide = tile.in_order(self.source_order), unsigned(32 * size)
        pixels = [each.in_order(list(each.sizes)[:-1]) for each in (as_read, tile)]
        before, after = (
            self._scratch(each, self.x.but(stored=wide, loaded=None)) for each in pixels
        )
        builder.plan.companions += transposition_companions(builder, before)

        def in_colours(view: View) -> View:
            return view.but(stored=self.x.stored, strides={**view.strides, channel: size})

        return [
            *repacking_stages(
                builder,
                tile.of(self.x),
                in_colours(before),
                as_read,
                LoosePixels(read, channel),
                spare=1,
            ),
            *transposition_stages(builder, before, after, pixels[1]),
            *repacking_stages(
                builder, in_colours(after), tile.of(self.y), tile, LoosePixels(written, channel)
            ),
        ]

    def _transposed(self, tile: Tile) -> list[Stage]:
        conversion, stages, builder = tile.of(self.conversion), [], self.builder
        x, y, as_read = tile.of(self.x), tile.of(self.y), tile.in_order(self.source_order)
        converts_first = self.problem.narrows
        if not self.problem.is_pure and x.stored.size == y.stored.size and not conversion.beta:
            converts_first = bool(
                self._run_length(as_read, self.y) > self._run_length(tile, self.x)
            )
        if converts_first:
            x = self._scratch(as_read, y)
            stages.append(self._convert(with_ends(conversion, y=x), as_read, False))
        elif x.stored.size < SMALLEST_STREAMED and _aliases(x, self.target_order[-1], tile.largest):
            source, x = x, self._scratch(as_read, x)
            stages.append(self._convert(copying(source, x), as_read, False))
        is_finished = converts_first or self.problem.is_pure
        is_direct = (
            is_finished and not self.streams and y.stride(self.target_order[-1]) == y.stored.size
        )
        if is_direct and (self.is_tiny or not self._is_cramped(tile.largest)):
            return stages + transposition_stages(builder, x, y, tile)
        transposed = self._scratch(tile, x)
        stages += transposition_stages(builder, x, transposed, tile, lookahead=self._next(tile, 0))
        last = copying(transposed, y) if is_finished else with_ends(conversion, x=transposed)
        return [*stages, self._convert(last, tile, True, self._next(tile, 1))]

    def _is_cramped(self, nest: Nest) -> bool:
        """Whether a register tile would write more rows of the target than a set of L1 holds."""
        is_bound_to_cross = self.y.stored.size < SMALLEST_STREAMED or (
            self.x.stride(self.target_order[-1]) % CROWDING_PITCH == 0
        )
        return _aliases(self.y, self.source_order[-1], nest) and bool(is_bound_to_cross)

    def _scratch(self, tile: Tile, like: View) -> View:
        sizes, size = dict(tile.largest), like.stored.size
        if sizes[inner := list(sizes)[-1]] * size % (tuning.ALIASING // 2) == 0:
            sizes[inner] += CACHE_LINE // size  # so that rows use all sets of the cache
        return self.builder.scratch(sizes, like.stored).but(loaded=like.loaded)

    def _run_length(self, tile: Tile, replaced: View) -> Size:
        """How long a conversion's runs would be, with scratch in this order as one side."""
        views = [view for view in views_in(self.conversion) if view is not replaced]
        return list(merged(tile.largest, views).values() or [1])[-1]

    def _streams_lines(self) -> bool:
        """Whether a transposition does best to stream straight to whole lines of the target.

        One side's rows must be short, or too many pages of memory are open at once.
        """
        x, y, size = self.x, self.y, self.y.stored.size
        *outer, rows = self.target_order
        columns = self.source_order[-1]
        if not (self.streams and self.problem.is_pure and size >= SMALLEST_STREAMED):
            return False
        if columns == rows or not x.stride(columns) == y.stride(rows) == size:
            return False
        read, written = self.nest[columns] * size, self.nest[rows] * size
        suits = (read >= CACHE_LINE) & (read <= tuning.SHORT_READ_ROW)
        suits |= (written <= tuning.STREAMED_ROW) & (read > tuning.STREAMED_ROW)
        for distance in (self.problem.misalignment, written, *map(y.stride, outer)):
            suits &= distance % CACHE_LINE == 0
        return bool(suits)

    def _streamed(self, padding: Padding | None = None) -> list[Stage]:
        """Long rows of the source are read a few at a time, which the hardware prefetches.

        Short ones lie close together. Then the kernel fetches a tile while it writes the last.
        """
        size, rows, columns = self.y.stored.size, self.target_order[-1], self.source_order[-1]
        length = even_tile(self.nest[columns], self.target.l1 // (2 * size))
        sides = {
            rows: tuning.STREAMED_ROW // size,
            columns: round_up(length, tuning.SHORTEST_TILE_RUN),
        }
        tile_sizes = {axis: 1 for axis in self.source_order if axis not in sides} | sides
        tile = self._cut(tile_sizes, list(tile_sizes))
        lookahead = self._next(tile) if self.nest[columns] * size <= tuning.SHORT_READ_ROW else None
        x, y = tile.of(self.x), tile.of(self.y)
        return transposition_stages(self.builder, x, y, tile, True, lookahead, padding)

    def _tile_sizes(self) -> dict[str, Size]:
        """Tiles that are contiguous for as long as they can be on both sides.

        A transposition beyond the cache reads long pieces, and streams out a few lines each.
        """
        nest, itemsize = self.nest, max(self.x.stored.size, self.y.stored.size)
        if self.is_tiny:
            return {}
        is_crossed = self.source_order[-1] != self.target_order[-1]
        is_cramped = not self.streams and self._is_cramped(nest)
        budget = self.target.l1 // 2 if is_cramped else 2 * self.target.l1
        is_lopsided, row = self.streams and is_crossed, tuning.STREAMED_ROW
        is_streamed = is_lopsided and self.y.stored.size >= SMALLEST_STREAMED
        if is_streamed and nest[self.target_order[-1]] * self.y.stored.size % CACHE_LINE != 0:
            row *= 2  # so that fewer cache lines are split between two tiles, which stream slowly

        # In cache too, long pieces of the source repay their prefetching; bytes need squarer tiles.
        moved = self.y if self.problem.narrows else self.x
        if not (self.streams or is_cramped) and moved.stored.size >= SMALLEST_STREAMED:
            is_lopsided, budget = is_crossed, 2 * budget
            row = tuning.cached_row(self.y.stride(self.source_order[-1]))
        written_run = max(2 * tuning.SHORTEST_TILE_RUN, row // self.y.stored.size)

        def with_runs_of(length: Size) -> dict[str, Size]:
            read = _tile_of_run(nest, self.source_order, length)
            written = _tile_of_run(nest, self.target_order, written_run if is_lopsided else length)
            return {axis: maximum(read[axis], written[axis]) for axis in nest}

        # Search the powers of two for the shortest runs with which a tile fills half the budget.
        length = tuning.SHORTEST_TILE_RUN // 2
        for factor in (16, 16, 4, 2):
            fits = 2 * itemsize * volume(with_runs_of(length * factor)) <= budget
            length *= where(fits, factor, 1)
        return with_runs_of(2 * length)


def _tile_of_run(nest: Nest, order: list[str], length: Size) -> dict[str, Size]:
    """The smallest tile that holds about `length` consecutive elements in this order."""
    tile = {}
    for axis in reversed(order):
        tile[axis] = where(nest[axis] < 2 * length, nest[axis], length)
        length = ceil_div(length, nest[axis])
    return tile


def _with_known_strides(view: View, nest: Nest, order: list[str]) -> View:
    """Guard which of the inner strides are those of a dense array, so that their loops merge."""
    strides, spanned = dict(view.strides), view.stored.size
    for axis in reversed(order):
        if view.stride(axis) != spanned:
            break
        strides[axis], spanned = spanned, spanned * nest[axis]
    return view.but(strides=strides)


def _aliases(view: View, axis: str, nest: Nest) -> bool:
    """Whether its rows all fall on one set of L1, and are more than that has ways."""
    return bool((view.stride(axis) % tuning.PAGE == 0) & (nest[axis] > tuning.CACHE_WAYS))
