"""Checks a reorder's arguments, and describes the call to the planner."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from primnorm._args.coerce import as_axes
from primnorm._args.layout import Layout, TrueSizes, as_layout
from primnorm._args.results import required, result_array, result_dtype
from primnorm._args.scales import Place, Scales
from primnorm._fusion.arguments import (
    NO_FUSION,
    Fusion,
    broadcast_operands,
    needs_float64,
    post_op_records,
)
from primnorm._fusion.epilogue import Epilogue, Source
from primnorm._plan.arrays import ArrayInfo
from primnorm._plan.builder import Builder
from primnorm._plan.sizes import Size, key_of, round_up
from primnorm._plan.views import View, views_in
from primnorm._reorder.kernels.convert import Convert
from primnorm._reorder.pieces import Digits
from primnorm._simd.formats import FLOAT8_E8M0FNU, FLOAT64, Format, conversion_arithmetic, unsigned
from primnorm._simd.spec import IF_OUT_OF_PLACE

REVERSED = "reversed"  # the axes of a plain transposition
_UNIT = "unit "  # the dimension within an element that moves as several integers


@dataclass(frozen=True)
class ReorderProblem:
    """A checked call, over named dimensions."""

    sizes: dict[str, Size]
    padded: dict[str, Size]  # the sizes that the result has room for
    conversion: Convert  # its views have no strides yet
    digits: dict[View, Mapping[str, Digits]]  # of the views that vary, by dimension
    is_pure: bool  # bits move unchanged
    permutes: bool  # whether other shapes may need a transposition
    misalignment: Size = 1  # of the result, from the start of a cache line
    arrays: dict[View, ArrayInfo] = field(default_factory=dict)  # behind views of small operands

    @property
    def narrows(self) -> bool:
        x, y = self.conversion.source.x, self.conversion.epilogue.y
        return y.stored.size < x.stored.size and self.conversion.beta is None


@dataclass(eq=False)
class ReorderOptions:
    dtype: Any = None
    src: Layout | str | None = None
    dst: Layout | str | None = None
    axes: tuple[int, ...] | str | None = None  # of a transposition
    fusion: Fusion = NO_FUSION
    beta: float = 0.0
    saturate: bool = False
    keeps_order: bool = False  # a new result has the input's memory order
    scale_adjust: float = 1.0
    # As in `fake_quantize`: what `fusion.dst` quantizes to, before it dequantizes again.
    through: Format | None = None


class Checked(NamedTuple):
    problem: ReorderProblem
    y: ArrayInfo
    true_sizes: dict[str, Size]


class _Side(NamedTuple):
    """The dimension of each of an array's outer axes, and its layout if it has one."""

    dimensions: Sequence[str]
    layout: Layout | None = None

    @property
    def tag(self) -> str:
        return self.layout.tag if self.layout else "".join(self.dimensions)

    def shape(self, sizes: Mapping[str, Size]) -> tuple[Size, ...]:
        if self.layout:
            return self.layout._shape(sizes)
        return tuple(sizes[dimension] for dimension in self.dimensions)

    def block(self, dimension: str) -> int:
        return self.layout._block(dimension) if self.layout else 1

    def digits(self, strides: tuple[Size, ...]) -> dict[str, Digits]:
        if self.layout:
            return {d: self.layout._digits(d, strides) for d in self.dimensions}
        return {d: [(1, stride)] for d, stride in zip(self.dimensions, strides, strict=True)}


