"""primnorm's norms, pools and softmax for PyTorch on the CPU, as in `torch.nn.functional`."""

import torch

if torch.__version__ < "2.7":  # it compares as a version
    raise ImportError(f"primnorm.torch needs PyTorch 2.7 or later; found {torch.__version__}")

from primnorm.torch import _migration  # noqa: F401 - it registers operators
from primnorm.torch._conversion import convert, converted, revert
from primnorm.torch._norms import batch_norm, group_norm, instance_norm, layer_norm, rms_norm
from primnorm.torch._pools import (
    adaptive_avg_pool2d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from primnorm.torch._softmax import softmax

__all__ = [
    "adaptive_avg_pool2d",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
    "convert",
    "converted",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "revert",
    "rms_norm",
    "softmax",
]
