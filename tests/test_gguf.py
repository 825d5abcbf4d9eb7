"""`primnorm.gguf` has the bytes and values of the `gguf` package."""

import numpy as np
import pytest

import primnorm as pn
import primnorm.gguf as png
from primnorm._gguf.operations import encoding
from tests.safety.isolation import python
from tests.support import (
    assert_refused,
    assert_same,
    assert_same_bits,
    assert_same_for_any_thread_count,
    missing_peer,
    need,
    random_bits,
    sample,
    slow_but_for,
)

WRITTEN = "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "MXFP4"
# With the relative error that llama.cpp has on normal data.
SEARCHED = {"Q2_K": 0.297, "Q3_K": 0.151, "Q4_K": 0.0714, "Q5_K": 0.0361, "Q6_K": 0.0177}
SEARCHED |= {"IQ4_NL": 0.0761, "IQ4_XS": 0.0767}
READ = *WRITTEN, *SEARCHED
each_searched = pytest.mark.parametrize("name", slow_but_for(["Q4_K", "Q6_K", "IQ4_XS"], SEARCHED))
each_k = pytest.mark.parametrize(
    "name", slow_but_for(["Q2_K", "Q4_K", "Q6_K"], [name for name in SEARCHED if "K" in name])
)
each_format = pytest.mark.parametrize("name", slow_but_for([*WRITTEN, "Q4_K"], READ))


@pytest.fixture
def gguf():
    with np.errstate(all="ignore"):
        yield need("gguf")


def hard_blocks(rng):
    """Every magnitude, ties of rounding and of the largest value, and zeros."""
    magnitudes = np.float32(2) ** rng.integers(-120, 120, (400, 1), np.int8).astype(np.float32)
    ties = np.float32(rng.integers(-16, 17, (400, 32)) / 4)
    halves = np.float32(np.c_[np.full(200, 127), rng.integers(-254, 255, (200, 31)) / 2])
    powers = np.float32(2) ** np.arange(-100, 100, dtype=np.float32)[:, None]
    under_powers = np.nextafter(powers, 0, dtype=np.float32) * np.linspace(-1, 1, 32, dtype="f")
    plain = sample(rng, (400, 32))
    flat = np.float32([[0], [1.5], [-1e-42]]).repeat(32, 1)
    return np.vstack(
        [plain, plain * magnitudes, ties, halves, np.nextafter(halves, 0), under_powers, flat]
    )


@pytest.mark.parametrize("name", WRITTEN)
def test_the_bytes_of_the_package(rng, gguf, name):
    x, qtype = hard_blocks(rng), gguf.GGMLQuantizationType[name]
    ours, theirs = png.quantize(x, qtype), gguf.quantize(x, qtype)
    # The package lets a float16 scale overflow, and an exponent under 0 wrap around.
    is_sound = np.isfinite(gguf.dequantize(theirs, qtype)).all(1)
    if name == "MXFP4":
        is_sound &= (abs(x).max(1) >= 2.0**-125) | ~x.any(1)
    assert is_sound[(abs(x).max(1) > 1e-36) & (abs(x).max(1) < 65504)].all()
    assert_same_bits(ours[is_sound], theirs[is_sound])


@pytest.mark.parametrize("name", READ)
def test_the_values_of_the_package_on_random_bytes(rng, gguf, name):
    qtype = gguf.GGMLQuantizationType[name]
    data = random_bits(rng, (3, 50, 7 * gguf.GGML_QUANT_SIZES[qtype][1]), np.uint8)
    got, expected = png.dequantize(data, name.lower()), gguf.dequantize(data, qtype)
    assert_same(got, expected)
    assert_same_bits(got[got == got], expected[got == got])


@pytest.mark.slow
def test_every_matrix_of_a_model(gguf):
    path = need("huggingface_hub").hf_hub_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors"
    )
    matrices = [w for w in need("safetensors.numpy").load_file(path).values() if w.ndim == 2]
    assert len(matrices) == 211
    for name in WRITTEN:
        qtype = gguf.GGMLQuantizationType[name]
        for w in matrices:
            data = png.quantize(w, name)
            assert np.array_equal(data, gguf.quantize(w.astype(np.float32), qtype))
            assert np.array_equal(png.dequantize(data, name), gguf.dequantize(data, qtype))


