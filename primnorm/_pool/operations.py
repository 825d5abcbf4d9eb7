"""The operations behind the pools: they check a call, have it planned, and shape its results."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from primnorm._args import scales
from primnorm._args.coerce import NOTHING, as_array_or_shape
from primnorm._args.results import required, with_shape
from primnorm._call.execution import execute
from primnorm._call.operation import Operation, shared
from primnorm._family.geometry import Geometry, taps_format
from primnorm._family.windowed import SpatialAxes, WindowedCall
from primnorm._fusion.arguments import NO_FUSION, Fusion
from primnorm._fusion.epilogue import Source
from primnorm._plan.builder import TALLY, Arrays, Builder
from primnorm._plan.sizes import Size
from primnorm._pool.plan import plan_average_backward, plan_forward
from primnorm._pool.plan_max_backward import plan_max_backward
from primnorm._pool.problem import ArgmaxKind, PoolProblem
from primnorm._pool.reducers import Reducer, for_range_of, skipping_nan
from primnorm._simd.formats import FLOAT64, INT64, arithmetic_for

LARGEST_DIVISOR = 1 << 47
_MOST_TAPS = 1 << 32


def _check_divisor(divisor: int | None) -> None:
    if divisor is not None and not 0 < divisor < LARGEST_DIVISOR:
        raise ValueError(f"divisor must be positive and below 2**47; got {divisor}")


@dataclass(eq=False)
class _Forward(Operation):
    reducer: Reducer
    geometry: Geometry
    spatial: SpatialAxes
    divisor: int | None
    argmax_kind: ArgmaxKind | None
    skips_nan: bool
    min_count: int  # 0 if there is none
    ddof: int
    returns_mean: bool
    fusion: Fusion
    dtype: Any

    names = "x", "out", *scales.NAMES

    @property
    def doubts_ordinary_data(self) -> bool:
        return bool(self.reducer.moments)

    def build(self, builder: Builder) -> None:
        x, fusion, reducer = required(builder, "x"), self.fusion, self.reducer
        reducer = for_range_of(reducer, FLOAT64 if fusion.src else x.format, self.is_careful)
        if self.skips_nan and (x.format.is_float or self.min_count > 1):
            reducer = skipping_nan(reducer)
        _check_divisor(self.divisor)
        call = WindowedCall(builder, fusion, self.spatial, self.geometry)
        axes, picks = call.axes, bool(reducer.beats)
        call.refuse_varying_source("pool", "pooled")
        is_fractional = bool(not picks or fusion.src or fusion.post_ops or self.min_count > 1)
        call.make_result(self.dtype, call.result_shape, is_fractional=is_fractional)
        needs_all_digits = fusion.post_ops or not call.y.format.is_float
        if (
            self.min_count > 1
            and x.format.is_long_integer
            and needs_all_digits
            and not reducer.moments
        ):
            raise TypeError(
                f"with min_count, x of {x.format.name} is pooled as float64, which has too few"
                " digits for post_ops or an integer result; pool without it, or cast x first"
            )
        mean = argmax = None
        if self.returns_mean:
            is_plain = call.y.format.is_float and not fusion.dst
            mean = builder.allocate(
                call.y.shape, call.dtype if is_plain else call.arithmetic.dtype, call.order
            )
        # A post-op may bring back into range a variance that float32 cannot hold.
        if reducer.needs_float64 or (reducer.moments and (x.format.has_wide_range or fusion.src)):
            call.arithmetic = FLOAT64
        if self.argmax_kind:
            argmax = builder.allocate(call.y.shape, self._argmax_dtype(call.taps), call.order)
        problem = PoolProblem(
            order=tuple(call.nest),
            others=call.others,
            windows=call.windows,
            reducer=reducer,
            arithmetic=call.arithmetic,
            source=call.source(),
            epilogue=call.epilogue(picks, averages=reducer.divides),
            divisor=self.divisor,
            argmax_kind=self.argmax_kind,
            argmax=argmax.view(axes.names) if argmax else None,
            has_positive_scale=not fusion.src or fusion.src.is_positive,
            min_count=self.min_count,
            ddof=self.ddof,
            mean=mean.view(axes.names) if mean else None,
            is_careful=self.is_careful,
        )
        if not call.y.is_empty:
            plan_forward(builder, problem)
        call.finish(*(each for each in (argmax, mean) if each))

    def _argmax_dtype(self, taps: int) -> np.dtype[Any]:
        if self.argmax_kind == "indices":
            return INT64.dtype
        if taps > _MOST_TAPS:
            raise ValueError(f"return_taps needs a kernel of at most 2**32 taps; got {taps}")
        return taps_format(taps).dtype

    def finish(self, outputs: tuple[Any, ...], arrays: Arrays) -> Any:
        return outputs[:2] if self.argmax_kind or self.returns_mean else outputs[0]


def _out_of_range(name: str, positions: int) -> ValueError:
    return ValueError(f"{name} must be from 0 to {positions - 1}; some are not")


@dataclass(eq=False)
class _Backward(Operation):
    reducer: Reducer
    geometry: Geometry | None  # an adaptive pool has none: the shapes tell it
    spatial: SpatialAxes
    divisor: int | None
    dtype: Any
    anywhere: bool = False  # an index may point outside its own window

    names = "dy", "x", "out", "indices", "taps"

    def convert(self, name: str, value: Any, arrays: Arrays) -> Any:
        return as_array_or_shape(value) if name == "x" else super().convert(name, value, arrays)

    def build(self, builder: Builder) -> None:
        dy, x, picks = required(builder, "dy"), required(builder, "x"), bool(self.reducer.beats)
        has_values = x.dtype is not NOTHING
        _check_divisor(self.divisor)
        if len(dy.shape) != len(x.shape):
            raise ValueError(
                f"dy has shape {dy.shape}, but must have as many axes as x, of shape {x.shape}"
            )
        order = (x if has_values else dy).order
        call = WindowedCall(builder, NO_FUSION, self.spatial, self.geometry, order)
        with_shape(builder, "dy", call.result_shape, ", that of the pool's result")
        given = _given_argmax(builder, call.result_shape)
        if picks and not (given or has_values):
            raise ValueError(
                "x must be the array itself, not its shape, unless indices or taps are given"
            )
        call.make_result(self.dtype, is_fractional=not picks, like=dy)
        call.arithmetic, names = arithmetic_for(dy.format, call.y.format), call.axes.names
        is_adaptive = not self.geometry or self.geometry.is_adaptive
        kind: Any = (given or ("indices" if is_adaptive else "taps")) if picks else None
        problem = PoolProblem(
            order=tuple(call.nest),
            others=call.others,
            windows=call.windows,
            reducer=self.reducer,
            arithmetic=call.arithmetic,
            source=Source(x=call.in_order("dy").view(names)),
            epilogue=call.epilogue(),
            divisor=self.divisor,
            argmax_kind=kind,
            argmax=call.in_order(given).view(names) if given else None,
            forward_input=call.x.view(names) if picks and not given else None,
            is_careful=self.is_careful,
        )
        if not problem.forward_input:
            builder.ignore_values("x")
        expected_tally, positions = 0, call.taps
        if not call.y.is_empty and not picks:
            plan_average_backward(builder, problem)
        elif not call.y.is_empty:
            if kind == "indices":
                expected_tally = math.prod(
                    call.windows[d].outputs if d in call.windows else call.axes.true_size(d)
                    for d in call.axes.dimensions
                )
                positions = math.prod(each.inputs for each in call.windows.values())
            if given == "indices" and builder.is_exploring:
                plan_max_backward(builder, problem, anywhere=True)
            plan_max_backward(builder, problem, self.anywhere)
        # A second attempt needs the inputs as they were read, which may be copies.
        inputs = map(builder.originals.get, self.names) if given == "indices" else ()
        call.finish(TALLY, expected_tally, positions, *inputs)

    def finish(self, outputs: tuple[Any, ...], arrays: Arrays) -> Any:
        dx, tally, expected_tally, positions, *rest = outputs
        if tally == expected_tally:
            return dx
        has_indices = arrays[self.names.index("indices")] is not None
        if tally < 0 or not has_indices or self.anywhere:
            raise _out_of_range("indices" if has_indices else "taps", positions)
        # Some index was not found near its window. It may still lie elsewhere in the plane.
        inputs = tuple(rest[: len(arrays)])
        return execute(
            backward(self.reducer, self.geometry, self.spatial, self.divisor, self.dtype, True),
            inputs,
        )


def _given_argmax(builder: Builder, shape: list[Size]) -> str | None:
    names = [name for name in ("indices", "taps") if name in builder.arrays]
    if len(names) > 1:
        raise ValueError("give indices or taps, not both")
    for name in names:
        if (dtype := builder.arrays[name].dtype).kind not in "iu":
            raise TypeError(f"{name} must hold integers; got dtype {dtype}")
        with_shape(builder, name, shape, ", that of dy")
    return names[0] if names else None


forward, backward = shared(_Forward), shared(_Backward)
