"""Wrote the files that end in 2, run with the package at commit 5fa6f0a: format version 2.

Never run it again with a later package. A new format gets files of its own.
"""

import pickle
from pathlib import Path

import numpy as np
import torch
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm

import primnorm as pn
import primnorm.gguf
import primnorm.torch

x = np.random.default_rng(0).standard_normal((2, 64), np.float32)
q, blocks = pn.dynamic_quantize(x, dtype="uint4", block_size=16, symmetric=False)
mx, mx_blocks = pn.dynamic_quantize(
    x, dtype="float4_e2m1fn", block_size=32, scale_dtype="float8_e8m0fnu"
)
gguf = {qtype: pn.gguf.quantize(x, qtype) for qtype in ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0")}
steps = [
    pn.post.custom(lambda t, v: np.where(t > 0.1, abs(t) ** 1.7, v * t**3), x[0]),
    pn.post.custom(lambda t: (t < -1) + (t > 1)),
    pn.post.ge(0.5),
]
values = {
    "x": x,
    "packed_bits": pn.pack_bits(q),
    "blocks": blocks,
    "dequantized": pn.dequantize(q, blocks),
    "packed_mx": pn.pack_bits(mx),
    "mx_blocks": mx_blocks,
    "dequantized_mx": pn.dequantize(mx, mx_blocks),
    "gguf": {qtype: (data, pn.gguf.dequantize(data, qtype)) for qtype, data in gguf.items()},
    "steps": [(step, pn.apply(x, step)) for step in steps],
    "counted_stats": pn.moments(np.where(x > 1, np.nan, x), 1, skip_nan=True),
}
Path(__file__).with_name("values_2.pickle").write_bytes(pickle.dumps(values, 4))

torch.manual_seed(0)
layers = (
    torch.nn.InstanceNorm2d(4, affine=True),
    torch.nn.BatchNorm2d(4),
    torch.nn.AdaptiveAvgPool2d(3),
    torch.nn.LayerNorm(3),
    torch.nn.Softmax(1),
)
model, images = primnorm.torch.convert(torch.nn.Sequential(*layers)).eval(), torch.randn(2, 4, 4, 4)
torch.save((model, images, model(images).detach()), Path(__file__).with_name("model_2.pt"))

foreign, tokens = primnorm.torch.convert(GemmaRMSNorm(8)), torch.randn(2, 8)
torch.save((foreign, tokens, foreign(tokens).detach()), Path(__file__).with_name("foreign_2.pt"))