@pytest.mark.slow
def test_other_dtypes_strides_and_out(rng):
    x = sample(rng, (64, 96), np.float16)
    data = png.quantize(x.astype(np.float32), "Q4_1")
    assert_same_bits(png.quantize(np.asfortranarray(x), "Q4_1"), data)
    out = np.zeros((64, 120), np.uint8)
    assert_same_bits(png.quantize(x[::-1], "Q4_1", out=out[::-1, ::2]), data[::-1])
    values = png.dequantize(data, "Q4_1")
    assert_same_bits(
        png.dequantize(out[:, ::2], "Q4_1", dtype="bfloat16"), pn.cast(values, "bfloat16")
    )
    assert_same_bits(png.dequantize(data.tobytes(), "Q4_1"), values.ravel())
    memory = np.zeros((64, 96), np.float32)
    memory.view(np.uint8)[:, :60] = data
    assert_same_bits(png.dequantize(memory.view(np.uint8)[:, :60], "Q4_1", out=memory), values)


def read_back(x, name, **options):
    return png.dequantize(png.quantize(x, name, **options), name)


@each_format
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_what_is_not_finite_spoils_its_block_or_is_refused(name, bad):
    x = np.ones((67, 512), np.float32)
    length = 256 if name.endswith(("K", "XS")) else 32
    out = np.zeros_like(png.quantize(x, name))
    for place in (0, 0), (31, 263), (66, 511):
        x[place] = bad
        if name == "MXFP4":
            assert_refused(png.quantize, "x must be finite.*MXFP4", x, name)
            assert_refused(png.quantize, "x must be finite", x, name, out=out)
        else:
            is_spoilt = (x != 1).reshape(-1, length).any(1).repeat(length)
            assert_same(np.isnan(read_back(x, name)).ravel(), is_spoilt)
        x[place] = 1


def test_only_the_values_of_a_view_must_be_finite_in_float32():
    x = np.full((3, 5, 64), np.nan)[::-1, 1:, :32]
    x[...] = 1
    out = png.quantize(x, "MXFP4")
    assert (png.dequantize(png.quantize(x, "MXFP4", out=out), "MXFP4") == 1).all()
    x[-1, -1, -1] = 1e300
    assert_refused(png.quantize, "finite in float32", x, "MXFP4", out=out)


def test_a_prepared_call_compiles_nothing_for_out():
    x, out = np.ones((3, 64), np.float32), np.empty((3, 34), np.uint8)
    without, given = (encoding("MXFP4").plan((x, each, None)) for each in (None, out))
    assert len(without.phases) == 1
    prepared = {stage.spec for stage in (*without.companions, *without.phases[0].stages)}
    assert {stage.spec for phase in given.phases for stage in phase.stages} == prepared


def blocks_of_every_magnitude(rng):
    shapes = [rng.uniform(-1, 1, 256), rng.uniform(0.5, 1, 256), np.ones(256), np.eye(256)[7]]
    shapes.append(rng.integers(-1, 2, 256))
    sizes = [*2.0 ** np.arange(-149, 128), 1e6, 65519, 65520, np.finfo(np.float32).max]
    return np.float32([sign * n * shape for n in sizes for shape in shapes for sign in (1, -1)])


@each_format
def test_any_finite_value_reads_back_finite_and_no_worse_than_zero(rng, name):
    x = blocks_of_every_magnitude(rng)
    for options in [{}, {"importance": np.ones(256, np.float32)}][: 1 + (name in SEARCHED)]:
        back = np.float64(read_back(x, name, **options))
        assert np.isfinite(back).all()
        # But for a few steps of the smallest float16: not every block has a level of 0.
        bound = np.linalg.norm(np.float64(x), axis=1) * (1 + 1e-6) + 2.0**-16
        assert (np.linalg.norm(back - x, axis=1) <= bound).all()
        is_huge = abs(x).max(1) >= 1e6
        assert (abs(back[is_huge]).max(1) >= 65504).all()


@each_format
def test_llama_cpp_accepts_blocks_of_every_magnitude(rng, gguf, name):
    from bench import llama_cpp

    if not llama_cpp.is_installed():
        missing_peer("GGML_LIB is not set")
    assert llama_cpp.is_valid(png.quantize(blocks_of_every_magnitude(rng), name), name)


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("Q8_0", 1e9, 127 * 65504),
        ("Q4_0", 1e6, 8 * 65504),
        ("Q5_0", -1e9, -16 * 65504),
        ("Q4_1", 1e6, 15 * 65504),
        ("Q5_1", -1e6, -65504),
        ("MXFP4", np.finfo(np.float32).max, 6 * 2.0**125),
        ("MXFP4", 2.0**-126, 2.0**-126),
        ("MXFP4", 2.0**-128, 2.0**-128),
    ],
)
def test_the_ends_of_a_range(name, value, expected):
    x = np.zeros(32, np.float32)
    x[5] = value
    assert read_back(x, name)[5] == expected


