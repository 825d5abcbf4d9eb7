"""Plans for softmax: one kernel for rows that a cache holds, and separate passes for all else."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from primnorm._family.reduction.folding import add_fold
from primnorm._family.reduction.kernels.folds import (
    Accumulator,
    Fold,
    Folded,
    FoldTotals,
    StoreResult,
)
from primnorm._family.reduction.schedule import Schedule
from primnorm._fusion.elementwise import Elementwise, NextTile
from primnorm._fusion.epilogue import Epilogue, long_formulas
from primnorm._plan import tuning
from primnorm._plan.builder import Builder
from primnorm._plan.sizes import Size, ceil_div, clamp, round_up, where
from primnorm._plan.stage import make_stage
from primnorm._plan.tiles import Loops, cut, tile_sizes_for
from primnorm._plan.views import Nest, View, hint, innermost, merged, views_in, volume
from primnorm._simd.formats import FLOAT64, Format
from primnorm._simd.spec import Kernel, Record
from primnorm._softmax.kernels import passes
from primnorm._softmax.kernels.rows import LARGEST_GROUP, SoftmaxRowGradients, SoftmaxRows
from primnorm._softmax.kernels.values import Gradient, Logits
from primnorm.dispatch import Target

_SUM = (Accumulator("sum", FLOAT64),)


def plan_forward(
    builder: Builder, nest: Nest, axis: str, logits: Logits, epilogue: Epilogue, is_log: bool
) -> None:
    planner = _Planner(builder, nest, axis, [logits.x], logits, epilogue)
    logit = logits.x.in_registers
    if planner.is_by_rows:
        pitch = round_up(nest[axis], tuning.ROW_MULTIPLE)
        group = rows_per_group(builder.target, pitch * logit.size)
        kept_logits, kept_values = row_scratch(
            lambda stored: builder.scratch({axis: group * pitch}, stored), logits
        )
        own_result = hint(epilogue.y, planner.prefetches)
        kernel = SoftmaxRows(
            logits=logits,
            is_log=is_log,
            epilogue=epilogue,
            kept_logits=kept_logits,
            kept_values=kept_values,
            pitch=pitch,
            group=group,
            next_tile=NextTile(operands=(*planner.next_group(group), own_result)),
        )
        planner.add_rows(kernel)
        return
    tops, normalizers = (planner.table(stored) for stored in (logit, logits.arithmetic))
    planner.add_fold(
        passes.Tops(accumulators=(Accumulator("max", logit),), logits=logits),
        partial(passes.StoreTops, tops=tops, empty_is_nan=logits.empty_is_nan),
    )
    planner.add_fold(
        passes.Exponentials(accumulators=_SUM, logits=logits, tops=tops),
        partial(passes.StoreNormalizers, normalizers=normalizers, is_log=is_log),
        part=0,
    )
    planner.add_last_pass(
        passes.Softmax(
            logits=logits,
            tops=tops,
            normalizers=normalizers,
            is_log=is_log,
            epilogue=epilogue,
        )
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


def plan_backward(
    builder: Builder, nest: Nest, axis: str, gradient: Gradient, epilogue: Epilogue
) -> None:
    planner = _Planner(builder, nest, axis, [gradient.x, gradient.dy], gradient, epilogue)
    if planner.is_by_rows:
        group = rows_per_group(builder.target, nest[axis] * planner.read_bytes)
        kernel = SoftmaxRowGradients(
            gradient=gradient,
            epilogue=epilogue,
            group=group,
            next_tile=NextTile(operands=planner.next_group(group)),
        )
        planner.add_rows(kernel)
        return
    totals = planner.table(gradient.x.in_registers)
    planner.add_fold(
        passes.WeightedGradients(accumulators=_SUM, gradient=gradient),
        partial(StoreResult, y=totals),
        part=0,
    )
    planner.add_last_pass(
        passes.SoftmaxGradient(gradient=gradient, totals=totals, epilogue=epilogue)
    )


class _Planner:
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
        self._builder, self._target, self._axis, self._inputs = (
            builder,
            builder.target,
            axis,
            inputs,
        )
        self._arithmetic, self._long = epilogue.y.in_registers, long_formulas(epilogue.post_ops)
        self.read_bytes = sum(view.stored.size for view in inputs)
        moved = volume(nest) * (self.read_bytes + epilogue.y.stored.size)
        self._is_far = tuning.is_beyond_cache(self._target, moved)
        # Exponentials leave memory idle, so a prefetch from L3 pays; for long rows, one from L2.
        near = where(nest[axis] < tuning.LONG_SOFTMAX_ROW, self._target.l2, 2 * self._target.l1)
        self.prefetches = moved > near
        self._work = moved + volume(nest) * tuning.EXP_WORK
        inner = list(nest)[list(nest).index(axis) + 1 :]
        if inner and builder.size_class(volume(nest, inner) == 1):
            nest, inner = {a: size for a, size in nest.items() if a not in inner}, []
        views = list(views_in((reader, epilogue)))
        self._nest = merged(nest, views, lambda each: each == axis)
        self._nest.setdefault(axis, 1)
        self._kept = {a: size for a, size in self._nest.items() if a != axis}
        self.is_by_rows = not inner and builder.size_class(nest[axis] <= tuning.LONGEST_SOFTMAX_ROW)
        if not self.is_by_rows:
            self._schedule = Schedule(builder, self._nest, self._kept, self.read_bytes)

    def next_group(self, group: Size) -> tuple[View, ...]:
        rows = dict.fromkeys(list(self._kept)[-1:], group)
        return tuple(hint(view.at(rows), self.prefetches) for view in self._inputs)

    def add_rows(self, kernel: Kernel) -> None:
        target, nest, loops = self._target, self._nest, Loops.over_tiles()
        if not tuning.is_tiny(target, self._work // 4):
            tiles = tuning.row_tiles(target, self._work)
            sizes = tile_sizes_for(self._kept, ceil_div(volume(self._kept), tiles))
            tile = cut(nest, sizes, loops)
            kernel, nest = tile.of(kernel), tile.sizes
        levels = [*innermost(list(self._kept), 2), self._axis]
        stage = make_stage(kernel, nest, levels, tuning.row_shape(target, self._arithmetic.size))
        self._builder.add_phase([stage], self._work, loops.total)

    def table(self, stored: Format) -> View:
        """With a value for each set."""
        return self._schedule.table(self._kept, stored)

    def _next_tile(self, part: int | None) -> NextTile:
        if part is None:
            return NextTile()
        return self._schedule.next_tile(self._inputs, part, 2, self._is_far)

    def add_fold(
        self, fold: Fold, totals: Callable[[Folded], FoldTotals], part: int | None = None
    ) -> None:
        """It prefetches this `part` of the next tile."""
        x = self._inputs[0].but(loaded=self._arithmetic)
        add_fold(self._schedule, fold, x, self._kept, totals, self._next_tile(part))

    def add_last_pass(self, kernel: Elementwise) -> None:
        kernel = replace(kernel, next_tile=self._next_tile(1))
        unroll = tuning.unroll_with(self._target, self._long)
        self._schedule.add_elementwise(kernel, self._arithmetic.size, unroll)
        self._schedule.close()
