"""Checks a pool's arguments, and describes the call to the planner."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from primnorm._api.axes import NamedAxes
from primnorm._api.extras import Extras, epilogue_of, step_views
from primnorm._api.geometry import Geometry, taps_dtype
from primnorm._api.results import Result, check_shape, in_order, required, result_dtype
from primnorm._planning import pool as planning
from primnorm._planning.elementwise import Epilogue
from primnorm._planning.max_pool_backward import plan_max_backward
from primnorm._planning.plan import Builder, Plan
from primnorm._planning.pool import Pool
from primnorm._runtime.dtypes import arithmetic_for
from primnorm._values.layout import TrueSizes

LARGEST_DIVISOR = 1 << 47


class _Windowed:
    """An input's shape with its axes named and its windows laid over them."""

    def __init__(
        self,
        builder: Builder,
        shape: tuple[int, ...],
        geometry: Geometry,
        layout: Any,
        extras: Extras,
    ) -> None:
        if layout is None:
            geometry.check_default_layout(shape)
        self.axes = axes = NamedAxes(builder, shape, extras, layout, is_pooled=True)
        self.padding = axes.padding_mask()
        self.windows = geometry.windows({axis: axes.sizes[axis] for axis in axes.spatial})
        self.sizes = {axis: size for axis, size in axes.sizes.items() if axis not in self.windows}
        self.shape = [
            self.sizes[a] if a in self.sizes else self.windows[a].outputs for a in axes.names
        ]
        pooled = TrueSizes()
        for axis, windows in self.windows.items():
            pooled.state(axis, windows.outputs, f"the result of shape {tuple(self.shape)}")
        axes.dst.state_sizes(pooled)
        self.taps = math.prod(each.taps for each in self.windows.values())


def _check_divisor(divisor: int | None) -> None:
    if divisor is not None and not 0 < divisor < LARGEST_DIVISOR:
        raise ValueError(f"divisor must be positive and below 2**47; got {divisor}")


def plan_forward(builder: Builder, options: tuple[Any, ...]) -> Plan:
    """The results are y, and the indices or taps."""
    reduction, geometry, layout, divisor, position, extras = options
    x = required(builder, "x")
    _check_divisor(divisor)
    windowed = _Windowed(builder, x.shape, geometry, layout, extras)
    axes, is_fractional = windowed.axes, bool(reduction == "sum" or extras.src or extras.steps)
    if set(axes.src.dimensions) & set(windowed.windows) and any(
        builder.arrays[name].shape for name in ("src_scale", "src_zero")
    ):
        raise ValueError(
            f"a pool's src_quant may vary over n and c only; got axis={extras.src.axis!r}"
        )
    dtype = result_dtype(builder, x, extras.dtype, is_fractional, extras.dst is not None)
    result = Result(builder, windowed.shape, dtype, x.order)
    y, positions = result.written, None
    arithmetic = arithmetic_for(x.format, y.format)
    views = {"x": x.view(axes.names), "y": y.view(axes.names, arithmetic)}
    views |= axes.src.views(x.format, arithmetic, axes.place)
    if position:
        if position == "taps" and windowed.taps > 1 << 32:
            raise ValueError(
                f"return_taps needs a kernel of at most 2**32 taps; got {windowed.taps}"
            )
        kind = np.dtype(np.int64) if position == "indices" else taps_dtype(windowed.taps)
        positions = builder.allocate(y.shape, kind, x.order)
        views["y_position"] = positions.view(axes.names)
    operands = step_views(builder, extras.steps, y, axes.names, arithmetic)
    operands |= axes.dst.views(y.format, arithmetic, axes.place, reciprocal=True) | windowed.padding
    builder.guard("out")
    if y.size:
        epilogue = epilogue_of(extras, operands, y.format)
        pool = Pool(
            windowed.sizes,
            windowed.windows,
            views,
            reduction,
            arithmetic,
            divisor,
            position,
            epilogue,
        )
        planning.plan_forward(builder, pool)
    return builder.finish(result.finish(), positions)


def plan_backward(builder: Builder, options: tuple[Any, ...]) -> Plan:
    """The facts say what tally to expect, and how many positions a window or plane has."""
    reduction, geometry, layout, divisor, shape, anywhere, extras = options
    dy = required(builder, "dy")
    x = None if shape is not None else required(builder, "x")
    shape = x.shape if x else shape
    if not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError(f"x must be an array or its shape; got {shape}")
    _check_divisor(divisor)
    if len(dy.shape) != len(shape):
        raise ValueError(
            f"dy has shape {dy.shape}, but must have as many axes as x, of shape {shape}"
        )
    if geometry is None:  # adaptive, to the size of dy
        if 0 in (size := _spatial_shape(builder, dy.shape, shape, layout, extras)):
            raise ValueError(f"dy has shape {dy.shape}, but its spatial axes cannot be empty")
        geometry = Geometry(size, is_adaptive=True)
    windowed = _Windowed(builder, shape, geometry, layout, extras)
    check_shape(dy, "dy", windowed.shape, ", that of the pool's result")
    order, names = (x or dy).order, windowed.axes.names
    given = _given_positions(builder, dy.shape)
    if reduction == "max" and not (given or x):
        raise ValueError(
            "x must be the array itself, not its shape, unless indices or taps are given"
        )
    result = Result(
        builder, shape, result_dtype(builder, dy, extras.dtype, reduction == "sum"), order
    )
    dx = result.written
    arithmetic = arithmetic_for(dy.format, dx.format)
    views = {"y": dx.view(names, arithmetic)}
    views["x" if reduction == "sum" else "dy"] = in_order(builder, "dy", order).view(names)
    position = given or ("indices" if geometry.is_adaptive else "taps")
    if given:
        views["position"] = in_order(builder, given, order).view(names)
    elif x and reduction == "max":
        views["x"] = x.view(names)
    builder.guard("out", unread=["x"] if given or reduction == "sum" else [])
    epilogue = Epilogue(views=windowed.padding)
    pool = Pool(
        windowed.sizes, windowed.windows, views, reduction, arithmetic, divisor, None, epilogue
    )
    tallies = True
    if dx.size and reduction == "sum":
        planning.plan_average_backward(builder, pool)
    elif dx.size:
        pool.position = position  # type: ignore[assignment]
        tallies = plan_max_backward(builder, pool, anywhere)
    is_counted = reduction == "max" and position == "indices" and dx.size
    tally = dy.size // windowed.axes.room * windowed.axes.channels if is_counted else 0
    plane = math.prod(each.inputs for each in windowed.windows.values())
    return builder.finish(
        result.finish(),
        tallies=tallies,
        tally=tally,
        positions=plane if is_counted else windowed.taps,
    )


def _spatial_shape(
    builder: Builder, dy: tuple[int, ...], x: tuple[int, ...], layout: Any, extras: Extras
) -> tuple[int, ...]:
    axes = NamedAxes(builder, x, extras, layout)
    return tuple(size for axis, size in zip(axes.names, dy, strict=True) if axis in axes.spatial)


def _given_positions(builder: Builder, shape: tuple[int, ...]) -> str | None:
    names = [name for name in ("indices", "taps") if name in builder.arrays]
    if len(names) > 1:
        raise ValueError("give indices or taps, not both")
    for name in names:
        array = builder.arrays[name]
        if array.dtype.kind not in "iu":
            raise TypeError(f"{name} must hold integers; got dtype {array.dtype}")
        check_shape(array, name, shape, ", that of dy")
    return names[0] if names else None
