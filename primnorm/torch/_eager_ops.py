"""The norms, pools and softmax for `_eager`: what PyTorch calls, and what primnorm does."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import primnorm as pn
from primnorm._args.coerce import Array
from primnorm._call.operation import Call
from primnorm._call.public import described
from primnorm._fusion.arguments import NO_FUSION
from primnorm._norm.operations import for_a_framework
from primnorm._runtime.jit import DefaultArithmetic
from primnorm._softmax import operations as softmax_operations
from primnorm.torch._eager import is_plain, run
from primnorm.torch._op import Gradients, Op, Tensors, Unsupported
from primnorm.torch._steps import activated, decoded
from primnorm.torch._tensors import FLOATS, shared
from primnorm.torch._windows import geometry_of, per_axis, pooled_shape, window_of

_MOST_OPS = 1024
_MOST_TAPS = 256  # that a byte can number


def _layout(ndim: int, is_batched: bool = True) -> str:
    spatial = ndim - 1 - is_batched
    if not 0 <= spatial <= 3:
        raise Unsupported
    return "n" * is_batched + "c" + "dhw"[3 - spatial :]


@dataclass(eq=False)
class _Norm(Op):
    """Its tensors are x, the weight and the bias; then any constant mean and variance."""

    name: str  # of primnorm's function
    number: Any  # the normalized shape, the groups, or whether there is a batch axis
    eps: Any
    post_ops: str = ""  # encoded
    returns_stats: bool = False

    def __post_init__(self) -> None:
        Op.__init__(self)
        self._backward = getattr(pn, f"{self.name}_backward")

    def reference(self, *tensors: Any) -> Tensor:
        return activated(self._unfused(*tensors), self.post_ops)

    def probe(self, tensors: Tensors, is_recorded: bool) -> Tensor:
        return self._unfused(*tensors)

    def _unfused(
        self, x: Tensor, weight: Any, bias: Any, mean: Any = None, var: Any = None
    ) -> Tensor:
        if self.name == "layer_norm":
            return F.layer_norm(x, self.number, weight, bias, self.eps)
        if self.name == "rms_norm":
            return F.rms_norm(x, self.number, weight, self.eps)
        if self.name == "group_norm":
            return F.group_norm(x, self.number, weight, bias, self.eps)
        return F.batch_norm(x, mean, var, weight, bias, var is None, 0.0, self.eps)

    def result_shape(self, shape: torch.Size) -> Sequence[int]:
        is_over_last_axes = self.name in ("layer_norm", "rms_norm")
        if is_over_last_axes and shape[-len(self.number) :] != self.number:
            raise Unsupported
        return shape

    def conditions(self, shape: torch.Size) -> Hashable:
        """The channels."""
        if self.name in ("layer_norm", "rms_norm"):
            return None
        return shape[1:2] if self.number else shape[:1]

    def _options(self, x: Array) -> dict[str, Any]:
        options = {"eps": self.eps, "post_ops": decoded(self.post_ops)}
        if self.eps is None:
            options["eps"] = 2.0**-52 if x.itemsize == 8 else 2.0**-23
        if self.name in ("layer_norm", "rms_norm"):
            return options | {"axis": tuple(range(-len(self.number), 0))}
        if self.name == "group_norm":
            options["groups"] = self.number
        return options | {"layout": _layout(x.ndim, bool(self.number))}

    def forward(self, is_recorded: bool, y: Array, *arrays: Any) -> Call:
        given = dict(zip(("x", "weight", "bias", "mean", "var"), arrays, strict=False))
        options = self._options(y) | {"return_stats": is_recorded or self.returns_stats}
        operation, arrays = described(getattr(pn, self.name), **given, **options, out=y)
        return for_a_framework(operation), arrays

    def arrays_of(self, extra: Any) -> tuple[Array, ...]:
        return (extra.var,) if extra.mean is None else (extra.mean, extra.var)

    def backward(self, dy: Array, saved: Sequence[Any], extra: Any, grads: Sequence[Any]) -> Call:
        (x, weight, bias, *_), (dx, dweight, dbias, *_) = saved, grads
        are_wanted = dweight is not None or dbias is not None
        options = self._options(x) | {"stats": extra, "param_grads": are_wanted, "out": dx}
        operation, arrays = described(self._backward, dy, x, weight=weight, bias=bias, **options)
        absent = [None] * (len(operation.names) - len(arrays))
        return for_a_framework(operation), (*arrays, *absent, dweight, dbias)


class _InstanceNorm(_Norm):
    """With constant statistics, its name is "batch_norm"."""

    def _unfused(
        self, x: Tensor, weight: Any, bias: Any, mean: Any = None, var: Any = None
    ) -> Tensor:
        batch = x if self.number else x.unsqueeze(0)
        y = F.instance_norm(batch, mean, var, weight, bias, var is None, 0.0, self.eps)
        return y if self.number else y.squeeze(0)


class _ForeignRMSNorm(_Norm):
    """A formula of elementwise operations, whose result keeps the memory order of its input."""

    def _unfused(
        self, x: Tensor, weight: Any, bias: Any, mean: Any = None, var: Any = None
    ) -> Tensor:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        y = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)
        return (y * weight).to(x.dtype)


@dataclass(eq=False)
class _Pool(Op):
    """Its options are the arguments that PyTorch's function takes after the input."""

    name: str  # of primnorm's function
    rank: int
    options: tuple[Any, ...]
    returns_indices: bool = False

    def __post_init__(self) -> None:
        Op.__init__(self)
        self.saves_inputs = self._picks = "max" in self.name
        self._is_adaptive = self.name.startswith("adaptive")
        self._theirs = getattr(F, f"{self.name}{self.rank}d")
        self._keywords: dict[str, Any] = {}
        self.window: tuple[int, ...] = ()
        if self.name == "max_pool":
            *window, self._ceil_mode = self.options
        elif self.name == "avg_pool":
            window, (self._ceil_mode, counts_padding, *divisor) = (
                [*self.options[:3], 1],
                self.options[3:],
            )
            self._keywords = {
                "count_include_pad": counts_padding,
                "divisor": next(iter(divisor), None),
            }
        if not self._is_adaptive:
            self.window = window_of(self.rank, *window)
            self._keywords |= geometry_of(self.window, self._ceil_mode)

    def reference(self, *tensors: Any) -> Tensor:
        return self._theirs(*tensors, *self.options)  # type: ignore[no-any-return]

    def probe(self, tensors: Tensors, is_recorded: bool) -> Tensor:
        if self._picks and (is_recorded or self.returns_indices):
            return self._theirs(*tensors, *self.options, return_indices=True)[0]  # type: ignore[no-any-return]
        return self.reference(*tensors)

    def result_shape(self, shape: torch.Size) -> Sequence[int]:
        if len(shape) not in (self.rank + 1, self.rank + 2):
            raise Unsupported
        if not self._is_adaptive:
            return pooled_shape(shape, self.window, self._ceil_mode)
        (sizes,) = self.options
        if isinstance(sizes, tuple) and None in sizes:  # which keeps that size
            pairs = zip(sizes, shape[-self.rank :], strict=True)
            sizes = tuple(own if size is None else size for size, own in pairs)
        return *shape[: -self.rank], *per_axis(sizes, "output_size", self.rank, 1)

    def conditions(self, shape: torch.Size) -> Hashable:
        """The channels, and whether the kernel fits without padding."""
        pairs = zip(shape[-self.rank :], self.window, strict=False)
        return shape[-self.rank - 1], *(size >= kernel for size, kernel in pairs)

    def _argmax(self, is_recorded: bool) -> str | None:
        if not (self._picks and (is_recorded or self.returns_indices)):
            return None
        is_compact = not self._is_adaptive and math.prod(self.window[: self.rank]) <= _MOST_TAPS
        return "taps" if is_compact and not self.returns_indices else "indices"

    def _named(self, x: Array) -> dict[str, Any]:
        return self._keywords | {"layout": _layout(x.ndim, x.ndim == self.rank + 2)}

    def forward(self, is_recorded: bool, y: Array, *arrays: Any) -> Call:
        options = self._named(y)
        if not self._picks and y.dtype.kind in "iu":  # PyTorch truncates
            raise Unsupported
        if self._is_adaptive:
            options["output_size"] = y.shape[-self.rank :]
        if argmax := self._argmax(is_recorded):
            options[f"return_{argmax}"] = True
        return described(getattr(pn, self.name), *arrays, **options, out=y)

    def backward(self, dy: Array, saved: Sequence[Any], extra: Any, grads: Sequence[Any]) -> Call:
        dx = grads[0]  # it also stands for the input, of which only the shape and order are read
        options = self._named(dx) | ({argmax: extra} if (argmax := self._argmax(True)) else {})
        return described(getattr(pn, f"{self.name}_backward"), dy, dx, **options, out=dx)


