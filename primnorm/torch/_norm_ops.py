"""The operators ``primnorm::norm`` and ``primnorm::norm_backward``.

`kind` is "layer", "rms", "batch" or "group". `number` is that of the last axes to normalize over,
or that of the groups.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from primnorm._call.execution import execute
from primnorm._norm.stats import trusted_stats
from primnorm.torch import _eager_ops
from primnorm.torch._op import Op
from primnorm.torch._operators import define
from primnorm.torch._tensors import new_result, shared


def _op(x: Tensor, kind: str, number: int, eps: float) -> Op:
    sizes = tuple(x.shape[-number:]) if kind in ("layer", "rms") else kind == "batch" or number
    return _eager_ops.norm(f"{kind}_norm", sizes, eps)


def _norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    var: Tensor | None,
    mean: Tensor | None,
    kind: str,
    number: int,
    eps: float,
    return_stats: bool,
) -> list[Tensor]:
    """y; then, if asked for, the variance and any mean, in float64."""
    y, constants = new_result(x), () if var is None else (mean, var)
    arrays = map(shared, (y, x, weight, bias, *constants))
    result = execute(*_op(x, kind, number, eps).forward(return_stats, *arrays))
    if not return_stats:
        return [y]
    return [y, *[torch.from_numpy(a) for a in (result[1].var, result[1].mean) if a is not None]]


def _fake_norm(x: Tensor, *arguments: Any) -> list[Tensor]:
    *_, kind, number, _, return_stats = arguments
    shapes = {"batch": x.shape[1:2], "group": (*x.shape[:1], number)}
    shape = shapes[kind] if kind in shapes else x.shape[:-number]
    statistics = 0 if not return_stats else 1 if kind == "rms" else 2
    return [new_result(x), *[x.new_empty(shape, dtype=torch.float64) for _ in range(statistics)]]


def _norm_backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    var: Tensor | None,
    mean: Tensor | None,
    kind: str,
    number: int,
    eps: float,
    is_fixed: bool,
    param_grads: bool,
) -> list[Tensor]:
    """dx; then, if asked for, the gradient of each parameter that there is."""
    dx, stats = new_result(x), None
    if var is not None:
        stats = trusted_stats(shared(mean), shared(var), x.numel() // max(var.numel(), 1), is_fixed)
    wide = torch.promote_types(torch.promote_types(x.dtype, dy.dtype), torch.float32)
    grads = [
        p.new_zeros(p.shape, dtype=wide) if param_grads and p is not None else None
        for p in (weight, bias)
    ]
    saved, rooms = ([*map(shared, each)] for each in ((x, weight, bias), (dx, *grads)))
    execute(*_op(x, kind, number, eps).backward(shared(dy), saved, stats, rooms))
    pairs = zip(grads, (weight, bias), strict=True)
    return [dx, *[g.to(p.dtype) for g, p in pairs if not (g is None or p is None)]]


def _fake_norm_backward(dy: Tensor, x: Tensor, *arguments: Any) -> list[Tensor]:
    weight, bias, *_, param_grads = arguments
    parameters = [p for p in (weight, bias) if param_grads and p is not None]
    return [new_result(x), *[p.new_empty(p.shape) for p in parameters]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
    x, weight, bias, var, mean, *options, return_stats = inputs
    ctx.options = *options, var is not None
    if return_stats:  # copies, even of running statistics, which may move before the backward pass
        var, mean, *_ = *output[1:], None
    ctx.save_for_backward(x, weight, bias, var, mean)


def _derivative(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    saved, param_grads = ctx.saved_tensors, any(ctx.needs_input_grad[1:3])
    dx, *grads = norm_backward(dy, *saved, *ctx.options, param_grads)
    return dx, *[grads.pop(0) if param_grads and p is not None else None for p in saved[1:3]]


norm = define(_norm, _fake_norm, _save, _derivative)
norm_backward = define(_norm_backward, _fake_norm_backward)
