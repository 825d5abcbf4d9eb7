"""primnorm's calls for a workload."""

from __future__ import annotations

from functools import partial
from typing import Any

import primnorm as pn
from bench.race.job import Job
from bench.race.workload import SCALE, Workload


def job(w: Workload) -> Job:
    """The call that writes into a given array."""
    return _job(w, {"out": w.new_out()})


def allocating_job(w: Workload) -> Job:
    return _job(w, {})


def slowed_job(w: Workload) -> Job:
    """The same work done twice, to show that regression tracking notices."""
    run = job(w).run
    return Job(lambda: (run(), run())[1])


def _job(w: Workload, options: dict[str, Any]) -> Job:
    if w.out_dtype != w.dtype or w.dtype.kind in "iu":
        options["dtype"] = w.out_dtype
    if w.quantizes:
        options["dst_quant"] = pn.Quant(SCALE)
    if w.post:
        options["post_ops"] = w.post
    if w.op == "reorder":
        return Job(partial(pn.reorder, w.x, w.layout, w.to, **options))
    where: dict[str, Any] = {} if w.layout == "ab" else {"layout": w.layout}
    if w.padding_mode:
        options["padding_mode"] = w.padding_mode
    if w.family == "resize":
        options |= {"method": w.method, "antialias": w.antialias}
        inputs = (w.dy, w.x) if w.backward else (w.x, w.size)
        return Job(partial(getattr(pn, w.op), *inputs, **where, **options))
    name = w.op.removesuffix("_backward").removesuffix("_train")
    args: tuple[Any, ...] = {
        "max_pool": (w.k, w.s, w.p),
        "avg_pool": (w.k, w.s, w.p),
        "var_pool": (w.k, w.s, w.p),
        "group_norm": (w.groups, w.weight, w.bias),
        "rms_norm": (w.weight, None),
        "softmax": (),
    }.get(name, (w.weight, w.bias))
    forward: partial[Any]
    if name == "batch_norm":
        forward = partial(pn.batch_norm, w.x, weight=w.weight, bias=w.bias, **where)
    else:
        forward = partial(getattr(pn, name), w.x, *args, **where)
    if w.op == "batch_norm":
        options |= {"mean": w.mean, "var": w.var}
    if w.op == "batch_norm_train":
        options["return_stats"] = True
    if not w.backward:
        return Job(partial(forward, **options))
    if name == "max_pool":
        options["taps"] = forward(return_taps=True)[1]
    elif "norm" in name:
        options["stats"] = forward(return_stats=True)[1]
    return Job(partial(getattr(pn, w.op), w.dy, w.x, *args, **where, **options))
