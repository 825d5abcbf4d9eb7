"""The description of one of PyTorch's functions, from which `_eager` and `_operators` run it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from primnorm._args.coerce import Array
from primnorm._call.operation import Call

Tensors = Sequence[Any]  # the input first; None for an absent parameter
Gradients = Sequence[Tensor | None]

DIFFERENTIABLE = 3  # only the first tensors get gradients: the input, the weight and the bias
_MOST_OPS = 1024  # of one class


class Unsupported(ValueError):
    """The call has to take another path. Nothing has been changed."""


class Op:
    """One of PyTorch's functions with its options.

    Besides its result it may have an *extra* one, such as statistics, for its backward pass.
    """

    has_extra = False
    backward_reads_inputs = True
    saves_inputs, saves_result = True, False  # in the eager path, also for `reference_backward`

    def __init__(self) -> None:
        self.calls: dict[Hashable, Any] = {}  # by shapes, strides and dtypes
        self.recent: dict[Hashable, tuple[Any, ...]] = {}  # a few of them, each with its guards
        self.orders: dict[Hashable, tuple[int, ...] | None] = {}  # of results' axes in memory
        self.compiled: set[Hashable] = set()  # the kinds of call whose kernels exist for all sizes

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
        """Its result is `y`, or a pair of that and the extra result."""
        raise NotImplementedError

    def new_extras(self, y: Tensor, is_recorded: bool) -> list[Tensor]:
        """An empty tensor for each of the `arrays_of` the extra result, if this call has one."""
        return []

    def arrays_of(self, extra: Any) -> tuple[Array, ...]:
        """The arrays that make up an extra result."""
        return () if extra is None else (extra,)

    def extra_from(self, arrays: Sequence[Array], input_size: int) -> Any:
        """The inverse of `arrays_of`."""
        return arrays[0] if arrays else None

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


def cached(make_op: Callable[..., Op]) -> Callable[..., Op]:
    """Equal options then share one op. Those without a hash, such as a list, raise `TypeError`."""
    return functools.lru_cache(_MOST_OPS, typed=True)(make_op)


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def layout_of(ndim: int, is_batched: bool = True) -> str:
    """PyTorch's order of axes, in primnorm's letters."""
    spatial = ndim - 1 - is_batched
    if not 0 <= spatial <= 3:
        raise Unsupported
    return "n" * is_batched + "c" + "dhw"[3 - spatial :]