class _Operands:
    """Views of scales and of post-ops' operands, and how each varies along the dimensions.

    Even with one element now an array counts as varying, so that no shape needs another kernel.
    """

    def __init__(self, result_dimensions: Sequence[str]) -> None:
        self._result_dimensions = result_dimensions
        self._digits: dict[Any, Mapping[str, Digits]] = {}  # by address
        self._repeatable: dict[Any, ArrayInfo] = {}

    def placing(self, scales: Scales) -> Place:
        def place(array: ArrayInfo, dimensions: Sequence[str], _: str) -> View:
            self._digits[array.address.key] = {
                d: [(scales.blocks[d], stride), (1, 0)] if d in scales.blocks else [(1, stride)]
                for d, stride in zip(dimensions, array.strides, strict=True)
            }
            self._repeatable[array.address.key] = array
            return array.view(()).but(access="any" if scales.dimensions else "uniform")

        return place

    def of_post_op(self, array: ArrayInfo, loaded: Format) -> View:
        strides = array.view(self._result_dimensions).strides
        self._digits[array.address.key] = {d: [(1, stride)] for d, stride in strides.items()}
        if len(strides) == 1:
            self._repeatable[array.address.key] = array
        return array.view((), loaded).but(access="any" if array.shape else "uniform")

    def of(
        self, conversion: Convert
    ) -> tuple[dict[View, Mapping[str, Digits]], dict[View, ArrayInfo]]:
        """The digits of its views, and the arrays behind those that a plan may repeat."""
        keys = {view: key_of(view.address) for view in views_in(conversion)}
        return (
            {view: self._digits[key] for view, key in keys.items() if key in self._digits},
            {view: self._repeatable[key] for view, key in keys.items() if key in self._repeatable},
        )


def _sides(
    builder: Builder, name: str, options: ReorderOptions, sizes: TrueSizes
) -> tuple[_Side, _Side]:
    x = builder.arrays[name]
    if options.src is not None:
        src = as_layout(options.src, "src")
        dst = src if options.dst is None else as_layout(options.dst, "dst")
        if set(src._letters) != set(dst._letters):
            raise ValueError(f"src {src.tag!r} and dst {dst.tag!r} must have the same letters")
        out = builder.arrays.get("out")
        sizes.read(src, name, x.shape)
        sizes.read(dst, "out", out.shape if out else None)
        return _Side(src._letters, src), _Side(dst._letters, dst)
    if options.dst is not None:
        raise ValueError(f"dst={options.dst!r} needs src, the layout that x has now")
    names = [f"axis {number} " for number in range(len(x.shape))]
    for dimension, size in zip(names, x.shape, strict=True):
        sizes.state(dimension, size, f"{name} of shape {x.shape}")
    if not isinstance(options.axes, tuple):
        return _Side(names), _Side(names[::-1] if options.axes == REVERSED else names)
    if len(axes := as_axes(options.axes, len(names), "axes")) != len(names):
        raise ValueError(f"axes must name all {len(names)} axes of x; got {options.axes}")
    return _Side(names), _Side([names[axis] for axis in axes])


