"""Race every public function against the fastest of PyTorch, NumPy, OpenCV and bottleneck.

Dtypes, layouts, views, axes, options and sizes are drawn from the seed. Half of the lines fit the
cache. All run on one thread, and allocate their results.
"""

from __future__ import annotations

import json
import re
import statistics
import sys
from pathlib import Path

from bench.cli import new_parser
from bench.wide import table


def main() -> int:
    parser = new_parser(__doc__, turns=3)
    parser.add_argument("pattern", nargs="?", default="", help="of a line's number or function")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, default=table.COUNT, help="%(default)s")
    parser.add_argument("--json", type=Path, help="also write the rows here")
    args = parser.parse_args()
    results = table.race_table(args.seed, args.turns, args.count, re.compile(args.pattern).search)
    if not (speedups := [row["speedup"] for row in results["rows"]]):
        parser.error(f"no line matches {args.pattern!r}")
    lost = f"{sum(speedup < 1 for speedup in speedups)} of {len(speedups)} lost"
    print(f"worst {min(speedups):.2f}, median {statistics.median(speedups):.2f}; {lost}")
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))
    return int(any(row["faults"] for row in results["rows"]))


if __name__ == "__main__":
    sys.exit(main())
