"""Gaussians, medians and modes on one thread, beside OpenCV and SciPy. Both sides allocate."""

import statistics
from functools import partial

import numpy as np
import pytest

import primnorm as pn
from bench.race.worker import Worker
from bench.test_memory import peak_mb

cv2, ndimage, table = map(pytest.importorskip, ["cv2", "scipy.ndimage", "bench.wide.table"])

PICTURES = {"grey": ((1200, 1600), "hw"), "RGB": ((720, 1280, 3), "hwc")}
DTYPES = "uint8", "uint16", "float32"


@pytest.fixture(autouse=True)
def alone():
    with table.one_thread():
        yield


def noise(shape, dtype, top=256):
    return np.random.default_rng(0).integers(top, size=shape).astype(dtype)


def lines_beside_opencv(is_whole):
    for kind, (shape, layout) in PICTURES.items():
        for dtype in DTYPES if is_whole else DTYPES[:1]:
            x = noise(shape, dtype, 65536 if dtype == "uint16" else 256)
            for sigma in (1, 2, 3.5, 7, 12, 20) if is_whole else (2,):
                options = {"padding_mode": "reflect", "layout": layout, "dtype": dtype}
                ours = partial(pn.gaussian_filter, x, sigma, **options)
                # Without a size, OpenCV cuts the windows of bytes at 3 sigma.
                ours = partial(ours, truncate=3) if dtype == "uint8" else ours
                theirs = partial(cv2.GaussianBlur, x, (0, 0), sigma)
                yield f"sigma {sigma} of {kind} {dtype}", ours, theirs
            for side in (3, 5, 7, 9, 11, 15)[: 6 if dtype == "uint8" and is_whole else 2]:
                ours = partial(
                    pn.median_pool, x, side, 1, side // 2, padding_mode="edge", layout=layout
                )
                yield f"median {side} of {kind} {dtype}", ours, partial(cv2.medianBlur, x, side)


def test_beside_opencv(target):
    ratios = []
    with target.together():
        for label, ours, theirs in lines_beside_opencv(target.timed):
            # For integers, OpenCV rounds each weight to as many bits.
            np.testing.assert_allclose(ours(), theirs(), atol=1e-3 if "float" in label else 9)
            ratios.append(target.speedup(ours, theirs, 3))
            target.at_least(1, ratios[-1], f"speedup over OpenCV, {label}")
        target.at_least(2, statistics.median(ratios), "median speedup over OpenCV's filters")


@pytest.mark.parametrize(
    ("name", "size", "shape", "dtype"),
    [
        *(("gaussian", s, (96, 160, 200), t) for s in (1, 3, 8) for t in ("uint16", "float32")),
        *(("gaussian", s, (1200, 1600), "float64") for s in (1, 8)),
        ("gaussian", 30, (2_000_000,), "float32"),
        *(("median", k, (24, 100, 130), t) for k in (3, 5) for t in DTYPES),
        *(("median", 9, (16, 50, 70), t) for t in DTYPES),
        *(("median", k, (300, 400), t) for k in (7, 15, 27) for t in ("uint16", "float32")),
        *(("median", k, (300, 400), "float64") for k in (3, 9)),
    ],
    ids=str,
)
def test_beside_scipy(name, size, shape, dtype, target):
    x, axes = noise(shape, dtype, 256 if dtype == "uint8" else 65536), range(len(shape))
    if name == "gaussian":
        ours = partial(pn.gaussian_filter, x, size, axes=tuple(axes))
        theirs = partial(ndimage.gaussian_filter, x, size, output=ours().dtype)
    else:
        ours = partial(pn.median_pool, x, size, 1, "same", padding_mode="symmetric")
        ours, theirs = partial(ours, axes=tuple(axes)), partial(ndimage.median_filter, x, size)
    np.testing.assert_allclose(ours(), theirs(), rtol=1e-5)
    label = f"speedup over SciPy, {name} {size} of {shape} {dtype}"
    target.at_least(8, target.speedup(ours, theirs, 1), label)


@pytest.mark.parametrize(
    ("dtype", "labels"), [("uint8", 4), ("uint8", 256), ("uint32", 10**6), ("uint64", 10**12)]
)
def test_a_mode_beside_the_maximum(dtype, labels, target):
    x = noise((128, 192, 256), dtype, labels)
    calls = (partial(pool, x, 2, layout="dhw") for pool in (pn.max_pool, pn.mode_pool))
    target.at_most(4, target.speedup(*calls), f"2x2x2 mode over maximum, {labels} in {dtype}")


def extra_mb(name, shape, dtype, arguments):
    x = np.ones(shape, dtype)
    assert x.nbytes == 400e6
    call = partial(getattr(pn, name), axes=tuple(range(x.ndim)))
    call(x[: len(x) // 4], *arguments)  # which compiles, and starts the threads
    out = np.ones_like(call(x, *arguments))
    pn.free_memory()
    return peak_mb(partial(call, x, *arguments, out=out))


@pytest.mark.parametrize(
    "line",
    [
        ("gaussian_filter", (10_000, 10_000), "float32", [20]),
        ("gaussian_filter", (400, 500, 500), "float32", [5]),
        ("gaussian_filter", (100_000_000,), "float32", [9]),
        ("median_pool", (400, 500, 500), "float32", [3, 1, "same"]),
        ("median_pool", (20_000, 20_000), "uint8", [9, 1, "same"]),
        ("mode_pool", (400, 500, 500), "uint32", [2]),
    ],
    ids=str,
)
def test_extra_memory(line, target):
    with Worker() as worker:
        target.at_most(32, worker.call(extra_mb, *line), f"extra MB, {line}")
