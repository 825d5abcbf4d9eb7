"""primnorm for Dask arrays: lazy graphs whose chunks run the kernels."""

from primnorm.dask._conversions import cast, dequantize, quantize
from primnorm.dask._norms import batch_norm, group_norm, instance_norm, layer_norm, rms_norm
from primnorm.dask._pools import avg_pool, max_pool
from primnorm.dask._statistics import moments

__all__ = [
    "avg_pool",
    "batch_norm",
    "cast",
    "dequantize",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "max_pool",
    "moments",
    "quantize",
    "rms_norm",
]
