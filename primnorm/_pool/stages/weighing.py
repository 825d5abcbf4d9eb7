"""The stages of passes that have a weight for each tap."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from primnorm._plan import tuning
from primnorm._plan.stage import Stage, make_stage
from primnorm._plan.views import map_views
from primnorm._pool.kernels.weighing import WeighAcross, WeighAlong
from primnorm._pool.stages.across import down_columns, loops_of, row_across
from primnorm._pool.stages.along import row_stage, sliding_fields
from primnorm._pool.stages.pass_plan import PassPlan
from primnorm._simd.formats import INT64


def along_stage(plan: PassPlan) -> Stage:
    kind: Any = plan.kind
    kernel = WeighAlong(**sliding_fields(plan), weights=kind.weights[plan.axes[0]])
    # Each sum waits for its last tap, so as many are in flight as the multipliers can take.
    unroll = plan.unroll * 2 if plan.unroll == plan.tile.builder.target.unroll else plan.unroll
    return row_stage(plan, kernel, unroll)


def across_stage(plan: PassPlan) -> Stage:
    (axis,), tile, target = plan.axes, plan.tile, plan.tile.builder.target
    kind: Any = plan.kind
    taps, (nest, spatial, vector) = tile.windows[axis].taps, loops_of(plan)
    rows = tuning.WEIGHED_ROWS if taps >= tuning.WEIGHED_ROWS else 2
    offsets = tile.builder.scratch({axis: tile.outputs.largest[axis] + taps + rows}, INT64)
    kernel = WeighAcross(
        **replace(plan, delivery=map_views(plan.delivery, down_columns)).fields,
        **plan.placement(axis),
        weights=kind.weights[axis],
        rows_at_once=rows,
        border=plan.border(axis),
        offsets=offsets.but(strides={}),
    )
    unroll = min(plan.unroll, tuning.weighed_registers(target) // (rows * len(kind.formats)))
    levels = [*tile.levels(nest, [each for each in spatial if each != axis], 2), axis, vector]
    return make_stage(kernel, nest, levels, row_across(plan, vector, unroll))
