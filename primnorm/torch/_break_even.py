"""The sizes from which a converted layer is faster on primnorm than in its own code.

Between a model's matmuls our Python and autograd function run with cold caches, which a small
tensor does not repay. `test_a_converted_layer_is_no_slower` in `bench/` times each size here.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from primnorm.torch._op import needs_grad
from primnorm.torch._runners import RUNNERS, Runner

K, M, NEVER = 1 << 10, 1 << 20, math.inf


class Thresholds(NamedTuple):
    """In elements of the input."""

    inference: float
    training: float
    inference_channels_last: float
    training_channels_last: float
    plane: int = 0  # of one channel of one sample, in a channels-first input


# RMS and instance norms always pay, since PyTorch makes them of several operators.
_BY_NAME = {
    "LayerNorm": Thresholds(M, 2 * M, M, 2 * M),
    "Softmax": Thresholds(512 * K, 2 * M, 512 * K, 2 * M),
    "GroupNorm": Thresholds(512 * K, 4 * M, 512 * K, 4 * M, plane=256),
    "BatchNorm": Thresholds(NEVER, M, M, 4 * M),
    "MaxPool": Thresholds(64 * K, 128 * K, M, 2 * M),
    "MaxPool1d": Thresholds(M, 128 * K, M, 2 * M),
    "AvgPool": Thresholds(128 * K, 256 * K, 2 * M, 2 * M),
    "AdaptiveMaxPool": Thresholds(256 * K, M, M, NEVER),
    "AdaptiveAvgPool": Thresholds(NEVER, M, 2 * M, M),
}

SIZES: dict[Runner, Thresholds] = {
    runner: sizes
    for kind, runner in RUNNERS.items()
    if (sizes := _BY_NAME.get(kind.__name__) or _BY_NAME.get(kind.__name__.rstrip("123d")))
}
_SMALLEST = min(size for sizes in SIZES.values() for size in sizes[:-1])

_is_tracing = torch._C._is_tracing


def pays(runner: Runner, layer: nn.Module, x: Tensor) -> bool:
    if (sizes := SIZES.get(runner)) is None:
        return True
    # A trace would record the size, and warn of that. A small call must be turned away quickly.
    if _is_tracing() or (size := x.numel()) < _SMALLEST or not _has_strides(x):
        return False
    is_recorded = needs_grad(x, *layer._parameters.values())
    if x.dim() > 1 and x.stride(1) == 1:
        least = sizes.training_channels_last if is_recorded else sizes.inference_channels_last
        return size >= least
    least = sizes.training if is_recorded else sizes.inference
    return size >= least and x.shape[2:].numel() >= sizes.plane


def _has_strides(x: Tensor) -> bool:
    return x.layout == torch.strided and not x.is_nested
