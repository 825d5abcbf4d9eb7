"""Races as Markdown."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

import numpy as np

from bench import markdown
from bench.machine import TITLES
from bench.race import random_workloads
from bench.race.contenders import PEERS
from bench.race.scoreboard import Results, Row, by_family
from bench.wide import TITLE as WIDE_TITLE

HEADINGS = {
    "workloads": "Main workloads",
    "further": "Further shapes",
    "streams": "A new size at every call",
    "images": "Images",
    "resizes": "Resizing",
    "one_core": "One core, against plain C",
    "chains": "Fused functions",
}
_PEER_TITLES = TITLES | {
    "plain_c": "Plain C",
    "inductor": "`torch.compile`",
    "bottleneck": "bottleneck",
    "rewritten": "Rewritten into post-ops",
}
_OUR_TITLES = {"primnorm": "`out=`", "primnorm_new": "Allocating"}
# Only oneDNN names its kernels. Another peer counts as tuned if it beats oneDNN's fallback by this.
TUNED_MARGIN = 2
GAP = 1e-3  # seconds of other work between calls, in the second race of each table

LEGEND = f"""\
Times are in microseconds. A peer's column holds its time over primnorm's, so above 1 primnorm
is faster; lost lines are in **bold**. XLA allocates its result, as does PyTorch outside reorders,
so they meet primnorm's allocating call; the other peers meet the `out=` call. Roof is a streaming
copy's time over primnorm's, for lines beyond the cache. "With pauses" is the speedup over the
fastest peer when every library does {1e3 * GAP:g} ms of other work, on one thread, between calls.

- A dash: the peer was not raced on that line, for lack of the operation, layout or dtype.
- †: oneDNN has no tuned kernel for the line on this CPU, and ran its portable fallback.
- ‡: no peer seems to have a tuned kernel, since none is {TUNED_MARGIN}× as fast as that fallback.
  These speedups say more about the peers than about primnorm."""


def section(races: Sequence[Results]) -> str:
    parts = [LEGEND]
    paused = {race["table"]: race["rows"] for race in races if race.get("gap")}
    for race in (race for race in races if not race.get("gap")):
        parts += [f"### {heading(race)}", race["machine"]]
        if race["table"].startswith(random_workloads.TITLE):
            parts += _distribution(race["rows"])
        elif is_wide(race):
            lost = [row for row in race["rows"] if row["speedup"] < 1]
            parts += [_summary("Speedup over the fastest peer", race["rows"]), *_lost(lost)]
        else:
            parts += _every_line(race["rows"], paused.get(race["table"], []))
    return "\n\n".join(parts)


def _every_line(rows: Sequence[Row], paused: Sequence[Row]) -> list[str]:
    summary = [
        _summary("Speedup over the fastest peer", rows),
        _summary("With pauses", paused) if paused else "",
        _allocation(rows),
    ]
    return ["\n".join(filter(None, summary)), _table(rows, paused)]


def _distribution(rows: Sequence[Row]) -> list[str]:
    """Each family's speedups, and the lines that are lost."""
    header = ["Family", "Lines", "Worst", "Lower quartile", "Median", "Upper quartile", "Lost"]
    families = [
        [
            family,
            str(len(speedups)),
            *map(_speedup, np.percentile(speedups, [0, 25, 50, 75])),
            str(sum(speedup < 1 for speedup in speedups)),
        ]
        for family, speedups in by_family(rows).items()
    ]
    lost = [row for row in rows if row.get("speedup", 1) < 1]
    return [markdown.table(header, families), *_lost(lost)]


def _lost(rows: Sequence[Row]) -> list[str]:
    return ["The lost lines:", _table(rows)] if rows else []


def is_wide(race: Results) -> bool:
    return race["table"].startswith(WIDE_TITLE)


def _table(rows: Sequence[Row], paused: Sequence[Row] = ()) -> str:
    """A column that would be empty is left out."""
    with_pauses = {row["workload"]: row.get("speedup") for row in paused}
    lines = [_cells(row, with_pauses.get(row["workload"])) for row in rows]
    header = [title for title in lines[0] if any(line[title].strip("-") for line in lines)]
    return markdown.table(header, ([line[title] for title in header] for line in lines))


def _allocation(rows: Sequence[Row]) -> str:
    ratios = [row["us"]["primnorm_new"] / row["us"]["primnorm"] for row in rows if "roof" in row]
    if not ratios:
        return ""
    return (
        f"- Beyond the cache, the allocating call takes {statistics.median(ratios):.2f}× the time"
        f" of `out=` in the median, and {max(ratios):.2f}× at worst."
    )


def heading(race: Results) -> str:
    return HEADINGS.get(race["table"], race["table"])


def no_tuned_peer(row: Row) -> bool:
    if row.get("onednn_tuned", True):
        return False
    fastest = min(time for name, time in row["us"].items() if name in PEERS)
    return fastest * TUNED_MARGIN > row["us"]["onednn"]


def _summary(title: str, rows: Sequence[Row]) -> str:
    speedups = [row["speedup"] for row in rows if "speedup" in row]
    text = (
        f"- {title}: median {statistics.median(speedups):.2f}, "
        f"worst {min(speedups):.2f}; {sum(s < 1 for s in speedups)} of {len(speedups)} lines lost."
    )
    contested = [row["speedup"] for row in rows if "speedup" in row and not no_tuned_peer(row)]
    if 0 < len(contested) < len(speedups):
        text += f" Without the ‡ lines the median is {statistics.median(contested):.2f}."
    return text


def _cells(row: Row, with_pauses: float | None) -> dict[str, str]:
    peers = {
        title: _speedup(row["speedups"].get(peer))
        for peer, title in _PEER_TITLES.items()
        if peer != "primnorm"
    }
    if not row.get("onednn_tuned", True):
        peers[TITLES["onednn"]] += " †"
    return {
        "Workload": f"`{row['workload']}`" + " ‡" * no_tuned_peer(row),
        **{title: f"{row['us'][c]:,.1f}" for c, title in _OUR_TITLES.items() if c in row["us"]},
        **peers,
        "Fastest peer": _speedup(row.get("speedup")),
        "With pauses": _speedup(with_pauses),
        "Roof": f"{row['roof']:.2f}" if "roof" in row else "",
    }


def _speedup(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.2f}" if value >= 1 else f"**{value:.2f}**"
