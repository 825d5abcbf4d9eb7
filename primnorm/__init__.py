"""Fast normalization, pooling and reorder for NumPy arrays, forward and backward."""

from primnorm import post
from primnorm._core.layout import Layout
from primnorm._core.prepared import explain, prepare
from primnorm._core.quant import Quant
from primnorm._core.settings import free_memory, get_num_threads, set_num_threads, show_config
from primnorm._norm.api.backward import (
    batch_norm_backward,
    group_norm_backward,
    instance_norm_backward,
    layer_norm_backward,
    rms_norm_backward,
)
from primnorm._norm.api.over_axes import add_layer_norm, add_rms_norm, layer_norm, moments, rms_norm
from primnorm._norm.api.over_channels import batch_norm, group_norm, instance_norm
from primnorm._norm.stats import Grads, Stats
from primnorm._pool.api.backward import (
    adaptive_avg_pool_backward,
    adaptive_max_pool_backward,
    avg_pool_backward,
    max_pool_backward,
)
from primnorm._pool.api.forward import adaptive_avg_pool, adaptive_max_pool, avg_pool, max_pool
from primnorm._quant.api import dequantize, pack_weights, quantize
from primnorm._quant.packed import PackedWeights
from primnorm._reorder.api import cast, reorder, transpose
from primnorm._version import VERSION

__version__ = VERSION

__all__ = [
    "Grads",
    "Layout",
    "PackedWeights",
    "Quant",
    "Stats",
    "adaptive_avg_pool",
    "adaptive_avg_pool_backward",
    "adaptive_max_pool",
    "adaptive_max_pool_backward",
    "add_layer_norm",
    "add_rms_norm",
    "avg_pool",
    "avg_pool_backward",
    "batch_norm",
    "batch_norm_backward",
    "cast",
    "dequantize",
    "explain",
    "free_memory",
    "get_num_threads",
    "group_norm",
    "group_norm_backward",
    "instance_norm",
    "instance_norm_backward",
    "layer_norm",
    "layer_norm_backward",
    "max_pool",
    "max_pool_backward",
    "moments",
    "pack_weights",
    "post",
    "prepare",
    "quantize",
    "reorder",
    "rms_norm",
    "rms_norm_backward",
    "set_num_threads",
    "show_config",
    "transpose",
]
