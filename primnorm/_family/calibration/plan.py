"""The stages that find scales."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from primnorm._family.calibration.kernels import (
    FindScales,
    FindSignedScales,
    FiniteRange,
    FirstLargest,
    ScaleRule,
)
from primnorm._family.reduction.folding import add_fold
from primnorm._family.reduction.kernels.folds import Accumulator, StoreResults
from primnorm._family.reduction.schedule import Schedule
from primnorm._fusion.epilogue import Source
from primnorm._plan.arrays import ArrayInfo
from primnorm._plan.builder import Builder
from primnorm._plan.sizes import Size
from primnorm._plan.views import Nest, View
from primnorm._simd.formats import Format
from primnorm._simd.prefetch import Lookahead
from primnorm._simd.spec import Record


def check_target(target: Format, symmetric: bool) -> None:
    """That scales can be found for this type."""
    if target.kind == "bool":
        raise TypeError("dtype must be an integer or a float type to quantize to; got bool")
    if symmetric and target.kind == "unsigned":
        raise ValueError(
            f"dtype {target.name} is unsigned, so it cannot have symmetric scales;"
            " use a signed one, or calibrate with symmetric=False"
        )
    if not symmetric and target.is_float:
        raise ValueError(f"symmetric=False needs an integer dtype; got {target.name}")


def new_scales(
    builder: Builder, shape: Sequence[Size], stored: Format, is_empty: bool
) -> ArrayInfo:
    """For kernels to fill; or, if the data `is_empty`, all 1."""
    if not is_empty:
        return builder.allocate(shape, stored.dtype)
    return builder.filled(shape, stored.dtype, 1, "scales of no values")


def add_scales(
    schedule: Schedule,
    source: Record,
    x: View,
    cells: Nest,
    rule: ScaleRule,
    lookahead: Lookahead,
    unroll: int | None = None,
) -> None:
    """A scale for each cell, from the values that `source` loads. `x` is its main operand."""
    element = rule.scale.stored
    high, low = Accumulator("max", element), Accumulator("min", element)
    accumulators = (low, high) if rule.zero_point else (high,)
    fold = FiniteRange(accumulators=accumulators, source=source, skips_nan=rule.skips_nan)
    add_fold(schedule, fold, x, cells, partial(FindScales, rule=rule), lookahead, unroll)


def add_signed_scales(
    schedule: Schedule,
    x: View,
    positions: View,
    keys: Format,
    cells: Nest,
    rule: ScaleRule,
    lookahead: Lookahead,
) -> None:
    """One fold finds each cell's largest magnitude, and a second the sign that it first has."""
    element = rule.scale.stored
    largest = schedule.table(cells, element)
    magnitudes = FiniteRange(
        accumulators=(Accumulator("max", element),), source=Source(x=x), skips_nan=rule.skips_nan
    )
    add_fold(
        schedule, magnitudes, x, cells, partial(StoreResults, results_to=(largest,)), lookahead
    )
    first = FirstLargest(
        accumulators=(Accumulator("min", keys),), x=x, largest=largest, positions=positions
    )
    add_fold(
        schedule,
        first,
        x,
        cells,
        partial(FindSignedScales, largest=largest, rule=rule),
        Lookahead(),
    )
