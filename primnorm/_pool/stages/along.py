"""The stages of passes whose vectors lie along the row that they pool."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any

from primnorm._plan import tuning
from primnorm._plan.sizes import round_up
from primnorm._plan.stage import Stage, make_stage
from primnorm._plan.views import View, dense_strides, map_views, volume
from primnorm._pool.kernels.along import PoolGathered, PoolRadix, PoolRuns, PoolSliding, RowByRow
from primnorm._pool.kernels.blocks import PoolBlocks
from primnorm._pool.kernels.borders import Border, Margins
from primnorm._pool.kernels.prefixes import PoolPrefixes
from primnorm._pool.kernels.running import PoolRunning, RunningAxis, WrappedRow
from primnorm._pool.long_windows import prefix_run, sparsest_power
from primnorm._pool.stages.pass_plan import PassPlan, padding_margins, row_shape, sliding_row
from primnorm._simd.formats import Format
from primnorm._simd.spec import CACHE_LINE

# Bytes. A load waits for a recent store to the same place in another page, so a row that a sweep
# writes starts a little earlier in its page than the one that it reads.
_ROW_STAGGER = 256


def blocks_stage(plan: PassPlan) -> Stage:
    x, (*outer, row) = plan.x, plan.tile.windows
    taps = {axis: each.taps for axis, each in plan.tile.windows.items()}
    steps = ([x.stride(axis) * tap for tap in range(taps[axis])] for axis in outer)
    offsets = tuple(sum(each) for each in itertools.product(*steps))
    by_blocks = {axis: x.stride(axis) * taps[axis] for axis in outer}
    plan = replace(plan, x=x.but(strides={**x.strides, **by_blocks}))
    # The hardware loses track of streams that take turns within a page.
    take_turns = (offsets[-1] > tuning.STREAMED_ROW) & (offsets[-1] < tuning.PAGE)
    lookahead = plan.lookahead(tuning.PAGE, only_if=take_turns)
    kernel = PoolBlocks(**plan.fields, stride=taps[row], row_offsets=offsets, lookahead=lookahead)
    # Bytes are summed before they are widened, which leaves registers for a line of results.
    halves_bytes = plan.kind.may_subtract and x.stored.size == 1 and taps[row] == 2
    if halves_bytes and plan.tile.builder.target.register < CACHE_LINE:
        return row_stage(plan, kernel, _unroll_for_narrowing(plan))
    return row_stage(plan, kernel, plan.unroll // 2)


def sliding_stage(plan: PassPlan) -> Stage:
    kernel = PoolSliding(**sliding_fields(plan))
    return row_stage(plan, kernel, plan.unroll // kernel.stride)


def radix_stage(plan: PassPlan) -> Stage:
    row = sliding_row(plan.tile)
    kernel = PoolRadix(
        **sliding_fields(plan),
        sparsest=sparsest_power(row.taps),
        gathers=row.stride > tuning.LONGEST_SLIDING_STRIDE,
        work=tuple(_work_rows(plan, stored, plan.unroll, 1)[0] for stored in plan.kind.formats),
    )
    return row_stage(plan, kernel, plan.unroll // row.stride)


def prefixes_stage(plan: PassPlan) -> Stage:
    tile, axis, taps = plan.tile, plan.tile.axes.row, sliding_row(plan.tile).taps
    width, nest = (
        row_shape(tile, plan.kind, 1, tile.axes.channels).width,
        {axis: taps, **tile.axes.channel},
    )
    run = prefix_run(taps, width) if plan.kind.needs_short_chains else None
    kernel = PoolPrefixes(
        **plan.fields,
        **plan.placement(axis),
        margins=_margins(plan),
        lookahead=plan.lookahead(tuning.COPY_LOOKAHEAD),
        run_length=run and run * width,
        suffixes=tuple(tile.builder.scratch(nest, stored) for stored in plan.kind.formats),
    )
    return row_stage(plan, kernel, unroll=1)


def running_stage(plan: PassPlan) -> Stage:
    tile, (column, row), unroll = plan.tile, plan.axes, _unroll_for_narrowing(plan)
    down, along = (
        RunningAxis(stride=tile.windows[axis].advance, **plan.placement(axis)) for axis in plan.axes
    )
    parts, accumulator = len(plan.kind.formats), plan.kind.accumulator
    *sums, zeros = _work_rows(plan, accumulator, unroll, 2 * parts + 1)
    wrapped = None
    if row in tile.wrapping and not plan.x.is_scratch:
        shift, first = tile.before_wrap(row)
        wrapped = WrappedRow(shift=shift, first=first, start=-tile.inputs.starts[row])
    kernel = PoolRunning(
        **plan.fields,
        lookahead=plan.lookahead(plan.x.stride(column), size=accumulator.size),
        down=down,
        along=along,
        border=plan.border(column),
        margins=_margins(plan),
        wrapped=wrapped,
        columns=tuple(sums[:parts]),
        prefixes=tuple(sums[parts:]),
        zeros=zeros,
    )
    return row_stage(plan, kernel, unroll // along.stride)


def gathered_stage(plan: PassPlan) -> Stage:
    row = plan.tile.windows[plan.tile.axes.row]
    kernel = PoolGathered(**_tabled_fields(plan), taps=row.taps, dilation=row.dilation)
    return row_stage(plan, kernel, unroll=1)


def runs_stage(plan: PassPlan) -> Stage:
    kernel = PoolRuns(**_tabled_fields(plan), lookahead=plan.lookahead(tuning.ROW_LOOKAHEAD))
    return row_stage(plan, kernel, plan.unroll)


def row_stage(plan: PassPlan, kernel: RowByRow, unroll: int) -> Stage:
    tile, axes = plan.tile, plan.tile.axes
    levels = tile.levels(plan.nest, list(axes.windows), 3)
    row = row_shape(tile, plan.kind, unroll, axes.channels)
    return make_stage(kernel, plan.nest, levels, row, next(iter(axes.channel), None))


def _unroll_for_narrowing(plan: PassPlan) -> int:
    """Registers are narrowed in pairs, so colours take six of them in place of four."""
    return plan.unroll * 3 // 2 if plan.tile.axes.channels % 3 == 0 else plan.unroll


def _margins(plan: PassPlan) -> Margins | None:
    """If the padding of a row repeats its elements."""
    axis, inputs = plan.tile.axes.row, plan.tile.inputs
    if (row := plan.tile.windows[axis]).mode is None:
        return None
    start, end = (side - inputs.start(axis) for side in plan.tile.reach(axis, row))
    border = Border(mode=row.mode, origin=0, length=inputs.sizes[axis])
    return Margins(border=border, start=start, end=end)


def sliding_fields(plan: PassPlan) -> dict[str, Any]:
    axis, row = plan.tile.axes.row, sliding_row(plan.tile)
    return {
        **plan.fields,
        **plan.placement(axis),
        "position_step": plan.position_step(axis),
        "stride": row.stride,
        "margins": _margins(plan),
        "dilation": row.dilation,
        "unrolled_taps": row.taps if row.taps <= tuning.MOST_UNROLLED_ROW_TAPS else None,
    }


def _tabled_fields(plan: PassPlan) -> dict[str, Any]:
    """With margins, the tables are those of a padded row, and `x` is at its start."""
    axis, margins, windows = plan.tile.axes.row, _margins(plan), None
    if margins:
        x, others = map_views((plan.x, plan.x_others), lambda view: view.at({axis: margins.start}))
        plan = replace(plan, x=x, x_others=others)
        windows = sliding_row(plan.tile).over_padded_input()
    first, count = plan.tables.of(axis, windows).first_and_count()
    return {
        **plan.fields,
        "margins": margins,
        "first": first.but(access="dense"),
        "count": count.but(access="dense"),
        "position_step": plan.position_step(axis),
    }


def _work_rows(plan: PassPlan, stored: Format, unroll: int, count: int) -> list[View]:
    """With the margins of sliding windows, and room for a sweep to overshoot them."""
    tile, axes = plan.tile, plan.tile.axes
    overshoot = row_shape(tile, plan.kind, unroll, axes.channels).unrolled_width
    left, right = (margin + overshoot for margin in padding_margins(tile, plan.kind))
    nest = {axes.row: left + tile.inputs.largest[axes.row] + right, **axes.channel}
    pitch = volume(nest) * stored.size
    if count > 1:
        pitch = round_up(pitch + _ROW_STAGGER, tuning.PAGE) - _ROW_STAGGER
    rows = tile.builder.scratch({axes.row: count * pitch // stored.size}, stored)
    first = rows.but(strides=dense_strides(nest, stored.size)).at({axes.row: left})
    return [first.but(address=first.address + number * pitch) for number in range(count)]
