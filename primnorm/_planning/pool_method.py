"""What a pool computes, and the choice of its passes: which axes each takes, with which kernel."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from primnorm._planning.elementwise import Epilogue
from primnorm._planning.nest import View
from primnorm._planning.pool_grid import Axes
from primnorm._planning.target import WORTH_UNROLLING, Target
from primnorm._planning.windows import Sliding, Windows
from primnorm._runtime.dtypes import Format

Views = dict[str, View]
MOST_UNROLLED = 9  # taps
_LONGEST_STRIDE, _LONGEST_PADDING = 8, 4096  # that `pool_sliding` takes


class Pass(NamedTuple):
    kernel: Literal["pool_across", "pool_blocks", "pool_sliding", "pool_gathered", "pool_runs"]
    axes: tuple[str, ...]


class Positions(NamedTuple):
    """How to count where a maximum is: in the input (`indices`) or in the window (taps)."""

    format: Format
    units: Mapping[str, int]  # for each axis that counts
    in_input: bool


@dataclass(frozen=True)
class Method:
    """What the passes compute."""

    reduction: Literal["max", "sum"]
    accumulator: Format
    positions: Positions | None = None
    prescale: float | None = None
    to_key: int | None = None  # the NaNs of one sign, if the source is floats as integers
    weights: Mapping[str, int] = field(default_factory=dict)  # of taps, if there are no positions


@dataclass(frozen=True)
class Ending:
    """What the last pass does beyond pooling."""

    views: Views
    quotient: Format | None = None  # the type in which to divide and dequantize
    divided_by: Mapping[str, Windows] = field(default_factory=dict)
    counted: Mapping[str, Windows] = field(
        default_factory=dict
    )  # for a zero point's share of a sum
    epilogue: Epilogue = field(default_factory=Epilogue)
    stream: bool | None = None
    from_key: int | None = None


def choose_passes(
    target: Target, axes: Axes, size: int, is_dense: bool, has_positions: bool = False
) -> list[Pass]:
    """`is_dense` says whether the source's rows are contiguous; `size` is the accumulator's."""
    pooled = [axis for axis, each in axes.windows.items() if not each.is_identity]
    row, period = axes.windows[axes.row], axes.channels
    has_few_channels = period == 1 or (
        period <= 16 and target.fits_period(period, size) and not axes.is_small
    )
    if row.is_identity or not has_few_channels:
        return _across(axes, pooled) or [Pass("pool_across", ())]
    outer, lanes = _across(axes, pooled[:-1]), target.widths(size, period)[0]
    if is_dense and not has_positions and row.outputs >= lanes and _are_blocks(axes):
        return [Pass("pool_blocks", tuple(pooled))]
    copy = [Pass("pool_across", ())]
    if (
        isinstance(row, Sliding)
        and row.stride <= min(2 if axes.is_small else _LONGEST_STRIDE, 2 * row.span)
        and row.span <= _LONGEST_PADDING
        and abs(row.before) <= _LONGEST_PADDING
        and (row.outputs > 1 or row.taps < lanes or row.step > 1)
    ):
        return [*(outer or copy), Pass("pool_sliding", (axes.row,))]
    is_long = row.step == 1 and row.taps >= max(lanes, 2 * min(lanes, row.outputs))
    along = Pass("pool_runs" if is_long else "pool_gathered", (axes.row,))
    if outer and row.outputs <= row.inputs:
        return [*outer, along]
    return [*([] if is_dense else copy), along, *outer]  # a row that grows: while rows are few


def _are_blocks(axes: Axes) -> bool:
    """Whether windows are small, whole and side by side, in an input that repays its own kernel."""
    *outer, row = windows = list(axes.windows.values())
    is_small = row.taps <= 4 and math.prod(each.taps for each in outer) <= MOST_UNROLLED
    if axes.volume < WORTH_UNROLLING or not is_small:
        return False
    return all(isinstance(each, Sliding) and each.are_blocks for each in windows)


def _across(axes: Axes, pooled: Sequence[str]) -> list[Pass]:
    """One pass over whole windows, or one for each axis if that takes fewer loads and stores."""
    windows = [axes.windows[axis] for axis in pooled]
    together = math.prod(each.taps for each in windows)
    apart = sum(
        (each.taps + 2) * math.prod(later.inputs / later.outputs for later in windows[i + 1 :])
        for i, each in enumerate(windows)
    )
    if together <= max(64 if axes.is_small else MOST_UNROLLED, 1.25 * apart):
        return [Pass("pool_across", tuple(pooled))] if pooled else []
    return [Pass("pool_across", (axis,)) for axis in pooled]


def summed_in_a_row(target: Target, axes: Axes, passes: Sequence[Pass]) -> int:
    """The most additions that one value goes through, which bounds a sum's error."""
    depth = 0
    for kernel, pooled in passes:
        taps = math.prod(axes.windows[axis].taps for axis in pooled)
        wide = target.widths(4, axes.channels)[1]
        depth += taps // wide + 8 if kernel == "pool_runs" else taps
    return depth
