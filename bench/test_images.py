"""Photos and volumes, beside scikit-image, SciPy and simpler calls. Both sides allocate."""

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


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("pool", ["max_pool", "avg_pool"])
def test_a_window_costs_the_same_at_any_size(pool, dtype, target):
    x = np.random.default_rng(0).integers(256, size=(2048, 2048)).astype(dtype)
    call = partial(getattr(pn, pool), x, stride=1, layout="hw", dtype=dtype)
    small, large = (partial(call, kernel=k, padding=k // 2) for k in (31, 301))
    target.at_most(
        1.5,
        target.speedup(small, large, 15),
        f"{pool} of {dtype}, time of a window of 301 over one of 31",
    )


@pytest.mark.parametrize("window", [(8,), (3, 1, 1), (31, 1, 15)], ids=str)
@pytest.mark.parametrize("pool", ["max_pool", "avg_pool"])
def test_skipping_nan(pool, window, target):
    rng = np.random.default_rng(0)
    x = np.where(rng.random((4096, 4096)) < 0.05, np.nan, rng.random((4096, 4096), np.float32))
    plain = partial(getattr(pn, pool), x, *window, layout="hw")
    ratio = target.speedup(plain, partial(plain, skip_nan=True))
    target.at_most(2, ratio, f"{pool}{window} with skip_nan over the plain call")


@pytest.mark.parametrize("size", [(224, 224), (1080, 1920)], ids=str)
def test_a_bgr_photo_becomes_planes_as_quickly_as_an_rgb_one(size, target):
    photo = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    mean, deviation = np.float32([[124, 116, 104], [58, 57, 57]])[..., None, None]
    steps = [pn.post.sub(mean), pn.post.mul(1 / deviation)]
    rgb, bgr = (
        partial(pn.reorder, x, "hwc", "chw", post_ops=steps, dtype=np.float32)
        for x in (photo, photo[..., ::-1])
    )
    expected = (photo[..., ::-1].transpose(2, 0, 1) - mean) * (1 / deviation)
    np.testing.assert_array_equal(bgr(), expected)
    target.at_most(1.3, target.speedup(rgb, bgr, 9), f"BGR over RGB to normalized planes, {size}")


FILTERED = {
    "picture": ((2048, 2048), "float32", "hw"),
    "photo": ((1080, 1920, 3), "uint8", "hwc"),
    "volume": ((128, 192, 192), "float32", "dhw"),
    "planes": ((4, 64, 56, 56), "float32", "nchw"),
    "pixels": ((4, 56, 56, 64), "float32", "nhwc"),
}
FILTERS = [(kind, k) for kind in FILTERED for k in (3, 7)]
FILTERS += [("picture", 31), ("picture", 301), ("photo", 31)]


def filtering(pool, kind, kernel):
    shape, dtype, layout = FILTERED[kind]
    x = np.random.default_rng(0).integers(256, size=shape).astype(dtype)
    return partial(pool, x, kernel, 1, kernel // 2, layout=layout)


@pytest.mark.parametrize(("kind", "kernel"), FILTERS)
def test_padding_modes_cost_little(kind, kernel, target):
    with target.together():
        for pool in (pn.avg_pool, pn.max_pool) if target.timed else [pn.avg_pool]:
            zeros = filtering(pool, kind, kernel)
            modes = ["edge", "reflect", "symmetric", "wrap"] if target.timed else ["reflect"]
            worst = max(target.speedup(zeros, partial(zeros, padding_mode=m), 9) for m in modes)
            target.at_most(
                1.2, worst, f"slowest padding_mode over zeros, {pool.__name__} {kernel} of {kind}"
            )


@pytest.mark.parametrize(("kind", "kernel"), FILTERS)
def test_variance_beside_the_mean(kind, kernel, target):
    calls = (filtering(pool, kind, kernel) for pool in (pn.avg_pool, pn.var_pool))
    target.at_most(3, target.speedup(*calls, 9), f"var_pool over avg_pool, {kernel} of {kind}")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("window", [20, 1000, 50_000])
def test_rolling_variance_beats_bottleneck(window, dtype, target):
    bottleneck = pytest.importorskip("bottleneck")
    x = np.random.default_rng(0).standard_normal(5_000_000).astype(dtype)
    gaps = {"skip_nan": True, "min_count": window}  # as `move_var` has it
    ours = partial(pn.var_pool, x, window, 1, [(window - 1, 0)], axes=0, **gaps)
    theirs = partial(bottleneck.move_var, x, window)
    np.testing.assert_allclose(ours(), bottleneck.move_var(x.astype(float), window), rtol=1e-5)
    target.at_least(1, target.speedup(ours, theirs), f"speedup over move_var, {window} of {dtype}")
