"""Wrote calls_3.pickle, run with the package at commit e55c758: format version 3.

These prepared calls have arguments that later came to mean something else, or to be refused.
Never run it again with a later package.
"""

import pickle
from pathlib import Path

import numpy as np

import primnorm as pn

x = np.random.default_rng(0).standard_normal((3, 20), np.float32)
gaps = np.where(x > 0, np.nan, x)
codes, fp8 = pn.dynamic_quantize(x, "float8_e4m3fn")
calls = [
    (pn.softmax, x, {"mask": np.where(x > 1, -10_000, 0)}),
    (pn.avg_pool, gaps, {"kernel": 2, "axes": 1, "divisor": 1, "skip_nan": True, "min_count": 1}),
    (pn.dynamic_quantize, gaps, {"axis": 0}),
    (pn.quantize, x, {"scale": pn.calibrate(x, "int4")}),
    (pn.fake_quantize, x, {"quant": pn.calibrate(x), "dtype": "int4"}),
    (pn.dequantize, codes.view(np.uint8), {"scale": fp8}),
]
prepared = [(pn.prepare(function, array, **options), array) for function, array, options in calls]
values = [(op, array, op(array)) for op, array in prepared]
Path(__file__).with_name("calls_3.pickle").write_bytes(pickle.dumps(values, 4))
