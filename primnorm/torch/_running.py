"""The update of running statistics."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from primnorm._runtime.default_arithmetic import DefaultArithmetic
from primnorm.torch._op import Tensors, Unsupported
from primnorm.torch._tensors import FLOATS, is_plain, shared


def update_running(running: Tensors, mean: Any, var: Any, count: int, momentum: float) -> None:
    """Move the `running` mean and variance towards float64 statistics of shape (C,) or (N, C).

    All are arrays, or all are tensors, whose writes a compiler can see.
    """
    unbiased = var * (count / (count - 1))
    for old, new in zip(running, (mean, unbiased), strict=True):
        of_batch = new if new.ndim == 1 else new.mean(0)
        wide = old.to(new.dtype) if isinstance(old, Tensor) else old.astype(new.dtype)
        old[...] = wide * (1 - momentum) + momentum * of_batch


def update_running_eagerly(running: Tensors, stats: Any, momentum: float) -> None:
    """Through arrays, so that autograd is not told of the change, as in PyTorch's kernel.

    PyTorch's batch norm saves both tensors, so a layer that is called twice would fail backward.
    """
    with DefaultArithmetic():
        update_running([*map(shared, running)], stats.mean, stats.var, stats.count, momentum)


def check_running(running: Tensors, channels: int) -> None:
    """Raise `Unsupported` unless `update_running_eagerly` can write to both."""
    for each in running:
        is_usable = is_plain(each) and each.dtype in FLOATS and not each.requires_grad
        if not is_usable or each.shape != (channels,):
            raise Unsupported
