"""Large inputs get kernels for their very rows, pixels and windows. Each kind is checked here."""

import numpy as np
import pytest

import primnorm as pn
from primnorm._call.explanation import streams
from tests.reference.layouts import to_layout
from tests.safety import pages
from tests.safety.calls import OVERLAPPING, Call, norm_call, pool_call
from tests.support import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    F64,
    I8,
    U8,
    assert_same_bits,
    sample,
    slow_but_for,
)


def batch(*item):
    """The shape of an odd number of such items that is just large enough."""
    return (1 << 16) // int(np.prod(item)) + 2 | 1, *item


def with_taps(rng, shape, tag, **window):
    call = pool_call(rng, "max_pool_backward", shape, tag, **window)
    _, taps = pn.max_pool(call.arguments["x"], **window, layout=tag, return_taps=True)
    return call.but(taps=taps)


def padded(rng, shape, src, dst, types=F32):
    return Call("reorder", {"x": sample(rng, shape, types), "src": src, "dst": dst})


QUICK = {
    "short rows": lambda r: norm_call(r, "layer_norm", batch(19)),
    "rows with a tail": lambda r: norm_call(r, "layer_norm_backward", batch(139)),
    "groups without pixels": lambda r: norm_call(r, "group_norm_backward", batch(60), groups=3),
    "odd pixels": lambda r: pool_call(r, "max_pool", batch(19, 9, 11), "nhwc", **OVERLAPPING),
    "ragged windows": lambda r: with_taps(r, batch(19, 9, 10), "nhwc", **OVERLAPPING),
    "runs of planes": lambda r: with_taps(r, batch(5, 7, 7), "nchw", **OVERLAPPING),
    "padded blocks": lambda r: padded(r, batch(19, 9, 9), "nchw", "nChw16c"),
}
SLOW = {
    "tiny rows": lambda r: norm_call(r, "rms_norm", batch(3), types=BF16),
    "quantized rows": lambda r: norm_call(r, "layer_norm", batch(45), types=I8, dtype=I8),
    "long formula": lambda r: norm_call(r, "layer_norm", batch(70), post_ops="gelu"),
    "wide rows": lambda r: norm_call(r, "rms_norm_backward", batch(13), types=F64),
    "few long rows": lambda r: norm_call(r, "layer_norm_backward", (5, 20_001)),
    "residual": lambda r: norm_call(r, "add_layer_norm", batch(50), extra=["residual"]),
    "small planes": lambda r: norm_call(r, "batch_norm_backward", batch(5, 3, 3)),
    "small groups": lambda r: norm_call(r, "group_norm", batch(6, 7, 7), types=F16, groups=2),
    "tiny groups": lambda r: norm_call(
        r, "group_norm", batch(12, 2, 3), groups=3, return_stats=True
    ),
    "groups with a post-op": lambda r: norm_call(
        r, "group_norm", batch(6, 7, 7), groups=2, post_ops="relu"
    ),
    "odd channels": lambda r: norm_call(r, "batch_norm_backward", batch(19, 5), "nwc"),
    "three channels": lambda r: norm_call(r, "batch_norm", batch(3, 50), "nwc"),
    "volume": lambda r: pool_call(r, "avg_pool", batch(9, 5, 6, 7), "ndhwc", **OVERLAPPING),
    "short lines": lambda r: pool_call(r, "avg_pool", batch(1, 35, 37), kernel=3, stride=1),
    "dilated": lambda r: pool_call(r, "max_pool", batch(9, 11, 11), "nhwc", kernel=3, dilation=2),
    "indexed": lambda r: pool_call(
        r, "max_pool", batch(19, 9, 9), "nhwc", return_indices=True, **OVERLAPPING
    ),
    "blocks of 2": lambda r: pool_call(r, "avg_pool", batch(2, 5, 7, 39), kernel=2),
    "blocks of 3": lambda r: pool_call(r, "max_pool", batch(1, 7, 200), types=BF16, kernel=3),
    "blocks of 4": lambda r: pool_call(r, "max_pool", batch(1, 91), kernel=(4,)),
    "photo": lambda r: pool_call(r, "avg_pool", batch(3, 9, 75), "nhwc", U8, kernel=2, dtype=U8),
    "spread": lambda r: pool_call(r, "avg_pool_backward", batch(19, 9, 8), "nhwc", **OVERLAPPING),
    "runs of pixels": lambda r: with_taps(r, batch(3, 70, 90), "nhwc", **OVERLAPPING),
    "runs of blocks": lambda r: with_taps(r, batch(11, 9, 9), "nChw8c", kernel=2),
    "one channel": lambda r: padded(r, batch(1, 15, 15), "nchw", "nChw8c", U8),
}
CALLS = QUICK | SLOW


