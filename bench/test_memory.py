"""With `out=`, a call on a 400 MB input needs little memory of its own."""

from __future__ import annotations

import ctypes
import gc
import re
import sys
from pathlib import Path

import pytest

import primnorm as pn
from bench.race import contenders
from bench.race.worker import Worker
from bench.race.workload import Workload

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's /proc")

INPUT_MB = 400
REORDERS = [
    "reorder 10000x10000 ab float32 to=ba",
    "reorder 25x100x200x200 nchw float32 to=nChw16c",
    "reorder 25x100x200x200 nhwc float32 to=nchw as=int8",
]
RESIZES = [
    "resize 1x1x20000x20000 nchw uint8 size=7000x9000 m=cubic aa=1",
    "resize 1x4x10000x10000 nhwc uint8 size=8x8 m=lanczos aa=1",
    "resize 25x100x200x200 nhwc float32 size=300x300 m=linear aa=0",
    "resize 1x1x400x500x500 ncdhw float32 size=90x700x100 m=cubic aa=1",
    "resize 1x1x100000000 ncw float32 size=30000000 m=linear aa=1",
    "resize 1x1x100000000 ncw float32 size=10 m=linear aa=1",
    "resize_backward 1x1x10000x10000 nchw float32 size=3000x12000 m=cubic aa=1",
]
BORDERS_AND_VARIANCE = [
    "var_pool 1x1x10000x10000 nchw float32 k=31 s=1 p=15 mode=reflect",
    "avg_pool 1x1x10000x10000 nchw float32 k=301 s=1 p=150 mode=wrap",
    "max_pool 1x1x100000000 ncw float32 k=101 s=1 p=50 mode=wrap",
]
LEAN = REORDERS + RESIZES + BORDERS_AND_VARIANCE
NORMS = [
    "layer_norm 25000x4000 ab float32",
    "layer_norm 50000x4000 ab bfloat16",
    "layer_norm_backward 25000x4000 ab float32",
    "rms_norm 25000x4000 ab float32",
    "rms_norm_backward 25000x4000 ab float32",
    "batch_norm 25x100x200x200 nhwc float32 relu=1",
    "batch_norm_train 25x100x200x200 nchw float32",
    "batch_norm_backward 25x100x200x200 nhwc float32",
    "group_norm 25x100x200x200 nhwc float32 g=10",
    "group_norm_backward 25x100x200x200 nchw float32 g=10",
]
POOLS = [
    "max_pool 25x100x200x200 nhwc float32 k=3 s=2 p=1",
    "max_pool 1x1x10000x10000 nchw float32 k=31 s=1 p=15",
    "avg_pool 25x100x200x200 nchw float32 k=2 s=2",
    "avg_pool 1x1x10000x10000 nchw float32 k=3 s=1 p=1",
    "max_pool_backward 1x1x10000x10000 nchw float32 k=3 s=2 p=1",
    "avg_pool_backward 1x1x10000x20000 nchw bfloat16 k=3 s=2 p=1",
]


def status_mb(key: str) -> float:
    match = re.search(rf"{key}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) * 1024 / 1e6


def extra_mb(line: str) -> float:
    """How far one call raises this process's peak resident memory."""
    # The warm-up compiles the kernels and starts the threads. Its scratch is freed again.
    half, full = Workload(line), Workload(line)
    largest = half.dims.index(max(half.dims))
    half.dims = tuple(n // 2 if axis == largest else n for axis, n in enumerate(half.dims))
    contenders.prepare("primnorm", half).run()
    del half
    pn.free_memory()
    job = contenders.prepare("primnorm", full)
    assert full.x.nbytes == INPUT_MB * 1e6
    return peak_mb(job.run)


def peak_mb(call) -> float:
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)  # or the call could reuse freed pages unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status_mb("VmRSS")
    call()
    return status_mb("VmHWM") - before


@pytest.mark.parametrize("line", LEAN + NORMS + POOLS)
def test_extra_memory(line, target):
    with Worker() as worker:
        extra = worker.call(extra_mb, line)
    target.at_most(32 if line in LEAN else INPUT_MB / 10, extra, f"extra MB, {line}")
