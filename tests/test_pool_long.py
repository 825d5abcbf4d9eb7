"""Long windows, whose cost does not grow with their size."""

import numpy as np
import pytest

import primnorm as pn
from primnorm._plan.sizes import value_of
from tests.reference import pool
from tests.safety.calls import kernels_of
from tests.support import BF16, F32, F64, I32, U8, PoolCase, assert_close, assert_same, need, sample
from tests.test_pool import check_positions, with_ties

slow = pytest.mark.slow


def plan_of(case, x, **options):
    keywords = case.keywords(**case.geometry, **options)
    return pn.explain(getattr(pn, case.name), case.place(x), **keywords)._plan


def long_pool(rng, kind, tag, channels, stride=1):
    """Small enough for the reference, which looks at every tap of every window."""
    rank = len(set(tag) & set("dhw"))
    strides = (*rng.integers(1, 3, rank - 1).tolist(), stride)
    most = {1: 700, 2: 26, 3: 15}[rank]
    kernel = tuple(int(rng.integers(12, most)) * s for s in strides)
    kernel = (*(max(2, k // 2) if rank == 3 else k for k in kernel[:-1]), kernel[-1])
    padding = tuple(tuple(rng.integers(0, k, 2).tolist()) for k in kernel)
    sizes = (
        int(rng.integers(max(1, k - sum(p)), 2 * k)) for k, p in zip(kernel, padding, strict=True)
    )
    geometry = {"kernel": kernel, "stride": strides, "padding": padding}
    geometry["ceil_mode"] = bool(rng.integers(2))
    if kind == "avg":
        geometry["count_include_pad"] = bool(rng.integers(2))
    return PoolCase(kind, (1 + ("n" in tag), channels, *sizes), tag, **geometry)


@pytest.mark.parametrize(
    ("tag", "channels", "stride"),
    [
        ("nchw", 2, 1),
        ("hwc", 3, 1),
        pytest.param("ncw", 3, 1, marks=slow),
        pytest.param("ncw", 1, 2, marks=slow),
        pytest.param("nwc", 2, 11, marks=slow),
        pytest.param("nwc", 37, 3, marks=slow),
        pytest.param("hwc", 19, 1, marks=slow),
        pytest.param("dhw", 1, 1, marks=slow),
    ],
)
@pytest.mark.parametrize("kind", ["max", "avg"])
def test_random_geometry(rng, kind, tag, channels, stride):
    plans = []
    for _ in range(2 if tag == "dhw" else 5):
        print(case := long_pool(rng, kind, tag, channels, stride))
        x = sample(rng, case.shape) - 3
        x.flat[rng.integers(x.size)] = rng.choice([np.nan, np.inf])
        case.check(x)
        plans.append(plan_of(case, x))
    assert kernels_of(plans) & {"PoolScan", "PoolRadix", "PoolPrefixes"}


@slow
@pytest.mark.parametrize(
    ("tag", "channels", "stride"), [("hw", 1, 1), ("ncw", 2, 9), ("nwc", 20, 2)]
)
def test_indices_and_taps(rng, tag, channels, stride):
    for _ in range(4):
        print(case := long_pool(rng, "max", tag, channels, stride))
        check_positions(case, with_ties(rng, case.shape) * rng.integers(1, 99, case.shape, U8))


@slow
@pytest.mark.parametrize(("kind", "dtype"), [("max", U8), ("max", BF16), ("avg", U8), ("avg", I32)])
def test_dtypes(rng, kind, dtype):
    case = PoolCase(kind, (1, 1, 50, 90), "hw", kernel=(17, 23), stride=1, padding="same")
    case.check(sample(rng, case.shape, dtype), dtype=dtype)


@slow
def test_backward(rng):
    for kind in ("max", "avg"):
        case = PoolCase(kind, (1, 2, 40, 70), None, kernel=(15, 13), stride=1, padding=(3, 6))
        x, dy = sample(rng, case.shape), sample(rng, case.result_shape, F64)
        if kind == "max":
            exact = pool.max_pool_backward(dy, case.shape, pool.max_pool(x, case.table).indices)
        else:
            exact = pool.avg_pool_backward(dy, case.shape, case.table)
        assert_close(case.backward(dy, x), exact, 1e-9)


@pytest.mark.parametrize("kernel", [31, 301, pytest.param(1001, marks=slow)])
def test_a_large_image_in_tiles_that_hand_on_their_totals(rng, kernel):
    ndimage, x = need("scipy.ndimage"), rng.random((2, 1100, 4300), F32) + 1000
    window = {"kernel": kernel, "stride": 1, "padding": kernel // 2, "layout": "chw"}
    (phase,) = pn.explain(pn.avg_pool, x, **window)._plan.phases
    assert value_of(phase.tiles) > 4 * value_of(phase.chunks)
    size = 1, kernel, kernel
    assert_same(pn.max_pool(x, **window), ndimage.maximum_filter(x, size, mode="nearest"))
    exact = ndimage.uniform_filter(x.astype(F64), size, mode="constant")
    assert_close(y := pn.avg_pool(x, **window), exact, 4e-6 * exact)

    x[1, 500, 2000], touched = np.nan, np.zeros(x.shape, bool)
    near = (slice(max(0, at - kernel // 2), at + kernel // 2 + 1) for at in (500, 2000))
    touched[1, *near] = True
    assert_same(pn.avg_pool(x, **window), np.where(touched, np.nan, y))
