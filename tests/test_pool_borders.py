"""`padding_mode`: every path of every pool gives what it does on `np.pad` of the input."""

import numpy as np
import pytest

import primnorm as pn
from tests.support import (
    F16,
    F32,
    I8,
    U8,
    assert_close,
    assert_refused,
    assert_same,
    assert_same_for_any_thread_count,
    need,
    sample,
)

MODES = "edge", "reflect", "symmetric", "wrap"

# By the kernel that pads: a shape, its layout, the dtype, and the kernel, stride and dilation.
PATHS = {
    "PoolSliding": ((2, 3, 40, 1300), "nchw", F32, 3, 1, 1),
    "PoolSliding, strided colours": ((50, 2500, 3), "hwc", U8, (4, 5), (3, 2), (1, 2)),
    "PoolSliding, one axis": ((3, 40_000), "cw", F32, 5, 1, 1),
    "PoolAcross, unrolled": ((2, 37, 300, 24), "nhwc", F32, 3, 1, 1),
    "PoolAcross, looping": ((1, 30, 200, 70), "nhwc", F32, (2, 4), (2, 3), (3, 1)),
    "PoolAcross, separate passes": ((1, 60, 300, 40), "nhwc", F32, 5, 1, 1),
    "PoolAcross, planes in lanes": ((2, 40, 7, 6), "nchw", F32, 3, 1, 1),
    "PoolScan": ((1, 90, 200, 19), "nhwc", F32, (9, 15), (1, 2), 1),
    "PoolRadix": ((150, 6000), "hw", F32, (21, 27), 1, 1),
    "PoolPrefixes": ((150, 6000), "hw", F32, (21, 45), 1, 1),
    "PoolRadix, a volume": ((20, 70, 900), "dhw", F16, (3, 7, 13), 1, 1),
    "PoolRunning": ((90, 4000, 3), "hwc", U8, (9, 15), (2, 1), 1),
    "PoolGathered": ((20, 9000), "hw", F32, 3, (1, 11), 1),
    "PoolRuns": ((3, 90_000), "cw", F32, 100, 90, 1),
}


def assert_as_if_padded(pool, x, tag, pairs, mode, *window, **options):
    spatial = iter(pairs)
    padded = np.pad(x, [(0, 0) if letter in "nc" else next(spatial) for letter in tag], mode)
    expected = pool(padded, *window, layout=tag, **options)
    y = pool(x, *window, pairs, padding_mode=mode, layout=tag, **options)
    if pool in (pn.max_pool, pn.min_pool) or y.dtype.kind != "f":
        assert_same(y, expected)
    else:
        assert y.dtype == expected.dtype
        scale = abs(expected[np.isfinite(expected)]).max(initial=0)
        assert_close(y, expected, max(2e-6, np.finfo(y.dtype).eps) * scale)


def case_ids():
    """Each path is quick in one mode, and with `wrap`, whose tiles differ."""
    for number, path in enumerate(PATHS):
        for mode in MODES:
            is_quick = mode in ("wrap", MODES[number % 3])
            yield pytest.param(path, mode, marks=[] if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("path", "mode"), list(case_ids()))
