"""The operators ``primnorm::max_pool`` and ``primnorm::avg_pool``, and their backward passes.

`window` has the kernel, the stride, the padding and the dilation, each with one number for each
spatial axis, one after the other: a schema has no nested lists.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import primnorm as pn
from primnorm.torch._operators import define
from primnorm.torch._tensors import memory_format, new_result, shared

_POSITION_TYPES = {"taps": torch.uint8, "indices": torch.int64}


def _geometry(window: Sequence[int], ceil_mode: bool) -> dict[str, Any]:
    rank = len(window) // 4
    return {
        "kernel": window[:rank],
        "stride": window[rank : 2 * rank],
        "padding": window[2 * rank : 3 * rank],
        "dilation": window[3 * rank :],
        "ceil_mode": ceil_mode,
    }


def _new_pooled(
    x: Tensor, window: Sequence[int], ceil_mode: bool, dtype: torch.dtype | None = None
) -> Tensor:
    """The sizes may be symbolic, which the planner's windows cannot take."""
    shape, rank = list(x.shape), len(window) // 4
    for axis, size in enumerate(shape[2:]):
        kernel, stride, padding, dilation = window[axis::rank]
        last_start = size + 2 * padding - (kernel - 1) * dilation - 1
        if ceil_mode:  # a window may hang over the end, but not start in the padding
            last_start = torch.sym_min(last_start + stride - 1, size + padding - 1)
        if last_start < 0:
            raise ValueError(
                f"kernel_size {kernel} with dilation {dilation} and padding {padding},"
                f" on an axis of {size}, leaves no window"
            )
        shape[2 + axis] = last_start // stride + 1
    return new_result(x, shape, dtype)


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
        **_geometry(window, ceil_mode),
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
    pn.max_pool_backward(shared(dy), out=shared(dx), **options, **_geometry(window, ceil_mode))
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
    y, geometry = _new_pooled(x, window, ceil_mode), _geometry(window, ceil_mode)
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
    dx, geometry = _new_gradient(dy, shape, is_channels_last), _geometry(window, ceil_mode)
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
