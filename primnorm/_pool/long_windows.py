"""How `PoolScan`, `PoolRadix` and `PoolAcross` take long windows apart."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from primnorm._family.windows import Windows
from primnorm._plan import tuning
from primnorm._plan.sizes import Size, ceil_div, is_fixed, minimum


class Bands(NamedTuple):
    outputs: int  # of each
    rows: int  # that each brings in
    earlier: int  # whose totals lie within all windows of a band
    spare_rows: int  # that do too, but are in none of those totals

    @property
    def cost(self) -> float:
        """Loads for each output, beyond the two of each row."""
        return (self.earlier + self.spare_rows + tuning.BAND_COST) / self.outputs

    @property
    def depth(self) -> int:
        """The most additions that one value goes through."""
        return self.rows + max(self.earlier, self.spare_rows) + 2


def bands_of(windows: Windows) -> Bands:
    """About as many outputs in a band as bands in a window, which keeps the scratch small."""
    taps, stride = windows.taps, windows.advance

    def having(outputs: int) -> Bands:
        whole, spare = divmod(taps, outputs * stride)
        return Bands(outputs, outputs * stride, whole - 1, spare)

    most = min(taps // stride, max(tuning.LONGEST_BAND, 3 * math.isqrt(taps) // (2 * stride)))
    return min(map(having, range(most // 2 + 1, most + 1)), key=lambda bands: bands.cost)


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
