"""The operations behind the norms: they check a call, have it planned, and shape its results."""

from __future__ import annotations

import functools
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar

import numpy as np

from primnorm._args import scales
from primnorm._args.coerce import Array, as_array, as_axes
from primnorm._args.quant import Quant
from primnorm._args.results import (
    check_float,
    native,
    result_array,
    with_shape,
)
from primnorm._call.operation import Operation, shared
from primnorm._family.calibration.kernels import ScaleRule
from primnorm._family.calibration.plan import check_target, new_scales
from primnorm._fusion.arguments import (
    Fusion,
    check_differentiable,
    needs_float64,
    with_gradients,
)
from primnorm._fusion.epilogue import Epilogue, Source
from primnorm._norm.checked import NormCall, NormKind
from primnorm._norm.plan import plan_forward, plan_moments
from primnorm._norm.plan_backward import plan_backward
from primnorm._norm.problem import Gradients, Residual
from primnorm._norm.stats import Grads, Stats, check_variance, trusted_stats
from primnorm._plan.arrays import ArrayInfo
from primnorm._plan.builder import Arrays, Builder
from primnorm._plan.sizes import Size
from primnorm._simd.formats import FLOAT64, Format, arithmetic_for

_GRADIENTS = "dweight", "dbias"


def _check_given_variance(builder: Builder, eps: float) -> None:
    builder.check_if_negative(builder.arrays["var"], functools.partial(check_variance, eps=eps))


def _without_padding(array: Array | None, channels: int | None) -> Any:
    return array if array is None or channels is None else array[..., :channels].copy()


@dataclass(eq=False)
class NormForward(Operation):
    kind: NormKind
    eps: float
    return_stats: bool
    fusion: Fusion
    dtype: Any
    is_dynamic: bool  # it finds the scales of its result
    checks_variance: bool = True  # if not, a negative one gives NaN

    names: ClassVar[tuple[str, ...]] = "x", "weight", "bias", "out", "mean", "var", *scales.NAMES
    inputs: ClassVar[tuple[str, ...]] = ("x",)

    def build(self, builder: Builder) -> None:
        arrays, fusion = builder.arrays, self.fusion
        if self.kind.name != "rms" and ("mean" in arrays) != ("var" in arrays):
            raise ValueError("give both mean and var, or neither")
        call = NormCall(builder, self.inputs, self.kind, fusion)
        call.check_given_statistics()
        if (is_given := "var" in arrays) and self.checks_variance:
            _check_given_variance(builder, self.eps)
        call.make_result(self.dtype, in_place=True, is_quantized=self.is_dynamic)
        total = self._sum_array(builder, call.x)
        source = call.of_data(call.source(FLOAT64))
        # Dequantized to float32, a large mean would lose the spread. That needs float64, unless
        # the scale can be applied to the statistics in place of the data.
        is_positive = not fusion.src or fusion.src.is_positive
        skips_scaling = not source.scale or (is_positive and call.is_per_statistic(source.scale))
        if not skips_scaling or (total and total.format.is_wide):
            call.arithmetic = FLOAT64
        arithmetic = call.arithmetic
        loaded, residual = arithmetic, None
        if total:
            # One rounding of the sum: float32 has spare bits only if it holds the addends' types.
            is_narrowed = any(arrays[n].format.bits > total.format.bits for n in ("x", "residual"))
            loaded = FLOAT64 if is_narrowed or source.scale else arithmetic
            residual = Residual(call.view(arrays["residual"], loaded), call.view(total))
        epilogue = call.of_data(call.epilogue())
        scale, rule = None, None
        if self.is_dynamic:
            scale, rule = _dynamic_scales(call, call.y.format, arithmetic)
            epilogue = replace(epilogue, scale=rule.scale, saturate=rule.target.is_float)
        mean, var = call.new_statistics() if self.return_stats and not is_given else (None, None)
        if call.needs_kernels:
            problem = call.problem(
                arithmetic,
                is_forward=True,
                source=replace(source, x=source.x.but(loaded=loaded)),
                eps=self.eps,
                mean=call.small(mean, call.statistic_axes, "mean"),
                var=call.small(var, call.statistic_axes, "var"),
                epilogue=epilogue,
                residual=residual,
                has_positive_scale=is_positive,
                scale_rule=rule,
            )
            plan_forward(builder, problem)
        if self.return_stats and is_given:  # copies, made before `out` can overwrite them
            mean, var = (_in_float64(builder, name) for name in ("mean", "var"))
        statistics = mean, var, call.count, is_given, None if is_given else call.channels_to_keep
        call.finish(*filter(None, (total, scale)), *(statistics if self.return_stats else ()))

    def _sum_array(self, builder: Builder, x: ArrayInfo) -> ArrayInfo | None:
        return None

    def finish(self, outputs: tuple[Any, ...], arrays: Arrays) -> Any:
        """The outputs are the written arrays, any scales, and then any statistics."""
        written = len(self.written)
        results = outputs[:written]
        if self.return_stats:
            first = written + self.is_dynamic
            mean, var, count, is_given, channels = outputs[first : first + 5]
            if channels is not None:
                mean, var = _without_padding(mean, channels), _without_padding(var, channels)
            results += (trusted_stats(mean, var, count, is_given == 1, self.eps),)
        if self.is_dynamic:
            y = as_array(outputs[0], "out")
            axis = _kept_axes(self.kind.axis, y.ndim)
            results += (Quant._computed(outputs[written], None, axis, None, native(y.dtype)),)
        return results if len(results) > 1 else results[0]


