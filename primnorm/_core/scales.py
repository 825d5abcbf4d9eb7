"""One side's `Quant`, checked against a call's dimensions, as operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from primnorm._core.arrays import ArrayInfo
from primnorm._core.coerce import as_axes
from primnorm._core.layout import TrueSizes
from primnorm._core.plan import Builder
from primnorm._core.quant import QuantKind
from primnorm._core.views import View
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
        self.dimensions: tuple[str, ...] = ()
        axis = kind.axis if kind else None
        if isinstance(axis, str):
            self.dimensions = tuple(axis)
            if not has_letters or len(set(axis)) < len(axis) or not set(axis) <= set(dimensions):
                letters = f"different letters of {''.join(dimensions)!r}"
                known = letters if has_letters else "numbers here"
                raise ValueError(f"the axis{self._owner} must be {known}; got {axis!r}")
        elif axis is not None:
            if is_blocked:
                raise ValueError(
                    f"the axis{self._owner} must be letters in a blocked layout; got {axis}"
                )
            numbers = as_axes(axis, len(dimensions), f"axis{self._owner}")
            self.dimensions = tuple(dimensions[number] for number in numbers)

    def _array(self, part: str) -> ArrayInfo:
        return self._builder.arrays[f"{self._side}_{part}"]

    @property
    def varies(self) -> bool:
        return bool(self.kind and (self._array("scale").shape or self._array("zero_point").shape))

    def state_sizes(self, sizes: TrueSizes, ignored: Sequence[str] = ()) -> None:
        for part in ("scale", "zero_point") if self.kind else ():
            if shape := self._array(part).shape:
                source = f"the {part}{self._owner}, of shape {shape},"
                if len(shape) != len(self.dimensions):
                    raise ValueError(f"{source} must have {len(self.dimensions)} axes")
                for dimension, size in zip(self.dimensions, shape, strict=True):
                    if dimension not in ignored:
                        sizes.state(dimension, size, source)

    def views(
        self,
        stored: Format,
        arithmetic: Format,
        size_of: Callable[[str], int],
        place: Place,
        prefers_reciprocal: bool = False,
    ) -> ScaleViews:
        """`size_of` gives a dimension's true size."""
        if self.kind is None:
            return ScaleViews()
        if arithmetic != FLOAT64 and not self.kind.fits_float32:
            raise ValueError(f"the scale{self._owner} is 0 or infinite in float32")
        scale, zero_point = (
            array.shaped([size_of(dimension) for dimension in self.dimensions[: len(array.shape)]])
            for array in map(self._array, ("scale", "zero_point"))
        )
        is_inverted = prefers_reciprocal and self.kind.has_reciprocal
        if prefers_reciprocal and not is_inverted:
            arithmetic = FLOAT64
        name = f"the scale of {self._side}_quant" if self._owner else "scale"
        if is_inverted or (self.dimensions and arithmetic != FLOAT64):
            function, why = (np.reciprocal, "inverted") if is_inverted else (np.asarray, "narrowed")
            scale = self._builder.derive(
                [scale], function, scale.shape, arithmetic.dtype, f"{name}, {why}"
            )
        view = place(scale, self.dimensions[: len(scale.shape)], name).but(loaded=arithmetic)
        zero = self._zero_point(zero_point, stored, place) if self.kind.has_zero_point else None
        return ScaleViews(None, view, zero) if is_inverted else ScaleViews(view, None, zero)

    def _zero_point(self, array: ArrayInfo, stored: Format, place: Place) -> View:
        if not self.kind or stored.name not in self.kind.zero_point_fits:
            is_integer = stored.kind in ("signed", "unsigned")
            room = "from {} to {}".format(*stored.limits) if is_integer else "0"
            raise ValueError(f"for {stored.name}, the zero_point{self._owner} must be {room}")
        view = place(array, self.dimensions[: len(array.shape)], f"the zero_point{self._owner}")
        return view.but(loaded=INT32 if stored.bits < 32 else stored.native)
