"""The windows of a pool: its checked arguments, and the size of its result."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from primnorm._args.coerce import brief

Sizes = int | Sequence[int]


class PoolWindow(NamedTuple):
    """Each has a number for each spatial axis."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]


def window_of(
    rank: int, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes
) -> PoolWindow:
    kernel = per_axis(kernel_size, "kernel_size", rank, 1)
    is_default = stride is None or (isinstance(stride, (tuple, list)) and not stride)
    return PoolWindow(
        kernel,
        kernel if is_default else per_axis(stride, "stride", rank, 1),
        per_axis(padding, "padding", rank, 0),
        per_axis(dilation, "dilation", rank, 1),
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


def pooled_size(
    size: int, kernel: int, stride: int, padding: int, dilation: int, *, ceil_mode: bool
) -> int:
    """The numbers may be symbolic, which the planner's windows cannot take."""
    last_start = size + 2 * padding - (kernel - 1) * dilation - 1
    if ceil_mode:  # a window may hang over the end, but not start in the padding
        last_start = torch.sym_min(last_start + stride - 1, size + padding - 1)
    if last_start < 0:
        raise ValueError(
            f"kernel_size {kernel} with dilation {dilation} and padding {padding},"
            f" on an axis of {size}, leaves no window"
        )
    return last_start // stride + 1
