"""Computed scales: `calibrate`, `dynamic_quantize`, the norms' `"dynamic"`, and `extrema`."""

import contextlib
import pickle

import numpy as np
import pytest

import primnorm as pn
from tests.reference.narrowing import widen
from tests.safety import pages
from tests.safety.calls import Call
from tests.support import (
    BF16,
    F32,
    F64,
    I8,
    assert_refused,
    assert_same,
    assert_same_bits,
    assert_same_for_any_thread_count,
    sample,
)

slow = pytest.mark.slow


def rough(rng, shape, dtype=F32):
    """With values that are not finite, and a stretch of zeros."""
    x = sample(rng, shape) * np.float32(rng.choice([1e-3, 1, 40]))
    x.flat[: x.size // 4] = 0
    x.flat[rng.integers(x.size, size=3)] = np.inf, -np.inf, np.nan
    return x.astype(dtype)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((37, 100), {"axis": 0}),
        ((5, 70), {"block_size": 32}),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                ((), {}),
                ((100_003,), {}),
                ((3, 70_000), {"axis": 0}),
                ((700, 130), {"axis": 1}),
                ((90, 101, 3), {"axis": -1}),
                ((4, 5, 6, 40), {"axis": (3, 1)}),
                ((4, 5, 6, 7), {"axis": 1}),
                ((6, 40), {"axis": (0, 1)}),
                ((70, 50), {"axis": 0, "block_size": 16}),
                ((300, 260), {"axis": (0, 1), "block_size": 128}),
                ((3, 5), {"block_size": 8}),
            ]
        ),
    ],
    ids=str,
)
def test_every_granularity(rng, shape, options):
    x = rough(rng, shape)
    Call("calibrate", {"x": x, **options}).check()
    Call("dynamic_quantize", {"x": x, **options}).check()
    Call("dynamic_quantize", {"x": x, "skip_nan": True, **options}).check()


@slow
@pytest.mark.parametrize(
    ("source", "options"),
    [
        (F32, {"dtype": "uint8", "symmetric": False}),
        (BF16, {"dtype": "int4", "symmetric": False, "scale_dtype": "float16"}),
        (F64, {"dtype": "uint32", "symmetric": False}),
        (F64, {"dtype": "float8_e4m3fn", "scale_dtype": "float8_e8m0fnu"}),
        (F32, {"dtype": "float4_e2m1fn", "scale_dtype": "float8_e8m0fnu"}),
        (F32, {"dtype": "float4_e2m1fn", "scale_dtype": "float8_e4m3fn"}),
        ("float16", {"dtype": "int2"}),
    ],
    ids=str,
)
def test_every_rule(rng, source, options):
    x = rough(rng, (9, 64), source)
    Call("dynamic_quantize", {"x": x, "block_size": 16, **options}).check()
    q, quant = pn.dynamic_quantize(x, block_size=16, **options)
    assert quant == pn.calibrate(x, block_size=16, **options)
    assert_same_bits(q, pn.quantize(x, quant, dtype=options["dtype"]))


@slow
def test_ranges_at_the_ends_of_float32():
    x = np.float32([[-3e38, 3e38], [1e-45, 0], [1e-38, -2e-38]])
    q, quant = pn.dynamic_quantize(x, "uint8", axis=0, symmetric=False)
    np.testing.assert_allclose(quant.scale, [6e38 / 255, 2.0**-149, 3e-38 / 255], rtol=1e-4)
    assert q[[1, 2]].tolist() == [[1, 0], [255, 0]]
    mx = pn.calibrate(x, "float8_e5m2", axis=0, scale_dtype="float8_e8m0fnu")
    assert np.log2(mx.scale).tolist() == [112, -127, -127]


@slow
def test_other_memory_orders(rng):
    x = rough(rng, (130, 160))
    for view in (x.T, x[::2, ::-3]):
        for options in ({"axis": 0}, {"block_size": 16}):
            call = Call("dynamic_quantize", {"x": view, **options})
            call.but(out=np.zeros(view.shape, I8)).assert_gives(call.check())


