"""Races as Markdown."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from bench import markdown
from bench.machine import TITLES
from bench.race.contenders import PEERS
from bench.race.scoreboard import Results, Row

HEADINGS = {"workloads": "Main workloads", "further": "Further shapes"}
# Only oneDNN names its kernels. Another peer counts as tuned if it beats oneDNN's fallback by this.
TUNED_MARGIN = 2
GAP = 1e-3  # seconds of other work between calls, in the second race of each table

LEGEND = f"""\
Times are in microseconds. A peer's column holds its time over primnorm's, so above 1 primnorm
is faster; lost lines are in **bold**. PyTorch allocates its result, except in a reorder, and so
meets primnorm's allocating call; the other peers meet the `out=` call. Roof is a streaming copy's
time over primnorm's, for lines beyond the cache. "With pauses" is the speedup over the fastest
peer when every library does {1e3 * GAP:g} ms of other work, on one thread, between its calls.

- A dash: the peer was not raced on that line, for lack of the operation, layout or dtype.
- †: oneDNN has no tuned kernel for the line on this CPU, and ran its portable fallback.
- ‡: no peer seems to have a tuned kernel, since none is {TUNED_MARGIN}× as fast as that fallback.
  These speedups say more about the peers than about primnorm."""


def section(races: Sequence[Results]) -> str:
    header = [
        "Workload",
        "`out=`",
        "Allocating",
        *(TITLES[p] for p in PEERS),
        "Fastest peer",
        "With pauses",
        "Roof",
    ]
    parts = [LEGEND]
    paused = {row["workload"]: row for race in races if race.get("gap") for row in race["rows"]}
    for race in (race for race in races if not race.get("gap")):
        rows = race["rows"]
        table = markdown.table(header, (_cells(row, paused.get(row["workload"])) for row in rows))
        summary = [_summary("Speedup over the fastest peer", rows), _allocation(rows)]
        if own := [paused[row["workload"]] for row in rows if row["workload"] in paused]:
            summary.insert(1, _summary("With pauses", own))
        parts += [f"### {heading(race)}", race["machine"], "\n".join(summary), table]
    return "\n\n".join(parts)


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


def _cells(row: Row, paused: Row | None) -> list[str]:
    peers = {peer: _speedup(row["speedups"].get(peer)) for peer in PEERS}
    if not row.get("onednn_tuned", True):
        peers["onednn"] += " †"
    return [
        f"`{row['workload']}`" + " ‡" * no_tuned_peer(row),
        *(f"{row['us'][name]:,.1f}" for name in ("primnorm", "primnorm_new")),
        *peers.values(),
        _speedup(row.get("speedup")),
        _speedup(paused.get("speedup") if paused else None),
        f"{row['roof']:.2f}" if "roof" in row else "",
    ]


def _speedup(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.2f}" if value >= 1 else f"**{value:.2f}**"
