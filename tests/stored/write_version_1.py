"""Wrote the pickles in this folder, run with the package at commit ff99a2c: format version 1.

Never run it again with a later package. A new format gets files of its own.
"""

import pickle
from pathlib import Path

import numpy as np
import torch

import primnorm as pn
import primnorm.torch

x = np.arange(24, dtype=np.float32).reshape(2, 3, 4) ** 1.5 / 10 - 3
weight, blocked = np.float32([1, 2, 3, 4]), pn.Layout("nCw8c", c=3)
quant = pn.Quant([0.1, 0.2, 0.3], [1, 2, 3], axis="c")
post_ops = [
    pn.post.relu(0.1),
    pn.post.gelu("tanh"),
    pn.post.pow(3),
    pn.post.clip(-0.0, 6),
    pn.post.add(weight),
]
packed = pn.pack_weights(x, "oiw", "OIw2i4o", dst_quant=pn.Quant(0.1))
y, stats = pn.layer_norm(x, weight, return_stats=True)
values = {
    "x": x,
    "weight": weight,
    "layout": blocked,
    "quant": quant,
    "quantized": pn.reorder(x, "ncw", blocked, dst_quant=quant, dtype="int8"),
    "stats": stats,
    "grads": pn.layer_norm_backward(x[::-1], x, weight, None, stats=stats),
    "post_ops": post_ops,
    "fused": pn.layer_norm(x, post_ops=post_ops),
    "taps": pn.max_pool(-abs(x), (3,), 1, 1, return_taps=True)[1],
    "packed": packed,
    "packed_bytes": packed.tobytes(zero_point=True),
}
Path(__file__).with_name("values_1.pickle").write_bytes(pickle.dumps(values, 4))

torch.manual_seed(0)
layers = (
    torch.nn.BatchNorm2d(4),
    torch.nn.GroupNorm(2, 4),
    torch.nn.MaxPool2d(2),
    torch.nn.AvgPool2d(1),
    torch.nn.LayerNorm(2),
    torch.nn.RMSNorm(2),
)
model, images = primnorm.torch.convert(torch.nn.Sequential(*layers)).eval(), torch.randn(2, 4, 4, 4)
torch.save((model, images, model(images).detach()), Path(__file__).with_name("model_1.pt"))
