"""The operators that exported programs of format version 3 name, in terms of today's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from primnorm.torch._op import needs_grad

_LIBRARY, _OPS = torch.library.Library("primnorm", "FRAGMENT"), torch.ops.primnorm


def _stored(name: str, arguments: str) -> Callable[[Any], None]:
    _LIBRARY.define(f"{name}(Tensor x, {arguments}) -> Tensor[]")
    return lambda function: _LIBRARY.impl(name, function, "CompositeImplicitAutograd")


@_stored(
    "norm",
    "Tensor? weight, Tensor? bias, Tensor? var, Tensor? mean, str kind, SymInt number, float eps,"
    " bool return_stats",
)
def _norm(x: Tensor, weight: Any, bias: Any, var: Any, mean: Any, *options: Any) -> list[Tensor]:
    kind, number, eps, return_stats = options
    is_recorded = return_stats or needs_grad(x, weight, bias)
    if kind == "batch":
        y, *stats = _OPS.batch_norm(x, weight, bias, mean, var, is_recorded, var is None, eps)
    else:
        sizes = number if kind == "group" else x.shape[-number:]
        y, *stats = getattr(_OPS, f"{kind}_norm")(x, weight, bias, is_recorded, sizes, eps)
    return [y, *stats[::-1]] if return_stats else [y]


def _window(flat: Sequence[int]) -> list[Any]:
    """The rank, and then the kernel, stride, padding and dilation."""
    rank = len(flat) // 4
    return [rank, *(flat[start : start + rank] for start in range(0, len(flat), rank))]


@_stored("max_pool", "SymInt[] window, bool ceil_mode, str position")
def _max_pool(x: Tensor, window: Sequence[int], ceil_mode: bool, position: str) -> list[Tensor]:
    is_recorded = position != "none" or needs_grad(x)
    results = _OPS.max_pool_nd(x, is_recorded, *_window(window), ceil_mode, position == "indices")
    return results[:1] if position == "none" else results  # type: ignore[no-any-return]


@_stored("avg_pool", "SymInt[] window, bool ceil_mode, bool count_include_pad, SymInt? divisor")
def _avg_pool(x: Tensor, window: Sequence[int], *options: Any) -> list[Tensor]:
    return _OPS.avg_pool_nd(x, needs_grad(x), *_window(window)[:4], *options)  # type: ignore[no-any-return]


@_stored("apply", "str post_ops")
def _apply(x: Tensor, post_ops: str) -> list[Tensor]:
    return _OPS.post_ops(x, needs_grad(x), post_ops)  # type: ignore[no-any-return]
