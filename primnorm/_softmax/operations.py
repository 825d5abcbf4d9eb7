"""The operations behind softmax, which check a call and have it planned."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from primnorm._args import scales
from primnorm._args.coerce import Array, as_axes
from primnorm._call.operation import Operation, shared
from primnorm._family.checked import CheckedCall
from primnorm._fusion.arguments import Fusion, broadcast, broadcast_view
from primnorm._plan.builder import Builder
from primnorm._simd.formats import FLOAT64
from primnorm._softmax.kernels.values import Gradient, Logits
from primnorm._softmax.plan import LATE_SCALES, logits_of, plan_backward, plan_forward


@dataclass(eq=False)
class SoftmaxForward(Operation):
    is_log: bool
    axis: int
    scale: float
    dtype: Any
    fusion: Fusion
    empty_is_nan: bool = False

    names: ClassVar[tuple[str, ...]] = "x", "mask", "out", *scales.NAMES

    def build(self, builder: Builder) -> None:
        call = CheckedCall(builder, ["x"], self.fusion)
        call.make_result(self.dtype, in_place=True)
        (axis,) = as_axes(self.axis, len(call.order))
        if call.x.format.is_long_integer:
            builder.check_values(builder.originals["x"], check_integer_logits)
        logits, epilogue = self._logits(builder, call, axis), call.streamed(call.epilogue())
        if call.needs_kernels:
            plan_forward(builder, call.nest, call.axes.names[axis], logits, epilogue, self.is_log)
        call.finish()

    def _logits(self, builder: Builder, call: CheckedCall, axis: int) -> Logits:
        mask = None
        if "mask" in builder.arrays:
            broadcast(builder, "mask", call.axes.shape, "mask is an array", full=axis)
            mask = broadcast_view(call.in_order("mask"), call.axes.names)
            if mask.stored.is_integer:
                # Tokenizers give 1 and 0 for keep and drop, but adding those drops nothing.
                raise TypeError(
                    f"mask has dtype {mask.stored.name}; pass mask.astype(bool) to drop the entries"
                    " where it is 0, or floats to add them to the logits"
                )
        logits = logits_of(builder, call.data("x"), self.scale, mask)
        return replace(logits, empty_is_nan=self.empty_is_nan)


def check_integer_logits(x: Array) -> None:
    if x.size and max(-int(x.min()), int(x.max())) > 1 << FLOAT64.mantissa + 1:
        raise ValueError(
            "x has integers beyond 2**53, whose differences float64 would lose;"
            " subtract its largest first, or cast it to floats"
        )


@dataclass(eq=False)
class _Backward(Operation):
    is_log: bool
    axis: int
    scale: float
    dtype: Any

    names: ClassVar[tuple[str, ...]] = "dy", "y", "out"

    def build(self, builder: Builder) -> None:
        call = CheckedCall(builder, ["y", "dy"])
        call.make_gradient(self.dtype)
        (axis,) = as_axes(self.axis, len(call.order))
        if self.scale and not LATE_SCALES[0] <= abs(self.scale) <= LATE_SCALES[1]:
            call.arithmetic = FLOAT64
        gradient = Gradient(
            dy=call.data("dy"),
            x=call.data("y"),
            scale=None if self.scale == 1 else builder.constant(self.scale, call.arithmetic),
            is_log=self.is_log,
            length=call.axes.shape[axis],
        )
        if call.needs_kernels:
            plan_backward(
                builder, call.nest, call.axes.names[axis], gradient, call.streamed(call.epilogue())
            )
        call.finish()


forward, backward = shared(SoftmaxForward), shared(_Backward)
