"""Scales, zero points and `beta` in `reorder`, `quantize` and `dequantize`."""

import numpy as np
import pytest

import primnorm as pn
from tests.reference.layouts import to_layout
from tests.reference.narrowing import dequantize, is_integer, narrow, quantize
from tests.support import (
    BF16,
    E4M3,
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    U8,
    U16,
    Scaling,
    assert_same,
    sample,
)


def random_scaling(rng, dtype, axis, sizes):
    """Scales over the letters `axis`, and zero points too on an integer side."""
    if axis is None:
        return None
    shape = [sizes[letter] for letter in axis]
    zero_point = sample(rng, shape, dtype) // 4 if is_integer(dtype) else 0
    return Scaling(rng.uniform(0.02, 0.3, shape), zero_point, axis or None)


@pytest.mark.parametrize(
    ("src", "src_dtype", "src_axis", "dst", "dst_dtype", "dst_axis"),
    [  # An axis of "" is one scale for the whole array, and None is no scale.
        ("nchw", F32, None, "nchw", I8, ""),
        ("nchw", F32, None, "nhwc", U8, "c"),
        ("nchw", F32, None, "nChw16c", U8, ""),
        ("nhwc", BF16, None, "nChw8c", I8, "c"),
        ("nchw", F64, None, "nhwc", I16, "w"),
        ("nchw", F32, None, "nchw", E4M3, "n"),
        ("nhwc", U8, "c", "nchw", F32, None),
        ("nChw8c", I8, "cn", "nchw", F16, None),
        ("nchw", I32, "c", "nchw", F32, None),
        ("nchw", U16, "hw", "nchw", F64, None),
        ("nchw", E4M3, "", "nhwc", BF16, None),
        ("nChw8c", I8, "c", "nChw16c", U8, "h"),
        ("nchw", U8, "wc", "NChw2c4n4c", I8, "nc"),
    ],
)
def test_scales_and_zero_points(rng, src, src_dtype, src_axis, dst, dst_dtype, dst_axis):
    arithmetic = F64 if F64 in (src_dtype, dst_dtype) else F32
    for shape in [(2, 19, 5, 7), (3, 3, 4, 33), (2, 32, 2, 8), (2, 70, 60, 63)]:
        sizes, x = dict(zip("nchw", shape, strict=True)), sample(rng, shape, src_dtype)
        source = random_scaling(rng, src_dtype, src_axis, sizes)
        target = random_scaling(rng, dst_dtype, dst_axis, sizes)
        real = dequantize(x, *source.broadcast("nchw"), arithmetic) if source else x
        if target:
            expected = quantize(real, dst_dtype, *target.broadcast("nchw"), arithmetic)
        else:
            expected = narrow(real, dst_dtype)
        got = pn.reorder(
            to_layout(x, "nchw", src, 7),
            pn.Layout(src, **sizes),
            dst,
            src_quant=source and pn.Quant(*source),
            dst_quant=target and pn.Quant(*target),
            dtype=dst_dtype,
        )
        assert_same(got, to_layout(expected, "nchw", dst))


@pytest.mark.parametrize(("axis", "letters"), [(1, "c"), (-1, "w"), ((2, 0), "wn")])
def test_an_int_axis_is_an_axis_of_the_input(rng, axis, letters):
    x = sample(rng, (4, 4, 4))
    scaling = random_scaling(rng, U8, letters, dict.fromkeys("ncw", 4))
    expected = quantize(x, U8, *scaling.broadcast("ncw"), F32)
    assert_same(pn.quantize(x, *scaling[:2], axis=axis), expected)
    got = pn.reorder(x, "ncw", "nwc", dst_quant=pn.Quant(*scaling[:2], axis), dtype=U8)
    assert_same(got, expected.transpose(0, 2, 1))


@pytest.mark.parametrize("scale", [0.1, 0.3, 1 / 3, 0.007])
def test_quantizing_is_a_true_float32_division(scale):
    ties = ((np.arange(-130, 130) + 0.5) * scale).astype(F32)
    x = np.concatenate([ties, np.nextafter(ties, ties * 2), np.nextafter(ties, ties / 2)])
    assert_same(pn.quantize(x, scale), quantize(x, I8, scale, 0, F32))


EXTREME_SCALES = [2.0**-149, 3e-42, 2.0**-128, 5e-39, 2.0**-126, 2.0**126, 1.1 * 2.0**126, 3.4e38]
EXTREME_VALUES = [0.0, -0.0, 1e-45, -1e-40, 1e-38, 3.4e38, -3.4e38, np.inf, -np.inf, np.nan]


@np.errstate(all="ignore")
def hard_to_round(rng, scale):
    """Values near a tie and extreme ones: first each among ordinary values, then all together."""
    scale = np.float32(scale or 1)
    ties = ((np.arange(-258, 258) + 0.5) * scale).astype(F32)
    near = (ties.view(I32) + np.arange(-3, 4, dtype=I32)[:, None]).view(F32)
    shifter = 1.5 * 2.0**23  # quotients around it are where rounding by addition breaks down
    large = np.outer(
        [2.0**21, 2.0**22, shifter, 2 * shifter, 2.0**31], np.arange(-8, 9) / 2**23 + 1
    )
    hard = np.concatenate([near, large * scale, -large * scale, EXTREME_VALUES], None).astype(F32)
    ordinary = (rng.uniform(-140, 140, (len(hard), 71)) * scale).astype(F32)
    ordinary[np.arange(len(hard)), rng.integers(64, size=len(hard))] = hard
    return np.concatenate([ordinary, hard], None)


