"""Our threads must not stall against those of NumPy's BLAS, which spin after each matmul."""

from __future__ import annotations

import importlib.util

import numpy as np
import pytest

from bench.race.job import Job
from bench.race.worker import Worker

# Many pairs are timed as one call: stalls can be rare and long, and a median would hide them.
PAIRS = 100


def alternation(imported_first: str, threads: int | None) -> Job:
    importlib.import_module(imported_first)
    import primnorm as pn

    if threads:
        pn.set_num_threads(threads)
    rng = np.random.default_rng(0)
    x, matrix = (rng.standard_normal((rows, 768), np.float32) for rows in (128, 768))
    weight, bias = rng.standard_normal((2, 768), np.float32)

    def run() -> None:
        for _ in range(PAIRS):
            pn.layer_norm(x @ matrix, weight, bias)

    return Job(run)


@pytest.mark.parametrize(("imported_first", "bound"), [("numpy", 1.15), ("torch", 1.3)])
def test_default_threads_cost_little(imported_first, bound, target):
    if not importlib.util.find_spec(imported_first):
        pytest.skip(f"needs {imported_first}")
    with Worker() as default, Worker() as serial:
        default.load(alternation, imported_first, None)
        serial.load(alternation, imported_first, 1)
        seconds = target.interleave({"default": default.turn, "serial": serial.turn})
    label = f"matmul + layer_norm, default threads over one, {imported_first} imported first"
    target.at_most(bound, seconds["default"] / seconds["serial"], label)