def test_the_exponent_of_tiny_mxfp4_blocks_is_the_lowest():
    x = np.float32(2.0 ** np.arange(-149, -124))[:, None].repeat(32, 1)
    assert not png.quantize(x, "MXFP4")[:, 0].any()


def relative_errors(rng, x, name):
    """Without an importance, and with one."""
    x, importance = np.float32(x), np.float32(rng.lognormal(0, 1, x.shape[-1]))
    backs = (read_back(x, name, importance=each) for each in (None, importance))
    return np.array([np.linalg.norm(back - x) / np.linalg.norm(x) for back in backs])


@each_k
def test_weights_with_one_step_lose_only_the_rounding_of_scales(rng, name):
    half, shape = 2 ** (int(name[1]) - 1), (8, 512)
    ternary = rng.integers(-1, 2, shape)
    grids = [ternary, ternary * (rng.random(shape) < 0.2), abs(ternary), 2 * abs(ternary) - 1]
    grids += [rng.integers(-half, half, shape), rng.integers(1 - half, half, shape)]
    grids.append(rng.integers(-2, 2, shape) + 0.5)
    for grid in grids:
        assert relative_errors(rng, grid / 64, name).max() < 1e-4
        assert relative_errors(rng, grid * 0.0137, name).max() < 1e-3


@each_k
def test_dequantized_blocks_keep_their_values(rng, name):
    x = read_back(rng.standard_normal((16, 512), np.float32) * 0.02, name)
    assert relative_errors(rng, x, name).max() < SEARCHED[name] / 4


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_four_bits_with_a_step_for_each_group(rng, dtype):
    """llama.cpp loses 6 to 7% of these."""
    groups = rng.standard_normal((64, 128))
    steps = abs(groups).max(1, keepdims=True) / 7
    x = pn.cast(np.rint(groups / steps) * steps * 0.02, dtype).reshape(-1, 512)
    assert relative_errors(rng, x, "Q4_K").max() < 0.012


def test_a_lattice_with_noise_or_an_outlier(rng):
    x = rng.integers(-1, 2, (16, 512)) / 64
    assert relative_errors(rng, x + rng.normal(0, 1e-4, x.shape), "Q4_K").max() < 0.009
    x[:, ::256] = rng.normal(0, 0.04, (16, 2))
    assert relative_errors(rng, x, "Q4_K").max() < 0.012


@each_k
def test_a_lattice_leaves_other_blocks_alone(rng, name):
    x = sample(rng, (40, 256))
    x[1::4] = np.rint(x[1::4] * 8) / 8 + rng.normal(0, 0.02, (10, 256))
    expected = png.quantize(x, name)
    x[::2] = np.sign(x[::2])
    assert_same_bits(png.quantize(x, name)[1::2], expected[1::2])


def squared_errors(gguf, x, name, **options):
    data = png.quantize(x, name, **options)
    return np.square(gguf.dequantize(data, gguf.GGMLQuantizationType[name]) - np.float64(x))


@each_searched
def test_a_search_loses_less_than_llama_cpp(rng, gguf, name):
    x = rng.standard_normal((101, 768), np.float32) * 0.02
    assert np.sqrt(squared_errors(gguf, x, name).sum() / np.square(x).sum()) < SEARCHED[name]


@each_searched
def test_importance_moves_the_error_to_other_columns(rng, gguf, name):
    x, importance = sample(rng, (50, 768)), np.where(rng.random(768) < 0.1, 50.0, 1.0)
    plain, weighted = (
        squared_errors(gguf, x, name, importance=each) for each in (None, importance)
    )
    assert (weighted @ importance).sum() < 0.9 * (plain @ importance).sum()
    for same in np.zeros(768), np.full(768, 1e30), np.full(768, 1e-30):
        assert squared_errors(gguf, x, name, importance=same).sum() < 1.01 * plain.sum()


