# The overloads that type checkers read.

from typing import Any, Literal, Unpack, overload

from numpy.typing import ArrayLike

from primnorm._args.coerce import Array, Axis
from primnorm._args.layout import Layout
from primnorm._fusion.keywords import Forward, LaidOut, Result
from primnorm._norm.api.over_axes import moments as moments
from primnorm._norm.stats import Grads, Stats

class _Norm(Forward, total=False):
    eps: float
    var: ArrayLike | None

class _RmsNorm(_Norm, total=False):
    axis: Axis

class _LayerNorm(_RmsNorm, total=False):
    mean: ArrayLike | None

class _AddRmsNorm(_RmsNorm, total=False):
    sum_out: Any

class _AddLayerNorm(_LayerNorm, _AddRmsNorm):
    pass

class _GroupNorm(_Norm, LaidOut, total=False):
    mean: ArrayLike | None

class _BatchNorm(_GroupNorm, total=False):
    weight: ArrayLike | None
    bias: ArrayLike | None

class _Backward(Result, total=False):
    eps: float | None
    stats: Stats | None
    add_to_dx: ArrayLike | None
    param_grads: bool

class _LayerBackward(_Backward, total=False):
    axis: Axis

class _ChannelBackward(_Backward, total=False):
    layout: Layout | str | None

