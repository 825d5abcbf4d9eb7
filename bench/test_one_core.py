"""The inner loops, on one core, beside hand-written C."""

import statistics

import pytest

from bench import machine
from bench.race import contenders, resizing, workload
from bench.race.printed import race_table

LINES = workload.read(workload.ONE_CORE)

needs_c = pytest.mark.skipif(
    not contenders.installed([contenders.PLAIN_C]), reason="needs x86-64 and gcc"
)


@needs_c
@pytest.mark.parametrize("seed", [None, 100], ids=["table", "drawn"])
def test_as_fast_as_plain_c(seed, target):
    lines = LINES if seed is None else resizing.resized(LINES, seed)
    with machine.one_core():
        rows = race_table("one_core", lines, target.turns(5), wanted=[contenders.PLAIN_C])["rows"]
    assert not [fault for row in rows for fault in row["faults"]]
    speeds = {row["workload"]: row["speedup"] for row in rows}
    worst = min(speeds, key=speeds.get)
    with target.together():
        target.at_least(0.9, statistics.median(speeds.values()), "median speed over plain C")
        target.at_least(0.7, speeds[worst], f"worst speed over plain C, {worst}")


def test_resized_lines_are_seeded_and_all_new():
    lines = resizing.resized(LINES, seed=1)
    assert lines == resizing.resized(LINES, seed=1) != resizing.resized(LINES, seed=2)
    assert all(new != old for new, old in zip(lines, LINES, strict=True))