def _dynamic_scales(
    call: NormCall, target: Format, arithmetic: Format
) -> tuple[ArrayInfo, ScaleRule]:
    """A scale for each normalized set."""
    check_target(target, symmetric=True)
    shape = [call.size_of(axis) for axis in call.statistic_axes]
    scale = new_scales(call.builder, shape, arithmetic, call.x.is_empty)
    return scale, ScaleRule(target=target, scale=scale.view(call.statistic_axes))


@functools.lru_cache(maxsize=256)
def _kept_axes(normalized: Any, ndim: int) -> int | tuple[int, ...] | None:
    kept = tuple(axis for axis in range(ndim) if axis not in as_axes(normalized, ndim))
    return kept[0] if len(kept) == 1 else kept or None


def _in_float64(builder: Builder, name: str) -> ArrayInfo | None:
    if (array := builder.arrays.get(name)) is None:
        return None
    return builder.derive(
        [array],
        lambda values: values.astype(np.float64),
        array.shape,
        np.float64,
        f"{name}, for the Stats",
    )


class AddingForward(NormForward):
    names = "x", "residual", "weight", "bias", "out", "sum_out", "mean", "var", *scales.NAMES
    inputs, written = ("x", "residual"), ("out", "sum_out")

    def _sum_array(self, builder: Builder, x: ArrayInfo) -> ArrayInfo:
        residual = builder.arrays["residual"]
        builder.allow_in_place("sum_out", self.inputs)
        for name in filter(builder.arrays.__contains__, ("x", "residual", "sum_out")):
            check_float(builder.arrays[name].dtype, name)
        dtype = native(x.dtype)
        if dtype != native(residual.dtype):
            dtype = arithmetic_for(x.format, residual.format).dtype
        return result_array(builder, x.shape, dtype, x.order, "sum_out")


def plan_moments_of(builder: Builder, name: str, axis: Any) -> tuple[Any, ArrayInfo, Size]:
    """The mean, the variance and the count."""
    call = NormCall(builder, [name], NormKind("moments", axis))
    x, arithmetic = call.x, arithmetic_for(call.x.format)
    mean, var = call.new_statistics()
    if not x.is_empty:
        problem = call.problem(
            arithmetic,
            source=Source(x=call.view(x, arithmetic)),
            mean=call.small(mean, call.statistic_axes, "mean"),
            var=call.small(var, call.statistic_axes, "var"),
        )
        plan_moments(builder, problem)
    return mean, var, call.count


@dataclass(eq=False)
class _Moments(Operation):
    axis: Any

    names = ("x",)

    def build(self, builder: Builder) -> None:
        builder.finish(*plan_moments_of(builder, "x", self.axis))

    def finish(self, outputs: tuple[Any, ...], arrays: Arrays) -> Stats:
        mean, var, count = outputs[:3]
        return trusted_stats(mean, var, count, fixed=False)


