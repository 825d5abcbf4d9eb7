"""`pack_weights`: int8 data, its compensations, and the buffer that holds them."""

import numpy as np
import pytest

import primnorm as pn
from tests.reference.layouts import padded_shape, to_layout
from tests.reference.narrowing import narrow
from tests.support import F32, I8, I32, Scaling, assert_same, sample


@pytest.mark.parametrize("scale_adjust", [1.0, 0.5])
@pytest.mark.parametrize(
    ("letters", "shape", "src", "dst"),
    [
        ("oihw", (20, 10, 3, 3), "oihw", "OIhw4i16o4i"),
        ("oihw", (32, 16, 1, 1), "hwio", "OIhw4i16o4i"),
        ("oihw", (5, 3, 2, 2), "oihw", "hwio"),
        ("oihw", (200, 170, 3, 3), "oihw", "OIhw4i16o4i"),
        ("goihw", (3, 20, 10, 3, 3), "goihw", "gOIhw4i16o4i"),
        ("goihw", (19, 1, 1, 3, 3), "hwiog", "Goihw16g"),
    ],
)
def test_data_and_compensations(rng, letters, shape, src, dst, scale_adjust):
    kept = letters[: letters.index("i")]
    weights = sample(rng, shape)
    scaling = Scaling(rng.uniform(0.01, 0.1, shape[: len(kept)]).astype(F32), 0, kept)
    packed = pn.pack_weights(
        to_layout(weights, letters, src),
        src,
        dst,
        dst_quant=pn.Quant(*scaling),
        scale_adjust=scale_adjust,
    )

    stored = narrow(weights / scaling.broadcast(letters)[0] * scale_adjust, I8)
    totals = np.zeros(padded_shape(shape, letters, dst)[: len(kept)], I32)
    totals[tuple(map(slice, shape[: len(kept)]))] = stored.sum(axis=(-3, -2, -1))
    assert_same(packed.data, to_layout(stored, letters, dst))
    assert_same(packed.s8s8_compensation, -128 * totals)
    assert_same(packed.zero_point_compensation, -totals)
    assert packed.scale_adjust == scale_adjust
    assert_same(pn.reorder(packed.data, packed.layout, letters), stored)


def test_quantized_weights_are_requantized():
    packed = pn.pack_weights(
        np.uint8([[0, 10, 255], [13, 15, 17]]),
        "oi",
        "io",
        src_quant=pn.Quant(0.5, 10),
        dst_quant=pn.Quant(1.0),
    )
    assert_same(packed.data, np.int8([[-5, 2], [0, 2], [122, 4]]))
    assert_same(packed.zero_point_compensation, np.int32([-117, -8]))


def test_scale_adjust_applies_before_rounding_and_clamping():
    packed = pn.pack_weights(np.float32([[2.6, 3, 5, 200, 300]]), "oi", "oi", scale_adjust=0.5)
    assert_same(packed.data, np.int8([[1, 2, 2, 100, 127]]))


def test_the_stored_format_does_not_change():
    packed = pn.pack_weights(np.int8([[1, 2, 3], [-4, -5, -128]]), "oi", "Oi3o")
    data = bytes.fromhex("01fc00 02fb00 038000  000000")
    s8s8 = bytes.fromhex("00fdffff 80440000 00000000")
    zero_point = bytes.fromhex("faffffff 89000000 00000000")
    assert packed.tobytes() == data + s8s8
    assert packed.tobytes(zero_point=True) == data + s8s8 + zero_point
    assert packed.tobytes(s8s8=False, zero_point=True) == data + zero_point
    assert packed.tobytes(s8s8=False) == data
