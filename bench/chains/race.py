"""Race lines of chains, and turn the times into speedups."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from bench import machine, timing
from bench.chains import contenders
from bench.chains.contenders import PEERS
from bench.race import worker
from bench.race.scoreboard import HOPELESS, Results, Row

TITLE = "chains"


def fits_the_cache(line: str) -> bool:
    return 4 * sum(map(math.prod, contenders.table()[line][1])) < 16e6


def race_table(turns: int) -> Results:
    rows = list(race(list(contenders.table()), turns, contenders.NAMES))
    return results_of(rows)


def results_of(rows: list[Row]) -> Results:
    """In a report, our time is that of a call that allocates."""
    for row in rows:
        row["us"]["primnorm_new"] = row["us"].pop("primnorm")
    return {"table": TITLE, "machine": f"{machine.hardware()}.", "rows": rows}


def race(lines: Sequence[str], turns: int, names: Sequence[str]) -> Iterator[Row]:
    with worker.field(names) as field:
        for line in lines:
            yield _race_line(line, field, turns)


def _race_line(line: str, field: dict[str, worker.Worker], turns: int) -> Row:
    samples, faults = {}, []
    for name, each in field.items():
        try:
            samples[name] = each.load(contenders.job, name, line).sample
        except NotImplementedError:
            continue
        except worker.WorkerError as error:
            faults.append(f"{name}: {str(error)[:200]}")
    expected = np.asarray(next(iter(samples.values())))
    slack = 1 if np.array_equal(expected, expected.round()) else 1e-3 * abs(expected).max()
    faults += [f"{n} disagrees" for n, got in samples.items() if abs(got - expected).max() > slack]
    seconds = {name: field[name].turn() for name in samples}
    best = min((time for name, time in seconds.items() if name in PEERS), default=math.inf)
    close = [name for name, time in seconds.items() if time < HOPELESS * best or name == "primnorm"]
    seconds |= timing.interleave({name: partial(field[name].turn) for name in close}, turns)
    speedups = {name: time / seconds["primnorm"] for name, time in seconds.items()}
    row: Row = {
        "workload": line,
        "us": {name: time * 1e6 for name, time in seconds.items()},
        "speedups": {name: each for name, each in speedups.items() if name != "primnorm"},
        "faults": faults,
    }
    if rivals := [speedups[name] for name in PEERS if name in speedups]:
        row["speedup"] = min(rivals)
    return row
