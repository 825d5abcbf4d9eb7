"""Where arrays lie within their pages should matter little, and so should allocating the result."""

from functools import partial

import numpy as np
import pytest

import primnorm as pn
from bench import timing
from bench.race import contenders
from bench.race.job import Job
from bench.race.onednn import aligned_zeros
from bench.race.workload import Workload

PAGE = 4096
# Bytes into a page. The input starts at 16, as NumPy's large arrays do.
OFFSETS = 0, 16, 32, 64, 128, 256, 512, 1024, 2048, 4032
LINES = [
    "layer_norm 64x768 ab float32",
    "layer_norm 16384x768 ab float32 post=gelu",
    "layer_norm_backward 512x96 ab float32",
    "layer_norm_backward 12288x768 ab float32",
    "batch_norm 1x64x40x40 nchw float32",
    "batch_norm 16x64x112x112 nhwc float32 post=silu",
    "batch_norm_backward 16x64x112x112 nhwc float32",
    "softmax 64x1000 ab float32",
    "softmax 12000x1024 ab float32",
    "max_pool 1x64x40x40 nhwc float32 k=3 s=1 p=1",
    "avg_pool 16x64x112x112 nchw float32 k=3 s=1 p=1",
    "avg_pool_backward 16x64x112x112 nhwc float32 k=2 s=2",
    "resize 1x3x1080x1920 nhwc uint8 size=720x1280 m=linear aa=0",
    "reorder 1x64x112x112 nchw float32 to=nhwc",
    "reorder 16x64x112x112 nhwc float32 to=nchw",
    "reorder 4096x4096 ab float32 to=ba",
    "reorder 256x512 ab float16 as=float32",
    "reorder 4096x4096 ab float32 as=bfloat16",
]


def placements(array):
    """Copies that share one block of memory, and so the same pages."""
    block = aligned_zeros([array.nbytes + PAGE], np.uint8)
    for offset in OFFSETS:
        placed = block[offset : offset + array.nbytes].view(array.dtype).reshape(array.shape)
        yield offset, placed


def seconds_of(calls, target):
    time = timing.time_turn if target.timed else timing.time_once
    return target.interleave({name: partial(time, call) for name, call in calls.items()}, 5)


@pytest.fixture(autouse=True)
def one_thread():
    before = pn.get_num_threads()
    pn.set_num_threads(1)
    yield
    pn.set_num_threads(before)


@pytest.mark.parametrize("line", LINES)
def test_where_out_lies(line, target):
    call, allocating = (
        contenders.prepare(n, Workload(line)).run for n in ("primnorm", "primnorm_new")
    )
    calls = {offset: partial(call, out=out) for offset, out in placements(call.keywords["out"])}
    assert np.array_equal(Job(calls[32]).sample(), Job(allocating).sample())
    seconds = seconds_of({**calls, "new": allocating}, target)
    new, usual = seconds.pop("new"), seconds[16]
    with target.together():
        target.at_most(
            1.25, max(seconds.values()) / min(seconds.values()), f"worst out over best, {line}"
        )
        target.at_most(max(1.1, 1 + 0.5e-6 / usual), new / usual, f"allocating over out=, {line}")


@pytest.mark.parametrize("rows", [64, 12288])
def test_where_a_second_input_lies(rows, target):
    x = np.random.default_rng(0).standard_normal((rows, 768), np.float32)
    others = dict(placements(x))
    others[0][...] = x
    functions = {
        "layer_norm_backward": lambda dy: partial(pn.layer_norm_backward, dy, x, None, None),
        "add_rms_norm": lambda residual: partial(pn.add_rms_norm, x, residual),
        "a gated SiLU": lambda gate: partial(pn.apply, x, ["silu", pn.post.mul(gate)]),
    }
    with target.together():
        for name, bound in functions.items():
            seconds = seconds_of({n: bound(other) for n, other in others.items()}, target).values()
            target.at_most(
                1.25, max(seconds) / min(seconds), f"worst operand over best, {name} of {rows}x768"
            )
