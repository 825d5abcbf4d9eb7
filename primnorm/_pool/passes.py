"""The choice of a pool's passes: which axes each takes, and with which kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from primnorm._family.windows import Sliding, Windows
from primnorm._plan import tuning
from primnorm._plan.builder import Builder
from primnorm._plan.sizes import Size, is_fixed, maximum, minimum
from primnorm._pool.axes import Axes
from primnorm._pool.kernels.across import PoolAcross
from primnorm._pool.kernels.along import (
    PoolCopy,
    PoolGathered,
    PoolRadix,
    PoolRuns,
    PoolSliding,
)
from primnorm._pool.kernels.base import PoolKernel
from primnorm._pool.kernels.blocks import PoolBlocks
from primnorm._pool.kernels.prefixes import PoolPrefixes
from primnorm._pool.kernels.reducer import Reducer
from primnorm._pool.kernels.running import PoolRunning
from primnorm._pool.kernels.scan import PoolScan
from primnorm._pool.long_windows import across_depth, prefix_depth, radix_depth, segments_of
from primnorm._simd.spec import RowShape


class Pass(NamedTuple):
    kernel: type[PoolKernel]
    axes: tuple[str, ...] = ()


def choose_passes(builder: Builder, axes: Axes, reducer: Reducer, is_dense: bool) -> list[Pass]:
    """`is_dense` says whether the source's rows are contiguous."""
    size = reducer.accumulator.size
    pooled = [axis for axis, each in axes.windows.items() if not each.is_identity]
    row, copy = axes.windows[axes.row], [Pass(PoolCopy)]
    if row.is_identity or not axes.has_few_channels(builder.target, size):
        return _across(axes, pooled) or copy
    outer = _across(axes, pooled[:-1])
    if is_dense and not reducer.position_format and _are_small_blocks(axes):
        return [Pass(PoolBlocks, tuple(pooled))]
    if is_dense and reducer.may_subtract and _can_run(axes, pooled):
        return [Pass(PoolRunning, tuple(pooled))]
    if not reducer.position_format and _takes_prefixes(builder, axes, size):
        is_direct = is_dense and not row.mode
        return [*(outer or ([] if is_direct else copy)), Pass(PoolPrefixes, (axes.row,))]
    if _takes_sweeps(builder, row):
        return [*(outer or copy), Pass(PoolRadix, (axes.row,))]
    if _slides(row):
        return [*(outer or copy), Pass(PoolSliding, (axes.row,))]
    width = tuning.row_shape(builder.target, size, axes.channels).width
    along = Pass(PoolRuns if _has_long_windows(builder, row, width) else PoolGathered, (axes.row,))
    if (outer and not row.grows) or row.mode:  # whose padding is filled in, in scratch
        return [*(outer or copy), along]
    return [*([] if is_dense else copy), along, *outer]  # a row that grows: while rows are few


def _overlap_much(windows: Windows, fewest_taps: int) -> bool:
    """Whether each element is in so many undilated windows."""
    is_undilated = isinstance(windows, Sliding) and windows.dilation == 1
    return is_undilated and windows.taps >= fewest_taps * windows.advance


def _takes_prefixes(builder: Builder, axes: Axes, size: int) -> bool:
    """Narrow elements are so many to a vector that sweeps stay quicker."""
    row, width = axes.windows[axes.row], tuning.row_shape(builder.target, size, axes.channels).width
    fewest = max(tuning.FEWEST_PREFIXED_TAPS, width + 1)
    return (
        size >= 4
        and _overlap_much(row, fewest)
        and row.advance == 1
        and _is_mostly_real(builder, row)
    )


def _is_mostly_real(builder: Builder, row: Windows) -> bool:
    """Or else a kernel that goes through whole windows would spend its time in padding."""
    return builder.size_class(
        (row.taps <= tuning.LONGEST_SLIDING_SPAN) | (row.taps <= 4 * row.inputs)
    )


def _takes_sweeps(builder: Builder, row: Windows) -> bool:
    if not _overlap_much(row, 1) or row.taps < tuning.FEWEST_RADIX_TAPS:
        return False
    is_strided = row.advance > tuning.LONGEST_SLIDING_STRIDE
    if is_strided and not _overlap_much(row, tuning.FEWEST_RADIX_TAPS):
        return False
    return _is_mostly_real(builder, row)


def _can_run(axes: Axes, pooled: Sequence[str]) -> bool:
    if len(pooled) != 2 or pooled != list(axes.windows)[-2:]:
        return False
    down, along = (axes.windows[axis] for axis in pooled)
    overlap = all(_overlap_much(each, tuning.FEWEST_RUNNING_WINDOWS) for each in (down, along))
    return overlap and along.taps >= tuning.FEWEST_RUNNING_TAPS and _slides(along)


def _slides(row: Windows) -> bool:
    if not isinstance(row, Sliding) or row.span > tuning.LONGEST_SLIDING_SPAN:
        return False
    return row.stride <= min(tuning.LONGEST_SLIDING_STRIDE, 2 * row.span)


def _has_long_windows(builder: Builder, row: Windows, width: int) -> bool:
    if row.is_long or row.dilation > 1:
        return row.is_long
    outputs = row.outputs if is_fixed(row.outputs) else width
    return builder.size_class(row.taps >= maximum(width, 2 * minimum(width, outputs)))


def _are_small_blocks(axes: Axes) -> bool:
    *outer, row = windows = list(axes.windows.values())
    if not all(isinstance(each, Sliding) and each.are_blocks for each in windows):
        return False
    rows = math.prod(each.taps for each in outer)
    return bool(row.taps <= tuning.LARGEST_BLOCK_STRIDE and rows <= tuning.MOST_UNROLLED_TAPS)


def _across(axes: Axes, pooled: Sequence[str]) -> list[Pass]:
    """One pass over whole windows, or one for each axis if that takes fewer loads and stores."""
    windows, together = [axes.windows[axis] for axis in pooled], [Pass(PoolAcross, tuple(pooled))]
    if not windows:
        return []
    scans = [_overlap_much(each, tuning.FEWEST_SCANNED_WINDOWS) for each in windows]
    if any(scans):
        return [
            Pass(PoolScan if own else PoolAcross, (a,))
            for a, own in zip(pooled, scans, strict=True)
        ]
    if not all(each.cycle for each in windows):  # such windows hardly overlap
        return together
    shrinking = [each.bounds.rate / each.bounds.denominator for each in windows]
    # Each pass also stores its result, and the next loads it.
    apart = sum((each.taps + 2) * math.prod(shrinking[i + 1 :]) for i, each in enumerate(windows))
    if math.prod(each.taps for each in windows) <= max(
        tuning.MOST_UNROLLED_TAPS, tuning.SEPARATE_PASS_COST * apart
    ):
        return together
    return [Pass(PoolAcross, (axis,)) for axis in pooled]


def longest_chain(axes: Axes, passes: Sequence[Pass], row: RowShape) -> Size:
    """The most additions that one value goes through, which bounds a sum's error."""
    depth, folds = 0, 8
    for kernel, pooled in passes:
        taps = math.prod(axes.windows[axis].taps for axis in pooled)
        if kernel is PoolRuns:
            taps = taps // row.unrolled_width + folds
        elif kernel is PoolAcross:
            taps = across_depth([axes.windows[axis] for axis in pooled])
        elif kernel is PoolScan:
            taps = segments_of(axes.windows[pooled[0]]).depth
        elif kernel is PoolPrefixes:
            taps = prefix_depth(taps, row.width)
        elif kernel is PoolRadix:
            taps = radix_depth(taps)
        depth += taps
    return depth
