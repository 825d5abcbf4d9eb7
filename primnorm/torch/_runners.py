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

from primnorm.torch import _eager_ops as ops
from primnorm.torch._eager import run
from primnorm.torch._op import Unsupported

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
    op = ops.norm("layer_norm", layer.normalized_shape, layer.eps)
    return run(op, (x, *_affine(layer)), True)[0]


def pytorchs_layer_norm(layer: nn.LayerNorm, x: Tensor) -> Tensor:
    """The layer's own code. Its quicker look-ups make up for the time spent on choosing it."""
    weight, bias = _affine(layer)
    return F.layer_norm(x, layer.normalized_shape, weight, bias, layer.eps)


def _rms_norm(layer: nn.RMSNorm, x: Tensor) -> Tensor:
    op = ops.norm("rms_norm", layer.normalized_shape, layer.eps)
    return run(op, (x, weight_of(layer), None), True)[0]


def _group_norm(layer: nn.GroupNorm, x: Tensor) -> Tensor:
    return run(ops.norm("group_norm", layer.num_groups, layer.eps), (x, *_affine(layer)), True)[0]


def _batch_norm(layer: Any, x: Tensor) -> Tensor:
    layer._check_input_dim(x)
    mean, var = running = _running(layer)
    if not layer.training and mean is not None and var is not None:
        op = ops.norm("batch_norm", True, layer.eps)
        return run(op, (x, *_affine(layer), mean, var), True)[0]
    is_tracked = layer.training and layer.track_running_stats
    if is_tracked or not (layer.training or (mean is None and var is None)):
        ops.check_running(running, x.shape[1])
    y, stats = run(ops.norm("batch_norm", True, layer.eps, "", True), (x, *_affine(layer)), True)
    if is_tracked:
        momentum, batches = layer.momentum, layer.num_batches_tracked
        if batches is not None:
            batches.add_(1)
            if momentum is None:  # the plain average of all batches
                momentum = 1 / float(batches)
        ops.move_running(stats, mean, var, momentum or 0.0)
    return y


def _instance_norm(layer: Any, x: Tensor) -> Tensor:
    layer._check_input_dim(x)
    is_batched = x.dim() > layer._get_no_batch_dim()
    if x.shape[is_batched] != layer.num_features:  # which PyTorch warns of
        raise Unsupported
    uses_input = layer.training or not layer.track_running_stats
    momentum, running = layer.momentum or 0.0, _running(layer)
    return ops.run_instance_norm(
        x,
        *_affine(layer),
        running,
        is_batched,
        uses_input,
        momentum,
        layer.eps,
        compiles_ahead=True,
    )


def _softmax(layer: nn.Softmax, x: Tensor) -> Tensor:
    if layer.dim is None:  # which PyTorch warns of
        raise Unsupported
    return run(ops.softmax(layer.dim), (x,), True)[0]


def _pool(name: str, rank: int, attributes: tuple[str, ...], layer: nn.Module, x: Tensor) -> Any:
    given = vars(layer)
    options = [tuple(given[a]) if type(given[a]) is list else given[a] for a in attributes]
    returns_indices = given.get("return_indices", False)
    y, indices = run(ops.pool(name, rank, tuple(options), returns_indices), (x,), True)
    return (y, ops.as_indices(indices, y)) if returns_indices else y


def _of_rank(rank: int) -> dict[str, Runner]:
    window = "kernel_size", "stride", "padding"
    counting = ("count_include_pad", "divisor_override")[: 1 if rank == 1 else 2]
    pools = {
        "MaxPool": ("max_pool", rank, (*window, "dilation", "ceil_mode")),
        "AvgPool": ("avg_pool", rank, (*window, "ceil_mode", *counting)),
        "AdaptiveMaxPool": ("adaptive_max_pool", rank, ("output_size",)),
        "AdaptiveAvgPool": ("adaptive_avg_pool", rank, ("output_size",)),
    }
    runners = {name: functools.partial(_pool, *arguments) for name, arguments in pools.items()}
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

# What `convert` calls them, and what the names of their classes hold.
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
