"""Absurd sizes are refused before any memory is taken for them, and the stated limits hold."""

import tracemalloc

import numpy as np
import pytest

import primnorm as pn
from tests.support import F32, assert_refused

X = np.ones((1, 2, 4, 4), F32)
ENDLESS = np.broadcast_to(np.float32(1), (10**5, 10**5, 10**4, 10**4))
IMAGE, TEXT = np.ones((1080, 1920, 3), np.uint8), "a" * 10_000
RAGGED, IN_PAIRS = np.ones((3,) * 10, F32), {"axis": range(10), "block_size": 2}
ABSURD = {
    "kernel": ("kernel", lambda: pn.max_pool(X, 10**9)),
    "padded kernel": ("kernel", lambda: pn.avg_pool(X, 10**9, 1, "same")),
    "padding": ("padding", lambda: pn.avg_pool(X, 2, 1, 10**9)),
    "kernel and padding": ("kernel|padding", lambda: pn.max_pool(X, 10**9 + 1, 1, 10**9)),
    "stride": ("stride", lambda: pn.max_pool(X, 2, 10**18)),
    "dilation": ("dilation", lambda: pn.max_pool(X, 2, 1, "same", dilation=10**9)),
    "divisor": ("divisor", lambda: pn.avg_pool(X, 2, divisor=2**47)),
    "output_size": ("output_size", lambda: pn.adaptive_avg_pool(X, 10**9)),
    "output area": ("shape", lambda: pn.adaptive_max_pool(X, 2**24)),
    "backward kernel": ("kernel", lambda: pn.avg_pool_backward(X, X.shape, 10**9, 1, "same")),
    "backward shape": ("x|shape", lambda: pn.adaptive_avg_pool_backward(X, (1, 2, 10**9, 10**9))),
    "groups": ("groups", lambda: pn.group_norm(X, 10**12)),
    "block": ("block", lambda: pn.reorder(X, "nchw", f"nChw{10**12}c")),
    "blocks together": ("block", lambda: pn.Layout("AB1024a1025b")),
    "block digits": ("layout", lambda: pn.Layout(f"A{'9' * 5000}a")),
    "13 dimensions": ("12", lambda: pn.Layout("abcdefghijklm")),
    "13 blocks": ("12", lambda: pn.Layout("A" + "2a" * 13)),
    "true size": ("size", lambda: pn.Layout("nChw8c", c=2**62)),
    "image as kernel": ("kernel", lambda: pn.max_pool(IMAGE, IMAGE, layout="hwc")),
    "image as padding": ("padding", lambda: pn.max_pool(X, 2, 1, IMAGE[:60, :60, 0])),
    "range of axes": ("axis", lambda: pn.layer_norm(X, axis=range(10**10))),
    "range as eps": ("eps", lambda: pn.layer_norm(X, eps=range(10**10))),
    "text as padding": ("padding", lambda: pn.max_pool(X, 2, 1, TEXT)),
    "text as layout": ("layout", lambda: pn.max_pool(X, 2, layout=TEXT)),
    "text as step": ("post_ops", lambda: pn.apply(X, TEXT)),
    "text as axis": ("axis", lambda: pn.quantize(X, 1.0, axis=TEXT)),
    "text as dst_quant": ("dst_quant", lambda: pn.layer_norm(X, dst_quant=TEXT)),
    "ragged cells": ("short block", lambda: pn.dynamic_quantize(RAGGED, **IN_PAIRS)),
    "ragged scales": ("short block", lambda: pn.quantize(RAGGED, np.ones((2,) * 10), **IN_PAIRS)),
    "33 steps": ("post_ops", lambda: pn.layer_norm(X, post_ops=["relu"] * 33)),
    "norm result": ("shape", lambda: pn.layer_norm(ENDLESS)),
    "pool result": ("shape", lambda: pn.max_pool(ENDLESS, 2)),
    "reorder result": ("shape", lambda: pn.transpose(ENDLESS)),
}


@pytest.mark.parametrize("case", ABSURD)
def test_refused_at_once(case):
    named, call = ABSURD[case]
    tracemalloc.start()
    try:
        assert len(assert_refused(call, named)) < 400
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_the_largest_layouts():
    for tag in ("abcdefghijkl", "A" + "2a" * 12, "AB1024a1024b"):
        assert pn.Layout(tag).tag == tag


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "options", "expected"),
    [
        (pn.max_pool, {"kernel": 1, "stride": 2**24}, 1),
        (pn.max_pool, {"kernel": 2**17, "stride": 2**24, "padding": 2**16}, 1),
        (pn.avg_pool, {"kernel": 2**17, "stride": 2**24, "padding": 2**16}, 16 / 2**34),
        (pn.avg_pool, {"kernel": 4, "divisor": 2**47 - 1}, 16 / 2**47),
    ],
)
def test_the_largest_windows(function, options, expected):
    np.testing.assert_allclose(function(X, **options), np.full((1, 2, 1, 1), expected), rtol=4e-6)
