"""A call whose result has one element for each window along the input's spatial axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

from primnorm._args.axes import NamedAxes
from primnorm._args.coerce import NOTHING, as_array_or_shape, as_axes, as_ints
from primnorm._args.layout import layout_key
from primnorm._args.results import required, with_shape
from primnorm._call.operation import Operation
from primnorm._family.checked import CheckedCall
from primnorm._family.geometry import Geometry
from primnorm._family.windows import Sliding, Windows, adaptive, identity
from primnorm._fusion.arguments import NO_FUSION, Fusion
from primnorm._plan.builder import Arrays, Builder
from primnorm._plan.sizes import Size, same
from primnorm._simd.formats import arithmetic_for


class SpatialAxes(NamedTuple):
    """How a call says which they are."""

    layout: Any
    axes: Any


def spatial_axes(layout: Any, axes: Any) -> SpatialAxes:
    return SpatialAxes(layout_key(layout), None if axes is None else as_ints(axes, "axes"))


class WindowRule(Protocol):
    """The arguments from which a family's windows follow, as a pool's `Geometry`."""

    def check_default_layout(self, shape: tuple[Size, ...]) -> None: ...
    def windows_over(self, axes: NamedAxes) -> dict[str, Windows]: ...


class WindowedCall(CheckedCall):
    def __init__(
        self,
        builder: Builder,
        fusion: Fusion,
        spatial: SpatialAxes,
        rule: WindowRule | None,
        order: Sequence[int] | None = None,
        may_be_global: bool = True,
    ) -> None:
        """Without a `rule`, its windows adapt to the shape of dy.

        If they `may_be_global`, sliding windows that cover their axes become ones of any size.
        """
        x, (layout, numbers) = required(builder, "x"), spatial
        if numbers is not None:
            if layout is not None:
                raise ValueError("give axes or layout, not both")
            numbers = as_axes(numbers, len(x.shape), "axes")
            if not 1 <= len(numbers) <= 3:
                raise ValueError(f"axes must name 1 to 3 axes; got {spatial.axes}")
        elif layout is None and rule:
            rule.check_default_layout(x.shape)
        super().__init__(
            builder,
            fusion=fusion,
            layout=layout,
            has_letters=numbers is None,
            resizes=True,
            spatial=numbers,
            order=order,
        )
        axes = self.axes
        if numbers is not None and self.order[-1] not in numbers:
            self.fix_colours()
        self.windows = (rule or self._adapting()).windows_over(axes)
        self.taps = math.prod(each.taps for each in self.windows.values())
        if not x.is_empty:
            self._simplify(may_be_global)

    @property
    def result_shape(self) -> list[Size]:
        windows = self.windows
        return [windows[a].outputs if a in windows else n for a, n in self.axes.sizes.items()]

    def refuse_varying_source(self, noun: str, participle: str) -> None:
        """All elements of a window must have one scale."""
        src, scales = self.fusion.src, self.axes.src
        if src and scales.varies and set(scales.dimensions) & set(self.windows):
            raise ValueError(
                f"a {noun}'s src_quant may not vary over a {participle} axis; got axis={src.axis!r}"
            )

    def _adapting(self) -> Geometry:
        dy, axes = self.builder.arrays["dy"], self.axes
        size = tuple(int(dy.shape[axes.names.index(axis)]) for axis in axes.spatial)
        if 0 in size:
            raise ValueError(f"dy has shape {dy.shape}, but its spatial axes cannot be empty")
        return Geometry(size, is_adaptive=True, name="output_size")

    def _simplify(self, may_be_global: bool) -> None:
        """Find sliding windows that are global, and an innermost axis that is not really there."""
        sizes, windows, size_class = self.axes.sizes, self.windows, self.builder.size_class
        sliding = {a: w for a, w in windows.items() if isinstance(w, Sliding) and not w.is_identity}
        are_plain = all(w.is_unpadded and w.dilation == 1 for w in sliding.values())
        if may_be_global and sliding and are_plain:
            are_global = functools.reduce(
                lambda a, b: a & b, (w.inputs == w.taps for w in sliding.values())
            )
            if size_class(are_global):
                sizes.update({axis: each.taps for axis, each in sliding.items()})
                windows.update({axis: adaptive(each.taps, 1) for axis, each in sliding.items()})
        last = next((axis for axis in reversed(self.nest) if not same(sizes[axis], 1)), None)
        is_plain = last and (last not in windows or windows[last].is_identity)
        if last and is_plain and size_class(sizes[last] == 1):
            sizes[last] = 1
            if last in windows:
                windows[last] = identity(1)


@dataclass(eq=False)
class WindowedBackward(Operation):
    """The backward pass of such a call. In place of x, it may be given just its shape."""

    spatial: SpatialAxes
    dtype: Any

    names: ClassVar[tuple[str, ...]] = "dy", "x", "out"

    def convert(self, name: str, value: Any, arrays: Arrays) -> Any:
        return as_array_or_shape(value) if name == "x" else super().convert(name, value, arrays)

    def checked(self, builder: Builder, rule: WindowRule | None, result: str) -> WindowedCall:
        """`result` names that of the forward pass, for a message."""
        dy, x = required(builder, "dy"), required(builder, "x")
        if len(dy.shape) != len(x.shape):
            raise ValueError(
                f"dy has shape {dy.shape}, but must have as many axes as x, of shape {x.shape}"
            )
        order = (dy if x.dtype is NOTHING else x).order
        call = WindowedCall(builder, NO_FUSION, self.spatial, rule, order)
        with_shape(builder, "dy", call.result_shape, f", that of {result}")
        return call

    def make_dx(self, call: WindowedCall, **options: Any) -> None:
        dy = call.builder.arrays["dy"]
        call.make_result(self.dtype, like=dy, **options)
        call.arithmetic = arithmetic_for(dy.format, call.y.format)
