"""Plans a resize, as a rule in one phase. A tile takes a pass for each axis, by way of scratch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from primnorm._family.reordering.stages import (
    any_strides,
    descends,
    flipped,
    transposition_companions,
    transposition_stages,
)
from primnorm._fusion.epilogue import Epilogue, PostOp, Source, long_formulas
from primnorm._plan import tuning
from primnorm._plan.builder import Builder
from primnorm._plan.sizes import Size, ceil_div, is_fixed, maximum, minimum, round_up, same
from primnorm._plan.stage import Stage, elementwise_stage, make_stage
from primnorm._plan.views import View, dense_strides, innermost, lookahead_of, map_views, volume
from primnorm._resize.kernels.across import CopySums, ResizeAcross, Start, Taps
from primnorm._resize.kernels.along import ResizeAlong
from primnorm._resize.kernels.picture import ResizePicture
from primnorm._resize.passes import Order, PixelSteps, ResizePass
from primnorm._resize.problem import ResizeProblem
from primnorm._resize.tables import BLOCK, ENTRY, TAP, WeightTables, identity_columns
from primnorm._resize.tiling import Tiling
from primnorm._resize.windows import unchanged
from primnorm._simd.formats import FLOAT64, Format
from primnorm._simd.spec import CACHE_LINE, RowShape

# Negative lobes make sums overshoot. So the first pass halves huge floats so many times.
_HALVINGS = 3
_ROWS = "rows"  # all axes outside the row, as one


class _Headroom(NamedTuple):
    halvings: int = 0  # in the first pass
    doublings: int | None = None  # of the result, if it may be huge


def plan_resize(builder: Builder, problem: ResizeProblem) -> None:
    _, mirrored = _with_dense_rows(problem)
    order, headroom = Order.of(builder, problem, bool(mirrored)), _Headroom()
    if (problem.source.x.stored.has_wide_range or problem.source.scale) and not problem.picks:
        halvings = _HALVINGS if order.axes else 0
        headroom = _Headroom(halvings, doublings=halvings)
    long_axes = sum(problem.windows[axis].taps > tuning.MOST_RESIZE_TAPS for axis in order.axes)
    if problem.picks or order.passes[0].picture or not builder.size_class(long_axes > 0):
        _add_phase(builder, problem, order, headroom, has_parts=False)
        return
    if (
        len(order.axes) > 1
        and order.shrinking
        and builder.size_class(_leaves_cores_idle(builder, problem))
    ):
        # One axis alone can be cut along the others, so it goes first.
        alone = order._replace(shrinking=order.shrinking[:1], along=(), growing=())
        shrinking, problem = _by_way_of_a_table(builder, problem, alone.axes)
        _add_phase(builder, shrinking, alone, headroom._replace(doublings=None), has_parts=True)
        order, headroom = (
            order._replace(shrinking=order.shrinking[1:]),
            headroom._replace(halvings=0),
        )
    row = problem.windows[problem.row]
    first, second = order.split(bool(order.along) and builder.size_class(row.outputs > row.inputs))
    if not (first.axes and second.axes):
        _add_phase(builder, problem, order, headroom, has_parts=True)
        return
    # In one phase, each tile of the grown result would go through the long windows again.
    shrinking, growing = _by_way_of_a_table(builder, problem, first.axes)
    _add_phase(builder, shrinking, first, headroom._replace(doublings=None), has_parts=True)
    _add_phase(builder, growing, second, headroom._replace(halvings=0), has_parts=False)


def plan_without_nan(builder: Builder, problem: ResizeProblem) -> None:
    """Resize 1 for each number and 0 for each NaN, and divide the resized numbers by that.

    The result holds the divisors meanwhile, if it is of their type.
    """
    source, epilogue, y = problem.source, problem.epilogue, problem.epilogue.y
    is_in_result = y.stored == problem.working and not problem.crossing
    divisors = y if is_in_result else builder.table(problem.outputs, problem.working)
    presence, numbers = (
        replace(source, steps=(PostOp(formula=name, operands=()),))
        for name in ("is_number", "number_or_0")
    )
    plan_resize(
        builder, replace(problem, source=presence, epilogue=Epilogue(y=divisors), crossing=None)
    )
    dividing = PostOp(formula="div", operands=(divisors,)), *epilogue.post_ops
    epilogue = replace(epilogue, post_ops=dividing)
    plan_resize(
        builder, replace(problem, source=numbers, epilogue=epilogue, reads_result=is_in_result)
    )


def _leaves_cores_idle(builder: Builder, problem: ResizeProblem) -> Size:
    """Whether the result has too few tiles, if they are those of long windows."""
    sides = dict.fromkeys(problem.outer_axes, 1) | dict.fromkeys(
        problem.windows, tuning.LONG_RESIZE_TILE
    )
    tiles = math.prod(ceil_div(problem.outputs[axis], side) for axis, side in sides.items())
    return tiles < tuning.busy_threads(builder.target, problem.work)


def _add_phase(
    builder: Builder, problem: ResizeProblem, order: Order, headroom: _Headroom, has_parts: bool
) -> None:
    source, mirrored = _with_dense_rows(problem)
    if mirrored and not order.along:  # which alone can turn pixels back
        source, mirrored = problem.source, []
    tiling = Tiling(builder, problem, order.passes, has_parts)
    problem = replace(problem, source=source)
    stages = _TileStages(builder, problem, order.passes, tiling, mirrored, headroom).all()
    builder.add_phase(stages, problem.work, tiling.count, tiling.chunks)


def _by_way_of_a_table(
    builder: Builder, problem: ResizeProblem, axes: list[str]
) -> tuple[ResizeProblem, ResizeProblem]:
    """One problem that resizes these axes, and one for the others."""
    windows = problem.windows.items()
    first = replace(
        problem, windows={a: w if a in axes else unchanged(w.inputs) for a, w in windows}
    )
    table = builder.table(first.outputs, problem.working)
    second = replace(
        problem,
        inputs=first.outputs,
        windows={a: unchanged(w.outputs) if a in axes else w for a, w in windows},
        source=Source(x=table),
    )
    return replace(first, epilogue=Epilogue(y=table), crossing=None), second


def _with_dense_rows(problem: ResizeProblem) -> tuple[Source, list[str]]:
    """If its rows are dense but for reversed axes: the source with known strides, and those."""
    source, mirrored, step = problem.source, [], problem.source.x.stored.size
    inner = [a for a in (problem.row, *problem.channel_axes) if not same(problem.inputs[a], 1)]
    for axis in reversed(inner):
        if len(inner) <= 1 + (problem.row in inner) and descends(source.x, axis):
            mirrored.append(axis)
        stride = -step if axis in mirrored else step
        if source.x.stride(axis) != stride:
            return problem.source, []
        source = replace(source, x=source.x.but(strides={**source.x.strides, axis: stride}))
        step *= problem.inputs[axis]
    return source, mirrored


class _TileStages:
    def __init__(
        self,
        builder: Builder,
        problem: ResizeProblem,
        passes: list[ResizePass],
        tiling: Tiling,
        mirrored: list[str],
        headroom: _Headroom,
    ) -> None:
        """The first pass reads `mirrored` axes in memory order, and `ResizeAlong` turns them."""
        self.builder, self.target, self.problem = builder, builder.target, problem
        self.passes, self.tiling, self.mirrored = passes, tiling, mirrored
        self.tables = {axis: WeightTables(builder, problem, tiling, axis) for axis in tiling.keys}
        self.headroom = headroom
        self._done: list[str] = []  # the axes of the passes so far

    def all(self) -> list[Stage]:
        source, stages = self.tiling.tile.inputs.of_arrays(self.problem.source), []
        for this in self.passes[:-1]:
            self._resized(this)
            between = self._scratch(self.problem.working)
            if this.picture:
                stages.append(self._picture(this, this.picture, source.x, between))
            elif this.is_along:
                stages.append(self._along(source.x, between))
            else:
                stages.append(self._across(this, source, Epilogue(y=between)))
            source = Source(x=between)
        self._resized(self.passes[-1])
        stages += self._delivering(source)
        return [*(stage for each in self.tables.values() for stage in each.stages), *stages]

    def _resized(self, this: ResizePass) -> None:
        self._done += this.axes
        tile = self.tiling.tile.after(self._done)
        self.nest, self.largest = tile.sizes, tile.largest

    def _delivering(self, source: Source) -> list[Stage]:
        builder, tile = self.builder, self.tiling.tile.outputs
        y = (epilogue := tile.of(self.problem.epilogue)).y
        if not self.problem.crossing:
            streams = tuning.is_beyond_cache(self.target, self.problem.moved)
            return self._last_pass(source, replace(epilogue, y=y.but(streams=streams)))
        in_order = builder.scratch(tile.largest, y.stored).but(loaded=y.loaded)
        builder.plan.companions += transposition_companions(builder, y)
        *offsets, move = transposition_stages(builder, in_order, y, tile)
        stages = self._last_pass(source, replace(epilogue, y=in_order))
        return [*stages, *offsets, move.only_if(self.tiling.is_last_part)]

    def _last_pass(self, source: Source, epilogue: Epilogue) -> list[Stage]:
        if not self.tiling.has_parts:
            return [self._across(self.passes[-1], source, epilogue)]

        def copy(source: Source, epilogue: Epilogue, gain: View | None = None) -> Stage:
            kernel = CopySums(source=source, gain=gain, epilogue=epilogue)
            if self.problem.reads_result:
                kernel = replace(kernel, may_repeat=False)
            return elementwise_stage(self.target, kernel, self.nest, FLOAT64.size, unroll=1)

        sums, working = self._scratch(FLOAT64), self.problem.working
        total = Source(x=sums.but(loaded=working))
        nothing = Source(x=self.builder.constant(self.problem.empty_sum, FLOAT64))
        adding = Epilogue(y=sums, post_ops=(PostOp(formula="add", operands=(sums,)),))
        return [
            copy(nothing, Epilogue(y=sums)).only_if(self.tiling.is_first_part),
            self._across(self.passes[-1], source, adding),
            copy(total, epilogue, self._gain(working)).only_if(self.tiling.is_last_part),
        ]

    def _gain(self, stored: Format) -> View | None:
        doublings = self.headroom.doublings
        return None if doublings is None else self.builder.constant(2**doublings, stored)

    def _scratch(self, stored: Format) -> View:
        """Rows fill an odd number of cache lines, and follow each other in every tile."""
        outer, inner = self.problem.outer_axes, [self.problem.row, *self.problem.channel_axes]
        pitch = round_up(volume(self.largest, inner) * stored.size, 2 * CACHE_LINE) + CACHE_LINE
        elements = volume(self.largest, outer) * pitch // stored.size
        rows = dense_strides({axis: self.nest[axis] for axis in outer}, pitch)
        pixels = dense_strides({axis: self.largest[axis] for axis in inner}, stored.size)
        memory = self.builder.scratch({ENTRY: elements}, stored)
        return memory.but(strides={**rows, **pixels, _ROWS: pitch})

    def _windows_across(
        self, axes: Sequence[str], x: View, is_first: bool
    ) -> tuple[tuple[Start, ...], Taps | None]:
        problem, halvings = self.problem, self.headroom.halvings if is_first else 0
        columns = {axis: self.tables[axis].for_across(halvings) for axis in axes}
        columns = columns or {"": identity_columns(self.builder, problem.working, halvings)}
        starts = tuple(Start(first=own.first, stride=x.stride(a)) for a, own in columns.items())
        _, count, weights = next(iter(columns.values()))
        if problem.picks or not (count and weights):
            return starts, None
        pitch = weights.stride(TAP)
        return starts, Taps(count=count, weights=weights, pitch=pitch, empty_sum=problem.empty_sum)

    def _picture(self, this: ResizePass, steps: PixelSteps, x: View, y: View) -> Stage:
        problem, tables = self.problem, self.tables[self.problem.row]
        channels, lanes = volume(problem.inputs, problem.channel_axes), tables.lanes
        (rows,), row_taps = self._windows_across(this.axes[:-1], x, is_first=True)
        places, weights = tables.for_picture(channels, steps)
        nest = {axis: self.nest[axis] for axis in problem.outer_axes}
        strides = {axis: x.stride(axis) for axis in nest if axis not in this.axes}

        def flat(table: View | None) -> View | None:
            return table and table.but(strides={}, access="dense")

        reach = (tables.inputs.size - 1) * abs(steps.pixel) + (channels - 1) * abs(steps.channel)
        kernel = ResizePicture(
            x=x.but(address=x.address - places.origin * x.stored.size, strides=strides),
            length=reach + 1,
            y=y.but(strides={axis: y.stride(axis) for axis in nest}, access="dense"),
            taps=tables.taps,
            rows=rows,
            row_taps=row_taps,
            starts=flat(places.starts),
            ends=flat(places.ends),
            places=flat(places.offsets),
            tap_step=steps.pixel,
            weights=flat(weights),
        )
        kernel = map_views(kernel, any_strides)  # so that it is the same whichever axes change
        levels = [*innermost(list(nest), 2), BLOCK]
        nest[BLOCK] = ceil_div(self.nest[problem.row] * channels, lanes)
        return make_stage(kernel, nest, levels, RowShape(lanes, lanes))

    def _across(self, this: ResizePass, source: Source, epilogue: Epilogue) -> Stage:
        problem, working, x = self.problem, self.problem.working, source.x
        is_first, is_last = this is self.passes[0], this is self.passes[-1]
        starts, taps = self._windows_across(this.axes, x, is_first)
        x = x.but(strides={**x.strides, **dict.fromkeys(this.axes, 0)})
        source = replace(source, x=x)
        for axis in self.mirrored if is_first else ():
            source = flipped(source, axis, self.nest[axis])
        later = {}
        if is_first and not problem.picks:
            later = self._later_rows(source.x, next(iter(this.axes), None), starts[0].stride)
        kernel = ResizeAcross(
            source=source,
            starts=starts,
            taps=taps,
            **later,
            gain=self._gain(working) if is_last and not self.tiling.has_parts else None,
            epilogue=epilogue,
            may_repeat=not (self.tiling.has_parts or problem.reads_result),
        )
        target, channels = self.target, volume(self.nest, problem.channel_axes)
        if problem.row in this.axes and is_fixed(channels):  # narrow registers, not partial ones
            register = working.size << channels.bit_length() - 1
            target = target._replace(register=min(target.register, register))
        if taps and problem.row not in this.axes and problem.source.x.stored.size == 1:
            target = target._replace(unroll=tuning.resize_unroll(target))
        unroll = tuning.unroll_with(target, long_formulas(epilogue.post_ops))
        return elementwise_stage(target, kernel, self.nest, working.size, unroll)

    def _later_rows(self, x: View, axis: str | None, stride: Size) -> dict[str, Any]:
        """The hardware loses track of the many rows that a window reads in turn."""
        rows = distance = 0
        if axis is not None:
            windows, order = self.problem.windows[axis], list(self.nest)
            rows = minimum(windows.advance, windows.taps + 1)
            elements = rows * volume(self.largest, order[order.index(axis) + 1 :])
            outputs = ceil_div(tuning.RESIZE_LOOKAHEAD, elements * x.stored.size)
            distance = outputs * windows.inputs // windows.outputs + maximum(windows.taps - rows, 0)
        is_far = self.problem.moved > self.target.l2
        return {"later_rows": lookahead_of([x], is_far, distance * stride), "new_rows": rows}

    def _along(self, x: View, y: View) -> Stage:
        problem, tables = self.problem, self.tables[self.problem.row]
        channels, lanes = volume(problem.inputs, problem.channel_axes), tables.lanes
        has_mirrored_pixels = problem.row in self.mirrored
        has_mirrored_channels = any(axis in self.mirrored for axis in problem.channel_axes)
        ring, weights = tables.for_along(channels, has_mirrored_pixels, has_mirrored_channels)
        x, y = (v.but(strides={_ROWS: v.stride(_ROWS), ENTRY: v.stored.size}) for v in (x, y))
        kernel = ResizeAlong(
            x=x,
            y=y,
            offsets=ring.offsets,
            weights=weights,
            ends=ring.ends,
            ring=self.builder.scratch({ENTRY: (ring.slots + 1) * lanes}, problem.working),
            slots=ring.slots,
            empty_sum=problem.empty_sum,
            is_mirrored=has_mirrored_pixels,
        )
        nest = {
            _ROWS: volume(self.nest, problem.outer_axes),
            BLOCK: ceil_div(self.nest[problem.row] * channels, lanes),
            TAP: tables.taps,
            ENTRY: lanes,
        }
        return make_stage(kernel, nest, list(nest), RowShape(lanes, lanes))
