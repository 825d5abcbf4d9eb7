"""The operations behind softmax, which check a call and have it planned."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from primnorm._args import scales
from primnorm._args.coerce import Array, as_axes
from primnorm._call.operation import Operation, shared
from primnorm._family.checked import CheckedCall
from primnorm._fusion.arguments import Fusion, broadcast, broadcast_view
from primnorm._plan.builder import Builder
from primnorm._simd.formats import FLOAT64, INT32
from primnorm._softmax.kernels.values import Gradient, Logits
from primnorm._softmax.plan import plan_backward, plan_forward

# A scale between these can wait for the top, and keeps all its digits in float32.
LATE_SCALES = 2.0**-60, 2.0**60


@dataclass(eq=False)
class _Forward(Operation):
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
        if not call.y.is_empty:
            plan_forward(builder, call.nest, call.axes.names[axis], logits, epilogue, self.is_log)
        call.finish()

    def _logits(self, builder: Builder, call: CheckedCall, axis: int) -> Logits:
        logits = Logits(
            x=call.data("x"), arithmetic=call.arithmetic, empty_is_nan=self.empty_is_nan
        )
        if "mask" in builder.arrays:
            broadcast(builder, "mask", call.axes.shape, "mask is an array", full=axis)
            mask = broadcast_view(call.in_order("mask"), call.axes.names)
            if mask.stored.is_integer:
                # Tokenizers give 1 and 0 for keep and drop, but adding those drops nothing.
                raise TypeError(
                    f"mask has dtype {mask.stored.name}; pass mask.astype(bool) to drop the entries"
                    " where it is 0, or floats to add them to the logits"
                )
            if mask.stored.kind == "bool":
                logits = replace(logits, is_kept=mask.but(loaded=INT32))
            else:
                logits = replace(logits, addend=mask.but(loaded=FLOAT64))
        if logits.addend or not LATE_SCALES[0] <= self.scale <= LATE_SCALES[1]:
            return _in_float64(builder, logits, self.scale)
        if self.scale == 1:
            return logits
        return replace(logits, late_scale=builder.constant(self.scale, call.arithmetic))


def check_integer_logits(x: Array) -> None:
    if x.size and max(-int(x.min()), int(x.max())) > 1 << FLOAT64.mantissa + 1:
        raise ValueError(
            "x has integers beyond 2**53, whose differences float64 would lose;"
            " subtract its largest first, or cast it to floats"
        )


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
        if not call.y.is_empty:
            plan_backward(
                builder, call.nest, call.axes.names[axis], gradient, call.streamed(call.epilogue())
            )
        call.finish()


forward, backward = shared(_Forward), shared(_Backward)