@pytest.mark.parametrize("kind", slow_but_for(QUICK, QUICK | SLOW))
def test_between_pages(rng, kind):
    pages.check_between_pages(CALLS[kind](rng))


@pytest.mark.slow
@pytest.mark.parametrize("kind", CALLS)
def test_with_small_caches(rng, kind):
    with pages.planning_for("64 larger cores"):
        pages.check_between_pages(CALLS[kind](rng))


@pytest.mark.parametrize("function", ["layer_norm", "layer_norm_backward"])
def test_rows_end_anywhere_in_a_group(rng, function):
    for rows in range(1, 70):
        norm_call(rng, function, (rows, 37)).check()


@pytest.mark.parametrize(
    ("tag", "kernel", "stride"), [("nhwc", 3, 2), ("nhwc", 3, 1), ("nchw", 3, 2)]
)
def test_one_nan_anywhere_reaches_its_windows(rng, tag, kernel, stride):
    call = pool_call(
        rng, "max_pool", batch(19, 9, 11), tag, kernel=kernel, stride=stride, padding=1
    )
    image = call.arguments["x"][1] if tag == "nchw" else call.arguments["x"][1].transpose(2, 0, 1)
    for h, w in np.ndindex(9, 11):
        image[(h + w) % 19, h, w] = np.nan
        reached = np.isnan(call.run()).sum()
        image[(h + w) % 19, h, w] = 0
        starts = [np.arange(-1, size + 2 - kernel, stride) for size in (9, 11)]
        holding = [
            ((s <= at) & (at < s + kernel)).sum() for s, at in zip(starts, (h, w), strict=True)
        ]
        assert reached == np.prod(holding)


@pytest.mark.parametrize("dtype", [F16, BF16, E4M3, E5M2])
def test_the_maximum_of_any_two_small_floats(rng, dtype):
    bits = np.dtype(f"u{np.dtype(dtype).itemsize}")
    codes = np.resize(np.arange(np.iinfo(bits).max + 1, dtype=bits), 1 << 16)
    x = np.stack([codes, rng.permutation(codes)]).view(dtype)
    with np.errstate(invalid="ignore"):
        expected = x.astype(F32).max(0, keepdims=True)
        np.testing.assert_array_equal(pn.max_pool(x, 2, layout="wc").astype(F32), expected)


@pytest.mark.parametrize(
    ("shape", "src", "dst", "types"),
    [
        ((3, 32, 100, 112), "nchw", "nhwc", F32),
        ((3, 37, 96, 100), "nhwc", "nchw", F32),
        ((9, 19, 65, 63), "nchw", "nChw16c", F32),
        ((3, 9, 200, 200), "nhwc", "nchw", F64),
    ],
)
def test_a_transposition_that_streams_from_its_registers(rng, shape, src, dst, types):
    logical = sample(rng, shape, types)
    call = Call("reorder", {"x": to_layout(logical, "nchw", src), "src": src, "dst": dst})
    with pages.planning_for("64 larger cores"):
        assert any(
            streams(s) for p in call.plan().phases for s in p.stages if s.spec.name == "Transpose"
        )
        assert_same_bits(call.run(), to_layout(logical, "nchw", dst))
        pages.check_between_pages(call)


@pytest.mark.parametrize(("src", "dst"), [("nhwc", "nChw8c"), ("nChw8c", "nhwc")])
def test_short_runs_are_joined_before_they_stream(rng, src, dst):
    logical = sample(rng, (5, 40, 33, 31), F32)
    call = Call("reorder", {"x": to_layout(logical, "nchw", src), "src": src, "dst": dst})
    with pages.planning_for("64 larger cores"):
        assert [streams(s) for p in call.plan().phases for s in p.stages] == [False, True]
        assert_same_bits(call.run(), to_layout(logical, "nchw", dst))
        pages.check_between_pages(call)


@pytest.mark.parametrize("types", [F32, F64])
@pytest.mark.parametrize(("channels", "pixels"), [(19, 45), (48, 45), (90, 7), (19, 512), (9, 5)])
def test_a_transposition_of_ragged_whole_or_aliasing_rows(rng, channels, pixels, types):
    x = sample(rng, (3, channels, pixels), types)
    call = Call("reorder", {"x": x, "src": "ncw", "dst": "nwc"})
    assert_same_bits(call.run(), x.transpose(0, 2, 1))
    pages.check_between_pages(call)
