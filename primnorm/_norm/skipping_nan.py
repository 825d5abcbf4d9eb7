"""The operation behind `moments(skip_nan=True)`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from primnorm._call.execution import execute
from primnorm._call.operation import Operation, shared
from primnorm._family.reduction.folding import add_fold
from primnorm._family.reduction.schedule import Schedule
from primnorm._fusion.elementwise import NextTile
from primnorm._fusion.epilogue import Source
from primnorm._norm.checked import Kind, NormCall
from primnorm._norm.kernels.present import SUMS, PresentMoments, PresentSums
from primnorm._norm.stats import Stats, trusted_stats
from primnorm._plan.builder import Arrays, Builder
from primnorm._plan.views import merged, views_in
from primnorm._runtime.jit import DefaultArithmetic
from primnorm._simd.formats import FLOAT64, INT64, arithmetic_for

# How many variances the square of a mean may be, for sums around 0 to keep enough digits.
_MOST_CANCELLATION = {4: 1e4, 8: 16.0}  # by the size of the data's arithmetic


@dataclass(eq=False)
class _PresentMoments(Operation):
    """One pass sums around 0. If that cancels too much, a second sums around the means."""

    axis: Any

    names = "x", "origin"

    def build(self, builder: Builder) -> None:
        call = NormCall(builder, ["x"], Kind("moments", self.axis))
        x = call.x
        results = [call.new_small(call.statistic_axes, f) for f in (FLOAT64, FLOAT64, INT64)]
        if not x.is_empty:
            given = builder.arrays.get("origin")
            mean, var, count, origin = (
                call.small(array, call.statistic_axes, "")
                for array in (*results, given and given.shaped(results[0].shape))
            )
            data = call.view(x, FLOAT64)
            fold = PresentSums(accumulators=SUMS, x=data, origin=origin)
            problem = call.problem(FLOAT64, source=Source(x=data))
            views = list(views_in((fold, mean, var, count)))
            nest = merged(problem.nest, views, problem.kept.__contains__)
            kept = {axis: size for axis, size in nest.items() if axis in problem.kept}
            schedule = Schedule(builder, nest, kept, x.format.size)
            fields: Any = {"origin": origin, "mean": mean, "var": var, "count": count}
            add_fold(
                schedule,
                fold,
                data,
                kept,
                lambda f: PresentMoments(folded=f, **fields),
                NextTile(),
                2,
            )
            schedule.close()
        builder.finish(*results, builder.originals["x"], arithmetic_for(x.format).size)

    def finish(self, outputs: tuple[Any, ...], arrays: Arrays) -> Stats:
        mean, var, count, x, size = outputs[:5]
        if x.size and arrays[1] is None:
            with DefaultArithmetic():
                is_accurate = (mean * mean <= _MOST_CANCELLATION[size] * var) & (var < np.inf)
            if (np.isfinite(mean) & ~is_accurate).any():
                return execute(self, (x, np.where(np.isfinite(mean), mean, 0)))  # type: ignore[no-any-return]
        return trusted_stats(mean, var, count, fixed=False)


present_moments = shared(_PresentMoments)