def test_empty_arrays():
    q, quant = pn.dynamic_quantize(np.ones((3, 0), F32), "uint8", axis=0, symmetric=False)
    assert (q.shape, quant.scale.tolist(), quant.zero_point.tolist()) == ((3, 0), [1] * 3, [0] * 3)
    assert pn.calibrate(np.ones((0, 64)), block_size=32).scale.shape == (0, 2)
    assert pn.extrema(np.ones((0, 3)), 1)[0].shape == (0,)
    assert pn.rms_norm(np.ones((0, 8)), dst_quant="dynamic", dtype=I8)[1].scale.shape == (0,)
    assert_refused(pn.extrema, "no values along axis=0", np.ones((0, 3)), 0)


def test_one_row_keeps_its_axis():
    q, quant = pn.dynamic_quantize(np.full((1, 40), 127, F32), axis=0)
    assert quant.scale.shape == (1,)
    assert (pn.dequantize(q, quant) == 127).all()


@slow
@pytest.mark.parametrize("options", [{}, {"axis": 0}, {"axis": 1}, {"block_size": 32}], ids=str)
def test_the_same_bits_for_any_thread_count(rng, options):
    call = Call("dynamic_quantize", {"x": rough(rng, (600, 1024)), **options})
    assert_same_for_any_thread_count(call.check)


def test_bad_calibration():
    x, out = np.ones((2, 8), F32), np.zeros((2, 8), I8)
    assert_refused(pn.calibrate, "uint8 is unsigned", x, "uint8")
    assert_refused(pn.calibrate, "symmetric=False needs an integer", x, "float16", symmetric=False)
    assert_refused(pn.calibrate, "scale_dtype must be a float", x, scale_dtype="int8")
    assert_refused(pn.calibrate, "scale_dtype must be one of", x, scale_dtype="float9")
    assert_refused(pn.calibrate, "symmetric=True", x, symmetric=False, scale_dtype="float8_e8m0fnu")
    assert_refused(pn.calibrate, "dtype", x, None)
    assert_refused(pn.dynamic_quantize, "axis", x, axis=2, out=out)
    assert_refused(pn.dynamic_quantize, "block_size", x, block_size=0, out=out)
    assert_refused(pn.dynamic_quantize, "out has dtype int8", x, "int4", out=out)
    assert_refused(pn.rms_norm, "dst_quant needs dtype", x, dst_quant="dynamic")
    assert_refused(pn.rms_norm, "unsigned", x, dst_quant="dynamic", dtype="uint8")
    assert_refused(pn.rms_norm, "dst_quant must be", x, dst_quant="static", out=out)
    assert_refused(pn.batch_norm, "layer or RMS norm", x, dst_quant="dynamic", out=out)


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("rms_norm", (37, 100), {}),
        pytest.param("layer_norm", (3, 5, 64), {"post_ops": "gelu"}, marks=slow),
        pytest.param("layer_norm", (2, 70_000), {"return_stats": True}, marks=slow),
        pytest.param("layer_norm", (50, 3, 40), {"axis": 0}, marks=slow),
        pytest.param("add_rms_norm", (9, 33), {"return_stats": True}, marks=slow),
        pytest.param("add_layer_norm", (40,), {}, marks=slow),
    ],
    ids=str,
)
def test_dynamic_norms_equal_their_two_calls(rng, name, shape, options):
    function, axis = getattr(pn, name), options.get("axis", -1) % len(shape)
    inputs = [sample(rng, shape) for _ in range(1 + name.startswith("add"))]
    inputs.append(sample(rng, shape[axis]))
    plain = function(*inputs, **options)
    y, *others = plain if isinstance(plain, tuple) else [plain]
    kept = tuple(a for a in range(len(shape)) if a != axis) or None
    expected, expected_quant = pn.dynamic_quantize(y, axis=kept)
    for machine in (contextlib.nullcontext(), pages.planning_for("64 cores")):
        with machine:
            q, *rest, quant = function(*inputs, **options, dst_quant="dynamic", dtype=I8)
        assert list(map(type, rest)) == list(map(type, others))
        np.testing.assert_allclose(quant.scale, expected_quant.scale, rtol=1e-6)
        assert abs(widen(q) - expected).max() <= 1 and (q != expected).mean() < 1e-3
        np.testing.assert_allclose(pn.dequantize(q, quant), y, atol=0.51 * quant.scale.max())


