"""Draws the wide table, and races it on one thread. Both sides allocate their results."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import cv2
import numpy as np
import torch

import primnorm as pn
from bench import machine, timing
from bench.race.scoreboard import HOPELESS, Results, Row
from bench.wide import TITLE, conversions, norms, windows
from bench.wide.source import Line, Source

COUNT = 200
_SAMPLE = 4096  # values
_TOLERANCE = 0.03  # enough to tell that both sides do the same job


def _both(*names: str) -> list[str]:
    return [name + suffix for name in names for suffix in ("", "_backward")]


# What draws the lines of each function.
_MAKERS: dict[Callable[[Source, str], Line], list[str]] = {
    norms.row_norm: [*_both("layer_norm", "rms_norm"), "add_layer_norm", "add_rms_norm"],
    norms.channel_norm: _both("batch_norm", "group_norm", "instance_norm"),
    norms.moments: ["moments"],
    norms.extrema: ["extrema"],
    norms.softmax: _both("softmax", "log_softmax"),
    norms.activation: _both("apply"),
    windows.pool: [*_both("max_pool", "avg_pool"), "lp_pool"],
    windows.adaptive_pool: _both("adaptive_max_pool", "adaptive_avg_pool"),
    windows.image_filter: ["max_pool", "min_pool", "avg_pool"],
    windows.smoothing: ["gaussian_filter", "separable_filter"],
    windows.ranking: ["median_pool", "mode_pool"],
    windows.rolling: ["max_pool", "avg_pool", "var_pool"],
    windows.resize_picture: ["resize"] * 3,  # one for each method
    windows.resize_batch: _both("resize"),
    conversions.transpose: ["transpose"],
    conversions.turn_picture: ["transpose"],
    conversions.reorder: ["reorder"],
    conversions.cast: ["cast"],
    conversions.with_given_scales: ["quantize", "dequantize", "fake_quantize"],
    conversions.with_computed_scales: ["calibrate", "dynamic_quantize"],
    conversions.nibbles: ["pack_bits", "unpack_bits"],
    conversions.pack_weights: ["pack_weights"],
}
KINDS = [(make, name) for make, names in _MAKERS.items() for name in names]


def draw(seed: int, count: int = COUNT) -> Iterator[tuple[str, Callable[[], Line]]]:
    """A label for each line, and what makes it. Kinds take turns, in cache and then beyond it."""
    kinds = random.Random(seed).sample(KINDS, len(KINDS))
    for number in range(count):
        make, name = kinds[number // 2 % len(kinds)]
        source = Source(f"{seed} {number}", is_large=number % 2 == 1)
        yield f"{number} {make.__name__} {name}", partial(make, source, name)


def race(line: Line, turns: int) -> Row:
    ours = _sample(line.ours())
    faults = [
        f"{name} and primnorm disagree"
        for name, call in line.theirs.items()
        if not _agree(ours, _sample(call()), line.may_differ)
    ]
    calls: dict[str, Any] = {"primnorm_new": line.ours, **line.theirs}
    seconds = {name: timing.time_once(call) for name, call in calls.items()}
    best = min(seconds[name] for name in line.theirs)
    is_close = {name: name not in line.theirs or seconds[name] < HOPELESS * best for name in calls}
    close = {name: partial(timing.time_turn, calls[name]) for name in calls if is_close[name]}
    seconds |= timing.interleave(close, turns) if turns else {}
    us = {name: 1e6 * time for name, time in seconds.items()}
    speedups = {name: us[name] / us["primnorm_new"] for name in line.theirs}
    row: Row = {"workload": str(line), "us": us, "speedups": speedups, "faults": faults}
    row["speedup"] = min(speedups.values())
    return row


def race_table(
    seed: int, turns: int, count: int = COUNT, is_wanted: Callable[[str], Any] = bool
) -> Results:
    """It prints each line as it finishes."""
    rows = []
    with one_thread():
        for label, make in draw(seed, count):
            if is_wanted(label):
                rows.append(row := race(make(), turns))
                best = min(row["speedups"], key=row["speedups"].__getitem__)
                times = f"{row['us']['primnorm_new']:8.0f} µs {row['speedup']:6.2f} of {best:10}"
                print(f"{label.split()[0]:>3}", times, row["workload"], *row["faults"], flush=True)
    return {
        "table": f"{TITLE}{seed}",
        "machine": f"{machine.hardware()}; one thread.",
        "rows": rows,
    }


@contextmanager
def one_thread() -> Iterator[None]:
    libraries: list[tuple[Any, Any]] = [(cv2.getNumThreads(), cv2.setNumThreads)]
    libraries += [(each.get_num_threads(), each.set_num_threads) for each in (pn, torch)]
    for _, set_threads in libraries:
        set_threads(1)
    try:
        yield
    finally:
        for before, set_threads in libraries:
            set_threads(before)


def _sample(result: Any) -> Any:
    """The same elements of the main result, whoever made it."""
    result = result[0] if isinstance(result, tuple) else result
    for kind, member in (pn.Stats, "var"), (pn.Quant, "scale"), (pn.PackedWeights, "data"):
        result = getattr(result, member) if isinstance(result, kind) else result
    shape = np.shape(result) or (1,)
    numbers = np.random.default_rng(0).integers(np.prod(shape), size=_SAMPLE)
    if not isinstance(result, torch.Tensor):
        return np.reshape(result, shape)[np.unravel_index(numbers, shape)].astype(np.float64)
    return result.reshape(shape)[np.unravel_index(numbers, shape)].double().numpy()


def _agree(ours: Any, theirs: Any, may_differ: float) -> bool:
    usual = np.nanmean(abs(theirs))
    is_close = np.isclose(ours, theirs, _TOLERANCE, _TOLERANCE * usual, equal_nan=True)
    return bool(1 - is_close.mean() <= may_differ)
