"""The operations behind the pools: they check a call, have it planned, and shape its results."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from primnorm._args import scales
from primnorm._args.axes import NamedAxes
from primnorm._args.coerce import NOTHING, Array, as_axes, shape_only
from primnorm._args.layout import TrueSizes
from primnorm._args.results import required, result_dtype, with_shape
from primnorm._call.execution import execute
from primnorm._call.operation import Operation, shared
from primnorm._family.copies import Result, in_order
from primnorm._family.geometry import Geometry, taps_format
from primnorm._family.windows import Sliding, adaptive, identity
from primnorm._fusion.arguments import NO_FUSION, Fusion, broadcast_operands, epilogue_of, source_of
from primnorm._fusion.epilogue import Epilogue, Source
from primnorm._plan import tuning
from primnorm._plan.arrays import ArrayInfo
from primnorm._plan.builder import TALLY, Arrays, Builder
from primnorm._plan.sizes import Size, same
from primnorm._pool.plan import plan_average_backward, plan_forward
from primnorm._pool.plan_max_backward import plan_max_backward
from primnorm._pool.problem import ArgmaxKind, PoolProblem
from primnorm._pool.reducers import Reducer, for_range_of, skipping_nan
from primnorm._simd.formats import FLOAT64, INT64, arithmetic_for

LARGEST_DIVISOR = 1 << 47
_MOST_TAPS = 1 << 32


def shape_of_x(shape: tuple[Any, ...]) -> Array:
    """For a backward pass that is given only that."""
    return shape_only(shape, "x, as a shape,", "an array or its shape")


class Naming(NamedTuple):
    """How a call says which axes are pooled."""

    layout: Any
    axes: Any


def _named_axes(builder: Builder, x: ArrayInfo, naming: Naming, fusion: Fusion) -> NamedAxes:
    layout, pooled = naming
    if pooled is not None:
        if layout is not None:
            raise ValueError("give axes or layout, not both")
        pooled = as_axes(pooled, len(x.shape), "axes")
        if not 1 <= len(pooled) <= 3:
            raise ValueError(f"axes must name 1 to 3 axes; got {naming.axes}")
    return NamedAxes(builder, x.shape, layout, fusion.src, fusion.dst, pooled is None, True, pooled)


class _Windowed:
    """An input's shape with its axes named and its windows laid over them."""

    def __init__(
        self,
        builder: Builder,
        x: ArrayInfo,
        order: tuple[int, ...],
        geometry: Geometry,
        naming: Naming,
        fusion: Fusion,
    ) -> None:
        if naming == (None, None):
            geometry.check_default_layout(x.shape)
        self.axes = axes = _named_axes(builder, x, naming, fusion)
        self.order = tuple(axes.names[number] for number in order)
        last = self.order[-1]
        is_kept = naming.axes is not None and last not in axes.spatial
        if is_kept and axes.sizes[last] <= tuning.LARGEST_KEPT_CHANNELS:
            axes.fix(last)
        self.windows = geometry.windows({axis: axes.sizes[axis] for axis in axes.spatial})
        self.taps = math.prod(each.taps for each in self.windows.values())
        if not x.is_empty:
            self._simplify(builder)
        self.others = {axis: size for axis, size in axes.sizes.items() if axis not in self.windows}
        self.result_shape = [
            self.others[a] if a in self.others else self.windows[a].outputs for a in axes.names
        ]
        pooled = TrueSizes()
        for axis, windows in self.windows.items():
            pooled.state(axis, windows.outputs, f"the result of shape {tuple(self.result_shape)}")
        axes.dst.state_sizes(pooled)

    def _simplify(self, builder: Builder) -> None:
        """Find sliding windows that are global, and an innermost axis that is not really there."""
        sizes, windows = self.axes.sizes, self.windows
        sliding = {a: w for a, w in windows.items() if isinstance(w, Sliding) and not w.is_identity}
        if sliding and all(w.is_unpadded and w.dilation == 1 for w in sliding.values()):
            are_global = functools.reduce(
                lambda a, b: a & b, (w.inputs == w.taps for w in sliding.values())
            )
            if builder.size_class(are_global):
                sizes.update({axis: each.taps for axis, each in sliding.items()})
                windows.update({axis: adaptive(each.taps, 1) for axis, each in sliding.items()})
        last = next((axis for axis in reversed(self.order) if not same(sizes[axis], 1)), None)
        if (
            last
            and (last not in windows or windows[last].is_identity)
            and builder.size_class(sizes[last] == 1)
        ):
            sizes[last] = 1
            if last in windows:
                windows[last] = identity(1)

    def result_size(self, dimension: str) -> Size:
        return (
            self.windows[dimension].outputs
            if dimension in self.windows
            else self.axes.true_size(dimension)
        )


