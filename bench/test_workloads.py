"""Both workload tables on pytest-benchmark, one group per workload.

The calls run in the race's workers, so that no library's idle threads disturb another's.
Each round of a benchmark is one turn there, and counts as that turn's time per call.
"""

from __future__ import annotations

import functools
import re

import pytest

from bench import regression
from bench.race import workload
from bench.race.contenders import with_numpy
from bench.race.onednn import Array
from bench.race.worker import Worker
from bench.race.workload import Workload

LINES = [line for table in workload.TABLES.values() for line in workload.read(table)]


class WorkerClock:
    """A timer for pytest-benchmark that moves only by the times that workers report."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def now(self) -> float:
        return self.seconds

    def run_turn(self, worker: Worker) -> None:
        self.seconds += worker.turn()


CLOCK = WorkerClock()


@functools.cache
def exact_sample(line: str) -> Array:
    return with_numpy.exact_sample(Workload(line))


@pytest.mark.benchmark(timer=CLOCK.now)
@pytest.mark.parametrize("line", LINES, ids=lambda line: re.sub("[ =]", "-", line))
def test_workload(line, contender, benchmark, workers, baseline, pytestconfig):
    w, drill = Workload(line), pytestconfig.getoption("slow_down", None)
    is_ours = contender == "primnorm"
    worker = workers(
        "primnorm_slowed" if is_ours and drill and re.search(drill, line) else contender
    )
    try:
        outcome = worker.enter(line)
    except NotImplementedError:
        if is_ours:
            raise
        pytest.skip(f"{contender} does not do this kind of workload")
    error = with_numpy.error(outcome.sample, exact_sample(line))
    assert w.agree(outcome.sample, exact_sample(line)), f"wrong result: error {error:.2g}"
    if benchmark.disabled:  # entering has run it once
        benchmark(lambda: None)
        return

    benchmark.group = line
    benchmark.pedantic(CLOCK.run_turn, (worker,), rounds=5)
    rate = w.bytes_moved() / benchmark.stats["median"] / 1e9
    benchmark.extra_info |= {"GB/s": rate, "error": error}
    if outcome.impl:
        benchmark.extra_info["impl"] = outcome.impl
    if is_ours:
        copy = workers("copy")
        copy.enter(line)
        cost = benchmark.extra_info[regression.COST] = regression.measure(worker, copy)
        if baseline:
            baseline.check(line, cost, worker, copy)
