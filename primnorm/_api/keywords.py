"""The keyword arguments of the public functions, for the overloads that type checkers read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypedDict

from numpy.typing import ArrayLike, DTypeLike

from primnorm._api.extras import PostOps
from primnorm._values.layout import Layout
from primnorm._values.quant import Quant
from primnorm._values.stats import Stats

Axis = int | Sequence[int]
Sizes = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]


class _Result(TypedDict, total=False):
    post_ops: PostOps
    dtype: DTypeLike | None
    out: Any


class _Forward(_Result, total=False):
    src_quant: Quant | None
    dst_quant: Quant | None


class _Norm(_Forward, total=False):
    eps: float
    var: ArrayLike | None


class RmsNorm(_Norm, total=False):
    axis: Axis


class LayerNorm(RmsNorm, total=False):
    mean: ArrayLike | None


class AddRmsNorm(RmsNorm, total=False):
    sum_out: Any


class AddLayerNorm(LayerNorm, AddRmsNorm):
    pass


class Pool(_Forward, total=False):
    layout: Layout | str | None


class MaxPool(Pool, total=False):
    dilation: Sizes
    ceil_mode: bool


class GroupNorm(_Norm, Pool, total=False):
    mean: ArrayLike | None


class BatchNorm(GroupNorm, total=False):
    weight: ArrayLike | None
    bias: ArrayLike | None


class _Backward(_Result, total=False):
    eps: float
    stats: Stats | None
    add_to_dx: ArrayLike | None
    param_grads: bool


class LayerBackward(_Backward, total=False):
    axis: Axis


class ChannelBackward(_Backward, total=False):
    layout: Layout | str | None
