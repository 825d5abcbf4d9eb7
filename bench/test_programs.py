"""Speed in a program: sizes that change, results that are allocated, and tiny calls."""

import statistics
import timeit

import numpy as np
import pytest

import primnorm as pn
from bench import streams
from bench.race import contenders
from bench.race.worker import Worker
from bench.test_memory import status_mb
from bench.timing import time_once

needs_torch = pytest.mark.skipif(not contenders.installed(["torch"]), reason="needs PyTorch")


@needs_torch
def test_a_new_size_at_every_call(target):
    speedups, stalls = {}, 0
    for name in streams.STREAMS:
        theirs, ours = streams.race(name, 0, target.turns(streams.CALLS), is_cold=target.timed)
        speedups[name] = theirs.seconds / ours.seconds
        stalls += ours.stalls
    target.at_most(0, stalls, "streams of new sizes, stalls")
    median, worst = statistics.median(speedups.values()), min(speedups, key=speedups.get)
    target.at_least(1.6, median, "streams of new sizes, median speedup")
    target.at_least(1.2, speedups[worst], f"streams of new sizes, worst speedup ({worst})")


def growing_cache_speedup():
    """One pass each, with the kernel loaded. The plans for all lengths are made within it."""
    q = np.random.default_rng(0).integers(-128, 128, 3 * 600 * 64, np.int8)
    arrays = [q[: 3 * length * 64].reshape(3, length, 64) for length in range(1, 601)]
    scale = np.float32(0.05)
    np.testing.assert_array_equal(pn.dequantize(q, scale), q.astype(np.float32) * scale)
    theirs = sum(time_once(lambda q=q: q.astype(np.float32) * scale) for q in arrays)
    return theirs / sum(time_once(lambda q=q: pn.dequantize(q, scale)) for q in arrays)


def test_an_array_that_grows_by_a_row_each_call(target):
    with Worker() as worker:
        speedup = worker.call(growing_cache_speedup)
    target.at_least(1, speedup, "dequantize 3xLx64, L from 1 to 600, speedup over NumPy")


@pytest.mark.parametrize(
    "line",
    [
        "layer_norm 8192x4096 ab float32",
        "batch_norm 32x64x112x112 nhwc float32",
        "reorder 4096x4096 ab float32 to=ba",
    ],
)
def test_allocating_a_large_result(line, workers, target):
    sides = {name: workers(name) for name in ("primnorm", "primnorm_new")}
    for worker in sides.values():
        worker.enter(line)
    seconds = target.interleave({name: worker.turn for name, worker in sides.items()}, 15)
    target.at_most(
        1.1, seconds["primnorm_new"] / seconds["primnorm"], f"allocating over out=, {line}"
    )


def test_a_bias_gradient_comes_with_the_backward_pass(target):
    dy, u = np.random.default_rng(0).standard_normal((2, 2048, 512), np.float32)
    steps = [pn.post.add(u[0].copy()), "gelu"]

    def together():
        return pn.apply_backward(dy, u, steps, return_operand_grads=True)[1][0]

    def apart():
        return pn.apply_backward(dy, u, steps).sum(0)

    np.testing.assert_allclose(together(), apart(), atol=1e-3)
    ratio = target.speedup(apart, together, turns=9)
    target.at_most(1.3, ratio, "bias and GELU backward: with the bias gradient over NumPy's sum")


def time_ratio(target, ours, theirs, names):
    """Of two statements that are too short to time one by one."""
    np.testing.assert_allclose(eval(ours, names), eval(theirs, names), atol=1e-5)
    timers = {code: timeit.Timer(code, globals=names) for code in (ours, theirs)}
    turns = {code: lambda timer=timer: timer.timeit(2000) for code, timer in timers.items()}
    seconds = target.interleave(turns, 41)
    return seconds[ours] / seconds[theirs]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("pn.transpose(square)", "square.T.copy()"),
        ("pn.cast(values, np.float16)", "values.astype(np.float16)"),
        ("pn.cast(values, np.float64)", "values.astype(np.float64)"),
    ],
)
def test_a_call_on_256_values(ours, theirs, target):
    values = np.random.default_rng(0).standard_normal(256, np.float32)
    names = {"np": np, "pn": pn, "values": values, "square": values.reshape(16, 16)}
    target.at_most(2, time_ratio(target, ours, theirs, names), f"{ours} over {theirs}")


@needs_torch
def test_a_prepared_row(target):
    import torch

    x, w, b = np.random.default_rng(0).standard_normal((3, 768), np.float32)
    names = {"op": pn.prepare(pn.layer_norm, x[None], w, b), "x": x[None], "F": torch.nn.functional}
    names |= {"tx": torch.from_numpy(x[None]), "w": torch.from_numpy(w), "b": torch.from_numpy(b)}
    ratio = time_ratio(target, "op(x)", "F.layer_norm(tx, (768,), w, b)", names)
    target.at_most(1 / 3, ratio, "a prepared 1x768 layer_norm over PyTorch's")


def growth_over_lengths(count):
    signal = np.random.default_rng(0).standard_normal(4_100_000, np.float32)

    def pool(length):
        x = signal[:length].reshape(1, 1, length)
        pn.max_pool(x, (2,), return_indices=True)
        pn.adaptive_avg_pool(x, (1_000_003,))
        pn.adaptive_max_pool(x, (1000,), return_indices=True)

    pool(4_000_000)
    pn.free_memory()
    before = status_mb("VmRSS")
    for number in range(1, count + 1):
        pool(4_000_000 + 197 * number)
    pn.free_memory()
    return status_mb("VmRSS") - before


def test_many_long_signals_do_not_grow_the_process(target):
    with Worker() as worker:
        growth = worker.call(growth_over_lengths, target.turns(500))
    target.at_most(50, growth, "MB that 500 signal lengths near 4 million add")
