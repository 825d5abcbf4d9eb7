"""The machine as a plan sees it, and the thresholds that follow from it."""

from __future__ import annotations

import math
from typing import NamedTuple

# Below this many elements a call takes microseconds with a general kernel, so a kernel compiled
# for its particular channel count or window would never repay its compile.
WORTH_SPECIALIZING = 1 << 13
# And from this many, one for the very length of short rows does.
WORTH_UNROLLING = 1 << 16


class Target(NamedTuple):
    isa: str
    register: int  # bytes
    unroll: int  # registers that an inner loop works on at once
    l1: int
    l2: int
    l3: int
    l3_cores: int
    cores: int

    def threads_for(self, moved: int) -> int:
        """How many threads have enough to do. Starting one costs as much as a fraction of L2."""
        return max(1, moved // min(self.l2 // 4, 256 << 10))

    def is_beyond_cache(self, moved: int) -> bool:
        """Whether the result would leave the cache anyway, so that its stores should stream."""
        return 3 * moved > 2 * self.l3 * max(1, self.cores // self.l3_cores)

    @property
    def cache_per_core(self) -> int:
        """The most that a thread can expect to find again in some cache."""
        return max(self.l2, self.l3 // (2 * self.l3_cores))

    def task_bytes(self, total: int) -> int:
        """A task's size: long beside a kernel call, yet leaving several tasks for every core."""
        if self.threads_for(2 * total) == 1:
            return max(total, 1)
        return max(self.l1 // 2, min(total // (8 * self.cores), self.l2 // 4))

    def widths(self, size: int, period: int = 1, unroll: int | None = None) -> tuple[int, int]:
        """A kernel's narrow and wide steps, for groups of `period` elements of `size` bytes."""
        lanes = max(2, self.register // size)
        narrow = math.lcm(lanes, period) // period
        return narrow, narrow * max(1, (unroll or self.unroll) * lanes // (narrow * period))

    def fits_period(self, period: int, size: int) -> bool:
        """Whether a few registers hold a whole number of such groups."""
        lanes = max(2, self.register // size)
        return 1 < period <= 32 and math.lcm(lanes, period) <= 8 * lanes
