"""Races as a bar chart of the speedup over the fastest peer."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from bench.race.scoreboard import Results, Row
from bench.report.tables import heading, no_tuned_peer

WON, UNTUNED, LOST = "#1f6fb2", "#a9c9e5", "#d1495b"
LEGEND = {WON: "primnorm is faster", UNTUNED: "faster, but no peer is tuned", LOST: "slower"}


def draw(races: Sequence[Results], path: Path) -> None:
    height = 1.6 + 0.18 * max(len(race["rows"]) for race in races)
    figure = Figure(figsize=(7 * len(races), height), layout="constrained")
    panels = figure.subplots(1, len(races), sharex=True, squeeze=False)[0]
    for panel, race in zip(panels, races, strict=True):
        _draw_bars(panel, [row for row in race["rows"] if "speedup" in row])
        panel.set_title(heading(race))
    handles = [Patch(color=color, label=label) for color, label in LEGEND.items()]
    figure.legend(handles=handles, loc="outside upper center", ncols=3, frameon=False)
    machines = dict.fromkeys(race["machine"] for race in races)
    figure.supxlabel("\n".join(machines), fontsize=8, wrap=True)
    figure.savefig(path, dpi=110)
    print("wrote", path)


def _draw_bars(panel: Axes, rows: Sequence[Row]) -> None:
    colors = [LOST if r["speedup"] < 1 else UNTUNED if no_tuned_peer(r) else WON for r in rows]
    bars = panel.barh(range(len(rows)), [r["speedup"] - 1 for r in rows], left=1, color=colors)
    panel.bar_label(bars, [f"{r['speedup']:.2f}" for r in rows], fontsize=7, padding=2)
    panel.set_yticks(range(len(rows)), [r["workload"] for r in rows], fontsize=7.5)
    panel.set_ylim(len(rows) - 0.4, -0.6)
    panel.set_xscale("log", base=2)
    panel.xaxis.set_major_formatter("{x:g}×")
    panel.use_sticky_edges = False
    panel.margins(x=0.12)  # room for the labels
    panel.axvline(1, color="black", linewidth=0.8)
    panel.set_xlabel("speedup over the fastest peer")
    panel.spines[["top", "right"]].set_visible(False)
