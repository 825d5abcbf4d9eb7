"""The pools, with the signatures of `torch.nn.functional`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from primnorm.torch import _pool_ops as ops
from primnorm.torch._eager import attempt
from primnorm.torch._operators import Operator
from primnorm.torch._tensors import REALS, check_tensor
from primnorm.torch._windows import PoolWindow, Sizes, window_of

_WINDOW = "int rank, SymInt[] kernel, SymInt[] stride, SymInt[] padding"
_MAX_OPTIONS = f"{_WINDOW}, SymInt[] dilation, bool ceil_mode, bool return_indices"
_AVG_OPTIONS = f"{_WINDOW}, bool ceil_mode, bool count_include_pad, SymInt? divisor"
_MAX_POOL = Operator("max_pool_nd", ops.max_pool, ["x"], _MAX_OPTIONS)
_AVG_POOL = Operator("avg_pool_nd", ops.avg_pool, ["x"], _AVG_OPTIONS)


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
    kernel_size, stride, padding, dilation, ceil_mode, return_indices
        As in `max_pool2d`.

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
    kernel_size, stride, padding, dilation, ceil_mode, return_indices
        As in `max_pool2d`.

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
    kernel_size, stride, padding, ceil_mode, count_include_pad
        As in `avg_pool2d`.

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
    kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
        As in `avg_pool2d`.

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
    done = attempt(ops.adaptive_avg_pool, (2, sizes), (input,))
    return done[0] if done else F.adaptive_avg_pool2d(input, output_size)  # type: ignore[arg-type]


def _max_pool(
    rank: int, input: Tensor, window: PoolWindow, ceil_mode: bool, return_indices: bool
) -> Any:
    check_tensor(input, "input", REALS)
    options = rank, *window, ceil_mode, return_indices
    if done := attempt(ops.max_pool, options, (input,)):
        y, indices = done
        return (y, ops.as_indices(indices, y)) if return_indices else y
    x = _batched(input, rank)
    results = _MAX_POOL((x,), *options)
    if x is not input:
        results = [result.squeeze(0) for result in results]
    return tuple(results) if return_indices else results[0]


def _avg_pool(rank: int, input: Tensor, window: PoolWindow, *others: Any) -> Tensor:
    check_tensor(input, "input")
    options = rank, window.kernel, window.stride, window.padding, *others
    if done := attempt(ops.avg_pool, options, (input,)):
        return done[0]
    x = _batched(input, rank)
    y = _AVG_POOL((x,), *options)[0]
    return y if x is input else y.squeeze(0)


def _batched(input: Tensor, rank: int) -> Tensor:
    if input.dim() == rank + 2:
        return input
    if input.dim() != rank + 1:
        raise ValueError(
            f"input has shape {tuple(input.shape)}, but must have {rank + 1} or {rank + 2} axes"
        )
    return input.unsqueeze(0)
