"""Many generated sizes through few kernels: which loops merge or vanish depends on them all."""

import numpy as np
import pytest

from tests.reference import layouts
from tests.safety.calls import pool_call
from tests.support import slow_but_for

DRAWS = 25
TAGS = ["ncw", "nwc", "nchw", "nhwc", "ncdhw", "ndhwc"]
# The number of channels shapes a kernel only where they are the innermost axis.
PIXELS = [(tag, c) for tag in TAGS for c in (range(1, 10) if tag.endswith("c") else [2])]
each_pixel = pytest.mark.parametrize(
    "pixel", slow_but_for([("ndhwc", 3)], PIXELS), ids="{0[0]}-{0[1]}".format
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
def test_adaptive_windows(rng, name, pixel):
    tag, channels = pixel
    for _ in range(DRAWS):
        shape = random_shape(rng, tag, channels)
        size = tuple(rng.choice([1, 1, 2, 3], len(shape) - 2).tolist())
        print(shape, size)
        check_dense_and_cropped(rng, pool_call(rng, name, shape, tag, output_size=size))


@each_pixel
@pytest.mark.parametrize("name", ["max_pool", "avg_pool_backward"])
def test_sliding_windows(rng, name, pixel):
    tag, channels = pixel
    outer = (1,) * (len(layouts.letters_of(tag)) - 3)
    along_rows_with_gaps = {"kernel": (*outer, 2), "stride": (*outer, 7)}
    overlapping = {"kernel": 3, "stride": 2}  # whose divisor varies at the borders
    for _ in range(DRAWS):
        print(shape := random_shape(rng, tag, channels))
        for window in (along_rows_with_gaps, overlapping):
            check_dense_and_cropped(rng, pool_call(rng, name, shape, tag, padding="same", **window))
