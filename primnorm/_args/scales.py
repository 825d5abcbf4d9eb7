"""One side's `Quant`, checked against a call's dimensions, as operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from primnorm._args.coerce import Array, as_axes, brief
from primnorm._args.layout import TrueSizes, block_axis
from primnorm._args.quant import QuantKind, block_sizes
from primnorm._plan.arrays import ArrayInfo, dense_array
from primnorm._plan.builder import Builder
from primnorm._plan.sizes import Size, ceil_div
from primnorm._plan.views import View
from primnorm._simd.formats import FLOAT64, INT32, Format

NAMES = "src_scale", "src_zero_point", "dst_scale", "dst_zero_point"  # of the arrays

# From an array over some dimensions, and its name, to its view.
Place = Callable[[ArrayInfo, Sequence[str], str], View]


class ScaleViews(NamedTuple):
    scale: View | None = None
    reciprocal: View | None = None  # in place of the scale
    zero_point: View | None = None


class Scales:
    def __init__(
        self,
        builder: Builder,
        side: str,
        kind: QuantKind | None,
        dimensions: Sequence[str],
        is_blocked: bool = False,
        has_letters: bool = True,
        is_spelled_out: bool = False,
    ) -> None:
        """`dimensions` are the input's. `is_spelled_out` says that the caller passed no `Quant`."""
        self._builder, self._side, self.kind = builder, side, kind
        self._owner = "" if is_spelled_out else f" of {side}_quant"
        if kind and kind.has_nan and side == "dst" and kind.dtype is None:
            raise ValueError(
                f"to quantize, the scale{self._owner} must be finite, or be that of a Quant with a"
                " dtype, as a computed one is; got NaN"
            )
        self._all = tuple(dimensions)
        self.dimensions: tuple[str, ...] = ()
        axis = kind.axis if kind else None
        if isinstance(axis, str):
            self.dimensions = tuple(axis)
            if not has_letters or len(set(axis)) < len(axis) or not set(axis) <= set(dimensions):
                letters = f"different letters of {''.join(dimensions)!r}"
                known = letters if has_letters else "numbers here"
                raise ValueError(f"the axis{self._owner} must be {known}; got {brief(axis)}")
        elif axis is not None:
            if is_blocked:
                raise ValueError(
                    f"the axis{self._owner} must be letters in a blocked layout; got {axis}"
                )
            numbers = as_axes(axis, len(dimensions), f"axis{self._owner}")
            self.dimensions = tuple(dimensions[number] for number in numbers)
        self.blocks: dict[str, int] = {}  # the elements that share a scale, along some dimensions
        if kind and kind.block_size is not None:
            sizes = block_sizes(kind.block_size, len(self.dimensions))
            self.blocks = dict(zip(self.dimensions, sizes, strict=True))
            self.dimensions = self._all
        parts = ("scale", "zero_point") if kind else ()
        self._arrays = {part: self._over_dimensions(part, is_blocked) for part in parts}

    def _over_dimensions(self, part: str, is_blocked: bool) -> ArrayInfo:
        """An array with an axis for each of `dimensions`, or with none."""
        array, dimensions = self._builder.arrays[f"{self._side}_{part}"], self.dimensions
        shape = array.shape
        if not shape or array.size == 1:
            return dense_array(array.origin, array.address, (), array.dtype)
        if len(shape) == len(dimensions):
            return array
        kept = dict(zip(self._all, shape, strict=False))
        if (
            is_blocked
            or len(shape) != len(self._all)
            or any(size != 1 for dimension, size in kept.items() if dimension not in dimensions)
        ):
            other = "" if is_blocked or self.blocks else ", or the input's with 1 on the others"
            raise ValueError(
                f"the {part}{self._owner}, of shape {shape}, must have"
                f" {len(dimensions)} axes{other}"
            )
        order = [dimensions.index(d) for d in self._all if d in dimensions]
        squeezed = [kept[dimension] for dimension in dimensions]
        return dense_array(array.origin, array.address, squeezed, array.dtype, order)

    @property
    def varies(self) -> bool:
        return any(array.shape for array in self._arrays.values())

    @property
    def has_zero(self) -> bool:
        return bool(self.kind and self.kind.has_zero)

    def codes_in(self, stored: Format, name: str) -> Format:
        """See `QuantKind.codes_in`."""
        return self.kind.codes_in(stored, name) if self.kind else stored

    def refuse_blocks(self) -> None:
        if self.blocks:
            raise ValueError(
                f"{self._side}_quant cannot have a block_size here; use quantize or dequantize"
            )

    def state_sizes(self, sizes: TrueSizes, ignored: Sequence[str] = ()) -> None:
        for part, array in () if self.blocks else self._arrays.items():
            source = f"the {part}{self._owner}, of shape {array.shape},"
            for dimension, size in zip(self.dimensions, array.shape, strict=False):
                if dimension not in ignored:
                    sizes.state(dimension, size, source)

    def _shaped(self, part: str, size_of: Callable[[str], Size]) -> ArrayInfo:
        array = self._arrays[part]
        dimensions = self.dimensions[: len(array.shape)]
        shape = tuple(ceil_div(size_of(d), self.blocks.get(d, 1)) for d in dimensions)
        if self.kind and self.blocks and array.shape != shape:
            raise ValueError(
                f"the {part}{self._owner} has shape {array.shape}, but for"
                f" block_size={self.kind.block_size} along axis={self.kind.axis!r}"
                f" must have {shape}"
            )
        return array.shaped(shape)

    def views(
        self,
        stored: Format,
        arithmetic: Format,
        size_of: Callable[[str], Size],
        place: Place,
        prefers_reciprocal: bool = False,
    ) -> ScaleViews:
        """`size_of` gives a dimension's true size."""
        if self.kind is None:
            return ScaleViews()
        scale, zero_point = (self._shaped(part, size_of) for part in self._arrays)
        is_inverted = prefers_reciprocal and self.kind.has_reciprocal
        if prefers_reciprocal and not is_inverted:
            arithmetic = FLOAT64
        name = f"the scale of {self._side}_quant" if self._owner else "scale"
        if is_inverted or (self.dimensions and scale.format.bits > arithmetic.bits):
            function, why = (_inverted, "inverted") if is_inverted else (np.asarray, "narrowed")
            derived = self._builder.derive(
                [scale], function, scale.shape, arithmetic.dtype, f"{name}, {why}"
            )
            scale = replace(derived, order=scale.order)
        view = place(scale, self._axes_of(scale), name).but(loaded=arithmetic)
        zero = self._zero_point(zero_point, stored, place) if self.kind.has_zero_point else None
        return ScaleViews(None, view, zero) if is_inverted else ScaleViews(view, None, zero)

    def _axes_of(self, array: ArrayInfo) -> list[str]:
        return [block_axis(d, self.blocks.get(d, 1)) for d in self.dimensions[: len(array.shape)]]

    def _zero_point(self, array: ArrayInfo, stored: Format, place: Place) -> View:
        if not self.kind or stored.name not in self.kind.zero_point_fits:
            room = "from {} to {}".format(*stored.limits) if stored.is_integer else "0"
            raise ValueError(f"for {stored.name}, the zero_point{self._owner} must be {room}")
        view = place(array, self._axes_of(array), f"the zero_point{self._owner}")
        return view.but(loaded=INT32 if stored.bits < 32 else stored.native)


def _inverted(scale: Array) -> Array:
    return np.reciprocal(scale, dtype=np.float64)  # type: ignore[no-any-return]
