"""Race primnorm against PyTorch on what a server sees: one layer, and a new size at every call.

Each library has a fresh process, and primnorm an empty kernel cache. Five untimed calls span the
range of sizes. Then 100 random ones are timed, once each, with the result allocated.

speedup: PyTorch's total over ours.  stalls: our calls that took 20 ms more than a repeat of them.
"""

from __future__ import annotations

import itertools
import math
import os
import re
import statistics
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from bench.cli import new_parser
from bench.race.scoreboard import Results, Row, describe
from bench.race.worker import Worker, field
from bench.timing import time_once

TITLE = "streams"
CALLS, STALL_SECONDS = 100, 0.02
WARM_UP = 1, 0.5, 0.2, 0.05, 0  # how far along their ranges the sizes are


class Stream(NamedTuple):
    """Both functions take their library, the input, and a vector of ones along its channels."""

    shape: tuple[int | range, ...]
    ours: Callable[..., Any]
    theirs: Callable[..., Any]


class Outcome(NamedTuple):
    seconds: float
    stalls: int


def _sides(low: int, high: int) -> tuple[range, range]:
    return range(low, high), range(low, high)


def _as_nchw(x: Any) -> Any:
    return x.permute(0, 3, 1, 2)


STREAMS = {
    "layer_norm": Stream(
        (range(1, 600), 768),
        lambda pn, x, w: pn.layer_norm(x, w, w),
        lambda f, x, w: f.layer_norm(x, (768,), w, w),
    ),
    "rms_norm": Stream(
        (range(1, 400), 2048),
        lambda pn, x, w: pn.rms_norm(x, w),
        lambda f, x, w: f.rms_norm(x, (2048,), w),
    ),
    "softmax": Stream(
        (12, *_sides(1, 400)),
        lambda pn, x, _: pn.softmax(x),
        lambda f, x, _: f.softmax(x, -1),
    ),
    "silu": Stream(
        (range(1, 400), 1536), lambda pn, x, _: pn.apply(x, "silu"), lambda f, x, _: f.silu(x)
    ),
    "batch_norm nchw": Stream(
        (1, 64, *_sides(12, 200)),
        lambda pn, x, w: pn.batch_norm(x, weight=w, bias=w, mean=w, var=w, post_ops="relu"),
        lambda f, x, w: f.batch_norm(x, w, w, w, w).relu_(),
    ),
    "batch_norm_train ncw": Stream(
        (range(2, 17), 80, range(50, 900)),
        lambda pn, x, w: pn.batch_norm(x, weight=w, bias=w),
        lambda f, x, w: f.batch_norm(x, None, None, w, w, True),
    ),
    "group_norm nchw": Stream(
        (1, 320, *_sides(8, 72)),
        lambda pn, x, w: pn.group_norm(x, 32, w, w),
        lambda f, x, w: f.group_norm(x, 32, w, w),
    ),
    "group_norm nhwc": Stream(
        (1, *_sides(8, 72), 320),
        lambda pn, x, w: pn.group_norm(x, 32, w, w, layout="nhwc"),
        lambda f, x, w: f.group_norm(_as_nchw(x), 32, w, w),
    ),
    "max_pool nchw": Stream(
        (1, 64, *_sides(20, 200)),
        lambda pn, x, _: pn.max_pool(x, 3, 2, 1),
        lambda f, x, _: f.max_pool2d(x, 3, 2, 1),
    ),
    "max_pool nhwc": Stream(
        (1, *_sides(20, 200), 64),
        lambda pn, x, _: pn.max_pool(x, 3, 2, 1, layout="nhwc"),
        lambda f, x, _: f.max_pool2d(_as_nchw(x), 3, 2, 1),
    ),
    "avg_pool photo": Stream(
        (1, *_sides(200, 1400), 3),
        lambda pn, x, _: pn.avg_pool(x, 2, layout="nhwc"),
        lambda f, x, _: f.avg_pool2d(_as_nchw(x), 2),
    ),
    "adaptive_avg_pool": Stream(
        (1, 512, *_sides(7, 40)),
        lambda pn, x, _: pn.adaptive_avg_pool(x, 7),
        lambda f, x, _: f.adaptive_avg_pool2d(x, 7),
    ),
    "global average": Stream(
        (1, 512, *_sides(7, 40)),
        lambda pn, x, _: pn.adaptive_avg_pool(x, 1),
        lambda f, x, _: f.adaptive_avg_pool2d(x, 1),
    ),
    "reorder": Stream(
        (1, *_sides(20, 200), 48),
        lambda pn, x, _: pn.reorder(x, "nhwc", "nchw"),
        lambda _, x, __: _as_nchw(x).contiguous(),
    ),
}


