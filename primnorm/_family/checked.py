"""The one way in which a family checks a call, and gets the operands for its kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from primnorm._args.axes import NamedAxes
from primnorm._args.layout import Layout, TrueSizes
from primnorm._args.results import check_float, required, result_array, result_dtype, with_shape
from primnorm._args.scales import Scales, ScaleViews
from primnorm._family import copies
from primnorm._family.streaming import with_streaming
from primnorm._fusion.arguments import (
    NO_FUSION,
    Fusion,
    broadcast,
    broadcast_operands,
    broadcast_view,
    needs_float64,
    post_op_records,
    traced_record,
)
from primnorm._fusion.elementwise import Elementwise
from primnorm._fusion.epilogue import Epilogue, PostOp, Source, long_formulas
from primnorm._plan import tuning
from primnorm._plan.arrays import ArrayInfo
from primnorm._plan.builder import Builder
from primnorm._plan.sizes import Size, is_fixed, same
from primnorm._plan.stage import elementwise_stage
from primnorm._plan.tiles import Loops
from primnorm._plan.views import Nest, View, lookahead_of, map_views, volume
from primnorm._simd.formats import BOOL, FLOAT64, UINT1, Format, arithmetic_for


class CheckedCall:
    """A family names the axes, fixes what a model fixes, makes the result, plans, and finishes.

    A size is compiled in only if the call names it as a model's: the channels of a layout, a
    normalized length, or a block. Of any other, `fix_colours` alone may make a size class.
    """

    y: ArrayInfo  # where kernels write the result
    crossing_axis: str | None = None  # the innermost of `y`, if it lies across the input's order
    arithmetic: Format  # a family may widen it before it asks for operands

    def __init__(
        self,
        builder: Builder,
        inputs: Sequence[str] = ("x",),
        fusion: Fusion = NO_FUSION,
        *,
        layout: Layout | str | None = None,
        has_letters: bool = False,
        resizes: bool = False,
        spatial: Sequence[int] | None = None,
        order: Sequence[int] | None = None,
    ) -> None:
        """The `inputs` have one shape. The first gives the default dtype and memory `order`.

        The other arguments are those of `NamedAxes`.
        """
        self.builder, self.fusion, self._inputs, self._resizes = builder, fusion, inputs, resizes
        first, *_ = (required(builder, name) for name in inputs)
        order = fusion.before.order if fusion.before else order
        self.order = tuple(first.order if order is None else order)
        self.axes = NamedAxes(
            builder, first.shape, layout, fusion.src, fusion.dst, has_letters, resizes, spatial
        )

    @property
    def x(self) -> ArrayInfo:
        """The first input."""
        return self.builder.arrays[self._inputs[0]].shaped(self.axes.shape)

    @property
    def needs_kernels(self) -> bool:
        return not (self.y.is_empty or self.builder.only_checks)

    @property
    def nest(self) -> dict[str, Size]:
        """The axes of the input, in memory order."""
        names = self.axes.names
        return {names[axis]: self.axes.sizes[names[axis]] for axis in self.order}

    def fix_colours(self) -> None:
        """For a last axis that kernels keep apart. With up to 4 elements, vectors span pixels."""
        if len(self.order) < 2 or self.x.is_empty:
            return
        last, size = list(self.nest.items())[-1]
        for count in () if is_fixed(size) else range(1, tuning.MOST_COLOURS + 1):
            if self.builder.size_class(size == count):
                self.axes.sizes[last] = count
                return

    def make_result(
        self,
        dtype: Any,
        shape: Sequence[Size] | None = None,
        *,
        in_place: bool = False,
        is_fractional: bool = True,
        is_quantized: bool = False,
        like: ArrayInfo | None = None,
        any_order: bool = False,
    ) -> None:
        """Check `out` or allocate the result, by default of the input's shape.

        `in_place` says that the kernels may write each element over the same one of an input;
        without it, an input that `out` overlaps is copied. An `out` that lies across the input's
        order is filled from a copy, unless the family writes in `any_order`: see `crossing_axis`.
        The rest is for `result_dtype`.
        """
        builder, fusion, first = self.builder, self.fusion, self._inputs[0]
        shape = self.axes.shape if shape is None else shape
        if self._resizes:
            self._check_result_scales(shape)
        builder.arrays[first] = self.x
        for name in self._inputs[1:]:
            with_shape(builder, name, self.axes.shape, f", that of {first}")
        is_quantized = is_quantized or fusion.dst is not None
        self._choose_result(dtype, shape, self.order, is_fractional, is_quantized, like)
        crosses = copies.goes_against(builder, self.y, self.order)
        if crosses and any_order:
            innermost = next(a for a in reversed(self.y.order) if not same(self.y.shape[a], 1))
            self.crossing_axis = self.axes.names[innermost]
        elif crosses:
            self.y = builder.temporary(self._result, self.order)
        formats = (builder.arrays[name].format for name in self._inputs)
        self.arithmetic = arithmetic_for(self.y.format, *formats)
        self._admit_fusion()
        if in_place:
            builder.allow_in_place("out", [*self._inputs, *fusion.operand_names])
        for name in (*self._inputs[1:], *fusion.operand_names):
            self.in_order(name)

    def _choose_result(
        self,
        dtype: Any,
        shape: Sequence[Size],
        order: Sequence[int] | None,
        is_fractional: bool,
        is_quantized: bool,
        like: ArrayInfo | None = None,
    ) -> None:
        like, dst = like or self.x, self.fusion.dst
        self.dtype = result_dtype(self.builder, like, dtype, is_fractional, is_quantized, dst)
        self._result = self.y = result_array(self.builder, shape, self.dtype, order)

    def _admit_fusion(self) -> None:
        """Check the post-ops' operands, and widen the arithmetic if they or the scales need it."""
        if needs_float64(self.builder, self.fusion):
            self.arithmetic = FLOAT64
        broadcast_operands(self.builder, self.fusion, self.y)

    def make_gradient(self, dtype: Any) -> None:
        """`make_result` for a backward pass, which takes only floats and works in place."""
        for name in self._inputs:
            check_float(self.builder.arrays[name].dtype, name)
        self.make_result(dtype, in_place=True, is_fractional=False)
        check_float(self.dtype, "out" if dtype is None else "dtype")

    def write_contiguously(self) -> None:
        """For kernels that need a dense result in the input's order. Another gets a copy."""
        if self.y.order != self.order or any(pitch is not None for pitch in self.y.pitches):
            self.y = self.builder.temporary(self._result, self.order)

    def _check_result_scales(self, shape: Sequence[Size]) -> None:
        sizes = TrueSizes()
        for axis, size in zip(self.axes.names, shape, strict=True):
            if axis in self.axes.spatial:
                sizes.state(axis, size, f"the result of shape {tuple(shape)}")
        self.axes.dst.state_sizes(sizes)

    def in_order(self, name: str) -> ArrayInfo:
        """Another array of the call; or a copy, if it lies across the input's memory order."""
        return copies.in_order(self.builder, name, self.order)

    def data(self, name: str) -> View:
        """An input, which loads in the arithmetic's type."""
        return self.builder.arrays[name].view(self.axes.names, self.arithmetic)

    def source(self, arithmetic: Format | None = None) -> Source:
        """The first input as it is stored, with its `src_quant`."""
        src = self.axes.src
        codes = src.codes_in(self.x.format, self._inputs[0])
        scales = self._scale_views(src, codes, arithmetic or self.arithmetic)
        return Source(
            x=self._view(self.x),
            scale=scales.scale,
            zero_point=scales.zero_point,
            has_zero_scale=src.has_zero,
            steps=self._steps_before(),
        )

    def _steps_before(self) -> tuple[PostOp, ...]:
        builder, fusion, step = self.builder, self.fusion, len(self.fusion.post_ops)
        if not fusion.before:
            return ()
        for name in fusion.arrays_of(step)[0]:
            broadcast(builder, name, self.axes.shape, "x has an operand")
        return (traced_record(builder, fusion, step, self._operand_view, self.arithmetic),)

    def _view(self, array: ArrayInfo, is_result: bool = False) -> View:
        return array.view(self.axes.names)

    def _operand_view(self, array: ArrayInfo, loaded: Format) -> View:
        return broadcast_view(array, self.axes.names).but(loaded=loaded)

    def _scale_views(self, side: Scales, codes: Format, arithmetic: Format) -> ScaleViews:
        if side is self.axes.src:
            return side.views(codes, arithmetic, self.axes.true_size, self.axes.place)
        return side.views(codes, arithmetic, self.result_size, self.axes.place, True)

    def result_size(self, dimension: str) -> Size:
        """Without the padding of a block."""
        axes = self.axes
        return axes.channels if dimension == "c" else self.y.shape[axes.names.index(dimension)]

    def epilogue(self, picks: bool = False, averages: bool = False) -> Epilogue:
        """The post-ops, `dst_quant` and result. If it `picks`, it gets the input's values.

        If it `averages` bools to bools, they are rounded as integers are. A cast would make a mask
        grow, since it takes all but 0 for True.
        """
        axes, y, arithmetic = self.axes, self.y, self.arithmetic
        result = self._view(y, is_result=True).but(loaded=arithmetic)
        if averages and self.x.format == y.format == BOOL and self.fusion == NO_FUSION:
            result = result.but(stored=UINT1)
        codes = self._result_codes
        scales = self._scale_views(axes.dst, codes, arithmetic)
        picked_from = self.x.format if picks else None
        return Epilogue(
            y=result,
            post_ops=post_op_records(
                self.builder, self.fusion, arithmetic, self._operand_view, picked_from, y.format
            ),
            scale=scales.scale,
            reciprocal=scales.reciprocal,
            zero_point=scales.zero_point,
            has_zero_scale=axes.dst.has_zero,
            through=None if codes.native == y.format.native else codes,
            saturate=self.fusion.dst is not None and y.format.is_float,
            is_real=axes.padding_mask(),
        )

    @property
    def _result_codes(self) -> Format:
        return self.axes.dst.codes_in(self.y.format, "the result")

    @property
    def _moved(self) -> Size:
        return self.y.nbytes + sum(self.builder.arrays[name].nbytes for name in self._inputs)

    def streamed(self, epilogue: Epilogue) -> Epilogue:
        """The same, but its stores bypass the cache if the result would not stay there."""
        streams = tuning.is_beyond_cache(self.builder.target, self._moved)
        inputs = [self.data(name) for name in self._inputs]
        return with_streaming(
            self.builder.target, epilogue, inputs, streams & self.builder.is_out_of_place
        )

    def add_pass(self, kernel: Elementwise, epilogue: Epilogue) -> None:
        """A phase that runs a kernel on each element of the result. It has this `epilogue`."""
        target, names, long = self.builder.target, self.axes.names, long_formulas(epilogue.post_ops)
        nest: Nest = {names[axis]: self.y.shape[axis] for axis in self.order}
        y = self.streamed(epilogue).y
        kernel = map_views(kernel, lambda view: y if view is epilogue.y else view)
        if long:  # which leaves the hardware too few loads to go by
            inputs, is_far = (
                map(self.data, self._inputs),
                tuning.is_beyond_cache(target, self._moved),
            )
            kernel = replace(kernel, lookahead=lookahead_of(inputs, is_far, tuning.COPY_LOOKAHEAD))
        work, tiles = self._moved + volume(nest) * tuning.EXP_WORK * long, Loops.over_tiles()
        own_tiles = None if tuning.is_tiny(target, work) else tiles
        size, unroll = self.arithmetic.size, tuning.unroll_with(target, long)
        stage = elementwise_stage(target, kernel, nest, size, unroll, own_tiles)
        self.builder.add_phase([stage], work, tiles.total)

    def finish(self, *others: Any) -> None:
        """Make the result the plan's first output, and these the next."""
        if self.y is not self._result:
            copies.copy(self.builder, self.y, self._result, "out")
        self.builder.finish(self._result, *others)
