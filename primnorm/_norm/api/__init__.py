"""The signatures and docstrings of the norms."""

from primnorm._norm.api.backward import (
    batch_norm_backward,
    group_norm_backward,
    instance_norm_backward,
    layer_norm_backward,
    rms_norm_backward,
)
from primnorm._norm.api.over_axes import add_layer_norm, add_rms_norm, layer_norm, moments, rms_norm
from primnorm._norm.api.over_channels import batch_norm, group_norm, instance_norm

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "batch_norm",
    "batch_norm_backward",
    "group_norm",
    "group_norm_backward",
    "instance_norm",
    "instance_norm_backward",
    "layer_norm",
    "layer_norm_backward",
    "moments",
    "rms_norm",
    "rms_norm_backward",
]