def _run(name: str, is_ours: bool, seed: int, calls: int) -> Outcome:
    stream, rng = STREAMS[name], np.random.default_rng(seed)
    wrap: Callable[[Any], Any]
    if is_ours:
        import primnorm

        call, wrap = partial(stream.ours, primnorm), np.asarray
    else:
        import torch

        call, wrap = partial(stream.theirs, torch.nn.functional), torch.from_numpy

    def shape(fraction: float | None) -> list[int]:
        def pick(sizes: range) -> int:
            return sizes[int((rng.random() if fraction is None else fraction) * (len(sizes) - 1))]

        return [size if isinstance(size, int) else pick(size) for size in stream.shape]

    channels = next((n for n in stream.shape[1:] if isinstance(n, int)), 1)
    ones = wrap(np.ones(channels, np.float32))
    data = rng.standard_normal(math.prod(shape(1)), np.float32)
    shapes = [shape(fraction) for fraction in (*WARM_UP, *[None] * calls)]
    inputs = [wrap(data[: math.prod(each)].reshape(each)) for each in shapes]
    first, again = (
        [time_once(partial(call, x, ones)) for x in inputs][len(WARM_UP) :] for _ in range(2)
    )
    return Outcome(
        sum(first), sum(a > b + STALL_SECONDS for a, b in zip(first, again, strict=True))
    )


def race(name: str, seed: int, calls: int = CALLS, is_cold: bool = True) -> tuple[Outcome, Outcome]:
    """PyTorch's outcome and ours. Unless it `is_cold`, primnorm may use its usual kernel cache."""
    outcomes = []
    for is_ours in (False, True):
        with tempfile.TemporaryDirectory() as cache:
            variables: Mapping[str, str] = {"PRIMNORM_CACHE_DIR": cache} if is_cold else {}
            with mock.patch.dict(os.environ, variables), Worker() as worker:
                outcomes.append(worker.call(_run, name, is_ours, seed, calls))
    return outcomes[0], outcomes[1]


def race_table(names: Sequence[str], seeds: Iterable[int]) -> Results:
    """It prints each line as it finishes. A row's times are those of the average call."""
    print(f"{f'ms for {CALLS} calls':24} {'torch':>9} {'primnorm':>9} speedup stalls")
    rows = list[Row]()
    for seed, name in itertools.product(seeds, names):
        theirs, ours = race(name, seed)
        speedup = theirs.seconds / ours.seconds
        times = f"{1e3 * theirs.seconds:9.1f} {1e3 * ours.seconds:9.1f}"
        print(f"{name:24} {times} {speedup:7.2f} {ours.stalls:6}", flush=True)
        us = {"torch": theirs.seconds * 1e6 / CALLS, "primnorm_new": ours.seconds * 1e6 / CALLS}
        line, speedups = f"{name}, seed {seed}", {"torch": speedup}
        rows.append(Row(workload=line, us=us, speedups=speedups, faults=[], speedup=speedup))
    figures = [row["speedup"] for row in rows]
    print(f"speedup: worst {min(figures):.2f}, median {statistics.median(figures):.2f}")
    with field(["primnorm", "torch"]) as workers:
        return {"table": TITLE, "machine": describe(workers), "rows": rows}


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument(
        "pattern", nargs="?", default="", help="race the streams matching this regex"
    )
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if not (names := [name for name in STREAMS if re.search(args.pattern, name)]):
        parser.error(f"no stream matches {args.pattern!r}")
    race_table(names, [args.seed])


if __name__ == "__main__":
    main()
