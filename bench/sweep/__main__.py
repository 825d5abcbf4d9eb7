"""Plot primnorm's bytes per second beside a copy's, and print the worst holes.

A curve is named by its sweep (size, channels, row, plane, stride, dtype, unaligned) and
its kernel, as in "channels max_pool nhwc".
"""

from __future__ import annotations

import re
import sys
from collections import defaultdict
from pathlib import Path

from bench.cli import new_parser
from bench.race import worker
from bench.sweep import curves, points


def main() -> int:
    from bench.sweep import plot  # here, since every worker process imports this module again

    parser = new_parser(__doc__, turns=3)
    parser.add_argument("pattern", nargs="?", default="", help="run the curves matching this regex")
    parser.add_argument("--list", action="store_true", help="only print the curves' names")
    parser.add_argument("--holes", type=int, default=15, help="how many to print")
    parser.add_argument("--out", type=Path, default=Path(".benchmarks/sweep"), help="for the plots")
    args = parser.parse_args()
    named = {f"{curve.sweep} {curve.kernel}": curve for curve in curves.all_curves()}
    chosen = {name: curve for name, curve in named.items() if re.search(args.pattern, name)}
    if not chosen:
        parser.error(f"no curve matches {args.pattern!r}")
    if args.list:
        print(*sorted(chosen), sep="\n")
        return 0

    sweeps: dict[str, dict[str, list[points.Point]]] = defaultdict(dict)
    failed = False
    with worker.field(["primnorm", "copy"]) as field:
        for name, curve in chosen.items():
            found = list(points.measure(curve, field, args.turns))
            print(
                f"{name}, GB/s:", ", ".join(f"{p.label}: {p.rate:.1f}" for p in found), flush=True
            )
            sweeps[curve.sweep][curve.kernel] = found
            failed |= len(found) < len(curve.lines)
    for sweep, kernels in sweeps.items():
        plot.draw(sweep, kernels, args.out / f"{sweep}.png")
    print(points.holes([c for kernels in sweeps.values() for c in kernels.values()], args.holes))
    print("\nThe plots are in", args.out)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
