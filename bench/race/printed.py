"""Race a whole table, printing each line as it finishes."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from bench.race import contenders, scoreboard, worker
from bench.race.scoreboard import Results


def race_table(
    table: str,
    lines: Sequence[str],
    turns: int,
    peers_only: bool = False,
    gap: float = 0.0,
    wanted: Sequence[str] = contenders.PEERS,
) -> Results:
    peers = contenders.installed(wanted)
    if missing := [peer for peer in wanted if peer not in peers]:
        print("not installed, so left out:", *missing)
    names = [*peers, "copy"] if peers_only else [*peers, "copy", "primnorm", "primnorm_new"]
    width, rows = max(map(len, lines)), []
    print("microseconds".ljust(width), *(f"{name:>12}" for name in names), "speedup    roof")
    with worker.field(names) as field:
        machine = scoreboard.describe(field)
        for line in lines:
            row = scoreboard.race(line, field, turns, gap)
            times = (_cell(row["us"].get(name), 12, 1) for name in names)
            ratios = (_cell(ratio, 7, 2) for ratio in (row.get("speedup"), row.get("roof")))
            print(line.ljust(width), *times, *ratios, *row["faults"], flush=True)
            rows.append(row)
    for family, speedups in scoreboard.by_family(rows).items():
        print(
            f"{family}: worst {min(speedups):.2f}, median {statistics.median(speedups):.2f};"
            f" {sum(speedup < 1 for speedup in speedups)} of {len(speedups)} lost"
        )
    return {"table": table, "machine": machine, "gap": gap, "rows": rows}


def _cell(value: float | None, width: int, decimals: int) -> str:
    return ("-" if value is None else f"{value:.{decimals}f}").rjust(width)