def _check_divisor(divisor: int | None) -> None:
    if divisor is not None and not 0 < divisor < LARGEST_DIVISOR:
        raise ValueError(f"divisor must be positive and below 2**47; got {divisor}")


@dataclass(eq=False)
class _Forward(Operation):
    reducer: Reducer
    geometry: Geometry
    naming: Naming
    divisor: int | None
    argmax_kind: ArgmaxKind | None
    skips_nan: bool
    fusion: Fusion
    dtype: Any

    names = "x", "out", *scales.NAMES

    def build(self, builder: Builder) -> None:
        x, fusion, reducer = required(builder, "x"), self.fusion, self.reducer
        reducer = for_range_of(reducer, FLOAT64 if fusion.src else x.format, self.is_careful)
        if self.skips_nan and x.format.is_float:
            reducer = skipping_nan(reducer)
        _check_divisor(self.divisor)
        windowed = _Windowed(builder, x, x.order, self.geometry, self.naming, fusion)
        axes, x = windowed.axes, x.shaped(windowed.axes.shape)
        if fusion.src and axes.src.varies and set(axes.src.dimensions) & set(windowed.windows):
            raise ValueError(
                f"a pool's src_quant may not vary over a pooled axis; got axis={fusion.src.axis!r}"
            )
        is_fractional = bool(not self.reducer.beats or fusion.src or fusion.post_ops)
        dtype = result_dtype(builder, x, self.dtype, is_fractional, fusion.dst is not None)
        result = Result(builder, windowed.result_shape, dtype, x.order)
        y, arithmetic = result.written, arithmetic_for(x.format, result.written.format)
        arithmetic = FLOAT64 if fusion.needs_float64 or reducer.needs_float64 else arithmetic
        source = source_of(axes, x, arithmetic, axes.true_size)
        argmax = (
            builder.allocate(y.shape, self._argmax_dtype(windowed), x.order)
            if self.argmax_kind
            else None
        )
        broadcast_operands(builder, fusion, y)
        for name in fusion.operand_names:
            in_order(builder, name, x.order)
        picked_from = x.format if reducer.beats else None
        epilogue = epilogue_of(
            builder, fusion, axes, y, arithmetic, windowed.result_size, picked_from
        )
        builder.keep_apart("out")
        if not y.is_empty:
            problem = PoolProblem(
                order=windowed.order,
                others=windowed.others,
                windows=windowed.windows,
                reducer=reducer,
                arithmetic=arithmetic,
                source=source,
                epilogue=epilogue,
                divisor=self.divisor,
                argmax_kind=self.argmax_kind,
                argmax=argmax.view(axes.names) if argmax else None,
                has_positive_scale=not fusion.src or fusion.src.is_positive,
                is_careful=self.is_careful,
            )
            plan_forward(builder, problem)
        builder.finish(result.finish(), *([argmax] if argmax else []))

    def _argmax_dtype(self, windowed: _Windowed) -> np.dtype[Any]:
        if self.argmax_kind == "indices":
            return INT64.dtype
        if windowed.taps > _MOST_TAPS:
            raise ValueError(
                f"return_taps needs a kernel of at most 2**32 taps; got {windowed.taps}"
            )
        return taps_format(windowed.taps).dtype

    def finish(self, outputs: tuple[Any, ...], arrays: Arrays) -> Any:
        return outputs[:2] if self.argmax_kind else outputs[0]


def _check_taps(taps: Array, positions: int) -> None:
    if taps.max() >= positions:
        raise _out_of_range("taps", positions)


def _out_of_range(name: str, positions: int) -> ValueError:
    return ValueError(f"{name} must be from 0 to {positions - 1}; some are not")


