"""Many generated sizes through few kernels: which loops merge or vanish depends on them all."""

import numpy as np
import pytest

from tests.reference import layouts
from tests.safety.calls import pool_call

DRAWS = 25
TAGS = ["ncw", "nwc", "nchw", "nhwc", "ncdhw", "ndhwc"]
# The number of channels shapes a kernel only where they are the innermost axis.
PIXELS = [(tag, c) for tag in TAGS for c in (range(1, 10) if tag.endswith("c") else [2])]
each_pixel = pytest.mark.parametrize(
    ("tag", "channels"),
    [
        pytest.param(*each, marks=[] if each == ("ndhwc", 3) else pytest.mark.slow)
        for each in PIXELS
    ],
)


def random_shape(rng, tag, channels):
    rank = len(layouts.letters_of(tag)) - 2
    spatial = np.where(rng.random(rank) < 0.2, 1, rng.integers(2, 15, rank))
    return int(rng.integers(1, 4)), channels, *spatial.tolist()


def cropped_at_random(rng, array):
    """The same values, with a gap after some of the axes, as in `rgba[..., :3]`."""
    memory = np.full(array.shape + rng.integers(0, 2, array.ndim), np.nan, array.dtype)
    view = memory[tuple(map(slice, array.shape))]
    view[...] = array
    return view


def check_dense_and_cropped(rng, call):
    call.check()
    call.verify(call.placed(lambda array: cropped_at_random(rng, array)).run())


@each_pixel
@pytest.mark.parametrize("name", ["adaptive_avg_pool", "adaptive_avg_pool_backward"])
def test_adaptive_windows(rng, name, tag, channels):
    for _ in range(DRAWS):
        shape = random_shape(rng, tag, channels)
        size = tuple(rng.choice([1, 1, 2, 3], len(shape) - 2).tolist())
        print(shape, size)
        check_dense_and_cropped(rng, pool_call(rng, name, shape, tag, output_size=size))


@each_pixel
@pytest.mark.parametrize("name", ["max_pool", "avg_pool_backward"])
def test_sliding_windows(rng, name, tag, channels):
    """Along the last axis alone, with gaps; and along all, with a divisor that varies."""
    outer = (1,) * (len(layouts.letters_of(tag)) - 3)
    for _ in range(DRAWS):
        print(shape := random_shape(rng, tag, channels))
        for kernel, stride in ((*outer, 2), (*outer, 7)), (3, 2):
            window = {"kernel": kernel, "stride": stride, "padding": "same"}
            check_dense_and_cropped(rng, pool_call(rng, name, shape, tag, **window))
