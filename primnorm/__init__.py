"""Fast normalization, pooling and reorder for NumPy arrays, forward and backward.

>>> import numpy as np, primnorm as pn
>>> images = np.ones((8, 56, 56, 64), np.float32)
>>> y = pn.group_norm(images, 32, layout="nhwc", post_ops="silu", dtype="bfloat16")
>>> pn.max_pool(y, 3, stride=2, padding=1, layout="nhwc").shape
(8, 28, 28, 64)

Norms
    `layer_norm`, `rms_norm`, `batch_norm`, `instance_norm` and `group_norm`, each with a
    `..._backward`; `add_layer_norm` and `add_rms_norm` add a residual first; `moments`.
Pools
    `max_pool`, `avg_pool`, `adaptive_max_pool` and `adaptive_avg_pool`, each with a `..._backward`.
Reorders
    `reorder` changes layout, dtype and quantization in one pass. `transpose`, `cast`, `quantize`,
    `dequantize` and `pack_weights` are its usual cases.
Values
    A `Layout` names an array's axes, a `Quant` says what stored integers mean, and `post` has the
    activations and other steps to pass as ``post_ops=``. `Stats`, `Grads` and `PackedWeights` are
    results.
In a program
    A kernel compiles at its first use, and is then cached on disk. `prepare` does that in advance,
    and `explain` shows a call's plan. See also `set_num_threads`, `free_memory` and `show_config`.
Optional modules
    `primnorm.torch` for PyTorch layers with autograd, and `primnorm.dask` for chunked arrays.

Every function reads arrays of any strides, CPU tensors and DLPack objects, and returns a new
`ndarray` unless it is given ``out=``. Bad input raises before anything is written.
"""

from primnorm import post
from primnorm._core.layout import Layout
from primnorm._core.prepared import explain, prepare
from primnorm._core.quant import Quant
from primnorm._core.settings import free_memory, get_num_threads, set_num_threads, show_config
from primnorm._norm.api import (
    add_layer_norm,
    add_rms_norm,
    batch_norm,
    batch_norm_backward,
    group_norm,
    group_norm_backward,
    instance_norm,
    instance_norm_backward,
    layer_norm,
    layer_norm_backward,
    moments,
    rms_norm,
    rms_norm_backward,
)
from primnorm._norm.stats import Grads, Stats
from primnorm._pool.api import (
    adaptive_avg_pool,
    adaptive_avg_pool_backward,
    adaptive_max_pool,
    adaptive_max_pool_backward,
    avg_pool,
    avg_pool_backward,
    max_pool,
    max_pool_backward,
)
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
