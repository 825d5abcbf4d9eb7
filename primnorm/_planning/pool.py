"""Plans for pooling's forward pass, and for average pooling's backward pass, which is one too."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Literal

from primnorm._planning import windows as axis_windows
from primnorm._planning.elementwise import Epilogue
from primnorm._planning.nest import View
from primnorm._planning.plan import Builder
from primnorm._planning.pool_grid import Axes
from primnorm._planning.pool_method import (
    Ending,
    Method,
    Positions,
    Views,
    choose_passes,
    summed_in_a_row,
)
from primnorm._planning.pool_rounds import has_dense_rows, run_rounds
from primnorm._planning.windows import Sliding, Windows, blocks_of
from primnorm._runtime import dtypes
from primnorm._runtime.dtypes import FLOAT32, FLOAT64, Format

FLOAT32_DEPTH = 64  # additions in a row that keep an average's accuracy


@dataclass
class Pool:
    """A checked call, over named axes."""

    sizes: dict[str, int]  # of the axes that are not pooled
    windows: dict[str, Windows]  # in the array's order
    views: Views
    reduction: Literal["max", "sum"]
    arithmetic: Format
    divisor: int | None = None
    position: Literal["indices", "taps"] | None = None
    epilogue: Epilogue = field(default_factory=Epilogue)

    def positions(self) -> Positions | None:
        if self.position is None:
            return None
        in_input, units, unit = self.position == "indices", {}, 1
        for axis, each in reversed(self.windows.items()):
            units[axis] = unit
            unit *= each.inputs if in_input else each.taps
        # Sliding passes also count through padding, and halve the type's range to mark it.
        padded = sum(units[a] * each.taps * each.step for a, each in self.windows.items())
        return Positions(dtypes.INT32 if unit + padded < 1 << 29 else dtypes.INT64, units, in_input)

    def axes(self, source: View) -> Axes:
        views = [*self.views.values(), *self.epilogue.views.values()]
        return Axes.arrange(self.sizes, self.windows, source, views)


def plan_forward(builder: Builder, pool: Pool) -> None:
    x, positions = pool.views["x"], pool.positions()
    axes, positions = _with_global_axes_merged(pool.axes(x), x, positions)
    if _has_keys(pool):
        nans, key = x.stored.nans, dtypes.signed(x.stored.bits)
        x, y = (pool.views[name].but(stored=key, loaded=None) for name in "xy")
        method, ending = Method("max", key, to_key=nans), Ending({"y": y}, from_key=nans)
    elif pool.reduction == "max":
        method = Method("max", x.stored.in_registers, positions)
        quotient = pool.arithmetic if "src_scale" in pool.views else None
        ending = Ending({}, quotient)
    else:
        method, ending = _averaging(builder, pool, axes)
    moved = _bytes(axes, x, "inputs") + _bytes(axes, pool.views.get("y", x), "outputs")
    ending = replace(
        ending,
        views={**{name: view for name, view in pool.views.items() if name != "x"}, **ending.views},
        epilogue=pool.epilogue,
        stream=builder.target.is_beyond_cache(moved),
    )
    run_rounds(builder, axes, method, {"x": x}, ending)


def _has_keys(pool: Pool) -> bool:
    """Whether it only picks among small floats, which then need not be widened."""
    x, views = pool.views["x"].stored, {*pool.views, *pool.epilogue.views} - {"is_real"}
    is_plain = pool.reduction == "max" and views == {"x", "y"} and not pool.epilogue.steps
    return is_plain and x.is_float and x.bits < 32 and x == x.native == pool.views["y"].stored


def plan_average_backward(builder: Builder, pool: Pool) -> None:
    """dx is the sum, over the windows that hold an element, of dy over the window's divisor."""
    dy, dx = pool.views["x"], pool.views["y"]
    transposed = {axis: each.transposed() for axis, each in pool.windows.items()}
    for axis, each in pool.windows.items():
        if isinstance(each, Sliding) and each.is_global:  # dy only has to be broadcast
            transposed[axis] = blocks_of(each.inputs, 1)
            dy = dy.but(strides={**dy.strides, axis: 0})
    lengths = {axis: replace(each, inputs=each.outputs) for axis, each in transposed.items()}
    axes = replace(pool, windows=lengths).axes(dx)
    axes = replace(axes, windows={axis: transposed[axis] for axis in axes.windows})
    constant, divided_by = _divisors(pool.windows, pool.divisor)
    accumulator = _float_accumulator(builder, axes, dy, pool.arithmetic)
    moved = _bytes(axes, dy, "inputs") + _bytes(axes, dx, "outputs")
    views = {"y": dx, **_division(builder, axes, constant, accumulator)}
    stream = builder.target.is_beyond_cache(moved)
    ending = Ending(views, accumulator, epilogue=pool.epilogue, stream=stream)
    run_rounds(builder, axes, Method("sum", accumulator), {"x": dy}, ending, divided_by)


