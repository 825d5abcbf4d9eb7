"""The operations behind the pools: they check a call, have it planned, and shape its results."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from primnorm._args import scales
from primnorm._args.coerce import NOTHING
from primnorm._args.results import required, with_shape
from primnorm._call.execution import execute
from primnorm._call.operation import Operation, shared
from primnorm._family.geometry import Geometry
from primnorm._family.windowed import SpatialAxes, WindowedBackward, WindowedCall
from primnorm._fusion.arguments import Fusion
from primnorm._plan.builder import TALLY, Arrays, Builder
from primnorm._plan.sizes import Size
from primnorm._pool.axes import Axes
from primnorm._pool.kernels.base import Delivery
from primnorm._pool.kinds.average import Average
from primnorm._pool.kinds.base import Kind
from primnorm._pool.kinds.picking import Pick
from primnorm._pool.plan import plan_pool
from primnorm._pool.plan_average_backward import plan_average_backward
from primnorm._pool.plan_max_backward import MaxGradients, plan_max_backward
from primnorm._pool.problem import PoolProblem


@dataclass(eq=False)
class PoolForward(Operation):
    kind: Kind
    geometry: Geometry
    spatial: SpatialAxes
    fusion: Fusion
    dtype: Any

    names = "x", "out", *scales.NAMES

    @property
    def retries_ordinary_data(self) -> bool:
        return self.kind.retries_ordinary_data

    def build(self, builder: Builder) -> None:
        kind = self.kind
        if not (required(builder, "x").format.is_float or kind.skips_more_than_nan):
            kind = replace(kind, skips_nan=False)
        call = WindowedCall(
            builder, self.fusion, self.spatial, self.geometry, may_be_global=kind.has_any_shape
        )
        call.refuse_varying_source("pool", "pooled")
        others = kind.make_results(call, self.dtype)
        source, epilogue = call.source(), kind.epilogue(call)
        delivery = Delivery(
            epilogue=epilogue,
            others=tuple(each.view(call.axes.names) for each in others),
            is_real=epilogue.is_real if others else None,
        )
        if call.needs_kernels:
            problem = PoolProblem(
                axes=Axes.arrange(call.nest, call.windows, (source, delivery)),
                arithmetic=call.arithmetic,
                source=source,
                delivery=delivery,
                has_positive_scale=not self.fusion.src or self.fusion.src.is_positive,
                is_careful=self.is_careful,
            )
            plan_pool(builder, kind.for_windows(builder, call.windows), problem)
        call.finish(*others)

    def finish(self, outputs: tuple[Any, ...], arrays: Arrays) -> Any:
        return outputs[:2] if self.kind.has_second_result else outputs[0]


@dataclass(eq=False)
class _AverageBackward(WindowedBackward):
    geometry: Geometry | None  # an adaptive pool has none: the shapes tell it
    forward: Average

    def build(self, builder: Builder) -> None:
        builder.ignore_values("x")
        call = self.checked(builder, self.geometry, "the pool's result")
        self.make_dx(call)
        dy, dx = call.in_order("dy").view(call.axes.names), call.epilogue()
        if call.needs_kernels:
            plan_average_backward(
                builder, self.forward, call.nest, call.windows, dy, dx, self.is_careful
            )
        call.finish()


@dataclass(eq=False)
class _MaxBackward(WindowedBackward):
    geometry: Geometry | None
    anywhere: bool = False  # an index may point outside its own window

    names = *WindowedBackward.names, "indices", "taps"

    def build(self, builder: Builder) -> None:
        call = self.checked(builder, self.geometry, "the pool's result")
        if given := _given_argmax(builder, call.result_shape):
            builder.ignore_values("x")
        elif call.x.dtype is NOTHING:
            raise ValueError(
                "x must be the array itself, not its shape, unless indices or taps are given"
            )
        self.make_dx(call, is_fractional=False)
        names, is_adaptive = call.axes.names, not self.geometry or self.geometry.is_adaptive
        counted_in: Any = given or ("indices" if is_adaptive else "taps")
        gradients = MaxGradients(
            dy=call.in_order("dy").view(names),
            dx=call.epilogue(),
            argmax=call.in_order(given).view(names) if given else None,
            x=None if given else call.x.view(names),
        )
        expected_tally, positions = 0, call.taps
        if call.needs_kernels:
            if counted_in == "indices":
                expected_tally = math.prod(
                    call.windows[d].outputs if d in call.windows else call.axes.true_size(d)
                    for d in call.axes.dimensions
                )
                positions = math.prod(each.inputs for each in call.windows.values())
            pick = Pick(is_largest=True, argmax=counted_in).for_windows(builder, call.windows)
            has_both_plans = given == "indices" and builder.is_exploring
            for anywhere in (True, False) if has_both_plans else (self.anywhere,):
                plan_max_backward(call, pick, gradients, anywhere, "out" in builder.arrays)
        # A second attempt needs the inputs as they were read, which may be copies.
        inputs = map(builder.originals.get, self.names) if given == "indices" else ()
        call.finish(TALLY, expected_tally, positions, *inputs)

    def finish(self, outputs: tuple[Any, ...], arrays: Arrays) -> Any:
        dx, tally, expected_tally, positions, *inputs = outputs
        if tally == expected_tally:
            return dx
        name = "taps" if arrays[self.names.index("indices")] is None else "indices"
        if tally < 0 or name == "taps" or self.anywhere:
            raise ValueError(f"{name} must be from 0 to {positions - 1}; some are not")
        # Some index was not found near its window. It may still lie elsewhere in the plane.
        searching = max_backward(self.spatial, self.dtype, self.geometry, True)
        return execute(searching, tuple(inputs[: len(arrays)]))


def _given_argmax(builder: Builder, shape: list[Size]) -> str | None:
    names = [name for name in ("indices", "taps") if name in builder.arrays]
    if len(names) > 1:
        raise ValueError("give indices or taps, not both")
    for name in names:
        if (dtype := builder.arrays[name].dtype).kind not in "iu":
            raise TypeError(f"{name} must hold integers; got dtype {dtype}")
        with_shape(builder, name, shape, ", that of dy")
    return names[0] if names else None


forward, average_backward, max_backward = map(shared, (PoolForward, _AverageBackward, _MaxBackward))
