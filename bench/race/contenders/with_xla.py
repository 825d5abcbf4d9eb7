"""XLA, through `jax.jit`, on arrays that it already holds. It allocates its result."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bench.formulas import EPS
from bench.race.job import Job
from bench.race.workload import SCALE, Workload


def job(w: Workload) -> Job:
    lacks_it = w.blocked or w.backward or w.op == "group_norm" or w.post not in (None, "relu")
    if lacks_it or np.float64 in (w.dtype, w.out_dtype):
        raise NotImplementedError
    arrays = [jnp.asarray(array) for array in (w.x, w.weight, w.bias, w.mean, w.var)]
    compiled = jax.jit(partial(_result, w))
    return Job(lambda: compiled(*arrays).block_until_ready())


def _result(w: Workload, x: Any, *parameters: Any) -> Any:
    if w.op == "reorder":
        y = x.transpose(w.permutation)
    elif w.op == "softmax":
        y = jax.nn.softmax(x.astype("float32"))
    else:
        y = _pooled(w, x) if "pool" in w.op else _normalized(w, x.astype("float32"), parameters)
    if w.post:
        y = jnp.maximum(y, 0)
    if w.out_dtype.kind in "iu" and jnp.issubdtype(y.dtype, jnp.floating):
        limits = np.iinfo(w.out_dtype)
        y = jnp.round(y / SCALE if w.quantizes else y).clip(limits.min, limits.max)
    return y.astype(w.out_dtype)


def _pooled(w: Workload, x: Any) -> Any:
    def per_axis(spatial: Any, other: Any) -> list[Any]:
        return [spatial if letter in "dhw" else other for letter in w.layout]

    window = per_axis(w.k, 1), per_axis(w.s, 1), per_axis((w.p, w.p), (0, 0))
    if w.op == "avg_pool":
        return jax.lax.reduce_window(x.astype("float32"), 0.0, jax.lax.add, *window) / w.k**w.rank
    lowest = np.iinfo(w.dtype).min if w.dtype.kind in "iu" else -np.inf
    return jax.lax.reduce_window(x, np.array(lowest, w.dtype), jax.lax.max, *window)


def _normalized(w: Workload, x: Any, parameters: tuple[Any, ...]) -> Any:
    channel = 1 if w.layout == "ab" else w.layout.index("c")
    others = tuple(axis for axis in range(x.ndim) if axis != channel)
    weight, bias, mean, var = (jnp.expand_dims(each, others) for each in parameters)
    over = others if w.op == "batch_norm_train" else channel
    if w.op == "rms_norm":
        return x * (jax.lax.rsqrt((x * x).mean(over, keepdims=True) + EPS) * weight)
    if w.op != "batch_norm":
        mean, var = x.mean(over, keepdims=True), x.var(over, keepdims=True)
    return (x - mean) * (jax.lax.rsqrt(var + EPS) * weight) + bias