def check(builder: Builder, name: str, options: ReorderOptions, dtype: Any) -> Checked:
    """`name` is the input's."""
    x, true_sizes, fusion = required(builder, name), TrueSizes(), options.fusion
    if options.beta and "out" not in builder.arrays:
        raise ValueError(f"beta={options.beta} needs out, whose contents it scales")
    src, dst = _sides(builder, name, options, true_sizes)
    if fusion.post_ops and dst.layout and dst.layout._blocks:
        raise ValueError(f"with post_ops the result cannot be blocked, as dst {dst.tag!r} is")
    is_blocked, has_letters = bool(src.layout and src.layout._blocks), src.layout is not None
    both_scales = [
        Scales(builder, side, kind, src.dimensions, is_blocked, has_letters, options.keeps_order)
        for side, kind in (("src", fusion.src), ("dst", fusion.dst))
    ]
    for scales in both_scales:
        scales.state_sizes(true_sizes)

    def is_fixed(d: str, size: Size) -> Size:
        """Only whole blocks of scales make loops that serve any size."""
        is_ragged = any(size % scales.blocks.get(d, 1) != 0 for scales in both_scales)
        return src.block(d) > 1 or dst.block(d) > 1 or is_ragged or size == 1

    sizes = {d: int(n) if is_fixed(d, n) else n for d, n in true_sizes.settle().items()}
    x = x.shaped(src.shape(sizes))
    is_quantized = fusion.dst is not None and not options.through
    is_fractional = bool(fusion.src or fusion.post_ops or options.through)
    dtype = result_dtype(builder, x, dtype, is_fractional, is_quantized, fusion.dst)
    y = result_array(builder, dst.shape(sizes), dtype, x.order if options.keeps_order else None)
    permutes = src.tag != dst.tag
    if not permutes:
        builder.allow_in_place("out", [name])
    padded = {d: round_up(size, dst.block(d)) for d, size in sizes.items()}
    saturate = y.format.is_float and (options.saturate or fusion.dst is not None)
    has_arithmetic = fusion != NO_FUSION or options.beta or options.scale_adjust != 1
    ends = src.digits(x.strides), dst.digits(y.strides)
    if not (has_arithmetic or saturate) and x.format.native == y.format.native:
        return Checked(moving_bits(x, y, sizes, padded, *ends, permutes), y, sizes)

    if y.format == FLOAT8_E8M0FNU:
        raise TypeError(f"{name} has dtype {x.dtype}, which can only be moved or converted from")
    codes = both_scales[1].codes_in(options.through or y.format, "the result")
    quantized = both_scales[0].codes_in(x.format, name), codes
    arithmetic = conversion_arithmetic(
        x.format, codes, y.format, bool(fusion.post_ops or options.beta)
    )
    if needs_float64(builder, fusion):
        arithmetic = FLOAT64
    x_view, y_view = (
        a.view((), arithmetic if has_arithmetic else a.format.in_registers) for a in (x, y)
    )
    is_beta_exact = _accumulates_long_integers(x.format, y.format, options)
    if x.format.is_long_integer and not fusion.src and (is_beta_exact or not options.beta):
        x_view = x_view.but(loaded=x.format.native)  # the epilogue rounds it, if it has to
    operands = _Operands(dst.dimensions)
    sides = [
        scales.views(stored, arithmetic, sizes.__getitem__, operands.placing(scales))
        for scales, stored in zip(both_scales, quantized, strict=True)
    ]
    broadcast_operands(builder, fusion, y)
    conversion = Convert(
        source=Source(
            x=x_view,
            scale=sides[0].scale,
            zero_point=sides[0].zero_point,
            has_zero_scale=both_scales[0].has_zero,
        ),
        epilogue=Epilogue(
            y=y_view,
            post_ops=post_op_records(
                builder,
                fusion,
                arithmetic,
                operands.of_post_op,
                x.format if is_beta_exact or not options.beta else None,
                y.format,
            ),
            scale=sides[1].scale,
            zero_point=sides[1].zero_point,
            scale_adjust=None
            if options.scale_adjust == 1
            else builder.constant(options.scale_adjust, arithmetic),
            has_zero_scale=both_scales[1].has_zero,
            through=codes if options.through or codes.native != y.format.native else None,
            dequantizes=options.through is not None,
            saturate=saturate,
        ),
        beta=builder.constant(options.beta, arithmetic) if options.beta else None,
        is_beta_exact=is_beta_exact,
        may_repeat=False if options.beta else IF_OUT_OF_PLACE,
    )
    digits, arrays = operands.of(conversion)
    digits |= {x_view: ends[0], y_view: ends[1]}
    problem = ReorderProblem(sizes, padded, conversion, digits, False, permutes, arrays=arrays)
    return Checked(problem, y, sizes)


def _accumulates_long_integers(x: Format, y: Format, options: ReorderOptions) -> bool:
    is_unscaled = not (options.fusion.src or options.fusion.dst)
    return bool(options.beta) and is_unscaled and y.is_long_integer and not x.is_float


def moving_bits(
    x: ArrayInfo,
    y: ArrayInfo,
    sizes: Mapping[str, Size],
    padded: Mapping[str, Size],
    x_digits: Mapping[str, Digits],
    y_digits: Mapping[str, Digits],
    permutes: bool,
) -> ReorderProblem:
    """Move elements as integers; several each, if they are of no size that a register has."""
    unit = unsigned(x.format.bits)
    x_view, y_view = (
        a.view((), unit).but(stored=unit._replace(swapped=a.format.swapped)) for a in (x, y)
    )
    units, within = {_UNIT: x.dtype.itemsize // unit.size}, {_UNIT: [(1, unit.size)]}
    return ReorderProblem(
        sizes={**sizes, **units},
        padded={**padded, **units},
        conversion=Convert(source=Source(x=x_view), epilogue=Epilogue(y=y_view)),
        digits={x_view: {**x_digits, **within}, y_view: {**y_digits, **within}},
        is_pure=x.format.swapped == y.format.swapped,
        permutes=permutes,
        misalignment=y.address if isinstance(y.origin, int) else 0,  # a large new one is aligned
    )
