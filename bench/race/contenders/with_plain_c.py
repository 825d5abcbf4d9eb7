"""The yardsticks in `bench/race/plain/`: an ordinary AVX2 loop on one thread. They need gcc."""

from __future__ import annotations

import ctypes
import functools
import math
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from bench import formulas
from bench.race.job import Job
from bench.race.onednn import Array, aligned_zeros
from bench.race.workload import SCALE, Workload

SOURCES = Path(__file__).parents[1] / "plain"
FLAGS = "-O3", "-mavx2", "-mfma", "-mf16c", "-fno-math-errno", "-shared", "-fPIC"

Loop = tuple[str, dict[str, int]]  # its name, and the sizes that differ from the workload's own


def job(w: Workload) -> Job:
    name, changed = loop_for(w)
    n, c, h, width = (*w.dims, 1, 1)[:4]
    sizes = {"n": n, "c": c, "h": h, "w": width, "k": w.k, "s": w.s, "p": w.p, "relu": bool(w.post)}
    out, spare = w.new_out(), aligned_zeros([16 * c * (width + w.k) + 1024], np.float32)
    spare[0] = SCALE
    x, mean, var = _saved_by_forward(w) if w.backward else (w.x, w.mean, w.var)
    arrays = x, out, w.dy if w.backward else out, w.weight, w.bias, mean, var, spare
    words = *(array.ctypes.data for array in arrays), *(sizes | changed).values()
    record, loop = (ctypes.c_long * len(words))(*words), getattr(_library(), name)
    loop.restype = None
    return Job(lambda kept=arrays: loop(record) or out)  # type: ignore[misc]


def loop_for(w: Workload) -> Loop:
    """Raises NotImplementedError if no loop takes this kind of work, or these sizes."""
    if w.post not in (None, "relu") or (w.op != "reorder" and w.out_dtype != w.dtype):
        raise NotImplementedError
    choose = {"pool": _pool, "reorder": _reorder}.get(w.family, _channel_norm)
    loop = _rows(w) if w.layout == "ab" and w.family != "reorder" else choose(w)
    takes_relu = loop is not None and loop[0] in ("norm_last", "norm_blocked")
    if loop is None or (w.post and not takes_relu):
        raise NotImplementedError
    return loop


@functools.cache
def _library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/plain.so"
        subprocess.run(["gcc", *FLAGS, *sorted(SOURCES.glob("*.c")), "-o", path, "-lm"], check=True)
        return ctypes.CDLL(path)


def _saved_by_forward(w: Workload) -> tuple[Array, Array, Array]:
    """x, its mean and its variance. A max pool has its winning taps in place of x."""
    if w.family == "pool":
        taps = formulas.winning_taps(w.x.transpose(0, 3, 1, 2), w.k, w.s, w.p)
        return np.ascontiguousarray(taps.transpose(0, 2, 3, 1), np.uint8), w.mean, w.var
    kept = "a" if w.layout == "ab" else "c"
    letters = filter(str.isalpha, w.layout.lower())
    axes = tuple(axis for axis, letter in enumerate(letters) if letter != kept)
    mean, var = (np.asarray(f(w.x, axes, np.float64), np.float32) for f in (np.mean, np.var))
    return w.x, mean, var


def _rows(w: Workload) -> Loop | None:
    match w.op, w.dtype.name:
        case "layer_norm" | "rms_norm", "float32" | "bfloat16" if w.dims[1] % 32 == 0:
            return w.op + "_bf16" * (w.dtype.itemsize == 2), {}
        case "layer_norm_backward", "float32" if w.dims[1] % 16 == 0:
            return w.op, {}
        case "softmax", "float32" if w.dims[1] >= 8:
            return w.op, {}
    return None


