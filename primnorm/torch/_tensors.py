"""Which tensors the kernels take, their memory as arrays, and the memory format of results."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from primnorm._args.coerce import Array, has_memory
from primnorm._call.borrowed import Form, borrower, form
from primnorm._simd.formats import FORMATS

FLOATS = torch.float32, torch.bfloat16, torch.float16, torch.float64
REALS = *FLOATS, torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64
NUMPY_TYPES = {each: FORMATS[str(each).removeprefix("torch.")].dtype for each in REALS}

_PLAIN = frozenset({Tensor, torch.nn.Parameter})


def check_tensor(tensor: Any, name: str, dtypes: tuple[torch.dtype, ...] = FLOATS) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor; got {type(tensor).__name__}")
    if not tensor.is_cpu:
        raise TypeError(f"{name} must be on the CPU; got a tensor on {tensor.device}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be dense; got a sparse, nested or MKL-DNN tensor")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must be of {', '.join(map(str, dtypes))}; got {tensor.dtype}")


def is_plain(tensor: Tensor) -> bool:
    """Whether its values lie in the CPU's memory, where its strides say."""
    if type(tensor) not in _PLAIN or not tensor.is_cpu or tensor.layout != torch.strided:
        return False
    try:
        is_lazy = tensor.is_neg() or tensor.is_nested or not tensor.data_ptr()
        return not is_lazy and has_memory(tensor)
    except RuntimeError:  # a batch of gradients has no memory of its own
        return False


@functools.lru_cache(maxsize=1024)
def _form(dtype: torch.dtype, shape: torch.Size, steps: tuple[int, ...]) -> Form:
    return form(0, NUMPY_TYPES[dtype], shape, steps)


def shared(tensor: Tensor | None) -> Any:
    """An array over the memory of a checked tensor, which the caller keeps alive; or None.

    `Tensor.numpy` is slower, and forbids the storage ever to be resized, which sharding needs.
    """
    if tensor is None:
        return None
    if tensor.data_ptr() and not has_memory(tensor):  # without an address, `clone` raises
        raise RuntimeError("a tensor's data is not allocated: its storage has been freed or shrunk")
    if tensor.is_neg() or not tensor.data_ptr():  # its values are not in memory
        dense = tensor.detach().resolve_neg().clone()
        if not dense.numel():
            return np.empty(dense.shape, NUMPY_TYPES[dense.dtype])
        return shared(dense).copy()
    forms = (_form(tensor.dtype, tensor.shape, tensor.stride()),)
    return borrower()(forms, (tensor.data_ptr(),))[0]


def is_channels_last(x: Tensor) -> bool:
    """If not, results are contiguous. Another order would break a `view` that works in PyTorch."""
    strides = x.stride()
    return len(strides) in (4, 5) and bool(strides[1] == 1) and any(s > 1 for s in strides[2:])


def new_result(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    order = (0, *range(2, len(shape)), 1) if channels_last else tuple(range(len(shape)))
    return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)


def laid_out_as(blank: Tensor, array: Array) -> Tensor:
    """The array as a tensor with the strides of `blank`, which it is copied to if need be."""
    tensor = torch.from_numpy(array)
    return tensor if tensor.stride() == blank.stride() else blank.copy_(tensor)
