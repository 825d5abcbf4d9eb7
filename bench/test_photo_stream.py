"""Decoded photos of many sizes to a normalized batch, on one thread, beside Pillow with NumPy."""

import tempfile
from functools import partial

import numpy as np
import pytest

from bench.race.worker import Worker
from bench.streams import STALL_SECONDS
from bench.timing import time_once

Image = pytest.importorskip("PIL.Image")

MEAN, STD = np.float32([123.7, 116.3, 103.5]), np.float32([58.4, 57.1, 57.4])
SIDE = 224


def stream(count):
    """The speedup, and how many of our calls stalled. Only the first photo is not timed."""
    import primnorm as pn

    pn.set_num_threads(1)
    rng, steps = np.random.default_rng(0), [pn.post.sub(MEAN), pn.post.div(STD)]
    data = rng.integers(256, size=1400 * 1400 * 3, dtype=np.uint8)
    shapes = [(375, 500), *rng.integers(120, 1400, (count, 2)).tolist()]
    photos = [data[: h * w * 3].reshape(h, w, 3) for h, w in shapes]
    images = [Image.fromarray(photo) for photo in photos]  # as a decoder would leave them
    batch, expected = np.ones((2, 32, 3, SIDE, SIDE), np.float32)

    def ours(n):
        slot = batch[n % 32].transpose(1, 2, 0)
        pn.resize(photos[n], (SIDE, SIDE), layout="hwc", post_ops=steps, out=slot)

    def theirs(n):
        small = np.asarray(images[n].resize((SIDE, SIDE), Image.Resampling.BILINEAR))
        expected[n % 32] = ((small - MEAN) / STD).transpose(2, 0, 1)

    first, pillow, again = (
        np.array([time_once(partial(side, n)) for n in range(len(photos))][1:])
        for side in (ours, theirs, ours)
    )
    np.testing.assert_allclose(batch, expected, atol=1.01 / STD.min())
    return pillow.sum() / first.sum(), int((first > again + STALL_SECONDS).sum())


def test_a_stream_of_photos(target, monkeypatch):
    with tempfile.TemporaryDirectory() as cache:
        monkeypatch.setenv("PRIMNORM_CACHE_DIR", cache)
        with Worker() as worker:
            speedup, stalls = worker.call(stream, 200 if target.timed else 5)
    with target.together():
        target.at_least(5, speedup, "speedup over Pillow with NumPy, 200 photos to a batch")
        target.at_most(0, stalls, "stalls in that stream")
