"""Regression tracking that survives a noisy machine.

Absolute times drift by a third between runs on a shared machine. So a workload's cost is
its time over that of a copy of as many bytes, the two timed in alternate turns.
"""

from __future__ import annotations

import json
import statistics
from dataclasses import dataclass
from pathlib import Path

from bench.race.worker import Worker

COST = "time_over_copy"  # the key in a benchmark's extra_info
DEFAULT_TOLERANCE = 1.4
TURNS = 9
RETRIES = 2


def measure(ours: Worker, copy: Worker) -> float:
    """The cost of the workload that both workers hold."""
    return statistics.median(ours.turn() / copy.turn() for _ in range(TURNS))


@dataclass(frozen=True)
class Baseline:
    costs: dict[str, float]  # by workload line
    tolerance: float = DEFAULT_TOLERANCE

    @classmethod
    def load(cls, path: Path, tolerance: float) -> Baseline:
        """Read a file saved by pytest-benchmark."""
        saved = json.loads(path.read_text())["benchmarks"]
        costs = {b["group"]: b["extra_info"][COST] for b in saved if COST in b["extra_info"]}
        return cls(costs, tolerance)

    def check(self, line: str, cost: float, ours: Worker, copy: Worker) -> None:
        """Fail if the cost has grown. A burst of noise passes; a slower kernel stays slow."""
        assert line in self.costs, f"the baseline lacks {line!r}: save a new one"
        limit = self.costs[line] * self.tolerance
        for _ in range(RETRIES):
            if cost > limit:
                cost = measure(ours, copy)
        assert cost <= limit, f"regression: {line} costs {cost / self.costs[line]:.2f}x as much"
