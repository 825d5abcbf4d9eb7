"""Race `pn.fuse` against the compilers that fuse, Inductor and XLA, and against eager PyTorch.

Every contender runs the same source in a process of its own, and allocates its result.

speedup: the fastest of those three's time over ours. numpy: the chain without the decorator.
rewritten: the chain in primnorm's other functions and post-ops, where that can be done.
"""

from __future__ import annotations

import json
import re
import statistics
import sys
from pathlib import Path

from bench.chains import contenders
from bench.chains.race import fits_the_cache, race, results_of
from bench.cli import new_parser


def main() -> int:
    parser = new_parser(__doc__, turns=5)
    parser.add_argument("pattern", nargs="?", default="", help="race the lines matching this regex")
    parser.add_argument("--lists", default=",".join(contenders.LISTS), help="%(default)s")
    parser.add_argument("--peers", default=",".join(contenders.NAMES[:-1]), help="%(default)s")
    parser.add_argument("--json", type=Path, help="also write the rows here")
    args, rows = parser.parse_args(), []
    lines = [n for n in contenders.table(*args.lists.split(",")) if re.search(args.pattern, n)]
    names = [*filter(None, args.peers.split(",")), "primnorm"]
    print(f"{'microseconds':34}", *(f"{name:>9}" for name in names), "speedup")
    for row in race(lines, args.turns, names):
        rows.append(row)
        times = (f"{row['us'][n]:9.0f}" if n in row["us"] else f"{'-':>9}" for n in names)
        speedup = f"{row['speedup']:7.2f}" if "speedup" in row else ""
        print(f"{row['workload']:34}", *times, speedup, *row["faults"], flush=True)
    if args.json:
        args.json.write_text(json.dumps(results_of(rows), indent=1))
    if speedups := {row["workload"]: row["speedup"] for row in rows if "speedup" in row}:
        cached = [each for line, each in speedups.items() if fits_the_cache(line)] or [float("nan")]
        print(
            f"speedup: worst {min(speedups.values()):.2f},"
            f" median {statistics.median(speedups.values()):.2f},"
            f" in cache {statistics.median(cached):.2f}"
        )
    return int(not rows or any(row["faults"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
