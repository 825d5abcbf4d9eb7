"""Checks a norm's arguments, and describes the call to the planner."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from primnorm._api.axes import LANE, NamedAxes
from primnorm._api.extras import NO_EXTRAS, Extras, epilogue_of, step_views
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
from primnorm._planning.nest import View
from primnorm._planning.norm import Norm
from primnorm._planning.plan import ArrayInfo, Builder, Plan
from primnorm._runtime.dtypes import FLOAT64, Format, arithmetic_for
from primnorm._values.coerce import as_axes
from primnorm._values.steps import DIFFERENTIABLE


class Kind(NamedTuple):
    name: str  # layer, rms, batch, instance, group or moments
    where: Any  # the axes, or the layout
    groups: int = 0


class _Sets:
    """Which elements share statistics, and how parameters and statistics lie over the axes."""

    def __init__(self, builder: Builder, x: ArrayInfo, kind: Kind, extras: Extras) -> None:
        self.builder, self.kind = builder, kind
        self.is_by_channel = kind.name in ("batch", "instance", "group")
        layout = kind.where if self.is_by_channel else None
        self.axes = axes = NamedAxes(builder, x.shape, extras, layout, self.is_by_channel)
        if self.is_by_channel:
            self._arrange_channels()
        else:
            everything = tuple(range(len(x.shape)))
            numbers = as_axes(everything if kind.where is None else kind.where, len(x.shape))
            self.parameter_axes = [axes.names[number] for number in sorted(numbers)]
            self.statistic_axes = [a for a in axes.names if a not in self.parameter_axes]
        self.true = {"c": 1, **axes.true_sizes.settle(), "group": kind.groups}
        self.parameter_shape = tuple(self.true[axis] for axis in self.parameter_axes)
        self.statistic_shape = tuple(self.true[axis] for axis in self.statistic_axes)
        reduced = (a for a in axes.names if a != LANE and a not in self.statistic_axes)
        self.count = math.prod(self.true[axis] for axis in reduced) // (kind.groups or 1)
        for name in ("weight", "bias"):
            if array := builder.arrays.get(name):
                check_shape(array, name, self.parameter_shape, f" for x of shape {x.shape}")
        for name in ("mean", "var"):
            if array := builder.arrays.get(name):
                check_shape(array, name, self.statistic_shape, f" for x of shape {x.shape}")

    def _arrange_channels(self) -> None:
        axes, (name, _, groups) = self.axes, self.kind
        batch = ["n"] if "n" in axes.sizes and name != "batch" else []
        self.parameter_axes, self.statistic_axes = (
            ["c"],
            [*batch, "group" if name == "group" else "c"],
        )
        for parameter in ("weight", "bias", *(("mean", "var") if name != "group" else ())):
            array = self.builder.arrays.get(parameter)
            if axes.block and array and array.shape:
                source = f"{parameter} of shape {array.shape}"
                axes.true_sizes.state("c", array.shape[-1], source)
        if name == "group" and (groups < 1 or axes.channels % groups):
            raise ValueError(
                f"groups must be a positive divisor of the {axes.channels} channels; got {groups}"
            )

    @property
    def _group_size(self) -> int:
        return self.axes.channels // self.kind.groups

    def _grouped(self, view: View) -> View:
        return view.split("c", "group", "member", self._group_size) if self.kind.groups else view

    def data(self, array: ArrayInfo, loaded: Format | None = None) -> View:
        return self.of_data(array.view(self.axes.names, loaded))

    def of_data(self, view: View) -> View:
        return view if self.axes.block else self._grouped(view)

    def small(self, array: ArrayInfo, axes: list[str], name: str) -> View:
        """A view of parameters or statistics."""
        if not self.kind.groups:
            return self.axes.place(array, axes, name)
        view = self._grouped(array.view(axes))
        return view.but(strides={axis: step for axis, step in view.strides.items() if axis != "c"})

    def new_small(self, axes: list[str], stored: Format, zeroed: bool) -> ArrayInfo:
        """With room for padded channels, which the caller then cuts off."""
        sizes = self.true if self.kind.groups else {**self.true, "c": self.axes.room}
        return self.builder.allocate([sizes[axis] for axis in axes], stored.dtype, zeroed=zeroed)

    @property
    def facts(self) -> dict[str, Any]:
        is_padded = self.axes.block and not self.kind.groups and self.true["c"] < self.axes.room
        return {"count": self.count, "channels": self.true["c"] if is_padded else None}

    def given(self, arithmetic: Format) -> dict[str, View]:
        arrays, views = self.builder.arrays, dict[str, View]()
        for name in ("weight", "bias"):
            if name in arrays:
                views[name] = self.small(arrays[name], self.parameter_axes, name).but(
                    loaded=arithmetic
                )
        for name in ("mean", "var"):
            if name in arrays:
                views[f"given_{name}"] = self.small(arrays[name], self.statistic_axes, name)
        return views

    def norm(self, arithmetic: Format, views: dict[str, View], **more: Any) -> Norm:
        sizes, members, blocks = dict(self.axes.sizes), {}, tuple[str, ...]()
        per_channel = self.is_by_channel
        if self.kind.groups:
            members = {"member": self._group_size}
            if self.axes.block:
                blocks = "c", LANE
            else:
                sizes.pop("c", None)
                sizes |= {"group": self.kind.groups, **members}
                if self.count == self._group_size:  # no pixels: tables would be as large as x
                    per_channel, members = False, {}
        lanes = [LANE] if self.axes.block and not blocks else []
        kept = {a: sizes.get(a, self.true.get(a, 1)) for a in (*self.statistic_axes, *lanes)}
        centered = self.kind.name != "rms"
        return Norm(
            sizes,
            kept,
            members,
            self.count,
            arithmetic,
            views,
            per_channel,
            centered,
            channel_blocks=blocks,
            **more,
        )

    def statistics(self, views: dict[str, View], is_empty: bool) -> list[ArrayInfo | None]:
        """Make room for computed statistics."""
        results: list[ArrayInfo | None] = [None] if self.kind.name == "rms" else []
        for name in ("mean", "var")[len(results) :]:
            results.append(array := self.new_small(self.statistic_axes, FLOAT64, is_empty))
            views[name] = self.small(array, self.statistic_axes, name)
        return results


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
    sets = _Sets(builder, x, kind, extras)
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
        planning.plan_forward(builder, sets.norm(arithmetic, views, eps=eps, epilogue=epilogue))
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
    sets, arithmetic = _Sets(builder, x, Kind("moments", axis), NO_EXTRAS), arithmetic_for(x.format)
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
        sets = _Sets(builder, x, kind, extras)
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
        planning.plan_backward(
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