@dataclass(eq=False)
class _Backward(Operation):
    reducer: Reducer
    geometry: Geometry | None  # an adaptive pool has none: the shapes tell it
    naming: Naming
    divisor: int | None
    dtype: Any
    anywhere: bool = False  # an index may point outside its own window

    names = "dy", "x", "out", "indices", "taps"

    def convert(self, name: str, value: Any, arrays: Arrays) -> Any:
        if name == "x" and isinstance(value, tuple):
            return shape_of_x(value)
        return (
            value
            if name == "x" and getattr(value, "dtype", None) is NOTHING
            else super().convert(name, value, arrays)
        )

    def build(self, builder: Builder) -> None:
        dy, x, picks = required(builder, "dy"), required(builder, "x"), bool(self.reducer.beats)
        has_values = x.dtype is not NOTHING
        _check_divisor(self.divisor)
        if len(dy.shape) != len(x.shape):
            raise ValueError(
                f"dy has shape {dy.shape}, but must have as many axes as x, of shape {x.shape}"
            )
        order, geometry = (
            (x if has_values else dy).order,
            self.geometry or self._adapting(builder, dy, x),
        )
        windowed = _Windowed(builder, x, order, geometry, self.naming, NO_FUSION)
        axes, x = windowed.axes, x.shaped(windowed.axes.shape)
        with_shape(builder, "dy", windowed.result_shape, ", that of the pool's result")
        given = _given_argmax(builder, windowed.result_shape)
        if picks and not (given or has_values):
            raise ValueError(
                "x must be the array itself, not its shape, unless indices or taps are given"
            )
        result = Result(builder, x.shape, result_dtype(builder, dy, self.dtype, not picks), order)
        dx, arithmetic = result.written, arithmetic_for(dy.format, result.written.format)
        kind: Any = (given or ("indices" if geometry.is_adaptive else "taps")) if picks else None
        problem = PoolProblem(
            order=windowed.order,
            others=windowed.others,
            windows=windowed.windows,
            reducer=self.reducer,
            arithmetic=arithmetic,
            source=Source(x=in_order(builder, "dy", order).view(axes.names)),
            epilogue=Epilogue(y=dx.view(axes.names, arithmetic), is_real=axes.padding_mask()),
            divisor=self.divisor,
            argmax_kind=kind,
            argmax=in_order(builder, given, order).view(axes.names) if given else None,
            forward_input=x.view(axes.names) if picks and not given else None,
            is_careful=self.is_careful,
        )
        builder.keep_apart("out", unread=[] if problem.forward_input else ["x"])
        expected_tally, positions = 0, windowed.taps
        if not dx.is_empty and not picks:
            plan_average_backward(builder, problem)
        elif not dx.is_empty:
            if kind == "indices":
                expected_tally = math.prod(map(windowed.result_size, axes.dimensions))
                positions = math.prod(each.inputs for each in windowed.windows.values())
            if given == "indices" and builder.is_exploring:
                plan_max_backward(builder, problem, anywhere=True)
            if not plan_max_backward(builder, problem, self.anywhere) and given:
                builder.check_values(
                    builder.originals[given], functools.partial(_check_taps, positions=positions)
                )
        # A second attempt needs the inputs as they were read, which may be copies.
        inputs = map(builder.originals.get, self.names) if given == "indices" else ()
        builder.finish(result.finish(), TALLY, expected_tally, positions, *inputs)

    def _adapting(self, builder: Builder, dy: ArrayInfo, x: ArrayInfo) -> Geometry:
        axes = _named_axes(builder, x, self.naming, NO_FUSION)
        size = tuple(int(dy.shape[axes.names.index(axis)]) for axis in axes.spatial)
        if 0 in size:
            raise ValueError(f"dy has shape {dy.shape}, but its spatial axes cannot be empty")
        return Geometry(size, is_adaptive=True)

    def finish(self, outputs: tuple[Any, ...], arrays: Arrays) -> Any:
        dx, tally, expected_tally, positions, *rest = outputs
        if tally == expected_tally:
            return dx
        has_indices = arrays[self.names.index("indices")] is not None
        if not has_indices or self.anywhere:
            raise _out_of_range("indices" if has_indices else "taps", positions)
        # Some index was not found near its window. It may still lie elsewhere in the plane.
        inputs = tuple(rest[: len(arrays)])
        return execute(
            backward(self.reducer, self.geometry, self.naming, self.divisor, self.dtype, True),
            inputs,
        )


def _given_argmax(builder: Builder, shape: list[Size]) -> str | None:
    names = [name for name in ("indices", "taps") if name in builder.arrays]
    if len(names) > 1:
        raise ValueError("give indices or taps, not both")
    for name in names:
        if (dtype := builder.arrays[name].dtype).kind not in "iu":
            raise TypeError(f"{name} must hold integers; got dtype {dtype}")
        with_shape(builder, name, shape, ", that of dy")
    return names[0] if names else None


forward, backward = shared(_Forward), shared(_Backward)
