"""oneDNN's primitive for a workload."""

from __future__ import annotations

from typing import Any

from bench.race import onednn as dnnl
from bench.race.job import Job
from bench.race.workload import SCALE, Workload


def job(w: Workload) -> Job:
    if w.post and (w.post != "relu" or "batch_norm" not in w.op):
        raise NotImplementedError
    x, tag, affine = w.x, w.layout, (w.weight, w.bias)
    scale, relu = SCALE if w.quantizes else None, bool(w.post)

    def stats(forward: dnnl.Primitive) -> tuple[Any, Any]:
        forward.run()
        return forward.out["mean"], forward.out["var"]

    kind: dnnl.PoolKind = "max" if w.op.startswith("max") else "avg_include"
    match w.op:
        case "layer_norm":
            p = dnnl.layer_norm(x, *affine, dst_dtype=w.out_dtype, dst_scale=scale)
        case "rms_norm":
            p = dnnl.layer_norm(x, w.weight, None, rms=True)
        case "layer_norm_backward":
            saved = stats(dnnl.layer_norm(x, *affine, training=True))
            p = dnnl.layer_norm_backward(w.dy, x, w.weight, *saved)
        case "group_norm":
            p = dnnl.group_norm(x, tag, w.groups, *affine)
        case "batch_norm":
            p = dnnl.batch_norm(x, tag, *affine, w.mean, w.var, relu=relu)
        case "batch_norm_train":
            p = dnnl.batch_norm(x, tag, *affine, training=True, relu=relu)
        case "batch_norm_backward":
            saved = stats(dnnl.batch_norm(x, tag, *affine, training=True))
            p = dnnl.batch_norm_backward(w.dy, x, tag, w.weight, *saved)
        case "max_pool" | "avg_pool":
            p = dnnl.pool(x, tag, kind, w.k, w.s, w.p)
        case "max_pool_backward" | "avg_pool_backward":
            p = dnnl.pool_backward(w.dy, x, tag, kind, w.k, w.s, w.p)
        case "softmax":
            p = dnnl.softmax(x)
        case "reorder":
            p = dnnl.reorder(x, tag, w.to, w.dims, w.out_dtype, dst_scale=scale)
        case _:
            raise NotImplementedError
    run, result = p.run, p.out["diff_src" if w.backward else "dst"]
    return Job(lambda: run() or result, impl=p.impl)
