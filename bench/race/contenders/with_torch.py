"""PyTorch's call for a workload. All but a reorder allocate their result."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as f

from bench.formulas import EPS
from bench.race.job import Job
from bench.race.workload import Workload

# In place wherever PyTorch offers it, since that is its faster form.
ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "relu": torch.relu_,
    "silu": partial(f.silu, inplace=True),
    "gelu": f.gelu,
}
RESIZE_MODES = {"nearest": "nearest-exact", "linear": "bilinear", "cubic": "bicubic"}


def job(w: Workload) -> Job:
    if w.blocked or w.quantizes or (w.dtype.kind in "iu" and w.op not in ("reorder", "resize")):
        raise NotImplementedError
    letters = "ncdhw" if "n" in w.layout else "oihw" if "o" in w.layout else "abcdef"
    logical = [c for c in letters if c in w.layout]

    def tensor(array: Any, tag: str) -> Any:
        bits = torch.from_numpy(array.view(f"u{array.itemsize}"))
        return bits.view(getattr(torch, array.dtype.name)).permute([tag.index(c) for c in logical])

    x, aten = tensor(w.x, w.layout), torch.ops.aten
    wide = torch.promote_types(x.dtype, torch.float32) if "norm" in w.op else torch.float32
    weight, bias, mean, var = (
        torch.tensor(p, dtype=wide) for p in (w.weight, w.bias, w.mean, w.var)
    )
    dy = tensor(w.dy, w.layout) if w.backward else None
    row, window, wanted = x.shape[-1:], ([w.k] * w.rank, [w.s] * w.rank, [w.p] * w.rank), [True] * 3
    call: Callable[[], Any]
    match w.op:
        case "layer_norm":
            call = partial(f.layer_norm, x, row, weight, bias)
        case "rms_norm":
            call = partial(f.rms_norm, x, row, weight.to(x.dtype), EPS)
        case "layer_norm_backward":
            saved = aten.native_layer_norm(x, row, weight, bias, EPS)[1:]
            call = partial(
                aten.native_layer_norm_backward, dy, x, row, *saved, weight, bias, wanted
            )
        case "group_norm":
            call = partial(f.group_norm, x, w.groups, weight, bias)
        case "batch_norm":
            call = partial(f.batch_norm, x, mean, var, weight, bias)
        case "batch_norm_train":
            call = partial(f.batch_norm, x, None, None, weight, bias, True)
        case "batch_norm_backward":
            saved = aten.native_batch_norm(x, weight, bias, None, None, True, 0.1, EPS)[1:]
            args = dy, x, weight, None, None, *saved, True, EPS, wanted
            call = partial(aten.native_batch_norm_backward, *args)
        case "max_pool" | "avg_pool":
            call = partial(getattr(f, f"{w.op}{w.rank}d"), x, *window)
        case "max_pool_backward" if w.rank == 2:
            indices = f.max_pool2d(x, *window, return_indices=True)[1]
            call = partial(aten.max_pool2d_with_indices_backward, dy, x, *window, 1, False, indices)
        case "avg_pool_backward" if w.rank == 2:
            call = partial(aten.avg_pool2d_backward, dy, x, *window, False, True, None)
        case "softmax":
            call = partial(f.softmax, x, -1)
        case "resize":
            mode = RESIZE_MODES[w.method]
            call = partial(f.interpolate, x, w.size, mode=mode, antialias=w.antialias)
        case "reorder":
            out = w.new_out()
            copy = tensor(out, w.to).copy_
            return Job(lambda: (out, copy(x)))
        case _:
            raise NotImplementedError

    def as_array(result: Any) -> Any:
        return result.permute([logical.index(c) for c in w.layout]).double().numpy()

    if w.post:
        activate = ACTIVATIONS[w.post]
        return Job(lambda: activate(call()), as_array)
    return Job(call, as_array)