@overload
def layer_norm(
    x: ArrayLike,
    weight: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    return_stats: Literal[False] = ...,
    **options: Unpack[_LayerNorm],
) -> Array: ...
@overload
def layer_norm(
    x: ArrayLike,
    weight: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    return_stats: Literal[True],
    **options: Unpack[_LayerNorm],
) -> tuple[Array, Stats]: ...
@overload
def layer_norm(
    x: ArrayLike,
    weight: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    return_stats: bool,
    **options: Unpack[_LayerNorm],
) -> Array | tuple[Array, Stats]: ...
@overload
def layer_norm(
    x: ArrayLike,
    weight: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    dst_quant: Literal["dynamic"],
    **options: Any,
) -> tuple[Any, ...]: ...
@overload
def rms_norm(
    x: ArrayLike,
    weight: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    return_stats: Literal[False] = ...,
    **options: Unpack[_RmsNorm],
) -> Array: ...
@overload
def rms_norm(
    x: ArrayLike,
    weight: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    return_stats: Literal[True],
    **options: Unpack[_RmsNorm],
) -> tuple[Array, Stats]: ...
@overload
def rms_norm(
    x: ArrayLike,
    weight: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    return_stats: bool,
    **options: Unpack[_RmsNorm],
) -> Array | tuple[Array, Stats]: ...
@overload
def rms_norm(
    x: ArrayLike,
    weight: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    dst_quant: Literal["dynamic"],
    **options: Any,
) -> tuple[Any, ...]: ...
@overload
def add_layer_norm(
    x: ArrayLike,
    residual: ArrayLike,
    weight: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    return_stats: Literal[False] = ...,
    **options: Unpack[_AddLayerNorm],
) -> tuple[Array, Array]: ...
@overload
def add_layer_norm(
    x: ArrayLike,
    residual: ArrayLike,
    weight: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    return_stats: Literal[True],
    **options: Unpack[_AddLayerNorm],
) -> tuple[Array, Array, Stats]: ...
@overload
def add_layer_norm(
    x: ArrayLike,
    residual: ArrayLike,
    weight: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    return_stats: bool,
    **options: Unpack[_AddLayerNorm],
) -> tuple[Array, Array] | tuple[Array, Array, Stats]: ...
@overload
def add_layer_norm(
    x: ArrayLike,
    residual: ArrayLike,
    weight: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    dst_quant: Literal["dynamic"],
    **options: Any,
) -> tuple[Any, ...]: ...
@overload
def add_rms_norm(
    x: ArrayLike,
    residual: ArrayLike,
    weight: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    return_stats: Literal[False] = ...,
    **options: Unpack[_AddRmsNorm],
) -> tuple[Array, Array]: ...
@overload
def add_rms_norm(
    x: ArrayLike,
    residual: ArrayLike,
    weight: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    return_stats: Literal[True],
    **options: Unpack[_AddRmsNorm],
) -> tuple[Array, Array, Stats]: ...
@overload
def add_rms_norm(
    x: ArrayLike,
    residual: ArrayLike,
    weight: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    return_stats: bool,
    **options: Unpack[_AddRmsNorm],
) -> tuple[Array, Array] | tuple[Array, Array, Stats]: ...
@overload
def add_rms_norm(
    x: ArrayLike,
    residual: ArrayLike,
    weight: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    dst_quant: Literal["dynamic"],
    **options: Any,
) -> tuple[Any, ...]: ...
@overload
def batch_norm(
    x: ArrayLike, *, return_stats: Literal[False] = ..., **options: Unpack[_BatchNorm]
) -> Array: ...
@overload
def batch_norm(
    x: ArrayLike, *, return_stats: Literal[True], **options: Unpack[_BatchNorm]
) -> tuple[Array, Stats]: ...
@overload
def batch_norm(
    x: ArrayLike, *, return_stats: bool, **options: Unpack[_BatchNorm]
) -> Array | tuple[Array, Stats]: ...
@overload
def instance_norm(
    x: ArrayLike, *, return_stats: Literal[False] = ..., **options: Unpack[_BatchNorm]
) -> Array: ...
@overload
def instance_norm(
    x: ArrayLike, *, return_stats: Literal[True], **options: Unpack[_BatchNorm]
) -> tuple[Array, Stats]: ...
@overload
def instance_norm(
    x: ArrayLike, *, return_stats: bool, **options: Unpack[_BatchNorm]
) -> Array | tuple[Array, Stats]: ...
@overload
def group_norm(
    x: ArrayLike,
    groups: int,
    weight: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    return_stats: Literal[False] = ...,
    **options: Unpack[_GroupNorm],
) -> Array: ...
@overload
def group_norm(
    x: ArrayLike,
    groups: int,
    weight: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    return_stats: Literal[True],
    **options: Unpack[_GroupNorm],
) -> tuple[Array, Stats]: ...
@overload
def group_norm(
    x: ArrayLike,
    groups: int,
    weight: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    return_stats: bool,
    **options: Unpack[_GroupNorm],
) -> Array | tuple[Array, Stats]: ...
@overload
def layer_norm_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike | None,
    bias: ArrayLike | None,
    *,
    return_operand_grads: Literal[False] = ...,
    **options: Unpack[_LayerBackward],
) -> Grads: ...
@overload
def layer_norm_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike | None,
    bias: ArrayLike | None,
    *,
    return_operand_grads: Literal[True],
    **options: Unpack[_LayerBackward],
) -> tuple[Grads, list[Array]]: ...
@overload
def layer_norm_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike | None,
    bias: ArrayLike | None,
    *,
    return_operand_grads: bool,
    **options: Unpack[_LayerBackward],
) -> Grads | tuple[Grads, list[Array]]: ...
@overload
def rms_norm_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike | None,
    bias: ArrayLike | None,
    *,
    return_operand_grads: Literal[False] = ...,
    **options: Unpack[_LayerBackward],
) -> Grads: ...
@overload
def rms_norm_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike | None,
    bias: ArrayLike | None,
    *,
    return_operand_grads: Literal[True],
    **options: Unpack[_LayerBackward],
) -> tuple[Grads, list[Array]]: ...
@overload
def rms_norm_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike | None,
    bias: ArrayLike | None,
    *,
    return_operand_grads: bool,
    **options: Unpack[_LayerBackward],
) -> Grads | tuple[Grads, list[Array]]: ...
@overload
def batch_norm_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike | None,
    bias: ArrayLike | None,
    *,
    return_operand_grads: Literal[False] = ...,
    **options: Unpack[_ChannelBackward],
) -> Grads: ...
@overload
def batch_norm_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike | None,
    bias: ArrayLike | None,
    *,
    return_operand_grads: Literal[True],
    **options: Unpack[_ChannelBackward],
) -> tuple[Grads, list[Array]]: ...
@overload
def batch_norm_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike | None,
    bias: ArrayLike | None,
    *,
    return_operand_grads: bool,
    **options: Unpack[_ChannelBackward],
) -> Grads | tuple[Grads, list[Array]]: ...
@overload
def instance_norm_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike | None,
    bias: ArrayLike | None,
    *,
    return_operand_grads: Literal[False] = ...,
    **options: Unpack[_ChannelBackward],
) -> Grads: ...
@overload
def instance_norm_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike | None,
    bias: ArrayLike | None,
    *,
    return_operand_grads: Literal[True],
    **options: Unpack[_ChannelBackward],
) -> tuple[Grads, list[Array]]: ...
@overload
def instance_norm_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike | None,
    bias: ArrayLike | None,
    *,
    return_operand_grads: bool,
    **options: Unpack[_ChannelBackward],
) -> Grads | tuple[Grads, list[Array]]: ...
@overload
def group_norm_backward(
    dy: ArrayLike,
    x: ArrayLike,
    groups: int,
    weight: ArrayLike | None,
    bias: ArrayLike | None,
    *,
    return_operand_grads: Literal[False] = ...,
    **options: Unpack[_ChannelBackward],
) -> Grads: ...
@overload
def group_norm_backward(
    dy: ArrayLike,
    x: ArrayLike,
    groups: int,
    weight: ArrayLike | None,
    bias: ArrayLike | None,
    *,
    return_operand_grads: Literal[True],
    **options: Unpack[_ChannelBackward],
) -> tuple[Grads, list[Array]]: ...
@overload
def group_norm_backward(
    dy: ArrayLike,
    x: ArrayLike,
    groups: int,
    weight: ArrayLike | None,
    bias: ArrayLike | None,
    *,
    return_operand_grads: bool,
    **options: Unpack[_ChannelBackward],
) -> Grads | tuple[Grads, list[Array]]: ...
