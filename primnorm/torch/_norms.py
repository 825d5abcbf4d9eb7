"""The norms, with the signatures of `torch.nn.functional`."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from primnorm._fusion.arguments import PostOps
from primnorm.torch import _norm_ops as ops
from primnorm.torch._eager import attempt
from primnorm.torch._failures import UNEXPECTED, warn_of_failure
from primnorm.torch._op import Tensors
from primnorm.torch._operators import Operator
from primnorm.torch._runners import run_instance_norm
from primnorm.torch._running import update_running, update_running_eagerly
from primnorm.torch._steps import activated, encoded
from primnorm.torch._tensors import check_tensor

_MOST_AXES = 5  # of a norm over channels

_TENSORS, _LAST_AXES = ("x", "weight", "bias"), "SymInt[] normalized_shape, float eps"
_LAYER_NORM = Operator("layer_norm", ops.layer_norm, _TENSORS, _LAST_AXES)
_RMS_NORM = Operator("rms_norm", ops.rms_norm, _TENSORS, _LAST_AXES)
_GROUP_NORM = Operator("group_norm", ops.group_norm, _TENSORS, "SymInt groups, float eps")
_BATCH_NORM = Operator(
    "batch_norm", ops.batch_norm, (*_TENSORS, "mean", "var"), "bool training, float eps"
)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    post_ops: PostOps = (),
) -> Tensor:
    """`torch.nn.functional.layer_norm`.

    Parameters
    ----------
    input : Tensor
        On the CPU, of float64, float32, float16 or bfloat16.
    normalized_shape : sequence of int
        The sizes of the last axes, which are normalized over.
    weight, bias : Tensor, optional
        Of that shape, and of any of those types.
    eps : float, default 1e-5
    post_ops : step, str or sequence of them
        Unary steps from `primnorm.post`, fused into both passes.

    Returns
    -------
    Tensor
        Of the input's dtype.

    Examples
    --------
    >>> import torch, primnorm.torch as pnt
    >>> pnt.layer_norm(torch.tensor([[1.0, 3.0]]), (2,), eps=0.0)
    tensor([[-1.,  1.]])
    """
    return _over_last_axes(_LAYER_NORM, (input, weight, bias), normalized_shape, eps, post_ops)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    post_ops: PostOps = (),
) -> Tensor:
    """`torch.nn.functional.rms_norm`.

    Parameters
    ----------
    input : Tensor
        Floats on the CPU.
    normalized_shape : sequence of int
        The sizes of the last axes, which are normalized.
    weight : Tensor, optional
        Of `normalized_shape`.
    eps : float, optional
        By default the machine epsilon of float32, or of float64 for a float64 input.
    post_ops : step, str or sequence of them
        Unary steps from `primnorm.post`, fused into both passes.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> import torch, primnorm.torch as pnt
    >>> pnt.rms_norm(torch.tensor([1.0, 7.0]), (2,))
    tensor([0.2000, 1.4000])
    """
    if eps is None:
        eps = ops.default_eps(isinstance(input, Tensor) and input.dtype == torch.float64)
    return _over_last_axes(_RMS_NORM, (input, weight, None), normalized_shape, eps, post_ops)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    post_ops: PostOps = (),
) -> Tensor:
    """`torch.nn.functional.group_norm`.

    Parameters
    ----------
    input : Tensor
        Floats on the CPU, of shape (N, C, ...).
    num_groups : int
        A divisor of C.
    weight, bias : Tensor, optional
        Of shape (C,).
    eps : float, default 1e-5
    post_ops : step, str or sequence of them
        Unary steps from `primnorm.post`, fused into both passes.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> import torch, primnorm.torch as pnt
    >>> pnt.group_norm(torch.tensor([[1.0, 3.0, 50.0, 10.0]]), 2, eps=0.0)
    tensor([[-1.,  1.,  1., -1.]])
    """
    x, steps = _with_channels(input, weight, bias), encoded(post_ops)
    if done := attempt(ops.group_norm, (num_groups, eps, steps), (input, weight, bias)):
        return done[0]
    y = _GROUP_NORM((x, weight, bias), num_groups, eps)[0]
    return activated(y if x is input else y.view(input.shape), steps)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    post_ops: PostOps = (),
) -> Tensor:
    """`torch.nn.functional.batch_norm`.

    Parameters
    ----------
    input : Tensor
        Floats on the CPU, of shape (N, C, ...).
    weight : Tensor, optional
        Of shape (C,).
    bias : Tensor, optional
        Of shape (C,).
    eps : float, default 1e-5
        Added to the variance. At least 0.
    running_mean, running_var : Tensor or None
        Of shape (C,). In training they are updated in place, and may both be None.
    training : bool, default False
        Whether to normalize with the batch's statistics rather than the running ones.
    momentum : float, default 0.1
        The weight of the batch in the update.
    post_ops : step, str or sequence of them
        Unary steps from `primnorm.post`, fused into both passes.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> import torch, primnorm.torch as pnt
    >>> mean, var = torch.zeros(1), torch.ones(1)
    >>> y = pnt.batch_norm(torch.tensor([[1.0], [3.0]]), mean, var, training=True)
    >>> mean, var
    (tensor([0.2000]), tensor([1.1000]))
    """
    x, steps = _with_channels(input, weight, bias), encoded(post_ops)
    is_tracked = not (training and running_mean is None and running_var is None)
    if is_tracked:
        _check_running(running_mean, "running_mean", x)
        _check_running(running_var, "running_var", x)
    count = x.numel() // max(x.shape[1], 1)
    if training and count == 1:
        raise ValueError(
            f"training needs more than 1 value per channel; got input of {tuple(input.shape)}"
        )
    running, training = (running_mean, running_var), bool(training)
    tensors = (input, weight, bias) if training else (input, weight, bias, *running)
    if done := attempt(ops.batch_norm, (training, eps, steps), tensors):
        if training and is_tracked:
            update_running_eagerly(running, done[1], momentum)
        return done[0]
    constants = (None, None) if training else running
    y, *stats = _BATCH_NORM((x, weight, bias, *constants), training, eps)
    if training and is_tracked and count > 0:
        update_running(running, stats[0], stats[1], count, momentum)
    return activated(y if x is input else y.view(input.shape), steps)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    post_ops: PostOps = (),
) -> Tensor:
    """`torch.nn.functional.instance_norm`, which it calls where no kernel applies.

    Parameters
    ----------
    input : Tensor
        Of shape (N, C, ...).
    running_mean, running_var : Tensor, optional
        Of shape (C,). With `use_input_stats` they are updated in place.
    weight, bias : Tensor, optional
        Of shape (C,).
    use_input_stats : bool, default True
        Whether to normalize with each sample's statistics rather than the running ones.
    momentum : float, default 0.1
        The weight of the batch in the update.
    eps : float, default 1e-5
    post_ops : step, str or sequence of them
        Unary steps from `primnorm.post`, fused into both passes.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> import torch, primnorm.torch as pnt
    >>> pnt.instance_norm(torch.tensor([[[1.0, 3.0]]]), eps=0.0, post_ops="relu")
    tensor([[[0., 1.]]])
    """
    steps, running, failure = encoded(post_ops), (running_mean, running_var), None
    if not torch.compiler.is_compiling():
        try:
            options = True, use_input_stats, momentum, eps, steps
            return run_instance_norm(input, weight, bias, running, *options)
        except ValueError:
            pass
        except UNEXPECTED as error:
            failure = error
    y = F.instance_norm(input, *running, weight, bias, use_input_stats, momentum, eps)
    if failure:  # and not for bad arguments, which PyTorch has accepted
        warn_of_failure("runs PyTorch's own code", failure)
    return activated(y, steps)


def _check_tensors(input: Tensor, weight: Tensor | None, bias: Tensor | None) -> None:
    check_tensor(input, "input")
    if weight is not None:
        check_tensor(weight, "weight")
    if bias is not None:
        check_tensor(bias, "bias")


def _over_last_axes(
    operator: Operator, tensors: Tensors, shape: Sequence[int], eps: float, post_ops: PostOps
) -> Tensor:
    x, steps = tensors[0], encoded(post_ops)
    _check_tensors(*tensors)
    if not isinstance(shape, (tuple, list)):
        raise TypeError(f"normalized_shape must be a sequence of sizes; got {shape!r}")
    if not shape or x.shape[-len(shape) :] != tuple(shape):
        raise ValueError(
            f"normalized_shape must be the last sizes of input, {tuple(x.shape)}; got {shape}"
        )
    if done := attempt(operator.make_op, (tuple(shape), eps, steps), tensors):
        return done[0]
    return activated(operator(tensors, x.shape[-len(shape) :], eps)[0], steps)


def _with_channels(input: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """The checked input, with no more axes than the kernels have letters for."""
    _check_tensors(input, weight, bias)
    if input.dim() < 2:
        raise ValueError(f"input has shape {tuple(input.shape)}, but must have (N, C, ...)")
    return input if input.dim() <= _MOST_AXES else input.flatten(2)


def _check_running(running: Tensor | None, name: str, x: Tensor) -> None:
    if running is None:
        raise ValueError(f"{name} is None; give both running statistics, or in training neither")
    check_tensor(running, name)
    if running.shape != x.shape[1:2]:
        raise ValueError(f"{name} has shape {tuple(running.shape)}, but must have ({x.shape[1]},)")
    if running.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires a gradient, but is a constant here; detach it")
