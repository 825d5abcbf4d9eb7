"""Plans for softmax: one kernel for rows that a cache holds, and separate passes for all else."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from primnorm._family.reduction.folding import add_fold
from primnorm._family.reduction.kernels.folds import (
    Accumulator,
    Fold,
    FoldTotals,
    StoreResults,
)
from primnorm._family.reduction.schedule import Schedule
from primnorm._fusion.elementwise import Elementwise
from primnorm._fusion.epilogue import Epilogue, long_formulas
from primnorm._plan import tuning
from primnorm._plan.builder import Builder
from primnorm._plan.sizes import Size, clamp, round_up, where
from primnorm._plan.views import Nest, View, innermost, lookahead_of, merged, views_in, volume
from primnorm._simd.formats import FLOAT64, INT32
from primnorm._simd.prefetch import Lookahead
from primnorm._simd.spec import Kernel, Record
from primnorm._softmax.kernels import passes
from primnorm._softmax.kernels.rows import LARGEST_GROUP, SoftmaxRowGradients, SoftmaxRows
from primnorm._softmax.kernels.values import Gradient, Logits
from primnorm.dispatch import Target

# A scale between these can wait for the top, and keeps all its digits in float32.
LATE_SCALES = 2.0**-60, 2.0**60
_SUM = (Accumulator("sum", FLOAT64),)


def plan_forward(
    builder: Builder, nest: Nest, axis: str, logits: Logits, epilogue: Epilogue, is_log: bool
) -> None:
    planner = SoftmaxPlanner(builder, nest, axis, [logits.x], logits, epilogue)
    planner.add_forward(schedule := planner.new_schedule(), logits, is_log)
    schedule.close()


def plan_backward(
    builder: Builder, nest: Nest, axis: str, gradient: Gradient, epilogue: Epilogue
) -> None:
    planner = SoftmaxPlanner(builder, nest, axis, [gradient.x, gradient.dy], gradient, epilogue)
    planner.add_backward(schedule := planner.new_schedule(), gradient)
    schedule.close()


def logits_of(builder: Builder, x: View, scale: float, mask: View | None) -> Logits:
    """`x` loads in the arithmetic's type."""
    logits = Logits(x=x, arithmetic=x.in_registers)
    if mask and mask.stored.kind == "bool":
        logits = replace(logits, is_kept=mask.but(loaded=INT32))
    elif mask:
        logits = replace(logits, addend=mask.but(loaded=FLOAT64))
    if logits.addend or not LATE_SCALES[0] <= scale <= LATE_SCALES[1]:
        return _in_float64(builder, logits, scale)
    if scale == 1:
        return logits
    return replace(logits, late_scale=builder.constant(scale, logits.arithmetic))


def _in_float64(builder: Builder, logits: Logits, scale: float) -> Logits:
    """With the scale applied at once; or as much of it as cannot make a logit overflow."""
    logits = replace(logits, x=logits.x.but(loaded=FLOAT64))
    if logits.x.stored.bits < 64 and abs(scale) <= LATE_SCALES[1]:
        return replace(logits, early_scale=builder.constant(scale, FLOAT64))
    late = 2.0 ** min(max(math.frexp(scale)[1], 0) + 1, 1022)
    return replace(
        logits,
        early_scale=builder.constant(scale / late, FLOAT64),
        addend_scale=logits.addend and builder.constant(1 / late, FLOAT64),
        late_scale=builder.constant(late, FLOAT64),
    )


