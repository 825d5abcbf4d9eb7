"""A norm or softmax of rows as a stage of a fused pass, from that family's own planner."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from primnorm._family.reduction.schedule import Schedule
from primnorm._fuse.ops import Rows
from primnorm._fusion.epilogue import Epilogue, Source
from primnorm._norm.kernels.values import Affine
from primnorm._norm.plan import NormPlanner
from primnorm._norm.problem import NormProblem
from primnorm._plan.views import View, map_views
from primnorm._simd.formats import FORMATS
from primnorm._simd.prefetch import Lookahead
from primnorm._softmax.plan import SoftmaxPlanner, logits_of


def add_rows(
    schedule: Schedule,
    name: str,
    rows: Rows,
    arguments: Sequence[View],
    epilogue: Epilogue,
    next_tile: Lookahead,
) -> None:
    """The row is the last axis of the schedule's nest."""
    builder, nest, arithmetic = schedule.builder, schedule.nest, FORMATS[rows.arithmetic.name]
    (*outer, row), x = nest, arguments[0].but(loaded=arithmetic)
    optional = dict(zip(rows.optional, arguments[1:], strict=True))
    epilogue = replace(epilogue, y=epilogue.y.but(loaded=arithmetic))
    schedule.next_tile = next_tile if schedule.is_tiled else None
    if name.endswith("softmax"):
        logits = logits_of(builder, x, rows.parameter, optional.get("mask"))
        planner = SoftmaxPlanner(builder, nest, row, [logits.x], logits, epilogue)
        planner.add_forward(schedule, logits, is_log=name == "log_softmax")
        return
    affine = Affine(weight=optional.get("weight"), bias=optional.get("bias"))
    problem = NormProblem(
        nest=nest,
        kept={axis: nest[axis] for axis in outer},
        members={},
        channel_blocks=(),
        count=nest[row],
        longest_count=nest[row],
        is_per_channel=False,
        is_centered=name == "layer_norm",
        arithmetic=arithmetic,
        source=Source(x=x),
        affine=map_views(affine, lambda view: view.but(loaded=arithmetic)),
        given_mean=None,
        given_var=None,
        eps=rows.parameter,
        epilogue=epilogue,
    )
    NormPlanner(builder, problem).add_forward(schedule)
