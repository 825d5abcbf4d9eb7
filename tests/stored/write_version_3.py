"""Wrote the file that ends in 3, run with the package at commit e55c758: format version 3.

Never run it again with a later package. A new format gets files of its own.
"""

import pickle
from pathlib import Path

import numpy as np

import primnorm as pn
import primnorm.gguf

rng = np.random.default_rng(0)
x = rng.standard_normal((3, 21), np.float32)
weight, bias = rng.standard_normal((2, 21), np.float32)
images = rng.standard_normal((1, 2, 5, 6), np.float32)

# For each type, a Quant that names it. `quantize` holds the 2- and 4-bit integers in int8.
quants = {
    "int8": pn.calibrate(x, "int8", axis=0),
    "int4": pn.calibrate(x, "int4", block_size=8),
    "uint4": pn.calibrate(x, "uint4", axis=0, symmetric=False),
    "int2": pn.Quant(0.75, dtype="int2"),
    "float8_e4m3fn": pn.calibrate(x, "float8_e4m3fn", scale_dtype="float16"),
}
quantized = {}
for name, quant in quants.items():
    codes = pn.quantize(x, quant)
    quantized[name] = quant, codes, pn.dequantize(codes, quant)

# A row of 21 values ends within a byte.
packed_rows = {}
for name in ("int4", "uint2", "float4_e2m1fn"):
    codes = pn.cast(2 * x, name)
    packed_rows[name] = codes, pn.pack_bits(codes, axis=-1)

row = rng.standard_normal((1, 256), np.float32)
gguf = {}
for qtype in ("IQ4_NL", "IQ4_XS", "Q4_K", "MXFP4", "BF16"):
    data = pn.gguf.quantize(row, qtype)
    gguf[qtype] = data, pn.gguf.dequantize(data, qtype)

# Between them, they hold every operation that a formula's text can name.
steps = [
    pn.post.custom(lambda t: np.expm1(t) + np.log1p(abs(t)) - np.exp(-t) * np.tanh(t)),
    pn.post.custom(lambda t: np.log2(t * t) + np.log10(np.sqrt(t**2)) / np.log(3 + abs(t))),
    pn.post.custom(lambda t: np.floor(t) + 3 * np.ceil(t) + 9 * np.rint(t) + 27 * np.sign(t)),
    pn.post.custom(
        lambda t, v: np.where(np.isnan(v) | np.isinf(v), t, v) + np.isfinite(v),
        np.float32([np.nan, np.inf, 2] * 7),
    ),
    pn.post.custom(lambda t, v: np.clip(t, -0.5, v) + np.maximum(t, v) * np.minimum(t, 0.3), bias),
    pn.post.custom(lambda t, v: ~(t < 0.1) & (t <= v) | (t > 1) & (t != v) | (t == v), weight),
    pn.post.custom(lambda t, on: np.where(on & (t >= 0), abs(t) ** 1.7, t**3), weight > 0),
]

_, stats = pn.layer_norm(x, weight, bias, return_stats=True)
calls = {
    "layer_norm": (pn.layer_norm, [x], {"weight": weight, "eps": 1e-3, "post_ops": steps[4]}),
    "layer_norm_backward": (
        pn.layer_norm_backward,
        [x[::-1], x],
        {"weight": weight, "bias": bias, "stats": stats},
    ),
    "softmax": (pn.softmax, [x], {"mask": weight > 0, "scale": 0.5}),
    "max_pool": (pn.max_pool, [images], {"kernel": 3, "stride": 2, "padding": 1}),
    "var_pool": (pn.var_pool, [images], {"kernel": 3, "padding": 1, "padding_mode": "reflect"}),
    "resize": (pn.resize, [images], {"size": (3, 8), "method": "cubic"}),
    "reorder": (pn.reorder, [images], {"src": "nchw", "dst": pn.Layout("nChw8c", c=2)}),
    "quantize": (pn.quantize, [x], {"scale": quants["int8"]}),
    "gguf.quantize": (pn.gguf.quantize, [row], {"qtype": "Q8_0"}),
}
prepared = {}
for name, (function, arrays, options) in calls.items():
    op = pn.prepare(function, *arrays, **options)
    prepared[name] = op, arrays, op(*arrays)

values = {
    "x": x,
    "quantized": quantized,
    "packed_rows": packed_rows,
    "gguf": gguf,
    "steps": [(step, pn.apply(x, step), pn.apply_backward(x[::-1], x, step)) for step in steps],
    "prepared": prepared,
}
Path(__file__).with_name("values_3.pickle").write_bytes(pickle.dumps(values, 4))
