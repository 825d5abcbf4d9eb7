"""The stages of a median or a mode: they pad its tile of keys, and rank those."""

from __future__ import annotations

import math
from typing import Any

from primnorm._plan import tuning
from primnorm._plan.sizes import is_fixed, same
from primnorm._plan.stage import Stage, make_stage
from primnorm._plan.views import View, innermost, lookahead_of, map_views, merged, views_in
from primnorm._pool.kernels.ranking import FillPadding, SearchWindows, SortWindows
from primnorm._pool.stages.across import down_columns, row_across
from primnorm._pool.stages.pass_plan import PassPlan, row_shape
from primnorm._simd.formats import UINT8, UINT16
from primnorm._simd.prefetch import Lookahead
from primnorm._simd.spec import RowShape


def sorting_stages(plan: PassPlan) -> list[Stage]:
    loops, windows = _Loops(plan, unroll=1), plan.tile.windows
    last = loops.levels[3]
    is_paired = last in plan.axes and windows[last].advance == windows[last].dilation == 1
    fields = loops.fields(is_paired)
    row_pitch = fields["pitches"][-1]
    kernel = SortWindows(
        **fields,
        lookahead=_next_tile(plan, last) if is_paired and loops.step == 1 else Lookahead(),
        rows_at_once=tuning.sorted_rows(math.prod(fields["taps"])) if is_paired else 1,
        row_pitch=row_pitch if is_fixed(row_pitch) else None,
        paired_axis=plan.axes.index(last) if is_paired else None,
    )
    return [*_padding_stages(plan), loops.stage(kernel)]


def _next_tile(plan: PassPlan, axis: str) -> Lookahead:
    """Sorting takes about as long as the copy before it waits for memory, so the two overlap."""
    x, tile = plan.elements, plan.tile
    is_far = tile.axes.volume * x.stored.size > tile.builder.target.l2 // 2
    return lookahead_of([x], is_far, tile.inputs.sizes[axis] * x.stride(axis))


def searching_stages(plan: PassPlan) -> list[Stage]:
    taps = math.prod(plan.tile.windows[axis].taps for axis in plan.axes)
    unroll = min(plan.unroll, tuning.searched_vectors(plan.tile.builder.target, taps))
    loops, key = _Loops(plan, unroll), plan.x.stored
    lanes = loops.row.unrolled_width * loops.row.channels
    work = plan.tile.builder.scratch({"lane": taps * lanes}, key)
    kernel = SearchWindows(
        **loops.fields(),
        counts=UINT16 if key == UINT8 and taps > UINT8.limits[1] else key,
        is_even=taps % 2 == 0 or bool(plan.x_others),
        work=work.but(strides={}, access="dense"),
    )
    return [*_padding_stages(plan), loops.stage(kernel)]


class _Loops:
    """Vectors lie along the channels if those are many, and otherwise along the rows."""

    def __init__(self, plan: PassPlan, unroll: int) -> None:
        tile, axes = plan.tile, plan.tile.axes
        self._plan, self._channel, self.step = plan, None, 1
        strides = {axis: plan.x.stride(axis) * tile.windows[axis].advance for axis in plan.axes}
        first = plan.x.at({axis: plan.placement(axis)["start"] for axis in plan.axes})
        self._x = first.but(strides={**first.strides, **strides})
        stride = tile.windows[axes.row].advance
        self._nest, spatial = dict(plan.nest), list(axes.windows)
        if not plan.tables.has_few_channels:
            vector = next(iter(axes.channel))
            self.row: RowShape = row_across(plan, vector, unroll)._replace(length=None)
        else:
            vector, inner = spatial.pop(), {a: plan.nest[a] for a in (axes.row, *axes.channel)}
            views = [self._x, *views_in(plan.delivery)]
            if len(joined := merged(inner, views)) == 1 and not same(axes.channels, 1):
                del self._nest[axes.row]
                self._nest |= joined
                (vector,) = joined
            else:
                self._channel = next(iter(axes.channel), None)
            self.row = row_shape(tile, plan.kind, unroll, axes.channels if self._channel else 1)
            if 1 < stride <= tuning.LONGEST_SLIDING_STRIDE:
                self.step, self._x = stride, self._x.but(access="dense")
        self.levels: list[Any] = [*tile.levels(self._nest, spatial, 3), vector]

    def fields(self, are_rows_paired: bool = False) -> dict[str, Any]:
        plan, kind = self._plan, self._plan.kind
        x, shift = self._x.but(slack="read"), self._x.address - plan.x.address
        return plan.fields | {
            "x": x,
            "x_others": tuple(x.but(address=each.address + shift) for each in plan.x_others),
            "delivery": map_views(plan.delivery, down_columns)
            if are_rows_paired
            else plan.delivery,
            "pitches": tuple(plan.x.stride(a) * plan.tile.windows[a].dilation for a in plan.axes),
            "taps": tuple(plan.tile.windows[axis].taps for axis in plan.axes),
            "step": self.step,
            "is_mode": kind.is_mode,  # type: ignore[attr-defined]
        }

    def stage(self, kernel: Any) -> Stage:
        return make_stage(kernel, self._nest, self.levels, self.row, self._channel)


def _padding_stages(plan: PassPlan) -> list[Stage]:
    """From the inside out, so that each axis copies the padding of those within it."""
    tile, order, stages = plan.tile, list(plan.tile.inputs.sizes), list[Stage]()
    for axis in reversed(plan.axes):
        windows: Any = tile.windows[axis]
        if windows.is_unpadded and not windows.may_overhang:
            continue
        start, end = (side - tile.inputs.start(axis) for side in tile.reach(axis, windows))
        inside = order[order.index(axis) + 1 :]
        outer = {a: tile.inputs.sizes[a] for a in order[: order.index(axis)]}
        # A whole slab of scratch starts before its first real element, at its own padding.
        corner = {a: -tile.windows[a].before for a in inside if a in plan.axes}  # type: ignore[attr-defined]
        for part, filler in zip((plan.x, *plan.x_others), plan.kind.identity, strict=True):
            x: View = part.at(corner).but(access="dense", slack="read", loaded=None)
            kernel = FillPadding(
                x=x,
                pitch=x.stride(axis),
                start=start,
                end=end,
                extent=tile.inputs.sizes[axis],
                border=plan.border(axis),
                filler=0 if windows.mode else int(filler),
            )
            nest = outer | {"slab": x.stride(axis) // x.stored.size}
            row = tuning.row_shape(tile.builder.target, x.stored.size, unroll=1)
            stage = make_stage(kernel, nest, innermost(list(nest), FillPadding.levels), row)
            stages.append(stage.only_if((start < 0) | (end > tile.inputs.sizes[axis])))
    return stages
