"""Windows that add up their elements with a weight for each tap: separable filters."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from primnorm._args.coerce import Array
from primnorm._family.windowed import WindowedCall
from primnorm._family.windows import Windows
from primnorm._fusion.epilogue import Epilogue
from primnorm._plan import tuning
from primnorm._plan.builder import Builder
from primnorm._plan.sizes import maximum, minimum, round_up
from primnorm._plan.views import Nest, View
from primnorm._pool.axes import Axes
from primnorm._pool.kernels.along import PoolCopy
from primnorm._pool.kernels.reducer import Partial, last_pass_only, planner_only
from primnorm._pool.kernels.weighing import RUN, WeighAcross, WeighAlong
from primnorm._pool.kinds.base import Kind
from primnorm._pool.kinds.summing import Summing
from primnorm._pool.passes import Pass
from primnorm._pool.problem import PoolProblem
from primnorm._pool.weights import Weights
from primnorm._simd.convert import regained
from primnorm._simd.formats import FLOAT64
from primnorm._simd.spans import Span
from primnorm._simd.spec import Operand

_MODEST = 2.0**30  # weights within this factor of 1 leave float32 room for three passes


def _headroom(weights: Array) -> float:
    """A power of two that brings the sum of their sizes under 1, if one can."""
    return 2.0 ** min(max(math.frexp(1.01 * sum(abs(weights).tolist()))[1], 0), 300)


class Weighted(Summing):
    """If it skips NaN, it also adds up the weights of the elements that are there."""

    has_any_shape = False

    given: bytes | tuple[bytes, ...] = planner_only(b"")  # float64, for all axes or for each
    values: Mapping[str, bytes] | None = planner_only()  # by axis
    weights: Mapping[str, View] | None = planner_only()
    gain: Operand | None = last_pass_only()  # for headroom, and axes with a single weight

    @classmethod
    def of(cls, weights: Weights) -> Self:
        if isinstance(weights, list):
            return cls(given=tuple(each.tobytes() for each in weights))
        return cls(given=weights.tobytes())

    @property
    def skips_more_than_nan(self) -> bool:
        return True  # empty padding

    def epilogue(self, call: WindowedCall) -> Epilogue:
        return call.epilogue(averages=True)

    def for_windows(self, builder: Builder, windows: Mapping[str, Windows]) -> Self:
        given = self.given if isinstance(self.given, tuple) else (self.given,) * len(windows)
        return replace(self, values=dict(zip(windows, given, strict=True)))

    def with_arithmetic(self, builder: Builder, problem: PoolProblem) -> tuple[Kind, PoolProblem]:
        arrays = {axis: np.frombuffer(each) for axis, each in (self.values or {}).items()}
        sizes = abs(np.concatenate(list(arrays.values())))
        is_modest = ((sizes == 0) | (sizes > 1 / _MODEST) & (sizes < _MODEST)).all()
        is_short = max(map(len, arrays.values())) <= RUN * RUN
        stored = problem.arithmetic if is_modest and is_short else FLOAT64
        gain = math.prod(float(each[0]) for each in arrays.values() if len(each) == 1)
        if problem.elements.in_registers.is_float:  # whose sums could overflow on the way
            factors = {axis: _headroom(each) for axis, each in arrays.items() if len(each) > 1}
            arrays |= {axis: arrays[axis] / factor for axis, factor in factors.items()}
            gain *= math.prod(factors.values())
        gain = 2 if self.skips_nan else gain
        kind = replace(
            self,
            accumulator=stored,
            counts=self.skips_nan,
            weights={
                axis: builder.constant(each, stored, ["tap"]).but(strides={})
                for axis, each in arrays.items()
            },
            gain=None if gain == 1 else builder.constant(gain, stored),
        )
        return kind, problem

    def passes(self, builder: Builder, problem: PoolProblem) -> list[Pass]:
        axes = problem.axes
        passes = [
            Pass(WeighAcross, (a,)) for a, each in axes.windows.items() if not each.is_identity
        ]
        is_along = axes.has_few_channels(builder.target, self.accumulator.size)
        if not is_along or axes.windows[axes.row].is_identity:
            return passes or [Pass(PoolCopy)]
        return [*(passes[:-1] or [Pass(PoolCopy)]), Pass(WeighAlong, (axes.row,))]

    def tile_sizes(self, axes: Axes, passes: Sequence[Pass], sizes: Nest) -> Nest:
        taller = dict(sizes)
        for (axis,) in (own for kernel, own in passes if kernel is WeighAcross):
            windows = axes.windows[axis]
            least = min(windows.taps, tuning.TALLEST_WEIGHED_TILE if len(passes) < 3 else 8)
            rows = round_up(maximum(sizes[axis], least), tuning.WEIGHED_ROWS)
            taller[axis] = minimum(rows, windows.outputs)
        return taller

    def most_unroll(self, loops_over_taps: bool) -> int | None:
        return None

    def finish(self, at: Span, partial: Partial) -> Partial:
        total = partial[0] / (2 * partial[1]) if self.counts else partial[0]
        return (total if self.gain is None else regained(total, self.gain[at]),)
