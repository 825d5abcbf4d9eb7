"""The pools as ops."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import primnorm as pn
from primnorm._args.coerce import Array
from primnorm._call.operation import Call
from primnorm._call.public import described
from primnorm.torch._op import Op, Tensors, Unsupported, cached, layout_of
from primnorm.torch._windows import per_axis, pooled_size, window_of

_MOST_TAPS = 256  # that a byte can number
_POSITION_TYPES = {"taps": torch.uint8, "indices": torch.int64}


class _PoolOp(Op):
    """The extra result of a max pool has the positions of its maxima."""

    backward_reads_inputs = False

    def __init__(self, name: str, rank: int, *options: Any) -> None:
        """`name` is that of primnorm's function. PyTorch's takes `options` after the input."""
        super().__init__()
        self.name, self.rank, self.options = name, rank, options
        self.saves_inputs = self.has_extra = self.is_max = "max" in name
        self.returns_indices = False
        if self.is_max:
            self.options, self.returns_indices = options[:-1], options[-1]
        self.keywords: dict[str, Any] = {}  # of primnorm's function and its backward pass
        self._pytorchs = getattr(F, f"{name}{rank}d")

    def pooled_sizes(self, sizes: Sequence[int]) -> Sequence[int]:
        """Those of the result's spatial axes, from those of the input's."""
        raise NotImplementedError

    def positions(self) -> str:
        """The form in which the positions of maxima are kept."""
        return "indices"

    def reference(self, *tensors: Any) -> Tensor:
        return self._pytorchs(*tensors, *self.options)  # type: ignore[no-any-return]

    def probe(self, tensors: Tensors, is_recorded: bool) -> Tensor:
        if self._finds_positions(is_recorded):
            return self._pytorchs(*tensors, *self.options, return_indices=True)[0]  # type: ignore[no-any-return]
        return self.reference(*tensors)

    def result_shape(self, shape: torch.Size) -> Sequence[int]:
        if len(shape) not in (self.rank + 1, self.rank + 2):
            raise Unsupported
        return *shape[: -self.rank], *self.pooled_sizes(shape[-self.rank :])

    def conditions(self, shape: torch.Size) -> Hashable:
        return shape[-self.rank - 1]  # the channels

    def _finds_positions(self, is_recorded: bool) -> bool:
        return self.is_max and (is_recorded or self.returns_indices)

    def _options(self, x: Array) -> dict[str, Any]:
        return self.keywords | {"layout": layout_of(x.ndim, x.ndim == self.rank + 2)}

    def forward(self, is_recorded: bool, y: Array, *arrays: Any) -> Call:
        options = self._options(y)
        if not self.is_max and y.dtype.kind in "iu":  # PyTorch truncates
            raise Unsupported
        if self.name.startswith("adaptive"):
            options["output_size"] = y.shape[-self.rank :]
        if self._finds_positions(is_recorded):
            options[f"return_{self.positions()}"] = True
        return described(getattr(pn, self.name), *arrays, **options, out=y)

    def new_extras(self, y: Tensor, is_recorded: bool) -> list[Tensor]:
        if not self._finds_positions(is_recorded):
            return []
        return [torch.empty_like(y, dtype=_POSITION_TYPES[self.positions()])]

    def backward(self, dy: Array, saved: Sequence[Any], extra: Any, grads: Sequence[Any]) -> Call:
        dx = grads[0]  # it also stands for the input, of which only the shape and order are read
        options = self._options(dx)
        if self.is_max:
            options[self.positions()] = extra
        return described(getattr(pn, f"{self.name}_backward"), dy, dx, **options, out=dx)


class SlidingPoolOp(_PoolOp):
    def __init__(self, name: str, rank: int, *options: Any) -> None:
        super().__init__(name, rank, *options)
        if self.is_max:
            kernel, stride, padding, dilation, self.ceil_mode = self.options
        else:
            kernel, stride, padding, self.ceil_mode, count_include_pad = options[:5]
            dilation, self.keywords["count_include_pad"] = 1, count_include_pad
            if rank == 1:  # PyTorch's function takes no divisor
                self.options = options[:5]
            else:
                self.keywords["divisor"] = options[5]
        self.window = window_of(rank, kernel, stride, padding, dilation)
        self.keywords |= self.window._asdict() | {"ceil_mode": self.ceil_mode}

    def positions(self) -> str:
        is_compact = not self.returns_indices and math.prod(self.window.kernel) <= _MOST_TAPS
        return "taps" if is_compact else "indices"

    def pooled_sizes(self, sizes: Sequence[int]) -> Sequence[int]:
        axes = zip(sizes, *self.window, strict=True)
        return [pooled_size(*axis, ceil_mode=self.ceil_mode) for axis in axes]

    def conditions(self, shape: torch.Size) -> Hashable:
        """Also whether the kernel fits without padding."""
        pairs = zip(shape[-self.rank :], self.window.kernel, strict=True)
        return super().conditions(shape), *(size >= kernel for size, kernel in pairs)


class AdaptivePoolOp(_PoolOp):
    def pooled_sizes(self, sizes: Sequence[int]) -> Sequence[int]:
        (wanted,) = self.options
        if isinstance(wanted, tuple) and None in wanted:  # which keeps that size
            pairs = zip(wanted, sizes, strict=True)
            wanted = tuple(own if size is None else size for size, own in pairs)
        return per_axis(wanted, "output_size", self.rank, 1)


# Each takes the rank, and then what PyTorch's function takes after the input.
max_pool = cached(functools.partial(SlidingPoolOp, "max_pool"))
avg_pool = cached(functools.partial(SlidingPoolOp, "avg_pool"))
adaptive_max_pool = cached(functools.partial(AdaptivePoolOp, "adaptive_max_pool"))
adaptive_avg_pool = cached(functools.partial(AdaptivePoolOp, "adaptive_avg_pool"))


def as_indices(extra: Array, y: Tensor) -> Tensor:
    return torch.empty_like(y, dtype=torch.int64).copy_(torch.from_numpy(extra))