@dataclass(eq=False)
class _Softmax(Op):
    dim: int

    saves_inputs, saves_result = False, True

    def __post_init__(self) -> None:
        Op.__init__(self)

    def reference(self, *tensors: Any) -> Tensor:
        return torch.softmax(tensors[0], self.dim)

    def forward(self, is_recorded: bool, y: Array, *arrays: Any) -> Call:
        _, arrays = described(pn.softmax, *arrays, out=y)
        # Unlike `pn.softmax`, it gives NaN for a row of -inf.
        return softmax_operations.forward(False, self.dim, 1.0, None, NO_FUSION, True), arrays

    def backward(self, dy: Array, saved: Sequence[Any], extra: Any, grads: Sequence[Any]) -> Call:
        return described(pn.softmax_backward, dy, saved[0], self.dim, out=grads[0])

    def reference_backward(self, dy: Tensor, saved: Tensors, needs: Sequence[bool]) -> Gradients:
        return [torch._softmax_backward_data(dy, saved[0], self.dim, dy.dtype)]


# They raise `TypeError` for options that cannot be hashed, such as a list.
norm, instance_norm, foreign_rms_norm, pool, softmax = (
    functools.lru_cache(_MOST_OPS, typed=True)(kind)
    for kind in (_Norm, _InstanceNorm, _ForeignRMSNorm, _Pool, _Softmax)
)


