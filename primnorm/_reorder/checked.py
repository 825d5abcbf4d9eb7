"""A reorder's checked call. It alone has two layouts, and blocks of any dimension."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from primnorm._args.coerce import as_axes
from primnorm._args.layout import Layout, TrueSizes, as_layout
from primnorm._args.scales import Scales, ScaleViews
from primnorm._family.checked import CheckedCall
from primnorm._family.reordering.kernels.convert import Convert
from primnorm._family.reordering.problem import ReorderProblem, moving_bits
from primnorm._fusion.arguments import NO_FUSION, Fusion
from primnorm._plan.arrays import ArrayInfo
from primnorm._plan.builder import Builder
from primnorm._plan.sizes import Size, round_up
from primnorm._plan.views import View
from primnorm._simd.formats import FLOAT8_E8M0FNU, Format, conversion_arithmetic
from primnorm._simd.spec import IF_OUT_OF_PLACE

REVERSED = "reversed"  # the axes of a plain transposition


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


class ReorderCall(CheckedCall):
    """Small operands count as varying even with one element, so no shape needs another kernel."""

    def __init__(self, builder: Builder, name: str, options: ReorderOptions, dtype: Any) -> None:
        """`name` is the input's."""
        super().__init__(builder, [name])
        self.options, self.fusion, fusion = options, options.fusion, options.fusion
        if options.beta and "out" not in builder.arrays:
            raise ValueError(f"beta={options.beta} needs out, whose contents it scales")
        self._src, self._dst = src, dst = self._layouts(name, true_sizes := TrueSizes())
        if fusion.post_ops and dst._blocks:
            raise ValueError(f"with post_ops the result cannot be blocked, as dst {dst.tag!r} is")
        traits = bool(src._blocks), options.src is not None, options.keeps_order
        self.axes.src = Scales(builder, "src", fusion.src, src._letters, *traits)
        self.axes.dst = Scales(builder, "dst", fusion.dst, src._letters, *traits)
        self.axes.src.state_sizes(true_sizes)
        self.axes.dst.state_sizes(true_sizes)
        self.sizes = {d: self._fixed_if_blocked(d, n) for d, n in true_sizes.settle().items()}
        self.axes.sizes = dict(zip(self.axes.names, src._shape(self.sizes), strict=True))
        self._choose_result(
            dtype,
            dst._shape(self.sizes),
            self.order if options.keeps_order else None,
            is_fractional=bool(fusion.src or fusion.post_ops or options.through),
            is_quantized=fusion.dst is not None and not options.through,
        )
        if src.tag == dst.tag:
            builder.allow_in_place("out", [name])

    def _layouts(self, name: str, sizes: TrueSizes) -> tuple[Layout, Layout]:
        x, out, options = self.x, self.builder.arrays.get("out"), self.options
        if options.src is not None:
            src = as_layout(options.src, "src")
            dst = src if options.dst is None else as_layout(options.dst, "dst")
            if set(src._letters) != set(dst._letters):
                raise ValueError(f"src {src.tag!r} and dst {dst.tag!r} must have the same letters")
            sizes.read(src, name, x.shape)
            sizes.read(dst, "out", out.shape if out else None)
            return src, dst
        if options.dst is not None:
            raise ValueError(f"dst={options.dst!r} needs src, the layout that x has now")
        names = [f"axis {number} " for number in range(len(x.shape))]
        for dimension, size in zip(names, x.shape, strict=True):
            sizes.state(dimension, size, f"{name} of shape {x.shape}")
        permuted = names[::-1] if options.axes == REVERSED else names
        if isinstance(options.axes, tuple):
            permuted = [names[axis] for axis in as_axes(options.axes, len(names), "axes")]
            if len(permuted) != len(names):
                raise ValueError(f"axes must name all {len(names)} axes of x; got {options.axes}")
        return Layout._plain(names), Layout._plain(permuted)

    def _fixed_if_blocked(self, d: str, size: Size) -> Size:
        """Only whole blocks of scales make loops that serve any size."""
        is_ragged = any(
            size % side.blocks.get(d, 1) != 0 for side in (self.axes.src, self.axes.dst)
        )
        is_blocked = self._src._block(d) > 1 or self._dst._block(d) > 1
        return int(size) if is_blocked or is_ragged or size == 1 else size

    def problem(self) -> ReorderProblem:
        x, y, options, sizes = self.x, self.y, self.options, self.sizes
        padded = {d: round_up(size, self._dst._block(d)) for d, size in sizes.items()}
        permutes = self._src.tag != self._dst.tag
        has_arithmetic = bool(self.fusion != NO_FUSION or options.beta or options.scale_adjust != 1)
        saturates = options.saturate and y.format.is_float
        if not (has_arithmetic or saturates) and x.format.native == y.format.native:
            strides = self._view(x).strides, self._view(y, is_result=True).strides
            return moving_bits(x, y, strides, sizes, padded, permutes)
        if y.format == FLOAT8_E8M0FNU:
            name = self._inputs[0]
            raise TypeError(
                f"{name} has dtype {x.dtype}, which can only be moved or converted from"
            )
        conversion = self._conversion(has_arithmetic, saturates)
        return ReorderProblem(sizes, padded, conversion, False, permutes)

    def _conversion(self, has_arithmetic: bool, saturates: bool) -> Convert:
        x, y, options, fusion = self.x.format, self.y.format, self.options, self.fusion
        has_steps, codes = bool(fusion.post_ops or options.beta), self._result_codes
        self.arithmetic = conversion_arithmetic(x, codes, y, has_steps)
        self._admit_fusion()
        is_unscaled = not (fusion.src or fusion.dst)
        is_beta_exact = bool(options.beta) and is_unscaled and y.is_long_integer and not x.is_float
        picks = is_beta_exact or not options.beta
        source, epilogue = self.source(), self.epilogue(picks)
        read = self.arithmetic if has_arithmetic else x.in_registers
        source = replace(source, x=source.x.but(loaded=read))
        epilogue = replace(
            epilogue,
            y=epilogue.y if has_arithmetic else epilogue.y.but(loaded=y.in_registers),
            scale_adjust=self._constant(options.scale_adjust, unless=1),
            through=codes if options.through else epilogue.through,
            dequantizes=options.through is not None,
            saturate=epilogue.saturate or saturates,
        )
        return Convert(
            source=source.unrounded() if picks else source,
            epilogue=epilogue,
            beta=self._constant(options.beta, unless=0),
            is_beta_exact=is_beta_exact,
            may_repeat=False if options.beta else IF_OUT_OF_PLACE,
        )

    def _constant(self, value: float, unless: float) -> View | None:
        return None if value == unless else self.builder.constant(value, self.arithmetic)

    @property
    def _result_codes(self) -> Format:
        return self.axes.dst.codes_in(self.options.through or self.y.format, "the result")

    def _view(self, array: ArrayInfo, is_result: bool = False) -> View:
        layout = self._dst if is_result else self._src
        return array.view(()).but(strides=layout._strides(array.strides))

    def _operand_view(self, array: ArrayInfo, loaded: Format) -> View:
        view = array.view(self._dst._letters, loaded)
        return view.but(access="any" if array.shape else "uniform")

    def _scale_views(self, side: Scales, codes: Format, arithmetic: Format) -> ScaleViews:
        def place(array: ArrayInfo, axes: Sequence[str], _: str) -> View:
            return array.view(axes).but(access="any" if side.dimensions else "uniform")

        return side.views(codes, arithmetic, self.sizes.__getitem__, place)