def rows_per_group(target: Target, row_bytes: Size) -> Size:
    """A group stays in L1, beside the next one and its own result."""
    return clamp(target.l1 // 4 // row_bytes, 1, LARGEST_GROUP)


def row_scratch(allocate: Callable[..., View], logits: Logits) -> tuple[View, View]:
    """For `SoftmaxRows`: values take the place of logits, if they are of one type."""
    views = {
        stored: allocate(stored).but(strides={}, access="dense", slack="write")
        for stored in dict.fromkeys((logits.x.in_registers, logits.arithmetic))
    }
    return views[logits.x.in_registers], views[logits.arithmetic]


class SoftmaxPlanner:
    def __init__(
        self,
        builder: Builder,
        nest: Nest,
        axis: str,
        inputs: Sequence[View],
        reader: Record,
        epilogue: Epilogue,
    ) -> None:
        """`reader` has the `inputs`, which are the large arrays, and any other operands."""
        self._builder, self._target, self._axis = builder, builder.target, axis
        self._inputs, self._epilogue, self._arithmetic = inputs, epilogue, epilogue.y.in_registers
        self._read_bytes = sum(view.stored.size for view in inputs)
        self._moved = volume(nest) * (self._read_bytes + epilogue.y.stored.size)
        inner = list(nest)[list(nest).index(axis) + 1 :]
        if inner and builder.size_class(volume(nest, inner) == 1):
            nest, inner = {a: size for a, size in nest.items() if a not in inner}, []
        self._nest = merged(nest, list(views_in((reader, epilogue))), lambda each: each == axis)
        self._length = self._nest.setdefault(axis, 1)
        self._kept = {a: size for a, size in self._nest.items() if a != axis}
        self._is_by_rows = not inner and builder.size_class(
            nest[axis] <= tuning.LONGEST_SOFTMAX_ROW
        )

    def new_schedule(self) -> Schedule:
        is_tiled = False if self._is_by_rows else None
        return Schedule(self._builder, self._nest, self._kept, self._read_bytes, 1, is_tiled)

    def add_forward(self, schedule: Schedule, logits: Logits, is_log: bool) -> None:
        logit, epilogue = logits.x.in_registers, self._epilogue
        if self._is_by_rows:
            pitch = round_up(self._length, tuning.ROW_MULTIPLE)
            group = rows_per_group(self._target, pitch * logit.size)
            kept_logits, kept_values = row_scratch(
                lambda stored: self._builder.scratch({self._axis: group * pitch}, stored), logits
            )
            rows = SoftmaxRows(
                logits=logits,
                is_log=is_log,
                epilogue=epilogue,
                kept_logits=kept_logits,
                kept_values=kept_values,
                pitch=pitch,
                group=group,
                lookahead=self._next_group(group, True, epilogue.y),
            )
            self._add_rows(schedule, rows)
            return
        tops, normalizers = (schedule.table(self._kept, f) for f in (logit, logits.arithmetic))
        finding_tops = passes.Tops(accumulators=(Accumulator("max", logit),), logits=logits)
        storing_tops = partial(passes.StoreTops, tops=tops, empty_is_nan=logits.empty_is_nan)
        self._add_fold(schedule, finding_tops, storing_tops, Lookahead())
        self._add_fold(
            schedule,
            passes.Exponentials(accumulators=_SUM, logits=logits, tops=tops),
            partial(passes.StoreNormalizers, normalizers=normalizers, is_log=is_log),
            self._half_of_next_tile(schedule, 0),
        )
        kernel = passes.Softmax(
            logits=logits, tops=tops, normalizers=normalizers, is_log=is_log, epilogue=epilogue
        )
        self._add_last_pass(schedule, kernel)

    def add_backward(self, schedule: Schedule, gradient: Gradient) -> None:
        epilogue = self._epilogue
        if self._is_by_rows:
            group = rows_per_group(self._target, self._length * self._read_bytes)
            is_far = tuning.is_beyond_cache(self._target, self._moved)
            later = self._next_group(group, True if gradient.is_log else is_far)
            rows = SoftmaxRowGradients(
                gradient=gradient, epilogue=epilogue, group=group, lookahead=later
            )
            self._add_rows(schedule, rows)
            return
        totals = schedule.table(self._kept, gradient.x.in_registers)
        self._add_fold(
            schedule,
            passes.WeightedGradients(accumulators=_SUM, gradient=gradient),
            partial(StoreResults, results_to=(totals,)),
            self._half_of_next_tile(schedule, 0),
        )
        kernel = passes.SoftmaxGradient(gradient=gradient, totals=totals, epilogue=epilogue)
        self._add_last_pass(schedule, kernel)

    def _next_group(self, group: Size, only_if: Size, *results: View) -> Lookahead:
        """Exponentials leave memory idle, so fetching from L3 pays; for long rows, from L2."""
        target, rows = self._target, dict.fromkeys(list(self._kept)[-1:], group)
        near = where(self._length < tuning.LONG_SOFTMAX_ROW, target.l2, 2 * target.l1)
        later = [view.at(rows) for view in self._inputs]
        return lookahead_of([*later, *results], only_if & (self._moved > near))

    def _add_rows(self, schedule: Schedule, kernel: Kernel) -> None:
        levels = [*innermost(list(self._kept), 2), self._axis]
        work = self._moved + volume(self._nest) * tuning.EXP_WORK
        schedule.add_rows(
            kernel, levels, tuning.row_shape(self._target, self._arithmetic.size), work
        )

    def _half_of_next_tile(self, schedule: Schedule, half: int) -> Lookahead:
        is_far = tuning.is_beyond_cache(self._target, self._moved)
        return schedule.prefetch_of_next_tile(self._inputs, half, 2, is_far)

    def _add_fold(
        self, schedule: Schedule, fold: Fold, totals: Callable[..., FoldTotals], later: Lookahead
    ) -> None:
        x = self._inputs[0].but(loaded=self._arithmetic)
        add_fold(schedule, fold, x, self._kept, totals, later)

    def _add_last_pass(self, schedule: Schedule, kernel: Elementwise) -> None:
        unroll = tuning.unroll_with(self._target, long_formulas(self._epilogue.post_ops))
        later = self._half_of_next_tile(schedule, 1)
        schedule.add_elementwise(kernel, self._arithmetic.size, unroll, later)
