"""Measuring a curve, and finding the holes in it."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from bench import timing
from bench.race.worker import Worker, WorkerError
from bench.race.workload import Workload
from bench.sweep.curves import Curve

NEIGHBOURS = 2  # on each side
MOSTLY_OVERHEAD = 1e6  # bytes moved; below this a call is far behind a copy however good its kernel


class Point(NamedTuple):
    label: str
    line: str
    rate: float  # GB/s
    copy_rate: float

    @property
    def share(self) -> float:
        return self.rate / self.copy_rate


def measure(curve: Curve, field: Mapping[str, Worker], turns: int) -> Iterator[Point]:
    """The curve's points. One that fails is printed and left out."""
    for label, line in curve.lines.items():
        try:
            for worker in field.values():
                worker.enter(line)
        except (WorkerError, NotImplementedError) as error:
            print(f"FAILED {line}: {error}", flush=True)
            continue
        seconds = timing.interleave({name: worker.turn for name, worker in field.items()}, turns)
        gigabytes = Workload(line).bytes_moved() / 1e9
        yield Point(label, line, gigabytes / seconds["primnorm"], gigabytes / seconds["copy"])


def holes(curves: Sequence[Sequence[Point]], count: int) -> str:
    """The slowest points, and those that fall furthest below the points around them."""
    large = {
        p.line: p for c in curves for p in c if Workload(p.line).bytes_moved() > MOSTLY_OVERHEAD
    }
    rankings = {
        "Lowest share of a copy's speed": [(point.share, point) for point in large.values()],
        "Deepest dips (that share over its neighbours')": [d for c in curves for d in _dips(c)],
    }
    text = []
    for title, ranking in rankings.items():
        text.append(f"\n{title}:")
        text += [f"{v:6.2f} {p.rate:8.1f} GB/s  {p.line}" for v, p in sorted(ranking)[:count]]
    return "\n".join(text)


def _dips(points: Sequence[Point]) -> Iterator[tuple[float, Point]]:
    for i, point in enumerate(points):
        around = [*points[max(0, i - NEIGHBOURS) : i], *points[i + 1 : i + 1 + NEIGHBOURS]]
        if around:
            yield point.share / statistics.median(p.share for p in around), point
