"""Race primnorm against oneDNN, ONNX Runtime, PyTorch, XNNPACK, OpenVINO, XLA and OpenCV.

Every contender has its own process, the same data and every core. They take turns, and
all but the one being timed are suspended, so that no idle thread pool spins against it.
A time is the median of the turns' medians. Results are compared before they are timed.

speedup: the fastest peer's time over ours. A peer that writes into a given buffer meets
our `out=` call; PyTorch and XLA allocate, and meet our allocating call, primnorm_new.
roof: a plain copy's time over ours, where the data is far larger than the cache.

A peer that is not installed is left out. ONEDNN_LIB names oneDNN's libdnnl.so.
"""

from __future__ import annotations

import json
import re
import sys
from pathlib import Path

from bench.cli import new_parser
from bench.race import contenders, random_workloads, workload
from bench.race.printed import race_table


def main() -> int:
    parser = new_parser(__doc__, turns=5)
    parser.add_argument("pattern", nargs="?", default="", help="race the lines matching this regex")
    parser.add_argument(
        "--table", default="workloads", help="workloads, further, images, or a file"
    )
    parser.add_argument("--random", type=int, metavar="SEED", help="draw workloads, for a table")
    parser.add_argument("--count", type=int, default=random_workloads.COUNT, help="%(default)s")
    parser.add_argument("--peers", default=",".join(contenders.PEERS), help="%(default)s")
    parser.add_argument("--peers-only", action="store_true")
    parser.add_argument("--gap", type=float, default=0.0, help="ms of other work between calls")
    parser.add_argument("--json", type=Path, help="also write the rows here")
    args = parser.parse_args()
    if not set(peers := args.peers.split(",")) <= set(contenders.PEERS):
        parser.error(f"--peers takes some of {','.join(contenders.PEERS)}")
    tables = workload.TABLES | {"images": workload.IMAGES}
    if args.random is not None:
        name = random_workloads.title(args.random)
        lines = random_workloads.draw(args.random, args.count)
    elif (table := tables.get(args.table, Path(args.table))).is_file():
        name, lines = table.stem, workload.read(table)
    else:
        parser.error(f"no table {args.table!r}")
    if not (lines := [line for line in lines if re.search(args.pattern, line)]):
        parser.error(f"no workload matches {args.pattern!r}")
    results = race_table(name, lines, args.turns, args.peers_only, args.gap / 1e3, peers)
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))
    return int(any(row["faults"] for row in results["rows"]))


if __name__ == "__main__":
    sys.exit(main())
