"""Conversions between storage types: one rounding, with the stated overflow and NaN."""

import ml_dtypes
import numpy as np
import pytest

import primnorm as pn
from tests.reference.narrowing import is_integer, narrow, widen
from tests.support import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    F64,
    FLOATS,
    I8,
    I16,
    I32,
    INTEGERS,
    U8,
    U16,
    assert_same,
    assert_same_bits,
    random_bits,
    sample,
)

# Every narrow type goes to float32, and to types that lose range, precision or sign.
FROM_NARROW = {
    F16: (F32, F64, BF16, E4M3, I16),
    BF16: (F32, F16, E5M2, I32, U8),
    E4M3: (F32, E5M2, I8),
    E5M2: (F32, E4M3, U16),
    I16: (F32, BF16, U16, I8),
    U16: (F32, F16, I16),
    I8: (F32, E4M3, U8),
    U8: (F32, I8, I32),
}


def every_value(dtype):
    size = np.dtype(dtype).itemsize
    return np.arange(256**size).astype(f"u{size}").view(dtype)


def boundaries(rng, dtype):
    """The type's values and the ties between them: all, or a sample for 32 bits and more."""
    if dtype == I32:
        edges = np.add.outer([0, 2**22, 2**23, 2**24, 2**31, 2**32], np.arange(-300, 300))
        values = np.append(edges, sample(rng, 50_000, I32))
        return np.append(values, values + 0.5)
    if is_integer(dtype):
        return np.arange(2 * np.iinfo(dtype).max + 9) / 2
    info = ml_dtypes.finfo(F32 if dtype == F64 else dtype)
    if info.bits == 32:
        powers = np.ldexp(np.float32(1), np.arange(-149, 128))
        ends = [0, info.max, *powers, *np.nextafter(powers, np.float32(0))]
        values = widen(np.append(widen(random_bits(rng, 100_000, F32)), ends))
    else:
        values = widen(every_value(dtype))
    values = np.abs(values[np.isfinite(values)])
    exponents = np.frexp(np.maximum(values, float(info.smallest_normal)))[1]
    return np.append(values, values + np.ldexp(1.0, exponents - info.nmant - 2))


@np.errstate(all="ignore")
def around(points, dtype):
    """The points and their neighbours in `dtype`, with both signs, and the extremes."""
    info = np.finfo(dtype)
    extremes = [np.inf, np.nan, info.max, info.smallest_subnormal, 1e10, 1e19, 1e30]
    points = np.append(points, extremes).astype(dtype)
    neighbours = [np.nextafter(points, info.dtype.type(end)) for end in (-np.inf, np.inf)]
    bits = f"u{info.bits // 8}"
    nan_by_its_last_bit = (np.array([np.inf], dtype).view(bits) + 1).view(dtype)
    values = np.concatenate([points, *neighbours, nan_by_its_last_bit])
    return np.append(values, -values)


def check_cast(x, dtype, saturate=False):
    got, expected = pn.cast(x, dtype, saturate=saturate), narrow(x, dtype, saturate)
    assert_same(got, expected)
    numbers = ~np.isnan(widen(expected))
    assert_same_bits(got[numbers], expected[numbers])  # the sign of a zero, too


@pytest.mark.parametrize(("src", "dst"), [(s, d) for s, ds in FROM_NARROW.items() for d in ds])
def test_every_bit_pattern(src, dst):
    check_cast(every_value(src), dst)


@pytest.mark.parametrize(
    ("src", "dst"), [(s, d) for s in (F32, F64) for d in FLOATS + INTEGERS if s != d]
)
def test_every_rounding_boundary(rng, src, dst):
    check_cast(around(boundaries(rng, dst), src), dst)


@pytest.mark.parametrize("length", [16, 48, 64, 131])
def test_one_subnormal_among_normal_values_stays_in_bfloat16(length):
    check_cast(np.where(np.eye(length), 1e-39, 1.5).astype(F32), BF16)


@pytest.mark.parametrize(
    ("src", "dst"), [*((F32, dst) for dst in FLOATS[1:]), (F64, F32), (F64, E4M3)]
)
def test_saturation_at_every_boundary(rng, src, dst):
    check_cast(around(boundaries(rng, dst), src), dst, saturate=True)


@pytest.mark.parametrize(("src", "dst"), [(BF16, F16), (E5M2, E5M2), (U16, F16)])
def test_saturation_of_every_bit_pattern(src, dst):
    check_cast(every_value(src), dst, saturate=True)


@pytest.mark.parametrize("dst", [F64, F32, BF16, F16, U16, I8])
def test_int32_is_rounded_once_or_clamped(rng, dst):
    ties = boundaries(rng, BF16)
    near = np.add.outer(np.append(ties, -ties), [-1, 0, 1]).ravel()
    check_cast(np.concatenate([narrow(near, I32), sample(rng, 10_000, I32)]), dst)


@pytest.mark.parametrize(
    ("src", "values", "dst", "expected"),
    [
        ("int64", [2**40, -(2**40), 2**24 + 1], I32, [2**31 - 1, -(2**31), 2**24 + 1]),
        ("uint64", [2**64 - 1, 2**53 + 1], "int64", [2**63 - 1, 2**53 + 1]),
        ("uint32", [2**32 - 1, 7], F32, [2**32, 7]),
        ("bool", [True, False], F32, [1, 0]),
        (F64, [1e30, -1e30, np.nan, 2.5], "int64", [2**63 - 1, -(2**63), 0, 2]),
    ],
)
def test_other_integers_and_bool(src, values, dst, expected):
    assert_same(pn.cast(np.array(values, src), dst), np.array(expected, dst))


@pytest.mark.parametrize(("src", "dst"), [(F32, BF16), (F16, F32), (F64, U8)])
def test_every_tail_length_and_a_threaded_size(rng, src, dst):
    for size in [*range(1, 140), 1_000_003]:
        check_cast(sample(rng, size, src), dst)


@pytest.mark.parametrize("dtype", ["bfloat16", ml_dtypes.bfloat16, np.dtype(ml_dtypes.bfloat16)])
def test_dtype_is_a_name_or_a_type(dtype):
    assert_same(pn.cast(np.float32([1.5, -2]), dtype), np.array([1.5, -2], BF16))
