"""Plans a resize as one phase. A tile goes through a pass for each axis, by way of scratch."""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import replace

from primnorm._fusion.elementwise import Apply
from primnorm._fusion.epilogue import Epilogue, PostOp, Source, long_formulas
from primnorm._plan import tuning
from primnorm._plan.builder import Builder
from primnorm._plan.sizes import (
    Size,
    ceil_div,
    clamp,
    is_fixed,
    maximum,
    minimum,
    round_up,
    same,
    where,
)
from primnorm._plan.stage import Stage, elementwise_stage, make_stage
from primnorm._plan.tiles import Loops, cut
from primnorm._plan.views import Nest, View, dense_strides, map_views, volume
from primnorm._reorder.stages import (
    descends,
    flipped,
    transposition_companions,
    transposition_stages,
)
from primnorm._resize.kernels.across import Lookahead, ResizeAcross, Taps
from primnorm._resize.kernels.along import ResizeAlong
from primnorm._resize.passes import Pass, choose_passes, inner_axes, tile_sizes
from primnorm._resize.problem import ResizeProblem
from primnorm._resize.tables import BLOCK, ENTRY, TAP, AxisTables, Range
from primnorm._simd.formats import FLOAT64, INT32, Format
from primnorm._simd.spec import CACHE_LINE, RowShape

# Negative lobes make sums overshoot. So the first pass halves huge floats so many times.
_HALVINGS = 3


def plan_resize(builder: Builder, problem: ResizeProblem) -> None:
    _Planner(builder, problem).add_phase()


