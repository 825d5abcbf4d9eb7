"""Regenerate the races in docs/results.md, the chart, and the headline of speed.md and the README.

It runs every race, unless it is given files saved by `python -m bench.race --json`.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path

from bench import machine, markdown, streams
from bench.cli import new_parser
from bench.race import contenders, random_workloads, workload
from bench.race.printed import race_table
from bench.race.scoreboard import Results

STREAM_SEEDS = 3


def main() -> None:
    # Imported here, since every worker process imports the main module again.
    from bench.report import chart, headline, tables

    parser = new_parser(__doc__, turns=9)
    parser.add_argument("saved", nargs="*", type=Path, help="use these rows, and do not race")
    parser.add_argument("--docs", type=Path, default=markdown.DOCS, help="the folder to write in")
    parser.add_argument("--seed", type=int, default=1, help="of random workloads and streams")
    args = parser.parse_args()
    races: list[Results] = [json.loads(path.read_text()) for path in args.saved]
    races = races or _race_all(args.turns, args.seed, tables.GAP)
    rows = [row for race in races for row in race["rows"]]
    if faults := [f"{row['workload']}: {fault}" for row in rows for fault in row["faults"]]:
        sys.exit("\n".join(["no report, because of these faults:", *faults]))
    if not all(any("speedup" in row for row in race["rows"]) for race in races):
        sys.exit("no report: a race needs primnorm and at least one peer")
    markdown.replace_section(args.docs / "results.md", "races", tables.section(races))
    markdown.replace_section(args.docs / "speed.md", "headline", headline.table(races))
    if args.docs == markdown.DOCS:
        markdown.replace_section(args.docs.parent / "README.md", "headline", headline.table(races))
    charted = [race for race in races if race["table"] in workload.TABLES and not race.get("gap")]
    chart.draw(charted, args.docs / "speed.png")


def _race_all(turns: int, seed: int, pause: float) -> list[Results]:
    tables = [
        race_table(name, workload.read(path), turns, gap=gap)
        for gap in (0.0, pause)
        for name, path in workload.TABLES.items()
    ]
    tables += [
        race_table(random_workloads.title(seed), random_workloads.draw(seed), turns),
        streams.race_table(list(streams.STREAMS), range(seed, seed + STREAM_SEEDS)),
        race_table("images", workload.read(workload.IMAGES), turns, wanted=["opencv"]),
        race_table(
            "resizes", workload.read(workload.RESIZES), turns, wanted=contenders.RESIZING_PEERS
        ),
    ]
    with machine.one_core():
        lines = workload.read(workload.ONE_CORE)
        return [*tables, race_table("one_core", lines, turns, wanted=[contenders.PLAIN_C])]


if __name__ == "__main__":
    main()
