"""A `Quant` means the same wherever it is used, and computed scales hide no bad value."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import primnorm as pn
from tests.support import E4M3, F16, F32, I8, U8, assert_refused, assert_same, sample, slow_but_for

RULES = {
    "symmetric": {},
    "asymmetric": {"dtype": U8, "symmetric": False},
    "full range": {"dtype": "int4", "full_range": True},
    "mx": {"dtype": "float4_e2m1fn", "scale_dtype": "float8_e8m0fnu"},
}


@pytest.mark.parametrize("rule", slow_but_for(["symmetric"], RULES))
def test_a_row_with_a_nan_reads_back_as_nan(rng, rule):
    x, options = sample(rng, (3, 40)), RULES[rule] | {"axis": 0}
    x[1, 7] = np.nan
    q, quant = pn.dynamic_quantize(x, **options)
    assert_same(pn.quantize(x, quant), q)
    saved = pn.Quant(quant.scale, quant.zero_point, axis=0)
    for each in quant, pickle.loads(pickle.dumps(quant)), saved:
        assert np.isnan(pn.dequantize(q, each)).sum(1).tolist() == [0, 40, 0]
    assert np.isnan(pn.fake_quantize(x, quant)[1]).all()
    assert pn.calibrate(x, skip_nan=True, **options) == pn.calibrate(np.nan_to_num(x), **options)
    assert_refused(pn.quantize, "scale must be finite", x, quant.scale, axis=0)


def test_a_norm_with_dynamic_scales_shows_a_nan():
    x = np.float32([[1, 2], [np.nan, 1], [np.inf, 1]])
    y = pn.dequantize(*pn.rms_norm(x, dst_quant="dynamic", dtype=I8))
    assert np.isnan(y).all(1).tolist() == [False, True, True]


def test_four_bit_scales_give_four_bits(rng):
    w = sample(rng, (4, 8))
    q = pn.quantize(w, pn.calibrate(w, "int4"))
    assert_same(q, pn.dynamic_quantize(w, "int4")[0])
    assert pn.pack_bits(q).size == 16


def test_a_wider_type_gets_the_codes_of_the_quant():
    x, quant = np.float32([[-29, 29]]), pn.Quant(1.0, dtype="int4")
    for call in (
        lambda **result: pn.quantize(x, quant, **result),
        lambda **result: pn.reorder(x, dst_quant=quant, **result),
        lambda **result: pn.apply(x, (), dst_quant=quant, **result),
        lambda **result: pn.max_pool(x, 1, layout="hw", dst_quant=quant, **result),
        lambda **result: pn.layer_norm(x, [21, 21], dst_quant=quant, **result),
    ):
        assert call(dtype=I8).tolist() == call(out=np.zeros((1, 2), I8)).tolist() == [[-8, 7]]
    assert pn.quantize(x, pn.Quant(1.0, 3, dtype="uint4"), dtype=U8).tolist() == [[0, 15]]
    shifted = pn.Quant(1.0, 3, dtype="uint4")
    held = pn.quantize(x, shifted, dtype=F32)
    assert pn.dequantize(held, shifted).tolist() == [[-3, 12]]
    assert pn.avg_pool(held, (1, 2), layout="hw", src_quant=shifted) == 4.5
    assert pn.max_pool(held, (1, 2), layout="hw", src_quant=shifted) == 12
    assert pn.fake_quantize(x, quant, I8).tolist() == [[-8, 7]]


def test_a_type_that_does_not_hold_the_codes_is_refused(rng):
    w = sample(rng, (4, 8))
    (codes, fp8), out = pn.dynamic_quantize(w, E4M3), np.ones(w.shape, I8)
    assert_refused(pn.fake_quantize, "int4, which cannot hold the int8", w, pn.calibrate(w), "int4")
    assert_refused(pn.quantize, "cannot hold", w, fp8, out=out)
    assert_refused(pn.layer_norm, "cannot hold", w, dst_quant=fp8, out=out)
    assert_refused(pn.dequantize, "dtype of q is uint8", codes.view(U8), fp8)
    assert_refused(pn.layer_norm, "dtype of x is uint8", codes.view(U8), src_quant=fp8)
    assert_same(pn.dequantize(codes.astype(F16), fp8), pn.dequantize(codes, fp8))


def test_the_zero_point_of_a_quant_names_the_type_too():
    quant = pn.Quant(1.0, np.uint8(0))
    for each in quant, pickle.loads(pickle.dumps(quant)):
        assert_same(pn.quantize([200], each), np.uint8([200]))
        assert_same(pn.reorder([200], dst_quant=each), np.uint8([200]))
        assert pn.fake_quantize([200.0], each) == 200
    assert pn.quantize([200], 1.0, 0).dtype == I8
    assert pn.quantize([200], 1.0, np.uint8(0)).dtype == U8


def test_equal_quants_do_the_same():
    assert pn.Quant(0.5) != pn.Quant(0.5, dtype="int4") == pn.Quant(0.5, dtype="int4")
    assert pn.Quant(0.5, np.uint8(3)) != pn.Quant(0.5, 3) == pn.Quant(0.5, np.int8(3))


@pytest.mark.parametrize("axis", [None, 0])
def test_a_pickled_scale_keeps_its_type(rng, axis):
    quant = pn.calibrate(sample(rng, (4, 8)), axis=axis)
    assert_same(pickle.loads(pickle.dumps(quant)).scale, quant.scale)
    assert quant.scale.dtype == F32


def test_fake_quantized_integers_are_floats():
    assert_same(pn.fake_quantize(np.arange(5), pn.Quant(1.5)), np.array([0, 1.5, 1.5, 3, 4.5]))


def test_a_scale_that_is_too_large_for_its_type_is_refused():
    x, options = np.float32([[1, 2], [6000, 3000]]), {"scale_dtype": E4M3, "axis": 0}
    out = np.ones(x.shape, "float4_e2m1fn")
    for _ in range(2):
        assert_refused(pn.calibrate, "too large for scale_dtype", x, out.dtype, **options)
        assert_refused(pn.dynamic_quantize, "too large", x, out.dtype, out=out, **options)
    q, quant = pn.dynamic_quantize(x / 4, out.dtype, out=out, **options)
    assert_allclose(pn.dequantize(q, quant), x / 4, 0.1)


def test_a_subnormal_scale_is_rounded_up():
    q, quant = pn.dynamic_quantize(np.float32([1.1e-5]), scale_dtype=F16)
    assert quant.scale == 2.0**-23
    assert_allclose(pn.dequantize(q, quant), 1.1e-5, 0.01)
