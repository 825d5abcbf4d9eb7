"""Timing in short turns, so that a drifting machine slows both sides of a ratio alike."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping

TURN_SECONDS = 0.025

Turn = Callable[[], float]


def time_once(call: Callable[[], object]) -> float:
    """The seconds that one call takes."""
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def time_turn(call: Callable[[], object], gap: float = 0.0) -> float:
    """The median seconds per call over one turn, with `gap` seconds of other work before each."""
    call()  # the other side's turn has emptied the caches
    times: list[float] = []
    end = time.perf_counter() + TURN_SECONDS
    while len(times) < 2 or time.perf_counter() < end:
        resume = time.perf_counter() + gap
        while time.perf_counter() < resume:
            pass
        times.append(time_once(call))
    return statistics.median(times)


def interleave(sides: Mapping[str, Turn], turns: int) -> dict[str, float]:
    """Let the sides take turns, and return the median of each one's times."""
    rounds = [{name: turn() for name, turn in sides.items()} for _ in range(turns)]
    return {name: statistics.median(times[name] for times in rounds) for name in sides}
