"""The operations behind `resize` and `resize_backward`: they check a call, and have it planned."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from primnorm._args import scales
from primnorm._args.axes import NamedAxes
from primnorm._args.results import as_movable, required
from primnorm._call.operation import Operation, shared
from primnorm._family.geometry import check_default_layout, per_axis
from primnorm._family.windowed import SpatialAxes, WindowedBackward, WindowedCall
from primnorm._family.windows import Sliding, Windows
from primnorm._fusion.arguments import NO_FUSION, Fusion
from primnorm._fusion.epilogue import Source
from primnorm._plan.builder import Arrays, Builder
from primnorm._plan.sizes import Size, same
from primnorm._pool.axes import Axes
from primnorm._pool.kernels.base import Delivery
from primnorm._pool.kinds.average import Average
from primnorm._pool.plan import plan_pool
from primnorm._pool.problem import PoolProblem
from primnorm._resize.kernels.filters import NEAREST, Filter
from primnorm._resize.plan import plan_resize, plan_without_nan
from primnorm._resize.problem import ResizeProblem
from primnorm._resize.windows import Placement, Region, Resampling, resampling, unchanged
from primnorm._simd.formats import INT32, unsigned

LARGEST_SIZE = 1 << 31
_LONGEST_AXIS_PRODUCT = 1 << 58  # of an axis's two sizes, so that positions fit in 64 bits
_UNIT = "unit"  # the axis within an element that moves as several integers


class Sampling(NamedTuple):
    """All that a call says of its windows, but the sizes."""

    filter: Filter
    align_corners: bool
    regions: tuple[Region, ...] | None = None  # if the arrays are chunks of larger ones

    def windows(self, inputs: dict[str, Size], outputs: Sequence[Size]) -> dict[str, Windows]:
        if not inputs:
            raise ValueError("layout must have a spatial axis to resize: d, h or w")
        if any(same(size, 0) for size in inputs.values()):
            shape = tuple(inputs.values())
            raise ValueError(f"x has the empty spatial shape {shape}; nothing to resize")
        windows: dict[str, Windows] = {}
        for number, ((axis, n), m) in enumerate(zip(inputs.items(), outputs, strict=True)):
            region = self.regions[number] if self.regions else Region(n, m)
            if region.inputs > _LONGEST_AXIS_PRODUCT // region.outputs:
                raise ValueError(f"an axis of {n} is too long to resize to {m}")
            placement = Placement.of(region, self.filter, self.align_corners)
            windows[axis] = resampling(n, m, self.filter, placement)
        return windows


class _ToSize(NamedTuple):
    sampling: Sampling
    size: Any  # one for all axes, or a tuple

    def check_default_layout(self, shape: tuple[Size, ...]) -> None:
        check_default_layout(shape, "size", self.size, "resize")

    def windows_over(self, axes: NamedAxes) -> dict[str, Windows]:
        inputs = axes.spatial_sizes
        sizes = per_axis(self.size, "size", len(inputs)) if inputs else ()
        return self.sampling.windows(inputs, sizes)


class _ToShape(NamedTuple):
    sampling: Sampling
    shape: tuple[Size, ...]  # of dy

    def check_default_layout(self, shape: tuple[Size, ...]) -> None:
        """No argument could have been meant for other axes."""

    def windows_over(self, axes: NamedAxes) -> dict[str, Windows]:
        outputs = [self.shape[axes.names.index(axis)] for axis in axes.spatial]
        if any(same(size, 0) for size in outputs):
            raise ValueError(f"dy has shape {self.shape}, but its spatial axes cannot be empty")
        return self.sampling.windows(axes.spatial_sizes, outputs)


def _resamplings(call: WindowedCall) -> dict[str, Resampling]:
    return {axis: each for axis, each in call.windows.items() if isinstance(each, Resampling)}


@dataclass(eq=False)
class ResizeForward(Operation):
    """Its `size` is the shape of an array without memory, so that one plan serves all sizes."""

    sampling: Sampling
    has_one_size: bool
    spatial: SpatialAxes
    fusion: Fusion
    dtype: Any
    skips_nan: bool = False

    names = "x", "out", "size", *scales.NAMES

    def convert(self, name: str, value: Any, arrays: Arrays) -> Any:
        if name == "x" and self.sampling.filter == NEAREST and self.fusion == NO_FUSION:
            return as_movable(value, arrays[1], self.dtype)
        return value if name == "size" else super().convert(name, value, arrays)

    def build(self, builder: Builder) -> None:
        fusion, size = self.fusion, builder.arrays["size"].shape
        builder.ignore_values("size")
        rule = _ToSize(self.sampling, size[0] if self.has_one_size else size)
        call = WindowedCall(builder, fusion, self.spatial, rule)
        call.refuse_varying_source("resize", "resized")
        is_fractional = bool(fusion.src or fusion.post_ops)
        call.make_result(self.dtype, call.result_shape, is_fractional=is_fractional, any_order=True)
        if call.needs_kernels and call.y.dtype.itemsize:
            if self.skips_nan and call.x.format.is_float:
                plan_without_nan(builder, self._problem(call))
            elif self._halves(call):
                plan_pool(builder, Average(), self._as_pool(call))
            else:
                plan_resize(builder, self._problem(call))
        call.finish()

    def _halves(self, call: WindowedCall) -> bool:
        """Whether each result is the mean of a block, which a pool finds in one quicker pass."""
        is_plain = self.sampling == Sampling(Filter("linear", False), align_corners=False)
        if not is_plain or call.crossing_axis or call.x.pitches[call.order[-1]] is not None:
            return False
        halved = sum(each.inputs == 2 * each.outputs for each in call.windows.values())
        return call.builder.size_class(halved == len(call.windows))

    def _as_pool(self, call: WindowedCall) -> PoolProblem:
        blocks = {a: Sliding(w.inputs, w.outputs, 2, 1, stride=2) for a, w in call.windows.items()}
        source, delivery = call.source(), Delivery(epilogue=call.epilogue(averages=True))
        return PoolProblem(
            axes=Axes.arrange(call.nest, blocks, (source, delivery)),
            arithmetic=call.arithmetic,
            source=source,
            delivery=delivery,
            is_careful=self.is_careful,
        )

    def _problem(self, call: WindowedCall) -> ResizeProblem:
        windows, stored = _resamplings(call), call.x.format
        picks = self.sampling.filter == NEAREST
        if stored.is_integer and stored.bits == 64 and not picks:  # which float64 would round
            picks = not call.builder.size_class(sum(each.changes for each in windows.values()) > 0)
            if picks:
                windows = {axis: unchanged(each.inputs) for axis, each in windows.items()}
        source, epilogue, nest = call.source(), call.epilogue(picks, averages=not picks), call.nest
        working = stored.in_registers if picks and not self.fusion.src else call.arithmetic
        if picks and self.fusion == NO_FUSION and stored.native == call.y.format.native:
            working = unsigned(stored.bits)
            x, y = (
                view.but(
                    stored=working._replace(swapped=view.stored.swapped),
                    strides={**view.strides, _UNIT: working.size},
                    loaded=None,
                )
                for view in (source.x, epilogue.y)
            )
            if (units := call.x.dtype.itemsize // working.size) > 1:
                nest[_UNIT] = units
            source, epilogue = Source(x=x), replace(epilogue, y=y)
        working = INT32 if working.bits < INT32.bits else working
        return ResizeProblem(
            inputs=nest,
            windows=windows,
            source=replace(source, x=source.x.but(loaded=working)),
            epilogue=epilogue,
            working=working,
            picks=picks,
            is_backward=False,
            crossing=call.crossing_axis,
        )


@dataclass(eq=False)
class _Backward(WindowedBackward):
    sampling: Sampling

    def build(self, builder: Builder) -> None:
        builder.ignore_values("x")
        call = self.checked(
            builder, _ToShape(self.sampling, required(builder, "dy").shape), "the resized x"
        )
        self.make_dx(call, any_order=True)
        if call.needs_kernels:
            windows = {axis: each.transposed() for axis, each in _resamplings(call).items()}
            call.in_order("dy")
            problem = ResizeProblem(
                inputs={a: windows[a].inputs if a in windows else n for a, n in call.nest.items()},
                windows=windows,
                source=Source(x=call.data("dy")),
                epilogue=call.epilogue(),
                working=call.arithmetic,
                picks=False,
                is_backward=True,
                crossing=call.crossing_axis,
            )
            plan_resize(builder, problem)
        call.finish()


forward, backward = shared(ResizeForward), shared(_Backward)
