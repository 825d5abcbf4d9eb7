"""The same kinds of work at other sizes, to show that a kernel was not tuned to a table's."""

from __future__ import annotations

import random
from collections.abc import Sequence

from bench.race.contenders.with_plain_c import loop_for
from bench.race.workload import Workload

MOST_COLOURS = 4  # so few channels, or taps of weights, are part of the kind of work
ATTEMPTS = 100_000


def resized(lines: Sequence[str], seed: int) -> list[str]:
    """Each line keeps its C loop. Its sizes, and the bytes that it moves, change by up to 2×."""
    source = random.Random(seed)
    return [_resized(line, source) for line in lines]


def _resized(line: str, source: random.Random) -> str:
    old, (op, _, *rest) = Workload(line), line.split()
    is_global = old.family == "pool" and old.dims[2:] == (old.k, old.k)
    for _ in range(ATTEMPTS):
        dims = [n if n <= MOST_COLOURS else round(n * 2 ** source.uniform(-1, 1)) for n in old.dims]
        options = [f"k={dims[2]}" if is_global and word[:2] == "k=" else word for word in rest]
        drawn = " ".join([op, "x".join(map(str, dims)), *options])
        new = Workload(drawn)
        is_comparable = 0.5 <= new.bytes_moved() / old.bytes_moved() <= 2
        if is_comparable and new.dims != old.dims and _loop_name(new) == _loop_name(old):
            return drawn
    raise ValueError(f"found no other sizes for {line!r}")


def _loop_name(w: Workload) -> str | None:
    try:
        return loop_for(w)[0]
    except NotImplementedError:
        return None