def _channel_norm(w: Workload) -> Loop | None:
    (n, c), pixels = w.dims[:2], math.prod(w.dims[2:])
    flat = {"h": 1, "w": pixels}
    layout = {"nc": "last", "nhwc": "last", "nchw": "planes", "nChw8c": "blocked"}.get(w.layout)
    kind = {"batch_norm_train": "train", "batch_norm_backward": "backward"}.get(w.op, w.op)
    match kind, layout, w.dtype.name:
        case "batch_norm", "last" | "blocked", "float32" if c % 8 == 0:
            return f"norm_{layout}", flat
        case "batch_norm", "last", "bfloat16" if c % 16 == 0:
            return "norm_last_bf16", flat
        case "batch_norm", "last", "int8" if c % 32 == 0:
            return "norm_last_int8", flat
        case "batch_norm", "planes", "float32" if pixels >= 8:
            return "norm_planes", flat
        case "batch_norm", "planes", "float16" if pixels % 8 == 0:
            return "norm_planes_f16", flat
        case "batch_norm", "planes", "int8" if pixels >= 32:
            return "norm_planes_int8", flat
        case "train" | "backward", "last", "float32" if c % 16 == 0:
            return f"{kind}_last", flat | {"k": 1, "s": 1}
        case "train" | "backward", "planes" | "blocked", "float32" if c % 8 == 0 and pixels >= 8:
            return f"{kind}_{layout}", flat
        case "group_norm", "last", "float32" if c % 16 == 0 and c % w.groups == 0:
            return "train_last", flat | {"k": n, "s": c // w.groups}
        case "group_norm", "planes", "float32" if pixels >= 8 and c % w.groups == 0:
            return "group_planes", flat | {"s": c // w.groups}
    return None


def _pool(w: Workload) -> Loop | None:
    if w.rank != 2 or not (w.layout == "nhwc" or (w.layout == "nchw" and w.dims[1] == 1)):
        return None
    _, c, height, width = w.dims
    halves = w.k == w.s == 2 and not w.p and height % 2 == 0
    match w.op, w.dtype.name:
        case "max_pool", "float32" | "int8" if w.k in (2, 3) and c * w.dtype.itemsize % 32 == 0:
            return "max_last_int8" if w.dtype.itemsize == 1 else "max_last_f32", {}
        case "max_pool_backward", "float32" if w.k in (2, 3) and w.s <= w.k and c % 8 == 0:
            return "max_last_backward", {}
        case "avg_pool", "float32" if w.k == height == width and not w.p and c % 64 == 0:
            return "global_average", {}
        case "avg_pool", "uint8" if halves and c in (1, 4) and width * c % 64 == 0:
            return "halve_bytes", {}
        case "avg_pool", "uint8" if halves and c == 3 and width % 16 == 0:
            return "halve_rgb", {}
        case "avg_pool", "uint8" if w.s == 1 and w.k == 2 * w.p + 1 < 128 and width * c % 32 == 0:
            return "box_bytes", {}
    return None


def _reorder(w: Workload) -> Loop | None:
    (n, c), pixels, size = w.dims[:2], math.prod(w.dims[2:]), math.prod(w.dims)
    has_whole_blocks = n % 16 == 0 and c % 16 == 0
    match w.dtype.name, w.out_dtype.name:
        case "float32", "float32":
            return _transposition(w)
        case "float32", "int8" if w.to == w.layout and size >= 32:
            return "quantize", {"n": size}
        case "float32", "int8" if w.to == "OIhw4i16o4i" and has_whole_blocks:
            is_taken = w.layout == "hwio" or (w.layout == "oihw" and 2 <= pixels <= 16)
            return (f"pack_{w.layout}", {"w": pixels}) if is_taken else None
        case "float32", "float16" if w.to == w.layout and size % 8 == 0:
            return "to_halves", {"n": size}
        case "float16", "float32" if w.to == w.layout and size % 8 == 0:
            return "from_halves", {"n": size}
        case "uint8", "float32" if (w.layout, w.to, c, pixels % 8) == ("nhwc", "nchw", 3, 0):
            return "rgb_to_planes", {"w": pixels}
    return None


def _transposition(w: Workload) -> Loop | None:
    (n, c), pixels = w.dims[:2], math.prod(w.dims[2:])
    match w.layout, w.to:
        case "abcd", "acbd" if w.dims[3] % 16 == 0:
            return "swap_runs", {}
        case "hwio", "OIhw16i16o" if n % 16 == 0 and c % 16 == 0:
            return "block_weights", {"w": pixels}
        case "ab", "ba":
            matrices = 1, n, c
        case "nchw", "nhwc":
            matrices = n, c, pixels
        case "nhwc", "nchw":
            matrices = n, pixels, c
        case "nchw", "nChw8c" if c % 8 == 0:
            matrices = n * c // 8, 8, pixels
        case "nChw16c", "nchw" if c % 16 == 0:
            matrices = n * c // 16, pixels, 16
        case _:
            return None
    sizes = dict(zip("nhw", matrices, strict=True))
    return ("transpose", sizes) if min(matrices[1:]) >= 8 else None
