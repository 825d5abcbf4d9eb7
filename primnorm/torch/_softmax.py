"""Softmax, with the signature of `torch.nn.functional`."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from primnorm.torch._eager import attempt
from primnorm.torch._softmax_op import softmax_op


def softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """`torch.nn.functional.softmax`, which it calls where no kernel applies.

    Parameters
    ----------
    input : Tensor
    dim : int
        As in PyTorch, leaving it out is deprecated.
    dtype : torch.dtype, optional
        To convert the input to first.

    Returns
    -------
    Tensor
        As in PyTorch, a row of -inf gives NaN.

    Examples
    --------
    >>> import torch, primnorm.torch as pnt
    >>> pnt.softmax(torch.zeros(1, 2), -1)
    tensor([[0.5000, 0.5000]])
    """
    x = input if dtype is None else input.to(dtype)
    if dim is not None and (done := attempt(softmax_op, (dim,), (x,))):
        return done[0]
    return F.softmax(x, dim, _stacklevel + 1)