@each_searched
def test_odd_blocks_have_finite_scales(rng, gguf, name):
    normal, ones = rng.standard_normal(256), np.ones(256)
    lone, half = np.eye(256)[77], np.repeat([0, 1], 128)
    representable = [0 * ones, 0.3 * ones, -0.3 * ones, abs(normal), -abs(normal), normal + 9, lone]
    representable += [-lone, normal * half, normal * 1e-3, normal * 1e3]
    x = np.float32([*representable, *(normal * size for size in (1e-8, 1e-25, 1e-42, 1e9, 1e37))])
    for importance in None, rng.random(256) * half:
        errors = squared_errors(gguf, x, name, importance=importance)
        assert np.isfinite(errors).all()
    errors, count = squared_errors(gguf, x, name).sum(1), len(representable)
    assert (errors[:count] <= (1.5 * SEARCHED[name]) ** 2 * np.square(x[:count]).sum(1)).all()


@each_searched
def test_a_block_has_the_same_bytes_anywhere(rng, name):
    x, importance = sample(rng, (301, 768)), rng.random(768, np.float32)
    data = png.quantize(x, name, importance=importance)
    assert_same_bits(
        png.quantize(x[7, 256:], name, importance=importance[256:]), data[7, data.shape[1] // 3 :]
    )
    assert_same_for_any_thread_count(lambda: [png.quantize(x, name, importance=importance)])


@pytest.mark.parametrize("name", ["F32", "F16", "BF16"])
def test_formats_without_blocks(rng, gguf, name):
    x, qtype = sample(rng, (5, 3, 37), np.float64), gguf.GGMLQuantizationType[name]
    theirs = gguf.quantize(x.astype(np.float32), qtype)
    assert_same_bits(data := png.quantize(x, qtype), theirs.view(np.uint8))
    strided = np.zeros((*data.shape, 2), np.uint8)[..., 0]
    assert_same_bits(png.quantize(x, qtype, out=strided), data)
    for given in theirs, data, strided:
        assert_same_bits(png.dequantize(given, qtype), gguf.dequantize(theirs, qtype))


def test_empty_arrays():
    assert png.quantize(np.ones((0, 64)), "Q4_0").shape == (0, 36)
    assert png.dequantize(np.ones((3, 0), np.uint8), "Q6_K").shape == (3, 0)


def test_bad_input():
    x, data = np.ones((2, 32), np.float32), np.ones((2, 18), np.uint8)
    assert_refused(png.quantize, r"x has shape \(2, 31\).*32 values", x[:, 1:], "Q4_0", out=data)
    assert_refused(png.quantize, r"x has shape \(\)", 1.0, "Q4_0")
    assert_refused(png.quantize, "whole Q4_K blocks, of 256 values", x, "Q4_K", out=data)
    for named, importance in [
        (r"importance has shape \(31,\), but must have \(32,\)", np.ones(31)),
        ("importance has shape", np.ones((2, 32))),
        ("importance must be finite in float32, and not negative", np.arange(32) - 1),
        ("importance must be finite", np.full(32, np.nan)),
    ]:
        png.quantize(x, "IQ4_NL", importance=np.ones(32, importance.dtype))
        assert_refused(png.quantize, named, x, "IQ4_NL", importance=importance, out=data)
    assert_refused(
        png.quantize, "importance is only for .*Q4_K", x, "Q4_0", importance=x[0], out=data
    )
    assert_refused(png.dequantize, "whole F32 blocks, of 4 bytes", data, "F32")
    assert_refused(png.quantize, "qtype must be a name", x, 2, out=data)
    assert_refused(png.quantize, "out must have dtype uint8", x, "Q4_0", out=data.view(np.int8))
    assert_refused(png.quantize, "out has shape", x, "Q8_0", out=data)
    assert_refused(png.dequantize, "data has shape .*34 bytes", data, "Q8_0", out=x)
    assert_refused(
        png.dequantize, "neither reads nor writes the format 'IQ1_S'.*IQ4_XS", data, "IQ1_S", out=x
    )
    assert_refused(png.dequantize, "data must be bytes or an array of uint8", x, "Q4_0")
    assert_refused(png.dequantize, "dtype must be of a float type", data, "Q4_0", dtype="int8")


@pytest.mark.slow
def test_neither_module_is_imported_unasked():
    code = """if True:
        import sys, primnorm
        assert "primnorm.gguf" not in sys.modules
        import primnorm.gguf
        print("gguf" in sys.modules)
    """
    assert python("-c", code).strip() == "False"
