"""The norms as ops."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import primnorm as pn
from primnorm._args.coerce import Array
from primnorm._call.operation import Call
from primnorm._call.public import described
from primnorm._norm.operations import for_a_framework
from primnorm._norm.stats import trusted_stats
from primnorm.torch._op import Op, Tensors, Unsupported, cached, layout_of
from primnorm.torch._steps import activated, decoded


def default_eps(is_float64: bool) -> float:
    """That of RMS norm: the machine epsilon of float64, or else of float32."""
    return 2.0**-52 if is_float64 else 2.0**-23


class _NormOp(Op):
    """Its tensors are x, the weight and the bias; then any constant mean and variance.

    Its extra result is a `Stats`.
    """

    name: str  # of primnorm's function
    has_extra = True
    is_fixed = False  # whether the statistics are constants
    returns_stats = False  # even if autograd does not need them

    def __init__(self, eps: Any, post_ops: str) -> None:
        """`post_ops` are encoded."""
        super().__init__()
        self.eps, self.post_ops = eps, post_ops

    def unfused(self, x: Tensor, weight: Any, bias: Any, *stats: Any) -> Tensor:
        """PyTorch's norm, without the post-ops."""
        raise NotImplementedError

    def axis_options(self, ndim: int) -> dict[str, Any]:
        """The options that tell primnorm's function what to normalize over."""
        raise NotImplementedError

    def stats_shape(self, shape: torch.Size) -> Sequence[int]:
        raise NotImplementedError

    def reference(self, *tensors: Any) -> Tensor:
        return activated(self.unfused(*tensors), self.post_ops)

    def probe(self, tensors: Tensors, is_recorded: bool) -> Tensor:
        return self.unfused(*tensors)

    def _options(self, x: Array) -> dict[str, Any]:
        eps = default_eps(x.itemsize == 8) if self.eps is None else self.eps
        return {"eps": eps, "post_ops": decoded(self.post_ops)} | self.axis_options(x.ndim)

    def forward(self, is_recorded: bool, y: Array, *arrays: Any) -> Call:
        given = dict(zip(("x", "weight", "bias", "mean", "var"), arrays, strict=False))
        options = self._options(y) | {"return_stats": is_recorded or self.returns_stats}
        operation, arrays = described(getattr(pn, self.name), **given, **options, out=y)
        return for_a_framework(operation), arrays

    def new_extras(self, y: Tensor, is_recorded: bool) -> list[Tensor]:
        if not (is_recorded or self.returns_stats):
            return []
        count = 1 if self.name == "rms_norm" else 2
        return [y.new_empty(self.stats_shape(y.shape), dtype=torch.float64) for _ in range(count)]

    def arrays_of(self, extra: Any) -> tuple[Array, ...]:
        return (extra.var,) if extra.mean is None else (extra.mean, extra.var)

    def extra_from(self, arrays: Sequence[Array], input_size: int) -> Any:
        mean, var = arrays if len(arrays) == 2 else (None, arrays[0])
        return trusted_stats(mean, var, input_size // max(var.size, 1), self.is_fixed)

    def backward(self, dy: Array, saved: Sequence[Any], extra: Any, grads: Sequence[Any]) -> Call:
        (x, weight, bias, *_), (dx, dweight, dbias, *_) = saved, grads
        are_wanted = dweight is not None or dbias is not None
        options = self._options(x) | {"stats": extra, "param_grads": are_wanted, "out": dx}
        function = getattr(pn, f"{self.name}_backward")
        operation, arrays = described(function, dy, x, weight=weight, bias=bias, **options)
        absent = [None] * (len(operation.names) - len(arrays))
        return for_a_framework(operation), (*arrays, *absent, dweight, dbias)


class LayerNormOp(_NormOp):
    name = "layer_norm"

    def __init__(self, normalized_shape: tuple[int, ...], eps: Any, post_ops: str = "") -> None:
        super().__init__(eps, post_ops)
        self.normalized_shape = normalized_shape

    def unfused(self, x: Tensor, weight: Any, bias: Any, *stats: Any) -> Tensor:
        return F.layer_norm(x, self.normalized_shape, weight, bias, self.eps)

    def result_shape(self, shape: torch.Size) -> Sequence[int]:
        if shape[-len(self.normalized_shape) :] != self.normalized_shape:
            raise Unsupported
        return shape

    def axis_options(self, ndim: int) -> dict[str, Any]:
        return {"axis": tuple(range(-len(self.normalized_shape), 0))}

    def stats_shape(self, shape: torch.Size) -> Sequence[int]:
        return shape[: -len(self.normalized_shape)]


class RMSNormOp(LayerNormOp):
    name = "rms_norm"

    def unfused(self, x: Tensor, weight: Any, bias: Any, *stats: Any) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, weight, self.eps)


class ForeignRMSNormOp(RMSNormOp):
    """A formula of elementwise operations, whose result keeps the memory order of its input."""

    def unfused(self, x: Tensor, weight: Any, bias: Any, *stats: Any) -> Tensor:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        y = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)
        return (y * weight).to(x.dtype)


class _ChannelNormOp(_NormOp):
    is_batched = True

    def conditions(self, shape: torch.Size) -> Hashable:
        return shape[1:2] if self.is_batched else shape[:1]  # the channels

    def axis_options(self, ndim: int) -> dict[str, Any]:
        return {"layout": layout_of(ndim, self.is_batched)}


class GroupNormOp(_ChannelNormOp):
    name = "group_norm"

    def __init__(self, groups: int, eps: Any, post_ops: str = "") -> None:
        super().__init__(eps, post_ops)
        self.groups = groups

    def unfused(self, x: Tensor, weight: Any, bias: Any, *stats: Any) -> Tensor:
        return F.group_norm(x, self.groups, weight, bias, self.eps)

    def axis_options(self, ndim: int) -> dict[str, Any]:
        return super().axis_options(ndim) | {"groups": self.groups}

    def stats_shape(self, shape: torch.Size) -> Sequence[int]:
        return shape[0], self.groups


class BatchNormOp(_ChannelNormOp):
    name = "batch_norm"

    def __init__(self, training: bool, eps: Any, post_ops: str = "") -> None:
        super().__init__(eps, post_ops)
        self.is_fixed, self.returns_stats = not training, training

    def unfused(self, x: Tensor, weight: Any, bias: Any, *stats: Any) -> Tensor:
        mean, var = stats or (None, None)
        return F.batch_norm(x, mean, var, weight, bias, not self.is_fixed, 0.0, self.eps)

    def stats_shape(self, shape: torch.Size) -> Sequence[int]:
        return shape[1:2]


class InstanceNormOp(_ChannelNormOp):
    def __init__(
        self, is_batched: bool, is_fixed: bool, returns_stats: bool, eps: Any, post_ops: str
    ) -> None:
        super().__init__(eps, post_ops)
        self.is_batched, self.is_fixed, self.returns_stats = is_batched, is_fixed, returns_stats
        self.name = "batch_norm" if is_fixed else "instance_norm"

    def unfused(self, x: Tensor, weight: Any, bias: Any, *stats: Any) -> Tensor:
        mean, var = stats or (None, None)
        batch = x if self.is_batched else x.unsqueeze(0)
        y = F.instance_norm(batch, mean, var, weight, bias, not self.is_fixed, 0.0, self.eps)
        return y if self.is_batched else y.squeeze(0)


layer_norm, rms_norm, foreign_rms_norm = map(cached, (LayerNormOp, RMSNormOp, ForeignRMSNormOp))
group_norm, batch_norm, instance_norm = map(cached, (GroupNormOp, BatchNormOp, InstanceNormOp))
