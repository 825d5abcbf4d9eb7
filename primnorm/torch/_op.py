"""What the eager path has to know of one of PyTorch's functions, and how it asks PyTorch."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from primnorm._args.coerce import Array
from primnorm._call.operation import Call

Tensors = Sequence[Any]  # the input first; None for an absent parameter
Gradients = Sequence[Tensor | None]


class Unsupported(ValueError):
    """The call has to go another way. Nothing has been changed."""


class Op:
    """One of PyTorch's functions with its options. Equal options share one object."""

    saves_inputs, saves_result = True, False

    def __init__(self) -> None:
        self.calls: dict[Hashable, Any] = {}  # by shapes, strides and dtypes
        self.recent: dict[Hashable, tuple[Any, ...]] = {}  # a few of them, each with its guards
        self.orders: dict[Hashable, tuple[int, ...] | None] = {}  # of results' axes in memory
        self.compiled: set[Hashable] = set()  # the kinds of call that are, for every size

    def reference(self, *tensors: Any) -> Tensor:
        """PyTorch's own operation, which changes nothing."""
        raise NotImplementedError

    def probe(self, tensors: Tensors, is_recorded: bool) -> Tensor:
        """`reference`, as PyTorch computes it with or without autograd."""
        return self.reference(*tensors)

    def result_shape(self, shape: torch.Size) -> Sequence[int]:
        """Raises `ValueError` for a shape that does not suit."""
        return shape

    def conditions(self, shape: torch.Size) -> Hashable:
        """What PyTorch's checks depend on, beyond which sizes are 1."""
        return None

    def forward(self, is_recorded: bool, y: Array, *arrays: Any) -> Call:
        """Its result is `y`, or a pair of that and something *extra*."""
        raise NotImplementedError

    def arrays_of(self, extra: Any) -> tuple[Array, ...]:
        """Those that the backward pass reads."""
        return () if extra is None else (extra,)

    def backward(self, dy: Array, saved: Sequence[Any], extra: Any, grads: Sequence[Any]) -> Call:
        """It fills `grads`: that of the input, then those of the parameters that are not None."""
        raise NotImplementedError

    def reference_backward(self, dy: Tensor, saved: Tensors, needs: Sequence[bool]) -> Gradients:
        """In PyTorch's operations, which can be differentiated again."""
        creates_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # Aliases, or the inputs' hooks would run, and autograd might go on beyond them.
            inputs = [t.view_as(t) if need else t for t, need in zip(saved, needs, strict=True)]
            wanted = [t for t, need in zip(inputs, needs, strict=True) if need]
            y = self.reference(*inputs)
            grads = iter(torch.autograd.grad(y, wanted, dy, create_graph=creates_graph))
        return [next(grads) if need else None for need in needs]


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
    except Exception:  # whoever calls PyTorch next will hear of it
        raise Unsupported from None
    order = tuple(sorted(range(y.dim()), key=lambda axis: (-y.stride()[axis], y.shape[axis] == 1)))
    is_usable = y.dtype == tensors[0].dtype and dense_strides(y.shape, order) == y.stride()
    return order if is_usable else None
