"""Pools and resizes of shapes that are easy to make slow."""

from functools import partial

import numpy as np
import pytest

import primnorm as pn
from bench.race import contenders
from bench.race.printed import race_table

NARROW_PICTURES = [
    f"max_pool 8x3x{2048 // width}x{width} nhwc float16 k={kernel} s={kernel}"
    for kernel in (4, 3, 2)
    for width in (8, 28, 64)
]


def test_divisors_that_vary_only_at_an_edge(target):
    x = np.random.default_rng(0).standard_normal((200, 20_000), np.float32)
    trailing_mean = partial(pn.avg_pool, x, 7, 1, [(6, 0)], axes=-1)
    counted, uncounted = (partial(trailing_mean, count_include_pad=c) for c in (True, False))
    np.testing.assert_array_equal(uncounted()[:, 6:], counted()[:, 6:])
    ratio = target.speedup(counted, uncounted, 15)
    target.at_most(1.3, ratio, "trailing mean without its padding, over one with it")


@pytest.mark.skipif(not contenders.installed(["torch"]), reason="only PyTorch takes these")
def test_narrow_pictures_of_float16(target):
    lines = NARROW_PICTURES if target.timed else NARROW_PICTURES[:1]
    rows = race_table("narrow", lines, target.turns(3), wanted=["torch"])["rows"]
    assert not [fault for row in rows for fault in row["faults"]]
    worst = min(rows, key=lambda row: row["speedup"])
    target.at_least(1, worst["speedup"], f"worst speed over PyTorch, {worst['workload']}")


@pytest.mark.parametrize("shape", [(2, 40_000), (40_000, 2)])
def test_a_resize_that_shrinks_one_axis_and_grows_another(target, shape):
    x, resize = np.ones(shape, np.float32), partial(pn.resize, layout="hw")
    ratio = target.speedup(
        lambda: resize(resize(x, 2), shape[::-1]), partial(resize, x, shape[::-1])
    )
    target.at_most(1.5, ratio, f"{shape} to its transpose's shape, over that in two calls")


def test_a_resize_of_long_windows_to_many_results(target):
    x = np.ones(33_000_000 if target.timed else 9_000_000, np.float32)
    ratio = target.speedup(*(partial(pn.resize, x, size, axes=0) for size in (32_768, 32_769)), 3)
    target.at_most(1.2, ratio, "33 million values to 32,769, over that to 32,768")
