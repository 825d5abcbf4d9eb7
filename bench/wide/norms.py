"""Lines for norms, statistics, softmax and activations."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import bottleneck
import numpy as np
import torch
import torch.nn.functional as F

import primnorm as pn
from bench.wide.source import FLOATS, Line, Source, channels_first, gradient, in_layout, tensor

ACTIVATIONS: dict[str, Callable[..., Any]] = {
    name: getattr(F, name)
    for name in ("relu", "gelu", "silu", "elu", "softplus", "hardswish", "mish", "sigmoid", "tanh")
} | {"exp": torch.exp, "square": torch.square}


def row_norm(draw: Source, name: str) -> Line:
    dtype = draw.choice(FLOATS)
    shape = draw.matrix(dtype)
    x, other = draw.array(shape, dtype), draw.values(shape, dtype)
    parameters = [draw.values(shape[1:], dtype) for _ in range(1 if "rms" in name else 2)]
    ours, tensors = getattr(pn, name), [tensor(each) for each in (x, *parameters)]

    def norm(x: Any, *parameters: Any) -> Any:
        function: Any = F.rms_norm if "rms" in name else F.layer_norm
        return function(x, shape[1:], *parameters, eps=1e-5)

    if name.endswith("_backward"):
        weight, bias = [*parameters, None][:2]
        forward = getattr(pn, name.removesuffix("_backward"))
        stats = forward(x, weight, bias, return_stats=True)[1]
        theirs = gradient(norm, tensor(other), *tensors)
        return Line(partial(ours, other, x, weight, bias, stats=stats), {"torch": theirs})
    if name.startswith("add_"):
        (first, *rest), second = tensors, tensor(other)
        rival = {"torch": lambda: norm(first + second, *rest)}
        return Line(partial(ours, x, other, *parameters), rival)
    return Line(partial(ours, x, *parameters), {"torch": partial(norm, *tensors)})


def channel_norm(draw: Source, name: str) -> Line:
    dtype, kind = draw.choice(FLOATS), name.removesuffix("_backward")
    x, layout = draw.images(dtype, draw.choice([1, 2, 2, 2, 3]))
    channels = x.shape[layout.index("c")]
    weight, bias, mean, var = (abs(draw.values([channels], dtype)) for _ in range(4))
    groups = [math.gcd(channels, draw.choice([4, 8, 32]))] if kind == "group_norm" else []
    is_fixed = name == "batch_norm" and draw.chance(0.5)
    running = [tensor(mean), tensor(var)] if is_fixed else [None, None]
    options: dict[str, Any] = {"layout": layout} | ({"mean": mean, "var": var} if is_fixed else {})

    def norm(x: Any, weight: Any, bias: Any) -> Any:
        if groups:
            return F.group_norm(x, groups[0], weight, bias)
        if kind == "instance_norm":
            return F.instance_norm(x, weight=weight, bias=bias)
        return F.batch_norm(x, running[0], running[1], weight, bias, training=not is_fixed)

    tensors = channels_first(x, layout), tensor(weight), tensor(bias)
    forward = partial(getattr(pn, kind), x, *groups, weight=weight, bias=bias, **options)
    if name == kind:
        return Line(forward, {"torch": in_layout(partial(norm, *tensors), layout)})
    dy, stats = draw.values(x.shape, dtype), forward(return_stats=True)[1]
    ours = partial(getattr(pn, name), dy, x, *groups, weight, bias, layout=layout, stats=stats)
    theirs = gradient(norm, channels_first(dy, layout), *tensors)
    line = Line(ours, {"torch": in_layout(theirs, layout)})
    is_wrong_in_torch = kind == "instance_norm" and len(x) == 1 and layout.endswith("c")
    return line._replace(may_differ=1) if is_wrong_in_torch else line


def _reduced(draw: Source, dtype: str) -> tuple[Any, int]:
    """An array, and any of its axes."""
    shape = draw.matrix(dtype, 2) if draw.chance(0.5) else draw.batch(dtype, 2)
    return draw.array(shape, dtype), draw.choice([-1, draw.randrange(len(shape))])


def moments(draw: Source, _: str) -> Line:
    x, axis = _reduced(draw, draw.choice(["float32", "float32", "float64"]))
    axes = draw.choice([axis, axis, None])
    if draw.chance(0.3):
        theirs = {"bottleneck": lambda: (bottleneck.nanvar(x, axes), bottleneck.nanmean(x, axes))}
        return Line(partial(pn.moments, x, axes, skip_nan=True), theirs)
    rivals: dict[str, Any] = {
        "numpy": lambda: (x.var(axes), x.mean(axes)),
        "torch": partial(torch.var_mean, tensor(x), axes, correction=0),
    }
    return Line(partial(pn.moments, x, axes), rivals)


def extrema(draw: Source, _: str) -> Line:
    x, axis = _reduced(draw, draw.choice(["float32", "float32", "float64", "uint8", "int16"]))
    axes = draw.choice([axis, axis, None])
    rivals: dict[str, Any] = {
        "numpy": lambda: (np.min(x, axes), np.max(x, axes)),
        "torch": partial(torch.aminmax, tensor(x), dim=axes),
    }
    return Line(partial(pn.extrema, x, axes), rivals)


def softmax(draw: Source, name: str) -> Line:
    (x, axis), kind = _reduced(draw, draw.choice(FLOATS)), name.removesuffix("_backward")
    theirs = partial(getattr(torch, kind), dim=axis)
    if name == kind:
        return Line(partial(getattr(pn, name), x, axis), {"torch": partial(theirs, tensor(x))})
    dy, y = draw.values(x.shape, x.dtype), getattr(pn, kind)(x, axis)
    rival = gradient(theirs, tensor(dy), tensor(x))
    return Line(partial(getattr(pn, name), dy, y, axis), {"torch": rival})


def activation(draw: Source, name: str) -> Line:
    dtype, step = draw.choice(FLOATS), draw.choice(list(ACTIVATIONS))
    x, theirs = draw.array(draw.matrix(dtype), dtype), ACTIVATIONS[step]
    if name == "apply":
        return Line(partial(pn.apply, x, step), {"torch": partial(theirs, tensor(x))})
    dy = draw.values(x.shape, dtype)
    rival = gradient(theirs, tensor(dy), tensor(x))
    return Line(partial(pn.apply_backward, dy, x, step), {"torch": rival})
