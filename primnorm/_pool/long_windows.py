"""How long windows are taken apart, for threads and within kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from primnorm._family.windows import Parts, Windows, parts_of
from primnorm._plan import tuning
from primnorm._plan.builder import Builder
from primnorm._plan.sizes import Size, ceil_div, is_fixed, minimum
from primnorm._plan.views import volume
from primnorm._pool.axes import Axes


def parts_to_share(builder: Builder, axes: Axes) -> dict[str, Parts]:
    """Windows that are very long, or too few to occupy the cores, are cut into parts."""
    target, parts = builder.target, {}
    row = axes.windows[axes.row]
    in_row = row.outputs * ceil_div(axes.channels, tuning.FEWEST_TILE_CHANNELS)
    in_row = minimum(in_row, ceil_div(row.inputs * axes.channels, tuning.FEWEST_TILE_CHANNELS))
    tiles = volume(axes.outputs) // (axes.channels * row.outputs) * in_row
    is_idle = (tiles < 4 * target.cores) & (tuning.threads_for(target, 4 * axes.volume) > 1)
    channels = axes.channels if is_fixed(axes.channels) else tuning.PART_ELEMENTS
    for axis, each in axes.windows.items():
        length = tuning.PART_ROWS
        if axis == axes.row:
            length = max(tuning.PART_PIXELS, tuning.PART_ELEMENTS // channels)
        overlaps = each.cycle and each.taps > 2 * each.advance
        is_long = (each.taps > tuning.LONGEST_WINDOW) | (is_idle & (each.taps > 2 * length))
        if each.dilation == 1 and not (overlaps or each.mode) and builder.size_class(is_long):
            parts[axis] = parts_of(each, length)
    return parts


class Segments(NamedTuple):
    outputs: int  # of each
    rows: int  # that each brings in
    earlier: int  # whose totals lie within all windows of a segment
    spare_rows: int  # that do too, but are in none of those totals

    @property
    def cost(self) -> float:
        """Loads for each output, beyond the two of each row."""
        return (self.earlier + self.spare_rows + tuning.SEGMENT_COST) / self.outputs

    @property
    def depth(self) -> int:
        """The most additions that one value goes through."""
        return self.rows + max(self.earlier, self.spare_rows) + 2


def segments_of(windows: Windows) -> Segments:
    """About as many outputs in a segment as segments in a window, which keeps the scratch small."""
    taps, stride = windows.taps, windows.advance

    def having(outputs: int) -> Segments:
        whole, spare = divmod(taps, outputs * stride)
        return Segments(outputs, outputs * stride, whole - 1, spare)

    most = min(taps // stride, max(tuning.LONGEST_SEGMENT, 3 * math.isqrt(taps) // (2 * stride)))
    return min(map(having, range(most // 2 + 1, most + 1)), key=lambda segments: segments.cost)


def run_of(windows: Sequence[Windows]) -> int | None:
    """The taps along the last axis that `PoolAcross` sums on their own, if windows may be long."""
    taps = math.prod(each.taps for each in windows)
    return None if is_fixed(taps) and taps <= tuning.FLOAT32_DEPTH else tuning.FLOAT32_DEPTH // 2


def across_depth(windows: Sequence[Windows]) -> Size:
    """The most additions that one value goes through."""
    *outer, last = (each.taps for each in windows)
    if (run := run_of(windows)) is None:
        return math.prod(outer) * last
    return minimum(last, run) + math.prod(outer) * ceil_div(last, run) - 1


def sparsest_power(taps: int) -> int:
    """The power of 4 at which a window has from 2 to 7 taps left."""
    return (taps.bit_length() - 2) // 2


def radix_depth(taps: int) -> int:
    """The most additions that one value goes through."""
    sparsest = sparsest_power(taps)
    return (taps >> 2 * sparsest) + sum(2 + (taps >> 2 * power) % 4 for power in range(sparsest))


def prefix_run(taps: int, width: int) -> int | None:
    """The vectors that `PoolPrefixes` sums on their own, if a window has many."""
    vectors = taps // width
    return None if vectors <= tuning.FLOAT32_DEPTH // 2 else math.isqrt(vectors) + 1


def prefix_depth(taps: int, width: int) -> int:
    """The most additions that one value goes through."""
    run = prefix_run(taps, width)
    return (taps // width if run is None else 2 * run) + width.bit_length() + 2
