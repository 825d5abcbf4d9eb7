"""More than 2**31 elements, in one-byte types. No test needs more than 7 GB."""

import numpy as np
import pytest

import primnorm as pn
from tests.safety.calls import Call, norm_call, pool_call
from tests.support import E5M2, I8, U8, assert_stats, sample

pytestmark = pytest.mark.slow

MANY = 2**31 + 2**21
IMAGES = 3, 35, 62, 66  # no power of two is a multiple of its size, so a wrapped offset shows


def repeated(array, times):
    bits = np.tile(array.view(U8).reshape(1, -1), (times, 1))
    return bits.view(array.dtype).reshape(-1, *array.shape[1:])


@pytest.mark.parametrize(
    "recipe",
    [
        lambda r: norm_call(r, "layer_norm", (101, 4099), types=I8, dtype=I8),
        lambda r: norm_call(r, "layer_norm_backward", (101, 4099), types=E5M2),
        lambda r: norm_call(r, "batch_norm", IMAGES, types=I8, dtype=I8),
        lambda r: norm_call(r, "batch_norm_backward", IMAGES, types=E5M2),
        lambda r: pool_call(r, "max_pool", IMAGES, types=I8, kernel=2),
        lambda r: pool_call(r, "max_pool_backward", IMAGES, "nhwc", E5M2, kernel=2),
        lambda r: pool_call(r, "avg_pool_backward", IMAGES, types=E5M2, kernel=2),
        lambda r: Call("reorder", {"x": sample(r, IMAGES, U8), "src": "nchw", "dst": "nhwc"}),
    ],
    ids=lambda recipe: recipe(np.random.default_rng(0)).name,
)
def test_a_batch_repeated_many_times(rng, recipe):
    """Repeating a batch changes no statistic, so each copy has the result of the one."""
    call = recipe(rng)
    times = MANY // call.arguments["x"].size + 1
    large = {key: repeated(array, times) for key, array in call.arrays.items() if array.ndim > 1}
    first, *gradients = call.but(**large).results()
    copies = first.reshape(times, -1, *first.shape[1:])
    call.verify([copies[-1], *(gradient / times for gradient in gradients)])
    bits = copies.view(U8)
    assert all(np.array_equal(copy, bits[-1]) for copy in bits)


def test_one_long_axis():
    x = np.zeros(MANY, I8)
    x[5], x[-3] = 60, 100
    mean = 160 / MANY
    var = (60**2 + 100**2) / MANY - mean**2
    assert_stats(pn.moments(x), np.array(mean), np.array(var), MANY)

    y, index = pn.adaptive_max_pool(x, 1, layout="w", return_indices=True)
    assert (y.tolist(), index.tolist()) == ([100], [MANY - 3])

    for function, expected in [
        (lambda: pn.cast(x, U8), [60, 100]),
        (lambda: pn.rms_norm(x, eps=4 - var, dtype=I8), [30, 50]),
    ]:
        y = function()
        assert (y[[5, -3]].tolist(), np.count_nonzero(y)) == (expected, 2)
        del y

    y = pn.max_pool(x, 2, layout="w")
    assert (y[[2, -2]].tolist(), np.count_nonzero(y)) == ([60, 100], 2)

    dx = pn.adaptive_max_pool_backward(np.ones(1, E5M2), x.shape, indices=index, layout="w")
    assert (float(dx[-3]), np.count_nonzero(dx.view(U8))) == (1, 1)
