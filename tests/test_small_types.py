"""The 2-, 4- and 6-bit types, the other float8s, and their packing."""

import numpy as np
import pytest

import primnorm as pn
from tests.reference import calibration
from tests.reference.narrowing import limits, narrow, quantize, widen
from tests.support import (
    SMALL_FLOATS,
    SMALL_INTEGERS,
    assert_refused,
    assert_same,
    assert_same_bits,
    sample,
    slow_but_for,
)

QUICK = "int4", "float4_e2m1fn"
E8M0 = "float8_e8m0fnu"
PACKED = {"int4": 4, "uint4": 4, "float4_e2m1fn": 4, "int2": 2, "uint2": 2}


def every_code(dtype):
    bits = int(dtype.partition("_")[0][-1])
    return np.arange(1 << bits, dtype=np.uint8).view(dtype)


@pytest.mark.parametrize("dtype", slow_but_for(QUICK, [*SMALL_INTEGERS, *SMALL_FLOATS, E8M0]))
def test_every_code_is_read(dtype):
    codes = np.tile(every_code(dtype), 19)
    assert_same(pn.cast(codes, np.float32), widen(codes).astype(np.float32))


@pytest.mark.parametrize("dtype", slow_but_for(QUICK, SMALL_INTEGERS + SMALL_FLOATS))
@pytest.mark.parametrize(("source", "saturate"), [(np.float32, False), (np.float64, True)])
def test_every_tie_rounds_once(dtype, source, saturate):
    values = np.unique(widen(every_code(dtype)))
    values = values[np.isfinite(values)]
    values = np.r_[values, 2 * values[-1] - values[-2]]
    ties = np.r_[values, (values[1:] + values[:-1]) / 2].astype(source)
    near = [np.nextafter(ties, source(end)) for end in (-np.inf, np.inf)]
    x = np.concatenate([ties, *near, np.array([np.inf, 1e30, 1e-30], source)])
    x = np.concatenate([x, -x, [source("nan")]])
    assert_same_bits(pn.cast(x, dtype, saturate=saturate), narrow(x, dtype, saturate))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", SMALL_INTEGERS + SMALL_FLOATS)
def test_either_side_of_a_reorder(rng, dtype):
    x, zero_point = sample(rng, (3, 37, 5)), int(dtype in SMALL_INTEGERS)
    expected = quantize(x, dtype, 0.5, zero_point, np.float32)
    q = pn.reorder(x, "ncw", "nwc", dst_quant=pn.Quant(0.5, zero_point), dtype=dtype)
    assert_same_bits(q, expected.transpose(0, 2, 1))
    assert_same_bits(pn.transpose(q, (0, 2, 1)), expected)
    assert_same(pn.dequantize(q, 0.5, zero_point), np.float32((widen(q) - zero_point) / 2))
    assert_same(pn.cast(q, np.int16), narrow(q, np.int16))
    integers = sample(rng, 99, np.int8)
    assert_same_bits(pn.cast(integers, dtype), narrow(integers, dtype))


def test_spare_bits_are_ignored():
    assert pn.cast(np.uint8([0xFF, 0x17]).view("int4"), np.float32).tolist() == [-1, 7]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int4", "float8_e4m3fnuz"])
def test_norms_and_pools_read_them_as_float32_and_can_write_them(rng, dtype):
    x = sample(rng, (2, 3, 40), dtype)
    wide = x.astype(np.float32)
    assert_same_bits(pn.layer_norm(x), pn.layer_norm(wide))
    assert_same_bits(pn.max_pool(x, (2,)), pn.max_pool(wide, (2,)))
    assert_same(pn.max_pool(wide, (2,), dtype=dtype), pn.max_pool(wide, (2,)).astype(dtype))
    assert pn.reorder(x, src_quant=pn.Quant(2)).dtype == np.float32


def test_e8m0_is_only_read_and_moved():
    x = np.arange(6, dtype=np.uint8).view(E8M0).reshape(2, 3)
    assert_same_bits(pn.transpose(x), x.T)
    assert_refused(pn.cast, "dtype cannot be float8_e8m0fnu", np.ones(3), E8M0)
    assert_refused(pn.layer_norm, "out cannot be float8_e8m0fnu", np.ones((2, 3)), out=x)
    assert_refused(pn.quantize, "dtype cannot be", x, 2.0, dtype=E8M0)


@pytest.mark.parametrize("dtype", SMALL_INTEGERS)
def test_a_zero_point_must_fit(dtype):
    low, high = limits(dtype)
    assert_refused(
        pn.quantize, f"zero_point must be from {low} to {high}", [1.0], 1, high + 1, dtype=dtype
    )


@pytest.mark.parametrize("dtype", slow_but_for(QUICK, PACKED))
def test_packing_and_unpacking(rng, dtype):
    for shape in [(), (0, 3), (1,), (3, 5), (2, 64), (7, 73), (1001, 1003)]:
        q = sample(rng, shape, dtype)
        data = pn.pack_bits(q)
        assert_same_bits(data, calibration.pack_bits(q, PACKED[dtype]))
        assert_same_bits(pn.unpack_bits(data, dtype, shape), q)
    assert_same_bits(pn.unpack_bits(data.tobytes(), dtype, q.size), q.ravel())


@pytest.mark.slow
def test_packing_is_in_c_order_whatever_the_strides(rng):
    q = sample(rng, (33, 70), "int4")
    for view in (q.T, q[::2, ::-3], np.broadcast_to(q[0], (3, 70))):
        assert_same_bits(pn.pack_bits(view), calibration.pack_bits(view, 4))
    spaced = np.repeat(pn.pack_bits(q), 2)[::2]
    assert_same_bits(pn.unpack_bits(spaced, "int4", q.shape), q)


def test_bad_packing():
    data = np.zeros(3, np.uint8)
    assert_refused(pn.pack_bits, "dtype of q must be one of .*int4.*got int8", np.int8([1]))
    assert_refused(pn.unpack_bits, "data has 3 bytes.*takes 4", data, "int4", 7)
    assert_refused(pn.unpack_bits, "dtype must be one of .*int4", data, "float6_e2m3fn", 4)
    assert_refused(pn.unpack_bits, "data must be bytes", data.view(np.int8), "int4", 6)
    assert_refused(pn.unpack_bits, "shape must be a shape", data, "int4", (-1, 2))


@pytest.mark.parametrize("dtype", ["int4", "uint2"])
@pytest.mark.parametrize("shape", [(5,), (3, 8), (2, 3, 131), (3, 70_001), (4, 0), (0, 3)], ids=str)
def test_packing_each_row(rng, shape, dtype):
    q, per_byte = sample(rng, shape, dtype), 8 // int(dtype[-1])
    data = pn.pack_bits(q, axis=-1)
    assert data.shape == (*shape[:-1], -(-shape[-1] // per_byte))
    for row in np.ndindex(shape[:-1]):
        assert_same_bits(data[row], pn.pack_bits(q[row]))
    assert_same_bits(pn.unpack_bits(data, dtype, shape, axis=len(shape) - 1), q)


def test_only_rows_are_packed():
    q = np.zeros((2, 3), "int4")
    assert_refused(pn.pack_bits, "axis must be None or the last", q, 0)
    assert_refused(pn.unpack_bits, "takes 4", pn.pack_bits(q), "int4", (2, 3), -1)
