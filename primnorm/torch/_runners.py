"""For each of PyTorch's layers, its forward pass on primnorm.

A *runner* reads the layer's attributes anew in every call. If it cannot serve a call, it raises
`ValueError` before it changes anything, and the layer's own code runs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from primnorm.torch import _norm_ops as ops
from primnorm.torch import _pool_ops
from primnorm.torch._eager import run
from primnorm.torch._op import Tensors, Unsupported
from primnorm.torch._running import check_running, update_running_eagerly
from primnorm.torch._softmax_op import softmax_op
from primnorm.torch._tensors import is_plain

Runner = Callable[[Any, Tensor], Any]


def _affine(layer: nn.Module) -> tuple[Any, Any]:
    """`Module.__getattr__` is slow. Pruning and parametrizing move a parameter elsewhere."""
    try:
        return layer._parameters["weight"], layer._parameters["bias"]
    except KeyError:
        return layer.weight, layer.bias


def _running(layer: nn.Module) -> tuple[Any, Any]:
    try:
        return layer._buffers["running_mean"], layer._buffers["running_var"]
    except KeyError:
        return layer.running_mean, layer.running_var


def weight_of(layer: nn.Module) -> Any:
    try:
        return layer._parameters["weight"]
    except KeyError:
        return layer.weight


def _layer_norm(layer: nn.LayerNorm, x: Tensor) -> Tensor:
    op = ops.layer_norm(layer.normalized_shape, layer.eps)
    return run(op, (x, *_affine(layer)), True)[0]


def pytorchs_layer_norm(layer: nn.LayerNorm, x: Tensor) -> Tensor:
    """The layer's own code. Its quicker look-ups make up for the time spent on choosing it."""
    weight, bias = _affine(layer)
    return F.layer_norm(x, layer.normalized_shape, weight, bias, layer.eps)


def _rms_norm(layer: nn.RMSNorm, x: Tensor) -> Tensor:
    op = ops.rms_norm(layer.normalized_shape, layer.eps)
    return run(op, (x, weight_of(layer), None), True)[0]


def _group_norm(layer: nn.GroupNorm, x: Tensor) -> Tensor:
    return run(ops.group_norm(layer.num_groups, layer.eps), (x, *_affine(layer)), True)[0]


def _batch_norm(layer: Any, x: Tensor) -> Tensor:
    layer._check_input_dim(x)
    mean, var = running = _running(layer)
    if not layer.training and mean is not None and var is not None:
        op = ops.batch_norm(False, layer.eps)
        return run(op, (x, *_affine(layer), mean, var), True)[0]
    is_tracked = layer.training and layer.track_running_stats
    if is_tracked or not (layer.training or (mean is None and var is None)):
        check_running(running, x.shape[1])
    y, stats = run(ops.batch_norm(True, layer.eps), (x, *_affine(layer)), True)
    if is_tracked:
        momentum, batches = layer.momentum, layer.num_batches_tracked
        if batches is not None:
            batches.add_(1)
            if momentum is None:  # the plain average of all batches
                momentum = 1 / float(batches)
        update_running_eagerly(running, stats, momentum or 0.0)
    return y


def _instance_norm(layer: Any, x: Tensor) -> Tensor:
    layer._check_input_dim(x)
    is_batched = x.dim() > layer._get_no_batch_dim()
    if x.shape[is_batched] != layer.num_features:  # which PyTorch warns of
        raise Unsupported
    uses_input = layer.training or not layer.track_running_stats
    options = is_batched, uses_input, layer.momentum or 0.0, layer.eps
    weight, bias = _affine(layer)
    return run_instance_norm(x, weight, bias, _running(layer), *options, compiles_ahead=True)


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
    """For the layers, and for the function."""
    if not is_plain(x) or x.dim() < 2 + is_batched:
        raise Unsupported
    is_fixed = not uses_input
    is_updated = uses_input and any(each is not None for each in running)
    if is_fixed or is_updated:
        check_running(running, x.shape[is_batched])
    op = ops.instance_norm(is_batched, is_fixed, is_updated, eps, post_ops)
    tensors = (x, weight, bias, *running) if is_fixed else (x, weight, bias)
    y, stats = run(op, tensors, compiles_ahead)
    if is_updated:
        update_running_eagerly(running, stats, momentum)
    return y


def _softmax(layer: nn.Softmax, x: Tensor) -> Tensor:
    if layer.dim is None:  # which PyTorch warns of
        raise Unsupported
    return run(softmax_op(layer.dim), (x,), True)[0]


def _pool(rank: int, name: str, attributes: tuple[str, ...], layer: nn.Module, x: Tensor) -> Any:
    """The layer's `attributes` are the options of its op."""
    given = vars(layer)
    options = [tuple(given[a]) if type(given[a]) is list else given[a] for a in attributes]
    y, indices = run(getattr(_pool_ops, name)(rank, *options), (x,), True)
    return (y, _pool_ops.as_indices(indices, y)) if given.get("return_indices") else y


def _of_rank(rank: int) -> dict[str, Runner]:
    window = "kernel_size", "stride", "padding"
    divisor = ["divisor_override"] if rank > 1 else []
    pools = {
        "MaxPool": ("max_pool", (*window, "dilation", "ceil_mode", "return_indices")),
        "AvgPool": ("avg_pool", (*window, "ceil_mode", "count_include_pad", *divisor)),
        "AdaptiveMaxPool": ("adaptive_max_pool", ("output_size", "return_indices")),
        "AdaptiveAvgPool": ("adaptive_avg_pool", ("output_size",)),
    }
    runners = {kind: functools.partial(_pool, rank, *pool) for kind, pool in pools.items()}
    return {"BatchNorm": _batch_norm, "InstanceNorm": _instance_norm, **runners}


RUNNERS: dict[type, Runner] = {
    nn.LayerNorm: _layer_norm,
    nn.RMSNorm: _rms_norm,
    nn.GroupNorm: _group_norm,
    nn.Softmax: _softmax,
    **{
        getattr(nn, f"{name}{rank}d"): runner
        for rank in (1, 2, 3)
        for name, runner in _of_rank(rank).items()
    },
}

# The kinds that `convert` takes, each with a part of the names of its classes.
KINDS = {
    "layer_norm": "LayerNorm",
    "rms_norm": "RMSNorm",
    "group_norm": "GroupNorm",
    "batch_norm": "BatchNorm",
    "instance_norm": "InstanceNorm",
    "softmax": "Softmax",
    "max_pool": "MaxPool",
    "avg_pool": "AvgPool",
}


def kind_of(layer: nn.Module) -> str:
    """Another library's layer can only be converted as an RMS norm, whatever its name."""
    if type(layer) not in RUNNERS:
        return "rms_norm"
    return next(kind for kind, name in KINDS.items() if name in type(layer).__name__)
