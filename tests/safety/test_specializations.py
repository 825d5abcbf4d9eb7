"""Every way in which planners specialise a kernel is compiled and checked, in child processes.

An assertion in LLVM ends the process, so no loop form may meet it first in a user's. Thousands of
calls are planned, each with a seeded choice of dtype and post-op. For each tail, width, period and
unrolling that any of them asks for, one call is run.
"""

import functools
import itertools

import numpy as np
import pytest

from tests.safety import pages
from tests.safety.calls import norm_call, pool_call
from tests.safety.isolation import isolated
from tests.support import BF16, F16, F32, F64, I8, U8

pytestmark = pytest.mark.slow

CHILDREN = 8
ELEMENTS = 1 << 16  # which is large enough for every specialisation
LENGTHS = [*range(1, 165), 255, 256, 512, 513, 2048, 2049]
CHANNELS = [*range(1, 67), 96, 127, 128, 129, 256]
WINDOWS = [(kernel, stride) for kernel in range(1, 6) for stride in (1, 2, 3, 4, 8)]
POST_OPS = None, None, "relu", "relu", "gelu", "hardswish"


def choices(rng, name):
    """A dtype, and a post-op if the reference can follow it through this function."""
    is_backward = name.endswith("backward")
    types = str(rng.choice([F32, F32, F32, BF16, F16, F64, *([] if is_backward else [I8, U8])]))
    post_op = POST_OPS[rng.integers(len(POST_OPS))]
    is_fused = post_op and (not is_backward or ("norm" in name and post_op == "relu"))
    return {"types": types} | ({"post_ops": post_op} if is_fused else {})


def batched(*item):
    return ELEMENTS // int(np.prod(item)) + 3, *item


def rows(rng, direction, length):
    name = str(rng.choice(["layer_norm", "rms_norm"])) + direction
    return norm_call(rng, name, batched(length), **choices(rng, name))


def channels(rng, direction, tag, count):
    name, item = f"batch_norm{direction}", (count, 7) if tag == "nwc" else (3, count)
    return norm_call(rng, name, batched(*item), tag, **choices(rng, name))


def pooled(rng, direction, tag, count, kernel, stride):
    name = str(rng.choice(["max_pool", "avg_pool"])) + direction
    shape = batched(count, 9, 11) if count > 16 else batched(count, 9, 75)
    window = {"kernel": kernel, "stride": stride, "padding": int(rng.integers(kernel // 2 + 1))}
    return pool_call(rng, name, shape, tag, **window, **choices(rng, name))


CANDIDATES = [
    functools.partial(make, direction=direction, **arguments)
    for direction in ("", "_backward")
    for make, axes in (
        (rows, {"length": LENGTHS}),
        (channels, {"tag": ["nwc", "ncw"], "count": CHANNELS}),
        (pooled, {"tag": ["nhwc"], "count": CHANNELS, "kernel": [2, 3], "stride": [2]}),
    )
    for values in itertools.product(*axes.values())
    for arguments in [dict(zip(axes, values, strict=True))]
] + [
    functools.partial(pooled, direction=direction, tag=tag, count=count, kernel=k, stride=s)
    for direction in ("", "_backward")
    for tag, count in (("nchw", 2), ("nhwc", 3), ("nhwc", 32))
    for k, s in WINDOWS
]


def candidate(number):
    return CANDIDATES[number](np.random.default_rng(number))


def loop_forms(call):
    """Each kernel with each of its tails, and apart from that with each unrolling."""
    for spec in call.specs():
        row, options = spec.row, vars(spec.kernel)
        yield spec.name, "end", row.length, row.tail, row.is_long, options.get("group")
        yield spec.name, "widths", row.channels, row.width, row.unrolled_width
        yield spec.name, "window", *map(options.get, ("unrolling", "stride", "unrolled_taps"))


@functools.cache
def covering_candidates():
    seen, chosen = set(), []
    for number in np.random.default_rng(0).permutation(len(CANDIDATES)).tolist():
        if not (forms := set(loop_forms(candidate(number)))) <= seen:
            seen |= forms
            chosen.append(number)
    return chosen


def check(numbers):
    for number in numbers:
        print(CANDIDATES[number], flush=True)  # the last line tells what crashed
        pages.check_between_pages(candidate(number))
    return len(numbers)


@pytest.mark.parametrize("child", range(CHILDREN))
def test_every_loop_form(child):
    numbers = covering_candidates()[child::CHILDREN]
    assert isolated(check, numbers) == len(numbers) > 0


def check_relu_gradients(length):
    rng = np.random.default_rng(length)
    norm_call(rng, "layer_norm_backward", (256, length), post_ops="relu").check()
    frozen = norm_call(rng, "batch_norm_backward", (32, 512, 7, 7), post_ops="relu", fixed=True)
    return len(frozen.check())


def test_a_last_vector_of_one_lane():
    assert isolated(check_relu_gradients, 257) == 3


@pytest.mark.parametrize("count", [8, 9, 15, 16, 17])
@pytest.mark.parametrize("kernel", [2, 3])
def test_max_gradients_where_few_channels_become_many(count, kernel):
    rng, shape = np.random.default_rng(count), (2, count, 9, 11)
    pool_call(rng, "max_pool_backward", shape, "nhwc", kernel=kernel, stride=2).check()
