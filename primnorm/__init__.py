"""Fast norms, softmax, pooling, resizing and reorder for NumPy arrays, forward and backward.

>>> import numpy as np, primnorm as pn
>>> images = np.ones((8, 56, 56, 64), np.float32)
>>> y = pn.group_norm(images, 32, layout="nhwc", post_ops="silu", dtype="bfloat16")
>>> pn.max_pool(y, 3, stride=2, padding=1, layout="nhwc").shape
(8, 28, 28, 64)

Whole functions
    `fuse` runs plain NumPy code, and the calls below within it, in fewer passes over memory.
Norms
    `layer_norm`, `rms_norm`, `batch_norm`, `instance_norm` and `group_norm`, each with a
    `..._backward`; `add_layer_norm` and `add_rms_norm` add a residual first; `moments`.
Softmax and activations
    `softmax` and `log_softmax`, with a scale and a mask; `apply` runs post-ops on their own. Each
    has a `..._backward`.
Pools
    `max_pool`, `avg_pool`, `adaptive_max_pool` and `adaptive_avg_pool`, each with a `..._backward`.
    `min_pool`, `lp_pool`, `var_pool`, `median_pool` and `mode_pool`.
Filters
    `gaussian_filter` and `separable_filter`.
Resizing
    `resize` and `resize_backward`: nearest, linear, cubic or Lanczos, with or without antialiasing.
Reorders
    `reorder` changes layout, dtype and quantization in one pass. `transpose`, `cast`, `quantize`,
    `dequantize` and `pack_weights` are its usual cases.
Quantization
    `calibrate` finds scales, and `dynamic_quantize` applies them too. See also `fake_quantize`,
    `extrema`, `pack_bits` and `unpack_bits`.
Values
    A `Layout` names an array's axes, a `Quant` says what stored integers mean, and `post` has the
    activations and other steps to pass as ``post_ops=``. `Stats`, `Grads` and `PackedWeights` are
    results.
In a program
    A kernel compiles at its first use, and is then cached on disk. `prepare` does that in advance,
    and `explain` shows a call's plan. See also `set_num_threads`, `free_memory` and `show_config`.
    `layer_norm`, `rms_norm` and `softmax` can be called from your own ``@numba.njit`` functions.
Optional modules
    `primnorm.torch` for PyTorch layers with autograd, `primnorm.dask` for chunked arrays, and
    `primnorm.gguf` for llama.cpp's block formats.

Every function reads arrays of any strides, CPU tensors and DLPack objects, and returns a new
`ndarray` unless it is given ``out=``. Bad input raises before anything is written.
"""

from primnorm import _njit, post  # noqa: F401 - `_njit` registers functions with Numba
from primnorm._apply.api import apply, apply_backward
from primnorm._args.layout import Layout
from primnorm._args.quant import Quant
from primnorm._call.prepared import explain, prepare
from primnorm._call.settings import free_memory, get_num_threads, set_num_threads, show_config
from primnorm._fuse.api import fuse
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
    gaussian_filter,
    lp_pool,
    max_pool,
    max_pool_backward,
    median_pool,
    min_pool,
    mode_pool,
    separable_filter,
    var_pool,
)
from primnorm._quant.api.computed import calibrate, dynamic_quantize, extrema
from primnorm._quant.api.given import (
    dequantize,
    fake_quantize,
    pack_bits,
    pack_weights,
    quantize,
    unpack_bits,
)
from primnorm._quant.packed import PackedWeights
from primnorm._reorder.api import cast, reorder, transpose
from primnorm._resize.api import resize, resize_backward
from primnorm._softmax.api import log_softmax, log_softmax_backward, softmax, softmax_backward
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
    "apply",
    "apply_backward",
    "avg_pool",
    "avg_pool_backward",
    "batch_norm",
    "batch_norm_backward",
    "calibrate",
    "cast",
    "dequantize",
    "dynamic_quantize",
    "explain",
    "extrema",
    "fake_quantize",
    "free_memory",
    "fuse",
    "gaussian_filter",
    "get_num_threads",
    "group_norm",
    "group_norm_backward",
    "instance_norm",
    "instance_norm_backward",
    "layer_norm",
    "layer_norm_backward",
    "log_softmax",
    "log_softmax_backward",
    "lp_pool",
    "max_pool",
    "max_pool_backward",
    "median_pool",
    "min_pool",
    "mode_pool",
    "moments",
    "pack_bits",
    "pack_weights",
    "post",
    "prepare",
    "quantize",
    "reorder",
    "resize",
    "resize_backward",
    "rms_norm",
    "rms_norm_backward",
    "separable_filter",
    "set_num_threads",
    "show_config",
    "softmax",
    "softmax_backward",
    "transpose",
    "unpack_bits",
    "var_pool",
]
