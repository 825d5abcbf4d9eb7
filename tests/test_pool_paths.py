"""Both sides of each border between a pool's quick path and a more general one."""

import numpy as np
import pytest

import primnorm as pn
from tests.safety import pages
from tests.safety.calls import kernels_of, pool_call
from tests.support import F16, F32, I8, I16, U8, U16, PoolCase, assert_same, sample, slow_but_for
from tests.test_pool_long import plan_of

slow = pytest.mark.slow


def with_extremes(rng, shape, dtype):
    """Random, but for a corner of the lowest value and one of the highest."""
    x, (height, width) = sample(rng, shape, dtype), (n // 2 for n in shape[2:])
    x[..., :height, :width], x[..., height:, width:] = np.iinfo(dtype).min, np.iinfo(dtype).max
    return x


@pytest.mark.parametrize(
    ("dtype", "channels", "kernel"),
    [
        (U8, 1, 2),
        (U8, 3, 2),
        (I8, 4, 2),
        (I8, 3, 4),
        *[pytest.param(U8, channels, 2, marks=slow) for channels in (2, 5, 6, 7, 8, 12, 16)],
        pytest.param(U8, 1, 4, marks=slow),
        pytest.param(U8, 3, 3, marks=slow),
    ],
)
def test_blocks_of_bytes_in_rows_of_any_length(rng, dtype, channels, kernel):
    for outputs in (*range(1, 12), 15, 16, 17, 31, 32, 33, 41, 63, 64, 65, 75, 139):
        case = PoolCase("avg", (1, channels, 2 * kernel, outputs * kernel), "hwc", kernel=kernel)
        case.check(with_extremes(rng, case.shape, dtype), dtype=dtype)
        call = pool_call(rng, "avg_pool", case.shape, "hwc", dtype, kernel=kernel, dtype=dtype)
        pages.check_between_pages(call)


@pytest.mark.parametrize("kernel", slow_but_for([4], [2, 3, 4]))
def test_the_maximum_of_narrow_pictures(rng, kernel):
    for width in range(kernel, 150, 3):
        case = PoolCase("max", (2, 3, 9, width), "nhwc", kernel=kernel)
        x = sample(rng, case.shape, F16)
        x.flat[rng.integers(x.size)] = np.nan
        case.check(x)


@pytest.mark.parametrize(
    ("dtype", "channels", "stride", "result"),
    [
        (U8, 1, (1, 1), U8),
        (U8, 3, (1, 1), U8),
        (I8, 4, (2, 2), I8),
        pytest.param(U8, 2, (2, 3), F32, marks=slow),
        pytest.param(I16, 1, (1, 1), I16, marks=slow),
        pytest.param(U16, 5, (1, 1), U16, marks=slow),
        pytest.param(I8, 16, (2, 1), I16, marks=slow),
    ],
)
def test_running_sums(rng, dtype, channels, stride, result):
    """Sums of uint8 take 32 bits, all of 16, and 15."""
    kernels = [(16, 17), (16, 16), (4, 7)]
    for counted in (True, False):
        for kernel in kernels[: None if channels == 1 else 1]:
            padding = tuple(tuple(rng.integers(0, k, 2).tolist()) for k in kernel)
            window = {"kernel": kernel, "stride": stride, "padding": padding}
            for size in [(16, 17), (17, 64), (41, 83)]:
                shape = 2, channels, *size
                case = PoolCase("avg", shape, "nhwc", **window, count_include_pad=counted)
                case.check(x := with_extremes(rng, shape, dtype), dtype=result)
                assert "PoolRunning" in kernels_of([plan_of(case, x, dtype=result)])


def box_means(x, kernel):
    """Of a grey picture, with zeros around it, from a table of sums in int64."""
    sums = np.pad(x.astype(np.int64), (kernel // 2 + 1, kernel // 2)).cumsum(0).cumsum(1)
    sums = sums[kernel:] - sums[:-kernel]
    quotient, rest = np.divmod(sums[:, kernel:] - sums[:, :-kernel], kernel**2)
    return (quotient + (2 * rest + quotient % 2 > kernel**2)).astype(x.dtype)


@pytest.mark.parametrize(("dtype", "kernel"), [(U8, 15), (U8, 127), (U8, 129), (U16, 181)])
def test_running_sums_in_tiles_and_with_prefixes_that_wrap(rng, dtype, kernel):
    x = np.iinfo(dtype).max - sample(rng, (700, 9001), dtype) // 8
    y = pn.avg_pool(x, kernel, 1, kernel // 2, layout="hw", dtype=dtype)
    assert_same(y, box_means(x, kernel))


@pytest.mark.parametrize("dtype", [U8, I8])
@pytest.mark.parametrize("taps", [255, 256, 257, 258, 16383, 16384, 16447, 16449, 32767, 32769])
def test_means_beside_every_tie(dtype, taps):
    """Up to 2**22 for the largest sum, an odd divisor only takes a multiplication."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    bases, above = (
        each.ravel() for each in np.meshgrid(np.arange(low, high), taps // 2 + np.arange(-1, 2))
    )
    x = (bases + (np.arange(taps)[:, None] < above)).astype(dtype)
    rounds_up = 2 * above + bases % 2 > taps
    y = pn.avg_pool(x, taps, layout="wc", dtype=dtype)
    assert_same(y[0], (bases + rounds_up).astype(dtype))


@pytest.mark.parametrize("size", [(8, 8), (5, 13), (32, 32), (25, 41), (1, 1057)], ids=str)
@pytest.mark.parametrize("is_adaptive", [False, True])
def test_long_sums_of_float32_keep_small_terms(rng, size, is_adaptive):
    """After a large first term, each that is added to it rounds down by nearly half a step."""
    geometry = {"output_size": 1} if is_adaptive else {"kernel": size}
    case = PoolCase("avg", (1, 80, *size), "nhwc", **geometry)
    x = np.full(case.shape, 0.99 * 2.0**-24, F32)
    x[:, :40, 0, 0], x[:, 40:] = 1, sample(rng, x[:, 40:].shape)
    case.check(x)


def test_unmerged_long_windows_of_float32_keep_small_terms():
    for size in [(9, 9), (33, 32), (34, 32), (3, 70)]:
        case = PoolCase("avg", (1, 80, 2 * size[0], 2 * size[1]), "nhwc", output_size=2)
        x = np.full(case.shape, 0.99 * 2.0**-24, F32)
        x[..., :: size[0], :: size[1]] = 1
        case.check(x)


@pytest.mark.parametrize("channels", [320, 1281, 2050])
def test_global_pools_in_tiles_of_any_number_of_channels(rng, channels):
    for side in (2, 7, 9, 13, 30):
        case = PoolCase("avg", (2, channels, side, side), "nhwc", output_size=1)
        case.check(sample(rng, case.shape))
    pages.check_between_pages(
        pool_call(rng, "adaptive_avg_pool", (1, channels, 9, 9), "nhwc", output_size=1)
    )


@pytest.mark.parametrize(
    ("kind", "dtype", "channels"),
    [
        *[("max", I8, channels) for channels in (17, 32, 63, 96)],
        ("max", F16, 24),
        ("avg", U8, 48),
    ],
)
def test_channels_that_take_narrower_registers(rng, kind, dtype, channels):
    window = {"kernel": 3, "stride": 2, "padding": 1, "dtype": dtype}
    call = pool_call(rng, f"{kind}_pool", (2, channels, 9, 11), "nhwc", dtype, **window)
    pages.check_between_pages(call)


@pytest.mark.parametrize("planes", [24, 48, 64, 70])
def test_small_planes_go_into_lanes_in_several_tiles(rng, planes):
    window = {"kernel": (4, 5), "stride": (1, 2), "padding": (1, 3), "extra": ["operand"]}
    pages.check_between_pages(pool_call(rng, "avg_pool", (1, planes, 9, 20), "nchw", F32, **window))


@pytest.mark.parametrize(("channels", "stride", "dilation"), [(1, 1, 1), (3, 2, 1), (1, 3, 2)])
def test_divisors_where_whole_windows_begin_and_end(rng, channels, stride, dilation):
    for length in (13, 38, 39, 40, 46, 47, 71, 72, 73, 200, 40_001):
        padding = (tuple(rng.integers(0, 7, 2).tolist()),)
        window = {"kernel": (7,), "stride": stride, "dilation": dilation, "padding": padding}
        case = PoolCase("avg", (2, channels, length), "nwc", **window, count_include_pad=False)
        case.check(sample(rng, case.shape))
