"""Scales in blocks, of either sign, of 0, and with `keepdims`; `Quant` as a value."""

import pickle

import numpy as np
import pytest

import primnorm as pn
from tests.reference import calibration
from tests.reference.narrowing import dequantize, narrow, quantize
from tests.support import (
    F32,
    I8,
    NormCase,
    PoolCase,
    Scaling,
    assert_refused,
    assert_same,
    sample,
)


def block_scaling(rng, shape, axis, block_size):
    """A Quant, and its arrays for every element."""
    cells = calibration.per_cell(np.add, np.zeros(shape), axis, block_size).shape
    scale = np.float32(rng.uniform(0.01, 0.1, cells) * rng.choice([-1, 0, 1], cells))
    scale.flat[0], arrays = 0, (scale, rng.integers(1, 5, cells))
    expanded = [calibration.expand(a, shape, axis, block_size) for a in arrays]
    return pn.Quant(*arrays, axis, block_size), expanded


@pytest.mark.parametrize(
    ("shape", "axis", "block_size"),
    [
        ((3, 64), None, 32),
        ((5, 96), None, 32),
        ((5, 70), -1, 16),
        ((70, 5), 0, 16),
        ((2, 9, 40), (2, 1), (16, 4)),
        ((300, 260), (0, 1), 128),
        ((4, 5), 1, 1),
        ((4, 5), 1, 100),
    ],
)
def test_blocks(rng, shape, axis, block_size):
    quant, scaling = block_scaling(rng, shape, axis, block_size)
    for x in (sample(rng, shape), np.asfortranarray(sample(rng, shape))):
        q = pn.quantize(x, quant)
        assert_same(q, quantize(x, I8, *scaling, F32))
        spelled_out = {"axis": axis, "block_size": block_size}
        real = pn.dequantize(q, quant.scale, quant.zero_point, **spelled_out)
        assert_same(real, dequantize(q, *scaling, F32))
        assert_same(pn.fake_quantize(x, quant), real)


@pytest.mark.slow
def test_blocks_on_both_sides_of_a_layout_change(rng):
    x = sample(rng, (20, 48), I8)
    (src, first), (dst, second) = (block_scaling(rng, x.shape, *a) for a in ((1, 16), (0, 3)))
    by_letter = pn.Quant(dst.scale, dst.zero_point, "o", 3)
    y = pn.reorder(x, "oi", "Io12i", src_quant=src, dst_quant=by_letter, dtype=I8)
    expected = quantize(dequantize(x, *first, F32), I8, *second, F32)
    assert_same(y, expected.reshape(20, 4, 12).transpose(1, 0, 2))


@pytest.mark.slow
def test_a_zero_scale_hides_even_nan():
    x, quant = np.float32([np.nan, np.inf, 3, 3]), pn.Quant([0, 0, 0, -1], axis=0)
    assert pn.quantize(x, 0.0, 5).tolist() == [5] * 4
    assert pn.quantize(x, quant, dtype="float8_e5m2").tolist() == [0, 0, 0, -3]
    assert pn.dequantize(x, quant).tolist() == [0, 0, 0, -3]


@pytest.mark.slow
@pytest.mark.parametrize("scale", [[-0.5, 0, 0.25], [1e-42, 1e-60, 1e-39]])
def test_any_finite_scale_in_norms_and_pools(rng, scale):
    shape, quant = (2, 3, 9, 20), Scaling(scale, 3, "c")
    q, size = sample(rng, shape, I8), np.reshape(scale, (3, 1, 1))
    for kind in ("max", "avg"):
        case = PoolCase(kind, shape, "nchw", kernel=3, stride=2, padding=1)
        case.check(q, src=quant, dtype="float64")
        case.check(q, src=quant, dst=quant, dtype=I8)
        case.check(np.float32(q * size), dst=quant, dtype=I8)
    case = NormCase("batch", shape, "nchw")
    case.check(q, src=quant, dtype=F32)
    case.check(q, np.float32(scale) * 20, dst=quant, dtype=I8)
    x = np.float32(q * size)
    assert_same(
        pn.quantize(x, scale, axis=1), quantize(x, I8, size, 0, "float64" if scale[1] else F32)
    )


def test_keepdims(rng):
    x = sample(rng, (4, 3, 5))
    scale = abs(x).max(1, keepdims=True) / 127
    expected = quantize(x, I8, scale, 0, F32)
    for axis in (None, (0, 2), (2, 0)):
        assert_same(pn.quantize(x, scale, axis=axis), expected)
        assert_same(pn.quantize(x, scale.astype(float), axis=axis), expected)
    assert_refused(pn.quantize, r"scale, of shape \(4, 1, 5\)", x, scale, axis=0)


@pytest.mark.slow
@pytest.mark.parametrize("through", ["int4", "uint16", "float8_e4m3fn", "float4_e2m1fn"])
@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_fake_quantize(rng, through, dtype):
    x, zero_point = sample(rng, (5, 37), dtype), 2 * ("int" in through)
    arithmetic = dtype if dtype == "float64" else F32
    q = quantize(x, through, 0.3, zero_point, arithmetic)
    assert pn.fake_quantize(x, pn.Quant(0.3, zero_point), through, out=x) is x
    assert_same(x, narrow(dequantize(q, 0.3, zero_point, arithmetic), dtype))


def test_quants_with_equal_contents_are_equal():
    quant = pn.Quant(np.float32([[0.5, 2]]), [[1, 2]], block_size=4)
    same = pn.Quant([[0.5, 2]], np.int64([[1, 2]]), (-1,), (4,))
    assert quant == same == pickle.loads(pickle.dumps(quant))
    assert len({quant, same, pn.Quant(2), pn.Quant([2.0])}) == 2
    assert quant != pn.Quant([[0.5, 2]], [[1, 2]], block_size=8)
    assert quant != pn.Quant([[0.5, 2]], [[1, 3]], block_size=4)
    assert (quant.scale.dtype, same.scale.dtype) == (np.float32, np.float64)
    assert repr(quant).endswith("axis=-1, block_size=4)")


def test_errors_name_the_callers_argument():
    x, scale, out = np.ones((4, 64), F32), np.ones((4, 3)), np.zeros((4, 64), I8)
    wrong = pn.Quant(scale, block_size=32)
    assert_refused(
        pn.quantize, r"^the scale has shape .*\(4, 2\)", x, scale, block_size=32, out=out
    )
    assert_refused(pn.reorder, "scale of dst_quant has shape", x, dst_quant=wrong, out=out)
    assert_refused(pn.layer_norm, "src_quant cannot have a block_size", x, src_quant=wrong)
    assert_refused(pn.quantize, "scale is a Quant", x, wrong, axis=0)
    assert_refused(pn.fake_quantize, "quant must be a Quant", x, 0.5)
    assert_refused(pn.fake_quantize, "dtype must be", x, pn.Quant(1), "bool")
    for block_size in (0, -1, (2, 2), 2.5, 1 << 70):
        assert_refused(pn.Quant, "block_size", scale, block_size=block_size)


def test_an_mx_scale_that_is_nan_spoils_only_its_block():
    scales = np.uint8([[127, 255, 128]]).view("float8_e8m0fnu")
    quant, q = pn.Quant(scales, block_size=32), np.ones((1, 96), "float8_e4m3fn")
    for each in (quant, pickle.loads(pickle.dumps(quant))):
        assert_same(pn.dequantize(q, each), np.float32([[1, np.nan, 2]]).repeat(32, 1))
    assert_refused(pn.quantize, "scale.*finite", np.ones((1, 96), F32), quant)
