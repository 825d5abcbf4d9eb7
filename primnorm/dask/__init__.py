"""primnorm for Dask arrays: lazy graphs whose chunks run the kernels."""

from primnorm.dask._activations import apply, softmax
from primnorm.dask._conversions import cast, dequantize, dynamic_quantize, quantize
from primnorm.dask._norms import batch_norm, group_norm, instance_norm, layer_norm, rms_norm
from primnorm.dask._pools import (
    avg_pool,
    gaussian_filter,
    lp_pool,
    max_pool,
    median_pool,
    min_pool,
    mode_pool,
    separable_filter,
    var_pool,
)
from primnorm.dask._resize import resize
from primnorm.dask._statistics import moments

__all__ = [
    "apply",
    "avg_pool",
    "batch_norm",
    "cast",
    "dequantize",
    "dynamic_quantize",
    "gaussian_filter",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "lp_pool",
    "max_pool",
    "median_pool",
    "min_pool",
    "mode_pool",
    "moments",
    "quantize",
    "resize",
    "rms_norm",
    "separable_filter",
    "softmax",
    "var_pool",
]
