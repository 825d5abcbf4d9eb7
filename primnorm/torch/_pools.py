"""The pools, with the signatures of `torch.nn.functional`."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from primnorm._core.coerce import brief
from primnorm.torch import _pool_ops
from primnorm.torch._operators import needs_grad
from primnorm.torch._tensors import REALS, check_tensor

Sizes = int | Sequence[int]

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
        At most half the kernel.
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
    window = _window(1, kernel_size, stride, padding, dilation)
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
    window = _window(2, kernel_size, stride, padding, dilation)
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
        At most half the kernel.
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
    window = _window(3, kernel_size, stride, padding, dilation)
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
        At most half the kernel.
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
    window = _window(1, kernel_size, stride, padding, 1)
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
        At most half the kernel.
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
    window = _window(2, kernel_size, stride, padding, 1)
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
        At most half the kernel.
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
    window = _window(3, kernel_size, stride, padding, 1)
    return _avg_pool(3, input, window, ceil_mode, count_include_pad, divisor_override)


def _max_pool(
    rank: int, input: Tensor, window: tuple[int, ...], ceil_mode: bool, return_indices: bool
) -> Any:
    check_tensor(input, "input", REALS)
    x, position = _batched(input, rank), "indices" if return_indices else "none"
    if not return_indices and needs_grad(x):
        position = "taps" if math.prod(window[:rank]) <= _MOST_TAPS else "indices"
    results = _pool_ops.max_pool(x, window, ceil_mode, position)
    if x is not input:
        results = [result.squeeze(0) for result in results]
    return tuple(results) if return_indices else results[0]


def _avg_pool(rank: int, input: Tensor, window: tuple[int, ...], *options: Any) -> Tensor:
    check_tensor(input, "input")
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


def _window(
    rank: int, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes
) -> tuple[int, ...]:
    kernel = _per_axis(kernel_size, "kernel_size", rank, 1)
    is_default = stride is None or (isinstance(stride, (tuple, list)) and not stride)
    return (
        *kernel,
        *(kernel if is_default else _per_axis(stride, "stride", rank, 1)),
        *_per_axis(padding, "padding", rank, 0),
        *_per_axis(dilation, "dilation", rank, 1),
    )


def _per_axis(value: Any, name: str, rank: int, least: int) -> tuple[int, ...]:
    if type(value) is int and value >= least:
        return (value,) * rank
    sizes: list[Any] = []  # symbolic under a compiler
    for size in value if isinstance(value, (tuple, list)) else (value,):
        if not isinstance(size, (int, torch.SymInt)) and hasattr(size, "__index__"):
            size = operator.index(size)
        if isinstance(size, bool) or not isinstance(size, (int, torch.SymInt)):
            raise TypeError(f"{name} must be an int or a sequence of ints; got {brief(value)}")
        if size < least:
            raise ValueError(f"{name} must be at least {least}; got {value}")
        sizes.append(size)
    if len(sizes) not in (1, rank):
        raise ValueError(f"{name} must be one int, or one for each of {rank} axes; got {value}")
    return tuple(sizes) * (rank // len(sizes))
