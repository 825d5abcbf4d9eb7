"""Every public function, beside the call that a user would otherwise make."""

import inspect

import pytest

import primnorm as pn

for peer in ("torch", "cv2", "bottleneck"):
    pytest.importorskip(peer)

from bench.wide import table  # noqa: E402

SEED = 1234
SETTINGS = {
    "explain",
    "free_memory",
    "fuse",  # which the chains race
    "get_num_threads",
    "prepare",
    "set_num_threads",
    "show_config",
}


def test_the_table_has_every_function():
    functions = {name for name in pn.__all__ if inspect.isroutine(getattr(pn, name))}
    assert {name for _, name in table.KINDS} == functions - SETTINGS


def test_none_is_much_slower(target):
    """Untimed, it only compares results: those of each kind, in cache."""
    if target.timed:
        rows = table.race_table(SEED, turns=3)["rows"]
    else:
        in_cache = lambda label: int(label.split()[0]) % 2 == 0  # noqa: E731
        rows = table.race_table(SEED, 0, 2 * len(table.KINDS), in_cache)["rows"]
    assert not [(row["workload"], fault) for row in rows for fault in row["faults"]]
    worst = min(rows, key=lambda row: row["speedup"])
    with target.together():
        target.at_least(0.8, worst["speedup"], f"worst speedup, {worst['workload']}")
        target.at_most(10, sum(row["speedup"] < 1 for row in rows), f"lines lost, of {len(rows)}")
