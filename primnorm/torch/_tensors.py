"""Which tensors the kernels take, their memory as arrays, and the memory format of results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from primnorm._simd.formats import BFLOAT16

FLOATS = torch.float32, torch.bfloat16, torch.float16, torch.float64
REALS = *FLOATS, torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64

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


def shared(tensor: Tensor | None) -> Any:
    """An array over the memory of a checked tensor, or None for None."""
    if tensor is None:
        return None
    if tensor.dtype is torch.bfloat16:  # `numpy()` refuses it
        return tensor.resolve_neg().view(torch.int16).numpy().view(BFLOAT16.dtype)
    return tensor.numpy(force=True)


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
