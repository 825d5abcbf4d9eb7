"""Race workloads, and turn the times into speedups."""

from __future__ import annotations

import platform
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NotRequired, TypedDict

from bench import machine, timing
from bench.race.contenders import RIVALS
from bench.race.worker import Outcome, Worker, WorkerError
from bench.race.workload import BEYOND_CACHE, FAMILIES, Workload

HOPELESS = 4  # a peer that is so many times slower than the best gets only one turn


class Row(TypedDict):
    """One raced line. Dictionaries are by contender, and lack those that did not run it."""

    workload: str
    us: dict[str, float]
    speedups: dict[str, float]
    faults: list[str]
    speedup: NotRequired[float]  # over the fastest peer
    roof: NotRequired[float]
    onednn_impl: NotRequired[str]
    onednn_tuned: NotRequired[bool]


class Results(TypedDict):
    """What `--json` saves."""

    table: str
    machine: str
    gap: NotRequired[float]  # seconds of other work between calls
    rows: list[Row]


def describe(field: Mapping[str, Worker]) -> str:
    """One sentence of hardware and versions."""
    versions = [field[name].call(machine.version, name) for name in machine.TITLES if name in field]
    return f"{machine.hardware()}; Python {platform.python_version()}, {', '.join(versions)}."


def race(line: str, field: Mapping[str, Worker], turns: int, gap: float = 0.0) -> Row:
    w = Workload(line)
    entered = [name for name in field if name != "copy" or w.bytes_moved() >= BEYOND_CACHE]
    outcomes, faults = _enter(line, {name: field[name] for name in entered})
    seconds = {name: field[name].turn(gap) for name in outcomes}
    best = min((time for name, time in seconds.items() if name in RIVALS), default=0.0)
    close = [name for name, time in seconds.items() if name not in RIVALS or time < HOPELESS * best]
    seconds |= timing.interleave({name: partial(field[name].turn, gap) for name in close}, turns)
    us = {name: time * 1e6 for name, time in seconds.items()}
    row: Row = {"workload": line, "us": us, "speedups": _speedups(w, us), "faults": faults}
    if row["speedups"]:
        row["speedup"] = min(row["speedups"].values())
    if "copy" in us and "primnorm" in us:
        row["roof"] = us["copy"] / us["primnorm"]
    if "onednn" in outcomes:
        row["onednn_impl"] = outcomes["onednn"].impl
        row["onednn_tuned"] = "jit" in row["onednn_impl"]  # the others are portable C++
    return row


def by_family(rows: Sequence[Row]) -> dict[str, list[float]]:
    """The speedups of each family that has any, and then of all."""
    raced = [(Workload(row["workload"]).family, row["speedup"]) for row in rows if "speedup" in row]
    groups = {
        name: [speedup for family, speedup in raced if name in (family, "all")]
        for name in (*FAMILIES, "all")
    }
    return {name: speedups for name, speedups in groups.items() if speedups}


def _enter(line: str, field: Mapping[str, Worker]) -> tuple[dict[str, Outcome], list[str]]:
    """Load a workload everywhere and compare the results: who can run it, and the faults."""
    outcomes, faults = {}, []
    for name, worker in field.items():
        try:
            outcomes[name] = worker.enter(line)
        except (NotImplementedError, WorkerError) as error:
            if name not in RIVALS or isinstance(error, WorkerError):
                faults.append(f"{name}: {error}")
    samples = [(name, o.sample) for name, o in outcomes.items() if o.sample is not None]
    for name, sample in samples[1:]:
        first, expected = samples[0]
        if sample.shape != expected.shape or not Workload(line).agree(sample, expected):
            faults.append(f"{name} and {first} disagree")
    return outcomes, faults


def _speedups(w: Workload, us: Mapping[str, float]) -> dict[str, float]:
    """Like against like: a peer that allocates its result meets our allocating call."""
    rival = dict.fromkeys(RIVALS, "primnorm") | {"xla": "primnorm_new"}
    if w.op != "reorder":
        rival["torch"] = "primnorm_new"
    return {peer: us[peer] / us[ours] for peer, ours in rival.items() if {peer, ours} <= us.keys()}