def as_indices(extra: Array, y: Tensor) -> Tensor:
    return torch.empty_like(y, dtype=torch.int64).copy_(torch.from_numpy(extra))


def move_running(stats: Any, mean: Tensor, var: Tensor, momentum: float) -> None:
    """As in PyTorch's kernel, autograd is not told of the change.

    PyTorch's batch norm saves both tensors, so a layer that is called twice would fail backward.
    """
    with DefaultArithmetic():
        unbiased = stats.var * (stats.count / (stats.count - 1))
        for running, new in ((shared(mean), stats.mean), (shared(var), unbiased)):
            of_batch = new if new.ndim == 1 else new.mean(0)
            running[...] = running.astype(new.dtype) * (1 - momentum) + momentum * of_batch


def check_running(running: Tensors, channels: int) -> None:
    """That `move_running` can update both."""
    for each in running:
        is_usable = is_plain(each) and each.dtype in FLOATS and not each.requires_grad
        if not is_usable or each.shape != (channels,):
            raise Unsupported


def run_instance_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running: Tensors,
    is_batched: bool,
    uses_input: bool,
    momentum: float,
    eps: float,
    post_ops: str = "",
    compiles_ahead: bool = False,
) -> Tensor:
    if not is_plain(x) or x.dim() < 2 + is_batched:
        raise Unsupported
    if is_tracked := not uses_input or any(each is not None for each in running):
        check_running(running, x.shape[is_batched])
    if not uses_input:
        op = instance_norm("batch_norm", is_batched, eps, post_ops)
        return run(op, (x, weight, bias, *running), compiles_ahead)[0]
    op = instance_norm("instance_norm", is_batched, eps, post_ops, is_tracked)
    y, stats = run(op, (x, weight, bias), compiles_ahead)
    if is_tracked:
        move_running(stats, running[0], running[1], momentum)
    return y