@pytest.mark.parametrize(("dtype", "zero_point"), [(I8, 0), (U8, 255), (U8, 1), ("int4", -3)])
def test_reciprocals_round_as_the_division_does(rng, dtype, zero_point):
    for scale in [0.5, -0.3, *rng.uniform(1, 2, 6), *EXTREME_SCALES, 0.0]:
        x, scale = hard_to_round(rng, scale), float(np.float32(scale))
        got = pn.quantize(x, scale, zero_point, dtype=dtype)
        assert_same(got, quantize(x, dtype, scale, zero_point, F32))


@pytest.mark.parametrize("axis", [0, 1])
def test_each_row_or_column_has_its_own_ties(rng, axis):
    scales = np.float32([0.1, *EXTREME_SCALES, 0, -0.7, 0.25, *rng.uniform(1, 2, 7)])
    x = np.stack([hard_to_round(rng, scale)[::5] for scale in scales], axis)
    zero_points = sample(rng, len(scales), I8)
    expected = quantize(x, I8, *(np.expand_dims(a, 1 - axis) for a in (scales, zero_points)), F32)
    assert_same(pn.quantize(x, scales, zero_points, axis=axis), expected)


def test_the_zero_point_is_added_after_rounding():
    x = np.float32([0.5, 1.5, 2.5, -0.5, -1.5])
    assert_same(pn.quantize(x, 1.0, np.uint8(3)), np.uint8([3, 5, 5, 3, 1]))


def test_zero_points_are_added_and_subtracted_as_integers():
    zero_point = 2**30 + 1
    q = np.int32([zero_point + 2, zero_point - 1, -(2**31)])
    assert_same(pn.dequantize(q, 0.5, zero_point), np.float32([1, -0.5, -1.5 * 2**30]))
    got = pn.quantize(np.float32([1, -0.5, 1e9, np.nan]), 0.5, zero_point, dtype=I32)
    assert_same(got, np.int32([*q[:2], 2**31 - 1, zero_point]))


@pytest.mark.parametrize(
    ("zero_point", "dtype"),
    [(3, I8), (np.int32(3), I8), (np.uint8(3), U8), (np.int16(3), I16), (np.uint16([3]), U16)],
)
def test_quantize_takes_its_dtype_from_the_zero_point(zero_point, dtype):
    assert_same(pn.quantize(np.float32([0, 1]), 0.5, zero_point), np.array([3, 5], dtype))


def test_an_array_of_one_element_is_a_scalar(rng):
    q = sample(rng, (3, 20), U8)
    expected = dequantize(q, 0.1, 9, F32)
    assert_same(pn.dequantize(q, [0.1], [9]), expected)
    assert_same(pn.dequantize(q, [0.1], [9], axis=1), expected)


def test_a_scalar_mixes_with_an_array(rng):
    q, values = sample(rng, (3, 20), U8), np.arange(1, 21)
    assert_same(pn.dequantize(q, values / 7, 9, axis=1), dequantize(q, values / 7, 9, F32))
    assert_same(pn.dequantize(q, 0.1, values, axis=1), dequantize(q, 0.1, values, F32))


def test_a_quantized_float_is_divided_and_saturates():
    x = np.float32([1, 1e6, -np.inf, np.nan])
    assert_same(pn.quantize(x, 0.5, dtype=E4M3), np.array([2, 448, -448, np.nan], E4M3))


def test_a_64_bit_integer_is_scaled_in_float64():
    got = pn.dequantize(np.int64([2**40 + 1]), 0.1, dtype=F64)
    assert_same(got, np.float64([(2**40 + 1) * 0.1]))


@pytest.mark.parametrize(
    ("dst", "dtype", "beta", "target"),
    [
        ("ncw", F32, 1.0, None),
        ("nwc", F32, -0.5, None),
        ("nCw8c", BF16, 2.0, None),
        ("ncw", I8, 1.0, None),
        ("ncw", F32, 1.0, Scaling(0.25)),
        ("nCw8c", U8, 0.5, Scaling(2.0 ** (np.arange(19) % 3), np.arange(100, 119), "c")),
    ],
)
def test_beta_adds_the_real_value_of_out(rng, dst, dtype, beta, target):
    # Every product and sum is exact in float32, so a fused multiply-add changes nothing.
    x = (rng.integers(-400, 400, (2, 19, 37)) / 8).astype(F32)
    old = narrow(rng.integers(-120, 250, x.shape), dtype)
    scaling = target.broadcast("ncw") if target else ()
    expected = quantize(x + beta * dequantize(old, *scaling), dtype, *scaling)
    out = to_layout(old, "ncw", dst, 7)
    pn.reorder(x, "ncw", dst, dst_quant=target and pn.Quant(*target), beta=beta, out=out)
    assert_same(out, to_layout(expected, "ncw", dst))


def test_beta_with_out_as_the_input(rng):
    x = sample(rng, (40, 40))
    expected = x.T + x
    assert_same(pn.reorder(x, "ab", "ba", beta=1.0, out=x), expected)


def test_a_beta_of_zero_never_reads_out(rng):
    x, out = sample(rng, (9, 20)), np.full((20, 9), np.nan, F32)
    assert_same(pn.reorder(x, "ab", "ba", beta=0.0, out=out), x.T)