@pytest.mark.parametrize(
    "dtype",
    [F32, *(pytest.param(t, marks=slow) for t in (BF16, "uint8", "int64", "int4", "bool", ">f8"))],
)
def test_extrema(rng, dtype):
    x = sample(rng, (19, 50, 3), dtype if "int" in dtype else F32).astype(dtype)
    if dtype in (F32, BF16, ">f8"):
        x[3, 4, 1], x[18, 49, 2] = np.nan, -np.inf
    comparable = x if x.dtype.kind in "iub" else widen(x)
    for axis in (None, (1, 2)) if dtype == F32 else (None, 0, (0, 1), (1, 2)):
        for got, expected in zip(pn.extrema(x, axis), (np.min, np.max), strict=True):
            assert_same(got, np.asarray(expected(comparable, axis)).astype(got.dtype))
            assert got.dtype.name == x.dtype.name


@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_extrema_skipping_nan(rng, axis):
    x = np.where(rng.random((40, 70)) < 0.3, np.nan, sample(rng, (40, 70)))
    x[3], x[:, 5], x[4, 6:], x[4, :5] = np.nan, np.nan, np.inf, np.nan
    np.testing.assert_array_equal(
        pn.extrema(x, axis, skip_nan=True), [np.nanmin(x, axis), np.nanmax(x, axis)]
    )
    assert np.isnan(pn.extrema(x[3], skip_nan=True)).all()
    assert pn.extrema(np.int8([3, -7]), skip_nan=True) == (-7, 3)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((9, 70), {"block_size": 32, "dtype": "int4"}),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                ((), {}),
                ((300, 700), {}),
                ((37, 100), {"axis": 0, "scale_dtype": "float16"}),
                ((700, 130), {"axis": 1, "dtype": "int2"}),
                ((90, 101, 3), {"axis": -1}),
                ((4, 5, 6, 7), {"axis": 1}),
                ((70, 50), {"axis": (0, 1), "block_size": 16}),
            ]
        ),
    ],
    ids=str,
)
def test_full_range_follows_the_first_of_equal_magnitudes(rng, shape, options):
    for x in rough(rng, shape), np.array(rng.integers(-3, 4, shape), F32):
        for data in x, np.asarray(x, order="F"):
            Call("dynamic_quantize", {"x": data, "full_range": True} | options).check()


def test_full_range_uses_the_lowest_code():
    q, quant = pn.dynamic_quantize([[1.0, 4, -4], [-4, 4, 1]], "int4", axis=0, full_range=True)
    assert (q.tolist(), quant.scale.tolist()) == ([[-2, -8, 7], [-8, 7, 2]], [-0.5, 0.5])
    for options in (
        {"dtype": "float8_e5m2"},
        {"symmetric": False},
        {"scale_dtype": "float8_e8m0fnu"},
    ):
        assert_refused(pn.calibrate, "full_range", [1.0], full_range=True, **options)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "uint8", "int4", "uint2"])
def test_a_quant_remembers_its_type(rng, dtype):
    x = sample(rng, (4, 40))
    quant = pn.calibrate(x / 2, dtype, axis=0, symmetric=not dtype.startswith("u"))
    assert quant.dtype == dtype == pickle.loads(pickle.dumps(quant)).dtype
    assert f"dtype='{dtype}'" in repr(quant)
    codes = pn.quantize(x, quant, dtype=dtype)
    held = codes.astype(F32 if "float" in dtype else "int16")
    assert_same_bits(pn.quantize(x, quant), codes)
    assert_same_bits(pn.quantize(x, quant, out=np.zeros_like(held)), held)
    assert_same_bits(pn.fake_quantize(x, quant), pn.dequantize(codes, quant))
    assert_same_bits(pn.reorder(x, dst_quant=quant), codes)
    assert pn.layer_norm(x, dst_quant=quant).dtype == dtype
    bare = pn.Quant(quant.scale, quant.zero_point, axis=0)
    assert bare.dtype is None
    assert bare != quant == pn.Quant(bare.scale, bare.zero_point, 0, dtype=dtype)


def test_computed_and_bad_types_of_a_quant():
    x = np.ones((2, 8), F32)
    assert pn.dynamic_quantize(x, None, out=np.zeros((2, 8), I8))[1].dtype == I8
    assert pn.rms_norm(x, dst_quant="dynamic", dtype=I8)[1].dtype == I8
    for dtype in bool, "complex64", "float8_e8m0fnu":
        assert_refused(pn.Quant, "dtype", 1.0, dtype=dtype)