def test_every_path(rng, path, mode):
    shape, tag, dtype, kernel, stride, dilation = PATHS[path]
    rank, options = sum(letter not in "nc" for letter in tag), {"dilation": dilation}
    spans = np.broadcast_to((np.array(kernel) - 1) * dilation + 1, rank).tolist()
    pools = [pn.avg_pool, pn.max_pool] if mode == "reflect" else [pn.avg_pool]
    x = sample(rng, shape, dtype)
    plan = pn.explain(pn.avg_pool, x, kernel, stride, 1, layout=tag, padding_mode=mode, **options)
    assert path.partition(",")[0] in str(plan)
    for pool in pools:
        for pairs in (
            [(n // 2, n // 2) for n in spans],
            [(0, n + 2) for n in spans],
            [(n + 2, 1) for n in spans],
        ):
            assert_as_if_padded(pool, x, tag, pairs, mode, kernel, stride, **options)
            # Axes that are shorter than their padding.
            sizes = [
                n if c in "nc" else int(rng.integers(1, 5)) for n, c in zip(shape, tag, strict=True)
            ]
            wide = [(n + before, after) for n, (before, after) in zip(spans, pairs, strict=True)]
            assert_as_if_padded(
                pool, sample(rng, sizes, dtype), tag, wide, mode, kernel, stride, **options
            )


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_random_windows(rng, mode):
    for _ in range(12):
        tag = str(rng.choice(["nchw", "nhwc", "ncw", "ncdhw"]))
        rank = len(tag) - 2
        shape = [rng.choice([1, 3, 20]) if c in "nc" else rng.integers(1, 30) for c in tag]
        kernel, stride = rng.integers(1, 9, rank).tolist(), rng.integers(1, 3, rank).tolist()
        pairs = [(int(rng.integers(0, 9)), k) for k in kernel]
        x = np.where(rng.random(shape) < 0.002, np.nan, sample(rng, shape))
        assert_as_if_padded(
            [pn.max_pool, pn.avg_pool][rng.integers(2)], x, tag, pairs, mode, kernel, stride
        )


@pytest.mark.parametrize("mode", ["reflect", "wrap"])
def test_with_the_other_options(rng, mode):
    x, pairs = sample(rng, (2, 30, 3000)), [(2, 1), (1, 3)]
    gaps, q = np.where(x > 1, np.nan, x), sample(rng, x.shape, I8)
    for pool, data, options in [
        (pn.var_pool, x, {"ddof": 1}),
        (pn.min_pool, gaps, {"skip_nan": True, "min_count": 5}),
        (pn.avg_pool, x, {"count_include_pad": False}),
        (pn.avg_pool, q, {"src_quant": pn.Quant(0.5, 7)}),
        (pn.max_pool, q, {"src_quant": pn.Quant(-0.5, 7)}),
        (lambda x, *window, **more: pn.lp_pool(x, 2, *window, **more), x, {}),
    ]:
        assert_as_if_padded(pool, data, "chw", pairs, mode, 3, 1, **options)


def test_scipy_has_the_same_filters_under_its_own_names(rng):
    ndimage, x = need("scipy.ndimage"), sample(rng, (33, 70))
    for ours, theirs in zip(MODES, ["nearest", "mirror", "reflect", "wrap"], strict=True):
        y = pn.avg_pool(x, 5, 1, "same", padding_mode=ours, layout="hw")
        assert_close(y, ndimage.uniform_filter(x.astype(float), 5, mode=theirs), 4e-6)


def test_same_padding_with_a_stride(rng):
    for width in (40, 41, 42):
        x, total = sample(rng, (2, width)), (-width % 3) + 2
        padded = np.pad(x, [(0, 0), (total // 2, total - total // 2)], "reflect")
        y = pn.max_pool(x, 5, 3, "same", padding_mode="reflect", axes=1)
        assert_same(y, pn.max_pool(padded, 5, 3, axes=1))


def test_any_thread_count_gives_the_same_bits(rng):
    x = sample(rng, (400, 6000))
    assert_same_for_any_thread_count(
        lambda: [pn.avg_pool(x, (21, 45), 1, "same", padding_mode="wrap", layout="hw")]
    )


@pytest.mark.parametrize(
    ("named", "options"),
    [
        ("SciPy's 'nearest' is 'edge'", {"padding_mode": "nearest"}),
        ("SciPy's 'mirror' is 'reflect'", {"padding_mode": "mirror"}),
        ("padding_mode must be", {"padding_mode": 1}),
        ("ceil_mode", {"padding_mode": "edge", "ceil_mode": True}),
        ("return_indices", {"padding_mode": "edge", "return_indices": True}),
        ("return_taps", {"padding_mode": "wrap", "return_taps": True}),
    ],
)
def test_bad_arguments(named, options):
    x = np.ones((1, 1, 4, 4), F32)
    assert_refused(pn.max_pool, named, x, 3, 1, 1, out=np.zeros_like(x), **options)
