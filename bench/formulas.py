"""Norms, softmax, activations, pools and layout changes as a NumPy user would write them.

They compute in the dtype of `x`, so on float64 they are also the benchmarks' reference.
Where primnorm has a function of the same name, these take a subset of its arguments.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Step = Callable[[Array], Array]

EPS = 1e-5


class post:  # stands in for the module primnorm.post
    """Post-ops, each a further pass over the result."""

    @staticmethod
    def relu() -> Step:
        return lambda t: np.maximum(t, 0)

    @staticmethod
    def add(operand: Array) -> Step:
        return lambda t: t + operand

    @staticmethod
    def mul(operand: Array) -> Step:
        return lambda t: t * operand

    @staticmethod
    def silu() -> Step:
        return lambda t: t / (1 + np.exp(-t))

    @staticmethod
    def gelu(approximate: Literal["tanh"]) -> Step:
        gain = math.sqrt(2 / math.pi)
        return lambda t: 0.5 * t * (1 + np.tanh(gain * (t + 0.044715 * t * t * t)))

    @staticmethod
    def custom(function: Callable[..., Array], *operands: Array) -> Step:
        return lambda t: function(t, *operands)


def apply(x: Array, post_ops: Sequence[Step]) -> Array:
    for step in post_ops:
        x = step(x)
    return x


def softmax(x: Array, *, scale: float = 1.0, mask: Array | None = None) -> Array:
    """Over the last axis, of the entries that a bool mask keeps."""
    x = x if scale == 1 else x * scale
    x = x if mask is None else np.where(mask, x, -math.inf)
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def _axes(x: Array, layout: str | None, letters: str) -> tuple[int, ...]:
    layout = layout or "nc" + "dhw"[5 - x.ndim :]
    return tuple(axis for axis, letter in enumerate(layout) if letter in letters)


def batch_axes(x: Array, layout: str | None = None) -> tuple[int, ...]:
    """The axes that batch norm reduces: all but the channels."""
    return _axes(x, layout, "ndhw")


def moments(x: Array, axis: int | tuple[int, ...]) -> tuple[Array, Array]:
    """The mean and the biased variance, shaped to broadcast against `x`."""
    return x.mean(axis, keepdims=True), x.var(axis, keepdims=True)


def layer_norm(x: Array, weight: Array, bias: Array, *, eps: float = EPS) -> Array:
    mean, var = moments(x, -1)
    return (x - mean) / np.sqrt(var + eps) * weight + bias


def add_layer_norm(
    x: Array, residual: Array, weight: Array, bias: Array, *, eps: float = EPS
) -> tuple[Array, Array]:
    total = x + residual
    return layer_norm(total, weight, bias, eps=eps), total


def rms_norm(x: Array, weight: Array, *, eps: float = EPS) -> Array:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight


def add_rms_norm(
    x: Array, residual: Array, weight: Array, *, eps: float = EPS
) -> tuple[Array, Array]:
    total = x + residual
    return rms_norm(total, weight, eps=eps), total


def group_norm(x: Array, groups: int, weight: Array, bias: Array) -> Array:
    grouped = x.reshape(len(x), groups, -1)
    mean, var = moments(grouped, -1)
    normalized = ((grouped - mean) / np.sqrt(var + EPS)).reshape(x.shape)
    return normalized * np.expand_dims(weight, batch_axes(x)) + np.expand_dims(bias, batch_axes(x))


def batch_norm(
    x: Array,
    *,
    weight: Array | None = None,
    bias: Array | None = None,
    mean: Array | None = None,
    var: Array | None = None,
    eps: float = EPS,
    layout: str | None = None,
    post_ops: Sequence[Step] = (),
) -> Array:
    axes = batch_axes(x, layout)
    if mean is None or var is None:
        mean, var = x.mean(axes), x.var(axes)
    y = (x - np.expand_dims(mean, axes)) / np.expand_dims(np.sqrt(var + eps), axes)
    if weight is not None:
        y = y * np.expand_dims(weight, axes)
    if bias is not None:
        y = y + np.expand_dims(bias, axes)
    return apply(y, post_ops)


def norm_backward(
    dy: Array, x: Array, weight: Array, mean: Array, var: Array, axes: tuple[int, ...]
) -> tuple[Array, Array, Array]:
    """dx, dweight and dbias of a norm over `axes`, whose weight lies along axis 1."""
    rstd = 1 / np.sqrt(var + EPS)
    normalized, u = (x - mean) * rstd, dy * np.expand_dims(weight, batch_axes(x))
    along = (u * normalized).mean(axes, keepdims=True)
    dx = rstd * (u - u.mean(axes, keepdims=True) - normalized * along)
    return dx, (dy * normalized).sum(batch_axes(x)), dy.sum(batch_axes(x))


def _pad(x: Array, padding: int, fill: float, axes: tuple[int, ...]) -> Array:
    if not padding:
        return x
    widths = [(padding, padding) if axis in axes else (0, 0) for axis in range(x.ndim)]
    return np.pad(x, widths, constant_values=fill)


def _taps(x: Array, kernel: int, stride: int, axes: tuple[int, ...]) -> list[Array]:
    """For each position in the window, a view of what every window holds there."""
    views = []
    for starts in itertools.product(range(kernel), repeat=len(axes)):
        index = [slice(None)] * x.ndim
        for axis, start in zip(axes, starts, strict=True):
            index[axis] = slice(start, x.shape[axis] - kernel + start + 1, stride)
        views.append(x[tuple(index)])
    return views


def _max_taps(x: Array, kernel: int, stride: int, padding: int, layout: str | None) -> list[Array]:
    axes = _axes(x, layout, "dhw")
    lowest = np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -math.inf
    return _taps(_pad(x, padding, lowest, axes), kernel, stride, axes)


def max_pool(
    x: Array, kernel: int, stride: int, padding: int, *, layout: str | None = None
) -> Array:
    return functools.reduce(np.maximum, _max_taps(x, kernel, stride, padding, layout))


def winning_taps(x: Array, kernel: int, stride: int, padding: int) -> Array:
    """The position of each window's maximum within the window."""
    return np.argmax(_max_taps(x, kernel, stride, padding, None), axis=0)


def avg_pool(x: Array, kernel: int, stride: int, padding: int) -> Array:
    axes = _axes(x, None, "dhw")
    taps = _taps(_pad(x, padding, 0, axes), kernel, stride, axes)
    return functools.reduce(np.add, taps) / len(taps)


def adaptive_avg_pool(x: Array, output_size: int, *, layout: str | None = None) -> Array:
    if output_size != 1:
        raise NotImplementedError("only global pooling")
    return x.mean(_axes(x, layout, "dhw"), keepdims=True)


def pool_backward(
    dy: Array, x: Array, kernel: int, stride: int, padding: int, winners: Array | None
) -> Array:
    """dx of a max pool, given its winning taps, or else of an average pool."""
    axes = _axes(x, None, "dhw")
    dx = _pad(np.zeros_like(x), padding, 0, axes)
    taps = _taps(dx, kernel, stride, axes)
    for position, tap in enumerate(taps):
        tap += dy / len(taps) if winners is None else dy * (winners == position)
    inside = [slice(padding, padding + size) for size in x.shape[2:]]
    return dx[(slice(None), slice(None), *inside)]


def transpose(x: Array, axes: Sequence[int]) -> Array:
    return x.transpose(axes).copy()


def reorder(x: Array, src: str, dst: str) -> Array:
    return transpose(x, [src.index(letter) for letter in dst])
