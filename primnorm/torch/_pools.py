"""The pools, with the signatures of `torch.nn.functional`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from primnorm.torch import _eager_ops, _pool_ops
from primnorm.torch._eager import attempt
from primnorm.torch._operators import needs_grad
from primnorm.torch._tensors import REALS, check_tensor
from primnorm.torch._windows import Sizes, window_of

_MOST_TAPS = 256  # that a byte can number


def max_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """`torch.nn.functional.max_pool1d`.

    Parameters
    ----------
    input : Tensor
        Floats or integers on the CPU, of shape (N, C, W) or (C, W).
    kernel_size : int or one int for each spatial axis
    stride : int or one int for each spatial axis, optional
        By default the kernel's size.
    padding : int or one int for each spatial axis, default 0
        It may exceed half the kernel, but every window must hold a real element.
    dilation : int or one int for each spatial axis, default 1
    ceil_mode : bool, default False
        Also keep a last window that hangs over the end.
    return_indices : bool, default False
        Also return each first maximum's position in the flattened spatial axes, as int64.

    Returns
    -------
    y : Tensor
    indices : Tensor
        Only with `return_indices`.

    Examples
    --------
    >>> import torch, primnorm.torch as pnt
    >>> pnt.max_pool1d(torch.arange(4.0).view(1, 4), 2)
    tensor([[1., 3.]])
    """
    window = window_of(1, kernel_size, stride, padding, dilation)
    return _max_pool(1, input, window, ceil_mode, return_indices)


def max_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """`torch.nn.functional.max_pool2d`.

    Parameters
    ----------
    input : Tensor
        Floats or integers on the CPU, of shape (N, C, H, W) or (C, H, W).
    kernel_size, stride, padding, dilation : int or one int for each spatial axis
        `stride` defaults to `kernel_size`. Every window must hold a real element.
    ceil_mode : bool, default False
        Also keep a last window that hangs over the end.
    return_indices : bool, default False
        Also return each maximum's position in the flattened spatial axes.

    Returns
    -------
    y : Tensor
    indices : Tensor
        Only with `return_indices`.

    Examples
    --------
    >>> import torch, primnorm.torch as pnt
    >>> pnt.max_pool2d(torch.arange(8.0).view(1, 2, 4), 2)
    tensor([[[5., 7.]]])
    """
    window = window_of(2, kernel_size, stride, padding, dilation)
    return _max_pool(2, input, window, ceil_mode, return_indices)


def max_pool3d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """`torch.nn.functional.max_pool3d`.

    Parameters
    ----------
    input : Tensor
        Floats or integers on the CPU, of shape (N, C, D, H, W) or (C, D, H, W).
    kernel_size : int or one int for each spatial axis
    stride : int or one int for each spatial axis, optional
        By default the kernel's size.
    padding : int or one int for each spatial axis, default 0
        It may exceed half the kernel, but every window must hold a real element.
    dilation : int or one int for each spatial axis, default 1
    ceil_mode : bool, default False
        Also keep a last window that hangs over the end.
    return_indices : bool, default False
        Also return each first maximum's position in the flattened spatial axes, as int64.

    Returns
    -------
    y : Tensor
    indices : Tensor
        Only with `return_indices`.

    Examples
    --------
    >>> import torch, primnorm.torch as pnt
    >>> pnt.max_pool3d(torch.arange(16.0).view(1, 2, 2, 4), 2)
    tensor([[[[13., 15.]]]])
    """
    window = window_of(3, kernel_size, stride, padding, dilation)
    return _max_pool(3, input, window, ceil_mode, return_indices)


def avg_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """`torch.nn.functional.avg_pool1d`.

    Parameters
    ----------
    input : Tensor
        Floats on the CPU, of shape (N, C, W) or (C, W).
    kernel_size : int or one int for each spatial axis
    stride : int or one int for each spatial axis, optional
        By default the kernel's size.
    padding : int or one int for each spatial axis, default 0
        It may exceed half the kernel, but every window must hold a real element.
    ceil_mode : bool, default False
        Also keep a last window that hangs over the end.
    count_include_pad : bool, default True
        Whether padding counts in the divisor.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> import torch, primnorm.torch as pnt
    >>> pnt.avg_pool1d(torch.arange(4.0).view(1, 4), 2)
    tensor([[0.5000, 2.5000]])
    """
    window = window_of(1, kernel_size, stride, padding, 1)
    return _avg_pool(1, input, window, ceil_mode, count_include_pad, None)


def avg_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """`torch.nn.functional.avg_pool2d`.

    Parameters
    ----------
    input : Tensor
        Floats on the CPU, of shape (N, C, H, W) or (C, H, W).
    kernel_size : int or one int for each spatial axis
    stride : int or one int for each spatial axis, optional
        By default the kernel's size.
    padding : int or one int for each spatial axis, default 0
        It may exceed half the kernel, but every window must hold a real element.
    ceil_mode : bool, default False
        Also keep a last window that hangs over the end.
    count_include_pad : bool, default True
        Whether padding counts in the divisor.
    divisor_override : int, optional
        A positive number to divide by instead.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> import torch, primnorm.torch as pnt
    >>> pnt.avg_pool2d(torch.arange(8.0).view(1, 2, 4), 2)
    tensor([[[2.5000, 4.5000]]])
    """
    window = window_of(2, kernel_size, stride, padding, 1)
    return _avg_pool(2, input, window, ceil_mode, count_include_pad, divisor_override)


def avg_pool3d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """`torch.nn.functional.avg_pool3d`.

    Parameters
    ----------
    input : Tensor
        Floats on the CPU, of shape (N, C, D, H, W) or (C, D, H, W).
    kernel_size : int or one int for each spatial axis
    stride : int or one int for each spatial axis, optional
        By default the kernel's size.
    padding : int or one int for each spatial axis, default 0
        It may exceed half the kernel, but every window must hold a real element.
    ceil_mode : bool, default False
        Also keep a last window that hangs over the end.
    count_include_pad : bool, default True
        Whether padding counts in the divisor.
    divisor_override : int, optional
        A positive number to divide by instead.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> import torch, primnorm.torch as pnt
    >>> pnt.avg_pool3d(torch.arange(16.0).view(1, 2, 2, 4), 2)
    tensor([[[[6.5000, 8.5000]]]])
    """
    window = window_of(3, kernel_size, stride, padding, 1)
    return _avg_pool(3, input, window, ceil_mode, count_include_pad, divisor_override)


def adaptive_avg_pool2d(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    """`torch.nn.functional.adaptive_avg_pool2d`, which it calls where no kernel applies.

    Parameters
    ----------
    input : Tensor
        Of shape (N, C, H, W) or (C, H, W).
    output_size : int or one int for each spatial axis
        None keeps the size of that axis.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> import torch, primnorm.torch as pnt
    >>> pnt.adaptive_avg_pool2d(torch.arange(8.0).view(1, 2, 4), 1)
    tensor([[[3.5000]]])
    """
    sizes = tuple(output_size) if isinstance(output_size, list) else output_size
    done = attempt(_eager_ops.pool, ("adaptive_avg_pool", 2, (sizes,)), (input,))
    return done[0] if done else F.adaptive_avg_pool2d(input, output_size)  # type: ignore[arg-type]


def _max_pool(
    rank: int, input: Tensor, window: tuple[int, ...], ceil_mode: bool, return_indices: bool
) -> Any:
    check_tensor(input, "input", REALS)
    if done := attempt(_pool_ops.max_op, (window, ceil_mode, return_indices), (input,)):
        y, indices = done
        return (y, _eager_ops.as_indices(indices, y)) if return_indices else y
    x, position = _batched(input, rank), "indices" if return_indices else "none"
    if not return_indices and needs_grad(x):
        position = "taps" if math.prod(window[:rank]) <= _MOST_TAPS else "indices"
    results = _pool_ops.max_pool(x, window, ceil_mode, position)
    if x is not input:
        results = [result.squeeze(0) for result in results]
    return tuple(results) if return_indices else results[0]


def _avg_pool(rank: int, input: Tensor, window: tuple[int, ...], *options: Any) -> Tensor:
    check_tensor(input, "input")
    if done := attempt(_pool_ops.average_op, (window, *options), (input,)):
        return done[0]
    x = _batched(input, rank)
    y = _pool_ops.avg_pool(x, window, *options)[0]
    return y if x is input else y.squeeze(0)


def _batched(input: Tensor, rank: int) -> Tensor:
    if input.dim() == rank + 2:
        return input
    if input.dim() != rank + 1:
        raise ValueError(
            f"input has shape {tuple(input.shape)}, but must have {rank + 1} or {rank + 2} axes"
        )
    return input.unsqueeze(0)
