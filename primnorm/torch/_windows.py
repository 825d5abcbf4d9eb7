"""A pool's arguments as one flat `window`, since a schema has no nested lists.

It has the kernel, the stride, the padding and the dilation, each with one number for each spatial
axis, one after the other.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch

from primnorm._args.coerce import brief

Sizes = int | Sequence[int]


def window_of(
    rank: int, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes
) -> tuple[int, ...]:
    kernel = per_axis(kernel_size, "kernel_size", rank, 1)
    is_default = stride is None or (isinstance(stride, (tuple, list)) and not stride)
    return (
        *kernel,
        *(kernel if is_default else per_axis(stride, "stride", rank, 1)),
        *per_axis(padding, "padding", rank, 0),
        *per_axis(dilation, "dilation", rank, 1),
    )


def per_axis(value: Any, name: str, rank: int, least: int) -> tuple[int, ...]:
    if type(value) is int and value >= least:
        return (value,) * rank
    sizes: list[Any] = []  # symbolic under a compiler
    for size in value if isinstance(value, (tuple, list)) else (value,):
        if not isinstance(size, (int, torch.SymInt)) and hasattr(size, "__index__"):
            size = operator.index(size)
        if isinstance(size, bool) or not isinstance(size, (int, torch.SymInt)):
            raise TypeError(f"{name} must be an int or a sequence of ints; got {brief(value)}")
        if size < least:
            raise ValueError(f"{name} must be at least {least}; got {value}")
        sizes.append(size)
    if len(sizes) not in (1, rank):
        raise ValueError(f"{name} must be one int, or one for each of {rank} axes; got {value}")
    return tuple(sizes) * (rank // len(sizes))


def geometry_of(window: Sequence[int], ceil_mode: bool) -> dict[str, Any]:
    rank = len(window) // 4
    return {
        "kernel": window[:rank],
        "stride": window[rank : 2 * rank],
        "padding": window[2 * rank : 3 * rank],
        "dilation": window[3 * rank :],
        "ceil_mode": ceil_mode,
    }


def pooled_shape(shape: Sequence[int], window: Sequence[int], ceil_mode: bool) -> list[int]:
    """The sizes may be symbolic, which the planner's windows cannot take."""
    rank = len(window) // 4
    pooled = list(shape[:-rank])
    for axis, size in enumerate(shape[-rank:]):
        kernel, stride, padding, dilation = window[axis::rank]
        last_start = size + 2 * padding - (kernel - 1) * dilation - 1
        if ceil_mode:  # a window may hang over the end, but not start in the padding
            last_start = torch.sym_min(last_start + stride - 1, size + padding - 1)
        if last_start < 0:
            raise ValueError(
                f"kernel_size {kernel} with dilation {dilation} and padding {padding},"
                f" on an axis of {size}, leaves no window"
            )
        pooled.append(last_start // stride + 1)
    return pooled
