"""Which tensors the kernels take, their memory as arrays, and the memory format of results."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from primnorm._args.coerce import has_memory
from primnorm._call.borrowed import Form, borrower, form
from primnorm._simd.formats import FORMATS

FLOATS = torch.float32, torch.bfloat16, torch.float16, torch.float64
REALS = *FLOATS, torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64
NUMPY_TYPES = {each: FORMATS[str(each).removeprefix("torch.")].dtype for each in REALS}

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def check_tensor(tensor: Any, name: str, dtypes: tuple[torch.dtype, ...] = FLOATS) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor; got {type(tensor).__name__}")
    if not tensor.is_cpu:
        raise TypeError(f"{name} must be on the CPU; got a tensor on {tensor.device}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be dense; got a sparse, nested or MKL-DNN tensor")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must be of {', '.join(map(str, dtypes))}; got {tensor.dtype}")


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
        return (
            shared(dense).copy()
            if dense.numel()
            else np.empty(dense.shape, NUMPY_TYPES[dense.dtype])
        )
    return borrower()((_form(tensor.dtype, tensor.shape, tensor.stride()),), (tensor.data_ptr(),))[
        0
    ]


def memory_format(x: Tensor) -> torch.memory_format:
    """That of results for `x`. Any other order would break a `view` that works in PyTorch."""
    strides = x.stride()
    if len(strides) in _CHANNELS_LAST and strides[1] == 1 and any(s > 1 for s in strides[2:]):
        return _CHANNELS_LAST[len(strides)]
    return torch.contiguous_format


def new_result(
    x: Tensor, shape: Sequence[int] | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """Real and fake kernels both allocate here, so that they agree on strides."""
    if shape is None:
        return torch.empty_like(x, memory_format=memory_format(x))
    return torch.empty(shape, dtype=dtype or x.dtype, device="cpu", memory_format=memory_format(x))
