"""Pooling of photos and volumes, beside scikit-image and SciPy. Both sides allocate."""

from functools import partial

import numpy as np
import pytest

import primnorm as pn

ndimage = pytest.importorskip("scipy.ndimage")
measure = pytest.importorskip("skimage.measure")


def speedup(target, ours, theirs):
    np.testing.assert_allclose(ours(), theirs(), rtol=1e-6)
    return target.speedup(ours, theirs, 3)


@pytest.mark.parametrize(("pool", "reduce"), [("max_pool", np.max), ("avg_pool", np.mean)])
@pytest.mark.parametrize(
    ("shape", "dtype", "layout"),
    [((4000, 6000, 3), "uint8", "hwc"), ((256, 256, 256), "uint16", "dhw")],
    ids=["photo", "volume"],
)
def test_downsample_beats_block_reduce(shape, dtype, layout, pool, reduce, target):
    x = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=shape, dtype=dtype)
    block = tuple(1 if letter == "c" else 2 for letter in layout)
    ours = partial(getattr(pn, pool), x, 2, layout=layout)
    ratio = speedup(target, ours, partial(measure.block_reduce, x, block, reduce))
    target.at_least(10, ratio, f"speedup over block_reduce, 2x {pool} of {shape} {dtype}")


def test_large_window_beats_maximum_filter(target):
    x = np.random.default_rng(0).standard_normal((2048, 2048), np.float32)
    ours = partial(pn.max_pool, x, 31, 1, "same", layout="hw")
    ratio = speedup(target, ours, partial(ndimage.maximum_filter, x, 31))
    target.at_least(1, ratio, "speedup over maximum_filter, 31x31 of 2048x2048 float32")