@dataclass(eq=False)
class _Backward(Operation):
    kind: NormKind
    eps: float
    are_statistics_fixed: bool
    param_grads: bool
    operand_grads: bool
    fusion: Fusion
    dtype: Any
    checks_variance: bool = True

    names: ClassVar[tuple[str, ...]] = (
        *("dy", "x", "weight", "bias", "out", "mean", "var", "add_to_dx"),
        *scales.NAMES,
    )

    def build(self, builder: Builder) -> None:
        arrays, fusion = builder.arrays, self.fusion
        call = self._checked_call(builder)
        call.make_gradient(self.dtype)
        x, of_parameters = call.x, arithmetic_for(call.x.format, arrays["dy"].format, call.y.format)
        call.arithmetic = arithmetic = FLOAT64 if needs_float64(builder, fusion) else of_parameters
        data = {n: call.of_data(call.data(n)) for n in ("x", "dy", "add_to_dx") if n in arrays}
        epilogue, operand_gradients = self._with_operand_gradients(call)
        dweight = dbias = None
        if self.param_grads and arrays.keys() & {"weight", "bias"}:
            dweight, dbias = (self._room_for(name, call, of_parameters) for name in _GRADIENTS)
        if not x.is_empty:
            gradients = Gradients(
                dy=data["dy"],
                addend=data.get("add_to_dx"),
                dweight=call.small(dweight, call.parameter_axes, "weight"),
                dbias=call.small(dbias, call.parameter_axes, "bias"),
                are_statistics_fixed=self.are_statistics_fixed,
            )
            # The mask must be the forward's, whose mean had more digits than `stats` holds.
            needs_digits = self.is_careful or (arithmetic == FLOAT64 and fusion.post_ops)
            recomputes = needs_digits and not self.are_statistics_fixed
            problem = call.problem(
                arithmetic,
                uses_given=not recomputes,
                source=Source(x=data["x"]),
                eps=self.eps,
                epilogue=call.of_data(epilogue),
                gradients=gradients,
            )
            plan_backward(builder, problem)
        call.finish(
            dweight if "weight" in arrays else None,
            dbias if "bias" in arrays else None,
            call.channels_to_keep,
            *operand_gradients,
        )

    def _room_for(self, name: str, call: NormCall, arithmetic: Format) -> ArrayInfo:
        return call.new_small(call.parameter_axes, arithmetic)

    def _checked_call(self, builder: Builder) -> NormCall:
        arrays, name = builder.arrays, self.kind.name
        if "var" in arrays and ("mean" in arrays) == (name == "rms"):
            raise ValueError(
                f"stats must have {'no' if name == 'rms' else 'a'} mean for {name} norm"
            )
        inputs = ["x", "dy", "add_to_dx"] if "add_to_dx" in arrays else ["x", "dy"]
        call = NormCall(builder, inputs, self.kind, self.fusion, statistics_are="stats.")
        call.check_given_statistics()
        if self.are_statistics_fixed and self.checks_variance:
            _check_given_variance(builder, self.eps)
        return call

    def _with_operand_gradients(self, call: NormCall) -> tuple[Epilogue, list[ArrayInfo]]:
        check_differentiable(self.fusion)
        builder, dx, gradients = call.builder, call.y, {}
        for name in self.fusion.differentiated if self.operand_grads else ():
            step, _ = self.fusion.operand_places[name]
            if (shape := builder.arrays[name].shape) != dx.shape:
                raise ValueError(
                    f"for return_operand_grads, the operand of post_ops step {step} has shape"
                    f" {shape}, but must have {dx.shape}"
                )
            gradients[name] = builder.allocate(dx.shape, call.dtype, dx.order)
        views = {name: array.view(call.axes.names) for name, array in gradients.items()}
        return with_gradients(call.epilogue(), self.fusion, views), list(gradients.values())

    def finish(self, outputs: tuple[Any, ...], arrays: Arrays) -> Any:
        gradients, channels = outputs[:3], outputs[3]
        if channels is not None:
            gradients = outputs[0], *(_without_padding(each, channels) for each in outputs[1:3])
        grads = tuple.__new__(Grads, gradients)  # quicker than `Grads(...)`
        if not self.operand_grads:
            return grads
        return grads, list(outputs[4 : 4 + len(self.fusion.differentiated)])


class _BackwardInto(_Backward):
    """It can be given the parameters' gradients to fill: dense, and of the arithmetic's type."""

    names = *_Backward.names, *_GRADIENTS
    written = "out", *_GRADIENTS

    def _room_for(self, name: str, call: NormCall, arithmetic: Format) -> ArrayInfo:
        if name not in call.builder.arrays:
            return super()._room_for(name, call, arithmetic)
        given = with_shape(call.builder, name, [call.size_of(a) for a in call.parameter_axes])
        assert given.format == arithmetic
        return given


forward, adding_forward, moments, backward = map(
    shared, (NormForward, AddingForward, _Moments, _Backward)
)


@shared
def for_a_framework(operation: Operation) -> Operation:
    """The same, but it takes any variance. A backward pass then has two more arrays to fill."""
    assert isinstance(operation, NormForward | _Backward)
    kind = _BackwardInto if isinstance(operation, _Backward) else NormForward
    options: dict[str, Any] = {f.name: getattr(operation, f.name) for f in fields(operation)}
    options["checks_variance"] = False
    return kind(**options)
