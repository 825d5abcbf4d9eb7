"""Asks PyTorch whether it accepts a kind of call, and how it would lay out the result."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import torch

from primnorm.torch._op import Op, Tensors, Unsupported


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


def kind_of(op: Op, tensors: Tensors, shape: Sequence[int], is_recorded: bool) -> Hashable:
    """All that PyTorch's checks, and the dtype and memory order of its result, depend on."""
    x, *others = tensors
    steps = sorted({0, 1, *x.stride()})
    formats = torch.contiguous_format, torch.channels_last, torch.channels_last_3d
    return (
        x.dtype,
        tuple(map(steps.index, x.stride())),
        tuple(x.is_contiguous(memory_format=each) for each in formats),
        tuple(size == 1 for size in (*x.shape, *shape)),
        tuple(t if t is None else (t.dtype, t.shape, t.stride()) for t in others),
        op.conditions(x.shape),
        torch._C._is_any_autocast_enabled(),
        is_recorded,
    )


def order_in_pytorch(op: Op, tensors: Tensors, is_recorded: bool) -> tuple[int, ...] | None:
    """None if its result is not dense, or not of the input's dtype."""
    try:
        with torch.no_grad():
            y = op.probe(tensors, is_recorded)
    except Exception:  # the caller falls back to code that raises the error
        raise Unsupported from None
    order = tuple(sorted(range(y.dim()), key=lambda axis: (-y.stride()[axis], y.shape[axis] == 1)))
    is_usable = y.dtype == tensors[0].dtype and dense_strides(y.shape, order) == y.stride()
    return order if is_usable else None
