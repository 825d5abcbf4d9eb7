"""How long a fresh process waits for its first result, in units of `python -c "import numba"`."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import pytest

from bench.timing import time_once

FIRST_LAYER_NORM = """
import numpy as np, primnorm as pn
weight, bias = np.ones((2, 768), "f4")
pn.layer_norm(np.ones((128, 768), "f4"), weight, bias)
"""

# The arrays are large enough for threads, whose launcher then has to be compiled too.
TIMED_CALL = """
import time, numpy as np, primnorm as pn
x = np.random.default_rng(0).standard_normal((4, 64, 64, 64), "f4")
dy, pooled, q, c = x.copy(), x[..., ::2, ::2].copy(), x.astype("i1"), np.ones(64, "f4")
start = time.perf_counter()
pn.{call}
print(time.perf_counter() - start)
"""
FIRST_CALLS = [
    "layer_norm(x, c, c)",
    "layer_norm(x, c, c, axis=1)",
    "layer_norm(x, c, c, post_ops='gelu', dtype='bfloat16')",
    "rms_norm(x, c)",
    "add_layer_norm(x, dy, c, c)",
    "batch_norm(x, weight=c, bias=c, mean=c, var=c)",
    "batch_norm(x, weight=c, bias=c, layout='nhwc')",
    "group_norm(x, 8, c, c)",
    "moments(x)",
    "softmax(x)",
    "apply(x, 'gelu')",
    "dynamic_quantize(x, block_size=32)",
    "layer_norm_backward(dy, x, c, c)",
    "batch_norm_backward(dy, x, c, c, layout='nhwc', post_ops='relu')",
    "group_norm_backward(dy, x, 8, c, c)",
    "max_pool(x, 3, 2, 1)",
    "max_pool(x, 3, 2, 1, layout='nhwc', return_indices=True)",
    "avg_pool(x, 2, layout='nhwc')",
    "adaptive_avg_pool(x, 1)",
    "max_pool_backward(pooled, x, 3, 2, 1)",
    "avg_pool_backward(pooled, x, 2)",
    "transpose(x, (0, 2, 3, 1))",
    "reorder(x, 'nchw', 'nChw16c')",
    "cast(x, 'float8_e4m3fn')",
    "quantize(x, c, axis=1)",
    "dequantize(q, 0.5)",
    "pack_weights(x, 'oihw', 'OIhw4i16o4i', dst_quant=pn.Quant(0.05))",
]


def python(code: str, cache: Path | str | None = None) -> str:
    """Run code in a fresh process, and return what it prints."""
    env = os.environ | ({"PRIMNORM_CACHE_DIR": str(cache)} if cache else {})
    return subprocess.check_output([sys.executable, "-c", code], env=env, text=True)


def import_numba() -> float:
    return time_once(partial(python, "import numba"))


@pytest.mark.parametrize(("cache", "bound"), [("empty", 5), ("filled", 3.5)])
def test_start_to_first_layer_norm(cache, bound, target, tmp_path):
    def start():
        folder = tmp_path if cache == "filled" else tempfile.mkdtemp(dir=tmp_path)
        return time_once(partial(python, FIRST_LAYER_NORM, folder))

    if cache == "filled":
        start()
    seconds = target.interleave({"numba": import_numba, "ours": start}, 5)
    label = f"start to first layer_norm over import numba, {cache} cache"
    target.at_most(bound, seconds["ours"] / seconds["numba"], label)


@pytest.mark.parametrize("call", FIRST_CALLS)
def test_first_call(call, target, tmp_path):
    def first_call():
        # An untimed run only shows that the call works, so it may use the usual cache.
        folder = tempfile.mkdtemp(dir=tmp_path) if target.timed else None
        return float(python(TIMED_CALL.format(call=call), folder))

    seconds = target.interleave({"numba": import_numba, "ours": first_call}, 3)
    target.at_most(8, seconds["ours"] / seconds["numba"], f"first {call} over import numba")
