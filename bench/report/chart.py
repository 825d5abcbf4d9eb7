"""Charts of the speedup over the fastest peer: for each family, and for each line."""

from __future__ import annotations

import statistics
import textwrap
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from bench.race import random_workloads, workload
from bench.race.scoreboard import Results, Row, by_family
from bench.report.tables import heading, is_wide, no_tuned_peer

WON, UNTUNED, LOST = "#1f6fb2", "#a9c9e5", "#d1495b"
LEGEND = {WON: "primnorm is faster", UNTUNED: "faster, but no peer is tuned", LOST: "slower"}
FAMILY_TITLES = {"norm": "Norms", "softmax": "Softmax", "pool": "Pools", "reorder": "Reorders"}


def _families(races: Sequence[Results]) -> dict[str, list[float]]:
    def of(*tables: str) -> list[Row]:
        return [row for race in races if race["table"].startswith(tables) for row in race["rows"]]

    groups = by_family(of(*workload.TABLES, random_workloads.TITLE))
    rows = {
        "Image pools, resizes": of("images", "resizes"),
        "Fused functions": of("chains"),
        "Any function": [row for race in filter(is_wide, races) for row in race["rows"]],
    }
    named = {title: groups.get(name, []) for name, title in FAMILY_TITLES.items()}
    named |= {title: [r["speedup"] for r in own if "speedup" in r] for title, own in rows.items()}
    return {title: speedups for title, speedups in named.items() if speedups}


def draw_families(races: Sequence[Results], path: Path) -> None:
    """A dot for each line, and a bar at the median."""
    families, rng = _families(races), np.random.default_rng(0)
    figure = Figure(figsize=(7, 0.7 + 0.33 * len(families)), layout="constrained")
    panel = figure.subplots()
    for place, speedups in enumerate(families.values()):
        heights = place + rng.uniform(-0.25, 0.25, len(speedups))
        colors = [LOST if each < 1 else WON for each in speedups]
        panel.scatter(np.minimum(speedups, 32), heights, 9, colors, alpha=0.6, linewidths=0)
        panel.vlines(statistics.median(speedups), place - 0.4, place + 0.4, "black", linewidth=2)
    panel.set_yticks(range(len(families)), list(families))
    panel.invert_yaxis()
    _speedup_axis(panel, "speedup over the fastest peer, up to 32×; a bar is the median")
    figure.savefig(path, dpi=110)
    print("wrote", path)


def _speedup_axis(panel: Axes, label: str) -> None:
    panel.set_xscale("log", base=2)
    panel.xaxis.set_major_formatter("{x:g}×")
    panel.axvline(1, color="black", linewidth=0.8)
    panel.set_xlabel(label)
    panel.spines[["top", "right"]].set_visible(False)


def draw_lines(races: Sequence[Results], path: Path) -> None:
    height = 1.6 + 0.18 * max(len(race["rows"]) for race in races)
    figure = Figure(figsize=(7 * len(races), height), layout="constrained")
    panels = figure.subplots(1, len(races), sharex=True, squeeze=False)[0]
    for panel, race in zip(panels, races, strict=True):
        _draw_bars(panel, [row for row in race["rows"] if "speedup" in row])
        panel.set_title(heading(race))
    handles = [Patch(color=color, label=label) for color, label in LEGEND.items()]
    figure.legend(handles=handles, loc="outside upper center", ncols=3, frameon=False)
    figure.supxlabel(textwrap.fill(races[0]["machine"], 80 * len(races)), fontsize=8)
    figure.savefig(path, dpi=110)
    print("wrote", path)


def _draw_bars(panel: Axes, rows: Sequence[Row]) -> None:
    colors = [LOST if r["speedup"] < 1 else UNTUNED if no_tuned_peer(r) else WON for r in rows]
    bars = panel.barh(range(len(rows)), [r["speedup"] - 1 for r in rows], left=1, color=colors)
    panel.bar_label(bars, [f"{r['speedup']:.2f}" for r in rows], fontsize=7, padding=2)
    panel.set_yticks(range(len(rows)), [r["workload"] for r in rows], fontsize=7.5)
    panel.set_ylim(len(rows) - 0.4, -0.6)
    _speedup_axis(panel, "speedup over the fastest peer")
    panel.use_sticky_edges = False
    panel.margins(x=0.12)  # room for the labels
