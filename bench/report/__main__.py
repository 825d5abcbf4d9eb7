"""Regenerate the races in results.md, the charts, and the headline of speed.md and the README.

It runs every race, unless it is given files from `--save`, or from a race's `--json`.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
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
    parser.add_argument("--save", type=Path, help="a folder for each race's rows")
    args = parser.parse_args()
    if args.save:
        args.save.mkdir(parents=True, exist_ok=True)
    races: list[Results] = [json.loads(path.read_text()) for path in args.saved]
    for number, race in enumerate([] if races else _race_all(args.turns, args.seed, tables.GAP)):
        races.append(race)
        if args.save:
            (args.save / f"{number:02}.json").write_text(json.dumps(race, indent=1))
    rows = [row for race in races for row in race["rows"]]
    if faults := [f"{row['workload']}: {fault}" for row in rows for fault in row["faults"]]:
        sys.exit("\n".join(["no report, because of these faults:", *faults]))
    if not all(any("speedup" in row for row in race["rows"]) for race in races):
        sys.exit("no report: a race needs primnorm and at least one peer")
    markdown.replace_section(args.docs / "results.md", "races", tables.section(races))
    markdown.replace_section(args.docs / "speed.md", "headline", headline.table(races))
    if args.docs == markdown.DOCS:
        markdown.replace_section(markdown.ROOT / "README.md", "headline", headline.table(races))
    charted = [race for race in races if race["table"] in workload.TABLES and not race.get("gap")]
    chart.draw_lines(charted, args.docs / "races.png")
    chart.draw_families(races, args.docs / "speed.png")


def _race_all(turns: int, seed: int, pause: float) -> Iterator[Results]:
    from bench.chains import race as chains
    from bench.wide import table as wide

    for gap in 0.0, pause:
        for name, path in workload.TABLES.items():
            yield race_table(name, workload.read(path), turns, gap=gap)
    yield race_table(random_workloads.title(seed), random_workloads.draw(seed), turns)
    yield streams.race_table(list(streams.STREAMS), range(seed, seed + STREAM_SEEDS))
    yield race_table("images", workload.read(workload.IMAGES), turns, wanted=["opencv"])
    resizes = workload.read(workload.RESIZES)
    yield race_table("resizes", resizes, turns, wanted=contenders.RESIZING_PEERS)
    with machine.one_core():
        lines = workload.read(workload.ONE_CORE)
        one_core = race_table("one_core", lines, turns, wanted=[contenders.PLAIN_C])
    yield one_core
    yield chains.race_table(turns)
    yield wide.race_table(seed, turns)  # last, since it loads the peers into this process


if __name__ == "__main__":
    main()
