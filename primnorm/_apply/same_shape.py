"""What the calls share whose result has the shape and memory order of their input."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from primnorm._args.axes import NamedAxes
from primnorm._args.results import check_float, required, result_dtype, with_shape
from primnorm._family.copies import Result, in_order
from primnorm._fusion.arguments import Fusion, broadcast_operands, epilogue_of
from primnorm._fusion.epilogue import Epilogue, long_formulas
from primnorm._plan import tuning
from primnorm._plan.arrays import ArrayInfo
from primnorm._plan.builder import Builder
from primnorm._plan.sizes import Size
from primnorm._plan.views import View
from primnorm._simd.formats import FLOAT64, Format, arithmetic_for


class SameShape:
    """One checked call. Its axes are named by their numbers."""

    def __init__(
        self,
        builder: Builder,
        inputs: Sequence[str],
        fusion: Fusion,
        dtype: Any,
        is_backward: bool = False,
    ) -> None:
        """The first of the `inputs` gives the shape, the order and the default dtype."""
        self._builder, self._inputs, self._fusion = builder, inputs, fusion
        first, *_ = arrays = [required(builder, name) for name in inputs]
        self.axes = NamedAxes(builder, first.shape, None, fusion.src, fusion.dst, has_letters=False)
        self.order, self.is_empty = first.order, first.is_empty
        self.dtype = result_dtype(builder, first, dtype, not is_backward, bool(fusion.dst))
        if is_backward:
            for name, array in zip(inputs, arrays, strict=True):
                check_float(array.dtype, name)
            check_float(self.dtype, "out" if dtype is None else "dtype")
        for name in inputs[1:]:
            with_shape(builder, name, first.shape, f", that of {inputs[0]}")
        self._result = Result(builder, first.shape, self.dtype, first.order)
        broadcast_operands(builder, fusion, self._result.written)
        formats = (array.format for array in (*arrays, self._result.written))
        self.arithmetic = FLOAT64 if fusion.needs_float64 else arithmetic_for(*formats)
        self.moved: Size = sum(array.nbytes for array in (*arrays, self._result.written))
        builder.keep_apart("out", [*inputs, *fusion.operand_names])
        for name in (*inputs[1:], *fusion.operand_names):
            in_order(builder, name, first.order)

    @property
    def nest(self) -> dict[str, Size]:
        names = self.axes.names
        return {names[axis]: self.axes.sizes[names[axis]] for axis in self.order}

    def data(self, name: str) -> View:
        return self._builder.arrays[name].view(self.axes.names, self.arithmetic)

    def epilogue(self, picked_from: Format | None = None) -> Epilogue:
        builder, y = self._builder, self._result.written
        epilogue = epilogue_of(
            builder, self._fusion, self.axes, y, self.arithmetic, self.axes.true_size, picked_from
        )
        streams = tuning.is_beyond_cache(builder.target, self.moved) & builder.is_out_of_place
        return replace(epilogue, y=epilogue.y.but(streams=streams))

    def unroll(self, epilogue: Epilogue) -> int:
        return tuning.unroll_with(self._builder.target, long_formulas(epilogue.post_ops))

    def finish(self) -> ArrayInfo:
        return self._result.finish()
