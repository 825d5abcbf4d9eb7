"""The operators ``primnorm::max_pool`` and ``primnorm::avg_pool``, and their backward passes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import primnorm as pn
from primnorm.torch._operators import define
from primnorm.torch._tensors import memory_format, new_result, shared
from primnorm.torch._windows import geometry_of, pooled_shape

_POSITION_TYPES = {"taps": torch.uint8, "indices": torch.int64}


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
    result = pn.max_pool(
        shared(x),
        return_indices=position == "indices",
        return_taps=position == "taps",
        out=shared(y),
        **geometry_of(window, ceil_mode),
    )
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
    options = {"x": shared(dx), "x" if position == "none" else position: shared(saved)}
    pn.max_pool_backward(shared(dy), out=shared(dx), **options, **geometry_of(window, ceil_mode))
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
    y, geometry = _new_pooled(x, window, ceil_mode), geometry_of(window, ceil_mode)
    pn.avg_pool(
        shared(x), count_include_pad=count_include_pad, divisor=divisor, out=shared(y), **geometry
    )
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
    dx, geometry = _new_gradient(dy, shape, is_channels_last), geometry_of(window, ceil_mode)
    out = shared(dx)  # also stands for the input, of which only the shape and order are read
    pn.avg_pool_backward(
        shared(dy), out, count_include_pad=count_include_pad, divisor=divisor, out=out, **geometry
    )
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
