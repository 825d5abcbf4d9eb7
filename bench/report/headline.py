"""One line for each kind of race, which together cover every workload."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from bench import markdown, streams
from bench.race import random_workloads, workload
from bench.race.scoreboard import Results
from bench.report.tables import is_wide

# What the program does, and whom it meets.
_REPEATED = "Repeats one call", "The fastest of the seven"
_PAUSED = "Does 1 ms of other work between calls", "The same"
_RANDOM = "Repeats a call of a random shape", "The same"
_OTHERS = {
    streams.TITLE: ("Gives each call a new size", "PyTorch"),
    "chains": ("Runs a function under `fuse`", "`torch.compile`, `jax.jit` and PyTorch"),
    "wide": ("Calls any function, on one thread", "PyTorch, NumPy, OpenCV and bottleneck"),
    "images": ("Pools an image", "OpenCV"),
    "resizes": ("Resizes an image", "Pillow, PyTorch and OpenCV"),
    "one_core": ("Runs on one core, in cache", "Hand-written C"),
}


def table(races: Sequence[Results]) -> str:
    speedups: dict[tuple[str, str], list[float]] = {
        kind: [] for kind in (_REPEATED, _PAUSED, _RANDOM, *_OTHERS.values())
    }
    for race in races:
        own = [row["speedup"] for row in race["rows"] if "speedup" in row]
        speedups.setdefault(_kind(race), []).extend(own)
    header = ["The program", "Against", "Median speedup", "Worst", "Lost"]
    lines = [[*kind, *_figures(own)] for kind, own in speedups.items() if own]
    return markdown.table(header, lines, text_columns=2)


def _kind(race: Results) -> tuple[str, str]:
    name = race["table"]
    if name in workload.TABLES:
        return _PAUSED if race.get("gap") else _REPEATED
    if name.startswith(random_workloads.TITLE):
        return _RANDOM
    return _OTHERS.get("wide" if is_wide(race) else name, (name, "The fastest peer"))


def _figures(speedups: Sequence[float]) -> list[str]:
    lost = f"{sum(speedup < 1 for speedup in speedups)} of {len(speedups)}"
    return [f"{statistics.median(speedups):.2f}", f"{min(speedups):.2f}", lost]