def _bytes(axes: Axes, view: View, side: str) -> int:
    spatial = math.prod(getattr(each, side) for each in axes.windows.values())
    return int(math.prod(axes.planes.values()) * spatial * axes.channels * view.stored.size)


def _with_global_axes_merged(
    axes: Axes, x: View, positions: Positions | None
) -> tuple[Axes, Positions | None]:
    windows, units = dict(axes.windows), dict(positions.units) if positions else {}
    for outer, inner in zip(list(windows), list(windows)[1:], strict=False):
        a, b = windows[outer], axes.windows[inner]
        if not (isinstance(a, Sliding) and isinstance(b, Sliding) and a.is_global and b.is_global):
            continue
        if (
            x.stride(outer) == x.stride(inner) * b.inputs
            and units.get(outer, 0) == units.get(inner, 0) * b.inputs
        ):
            windows[inner] = axis_windows.merged(a, b)
            del windows[outer]
            units.pop(outer, None)
    return replace(axes, windows=windows), positions and positions._replace(units=units)


def _divisors(windows: dict[str, Windows], divisor: int | None) -> tuple[int, dict[str, Windows]]:
    """A constant, and the axes along which a further factor varies."""
    if divisor is not None:
        return divisor, {}
    uniform = {axis: each.uniform_divisor() for axis, each in windows.items()}
    varying = {axis: windows[axis] for axis, factor in uniform.items() if factor is None}
    return math.prod(factor or 1 for factor in uniform.values()), varying


def _division(builder: Builder, axes: Axes, divisor: float, stored: Format) -> Views:
    is_power_of_two = math.frexp(divisor)[0] == 0.5
    if is_power_of_two and stored.is_float and not axes.is_small:
        return {"inverse_divisor": builder.constant(1 / divisor, stored)}
    return {"divisor": builder.constant(divisor, stored)}


def _float_accumulator(builder: Builder, axes: Axes, x: View, arithmetic: Format) -> Format:
    passes = choose_passes(builder.target, axes, 4, has_dense_rows(axes, x))
    return FLOAT64 if summed_in_a_row(builder.target, axes, passes) > FLOAT32_DEPTH else arithmetic


def _averaging(builder: Builder, pool: Pool, axes: Axes) -> tuple[Method, Ending]:
    x, y = pool.views["x"].stored, pool.views["y"].stored
    constant, divided_by = _divisors(axes.windows, pool.divisor)
    prescale, quotient = None, None
    if x.is_float:
        accumulator = quotient = _float_accumulator(builder, axes, pool.views["x"], pool.arithmetic)
        if x.limits[1] > 1e-3 * accumulator.limits[1]:
            taps = math.prod(min(each.taps, each.inputs) for each in axes.windows.values())
            prescale = 1 / FLOAT32_DEPTH if taps <= FLOAT32_DEPTH else 2.0**-20
            prescale = prescale if accumulator == FLOAT32 else None
    else:
        # Integer sums are exact, and so is a quotient's rounding while the sum has a bit to spare.
        taps = math.prod(min(each.taps, each.inputs) for each in axes.windows.values())
        largest = taps * max(map(abs, x.limits))
        accumulator = (
            dtypes.INT16 if largest < 1 << 15 else dtypes.INT32 if largest < 1 << 31 else FLOAT64
        )
        quotient = pool.arithmetic if max(largest, constant) < 1 << 22 else FLOAT64
        is_unscaled = not (
            pool.epilogue.steps
            or {"src_scale", "dst_reciprocal", "dst_scale"} & {*pool.views, *pool.epilogue.views}
        )
        if largest >= 1 << 52 and is_unscaled and not y.is_float:
            accumulator, quotient = dtypes.INT128, None
    views = _division(builder, axes, constant * (prescale or 1), quotient or dtypes.INT64)
    counted = {
        a: w for a, w in axes.windows.items() if "src_zero" in pool.views and not w.is_identity
    }
    return Method("sum", accumulator, None, prescale), Ending(views, quotient, divided_by, counted)
