"""The stages that pool one tile: their kernels, their tables, and the scratch between them."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from primnorm._family.windows import Covers, PaddingMode, Parts, Sliding, Windows
from primnorm._fusion.epilogue import long_formulas
from primnorm._plan import tuning
from primnorm._plan.sizes import Size, ceil_div, is_fixed, maximum, round_up, same, where
from primnorm._plan.stage import Stage, make_stage, with_known_end
from primnorm._plan.views import Nest, View, dense_strides, map_views, merged, views_in, volume
from primnorm._pool.grid import Grid
from primnorm._pool.kernels.across import LevelWindows, PoolAcross, Unrolling
from primnorm._pool.kernels.along import (
    PoolCopy,
    PoolGathered,
    PoolRadix,
    PoolRuns,
    PoolSliding,
)
from primnorm._pool.kernels.base import Delivery
from primnorm._pool.kernels.blocks import PoolBlocks
from primnorm._pool.kernels.borders import Border, Margins
from primnorm._pool.kernels.running import Circle, PoolRunning, RunningAxis
from primnorm._pool.kernels.scan import PoolScan
from primnorm._pool.long_windows import bands_of, run_of, sparsest_power
from primnorm._pool.method import Ending, Method, Partials
from primnorm._pool.passes import Pass
from primnorm._pool.problem import Numbering
from primnorm._pool.tables import AxisTables
from primnorm._simd.formats import INT64, Format
from primnorm._simd.spec import CACHE_LINE, RowShape

# Bytes. A load waits for a recent store to the same place in another page, so a row that a sweep
# writes starts a little earlier in its page than the one that it reads.
_ROW_STAGGER = 256
_FLOAT_LANES = 16  # in the widest register, which is as quick as a narrower one


class TileStages:
    """Builds the stages of some passes over a grid. Its views are at the current tile."""

    def __init__(self, grid: Grid, method: Method, passes: Sequence[Pass]) -> None:
        self.grid, self.method, self.passes = grid, method, passes
        self.target, self.axes = grid.builder.target, grid.axes
        argmax_size = method.numbering.format.size if method.numbering else 0
        self._size = max(method.accumulator.size, argmax_size)
        self._has_few_channels = self.axes.has_few_channels(self.target, method.accumulator.size)
        self._tables: dict[tuple[str, Windows], AxisTables] = {}

    def tables(self, axis: str, windows: Windows | None = None) -> AxisTables:
        key = axis, windows or self.axes.windows[axis]
        if key not in self._tables:
            repeats = self.axes.channels if axis == self.axes.row and self._has_few_channels else 1
            self._tables[key] = AxisTables(self.grid, *key, repeats)
        return self._tables[key]

    def stages(self, source: Partials, ending: Ending) -> list[Stage]:
        stages, method = [], self.method
        pooled = {axis for axis, each in self.axes.windows.items() if each.is_identity}
        for number, this in enumerate(self.passes):
            pooled |= set(this.axes)
            if following := self.passes[number + 1 : number + 2]:
                result = self._scratch(pooled, following[0])
                delivery, unroll = result.delivery, self.target.unroll
            else:
                delivery, unroll = self._with_tables(ending), self._last_unroll(ending.delivery)
            fields = {
                "reducer": method.reducer,
                "x": source.values.but(loaded=method.accumulator),
                "x_argmax": source.argmax,
                "argmax_type": method.numbering.format if method.numbering else None,
                "x_sums": source.sums,
                "counts": method.counts,
                "delivery": delivery,
            }
            if number == 0:
                fields |= {
                    "has_prologue": method.has_prologue,
                    "prescale": method.prescale,
                    "key_nans": method.key_nans,
                }
            if len(method.formats) > 1 and not self._has_spare_registers(this):
                unroll = min(unroll, 2)
            circling = [axis for axis in self.grid.circling if axis not in pooled]
            for piece in self.grid.pieces([] if source.values.is_scratch else circling):
                own = fields | {"x": piece.source(fields["x"]), "delivery": piece.target(delivery)}
                stage = self._stage(this, own, {**self.grid.nest(pooled), **piece.sizes}, unroll)
                stages.append(stage.only_if(piece.exists))
            source = result if following else source
        return [*(tables.stage() for tables in self._tables.values()), *stages]

    def _stage(self, this: Pass, fields: dict[str, Any], nest: Nest, unroll: int) -> Stage:
        if this.kernel is PoolCopy:
            return self._copy(fields, nest, unroll)
        if issubclass(this.kernel, PoolAcross):
            return self._across(this, fields, nest, unroll)
        if this.kernel is PoolBlocks:
            return self._blocks(fields, nest, unroll)
        if this.kernel is PoolScan:
            return self._scan(this, fields, nest, unroll)
        if this.kernel is PoolRunning:
            return self._running(this, fields, nest, unroll)
        if issubclass(this.kernel, PoolSliding):
            return self._sliding(this, fields, nest, unroll)
        return self._tabled(this, fields, nest, unroll)

    def _has_spare_registers(self, this: Pass) -> bool:
        """A variance's vectors have few lanes. Kernels that loop over taps need more of them."""
        loops = this.kernel is PoolScan or issubclass(this.kernel, PoolSliding)
        return loops and bool(self.method.reducer.moments) and not self.method.counts

    def _last_unroll(self, delivery: Delivery) -> int:
        post_ops = delivery.epilogue.post_ops if delivery.epilogue else ()
        unroll = tuning.unroll_with(self.target, long_formulas(post_ops))
        stays_short = delivery.division and delivery.division.known_divisor
        if (delivery.division and not stays_short) or post_ops:  # small integers become floats
            unroll = max(1, unroll * min(4, self.method.accumulator.size) // 4)
        return unroll

    def _scratch(self, pooled: set[str], following: Pass) -> Partials:
        is_padded = following.axes == (self.axes.row,) and self._has_few_channels and self._row_mode
        margins = (
            self._margins() if is_padded or issubclass(following.kernel, PoolSliding) else (0, 0)
        )
        return self.method.partials(lambda stored: self.grid.scratch(pooled, stored, margins))

    def _margins(self) -> tuple[Size, Size]:
        """The pixels before and after a row of scratch, for the padding of sliding windows."""
        row, width = self._sliding_row, self._row_shape(1, self.axes.channels).width
        longest = self.grid.inputs.largest[self.axes.row]
        reach = (self.grid.outputs.largest[self.axes.row] - 1) * row.stride + row.span
        left = round_up(row.before if is_fixed(row.before) else row.span, width)
        if row.mode:  # the tile may have further inputs, for its padding to mirror
            left, reach = left + width, longest + (row.after if is_fixed(row.after) else row.span)
        return left, round_up(maximum(longest, reach) + width, width) - longest

    @property
    def _row_mode(self) -> PaddingMode | None:
        return self.axes.windows[self.axes.row].mode

    def _border(self, axis: str, x: View) -> Border | None:
        """Only padding that wraps needs elements from beyond the tile's own."""
        windows, inputs = self.axes.windows[axis], self.grid.inputs
        if windows.mode is None:
            return None
        if x.is_scratch or axis in self.grid.circling:
            return Border(mode=windows.mode, origin=0, length=inputs.sizes[axis])
        return Border(mode=windows.mode, origin=inputs.starts.get(axis, 0), length=windows.inputs)

    def _row_margins(self) -> Margins | None:
        if self._row_mode is None:
            return None
        axis, inputs = self.axes.row, self.grid.inputs
        start, end = (
            side - inputs.starts.get(axis, 0) for side in self.grid.reach(axis, self._sliding_row)
        )
        border = Border(mode=self._row_mode, origin=0, length=inputs.sizes[axis])
        return Margins(border=border, start=start, end=end)

    @property
    def _sliding_row(self) -> Sliding:
        row = self.axes.windows[self.axes.row]
        assert isinstance(row, Sliding)
        return row

    def _with_tables(self, ending: Ending) -> Delivery:
        delivery = ending.delivery
        if division := delivery.division:
            stored = division.arithmetic or INT64
            factors = tuple(
                self.tables(*each).divisor(stored) for each in ending.divided_by.items()
            )
            counts = tuple(
                self.tables(axis, each).divisor(stored)
                if each.mode
                else self.tables(axis, each).real_count(stored)
                for axis, each in ending.counted.items()
            )
            delivery = replace(
                delivery, division=replace(division, factors=factors, real_counts=counts)
            )
        if (numbering := self.method.numbering) and numbering.units:
            bases = [self._argmax_base(axis, numbering) for axis in numbering.units]
            tables, base = tuple(table for table, _ in bases if table), sum(own for _, own in bases)
            delivery = replace(delivery, argmax_bases=tables, argmax_base=base)
        return delivery

    def _argmax_base(self, axis: str, numbering: Numbering) -> tuple[View | None, Size]:
        """The position from which a window's pass counts, as a table and a part for the whole tile.

        That is the window's first real element; or, if the pass slides or scans, its very start.
        """
        windows, unit = self.axes.windows[axis], numbering.units[axis]
        slides = any(
            Pass(each, (axis,)) in self.passes for each in (PoolSliding, PoolRadix, PoolScan)
        )
        low = self.grid.inputs.starts.get(axis, 0)
        if isinstance(windows, Parts):
            origin = (
                0
                if numbering.is_in_input
                else windows.window_start(self.grid.outputs.starts.get(axis, 0))
            )
            return None, (low - origin) * unit
        if numbering.is_in_input:
            skipped_weight = -windows.dilation * unit if slides else 0
            return self.tables(axis).position(numbering.format, unit, skipped_weight), low * unit
        if slides or windows.is_identity:
            return None, 0
        return self.tables(axis).position(numbering.format, 0, unit), 0

    def weight(self, axis: str) -> Size:
        """What one tap along an axis adds to a position."""
        if (numbering := self.method.numbering) is None:
            return 0
        unit = numbering.units.get(axis, 0)
        return unit * self.axes.windows[axis].dilation if numbering.is_in_input else unit

    def _row_shape(self, unroll: int, channels: int = 1) -> RowShape:
        return tuning.row_shape(self.target, self._size, channels, max(1, unroll))._replace(
            tail=None
        )

    def _vector_levels(
        self, this: Pass, fields: dict[str, Any], nest: Nest
    ) -> tuple[Nest, list[str], str | None]:
        """The nest, merged inside the pooled axes; its spatial axes; and its vectors' axis."""
        inner = [*self.axes.windows, *self.axes.channel]
        split = inner.index(this.axes[-1]) + 1 if this.axes else 0
        views = list(views_in(tuple(fields.values())))
        # Which axes are whole is not known here, so only a pixel's channels join the row.
        inside = [axis for axis in inner[split:] if not same(nest[axis], 1)]
        run = (
            merged({axis: nest[axis] for axis in inside}, views)
            if self._has_few_channels
            else {a: nest[a] for a in inside}
        )
        outer = {axis: size for axis, size in nest.items() if axis not in inner[split:]}
        return {**outer, **run}, [*inner[:split], *list(run)[:-1]], list(run)[-1] if run else None

    def _shape_across(self, nest: Nest, axis: str | None, unroll: int) -> RowShape:
        """A row ends in a vector that overlaps the one before. Pick the width that wastes least."""
        row, channels = self._row_shape(unroll), self.axes.channels
        if axis not in self.axes.channel or self._has_few_channels or not is_fixed(channels):
            return row
        longest = self.grid.outputs.largest[axis or ""]
        if not is_fixed(longest):
            longest = self.axes.channel_tile(self.target)  # it is a multiple of that
        shortest = (channels - 1) % longest + 1
        # Narrower registers are quicker than partial ones, or two that overlap by half.
        while row.width * self._size > tuning.NARROWEST_ACROSS and (
            channels < row.width or (2 * channels == 3 * row.width and row.width > _FLOAT_LANES)
        ):
            row = row._replace(width=row.width // 2)
        if shortest < row.width:
            return row._replace(unrolled_width=row.width) if longest == shortest else row
        fitting = range(row.width, min(row.unrolled_width, shortest) + 1, row.width)
        # Each vector costs its work, and about half a register's worth besides.
        best = min(fitting, key=lambda width: ceil_div(longest, width) * (2 * width + row.width))
        row = row._replace(unrolled_width=best, is_long=True)
        return with_known_end(row, longest)._replace(tail=None) if longest == channels else row

    def _copy(self, fields: dict[str, Any], nest: Nest, unroll: int) -> Stage:
        nest, spatial, vector = self._vector_levels(Pass(PoolCopy), fields, nest)
        levels = [*self.grid.levels(nest, spatial, 2), vector]
        return make_stage(
            PoolCopy(**fields), nest, levels, self._shape_across(nest, vector, unroll)
        )

    def _across(self, this: Pass, fields: dict[str, Any], nest: Nest, unroll: int) -> Stage:
        nest, spatial, vector = self._vector_levels(this, fields, nest)
        levels = [*self.grid.levels(nest, spatial, 3), vector]
        pooled = [
            self.axes.windows[axis] if axis and axis in this.axes else None for axis in levels[1:4]
        ]
        x, unrolling = fields["x"], self._unrolling(pooled, fields["x"])
        if (
            unrolling and self.method.numbering
        ):  # every tap is needed twice, and all must fit in registers
            registers = max(1, tuning.TAP_REGISTERS // math.prod(unrolling.taps))
            unroll = min(unroll, 2 ** int(math.log2(registers)))
        elif unrolling and unrolling.watched and math.prod(unrolling.taps) > 3:
            unroll = min(unroll, 2)
        row = self._shape_across(nest, vector, unroll)
        if unrolling and row.length and (last := pooled[-1]):
            pitch = x.stride(levels[3]) * last.dilation
            unrolling = unrolling._replace(
                pitch=pitch if same(pitch, row.length * x.stored.size) else None
            )
        if unrolling and unrolling.prefetched:
            fields = fields | {"x": x.but(prefetches=self._is_far(x))}
        kernel = this.kernel(
            **fields,
            **self.extra_fields(),
            windows=tuple(
                windows and self._level_windows(axis or "", x)
                for axis, windows in zip(levels[1:4], pooled, strict=True)
            ),  # type: ignore[call-arg]
            unrolling=unrolling,
            run=run_of([each for each in pooled if each])
            if self.method.needs_short_chains
            else None,
            lookahead=self._tap_lookahead(x, this.axes[-1])
            if unrolling and unrolling.prefetched
            else None,
        )
        return make_stage(kernel, nest, levels, row)

    def extra_fields(self) -> dict[str, Any]:
        """Of a kernel that derives from `PoolAcross`."""
        return {}

    def _level_windows(self, axis: str, x: View) -> LevelWindows:
        windows = self.axes.windows[axis]
        level = LevelWindows(dilation=windows.dilation, weight=self.weight(axis))
        if windows.is_global:
            return replace(level, extent=windows.inputs)
        if border := self._border(axis, x):
            start, stride = self._placed(axis)["start"], windows.advance
            return replace(level, extent=windows.taps, border=border, start=start, stride=stride)
        first, count = (view.but(strides={}) for view in self.tables(axis).first_and_count())
        return replace(level, first=first, count=count)

    def _unrolling(self, pooled: Sequence[Windows | None], x: View) -> Unrolling | None:
        """For windows that are square and small. Others are too many to compile kernels for."""
        sizes = [each.taps for each in pooled if each]
        if not all(each.cycle for each in pooled if each) or len(set(sizes)) > 1:
            return None
        if math.prod(sizes) > tuning.MOST_UNROLLED_TAPS and sizes != [3, 3, 3]:
            return None
        counts = tuple(each.taps if each else 1 for each in pooled)
        # On each level, the taps that were in the window before, too.
        seen = [
            max(0, w.taps - w.stride) if isinstance(w, Sliding) and w.dilation == 1 else 0
            for w in pooled
        ]
        taps, method = list(enumerate(itertools.product(*map(range, counts)))), self.method
        has_watch = (
            method.reducer.beats
            and method.accumulator.is_float
            and not (method.numbering or method.reducer.skips_nan)
            and len(taps) > 1
        )
        return Unrolling(
            counts,
            # Transposed windows with a stride take turns in size.
            is_ragged=1 < len(taps) <= 4 and any(isinstance(each, Covers) for each in pooled),
            prefetched=()
            if x.is_scratch
            else tuple(i for i, tap in taps if all(map(operator.ge, tap, seen))),
            watched=tuple(i for i, tap in taps if tap[-1] >= seen[-1]) if has_watch else (),
        )

    def _is_far(self, x: View, size: int = 1) -> Size:
        """`size` is that of a result, if it may be larger than an input."""
        moved = self.axes.volume * max(x.stored.size, size)
        return not x.is_scratch and tuning.is_beyond_cache(self.target, moved)

    def _tap_lookahead(self, x: View, axis: str) -> Size:
        """To the same taps of a later window, unless windows are whole long rows."""
        advance = abs(x.stride(axis)) * self.axes.windows[axis].advance
        multiple = where(advance <= tuning.LONGEST_TAP_ADVANCE, maximum(advance, 1), 1)
        return round_up(tuning.TAP_LOOKAHEAD, multiple)

    def _along(self, kernel: Any, nest: Nest, unroll: int) -> Stage:
        levels, channel = (
            self.grid.levels(nest, list(self.axes.windows), 3),
            next(iter(self.axes.channel), None),
        )
        return make_stage(
            kernel, nest, levels, self._row_shape(unroll, self.axes.channels), channel
        )

    def _for_narrowing(self, unroll: int) -> int:
        """Registers are narrowed in pairs, so colours take six of them in place of four."""
        return unroll + unroll // 2 if self.axes.channels % 3 == 0 else unroll

    def _blocks(self, fields: dict[str, Any], nest: Nest, unroll: int) -> Stage:
        x, (*outer, row) = fields["x"], self.axes.windows
        taps = {axis: each.taps for axis, each in self.axes.windows.items()}
        steps = ([x.stride(axis) * tap for tap in range(taps[axis])] for axis in outer)
        offsets = tuple(sum(each) for each in itertools.product(*steps))
        # The hardware loses track of streams that take turns within a page.
        take_turns = (offsets[-1] > tuning.STREAMED_ROW) & (offsets[-1] < tuning.PAGE)
        fields["x"] = x.but(
            strides={**x.strides, **{a: x.stride(a) * taps[a] for a in outer}},
            prefetches=self._is_far(x) & take_turns,
        )
        kernel = PoolBlocks(**fields, stride=taps[row], row_offsets=offsets, lookahead=tuning.PAGE)
        # Bytes are summed before they are widened, which leaves registers for a line of results.
        halves_bytes = self.method.may_subtract and x.stored.size == 1 and taps[row] == 2
        is_narrow = halves_bytes and self.target.register < CACHE_LINE
        return self._along(kernel, nest, self._for_narrowing(unroll) if is_narrow else unroll // 2)

    def _placed(self, axis: str) -> dict[str, Size]:
        """Where the tile's sliding windows lie on its inputs."""
        windows, inputs = self.axes.windows[axis], self.grid.inputs
        return {
            "taps": windows.taps,
            "start": self.grid.reach(axis, windows)[0] - inputs.starts.get(axis, 0),
            "extent": inputs.sizes[axis],
        }

    def _sliding(self, this: Pass, fields: dict[str, Any], nest: Nest, unroll: int) -> Stage:
        axis, row = self.axes.row, self._sliding_row
        fields |= self._placed(axis) | {
            "weight": self.weight(axis),
            "stride": row.stride,
            "margins": self._row_margins(),
            "dilation": row.dilation,
            "unrolled_taps": row.taps if row.taps <= tuning.MOST_UNROLLED_ROW_TAPS else None,
        }
        if this.kernel is PoolRadix:
            fields |= {
                "sparsest": sparsest_power(row.taps),
                "gathers": row.stride > tuning.LONGEST_SLIDING_STRIDE,
                "work": tuple(
                    self._work_rows(stored, unroll, 1)[0] for stored in self.method.formats
                ),
            }
        return self._along(this.kernel(**fields), nest, unroll // row.stride)

    def _work_rows(self, stored: Format, unroll: int, count: int) -> list[View]:
        """With the margins of sliding windows, and room for a sweep to overshoot them."""
        axis, shape = self.axes.row, self._row_shape(unroll, self.axes.channels)
        left, right = (margin + shape.unrolled_width for margin in self._margins())
        nest = {axis: left + self.grid.inputs.largest[axis] + right, **self.axes.channel}
        pitch = volume(nest) * stored.size
        if count > 1:
            pitch = round_up(pitch + _ROW_STAGGER, tuning.PAGE) - _ROW_STAGGER
        rows = self.grid.builder.scratch({axis: count * pitch // stored.size}, stored)
        first = rows.but(strides=dense_strides(nest, stored.size)).at({axis: left})
        return [first.but(address=first.address + number * pitch) for number in range(count)]

    def _running(self, this: Pass, fields: dict[str, Any], nest: Nest, unroll: int) -> Stage:
        down, along = (
            RunningAxis(stride=self.axes.windows[axis].advance, **self._placed(axis))
            for axis in this.axes
        )
        unroll = self._for_narrowing(unroll)
        parts, grid, row = len(self.method.formats), self.grid, self.axes.row
        *rows, zeros = self._work_rows(self.method.accumulator, unroll, 2 * parts + 1)
        fields["x"] = fields["x"].but(prefetches=self._is_far(fields["x"], self._size))
        circle = None
        if row in grid.circling and not fields["x"].is_scratch:
            shift, first = grid.halves(row)
            circle = Circle(shift=shift, first=first, start=-grid.inputs.starts[row])
        kernel = PoolRunning(
            **fields,
            down=down,
            along=along,
            border=self._border(this.axes[0], fields["x"]),
            margins=self._row_margins(),
            circle=circle,
            columns=tuple(rows[:parts]),
            prefixes=tuple(rows[parts:]),
            zeros=zeros,
        )
        return self._along(kernel, nest, unroll // along.stride)

    def _scan(self, this: Pass, fields: dict[str, Any], nest: Nest, unroll: int) -> Stage:
        (axis,), grid, formats = this.axes, self.grid, self.method.formats
        windows = self.axes.windows[axis]
        bands, slots = bands_of(windows), bands_of(windows).earlier + 1
        # It goes down a few vectors at a time: so it cannot stream, nor spill into what follows.
        fields["delivery"] = map_views(
            fields["delivery"],
            lambda view: view.but(streams=None, slack="read" if view.is_scratch else view.slack),
        )
        largest = {
            a: (grid.outputs if self._precedes(a, axis) else grid.inputs).largest[a] for a in nest
        }
        ring = {axis: slots} | {a: size for a, size in largest.items() if a != axis}
        fields["totals"] = tuple(grid.builder.scratch(ring, stored) for stored in formats)
        nest, spatial, vector = self._vector_levels(this, fields, nest)
        row = self._shape_across(nest, vector, unroll)
        lanes = {axis: bands.outputs, "lane": row.unrolled_width}
        fields["x"] = fields["x"].but(prefetches=self._is_far(fields["x"]))
        kernel = PoolScan(
            **fields,
            **self._placed(axis),
            weight=self.weight(axis),
            stride=windows.advance,
            border=self._border(axis, fields["x"]),
            band=bands.outputs,
            lookahead=tuning.SCAN_LOOKAHEAD,
            suffixes=tuple(grid.builder.scratch(lanes, f).but(access="dense") for f in formats),
            earlier_bands=bands.earlier,
            first_slot=grid.outputs.starts.get(axis, 0) // bands.outputs % slots,
            continues=grid.continues if this is self.passes[0] else 0,
        )
        others = [each for each in spatial if each != axis]
        return make_stage(kernel, nest, [*grid.levels(nest, others, 2), axis, vector], row)

    def _precedes(self, axis: str, other: str) -> bool:
        """Whether its pass comes before the other's."""
        order = [each for own in self.passes for each in own.axes]
        return axis in order[: order.index(other)]

    def _tabled(self, this: Pass, fields: dict[str, Any], nest: Nest, unroll: int) -> Stage:
        axis, row = self.axes.row, self.axes.windows[self.axes.row]
        tables = self.tables(axis, self._sliding_row.over_padded_input() if row.mode else row)
        if margins := self._row_margins():
            at_start = {axis: margins.start}
            for name in ("x", "x_sums"):
                fields[name] = map_views(fields[name], lambda view: view.at(at_start))
            fields["margins"] = margins
        first, count = (view.but(access="dense") for view in tables.first_and_count())
        fields |= {"first": first, "count": count, "weight": self.weight(axis)}
        if this.kernel is PoolRuns:
            return self._along(PoolRuns(**fields), nest, unroll)
        return self._along(PoolGathered(**fields, taps=row.taps, dilation=row.dilation), nest, 1)
