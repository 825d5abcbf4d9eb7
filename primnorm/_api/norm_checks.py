"""Checks a norm's arguments, and describes the call to the planner."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from primnorm._api.extras import NO_EXTRAS, Extras, epilogue_of, step_views
from primnorm._api.norm_sets import Kind, Sets
from primnorm._api.results import (
    Result,
    check_float,
    check_shape,
    in_order,
    native,
    required,
    result_array,
    result_dtype,
)
from primnorm._planning import norm as planning
from primnorm._planning import norm_backward
from primnorm._planning.arrays import ArrayInfo
from primnorm._planning.plan import Builder, Plan
from primnorm._runtime.dtypes import FLOAT64, arithmetic_for
from primnorm._values.steps import DIFFERENTIABLE


def _check_eps(eps: float) -> None:
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps must be finite and at least 0; got {eps}")


def _operand_names(builder: Builder) -> list[str]:
    return [name for name in builder.arrays if name.startswith("operand")]


def plan_forward(builder: Builder, options: tuple[Any, ...]) -> Plan:
    """The results are y, the sum with a residual, and the computed mean and variance."""
    kind, eps, return_stats, extras = Kind(*options[0]), *options[1:]
    arrays, x = builder.arrays, required(builder, "x")
    _check_eps(eps)
    if kind.name != "rms" and ("mean" in arrays) != ("var" in arrays):
        raise ValueError("give both mean and var, or neither")
    sets = Sets(builder, x, kind, extras)
    dtype = result_dtype(builder, x, extras.dtype, True, extras.dst is not None)
    result = Result(builder, x.shape, dtype, x.order)
    y, total = result.written, _sum_array(builder, x) if "residual" in arrays else None
    involved = [array.format for array in (x, y, total, arrays.get("residual")) if array]
    arithmetic, axes = arithmetic_for(*involved), sets.axes
    views = {n: sets.of_data(v) for n, v in axes.src.views(x.format, FLOAT64, axes.place).items()}
    # Dequantized to float32, a large mean would lose the spread; unless the scale can wait.
    if (scale := views.get("src_scale")) and not planning.folds_into_statistics(
        scale, sets.norm(FLOAT64, {})
    ):
        arithmetic = FLOAT64
    views |= {
        "x": sets.data(x, arithmetic),
        "y": sets.data(y, arithmetic),
        **sets.given(arithmetic),
    }
    if total:
        # One rounding of the sum: float32 has the spare bits only if it holds the addends' types.
        is_narrowed = any(
            arrays[name].format.bits > total.format.bits for name in ("x", "residual")
        )
        adding = FLOAT64 if is_narrowed or scale else arithmetic
        views["x"] = sets.data(x, adding)
        views["residual"] = sets.data(in_order(builder, "residual", x.order), adding)
        views["sum"] = sets.data(total)
    operands = step_views(builder, extras.steps, y, axes.names, arithmetic)
    operands |= (
        axes.dst.views(y.format, arithmetic, axes.place, reciprocal=True) | axes.padding_mask()
    )
    epilogue = epilogue_of(extras, {n: sets.of_data(v) for n, v in operands.items()}, y.format)
    statistics = sets.statistics(views, not x.size) if return_stats and "var" not in arrays else []
    builder.guard("out", ["x", "residual", *_operand_names(builder)])
    builder.guard("sum_out", ["x", "residual"])
    if x.size:
        norm = sets.norm(arithmetic, views, eps=eps, epilogue=epilogue)
        planning.plan_forward(builder, sets.as_rows(norm, x))
    return builder.finish(result.finish(), total, *statistics, **sets.facts)


def _sum_array(builder: Builder, x: ArrayInfo) -> ArrayInfo:
    residual = builder.arrays["residual"]
    check_shape(residual, "residual", x.shape, ", that of x")
    for name in ("x", "residual", "sum_out"):
        if name in builder.arrays:
            check_float(builder.arrays[name].dtype, name)
    dtype = native(x.dtype)
    if dtype != native(residual.dtype):
        dtype = arithmetic_for(x.format, residual.format).dtype
    return result_array(builder, x.shape, dtype, x.order, "sum_out")


def plan_moments(builder: Builder, axis: Any) -> Plan:
    x = required(builder, "x")
    sets, arithmetic = Sets(builder, x, Kind("moments", axis), NO_EXTRAS), arithmetic_for(x.format)
    views = {"x": sets.data(x, arithmetic)}
    statistics = sets.statistics(views, not x.size)
    if x.size:
        planning.plan_moments(builder, sets.norm(arithmetic, views))
    return builder.finish(*statistics, **sets.facts)


def plan_backward(builder: Builder, options: tuple[Any, ...]) -> Plan:
    """The results are dx, dweight, dbias, and the operands' gradients."""
    kind, eps, is_fixed, param_grads, operand_grads, extras = Kind(*options[0]), *options[1:]
    arrays, dy, x = builder.arrays, required(builder, "dy"), required(builder, "x")
    _check_eps(eps)
    if "var" in arrays and ("mean" in arrays) == (kind.name == "rms"):
        raise ValueError(
            f"stats must have {'no' if kind.name == 'rms' else 'a'} mean for {kind.name} norm"
        )
    try:
        sets = Sets(builder, x, kind, extras)
    except ValueError as error:
        if str(error).startswith(("mean", "var")):
            raise ValueError(f"stats do not fit: {error}") from None
        raise
    dtype = result_dtype(builder, x, extras.dtype)
    inputs: list[str] = [name for name in ("x", "dy", "add_to_dx") if name in arrays]
    for name in inputs:
        check_float(arrays[name].dtype, name)
        check_shape(arrays[name], name, x.shape, ", that of x")
    check_float(dtype, "dtype" if extras.dtype else "out")
    result = Result(builder, x.shape, dtype, x.order)
    dx = result.written
    arithmetic = arithmetic_for(x.format, dy.format, dx.format)
    views = {name: sets.data(in_order(builder, name, x.order), arithmetic) for name in inputs}
    views |= {"y": sets.data(dx, arithmetic), **sets.given(arithmetic)}
    if arithmetic == FLOAT64 and extras.steps and not is_fixed:
        # The forward's mean had more digits than `stats` holds, and the mask must be the forward's.
        views = {name: view for name, view in views.items() if not name.startswith("given")}
    operands = step_views(builder, extras.steps, dx, sets.axes.names, arithmetic)
    gradients = _operand_gradients(builder, extras, dx, dtype, operand_grads)
    operands |= {name: array.view(sets.axes.names) for name, array in gradients.items()}
    operands = {n: sets.of_data(v) for n, v in (operands | sets.axes.padding_mask()).items()}
    totals: list[ArrayInfo | None] = [None, None]
    if param_grads and arrays.keys() & {"weight", "bias"}:
        for position, name in enumerate(("weight", "bias")):
            total = sets.new_small(sets.parameter_axes, arithmetic, not x.size)
            views[f"d{name}"] = sets.small(total, sets.parameter_axes, name)
            totals[position] = total if name in arrays else None
    builder.guard("out", [*inputs, *_operand_names(builder)])
    if x.size:
        epilogue = epilogue_of(extras, operands, dx.format)
        norm_backward.plan_backward(
            builder, sets.norm(arithmetic, views, eps=eps, epilogue=epilogue), is_fixed
        )
    return builder.finish(result.finish(), *totals, *gradients.values(), **sets.facts)


def _operand_gradients(
    builder: Builder, extras: Extras, dx: ArrayInfo, dtype: np.dtype[Any], wanted: bool
) -> dict[str, ArrayInfo]:
    gradients, binary = {}, [(i, step) for i, step in enumerate(extras.steps) if step.operands]
    for used, (number, step) in enumerate(binary):
        if step.formula not in DIFFERENTIABLE:
            raise ValueError(
                f"post_ops has {step.formula}, but a backward pass differentiates only the unary"
                f" steps and {', '.join(DIFFERENTIABLE)}"
            )
        if wanted:
            name = f"for return_operand_grads, the operand of post_ops step {number}"
            check_shape(builder.arrays[f"operand{used}"], name, dx.shape)
            gradients[f"gradient{number}"] = builder.allocate(dx.shape, dtype, dx.order)
    return gradients
