"""The yardstick: a copy with as many bytes read plus written as the workload."""

from __future__ import annotations

from functools import partial

import numpy as np

from bench.race import roof
from bench.race.job import Job
from bench.race.onednn import aligned_zeros
from bench.race.workload import BEYOND_CACHE, Workload

WORTH_THREADS = 500e3  # bytes moved


def job(w: Workload) -> Job:
    moved = w.bytes_moved()
    target, source = (aligned_zeros([moved // 2], np.uint8) for _ in range(2))
    if moved < WORTH_THREADS:
        return Job(partial(np.copyto, target, source))
    copy = roof.stream_copy if moved >= BEYOND_CACHE else roof.cached_copy
    return Job(partial(copy, target, source))
