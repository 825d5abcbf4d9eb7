"""What `fuse` promises beside the race of chains: memory, training, small calls and compiling."""

from __future__ import annotations

import os
from functools import partial
from unittest import mock

import numba
import numpy as np
import pytest

import primnorm as pn
from bench import timing
from bench.chains import contenders
from bench.chains.race import fits_the_cache, race
from bench.models import tiny_gpt
from bench.race.worker import Worker

SMALL = [line for line in contenders.table() if fits_the_cache(line)]
LARGE = [line for line in contenders.table() if not fits_the_cache(line)]
WITH_SEVERAL_WINDOWS = "top_hat", "similarity", "opening"


def test_chains_agree_with_their_plain_and_rewritten_forms():
    rows = list(race(SMALL, 1, ["numpy", "rewritten", "primnorm"]))
    assert not [fault for row in rows for fault in row["faults"]]


def megabytes_beyond_results(line):
    chain, shapes = contenders.table()[line]
    arrays, fused = contenders.arguments(shapes), pn.fuse(contenders.as_written(chain))
    growth = -(-400_000_000 // sum(each.nbytes for each in arrays))
    if len(shapes[0]) > 1 and shapes[0][0] > 1:
        repeats = [growth if a.ndim > 1 and len(a) == len(arrays[0]) else 1 for a in arrays]
        arrays = [a.repeat(n, 0) if n > 1 else a for a, n in zip(arrays, repeats, strict=True)]
    fused(*arrays)
    pn.free_memory()
    resident = _resident_megabytes("VmRSS")
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # the peak starts anew
    results = fused(*arrays)
    sizes = [each.nbytes for each in (results if type(results) is tuple else [results])]
    return _resident_megabytes("VmHWM") - resident - sum(sizes) / 1e6


def _resident_megabytes(field):
    with open("/proc/self/status") as file:
        return next(int(line.split()[1]) for line in file if line.startswith(field)) * 1024 / 1e6


def test_memory_beyond_the_results(target):
    lines = [line for line in LARGE if not line.startswith(WITH_SEVERAL_WINDOWS)]
    with Worker() as worker:
        extra = {
            n: worker.call(megabytes_beyond_results, n)
            for n in lines[: None if target.timed else 1]
        }
    worst = max(extra, key=extra.get)
    target.at_most(
        32, extra[worst], f"chains on up to 400 MB: most MB beyond the results, in {worst}"
    )


def test_a_training_step_outside_its_matmuls(target):
    size = {} if target.timed else {"layers": 1, "width": 32, "vocabulary": 2048}
    tokens = np.random.default_rng(0).integers(2048, size=(8, 129), dtype=np.int32)
    models = {
        "plain": tiny_gpt.TinyGPT(lambda f: f, **size),
        "fused": tiny_gpt.TinyGPT(pn.fuse, **size),
    }
    for _ in range(3):
        np.testing.assert_allclose(*(model.train(tokens) for model in models.values()), rtol=1e-4)

    def outside_matmuls(model):
        model.matmul_seconds = 0
        return timing.time_once(lambda: model.train(tokens)) - model.matmul_seconds

    seconds = target.interleave({name: partial(outside_matmuls, m) for name, m in models.items()})
    share = seconds["fused"] / seconds["plain"]
    target.at_most(
        0.25, share, "a small GPT's training step outside matmuls: time fused over plain"
    )


@numba.njit(error_model="numpy")
def adam_by_hand(p, g, m, v, step):
    first, second, f = np.float32(1 - 0.9**step), np.float32(1 - 0.999**step), np.float32
    for i in range(len(p)):
        m[i] = m[i] * f(0.9) + f(0.1) * g[i]
        v[i] = v[i] * f(0.999) + f(0.001) * g[i] * g[i]
        p[i] -= f(1e-3) * (m[i] / first) / (np.sqrt(v[i] / second) + f(1e-8))


@pytest.mark.parametrize("size", [1 << 18, 1 << 23])
def test_adam_beside_a_loop_by_hand(target, size):
    """Each call has a new step number, so each is recorded anew."""
    arrays, steps = contenders.arguments([(size,)] * 4), iter(range(1, 1 << 40))
    fused = pn.fuse(tiny_gpt.adam)
    ratio = target.speedup(
        lambda: adam_by_hand(*arrays, next(steps)), lambda: fused(*arrays, next(steps))
    )
    target.at_most(1.2, ratio, f"Adam on {size} parameters: time fused over an @njit loop")


def sum_of_two(x, y):
    return x + y


def gated(x, y):
    return x / (1 + np.exp(-x)) * y


def block_end(x, y):
    h = x + y
    return pn.rms_norm(h * 2, y), h


def standardized(x, y):
    return (x - x.mean()) / x.std() + y


def pooled(x, y):
    return pn.max_pool(np.maximum(x + y, 0), 2, axes=0)


TINY = {sum_of_two: 1, gated: 5, block_end: 3, standardized: 5, pooled: 3}  # their operations


@pytest.mark.parametrize("function", TINY, ids=lambda function: function.__name__)
def test_256_values(target, function):
    arrays, calls = contenders.arguments([(256,)] * 2), []

    def with_a_side_effect(x, y):
        calls.clear()
        return function(x, y)

    def microseconds(f):
        f(*arrays)
        return timing.time_turn(lambda: [f(*arrays) for _ in range(100)]) * 1e4

    sides = {"plain": function, "closed": pn.fuse(function), "other": pn.fuse(with_a_side_effect)}
    us = target.interleave({name: partial(microseconds, f) for name, f in sides.items()}, 5)
    name, extra = function.__name__, (us["other"] - us["plain"]) / TINY[function]
    with target.together():
        target.at_most(
            1, us["closed"] / us["plain"], f"{name} of 256 values: time fused over plain"
        )
        target.at_most(4, extra, f"{name} with a side effect: µs more for each operation")


def first_call_seconds(line):
    return timing.time_once(contenders.job("primnorm", line).run)


def test_first_calls(target, tmp_path):
    seconds = {}
    for number, line in enumerate(SMALL if target.timed else SMALL[:1]):
        empty_cache = {"PRIMNORM_CACHE_DIR": str(tmp_path / str(number))}
        with mock.patch.dict(os.environ, empty_cache), Worker() as worker:
            seconds[line] = worker.call(first_call_seconds, line)
    worst = max(seconds, key=seconds.get)
    target.at_most(
        3, seconds[worst], f"a chain's first call, with no cache: most seconds, in {worst}"
    )