class _Planner:
    def __init__(self, builder: Builder, problem: ResizeProblem) -> None:
        self.builder, self.target, self.problem = builder, builder.target, problem
        self.row, self.channels = inner_axes(problem)
        self.source, self.mirrored = self._walked_upwards(problem.source)
        self.passes = choose_passes(builder, problem, bool(self.mirrored))
        if not any(each.is_along for each in self.passes):  # which alone can turn pixels back
            self.source, self.mirrored = problem.source, []
        x, y = problem.source.x.stored, problem.epilogue.y.stored
        self.moved = volume(problem.inputs) * x.size + volume(problem.outputs) * y.size
        self.work = (volume(problem.inputs) + volume(problem.outputs)) * problem.working.size
        self.may_overflow = not problem.picks and (x.has_wide_range or problem.source.scale)
        self.halvings = _HALVINGS if self.may_overflow and any(p.axis for p in self.passes) else 0
        self.stages: list[Stage] = []
        self._cut()

    def _walked_upwards(self, source: Source) -> tuple[Source, list[str]]:
        """Rows of reversed pixels or channels are dense too, if they are read from their far end."""
        nest, mirrored, step = self.problem.inputs, [], source.x.stored.size
        for axis in reversed([self.row, *self.channels]):
            if same(nest[axis], 1):
                continue
            if descends(source.x, axis) and axis in (self.row, *self.channels[:1]):
                mirrored.append(axis)
            signed_step = -step if axis in mirrored else step
            if source.x.stride(axis) != signed_step:
                return self.problem.source, []
            strides = {**source.x.strides, axis: signed_step}
            source, step = replace(source, x=source.x.but(strides=strides)), step * nest[axis]
        return source, mirrored

    def _cut(self) -> None:
        """Windows that are too long for a table are taken in parts, which are tiles of one chunk."""
        problem, self.tiles = self.problem, Loops.over_tiles()
        windows = {each.axis: problem.windows[each.axis] for each in self.passes if each.axis}
        sizes = tile_sizes(self.builder, problem, self.passes, self.work)
        are_long = {axis: each.taps > tuning.MOST_RESIZE_TAPS for axis, each in windows.items()}
        self.has_parts = not problem.picks and self.builder.size_class(
            functools.reduce(operator.or_, are_long.values(), False)
        )
        parts = dict.fromkeys(windows, 1)
        for axis, each in windows.items() if self.has_parts else ():
            sizes[axis] = where(are_long[axis], tuning.LONG_RESIZE_TILE, sizes[axis])
            count = ceil_div(each.most_inputs(sizes[axis]), tuning.MOST_RESIZE_TAPS)
            parts[axis] = where(are_long[axis], count, 1)
        numbers = {axis: self.tiles.add(count) for axis, count in parts.items()}
        self.parts = math.prod(parts.values())
        self.is_first_part = sum(numbers.values()) == 0
        self.is_last_part = sum(numbers.values()) == sum(parts.values()) - len(parts)
        # The row's tables are the largest, so tiles that share them follow each other.
        nest = {self.row: problem.outputs[self.row]} | dict(problem.outputs)
        self.tile = tile = cut(nest, sizes, self.tiles).in_order(list(problem.outputs))
        self.outputs = {
            a: Range(tile.starts.get(a, 0), tile.sizes[a], tile.largest[a]) for a in tile.sizes
        }
        self.inputs, self.tables = dict(self.outputs), {}
        for axis, each in windows.items():
            own, count, number = self.outputs[axis], parts[axis], numbers[axis]
            low, high = each.reach(own.start, own.start + own.size)
            low = clamp(low, 0, each.inputs - 1)
            length = maximum(minimum(high, each.inputs) - low, 1)
            start, stop = (length * side // count for side in (number, number + 1))
            largest = ceil_div(each.most_inputs(own.largest), count)
            self.inputs[axis] = Range(low + start, stop - start, largest)
            key = tile.numbers.get(axis, 0) * count + number
            self.tables[axis] = AxisTables(
                self.builder, each, self.inputs[axis], own, key, problem.working
            )

    def add_phase(self) -> None:
        problem, ranges = self.problem, dict(self.inputs)
        epilogue = self.tile.of(problem.epilogue)
        y = epilogue.y
        if problem.crossing:
            in_order = self.builder.scratch(self.tile.largest, y.stored).but(loaded=y.loaded)
            epilogue = replace(epilogue, y=in_order)
        else:
            streams = tuning.is_beyond_cache(self.target, self.moved)
            epilogue = replace(epilogue, y=y.but(streams=streams))
        starts = {axis: each.start for axis, each in ranges.items()}
        source = map_views(self.source, lambda view: view.at(starts))
        for number, this in enumerate(self.passes[:-1]):
            if this.axis:
                ranges[this.axis] = self.outputs[this.axis]
            between = self._scratch(ranges, problem.working)
            if this.is_along:
                self._along(source.x, between, ranges)
            else:
                self._across(this, source, Epilogue(y=between), ranges, is_first=number == 0)
            source = Source(x=between)
        self._last_pass(source, epilogue)
        if problem.crossing:
            self.builder.plan.companions += transposition_companions(self.builder, y)
            *tables, move = transposition_stages(self.builder, epilogue.y, y, self.tile)
            self.stages += [*tables, _only_if(self.is_last_part, move)]
        tables = [stage for each in self.tables.values() for stage in each.stages]
        chunks = self.tiles.total // self.parts if self.has_parts else None
        self.builder.add_phase([*tables, *self.stages], self.work, self.tiles.total, chunks)

    def _last_pass(self, source: Source, epilogue: Epilogue) -> None:
        this, is_first = self.passes[-1], len(self.passes) == 1
        if not self.has_parts:
            self._across(this, source, epilogue, self.outputs, is_first, is_last=True)
            return
        sums, nest = self._scratch(self.outputs, FLOAT64), self.tile.sizes
        nothing = Source(x=self.builder.constant(self.problem.empty_sum, FLOAT64))
        self._apply_if(self.is_first_part, nothing, Epilogue(y=sums), nest)
        adding = Epilogue(y=sums, post_ops=(PostOp(formula="add", operands=(sums,)),))
        self._across(this, source, adding, self.outputs, is_first, is_last=True, may_repeat=False)
        self._apply_if(self.is_last_part, Source(x=sums), epilogue, nest)

    def _apply_if(self, condition: Size, source: Source, epilogue: Epilogue, nest: Nest) -> None:
        kernel = Apply(source=source, epilogue=epilogue)
        stage = elementwise_stage(self.target, kernel, nest, FLOAT64.size, unroll=1)
        self.stages.append(_only_if(condition, stage))

    def _scratch(self, ranges: dict[str, Range], stored: Format) -> View:
        """Rows fill whole lines, an odd number of them, and follow each other in every tile."""
        order = list(ranges)
        outer, inner = order[: order.index(self.row)], order[order.index(self.row) :]
        sizes = {axis: each.size for axis, each in ranges.items()}
        largest = {axis: each.largest for axis, each in ranges.items()}
        # Channels are cut only if they are many, and then never join the row.
        pixels = dense_strides({axis: largest[axis] for axis in inner}, stored.size)
        pitch = round_up(volume(largest, inner) * stored.size, 2 * CACHE_LINE) + CACHE_LINE
        memory = self.builder.scratch({"": volume(largest, outer) * pitch // stored.size}, stored)
        rows = dense_strides({axis: sizes[axis] for axis in outer}, pitch)
        return memory.but(strides={**rows, **pixels, _ROWS: pitch})

    def _across(
        self,
        this: Pass,
        source: Source,
        epilogue: Epilogue,
        ranges: dict[str, Range],
        is_first: bool,
        is_last: bool = False,
        may_repeat: bool = True,
    ) -> None:
        builder, working, x = self.builder, self.problem.working, source.x
        nest = {axis: each.size for axis, each in ranges.items()}
        halvings = self.halvings if is_first else 0
        if this.axis:
            first, count, weights = self.tables[this.axis].for_across(this.axis, halvings)
            source = replace(source, x=x.but(strides={**x.strides, this.axis: 0}))
        else:
            first, count, weights = (
                builder.constant(value, stored).but(strides={TAP: 0}, slack="read")
                for value, stored in ((0, INT32), (1, INT32), (0.5**halvings, working))
            )
        taps = None
        if count and weights and not self.problem.picks:
            pitch, empty_sum = weights.stride(TAP), self.problem.empty_sum
            taps = Taps(count=count, weights=weights, pitch=pitch, empty_sum=empty_sum)
        lookahead = None
        if is_first:
            lookahead, far = self._lookahead(this.axis, nest), self.moved > self.target.l2
            source = replace(source, x=source.x.but(prefetches=far))
        has_gain = is_last and self.may_overflow
        kernel = ResizeAcross(
            source=source,
            stride=x.stride(this.axis),
            first=first,
            taps=taps,
            lookahead=lookahead,
            gain=builder.constant(2**self.halvings, working) if has_gain else None,
            epilogue=epilogue,
            may_repeat=may_repeat,
        )
        for axis in self.mirrored if is_first else ():
            kernel = replace(kernel, source=flipped(kernel.source, axis, nest[axis]))
        target, channels = self.target, volume(nest, self.channels)
        if this.axis == self.row and is_fixed(channels):  # narrow registers, not partial ones
            register = working.size << channels.bit_length() - 1
            target = target._replace(register=min(target.register, register))
        unroll = tuning.unroll_with(target, long_formulas(epilogue.post_ops))
        self.stages.append(elementwise_stage(target, kernel, nest, working.size, unroll))

    def _lookahead(self, axis: str | None, nest: Nest) -> Lookahead:
        """The hardware loses track of the many rows that a window reads in turn."""
        if axis is None:
            return Lookahead(distance=0, rows=0)
        windows, inside = self.problem.windows[axis], list(nest)[list(nest).index(axis) + 1 :]
        rows = minimum(windows.advance, windows.taps + 1)
        row_bytes = volume(self.tile.largest | {self.row: self.inputs[self.row].largest}, inside)
        outputs = ceil_div(tuning.RESIZE_LOOKAHEAD, rows * row_bytes * self.source.x.stored.size)
        distance = outputs * windows.inputs // windows.outputs + maximum(windows.taps - rows, 0)
        return Lookahead(distance=distance, rows=rows)

    def _along(self, x: View, y: View, ranges: dict[str, Range]) -> None:
        problem, tables, mirrored = self.problem, self.tables[self.row], self.mirrored
        channels, pixels = volume(problem.inputs, self.channels), self.inputs[self.row].size
        has_mirrored_channels = any(axis in mirrored for axis in self.channels)
        ring, weights = tables.for_along(
            channels,
            origin=(pixels - 1) * channels * (self.row in mirrored)
            + (channels - 1) * has_mirrored_channels,
            pixel_step=-channels if self.row in mirrored else channels,
            channel_step=-1 if has_mirrored_channels else 1,
        )
        lanes, size = tables.lanes, problem.working.size
        x, y = (view.but(strides={_ROWS: view.stride(_ROWS), ENTRY: size}) for view in (x, y))
        kernel = ResizeAlong(
            x=x,
            y=y,
            offsets=ring.offsets,
            weights=weights,
            ends=ring.ends,
            ring=self.builder.scratch({ENTRY: (ring.slots + 1) * lanes}, problem.working),
            slots=ring.slots,
            empty_sum=problem.empty_sum,
            is_mirrored=self.row in mirrored,
        )
        order = list(ranges)
        nest = {
            _ROWS: math.prod(ranges[axis].size for axis in order[: order.index(self.row)]),
            BLOCK: ceil_div(ranges[self.row].size * channels, lanes),
            TAP: tables.taps,
            ENTRY: lanes,
        }
        self.stages.append(make_stage(kernel, nest, list(nest), RowShape(lanes, lanes)))


_ROWS = "rows"  # all axes outside the row, as one


def _only_if(condition: Size, stage: Stage) -> Stage:
    return replace(stage, invocations=where(condition, stage.invocations, 0))
