"""Checks a reorder's arguments, and describes the call to the planner."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from primnorm._api.extras import Extras, Quantization
from primnorm._api.results import result_array, result_dtype
from primnorm._planning.arrays import ArrayInfo
from primnorm._planning.nest import View
from primnorm._planning.pieces import Digits
from primnorm._planning.plan import Builder, Plan
from primnorm._planning.reorder import plan_reorder
from primnorm._planning.reorder_moves import Reorder
from primnorm._runtime.dtypes import FLOAT32, FLOAT64, unsigned
from primnorm._values.coerce import as_axes
from primnorm._values.layout import Layout, TrueSizes, as_layout


class Options(NamedTuple):
    extras: Extras
    src: Any = None
    dst: Any = None
    axes: Any = None  # of a transposition; True reverses them
    keeps_order: bool = False  # a new result has the input's memory order
    beta: float = 0.0
    saturate: bool = False
    scale_adjust: float = 1.0
    name: str = "x"  # of the input, for messages


class _Side(NamedTuple):
    """The dimension of each of an array's outer axes, and its layout if it has one."""

    dimensions: Sequence[str]
    layout: Layout | None = None

    @property
    def tag(self) -> str:
        return self.layout.tag if self.layout else "".join(self.dimensions)

    def shape(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return (
            self.layout._shape(sizes) if self.layout else tuple(sizes[d] for d in self.dimensions)
        )

    def block(self, dimension: str) -> int:
        return self.layout._block(dimension) if self.layout else 1

    def digits(self, strides: tuple[int, ...]) -> dict[str, Digits]:
        if self.layout:
            return {d: self.layout._digits(d, strides) for d in self.dimensions}
        return {d: [(1, stride)] for d, stride in zip(self.dimensions, strides, strict=True)}


def _sides(
    builder: Builder, x: ArrayInfo, options: Options, sizes: TrueSizes
) -> tuple[_Side, _Side]:
    if options.src is not None:
        src = as_layout(options.src, "src")
        dst = src if options.dst is None else as_layout(options.dst, "dst")
        if set(src._letters) != set(dst._letters):
            raise ValueError(f"src {src.tag!r} and dst {dst.tag!r} must have the same letters")
        out = builder.arrays.get("out")
        sizes.read(src, options.name, x.shape)
        sizes.read(dst, "out", out and out.shape)
        return _Side(src._letters, src), _Side(dst._letters, dst)
    if options.dst is not None:
        raise ValueError(f"dst={options.dst!r} needs src, the layout that x has now")
    names = [f"axis {number} " for number in range(len(x.shape))]
    for name, size in zip(names, x.shape, strict=True):
        sizes.state(name, size, f"{options.name} of shape {x.shape}")
    if options.axes is None or options.axes is True:
        return _Side(names), _Side(names[:: -1 if options.axes else 1])
    if len(axes := as_axes(options.axes, len(names), "axes")) != len(names):
        raise ValueError(f"axes must name all {len(names)} axes of x; got {options.axes}")
    return _Side(names), _Side([names[axis] for axis in axes])


def plan(builder: Builder, arguments: tuple[Any, ...]) -> Plan:
    """The facts have the dimensions' true sizes."""
    options, x, true_sizes = Options(*arguments), builder.arrays["x_bits"], TrueSizes()
    extras = options.extras
    if options.beta and "out" not in builder.arrays:
        raise ValueError(f"beta={options.beta} needs out, whose contents it scales")
    src, dst = _sides(builder, x, options, true_sizes)
    is_blocked = bool(src.layout and src.layout._blocks)
    quantizations = [
        Quantization(
            builder,
            side,
            kind,
            src.dimensions,
            is_blocked,
            src.layout is not None,
            options.keeps_order,
        )
        for side, kind in (("src", extras.src), ("dst", extras.dst))
    ]
    for quantization in quantizations:
        quantization.state_sizes(true_sizes)
    sizes = true_sizes.settle()
    dtype = result_dtype(builder, x, extras.dtype, extras.src is not None, extras.dst is not None)
    y = result_array(builder, dst.shape(sizes), dtype, x.order if options.keeps_order else None)
    digits: dict[str, Any] = {"x": src.digits(x.strides), "y": dst.digits(y.strides)}
    padded = {d: -(-size // dst.block(d)) * dst.block(d) for d, size in sizes.items()}
    reorder = Reorder(dict(sizes), padded, {}, digits, False, src.tag != dst.tag)
    reorder.is_aligned = y.is_aligned
    reorder.saturate = y.format.is_float and (options.saturate or extras.dst is not None)
    if extras.src or extras.dst or options.beta or options.scale_adjust != 1:
        _add_arithmetic(builder, reorder, x, y, options, quantizations)
    elif x.format.native != y.format.native or reorder.saturate:
        reorder.views = {n: a.view((), a.format.in_registers) for n, a in (("x", x), ("y", y))}
    else:
        _move_as_bits(reorder, x, y)
    builder.guard("out", [] if reorder.permutes else ["x_bits"])
    if y.nbytes:
        plan_reorder(builder, reorder)
    return builder.finish(y, sizes=sizes)


def _move_as_bits(reorder: Reorder, x: ArrayInfo, y: ArrayInfo) -> None:
    """Move elements as integers; several each, if they are of no size that a register has."""
    unit = unsigned(x.format.bits)
    for name, array in (("x", x), ("y", y)):
        reorder.views[name] = array.view((), unit).but(
            stored=unit._replace(swapped=array.format.swapped)
        )
        reorder.digits[name] = {**reorder.digits[name], "unit ": [(1, unit.size)]}
    reorder.sizes["unit "] = reorder.padded["unit "] = x.dtype.itemsize // unit.size
    reorder.is_pure = x.format.swapped == y.format.swapped


def _add_arithmetic(
    builder: Builder,
    reorder: Reorder,
    x: ArrayInfo,
    y: ArrayInfo,
    options: Options,
    quantizations: list[Quantization],
) -> None:
    arithmetic = FLOAT64 if 64 in (x.format.bits, y.format.bits) else FLOAT32

    def place(array: ArrayInfo, dimensions: Sequence[str], name: str) -> View:
        # Even with one element now it counts as varying, so that no shape needs another kernel.
        if quantizations[name.startswith("dst")].dimensions:
            reorder.digits[name] = _Side(dimensions).digits(array.strides)
        return array.view(())

    views = reorder.views = {"x": x.view((), arithmetic), "y": y.view((), arithmetic)}
    for quantization, array in zip(quantizations, (x, y), strict=True):
        views |= quantization.views(array.format, arithmetic, place)
    if options.beta:
        views["beta"] = builder.constant(options.beta, arithmetic)
    if options.scale_adjust != 1:
        views["scale_adjust"] = builder.constant(options.scale_adjust, arithmetic)
