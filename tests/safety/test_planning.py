"""Planning never fails on a valid call, at sizes and on machines that would be slow to run."""

import math

import numpy as np
import pytest

import primnorm as pn
from primnorm import dispatch

LENGTHS = [1, 2, 3, 7, 16, 19, 64, 100, 257, 1000, 5000]
TAGS = ["nchw", "nhwc", "chwn", "ncdhw", "ndhwc", "nChw8c", "nCw48c", "ncw", "nwc", "hwc", "hw"]
CALLS = 150


@pytest.fixture(params=[2, 64], ids="{} cores".format, autouse=True)
def cores(request, monkeypatch):
    target = dispatch.target()._replace(cores=request.param)
    monkeypatch.setattr(dispatch, "target", lambda: target)


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def untouched(rng, ndim, block=()):
    """An array that nothing reads, cropped or transposed at times."""
    while math.prod(shape := (*(pick(rng, LENGTHS) for _ in range(ndim)), *block)) > 2e7:
        pass
    order = rng.permutation(len(shape)) if rng.random() < 0.3 else np.arange(len(shape))
    margin = int(rng.random() < 0.3)
    whole = np.empty([shape[i] + margin for i in order], pick(rng, ["f4", "f4", "f2", "f8"]))
    return whole.transpose(np.argsort(order))[tuple(map(slice, shape))]


def in_layout(rng):
    """A tag, an array in it, and its channels."""
    tag = pick(rng, TAGS)
    letters, block = tag.lower(), ()
    if "C" in tag:
        letters, block = letters[:-1].rstrip("0123456789"), (int(tag.strip("nChwc")),)
    x = untouched(rng, len(letters), block)
    return tag, x, x.shape[letters.index("c")] * math.prod(block) if "c" in letters else 1


def has_work(function, *args, **kwargs):
    return "phase 1" in str(pn.explain(function, *args, **kwargs))


def test_norms_over_axes(rng):
    for _ in range(CALLS):
        x = untouched(rng, rng.integers(1, 6))
        axis = tuple(i for i in range(x.ndim) if rng.random() < 0.4) or (x.ndim - 1,)
        print(x.shape, x.strides, axis)
        weight = np.empty([x.shape[i] for i in axis], "f4")
        assert has_work(pn.layer_norm, x, weight, axis=axis, return_stats=True)
        assert has_work(pn.add_rms_norm, x, x, axis=axis)
        assert has_work(pn.layer_norm_backward, x, x, weight, weight, axis=axis)
        assert has_work(pn.moments, x, axis)


def test_norms_over_channels(rng):
    for _ in range(CALLS):
        tag, x, channels = in_layout(rng)
        groups = pick(rng, [n for n in (1, 2, 4, 19, channels) if channels % n == 0])
        print(tag, x.shape, x.strides, groups)
        w = np.ones(channels, "f4")
        assert has_work(pn.batch_norm, x, weight=w, mean=w, var=w, layout=tag)
        assert has_work(pn.group_norm, x, groups, w, layout=tag)
        assert has_work(pn.batch_norm_backward, x, x, w, w, layout=tag)
        assert has_work(pn.instance_norm_backward, x, x, w, w, layout=tag)
        assert has_work(pn.group_norm_backward, x, x, groups, w, w, layout=tag)


def test_pools(rng):
    for _ in range(CALLS):
        tag, x, _ = in_layout(rng)
        window = pick(rng, [1, 2, 3, 5, 31]), pick(rng, [1, 2, 3, 16]), "same"
        print(tag, x.shape, x.strides, window, size := pick(rng, [1, 3, 20]))
        spatial = [letter in "dhw" for letter in tag[: x.ndim]]
        dy = np.empty(
            [-(-n // window[1]) if s else n for n, s in zip(x.shape, spatial, strict=True)], "f4"
        )
        assert has_work(pn.max_pool, x, *window, layout=tag, return_indices=True)
        assert has_work(pn.avg_pool, x, *window, layout=tag)
        assert has_work(pn.max_pool_backward, dy, x, *window, layout=tag)
        assert has_work(pn.avg_pool_backward, dy, x, *window, layout=tag)
        if x.size * size ** sum(spatial) < 1e9:
            assert has_work(pn.adaptive_avg_pool, x, size, layout=tag)


def test_reorders(rng):
    for _ in range(CALLS):
        x = untouched(rng, 4)
        dst = "".join(rng.permutation(list("abcd"))) + pick(rng, ["", "8b", "4b16a4b", "3c5d"])
        print(x.shape, x.strides, dst, dtype := pick(rng, ["f4", "i1", "f8"]))
        scales = pn.Quant(np.ones(x.shape[1]), axis="b")
        assert has_work(pn.reorder, x, "abcd", dst, dtype=dtype)
        assert has_work(pn.reorder, x, "abcd", dst, dst_quant=scales, dtype=dtype)
