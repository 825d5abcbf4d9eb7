"""Race primnorm against oneDNN, ONNX Runtime, PyTorch, XNNPACK, OpenVINO, XLA and OpenCV.

Every contender has its own process, the same data and every core. They take turns, and
all but the one being timed are suspended, so that no idle thread pool spins against it.
A time is the median of the turns' medians. Results are compared before they are timed.

speedup: the fastest peer's time over ours. A peer that writes into a given buffer meets
our `out=` call; PyTorch and XLA allocate, and meet our allocating call, primnorm_new.
roof: a plain copy's time over ours, where the data is far larger than the cache.

plain_c is a hand-written C loop for each kind of work, on one thread: see --one-core.

A peer that is not installed is left out. ONEDNN_LIB names oneDNN's libdnnl.so.
"""

from __future__ import annotations

import json
import re
import sys
from contextlib import nullcontext
from pathlib import Path

from bench import machine
from bench.cli import new_parser
from bench.race import contenders, random_workloads, resizing, workload
from bench.race.printed import race_table


def main() -> int:
    parser = new_parser(__doc__, turns=5)
    parser.add_argument("pattern", nargs="?", default="", help="race the lines matching this regex")
    parser.add_argument("--table", help="workloads, further, images, resizes, one_core, or a file")
    parser.add_argument("--random", type=int, metavar="SEED", help="draw workloads, for a table")
    parser.add_argument("--count", type=int, default=random_workloads.COUNT, help="%(default)s")
    parser.add_argument("--peers", help=f"some of {','.join(contenders.RIVALS)}")
    parser.add_argument("--peers-only", action="store_true")
    parser.add_argument(
        "--one-core", action="store_true", help="on one core; by default, one_core against plain_c"
    )
    parser.add_argument("--resize", type=int, metavar="SEED", help="draw other sizes for plain_c")
    parser.add_argument("--gap", type=float, default=0.0, help="ms of other work between calls")
    parser.add_argument("--json", type=Path, help="also write the rows here")
    args = parser.parse_args()
    libraries = contenders.RESIZING_PEERS if args.table == "resizes" else contenders.PEERS
    usual_peers = [contenders.PLAIN_C] if args.one_core else libraries
    peers = args.peers.split(",") if args.peers else usual_peers
    if not set(peers) <= set(contenders.RIVALS):
        parser.error(f"--peers takes some of {','.join(contenders.RIVALS)}")
    tables = workload.TABLES | {
        "images": workload.IMAGES,
        "resizes": workload.RESIZES,
        "one_core": workload.ONE_CORE,
    }
    wanted = args.table or ("one_core" if args.one_core else "workloads")
    if args.random is not None:
        name = random_workloads.title(args.random)
        lines = random_workloads.draw(args.random, args.count)
    elif (table := tables.get(wanted, Path(wanted))).is_file():
        name, lines = table.stem, workload.read(table)
    else:
        parser.error(f"no table {wanted!r}")
    if args.resize is not None:
        lines = resizing.resized(lines, args.resize)
    if not (lines := [line for line in lines if re.search(args.pattern, line)]):
        parser.error(f"no workload matches {args.pattern!r}")
    with machine.one_core() if args.one_core else nullcontext():
        results = race_table(name, lines, args.turns, args.peers_only, args.gap / 1e3, peers)
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))
    return int(any(row["faults"] for row in results["rows"]))


if __name__ == "__main__":
    sys.exit(main())
