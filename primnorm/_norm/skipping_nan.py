"""The operation behind `moments(skip_nan=True)`."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

from primnorm._call.operation import Operation, shared
from primnorm._family.reduction.folding import add_fold
from primnorm._family.reduction.schedule import Schedule
from primnorm._fusion.epilogue import Source
from primnorm._norm.checked import NormCall, NormKind
from primnorm._norm.kernels.present import (
    SUMS,
    SURVEY,
    FindFrame,
    Frame,
    PresentMoments,
    PresentSums,
    Survey,
)
from primnorm._norm.stats import Stats, trusted_stats
from primnorm._plan.builder import Arrays, Builder
from primnorm._plan.views import merged
from primnorm._simd.formats import FLOAT64, INT64, arithmetic_for
from primnorm._simd.prefetch import Lookahead

# How many variances the square of a mean may be, for sums around 0 to keep enough digits.
_MOST_CANCELLATION = {4: 1e4, 8: 16.0}  # by the size of the data's arithmetic


@dataclass(eq=False)
class _PresentMoments(Operation):
    """One pass sums around 0. If that cancels or overflows, the careful twin finds a frame."""

    axis: Any

    names = ("x",)

    @property
    def retries_ordinary_data(self) -> bool:
        return True

    def build(self, builder: Builder) -> None:
        call = NormCall(builder, ["x"], NormKind("moments", self.axis))
        results = *call.new_statistics(), call.new_small(call.statistic_axes, INT64)
        if not call.x.is_empty:
            self._plan(call, *(call.small(each, call.statistic_axes, "") for each in results))
        builder.finish(*results)

    def _plan(self, call: NormCall, mean: Any, var: Any, count: Any) -> None:
        builder, x = call.builder, call.view(call.x, FLOAT64)
        problem = call.problem(FLOAT64, source=(source := Source(x=x)))
        nest = merged(problem.nest, [x, mean, var, count], problem.kept.__contains__)
        kept = {axis: size for axis, size in nest.items() if axis in problem.kept}
        schedule, frame = Schedule(builder, nest, kept, x.stored.size), None
        if self.is_careful:
            frame = Frame(origin=schedule.table(kept, FLOAT64), unit=schedule.table(kept, FLOAT64))
            survey = Survey(accumulators=SURVEY, source=source)
            add_fold(schedule, survey, x, kept, partial(FindFrame, frame=frame), Lookahead(), 1)
        moments = partial(
            PresentMoments,
            frame=frame,
            mean=mean,
            var=var,
            count=count,
            most_cancellation=_MOST_CANCELLATION[arithmetic_for(x.stored).size],
            retry=None if frame else builder.retry_flag(),
        )
        sums = PresentSums(accumulators=SUMS, source=source, frame=frame)
        add_fold(schedule, sums, x, kept, moments, Lookahead(), 2)
        schedule.close()

    def finish(self, outputs: tuple[Any, ...], arrays: Arrays) -> Stats:
        mean, var, count = outputs[:3]
        return trusted_stats(mean, var, count, fixed=False)


present_moments = shared(_PresentMoments)
