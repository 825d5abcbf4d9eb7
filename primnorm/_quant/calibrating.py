"""The operations behind `calibrate`, `dynamic_quantize` and `extrema`."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from primnorm._args.coerce import as_array, as_axes, as_format, as_out, as_stored
from primnorm._args.quant import BlockSize, Quant, block_sizes
from primnorm._args.results import native, result_dtype
from primnorm._call.operation import Operation, shared
from primnorm._family.calibration.kernels import Extremes, ScaleRule, StoreExtrema
from primnorm._family.calibration.plan import (
    add_scales,
    add_signed_scales,
    check_target,
    new_scales,
)
from primnorm._family.checked import CheckedCall
from primnorm._family.reduction.folding import add_fold
from primnorm._family.reduction.kernels.folds import Accumulator
from primnorm._family.reduction.schedule import Schedule
from primnorm._fusion.elementwise import Apply
from primnorm._fusion.epilogue import Epilogue, Source
from primnorm._plan import tuning
from primnorm._plan.arrays import ArrayInfo
from primnorm._plan.builder import Arrays, Builder
from primnorm._plan.sizes import same
from primnorm._quant.cells import Cells
from primnorm._simd.formats import (
    BFLOAT16,
    FLOAT8_E8M0FNU,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    Format,
    conversion_arithmetic,
)
from primnorm._simd.prefetch import Lookahead


class _Ranging(Operation):
    names: ClassVar[tuple[str, ...]] = "x", "out"

    def convert(self, name: str, value: Any, arrays: Arrays) -> Any:
        return as_out(value) if name == "out" else as_stored(value, name)


@dataclass(eq=False)
class _Calibrating(_Ranging):
    dtype: Any
    axis: Any
    block_size: BlockSize
    symmetric: bool
    scale_dtype: Any
    full_range: bool
    skips_nan: bool
    quantizes: bool

    def build(self, builder: Builder) -> None:
        call = CheckedCall(builder)
        x = call.x
        if self.dtype is None and "out" not in builder.arrays:
            raise TypeError("dtype must be the type to quantize to; got None")
        target = as_format(result_dtype(builder, x, self.dtype, is_quantized=True))
        check_target(target, self.symmetric)
        self._target = target.dtype  # without an `out`, it is the same for all calls
        axes = () if self.axis is None else as_axes(self.axis, len(x.shape))
        blocks = () if self.block_size is None else block_sizes(self.block_size, len(axes))
        cells, scale_format = Cells(call, axes, blocks), self._scale_format()
        if self.full_range and (
            target.kind != "signed" or not self.symmetric or scale_format == FLOAT8_E8M0FNU
        ):
            raise ValueError(
                "full_range=True needs a signed integer dtype, symmetric=True, and scales with a"
                f" sign; got dtype {target.name}, symmetric={self.symmetric},"
                f" scale_dtype={self.scale_dtype}"
            )
        if self.is_careful:  # a kernel has set `is_too_large`
            raise ValueError(
                f"x has values whose scale for {target.name} is too large for scale_dtype"
                f" {self.scale_dtype}; use a wider one, or divide x by a factor of its own first"
            )
        if self.quantizes:
            call.make_result(target.dtype, in_place=True)
        arithmetic = FLOAT64 if x.format.native == FLOAT64 else FLOAT32
        scale = new_scales(builder, cells.shape, arithmetic, x.is_empty)
        zero_point = None
        if not self.symmetric:
            zero_point = builder.allocate(cells.shape, _zero_point_format(target).dtype)
        rule = ScaleRule(
            target=target,
            scale=cells.per_cell(scale),
            zero_point=zero_point and cells.per_cell(zero_point),
            scale_format=scale_format,
            skips_nan=self.skips_nan or not x.format.is_float,
            read_back_as=x.format.native if x.format.native in (FLOAT16, BFLOAT16) else None,
            is_too_large=builder.retry_flag()
            if _may_overflow(x.format, target, scale_format)
            else None,
        )
        if not x.is_empty:
            self._plan(call, cells, rule)
        (call if self.quantizes else builder).finish(scale, zero_point)

    def _plan(self, call: CheckedCall, cells: Cells, rule: ScaleRule) -> None:
        q = call.y if self.quantizes else None
        if q and rule.is_too_large and "out" in call.builder.arrays:
            # Nothing may be written before all scales are known to fit.
            _plan_scales(call, cells, rule, None, self.full_range)
            _plan_quantizing(call, cells, rule, q)
        else:
            _plan_scales(call, cells, rule, q, self.full_range)

    def _scale_format(self) -> Format | None:
        if self.scale_dtype is None:
            return None
        if not (stored := as_format(self.scale_dtype, "scale_dtype")).is_float:
            raise TypeError(f"scale_dtype must be a float type; got {stored.name}")
        if stored == FLOAT8_E8M0FNU and not self.symmetric:
            raise ValueError(f"scale_dtype {stored.name} needs symmetric=True")
        return stored

    def finish(self, outputs: tuple[Any, ...], arrays: Arrays) -> Any:
        if self.quantizes:
            q, scale, zero_point = outputs[:3]
            dtype = native(as_array(q, "out").dtype)
            return q, Quant._computed(scale, zero_point, self.axis, self.block_size, dtype)
        return Quant._computed(outputs[0], outputs[1], self.axis, self.block_size, self._target)


def _may_overflow(x: Format, target: Format, scale_format: Format | None) -> bool:
    """Whether such data can need a scale beyond the range of its format."""
    (low, high), (qmin, qmax) = x.limits, target.limits
    largest = max(-low, high) / min(qmax, (qmax - qmin) / 2)
    return scale_format is not None and largest > scale_format.limits[1]


def _zero_point_format(target: Format) -> Format:
    """One that a `Quant` keeps its zero points in."""
    return target if target.bits == 64 else INT32 if target.limits[1] < 1 << 31 else INT64


def _plan_scales(
    call: CheckedCall, cells: Cells, rule: ScaleRule, q: ArrayInfo | None, full_range: bool
) -> None:
    """Find the scales of a tile; and if there is a `q`, quantize it while it is in cache."""
    builder, x = call.builder, cells.data(call.x).but(loaded=rule.scale.stored)
    moved = call.x.nbytes + (q.nbytes if q else 0)
    is_far = tuning.is_beyond_cache(builder.target, moved)
    y = q and cells.data(q).but(streams=is_far)
    positions = cells.positions() if full_range else None
    for nest, kept, (own_x, own_y, own_rule, own_positions) in cells.pieces(
        (x, y, rule, positions)
    ):
        schedule = Schedule(builder, nest, kept, x.stored.size)
        next_tile = schedule.prefetch_of_next_tile([own_x], 0, 2, is_far) if q else Lookahead()
        if own_positions:
            add_signed_scales(
                schedule, own_x, own_positions, cells.key_format, kept, own_rule, next_tile
            )
        else:
            add_scales(schedule, Source(x=own_x), own_x, kept, own_rule, next_tile)
        if q:
            kernel = _quantizing(own_x, own_y, own_rule)
            next_tile = schedule.prefetch_of_next_tile([own_x], 1, 2, is_far)
            schedule.add_elementwise(kernel, kernel.source.x.loaded.size, next_tile=next_tile)
        schedule.close()


def _plan_quantizing(call: CheckedCall, cells: Cells, rule: ScaleRule, q: ArrayInfo) -> None:
    """In phases of its own."""
    x = cells.data(call.x)
    for nest, kept, operands in cells.pieces((x, cells.data(q), rule)):
        schedule = Schedule(call.builder, nest, kept, x.stored.size, is_tiled=False)
        kernel = _quantizing(*operands)
        schedule.add_elementwise(kernel, kernel.source.x.loaded.size)


def _quantizing(x: Any, y: Any, rule: ScaleRule) -> Apply:
    """With the arithmetic of `quantize`."""
    arithmetic = conversion_arithmetic(x.stored, y.stored, y.stored)
    epilogue = Epilogue(
        y=y.but(loaded=arithmetic),
        scale=rule.scale.but(loaded=arithmetic),
        zero_point=rule.zero_point,
        saturate=y.stored.is_float,
    )
    return Apply(source=Source(x=x.but(loaded=arithmetic)), epilogue=epilogue)


@dataclass(eq=False)
class _Extrema(_Ranging):
    axis: Any
    skips_nan: bool

    def build(self, builder: Builder) -> None:
        call = CheckedCall(builder)
        x = call.x
        everything = tuple(range(len(x.shape)))
        axes = as_axes(everything if self.axis is None else self.axis, len(x.shape))
        if any(same(x.shape[axis], 0) for axis in axes):
            raise ValueError(f"x of shape {x.shape} has no values along axis={self.axis}")
        cells = Cells(call, [axis for axis in everything if axis not in axes])
        low, high = (builder.allocate(cells.shape, native(x.dtype)) for _ in range(2))
        element = x.format.in_registers
        skips_nan = self.skips_nan and element.is_float
        high_kind: Any = "max" if skips_nan else "max_or_nan"
        accumulators = Accumulator("min", element), Accumulator(high_kind, element)
        views = cells.data(call.x).but(loaded=element), cells.per_cell(low), cells.per_cell(high)
        if not x.is_empty:
            ((nest, kept, (data, lows, highs)),) = cells.pieces(views)
            schedule = Schedule(builder, nest, kept, x.format.size)
            add_fold(
                schedule,
                Extremes(accumulators=accumulators, x=data, skips_nan=skips_nan),
                data,
                kept,
                partial(StoreExtrema, low=lows, high=highs),
                Lookahead(),
            )
            schedule.close()
        builder.finish(low, high)

    def finish(self, outputs: tuple[Any, ...], arrays: Arrays) -> Any:
        return outputs


calibrating, ranging = shared(_Calibrating), shared(_Extrema)
