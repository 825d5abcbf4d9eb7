"""The stages of passes whose vectors lie across the axes that they pool."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace

from primnorm._family.windows import Covers, Sliding, Windows
from primnorm._plan import tuning
from primnorm._plan.sizes import Size, ceil_div, is_fixed, maximum, round_up, same, where
from primnorm._plan.stage import Stage, make_stage, with_known_end
from primnorm._plan.views import Nest, View, map_views, merged, views_in
from primnorm._pool.kernels.across import LevelWindows, PoolAcross, Unrolling
from primnorm._pool.kernels.along import PoolCopy
from primnorm._pool.kernels.scan import PoolScan
from primnorm._pool.long_windows import run_of, segments_of
from primnorm._pool.stages.pass_plan import PassPlan, row_shape
from primnorm._pool.tiling import channel_tile
from primnorm._simd.prefetch import Lookahead
from primnorm._simd.spec import RowShape

_FLOAT_LANES = 16  # in the widest register, which is as quick as a narrower one


def copy_stage(plan: PassPlan) -> Stage:
    nest, spatial, vector = loops_of(plan)
    levels = [*plan.tile.levels(nest, spatial, 2), vector]
    kernel = PoolCopy(**plan.fields, lookahead=plan.lookahead(tuning.COPY_LOOKAHEAD))
    return make_stage(kernel, nest, levels, row_across(plan, vector, plan.unroll))


def across_stage(plan: PassPlan) -> Stage:
    nest, spatial, vector = loops_of(plan)
    levels, x = [*plan.tile.levels(nest, spatial, 3), vector], plan.x
    pooled = {n: axis for n, axis in enumerate(levels[1:4]) if axis and axis in plan.axes}
    windows = [plan.tile.windows[pooled[n]] if n in pooled else None for n in range(3)]
    unrolling = _unrolling(plan, windows)
    row = row_across(plan, vector, _unroll(plan, unrolling))
    if unrolling and row.length and (last := windows[-1]):
        pitch = x.stride(levels[3]) * last.dilation
        if same(pitch, row.length * x.stored.size):
            unrolling = unrolling._replace(pitch=pitch)
    has_long_chains = plan.kind.needs_short_chains
    kernel = PoolAcross(
        **plan.fields,
        windows=tuple(_level_windows(plan, pooled[n]) if n in pooled else None for n in range(3)),
        unrolling=unrolling,
        run_length=run_of([each for each in windows if each]) if has_long_chains else None,
        lookahead=plan.lookahead(_to_later_window(plan)) if unrolling else Lookahead(),
    )
    return make_stage(kernel, nest, levels, row)


def scan_stage(plan: PassPlan) -> Stage:
    (axis,), tile, builder, formats = plan.axes, plan.tile, plan.tile.builder, plan.kind.formats
    segments = segments_of(tile.windows[axis])
    slots = segments.earlier + 1
    others = {a: size for a, size in tile.after(plan.pooled).largest.items() if a != axis}
    totals = tuple(builder.scratch({axis: slots} | others, stored) for stored in formats)
    nest, spatial, vector = loops_of(plan, totals)
    row = row_across(plan, vector, plan.unroll)
    lanes = {axis: segments.outputs, "lane": row.unrolled_width}

    kernel = PoolScan(
        **replace(plan, delivery=map_views(plan.delivery, down_columns)).fields,
        **plan.placement(axis),
        lookahead=plan.lookahead(tuning.SCAN_LOOKAHEAD),
        position_step=plan.position_step(axis),
        stride=tile.windows[axis].advance,
        border=plan.border(axis),
        segment=segments.outputs,
        suffixes=tuple(builder.scratch(lanes, stored).but(access="dense") for stored in formats),
        totals=totals,
        earlier_segments=segments.earlier,
        first_slot=tile.outputs.start(axis) // segments.outputs % slots,
        continues=0 if plan.x.is_scratch else tile.continues,
    )
    outer = [each for each in spatial if each != axis]
    return make_stage(kernel, nest, [*tile.levels(nest, outer, 2), axis, vector], row)


def down_columns(view: View) -> View:
    """For a kernel that goes down a few vectors at a time, and so can neither stream nor spill."""
    return view.but(streams=None, slack="read" if view.is_scratch else view.slack)


def loops_of(plan: PassPlan, more: tuple[View, ...] = ()) -> tuple[Nest, list[str], str | None]:
    """The nest, merged inside the pooled axes; its spatial axes; and the axis of its vectors."""
    inner, nest = [*plan.tile.windows, *plan.tile.axes.channel], plan.nest
    split = inner.index(plan.axes[-1]) + 1 if plan.axes else 0
    run = {axis: nest[axis] for axis in inner[split:] if not same(nest[axis], 1)}
    if plan.tables.has_few_channels:  # then a pixel's channels join the row
        run = merged(run, list(views_in((*plan.fields.values(), more))))
    outer = {axis: size for axis, size in nest.items() if axis not in inner[split:]}
    return outer | run, [*inner[:split], *list(run)[:-1]], list(run)[-1] if run else None


def row_across(plan: PassPlan, axis: str | None, unroll: int) -> RowShape:
    """A row ends in a vector that overlaps the one before. Pick the width that wastes least."""
    tile, axes = plan.tile, plan.tile.axes
    row, channels = row_shape(tile, plan.kind, unroll), axes.channels
    if axis not in axes.channel or plan.tables.has_few_channels or not is_fixed(channels):
        return row
    longest = tile.outputs.largest[axis or ""]
    if not is_fixed(longest):
        longest = channel_tile(tile.builder.target, axes)  # it is a multiple of that
    shortest, size = (channels - 1) % longest + 1, max(part.size for part in plan.kind.formats)
    # Narrower registers are quicker than partial ones, or two that overlap by half.
    while row.width * size > tuning.NARROWEST_ACROSS and (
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


def _level_windows(plan: PassPlan, axis: str) -> LevelWindows:
    windows = plan.tile.windows[axis]
    level = LevelWindows(dilation=windows.dilation, position_step=plan.position_step(axis))
    if windows.is_global:
        return replace(level, extent=windows.inputs)
    if border := plan.border(axis):
        start, stride = plan.placement(axis)["start"], windows.advance
        return replace(level, extent=windows.taps, border=border, start=start, stride=stride)
    first, count = (view.but(strides={}) for view in plan.tables.of(axis).first_and_count())
    return replace(level, first=first, count=count)


def _unrolling(plan: PassPlan, windows: Sequence[Windows | None]) -> Unrolling | None:
    """For windows that are square and small. Others are too many to compile kernels for."""
    sizes = [each.taps for each in windows if each]
    if not all(each.cycle for each in windows if each) or len(set(sizes)) > 1:
        return None
    if math.prod(sizes) > tuning.MOST_UNROLLED_TAPS and sizes != [3, 3, 3]:
        return None
    counts = tuple(each.taps if each else 1 for each in windows)
    taps = list(enumerate(itertools.product(*map(range, counts))))
    # On each level, the taps that were in the window before, too.
    seen = [
        max(0, each.taps - each.stride) if isinstance(each, Sliding) and each.dilation == 1 else 0
        for each in windows
    ]
    new = tuple(number for number, tap in taps if all(map(operator.ge, tap, seen)))
    new_in_row = tuple(number for number, tap in taps if tap[-1] >= seen[-1])
    return Unrolling(
        counts,
        # Transposed windows with a stride take turns in size.
        is_ragged=1 < len(taps) <= 4 and any(isinstance(each, Covers) for each in windows),
        prefetched=() if plan.x.is_scratch else new,
        tested_for_nan=new_in_row if plan.kind.may_lose_nan and len(taps) > 1 else (),
    )


def _unroll(plan: PassPlan, unrolling: Unrolling | None) -> int:
    taps = math.prod(unrolling.taps) if unrolling else 0
    if taps and plan.kind.position_format:  # every tap is needed twice, and must stay in registers
        return min(plan.unroll, 2 ** int(math.log2(max(1, tuning.TAP_REGISTERS // taps))))
    return min(plan.unroll, 2) if taps > 3 and plan.kind.may_lose_nan else plan.unroll


def _to_later_window(plan: PassPlan) -> Size:
    """The bytes to the same taps of a later window, unless windows are whole long rows."""
    axis = plan.axes[-1]
    advance = abs(plan.x.stride(axis)) * plan.tile.windows[axis].advance
    multiple = where(advance <= tuning.LONGEST_TAP_ADVANCE, maximum(advance, 1), 1)
    return round_up(tuning.TAP_LOOKAHEAD, multiple)
