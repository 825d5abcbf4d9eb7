"""The operators ``primnorm::max_pool`` and ``primnorm::avg_pool``, and their backward passes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from primnorm._call.execution import execute
from primnorm.torch import _eager_ops
from primnorm.torch._op import Op
from primnorm.torch._operators import define
from primnorm.torch._tensors import memory_format, new_result, shared
from primnorm.torch._windows import pooled_shape

_POSITION_TYPES = {"taps": torch.uint8, "indices": torch.int64}


def _parts(window: Sequence[int]) -> list[tuple[int, ...]]:
    rank = len(window) // 4
    return [tuple(window[start : start + rank]) for start in range(0, len(window), rank)]


def max_op(window: Sequence[int], ceil_mode: bool, returns_indices: bool) -> Op:
    options = *_parts(window), ceil_mode
    return _eager_ops.pool("max_pool", len(window) // 4, options, returns_indices)


def average_op(window: Sequence[int], *options: Any) -> Op:
    """The `options` are `ceil_mode`, `count_include_pad` and the divisor, which 1-D lacks."""
    rank = len(window) // 4
    return _eager_ops.pool(
        "avg_pool", rank, (*_parts(window)[:3], *options[: 2 if rank == 1 else 3])
    )


def _new_pooled(
    x: Tensor, window: Sequence[int], ceil_mode: bool, dtype: torch.dtype | None = None
) -> Tensor:
    return new_result(x, pooled_shape(x.shape, window, ceil_mode), dtype)


def _new_gradient(dy: Tensor, shape: Sequence[int], is_channels_last: bool) -> Tensor:
    order = (0, *range(2, len(shape)), 1) if is_channels_last else tuple(range(len(shape)))
    return torch.empty_permuted(shape, order, dtype=dy.dtype, device="cpu")


def _fake_backward(dy: Tensor, *arguments: Any) -> list[Tensor]:
    return [_new_gradient(dy, *arguments[-2:])]


def _remember_input(ctx: Any, x: Tensor) -> None:
    """A backward pass needs only this much of the input, whose memory can then be freed."""
    ctx.input_form = list(x.shape), memory_format(x) != torch.contiguous_format


def _max_pool(x: Tensor, window: Sequence[int], ceil_mode: bool, position: str) -> list[Tensor]:
    """y; then the maxima's "taps" or "indices", unless `position` is "none"."""
    y = _new_pooled(x, window, ceil_mode)
    op = max_op(window, ceil_mode, position == "indices")
    result = execute(*op.forward(position != "none", shared(y), shared(x)))
    if position == "none":
        return [y]
    return [y, torch.from_numpy(result[1]).contiguous(memory_format=memory_format(x))]


def _fake_max_pool(
    x: Tensor, window: Sequence[int], ceil_mode: bool, position: str
) -> list[Tensor]:
    dtypes = [x.dtype] if position == "none" else [x.dtype, _POSITION_TYPES[position]]
    return [_new_pooled(x, window, ceil_mode, dtype) for dtype in dtypes]


def _max_pool_backward(
    dy: Tensor,
    saved: Tensor,
    window: Sequence[int],
    ceil_mode: bool,
    position: str,
    shape: Sequence[int],
    is_channels_last: bool,
) -> list[Tensor]:
    """`saved` has the positions, or the input if there are none."""
    dx = _new_gradient(dy, shape, is_channels_last)
    if position == "none":
        position = "indices"
        saved = _max_pool(saved, window, ceil_mode, position)[1]
    op = max_op(window, ceil_mode, position == "indices")
    execute(*op.backward(shared(dy), (), shared(saved), [shared(dx)]))
    return [dx]


def _save_max(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
    x, *ctx.options = inputs
    _remember_input(ctx, x)
    ctx.save_for_backward(output[1] if len(output) > 1 else x)


def _max_derivative(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    return tuple(max_pool_backward(dy, *ctx.saved_tensors, *ctx.options, *ctx.input_form))


def _avg_pool(
    x: Tensor, window: Sequence[int], ceil_mode: bool, count_include_pad: bool, divisor: int | None
) -> list[Tensor]:
    y, op = (
        _new_pooled(x, window, ceil_mode),
        average_op(window, ceil_mode, count_include_pad, divisor),
    )
    execute(*op.forward(False, shared(y), shared(x)))
    return [y]


def _fake_avg_pool(x: Tensor, window: Sequence[int], ceil_mode: bool, *_: Any) -> list[Tensor]:
    return [_new_pooled(x, window, ceil_mode)]


def _avg_pool_backward(
    dy: Tensor,
    window: Sequence[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
    shape: Sequence[int],
    is_channels_last: bool,
) -> list[Tensor]:
    dx = _new_gradient(dy, shape, is_channels_last)
    op = average_op(window, ceil_mode, count_include_pad, divisor)
    execute(*op.backward(shared(dy), (), None, [shared(dx)]))
    return [dx]


def _save_average(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
    x, *ctx.options = inputs
    _remember_input(ctx, x)


def _average_derivative(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    return tuple(avg_pool_backward(dy, *ctx.options, *ctx.input_form))


max_pool = define(_max_pool, _fake_max_pool, _save_max, _max_derivative)
max_pool_backward = define(_max_pool_backward, _fake_backward)
avg_pool = define(_avg_pool, _fake_avg_pool, _save_average, _average_derivative)
avg_pool_backward = define(_avg_pool_backward, _fake_backward)
